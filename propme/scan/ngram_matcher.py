"""Multi-pattern search for short token n-grams, with Bloom filters in front of a hash table.

The Bloom filters (Bloom 1970) contain the n-grams and their prefixes. All bits of an entry lie in one word (Putze et
al. 2007). Each corpus position is extended while its tokens are a prefix of some n-gram, as in a trie. Where a filter
reports a complete n-gram, the candidate is verified in the hash table.
"""

from typing import Any, NamedTuple

import numpy as np

from propme.runtime.jit import inline, int64, kernel, load_int64, prefetch, uint64

uint32: Any = np.uint32  # Hashes are 32-bit, since few CPUs have 64-bit SIMD multiplication.
MAX_NGRAM_LENGTH = 24
_MULTIPLIER = uint32(0x9E3779B1)
_FILTER_WORDS_PER_NGRAM = 0.7  # A larger filter has fewer false positives but more cache misses.
_MIN_FILTER_WORDS = 1024
_MIN_PREFIX_LENGTH = 3  # Most positions match a prefix of this length, so none is pruned earlier.
_LANE_COUNT = 2000  # Positions hashed per batch, sized so that their hashes fit the L1 cache.
_PREFETCH_DISTANCE = 16  # A slot is prefetched this many n-grams before it is written.
_HASH, _ENTRY = range(2)  # The columns of a slot. _ENTRY is a counted n-gram's index + 1, _EMPTY or _TRIGGER.
_EMPTY, _TRIGGER = 0, -1
_IS_NGRAM, _IS_PREFIX = 1, 2  # The flags that a filter test returns.
_POSITION, _CANDIDATE_HASH, _LENGTH = range(3)  # The columns of a candidate.
BloomFilters = tuple[np.ndarray, ...]  # One filter per n-gram length; the last also holds all longer n-grams.


class Ngrams(NamedTuple):
    """N-grams of the query tokens, as parallel arrays."""

    positions: np.ndarray
    lengths: np.ndarray


class NgramMatches(NamedTuple):
    """The matches in a block. Each n-gram's hits are in ascending order, and so are the triggers."""

    ngram_indices: np.ndarray  # The n-gram index of each hit of a counted n-gram.
    hit_positions: np.ndarray  # The position of each hit in the block.
    trigger_positions: np.ndarray  # Each position at which a trigger starts, plus a few false positives.


class NgramMatcher:
    """Reports each hit of a `counted` n-gram with its index, and only the positions of `triggers`.

    A counted n-gram has at most `MAX_NGRAM_LENGTH` tokens. A longer trigger is truncated to that length.
    """

    def __init__(self, query_ids: np.ndarray, counted: Ngrams, triggers: Ngrams) -> None:
        self._query_ids, self._counted = query_ids, np.stack(counted, axis=1)
        positions = np.concatenate([counted.positions, triggers.positions])
        lengths = np.concatenate([counted.lengths, triggers.lengths]).clip(max=MAX_NGRAM_LENGTH)
        # Every position is tested at the shortest lengths, so each of those has a small, cache-resident filter.
        counts = np.bincount(lengths.clip(max=_MIN_PREFIX_LENGTH), minlength=_MIN_PREFIX_LENGTH + 1)[1:]
        self._filters = tuple(map(_allocate_filter, counts))
        self._slots = np.zeros((2 << len(positions).bit_length(), 2), np.int32)
        _insert_ngrams(self._filters, self._slots, query_ids, positions, lengths, len(counted.positions))

    def find_matches(self, ids: np.ndarray, doc_offsets: np.ndarray) -> NgramMatches:
        """Return the matches in a block, in which document i is ids[doc_offsets[i] : doc_offsets[i + 1]]."""
        is_doc_start = np.zeros(len(ids) + 1, np.bool_)
        is_doc_start[doc_offsets] = True
        ngram_indices, hit_positions, is_trigger = _find_ngrams(
            ids, is_doc_start, self._filters, self._slots, self._query_ids, self._counted
        )
        return NgramMatches(ngram_indices, hit_positions, np.flatnonzero(is_trigger))


def _allocate_filter(ngram_count: int) -> np.ndarray:
    word_count = int(_FILTER_WORDS_PER_NGRAM * ngram_count) + _MIN_FILTER_WORDS
    return np.zeros(word_count + 1, np.uint32)[:word_count]  # Padded, since `load_int64` reads two words.


@inline
def _extend_hash(hash_value: int, token: int) -> int:
    return uint32((hash_value + token + uint32(1)) * _MULTIPLIER)


@inline
def _hash_to_row(hash_value: int, table: np.ndarray) -> int:
    return uint64(hash_value) * uint64(uint32(len(table))) >> uint64(32)


@inline
def _get_next_row(row: int, slots: np.ndarray) -> int:
    return (row + uint64(1)) & uint64(len(slots) - 1)


@inline
def _compute_ngram_mask(hash_value: int) -> int:
    mixed = uint32(uint32(hash_value ^ hash_value >> uint32(15)) * _MULTIPLIER)
    return uint32(_select_bit(mixed, 12) | _select_bit(mixed, 17) | _select_bit(mixed, 22) | _select_bit(mixed, 27))


@inline
def _compute_prefix_mask(ngram_mask: int) -> int:
    return uint32(uint32(ngram_mask << uint32(11)) | uint32(ngram_mask >> uint32(21)))


@inline
def _select_bit(mixed: int, shift: int) -> int:
    return uint32(uint32(1) << uint32(uint32(mixed >> uint32(shift)) & uint32(31)))


@kernel
def _insert_ngrams(
    filters: BloomFilters,
    slots: np.ndarray,
    query_ids: np.ndarray,
    positions: np.ndarray,
    lengths: np.ndarray,
    counted_ngram_count: int,
) -> None:
    """Insert n-grams into `filters` and into the linear-probing hash table `slots`.

    filters: uint32 arrays, one per n-gram length up to _MIN_PREFIX_LENGTH.
    slots: int32[2**k, 2] with the columns _HASH and _ENTRY.
    positions, lengths: int32[n]; the n-grams in the uint32 `query_ids`. The first `counted_ngram_count` are counted,
        and the rest are triggers.
    """
    hashes = np.empty(len(positions), np.uint32)
    for ngram_index, position in enumerate(positions):
        hash_value = _extend_hash(uint32(0), query_ids[position])
        words = filters[min(lengths[ngram_index], _MIN_PREFIX_LENGTH) - 1]
        for length in range(1, lengths[ngram_index]):
            if length >= _MIN_PREFIX_LENGTH:
                words[_hash_to_row(hash_value, words)] |= _compute_prefix_mask(_compute_ngram_mask(hash_value))
            hash_value = _extend_hash(hash_value, query_ids[position + length])
        words[_hash_to_row(hash_value, words)] |= _compute_ngram_mask(hash_value)
        hashes[ngram_index] = hash_value
    for ngram_index in range(len(hashes)):
        hash_value = uint32(hashes[ngram_index])
        prefetch_hash = hashes[min(ngram_index + _PREFETCH_DISTANCE, len(hashes) - 1)]
        prefetch(int64(slots.ctypes.data) + 8 * int64(_hash_to_row(prefetch_hash, slots)))
        entry, row = ngram_index + 1 if ngram_index < counted_ngram_count else _TRIGGER, _hash_to_row(hash_value, slots)
        # Equal triggers share a slot.
        while slots[row, _ENTRY] != _EMPTY and (slots[row, _ENTRY] != entry or uint32(slots[row, _HASH]) != hash_value):
            row = _get_next_row(row, slots)
        slots[row, _HASH], slots[row, _ENTRY] = hash_value, entry


@inline
def _test_filter_word(word: int, hash_value: int) -> int:
    """Return the _IS_NGRAM and _IS_PREFIX flags that the filter word `word` has for `hash_value`."""
    ngram_mask = _compute_ngram_mask(hash_value)
    prefix_mask = _compute_prefix_mask(ngram_mask)
    ngram_flag = uint32(_IS_NGRAM) if uint32(word & ngram_mask) == ngram_mask else uint32(0)
    prefix_flag = uint32(_IS_PREFIX) if uint32(word & prefix_mask) == prefix_mask else uint32(0)
    return uint32(ngram_flag | prefix_flag)


@kernel
def _find_candidates(
    filters: BloomFilters, ids: np.ndarray, start: int, lanes: np.ndarray, candidates: np.ndarray
) -> int:
    """Write a candidate for each n-gram that `filters` report from position `start` on, and return their count.

    ids: uint32[t]; the corpus tokens.
    lanes: uint32[4, _LANE_COUNT] scratch space, with one position per column.
    candidates: uint32[_LANE_COUNT * MAX_NGRAM_LENGTH, 3] output, with the columns _POSITION, _CANDIDATE_HASH, _LENGTH.

    The lanes advance in lockstep. Each loop applies one branch-free operation to all lanes, so most loops vectorize.
    Filter words are loaded by address, since the compiler's gather instructions are slower.
    """
    positions, hashes, flags, selected_lanes = lanes[0], lanes[1], lanes[2], lanes[3]
    active_count, count = min(_LANE_COUNT, len(ids) - start), 0
    for lane in range(active_count):
        positions[lane], hashes[lane] = start + lane, 0
    for length in range(1, MAX_NGRAM_LENGTH + 1):
        words = filters[min(length, _MIN_PREFIX_LENGTH) - 1]
        if length <= _MIN_PREFIX_LENGTH:
            for lane in range(min(active_count, len(ids) - start - length + 1)):
                hashes[lane] = _extend_hash(hashes[lane], ids[uint64(start + length - 1) + uint64(lane)])
        for lane in range(active_count):
            flags[lane] = load_int64(int64(words.ctypes.data) + 4 * int64(_hash_to_row(hashes[lane], words)))
        combined_flags = uint32(0)
        for lane in range(active_count):
            flags[lane] = _test_filter_word(flags[lane], hashes[lane])
            combined_flags = uint32(combined_flags | flags[lane])

        ngram_count = _select_lanes(flags, active_count, _IS_NGRAM, selected_lanes) if combined_flags & _IS_NGRAM else 0
        for index in range(ngram_count):
            lane, row = selected_lanes[index], uint64(count)
            candidates[row, _POSITION] = positions[lane]
            candidates[row, _CANDIDATE_HASH] = hashes[lane]
            candidates[row, _LENGTH] = length
            count += 1
        if length >= _MIN_PREFIX_LENGTH:
            active_count = _select_lanes(flags, active_count, _IS_PREFIX, selected_lanes)
            while active_count and positions[selected_lanes[active_count - 1]] + length >= len(ids):
                active_count -= 1
            for index in range(active_count):
                doc_position, hash_value = positions[selected_lanes[index]], hashes[selected_lanes[index]]
                positions[index] = doc_position
                hashes[index] = _extend_hash(hash_value, ids[uint64(doc_position + length)])
            if not active_count:
                break
    return count


@inline
def _select_lanes(flags: np.ndarray, active_count: int, flag: int, selected_lanes: np.ndarray) -> int:
    """Write the indices of the active lanes that have `flag` to `selected_lanes`, and return their count."""
    count = uint64(0)
    for lane in range(active_count):
        selected_lanes[count] = lane
        count += uint64(flags[lane] & flag != 0)
    return int64(count)


@inline
def _matches_at(
    ids: np.ndarray,
    is_doc_start: np.ndarray,
    doc_position: int,
    query_ids: np.ndarray,
    query_position: int,
    length: int,
) -> bool:
    """Return whether the n-gram at `query_position` occurs at `doc_position` within a single document."""
    if doc_position + length > len(ids):
        return False
    differs = False
    for step in range(length):
        differs |= ids[uint64(doc_position + step)] != query_ids[uint64(query_position + step)]
        differs |= is_doc_start[uint64(doc_position + step)] & (step > 0)
    return not differs


@kernel
def _find_ngrams(
    ids: np.ndarray,
    is_doc_start: np.ndarray,
    filters: BloomFilters,
    slots: np.ndarray,
    query_ids: np.ndarray,
    counted: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the n-gram indices and positions of all hits, and a bool[t] mask of the trigger positions.

    ids: uint32[t]; the corpus tokens.
    is_doc_start: bool[t + 1]; True at each document boundary.
    counted: int32[n, 2]; each counted n-gram's position in `query_ids` and its length.
    """
    lanes, candidates = np.empty((4, _LANE_COUNT), np.uint32), np.empty((_LANE_COUNT * MAX_NGRAM_LENGTH, 3), np.uint32)
    ngram_indices, hit_positions, count = np.empty(len(ids) // 8, np.int32), np.empty(len(ids) // 8, np.int64), 0
    is_trigger = np.zeros(len(ids), np.bool_)
    for start in range(0, len(ids), _LANE_COUNT):
        candidate_count = _find_candidates(filters, ids, start, lanes, candidates)
        # A candidate can match both a span and a short n-gram, and so yield two hits.
        if count + 2 * candidate_count >= len(ngram_indices):
            extra_capacity = 2 * (count + candidate_count) + 1
            ngram_indices = np.concatenate((ngram_indices, np.empty(extra_capacity, np.int32)))
            hit_positions = np.concatenate((hit_positions, np.empty(extra_capacity, np.int64)))
        count += _verify_candidates(
            ids,
            is_doc_start,
            candidates[:candidate_count],
            slots,
            query_ids,
            counted,
            ngram_indices[count:],
            hit_positions[count:],
            is_trigger,
        )
    return ngram_indices[:count].copy(), hit_positions[:count].copy(), is_trigger


@kernel
def _verify_candidates(
    ids: np.ndarray,
    is_doc_start: np.ndarray,
    candidates: np.ndarray,
    slots: np.ndarray,
    query_ids: np.ndarray,
    counted: np.ndarray,
    ngram_indices: np.ndarray,
    hit_positions: np.ndarray,
    is_trigger: np.ndarray,
) -> int:
    """Verify `candidates` against the hash table `slots`, and return the number of hits.

    candidates: uint32[c, 3] from `_find_candidates`. The other inputs are those of `_find_ngrams`.
    ngram_indices, hit_positions, is_trigger: int32, int64 and bool outputs.
    """
    for index in range(len(candidates)):
        prefetch(int64(slots.ctypes.data) + 8 * int64(_hash_to_row(candidates[index, _CANDIDATE_HASH], slots)))
    count = 0
    for index in range(len(candidates)):
        doc_position, hash_value = candidates[index, _POSITION], candidates[index, _CANDIDATE_HASH]
        row = _hash_to_row(hash_value, slots)
        while slots[row, _ENTRY] != _EMPTY:
            if uint32(slots[row, _HASH]) == hash_value:
                ngram_index = slots[row, _ENTRY] - 1
                if slots[row, _ENTRY] == _TRIGGER:
                    is_trigger[doc_position] = True
                elif counted[ngram_index, 1] == candidates[index, _LENGTH]:
                    ngram_indices[count], hit_positions[count] = ngram_index, doc_position
                    count += _matches_at(
                        ids, is_doc_start, doc_position, query_ids, counted[ngram_index, 0], counted[ngram_index, 1]
                    )
            row = _get_next_row(row, slots)
    return count
