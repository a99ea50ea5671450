"""Build step 1: tokenize each corpus chunk into a directory of token, metadata and offset files."""

import json
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from propme.corpus.chunks import CorpusChunk
from propme.corpus.documents import batch_documents, encode_documents, read_documents
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fs import atomic_path, remove_path, write_json
from propme.text.tokenizer import Tokenizer, load_tokenizer

# (content file, file of int64 byte offsets per document). A chunk's offsets end with the content file's size.
FILE_PAIRS = (("tokenized", "offset"), ("metadata", "metaoff"))


class TokenizeTask(NamedTuple):
    """The arguments for tokenizing `chunk` into `directory`."""

    chunk: CorpusChunk
    directory: Path
    tokenizer_path: Path
    tokenizer_name: str
    token_width: int
    skip_bad_records: bool


class TokenizedChunk(msgspec.Struct):
    """The counts and read diagnostics of a tokenized chunk, stored in its part.json."""

    documents: int
    tokens: int
    problems: ReadDiagnostics
    conversations: int = 0


@contextmanager
def create_directory_atomically(directory: Path, *, scratch: bool = False) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `directory`, unless another worker creates that first."""
    try:
        with atomic_path(directory, scratch=scratch) as temp_directory:
            temp_directory.mkdir()
            yield temp_directory
    except OSError:
        if not directory.exists():
            raise


def read_tokenized_chunk(directory: Path) -> TokenizedChunk:
    """Read part.json from the chunk's `directory`."""
    return msgspec.json.decode((directory / "part.json").read_bytes(), type=TokenizedChunk)


def _is_chunk_complete(directory: Path) -> bool:
    """Return whether the chunk's files are complete. They are not fsynced, so a power failure can truncate them."""
    try:
        document_count = read_tokenized_chunk(directory).documents
        for content, offsets in FILE_PAIRS:
            with (directory / offsets).open("rb") as file:
                file.seek(8 * document_count)
                if file.read() != (directory / content).stat().st_size.to_bytes(8, "little"):
                    return False
    except (FileNotFoundError, msgspec.DecodeError):
        return False
    return True


def read_offsets(directory: Path, file_name: str) -> np.ndarray:
    """Read the int64 byte offsets in `directory / file_name`."""
    return np.fromfile(directory / file_name, np.int64)


@lru_cache(maxsize=1)
def load_cached_tokenizer(path: Path, name: str) -> Tokenizer:
    """Load the tokenizer at `path` once per process."""
    return load_tokenizer(path, name)


def tokenize_chunk(task: TokenizeTask) -> None:
    """Tokenize `task.chunk` into `task.directory`, unless a complete result exists."""
    if task.directory.exists():
        if _is_chunk_complete(task.directory):
            return
        remove_path(task.directory)
    tokenizer = load_cached_tokenizer(task.tokenizer_path, task.tokenizer_name)
    diagnostics = ReadDiagnostics(task.skip_bad_records)
    to_line = json.JSONEncoder(default=str, check_circular=False).encode  # msgspec would encode NaN as null.
    with create_directory_atomically(task.directory, scratch=True) as temp_directory, ExitStack() as stack:
        file_pairs = [
            [stack.enter_context((temp_directory / file_name).open("wb")) for file_name in pair] for pair in FILE_PAIRS
        ]
        document_count = conversation_count = 0
        for documents_by_index in batch_documents(enumerate(read_documents(task.chunk, diagnostics))):
            batch = documents_by_index.values()
            tokens = _build_token_block(encode_documents(batch, tokenizer), task.token_width)
            # The lines are ASCII, so string length equals byte length.
            lines = [to_line(document.metadata_line) for document in batch]
            metadata = _DocumentBlock(("\n".join(lines) + "\n").encode(), _get_lengths(lines) + 1)
            for (content, offsets), block in zip(file_pairs, (tokens, metadata), strict=True):
                offsets.write((content.tell() + block.sizes.cumsum() - block.sizes).tobytes())
                content.write(block.data)
            document_count += len(batch)
            conversation_count += sum("turns" in document.metadata_line for document in batch)
        for content, offsets in file_pairs:
            offsets.write(content.tell().to_bytes(8, "little"))
        token_count = file_pairs[0][0].tell() // task.token_width
        tokenized_chunk = TokenizedChunk(document_count, token_count, diagnostics, conversation_count)
        write_json(temp_directory / "part.json", tokenized_chunk, scratch=True)


class _DocumentBlock(NamedTuple):
    """The concatenated bytes of a batch of documents, and the size of each."""

    data: bytes
    sizes: np.ndarray


def _build_token_block(documents: list[np.ndarray], token_width: int) -> _DocumentBlock:
    lengths = _get_lengths(documents)
    ids = np.concatenate(documents, dtype=f"<u{token_width}", casting="unsafe")
    separator = 256**token_width - 1
    return _DocumentBlock(np.insert(ids, lengths.cumsum() - lengths, separator).tobytes(), (lengths + 1) * token_width)


def _get_lengths(items: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))
