"""Choose shard boundaries, and check that a build fits in memory and on disk."""

import itertools
import math
import os
import resource
import shutil
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from propme.errors import PropMeError
from propme.index.build.tokenize import FILE_PAIRS, TokenizedChunk, read_offsets, read_tokenized_chunk
from propme.index.layout import get_pointer_width
from propme.index.shard import KEY_BYTES, KEY_STRIDE
from propme.index.sort.suffix_sort import get_memory_per_token
from propme.runtime.parallel import get_usable_memory

_BASE_MEMORY_BYTES = 400 << 20  # The interpreter, libraries, JIT compiler and fixed-size sort buffers.
_BASE_ADDRESS_SPACE_BYTES = 800 << 20
_OVERESTIMATE_PROBABILITY = 1e-4  # The maximum probability that `SumEstimate.lower_bound` exceeds the true sum.


class ChunkSlice(NamedTuple):
    """The documents in `range(start, stop)` of the tokenized chunk in `directory`."""

    directory: Path
    start: int
    stop: int


class BuildBudget(NamedTuple):
    """The memory limit and token width of a build, and the requested shard count (None for automatic)."""

    memory_bytes: int
    token_width: int
    shard_count: int | None

    @property
    def max_shard_tokens(self) -> int:
        """The size of the largest shard that can be sorted in `memory_bytes`."""
        available_bytes = max(self.memory_bytes - _BASE_MEMORY_BYTES, self.memory_bytes // 8)
        return max(available_bytes // get_memory_per_token(self.token_width), 1)

    def get_spare_memory(self, token_count: int) -> int:
        """Return the bytes left unused while sorting a shard of `token_count` tokens."""
        return (self.max_shard_tokens - token_count) * get_memory_per_token(self.token_width)

    def get_required_gib(self, token_count: int) -> float:
        """Return the minimum --mem for a shard of `token_count` tokens, rounded up to 0.01 GiB."""
        sort_bytes = token_count * get_memory_per_token(self.token_width)
        return math.ceil(min(sort_bytes + _BASE_MEMORY_BYTES, 8 * sort_bytes) / 2**30 * 100) / 100


def get_default_memory(token_width: int) -> int:
    """Return 80% of usable memory in bytes, reduced under `ulimit -v` so that a shard can also be mapped."""
    memory = get_usable_memory() * 4 // 5
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space == resource.RLIM_INFINITY:
        return memory
    mappable_tokens = (address_space * 4 // 5 - _BASE_ADDRESS_SPACE_BYTES) // (token_width + 6)
    return min(memory, _BASE_MEMORY_BYTES + mappable_tokens * get_memory_per_token(token_width))


def plan_shards(chunks: dict[Path, TokenizedChunk], budget: BuildBudget) -> list[list[ChunkSlice]]:
    """Partition `chunks` at document boundaries into shards of similar token counts.

    The number of shards is `budget.shard_count` if set, or else the minimum that fits in memory.
    """
    directories, requested_shards = list(chunks), budget.shard_count
    document_offsets = [0, *itertools.accumulate(chunk.documents for chunk in chunks.values())]
    token_offsets = [0, *itertools.accumulate(chunk.tokens for chunk in chunks.values())]
    if document_offsets[-1] < (requested_shards or 1):
        hint = "lower --shards" if document_offsets[-1] else "check the input"
        raise PropMeError(
            f"the corpus has {document_offsets[-1]} document(s), too few for {requested_shards or 1} shard(s); {hint}"
        )
    if token_offsets[-1] == document_offsets[-1]:  # The only tokens are document separators.
        raise PropMeError("every document of the corpus is empty; set --text-field to the field with the text")

    def get_token_offset(document: int) -> int:
        chunk = bisect_right(document_offsets, document, hi=len(directories)) - 1
        byte_offset = read_offsets(directories[chunk], "offset").item(document - document_offsets[chunk])
        return token_offsets[chunk] + byte_offset // budget.token_width

    def compute_boundaries(shard_count: int) -> list[int]:
        boundaries = [0]
        for shard in range(1, shard_count):
            even_boundary = bisect_left(
                range(document_offsets[-1]), token_offsets[-1] * shard // shard_count, key=get_token_offset
            )
            boundaries.append(min(max(even_boundary, boundaries[-1] + 1), document_offsets[-1] - shard_count + shard))
        return [*boundaries, document_offsets[-1]]

    min_shard_count = min(-(-token_offsets[-1] // budget.max_shard_tokens), document_offsets[-1])
    max_shard_count = min(2 * min_shard_count + 1, document_offsets[-1])
    for shard_count in [requested_shards] if requested_shards else range(min_shard_count, max_shard_count + 1):
        boundaries = compute_boundaries(shard_count)
        max_tokens = max(stop - start for start, stop in itertools.pairwise(map(get_token_offset, boundaries)))
        if max_tokens <= budget.max_shard_tokens:
            return [
                _slice_chunks(directories, document_offsets, start, stop)
                for start, stop in itertools.pairwise(boundaries)
            ]
    hint = "raise --mem, or raise or omit --shards" if requested_shards else "raise --mem"
    required_gib = budget.get_required_gib(max_tokens)
    raise PropMeError(f"sorting a shard of {max_tokens:,} tokens requires {required_gib:.2f} GiB of memory; {hint}")


def _slice_chunks(
    directories: Sequence[Path], document_offsets: Sequence[int], start: int, stop: int
) -> list[ChunkSlice]:
    return [
        ChunkSlice(directory, max(start, first) - first, min(stop, last) - first)
        for directory, (first, last) in zip(directories, itertools.pairwise(document_offsets), strict=True)
        if max(start, first) < min(stop, last)
    ]


class SumEstimate(NamedTuple):
    """A lower confidence bound and a point estimate of a sum."""

    lower_bound: int
    expected: int


def estimate_sum(sample: Sequence[int], population_size: int) -> SumEstimate:
    """Estimate the sum of `population_size` non-negative values from a random `sample` of them.

    The lower bound is Anderson's (1969), which is distribution-free: it replaces the largest values of the sample with
    0. The replaced fraction decreases with the square root of the sample size.
    """
    trimmed_count = math.ceil(math.sqrt(len(sample) * math.log(1 / _OVERESTIMATE_PROBABILITY) / 2))
    trimmed_sum = sum(sorted(sample, reverse=True)[trimmed_count:])
    return SumEstimate(
        max(sum(sample), trimmed_sum * population_size // len(sample)), sum(sample) * population_size // len(sample)
    )


class ResourceEstimator:
    """Extrapolates memory and disk usage from chunks added in random order, so that a build can fail early."""

    def __init__(self, budget: BuildBudget, work_directory: Path, chunk_count: int) -> None:
        self.budget, self.work_directory, self.chunk_count = budget, work_directory, chunk_count
        self.token_counts: list[int] = []
        self.chunk_sizes: list[int] = []
        self.next_check_count = 1

    def add_chunk(self, directory: Path) -> None:
        """Record the tokenized chunk in `directory`. Raise PropMeError if the build is predicted not to fit."""
        self.token_counts.append(read_tokenized_chunk(directory).tokens)
        self.chunk_sizes.append(_sum_stored_bytes(directory / file_name for pair in FILE_PAIRS for file_name in pair))
        if len(self.token_counts) == self.next_check_count:
            self.next_check_count = min(self.next_check_count * 5 // 4 + 1, self.chunk_count)
            tokens = estimate_sum(self.token_counts, self.chunk_count)
            self._check_memory(tokens)
            self._check_disk(tokens, estimate_sum(self.chunk_sizes, self.chunk_count))

    def _check_memory(self, tokens: SumEstimate) -> None:
        requested_shards, capacity = self.budget.shard_count, self.budget.max_shard_tokens
        if requested_shards and tokens.lower_bound > requested_shards * capacity:
            required_gib = self.budget.get_required_gib(-(-tokens.expected // requested_shards))
            raise PropMeError(
                f"the corpus has about {tokens.expected:,} tokens, "
                f"and sorting them in {requested_shards} shard(s) requires about "
                f"{required_gib:.2f} GiB of memory; raise --mem, or omit --shards to get about "
                f"{-(-tokens.expected // capacity)}"
            )

    def _check_disk(self, tokens: SumEstimate, sizes: SumEstimate) -> None:
        disk = shutil.disk_usage(self.work_directory)
        # Some network file systems report a size of 0. Existing shards may have been moved out of `work_directory`.
        if not disk.total or any(self.work_directory.glob("shard-*")):
            return
        min_bytes = self._estimate_disk_bytes(tokens.lower_bound, sizes.lower_bound)
        if min_bytes <= disk.free:
            return
        written_paths = (Path(parent, name) for parent, _, names in os.walk(self.work_directory) for name in names)
        if min_bytes > (available_bytes := disk.free + _sum_stored_bytes(written_paths)):
            required_bytes = self._estimate_disk_bytes(tokens.expected, sizes.expected)
            raise PropMeError(
                f"building this index needs about {required_bytes / 1e9:,.2f} GB of disk, "
                f"and {self.work_directory.parent} has "
                f"{available_bytes / 1e9:,.2f} GB available; free disk space, or choose another --save-dir"
            )

    def _estimate_disk_bytes(self, token_count: int, chunk_bytes: int) -> int:
        """Return the bytes for the chunks, their copy in the shards, suffix arrays and sparse indexes."""
        budget = self.budget
        # With the minimum shard count, each shard is at least half full.
        shard_tokens = (
            token_count // budget.shard_count if budget.shard_count else min(token_count, budget.max_shard_tokens // 2)
        )
        suffix_array_bytes = token_count * get_pointer_width(shard_tokens * budget.token_width)
        return 2 * chunk_bytes + suffix_array_bytes + token_count // KEY_STRIDE * KEY_BYTES


def _sum_stored_bytes(paths: Iterable[Path]) -> int:
    """Return the total size of `paths`, using the allocated size where the file system compresses them."""
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):  # A temporary file was renamed concurrently.
            stat_result = path.stat()
            total += min(stat_result.st_size, 512 * stat_result.st_blocks)
    return total
