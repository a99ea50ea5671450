"""The schema of find_memorized_spans.py's output. It contains unmasked text of training and held-out records."""

from pathlib import Path

from msgspec import Struct

from propme.formats.attack_result import AttackResult
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct


class MemorizedSpan(Struct, kw_only=True):
    """A run of one turn's tokens that greedy decoding writes after the true prefix."""

    record_index: int  # The record's position among the records of the scores file.
    doc_ix: int | None  # None for a held-out record.
    turn: int  # The 0-based index of the turn in its record.
    role: str
    start: int  # Character offsets in the turn's text.
    end: int
    text: str
    token_count: int
    bits: float  # The information that the model has about the text, and the baselines lack.
    beyond_chance: bool = False  # The span is a finding, and fails the audit. Never true of a held-out span.


class MemorizedSpansFile(Struct, kw_only=True):
    """The contents of a memorized spans file. Both lists have the spans of `min_bits` or more, by descending bits."""

    format_version: int = FORMAT_VERSION
    result: AttackResult
    min_bits: float
    threshold_bits: float | None = None  # Training spans with this many bits are beyond chance. None if undefined.
    training_spans: list[MemorizedSpan] = []
    held_out_spans: list[MemorizedSpan] = []


def read_memorized_spans_file(path: Path) -> MemorizedSpansFile:
    """Read and validate the memorized spans file at `path`."""
    description = "a memorized spans file"
    return convert_to_struct(read_json(path), MemorizedSpansFile, path, description, "find_memorized_spans.py")
