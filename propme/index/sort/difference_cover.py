"""Compare suffixes in bounded time with a difference cover sample (Burkhardt and Kärkkäinen 2003).

The sample consists of the suffixes whose token position modulo `PERIOD` (128) is in `COVER` (13 residues). For any
two positions, some step below `PERIOD` moves both into the sample. Once the sample is ranked, two suffixes that are
equal for that many tokens are ordered by the ranks at the shifted positions.

A suffix is identified by its pointer, the byte offset of its start. Suffixes are ordered lexicographically by bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from propme.runtime.jit import (
    CACHE_LINE_BYTES,
    PREFETCH_DISTANCE,
    build_mismatch_intrinsic,
    count_trailing_zeros,
    inline,
    int64,
    kernel,
    load_int64,
    prefetch,
    swap_bytes,
    uint64,
)

PERIOD = 128
COVER = np.array([0, 1, 3, 7, 17, 40, 55, 64, 75, 85, 104, 109, 117])
TEXT_PADDING = 4 * PERIOD + 4 * CACHE_LINE_BYTES  # Zero bytes after the text, so that kernels can read past its end.

_COVER_INDEX = np.searchsorted(COVER, np.arange(PERIOD))  # For each residue, the number of smaller COVER entries.
_IS_SAMPLED_AFTER_STEP = np.isin(np.add.outer(np.arange(PERIOD), np.arange(PERIOD)) % PERIOD, COVER)
# For each pair of residues, the minimum step that moves both into COVER.
_MIN_STEPS = (_IS_SAMPLED_AFTER_STEP[:, None] & _IS_SAMPLED_AFTER_STEP).argmax(axis=2).astype(np.uint8)
_get_mismatch_mask = build_mismatch_intrinsic(CACHE_LINE_BYTES)
_INITIAL_RUN_LENGTH = 8  # Merge sort starts from insertion-sorted runs of this length.
_SEARCH_BATCH_SIZE = 256  # Binary searches that run in lockstep.


class SuffixData(NamedTuple):
    """A shard's text and sample ranks, as passed to kernels."""

    text: np.ndarray  # uint8[size + TEXT_PADDING]: the token file, then zeros.
    size: int  # The token file's size in bytes.
    token_width: int
    ranks: np.ndarray  # uint8: the packed rank of each sample suffix, in text order.
    # Bytes per rank. 0 before the sample is ranked: suffixes are then sorted by their first period only.
    rank_size: int


@kernel
def get_sample_indices(pointers: np.ndarray, token_width: int) -> np.ndarray:
    """Return int64[n]: the number of sample suffixes that start before each of `pointers` (int64[n])."""
    indices = np.empty_like(pointers)
    for index, pointer in enumerate(pointers):
        indices[index] = _get_sample_index(pointer >> count_trailing_zeros(token_width))
    return indices


@inline
def _get_sample_index(position: int) -> int:
    return position // PERIOD * len(COVER) + _COVER_INDEX[uint64(position % PERIOD)]


class _SuffixAddresses(NamedTuple):
    """`SuffixData` with raw addresses instead of arrays, to avoid reference counting in every comparison."""

    text: int
    size: int
    shift: int  # log2(token_width).
    ranks: int
    rank_size: int


@inline
def _get_addresses(suffixes: SuffixData) -> _SuffixAddresses:
    text, ranks = int64(suffixes.text.ctypes.data), int64(suffixes.ranks.ctypes.data)
    return _SuffixAddresses(text, suffixes.size, count_trailing_zeros(suffixes.token_width), ranks, suffixes.rank_size)


@inline
def _get_rank_address(addresses: _SuffixAddresses, pointer: int) -> int:
    return addresses.ranks + _get_sample_index(pointer >> addresses.shift) * addresses.rank_size


@inline
def _is_suffix_less(addresses: _SuffixAddresses, first: int, second: int, depth: int) -> bool:
    """Return whether the suffix at pointer `first` sorts before `second`, given `depth` equal leading bytes."""
    step_tokens = int64(
        _MIN_STEPS[uint64((first >> addresses.shift) % PERIOD), uint64((second >> addresses.shift) % PERIOD)]
    )
    step = (step_tokens if addresses.rank_size else PERIOD) << addresses.shift
    while depth < step:
        mismatch_mask = _get_mismatch_mask(addresses.text + first + depth, addresses.text + second + depth)
        if mismatch_mask:
            mismatch_address = addresses.text + depth + count_trailing_zeros(mismatch_mask)
            return load_int64(mismatch_address + first) & 0xFF < load_int64(mismatch_address + second) & 0xFF
        depth += CACHE_LINE_BYTES
    if not addresses.rank_size or max(first, second) + step >= addresses.size:
        return first > second  # A suffix that is a prefix of another sorts first.
    mask = (1 << 8 * addresses.rank_size) - 1
    return (
        load_int64(_get_rank_address(addresses, first + step)) & mask
        < load_int64(_get_rank_address(addresses, second + step)) & mask
    )


@kernel
def merge_sort_groups(suffixes: SuffixData, pointers: np.ndarray, groups: np.ndarray) -> None:
    """Sort ranges of `pointers` (int64[n]) in place by bottom-up merge sort.

    groups: int64[k, 3]; each row has a range's start index, its length, and its known common prefix length in bytes.
    """
    addresses, scratch = _get_addresses(suffixes), np.empty_like(pointers)
    # The next group to prefetch, and the number of suffixes that are prefetched but not yet sorted.
    prefetched_groups = prefetched_suffixes = 0
    for group in range(len(groups)):
        while prefetched_groups < len(groups) and prefetched_suffixes < PREFETCH_DISTANCE:
            prefetch_start = groups[prefetched_groups, 0]
            for index in range(prefetch_start, prefetch_start + groups[prefetched_groups, 1]):
                pointer = pointers[uint64(index)]
                for depth in range(groups[prefetched_groups, 2], PERIOD << addresses.shift, CACHE_LINE_BYTES):
                    prefetch(addresses.text + pointer + depth + CACHE_LINE_BYTES // 2)
                prefetch(_get_rank_address(addresses, pointer))
                prefetch(_get_rank_address(addresses, pointer) + len(COVER) * addresses.rank_size)
            prefetched_suffixes += groups[prefetched_groups, 1]
            prefetched_groups += 1
        start, length, depth = groups[group, 0], groups[group, 1], groups[group, 2]
        prefetched_suffixes -= length
        stop, run_length = start + length, _INITIAL_RUN_LENGTH
        for first in range(start, stop, run_length):
            _insertion_sort(addresses, pointers, first, min(first + run_length, stop), depth)
        while run_length < length:
            for first in range(start, stop - run_length, 2 * run_length):
                middle, end = first + run_length, min(first + 2 * run_length, stop)
                _merge_runs(addresses, pointers, scratch, first, middle, end, depth)
            run_length *= 2


@inline
def _insertion_sort(addresses: _SuffixAddresses, pointers: Any, start: int, stop: int, depth: int) -> None:
    """Sort `pointers[start:stop]` in place by insertion sort."""
    for index in range(start + 1, stop):
        pointer, insert_index = pointers[uint64(index)], index
        while insert_index > start and _is_suffix_less(addresses, pointer, pointers[uint64(insert_index - 1)], depth):
            pointers[uint64(insert_index)] = pointers[uint64(insert_index - 1)]
            insert_index -= 1
        pointers[uint64(insert_index)] = pointer


@inline
def _merge_runs(
    addresses: _SuffixAddresses, pointers: Any, scratch: Any, start: int, middle: int, stop: int, depth: int
) -> None:
    """Merge the sorted runs `pointers[start:middle]` and `pointers[middle:stop]` through `scratch`."""
    left, right, merged = start, middle, start
    while left < middle and right < stop:
        first, second = pointers[uint64(left)], pointers[uint64(right)]
        take_left = _is_suffix_less(addresses, first, second, depth)
        scratch[uint64(merged)] = first if take_left else second
        left, right, merged = left + take_left, right + 1 - take_left, merged + 1
    for offset in range(middle - left):
        scratch[uint64(merged + offset)] = pointers[uint64(left + offset)]
    for index in range(start, right):  # The remainder of the right run is already in position.
        pointers[uint64(index)] = scratch[uint64(index)]


class Splitters(NamedTuple):
    """Sorted suffixes that delimit buckets. The first is a sentinel that precedes every suffix."""

    pointers: np.ndarray
    prefixes: np.ndarray  # uint64: the first 8 bytes of each suffix, big-endian; 0 for the sentinel.
    previous_smaller: np.ndarray  # The index of the last splitter with a smaller prefix, or 0 if there is none.


def build_splitters(suffixes: SuffixData, pointers: np.ndarray) -> Splitters:
    """Return the `Splitters` for the sorted `pointers`."""
    prefixes = suffixes.text[pointers[:, None] + np.arange(8)].view(">u8").ravel().astype(np.uint64)
    prefixes[0] = 0
    return Splitters(pointers, prefixes, np.maximum(np.searchsorted(prefixes, prefixes) - 1, 0))


@kernel
def find_buckets(suffixes: SuffixData, pointers: np.ndarray, splitters: Splitters) -> np.ndarray:
    """Return int64[n]: for each of `pointers` (int64[n]), the index of the last splitter not after its suffix.

    Branchless binary searches run in lockstep, as in super scalar sample sort (Sanders and Winkel 2004). They compare
    8-byte prefixes first, and full suffixes only on a tie.
    """
    addresses, buckets = _get_addresses(suffixes), np.zeros(len(pointers), np.int64)
    splitter_pointers, prefixes, previous_smaller = splitters
    batch_prefixes = np.empty(_SEARCH_BATCH_SIZE, np.uint64)
    tied = np.empty(_SEARCH_BATCH_SIZE, np.uint64)
    upper_bounds = np.empty(_SEARCH_BATCH_SIZE, np.int64)
    for start in range(0, len(pointers), _SEARCH_BATCH_SIZE):
        batch, batch_buckets = pointers[start : start + _SEARCH_BATCH_SIZE], buckets[start : start + _SEARCH_BATCH_SIZE]
        for index in range(len(batch)):
            batch_prefixes[index] = swap_bytes(load_int64(addresses.text + batch[index]))
        remaining = len(prefixes)
        while remaining > 1:
            half = remaining // 2
            for index in range(len(batch)):
                batch_buckets[index] += half * (prefixes[uint64(batch_buckets[index] + half)] <= batch_prefixes[index])
            remaining -= half
        tie_count = 0
        for index in range(len(batch)):
            tied[uint64(tie_count)] = index
            tie_count += (prefixes[uint64(batch_buckets[index])] == batch_prefixes[index]) & (batch_buckets[index] > 0)
        for tied_index in tied[:tie_count]:  # The bucket index is in [batch_buckets, upper_bounds).
            upper_bounds[tied_index] = batch_buckets[tied_index] + 1
            batch_buckets[tied_index] = previous_smaller[uint64(batch_buckets[tied_index])]
        while tie_count:
            next_tie_count = 0
            for tie in range(tie_count):
                tied_index = tied[tie]
                low, high = batch_buckets[tied_index], upper_bounds[tied_index]
                middle = (low + high) >> 1
                is_below = _is_suffix_less(addresses, batch[tied_index], splitter_pointers[uint64(middle)], 0)
                low, high = middle + is_below * (low - middle), high + is_below * (middle - high)
                batch_buckets[tied_index] = low
                upper_bounds[tied_index] = high
                tied[uint64(next_tie_count)] = tied_index
                next_tie_count += high - low > 1
            tie_count = next_tie_count
    return buckets


@kernel
def mark_group_starts(suffixes: SuffixData, pointers: np.ndarray) -> np.ndarray:
    """Return bool[n - 1]: whether adjacent suffixes in `pointers` (int64[n]) differ within a period."""
    addresses, is_group_start = _get_addresses(suffixes), np.zeros(len(pointers) - 1, np.bool_)
    for index in range(len(is_group_start)):
        prefetch_address = addresses.text + pointers[min(index + PREFETCH_DISTANCE, len(is_group_start))]
        prefetch(prefetch_address)
        prefetch(prefetch_address + CACHE_LINE_BYTES)
        first, second = addresses.text + pointers[index], addresses.text + pointers[index + 1]
        for depth in range(0, PERIOD << addresses.shift, CACHE_LINE_BYTES):
            if _get_mismatch_mask(first + depth, second + depth):
                is_group_start[index] = True
                break
    return is_group_start
