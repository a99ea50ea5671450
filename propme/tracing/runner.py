"""Trace an input to output files, in journaled batches, so that an interrupted run can resume."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from propme import __version__
from propme.config.tracing import TraceSettings
from propme.formats.known_values import KnownValuesFile
from propme.index import Index
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import remove_path
from propme.runtime.journal import Journal
from propme.runtime.parallel import WorkerPool
from propme.runtime.precompile import load_declared_kernels
from propme.runtime.terminal import create_progress_bar
from propme.sensitive.known_values import ValueTable
from propme.tracing.output.files import TraceOutputs, write_outputs
from propme.tracing.output.parts import PartHeader, write_part
from propme.tracing.partial_results import PartialResults
from propme.tracing.provenance import build_provenance
from propme.tracing.summary import Measurements
from propme.tracing.worker import (
    TracerConfig,
    WorkerBatch,
    WorkerOptions,
    get_measurements_path,
    prepare_workers,
    trace_batch,
)
from propme.tracing.workload import Workload


def trace_to_files(
    index: Index,
    workload: Workload,
    settings: TraceSettings,
    outputs: TraceOutputs,
    pool: WorkerPool,
    unigram_path: Path | None,
    options: WorkerOptions,
    input_provenance: dict[str, Any],
    value_table: ValueTable | None,
) -> dict[str, Any] | None:
    """Trace `workload`, write `outputs` and return the summary.

    If `workload` is one of several tasks, write a part file for `merge_parts` instead of the summary, and return None.
    """
    load_declared_kernels(pool.worker_count)
    provenance = build_provenance(index, settings, unigram_path, value_table) | input_provenance
    known_values = KnownValuesFile.from_matcher(value_table.matcher) if value_table else None
    run_fingerprint = compute_fingerprint(
        __version__, workload.fingerprint, index.fingerprint, provenance["settings"], provenance["unigram_table"]
    )
    if value_table:
        run_fingerprint = compute_fingerprint(run_fingerprint, value_table.fingerprint)
    task_fingerprint = compute_fingerprint(run_fingerprint, workload.task_index, workload.task_count)
    with Journal(outputs.journal_base_path, task_fingerprint) as journal:
        partial_results = PartialResults(journal, outputs)
        config = TracerConfig.from_index(index, settings, unigram_path).with_value_table(value_table, journal.directory)
        batches = [
            WorkerBatch(config, options, data, partial_results.get_batch_path(batch_index))
            for batch_index, data in enumerate(workload.batches)
        ]
        measurements = _trace_batches(batches, workload.batch_sizes, partial_results, pool)
        if workload.task_count > 1:
            header = PartHeader(
                run=run_fingerprint,
                part=workload.task_index,
                parts=workload.task_count,
                total=workload.generation_count,
                origin=provenance,
                known_values=known_values if workload.task_index == 1 else None,
            )
            write_part(outputs, partial_results.path, header, list(measurements))
            return None
        return write_outputs(outputs, partial_results.path, measurements, provenance, pool, known_values)


def _trace_batches(
    batches: list[WorkerBatch], batch_sizes: list[int], partial_results: PartialResults, pool: WorkerPool
) -> Iterator[Measurements]:
    """Yield the measurements of all `batches`, tracing and appending those that `partial_results` lacks."""
    yield from partial_results.iter_measurements()
    completed_count = partial_results.batch_count
    pending_batches = batches[completed_count:]
    with create_progress_bar("Tracing", sum(batch_sizes), "text", sum(batch_sizes[:completed_count])) as bar:
        for batch in pending_batches:  # Scratch files are not fsynced, so they may be empty after a power failure.
            remove_path(get_measurements_path(batch.results_path))
        prepare_workers(pending_batches)
        with closing(pool.map(trace_batch, pending_batches)) as completions:
            for _, count in zip(completions, batch_sizes[completed_count:], strict=True):
                yield from partial_results.append_batch()
                bar.update(count)
