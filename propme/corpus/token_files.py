"""Files of token ids: NumPy's `.npy`, OLMo's `.npy` with no header, and the `.bin` of Megatron or llm.c."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.corpus.delimiter_tokens import DelimiterTokens
from propme.corpus.llmc import is_llmc_file, map_llmc_tokens
from propme.corpus.megatron import MegatronIndex
from propme.errors import PropMeError

_SEARCH_BLOCK_TOKENS = 1 << 16  # The block size of the search for a document start.
_WIDTH_SAMPLE_BYTES = 1 << 20


class TokenFormat(NamedTuple):
    """The parameters for reading a token file."""

    special_tokens: DelimiterTokens
    vocabulary_size: int
    width: int  # Bytes per token id, for a file without a header.

    def __str__(self) -> str:
        return f"token ids (the separator is {self.special_tokens.separator_id})"


def detect_token_width(path: Path, min_width: int) -> int:
    """Return the bytes per id of a headerless file, at least `min_width`. With a header, return `min_width`.

    Ids that are read at half their width alternate with zeros, which no real token sequence does.
    """
    if path.suffix.lower() == ".bin" or _has_npy_header(path):
        return min_width
    with path.open("rb") as file:
        sample = file.read(_WIDTH_SAMPLE_BYTES)
    width = min_width
    while width < 8 and len(sample) >= 2 * width:
        ids = np.frombuffer(sample, f"<u{width}", len(sample) // width)
        if ids[1::2].any() or not ids.any():
            break
        width *= 2
    return width


def _has_npy_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


class TokenFile:
    """A token file as one memory-mapped array, with its document boundaries."""

    def __init__(self, path: Path, token_format: TokenFormat) -> None:
        self.path, self._format = path, token_format
        self._is_llmc = is_llmc_file(path)
        self._megatron = MegatronIndex(path) if path.suffix.lower() == ".bin" and not self._is_llmc else None
        array = self._map_array()
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise PropMeError(
                f"{path} has dtype {array.dtype} and shape {array.shape}; expected a row-major 1-D or 2-D integer array"
            )
        self.ids = np.asarray(array).reshape(-1)
        self._row_length = array.shape[1] if array.ndim == 2 else None
        # Fine-tuning data has an end token after each turn, so Megatron's document index takes precedence.
        has_document_index = self._megatron and self._megatron.has_document_index
        self._splits_at_separator = token_format.special_tokens.is_separator_explicit or not has_document_index

    def _map_array(self) -> np.ndarray:
        try:
            if self._is_llmc:
                return map_llmc_tokens(self.path)
            if _has_npy_header(self.path):
                return np.load(self.path, mmap_mode="r")
            return np.memmap(self.path, self._megatron.dtype if self._megatron else f"<u{self._format.width}", mode="r")
        except ValueError as error:
            raise PropMeError(
                f"{self.path} is not a valid array of token ids ({error}); save or copy it again"
            ) from None

    def _find_document_starts(self, start: int, stop: int) -> np.ndarray:
        """Return the sorted positions in [start, stop) at which a document begins. `start` must be at least 1."""
        start_arrays = [np.empty(0, np.int64)]
        if self._megatron:
            start_arrays.append(self._megatron.find_document_starts(start, stop))
        if self._row_length:
            start_arrays.append(np.arange(start + -start % self._row_length, stop, self._row_length))
        if self._is_llmc:  # For Llama 3, llm.c delimits documents with only the start token.
            start_arrays.append(start + np.flatnonzero(self.ids[start:stop] == self._format.special_tokens.start_id))
        if self._splits_at_separator:
            start_arrays.append(
                start + np.flatnonzero(self.ids[start - 1 : stop - 1] == self._format.special_tokens.separator_id)
            )
        return np.unique(np.concatenate(start_arrays))

    def find_next_document_start(self, position: int) -> int:
        """Return the first document start at or after `position`, or the token count if there is none."""
        for start in range(position, len(self.ids), _SEARCH_BLOCK_TOKENS):
            if len(starts := self._find_document_starts(start, min(start + _SEARCH_BLOCK_TOKENS, len(self.ids)))):
                return int(starts[0])
        return len(self.ids)

    def iter_split_positions(self, min_distance_bytes: int) -> Iterator[int]:
        """Yield document starts, as token positions, at least `min_distance_bytes` apart."""
        position, min_distance = 0, max(min_distance_bytes // self.ids.itemsize, 1)
        while (position := self.find_next_document_start(position + min_distance)) < len(self.ids):
            yield position

    def check_has_documents(self) -> None:
        """Raise PropMeError if the default separator never occurs, since the file would count as one document."""
        special_tokens = self._format.special_tokens
        if self._megatron or self._row_length or special_tokens.is_separator_explicit:
            return
        ends_with_separator = self.ids[-1:].tolist() == [special_tokens.separator_id]
        if not ends_with_separator and self.find_next_document_start(1) == len(self.ids):
            raise PropMeError(
                f"{self.path} lacks the tokenizer's end token; pass the id that ends a document as --separator-id"
            )

    def check_ids(self, start: int, stop: int) -> None:
        """Raise PropMeError if an id in [start, stop) is outside the vocabulary."""
        ids, vocabulary_size = self.ids[start:stop], self._format.vocabulary_size
        if len(ids) and (ids.min() < 0 or ids.max() >= vocabulary_size):
            invalid_index = int(np.argmax((ids < 0) | (ids >= vocabulary_size)))
            raise PropMeError(
                f"{self.path}, token {start + invalid_index:,}: "
                f"id {ids[invalid_index]} is outside the vocabulary of {vocabulary_size:,} ids; "
                "set --tokenizer to the tokenizer that wrote the file"
            )

    def iter_documents(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(position, ids)` for each document in [start, stop), without delimiters. Skip empty ones (padding)."""
        self.check_ids(start, stop)
        if start == stop:
            return
        boundaries = np.concatenate([[start], self._find_document_starts(start + 1, stop), [stop]])
        document_starts = boundaries[:-1] + (self.ids[boundaries[:-1]] == self._format.special_tokens.start_id)
        document_ends = boundaries[1:] - (self.ids[boundaries[1:] - 1] == self._format.special_tokens.separator_id)
        for document_start, document_end in zip(document_starts.tolist(), document_ends.tolist(), strict=True):
            if document_start < document_end:
                yield document_start, self.ids[document_start:document_end]
