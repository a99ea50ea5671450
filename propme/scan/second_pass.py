"""The second corpus pass, which tokenizes only the documents with a planned hit and extracts their windows."""

from bisect import bisect_left
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from propme.corpus.labels import describe_document, get_record_spans, get_turn_spans
from propme.corpus.turns import TurnSpan
from propme.formats.results import Label
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fs import commit_file, remove_path
from propme.runtime.jit import kernel
from propme.runtime.parallel import WorkerPool
from propme.scan import scratch_files
from propme.scan.corpus import Corpus, ScanChunk, TokenBlock, iter_token_blocks
from propme.scan.fetch_plan import compute_document_keys
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.patterns import PatternSet, load_pattern_set
from propme.tracing.leaks.similarity import mark_similar_hits

_CHECKPOINT_DISK_FRACTION = 0.005  # Of the corpus size, for windows that a resumed pass need not refetch.

# The columns of a fetched hit. HIT_POSITION, WINDOW_START and WINDOW_END are positions in the fetched tokens. DOC_START
# is the position at which the document would start if all its DOC_LENGTH tokens had been fetched.
_COLUMN_COUNT = 8
HIT_POSITION, WINDOW_START, WINDOW_END, DOC_START, DOC_LENGTH, DOC_IX, REQUEST, BATCH = range(_COLUMN_COUNT)


class DocumentInfo(NamedTuple):
    """The metadata of a fetched document."""

    id: Label
    source: str
    turns: list[TurnSpan]


class FetchedWindows(NamedTuple):
    """The output of the second pass."""

    tokens: bytearray  # In an index's byte encoding. Overlapping windows are stored once.
    hits: np.ndarray  # Sorted by BATCH, then by REQUEST.
    documents: dict[int, DocumentInfo]

    def get_batch_hits(self, batch_index: int) -> np.ndarray:
        batch_indices = self.hits[:, BATCH]  # np.searchsorted would copy this non-contiguous column.
        return self.hits[bisect_left(batch_indices, batch_index) : bisect_left(batch_indices, batch_index + 1)]


class _FetchTask(NamedTuple):
    pattern_directory: Path
    path: Path
    chunk: ScanChunk
    first_doc_ix: int
    has_turns: bool
    planned_hits: np.ndarray

    @property
    def checkpoint_path(self) -> Path:
        return self.path.with_suffix(".saved")


class _ChunkWindows(NamedTuple):
    """The part of `FetchedWindows` from one chunk."""

    tokens: bytearray
    hits: np.ndarray
    documents: bytes  # JSON, since MessagePack cannot store integer ids of arbitrary size.


def fetch_windows(
    first_pass: FirstPassResult, corpus: Corpus, planned_hits: np.ndarray, directory: Path, pool: WorkerPool
) -> FetchedWindows:
    """Return the windows of `planned_hits`.

    The windows of the first chunks are saved in `directory`, up to `_CHECKPOINT_DISK_FRACTION` of the corpus size.
    """
    planned_hits = planned_hits[compute_document_keys(planned_hits).argsort()]
    hit_offsets = planned_hits["chunk"].searchsorted(np.arange(len(corpus.chunks) + 1))
    first_doc_ixs = first_pass.first_doc_ixs
    patterns, corpus_stats = first_pass.patterns, first_pass.corpus_stats
    tasks = [
        _FetchTask(
            patterns.directory,
            directory / str(n),
            chunk,
            first_doc_ixs.item(n),
            corpus_stats.has_turns,
            planned_hits[hit_offsets[n] : hit_offsets[n + 1]],
        )
        for n, chunk in enumerate(corpus.chunks)
        if hit_offsets[n] < hit_offsets[n + 1]
    ]
    tokens, hits = bytearray(), [np.empty((0, _COLUMN_COUNT), np.int64)]
    documents: dict[int, DocumentInfo] = {}
    available_bytes = corpus.size * _CHECKPOINT_DISK_FRACTION
    sizes = [task.chunk.size for task in tasks]
    with closing(pool.map_with_progress(_run_fetch_task, tasks, sizes, "Fetching documents")) as completed:
        for task, _ in completed:
            path = task.checkpoint_path if task.checkpoint_path.exists() else task.path
            chunk_windows = scratch_files.load_value(path, _ChunkWindows)
            available_bytes -= path.stat().st_size
            if available_bytes > 0 and path != task.checkpoint_path:
                commit_file(path, task.checkpoint_path)
            remove_path(task.path)
            chunk_windows.hits[:, :DOC_LENGTH] += len(tokens) // patterns.query_index.width
            tokens += chunk_windows.tokens
            hits.append(chunk_windows.hits)
            documents |= msgspec.json.decode(chunk_windows.documents, type=dict[int, DocumentInfo])
    fetched_hits = np.concatenate(hits)
    return FetchedWindows(
        tokens, fetched_hits[(fetched_hits[:, BATCH] << 32 | fetched_hits[:, REQUEST]).argsort()], documents
    )


def _run_fetch_task(task: _FetchTask) -> None:
    if task.checkpoint_path.exists():
        return
    patterns, doc_indices = load_pattern_set(task.pattern_directory), task.planned_hits["document"].astype(np.int64)
    tokens, hits, documents = bytearray(), [], {}
    diagnostics = ReadDiagnostics(skip_bad_records=True)
    for block in iter_token_blocks(task.chunk, patterns.tokenizer, diagnostics, set(doc_indices.tolist())):
        planned_hits = task.planned_hits[
            doc_indices.searchsorted(block.doc_indices[0]) : doc_indices.searchsorted(block.doc_indices[-1], "right")
        ]
        fetched_hits = _compute_windows(block, planned_hits, patterns, task.has_turns)
        for document in np.unique(fetched_hits[:, DOC_IX]).tolist():
            line, doc_ix = block.metadata_lines[document], task.first_doc_ix + block.doc_indices.item(document)
            documents[doc_ix] = DocumentInfo(*describe_document(line, doc_ix)[1:], get_record_spans(line))
        fetched_hits[:, DOC_IX] = task.first_doc_ix + block.doc_indices[fetched_hits[:, DOC_IX]]
        ids = _copy_windows(block.ids, fetched_hits, len(tokens) // patterns.query_index.width)
        tokens += ids.astype(f"<u{patterns.query_index.width}").data
        hits.append(fetched_hits)
    scratch_files.save_value(task.path, _ChunkWindows(tokens, np.concatenate(hits), msgspec.json.encode(documents)))


def _compute_windows(block: TokenBlock, planned_hits: np.ndarray, patterns: PatternSet, has_turns: bool) -> np.ndarray:
    """Return the hits to retain, sorted by window start, with positions and documents relative to `block`."""
    planned_hits = planned_hits[planned_hits["seed"].argsort()]
    documents = block.doc_indices.searchsorted(planned_hits["document"])
    doc_starts, doc_ends = block.doc_offsets[documents], block.doc_offsets[documents + 1]
    positions = doc_starts + planned_hits["offset"]

    is_selected, seeded_rows = planned_hits["seed"] == 0, np.flatnonzero(planned_hits["seed"])
    query_columns = [planned_hits[name][seeded_rows] for name in ("text_start", "seed", "text_end")]
    query_ranges = np.stack(query_columns, axis=1).astype(np.int64)
    doc_ranges = np.stack([doc_starts[seeded_rows], positions[seeded_rows], doc_ends[seeded_rows]], axis=1)
    is_selected[seeded_rows] = mark_similar_hits(
        patterns.query_index.ids, query_ranges, block.ids, doc_ranges, patterns.tokenizer, has_turns
    )

    is_whole = doc_ends - doc_starts <= planned_hits["max_whole_tokens"]
    if has_turns:  # A turn can be a record, regardless of the length of its conversation.
        is_whole |= np.array([bool(get_turn_spans(line)) for line in block.metadata_lines])[documents]
    window_starts = np.where(is_whole, doc_starts, np.maximum(positions - planned_hits["context_tokens"], doc_starts))
    window_ends = np.where(is_whole, doc_ends, np.minimum(positions + planned_hits["context_tokens"], doc_ends))
    columns = [
        positions,
        window_starts,
        window_ends,
        doc_starts,
        doc_ends - doc_starts,
        documents,
        planned_hits["request"],
        planned_hits["batch"],
    ]
    fetched_hits = np.stack(columns, axis=1)[is_selected]
    return fetched_hits[fetched_hits[:, WINDOW_START].argsort()]


@kernel
def _copy_windows(ids: np.ndarray, hits: np.ndarray, output_offset: int) -> np.ndarray:
    """Return the tokens of `ids` inside the windows of `hits`, with overlaps copied once.

    ids: uint32[t]; the block's tokens.
    hits: int64[h, 8], sorted by WINDOW_START. Its position columns are rewritten in place as positions in the result,
        plus `output_offset`.
    """
    window_ids = np.empty(len(ids), ids.dtype)
    size = copied_end = 0
    for hit in hits:
        copied_end = max(copied_end, hit[WINDOW_START])
        for token in ids[copied_end : hit[WINDOW_END]]:
            window_ids[size] = token
            size += 1
        copied_end = max(copied_end, hit[WINDOW_END])
        hit[:DOC_LENGTH] += output_offset + size - copied_end
    return window_ids[:size]
