"""Sort a cache-sized set of suffixes with a multiway variant of multikey quicksort (Bentley and Sedgewick 1997).

A group is a set of suffixes with a common prefix. Each round compares every suffix with its group's pivot, and builds
a sort key from the LCP, the sign of the comparison and the next bytes. Sorting by key splits the group and skips up
to 31 common bytes. Kernels pack and unpack the keys, and numpy's vectorized sort orders them.

Groups with a long common prefix are probably duplicates. `merge_sort_groups` sorts them with the sample ranks.
"""

import numpy as np

from propme.index.sort.difference_cover import PERIOD, SuffixData, merge_sort_groups
from propme.runtime.jit import (
    PREFETCH_DISTANCE,
    build_mismatch_intrinsic,
    count_leading_zeros,
    count_trailing_zeros,
    inline,
    int64,
    kernel,
    load_int64,
    prefetch,
    swap_bytes,
    uint64,
)

_MAX_KEY_LCP = 31  # The largest LCP that a key can encode, in bytes.
_SIDE_BITS = 6  # Encode the LCP and sign: 0 to 30 below the pivot, 31 equal to it, and 32 to 62 above it.
_MERGE_DEPTH_PER_SUFFIX = 4  # Switch to merge sort at about this many common bytes per suffix in the group.
_get_mismatch_mask = build_mismatch_intrinsic(_MAX_KEY_LCP + 1)


def sort_pointers(suffixes: SuffixData, pointers: np.ndarray) -> None:
    """Sort `pointers` (int64[n]) in place by their suffixes."""
    groups, cursors = np.array([[0, len(pointers), 0]]), pointers.copy()
    while len(cursors) > 1:
        # A uint64 contains the key and the suffix's index, which needs one more bit if there are several groups.
        key_bytes = (64 - _SIDE_BITS - (len(cursors) - 1).bit_length() - (len(groups) > 1)) // 8
        items = _pack_sort_keys(suffixes.text, groups, cursors, key_bytes)
        items.sort()
        groups, cursors, groups_to_merge = _split_groups(
            items, groups, cursors, key_bytes, pointers, PERIOD * suffixes.token_width
        )
        merge_sort_groups(suffixes, pointers, groups_to_merge)


@inline
def _get_index_bits(length: int) -> int:
    return 64 - count_leading_zeros(length - 1)


@kernel
def _pack_sort_keys(text: np.ndarray, groups: np.ndarray, cursors: np.ndarray, key_bytes: int) -> np.ndarray:
    """Return uint64[n]: one item per suffix that sorts by group, then by key. Its low bits are the index in the group.

    text: uint8 padded token file.
    groups: int64[k, 3]; each row has a group's start index in the pointers, its length, and its LCP in bytes.
    cursors: int64[n]; for the suffixes of all groups in order, the offset in `text` after the group's common prefix.
    """
    address, items, group_offset = int64(text.ctypes.data), np.empty(len(cursors), np.uint64), 0
    key_bits = _SIDE_BITS + 8 * key_bytes
    for group in range(len(groups)):
        length = groups[group, 1]
        pivot, index_bits = address + cursors[group_offset + length // 2], _get_index_bits(length)
        # Each group's range of integers is proportional to its length, so a small group needs few index bits.
        base = uint64(group_offset) << uint64(key_bits + 1)
        for index in range(length):
            prefetch_index = min(group_offset + index + PREFETCH_DISTANCE, len(cursors) - 1)
            prefetch_address = address + cursors[uint64(prefetch_index)]
            prefetch(prefetch_address)
            prefetch(prefetch_address + _MAX_KEY_LCP)
            cursor = address + cursors[uint64(group_offset + index)]
            lcp = count_trailing_zeros(_get_mismatch_mask(cursor, pivot) | -1 << _MAX_KEY_LCP)
            next_word = swap_bytes(load_int64(cursor + lcp))
            is_above = next_word >= swap_bytes(load_int64(pivot + lcp))
            side = lcp + is_above * 2 * (_MAX_KEY_LCP - lcp)
            key = uint64(side << 8 * key_bytes) | next_word >> uint64(64 - 8 * key_bytes)
            items[uint64(group_offset + index)] = base + (key << uint64(index_bits) | uint64(index))
        group_offset += length
    return items


@kernel
def _split_groups(
    items: np.ndarray, groups: np.ndarray, cursors: np.ndarray, key_bytes: int, pointers: np.ndarray, max_depth: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reorder `pointers` by the sorted `items`, and split each group where the key changes.

    Return the next round's groups and cursors, and the groups to merge sort, including all with an LCP of `max_depth`.
    `items`, `groups` and `cursors` have the layouts of `_pack_sort_keys`. `pointers` is int64 and is modified in place.
    """
    subgroups, next_cursors = np.empty((len(items) // 2, 3), np.int64), np.empty_like(cursors)
    # Active groups fill `subgroups` from the front, and groups to merge from the back.
    active_count, merge_start = 0, len(subgroups)
    group_offset = cursor_count = 0
    for group in range(len(groups)):
        start, length, depth = groups[group, 0], groups[group, 1], groups[group, 2]
        index_bits = uint64(_get_index_bits(length))
        base = uint64(group_offset) << uint64(_SIDE_BITS + 8 * key_bytes + 1)
        run_length = 0  # The number of consecutive suffixes with the current key.
        for index in range(length):
            item = items[uint64(group_offset + index)]
            next_item = items[uint64(min(group_offset + index + 1, len(items) - 1))]
            cursor = cursors[uint64(group_offset) + (item & ((uint64(1) << index_bits) - uint64(1)))]
            side = int64((item - base) >> index_bits) >> 8 * key_bytes
            depth_increase = min(side, 2 * _MAX_KEY_LCP - side) + key_bytes
            pointers[uint64(start + index)] = cursor - depth
            next_cursors[uint64(cursor_count + run_length)] = cursor + depth_increase
            run_length += 1
            has_same_key = int64(((item ^ next_item) >> index_bits == 0) & (index + 1 < length))
            if run_length * (1 - has_same_key) > 1:
                if depth + depth_increase >= min(_MERGE_DEPTH_PER_SUFFIX * (run_length + 2), max_depth):
                    merge_start -= 1
                    row = merge_start
                else:
                    row = active_count
                    active_count, cursor_count = active_count + 1, cursor_count + run_length
                subgroups[row, 0] = start + index + 1 - run_length
                subgroups[row, 1] = run_length
                subgroups[row, 2] = depth + depth_increase
            run_length *= has_same_key
        group_offset += length
    return subgroups[:active_count], next_cursors[:cursor_count], subgroups[merge_start:]
