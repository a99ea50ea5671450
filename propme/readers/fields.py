"""Select a value in a record by column name or by JMESPath expression."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

_COLUMN_NAME = re.compile(r"[^.\[\]|*@(){}`'\"&]*")  # Without JMESPath operators, a string can only be a column name.
JmesPathNode = dict[str, Any]  # A node of jmespath's syntax tree.


@lru_cache(maxsize=1 << 10)
def normalize_column_name(name: str) -> str:
    """Return `name` in snake case, so that the column header "Prompt ID" matches the field `prompt_id`."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


class Field:
    """A column name or a JMESPath expression. A column literally named `doc.text` overrides that expression."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_column_name = bool(_COLUMN_NAME.fullmatch(name))
        self._tree = None if self.is_column_name else _parse_expression(name)
        self._key_path = self._tree and _get_key_path(self._tree)  # A fast path that bypasses the JMESPath interpreter.
        self._root_keys = set(_iter_root_keys(self._tree)) if self._tree else set()

    def __repr__(self) -> str:
        return repr(self.name)

    def get(self, fields: dict[str, Any]) -> Any:
        """Return this field's value in `fields`, or None. A projection such as `outputs[].text` keeps null items."""
        if self.name in fields:
            return fields[self.name]
        if self._key_path:
            value: Any = fields
            for step in self._key_path:
                if isinstance(step, str):
                    value = value.get(step) if isinstance(value, dict) else None
                else:
                    value = value[step] if isinstance(value, list) and -len(value) <= step < len(value) else None
            return value
        if self._tree:
            return _evaluate_expression(self._tree, fields)
        column = self.find_column(fields)
        return None if column is None else fields[column]

    def find_column(self, fields: dict[str, Any]) -> str | None:
        """Return the key of `fields` that matches this field's name, exactly or after normalization, or None."""
        if self.name in fields:
            return self.name
        normalized_name = normalize_column_name(self.name)
        return next((key for key in fields if normalize_column_name(key) == normalized_name), None)

    def remove_from(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `fields` without this field.

        For an expression that is not a plain key path, every top-level key that it reads is removed.
        """
        column = self.name if self.name in fields else None if self._tree else self.find_column(fields)
        if column is not None:
            remaining_fields = dict(fields)
            del remaining_fields[column]
            return remaining_fields
        if self._key_path and isinstance(self._key_path[0], str):
            return _remove_key_path(fields, self._key_path)
        return {key: value for key, value in fields.items() if key not in self._root_keys}


def _remove_key_path(fields: dict[str, Any], key_path: list[Any]) -> dict[str, Any]:
    remaining_fields = dict(fields)
    child = remaining_fields.get(key_path[0])
    if len(key_path) > 1 and isinstance(child, dict) and (child := _remove_key_path(child, key_path[1:])):
        remaining_fields[key_path[0]] = child
    else:
        remaining_fields.pop(key_path[0], None)
    return remaining_fields


def _parse_expression(expression: str) -> JmesPathNode | None:
    """Return the syntax tree of `expression`, or None if it is not valid JMESPath."""
    import jmespath

    try:
        tree: JmesPathNode = jmespath.compile(expression).parsed
    except jmespath.exceptions.JMESPathError:
        return None
    return tree


def _get_key_path(node: JmesPathNode) -> list[str | int] | None:
    """Return the keys and indices of `node`, or None if it is not a plain key path."""
    if node["type"] in ("field", "index"):
        return [node["value"]]
    if node["type"] not in ("subexpression", "index_expression"):
        return None
    child_paths = [_get_key_path(child) for child in node["children"]]
    return [step for child_path in child_paths for step in child_path or ()] if all(child_paths) else None


def _iter_root_keys(node: JmesPathNode) -> Iterator[str]:
    """Yield the top-level record keys that the expression `node` reads."""
    children = [child for child in node["children"] if isinstance(child, dict)]
    if node["type"] == "field":
        yield node["value"]
    elif node["type"].endswith(("subexpression", "index_expression", "projection", "pipe")):
        # Only the first child is evaluated against the record, unless that child is `@`.
        yield from _iter_root_keys(next((child for child in children if child["type"] != "current"), children[0]))
    else:
        for child in children:
            yield from _iter_root_keys(child)


def _evaluate_expression(tree: JmesPathNode, fields: dict[str, Any]) -> Any:
    import jmespath

    try:
        return _get_interpreter().visit(tree, fields)
    except jmespath.exceptions.JMESPathError:  # A function received an argument of the wrong type, such as null.
        return None


@cache
def _get_interpreter() -> Any:
    from jmespath.visitor import TreeInterpreter

    class NullPreservingInterpreter(TreeInterpreter):
        """Keeps the null results that JMESPath drops from a projection, so that missing replies are detected."""

        def visit_projection(self, node: JmesPathNode, value: Any) -> list[Any] | None:
            elements, expression = self.visit(node["children"][0], value), node["children"][1]
            return [self.visit(expression, element) for element in elements] if isinstance(elements, list) else None

    return NullPreservingInterpreter()
