"""The tracer's interface to a corpus: hits of token n-grams, and the document windows around them.

This is the only tracing step that accesses the corpus; span selection and scoring use only its results. `IndexLookup`
implements `Lookup` for an index, and `propme.scan` implements it for a scan.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.corpus.labels import get_record_spans
from propme.corpus.turns import TurnSpan
from propme.errors import PropMeError
from propme.formats.results import Label
from propme.index import Index
from propme.index.search.decoding import WindowDecoder
from propme.index.search.engine import (
    LEFT_TOKENS,
    RANK,
    RIGHT_TOKENS,
    SHARD,
    Windows,
    count_hits,
    count_span_hits,
    locate_hit,
    locate_hits,
)
from propme.index.search.query import Query, build_queries
from propme.index.search.substring import SubstringMatches
from propme.index.unigrams import load_token_probabilities
from propme.runtime.array_types import Int64Array, Int64Matrix, Int64Tensor
from propme.runtime.jit import kernel
from propme.runtime.offsets import compute_offsets
from propme.text.tokenizer import Tokenizer
from propme.tracing.spans import scale_log_probabilities

HITS_PER_SEED = 8  # A seed is an exact match; at most this many of its hits are extended into longer copies.
_TOKENS_PER_BATCH = 1 << 20


class HitSample(NamedTuple):
    """A sample of the hits of several n-grams."""

    counts: np.ndarray  # Total hit count of each n-gram, including the hits that were not sampled.
    hits: np.ndarray  # One (SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS) row per sampled hit, with no context.
    ngram_indices: np.ndarray  # For each sampled hit, the index of its n-gram.


class RandomSeeds(NamedTuple):
    """The seed of each text's random generator, which samples the hits of that text's n-grams in order."""

    seeds: list[str]
    text_indices: np.ndarray  # The index in `seeds` for each n-gram.


class Lookup(ABC):
    """The corpus queries that the tracer needs.

    An n-gram is a (start, end) row of token positions in `ids`. `ids` concatenates one text of each generation in a
    batch, so that one call serves them all. A hit's SHARD and RANK are valid only for the lookup that returned it.
    """

    def __init__(self, tokenizer: Tokenizer, log_probabilities: np.ndarray, has_turns: bool) -> None:
        self.tokenizer, self.log_probabilities, self.has_turns = tokenizer, log_probabilities, has_turns
        self.decoder = WindowDecoder(tokenizer)

    @abstractmethod
    def build_query(self, ids: np.ndarray) -> Query:
        """Return the query for `ids`, with the longest corpus match from each position."""

    def build_queries(self, token_ids: Sequence[np.ndarray]) -> list[Query]:
        """Return `build_query` of each of `token_ids`, which is not empty."""
        return [self.build_query(ids) for ids in token_ids]

    @abstractmethod
    def find_copies(self, query: Query, limit: int) -> SubstringMatches:
        """Return up to `limit` documents that contain the whole generation in `query`."""

    @abstractmethod
    def find_substring(self, text: str, limit: int, whole_word: bool = False) -> SubstringMatches:
        """Return up to `limit` documents that contain `text`, which need not be a whole generation.

        With `whole_word`, an occurrence counts only if it passes `mark_whole_words`.
        """

    @abstractmethod
    def count_occurrences(self, ids: np.ndarray) -> int:
        """Return the number of corpus occurrences of `ids`, the tokens of a whole generation."""

    @abstractmethod
    def count_documents(self, ids: np.ndarray, terms: np.ndarray, max_hits: int) -> np.ndarray:
        """Return the number of documents that contain each n-gram in `terms`, a result of `select_terms`.

        The count is `max_hits` + 1 for a term with more than `max_hits` hits.
        """

    @abstractmethod
    def sample_random(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int, seeds: RandomSeeds) -> HitSample:
        """Randomly sample up to `max_hits` hits of each of `ngrams`, and keep the first in each document."""

    @abstractmethod
    def sample_strided(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        """Return up to `max_hits` evenly spaced hits of each of `ngrams`."""

    def sample_similar(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        """Sample like `sample_strided`, but optionally omit hits whose context is not similar to `ids`."""
        return self.sample_strided(ids, ngrams, max_hits)

    @abstractmethod
    def get_windows(self, hits: np.ndarray) -> Windows:
        """Return the token window around each of `hits`, clipped to its document."""

    @abstractmethod
    def get_labels(self, doc_ix: int) -> tuple[Label, str]:
        """Return the id and the source of document `doc_ix`."""

    @abstractmethod
    def get_document(self, doc_ix: int) -> tuple[np.ndarray, list[TurnSpan]]:
        """Return the tokens and turns of document `doc_ix`.

        The result may be empty if the document has no turns and is much longer than the generation.
        """

    def iter_windows(self, hits: np.ndarray) -> Iterator[tuple[slice, Windows]]:
        """Yield (row slice of `hits`, windows) in batches of about `_TOKENS_PER_BATCH` tokens."""
        batch_size = _TOKENS_PER_BATCH // _compute_max_window_length(hits) + 1
        for first in range(0, len(hits), batch_size):
            rows = slice(first, first + batch_size)
            yield rows, self.get_windows(hits[rows])

    def _deduplicate_by_document(self, sample: HitSample) -> HitSample:
        is_first = _mark_first_hit_per_document(sample.ngram_indices, self.get_windows(sample.hits).doc_ixs)
        return HitSample(sample.counts, sample.hits[is_first], sample.ngram_indices[is_first])


class IndexLookup(Lookup):
    """A lookup backed by a suffix array index."""

    def __init__(self, index: Index, unigram_path: Path | None = None) -> None:
        log_probabilities = scale_log_probabilities(load_token_probabilities(index, unigram_path))
        super().__init__(index.tokenizer, log_probabilities, index.has_turns)
        self.index = index
        self._get_cached_labels = lru_cache(maxsize=1 << 15)(lambda doc_ix: index.describe_document(doc_ix)[1:])

    def build_query(self, ids: np.ndarray) -> Query:
        return self.index.build_query(ids)

    def build_queries(self, token_ids: Sequence[np.ndarray]) -> list[Query]:
        ids, text_offsets = np.concatenate(token_ids), compute_offsets(token_ids)
        return build_queries(ids, text_offsets, self.index.find_match_ends(ids, text_offsets), self.tokenizer)

    def find_copies(self, query: Query, limit: int) -> SubstringMatches:
        return self.index.find_substring(query, limit)

    def find_substring(self, text: str, limit: int, whole_word: bool = False) -> SubstringMatches:
        return self.index.find_substring(self.build_query(self.tokenizer.encode_fast(text)), limit, whole_word)

    def count_occurrences(self, ids: np.ndarray) -> int:
        return self.index.count(ids)

    def count_documents(self, ids: np.ndarray, terms: np.ndarray, max_hits: int) -> np.ndarray:
        ranges = self.index.engine.find_ranges(ids, terms)
        is_frequent = count_hits(ranges) > max_hits
        sample = self._deduplicate_by_document(HitSample(*_sample_strided(ranges[~is_frequent], max_hits)))
        counts = np.full(len(terms), max_hits + 1)
        counts[~is_frequent] = np.bincount(sample.ngram_indices, minlength=len(sample.counts))
        return counts

    def sample_random(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int, seeds: RandomSeeds) -> HitSample:
        ranges = self.index.engine.find_ranges(ids, ngrams)
        counts = count_hits(ranges)
        if not counts.all():
            raise PropMeError("the index is corrupt: its suffix array is not sorted; run verify_index.py --full")
        get_generator = cache(lambda text_index: random.Random(seeds.seeds[text_index]))
        hit_indices: list[int] = []
        for count, text_index in zip(counts.tolist(), seeds.text_indices.tolist(), strict=True):
            hit_indices += (
                get_generator(text_index).sample(range(count), max_hits) if count > max_hits else range(count)
            )
        ngram_indices = np.arange(len(counts)).repeat(np.minimum(counts, max_hits))
        hits = locate_hits(ranges, ngram_indices, np.array(hit_indices, np.int64))
        return self._deduplicate_by_document(HitSample(counts, hits, ngram_indices))

    def sample_strided(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return HitSample(*_sample_strided(self.index.engine.find_ranges(ids, ngrams), max_hits))

    def get_windows(self, hits: np.ndarray) -> Windows:
        return self.index.engine.read_windows(hits)

    def get_labels(self, doc_ix: int) -> tuple[Label, str]:
        return self._get_cached_labels(doc_ix)

    def get_document(self, doc_ix: int) -> tuple[np.ndarray, list[TurnSpan]]:
        return self.index.document(doc_ix).ids, get_record_spans(self.index.get_metadata_line(doc_ix))


@kernel
def _compute_max_window_length(hits: Int64Matrix) -> int:
    """Return the maximum of LEFT_TOKENS + RIGHT_TOKENS over `hits` (int64[n, 4]), and at least 1."""
    max_length = 1
    for row in range(len(hits)):
        max_length = max(max_length, hits[row, LEFT_TOKENS] + hits[row, RIGHT_TOKENS])
    return max_length


@kernel
def _mark_first_hit_per_document(ngram_indices: Int64Array, doc_ixs: Int64Array) -> np.ndarray:
    """Return bool[n]: whether each hit is the first of its n-gram in its document.

    ngram_indices: int64[n] n-gram of each hit; the hits of one n-gram are contiguous.
    doc_ixs: int64[n] document of each hit.
    """
    is_first = np.ones(len(ngram_indices), np.bool_)
    for hit in range(len(ngram_indices)):
        previous_hit = hit - 1
        while previous_hit >= 0 and ngram_indices[previous_hit] == ngram_indices[hit] and is_first[hit]:
            is_first[hit] = doc_ixs[previous_hit] != doc_ixs[hit]
            previous_hit -= 1
    return is_first


@kernel
def _sample_strided(ranges: Int64Tensor, max_hits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of a `HitSample` with up to `max_hits` evenly spaced hits per n-gram.

    ranges: int64[n-grams, shards, 2] half-open suffix array rank ranges.
    """
    counts, sample_size = np.empty(len(ranges), np.int64), 0
    for ngram_index in range(len(ranges)):
        counts[ngram_index] = count_span_hits(ranges, ngram_index)
        sample_size += min(counts[ngram_index], max_hits)
    hits, ngram_indices, row = np.zeros((sample_size, 4), np.int64), np.empty(sample_size, np.int64), 0
    for ngram_index in range(len(ranges)):
        sampled_count = min(counts[ngram_index], max_hits)
        for step in range(sampled_count):
            hit_index = step * counts[ngram_index] // sampled_count
            hits[row, SHARD], hits[row, RANK] = locate_hit(ranges, ngram_index, hit_index)
            ngram_indices[row], row = ngram_index, row + 1
    return counts, hits, ngram_indices
