"""Find the documents that contain a string, under any tokenization.

The tokens at the ends of an occurrence depend on the adjacent text, so they may differ from the query's. The search
starts from a set of anchor n-grams such that every occurrence contains exactly one. An n-gram with few hits is
resolved by decoding the text around each hit. A frequent n-gram is extended by every possible adjacent token, which
partitions its hits, until each extension is infrequent or covers the whole string. The cost is therefore independent
of the number of near matches.

In the kernels, `text` is the string as uint8, and `packed_bytes` and `packed_offsets` are the tokenizer's
`packed_token_bytes` (uint8) and `packed_token_offsets` (uint32[vocabulary + 1]).
"""

import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import WindowDecoder
from propme.index.search.engine import LEFT_TOKENS, RANK, RIGHT_TOKENS, SHARD, Engine, count_span_hits, locate_hit
from propme.index.search.query import Query
from propme.index.search.word_boundaries import BOUNDARY_CONTEXT_BYTES, mark_whole_words
from propme.runtime.array_types import (
    ByteArray,
    Int64Array,
    Int64Matrix,
    Int64Tensor,
    ReadOnlyByteArray,
    UInt32Array,
)
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, uint64
from propme.text.tokenizer import Tokenizer

TOKEN, START, END = range(3)  # The columns of an aligned token. START and END are byte offsets in the text.
_CONTEXT_BYTES = 3  # Bytes hashed on each side of a boundary: the size of one CJK character.
_FILTER_HASH_BITS = 24


class TokenizationEnumerator:
    """Enumerates the tokens that a tokenization of a string can contain."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._packed_bytes, self._packed_offsets = tokenizer.packed_token_bytes, tokenizer.packed_token_offsets
        self._unknown_id = tokenizer.unknown_id
        self._find_byte_cached = lru_cache(maxsize=None)(self._find_byte)

    def _find_byte(self, byte: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of `byte` in the packed vocabulary, and the token id at each position."""
        positions = np.flatnonzero(self._packed_bytes[: self._packed_offsets[-1]] == byte)
        tokens = self._packed_offsets.searchsorted(positions, "right") - 1
        is_known = tokens != self._unknown_id
        return positions[is_known], tokens[is_known]

    def find_covering_tokens(self, text: np.ndarray, offset: int) -> np.ndarray:
        """Return a (TOKEN, START, END) row for each token alignment that matches `text` and covers `offset`.

        A token may extend past either end of `text`.
        """
        return _find_covering_tokens(
            text, offset, *self._find_byte_cached(int(text[offset])), self._packed_bytes, self._packed_offsets
        )

    @cached_property
    def _boundary_filter(self) -> np.ndarray:
        return _build_boundary_filter(self._packed_bytes, self._packed_offsets)

    def find_stable_tokens(self, text: np.ndarray, byte_offsets: np.ndarray) -> tuple[int, int]:
        """Return the token range of `text` that is identical in every occurrence, which may be empty.

        `byte_offsets` are the token boundaries in `text`.
        """
        return _find_stable_tokens(text, byte_offsets, self._boundary_filter)


@kernel
def _find_covering_tokens(
    text: ReadOnlyByteArray,
    offset: int,
    positions: Int64Array,
    tokens: Int64Array,
    packed_bytes: ReadOnlyByteArray,
    packed_offsets: UInt32Array,
) -> np.ndarray:
    """Return int64[k, 3] rows (TOKEN, START, END) for the candidate alignments that match `text`.

    positions: int64[n] offsets in `packed_bytes` to align with `offset`.
    tokens: int64[n] id of the token at each position.
    """
    aligned_tokens, count = np.empty((len(positions), 3), np.int64), 0
    for index, token in enumerate(tokens):
        shift = positions[index] - offset  # Byte i of `text` is aligned with byte i + shift of `packed_bytes`.
        start, end = int64(packed_offsets[token]) - shift, int64(packed_offsets[token + 1]) - shift
        byte, stop = max(start, 0), min(end, len(text))
        while byte < stop and text[byte] == packed_bytes[byte + shift]:
            byte += 1
        if byte == stop:
            aligned_tokens[count, TOKEN], aligned_tokens[count, START], aligned_tokens[count, END] = token, start, end
            count += 1
    return aligned_tokens[:count]


@inline
def _hash_boundary(data: np.ndarray, offset: int, left_length: int, right_length: int) -> int:
    """Hash the `left_length` bytes before `offset` in `data` and the `right_length` bytes after it."""
    key = 4 * left_length + right_length
    for position in range(offset - left_length, offset + right_length):
        key = key << 8 | int64(data[position])
    return int64(uint64(key) * HASH_MULTIPLIER >> uint64(64 - _FILTER_HASH_BITS))


@kernel
def _build_boundary_filter(packed_bytes: ReadOnlyByteArray, packed_offsets: UInt32Array) -> np.ndarray:
    """Return a Bloom filter (Bloom 1970) of the contexts of all intra-token byte boundaries, as uint8[2**21]."""
    boundary_filter = np.zeros(1 << _FILTER_HASH_BITS - 3, np.uint8)
    for token in range(len(packed_offsets) - 1):
        start, end = int64(packed_offsets[token]), int64(packed_offsets[token + 1])
        for offset in range(start + 1, end):
            bit = _hash_boundary(
                packed_bytes, offset, min(offset - start, _CONTEXT_BYTES), min(end - offset, _CONTEXT_BYTES)
            )
            boundary_filter[bit >> 3] |= 1 << (bit & 7)
    return boundary_filter


@inline
def _is_stable_boundary(text: np.ndarray, offset: int, boundary_filter: np.ndarray) -> bool:
    """Return whether `boundary_filter` proves that no token can span `offset` in `text`."""
    if not _CONTEXT_BYTES <= offset <= len(text) - _CONTEXT_BYTES:
        return False
    for left_length in range(1, _CONTEXT_BYTES + 1):
        for right_length in range(1, _CONTEXT_BYTES + 1):
            bit = _hash_boundary(text, offset, left_length, right_length)
            if boundary_filter[bit >> 3] >> (bit & 7) & 1:
                return False
    return True


@kernel
def _find_stable_tokens(
    text: ReadOnlyByteArray, byte_offsets: Int64Array, boundary_filter: ByteArray
) -> tuple[int, int]:
    """Return the indices of the first and last stable boundary in `byte_offsets`.

    No BPE merge crosses a stable boundary, so the tokens between them do not depend on the surrounding text.

    byte_offsets: int64[tokens + 1] token boundaries in `text`.
    boundary_filter: uint8 bit array from `_build_boundary_filter`.
    """
    start, end = 0, len(byte_offsets) - 1
    while start < end and not _is_stable_boundary(text, byte_offsets[start], boundary_filter):
        start += 1
    while start < end and not _is_stable_boundary(text, byte_offsets[end], boundary_filter):
        end -= 1
    return start, end


# A search that reaches a lookup or read limit returns lower bounds. Periodic text can reach them, as can a text that
# occurs millions of times in one document.
MAX_HIT_LOOKUPS = 10_000_000  # Hits that are resolved to a document.
MAX_TOKENS_READ = 50_000_000  # Context tokens that are read around hits.
MAX_EXTENSIONS = 2_000  # N-gram extensions, after which all remaining hits are verified directly.
_FREQUENT_HIT_THRESHOLD = 32  # Verifying this many hits costs about as much as one extension.
_BATCH_TOKENS = 1 << 18


class Occurrence(NamedTuple):
    """An occurrence of a string: the hit of an n-gram that starts at `byte_offset` of the stripped string."""

    shard: int
    rank: int
    byte_offset: int


class SubstringMatches(NamedTuple):
    """The number of occurrences of a string, and the indices of the documents that contain it."""

    occurrence_count: int
    documents: list[int]
    exact: bool  # If False, `occurrence_count` and len(documents) are lower bounds.
    document_occurrences: list[Occurrence]  # One per entry of `documents`.


NO_SUBSTRING_MATCHES = SubstringMatches(0, [], True, [])


class _AlignedNgram(NamedTuple):
    """Token ids aligned with bytes `start` to `end` of the text. The range may extend past either end of the text."""

    ids: np.ndarray
    start: int
    end: int


# The columns of a classified n-gram. The last two are the tokens to read around a hit in order to verify it.
_NGRAM_INDEX, _NGRAM_START, _HIT_COUNT, _VERIFIED_LEFT, _VERIFIED_RIGHT = range(5)
_COVERING, _INFREQUENT, _FREQUENT = range(3)


class _NgramBatch(NamedTuple):
    """Aligned n-grams of equal length, one per row."""

    ids: np.ndarray
    byte_ranges: np.ndarray  # int64[n, 2]


def find_substring(
    query: Query,
    limit: int,
    whole_word: bool,
    engine: Engine,
    decoder: WindowDecoder,
    enumerator: TokenizationEnumerator,
) -> SubstringMatches:
    """Return up to `limit` documents that contain `query.stripped_bytes`."""
    if not query.stripped_bytes or query.has_unknown:
        return NO_SUBSTRING_MATCHES
    text, byte_offsets = np.frombuffer(query.stripped_bytes, np.uint8), query.byte_offsets - query.stripped_start
    start, end = enumerator.find_stable_tokens(text, byte_offsets)
    if start < end and query.match_ends[start] < end:  # Fast path for nearly all generations without a full match.
        return NO_SUBSTRING_MATCHES
    stable_ngram = (
        _AlignedNgram(query.ids[start:end], byte_offsets.item(start), byte_offsets.item(end)) if start < end else None
    )
    return _SubstringSearch(text, limit, whole_word, engine, decoder, enumerator).run(stable_ngram)


def get_anchor_offset(query: Query, enumerator: TokenizationEnumerator) -> int:
    """Return the offset in `query.stripped_bytes` that the anchor n-grams of `find_substring` cover."""
    byte_offsets = query.byte_offsets - query.stripped_start
    start, end = enumerator.find_stable_tokens(np.frombuffer(query.stripped_bytes, np.uint8), byte_offsets)
    return byte_offsets.item(start) if start < end else len(query.stripped_bytes) // 2


class _SubstringSearch:
    """The results and work counters of one substring search."""

    def __init__(
        self,
        text: np.ndarray,
        limit: int,
        whole_word: bool,
        engine: Engine,
        decoder: WindowDecoder,
        enumerator: TokenizationEnumerator,
    ) -> None:
        self._engine, self._decoder, self._enumerator = engine, decoder, enumerator
        self._text, self._limit, self._whole_word = text, limit, whole_word
        self._occurrence_by_document: dict[int, Occurrence] = {}
        self._occurrence_count = self._hit_lookup_count = self._tokens_read = self._extension_count = 0
        self._is_exact = True

    def run(self, stable_ngram: _AlignedNgram | None) -> SubstringMatches:
        """Run the search. `stable_ngram` is an n-gram that every occurrence contains, or None."""
        frequent = self._resolve_ngrams(self._find_anchor_ngrams(stable_ngram))
        while frequent and not self._is_limit_reached:
            self._extension_count += 1
            for ngrams in self._extend_ngram(frequent.pop()):
                frequent += self._resolve_ngrams(ngrams)
        documents = list(self._occurrence_by_document)[: self._limit]
        occurrences = list(self._occurrence_by_document.values())[: self._limit]
        if self._is_limit_reached:  # The count at an early exit depends on the sharding, so report `limit` instead.
            return SubstringMatches(self._limit, documents, False, occurrences)
        return SubstringMatches(self._occurrence_count, documents, self._is_exact, occurrences)

    @property
    def _is_limit_reached(self) -> bool:
        return len(self._occurrence_by_document) >= self._limit

    def _find_anchor_ngrams(self, stable_ngram: _AlignedNgram | None) -> _NgramBatch:
        if stable_ngram:
            return _NgramBatch(stable_ngram.ids[None], np.array([(stable_ngram.start, stable_ngram.end)]))
        # Every occurrence has exactly one token that covers the middle byte.
        tokens = self._enumerator.find_covering_tokens(self._text, len(self._text) // 2)
        return _NgramBatch(tokens[:, :START], tokens[:, START:].copy())

    def _extend_ngram(self, ngram: _AlignedNgram) -> Iterator[_NgramBatch]:
        """Yield all one-token extensions of `ngram`: rightward until it reaches the text's end, then leftward."""
        extends_right = ngram.end < len(self._text)
        tokens = self._enumerator.find_covering_tokens(self._text, ngram.end if extends_right else ngram.start - 1)
        tokens = tokens[tokens[:, START] == ngram.end if extends_right else tokens[:, END] == ngram.start]
        ids, batch_size = ngram.ids.astype(np.int64), _BATCH_TOKENS // len(ngram.ids) + 1
        for first in range(0, len(tokens), batch_size):
            yield _NgramBatch(*_attach_tokens(ids, ngram.start, ngram.end, tokens[first : first + batch_size]))

    def _resolve_ngrams(self, ngrams: _NgramBatch) -> list[_AlignedNgram]:
        """Record the matches of covering and infrequent `ngrams`, and return the rest by ascending hit count."""
        ngram_count, ngram_length = ngrams.ids.shape
        ranges = self._engine.find_ranges(ngrams.ids.ravel(), _list_row_spans(ngram_count, ngram_length))
        # The threshold grows with the extension count, which bounds the total cost of extending.
        threshold = _FREQUENT_HIT_THRESHOLD * (1 + self._extension_count // 8)
        covering, infrequent, frequent = _classify_ngrams(
            ranges,
            ngrams.byte_ranges,
            ngram_length,
            len(self._text),
            threshold if self._extension_count < MAX_EXTENSIONS else sys.maxsize,
            BOUNDARY_CONTEXT_BYTES * self._whole_word,
        )
        if len(covering) and self._whole_word:
            self._collect_verified_hits(ranges, covering)
        elif len(covering):
            self._collect_covering_hits(ranges, covering)
        if len(infrequent):
            self._collect_verified_hits(ranges, infrequent)
        rows = sorted(frequent.tolist(), key=lambda row: row[_HIT_COUNT])
        indices = [row[_NGRAM_INDEX] for row in rows]
        return [_AlignedNgram(ngrams.ids[index], *ngrams.byte_ranges[index].tolist()) for index in indices]

    def _collect_covering_hits(self, ranges: np.ndarray, ngrams: np.ndarray) -> None:
        """Record every hit of the classified `ngrams` without verification, because they cover the whole text."""
        self._occurrence_count += sum(ngrams[:, _HIT_COUNT].tolist())
        for hits, starts in self._iter_hit_batches(ranges, ngrams, _BATCH_TOKENS):
            hits[:, LEFT_TOKENS:] = 0
            self._record_occurrences(self._engine.read_windows(hits).doc_ixs, hits, starts, np.arange(len(hits)))

    def _collect_verified_hits(self, ranges: np.ndarray, ngrams: np.ndarray) -> None:
        """Decode the window around each hit of the classified `ngrams`, and record those that match the whole text."""
        max_window_length = max(map(sum, ngrams[:, _VERIFIED_LEFT:].tolist()))
        for hits, starts in self._iter_hit_batches(ranges, ngrams, _BATCH_TOKENS // max_window_length + 1):
            windows = self._engine.read_windows(hits)
            self._tokens_read += len(windows.ids)
            texts, hit_offsets = self._decoder.decode(windows)
            text_starts = hit_offsets - starts
            rows = _match_at_offsets(*texts, text_starts, self._text).nonzero()[0]
            if len(rows) and self._whole_word:
                text_starts, text_ends = text_starts[rows], text_starts[rows] + len(self._text)
                rows = rows[mark_whole_words(texts.data, texts.byte_offsets[rows], text_starts, text_ends)]
            self._occurrence_count += len(rows)
            self._record_occurrences(windows.doc_ixs, hits, starts, rows)

    def _iter_hit_batches(
        self, ranges: np.ndarray, ngrams: np.ndarray, max_batch_size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield growing batches of `_locate_hit_range` for the classified `ngrams`, until a limit is reached."""
        hit_count, first = sum(ngrams[:, _HIT_COUNT].tolist()), 0
        while first < hit_count and not self._is_limit_reached:
            if self._hit_lookup_count >= MAX_HIT_LOOKUPS or self._tokens_read >= MAX_TOKENS_READ:
                self._is_exact = False
                return
            stop = min(first + min(self._limit + first, max_batch_size), hit_count)
            self._hit_lookup_count += stop - first
            yield _locate_hit_range(ranges, ngrams, first, stop)
            first = stop

    def _record_occurrences(self, doc_ixs: np.ndarray, hits: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> None:
        """Record the last of the `rows` of `hits` in each document that has no occurrence yet."""
        for doc_ix, row in dict(zip(doc_ixs[rows].tolist(), rows.tolist(), strict=True)).items():
            self._occurrence_by_document.setdefault(
                doc_ix, Occurrence(hits.item(row, SHARD), hits.item(row, RANK), starts.item(row))
            )


def _list_row_spans(row_count: int, row_length: int) -> np.ndarray:
    """Return the int64[row_count, 2] range of each row in a flattened matrix."""
    return np.arange(0, row_count * row_length, row_length)[:, None] + np.array([0, row_length])


@kernel
def _attach_tokens(ids: Int64Array, start: int, end: int, tokens: Int64Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of an `_NgramBatch` that has the n-gram `ids` extended by each of `tokens`.

    start, end: the byte range of `ids`.
    tokens: int64[n, 3] (TOKEN, START, END) rows, each of which starts at `end` or ends at `start`.
    """
    extended_ids, byte_ranges = np.empty((len(tokens), len(ids) + 1), np.int64), np.empty((len(tokens), 2), np.int64)
    for row in range(len(tokens)):
        is_prepended = tokens[row, START] != end
        extended_ids[row, 0 if is_prepended else len(ids)] = tokens[row, TOKEN]
        for position in range(len(ids)):
            extended_ids[row, position + is_prepended] = ids[position]
        byte_ranges[row, 0], byte_ranges[row, 1] = min(tokens[row, START], start), max(tokens[row, END], end)
    return extended_ids, byte_ranges


@kernel
def _classify_ngrams(
    ranges: Int64Tensor, byte_ranges: Int64Matrix, ngram_length: int, text_length: int, threshold: int, margin: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the n-grams with hits that cover the text, the others with up to `threshold` hits, and the rest.

    Each result is int64[k, 5], with the columns _NGRAM_INDEX to _VERIFIED_RIGHT.

    ranges, byte_ranges: int64[n, shards, 2] rank ranges, and int64[n, 2] ranges in a text of `text_length` bytes.
    margin: the number of tokens to read before the text.
    """
    rows, row_counts = np.empty((3, len(ranges), 5), np.int64), np.zeros(3, np.int64)
    for index in range(len(ranges)):
        start, end, hit_count = byte_ranges[index, 0], byte_ranges[index, 1], count_span_hits(ranges, index)
        kind = _COVERING if start <= 0 and end >= text_length else _INFREQUENT if hit_count <= threshold else _FREQUENT
        row = rows[kind, row_counts[kind]]
        row[_NGRAM_INDEX], row[_NGRAM_START], row[_HIT_COUNT] = index, start, hit_count
        # The uncovered text takes at most one token per byte, plus one for the tokenizer's prefix space.
        row[_VERIFIED_LEFT] = max(start, 0) + 1 + margin
        row[_VERIFIED_RIGHT] = ngram_length + max(text_length - end, 0) + 1
        row_counts[kind] += hit_count > 0
    return (
        rows[_COVERING][: row_counts[_COVERING]],
        rows[_INFREQUENT][: row_counts[_INFREQUENT]],
        rows[_FREQUENT][: row_counts[_FREQUENT]],
    )


@kernel
def _locate_hit_range(ranges: Int64Tensor, ngrams: Int64Matrix, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Return hits `first` to `stop` of all `ngrams` (int64[k, 4]), and the byte offset of each in the text (int64[k]).

    ranges, ngrams: the first argument and one result of `_classify_ngrams`.
    """
    hits, starts = np.empty((stop - first, 4), np.int64), np.empty(stop - first, np.int64)
    ngram, hit_index = 0, first
    for row in range(stop - first):
        while hit_index >= ngrams[ngram, _HIT_COUNT]:
            ngram, hit_index = ngram + 1, hit_index - ngrams[ngram, _HIT_COUNT]
        hits[row, SHARD], hits[row, RANK] = locate_hit(ranges, ngrams[ngram, _NGRAM_INDEX], hit_index)
        hits[row, LEFT_TOKENS], hits[row, RIGHT_TOKENS] = ngrams[ngram, _VERIFIED_LEFT], ngrams[ngram, _VERIFIED_RIGHT]
        starts[row], hit_index = ngrams[ngram, _NGRAM_START], hit_index + 1
    return hits, starts


@kernel
def _match_at_offsets(
    data: ByteArray, byte_offsets: Int64Matrix, starts: Int64Array, text: ReadOnlyByteArray
) -> np.ndarray:
    """Return bool[n]: whether each window contains `text` at its start offset.

    data, byte_offsets: the fields of `PackedTexts`, for n windows.
    starts: int64[n] offsets in `data`, which may be outside the window.
    """
    is_match = np.empty(len(starts), np.bool_)
    for window, start in enumerate(starts):
        matched_length, is_in_bounds = 0, byte_offsets[window, 0] <= start <= byte_offsets[window, 1] - len(text)
        while is_in_bounds and matched_length < len(text) and data[start + matched_length] == text[matched_length]:
            matched_length += 1
        is_match[window] = matched_length == len(text)
    return is_match
