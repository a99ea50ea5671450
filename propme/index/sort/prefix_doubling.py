"""Rank the sample suffixes by parallel prefix doubling (Manber and Myers 1993).

A group is a set of suffixes with a common prefix. Each round sorts every group by the rank `depth` positions later,
which doubles the sorted depth, so a duplicate of n tokens takes log n rounds. Singleton groups are skipped (Larsson
and Sadakane 2007). Groups are independent, so threads process separate segments of whole groups. Kernels pack and
unpack a segment's sort keys, and numpy's vectorized sort orders them.

The state of n suffixes is three arrays:

order: uint32[n] or int64[n] sample positions, in the order established so far.
ranks: the dtype and shape of `order`; for each position, the index in `order` at which its group starts.
marks: uint8[n + 16]; nonzero at each index of `order` at which a group starts, and in the padding.
"""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from propme.runtime.jit import PREFETCH_DISTANCE, inline, int64, kernel, load_int64, prefetch, uint64

_SEGMENT_BITS = 15  # A segment of 32,768 suffixes fits in the L2 cache.
_RANK_UPDATE_BATCH_SIZE = 2048
_OLD, _NEW = 1, 2  # Group start marks. The ranks of a _NEW group's suffixes have not been updated yet.
_ALL_OLD = 0x0101010101010101


def rank_suffixes(
    order: np.ndarray, marks: np.ndarray, depth: int, thread_count: int, executor: Executor
) -> np.ndarray:
    """Return the rank of each sample position.

    `order` is sorted by the first `depth` positions of each suffix, and `marks` (uint8[n]) is 1 at its group starts.
    """
    sorter = _PrefixDoublingSorter(order, marks, thread_count, executor.map)
    unsorted_count = sorter.update_ranks(update_all=True)
    while unsorted_count:
        sorter.refine_groups(depth, (len(order) + depth).bit_length())
        unsorted_count = sorter.update_ranks(update_all=False)
        depth *= 2
    return sorter.ranks


class _PrefixDoublingSorter:
    def __init__(
        self, order: np.ndarray, marks: np.ndarray, thread_count: int, map_function: Callable[..., Iterable[Any]]
    ) -> None:
        self.order, self.ranks = order, np.empty_like(order)
        self.marks = np.pad(marks, (0, 16), constant_values=_OLD)
        self.thread_count, self.map_function = thread_count, map_function
        self.segments = [(0, len(order))]  # Ranges of whole groups that include an unsorted group.

    def _split_segments(self) -> list[tuple[int, int]]:
        """Split `segments` at group boundaries into about 16 tasks per thread, for load balancing."""
        size = max(sum(stop - start for start, stop in self.segments) // (16 * self.thread_count), 1 << _SEGMENT_BITS)
        tasks = []
        for start, stop in self.segments:
            while start < stop:
                end = _find_next_group(self.marks, min(start + size, stop))
                tasks.append((start, end))
                start = end
        return tasks

    def refine_groups(self, depth: int, key_bits: int) -> None:
        """Sort each group by the rank `depth` positions later, and mark the new group starts."""
        tasks = self._split_segments()
        list(self.map_function(lambda task: self._refine_range(task[0], task[1], depth, key_bits, 0), tasks))

    def _refine_range(self, start: int, stop: int, depth: int, high_bit: int, low_bit: int) -> None:
        # A uint64 packs the group, key and index. A segment with a single group needs no group bits.
        segment_bits = min(_SEGMENT_BITS, (64 - high_bit) // 2)
        while (start := _find_next_unsorted(self.marks, start, stop)) < stop:
            end = _find_segment_end(self.marks, start, min(start + (1 << segment_bits), stop))
            index_bits = (end - start - 1).bit_length()
            excess_bits = high_bit - low_bit + index_bits - 64
            if excess_bits > 0:  # The key and index exceed 64 bits: sort by the key's high bits, then by its low bits.
                self._refine_range(start, end, depth, high_bit, low_bit + excess_bits)
                self._refine_range(start, end, depth, low_bit + excess_bits, low_bit)
            else:
                arrays = self.order[start:end], self.marks[start : end + 1]
                packed = _pack_sort_keys(*arrays, self.ranks, depth, high_bit, low_bit, index_bits)
                packed.sort()
                _unpack_sort_keys(*arrays, packed, high_bit - low_bit, index_bits)
                del packed
            start = end

    def update_ranks(self, update_all: bool) -> int:
        """Set each suffix's rank to its group's start, and return the number of suffixes still unsorted."""
        tasks = self._split_segments()
        update = partial(_update_ranks, self.order, self.marks, self.ranks, update_all)
        unsorted_counts = list(self.map_function(lambda task: update(*task), tasks))
        self.segments = list(itertools.compress(tasks, unsorted_counts))
        return sum(unsorted_counts)


@inline
def _load_marks(marks: np.ndarray, index: int) -> int:
    """Load the 8 marks from `index` as one integer, to test them in one comparison."""
    return load_int64(int64(marks.ctypes.data) + index)


@kernel
def _find_next_group(marks: np.ndarray, index: int) -> int:
    """Return the first group start in `marks` at or after `index`."""
    while not marks[index]:
        index += 1 if _load_marks(marks, index) else 8
    return index


@kernel
def _find_next_unsorted(marks: np.ndarray, index: int, stop: int) -> int:
    """Return the start of the next group in `marks` with several suffixes, or at least `stop` if none exists."""
    while index < stop and marks[index + 1]:
        index += 8 if _load_marks(marks, index + 1) == _ALL_OLD else 1
    return index


@kernel
def _find_segment_end(marks: np.ndarray, start: int, limit: int) -> int:
    """Return the last group boundary in (`start`, `limit`], or the end of the first group if none exists."""
    for index in range(limit, start, -1):
        if marks[index]:
            return index
    return _find_next_group(marks, limit)


@kernel
def _pack_sort_keys(
    order: np.ndarray, marks: np.ndarray, ranks: np.ndarray, depth: int, high_bit: int, low_bit: int, index_bits: int
) -> np.ndarray:
    """Return a uint64 item per unsorted suffix, which packs its group start, key and index from high to low bits.

    `order` and `marks` are one segment's slices. The key is bits `low_bit` to `high_bit` of the rank that is `depth`
    positions later.
    """
    packed = np.empty(len(order) + PREFETCH_DISTANCE, np.int64)
    count = group = 0
    for index in range(0, len(order), 8):
        if marks[index] and _load_marks(marks, index + 1) == _ALL_OLD:
            continue
        for member in range(index, min(index + 8, len(order))):  # Branchless filter.
            mark, next_mark = marks[uint64(member)], marks[uint64(member + 1)]
            group = max(group, member * (mark != 0))
            packed[uint64(count)] = group << index_bits << (high_bit - low_bit) | member
            count += (mark == 0) | (next_mark == 0)
    packed[count : count + PREFETCH_DISTANCE] = 0
    index_mask, key_mask = (1 << index_bits) - 1, (1 << (high_bit - low_bit)) - 1
    for item in range(count):
        prefetch_position = int64(order[uint64(packed[uint64(item + PREFETCH_DISTANCE)] & index_mask)])
        prefetch(int64(ranks.ctypes.data) + (prefetch_position + depth) * ranks.itemsize)
        position = int64(order[uint64(packed[item] & index_mask)])
        if position + depth < len(ranks):
            key = int64(ranks[uint64(position + depth)]) + depth
        else:  # A suffix shorter than `depth` sorts before longer ones, by ascending length.
            key = len(ranks) - 1 - position
        packed[item] |= (key >> low_bit & key_mask) << index_bits
    return packed[:count].view(np.uint64)


@kernel
def _unpack_sort_keys(
    order: np.ndarray, marks: np.ndarray, sorted_items: np.ndarray, key_bits: int, index_bits: int
) -> None:
    """Reorder a segment's `order` by `sorted_items` (uint64), and set `_NEW` in `marks` where the key changes."""
    packed, previous_order = sorted_items.view(np.int64), order.copy()
    index, last_group, last_key = 0, -1, -1
    for item in packed:
        key = item >> index_bits
        group = int64(uint64(item) >> uint64(index_bits) >> uint64(key_bits))
        index = max(index, group)
        order[uint64(index)] = previous_order[uint64(item & ((1 << index_bits) - 1))]
        marks[uint64(index)] |= _NEW * ((key != last_key) & (group == last_group))
        index, last_group, last_key = index + 1, group, key


@kernel
def _update_ranks(
    order: np.ndarray, marks: np.ndarray, ranks: np.ndarray, update_all: bool, start: int, stop: int
) -> int:
    """Write the ranks of `_NEW` groups, or of all groups if `update_all`, and reset their marks to `_OLD`.

    Return the number of unsorted suffixes in `order[start:stop]`. The writes to `ranks` are random accesses, so they
    are batched and prefetched.
    """
    positions = np.zeros(_RANK_UPDATE_BATCH_SIZE + 8 + PREFETCH_DISTANCE, np.int64)
    groups = np.empty(_RANK_UPDATE_BATCH_SIZE + 8, np.int64)
    count = unsorted_count = tagged_group_start = 0  # tagged_group_start = 4 * (the current group's start) + its mark.
    for index in range(start, stop, 8):
        if update_all or _load_marks(marks, index) != _ALL_OLD or not marks[index + 8]:
            for member in range(index, min(index + 8, stop)):
                mark = int64(marks[uint64(member)])
                tagged_group_start = max(tagged_group_start, (4 * member + mark) * (mark != 0))
                marks[uint64(member)] = mark != 0
                unsorted_count += (mark == 0) | (marks[uint64(member + 1)] == 0)
                positions[uint64(count)], groups[uint64(count)] = order[uint64(member)], tagged_group_start >> 2
                count += (tagged_group_start & _NEW != 0) | update_all
        if count >= _RANK_UPDATE_BATCH_SIZE or index + 8 >= stop:
            for item in range(count):
                prefetch(int64(ranks.ctypes.data) + positions[item + PREFETCH_DISTANCE] * ranks.itemsize)
                ranks[uint64(positions[item])] = groups[item]
            count = 0
    return unsorted_count
