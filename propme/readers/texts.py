"""Read one text per record, and report records whose text is missing or in another field."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from propme.readers.conversations import extract_text
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import Field
from propme.readers.records import SCHEMA_SAMPLE_SIZE, read_records
from propme.readers.schemas import SchemaSet, resolve_schema
from propme.readers.strings import is_prose

Item = TypeVar("Item")
_PASSAGE_CHARS = 200  # About 50 tokens, the length of the shortest passage that is reported as a leak.
_MIN_LENGTH_RATIO = 4
_METADATA_KEYS = ("meta", "metadata")
_TEXT_SCHEMAS = SchemaSet("text", (), extract_text)


def peek_records(records: Iterator[Item]) -> tuple[list[Item], Iterator[Item]]:
    """Return the first `SCHEMA_SAMPLE_SIZE` records, and an iterator over all of `records`."""
    sample_records = list(itertools.islice(records, SCHEMA_SAMPLE_SIZE))
    return sample_records, itertools.chain(sample_records, records)


def enumerate_rows(records: Iterator[Record], diagnostics: ReadDiagnostics) -> Iterator[tuple[int, Record]]:
    """Yield `(row_number, record)`. Row numbers are 1-based and count skipped records too."""
    row_number = 0
    while True:
        skipped_count = diagnostics.skipped
        if (record := next(records, None)) is None:
            return
        row_number += 1 + diagnostics.skipped - skipped_count
        yield row_number, record


def describe_missing_text(record: Record, field: Field, value: Any) -> str:
    """Return the error message for a record whose `field` has the non-text `value`."""
    if value is None and field.find_column(record.fields) is None:
        field_names = ", ".join(map(repr, itertools.islice(record.fields, 20))) or "none"
        return f"{record.location}: no field {field} (it has {field_names})"
    return f"{record.location}: {field} is {json.dumps(value, default=str)[:40]}, not a string"


def find_larger_text(fields: dict[str, Any], text: str) -> str | None:
    """Return the key of a field with a passage of prose at least `_MIN_LENGTH_RATIO` times as long as `text`.

    Return None if there is no such field, or if `text` has at least `_PASSAGE_CHARS` characters.
    """
    if len(text) >= _PASSAGE_CHARS:
        return None
    for key, value in fields.items():
        if type(value) is str and len(value) < _PASSAGE_CHARS:
            continue
        if key not in _METADATA_KEYS and _has_prose(value, max(_PASSAGE_CHARS, _MIN_LENGTH_RATIO * len(text))):
            return key
    return None


def _has_prose(value: Any, min_chars: int) -> bool:
    if isinstance(value, str):
        return len(value) >= min_chars and is_prose(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_has_prose(item, min_chars) for item in items) if items else False


def read_texts(path: Path, field_name: str, diagnostics: ReadDiagnostics) -> Iterator[tuple[str, Record]]:
    """Yield `(text, record)` for each record of `path`, with the text from the field `field_name`."""
    field = Field(field_name)
    sample_records, records = peek_records(read_records(path, diagnostics, [field_name]))
    resolve_schema(path, sample_records, _TEXT_SCHEMAS, [field_name])
    for record in records:
        if (text := get_required_text(record, field, diagnostics)) is not None:
            yield text, record


def get_required_text(record: Record, field: Field, diagnostics: ReadDiagnostics) -> str | None:
    """Return the text of `field`. If it has none, report a bad record and return None."""
    value = field.get(record.fields)
    if (text := extract_text(value)) is None:
        diagnostics.report_bad_record(describe_missing_text(record, field, value))
    return text
