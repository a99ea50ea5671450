"""Read the window of each hit, and score its near-verbatim recall and match tier."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from propme.config.tracing import TraceSettings
from propme.formats.results import Document, MatchTier
from propme.index.search.decoding import PackedTexts
from propme.index.search.engine import Windows
from propme.index.search.json_strings import encode_json_strings
from propme.index.search.query import Query
from propme.tracing.lookup import Lookup
from propme.tracing.recall.scoring import MATCHED_COUNT, MAX_BLOCK_LENGTH, WORD_COUNT, score_windows
from propme.tracing.recall.word_hashing import hash_fallback_words, hash_token_words, hash_words
from propme.tracing.rounding import round_half_up

# Limit on the window characters in one result. A generation of L tokens has up to L / 2 windows of 5 L tokens, which
# would take gigabytes at the maximum L.
MAX_TOTAL_WINDOW_CHARS = 24_000_000
# A window that contains the generation matches all but this many of its words: the first and last word, which the
# window may extend, and a few adjacent ones if an ellipsis is split.
_BOUNDARY_WORDS = 8
_NEEDS_DECODING = 3  # The column that is appended to the rows of `score_windows`.
_SPACES, _BLANK_LINES = re.compile(r"\t[ \t]*| [ \t]+"), re.compile(r"\n\n\n+")


def normalize_layout(text: str) -> str:
    """Return `text` with NFKC normalization, LF line endings and collapsed whitespace."""
    text = _SPACES.sub(" ", unicodedata.normalize("NFKC", text).replace("\r\n", "\n").replace("\r", "\n"))
    return _BLANK_LINES.sub("\n\n", text.replace(" \n", "\n").replace("\n ", "\n")).strip()


class _FullText:
    """The string that a window must contain to be a full match of a generation."""

    def __init__(self, query: Query) -> None:
        self.text = "" if query.has_unknown else query.stripped_bytes.decode()  # No document has an unknown token.

    @cached_property
    def _normalized(self) -> str:
        return normalize_layout(self.text)

    @cached_property
    def _longest_word(self) -> str:
        return max(self._normalized.split(), key=len, default="")

    def get_match_tier(self, window: str, allows_normalization: bool) -> MatchTier:
        if self.text and self.text in window:
            return "exact_full_raw"
        if not allows_normalization or (window.isascii() and self._longest_word not in window):
            return "partial"  # Normalizing ASCII changes only whitespace, so the longest word must occur.
        return (
            "exact_full_normalized" if self._normalized and self._normalized in normalize_layout(window) else "partial"
        )


class DocumentScorer:
    """A scorer of document windows against the generations of a batch, given their `texts` and `queries`.

    With `for_json`, the `text` of a document may be a `msgspec.Raw` JSON string, which is much faster to write.
    """

    def __init__(
        self, lookup: Lookup, settings: TraceSettings, texts: Sequence[str], queries: Sequence[Query], for_json: bool
    ) -> None:
        self._lookup, self._settings, self._for_json = lookup, settings, for_json
        self._full_texts = [_FullText(query) for query in queries]
        # The tokenizer may normalize text, so the documents' words correspond to the decoded text.
        strings = [full_text.text or text for full_text, text in zip(self._full_texts, texts, strict=True)]
        self._words = hash_words(PackedTexts.from_strings(strings))
        self.word_counts = self._words.byte_offsets[:, 1] - self._words.byte_offsets[:, 0]

    def score_hits(self, hits: np.ndarray, text_indices: np.ndarray) -> list[Document]:
        """Return a scored document for each of `hits`, given the ascending index of each one's generation."""
        settings, documents = self._settings, []
        max_chars = MAX_TOTAL_WINDOW_CHARS // np.maximum(np.bincount(text_indices), settings.docs_per_span)
        if settings.max_window_chars is not None:
            max_chars = np.minimum(max_chars, min(settings.max_window_chars, MAX_TOTAL_WINDOW_CHARS))
        scores, scored_rows = np.zeros((len(hits), _NEEDS_DECODING + 1), np.int64), _ScoredRows()
        for rows, windows in self._lookup.iter_windows(hits):
            window_text_indices = text_indices[rows]
            source_rows = scored_rows.find_source_rows(windows, window_text_indices, rows.start)
            new_rows = np.flatnonzero(source_rows == np.arange(rows.start, rows.start + len(source_rows)))
            scores[rows.start + new_rows] = self._score_windows(windows, new_rows, window_text_indices[new_rows])
            documents += self._build_documents(windows, window_text_indices, scores[source_rows], max_chars)
        return documents

    def _score_windows(self, windows: Windows, rows: np.ndarray, text_indices: np.ndarray) -> np.ndarray:
        """Return the `score_windows` rows of the `rows` of `windows`, each with its `_NEEDS_DECODING` column."""
        token_ranges = windows.window_offsets[rows[:, None] + np.arange(2)]
        words, fallback_rows = hash_token_words(windows.ids, token_ranges, self._lookup.tokenizer)
        scores = np.zeros((len(rows), _NEEDS_DECODING + 1), np.int64)
        scores[:, :_NEEDS_DECODING] = score_windows(self._words, words, text_indices)
        if len(fallback_rows):
            texts, _ = self._lookup.decoder.decode(windows.select_rows(rows[fallback_rows]))
            words = hash_fallback_words(texts.to_strings())
            scores[fallback_rows, :_NEEDS_DECODING] = score_windows(self._words, words, text_indices[fallback_rows])
            scores[fallback_rows, _NEEDS_DECODING] = True  # They may have invalid UTF-8, which decoding replaces.
        return scores

    def _build_documents(
        self, windows: Windows, text_indices: np.ndarray, scores: np.ndarray, max_chars: np.ndarray
    ) -> list[Document]:
        word_counts, decimals = self.word_counts[text_indices], self._settings.metric_decimals
        may_be_full_match = scores[:, MAX_BLOCK_LENGTH] >= word_counts - _BOUNDARY_WORDS
        texts: list[Any] = [None] * len(scores)
        if self._for_json:
            max_sizes = np.where(may_be_full_match | scores[:, _NEEDS_DECODING], -1, max_chars[text_indices])
            texts = encode_json_strings(windows, max_sizes, self._lookup.tokenizer)
        tiers: list[MatchTier] = ["partial"] * len(scores)
        if decoded_rows := [row for row, text in enumerate(texts) if text is None]:
            decoded_texts, hit_offsets = self._lookup.decoder.decode(windows.select_rows(np.array(decoded_rows)))
            for index, (row, text) in enumerate(zip(decoded_rows, decoded_texts.to_strings(), strict=True)):
                text_index = text_indices.item(row)
                if may_be_full_match[row]:
                    tiers[row] = self._full_texts[text_index].get_match_tier(text, self._settings.finds_whole_texts)
                if len(text) > max_chars[text_index]:
                    start, end = decoded_texts.byte_offsets[index].tolist()
                    hit_fraction = (hit_offsets.item(index) - start) / (end - start)
                    text = _truncate_window(text, hit_fraction, max_chars.item(text_index))
                texts[row] = text
        doc_ixs, counts = windows.doc_ixs.tolist(), (word_counts, scores[:, WORD_COUNT], scores[:, MATCHED_COUNT])
        labels = map(self._lookup.get_labels, doc_ixs)
        return [
            Document(
                text=text,
                id=label,
                match_tier=tier,
                nv_recall=round_half_up(matched_count / word_count, decimals) if matched_count else 0.0,
                nv_matched_words=matched_count,
                nv_reference_words=word_count,
                nv_candidate_words=doc_word_count,
                nv_missing_words=word_count - matched_count,
                nv_additional_words=doc_word_count - matched_count,
                doc_ix=doc_ix,
                source=source,
            )
            for text, tier, doc_ix, (label, source), word_count, doc_word_count, matched_count in zip(
                texts, tiers, doc_ixs, labels, *(column.tolist() for column in counts), strict=True
            )
        ]


class _ScoredRows:
    """The first hit of each generation whose window covers a whole document, as most of a long generation's do."""

    def __init__(self) -> None:
        self._first_rows: dict[tuple[int, int], int] = {}

    def find_source_rows(self, windows: Windows, text_indices: np.ndarray, first_row: int) -> np.ndarray:
        """Return the first row with the same score as each of `windows`, which are the hits from `first_row` on."""
        source_rows = np.arange(first_row, first_row + len(text_indices))
        is_whole = windows.window_offsets[1:] - windows.window_offsets[:-1] == windows.doc_lengths
        keys = zip(text_indices[is_whole].tolist(), windows.doc_ixs[is_whole].tolist(), strict=True)
        source_rows[is_whole] = list(map(self._first_rows.setdefault, keys, source_rows[is_whole].tolist()))
        return source_rows


def _truncate_window(window: str, hit_fraction: float, max_chars: int) -> str:
    """Truncate `window` to `max_chars`, with a quarter of them before the hit, at `hit_fraction` of its bytes."""
    start = max(min(round(hit_fraction * len(window)) - max_chars // 4, len(window) - max_chars), 0)
    return window[start : start + max_chars]
