"""Decide whether an occurrence of a string is a whole word, and not part of a longer value."""

import numpy as np

from propme.runtime.array_types import ByteArray, Int64Array, Int64Matrix
from propme.runtime.jit import inline, kernel

BOUNDARY_CONTEXT_BYTES = 6  # The length of the longest escape, which is a backslash, a "u" and four digits.


@inline
def _is_alphanumeric(byte: int) -> bool:
    return ord("0") <= byte <= ord("9") or ord("a") <= byte | 32 <= ord("z")


@inline
def _follows_escape(data: np.ndarray, text_start: int, position: int) -> bool:
    """Return whether a whitespace escape or a Unicode escape ends at `position`."""
    for size in (2, BOUNDARY_CONTEXT_BYTES):
        if position - size >= text_start and data[position - size] == ord("\\"):
            letter = data[position - size + 1]
            if letter == ord("u") if size > 2 else letter == ord("n") or letter == ord("r") or letter == ord("t"):
                return True
    return False


@kernel
def mark_whole_words(data: ByteArray, text_ranges: Int64Matrix, starts: Int64Array, ends: Int64Array) -> np.ndarray:
    """Return bool[n]: whether each occurrence splits no run of ASCII letters and digits. An escape ends such a run.

    data: uint8 UTF-8 bytes. Occurrence i is data[starts[i] : ends[i]], within the text at text_ranges[i] (int64[n, 2]).
    """
    is_whole_word = np.empty(len(starts), np.bool_)
    for row in range(len(starts)):
        text_start, text_end, start, end = text_ranges[row, 0], text_ranges[row, 1], starts[row], ends[row]
        splits_left = start > text_start and _is_alphanumeric(data[start - 1]) and _is_alphanumeric(data[start])
        splits_right = end < text_end and _is_alphanumeric(data[end - 1]) and _is_alphanumeric(data[end])
        is_whole_word[row] = not splits_right and (not splits_left or _follows_escape(data, text_start, start))
    return is_whole_word
