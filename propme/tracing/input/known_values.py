"""Collect known values from --values files, and from the --private-field fields of a corpus's records."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from propme.config.tracing import TraceSettings
from propme.corpus.labels import describe_document
from propme.errors import PropMeError
from propme.index import Index
from propme.readers import columnar, streams
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import Field, normalize_column_name
from propme.readers.records import DEFAULT_TEXT_FIELD, JSON_EXTENSIONS, SPREADSHEET_EXTENSIONS, read_records
from propme.sensitive.known_values import DEFAULT_KIND, KnownValue, ValueTable

_VALUE_COLUMNS = ("value", "values")
_KIND_COLUMNS = ("kind", "type", "category", "label")
_ID_COLUMNS = ("record_id", "id", "doc_id", "record")
# A spreadsheet's first row is a header only if a cell has one of these words, and no cell resembles a value.
_HEADER_WORDS = (*_VALUE_COLUMNS, *_KIND_COLUMNS, "id", "text", "name", "username", "email", "mail", "phone", "address")
_VALUE_CELL = re.compile(r"@|\d{3}")
_MAX_HEADER_LINES = _MAX_LISTED_FIELDS = 20


class _Columns(NamedTuple):
    """The roles of a record's fields."""

    values: list[str]
    kind: str | None
    record_id: str | None


def load_known_values(
    settings: TraceSettings, metadata_lines: Iterable[dict[str, Any]]
) -> tuple[ValueTable | None, list[str]]:
    """Return the table of the known values that `settings` name, or None if they name none, and messages for the user.

    `metadata_lines` are those of all the corpus's documents. They are read only for `settings.private_fields`.
    """
    if not (settings.values or settings.private_fields):
        return None, []
    values: list[KnownValue] = []
    messages: list[str] = []
    for path in map(Path, settings.values):
        previous_count, diagnostics = len(values), ReadDiagnostics()
        values += _read_values(path, diagnostics)
        if len(values) == previous_count:
            raise PropMeError(f"--values {path} has no values; list one per line, or in a field named value")
        messages += diagnostics.iter_messages()
    if settings.private_fields:
        values += collect_private_values(settings.private_fields, metadata_lines)

    table = ValueTable(values, settings.allow)
    if wordless_indices := table.wordless_indices:
        example = values[wordless_indices[0]]
        message = (
            f"{len(wordless_indices):,} known value(s) have no letter or digit and cannot be matched, such as that of "
            f"record {example.record_id} in {example.source}"
        )
        if len(wordless_indices) == len(values):
            raise PropMeError(f"{message}; no other value is left")
        messages.append(message)
    return table, messages


def iter_metadata_lines(index: Index) -> Iterator[dict[str, Any]]:
    """Iterate over the metadata lines of all documents of `index`."""
    return map(index.get_metadata_line, range(index.documents))


def _read_values(path: Path, diagnostics: ReadDiagnostics) -> Iterator[KnownValue]:
    extension = streams.get_extension(path)
    if extension in SPREADSHEET_EXTENSIONS:
        return _read_spreadsheet(path, diagnostics)
    if extension not in (*JSON_EXTENSIONS, *columnar.EXTENSIONS):
        streams.check_is_text(path)
        lines = [line.strip() for line in streams.read_lines(path)]
        if not next(filter(None, lines), "").startswith('{"'):
            name = path.name
            return (KnownValue(line, DEFAULT_KIND, number, name) for number, line in enumerate(lines, 1) if line)
    return _convert_records(read_records(path, diagnostics), diagnostics)


def _read_spreadsheet(path: Path, diagnostics: ReadDiagnostics) -> Iterator[KnownValue]:
    """Yield the values of a table with a header, or else every cell, so that a first value is never lost as one."""
    streams.check_is_text(path)
    lines = streams.read_lines(path)
    leading_lines = [*itertools.islice(filter(str.strip, lines), _MAX_HEADER_LINES)]
    delimiter = max("\t;,", key="".join(leading_lines).count)
    rows = [[*filter(str.strip, cells)] for cells in csv.reader(leading_lines, delimiter=delimiter)]
    # In a table of several columns, titles of one cell may precede the header.
    candidates = [*rows[:1], *itertools.islice((cells for cells in rows if len(cells) > 1), 1)]
    if header := next(filter(_is_header, reversed(candidates)), None):
        yield from _convert_records(read_records(path, diagnostics, header), diagnostics)
        return
    diagnostics.log_info(f"Found no header in {path}, so every cell is a known value")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            for cell in filter(None, map(str.strip, cells)):
                yield KnownValue(cell, DEFAULT_KIND, reader.line_num, path.name)
    except csv.Error as error:
        raise PropMeError(f"{path}, line {reader.line_num}: invalid quoting ({error}); fix the cell") from None


def _is_header(cells: list[str]) -> bool:
    words = {word for cell in cells for word in normalize_column_name(cell).split("_")}
    return not words.isdisjoint(_HEADER_WORDS) and not any(map(_VALUE_CELL.search, cells))


def _convert_records(records: Iterator[Record], diagnostics: ReadDiagnostics) -> Iterator[KnownValue]:
    """Yield the `value` field of each record. If the first record has none, yield every field, as its own kind."""
    first = next(records, None)
    if first is None:
        return
    has_value_field = not {*map(normalize_column_name, first.fields)}.isdisjoint(_VALUE_COLUMNS)
    if not has_value_field and len(first.fields) > 1:
        names = ", ".join(_assign_columns(tuple(first.fields), False).values)
        diagnostics.log_info(f"{first.path} has no field named value, so these fields are known values: {names}")
    source, empty_count = first.path.name, 0
    for record in itertools.chain([first], records):
        fields, columns = record.fields, _assign_columns(tuple(record.fields), has_value_field)
        if not columns.values:
            raise PropMeError(f"{record.location}: no field named value; add it, or remove the record")
        kind = columns.kind and _to_text(fields[columns.kind])
        record_id = fields[columns.record_id] if columns.record_id else None
        record_id = record_id if type(record_id) is int else _to_text(record_id) or record.position
        values = [
            KnownValue(text, kind or key, record_id, source)
            for name in columns.values
            for key, text in _iter_leaves(fields[name], DEFAULT_KIND if _is_generic_column(name) else name)
        ]
        empty_count += not values
        yield from values
    if empty_count:
        diagnostics.log_info(f"{empty_count:,} record(s) of {first.path} have an empty value")


@lru_cache(maxsize=1 << 10)
def _is_generic_column(name: str) -> bool:
    return normalize_column_name(name) in (*_VALUE_COLUMNS, DEFAULT_TEXT_FIELD)


@lru_cache(maxsize=1 << 10)
def _assign_columns(names: tuple[str, ...], has_value_field: bool) -> _Columns:
    """Return the roles of the fields `names`. A single field holds values, even if it is named id."""
    by_normalized_name = {normalize_column_name(name): name for name in names}
    kind, record_id = (
        next((by_normalized_name[name] for name in candidates if name in by_normalized_name), None)
        for candidates in (_KIND_COLUMNS, _ID_COLUMNS)
    )
    if has_value_field:
        return _Columns([name for name in names if normalize_column_name(name) in _VALUE_COLUMNS], kind, record_id)
    if value_names := [name for name in names if name not in (kind, record_id)]:
        return _Columns(value_names, kind, record_id)
    return _Columns([*names], None, None)


def collect_private_values(expressions: Sequence[str], metadata_lines: Iterable[dict[str, Any]]) -> list[KnownValue]:
    """Return the values of `expressions` in all documents. Raise PropMeError if one of them selects no value."""
    # A JMESPath wildcard discards the keys, which are the kinds, so the object that it applies to is selected instead.
    selectors = {
        expression: (Field(expression.removesuffix(".*") if expression != "*" else "@"), _get_last_key(expression))
        for expression in expressions
    }
    values: list[KnownValue] = []
    field_names: dict[str, Any] = {}
    for doc_ix, metadata_line in enumerate(metadata_lines):
        fields, record_id, _ = describe_document(metadata_line, doc_ix)
        if len(field_names) < _MAX_LISTED_FIELDS:
            field_names |= dict.fromkeys(fields)
        for expression, (field, default_kind) in selectors.items():
            leaves = _iter_leaves(_parse_embedded_json(field.get(fields)), default_kind)
            values += (KnownValue(text, kind, record_id, expression) for kind, text in leaves)
    if unmatched_expressions := selectors.keys() - {value.source for value in values}:
        raise PropMeError(
            f"--private-field {min(unmatched_expressions)!r} selects no value in any record; apart from their text, "
            f"the records have these fields: {', '.join(field_names) or 'none'}"
        )
    return values


def _get_last_key(expression: str) -> str:
    """Return the last key that `expression` names, such as "email" for `contacts[0].email`."""
    keys = re.findall(r"[^\W\d][\w -]*", re.sub(r"\[[^\]]*\]", "", expression))
    return str(keys[-1]).strip() if keys else DEFAULT_KIND


def _parse_embedded_json(value: Any) -> Any:
    """Return the object or array that `value` encodes, as a CSV cell may, or else `value`."""
    if isinstance(value, str) and value.startswith(('{"', '["')):
        with suppress(ValueError):
            return streams.parse_json(value.encode())
    return value


def _iter_leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield (innermost key, text) for each non-empty string or number in `value`, which is the value of `key`."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iter_leaves(child, str(child_key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_leaves(item, key)
    elif text := _to_text(value):
        yield key, text


def _to_text(value: Any) -> str:
    """Return the scalar `value` as text. It is empty for null, NaN and booleans, which identify nobody."""
    if isinstance(value, float):  # pandas stores a column of integers as floats if it has a missing value.
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None or isinstance(value, bool) else str(value).strip()
