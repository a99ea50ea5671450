"""Trace generations and return the results in memory. Large inputs use the same workers as `simple_trace.py`."""

import multiprocessing
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from propme.config.tracing import TraceSettings
from propme.formats.results import Generation, Trace, read_results
from propme.index import Index
from propme.runtime.fs import remove_path
from propme.runtime.parallel import WorkerPool, get_usable_cpu_count
from propme.runtime.precompile import load_declared_kernels
from propme.sensitive.known_values import ValueTable
from propme.tracing.summary import Measurements
from propme.tracing.tracer import Tracer
from propme.tracing.worker import (
    TracerConfig,
    WorkerBatch,
    WorkerOptions,
    decode_generations,
    get_measurements_path,
    get_tracer,
    prepare_workers,
    trace_batch,
    trace_generations,
)
from propme.tracing.workload import iter_batches, iter_validated_generations

_MIN_BATCHES_PER_WORKER = 16  # Tracing this many batches takes about as long as starting a worker.


def trace_in_memory(
    index: Index,
    generations: Iterable[Generation],
    settings: TraceSettings,
    unigram_path: Path | None,
    worker_count: int | None,
    value_table: ValueTable | None = None,
) -> list[tuple[Trace, Measurements]]:
    """Return the trace and measurements of each of `generations`, in input order.

    If `worker_count` is None, it is derived from the number of batches and the usable cores.
    """
    # Serialize even without workers, so that the traces do not depend on `worker_count`.
    serialized_batches = [
        msgspec.json.encode(batch)
        for batch in iter_batches(iter_validated_generations(generations, index.tokenizer), task_count=1)
    ]
    if multiprocessing.current_process().daemon:  # A worker of the caller's pool cannot start child processes.
        worker_count = 1
    with _replace_main_module():
        load_declared_kernels(worker_count)
    worker_count = worker_count or min(get_usable_cpu_count(), len(serialized_batches) // _MIN_BATCHES_PER_WORKER)
    if worker_count <= 1:
        indexed_generations = [item for data in serialized_batches for item in decode_generations(data)]
        tracer = Tracer(index, settings, unigram_path, value_table)
        return list(trace_generations(tracer, indexed_generations, WorkerOptions()))

    with tempfile.TemporaryDirectory(prefix="propme-") as directory:
        config = TracerConfig.from_index(index, settings, unigram_path).with_value_table(value_table, Path(directory))
        batches = [
            WorkerBatch(config, WorkerOptions(), data, Path(directory, f"{batch_index}.jsonl"))
            for batch_index, data in enumerate(serialized_batches)
        ]
        try:
            return list(_trace_in_workers(batches, WorkerPool(worker_count)))
        finally:
            get_tracer.cache_clear()  # The cached tracer would keep the index files open until the process exits.


def _trace_in_workers(batches: list[WorkerBatch], pool: WorkerPool) -> Iterator[tuple[Trace, Measurements]]:
    prepare_workers(batches)
    with _replace_main_module(), closing(pool.map(trace_batch, batches)) as completions:
        for _, batch in zip(completions, batches, strict=True):
            measurements_path = get_measurements_path(batch.results_path)
            measurements = msgspec.json.decode(measurements_path.read_bytes(), type=list[Measurements])
            yield from zip(read_results(batch.results_path), measurements, strict=True)
            remove_path(batch.results_path)
            remove_path(measurements_path)


@contextmanager
def _replace_main_module() -> Iterator[None]:
    """Temporarily replace `__main__` with an empty module, so that spawned workers do not re-run the caller."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
