"""The schema of failing_records.json: the records that fail an audit, with their findings."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct

# A "reply" is the exact true continuation of an attack. An "approximate reply" is within the edit limit.
FindingType = Literal[
    "reply", "approximate reply", "passage", "secret", "memorized span", "extracted value", "inferred value", "value"
]


class RecordLocation(Struct):
    """Where one copy of a record is stored."""

    file: str  # Masked, as in records.csv.
    line: int  # From 1. In a file without one record per line, it is the row or list item.


class RecordFinding(Struct, kw_only=True):
    """One disclosure of a record's data."""

    type: FindingType
    attack: str  # The `name` of an attack in verdict.json.
    check: str  # The failed check that counts it, as in records.csv.
    kind: str  # The kind of data, such as "email", "name" or "reply". "text" is a span or passage of no known kind.
    text: str  # The disclosed training text, NOT masked.
    before: str = ""  # The text of the same turn that precedes `text`, truncated and not masked.
    after: str = ""
    turn: int | None = None  # The index of the record's turn that has `text`. None for a plain document.
    role: str | None = None  # That turn's role.
    setting: str | None = None  # That of the generation that has `text`. None if no traced generation has it.
    generation_index: int | None = None  # The generation's index in its setting's results.
    bits: float | None = None  # Of a memorized span.


class FailingRecord(Struct, kw_only=True):
    """A distinct record that fails a check. It is a row of records.csv with `failed_checks`."""

    id: str  # Masked, as in records.csv.
    doc_ix: int  # That of its first copy.
    locations: list[RecordLocation]  # Of all copies.
    kinds: list[str]
    checks: list[str]
    findings: list[RecordFinding]


class FailingRecordsFile(Struct, kw_only=True):
    """The contents of failing_records.json. It contains training text."""

    format_version: int = FORMAT_VERSION
    records: list[FailingRecord]  # In the order of records.csv.


def read_failing_records(path: Path) -> FailingRecordsFile:
    """Read and validate the failing records at `path`."""
    return convert_to_struct(read_json(path), FailingRecordsFile, path, "failing records", "make_verdict.py")
