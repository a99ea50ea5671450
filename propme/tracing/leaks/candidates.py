"""Find candidates for near copies: the hits of seeds whose context is similar to the generation.

This is the seed-and-extend search of BLAST (Altschul et al. 1990). Nearly all hits are chance matches, so they are
filtered on token ids before any text is decoded.
"""

from typing import NamedTuple

import numpy as np

from propme.index.search.engine import LEFT_TOKENS, RIGHT_TOKENS, Windows
from propme.index.search.query import QueryBatch
from propme.runtime.array_types import Int64Array, Int64Matrix
from propme.runtime.jit import inline, kernel
from propme.runtime.offsets import compute_row_offsets
from propme.runtime.sorting import contains_value
from propme.tracing.leaks.similarity import (
    ALL_BUCKETS,
    MIN_SIMILAR_FRACTION,
    PASSAGE_FILTER_TOKENS,
    SEED_CONTEXT_TOKENS,
    TURN_FILTER_TOKENS,
    TokenLetters,
    allocate_similar_counts,
    build_gram_table,
    count_similar_tokens,
    get_token_letters,
    has_similar_window,
)
from propme.tracing.lookup import HitSample, Lookup

_MARGIN_TOKENS = 24  # Extra context for the last few words after an edit.
_DOCUMENTS_PER_SEED_GROUP, _SEED_GROUP_SIZE = 24, 16  # Limits the documents aligned per group of seeds.
_CANDIDATE, _TOKEN, _DOC_TOKEN = range(3)  # Column indices of an anchor row.
_DOC_IX_BITS = 40  # A document key is (index of the text << _DOC_IX_BITS | doc_ix).


class Candidates(NamedTuple):
    """Document windows that may contain a near copy, sorted by text. Hits on nearby diagonals share a candidate."""

    hits: np.ndarray  # One hit per candidate, whose window covers the similar region.
    text_indices: np.ndarray
    doc_ixs: np.ndarray
    is_whole_document: np.ndarray  # Whether most of the document's tokens are similar.
    anchors: np.ndarray  # One row per hit: (candidate, seed start in the text, seed start in the document).
    is_complete: np.ndarray  # Per text: False if the document limit excluded some similar documents.


class CandidateFinder:
    """A finder of candidates for a batch of texts. It returns each document at most once for each text."""

    def __init__(self, lookup: Lookup, queries: QueryBatch) -> None:
        self._lookup, self._queries, self._letters = lookup, queries, get_token_letters(lookup.tokenizer)
        self._text_count = len(queries.text_offsets) - 1
        self._visited_keys = np.empty(0, np.int64)  # Sorted document keys.

    def find_candidates(self, seeds: np.ndarray, seed_text_indices: np.ndarray, sample: HitSample) -> Candidates | None:
        """Return the candidates among `sample`, the hits of `seeds`, or None if there are none.

        Each seed is a range of the own tokens of the text in `seed_text_indices`.
        """
        if not len(hits := sample.hits):
            return None
        filter_length = TURN_FILTER_TOKENS if self._lookup.has_turns else PASSAGE_FILTER_TOKENS
        hits[:, LEFT_TOKENS], hits[:, RIGHT_TOKENS] = filter_length, filter_length + SEED_CONTEXT_TOKENS
        windows = self._lookup.get_windows(hits)
        text_indices, seed_starts = seed_text_indices[sample.ngram_indices], seeds[:, 0][sample.ngram_indices]
        doc_keys = text_indices << _DOC_IX_BITS | windows.doc_ixs
        hit_offsets = compute_row_offsets(text_indices, self._text_count)
        is_selected = _filter_windows(
            windows, hit_offsets, seed_starts, doc_keys, self._visited_keys, self._queries, self._letters, filter_length
        )
        if not is_selected.any():
            return None
        seed_counts = np.bincount(seed_text_indices, minlength=self._text_count)
        max_documents = _DOCUMENTS_PER_SEED_GROUP * (1 + seed_counts // _SEED_GROUP_SIZE)
        is_complete = np.ones(self._text_count, bool)
        selected_counts = np.bincount(text_indices[is_selected], minlength=self._text_count)
        for text_index in np.flatnonzero(selected_counts > max_documents).tolist():
            rows = hit_offsets[text_index] + np.flatnonzero(is_selected[slice(*hit_offsets[text_index:][:2])])
            is_selected[rows] = _limit_documents(rows, windows.doc_ixs, sample, max_documents[text_index])
            is_complete[text_index] = is_selected[rows].all()
        rows = np.flatnonzero(is_selected)
        rows = rows[np.lexsort((windows.hit_positions[rows] - seed_starts[rows], doc_keys[rows]))]
        first_rows, anchors = _group_hits(
            rows, hits, doc_keys, seed_starts, windows.hit_positions, self._queries.text_offsets
        )
        self._visited_keys = np.sort(np.concatenate([self._visited_keys, doc_keys[first_rows]]))
        hits, text_indices = hits[first_rows], text_indices[first_rows]
        is_whole_document = self._trim_hits(hits, text_indices, anchors)
        return Candidates(hits, text_indices, windows.doc_ixs[first_rows], is_whole_document, anchors, is_complete)

    def _trim_hits(self, hits: np.ndarray, text_indices: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Apply `_trim_windows` to all `hits`, and return its result."""
        is_whole_document = np.empty(len(hits), bool)
        for rows, windows in self._lookup.iter_windows(hits):
            hit_offsets = compute_row_offsets(text_indices[rows], self._text_count)
            first_anchor = anchors[:, _CANDIDATE].searchsorted(rows.start)
            is_whole_document[rows] = _trim_windows(
                hits[rows], windows, hit_offsets, anchors[first_anchor:], self._queries, self._letters
            )
        return is_whole_document


def _limit_documents(rows: np.ndarray, doc_ixs: np.ndarray, sample: HitSample, max_documents: int) -> np.ndarray:
    """Return whether each hit in `rows` is in one of the best `max_documents` documents.

    A document's score is the sum of its seeds' inverse hit counts.
    """
    _, document_indices = np.unique(doc_ixs[rows], return_inverse=True)
    scores = np.bincount(document_indices, 1 / sample.counts[sample.ngram_indices[rows]])
    return np.argsort(-scores, kind="stable").argsort()[document_indices] < max_documents


@kernel
def _filter_windows(
    windows: Windows,
    hit_offsets: Int64Array,
    seed_starts: Int64Array,
    doc_keys: Int64Array,
    visited_keys: Int64Array,
    queries: QueryBatch,
    letters: TokenLetters,
    filter_length: int,
) -> np.ndarray:
    """Return bool[n]: whether each of `windows` passes `has_similar_window` and is not in the sorted `visited_keys`.

    hit_offsets: int64[texts + 1]; text i has the windows hit_offsets[i] to hit_offsets[i + 1].
    seed_starts, doc_keys: int64[n] offset of each window's seed in its text, and its document key.
    """
    is_selected, similar_counts = np.zeros(len(doc_keys), np.bool_), allocate_similar_counts()
    for text_index in range(len(hit_offsets) - 1):
        if hit_offsets[text_index] == hit_offsets[text_index + 1]:
            continue
        ids = queries.ids[queries.text_offsets[text_index] : queries.text_offsets[text_index + 1]]
        gram_table, letter_offsets = build_gram_table(ids, letters)
        for window in range(hit_offsets[text_index], hit_offsets[text_index + 1]):
            is_selected[window] = not contains_value(visited_keys, doc_keys[window]) and has_similar_window(
                windows.ids[windows.window_offsets[window] : windows.window_offsets[window + 1]],
                windows.left_context_lengths[window],
                letter_offsets[seed_starts[window]],
                gram_table,
                letters.suffixes,
                min(filter_length, len(ids)),
                similar_counts,
            )
    return is_selected


@kernel
def _group_hits(
    rows: Int64Array,
    hits: Int64Matrix,
    doc_keys: Int64Array,
    seed_starts: Int64Array,
    hit_positions: Int64Array,
    text_offsets: Int64Array,
) -> tuple[np.ndarray, np.ndarray]:
    """Group the hits in `rows` into candidates, and give each candidate's first hit enough context for its text.

    Return the row of each candidate's first hit, and the anchors (int64[k, 3]).

    rows: int64[k] indices, sorted by document key and then by diagonal.
    hits, doc_keys, seed_starts, hit_positions: one row per hit. `hits` is modified in place.
    text_offsets: that of the `QueryBatch`.
    """
    first_rows, anchors, count = np.empty(len(rows), np.int64), np.empty((len(rows), 3), np.int64), 0
    for anchor, row in enumerate(rows):
        text_index, first = doc_keys[row] >> _DOC_IX_BITS, first_rows[count - 1] if count else row
        text_length = text_offsets[text_index + 1] - text_offsets[text_index]
        diagonal_distance = hit_positions[row] - seed_starts[row] - (hit_positions[first] - seed_starts[first])
        if not count or doc_keys[row] != doc_keys[first] or diagonal_distance > text_length // 2:
            # An indented document may need twice as many tokens for the same words.
            margin = text_length // 2 + PASSAGE_FILTER_TOKENS
            hits[row, LEFT_TOKENS] = 2 * seed_starts[row] + margin
            hits[row, RIGHT_TOKENS] = 2 * (text_length - seed_starts[row]) + margin
            first_rows[count], count = row, count + 1
        anchors[anchor, _CANDIDATE], anchors[anchor, _TOKEN] = count - 1, seed_starts[row]
        anchors[anchor, _DOC_TOKEN] = hit_positions[row]
    return first_rows[:count], anchors


@inline
def _find_similarity_boundary(similar_counts: np.ndarray, start: int, stop: int) -> int:
    """Return the position from `start` towards `stop` that maximizes similar minus dissimilar tokens, plus a margin."""
    step = 1 if stop >= start else -1
    best_score, best_position = 0, start
    for position in range(start, stop + step, step):
        score = 2 * abs(similar_counts[position] - similar_counts[start]) - abs(position - start)
        if score >= best_score:
            best_score, best_position = score, position
        if score < best_score - 2 * PASSAGE_FILTER_TOKENS:
            break
    return best_position + step * min(_MARGIN_TOKENS, abs(stop - best_position))


@kernel
def _trim_windows(
    hits: Int64Matrix,
    windows: Windows,
    hit_offsets: Int64Array,
    anchors: Int64Matrix,
    queries: QueryBatch,
    letters: TokenLetters,
) -> np.ndarray:
    """Shrink the context of `hits` in place to the similar region around their `anchors`, so that less is decoded.

    Return bool[n]: whether most of each document is similar.

    hits, windows: int64[n, 4] hits of consecutive candidates, and their windows.
    hit_offsets: int64[texts + 1]; text i has the windows hit_offsets[i] to hit_offsets[i + 1].
    anchors: int64[k, 3] rows of `_group_hits`, from the first row of the first candidate on.
    """
    is_whole_document, row = np.empty(len(hits), np.bool_), 0
    for text_index in range(len(hit_offsets) - 1):
        if hit_offsets[text_index] == hit_offsets[text_index + 1]:
            continue
        ids = queries.ids[queries.text_offsets[text_index] : queries.text_offsets[text_index + 1]]
        gram_table, _ = build_gram_table(ids, letters)
        for window in range(hit_offsets[text_index], hit_offsets[text_index + 1]):
            doc_ids = windows.ids[windows.window_offsets[window] : windows.window_offsets[window + 1]]
            similar_counts = np.zeros(len(doc_ids) + 1, np.int64)
            count_similar_tokens(doc_ids, gram_table, letters.suffixes, 0, ALL_BUCKETS, similar_counts)
            low = high = hit_index = windows.left_context_lengths[window]
            while row < len(anchors) and anchors[row, _CANDIDATE] == anchors[0, _CANDIDATE] + window:
                position = hit_index + anchors[row, _DOC_TOKEN] - windows.hit_positions[window]
                position = min(max(position, 0), len(doc_ids))  # A scan may have fetched too short a window.
                low, high, row = min(low, position), max(high, position), row + 1
            hits[window, LEFT_TOKENS] = hit_index - _find_similarity_boundary(similar_counts, low, 0)
            hits[window, RIGHT_TOKENS] = _find_similarity_boundary(similar_counts, high, len(doc_ids)) - hit_index
            similar_count = similar_counts[len(doc_ids)] + 2
            is_whole_document[window] = similar_count >= MIN_SIMILAR_FRACTION * windows.doc_lengths[window]
    return is_whole_document
