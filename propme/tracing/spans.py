"""Filter, rank and merge the longest match at each token position into the reported spans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.index.search.query import QueryBatch
from propme.runtime.array_types import ByteArray, Int64Array, ReadOnlyUInt32Array
from propme.runtime.jit import inline, int64, kernel
from propme.runtime.offsets import compute_offsets
from propme.runtime.sorting import sort_indices

MIN_MIXED_SPAN_TOKENS = 4
_TOKENS_PER_SPAN = 20
_LOG_SCALE = 2.0**40  # Log probabilities are fixed-point integers, so that equal sums tie exactly.
_SPACE, _TERMINATOR = 1, 2  # Character class flags. A line break is both _SPACE and _TERMINATOR.
_BACKTRACK_TOKENS, _REMAINING_TOKENS = range(2)


def _build_character_classes() -> np.ndarray:
    # U+3000 is the highest whitespace code point.
    classes = np.array([chr(code).isspace() for code in range(0x3002)], np.uint8)
    classes[[ord(terminator) for terminator in "!.?\n\r\v\f\x85\u2028\u2029"]] |= _TERMINATOR
    return classes


_CHARACTER_CLASSES = _build_character_classes()


class CharOffsets(NamedTuple):
    """A generation's text, and the character offset of each token boundary.

    `floor` and `ceil` differ where a boundary falls inside a multi-byte character.
    """

    text: str
    floor: np.ndarray
    ceil: np.ndarray


def scale_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithms of `probabilities` as fixed-point int64. A probability of 0 maps to 0."""
    return np.rint(np.log(np.where(probabilities > 0, probabilities, 1)) * _LOG_SCALE).astype(np.int64)


def select_spans(
    offsets: Sequence[CharOffsets], queries: QueryBatch, log_probabilities: np.ndarray, at_word_boundaries: bool
) -> np.ndarray:
    """Return the n-grams of each text's rarest maximal matches, one per `_TOKENS_PER_SPAN` tokens, in text order."""
    texts, floor_offsets, ceil_offsets = zip(*offsets, strict=True)
    return _select_spans(
        np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32),
        compute_offsets(texts),
        _CHARACTER_CLASSES,
        np.concatenate(floor_offsets),
        np.concatenate(ceil_offsets),
        queries,
        log_probabilities,
        at_word_boundaries,
    )


def compute_word_limits(offsets: CharOffsets) -> np.ndarray:
    """Return the `limits` array of `truncate_to_words`, for a lookup that truncates matches incrementally."""
    code_points = np.frombuffer(offsets.text.encode("utf-32-le"), np.uint32)
    classes, next_visible = _classify_characters(code_points, _CHARACTER_CLASSES)
    return _compute_word_limits(classes, next_visible, offsets.floor, offsets.ceil)


@kernel
def _classify_characters(code_points: np.ndarray, class_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each character's class (uint8[n]) and the first non-whitespace position at or after it (int64[n + 2]).

    code_points: uint32[n] characters of the text.
    class_table: uint8 class by code point; the last entry applies to all higher code points.
    """
    classes = np.empty(len(code_points), np.uint8)
    next_visible = np.empty(len(code_points) + 2, np.int64)
    next_visible[-2] = next_visible[-1] = len(code_points)
    for position in range(len(code_points) - 1, -1, -1):
        classes[position] = class_table[min(int64(code_points[position]), len(class_table) - 1)]
        next_visible[position] = next_visible[position + 1] if classes[position] & _SPACE else position
    return classes, next_visible


@kernel
def _select_spans(
    code_points: ReadOnlyUInt32Array,
    char_offsets: Int64Array,
    class_table: ByteArray,
    floor_offsets: Int64Array,
    ceil_offsets: Int64Array,
    queries: QueryBatch,
    log_probabilities: Int64Array,
    at_word_boundaries: bool,
) -> np.ndarray:
    """Return int64[spans, 2]: the rarest maximal matches of each text, selected as in OLMoTrace (Liu et al. 2025).

    code_points, char_offsets: the characters of all texts, and the int64[texts + 1] offset of each text in them.
    class_table: see `_classify_characters`.
    floor_offsets, ceil_offsets: int64[tokens + texts], the concatenated `CharOffsets` of all texts.
    log_probabilities: int64[vocabulary] fixed-point unigram log probabilities.
    """
    spans, count = np.empty((len(queries.ids), 2), np.int64), 0
    for text_index in range(len(char_offsets) - 1):
        first, stop = queries.text_offsets[text_index], queries.text_offsets[text_index + 1]
        boundaries = slice(first + text_index, stop + text_index + 1)
        floor, ceil = floor_offsets[boundaries], ceil_offsets[boundaries]
        text = code_points[char_offsets[text_index] : char_offsets[text_index + 1]]
        classes, next_visible = _classify_characters(text, class_table)
        ends = np.empty(stop - first, np.int64)
        for start in range(stop - first):
            ends[start] = queries.match_ends[first + start] - first
        if at_word_boundaries:
            ends = truncate_to_words(ends, _compute_word_limits(classes, next_visible, floor, ceil))
        starts = _filter_matches(ends, next_visible, floor, ceil, at_word_boundaries)
        is_selected = _mark_rarest_matches(starts, ends, queries.ids[first:stop], log_probabilities)
        for row, start in enumerate(starts):
            if is_selected[row]:
                spans[count, 0], spans[count, 1] = first + start, first + ends[start]
                count += 1
    return spans[:count]


@inline
def _filter_matches(
    ends: np.ndarray, next_visible: np.ndarray, floor: np.ndarray, ceil: np.ndarray, at_word_boundaries: bool
) -> np.ndarray:
    """Return the int64 starts of one text's eligible maximal matches, given the `ends` of all its matches."""
    starts, count, max_end = np.empty(len(ends), np.int64), 0, 0
    min_length = 1 if at_word_boundaries else MIN_MIXED_SPAN_TOKENS
    for start, end in enumerate(ends):
        is_eligible = next_visible[floor[start]] < ceil[end] and end - start >= min_length
        if end > max_end and (is_eligible or (end - start == len(ends) and not at_word_boundaries)):
            starts[count], count, max_end = start, count + 1, end
    return starts[:count]


@inline
def _mark_rarest_matches(
    starts: np.ndarray, ends: np.ndarray, ids: np.ndarray, log_probabilities: np.ndarray
) -> np.ndarray:
    """Return whether the match at each of `starts` is among the rarest in `ids`, with the leftmost first in ties."""
    prefix_sums, scores = np.zeros(len(ids) + 1, np.int64), np.empty(len(starts), np.int64)
    for position, token in enumerate(ids):
        prefix_sums[position + 1] = prefix_sums[position] + log_probabilities[token]
    for row, start in enumerate(starts):
        scores[row] = prefix_sums[ends[start]] - prefix_sums[start]
    is_selected = np.zeros(len(starts), np.bool_)
    for row in sort_indices(scores)[: -(-len(ids) // _TOKENS_PER_SPAN)]:
        is_selected[row] = True
    return is_selected


@kernel
def _compute_word_limits(
    classes: np.ndarray, next_visible: np.ndarray, floor_offsets: np.ndarray, ceil_offsets: np.ndarray
) -> np.ndarray:
    """Return int32[2, n + 1]: two token distances for each token boundary.

    Row _BACKTRACK_TOKENS is the distance back to the previous word boundary. Row _REMAINING_TOKENS is the distance to
    the end of the sentence or line, and is 0 inside a word.

    classes, next_visible: the result of `_classify_characters`.
    floor_offsets, ceil_offsets: int[n + 1] character offset of each token boundary.
    """
    token_count, char_count = len(floor_offsets) - 1, len(classes)
    limits = np.zeros((2, token_count + 1), np.int32)
    for boundary in range(1, token_count + 1):
        position = ceil_offsets[boundary]
        is_inside_word = 0 < position < char_count and not (classes[position - 1] | classes[position]) & _SPACE
        limits[_BACKTRACK_TOKENS, boundary] = (
            limits[_BACKTRACK_TOKENS, boundary - 1] + 1 if is_inside_word or position != floor_offsets[boundary] else 0
        )
    terminator_position = sentence_end_token = 0
    for start in range(token_count):
        terminator_position = max(terminator_position, floor_offsets[start])
        while terminator_position < char_count and not classes[terminator_position] & _TERMINATOR:
            terminator_position += 1
        while (
            sentence_end_token < token_count
            and ceil_offsets[sentence_end_token + 1] <= next_visible[terminator_position + 1]
        ):
            sentence_end_token += 1
        if limits[_BACKTRACK_TOKENS, start] == 0:
            limits[_REMAINING_TOKENS, start] = max(sentence_end_token - start, 0)
    return limits


@kernel
def truncate_to_words(match_ends: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return int64[n]: `match_ends` truncated to whole words within one sentence or line.

    A match that starts inside a word becomes empty. `limits` is the int32[2, n + 1] result of `compute_word_limits`.
    """
    ends = np.empty(len(match_ends), np.int64)
    for start, match_end in enumerate(match_ends):
        end = min(match_end, start + limits[_REMAINING_TOKENS, start])
        ends[start] = max(end - limits[_BACKTRACK_TOKENS, end], start)
    return ends


@kernel
def find_maximal_matches(match_ends: Int64Array) -> np.ndarray:
    """Return int64[matches, 2]: the (start, end) of each match that no other match contains, in text order.

    match_ends: int[n] end of the longest corpus match from each token.
    """
    matches = np.empty((len(match_ends), 2), np.int64)
    count = max_end = 0
    for start, end in enumerate(match_ends):
        if end > max(max_end, start):
            matches[count, 0], matches[count, 1] = start, end
            count, max_end = count + 1, end
    return matches[:count]


def merge_spans(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge overlapping `spans` into regions. Adjacent spans that do not overlap are not merged."""
    regions: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if regions and start < regions[-1][1]:
            regions[-1] = regions[-1][0], max(regions[-1][1], end)
        else:
            regions.append((start, end))
    return regions
