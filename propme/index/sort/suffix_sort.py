"""Parallel suffix sorting in 1 byte of memory per token, in addition to the text.

The `difference_cover` sample, about 10% of the suffixes, is sorted first: by text for one period, then by
`prefix_doubling`, which does not read the text. `blockwise` then sorts all suffixes with the sample's ranks.

Bytes per token: 0.4 to 0.6 for the sample's pointers and marks (later its ranks), 0.3 for a block, and 0.08 for
thread scratch. Prefix doubling runs with these and the text freed, and takes 1 to 1.8, or twice that on token runs.
"""

from collections.abc import Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.index.layout import get_pointer_width
from propme.index.sort.blockwise import BlockwiseSorter, get_bucket_size
from propme.index.sort.difference_cover import (
    COVER,
    PERIOD,
    TEXT_PADDING,
    SuffixData,
    get_sample_indices,
    mark_group_starts,
)
from propme.index.sort.pointers import allocate_packed, pack_integers, unpack_integers
from propme.index.sort.prefix_doubling import rank_suffixes
from propme.runtime.terminal import create_progress_bar

_MAX_UINT32_SAMPLE_SIZE = 2**32 - 1  # A larger sample is ranked with int64.
_MIN_BLOCK_BYTES = 32 << 20
_SCRATCH_BYTES_PER_SUFFIX = 80  # Per thread, for each suffix of a mean-sized bucket.
_MIN_SCRATCH_BYTES = 64 << 20  # Total for all threads.
_READ_BYTES = 16 << 20
_CONVERSION_BATCH_SIZE = 1 << 16  # Sample suffixes per task.


class SortedBucket(NamedTuple):
    """Consecutive entries of the suffix array, and the text that they point into."""

    pointers: np.ndarray
    text: np.ndarray


def get_memory_per_token(token_width: int) -> int:
    """Return the bytes of memory per token that sorting requires, including the text."""
    return token_width + 1


def sort_suffixes(
    path: Path, token_width: int, thread_count: int, spare_memory: int = 0
) -> Generator[SortedBucket, None, None]:
    """Yield the suffix array of the token file at `path`, one bucket at a time.

    `spare_memory` is the bytes available beyond `get_memory_per_token`. It only raises the usable thread count.
    """
    token_count = path.stat().st_size // token_width
    scratch_bytes = max(token_count // 12, _MIN_SCRATCH_BYTES) + spare_memory
    thread_count = min(thread_count, scratch_bytes // (_SCRATCH_BYTES_PER_SUFFIX * get_bucket_size(token_count)))
    block_bytes = max(token_count * 3 // 10, _MIN_BLOCK_BYTES)
    with ThreadPoolExecutor(thread_count) as executor, create_progress_bar("Sorting", token_count, "suffix") as bar:
        ranks, rank_size = _rank_sample(path, token_width, block_bytes, thread_count, executor)
        suffixes = _read_text(path, token_width, executor)._replace(ranks=ranks, rank_size=rank_size)
        sorter = BlockwiseSorter(suffixes, np.arange(PERIOD), thread_count, executor)
        for bucket in sorter.iter_sorted_buckets(block_bytes):
            yield SortedBucket(bucket, suffixes.text[: suffixes.size])
            bar.update(len(bucket))


def _read_text(path: Path, token_width: int, executor: Executor) -> SuffixData:
    """Read the token file into memory. Unlike a memory map, numpy uses huge pages, which speed up random access."""
    size = path.stat().st_size
    text = np.zeros(size + TEXT_PADDING, np.uint8)

    def read_block(start: int) -> None:
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(text[start : start + _READ_BYTES].data)

    list(executor.map(read_block, range(0, size, _READ_BYTES)))
    return SuffixData(text, size, token_width, np.empty(0, np.uint8), 0)


def _rank_sample(
    path: Path, token_width: int, block_bytes: int, thread_count: int, executor: Executor
) -> tuple[np.ndarray, int]:
    """Return the sample's packed ranks, and the bytes per rank."""
    packed, marks = _group_sample(_read_text(path, token_width, executor), block_bytes, thread_count, executor)
    order = _to_sample_indices(packed, len(marks), token_width, executor)
    del packed
    ranks = rank_suffixes(order, marks, len(COVER), thread_count, executor)
    del order
    rank_size = get_pointer_width(len(ranks))
    return pack_integers(ranks, rank_size), rank_size


def _group_sample(
    suffixes: SuffixData, block_bytes: int, thread_count: int, executor: Executor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample's packed pointers sorted by their first period, and the uint8 group start marks."""
    sorter = BlockwiseSorter(suffixes, COVER, thread_count, executor)
    count, size = sorter.bucket_starts[-1], sorter.pointer_size
    packed, marks = allocate_packed(count, size), np.ones(count, np.uint8)
    for start, bucket in zip(sorter.bucket_starts[:-1], sorter.iter_sorted_buckets(block_bytes), strict=True):
        packed[start * size : (start + len(bucket)) * size] = pack_integers(bucket, size)

    def mark_batch(start: int) -> None:
        pointers = unpack_integers(packed[(start - 1) * size : (start + _CONVERSION_BATCH_SIZE) * size], size)
        marks[start : start + _CONVERSION_BATCH_SIZE] = mark_group_starts(suffixes, pointers)

    list(executor.map(mark_batch, range(1, count, _CONVERSION_BATCH_SIZE)))
    return packed, marks


def _to_sample_indices(packed: np.ndarray, count: int, token_width: int, executor: Executor) -> np.ndarray:
    """Convert `count` packed pointers to their indices in the sample."""
    indices, size = np.empty(count, np.uint32 if count <= _MAX_UINT32_SAMPLE_SIZE else np.int64), len(packed) // count

    def convert_batch(start: int) -> None:
        pointers = unpack_integers(packed[start * size : (start + _CONVERSION_BATCH_SIZE) * size], size)
        indices[start : start + _CONVERSION_BATCH_SIZE] = get_sample_indices(pointers, token_width)

    list(executor.map(convert_batch, range(0, count, _CONVERSION_BATCH_SIZE)))
    return indices
