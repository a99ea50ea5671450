"""The result of the first pass over the whole corpus."""

from pathlib import Path

import numpy as np

from propme.index.search.query import Query
from propme.index.search.substring import TokenizationEnumerator
from propme.index.unigrams import read_verified_probabilities
from propme.scan.first_pass import ScanState
from propme.scan.hit_sketch import CHUNK, DOCUMENT
from propme.scan.patterns import SHORT_NGRAM_SAMPLING, PatternSet
from propme.tracing.spans import scale_log_probabilities


class FirstPassResult:
    """Longest matches, occurrence counts and unigram probabilities, as an index would report them."""

    def __init__(self, patterns: PatternSet, state: ScanState, unigram_path: Path | None) -> None:
        self.patterns, self.corpus_stats, self.sketches = patterns, state.corpus_stats, state.sketches
        self.first_doc_ixs = np.cumsum([0, *self.corpus_stats.document_counts])  # One per chunk.
        counts, token_count = self.corpus_stats.token_counts, self.corpus_stats.token_count
        probabilities = counts / token_count
        if unigram_path:
            document_count = sum(self.corpus_stats.document_counts)
            probabilities = read_verified_probabilities(
                unigram_path, patterns.tokenizer, counts.take, token_count, document_count
            )
        self.log_probabilities = scale_log_probabilities(probabilities)
        self.enumerator = TokenizationEnumerator(patterns.tokenizer)
        self._match_lengths = patterns.compute_match_lengths(self.sketches)
        self._string_rows = {string_index: row for row, string_index in enumerate(self.sketches.strings.keys.tolist())}

    def build_query(self, ids: np.ndarray, start: int) -> Query:
        """Return the `Query` for the tokens `ids`, which begin at query position `start`."""
        return Query.from_ids(
            ids, np.arange(len(ids)) + self._match_lengths[start : start + len(ids)], self.patterns.tokenizer
        )

    def count_text(self, text_index: int) -> int:
        """Return the occurrence count of the whole token sequence of the text at `text_index`."""
        query_index, sketch = self.patterns.query_index, self.sketches.spans
        lengths = np.array([len(query_index.get_text_ids(text_index))])
        (row,) = sketch.find_rows(query_index.compute_keys(query_index.text_starts[[text_index]], lengths))
        return sketch.counts.item(row) if row >= 0 else 0

    def count_documents(self, terms: np.ndarray) -> np.ndarray:
        """Return the document count of each term, a (start, end) row of query positions, as `Lookup` defines it."""
        sketch, max_hits = self.sketches.short, SHORT_NGRAM_SAMPLING.max_hits
        rows = sketch.find_rows(self.patterns.query_index.compute_keys(terms[:, 0], terms[:, 1] - terms[:, 0]))
        counts = np.zeros(len(terms), np.int64)
        counts[rows >= 0] = np.minimum(sketch.counts[rows[rows >= 0]], max_hits + 1)
        for term in np.flatnonzero((counts > 1) & (counts <= max_hits)).tolist():
            hits = sketch.hits[sketch.hit_offsets[rows[term]] : sketch.hit_offsets[rows[term] + 1]]
            counts[term] = len(set(map(tuple, hits[:, [CHUNK, DOCUMENT]].tolist())))
        return counts

    def count_string(self, string_index: int | None) -> int:
        """Return the occurrence count of the string at `string_index`, or 0 for None."""
        row = self._string_rows.get(string_index)
        return 0 if row is None else self.sketches.strings.counts.item(row)

    def get_containing_doc_ixs(self, string_index: int) -> list[int]:
        """Return a random sample, in random order, of the documents that contain the string at `string_index`.

        The string must occur in the corpus.
        """
        sketch, row = self.sketches.strings, self._string_rows[string_index]
        hits = sketch.hits[sketch.hit_offsets[row] : sketch.hit_offsets[row + 1]]
        doc_ixs: list[int] = (self.first_doc_ixs[hits[:, CHUNK]] + hits[:, DOCUMENT]).tolist()
        return doc_ixs
