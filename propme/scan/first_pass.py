"""The first corpus pass, which finds every longest match and the counts and locations of hits."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.corpus.labels import get_turn_spans
from propme.errors import PropMeError
from propme.index.sort import blockwise
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fs import remove_path
from propme.runtime.parallel import WorkerPool
from propme.scan import scratch_files
from propme.scan.corpus import Corpus, ScanChunk, iter_token_blocks
from propme.scan.patterns import CorpusStats, HitSketches, PatternSet, get_saturated_keys, load_pattern_set
from propme.scan.scanner import Scanner

_MAX_TASK_BYTES = 512 << 20
_MIN_TASK_BYTES_PER_QUERY_TOKEN = 16  # A task makes a few passes over the query tokens; this amortizes them.
_CHECKPOINT_INTERVAL_FACTOR = 20  # Checkpoints are spaced so that they take about 1/20 of the time.


class ScanState(NamedTuple):
    """The first-pass result for a contiguous range of chunks."""

    corpus_stats: CorpusStats
    sketches: HitSketches


class _ScanTask(NamedTuple):
    directory: Path
    saturated_path: Path
    first_chunk_index: int
    chunks: Sequence[ScanChunk]

    @property
    def result_path(self) -> Path:
        return self.directory / f"result-{self.first_chunk_index}-{len(self.chunks)}.zst"


class _ScanTaskResult(NamedTuple):
    state: ScanState
    diagnostics: list[ReadDiagnostics]  # One per chunk.


def _build_empty_state(patterns: PatternSet) -> ScanState:
    """Return the state before any chunk is scanned."""
    corpus_stats = CorpusStats([], np.zeros(len(patterns.tokenizer.token_bytes), np.int64), False, ReadDiagnostics())
    return ScanState(corpus_stats, HitSketches.empty())


def merge_states(patterns: PatternSet, left: ScanState, right: ScanState, match_lengths: np.ndarray) -> ScanState:
    """Merge the states of two adjacent chunk ranges, and update `match_lengths` in place to include `right`."""
    patterns.update_match_lengths(match_lengths, right.sketches)
    left_stats, right_stats = left.corpus_stats, right.corpus_stats
    left_stats.diagnostics.merge(right_stats.diagnostics)
    document_counts = left_stats.document_counts + right_stats.document_counts
    token_counts = left_stats.token_counts + right_stats.token_counts
    corpus_stats = CorpusStats(
        document_counts, token_counts, left_stats.has_turns or right_stats.has_turns, left_stats.diagnostics
    )
    return ScanState(
        corpus_stats, patterns.merge_sketches(left.sketches, right.sketches, patterns.compute_keys(match_lengths))
    )


def run_first_pass(
    patterns: PatternSet, corpus: Corpus, chunk_indices: range, checkpoint_path: Path, pool: WorkerPool
) -> ScanState:
    """Scan the chunks at `chunk_indices` and return their state.

    Resumes from `checkpoint_path` if it exists, and leaves the final state there.
    """
    is_resumed = checkpoint_path.exists()
    state = scratch_files.load_value(checkpoint_path, ScanState) if is_resumed else _build_empty_state(patterns)
    match_lengths = patterns.compute_match_lengths(state.sketches)
    saturated_path = checkpoint_path.with_name(f"saturated-{checkpoint_path.name}")
    completed_count = len(state.corpus_stats.document_counts)
    completed_size = sum(corpus.chunks[chunk_index].size for chunk_index in chunk_indices[:completed_count])
    min_task_bytes = _MIN_TASK_BYTES_PER_QUERY_TOKEN * len(match_lengths)
    groups = _group_chunks(corpus, chunk_indices[completed_count:], min_task_bytes, pool.worker_count)
    tasks = [_ScanTask(patterns.directory, saturated_path, *group) for group in groups]
    sizes = [sum(chunk.size for chunk in task.chunks) for task in tasks]

    def save_saturated_keys() -> None:
        scratch_files.save_value(saturated_path, get_saturated_keys(state.sketches.short))

    save_saturated_keys()
    next_checkpoint_time = 0.0
    with closing(pool.map_with_progress(_run_scan_task, tasks, sizes, "Scanning", "B", completed_size)) as completed:
        for task, _ in completed:
            result = scratch_files.load_value(task.result_path, _ScanTaskResult)
            remove_path(task.result_path)
            for chunk_index, diagnostics in enumerate(result.diagnostics, task.first_chunk_index):
                corpus.merge_diagnostics(chunk_index, diagnostics, state.corpus_stats.diagnostics)
            state = merge_states(patterns, state, result.state, match_lengths)
            save_saturated_keys()
            if (now := time.monotonic()) >= next_checkpoint_time or task is tasks[-1]:
                scratch_files.save_value(checkpoint_path, state, scratch=False)
                next_checkpoint_time = now + _CHECKPOINT_INTERVAL_FACTOR * (time.monotonic() - now)
    return state


def _group_chunks(
    corpus: Corpus, chunk_indices: range, min_bytes: int, worker_count: int
) -> Iterator[tuple[int, Sequence[ScanChunk]]]:
    """Yield (first chunk index, chunks) for consecutive groups. All but the last have at least `min_bytes`.

    The first groups are small, since few matches are known yet. The last are small to balance the workers' load.
    """
    first_chunk_index, group_bytes, assigned_bytes = chunk_indices.start, 0, 0
    remaining_bytes = sum(corpus.chunks[chunk_index].size for chunk_index in chunk_indices)
    for chunk_index in chunk_indices:
        group_bytes += corpus.chunks[chunk_index].size
        target_bytes = min(
            max(min(assigned_bytes, 2 * remaining_bytes // (3 * worker_count)), min_bytes), _MAX_TASK_BYTES
        )
        if group_bytes >= target_bytes or chunk_index == chunk_indices[-1]:
            yield first_chunk_index, corpus.chunks[first_chunk_index : chunk_index + 1]
            assigned_bytes, remaining_bytes = assigned_bytes + group_bytes, remaining_bytes - group_bytes
            first_chunk_index, group_bytes = chunk_index + 1, 0


def _run_scan_task(task: _ScanTask) -> None:
    patterns = load_pattern_set(task.directory)
    scanner = Scanner(patterns, scratch_files.load_value(task.saturated_path, np.ndarray))
    all_diagnostics = [ReadDiagnostics(skip_bad_records=True) for _ in task.chunks]
    document_counts = [0] * len(task.chunks)
    token_counts = np.zeros(len(patterns.tokenizer.token_bytes), np.int64)
    has_turns = False
    for chunk_index, (chunk, diagnostics) in enumerate(zip(task.chunks, all_diagnostics, strict=True)):
        for block in iter_token_blocks(chunk, patterns.tokenizer, diagnostics):
            _add_token_counts(block.ids, token_counts)
            document_counts[chunk_index] += len(block.metadata_lines)
            has_turns = has_turns or any(map(get_turn_spans, block.metadata_lines))
            scanner.scan_block(task.first_chunk_index + chunk_index, block)
    corpus_stats = CorpusStats(document_counts, token_counts, has_turns, ReadDiagnostics())
    scratch_files.save_value(
        task.result_path, _ScanTaskResult(ScanState(corpus_stats, scanner.finish()), all_diagnostics)
    )


def _add_token_counts(ids: np.ndarray, counts: np.ndarray) -> None:
    """Increment `counts` for each token of `ids`."""
    if len(ids) and ids.max() >= len(counts):
        raise PropMeError(f"corpus token id {ids.max()} is outside the vocabulary; check --tokenizer-model")
    blockwise.add_counts(ids, counts)
