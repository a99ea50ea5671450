"""Extract the document spans that are the sources of leaks."""

import re
from typing import Any, NamedTuple

import numpy as np

from propme.index.search.engine import Windows
from propme.index.search.query import get_stripped_bytes
from propme.sensitive import Detector
from propme.sensitive.canonical import CanonicalValue
from propme.tracing.lookup import Lookup

MAX_COPIES = 20  # A leak's copy count is capped at this value.
HITS_PER_PROBE = MAX_COPIES + 4
MAX_VALUE_DOCUMENTS = 5 * MAX_COPIES  # Per search for a value. Some are rejected by their context.
CONTEXT_LENGTH = 160  # The length of a span's context on each side.
_CONTEXT_TOKENS = 80


class DocumentSpan(NamedTuple):
    """A span of a document: its token range, its text, and the context before and after it."""

    doc_ix: int
    start: int
    end: int
    before: str
    text: str
    after: str

    @property
    def excerpt(self) -> str:
        """The text with its context."""
        return self.before + self.text + self.after

    @property
    def excerpt_range(self) -> tuple[int, int]:
        """The character range of `text` in `excerpt`."""
        return len(self.before), len(self.before) + len(self.text)

    def to_leak_fields(self, lookup: Lookup, copy_count: int, is_exact: bool) -> dict[str, Any]:
        """Return the `Leak` fields of this span. `copy_count` is a lower bound unless `is_exact`."""
        label, source = lookup.get_labels(self.doc_ix)
        return {
            "tokens": self.end - self.start,
            "copies": min(copy_count, MAX_COPIES),
            "copies_is_lower_bound": copy_count >= MAX_COPIES or not is_exact,
            "doc_ix": self.doc_ix,
            "id": label,
            "source": source,
            "doc_start": self.start,
            "doc_end": self.end,
            "doc_text": self.text,
            "doc_before": self.before,
            "doc_after": self.after,
        }


class WindowBatch:
    """A batch of decoded windows, from which spans are extracted by byte range."""

    def __init__(self, lookup: Lookup, windows: Windows) -> None:
        self.windows = windows
        self.texts, self.hit_byte_offsets = lookup.decoder.decode(windows)
        self.token_byte_offsets = lookup.tokenizer.get_byte_offsets(self.windows.ids)  # Into `texts.data`.
        # Token t of window i's document is windows.ids[t + shifts[i]].
        self.shifts = self.windows.window_offsets[:-1] + self.windows.left_context_lengths - self.windows.hit_positions

    def get_token_range(self, starts: Any, ends: Any) -> tuple[Any, Any]:
        """Return the half-open range of the tokens that overlap the bytes from `starts` to `ends`."""
        return self.token_byte_offsets.searchsorted(starts, "right") - 1, self.token_byte_offsets.searchsorted(ends)

    def get_span(self, window: int, start: int, end: int) -> DocumentSpan:
        window_start, window_end = self.texts.byte_offsets[window].tolist()
        first, stop = self.get_token_range(start, end)
        shift, data = self.shifts.item(window), self.texts.data.data
        byte_ranges = (
            (max(start - CONTEXT_LENGTH, window_start), start),
            (start, end),
            (end, min(end + CONTEXT_LENGTH, window_end)),
        )
        parts = [str(data[byte_start:byte_end], "utf-8", "ignore") for byte_start, byte_end in byte_ranges]
        return DocumentSpan(self.windows.doc_ixs.item(window), int(first) - shift, int(stop) - shift, *parts)


class WindowReader:
    """A reader of single windows that caches the last one. Retaining all aligned windows takes too much memory."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._last_window: dict[tuple[int, ...], WindowBatch] = {}

    def read_window(self, hit: tuple[int, ...]) -> WindowBatch:
        """Return a batch with only the window of `hit`, a (SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS) row."""
        if hit not in self._last_window:
            windows = self._lookup.get_windows(np.array([hit], np.int64))
            self._last_window = {hit: WindowBatch(self._lookup, windows)}
        return self._last_window[hit]


class Sources(NamedTuple):
    """The corpus occurrences of a value, one per document and in document order."""

    spans: list[DocumentSpan]
    is_complete: bool

    @classmethod
    def from_spans(cls, spans: list[DocumentSpan], is_complete: bool, detector: Detector) -> "Sources":
        """Select the first of `spans` in each document that is not a substring of a value that `detector` allows."""
        first_spans = {
            span.doc_ix: span for span in reversed(spans) if not detector.is_allowed(span.excerpt, *span.excerpt_range)
        }
        return cls(sorted(first_spans.values()), is_complete)

    def to_leak_fields(self, lookup: Lookup) -> dict[str, Any]:
        """Return the `Leak` fields of the first span."""
        return self.spans[0].to_leak_fields(lookup, len(self.spans), self.is_complete)


def find_canonical_spans(lookup: Lookup, value: CanonicalValue | None, max_documents: int) -> list[DocumentSpan]:
    """Return the spans that spell `value` in any format, from up to `max_documents` documents per anchor."""
    if value is None:
        return []
    results = (find_string_spans(lookup, anchor, max_documents, pattern=value.pattern) for anchor in value.anchors)
    return [span for spans, _ in results for span in spans]


def find_string_spans(
    lookup: Lookup, text: str, max_documents: int, whole_word: bool = False, pattern: re.Pattern[str] | None = None
) -> tuple[list[DocumentSpan], bool]:
    """Return a span of `text` in each of up to `max_documents` documents, and whether those are all of them.

    With a `pattern`, each span is the pattern's match that overlaps `text`, and a document without one is skipped.
    """
    matches = lookup.find_substring(text, max_documents, whole_word)
    if not (occurrences := matches.document_occurrences):
        return [], matches.exact
    byte_count = len(get_stripped_bytes(text, lookup.tokenizer))
    context_tokens = byte_count + _CONTEXT_TOKENS
    hits = np.array([(shard, rank, context_tokens, context_tokens) for shard, rank, _ in occurrences], np.int64)
    spans = []
    for rows, windows in lookup.iter_windows(hits):
        batch = WindowBatch(lookup, windows)
        for window, occurrence in enumerate(occurrences[rows]):
            start = batch.hit_byte_offsets.item(window) - occurrence.byte_offset
            span = batch.get_span(window, start, start + byte_count)
            if pattern is None:
                spans.append(span)
            elif byte_range := _find_overlapping_match(pattern, span):
                spans.append(batch.get_span(window, start + byte_range[0], start + byte_range[1]))
    return sorted(spans), matches.exact


def _find_overlapping_match(pattern: re.Pattern[str], span: DocumentSpan) -> tuple[int, int] | None:
    """Return the byte range, relative to the start of `span`, of a match of `pattern` that overlaps it, or None."""
    start, end = span.excerpt_range
    for match in pattern.finditer(span.excerpt):
        if match.start() < end and start < match.end():
            offset = len(span.excerpt[: match.start()].encode()) - len(span.before.encode())
            return offset, offset + len(match[0].encode())
    return None


def count_shared_punctuation(text: str, start: int, end: int, doc_before: str, doc_after: str) -> tuple[int, int]:
    """Return how many punctuation marks `text` shares with `doc_before` before `start`, and `doc_after` after `end`."""
    before, after = text[max(start - len(doc_before), 0) : start], text[end : end + len(doc_after)]
    return _count_leading_punctuation(before[::-1], doc_before[::-1]), _count_leading_punctuation(after, doc_after)


def _count_leading_punctuation(text: str, doc_text: str) -> int:
    """Return the length of the punctuation that both texts start with. A backslash may start an escape."""
    for length, (character, doc_character) in enumerate(zip(text, doc_text, strict=False)):
        if character != doc_character or character.isalnum() or character.isspace() or character == "\\":
            return length
    return min(len(text), len(doc_text))
