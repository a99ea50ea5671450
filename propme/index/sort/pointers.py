"""Arrays of packed fixed-width little-endian integers, the suffix array's file format."""

import numpy as np

from propme.runtime.jit import CACHE_LINE_BYTES, int64, kernel, load_int64, prefetch, store_int32, store_int64, uint64

PACKED_PADDING = 8  # Packed integers are accessed 8 bytes at a time, so their buffer needs this much trailing padding.


def allocate_packed(count: int, item_size: int) -> np.ndarray:
    """Return an uninitialized, padded uint8 array for `count` integers of `item_size` bytes."""
    return np.empty(count * item_size + PACKED_PADDING, np.uint8)[:-PACKED_PADDING]


@kernel
def pack_integers(values: np.ndarray, item_size: int) -> np.ndarray:
    """Return uint8[n * item_size]: the low `item_size` bytes of each of the n integers in `values`."""
    packed = np.empty(len(values) * item_size + PACKED_PADDING, np.uint8)
    for index, value in enumerate(values):
        store_int64(int64(packed.ctypes.data) + index * item_size, int64(value))
    return packed[:-PACKED_PADDING]


@kernel
def unpack_integers(packed: np.ndarray, item_size: int) -> np.ndarray:
    """Return int64[n] from `packed`, a uint8[n * item_size] slice of `pack_integers` or `allocate_packed` output."""
    values = np.empty(len(packed) // item_size, np.int64)
    for index in range(len(values)):
        values[index] = load_int64(int64(packed.ctypes.data) + index * item_size) & ((1 << 8 * item_size) - 1)
    return values


@kernel
def scatter_to_buckets(
    values: np.ndarray, buckets: np.ndarray, cursors: np.ndarray, packed: np.ndarray, item_size: int
) -> None:
    """Append each of `values` to its bucket in `packed`: the scatter pass of a counting sort.

    values, buckets: int64[n] values and their bucket indices.
    cursors: int64[k] next free index of each bucket, updated in place; -1 discards the bucket's values.
    packed: uint8 output, with `item_size` (at least 4) bytes per value.
    """
    for index, value in enumerate(values):
        bucket = uint64(buckets[index])
        cursor = cursors[bucket]
        if cursor >= 0:
            cursors[bucket] = cursor + 1
            # Two overlapping 4-byte stores, since an 8-byte store could overwrite another thread's item.
            address = int64(packed.ctypes.data) + cursor * item_size
            store_int32(address, value)
            store_int32(address + item_size - 4, value >> 8 * (item_size - 4))
            prefetch(address + CACHE_LINE_BYTES)
