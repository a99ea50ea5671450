"""The file of sample_records.py: a header line, then a line for each training record and each held-out record."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from propme.formats.results import Label
from propme.formats.typed_lines import read_header, read_lines
from propme.runtime.format_version import FORMAT_VERSION

TEXT_ROLE = "text"  # The role of the single turn of a plain document.
_DESCRIPTION, _SCRIPT = "a sample of records", "sample_records.py"


class RecordTurn(Struct, omit_defaults=True):
    """The turn `text[start:end]` of a record: its reasoning, content and tool arguments, separated by blank lines."""

    role: str  # "extra" is text of a conversation's record that is in no message.
    start: int
    end: int
    alpaca_input: str | None = None  # The end of the turn, if that came from Alpaca's `input` field.


class SampledRecord(Struct, kw_only=True, tag_field="kind", tag="record"):
    """A distinct training or held-out record."""

    is_training: bool
    doc_ix: int  # Of its first copy, in the training or the held-out index.
    id: Label
    file: str | None = None  # None if the index does not record it.
    line: int | None = None  # 1-based.
    copies: int = 1  # The number of documents of its own set that are this record.
    text: str  # As the index stores it.
    turns: list[RecordTurn]
    messages: list[dict[str, Any]] = []  # In OpenAI's schema. Message i is turn i. Empty for a plain document.
    branch_starts: list[int] = []  # The turns at which another conversation starts, as in a preference pair.
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] | None = None  # The record's `chat_template_kwargs`.

    @property
    def content_turn_count(self) -> int:
        """The number of turns before the "extra" ones: one per message, or the single turn of a plain document."""
        return len(self.messages) or 1


class SampleCounts(Struct, kw_only=True):
    """The sizes of the two sets and of their samples. A set is sampled if `*_sampled` is below `*_records`."""

    training_documents: int = 0
    training_records: int = 0  # Distinct ones.
    training_sampled: int = 0
    held_out_documents: int = 0  # 0 without held-out data.
    held_out_records: int = 0  # Distinct ones, including those that are dropped.
    held_out_dropped: int = 0  # Copies of training records, and the near copies met before the sample was full.
    held_out_sampled: int = 0

    @property
    def total_sampled(self) -> int:
        return self.training_sampled + self.held_out_sampled


class SampleHeader(Struct, kw_only=True, tag_field="kind", tag="sample"):
    """The first line of a sample file."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # The budget, the seed and the fingerprints of the indexes.
    counts: SampleCounts


class RecordSample(NamedTuple):
    """The contents of a sample file. The training records come first, and each set is in random order."""

    header: SampleHeader
    records: list[SampledRecord]


def read_record_sample(path: Path) -> RecordSample:
    """Read and validate the sample file at `path`."""
    return RecordSample(read_sample_header(path), list(read_sampled_records(path)))


def read_sample_header(path: Path) -> SampleHeader:
    """Read and validate the first line of the sample file at `path`."""
    return read_header(path, SampleHeader, _DESCRIPTION, _SCRIPT)


def read_sampled_records(path: Path) -> Iterator[SampledRecord]:
    """Yield the records of the sample file at `path` one at a time. Raise PropMeError if any is missing."""
    return read_lines(path, SampledRecord, read_sample_header(path).counts.total_sampled, _DESCRIPTION, _SCRIPT)
