"""A generation's longest copy: its longest verbatim span, measured in the tokens of the source document.

Token matches serve only as seeds. A generation is tokenized differently from a document wherever its text was truncated
or stripped, so each seed is extended bytewise around its hits. docs/tracing.md describes the rules.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import PackedVocabulary
from propme.index.search.engine import LEFT_TOKENS, RIGHT_TOKENS, Windows
from propme.index.search.query import Query, QueryBatch, strip_bytes
from propme.index.search.substring import Occurrence
from propme.metrics.thresholds import MIN_PASSAGE_TOKENS
from propme.runtime.array_types import BoolArray, Int64Array, Int64Matrix, ReadOnlyByteArray, UInt32Array
from propme.runtime.jit import inline, int64, kernel, uint64
from propme.runtime.offsets import compute_offsets, compute_row_offsets, split_rows
from propme.runtime.sorting import bisect_left, sort_indices
from propme.tracing.lookup import HITS_PER_SEED, Lookup
from propme.tracing.spans import find_maximal_matches

# A span of MIN_PASSAGE_TOKENS tokens or more is eligible only if it is not repetitive and does not repeat the prompt.
MIN_DISTINCT_TOKENS = 10  # Per MIN_PASSAGE_TOKENS tokens; fewer indicate repetition or whitespace.
_PROMPT_OVERLAP_TOKENS = MIN_PASSAGE_TOKENS // 2
_MIN_PROMPT_OVERLAP_BYTES = 10  # An n-gram with fewer non-whitespace bytes matches the prompt by chance.
_MAX_SEEDS = 4
BOUNDARY_TOKENS = 6  # Approximate maximum by which extension at both ends lengthens a seed.
_UNKNOWN_BYTE = b"\xff"  # Placeholder for the bytes of an unknown token; it never occurs in UTF-8.


class _VerbatimSpan(NamedTuple):
    """A verbatim match: the document's token ids, and the byte range that they cover in the generation."""

    ids: np.ndarray
    start: int
    end: int


_EMPTY_SPAN = _VerbatimSpan(np.empty(0, np.uint32), 0, 0)


class LongestCopy(NamedTuple):
    """The document's token ids and the text of a generation's longest copy."""

    ids: np.ndarray
    text: str  # Stripped of leading and trailing whitespace.

    @property
    def tokens(self) -> int:
        return len(self.ids)


def _count_tokens(span: _VerbatimSpan) -> int:
    return len(span.ids)


class CopyRequest(NamedTuple):
    """A generation whose longest copy is to be found."""

    query: Query
    prompt: str
    full_matches: list[Occurrence]  # The occurrences that `Lookup.find_copies` returned.
    try_newline_variants: bool  # Whether a text without a long copy is also measured with LF and with CRLF endings.


def find_longest_copies(lookup: Lookup, requests: Sequence[CopyRequest]) -> list[LongestCopy]:
    """Return the longest eligible verbatim copy for each of `requests`, which is not empty."""
    searches = [_CopySearch(lookup, request.query, request.prompt) for request in requests]
    occurrences = [request.full_matches[:HITS_PER_SEED] for request in requests]
    spans = _SearchBatch(lookup, searches).extend_occurrences(occurrences, [item.stripped_start for item in searches])
    if partial := [index for index, span in enumerate(spans) if span.end - span.start < len(searches[index].text)]:
        seed_spans = _SearchBatch(lookup, [searches[index] for index in partial]).extend_seeds()
        for index, span in zip(partial, seed_spans, strict=True):
            spans[index] = max(spans[index], span, key=_count_tokens)
    copies = map(_CopySearch.build_copy, searches, spans)
    return [_try_newline_variants(lookup, request, copy) for request, copy in zip(requests, copies, strict=True)]


def _try_newline_variants(lookup: Lookup, request: CopyRequest, longest: LongestCopy) -> LongestCopy:
    if request.try_newline_variants and longest.tokens < MIN_PASSAGE_TOKENS:
        with_lf = lookup.tokenizer.decode(request.query.ids).replace("\r\n", "\n")
        for text in (with_lf, with_lf.replace("\n", "\r\n")):
            query = lookup.build_query(lookup.tokenizer.encode_fast(text))
            (variant_copy,) = find_longest_copies(lookup, [CopyRequest(query, request.prompt, [], False)])
            if variant_copy.tokens >= max(MIN_PASSAGE_TOKENS, longest.tokens):
                longest = variant_copy
    return longest


class _CopySearch:
    """The bytes of one generation, and the rules that decide which of its verbatim spans are eligible."""

    def __init__(self, lookup: Lookup, query: Query, prompt: str) -> None:
        self._lookup, self.query, self._prompt = lookup, query, prompt
        tokenizer, joined = self._lookup.tokenizer, query.decoded_bytes
        if query.has_unknown:
            token_bytes = [tokenizer.token_bytes[token] for token in query.ids.tolist()]
            for position in np.flatnonzero(query.ids == tokenizer.unknown_id):
                token_bytes[position] = _UNKNOWN_BYTE * len(token_bytes[position])
            joined = b"".join(token_bytes)
        # Some tokenizers prepend a space that is not part of the generation; it gets byte offset -1.
        leading_space_length = int(tokenizer.adds_prefix_space and joined.startswith(b" "))
        self.text, self.byte_offsets = joined[leading_space_length:], query.byte_offsets - leading_space_length
        self.stripped_start = query.stripped_start - leading_space_length
        self.stripped_end = self.stripped_start + len(query.stripped_bytes)

    def select_span(self, window_ids: np.ndarray, rows: np.ndarray) -> _VerbatimSpan:
        """Return the first eligible span among `rows` of `_extend_windows`."""
        for row in rows:
            first, last, start, end = row.tolist()
            ids = window_ids[first:last]
            if len(ids) < MIN_PASSAGE_TOKENS or self.mark_eligible_windows(ids).any():
                return _VerbatimSpan(ids, start, end)
        return _EMPTY_SPAN

    def build_copy(self, best: _VerbatimSpan) -> LongestCopy:
        """Return the longest copy, given the `best` span through the sampled hits."""
        # The sampled hits may miss the only document that also contains the generation's first or last word. Run a
        # substring search where that could bring the copy to MIN_PASSAGE_TOKENS tokens.
        for start, end in self._get_boundary_extensions(best):
            stripped_bytes = strip_bytes(self.text[start:end])
            occurrences = self._lookup.find_substring(stripped_bytes.decode(), HITS_PER_SEED).document_occurrences
            string_start = self.text.find(stripped_bytes, start)
            (span,) = _SearchBatch(self._lookup, [self]).extend_occurrences([occurrences], [string_start])
            best = max(best, span, key=_count_tokens)
        start = max(best.start, 0)  # It is -1 if the copy includes the tokenizer's prefix space.
        return LongestCopy(best.ids, strip_bytes(self.text[start : best.end]).decode())

    def _get_boundary_extensions(self, span: _VerbatimSpan) -> list[tuple[int, int]]:
        """Return byte ranges that extend `span` to an end of the generation within `BOUNDARY_TOKENS` of it.

        The result is empty unless `span` is slightly shorter than `MIN_PASSAGE_TOKENS` tokens.
        """
        if not MIN_PASSAGE_TOKENS - 2 * BOUNDARY_TOKENS <= len(span.ids) < MIN_PASSAGE_TOKENS:
            return []
        start, end = max(span.start, self.stripped_start), min(span.end, self.stripped_end)
        stripped_first, first, last, stripped_last = self.byte_offsets.searchsorted(
            [self.stripped_start, start, end, self.stripped_end]
        )
        starts = {start, self.stripped_start} if first - stripped_first <= BOUNDARY_TOKENS else {start}
        ends = {end, self.stripped_end} if stripped_last - last <= BOUNDARY_TOKENS else {end}
        return sorted({(first, last) for first in starts for last in ends} - {(start, end)})

    def mark_eligible_windows(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each window of `MIN_PASSAGE_TOKENS` tokens in `ids` is eligible.

        An eligible window has `MIN_DISTINCT_TOKENS` distinct tokens, and no n-gram of half its length occurs in the
        prompt.
        """
        is_eligible = count_distinct_per_window(ids, MIN_PASSAGE_TOKENS) >= MIN_DISTINCT_TOKENS
        if is_eligible.any() and self._prompt:
            token_bytes = [b"".join(self._lookup.tokenizer.token_bytes[token].split()) for token in ids.tolist()]
            text, offsets = b"".join(token_bytes), [0, *itertools.accumulate(map(len, token_bytes))]
            for position, (start, end) in enumerate(zip(offsets, offsets[_PROMPT_OVERLAP_TOKENS:], strict=False)):
                if end - start >= _MIN_PROMPT_OVERLAP_BYTES and text[start:end] in self._prompt_bytes:
                    is_eligible[max(position + _PROMPT_OVERLAP_TOKENS - MIN_PASSAGE_TOKENS, 0) : position + 1] = False
        return is_eligible

    @cached_property
    def _prompt_bytes(self) -> bytes:
        """The prompt as normalized by the tokenizer, without whitespace, since a repeat may be rewrapped."""
        tokenizer = self._lookup.tokenizer
        return b"".join(tokenizer.decode_bytes(tokenizer.encode_fast(self._prompt)).split())


class _SearchBatch:
    """The lookups of several `_CopySearch` objects. Each method returns the longest eligible span of each search."""

    def __init__(self, lookup: Lookup, searches: list[_CopySearch]) -> None:
        self._lookup, self._searches = lookup, searches

    def extend_occurrences(self, occurrences: list[list[Occurrence]], starts: list[int]) -> list[_VerbatimSpan]:
        """Extend the `occurrences` of a string in each generation, which is at the byte offset in `starts`."""
        rows = [
            (shard, rank, text_index, start + byte_offset)
            for text_index, start in enumerate(starts)
            for shard, rank, byte_offset in occurrences[text_index]
        ]
        if not rows:
            return [_EMPTY_SPAN] * len(starts)
        hits = np.array(rows, np.int64)  # `_extend_hits` overwrites the last two columns with the context.
        return self._extend_hits(hits, hits[:, 2].copy(), hits[:, 3].copy())

    def extend_seeds(self) -> list[_VerbatimSpan]:
        """Extend evenly spaced hits of the best seeds of each generation."""
        queries = QueryBatch.from_queries([search.query for search in self._searches])
        matches = find_maximal_matches(queries.match_ends)
        text_indices, local_matches = queries.locate_ngrams(matches)
        priorities, match_offsets = (
            matches[:, 1] - matches[:, 0],
            compute_row_offsets(text_indices, len(self._searches)),
        )
        for text_index in set(text_indices[priorities >= MIN_PASSAGE_TOKENS - BOUNDARY_TOKENS].tolist()):
            search, rows = self._searches[text_index], slice(*match_offsets[text_index : text_index + 2])
            _prioritize_eligible(priorities[rows], local_matches[rows], search.mark_eligible_windows(search.query.ids))
        seed_rows = _select_seeds(priorities, match_offsets)
        sample = self._lookup.sample_strided(queries.ids, matches[seed_rows], HITS_PER_SEED)
        hit_rows = seed_rows[sample.ngram_indices]
        hit_text_indices = text_indices[hit_rows]
        return self._extend_hits(
            sample.hits, hit_text_indices, self._byte_offsets[matches[hit_rows, 0] + hit_text_indices]
        )

    @cached_property
    def _byte_offsets(self) -> np.ndarray:
        """The concatenated token boundaries of the generations. Each has one more than it has tokens."""
        return np.concatenate([search.byte_offsets for search in self._searches])

    def _extend_hits(
        self, hits: np.ndarray, text_indices: np.ndarray, hit_byte_offsets: np.ndarray
    ) -> list[_VerbatimSpan]:
        """Extend `hits`, which are at `hit_byte_offsets` in the generations with the ascending `text_indices`."""
        searches = self._searches
        if not len(hits):
            return [_EMPTY_SPAN] * len(searches)
        boundary_offsets = compute_offsets([search.byte_offsets for search in searches])
        _set_window_context(hits, text_indices, hit_byte_offsets, self._byte_offsets, boundary_offsets)
        windows, texts = self._lookup.get_windows(hits), [search.text for search in searches]
        rows = _extend_windows(
            windows,
            text_indices,
            hit_byte_offsets,
            np.frombuffer(b"".join(texts), np.uint8),
            compute_offsets(texts),
            np.array([(search.stripped_start, search.stripped_end) for search in searches], np.int64),
            PackedVocabulary.from_tokenizer(self._lookup.tokenizer),
        )
        longest_first = rows[np.lexsort((rows[:, 0] - rows[:, 1], text_indices))]
        rows_by_text = split_rows(longest_first, text_indices, len(searches))
        return [search.select_span(windows.ids, rows) for search, rows in zip(searches, rows_by_text, strict=True)]


@kernel
def _prioritize_eligible(priorities: Int64Array, matches: Int64Matrix, is_eligible: BoolArray) -> None:
    """Rank one generation's matches near an eligible window first, and its other long matches last.

    Repetition and prompt overlap then cannot displace a real copy.

    priorities, matches: int64[n] lengths, which are updated in place, of the int64[n, 2] maximal matches.
    is_eligible: bool[windows] result of `mark_eligible_windows` for the generation.
    """
    eligible_prefix_counts = np.zeros(len(is_eligible) + 1, np.int64)
    for window in range(len(is_eligible)):
        eligible_prefix_counts[window + 1] = eligible_prefix_counts[window] + is_eligible[window]
    for row in range(len(matches)):
        first = min(max(matches[row, 0] - BOUNDARY_TOKENS, 0), len(is_eligible))
        stop = min(max(matches[row, 1] + BOUNDARY_TOKENS - MIN_PASSAGE_TOKENS + 1, first), len(is_eligible))
        if eligible_prefix_counts[stop] > eligible_prefix_counts[first]:
            priorities[row] += MIN_PASSAGE_TOKENS
        elif priorities[row] >= MIN_PASSAGE_TOKENS:
            priorities[row] = 0


@kernel
def _select_seeds(priorities: Int64Array, match_offsets: Int64Array) -> np.ndarray:
    """Return the int64 rows of up to `_MAX_SEEDS` matches per generation, within `BOUNDARY_TOKENS` of its best.

    priorities, match_offsets: int64; generation i has the rows match_offsets[i] to match_offsets[i + 1].
    """
    seed_rows, sort_keys, count = np.empty(len(priorities), np.int64), np.empty(len(priorities), np.int64), 0
    for row, priority in enumerate(priorities):
        sort_keys[row] = -priority
    for text_index in range(len(match_offsets) - 1):
        first = match_offsets[text_index]
        best_first = sort_indices(sort_keys[first : match_offsets[text_index + 1]])
        for row in best_first[:_MAX_SEEDS]:
            if priorities[first + row] >= priorities[first + best_first[0]] - BOUNDARY_TOKENS:
                seed_rows[count], count = first + row, count + 1
    return seed_rows[:count]


@kernel
def _set_window_context(
    hits: Int64Matrix,
    text_indices: Int64Array,
    hit_byte_offsets: Int64Array,
    byte_offsets: Int64Array,
    boundary_offsets: Int64Array,
) -> None:
    """Set the context of each of `hits` in place, so that its window can contain its whole generation.

    hits: int64[n, 4] (SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS) rows.
    text_indices, hit_byte_offsets: int64[n] generation of each hit, and the hit's offset in it.
    byte_offsets: the offsets of generation i's token boundaries, from boundary_offsets[i] to boundary_offsets[i + 1].
    """
    for row, text_index in enumerate(text_indices):
        boundaries = byte_offsets[boundary_offsets[text_index] : boundary_offsets[text_index + 1]]
        margin = BOUNDARY_TOKENS + len(boundaries) // 8  # The document may encode the same text in more tokens.
        token_offset = bisect_left(boundaries, hit_byte_offsets[row])
        hits[row, LEFT_TOKENS] = token_offset + margin
        hits[row, RIGHT_TOKENS] = len(boundaries) - token_offset + margin


@kernel
def count_distinct_per_window(ids: UInt32Array, window_length: int) -> np.ndarray:
    """Return int64[n - window_length + 1]: the distinct token count of each sliding window over `ids` (int[n])."""
    differences = np.zeros(len(ids) + 1, np.int64)
    for position, token in enumerate(ids):
        # Count the token in the windows that start after its previous occurrence.
        first, min_first = position, max(position - window_length + 1, 0)
        while first > min_first and ids[uint64(first - 1)] != token:
            first -= 1
        differences[first] += 1
        differences[position + 1] -= 1
    for window in range(len(ids)):
        differences[window + 1] += differences[window]
    return differences[: max(len(ids) - window_length + 1, 0)]


@inline
def _is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@inline
def _match_token_bytes(
    token_bytes: np.ndarray, text: np.ndarray, offset: int, step: int, limit: int
) -> tuple[int, bool]:
    """Compare `token_bytes` with `text` (both uint8) from `offset` in direction `step` (1 or -1).

    Return the number of matching bytes and whether the token counts towards the copy. A partial match counts if only
    whitespace is unmatched, or if it reaches `limit`, the end of the generation.
    """
    match_length, has_visible, lacks_visible = 0, False, False
    for index in range(len(token_bytes)):
        byte, position = token_bytes[index if step > 0 else -1 - index], offset + step * index
        if match_length == index and 0 <= position < len(text) and byte == text[position]:
            match_length, has_visible = match_length + 1, has_visible or not _is_space(byte)
        else:
            lacks_visible |= not _is_space(byte)
    is_truncated = step * (offset + step * match_length - limit) >= 0
    return match_length, match_length == len(token_bytes) or (has_visible and (is_truncated or not lacks_visible))


@kernel
def _extend_windows(
    windows: Windows,
    text_indices: Int64Array,
    hit_byte_offsets: Int64Array,
    data: ReadOnlyByteArray,
    text_offsets: Int64Array,
    stripped_ranges: Int64Matrix,
    vocabulary: PackedVocabulary,
) -> np.ndarray:
    """Extend each hit in both directions while its window's tokens match its generation.

    Return int64[n, 4]: the start and end in `windows.ids`, then the start and end in the generation's bytes.

    text_indices, hit_byte_offsets: int64[n] generation of each hit, and the hit's offset in it. The offset is negative
        if the hit's first token starts before the generation.
    data, text_offsets: the bytes of all generations, and the int64[texts + 1] offset of each.
    stripped_ranges: int64[texts, 2] byte range of each generation without its outer whitespace.
    """
    spans, ids, token_offsets = np.empty((len(text_indices), 4), np.int64), windows.ids, vocabulary.offsets
    for window, text_index in enumerate(text_indices):
        text = data[text_offsets[text_index] : text_offsets[text_index + 1]]
        left_limit, right_limit = stripped_ranges[text_index, 0] - 1, stripped_ranges[text_index, 1]
        first = last = windows.window_offsets[window] + windows.left_context_lengths[window]
        start = end = hit_byte_offsets[window]
        if start < 0:
            end += int64(token_offsets[ids[last] + 1]) - int64(token_offsets[ids[last]])
            first, last = first + (end == 0), last + 1  # Exclude a token that ends at byte 0.
        is_complete_token = True
        while is_complete_token and last < windows.window_offsets[window + 1]:
            token_bytes = vocabulary.data[token_offsets[ids[last]] : token_offsets[ids[last] + 1]]
            match_length, is_counted = _match_token_bytes(token_bytes, text, end, 1, right_limit)
            last, end = last + is_counted, end + match_length * is_counted
            is_complete_token = match_length == len(token_bytes)
        is_complete_token = start >= 0
        while is_complete_token and first > windows.window_offsets[window]:
            token_bytes = vocabulary.data[token_offsets[ids[first - 1]] : token_offsets[ids[first - 1] + 1]]
            match_length, is_counted = _match_token_bytes(token_bytes, text, start - 1, -1, left_limit)
            first, start = first - is_counted, start - match_length * is_counted
            is_complete_token = match_length == len(token_bytes)
        spans[window, 0], spans[window, 1], spans[window, 2], spans[window, 3] = first, last, start, end
    return spans
