"""Decode batches of token windows to UTF-8 with a lookup table of token bytes."""

import itertools
from typing import NamedTuple

import numpy as np

from propme.errors import PropMeError
from propme.index.search.engine import Windows
from propme.runtime.array_types import Int64Array, ReadOnlyByteArray, UInt32Array
from propme.runtime.jit import inline, int64, kernel, load_int64, store_int64
from propme.runtime.offsets import compute_offsets
from propme.text.tokenizer import TOKEN_BYTES_PADDING, Tokenizer


class PackedTexts(NamedTuple):
    """A batch of UTF-8 strings in one uint8 buffer."""

    data: np.ndarray
    byte_offsets: np.ndarray  # int64[n, 2]: the start and end of each string in `data`.

    def to_strings(self) -> list[str]:
        data = self.data.data
        return [str(data[start:end], "utf-8", "replace") for start, end in self.byte_offsets.tolist()]

    @classmethod
    def from_strings(cls, strings: list[str]) -> "PackedTexts":
        encoded = [string.encode() for string in strings]
        byte_offsets = list(itertools.pairwise(itertools.accumulate(map(len, encoded), initial=0)))
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), np.array(byte_offsets, np.int64).reshape(-1, 2))


class PackedVocabulary(NamedTuple):
    """The bytes of all tokens. Token t is data[offsets[t] : offsets[t + 1]]."""

    data: ReadOnlyByteArray  # Followed by `TOKEN_BYTES_PADDING`.
    offsets: UInt32Array

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> "PackedVocabulary":
        return cls(tokenizer.packed_token_bytes, tokenizer.packed_token_offsets)

    @classmethod
    def from_token_bytes(cls, token_bytes: list[bytes]) -> "PackedVocabulary":
        data = np.frombuffer(b"".join(token_bytes) + bytes(TOKEN_BYTES_PADDING), np.uint8)
        return cls(data, compute_offsets(token_bytes).astype(np.uint32))


class WindowDecoder:
    """A compiled batch decoder for `Windows`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = PackedVocabulary.from_tokenizer(tokenizer)
        self._adds_prefix_space = tokenizer.adds_prefix_space

    def decode(self, windows: Windows) -> tuple[PackedTexts, np.ndarray]:
        """Return the texts of `windows`, equal to `Tokenizer.decode`, and each hit's offset in their buffer."""
        data, byte_offsets, hit_offsets = _decode_windows(
            windows.ids, windows.window_offsets, windows.left_context_lengths, self._vocabulary, self._adds_prefix_space
        )
        return PackedTexts(data, byte_offsets), hit_offsets


@kernel
def _decode_windows(
    ids: UInt32Array,
    window_offsets: Int64Array,
    left_context_lengths: Int64Array,
    vocabulary: PackedVocabulary,
    adds_prefix_space: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the concatenated bytes of n windows, their int64[n, 2] byte ranges, and their int64[n] hit offsets.

    ids, window_offsets, left_context_lengths: the fields of `Windows`.
    """
    data = np.empty(count_token_bytes(ids, vocabulary) + TOKEN_BYTES_PADDING, np.uint8)
    byte_offsets = np.empty((len(left_context_lengths), 2), np.int64)
    hit_offsets = np.empty(len(left_context_lengths), np.int64)
    end = int64(0)
    for window in range(len(left_context_lengths)):
        start, hit_index = end, window_offsets[window] + left_context_lengths[window]
        hit_offsets[window] = append_token_bytes(data, start, ids[window_offsets[window] : hit_index], vocabulary)
        end = append_token_bytes(data, hit_offsets[window], ids[hit_index : window_offsets[window + 1]], vocabulary)
        byte_offsets[window, 0], byte_offsets[window, 1] = trim_window(data, start, end, adds_prefix_space)
    return data, byte_offsets, hit_offsets


@kernel
def decode_tokens(ids: UInt32Array, vocabulary: PackedVocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded bytes of the n tokens `ids` as uint8, and the int64[n + 1] offsets of their boundaries."""
    data = np.empty(count_token_bytes(ids, vocabulary) + TOKEN_BYTES_PADDING, np.uint8)
    append_token_bytes(data, int64(0), ids, vocabulary)
    byte_offsets = np.zeros(len(ids) + 1, np.int64)
    for position in range(len(ids)):
        token_size = int64(vocabulary.offsets[ids[position] + np.uint32(1)] - vocabulary.offsets[ids[position]])
        byte_offsets[position + 1] = byte_offsets[position] + token_size
    return data, byte_offsets


@inline
def count_token_bytes(ids: np.ndarray, vocabulary: PackedVocabulary) -> int:
    """Return the total size of the uint32 tokens `ids`. Raise PropMeError if one is not in `vocabulary`."""
    size, offsets = 0, vocabulary.offsets
    for token in ids:
        if token >= len(offsets) - 1:
            raise PropMeError("the index contains a token id outside the vocabulary; run verify_index.py --full")
        size += int64(offsets[token + np.uint32(1)] - offsets[token])
    return size


@inline
def append_token_bytes(data: np.ndarray, end: int, ids: np.ndarray, vocabulary: PackedVocabulary) -> int:
    """Copy the bytes of the tokens `ids` into the uint8 buffer `data` at `end`, and return the new end.

    The first 16 bytes of each token are copied unconditionally, so both buffers need `TOKEN_BYTES_PADDING`.
    """
    packed_bytes, packed_offsets = vocabulary
    for token in ids:
        source, target = int64(packed_bytes.ctypes.data) + int64(packed_offsets[token]), int64(data.ctypes.data) + end
        size = int64(packed_offsets[token + np.uint32(1)] - packed_offsets[token])
        store_int64(target, load_int64(source))
        store_int64(target + 8, load_int64(source + 8))
        if size > TOKEN_BYTES_PADDING:
            for offset in range(TOKEN_BYTES_PADDING, size, 8):
                store_int64(target + offset, load_int64(source + offset))
        end += size
    return end


@inline
def trim_window(data: np.ndarray, start: int, end: int, adds_prefix_space: bool) -> tuple[int, int]:
    """Shrink `start` and `end` in the uint8 buffer `data` to exclude a prefix space and incomplete UTF-8 characters."""
    start += adds_prefix_space and start < end and data[start] == ord(" ")
    while start < end and data[start] & 0xC0 == 0x80:
        start += 1
    lead_byte_index = end - 1
    while lead_byte_index > start and data[lead_byte_index] & 0xC0 == 0x80:
        lead_byte_index -= 1
    if lead_byte_index >= start:
        lead_byte = data[lead_byte_index]
        if end - lead_byte_index < 1 + (lead_byte >= 0xC0) + (lead_byte >= 0xE0) + (lead_byte >= 0xF0):
            end = lead_byte_index
    return start, end
