"""Locate the words of near-verbatim recall in a text."""

from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import PackedTexts
from propme.runtime.array_types import ByteArray, Int64Matrix
from propme.runtime.jit import inline, int64, kernel
from propme.text.normalization import UNSPACED_SCRIPTS
from propme.tracing.recall.word_hashing import hash_words, is_unspaced_script


class LocatedWords(NamedTuple):
    """The words of several texts."""

    starts: np.ndarray  # Byte offsets into the texts' data.
    ends: np.ndarray
    text_offsets: np.ndarray  # Text i has words text_offsets[i] to text_offsets[i + 1].


def locate_words(texts: PackedTexts) -> LocatedWords:
    """Return the byte offsets of the words of `texts`.

    Each whitespace-delimited segment is normalized separately. If it yields several words, all have the segment's
    offsets.
    """
    segments, segment_offsets = _split_segments(*texts)
    _, word_ranges = hash_words(PackedTexts(texts.data, segments))
    word_counts = word_ranges[:, 1] - word_ranges[:, 0]
    text_offsets = np.append(0, word_counts.cumsum())[segment_offsets]
    return LocatedWords(segments[:, 0].repeat(word_counts), segments[:, 1].repeat(word_counts), text_offsets)


@kernel
def _split_segments(data: ByteArray, text_ranges: Int64Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Split texts at ASCII whitespace, and around each character of a script without spaces.

    Return the segments' byte ranges (int64[segments, 2]) and each text's first segment index (int64[n + 1]).

    data, text_ranges: uint8 UTF-8 bytes, and the int64[n, 2] byte range of each text.
    """
    segments = np.empty((len(data) // 2 + len(text_ranges) + 1, 2), np.int64)
    text_offsets = np.zeros(len(text_ranges) + 1, np.int64)
    count = 0
    for text_index in range(len(text_ranges)):
        position, end, in_segment = text_ranges[text_index, 0], text_ranges[text_index, 1], False
        while position < end:
            code_point, next_position = int64(data[position]), position + 1
            if code_point >= 0xE0:
                code_point, next_position = _read_character(data[:end], position)
            if code_point >= UNSPACED_SCRIPTS[0][0] and is_unspaced_script(code_point):
                count += in_segment
                segments[count, 0], segments[count, 1] = position, next_position
                count, in_segment = count + 1, False
            else:
                is_visible = (code_point != ord(" ")) & ((code_point < 9) | (code_point > 13))
                count += in_segment & ~is_visible
                segments[count, 0] = segments[count, 0] if in_segment & is_visible else position
                segments[count, 1] = next_position
                in_segment = is_visible
            position = next_position
        text_offsets[text_index + 1] = count = count + in_segment
    return segments[:count], text_offsets


@inline
def _read_character(text: np.ndarray, position: int) -> tuple[int, int]:
    code_point = int64(text[position])
    end = min(position + 1 + (code_point >= 0xC0) + (code_point >= 0xE0) + (code_point >= 0xF0), len(text))
    code_point &= 0x7F >> (end - position) if end - position > 1 else 0xFF
    for next_position in range(position + 1, end):
        code_point = code_point << 6 | text[next_position] & 0x3F
    return code_point, end
