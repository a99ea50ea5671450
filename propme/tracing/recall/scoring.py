"""Near-verbatim recall (Ahmed et al. 2026), with thresholds that scale with the generation's length."""

from functools import cache

import numpy as np

from propme.index.search.decoding import PackedTexts
from propme.runtime.array_types import Int64Array, Int64Matrix, Int64Tensor
from propme.runtime.jit import HASH_MULTIPLIER, count_set_bits, inline, int64, kernel, uint64
from propme.runtime.offsets import compute_row_offsets
from propme.tracing.recall.matching_blocks import (
    DOC_END,
    DOC_START,
    MATCHED,
    QUERY_END,
    QUERY_START,
    find_matching_blocks,
)

# Per pass: the maximum gap, maximum gap difference and minimum block length, each as (fraction of the generation's word
# count, lower bound, upper bound).
_PASSES = (((0.02, 1, 6), (0.01, 1, 3), (0.15, 2, 20)), ((0.08, 2, 12), (0.03, 1, 5), (0.35, 4, 100)))
_MAX_GAP, _MAX_GAP_DIFFERENCE, _MIN_BLOCK_LENGTH = range(3)
WORD_COUNT, MATCHED_COUNT, MAX_BLOCK_LENGTH = range(3)  # Column indices of a score row.
_MAX_LCS_WORDS = 1024  # For longer texts the LCS bound rejects nothing, since chance matches exceed the threshold.


@cache
def _compute_thresholds(word_count: int) -> np.ndarray:
    return np.array(
        [
            [min(max(round(fraction * word_count), low), high) for fraction, low, high in pass_thresholds]
            for pass_thresholds in _PASSES
        ]
    )


def score_windows(generations: PackedTexts, windows: PackedTexts, text_indices: np.ndarray) -> np.ndarray:
    """Return int64[windows, 3]: word count, matched word count, and an upper bound on the longest matching block.

    `generations` and `windows` are word hashes from `hash_words`. `text_indices` has the ascending index of each
    window's generation.
    """
    thresholds = np.array([_compute_thresholds(end - start) for start, end in generations.byte_offsets.tolist()])
    return _score_windows(*generations, thresholds, *windows, compute_row_offsets(text_indices, len(thresholds)))


@inline
def _find_slot(keys: np.ndarray, word: int) -> int:
    """Return the slot of `word` in the hash table `keys`, or the empty slot (key 0) where linear probing ends."""
    slot = int64(uint64(word) * HASH_MULTIPLIER >> uint64(40)) & (len(keys) - 1)
    while (keys[uint64(slot)] != word) & (keys[uint64(slot)] != 0):
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@kernel
def _score_windows(
    generation_hashes: Int64Array,
    generation_ranges: Int64Matrix,
    all_thresholds: Int64Tensor,
    hashes: Int64Array,
    word_ranges: Int64Matrix,
    window_offsets: Int64Array,
) -> np.ndarray:
    """Return the rows of `score_windows`.

    generation_hashes, generation_ranges: the word hashes of all generations, and the int64[texts, 2] range of each.
    all_thresholds: int64[texts, 2, 3] results of `_compute_thresholds`, with one row per pass.
    hashes, word_ranges: the word hashes of all windows, and the int64[windows, 2] range of each.
    window_offsets: int64[texts + 1]; generation i has the windows window_offsets[i] to window_offsets[i + 1].
    """
    scores = np.zeros((len(word_ranges), 3), np.int64)
    for text_index in range(len(generation_ranges)):
        if window_offsets[text_index] == window_offsets[text_index + 1]:
            continue
        query_hashes = generation_hashes[generation_ranges[text_index, 0] : generation_ranges[text_index, 1]]
        keys, word_ids, query_words, vocabulary_size = _assign_word_ids(query_hashes)
        position_masks, thresholds = _build_position_masks(query_words, vocabulary_size), all_thresholds[text_index]
        min_length = thresholds[1, _MIN_BLOCK_LENGTH]
        for window in range(window_offsets[text_index], window_offsets[text_index + 1]):
            doc_words = np.empty(word_ranges[window, 1] - word_ranges[window, 0], np.int32)
            for position, word in enumerate(hashes[word_ranges[window, 0] : word_ranges[window, 1]]):
                doc_words[position] = word_ids[uint64(_find_slot(keys, word))]
            # Three upper bounds, cheapest first, reject most windows: they cannot reach the last pass's minimum length.
            dense_count = _count_words_in_dense_spans(doc_words, thresholds[0])
            scores[window, WORD_COUNT] = len(doc_words)
            scores[window, MAX_BLOCK_LENGTH] = max(dense_count, thresholds[0, _MIN_BLOCK_LENGTH] - 1)
            if dense_count < min_length:
                continue
            scores[window, MAX_BLOCK_LENGTH] = common_count = _count_common_words(query_words, doc_words)
            if common_count >= min_length and _compute_lcs_length(position_masks, doc_words) >= min_length:
                matched_count, max_block_length = _count_matched_words(query_words, doc_words, thresholds)
                scores[window, MATCHED_COUNT], scores[window, MAX_BLOCK_LENGTH] = matched_count, max_block_length
    return scores


@inline
def _assign_word_ids(word_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return a hash table's int64 keys and int32 word ids, the int32 id of each of `word_hashes`, and the id count.

    Word ids start at 1. An empty slot has id 0, which represents any word that is not in the generation.
    """
    slot_count = 64
    while slot_count < 16 * len(word_hashes):  # A low load factor makes a second probe rare.
        slot_count *= 2
    keys, word_ids = np.zeros(slot_count, np.int64), np.zeros(slot_count, np.int32)
    query_words, vocabulary_size = np.empty(len(word_hashes), np.int32), 0
    for position, word in enumerate(word_hashes):
        slot = _find_slot(keys, word)
        if word_ids[slot] == 0:
            vocabulary_size += 1
            keys[slot], word_ids[slot] = word, vocabulary_size
        query_words[position] = word_ids[slot]
    return keys, word_ids, query_words, vocabulary_size


@inline
def _count_words_in_dense_spans(doc_words: np.ndarray, pass_thresholds: np.ndarray) -> int:
    """Return an upper bound on the number of `doc_words` in blocks that survive the first pass.

    doc_words: int32[m] word ids; 0 for a word that is not in the generation.
    pass_thresholds: int64[3] thresholds of the first pass.
    """
    max_gap, min_length = pass_thresholds[_MAX_GAP], pass_thresholds[_MIN_BLOCK_LENGTH]
    total = span_length = gap = 0
    for word_id in doc_words:  # Branchless, since it is unpredictable which words are in the generation.
        gap = (gap + 1) & -int64(word_id == 0)
        end_mask = -int64(gap > max_gap)
        total += span_length & end_mask & -int64(span_length >= min_length)
        span_length = (span_length & ~end_mask) + (word_id != 0)
    return total + span_length * (span_length >= min_length)


@inline
def _count_common_words(query_words: np.ndarray, doc_words: np.ndarray) -> int:
    """Return the size of the multiset intersection of the int32 word ids `query_words` and `doc_words`."""
    unmatched_counts, common_count = np.zeros(len(query_words) + 1, np.int64), 0
    for word_id in query_words:
        unmatched_counts[uint64(word_id)] += 1
    for word_id in doc_words:
        common_count += unmatched_counts[uint64(word_id)] > 0
        unmatched_counts[uint64(word_id)] -= 1
    return common_count


@inline
def _count_matched_words(query_words: np.ndarray, doc_words: np.ndarray, thresholds: np.ndarray) -> tuple[int, int]:
    """Return the number of words in the blocks that survive both passes, and the length of the longest raw block."""
    blocks, matched_count, max_block_length = find_matching_blocks(query_words, doc_words), 0, 0
    for row in range(len(blocks)):
        max_block_length = max(max_block_length, blocks[row, MATCHED])
    for pass_index in range(len(thresholds)):
        blocks = _merge_and_filter_blocks(blocks, thresholds[pass_index])
    for row in range(len(blocks)):
        matched_count += blocks[row, MATCHED]
    return matched_count, max_block_length


@inline
def _build_position_masks(query_words: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Return the `position_masks` of `_compute_lcs_length` for `query_words` (int32[n] word ids from 1)."""
    position_masks = np.zeros(
        (vocabulary_size + 1, -(-len(query_words) // 64) if len(query_words) <= _MAX_LCS_WORDS else 0), np.uint64
    )
    for position, word_id in enumerate(query_words[: 64 * position_masks.shape[1]]):
        position_masks[word_id, position // 64] |= uint64(1) << uint64(position % 64)
    return position_masks


@kernel
def _compute_lcs_length(position_masks: np.ndarray, doc_words: np.ndarray) -> int:
    """Return the LCS length of the generation and a window (bit-parallel, Hyyrö 2004).

    position_masks: uint64[vocabulary + 1, ceil(n / 64)]; bit i of row w is set if generation word i is w.
        With 0 columns (n > _MAX_LCS_WORDS), the upper bound len(doc_words) is returned.
    doc_words: int32[m] word ids; 0 for a word that is not in the generation.
    """
    if not position_masks.shape[1]:
        return len(doc_words)
    unmatched = np.full(position_masks.shape[1], ~uint64(0))
    for word_id in doc_words:
        carry = uint64(0)
        for column, bits in enumerate(unmatched):
            matches = bits & position_masks[uint64(word_id), column]
            total = bits + matches + carry
            carry = uint64((total < bits) | ((total == bits) & (carry != 0)))
            unmatched[column] = total | (bits - matches)
    length = 0
    for bits in unmatched:
        length += count_set_bits(int64(~bits))
    return length


@inline
def _merge_and_filter_blocks(blocks: np.ndarray, pass_thresholds: np.ndarray) -> np.ndarray:
    """Merge adjacent `blocks` with small, similar gaps in place, and return those of the minimum length.

    blocks: int64[n, 5] rows of `find_matching_blocks`.
    pass_thresholds: int64[3] indexed by _MAX_GAP, _MAX_GAP_DIFFERENCE and _MIN_BLOCK_LENGTH.
    """
    count = 0
    for row in range(len(blocks)):
        block, last = blocks[row], blocks[count - 1]
        gap, doc_gap = block[QUERY_START] - last[QUERY_END], block[DOC_START] - last[DOC_END]
        if (
            count
            and max(gap, doc_gap) <= pass_thresholds[_MAX_GAP]
            and abs(gap - doc_gap) <= pass_thresholds[_MAX_GAP_DIFFERENCE]
        ):
            last[QUERY_END], last[DOC_END] = block[QUERY_END], block[DOC_END]
            last[MATCHED] += block[MATCHED]
        else:
            for column in range(5):
                blocks[count, column] = block[column]
            count += 1
    long_count = 0
    for row in range(count):
        for column in range(5):
            blocks[long_count, column] = blocks[row, column]
        long_count += blocks[row, MATCHED] >= pass_thresholds[_MIN_BLOCK_LENGTH]
    return blocks[:long_count]
