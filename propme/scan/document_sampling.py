"""Uniform sampling of documents and token positions from a corpus that has no index.

One pass measures the documents without tokenizing them. A text has at most one token per byte, plus one for a
tokenizer's prefix space; each such potential token is a *slot*. A slot is sampled uniformly and accepted if its
document has a token at that offset (rejection sampling). Only the sampled documents are tokenized.
"""

import itertools
import json
import tempfile
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from propme.corpus.documents import encode_documents
from propme.corpus.labels import describe_document, get_source_aliases
from propme.errors import PropMeError
from propme.index.index import DocumentReader, Position, iter_random_permutation
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.parallel import WorkerPool
from propme.scan import scratch_files
from propme.scan.corpus import Corpus, ScanChunk, iter_chunk_documents
from propme.text.tokenizer import Tokenizer

_INITIAL_BATCH_SIZE, _MAX_BATCH_SIZE = 1 << 12, 1 << 15  # Samples read per corpus pass.


class _SamplingTask(NamedTuple):
    chunk: ScanChunk
    tokenizer: Tokenizer
    sample_indices: list[int]  # Document or slot indices, relative to the chunk.
    by_slot: bool
    path: Path


class _SampledDocument(NamedTuple):
    """A tokenized document that contains at least one accepted sample."""

    doc_index: int  # Relative to its chunk.
    offsets: dict[int, int]  # Maps each accepted sample index to its token offset.
    ids: np.ndarray
    metadata_json: bytes


class CorpusSampler(DocumentReader):
    """A `DocumentSource` over corpus files. Accessors are valid only for the most recently sampled document."""

    has_turns = True  # Unknown without reading the corpus, so callers check each document.

    def __init__(self, corpus: Corpus, pool: WorkerPool, sources: Collection[str] = ()) -> None:
        """Measure `corpus`. Raise if no document has one of `sources`: a typo would silently exclude nothing."""
        self._corpus, self._pool, self.tokenizer = corpus, pool, corpus.tokenizer
        self.diagnostics = ReadDiagnostics()
        sizes, missing_sources = [(0, 0)], set(sources)
        measure_chunk = partial(_measure_chunk, frozenset(sources))
        byte_counts = [chunk.size for chunk in corpus.chunks]
        with closing(pool.map_with_progress(measure_chunk, list(corpus.chunks), byte_counts, "Measuring")) as completed:
            for chunk_index, (_, chunk_size) in enumerate(completed):
                corpus.merge_diagnostics(chunk_index, chunk_size.diagnostics, self.diagnostics)
                sizes.append((chunk_size.document_count, chunk_size.slot_count))
                missing_sources -= chunk_size.sources
        if missing_sources:
            raise PropMeError(f"no document has the source {min(missing_sources)!r} to exclude; check its name")
        self._chunk_doc_starts, self._chunk_slot_starts = np.cumsum(sizes, axis=0).T
        self.documents = int(self._chunk_doc_starts[-1])
        self._current_document: dict[int, _SampledDocument] = {}

    def iter_shuffled_documents(self, seed: int) -> Iterator[int]:
        """Yield each doc_ix once, in the same order as an index of the corpus for this `seed`."""
        return (position.doc_ix for position in self._iter_shuffled(seed, by_slot=False))

    def iter_shuffled_positions(self, seed: int) -> Iterator[Position]:
        """Yield each token position of the corpus once, in random order."""
        return self._iter_shuffled(seed, by_slot=True)

    def get_document_tokens(self, doc_ix: int) -> np.ndarray:
        return self._current_document[doc_ix].ids

    def get_metadata_line(self, doc_ix: int) -> dict[str, Any]:
        line: dict[str, Any] = json.loads(self._current_document[doc_ix].metadata_json)
        return line

    def _iter_shuffled(self, seed: int, by_slot: bool) -> Iterator[Position]:
        chunk_starts = self._chunk_slot_starts if by_slot else self._chunk_doc_starts
        order, batch_size = iter_random_permutation(int(chunk_starts[-1]), seed), _INITIAL_BATCH_SIZE
        while sample_batch := list(itertools.islice(order, batch_size)):
            accepted_samples = dict(self._read_samples(np.sort(sample_batch), chunk_starts, by_slot))
            for position, document in filter(None, map(accepted_samples.get, sample_batch)):
                self._current_document = {position.doc_ix: document}
                yield position
            batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)

    def _read_samples(
        self, sample_indices: np.ndarray, chunk_starts: np.ndarray, by_slot: bool
    ) -> Iterator[tuple[int, tuple[Position, _SampledDocument]]]:
        """Yield (sample index, (position, document)) for each accepted sample of the sorted `sample_indices`.

        `chunk_starts` holds the first document or slot index of each chunk.
        """
        sample_offsets = sample_indices.searchsorted(chunk_starts)
        with tempfile.TemporaryDirectory(prefix="propme-") as directory:
            tasks = {}
            for chunk_index, (start, stop) in enumerate(itertools.pairwise(sample_offsets)):
                if local_indices := (sample_indices[start:stop] - chunk_starts[chunk_index]).tolist():
                    chunk, path = self._corpus.chunks[chunk_index], Path(directory, str(chunk_index))
                    tasks[chunk_index] = _SamplingTask(chunk, self.tokenizer, local_indices, by_slot, path)
            sizes = [len(task.sample_indices) for task in tasks.values()]
            completed = self._pool.map_with_progress(_sample_chunk, list(tasks.values()), sizes, "Sampling", "sample")
            with closing(completed):
                for (task, _), chunk_index in zip(completed, tasks, strict=True):
                    for document in scratch_files.load_value(task.path, list[_SampledDocument]):
                        doc_ix = self._chunk_doc_starts.item(chunk_index) + document.doc_index
                        for sample_index, offset in document.offsets.items():
                            yield chunk_starts.item(chunk_index) + sample_index, (Position(doc_ix, offset), document)


def _count_slots(content: str | np.ndarray) -> int:
    return len(content.encode()) + 1 if isinstance(content, str) else len(content)


class _ChunkSize(NamedTuple):
    """The document and slot counts of one chunk."""

    document_count: int
    slot_count: int
    sources: set[str]  # The requested sources that occur in the chunk.
    diagnostics: ReadDiagnostics


def _measure_chunk(requested_sources: frozenset[str], chunk: ScanChunk) -> _ChunkSize:
    diagnostics, sizes, sources = ReadDiagnostics(skip_bad_records=True), [], set()
    for content, line in iter_chunk_documents(chunk, diagnostics):
        sizes.append(_count_slots(content))
        if requested_sources:
            sources.add(describe_document(line, 0)[2])
    present_sources = {name for source in sources for name in get_source_aliases(source) & requested_sources}
    return _ChunkSize(len(sizes), sum(sizes), present_sources, diagnostics)


def _sample_chunk(task: _SamplingTask) -> None:
    sampled_documents, end = [], 0
    for doc_index, document in enumerate(iter_chunk_documents(task.chunk, ReadDiagnostics(skip_bad_records=True))):
        start, end = end, end + (_count_slots(document.content) if task.by_slot else 1)
        first, stop = bisect_left(task.sample_indices, start), bisect_left(task.sample_indices, end)
        if first == stop:
            continue
        ids = encode_documents([document], task.tokenizer)[0].astype(np.uint32)
        accepted_end = start + len(ids) if task.by_slot else end
        if offsets := {index: index - start for index in task.sample_indices[first:stop] if index < accepted_end}:
            metadata_json = json.dumps(document.metadata_line, default=str).encode()
            sampled_documents.append(_SampledDocument(doc_index, offsets, ids, metadata_json))
    scratch_files.save_value(task.path, sampled_documents)
