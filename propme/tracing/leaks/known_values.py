"""Leaks of known values: those that occur in a generation but not in its prompt, whether or not a document has them.

A scan plans its searches in a dry run that finds nothing, so no search here depends on the result of another.
"""

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from propme.formats.results import NO_DOCUMENT, Generation, Leak
from propme.sensitive import ACCOUNT, EMAIL, PHONE, Detector
from propme.sensitive.canonical import CanonicalValue, canonicalize
from propme.sensitive.known_values import MIN_NUMBER_DIGITS, KnownValue, ValueTable, is_phone_number
from propme.sensitive.rules.prefilters import extract_digits
from propme.tracing.leaks.sources import (
    MAX_VALUE_DOCUMENTS,
    DocumentSpan,
    Sources,
    find_canonical_spans,
    find_string_spans,
)
from propme.tracing.lookup import Lookup

_MAX_MIXED_CASE_WORDS = 3  # Up to this many words are searched for in every combination of lower and title case.
_LETTERS = re.compile(r"([^\W\d_]+)")


class _Occurrence(NamedTuple):
    """A known value that ends in a generation. `start` is negative if it starts in the prompt."""

    start: int
    end: int
    text: str
    key_indices: list[int]


class KnownValueFinder:
    """A finder of the values of `table` in generations, and of their sources in the corpus."""

    def __init__(self, lookup: Lookup, table: ValueTable, detector: Detector) -> None:
        self._lookup, self._table, self._detector = lookup, table, detector
        self._find_cached_source = lru_cache(maxsize=1 << 12)(self._find_source)

    def add_leaks(self, generation: Generation, detected_leaks: list[Leak]) -> list[Leak]:
        """Return the known values that `generation` leaks, and the `detected_leaks` that none of them covers."""
        leaks = []
        for start, end, text, key_indices in self._select_occurrences(generation):
            fields = self._find_cached_source(key_indices[0], text)
            leak = Leak(kind="secret", char_start=max(start, 0), char_end=end, edit_share=0.0, **fields)
            duplicates = [other for other in detected_leaks if _covers(leak, other, generation.text)]
            detected_leaks = [other for other in detected_leaks if other not in duplicates]
            if not leak.has_document:  # The detector may have found the same value in another spelling.
                equal_leaks = (other for other in duplicates if _covers(other, leak, generation.text))
                leak = replace(next(equal_leaks, leak), secret_kind=leak.secret_kind)
            leaks.append(leak)
        return leaks + detected_leaks

    def _select_occurrences(self, generation: Generation) -> list[_Occurrence]:
        """Return the occurrences whose value the prompt lacks. Of two that overlap, the longer is selected."""
        occurrences = list(self._iter_occurrences(generation))
        if not occurrences:
            return []
        prompt_keys = {match.key_index for match in self._table.matcher.find_matches(generation.prompt or "")}
        selected, is_covered = [], bytearray(len(generation.text))
        for occurrence in sorted(occurrences, key=lambda item: (item.start - item.end, item.start)):
            start, end = max(occurrence.start, 0), occurrence.end
            if prompt_keys.isdisjoint(occurrence.key_indices) and is_covered.find(1, start, end) < 0:
                is_covered[start:end] = b"\1" * (end - start)
                selected.append(occurrence)
        return selected

    def _iter_occurrences(self, generation: Generation) -> Iterator[_Occurrence]:
        """Yield the occurrences that are not allowed. A stripped text is tried with and without a separating space."""
        prompt, text = generation.prompt or "", generation.text
        heads = [f"{prompt} " if prompt else ""]
        if prompt[-1:].strip() and (generation.unstripped or text)[:1].strip():
            heads.append(prompt)
        for head in heads:
            joined_text = head + text
            keys_by_range: dict[tuple[int, int], list[int]] = {}
            for start, end, key_index in self._table.matcher.find_matches(joined_text):
                keys_by_range.setdefault((start, end), []).append(key_index)
            for (start, end), key_indices in keys_by_range.items():
                if end > len(head) and not self._detector.is_allowed(joined_text, start, end):
                    yield _Occurrence(start - len(head), end - len(head), joined_text[start:end], key_indices)

    def _find_source(self, key_index: int, generated_text: str) -> dict[str, Any]:
        """Return the `Leak` fields for the value with `key_index`, which a generation spells as `generated_text`."""
        value = self._table.get_value(key_index)
        spans: list[DocumentSpan] = []
        is_complete = True
        for spelling in dict.fromkeys([*_list_case_variants(value.text), generated_text]):
            spelling_spans, has_all = find_string_spans(self._lookup, spelling, MAX_VALUE_DOCUMENTS, whole_word=True)
            spans += filter(self._is_whole_value, spelling_spans)
            is_complete &= has_all
        spans += find_canonical_spans(self._lookup, _canonicalize_value(value), MAX_VALUE_DOCUMENTS)
        sources = Sources.from_spans(spans, is_complete, self._detector)
        if not sources.spans:
            return _describe_missing_source(value, is_complete)
        return sources.to_leak_fields(self._lookup) | {"secret_kind": value.kind}

    def _is_whole_value(self, span: DocumentSpan) -> bool:
        """Return whether `span` matches in its context. The corpus search knows only ASCII word boundaries."""
        start, end = span.excerpt_range
        return any(match.start < end and start < match.end for match in self._table.matcher.find_matches(span.excerpt))


def _describe_missing_source(value: KnownValue, is_complete: bool) -> dict[str, Any]:
    """Return the `Leak` fields of a `value` that no document contains. Its source is the record that lists it."""
    return {
        "secret_kind": value.kind,
        "tokens": 0,
        "copies": 0,
        "copies_is_lower_bound": not is_complete,
        "doc_ix": NO_DOCUMENT,
        "id": value.record_id,
        "source": f"known values: {value.source}",
        "doc_start": 0,
        "doc_end": 0,
        "doc_text": value.text,
        "doc_before": "",
        "doc_after": "",
    }


def _list_case_variants(text: str) -> list[str]:
    """Return the likely spellings of `text` in a document, since a corpus can only be searched for exact strings."""
    variants = [text, text.lower(), text.title(), text.capitalize(), text.upper()]
    parts = _LETTERS.split(text.lower())
    if len(parts) // 2 <= _MAX_MIXED_CASE_WORDS:
        variants += map("".join, itertools.product(*(dict.fromkeys((part, part.title())) for part in parts)))
    return variants


def _canonicalize_value(value: KnownValue) -> CanonicalValue | None:
    """Return the other spellings of an e-mail address or a long number, or None for any other `value`."""
    if re.fullmatch(r"[^@\s]+@[^@\s]+", value.text):
        return canonicalize(value.text, EMAIL)
    if len(extract_digits(value.text)) < MIN_NUMBER_DIGITS:
        return None
    return canonicalize(value.text, PHONE if is_phone_number(value) and not _LETTERS.search(value.text) else ACCOUNT)


def _covers(outer: Leak, inner: Leak, text: str) -> bool:
    """Return whether `outer` contains every letter and digit of `inner`. Both are ranges of `text`."""
    positions = range(inner.char_start, inner.char_end)
    return all(outer.char_start <= position < outer.char_end for position in positions if text[position].isalnum())
