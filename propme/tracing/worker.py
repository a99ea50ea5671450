"""The worker process: trace a batch of generations, and write one results file and one measurements file."""

import itertools
import pickle
import resource
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from propme.config.tracing import TraceSettings
from propme.formats.marker import MARKED_LINE_END
from propme.formats.results import Generation, Trace
from propme.index import Index
from propme.index.index import EngineName, build_index_changed_error
from propme.index.memory_map import read_proc_status_bytes
from propme.runtime.fs import write_chunks, write_json
from propme.sensitive.known_values import ValueTable
from propme.tracing.summary import Measurements, compute_measurements
from propme.tracing.tracer import EncodedGeneration, Tracer

COLD_CACHE_THREADS = 16
_GROUP_SIZE, _GROUP_TOKENS = 64, 1 << 15  # A group is traced in one call, whose memory grows with its tokens.
_RETAINED_BLOCK_BYTES = 30 << 20
_MAX_UNCHUNKED_TOKENS = 1024
_COLD_CACHE_FAULTS = 20  # From this many major page faults per generation, overlapping I/O outweighs GIL contention.


class TracerConfig(NamedTuple):
    """The parameters from which a process on any machine constructs an identical tracer."""

    index_directories: tuple[Path, ...]
    tokenizer: str | Path | None
    engine: EngineName
    index_fingerprint: str
    unigram_path: Path | None
    settings: TraceSettings
    value_table_path: Path | None = None

    @classmethod
    def from_index(cls, index: Index, settings: TraceSettings, unigram_path: Path | None) -> "TracerConfig":
        """Return the configuration of a tracer for `index`, with absolute paths."""
        directories, unigram_path = index.absolute_directories, unigram_path and unigram_path.absolute()
        return cls(directories, index.tokenizer_source, index.engine_name, index.fingerprint, unigram_path, settings)

    def with_value_table(self, value_table: ValueTable | None, directory: Path) -> "TracerConfig":
        """Write `value_table` to the scratch `directory`, and return the configuration of a tracer that loads it."""
        if value_table is None:
            return self
        path = directory.absolute() / "value_table.pickle"
        write_chunks(path, [pickle.dumps(value_table)], scratch=True)
        return self._replace(value_table_path=path)


class WorkerOptions(NamedTuple):
    """Performance options of a worker. Results never depend on them."""

    find_threads: int | None = None  # None: 1 if the index is in the page cache, otherwise COLD_CACHE_THREADS.
    max_page_table_gb: float = 1.0


class WorkerBatch(NamedTuple):
    """The unit of work that is sent to a worker."""

    config: TracerConfig
    options: WorkerOptions
    generations: bytes  # JSON-encoded (position, generation) pairs.
    results_path: Path


def get_measurements_path(results_path: Path) -> Path:
    """Return the path of the measurements file that accompanies `results_path`."""
    return results_path.with_name(f"measurements-{results_path.name}.json")


@lru_cache(maxsize=1)
def get_tracer(config: TracerConfig) -> Tracer:
    """Return this process's cached tracer for `config`. A forked worker inherits its parent's cache."""
    index = Index(config.index_directories, config.tokenizer, config.engine)
    if index.fingerprint != config.index_fingerprint:
        raise build_index_changed_error(config.index_directories)
    value_table = pickle.loads(config.value_table_path.read_bytes()) if config.value_table_path else None
    return Tracer(index, config.settings, config.unigram_path, value_table)


def trace_generations(
    tracer: Tracer, indexed_generations: list[tuple[int, Generation]], options: WorkerOptions, for_json: bool = False
) -> Iterator[tuple[Trace, Measurements]]:
    """Yield the trace and measurements of each of `indexed_generations`, adapting the thread count to page faults.

    `for_json` is that of `Tracer.trace_batch`.
    """
    detector = tracer.settings.create_detector()

    def trace_group(encoded_generations: list[EncodedGeneration]) -> list[tuple[Trace, Measurements]]:
        trace_results = tracer.trace_batch(encoded_generations, for_json)
        return [
            (trace, compute_measurements(trace, lengths, tracer.settings, detector)) for trace, lengths in trace_results
        ]

    token_ids = tracer.index.tokenizer.encode_batch([generation.text for _, generation in indexed_generations])
    encoded_generations = (
        EncodedGeneration(generation, ids, position)
        for (position, generation), ids in zip(indexed_generations, token_ids, strict=True)
    )
    fault_count, thread_count, group_size = _count_major_faults(), options.find_threads or 1, 1
    while group := _take_group(encoded_generations, group_size):
        if thread_count == 1:
            yield from trace_group(group)
        else:
            with ThreadPoolExecutor(thread_count) as executor:
                yield from itertools.chain.from_iterable(executor.map(trace_group, [[item] for item in group]))
        previous_fault_count, fault_count = fault_count, _count_major_faults()
        is_cold = fault_count - previous_fault_count >= _COLD_CACHE_FAULTS * len(group)
        thread_count = options.find_threads or (COLD_CACHE_THREADS if is_cold else 1)
        group_size = max(4 * thread_count, _GROUP_SIZE)
        if read_proc_status_bytes("VmPTE") > options.max_page_table_gb * 2**30:
            tracer.index.remap()


def _take_group(generations: Iterator[EncodedGeneration], max_size: int) -> list[EncodedGeneration]:
    """Return up to `max_size` of `generations`, ending with the first that brings the total to `_GROUP_TOKENS`."""
    group, token_count = [], 0
    for generation in itertools.islice(generations, max_size):
        group.append(generation)
        token_count += len(generation.ids)
        if token_count >= _GROUP_TOKENS:
            break
    return group


def prepare_workers(batches: list[WorkerBatch]) -> None:
    """Build the tracer and its lazily computed tables in this process, for the workers of `batches` to inherit."""
    if len(batches) <= 1:
        return
    tracer = get_tracer(batches[0].config)
    index = tracer.index
    index.tokenizer.fast_encoder  # noqa: B018 (triggers lazy loading)
    document_starts = (index.document(doc_ix, 64).ids for doc_ix in index.iter_shuffled_documents(0))
    text = next(filter(str.strip, map(index.tokenizer.decode, document_starts)), "")
    list(trace_generations(tracer, [(0, Generation(text))], WorkerOptions(find_threads=1), for_json=True))


def _count_major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def decode_generations(generations: bytes) -> list[tuple[int, Generation]]:
    """Decode the (position, generation) pairs of a serialized batch."""
    return msgspec.json.decode(generations, type=list[tuple[int, Generation]])


def trace_batch(batch: WorkerBatch) -> None:
    """Trace `batch` and write its two files, unless both already exist."""
    if not (get_measurements_path(batch.results_path).exists() and batch.results_path.exists()):
        # Once it has freed a block this large, glibc reuses each group's buffers instead of mapping new pages for them.
        np.empty(_RETAINED_BLOCK_BYTES, np.uint8)
        tracer, generations = get_tracer(batch.config), decode_generations(batch.generations)
        write_batch(batch.results_path, trace_generations(tracer, generations, batch.options, for_json=True))


def write_batch(results_path: Path, trace_results: Iterable[tuple[Trace, Measurements]]) -> None:
    """Write `trace_results` to `results_path`, and their measurements to the accompanying file."""
    all_measurements = []

    def iter_chunks() -> Iterator[bytes]:
        for trace, measurements in trace_results:
            all_measurements.append(measurements)
            yield from _iter_json_chunks(trace)

    write_chunks(results_path, iter_chunks(), scratch=True)
    write_json(get_measurements_path(results_path), all_measurements, indent=-1, scratch=True)


def _iter_json_chunks(trace: Trace) -> Iterator[bytes]:
    """Yield the JSON line of `trace` in chunks. A long trace is encoded span by span to limit peak memory."""
    if trace.tokens <= _MAX_UNCHUNKED_TOKENS:
        yield msgspec.json.encode(trace)[:-1]
        yield MARKED_LINE_END
        return
    yield msgspec.json.encode(msgspec.structs.replace(trace, spans=[])).removesuffix(b"]}")
    for span_index, span in enumerate(trace.spans):
        if span_index:
            yield b","
        yield msgspec.json.encode(span)
    yield b"]" + MARKED_LINE_END
