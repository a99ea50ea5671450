"""Multi-pattern substring search, in time that is nearly independent of the number of patterns."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

_PREFIX_CHARS = 4  # Values are indexed by a prefix of this length. A value truncated to fewer characters is missed.
_HASH_TABLE_SIZE = 1_000_003


class StringSet:
    """A set of strings whose occurrences in a text can be enumerated."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._sorted: list[str] = []
        self._lengths_by_prefix: defaultdict[str, set[int]] = defaultdict(set)
        self._prefix_lengths: set[int] = set()
        self._is_prefix_hash = np.zeros(_HASH_TABLE_SIZE, bool)

    def __contains__(self, value: str) -> bool:
        return value in self._values

    def add(self, value: str) -> None:
        if value in self._values or not value:
            return
        prefix = value[:_PREFIX_CHARS]
        self._values.add(value)
        bisect.insort(self._sorted, value)
        self._lengths_by_prefix[prefix].add(len(value))
        self._prefix_lengths.add(len(prefix))
        self._is_prefix_hash[_hash_ngrams(prefix, len(prefix))[0]] = True

    def iter_occurrences(self, text: str) -> Iterator[range]:
        """Yield the range of each value in `text`, and of each value prefix that ends at the end of `text`."""
        for prefix_length in self._prefix_lengths:
            for start in self._is_prefix_hash.take(_hash_ngrams(text, prefix_length)).nonzero()[0].tolist():
                for length in self._lengths_by_prefix.get(text[start : start + prefix_length], ()):
                    substring = text[start : start + length]
                    if substring in self._values or (len(substring) < length and self._is_value_prefix(substring)):
                        yield range(start, start + len(substring))

    def _is_value_prefix(self, substring: str) -> bool:
        index = bisect.bisect_left(self._sorted, substring)
        return (
            len(substring) >= _PREFIX_CHARS and index < len(self._sorted) and self._sorted[index].startswith(substring)
        )


def _hash_ngrams(text: str, prefix_length: int) -> np.ndarray:
    """Return, for each position in `text`, a hash of the `prefix_length` characters that start there."""
    padded = text.encode("ascii", "replace") + bytes(_PREFIX_CHARS)
    prefixes = np.ndarray(len(text), "<u4", padded, strides=(1,))  # An overlapping view of 4 bytes per position.
    return (prefixes & (256**prefix_length - 1)) % _HASH_TABLE_SIZE
