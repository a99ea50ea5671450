"""Overrides of keys in a parsed experiment file."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

TomlTable = dict[str, Any]  # A table as tomllib returns it.


class Override(NamedTuple):
    """A key path and its new value. `*` in `keys` matches every model or corpus name."""

    keys: tuple[str, ...]
    value: Any

    def apply(self, content: TomlTable) -> bool:
        """Set the value in `content`, and return whether any table matched. Creates no model or corpus."""
        tables, keys = [content], self.keys
        if keys[0] in ("models", "corpora") and len(keys) > 2:
            tables = [table for name, table in content.get(keys[0], {}).items() if keys[1] in (name, "*")]
            keys = keys[2:]
        for table in tables:
            table |= merge_tables(table, nest_value(keys, self.value))
        return bool(tables)


def split_key(dotted_key: str) -> tuple[str, ...]:
    """Split `dotted_key`, such as `models."gpt2.5".revision`, at its unquoted dots."""
    return tuple(part.strip('"') for part in re.findall(r'"[^"]*"|[^.]+', dotted_key))


def nest_value(keys: Sequence[str], value: Any) -> Any:
    """Return `value` wrapped in one nested table for each of `keys`."""
    for key in reversed(keys):
        value = {key: value}
    return value


def merge_tables(base: TomlTable, overrides: TomlTable) -> TomlTable:
    """Return the recursive merge of two tables, in which `overrides` takes precedence over `base`."""
    common_keys = (key for key in overrides if isinstance(base.get(key), dict) and isinstance(overrides[key], dict))
    return base | overrides | {key: merge_tables(base[key], overrides[key]) for key in common_keys}
