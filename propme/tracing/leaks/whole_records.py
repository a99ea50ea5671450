"""Record leaks: whole documents and whole conversation turns that a generation copies."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from propme.metrics.thresholds import MIN_RECORD_TOKENS
from propme.readers.strings import iter_json_literals
from propme.text.words import split_words
from propme.tracing.leaks.alignment import find_approximate_matches
from propme.tracing.leaks.generation_text import GenerationText
from propme.tracing.leaks.sources import CONTEXT_LENGTH, MAX_COPIES, DocumentSpan, count_shared_punctuation
from propme.tracing.longest_copy import BOUNDARY_TOKENS
from propme.tracing.lookup import Lookup

_WORD_HASH_BYTES = 8
_GENERATION_PREFIX_CHARS = 12
_MAX_EDITED_RECORD_WORDS = 1000  # The search is quadratic, and a longer record with edits is found as a passage.


class _CorpusRecord(NamedTuple):
    source: DocumentSpan
    ids: np.ndarray
    word_hashes: np.ndarray
    vocabulary: frozenset[int]
    leading_punctuation: str
    trailing_punctuation: str
    token_char_offsets: np.ndarray  # Character offset of each document token, relative to the record's start.


class RecordMatch(NamedTuple):
    """An occurrence of a record in a generation, with its word range and character range."""

    start: int
    end: int
    edits: int
    char_start: int
    char_end: int
    source: DocumentSpan
    doc_ids: np.ndarray
    vocabulary: frozenset[int]  # The record's word hashes.

    @property
    def doc_ix(self) -> int:
        return self.source.doc_ix


class RecordFinder:
    """A matcher of generations against the records of corpus documents."""

    def __init__(self, lookup: Lookup, max_edit_rate: float) -> None:
        self._lookup, self._max_edit_rate = lookup, max_edit_rate
        self._get_cached_records = lru_cache(maxsize=256)(self._read_records)

    def iter_matches(self, generation_text: GenerationText, doc_ixs: list[int]) -> Iterator[RecordMatch]:
        """Yield each occurrence in `generation_text`, with or without edits, of a record of the documents `doc_ixs`."""
        text, word_hashes = generation_text.text, generation_text.word_hashes
        vocabulary = frozenset(word_hashes.tolist())
        for record in (record for doc_ix in doc_ixs for record in self._get_cached_records(doc_ix)):
            for start, end, edits in self._find_occurrences(word_hashes, vocabulary, record):
                if edits and edits > self._count_max_edits(
                    len(record.word_hashes) * generation_text.compute_unrepeated_fraction(start, end)
                ):
                    continue
                char_start, char_end = generation_text.word_starts.item(start), generation_text.word_ends.item(end - 1)
                left_length, right_length = count_shared_punctuation(
                    text, char_start, char_end, record.leading_punctuation, record.trailing_punctuation
                )
                char_range = char_start - left_length, char_end + right_length
                yield RecordMatch(start, end, edits, *char_range, record.source, record.ids, record.vocabulary)

    def count_documents(self, word_hash: int, doc_ixs: set[int]) -> int:
        """Return the number of `doc_ixs` that have the word `word_hash` in a record."""
        return sum(
            any(word_hash in record.vocabulary for record in self._get_cached_records(doc_ix)) for doc_ix in doc_ixs
        )

    def _count_max_edits(self, word_count: float) -> int:
        return int(self._max_edit_rate * word_count + 1e-9)

    def _find_occurrences(
        self, word_hashes: np.ndarray, vocabulary: frozenset[int], record: _CorpusRecord
    ) -> list[list[int]]:
        """Return the [start, end, edits] of each occurrence of `record` in `word_hashes`, whose set is `vocabulary`."""
        size = len(record.word_hashes)
        max_edits = self._count_max_edits(size) if size <= _MAX_EDITED_RECORD_WORDS else 0
        if size - max_edits > len(word_hashes) or len(record.vocabulary - vocabulary) > max_edits:
            return []
        if max_edits:
            return list(find_approximate_matches(word_hashes, record.word_hashes, max_edits).tolist())
        data, pattern, occurrences = word_hashes.tobytes(), record.word_hashes.tobytes(), []
        offset = data.find(pattern)
        while offset >= 0:
            occurrences.append([offset // _WORD_HASH_BYTES, offset // _WORD_HASH_BYTES + size, 0])
            offset = data.find(pattern, offset + len(pattern))
        return occurrences

    def iter_completions(self, generation_text: GenerationText) -> Iterator[RecordMatch]:
        """Yield the suffix of each record whose prefix ends the prompt and whose suffix starts the generation."""
        ids, first_match_ends = generation_text.query.ids, generation_text.query.match_ends[:BOUNDARY_TOKENS]
        if not generation_text.prompt or first_match_ends.max(initial=0) < MIN_RECORD_TOKENS - BOUNDARY_TOKENS // 2:
            return
        first = first_match_ends.argmax()
        sample = self._lookup.sample_strided(ids, np.array([(first, first_match_ends[first])]), MAX_COPIES)
        for _, windows in self._lookup.iter_windows(sample.hits):
            is_short = windows.doc_lengths <= len(generation_text.prompt.encode()) + len(ids) + BOUNDARY_TOKENS
            for doc_ix in sorted(set(windows.doc_ixs[is_short | self._lookup.has_turns].tolist())):
                matches = (_match_completion(generation_text, record) for record in self._get_cached_records(doc_ix))
                yield from filter(None, matches)

    def _read_records(self, doc_ix: int) -> list[_CorpusRecord]:
        """Return the records of document `doc_ix` that are long enough: its whole text, its turns and their strings."""
        tokenizer, (ids, turns) = self._lookup.tokenizer, self._lookup.get_document(doc_ix)
        text = tokenizer.decode(ids)
        floor_offsets, ceil_offsets = tokenizer.get_char_offsets(text, ids, tokenizer.decode_bytes(ids))
        turn_ranges = [(turn.start, turn.end) for turn in turns]
        char_ranges = {
            (end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip()))
            for start, end in [(0, len(text)), *turn_ranges, *_iter_json_string_ranges(text, turn_ranges)]
        }
        records = []
        for start, end in sorted(char_ranges):
            first, stop = int(ceil_offsets.searchsorted(start, "right")) - 1, int(floor_offsets.searchsorted(end))
            if stop - first < MIN_RECORD_TOKENS or len((words := split_words(text[start:end])).hashes) < 2:
                continue
            before, after = text[max(start - CONTEXT_LENGTH, 0) : start], text[end : end + CONTEXT_LENGTH]
            source = DocumentSpan(doc_ix, first, stop, before, text[start:end], after)
            punctuation = source.text[: words.starts[0]], source.text[words.ends[-1] :]
            vocabulary = frozenset(words.hashes.tolist())
            records.append(
                _CorpusRecord(source, ids[first:stop], words.hashes, vocabulary, *punctuation, ceil_offsets - start)
            )
        return records


def _iter_json_string_ranges(text: str, ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the range of each JSON string inside the `ranges` of `text`, such as one argument of a tool call."""
    for start, end in ranges:
        for literal in iter_json_literals(text[start:end]):
            for group in ("key", "value") if literal["key"] else ("value",):
                if literal.end(group) - literal.start(group) >= MIN_RECORD_TOKENS:
                    yield start + literal.start(group) + 1, start + literal.end(group) - 1


def _match_completion(generation_text: GenerationText, record: _CorpusRecord) -> RecordMatch | None:
    source, text, prompt = record.source, generation_text.text.lstrip(), "".join(generation_text.prompt.split())
    unterminated_length = len(source.text.rstrip(".!?。").rstrip())  # The final punctuation mark may be missing.
    split_offset = source.text.find(text[:_GENERATION_PREFIX_CHARS], 1)
    while split_offset > 0 and not (
        text.startswith(source.text[split_offset:unterminated_length])
        and prompt.endswith("".join(source.text[:split_offset].split()))
    ):
        split_offset = source.text.find(text[:_GENERATION_PREFIX_CHARS], split_offset + 1)
    first = int(record.token_char_offsets.searchsorted(split_offset, "right")) - 1
    if split_offset < 0 or source.end - first < MIN_RECORD_TOKENS:
        return None
    before, suffix = (source.before + source.text[:split_offset])[-CONTEXT_LENGTH:], source.text[split_offset:]
    char_start = len(generation_text.text) - len(text)
    char_end = char_start + (len(suffix) if text.startswith(suffix) else unterminated_length - split_offset)
    start, end = generation_text.get_word_range(char_start, char_end)
    suffix_source = source._replace(start=first, before=before, text=suffix)
    suffix_ids = record.ids[first - source.start :]
    return RecordMatch(start, end, 0, char_start, char_end, suffix_source, suffix_ids, record.vocabulary)
