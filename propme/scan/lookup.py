"""The `Lookup` of a scan, which serves the tracer's requests for one generation from the data of both passes.

A hit's SHARD column is its row in the generation's fetched hits, and its RANK column is its position in the fetched
tokens.

Some requests depend on document content, so the query plan cannot contain them: a passage's probes, a text with other
line endings, and an alignment as a string. They are served from the windows that are similar to the generation.
"""

from functools import cached_property
from typing import cast

import numpy as np

from propme.corpus.turns import TurnSpan
from propme.formats.results import Label
from propme.index.search.engine import LEFT_TOKENS, RANK, RIGHT_TOKENS, SHARD, Windows
from propme.index.search.query import Query, get_stripped_bytes
from propme.index.search.substring import NO_SUBSTRING_MATCHES, Occurrence, SubstringMatches, get_anchor_offset
from propme.index.search.word_boundaries import mark_whole_words
from propme.runtime.jit import kernel
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.patterns import SHORT_NGRAM_SAMPLING
from propme.scan.query_plan import RequestKind, ScanGeneration
from propme.scan.second_pass import (
    DOC_IX,
    DOC_LENGTH,
    DOC_START,
    HIT_POSITION,
    REQUEST,
    WINDOW_END,
    WINDOW_START,
    FetchedWindows,
)
from propme.tracing.lookup import HitSample, Lookup, RandomSeeds

HitRef = tuple[int, int]  # (SHARD, RANK)
_FIRST_TOKEN_TABLE_SIZE = 4096  # The table is indexed by the low bits of a token id.


class ScanLookup(Lookup):
    """A `Lookup` over the fetched windows of one generation."""

    def __init__(
        self,
        first_pass: FirstPassResult,
        fetched: FetchedWindows,
        generation: ScanGeneration,
        requests: np.ndarray,
        hits: np.ndarray,
    ) -> None:
        """Create the lookup. The REQUEST column of `hits` holds 0-based indices into `requests`."""
        super().__init__(first_pass.patterns.tokenizer, first_pass.log_probabilities, first_pass.corpus_stats.has_turns)
        self._first_pass, self._generation, self._requests, self._fetched_hits = first_pass, generation, requests, hits
        self._query_index, self._documents = first_pass.patterns.query_index, fetched.documents
        self._token_bytes, self._tokens = fetched.tokens, np.frombuffer(fetched.tokens, f"<u{self._query_index.width}")
        request_keys = zip(*(requests[name].tolist() for name in ("kind", "start", "length")), strict=True)
        self._request_indices = {request_key: request_index for request_index, request_key in enumerate(request_keys)}
        self._counts = requests["count"].tolist()
        self._hit_offsets = hits[:, REQUEST].searchsorted(np.arange(len(requests) + 1)).tolist()

    def build_query(self, ids: np.ndarray) -> Query:
        start = self._generation.find_text_start(ids, self._query_index)
        if start is not None:
            return self._first_pass.build_query(ids, start)
        ends, end = [], 0
        for start in range(len(ids)):
            end = max(end, start)
            while (
                end < len(ids)
                and ids[end] != self.tokenizer.unknown_id
                and len(self._find_ngrams(ids, np.array([(start, end + 1)])))
            ):
                end += 1
            ends.append(end)
        return Query.from_ids(ids, np.array(ends, np.int64), self.tokenizer)

    def find_copies(self, query: Query, limit: int) -> SubstringMatches:
        string_index = self._generation.full_match_string_index
        if string_index is None or not self._first_pass.count_string(string_index):
            return NO_SUBSTRING_MATCHES
        anchor = get_anchor_offset(query, self._first_pass.enumerator)  # The byte at which an index anchors windows.
        return self._get_string_matches(string_index, query.stripped_bytes, limit, anchor)

    def find_substring(self, text: str, limit: int, whole_word: bool = False) -> SubstringMatches:
        stripped_bytes = get_stripped_bytes(text, self.tokenizer)
        spec = self._first_pass.patterns.spec
        for string_index, _ in self._generation.string_requests:
            if spec.strings[string_index] == stripped_bytes and spec.is_whole_word[string_index] == whole_word:
                return self._get_string_matches(string_index, stripped_bytes, limit)
        occurrences = self._locate_string(stripped_bytes, self._merged_window_rows)[:limit] if stripped_bytes else []
        counts = self._requests["count"][self._requests["kind"] == RequestKind.STRIDED]
        has_all_hits = bool((counts <= SHORT_NGRAM_SAMPLING.max_hits).all())
        doc_ixs = [self._fetched_hits.item(occurrence.shard, DOC_IX) for occurrence in occurrences]
        return SubstringMatches(len(occurrences), doc_ixs, has_all_hits and len(occurrences) < limit, occurrences)

    def count_occurrences(self, ids: np.ndarray) -> int:
        return self._first_pass.count_text(self._generation.text_indices[0])

    def count_documents(self, ids: np.ndarray, terms: np.ndarray, max_hits: int) -> np.ndarray:
        text_start = self._generation.find_text_start(ids, self._query_index)
        assert text_start is not None and max_hits == SHORT_NGRAM_SAMPLING.max_hits  # Both hold for every spelling.
        return self._first_pass.count_documents(terms + text_start)

    def sample_random(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int, seeds: RandomSeeds) -> HitSample:
        """Return the sample that the first pass selected. It depends on the settings' seed, not on `seeds`."""
        return self._deduplicate_by_document(self._sample_hits((RequestKind.RANDOM,), ids, ngrams, max_hits))

    def sample_strided(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return self._sample_hits((RequestKind.STRIDED,), ids, ngrams, max_hits)

    def sample_similar(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return self._sample_hits((RequestKind.STRIDED, RequestKind.SIMILAR), ids, ngrams, max_hits)

    def get_windows(self, hits: np.ndarray) -> Windows:
        return Windows(*_gather_windows(self._tokens, self._fetched_hits, hits))

    def get_labels(self, doc_ix: int) -> tuple[Label, str]:
        document_info = self._documents[doc_ix]
        return document_info.id, document_info.source

    def get_document(self, doc_ix: int) -> tuple[np.ndarray, list[TurnSpan]]:
        fetched_hits = self._fetched_hits
        is_whole = fetched_hits[:, WINDOW_END] - fetched_hits[:, WINDOW_START] == fetched_hits[:, DOC_LENGTH]
        for hit in fetched_hits[(fetched_hits[:, DOC_IX] == doc_ix) & is_whole]:
            return self._tokens[hit[WINDOW_START] : hit[WINDOW_END]].astype(np.uint32), self._documents[doc_ix].turns
        return np.empty(0, np.uint32), []

    def _sample_hits(
        self, kinds: tuple[RequestKind, ...], ids: np.ndarray, ngrams: np.ndarray, max_hits: int
    ) -> HitSample:
        """Return the hits of each of `ngrams` that were fetched for the first available one of `kinds`."""
        text_start = self._generation.find_text_start(ids, self._query_index)
        request_indices: list[int | None] = []
        for start, end in ngrams.tolist():
            keys = [] if text_start is None else [(kind, text_start + start, end - start) for kind in kinds]
            request_indices.append(
                next((self._request_indices[key] for key in keys if key in self._request_indices), None)
            )
        if None in request_indices:
            return self._sample_unplanned_hits(ids, ngrams, max_hits, text_start)
        counts, hits, ngram_indices = [], [], []
        for ngram_index, request_index in enumerate(cast(list[int], request_indices)):
            matches = [
                (row, self._fetched_hits.item(row, HIT_POSITION))
                for row in range(self._hit_offsets[request_index], self._hit_offsets[request_index + 1])
            ]
            if len(matches) > 1:
                matches.sort(key=self._get_sort_key)
            sample_size = min(len(matches), max_hits)
            hits += [(*matches[step * len(matches) // sample_size], 0, 0) for step in range(sample_size)]
            ngram_indices += [ngram_index] * sample_size
            counts.append(self._counts[request_index])
        return HitSample(
            np.array(counts, np.int64), np.array(hits, np.int64).reshape(-1, 4), np.array(ngram_indices, np.int64)
        )

    def _sample_unplanned_hits(
        self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int, text_start: int | None
    ) -> HitSample:
        """Return a strided sample of the hits of `ngrams` that are not in the query plan.

        Each n-gram's count is at least that of the nearest probe.
        """
        matches = self._find_ngrams(ids, ngrams)
        matches = matches[matches[:, 2].argsort(kind="stable")]
        counts = np.bincount(matches[:, 2], minlength=len(ngrams))
        sample_sizes = np.minimum(counts, max_hits)
        ngram_indices = np.arange(len(ngrams)).repeat(sample_sizes)
        steps = np.arange(len(ngram_indices)) - (sample_sizes.cumsum() - sample_sizes)[ngram_indices]
        hits = np.zeros((len(ngram_indices), 4), np.int64)
        strides = steps * counts[ngram_indices] // sample_sizes[ngram_indices]
        hits[:, :2] = matches[(counts.cumsum() - counts)[ngram_indices] + strides, :2]
        probes = self._requests[self._requests["kind"] == RequestKind.PROBE]
        if text_start is not None and len(probes):
            nearest = np.abs(probes["start"] - text_start - ngrams[:, :1]).argmin(axis=1)
            counts = np.maximum(counts, probes["count"][nearest])
        return HitSample(counts, hits, ngram_indices)

    def _get_sort_key(self, hit: HitRef) -> tuple[bytearray, int, int]:
        """Return a key that sorts hits in suffix array order, as far as their windows determine it."""
        row, position = hit
        width, fetched_hits = self._query_index.width, self._fetched_hits
        suffix_bytes = self._token_bytes[position * width : fetched_hits.item(row, WINDOW_END) * width]
        return suffix_bytes + b"\xff" * width, fetched_hits.item(row, DOC_IX), position

    @cached_property
    def _merged_window_rows(self) -> list[int]:
        """The indices of rows appended to the fetched hits, each the union of overlapping windows.

        The hits of `RequestKind.RANDOM` requests are excluded.
        """
        hits = self._fetched_hits[self._requests["kind"][self._fetched_hits[:, REQUEST]] != RequestKind.RANDOM]
        merged_rows: list[list[int]] = []
        for hit in hits[hits[:, WINDOW_START].argsort()].tolist():
            if merged_rows and hit[WINDOW_START] < merged_rows[-1][WINDOW_END]:
                merged_rows[-1][WINDOW_END] = max(merged_rows[-1][WINDOW_END], hit[WINDOW_END])
            else:
                merged_rows.append(hit)
        self._fetched_hits = np.concatenate(
            [self._fetched_hits, np.array(merged_rows, np.int64).reshape(-1, hits.shape[1])]
        )
        return list(range(len(self._fetched_hits) - len(merged_rows), len(self._fetched_hits)))

    def _find_ngrams(self, ids: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
        """Return a (SHARD, RANK, n-gram index) row for each hit of `ngrams` in the merged windows."""
        rows = np.array(self._merged_window_rows, np.int64)
        return _search_windows(self._tokens, self._fetched_hits, rows, ids, ngrams)

    def _get_string_matches(
        self, string_index: int, stripped_bytes: bytes, limit: int, anchor: int = 0
    ) -> SubstringMatches:
        """Return the matches of a string that the first pass counted. Only fetched documents have occurrences."""
        request_index = self._request_indices[RequestKind.STRING, string_index, len(stripped_bytes)]
        if not self._counts[request_index]:
            return NO_SUBSTRING_MATCHES
        doc_ixs = self._first_pass.get_containing_doc_ixs(string_index)[:limit]
        rows = range(self._hit_offsets[request_index], self._hit_offsets[request_index + 1])
        whole_word = bool(self._first_pass.patterns.spec.is_whole_word[string_index])
        occurrences = self._locate_string(
            stripped_bytes, [row for row in rows if self._fetched_hits.item(row, DOC_IX) in doc_ixs], anchor, whole_word
        )
        if len(doc_ixs) == limit:  # An index stops searching at `limit`, so the count is a lower bound.
            return SubstringMatches(limit, doc_ixs, False, occurrences)
        return SubstringMatches(self._counts[request_index], doc_ixs, True, occurrences)

    def _locate_string(
        self, stripped_bytes: bytes, rows: list[int], anchor: int = 0, whole_word: bool = False
    ) -> list[Occurrence]:
        """Return one occurrence of `stripped_bytes` per document in the windows of `rows`.

        Each occurrence refers to the token that contains byte `anchor` of the string.
        """
        tokenizer, tokens = self.tokenizer, self._tokens
        by_document: dict[int, Occurrence] = {}
        for row in rows:
            window_start, doc_ix = self._fetched_hits.item(row, WINDOW_START), self._fetched_hits.item(row, DOC_IX)
            ids = tokens[window_start : self._fetched_hits.item(row, WINDOW_END)]
            if (
                doc_ix not in by_document
                and (start := _find_string(tokenizer.decode_bytes(ids), stripped_bytes, whole_word)) >= 0
            ):
                byte_offsets = tokenizer.get_byte_offsets(ids)
                token = int(byte_offsets.searchsorted(start + anchor, "right")) - 1
                by_document[doc_ix] = Occurrence(row, window_start + token, byte_offsets.item(token) - start)
        return sorted(
            by_document.values(), key=lambda occurrence: self._get_sort_key((occurrence.shard, occurrence.rank))
        )


def _find_string(text: bytes, string: bytes, whole_word: bool) -> int:
    """Return the offset of the first occurrence of `string` in `text`, optionally as a whole word, or -1."""
    start = text.find(string)
    while whole_word and start >= 0:
        data, starts = np.frombuffer(bytearray(text), np.uint8), np.array([start])
        if mark_whole_words(data, np.array([[0, len(text)]]), starts, starts + len(string))[0]:
            break
        start = text.find(string, start + 1)
    return start


@kernel
def _search_windows(
    tokens: np.ndarray, fetched_hits: np.ndarray, rows: np.ndarray, ids: np.ndarray, ngrams: np.ndarray
) -> np.ndarray:
    """Return int64[h, 3] rows of (row, token position, n-gram index) for each hit in the windows of `rows`.

    tokens: uint16 or uint32[t]; the fetched tokens.
    fetched_hits: int64[f, 8] with the columns of `second_pass`. `rows` indexes it.
    ngrams: int64[n, 2]; [start, end) ranges in the query tokens `ids`.
    """
    is_first_token, matches = np.zeros(_FIRST_TOKEN_TABLE_SIZE, np.bool_), [(0, 0, 0)][:0]
    for start, _ in ngrams:
        is_first_token[ids[start] % _FIRST_TOKEN_TABLE_SIZE] = True
    for row in rows:
        for position in range(fetched_hits[row, WINDOW_START], fetched_hits[row, WINDOW_END]):
            for ngram_index in range(len(ngrams) if is_first_token[tokens[position] % _FIRST_TOKEN_TABLE_SIZE] else 0):
                start, size, matched_length = ngrams[ngram_index, 0], ngrams[ngram_index, 1] - ngrams[ngram_index, 0], 0
                while (
                    matched_length < min(size, fetched_hits[row, WINDOW_END] - position)
                    and tokens[position + matched_length] == ids[start + matched_length]
                ):
                    matched_length += 1
                if matched_length == size:
                    matches.append((row, position, ngram_index))
    hits = np.empty((len(matches), 3), np.int64)
    for hit_index, hit in enumerate(matches):
        hits[hit_index, 0], hits[hit_index, 1], hits[hit_index, 2] = hit
    return hits


@kernel
def _gather_windows(tokens: np.ndarray, fetched_hits: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the fields of `Windows` for `hits`.

    tokens: uint16 or uint32[t]; the fetched tokens.
    fetched_hits: int64[f, 8] with the columns of `second_pass`.
    hits: int64[h, 4] with the columns SHARD, RANK, LEFT_TOKENS and RIGHT_TOKENS.
    """
    doc_ixs, left_context_lengths, starts, lengths = np.empty((4, len(hits)), np.int64)
    window_offsets = np.zeros(len(hits) + 1, np.int64)
    for hit_index, hit in enumerate(hits):
        row, position = fetched_hits[hit[SHARD]], hit[RANK]
        doc_ixs[hit_index] = row[DOC_IX]
        starts[hit_index] = position - row[DOC_START]
        lengths[hit_index] = row[DOC_LENGTH]
        left_context_lengths[hit_index] = min(hit[LEFT_TOKENS], position - row[WINDOW_START])
        right_length = min(hit[RIGHT_TOKENS], row[WINDOW_END] - position)
        window_offsets[hit_index + 1] = window_offsets[hit_index] + left_context_lengths[hit_index] + right_length
    ids = np.empty(window_offsets[-1], np.uint32)
    for hit_index, hit in enumerate(hits):
        window = ids[window_offsets[hit_index] : window_offsets[hit_index + 1]]
        source = tokens[hit[RANK] - left_context_lengths[hit_index] :]
        for token in range(len(window)):
            window[token] = source[token]
    return doc_ixs, ids, window_offsets, left_context_lengths, starts, lengths
