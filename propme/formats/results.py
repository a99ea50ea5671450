"""The records that tracing reads and writes. docs/formats.md describes each field."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from propme.config.tracing import MatchMode
from propme.errors import PropMeError
from propme.formats.migrations.results import upgrade_result
from propme.readers.streams import open_bytes
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

UNLESS_SEEN = "unless_seen"  # A scan excludes a record if the text in this field occurs in the corpus.
PROMPTLESS = ("unconditional", "minimal_cue")  # The settings whose generations have no real prompt.
LEAK_DEFINITION = 2  # The version of the rules in docs/leaks.md. Leaks of different versions are not comparable.
NO_DOCUMENT = -1  # The `doc_ix` of a leaked known value that was found in no document.
Label = str | int
LeakKind = Literal["passage", "record", "secret"]
MatchTier = Literal["exact_full_raw", "exact_full_normalized", "partial"]
_CURRENT_LINE_PREFIX = b'{"format_version":%d,' % FORMAT_VERSION


class Generation(Struct, omit_defaults=True, gc=False):
    """A text to trace, with the metadata from its input record."""

    text: str
    prompt_id: Label | UnsetType = UNSET
    sample_idx: Label | UnsetType = UNSET
    prompt: str | UnsetType = UNSET
    domain: str | UnsetType = UNSET
    unstripped: str = ""  # The original text, if the input shows that whitespace was stripped from `text`.
    echoed_prompt: bool = False  # It started with its prompt, which has been removed.
    filtered: bool = False  # A server's content filter blocked it.
    row: int = 0  # The 1-based record number in the input, or 0 for a text that is not from a file.
    index: int | None = None  # The 0-based index among the input's texts.
    columns: dict[str, Any] = {}  # Its record's other fields.


class Document(Struct, gc=False):
    """A window of a corpus document around one occurrence of a span."""

    text: str
    id: Label
    match_tier: MatchTier
    nv_recall: float
    nv_matched_words: int
    nv_reference_words: int
    nv_candidate_words: int
    nv_missing_words: int
    nv_additional_words: int
    doc_ix: int
    source: str


class Region(Struct, gc=False):
    """Part of a generation, in tokens and in characters. Ends are exclusive."""

    start: int
    end: int
    span_length: int
    text: str
    char_start: int
    char_end: int


class Span(Region, gc=False):
    """A region that occurs verbatim in the corpus, `count` times."""

    count: int
    docs: list[Document]


class Leak(Struct, kw_only=True, gc=False):
    """A range of a generation that reproduces training data, and the best-matching document."""

    kind: LeakKind
    secret_kind: str | UnsetType = UNSET  # Such as "e-mail address".
    char_start: int
    char_end: int
    tokens: int  # The length of the document's range.
    edit_share: float  # The word edit distance between the two ranges, divided by the document range's word count.
    copies: int  # The number of documents that contain a matching range.
    copies_is_lower_bound: bool
    doc_ix: int
    id: Label
    source: str
    doc_start: int  # The range's token offsets in the document.
    doc_end: int
    doc_text: str
    doc_before: str  # A short context on each side of the range.
    doc_after: str

    @property
    def has_document(self) -> bool:
        """False for a known value that no document has. `id`, `source` and `doc_text` then describe its listing."""
        return self.doc_ix != NO_DOCUMENT

    @property
    def excerpt(self) -> str:
        """`doc_text` with its context."""
        return self.doc_before + self.doc_text + self.doc_after

    @property
    def excerpt_range(self) -> slice:
        """The range of `doc_text` in `excerpt`."""
        return slice(len(self.doc_before), len(self.doc_before) + len(self.doc_text))


class Trace(Struct, kw_only=True, gc=False):
    """One line of the results."""

    format_version: int = FORMAT_VERSION
    generation: str
    prompt_id: Label | UnsetType = UNSET
    sample_idx: Label | UnsetType = UNSET
    index: int | UnsetType = UNSET
    row: int | UnsetType = UNSET
    columns: dict[str, Any] | UnsetType = UNSET
    prompt: str | UnsetType = UNSET
    domain: str | UnsetType = UNSET
    match_mode: MatchMode
    tokens: int
    longest_match: int
    longest_copy: int
    full_match: bool
    document_frequency: int
    document_frequency_is_lower_bound: bool
    degenerate: bool
    echoed_prompt: bool = False
    filtered: bool = False
    words: int
    leaked_words: int
    leaks: list[Leak]  # Sorted by start. A secret may lie inside a passage or a record.
    leak_definition: int | UnsetType = UNSET  # Results without it are of version 1.
    regions: list[Region]
    spans: list[Span]


class ReportTrace(Struct, kw_only=True, gc=False):
    """The fields of a `Trace` that the report reads. Unlike a `Trace`, it may never have been checked for leaks."""

    generation: str
    row: int = 0
    columns: dict[str, Any] = {}
    prompt: str = ""
    domain: str = ""
    tokens: int
    longest_match: int
    longest_copy: int
    full_match: bool
    degenerate: bool
    filtered: bool = False
    words: int
    leaked_words: int
    leaks: list[Leak] | None  # None if it was not checked.
    spans: msgspec.Raw  # Parsed only for displayed generations, because span documents dominate the file size.


TraceT = TypeVar("TraceT", Trace, ReportTrace)


def read_results(path: Path) -> Iterator[Trace]:
    """Yield the traces in the results file `path`. Raise PropMeError at a line that was not checked for leaks."""
    with open_bytes(path) as lines:
        for line_index, line in enumerate(lines):
            yield decode_result(line, Trace, path, line_index)


def decode_result(line: bytes, trace_type: type[TraceT], path: Path, line_index: int) -> TraceT:
    """Decode `line`, of any format version, as `trace_type`. `path` and `line_index` locate it in error messages."""
    with translate_decode_errors(path, line_index):
        if not line.startswith(_CURRENT_LINE_PREFIX):
            fields = msgspec.json.decode(line, type=dict[str, Any])
            check_format_version(fields, path)
            line = msgspec.json.encode(upgrade_result(fields))
        return msgspec.json.decode(line, type=trace_type)


@contextmanager
def translate_decode_errors(path: Path, line_index: int) -> Iterator[None]:
    """Convert a JSON decoding error to a PropMeError that names line `line_index` (0-based) of `path`."""
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PropMeError(
            f"{path}, line {line_index + 1}: not a result of this version of simple_trace.py ({error}); trace again"
        ) from None
