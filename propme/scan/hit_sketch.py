"""Mergeable occurrence counts per key, with a bounded sample of each key's hits.

A sketch retains the hits with the lowest priority, which is a hash of the hit's location (bottom-k sampling, Cohen
and Kaplan 2007). Merging two sketches therefore gives the sketch of their union, and the sample is uniform however
the corpus is partitioned.
"""

from typing import NamedTuple

import numpy as np

from propme.runtime.jit import HASH_MULTIPLIER, inline, kernel, uint64

CHUNK, DOCUMENT, OFFSET = range(3)  # The columns of a hit. DOCUMENT is relative to the chunk.
FIRST_HITS_SALT = 0  # With this salt all priorities are equal, so the first hits are retained.


class SamplingParams(NamedTuple):
    """The sample size per key, and the salt of the priority hash."""

    max_hits: int
    salt: int


class HitSketch(NamedTuple):
    """Occurrence counts and sampled hits by key, in CSR layout."""

    keys: np.ndarray  # The keys that occur, in ascending order.
    counts: np.ndarray
    hit_offsets: np.ndarray  # Key i has hits[hit_offsets[i] : hit_offsets[i + 1]], by ascending priority.
    hits: np.ndarray

    @classmethod
    def empty(cls) -> "HitSketch":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.zeros(1, np.int64), np.empty((0, 3), np.int32))

    @classmethod
    def from_hits(
        cls, keys: np.ndarray, key_indices: np.ndarray, hits: np.ndarray, sampling: SamplingParams
    ) -> "HitSketch":
        """Build a sketch from all `hits`, which must be in corpus order for each key.

        Hit i belongs to keys[key_indices[i]]. It is ignored if that index is out of range.
        """
        counts, hit_offsets, sampled_hits = _select_bottom_k(key_indices, hits, len(keys), *sampling)
        present_indices = np.flatnonzero(counts)
        return cls(
            keys[present_indices], counts[present_indices], hit_offsets[np.append(present_indices, -1)], sampled_hits
        )

    def merge(self, other: "HitSketch", keys: np.ndarray, sampling: SamplingParams) -> "HitSketch":
        """Return the merge with `other`, the sketch of a later corpus range, restricted to `keys`."""
        return HitSketch(*_merge_sketches(tuple(self), tuple(other), keys, *sampling))

    def find_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of each of `keys`, or -1 for a key that does not occur."""
        rows = self.keys.searchsorted(keys)
        is_present = rows < len(self.keys)
        is_present[is_present] = self.keys[rows[is_present]] == keys[is_present]
        return np.where(is_present, rows, -1)


@inline
def _mix_bits(value: int) -> int:
    mixed = uint64(value) * HASH_MULTIPLIER
    mixed = (mixed ^ mixed >> uint64(32)) * HASH_MULTIPLIER
    return mixed ^ mixed >> uint64(29)


@inline
def _compute_priority(hits: np.ndarray, row: int, salt: int) -> int:
    if salt == FIRST_HITS_SALT:
        return uint64(0)
    document = uint64(hits[row, CHUNK]) << uint64(32) | uint64(hits[row, DOCUMENT])
    return _mix_bits(_mix_bits(document ^ uint64(salt)) ^ uint64(hits[row, OFFSET]))


@kernel
def _select_bottom_k(
    key_indices: np.ndarray, hits: np.ndarray, key_count: int, max_hits: int, salt: int
) -> tuple[np.ndarray, ...]:
    """Return (counts, hit_offsets, hits) for all `key_count` keys, including those with no hits (bottom-k).

    key_indices: int32[n]; the key index of each hit. Values outside [0, key_count) are ignored.
    hits: int32[n, 3] with the columns CHUNK, DOCUMENT and OFFSET.
    """
    counts, hit_offsets = np.zeros(key_count, np.int64), np.zeros(key_count + 1, np.int64)
    for key_index in key_indices:
        if 0 <= key_index < key_count:
            counts[key_index] += 1
    hit_offsets[1:] = np.minimum(counts, max_hits).cumsum()
    ends = hit_offsets[:-1].copy()
    rows, priorities = np.empty(hit_offsets[-1], np.int64), np.empty(hit_offsets[-1], np.uint64)
    for row, key_index in enumerate(key_indices):
        if not 0 <= key_index < key_count:
            continue
        priority, position = _compute_priority(hits, row, salt), ends[key_index]
        if position < hit_offsets[key_index + 1]:
            ends[key_index] += 1
        elif priority < priorities[position - 1]:
            position -= 1
        else:
            continue
        while position > hit_offsets[key_index] and priority < priorities[position - 1]:
            rows[position], priorities[position] = rows[position - 1], priorities[position - 1]
            position -= 1
        rows[position], priorities[position] = row, priority
    sampled_hits = np.empty((len(rows), 3), np.int32)
    for output_row, row in enumerate(rows):
        for column in range(3):
            sampled_hits[output_row, column] = hits[row, column]
    return counts, hit_offsets, sampled_hits


@inline
def _seek_key(sketch: tuple[np.ndarray, ...], row: int, key: int) -> tuple[int, int, int, int]:
    """Advance `row` to `key`. Return the new row, the key's count, and the start and end offsets of its hits."""
    keys, counts, hit_offsets, _ = sketch
    while row < len(keys) and keys[row] < key:
        row += 1
    if row < len(keys) and keys[row] == key:
        return row, counts[row], hit_offsets[row], hit_offsets[row + 1]
    return row, 0, 0, 0


@kernel
def _merge_sketches(
    left: tuple[np.ndarray, ...], right: tuple[np.ndarray, ...], selected_keys: np.ndarray, max_hits: int, salt: int
) -> tuple[np.ndarray, ...]:
    """Return the fields of the `HitSketch` that merges `left` and `right` (bottom-k).

    left, right: the fields of two sketches; `left` wins ties in priority.
    selected_keys: int64[k], ascending; all other keys are dropped.

    The outputs are allocated at their maximum size; unused trailing pages are never touched.
    """
    keys, counts = np.empty(len(selected_keys), np.int64), np.empty(len(selected_keys), np.int64)
    left_hits, right_hits = left[3], right[3]
    hit_offsets = np.zeros(len(selected_keys) + 1, np.int64)
    hits = np.empty((len(left_hits) + len(right_hits), 3), np.int32)
    left_row = right_row = output_count = 0
    for key in selected_keys:
        left_row, left_count, left_cursor, left_stop = _seek_key(left, left_row, key)
        right_row, right_count, right_cursor, right_stop = _seek_key(right, right_row, key)
        if left_count + right_count == 0:
            continue
        keys[output_count], counts[output_count] = key, left_count + right_count
        hit_offsets[output_count + 1] = hit_offsets[output_count] + min(
            left_stop - left_cursor + right_stop - right_cursor, max_hits
        )
        for position in range(hit_offsets[output_count], hit_offsets[output_count + 1]):
            takes_right = right_cursor < right_stop and (
                left_cursor == left_stop
                or _compute_priority(right_hits, right_cursor, salt) < _compute_priority(left_hits, left_cursor, salt)
            )
            for column in range(3):
                hits[position, column] = (
                    right_hits[right_cursor, column] if takes_right else left_hits[left_cursor, column]
                )
            left_cursor, right_cursor = left_cursor + (not takes_right), right_cursor + takes_right
        output_count += 1
    return (
        keys[:output_count],
        counts[:output_count],
        hit_offsets[: output_count + 1],
        hits[: hit_offsets[output_count]],
    )
