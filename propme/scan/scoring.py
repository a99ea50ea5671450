"""The scoring stage of a scan, which fetches windows and traces batches in groups that fit in memory."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.config.tracing import TraceSettings
from propme.formats.results import Trace
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import remove_path
from propme.runtime.parallel import WorkerPool, get_start_method
from propme.scan.corpus import Corpus
from propme.scan.fetch_plan import FetchPlan, FetchPlanner
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.lookup import ScanLookup
from propme.scan.query_plan import ScanGeneration
from propme.scan.second_pass import REQUEST, FetchedWindows, fetch_windows
from propme.sensitive.known_values import ValueTable
from propme.tracing.partial_results import PartialResults
from propme.tracing.summary import Measurements, compute_measurements
from propme.tracing.tracer import LookupTracer
from propme.tracing.worker import write_batch

_BYTES_PER_PLANNED_HIT = 200  # Memory per hit, excluding its window, while it is sorted, sent and stored.


class ScoringBatch(NamedTuple):
    """One batch of an input's generations."""

    partial_result: PartialResults
    batch_index: int
    generations: list[ScanGeneration]


class _BatchGroup(NamedTuple):
    """Batches whose windows are in memory at the same time."""

    batches: Sequence[ScoringBatch]
    requests: list[np.ndarray]
    fetched: FetchedWindows
    first_pass: FirstPassResult
    settings: TraceSettings
    value_table: ValueTable | None


# The windows are too large to serialize, so forked workers inherit them through this global.
_groups: dict[Path, _BatchGroup] = {}


def trace_batches(
    batches: Sequence[ScoringBatch],
    first_pass: FirstPassResult,
    corpus: Corpus,
    settings: TraceSettings,
    value_table: ValueTable | None,
    available_bytes: int,
    fetch_pool: WorkerPool,
    scoring_pool: WorkerPool,
) -> None:
    """Trace `batches` and append each to its partial results.

    `fetch_pool` fetches about `available_bytes` of windows at a time, and `scoring_pool` scores them.
    """
    planner, width = FetchPlanner(first_pass, settings), first_pass.patterns.query_index.width
    plans: list[FetchPlan] = []
    token_count = hit_count = 0
    for stop, batch in enumerate(batches, start=1):
        plans.append(planner.plan_batch(batch.generations, len(plans)))
        token_count, hit_count = token_count + plans[-1].estimated_tokens, hit_count + len(plans[-1].planned_hits)
        window_bytes = min(token_count, first_pass.corpus_stats.token_count) * width
        if window_bytes + hit_count * _BYTES_PER_PLANNED_HIT < available_bytes and stop < len(batches):
            continue
        group_batches, requests = batches[stop - len(plans) : stop], [item.requests for item in plans]
        planned_hits = np.concatenate([item.planned_hits for item in plans])
        plans, token_count, hit_count = [], 0, 0
        directory = first_pass.patterns.directory / compute_fingerprint(
            [(str(item.partial_result.path), item.batch_index) for item in group_batches]
        )
        _groups[directory] = _BatchGroup(
            group_batches,
            requests,
            fetch_windows(first_pass, corpus, planned_hits, directory, fetch_pool),
            first_pass,
            settings,
            value_table,
        )
        del planned_hits
        try:
            _trace_group(directory, scoring_pool)
        finally:
            del _groups[directory]
            gc.collect()  # The tracer's caches form a reference cycle that retains all the windows.
        remove_path(directory)


def _trace_group(group_key: Path, scoring_pool: WorkerPool) -> None:
    batches = _groups[group_key].batches
    pool = scoring_pool if get_start_method() == "fork" else WorkerPool(1)
    tasks = [(group_key, batch_index) for batch_index in range(len(batches))]
    _trace_batch(tasks[0])  # Loads the kernels once, before the workers are forked.
    batches[0].partial_result.append_batch()
    first_size, *sizes = (len(batch.generations) for batch in batches)
    with closing(pool.map_with_progress(_trace_batch, tasks[1:], sizes, "Tracing", "text", first_size)) as completed:
        for (_, batch_index), _ in completed:
            batches[batch_index].partial_result.append_batch()


def _trace_batch(task: tuple[Path, int]) -> None:
    group_key, batch_index = task
    batch = _groups[group_key].batches[batch_index]
    write_batch(batch.partial_result.get_batch_path(batch.batch_index), _iter_traces(_groups[group_key], batch_index))


def _iter_traces(group: _BatchGroup, batch_index: int) -> Iterator[tuple[Trace, Measurements]]:
    settings = group.settings
    generations = group.batches[batch_index].generations
    requests = group.requests[batch_index]
    detector, hits = settings.create_detector(), group.fetched.get_batch_hits(batch_index)
    request_offsets = requests["generation"].searchsorted(np.arange(len(generations) + 1))
    hit_offsets = hits[:, REQUEST].searchsorted(request_offsets)
    for index, generation in enumerate(generations):
        generation_hits = hits[hit_offsets[index] : hit_offsets[index + 1]].copy()
        generation_hits[:, REQUEST] -= request_offsets[index]
        generation_requests = requests[request_offsets[index] : request_offsets[index + 1]]
        lookup = ScanLookup(group.first_pass, group.fetched, generation, generation_requests, generation_hits)
        encoded_generation = generation.to_encoded_generation(group.first_pass.patterns.query_index)
        trace, match_lengths = LookupTracer(lookup, settings, group.value_table).trace(
            encoded_generation, for_json=True
        )
        yield trace, compute_measurements(trace, match_lengths, settings, detector)
