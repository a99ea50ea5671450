"""Passages: spans of a generation that occur in a document, apart from a few word edits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import PackedTexts
from propme.index.search.engine import Windows
from propme.metrics.thresholds import MIN_PASSAGE_TOKENS
from propme.runtime.array_types import Int64Array, Int64Matrix
from propme.runtime.jit import kernel
from propme.runtime.offsets import compute_offsets, compute_row_offsets, split_rows
from propme.runtime.sorting import bisect_left, bisect_right
from propme.text.words import Words, split_packed_words, split_words
from propme.tracing.leaks.alignment import CANDIDATE, DOC_END, DOC_START, EDITS, END, START, find_alignments
from propme.tracing.leaks.candidates import Candidates
from propme.tracing.leaks.generation_text import EncodedSpelling, GenerationText
from propme.tracing.leaks.sources import DocumentSpan, WindowBatch, WindowReader, count_shared_punctuation
from propme.tracing.longest_copy import BOUNDARY_TOKENS
from propme.tracing.lookup import Lookup

# Partial words at the ends count towards MIN_PASSAGE_TOKENS but are not aligned.
MIN_ALIGNMENT_TOKENS = MIN_PASSAGE_TOKENS - BOUNDARY_TOKENS


class Alignment(NamedTuple):
    """A word range of a generation, and the document span that it aligns with."""

    start: int
    end: int
    edits: int  # Upper bound on the word edit distance.
    tokens: int  # Length of the document span.
    doc_ix: int
    byte_start: int  # In the window of `hit`.
    byte_end: int
    hit: tuple[int, ...]
    reader: WindowReader

    @property
    def source(self) -> DocumentSpan:
        return self.reader.read_window(self.hit).get_span(0, self.byte_start, self.byte_end)

    @property
    def doc_ids(self) -> np.ndarray:
        batch = self.reader.read_window(self.hit)
        return batch.windows.ids[slice(*batch.get_token_range(self.byte_start, self.byte_end))]

    def include_punctuation(self, generation_text: GenerationText) -> tuple[int, int, DocumentSpan]:
        """Return the character range and the source, each extended by the punctuation that both have at their ends."""
        text, source = generation_text.text, self.source
        start, end = generation_text.word_starts.item(self.start), generation_text.word_ends.item(self.end - 1)
        left_length, right_length = count_shared_punctuation(text, start, end, source.before, source.after)
        byte_start = self.byte_start - len(text[start - left_length : start].encode())
        byte_end = self.byte_end + len(text[end : end + right_length].encode())
        extended_source = self.reader.read_window(self.hit).get_span(0, byte_start, byte_end)
        return start - left_length, end + right_length, extended_source


class TextAlignments(NamedTuple):
    """The alignments of one text with its candidates."""

    rows: list[list[int]]  # The fields of `Alignment` up to `byte_end`, then the index of the candidate.
    has_crlf: bool  # Whether the window of any candidate has a CRLF line ending.


def align_candidates(
    word_hashes: Sequence[np.ndarray],
    spellings: Sequence[EncodedSpelling],
    candidates: Candidates,
    lookup: Lookup,
    max_edit_rate: float,
    min_words: np.ndarray,
) -> list[TextAlignments]:
    """Return each text's alignments that have `MIN_ALIGNMENT_TOKENS` tokens, or its `min_words` words.

    `word_hashes` are the words of each text, and the anchors of `candidates` are tokens of its entry in `spellings`.
    """
    query_words, word_offsets = np.concatenate(word_hashes), compute_offsets(word_hashes)
    query_ranges = word_offsets[candidates.text_indices[:, None] + np.arange(2)]
    anchor_candidates, tokens, doc_tokens = candidates.anchors.T
    anchor_words = _find_query_words(spellings, candidates.text_indices[anchor_candidates], tokens)
    anchors = np.column_stack([anchor_words, doc_tokens])
    all_anchor_offsets = compute_row_offsets(anchor_candidates, len(candidates.hits))
    batch_rows, has_crlf = [], np.zeros(len(spellings), bool)
    for rows, windows in lookup.iter_windows(candidates.hits):
        batch, text_indices = WindowBatch(lookup, windows), candidates.text_indices[rows]
        doc_words, anchor_offsets = split_packed_words(*batch.texts), all_anchor_offsets[rows.start : rows.stop + 1]
        _convert_doc_tokens_to_words(anchors, anchor_offsets, windows, batch.token_byte_offsets, doc_words)
        alignments = find_alignments(
            query_words,
            query_ranges[rows],
            doc_words.hashes,
            doc_words.text_offsets,
            anchors,
            anchor_offsets,
            max_edit_rate,
        )
        batch_rows.append(
            _build_alignment_rows(
                alignments, windows, batch.token_byte_offsets, doc_words, min_words[text_indices], rows.start
            )
        )
        has_crlf[text_indices[_find_crlf_windows(batch.texts)]] = True
    all_rows = np.concatenate(batch_rows)
    rows_by_text = split_rows(all_rows.tolist(), candidates.text_indices[all_rows[:, -1]], len(spellings))
    return list(map(TextAlignments, rows_by_text, has_crlf.tolist()))


def _find_query_words(spellings: Sequence[EncodedSpelling], text_indices: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the first word that ends after the start of each of `tokens`, in the spelling in `text_indices`."""
    tokens_by_text = zip(spellings, split_rows(tokens, text_indices, len(spellings)), strict=True)
    return np.concatenate(
        [
            item.word_ends.searchsorted(item.offsets.ceil[starts], "right")
            for item, starts in tokens_by_text
            if len(starts)
        ]
    )


def _find_crlf_windows(texts: PackedTexts) -> np.ndarray:
    """Return the index of the window for each CRLF in `texts`."""
    ends = texts.byte_offsets[:, 1]
    positions = np.flatnonzero(texts.data[: ends[-1]] == ord("\r"))
    windows = ends.searchsorted(positions, "right")
    return windows[(texts.data[positions + 1] == ord("\n")) & (positions + 1 < ends[windows])]


@kernel
def _convert_doc_tokens_to_words(
    anchors: Int64Matrix, anchor_offsets: Int64Array, windows: Windows, token_byte_offsets: Int64Array, words: Words
) -> None:
    """Replace the document token in column 1 of the anchors of `windows` by the index of its word in the window.

    anchors, anchor_offsets: int64[k, 2]; window i has the rows anchor_offsets[i] to anchor_offsets[i + 1].
    token_byte_offsets, words: the byte offsets of the windows' token boundaries, and their words.
    """
    for window in range(len(windows.doc_ixs)):
        first, stop = windows.window_offsets[window], windows.window_offsets[window + 1]
        shift = first + windows.left_context_lengths[window] - windows.hit_positions[window]
        word_ends = words.ends[words.text_offsets[window] : words.text_offsets[window + 1]]
        for row in range(anchor_offsets[window], anchor_offsets[window + 1]):
            anchors[row, 1] = bisect_right(
                word_ends, token_byte_offsets[min(max(anchors[row, 1] + shift, first), stop)]
            )


@kernel
def _build_alignment_rows(
    alignments: Int64Matrix,
    windows: Windows,
    token_byte_offsets: Int64Array,
    words: Words,
    min_words: Int64Array,
    first_candidate: int,
) -> np.ndarray:
    """Return int64[k, 8]: the `TextAlignments.rows` of those `alignments` that are long enough.

    alignments: int64[n, 6] result of `find_alignments` for `windows`, of which the first is `first_candidate`.
    token_byte_offsets, words: the byte offsets of the windows' token boundaries, and their words.
    min_words: int64[windows].
    """
    rows, count = np.empty((len(alignments), 8), np.int64), 0
    for index in range(len(alignments)):
        alignment, window = alignments[index], alignments[index, CANDIDATE]
        first_word, window_start = words.text_offsets[window], token_byte_offsets[windows.window_offsets[window]]
        start, end = words.starts[first_word + alignment[DOC_START]], words.ends[first_word + alignment[DOC_END] - 1]
        token_count = bisect_left(token_byte_offsets, end) - bisect_right(token_byte_offsets, start) + 1
        text_fields = alignment[START], alignment[END], alignment[EDITS]
        doc_fields = token_count, windows.doc_ixs[window], start - window_start, end - window_start
        for column, value in enumerate((*text_fields, *doc_fields, first_candidate + window)):
            rows[count, column] = value
        count += token_count >= MIN_ALIGNMENT_TOKENS or alignment[END] - alignment[START] >= min_words[window]
    return rows[:count]


def compute_edit_rate(text: str, doc_text: str) -> float:
    """Return the word edit distance between `text` and `doc_text`, divided by the word count of `doc_text`."""
    if text == doc_text:
        return 0.0
    from rapidfuzz.distance import Levenshtein

    words, doc_words = split_words(text).hashes.tolist(), split_words(doc_text).hashes.tolist()
    return Levenshtein.distance(words, doc_words) / max(len(doc_words), 1)
