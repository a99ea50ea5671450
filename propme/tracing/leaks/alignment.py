"""Align a generation's words with a document's, extending in both directions from a matching word.

The extension is greedy, with the X-drop termination of BLAST (Altschul et al. 1990). Its edit count is an upper bound
on the edit distance, so an alignment that is accepted here also satisfies the definition of a passage.
"""

import numpy as np

from propme.runtime.array_types import Int64Array, Int64Matrix
from propme.runtime.jit import inline, kernel
from propme.runtime.sorting import sort_indices

# Column indices of an alignment row. Positions are word indices.
CANDIDATE, START, END, DOC_START, DOC_END, EDITS = range(6)
_MAX_GAP = 12
_RESYNC_WORDS = 6  # This many consecutive matching words confirm a resynchronization.
_MAX_ANCHOR_SCORE = 63  # Anchors with longer matches than this rank equally.
_X_DROP = 12


@inline
def _count_matching_words(
    query_words: np.ndarray, doc_words: np.ndarray, position: int, doc_position: int, max_length: int
) -> int:
    match_length, max_length = 0, min(max_length, len(query_words) - position, len(doc_words) - doc_position)
    while match_length < max_length and query_words[position + match_length] == doc_words[doc_position + match_length]:
        match_length += 1
    return match_length


@inline
def _find_resync_point(
    query_words: np.ndarray, doc_words: np.ndarray, position: int, doc_position: int
) -> tuple[int, int]:
    """Return the best (query, document) positions at which to resume after a mismatch, or (-1, -1).

    A candidate scores its match length minus twice its gap.
    """
    best_score, best_position, best_doc_position = -np.inf, -1, -1
    for gap in range(1, _MAX_GAP + 1):
        if best_score >= _RESYNC_WORDS - 2 * gap:
            break
        for other_gap in range(gap, -1, -1):
            for skipped, doc_skipped in ((gap, other_gap), (other_gap, gap)):
                match_length = _count_matching_words(
                    query_words, doc_words, position + skipped, doc_position + doc_skipped, _RESYNC_WORDS
                )
                if match_length >= 1 + gap // 3 and match_length - 2 * gap > best_score:
                    best_score = match_length - 2 * gap
                    best_position, best_doc_position = position + skipped, doc_position + doc_skipped
    return best_position, best_doc_position


@inline
def _extend_alignment(query_words: np.ndarray, doc_words: np.ndarray) -> np.ndarray:
    """Return int64[blocks, 3]: (query start, document start, length) of each matching block up to the best score.

    query_words, doc_words: int64 word hashes; the extension starts at index 0 of both.
    """
    blocks = np.empty((len(query_words) + 1, 3), np.int64)  # Only the first block can be empty.
    count = best_count = score = best_score = position = doc_position = 0
    while position >= 0 and score > best_score - _X_DROP:
        match_length = _count_matching_words(query_words, doc_words, position, doc_position, len(query_words))
        blocks[count, 0], blocks[count, 1], blocks[count, 2] = position, doc_position, match_length
        count, score = count + 1, score + match_length
        if score >= best_score:
            best_score, best_count = score, count
        end, doc_end = position + match_length, doc_position + match_length
        position, doc_position = _find_resync_point(query_words, doc_words, end, doc_end)
        score -= max(position - end, doc_position - doc_end)
    return blocks[:best_count]


@inline
def _build_path(query_words: np.ndarray, doc_words: np.ndarray, position: int, doc_position: int) -> np.ndarray:
    """Return int64[blocks, 6]: the matching blocks through (`position`, `doc_position`), as alignment rows in order.

    EDITS is cumulative from the first block. `query_words` and `doc_words` are int64 word hashes.
    """
    backward_blocks = _extend_alignment(query_words[:position][::-1], doc_words[:doc_position][::-1])
    # With an explicit step, these slices have the type of the reversed ones, so one compiled version serves both.
    forward_blocks = _extend_alignment(query_words[position::1], doc_words[doc_position::1])
    path = np.zeros((len(backward_blocks) + len(forward_blocks), 6), np.int64)
    count = 0
    for block_index in range(-len(backward_blocks), len(forward_blocks)):
        block = backward_blocks[-1 - block_index] if block_index < 0 else forward_blocks[block_index]
        offset, doc_offset, match_length = block[0], block[1], block[2]
        start = position - offset - match_length if block_index < 0 else position + offset
        doc_start = doc_position - doc_offset - match_length if block_index < 0 else doc_position + doc_offset
        last = path[max(count - 1, 0)]
        gap = max(start - last[END], doc_start - last[DOC_END])
        if count and not gap:
            last[END], last[DOC_END] = start + match_length, doc_start + match_length
        elif match_length:
            row = path[count]
            row[EDITS] = last[EDITS] + gap if count else 0
            row[START], row[END] = start, start + match_length
            row[DOC_START], row[DOC_END] = doc_start, doc_start + match_length
            count += 1
    return path[:count]


@inline
def _find_longest_subpath(path: np.ndarray, max_edit_rate: float) -> tuple[int, int]:
    """Return the first and last row of the longest subpath with at most `max_edit_rate` edits per document word."""
    best_length, best_first, best_last = 0, 0, 0
    for first in range(len(path)):
        for last in range(len(path) - 1, first - 1, -1):
            word_count = path[last, DOC_END] - path[first, DOC_START]
            if word_count <= best_length:
                break
            if path[last, EDITS] - path[first, EDITS] <= max_edit_rate * word_count + 1e-9:
                best_length, best_first, best_last = word_count, first, last
    return best_first, best_last


@inline
def _rank_anchors(query_words: np.ndarray, doc_words: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the indices that sort one candidate's `anchors` by descending match length.

    A phrase that is repeated near a copy also yields an anchor, but a suboptimal path, so the longest match goes first.
    """
    keys = np.empty(len(anchors), np.int64)
    for row in range(len(anchors)):
        keys[row] = -_count_matching_words(query_words, doc_words, anchors[row, 0], anchors[row, 1], _MAX_ANCHOR_SCORE)
    return sort_indices(keys)


@kernel
def find_alignments(
    query_words: Int64Array,
    query_ranges: Int64Matrix,
    doc_words: Int64Array,
    window_offsets: Int64Array,
    anchors: Int64Matrix,
    anchor_offsets: Int64Array,
    max_edit_rate: float,
) -> np.ndarray:
    """Return the alignments through `anchors` with at most `max_edit_rate` edits per document word.

    The result is int64[alignments, 6], with the columns CANDIDATE to EDITS. All word indices, in it and in `anchors`,
    are relative to the candidate's generation or window.

    query_words, query_ranges: word hashes of all generations, and the int64[n, 2] range of each candidate's.
    doc_words, window_offsets: int64; candidate i has the words doc_words[window_offsets[i] : window_offsets[i + 1]].
    anchors: (query word, document word) rows. Candidate i has those from anchor_offsets[i] to anchor_offsets[i + 1].
    """
    alignments, subpaths = [(0, 0, 0, 0, 0, 0)][:0], [(0, 0)][:0]
    for candidate in range(len(query_ranges)):
        words = query_words[query_ranges[candidate, 0] : query_ranges[candidate, 1]]
        window_words = doc_words[window_offsets[candidate] : window_offsets[candidate + 1]]
        window_anchors = anchors[anchor_offsets[candidate] : anchor_offsets[candidate + 1]]
        covering_alignments = alignments[:0]
        for anchor in _rank_anchors(words, window_words, window_anchors):
            position, doc_position, is_covered = window_anchors[anchor, 0], window_anchors[anchor, 1], False
            for _, start, end, doc_start, doc_end, _ in covering_alignments:
                is_covered |= start <= position < end and doc_start <= doc_position < doc_end
            if is_covered:
                continue
            path = _build_path(words, window_words, position, doc_position)
            subpaths.append((0, len(path)))
            while subpaths:
                low, high = subpaths.pop()
                if low < high:
                    first, last = _find_longest_subpath(path[low:high], max_edit_rate)
                    head, tail = path[low + first], path[low + last]
                    edits = tail[EDITS] - head[EDITS]
                    alignments.append((candidate, head[START], tail[END], head[DOC_START], tail[DOC_END], edits))
                    # The path's other alignments may be truncated, so their anchors are still extended.
                    if head[START] <= position <= tail[END]:
                        covering_alignments.append(alignments[-1])
                    subpaths.append((low, low + first))
                    subpaths.append((low + last + 1, high))
    rows = np.empty((len(alignments), 6), np.int64)
    for row, alignment in enumerate(alignments):
        for column in range(6):
            rows[row, column] = alignment[column]
    return rows


@kernel
def find_approximate_matches(words: Int64Array, pattern: Int64Array, max_edits: int) -> np.ndarray:
    """Return int64[k, 3] rows of (start, end, edits): the ranges of `words` within `max_edits` edits of `pattern`.

    Of overlapping ranges, the first with the fewest edits is returned. This is the dynamic program of Sellers (1980)
    with the cutoff of Ukkonen (1985), which takes about len(words) * `max_edits` steps.

    words, pattern: int64 word hashes. `max_edits` is less than len(pattern).
    """
    matches, count = np.empty((len(words), 3), np.int64), 0
    # Row i describes the best range that ends at the current word, for the first i words of `pattern`.
    distances, starts = np.arange(len(pattern) + 1), np.zeros(len(pattern) + 1, np.int64)
    last_row = max_edits  # All later rows exceed `max_edits`.
    for position, word in enumerate(words):
        diagonal_distance, diagonal_start = 0, position
        starts[0] = position + 1
        if last_row < len(pattern):
            last_row += 1
            distances[last_row] = max_edits + 1
        for row in range(1, last_row + 1):
            distance, start = diagonal_distance + (pattern[row - 1] != word), diagonal_start
            diagonal_distance, diagonal_start = distances[row], starts[row]
            if diagonal_distance + 1 < distance:
                distance, start = diagonal_distance + 1, diagonal_start
            if distances[row - 1] + 1 <= distance:  # On a tie, omit a word of `pattern` rather than substitute it.
                distance, start = distances[row - 1] + 1, starts[row - 1]
            distances[row], starts[row] = distance, start
        while distances[last_row] > max_edits:
            last_row -= 1
        if last_row == len(pattern):
            if count and starts[last_row] < matches[count - 1, 1]:
                if distances[last_row] >= matches[count - 1, 2]:
                    continue
                count -= 1
            matches[count, 0] = starts[last_row]
            matches[count, 1] = position + 1
            matches[count, 2] = distances[last_row]
            count += 1
    return matches[:count]
