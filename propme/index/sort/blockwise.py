"""Parallel blockwise suffix sorting (Kärkkäinen 2007), for suffix arrays that do not fit in memory.

Randomly sampled suffixes, the splitters, partition the sorted order into buckets of similar size. One pass over the
text counts the buckets. For each block of buckets that fits in memory, another pass collects its suffixes, and
threads sort its buckets. Splitters are full suffixes, so the buckets stay balanced even on a run of one token.
"""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np

from propme.index.layout import get_pointer_width
from propme.index.sort.difference_cover import PERIOD, Splitters, SuffixData, build_splitters, find_buckets
from propme.index.sort.multikey import sort_pointers
from propme.index.sort.pointers import allocate_packed, pack_integers, scatter_to_buckets, unpack_integers
from propme.runtime.jit import int64, kernel, load_int64, swap_bytes, uint64

_MIN_BUCKET_SIZE = 40_000  # A bucket of this size fits in the CPU cache with its scratch arrays and text.
_OVERSAMPLING_FACTOR = 32  # Samples per splitter. Very few buckets then exceed twice the mean size.
_SCAN_SLICE_BUCKETS = 4  # The text is scanned in slices of this many mean bucket sizes, in tokens.
_MAX_PREFIX = uint64(2**64 - 1)


def get_bucket_size(token_count: int) -> int:
    """Return the mean suffixes per bucket. It grows as sqrt(`token_count`) to limit the cost of bucket search."""
    return max(_MIN_BUCKET_SIZE, 3 * math.isqrt(token_count))


class BlockwiseSorter:
    """A sorter for the suffixes whose token position modulo `PERIOD` is in `residues`."""

    def __init__(self, suffixes: SuffixData, residues: np.ndarray, thread_count: int, executor: Executor) -> None:
        self.suffixes, self.executor = suffixes, executor
        self.offsets, self.period_bytes = residues * suffixes.token_width, PERIOD * suffixes.token_width
        self.pointer_size = max(get_pointer_width(suffixes.size), 4)
        self.mean_bucket_size = get_bucket_size(suffixes.size // suffixes.token_width)
        period_count = -(-suffixes.size // self.period_bytes)
        self.splitters = self._sample_splitters(period_count)
        boundaries = [period_count * thread // thread_count for thread in range(thread_count + 1)]
        self.partitions = [range(start, stop) for start, stop in itertools.pairwise(boundaries)]  # One per thread.
        # int64[partitions, buckets]: the number of suffixes.
        self.counts = np.array(list(executor.map(self._count_partition, self.partitions)))
        self.bucket_starts = np.concatenate([[0], self.counts.sum(axis=0).cumsum()])  # The first rank of each bucket.

    def _sample_splitters(self, period_count: int) -> Splitters:
        stride = self.mean_bucket_size // _OVERSAMPLING_FACTOR
        strata = np.arange(0, period_count * len(self.offsets), stride)  # Stratified sampling: one suffix per stratum.
        sample_indices = strata + np.random.default_rng(0).integers(stride, size=len(strata))
        period, offset = np.divmod(sample_indices, len(self.offsets))
        sample = period * self.period_bytes + self.offsets[offset]
        sample = sample[sample < self.suffixes.size]
        sort_pointers(self.suffixes, sample)
        return build_splitters(self.suffixes, np.append(0, sample[_OVERSAMPLING_FACTOR::_OVERSAMPLING_FACTOR]))

    def _scan_partition(
        self, partition: range, first_bucket: int, stop: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of (pointers, bucket indices) for `partition`.

        They include all suffixes in buckets `range(first_bucket, stop)`, and may include some from other buckets.
        """
        prefixes = self.splitters.prefixes
        low, high = prefixes[first_bucket], prefixes[stop] if stop < len(prefixes) else _MAX_PREFIX
        step = _SCAN_SLICE_BUCKETS * self.mean_bucket_size // PERIOD
        for period in partition[::step]:
            start, end = period * self.period_bytes, min(period + step, partition.stop) * self.period_bytes
            pointers = _select_pointers(self.suffixes, start, end, self.period_bytes, self.offsets, low, high)
            yield pointers, find_buckets(self.suffixes, pointers, self.splitters)

    def _count_partition(self, partition: range) -> np.ndarray:
        counts = np.zeros(len(self.splitters.prefixes), np.int64)
        for _, buckets in self._scan_partition(partition, 0, len(counts)):
            add_counts(buckets, counts)
        return counts

    def iter_sorted_buckets(self, block_bytes: int) -> Iterator[np.ndarray]:
        """Yield the sorted pointers of each bucket in order, buffering about `block_bytes` of them at a time."""
        capacity = min(max(block_bytes // self.pointer_size, np.diff(self.bucket_starts).max()), self.bucket_starts[-1])
        block, first_bucket = allocate_packed(capacity, self.pointer_size), 0
        while first_bucket < len(self.bucket_starts) - 1:
            stop = int(np.searchsorted(self.bucket_starts, self.bucket_starts[first_bucket] + capacity, "right")) - 1
            self._fill_block(first_bucket, stop, block)
            first_ranks = self.bucket_starts[first_bucket : stop + 1]
            byte_offsets = (first_ranks - first_ranks[0]) * self.pointer_size
            for bucket in self.executor.map(self._sort_bucket, np.split(block[: byte_offsets[-1]], byte_offsets[1:-1])):
                yield unpack_integers(bucket, self.pointer_size)
            first_bucket = stop

    def _fill_block(self, first_bucket: int, stop: int, block: np.ndarray) -> None:
        """Fill `block` with buckets `range(first_bucket, stop)`. Partitions write disjoint ranges of a bucket."""
        counts = self.counts[:, first_bucket:stop]
        first_ranks = self.bucket_starts[first_bucket:stop]
        partition_cursors = first_ranks - first_ranks[0] + counts.cumsum(axis=0) - counts

        def collect_partition(partition: range, initial_cursors: np.ndarray) -> None:
            cursors = np.full(len(self.splitters.prefixes), -1)
            cursors[first_bucket:stop] = initial_cursors
            for pointers, buckets in self._scan_partition(partition, first_bucket, stop):
                scatter_to_buckets(pointers, buckets, cursors, block, self.pointer_size)

        list(self.executor.map(collect_partition, self.partitions, partition_cursors))

    def _sort_bucket(self, bucket: np.ndarray) -> np.ndarray:
        pointers = unpack_integers(bucket, self.pointer_size)
        sort_pointers(self.suffixes, pointers)
        bucket[:] = pack_integers(pointers, self.pointer_size)
        return bucket


@kernel
def _select_pointers(
    suffixes: SuffixData, start: int, stop: int, period_bytes: int, offsets: np.ndarray, low: int, high: int
) -> np.ndarray:
    """Return the int64 pointers in `range(start, stop)` whose big-endian 8-byte prefix is in [`low`, `high`].

    offsets: int64[k] byte offsets to consider within each period of `period_bytes`.
    """
    address, count = int64(suffixes.text.ctypes.data), 0
    pointers = np.empty((stop - start) // period_bytes * len(offsets), np.int64)
    for base in range(start, stop, period_bytes):
        for offset in offsets:  # Branchless filter.
            pointers[uint64(count)] = base + offset
            count += swap_bytes(load_int64(address + base + offset)) - low <= high - low
    while count and pointers[count - 1] >= suffixes.size:
        count -= 1
    return pointers[:count]


@kernel
def add_counts(values: np.ndarray, counts: np.ndarray) -> None:
    """Add the histogram of the integer array `values` to `counts` (int64[k]), ignoring values of k or more."""
    for value in values:
        if value < len(counts):
            counts[uint64(value)] += 1
