"""The corpus of a scan, split into chunks that each yield their documents as blocks of tokens."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from propme.config.indexing import DEFAULT_TOKENIZER, BuildOptions
from propme.corpus.chunks import CorpusChunk, count_lines, plan_chunks
from propme.corpus.discovery import CorpusFile, check_index_has_no_data
from propme.corpus.documents import CorpusDocument, batch_documents, encode_documents, read_documents
from propme.corpus.own_outputs import find_index_files
from propme.errors import PropMeError
from propme.index import Index
from propme.index.build.corpus_input import CorpusInput, list_example_names
from propme.index.layout import find_shard_directories
from propme.index.shard import Shard
from propme.index.tokenizer_check import check_token_files
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fingerprints import compute_fingerprint, get_file_signature
from propme.text.tokenizer import Tokenizer, is_fast_encoder_disabled, load_tokenizer

_SLICE_BYTES = 16 << 20
_SAMPLED_CHUNK_COUNT = 20


class ShardSlice(NamedTuple):
    """A chunk of an index shard's token file: the documents in the range [`start`, `stop`)."""

    files: tuple[CorpusFile]
    size: int
    start: int
    stop: int


ScanChunk = CorpusChunk | ShardSlice


class TokenBlock(NamedTuple):
    """Consecutive tokenized documents of one chunk."""

    doc_indices: np.ndarray  # The 0-based index of each document in its chunk.
    metadata_lines: list[dict[str, Any]]  # One per document.
    ids: np.ndarray  # Document i is ids[doc_offsets[i] : doc_offsets[i + 1]].
    doc_offsets: np.ndarray


class Corpus:
    """Any input that stage 01 reads, or the token files of an index.

    Only the input-related fields of `options` are used. `tokenizer` defaults to that of the index, or else to
    `DEFAULT_TOKENIZER`.
    """

    def __init__(self, paths: Sequence[Path], tokenizer: str | Path | None, options: BuildOptions) -> None:
        self.paths, self._options = list(paths), options
        self._input = CorpusInput(paths, options, flag_prefix="--corpus-")
        self.chunks: Sequence[ScanChunk]
        self._index = Index(paths, tokenizer) if all(map(_is_index, paths)) else None
        if self._index:
            for path in paths:
                check_index_has_no_data(path, self._input.excluded_paths)
            self.tokenizer, self._skipped_input = self._index.tokenizer, self._index.left_out
            self.files, self.chunks = self._find_files(), _slice_index(self._index)
        elif any(map(_is_index, paths)):
            raise PropMeError("the corpus paths mix indexes and data files; pass only indexes or only data files")
        else:
            self.tokenizer = load_tokenizer(tokenizer or DEFAULT_TOKENIZER)
            self._open_files()
        self.size = sum(chunk.size for chunk in self.chunks)
        encoding_settings = self.tokenizer.fingerprint, options.skip_bad_records, is_fast_encoder_disabled()
        self.fingerprint = compute_fingerprint(
            encoding_settings, [(*file.identity, file.format_key) for file in self.files]
        )

    def _open_files(self) -> None:
        files, skipped_files = self._input.find_files()
        self.files = self._input.detect_formats(files, self.tokenizer)
        check_token_files(self.files, self.tokenizer)
        self.chunks = plan_chunks(self.files)
        examples = list_example_names(skipped_files)
        self._skipped_input = {"skipped_records": 0, "passed_over_files": len(skipped_files), "examples": examples}

    def _find_files(self) -> list[CorpusFile]:
        if self._index:
            return [_get_token_file(shard) for shard in self._index.shards]
        return self._input.find_files().files

    def get_skipped_input(self, diagnostics: ReadDiagnostics) -> dict[str, Any]:
        """Return the equivalent of `Index.left_out` for a pass that collected `diagnostics`."""
        return self._skipped_input | {"skipped_records": self._skipped_input["skipped_records"] + diagnostics.skipped}

    def iter_notes(self) -> Iterator[str]:
        """Yield messages about detected formats and skipped files, to show before a long scan starts."""
        format_counts = Counter("an index's tokens" if self._index else str(file.file_format) for file in self.files)
        yield from (f"Reading {count:,} file(s) as {file_format}" for file_format, count in format_counts.items())
        if count := self._skipped_input["passed_over_files"]:
            yield f"Skipped {count:,} file(s), such as {', '.join(self._skipped_input['examples'])}"

    def sample_documents(self, count: int) -> Iterator[CorpusDocument]:
        """Yield up to `count` documents from the starts of evenly spaced chunks."""
        chunks = self.chunks[:: -(-len(self.chunks) // _SAMPLED_CHUNK_COUNT)]
        for chunk in chunks:
            yield from itertools.islice(
                iter_chunk_documents(chunk, ReadDiagnostics(skip_bad_records=True)), count // len(chunks)
            )

    def iter_metadata_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the metadata line of every document. Bad records are skipped, and left for the scan to report."""
        for chunk in self.chunks:
            for document in iter_chunk_documents(chunk, ReadDiagnostics(skip_bad_records=True)):
                yield document.metadata_line

    def list_input_files(self) -> list[Path]:
        """Return the corpus files, which no output may overwrite."""
        return self._index.list_files() if self._index else [file.path for file in self.files]

    def check_excludes_paths(self, paths: Iterable[Path | None]) -> None:
        """Raise if any of `paths` is a corpus file, since its texts would match themselves as leaks."""
        corpus_paths = {file.path.resolve() for file in self.files} - {path.resolve() for path in self.paths}
        for path in paths:
            if path and path.resolve() in corpus_paths:
                raise PropMeError(f"{path} would be read as part of the corpus; move it, or pass it to --exclude")

    def check_unchanged(self) -> None:
        """Raise if a corpus file was added, removed or modified since the files were listed."""
        current_signatures, initial_signatures = (
            {(f.path, f.size, f.mtime_ns) for f in files} for files in (self._find_files(), self.files)
        )
        if changed := current_signatures ^ initial_signatures:
            raise _build_changed_error(min(changed)[0])

    def merge_diagnostics(
        self, chunk_index: int, chunk_diagnostics: ReadDiagnostics, diagnostics: ReadDiagnostics
    ) -> None:
        """Merge `chunk_diagnostics` into `diagnostics`, or raise for a bad record unless those are skipped.

        A worker does not know the line number at which its chunk starts. Counting lines takes an extra pass, so the
        chunk is reread only when a message needs the line number.
        """
        if chunk_diagnostics.skipped and not diagnostics.examples:
            chunk, chunk_diagnostics = self.chunks[chunk_index], ReadDiagnostics(self._options.skip_bad_records)
            if isinstance(chunk, CorpusChunk) and not chunk.first_record:
                chunk = chunk._replace(first_record=1 + count_lines(chunk._replace(start=0, size=chunk.start)))
            for _ in iter_chunk_documents(chunk, chunk_diagnostics):
                pass
        else:
            chunk_diagnostics.examples = []
        diagnostics.merge(chunk_diagnostics)


def _is_index(path: Path) -> bool:
    directory = find_shard_directories(path)[0]
    entries = list(directory.iterdir()) if directory.is_dir() else []
    return bool(find_index_files(directory, entries))


def _get_token_file(shard: Shard) -> CorpusFile:
    path = shard.get_path("tokenized")
    return CorpusFile(path, path.name, *get_file_signature(path))


def _slice_index(index: Index) -> list[ShardSlice]:
    slices = []
    for shard in index.shards:
        pointers = np.arange(0, len(shard.text), _SLICE_BYTES)
        slice_starts = np.unique(shard.offsets.searchsorted(pointers, "right") - 1).tolist()
        sizes = np.diff([*shard.offsets[slice_starts], len(shard.text)]).tolist()
        for size, (start, stop) in zip(sizes, itertools.pairwise([*slice_starts, shard.document_count]), strict=True):
            slices.append(ShardSlice((_get_token_file(shard),), size, start, stop))
    return slices


def _build_changed_error(path: Path) -> PropMeError:
    return PropMeError(f"{path} changed during the scan; rerun the command to restart the scan")


def iter_chunk_documents(chunk: ScanChunk, diagnostics: ReadDiagnostics) -> Iterator[CorpusDocument]:
    """Yield the documents of `chunk`.

    Raises if one of its files changed after it was listed. That error takes precedence over any read error.
    """
    try:
        if isinstance(chunk, CorpusChunk):
            yield from read_documents(chunk, diagnostics)
        else:
            path = chunk.files[0].path
            shard = Shard(path.parent, path.suffix, random_access=False)
            for doc_index in range(chunk.start, chunk.stop):
                yield CorpusDocument(shard.get_document_tokens(doc_index), shard.read_metadata(doc_index))
    finally:
        for file in chunk.files:
            if not file.path.exists() or get_file_signature(file.path) != (file.size, file.mtime_ns):
                raise _build_changed_error(file.path)


def iter_token_blocks(
    chunk: ScanChunk, tokenizer: Tokenizer, diagnostics: ReadDiagnostics, selected_indices: Container[int] | None = None
) -> Iterator[TokenBlock]:
    """Yield the tokenized documents of `chunk`, restricted to `selected_indices` if that is given."""
    indexed_documents = enumerate(iter_chunk_documents(chunk, diagnostics))
    for batch in batch_documents(
        (doc_index, document)
        for doc_index, document in indexed_documents
        if selected_indices is None or doc_index in selected_indices
    ):
        yield _encode_block(batch, tokenizer)


def _encode_block(documents_by_index: dict[int, CorpusDocument], tokenizer: Tokenizer) -> TokenBlock:
    token_arrays = encode_documents(documents_by_index.values(), tokenizer)
    ids = np.concatenate(token_arrays, dtype=np.uint32, casting="unsafe")
    lines = [document.metadata_line for document in documents_by_index.values()]
    return TokenBlock(np.array(list(documents_by_index)), lines, ids, np.cumsum([0, *map(len, token_arrays)]))
