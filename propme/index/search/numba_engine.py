"""The compiled engine: batched binary searches over memory-mapped suffix arrays.

A binary search has a cache miss at every step, so many run in lockstep, one per lane, to overlap the latencies.
Kernels access the files by raw address, so one compiled version handles all widths and shard counts.

LCP is the length of the longest common prefix, in bytes. Kernels share two parameters:

shard_rows: int64[shards, 11]; each row is a `_SHARD_DTYPE` record of addresses and sizes.
query: uint8 token ids in the token file's encoding, followed by `KEY_BYTES` of padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from propme.errors import PropMeError
from propme.index.search.engine import LEFT_TOKENS, RANK, RIGHT_TOKENS, SHARD, Windows
from propme.index.shard import KEY_BYTES, KEY_STRIDE, Shard
from propme.runtime.array_types import Int64Array, Int64Matrix, ReadOnlyByteArray
from propme.runtime.jit import (
    CACHE_LINE_BYTES,
    WIDENED_TOKENS,
    count_trailing_zeros,
    inline,
    int64,
    kernel,
    load_byte,
    load_int64,
    prefetch,
    swap_bytes,
    widen_tokens,
)

_SHARD_FIELDS = (
    "text text_bytes token_width suffix_array pointer_width token_count "
    "offsets document_count first_document sparse_index key_count"
)
_SHARD_DTYPE = np.dtype([(name, np.int64) for name in _SHARD_FIELDS.split()])
# A lane searches for the `size` bytes at address `query`. Its result is the first rank whose suffix starts with them
# (lower bound) or, if `is_upper_bound`, sorts after them (upper bound). The result is in (`low`, `high`], and
# `low_lcp` and `high_lcp` are the query's LCPs with the suffixes at those ranks.
_LANE_FIELDS = "query size is_upper_bound low high low_lcp high_lcp probe"
_LANE_DTYPE = np.dtype(
    [*((name, np.int64) for name in _LANE_FIELDS.split()), ("key", np.uint64), ("key_tail", np.uint64)]
)
_LANE_COUNT = 128  # The data prefetched for this many lanes fits in the L1 cache.
_PREFETCHED_WINDOWS, _PREFETCHED_WINDOW_BYTES = 4, 512  # The hardware prefetches the rest of a longer window.
_INVALID_POINTER_MESSAGE = "the index is corrupt: a pointer is outside its token file; run verify_index.py --full"
_CORRUPT_SPARSE_INDEX_MESSAGE = "a keys file of the index is corrupt; run verify_index.py --full to identify it"


class CompiledEngine:
    """An `Engine` implemented with numba kernels."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._mapped_shards = shards  # Keeps the memory maps alive, because `_shard_rows` has raw addresses.
        self._dtype = shards[0].ids.dtype
        document_offsets = np.cumsum([0, *(shard.document_count for shard in shards)])
        rows = [
            (
                *(s.text.ctypes.data, len(s.text), s.token_width),
                *(s.suffix_array.ctypes.data, s.pointer_width, s.token_count),
                *(s.offsets.ctypes.data, s.document_count, first),
                *(s.sparse_index.ctypes.data, len(s.sparse_index)),
            )
            for s, first in zip(shards, document_offsets, strict=False)
        ]
        # Numba dispatches on a plain array 10 times faster than on a record array.
        self._shard_rows = np.array(rows, np.int64)

    def _pack_query(self, ids: np.ndarray) -> np.ndarray:
        """Return `ids` in the token file's encoding, padded for 8-byte loads past the end."""
        return np.frombuffer(ids.astype(self._dtype).tobytes() + bytes(KEY_BYTES), np.uint8)

    def find_match_ends(self, ids: np.ndarray, text_offsets: np.ndarray) -> np.ndarray:
        return _find_match_ends(self._shard_rows, self._pack_query(ids), text_offsets)

    def find_ranges(self, ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
        return _find_ranges(self._shard_rows, self._pack_query(ids), spans)

    def build_nearest_suffix_search(
        self, ids: np.ndarray, document_offsets: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that finds the nearest suffix in the first shard for positions in `ids`.

        Document i is `ids[document_offsets[i] : document_offsets[i + 1]]`. The function takes ascending start
        positions, and returns one row per start: the rank with the longest common prefix, and that length in tokens.
        """
        return partial(_find_nearest_suffixes, self._shard_rows, self._pack_query(ids), document_offsets)

    def read_windows(self, hits: np.ndarray) -> Windows:
        return Windows(*_read_windows(self._shard_rows, hits))


@inline
def _load_bounded(address: int, end: int) -> int:
    """Load 8 bytes at `address`, zero-filled from `end`, because the page after a file may be unmapped."""
    if address + 8 <= end:
        return load_int64(address)
    word = 0
    for byte in range(end - address):
        word |= load_byte(address + byte) << (8 * byte)
    return word


@inline
def _read_pointer(shard: Any, rank: int) -> int:
    word = _load_bounded(
        shard.suffix_array + rank * shard.pointer_width, shard.suffix_array + shard.token_count * shard.pointer_width
    )
    pointer = word & ((1 << 8 * min(shard.pointer_width, 7)) - 1)
    if pointer >= shard.text_bytes:
        raise PropMeError(_INVALID_POINTER_MESSAGE)
    return pointer


@inline
def _compare_suffix(shard: Any, pointer: int, lane: Any, lcp: int) -> tuple[int, bool]:
    """Return the LCP of the query and the suffix at `pointer`, and whether the suffix precedes the lane's result.

    The first `lcp` bytes are known to match.
    """
    size = min(lane.size, shard.text_bytes - pointer)
    while lcp < size:
        suffix_word = _load_bounded(shard.text + pointer + lcp, shard.text + shard.text_bytes)
        query_word = load_int64(lane.query + lcp)
        if suffix_word != query_word:
            lcp += count_trailing_zeros(suffix_word ^ query_word) >> 3
            if lcp < size:
                return lcp, swap_bytes(suffix_word) < swap_bytes(query_word)
            break
        lcp += 8
    return size, size < lane.size or lane.is_upper_bound != 0


@inline
def _load_query_key_word(lane: Any, offset: int) -> Any:
    """Return 8 query bytes from `offset` as a big-endian word, padded with 0x00 or, if `lane.is_upper_bound`, 0xFF."""
    padding_mask = 0 if lane.size >= offset + 8 else -1 << 8 * max(lane.size - offset, 0)
    word = load_int64(lane.query + offset)
    return swap_bytes(word | padding_mask if lane.is_upper_bound else word & ~padding_mask)


@inline
def _is_key_below(shard: Any, row: int, lane: Any, or_equal: bool) -> bool:
    address = shard.sparse_index + row * KEY_BYTES
    key, key_tail = swap_bytes(load_int64(address)), swap_bytes(load_int64(address + 8))
    return (key < lane.key) | (
        (key == lane.key) & ((key_tail < lane.key_tail) | (or_equal & (key_tail == lane.key_tail)))
    )


@inline
def _search_sparse_index(shard: Any, lanes: np.ndarray) -> None:
    """Initialize `low` and `high` of each of `lanes` by a branchless binary search of the sparse index."""
    for lane in lanes:
        lane.key, lane.key_tail, lane.probe = _load_query_key_word(lane, 0), _load_query_key_word(lane, 8), -1
    size = shard.key_count + 1
    while size > 1:  # Ends with `probe` at the last key below the query.
        half = size >> 1
        size -= half
        for lane in lanes:
            lane.probe += half * _is_key_below(shard, lane.probe + half, lane, False)
            prefetch(shard.sparse_index + (lane.probe + (size >> 1)) * KEY_BYTES)
    for lane in lanes:
        step = 1
        while lane.probe + step < shard.key_count and _is_key_below(shard, lane.probe + step, lane, True):
            step *= 2
        lane.low = max(lane.probe * KEY_STRIDE, -1)
        lane.high = (lane.probe + step) * KEY_STRIDE if lane.probe + step < shard.key_count else shard.token_count


@inline
def _verify_bounds(shard: Any, lane: Any) -> None:
    """Verify each final bound of `lane` that came from the sparse index and was never compared with the query.

    A result is correct if its two bounds enclose the query. Corrupt keys therefore cannot change a result, and opening
    an index need not validate all of them. About 1 search in 32 has an unverified bound.
    """
    if lane.low_lcp < 0 and lane.low >= 0:
        lane.low_lcp, is_before = _compare_suffix(shard, _read_pointer(shard, lane.low), lane, 0)
        if not is_before:
            raise PropMeError(_CORRUPT_SPARSE_INDEX_MESSAGE)
    if lane.high_lcp < 0 and lane.high < shard.token_count:
        lane.high_lcp, is_before = _compare_suffix(shard, _read_pointer(shard, lane.high), lane, 0)
        if is_before:
            raise PropMeError(_CORRUPT_SPARSE_INDEX_MESSAGE)


@inline
def _search_lanes(shard: Any, all_lanes: np.ndarray) -> None:
    """Run the binary search of each lane in `shard`, with LCP skipping (Manber and Myers 1993).

    all_lanes: _LANE_DTYPE[n] with `query`, `size` and `is_upper_bound` set. On return, `high` is the result and
        `low` is `high - 1`. The LCP of a bound outside the suffix array is -1.
    """
    active = np.empty(_LANE_COUNT, np.int64)
    for first in range(0, len(all_lanes), _LANE_COUNT):
        lanes = all_lanes[first : first + _LANE_COUNT]
        _search_sparse_index(shard, lanes)
        active_count = 0
        for index, lane in enumerate(lanes):
            lane.low_lcp = lane.high_lcp = -1
            prefetch(shard.suffix_array + ((lane.low + lane.high) >> 1) * shard.pointer_width)
            active[active_count] = index
            active_count += lane.high - lane.low > 1
        while active_count:
            for index in active[:active_count]:
                lane = lanes[index]
                lane.probe = _read_pointer(shard, (lane.low + lane.high) >> 1)
                prefetch(shard.text + lane.probe)
            next_active_count = 0
            for index in active[:active_count]:
                lane = lanes[index]
                lcp, is_before = _compare_suffix(shard, lane.probe, lane, max(min(lane.low_lcp, lane.high_lcp), 0))
                if is_before:
                    lane.low, lane.low_lcp = (lane.low + lane.high) >> 1, lcp
                else:
                    lane.high, lane.high_lcp = (lane.low + lane.high) >> 1, lcp
                prefetch(shard.suffix_array + ((lane.low + lane.high) >> 1) * shard.pointer_width)
                active[next_active_count] = index
                next_active_count += lane.high - lane.low > 1
            active_count = next_active_count
        for lane in lanes:
            _verify_bounds(shard, lane)


@inline
def _get_max_lcp(lane: Any) -> int:
    """Return the longest match of a completed `lane` in bytes, which is the LCP with one of its bounds."""
    return max(lane.low_lcp, lane.high_lcp, 0)


@kernel
def _find_match_ends(shard_rows: Int64Matrix, query: ReadOnlyByteArray, text_offsets: Int64Array) -> np.ndarray:
    """Return int64[tokens]: the end of the longest match from each token of `query`, within its text.

    Match ends are non-decreasing in the start, so a text's starts are visited in bisection order and bound each other.
    A start is skipped in a shard if its upper bound there does not exceed its best end so far. Each level of the
    bisection is searched for all texts at once, since the first levels of one text fill few lanes.

    text_offsets: int64[texts + 1] token offsets in `query`.
    """
    token_count, first_step = text_offsets[-1], 1
    ends = np.arange(token_count)
    upper_bounds = np.empty(token_count, np.int64)  # Upper bounds on the match ends in the current shard.
    max_lanes = (token_count + len(text_offsets)) // 2
    lanes: Any = np.empty(max_lanes, _LANE_DTYPE)
    starts, address = np.empty(max_lanes, np.int64), int64(query.ctypes.data)
    for text_index in range(len(text_offsets) - 1):
        while 2 * first_step <= text_offsets[text_index + 1] - text_offsets[text_index]:
            first_step *= 2
    shard: Any
    for shard in shard_rows.ravel().view(_SHARD_DTYPE):
        step = first_step
        while step:
            lane_count = 0
            for text_index in range(len(text_offsets) - 1):
                text_start, text_end = text_offsets[text_index], text_offsets[text_index + 1]
                for start in range(text_start + step - 1, text_end, 2 * step):
                    upper_bounds[start] = upper_bounds[start + step] if start + step < text_end else text_end
                    ends[start] = max(ends[start], ends[start - step] if start - step >= text_start else 0)
                    lane, starts[lane_count] = lanes[lane_count], start
                    lane.query, lane.is_upper_bound = address + start * shard.token_width, 0
                    lane.size = (upper_bounds[start] - start) * shard.token_width
                    lane_count += upper_bounds[start] > ends[start]
            _search_lanes(shard, lanes[:lane_count])
            for index in range(lane_count):
                start = starts[index]
                upper_bounds[start] = start + _get_max_lcp(lanes[index]) // shard.token_width
                ends[start] = max(ends[start], upper_bounds[start])
            step >>= 1
    return ends


@kernel
def _find_ranges(shard_rows: Int64Matrix, query: ReadOnlyByteArray, spans: Int64Matrix) -> np.ndarray:
    """Return int64[n, shards, 2]: the half-open range of ranks whose suffixes start with each span.

    spans: int64[n, 2] start and end token offsets in `query`. Each span takes two lanes, one per end of its range.
    """
    ranges = np.empty((len(spans), len(shard_rows), 2), np.int64)
    lanes: Any = np.empty(2 * len(spans), _LANE_DTYPE)
    shard: Any
    for shard_index, shard in enumerate(shard_rows.ravel().view(_SHARD_DTYPE)):
        for index, lane in enumerate(lanes):
            start, end = spans[index >> 1, 0], spans[index >> 1, 1]
            lane.query = int64(query.ctypes.data) + start * shard.token_width
            lane.size, lane.is_upper_bound = (end - start) * shard.token_width, index & 1
        _search_lanes(shard, lanes)
        for index, lane in enumerate(lanes):
            ranges[index >> 1, shard_index, index & 1] = lane.high
    return ranges


@kernel
def _find_nearest_suffixes(
    shard_rows: np.ndarray, query: np.ndarray, document_offsets: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Return int32[n, 2]: the rank in the first shard with the longest match at each start, and its token count.

    document_offsets: int64[documents + 1] token offsets in `query`. Matches end at a document's end.
    starts: integer[n] ascending token offsets in `query`.
    """
    shard: Any = shard_rows.ravel().view(_SHARD_DTYPE)[0]
    nearest, document = np.empty((len(starts), 2), np.int32), 0
    all_lanes: Any = np.zeros(_LANE_COUNT, _LANE_DTYPE)
    for first in range(0, len(starts), _LANE_COUNT):
        lanes = all_lanes[: len(starts) - first]
        for row, lane in enumerate(lanes, first):
            while starts[row] >= document_offsets[document + 1]:
                document += 1
            lane.query = int64(query.ctypes.data) + starts[row] * shard.token_width
            lane.size = (document_offsets[document + 1] - starts[row]) * shard.token_width
        _search_lanes(shard, lanes)
        for row, lane in enumerate(lanes, first):
            nearest[row, 0] = lane.low if lane.low_lcp > lane.high_lcp else lane.high
            nearest[row, 1] = _get_max_lcp(lane) // shard.token_width
    return nearest


@inline
def _copy_tokens(address: int, count: int, width: int, ids: np.ndarray, start: int) -> None:
    """Copy `count` tokens of `width` bytes at `address` to the uint32 array `ids` at `start`."""
    vectorized_count, target = count if width == 2 and count >= WIDENED_TOKENS else 0, int64(ids.ctypes.data)
    for token in range(0, vectorized_count, WIDENED_TOKENS):
        first = min(token, count - WIDENED_TOKENS)  # The last vector overlaps the one before it.
        widen_tokens(address + 2 * first, target + 4 * (start + first))
    for token in range(vectorized_count, count):
        ids[start + token] = _load_bounded(address + width * token, address + width * count) & (1 << 8 * width) - 1


@kernel
def _read_windows(shard_rows: Int64Matrix, hits: Int64Matrix) -> tuple[np.ndarray, ...]:
    """Return the fields of `Windows` for `hits`, an int64[n, 4] array of SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS."""
    shards = shard_rows.ravel().view(_SHARD_DTYPE)
    doc_ixs, left_context_lengths, addresses, hit_positions, lengths = np.empty((5, len(hits)), np.int64)
    window_offsets = np.zeros(len(hits) + 1, np.int64)
    for index in range(len(hits)):  # A separate loop, so that the cache misses overlap.
        shard = shards[hits[index, SHARD]]
        addresses[index] = _read_pointer(shard, hits[index, RANK])
    for index in range(len(hits)):
        shard, pointer = shards[hits[index, SHARD]], addresses[index]
        document, size = 0, shard.document_count
        while size > 1:
            half = size >> 1
            document += half * (load_int64(shard.offsets + 8 * (document + half)) <= pointer)
            size -= half
        start = load_int64(shard.offsets + 8 * document) + shard.token_width
        end = load_int64(shard.offsets + 8 * document + 8) if document + 1 < shard.document_count else shard.text_bytes
        if not 0 < start <= pointer < end <= shard.text_bytes:
            raise PropMeError(_INVALID_POINTER_MESSAGE)
        doc_ixs[index] = shard.first_document + document
        hit_positions[index] = (pointer - start) // shard.token_width
        lengths[index] = (end - start) // shard.token_width
        left_context_lengths[index] = min(hits[index, LEFT_TOKENS], hit_positions[index])
        addresses[index] = shard.text + pointer - left_context_lengths[index] * shard.token_width
        right_length = min(hits[index, RIGHT_TOKENS], (end - pointer) // shard.token_width)
        window_offsets[index + 1] = window_offsets[index] + left_context_lengths[index] + right_length
    ids = np.empty(window_offsets[-1], np.uint32)
    width = shards[0].token_width
    for index in range(len(hits)):
        ahead = min(index + _PREFETCHED_WINDOWS, len(hits) - 1)
        ahead_bytes = min((window_offsets[ahead + 1] - window_offsets[ahead]) * width, _PREFETCHED_WINDOW_BYTES)
        for offset in range(0, ahead_bytes, CACHE_LINE_BYTES):
            prefetch(addresses[ahead] + offset)
        size = window_offsets[index + 1] - window_offsets[index]
        _copy_tokens(addresses[index], size, width, ids, window_offsets[index])
    return doc_ixs, ids, window_offsets, left_context_lengths, hit_positions, lengths
