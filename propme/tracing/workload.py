"""Validate generations, and split them into tasks and serialized batches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from propme.config.tracing import MAX_GENERATION_CHARS, MAX_GENERATION_TOKENS
from propme.errors import PropMeError
from propme.formats.results import Generation
from propme.runtime.fingerprints import compute_fingerprint
from propme.text.tokenizer import Tokenizer
from propme.tracing.input.prompt_echo import strip_prompt_prefix
from propme.tracing.input.space_markers import decode_space_markers
from propme.tracing.tracer import check_token_count

# Result size is quadratic in generation length. A batch is 64 typical generations, or about 5 MB of results.
_BATCH_GENERATIONS, _BATCH_SQUARED_CHARS = 64, 64 * 1200**2


class Workload(NamedTuple):
    """One task's partition of the input, validated and serialized.

    Serialized batches are compact, and their pages stay shared with forked workers.
    """

    batches: list[bytes]
    batch_sizes: list[int]
    task_index: int
    task_count: int
    generation_count: int  # Summed over all tasks.
    fingerprint: str  # Covers the generations of all tasks.


def build_workload(
    generations: Iterable[Generation], tokenizer: Tokenizer, task_index: int = 1, task_count: int = 1
) -> Workload:
    """Return the partition of `generations` for task `task_index` (1-based) of `task_count`.

    The whole input is read first, so that an invalid record fails the job before tracing starts.
    """
    batches, batch_sizes, digest, generation_count = [], [], "", 0
    for batch in iter_batches(iter_validated_generations(generations, tokenizer), task_count):
        digest = compute_fingerprint(digest, msgspec.json.encode(batch))
        generation_count += len(batch)
        if partition := [item for item in batch if item[0] % task_count == task_index - 1]:
            batches.append(msgspec.json.encode(partition))
            batch_sizes.append(len(partition))
    if not generation_count:
        raise PropMeError("the input has no generations")
    if generation_count < task_count:
        raise PropMeError(f"cannot split {generation_count} generation(s) into {task_count} tasks")
    return Workload(batches, batch_sizes, task_index, task_count, generation_count, digest)


def iter_validated_generations(
    generations: Iterable[Generation], tokenizer: Tokenizer
) -> Iterator[tuple[int, Generation]]:
    """Yield (position, generation) with space markers decoded and echoed prompts removed, checking lengths."""
    for position, generation in enumerate(map(strip_prompt_prefix, map(decode_space_markers, generations))):
        char_count = len(generation.text)
        if char_count > MAX_GENERATION_CHARS:
            raise PropMeError(
                f"generation {position + 1} has {char_count:,} characters, limit is {MAX_GENERATION_CHARS:,}; split it"
            )
        if 4 * char_count >= MAX_GENERATION_TOKENS:  # A character encodes to at most 4 tokens.
            check_token_count(len(tokenizer.encode_batch([generation.text])[0]), position)
        yield position, generation


def iter_batches(
    indexed_generations: Iterable[tuple[int, Generation]], task_count: int
) -> Iterator[list[tuple[int, Generation]]]:
    """Group `indexed_generations` into batches that are `task_count` times the size of one task's batch."""
    batch, squared_chars = [], 0
    for item in indexed_generations:
        batch.append(item)
        squared_chars += len(item[1].text) ** 2
        if len(batch) >= _BATCH_GENERATIONS * task_count or squared_chars >= _BATCH_SQUARED_CHARS * task_count:
            yield batch
            batch, squared_chars = [], 0
    if batch:
        yield batch
