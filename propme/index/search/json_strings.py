"""Write token windows as JSON strings, with a lookup table of JSON-escaped token bytes.

Windows are most of a result's size. This skips decoding each to a `str` that the JSON encoder would then escape.
"""

from functools import lru_cache

import msgspec
import numpy as np

from propme.index.search.decoding import (
    PackedVocabulary,
    append_token_bytes,
    count_token_bytes,
    decode_tokens,
    trim_window,
)
from propme.index.search.engine import Windows
from propme.runtime.array_types import Int64Array, UInt32Array
from propme.runtime.jit import int64, kernel
from propme.text.tokenizer import TOKEN_BYTES_PADDING, Tokenizer


def encode_json_strings(windows: Windows, max_sizes: np.ndarray, tokenizer: Tokenizer) -> list[msgspec.Raw | None]:
    """Return the JSON string of each of `windows`, or None if its escaped tokens exceed its `max_sizes` bytes.

    The strings share one buffer. Apart from a partial character at each end, a window must be valid UTF-8.
    """
    vocabulary = _get_escaped_vocabulary(tokenizer)
    data, byte_ranges = _encode_windows(
        windows.ids, windows.window_offsets, max_sizes, vocabulary, tokenizer.adds_prefix_space
    )
    buffer = data.data
    return [msgspec.Raw(buffer[start:end]) if end else None for start, end in byte_ranges.tolist()]


@lru_cache(maxsize=2)
def _get_escaped_vocabulary(tokenizer: Tokenizer) -> PackedVocabulary:
    """Return the vocabulary of `tokenizer` with each byte escaped as msgspec escapes it."""
    escapes = [msgspec.json.encode(chr(byte))[1:-1] if byte < 0x80 else bytes([byte]) for byte in range(256)]
    token_bytes = tokenizer.packed_token_bytes.astype(np.uint32)
    data, byte_offsets = decode_tokens(token_bytes, PackedVocabulary.from_token_bytes(escapes))
    data.flags.writeable = False
    return PackedVocabulary(data, byte_offsets[tokenizer.packed_token_offsets].astype(np.uint32))


@kernel
def _encode_windows(
    ids: UInt32Array,
    window_offsets: Int64Array,
    max_sizes: Int64Array,
    vocabulary: PackedVocabulary,
    adds_prefix_space: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 buffer, and the int64[n, 2] range of each window's quoted string in it, or (0, 0) if it has none.

    ids, window_offsets: the fields of `Windows`, for n windows.
    max_sizes: int64[n]. A window with more bytes is skipped.
    vocabulary: the escaped bytes of each token.
    """
    byte_ranges, total_size = np.zeros((len(max_sizes), 2), np.int64), 0
    for window in range(len(max_sizes)):
        size = count_token_bytes(ids[window_offsets[window] : window_offsets[window + 1]], vocabulary)
        if size <= max_sizes[window]:
            byte_ranges[window, 0], byte_ranges[window, 1] = total_size, total_size + size + 2
            total_size += size + 2
    data = np.empty(total_size + TOKEN_BYTES_PADDING, np.uint8)
    for window in range(len(max_sizes)):
        if byte_ranges[window, 1]:
            start = int64(byte_ranges[window, 0] + 1)
            end = append_token_bytes(data, start, ids[window_offsets[window] : window_offsets[window + 1]], vocabulary)
            start, end = trim_window(data, start, end, adds_prefix_space)
            data[start - 1] = data[end] = ord('"')
            byte_ranges[window, 0], byte_ranges[window, 1] = start - 1, end + 1
    return data, byte_ranges
