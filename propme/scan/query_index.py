"""A suffix array over the texts being traced, in which suffixes of the corpus are searched.

The texts are concatenated, with a separator before and after each. A *position* is an index into those tokens, and a
*rank* is an index into the suffix array. Equal n-grams have the same *key* at any position: the first rank whose
suffix starts with the n-gram, and its length. So a phrase that occurs in many generations is processed once.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from propme.index.build.shards import write_suffix_array
from propme.index.layout import get_token_width
from propme.index.search.numba_engine import CompiledEngine
from propme.index.shard import Shard
from propme.runtime.fs import atomic_path, write_chunks
from propme.runtime.jit import int64, kernel
from propme.runtime.parallel import get_usable_cpu_count
from propme.text.tokenizer import Tokenizer

_LENGTH_BITS = 24  # The low bits of a key hold the length.
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
RANK, LENGTH = range(2)  # The columns of a suffix match: LENGTH corpus tokens are a prefix of the suffix at RANK.


def write_query_index(texts: Sequence[np.ndarray], tokenizer: Tokenizer, directory: Path) -> None:
    """Write the tokens and the suffix array of `texts` to `directory`, as one index shard."""
    width = get_token_width(len(tokenizer.token_bytes))
    separator = np.array([256**width - 1], f"<u{width}")
    parts = [part for ids in texts for part in (separator, ids)]
    ids = np.concatenate([*parts, separator], dtype=separator.dtype, casting="unsafe")
    write_chunks(directory / "tokenized.0", [ids.tobytes()])
    write_chunks(directory / "offset.0", [(np.flatnonzero(ids == separator) * width).tobytes()])
    with (
        atomic_path(directory / "table.0") as suffix_array_path,
        atomic_path(directory / "keys.0") as sparse_index_path,
    ):
        write_suffix_array(
            directory / "tokenized.0", suffix_array_path, sparse_index_path, width, get_usable_cpu_count()
        )


class QueryIndex:
    """The suffix array and LCP array of the texts that `write_query_index` wrote to `directory`."""

    def __init__(self, directory: Path, tokenizer: Tokenizer) -> None:
        shard = Shard(directory, ".0", random_access=False)
        self.engine, self.width = CompiledEngine([shard]), shard.token_width
        self.ids = shard.ids.astype(np.uint32)
        # Text i is ids[text_starts[i] : text_starts[i + 1] - 1].
        self.text_starts = shard.offsets // shard.token_width + 1
        self._suffix_array = (shard.get_pointers(slice(None)) // shard.token_width).astype(np.int32)
        self._ranks, self._lcp, self._previous_smaller = _compute_lcp_arrays(self.ids, self._suffix_array)
        # An unknown token represents different text in the corpus, so a match ends before it.
        stops = np.flatnonzero((self.ids == self.ids[0]) | (self.ids == tokenizer.unknown_id))
        # The upper bound of the match length at each position.
        self.max_match_lengths = (stops.repeat(np.diff(stops, prepend=-1)) - np.arange(len(self.ids))).astype(np.int32)

    def get_text_ids(self, text_index: int) -> np.ndarray:
        return self.ids[self.text_starts[text_index] : self.text_starts[text_index + 1] - 1]

    def compute_keys(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return _compute_keys(
            positions.astype(np.int64), lengths.astype(np.int64), self._ranks, self._lcp, self._previous_smaller
        )

    def decode_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return one position and the length of the n-gram for each of `keys`."""
        return self._suffix_array[keys >> _LENGTH_BITS], (keys & _LENGTH_MASK).astype(np.int32)

    def to_suffix_matches(self, keys: np.ndarray) -> np.ndarray:
        return np.stack([keys >> _LENGTH_BITS, keys & _LENGTH_MASK], axis=1).astype(np.int32)

    def update_match_lengths(self, match_lengths: np.ndarray, suffix_matches: np.ndarray) -> None:
        """Update `match_lengths` in place with the lengths that `suffix_matches` imply."""
        _update_match_lengths(match_lengths, suffix_matches, self._suffix_array, self._lcp, self.max_match_lengths)

    def is_longer_match(self, suffix_matches: np.ndarray, match_lengths: np.ndarray) -> np.ndarray:
        """Return whether each of `suffix_matches` exceeds `match_lengths` at its position."""
        return suffix_matches[:, LENGTH] > match_lengths.take(self._suffix_array.take(suffix_matches[:, RANK]))

    def find_hits(self, suffix_matches: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (key indices, match rows) for each n-gram that is a prefix of one of `suffix_matches`.

        `keys` must be ascending.
        """
        return _find_hits(suffix_matches, keys, self._lcp)


@kernel
def _compute_lcp_arrays(ids: np.ndarray, suffix_array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the int32[n] arrays `ranks`, `lcp` and `previous_smaller` (Kasai et al. 2001).

    ids: uint32[n] query tokens; ids[0] is the separator.
    suffix_array: int32[n]; the position at each rank.

    `ranks` is the inverse suffix array. lcp[r] is the common prefix length of ranks r - 1 and r, and
    previous_smaller[r] is the last rank before r with a smaller LCP.
    """
    ranks, lcp, previous_smaller = np.zeros((3, len(ids)), np.int32)
    for rank, position in enumerate(suffix_array):
        ranks[position] = rank
    common_length = 0
    for position, rank in enumerate(ranks):
        common_length, other = max(common_length - 1, 0) if rank else 0, suffix_array[rank - 1]
        while rank and ids[position + common_length] == ids[other + common_length] != ids[0]:
            common_length += 1
        lcp[rank] = common_length
    for rank in range(1, len(ids)):
        other = rank - 1
        while other and lcp[other] >= lcp[rank]:
            other = previous_smaller[other]
        previous_smaller[rank] = other
    return ranks, lcp, previous_smaller


@kernel
def _compute_keys(
    positions: np.ndarray, lengths: np.ndarray, ranks: np.ndarray, lcp: np.ndarray, previous_smaller: np.ndarray
) -> np.ndarray:
    """Return the int64 key of each n-gram.

    positions, lengths: int64[k]; each length is at least 1.
    ranks, lcp, previous_smaller: from `_compute_lcp_arrays`.
    """
    keys = np.empty(len(positions), np.int64)
    for row, position in enumerate(positions):
        rank = ranks[position]
        while lcp[rank] >= lengths[row]:
            rank = previous_smaller[rank]
        keys[row] = int64(rank) << _LENGTH_BITS | lengths[row]
    return keys


@kernel
def _update_match_lengths(
    match_lengths: np.ndarray,
    suffix_matches: np.ndarray,
    suffix_array: np.ndarray,
    lcp: np.ndarray,
    max_match_lengths: np.ndarray,
) -> None:
    """Update the int32[n] `match_lengths` in place from the int32[m, 2] `suffix_matches`.

    A match propagates to neighbouring ranks up to their LCP, and to the later positions that it covers. Each length
    is capped by `max_match_lengths`.
    """
    lengths_by_rank = np.zeros(len(suffix_array), np.int32)
    for row in range(len(suffix_matches)):
        lengths_by_rank[suffix_matches[row, RANK]] = max(
            lengths_by_rank[suffix_matches[row, RANK]], suffix_matches[row, LENGTH]
        )
    for rank in range(1, len(suffix_array)):
        lengths_by_rank[rank] = max(lengths_by_rank[rank], min(lengths_by_rank[rank - 1], lcp[rank]))
    for rank in range(len(suffix_array) - 1, 0, -1):
        lengths_by_rank[rank - 1] = max(lengths_by_rank[rank - 1], min(lengths_by_rank[rank], lcp[rank]))
    for rank, position in enumerate(suffix_array):
        match_lengths[position] = max(match_lengths[position], lengths_by_rank[rank])
    for position in range(1, len(suffix_array)):
        match_lengths[position] = min(
            max(match_lengths[position], match_lengths[position - 1] - 1), max_match_lengths[position]
        )


@kernel
def _find_hits(suffix_matches: np.ndarray, keys: np.ndarray, lcp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 arrays (key indices, match rows) for each n-gram that is a prefix of a suffix match.

    suffix_matches: int32[m, 2] with the columns RANK and LENGTH.
    keys: int64[k], ascending.

    The rank intervals of the n-grams nest like their prefixes. So each rank has one longest n-gram that is its prefix,
    and the shorter ones are reached through `parents`.
    """
    longest_prefixes, parents = np.empty(len(lcp), np.int32), np.empty(len(keys), np.int32)
    key_index, next_key_index = -1, 0
    for rank in range(len(lcp)):
        while key_index >= 0 and keys[key_index] & _LENGTH_MASK > lcp[rank]:
            key_index = parents[key_index]
        while next_key_index < len(keys) and keys[next_key_index] >> _LENGTH_BITS == rank:
            parents[next_key_index], key_index, next_key_index = key_index, next_key_index, next_key_index + 1
        longest_prefixes[rank] = key_index
    # Find the longest n-gram that fits in each suffix match. The match is a hit of it and of all its ancestors.
    first_key_indices, count = longest_prefixes[suffix_matches[:, RANK]], 0
    for row, key_index in enumerate(first_key_indices):
        while key_index >= 0 and keys[key_index] & _LENGTH_MASK > suffix_matches[row, LENGTH]:
            key_index = parents[key_index]
        first_key_indices[row] = key_index
        while key_index >= 0:
            key_index, count = parents[key_index], count + 1
    key_indices, rows, count = np.empty(count, np.int32), np.empty(count, np.int32), 0
    for row, key_index in enumerate(first_key_indices):
        while key_index >= 0:
            key_indices[count], rows[count] = key_index, row
            key_index, count = parents[key_index], count + 1
    return key_indices, rows
