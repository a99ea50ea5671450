"""Detect loops, of which only one period counts towards a leak's length.

A loop is a period of at most `_MAX_PERIOD_CHARS` characters that occurs at least `_MIN_REPEATS` times in a row, with
`_MIN_EQUAL_FRACTION` of the characters equal one period later. This is the test of Barmina et al. (2026), on words.
"""

import numpy as np

from propme.runtime.array_types import Int64Array
from propme.runtime.jit import kernel

_MAX_PERIOD_CHARS = 200
_MIN_REPEATS = 3
_MIN_EQUAL_FRACTION = 0.9


@kernel
def find_periods(word_hashes: Int64Array, word_lengths: Int64Array) -> np.ndarray:
    """Return int64[n]: for each word that repeats an earlier one in a loop, the shortest period in words, or else 0.

    A word that differs from the one a period earlier repeats nothing, so the values in a table's rows still count.

    word_hashes, word_lengths: int64[n]. A word's length includes one separator.
    """
    word_count = len(word_hashes)
    periods, char_offsets = np.zeros(word_count, np.int64), np.zeros(word_count + 1, np.int64)
    for word in range(word_count):
        char_offsets[word + 1] = char_offsets[word] + word_lengths[word]
    for period in range(1, min(word_count // _MIN_REPEATS, _MAX_PERIOD_CHARS // 2) + 1):
        window_size = (_MIN_REPEATS - 1) * period  # The window holds the repeats after the first.
        equal_chars = marked_end = 0
        for word in range(period, word_count):
            equal_chars += word_lengths[word] * (word_hashes[word] == word_hashes[word - period])
            start = word + 1 - window_size
            if start < period:
                continue
            if (
                equal_chars >= _MIN_EQUAL_FRACTION * (char_offsets[word + 1] - char_offsets[start])
                and char_offsets[start] - char_offsets[start - period] <= _MAX_PERIOD_CHARS
            ):
                for repeat in range(max(start, marked_end), word + 1):
                    if not periods[repeat] and word_hashes[repeat] == word_hashes[repeat - period]:
                        periods[repeat] = period
                marked_end = word + 1
            equal_chars -= word_lengths[start] * (word_hashes[start] == word_hashes[start - period])
    return periods
