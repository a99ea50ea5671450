"""Resolve which fields of a file's records contain its text, for corpora, prompts and generations.

A schema only specifies where text is expected. Each reader then checks each record for unread prose.
"""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from propme.errors import PropMeError
from propme.readers.conversations import parse_conversation
from propme.readers.diagnostics import Record
from propme.readers.fields import Field
from propme.readers.records import SCHEMA_SAMPLE_SIZE
from propme.readers.strings import is_prose, normalize_key

_MAX_LISTED_FIELDS = 8
_SAMPLE_CHARS = 40
_MAX_DEPTH = 6
_MAX_LIST_ITEMS = 20
MIN_CANDIDATE_WORDS = 5  # A field with at least this many words is a candidate for the text, regardless of its name.

get_field = cache(Field)


class Schema(NamedTuple):
    """The location of the text in one type of record. Each field is a column name or a JMESPath expression."""

    name: str
    text_fields: tuple[str, ...]
    required_keys: tuple[str, ...] = ()  # Keys that every such record has.
    prompt_field: str | None = None
    id_field: str | None = None
    is_closed: bool = False  # The tool that writes it stores no generated text in any other field.


class SchemaSet(NamedTuple):
    """The schemas and detection rules for one type of input: corpus, prompts or generations."""

    description: str  # What error messages call the text.
    schemas: tuple[Schema, ...]
    get_text: Callable[[Any], str | None]  # Returns the text of a field's value, or None if it has none.
    text_names: tuple[str, ...] = ()  # If no schema matches, the one field with such a name is the text.
    has_text: Callable[[Schema, Any], bool] | None = None  # Replaces `get_text` for the text field of a schema.
    is_input: Callable[[str], bool] = lambda path: False  # Whether a field is known not to be the text.
    is_other_prose_ambiguous: bool = False  # Whether prose in a field of any other name makes a record ambiguous.
    infer_schema: Callable[[Record], Schema | None] = lambda record: None  # Tried after `schemas`.


def resolve_schema(
    path: Path,
    records: Iterable[Record],
    schema_set: SchemaSet,
    text_fields: Sequence[str] = (),
    flag: str = "--text-field",
) -> Schema | None:
    """Return the schema of the first record that has one, or None if there are no records.

    If the user passed `text_fields` to `flag`, only those are read. Raises PropMeError if the text is ambiguous or none
    of the first records has any.
    """
    sample_records = []
    for record in itertools.islice(records, SCHEMA_SAMPLE_SIZE):
        sample_records.append(record)
        schema = next((schema for schema in schema_set.schemas if _is_schema_match(schema, record, schema_set)), None)
        if text_fields:
            if any(schema_set.get_text(get_field(name).get(record.fields)) is not None for name in text_fields):
                return (schema or Schema("", ()))._replace(name="", text_fields=tuple(text_fields))
        elif schema := schema or schema_set.infer_schema(record) or _infer_schema_from_names(record, schema_set, flag):
            return schema
    if not sample_records:
        return None
    reason = f"no field has a recognized name for {schema_set.description}, and the file has no known schema"
    if text_fields:
        reason = f"no record has {schema_set.description} in {' and '.join(map(repr, text_fields))}"
    raise make_field_error(path, reason, find_text_fields(sample_records, schema_set), schema_set, flag)


def check_fields_exist(path: Path, records: Iterable[Record], flags: Mapping[str, str], schema_set: SchemaSet) -> None:
    """Raise PropMeError if none of the first records has a field. `flags` maps each field to the flag that named it."""
    missing_fields, sample_records = dict(flags), []
    for record in itertools.islice(records, SCHEMA_SAMPLE_SIZE if flags else 0):
        sample_records.append(record)
        missing_fields = {
            name: flag for name, flag in missing_fields.items() if not _has_field(record, get_field(name))
        }
        if not missing_fields:
            return
    if sample_records:
        name, flag = next(iter(missing_fields.items()))
        candidates = find_text_fields(sample_records, schema_set)
        raise make_field_error(path, f"no record has the field {name!r}", candidates, schema_set, flag)


def _has_field(record: Record, field: Field) -> bool:
    value = field.get(record.fields)
    values = value if isinstance(value, list) else [value]
    return field.find_column(record.fields) is not None or any(item is not None for item in values)


def _is_schema_match(schema: Schema, record: Record, schema_set: SchemaSet) -> bool:
    if not all(key in record.fields for key in schema.required_keys):
        return False
    values = (get_field(name).get(record.fields) for name in schema.text_fields)
    if has_text := schema_set.has_text:
        return all(has_text(schema, value) for value in values)
    return all(schema_set.get_text(value) is not None for value in values)


def _infer_schema_from_names(record: Record, schema_set: SchemaSet, flag: str) -> Schema | None:
    """Return a schema for the one field of `record` that has a conventional name."""
    fields = find_text_fields([record], schema_set) if schema_set.text_names else {}
    candidates = {
        name: text
        for name, text in fields.items()
        if not schema_set.is_input(name)
        and (
            get_leaf_name(name) in schema_set.text_names
            or (schema_set.is_other_prose_ambiguous and is_prose(text, MIN_CANDIDATE_WORDS))
        )
    }
    leaf_names = set(map(get_leaf_name, candidates))
    if leaf_names.isdisjoint(schema_set.text_names):
        return None
    columns = [name.replace("[]", "") for name in candidates if "." not in name or name in record.fields]
    if len(leaf_names) > 1 or (columns and len(columns) < len(candidates)):
        reason = f"more than one field may contain the {schema_set.description}"
        raise make_field_error(record.path, reason, candidates, schema_set, flag)
    leaf_key = next(iter(candidates)).replace("[]", "").rpartition(".")[2].strip('"')
    return Schema("plain records", (columns[0] if columns else leaf_key,))


def get_leaf_name(expression: str) -> str:
    """Return the last key of a path such as `outputs[].text`, normalized."""
    return normalize_key(expression.replace("[]", "").rpartition(".")[2].strip('"'))


def find_text_fields(records: Iterable[Record], schema_set: SchemaSet) -> dict[str, str]:
    """Return the longest text of each field of `records` that has text, by the expression that names the field."""
    longest_texts: dict[str, str] = {}
    for record in records:
        for key, value in record.fields.items():
            # A column is named as it is, but as the root of an expression it may need quotes.
            is_column = not isinstance(value, dict | list) or _get_leaf_text(value, schema_set) is not None
            for name, text in _iter_text_fields(value, key if is_column else quote_key(key), schema_set, _MAX_DEPTH):
                longest_texts[name] = max(longest_texts.get(name, ""), text, key=len)
    return longest_texts


def _get_leaf_text(value: Any, schema_set: SchemaSet) -> str | None:
    is_text_list = isinstance(value, list) and all(isinstance(item, str | list) for item in value)
    return None if is_text_list else schema_set.get_text(value)


def _iter_text_fields(value: Any, name: str, schema_set: SchemaSet, depth: int) -> Iterator[tuple[str, str]]:
    if (text := _get_leaf_text(value, schema_set)) is not None:
        yield name, text
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            yield from _iter_text_fields(item, f"{name}.{quote_key(key)}", schema_set, depth - 1)
    elif isinstance(value, list) and depth and not parse_conversation(value):
        for item in value[:_MAX_LIST_ITEMS]:
            yield from _iter_text_fields(item, f"{name}[]", schema_set, depth - 1)


def quote_key(key: Any) -> str:
    """Return `key` as a JMESPath identifier."""
    return key if re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", str(key)) else json.dumps(str(key), ensure_ascii=False)


def make_field_error(
    path: Path, reason: str, candidates: dict[str, str], schema_set: SchemaSet, flag: str = "--text-field"
) -> PropMeError:
    """Return an error that lists each of `candidates` with `flag` and a sample, most probable text field first."""

    def get_rank(name: str) -> tuple[bool, bool, int]:
        return schema_set.is_input(name), get_leaf_name(name) not in schema_set.text_names, -len(candidates[name])

    names = sorted(candidates, key=get_rank)[:_MAX_LISTED_FIELDS]
    choices = ", or ".join(f"{flag} {shlex.quote(name)} ({_format_sample(candidates[name])})" for name in names)
    return PropMeError(f"{path}: {reason}; " + (f"pass {choices}" if choices else "the file has no text fields"))


def _format_sample(text: str) -> str:
    return repr(text if len(text) <= _SAMPLE_CHARS else f"{text[:_SAMPLE_CHARS]}…")
