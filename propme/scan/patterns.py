"""The patterns that the first pass searches for, and the sketches of their hits.

A generation's spans are known only after the whole corpus is scanned, but their hits are needed too. The pass
therefore sketches the n-grams that would be spans if the corpus ended at the current position, and drops an n-gram
when a longer match supersedes it. Match lengths never decrease, so each n-gram that remains at the end has been
counted since its first occurrence.
"""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.errors import PropMeError
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.jit import kernel
from propme.scan import scratch_files
from propme.scan.hit_sketch import FIRST_HITS_SALT, HitSketch, SamplingParams
from propme.scan.ngram_matcher import MAX_NGRAM_LENGTH, NgramMatcher, Ngrams
from propme.scan.query_index import QueryIndex
from propme.scan.string_matcher import StringMatcher
from propme.text.tokenizer import load_tokenizer
from propme.tracing.leaks.sources import HITS_PER_PROBE
from propme.tracing.spans import MIN_MIXED_SPAN_TOKENS, find_maximal_matches, truncate_to_words

# Short n-grams are the matches below the minimum span length, the probes for other copies of a leak, and the terms.
# They are frequent, and the tracer needs neither exact counts nor a uniform sample of them. So one is *saturated*, and
# no longer searched for, once its count exceeds `max_hits`.
SHORT_NGRAM_SAMPLING = SamplingParams(HITS_PER_PROBE, FIRST_HITS_SALT)
SPEC_FILE, TOKENIZER_FILE = "patterns.zst", "tokenizer.json"
_SHARED_LENGTHS_FILE = "lengths.zst"


class PatternSpec(NamedTuple):
    """The serialized search patterns of a round, apart from the query index."""

    tokenizer_name: str
    word_limits: np.ndarray  # Concatenated over all texts. Empty unless spans are aligned to words.
    probes: np.ndarray  # One (position, length) row per probe.
    terms: np.ndarray  # Likewise for each term whose documents the tracer may count.
    strings: list[bytes]
    is_whole_word: np.ndarray  # For each string, whether only its occurrences as a whole word count.
    span_sampling: SamplingParams
    string_sampling: SamplingParams


class NgramKeys(NamedTuple):
    """The sorted keys of all n-grams that the tracer could select at the current match lengths."""

    spans: np.ndarray
    short: np.ndarray

    def subtract(self, other: "NgramKeys") -> "NgramKeys":
        return NgramKeys(subtract_sorted(self.spans, other.spans), subtract_sorted(self.short, other.short))


class HitSketches(NamedTuple):
    """One `HitSketch` for each kind of pattern."""

    spans: HitSketch
    short: HitSketch
    strings: HitSketch  # Keyed by string index, with at most one hit per string and document.

    @classmethod
    def empty(cls) -> "HitSketches":
        return cls(HitSketch.empty(), HitSketch.empty(), HitSketch.empty())


class CorpusStats(NamedTuple):
    """Statistics of a range of chunks that do not depend on the patterns."""

    document_counts: list[int]  # One per chunk.
    token_counts: np.ndarray
    has_turns: bool
    diagnostics: ReadDiagnostics

    @property
    def token_count(self) -> int:
        """The token count as an index reports it, with one separator per document."""
        return int(self.token_counts.sum()) + sum(self.document_counts)


class PatternSet:
    """The patterns of one round, loaded from `directory`. It is immutable, so forked workers share it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.spec = scratch_files.load_value(directory / SPEC_FILE, PatternSpec)
        self.tokenizer = load_tokenizer(directory / TOKENIZER_FILE, self.spec.tokenizer_name)
        self.query_index = QueryIndex(directory, self.tokenizer)
        self.string_matcher = StringMatcher(self.spec.strings, self.spec.is_whole_word, self.tokenizer)
        fixed_ngrams = np.concatenate([self.spec.probes, self.spec.terms])
        self._fixed_keys = sort_unique(self.query_index.compute_keys(*fixed_ngrams.T))

    def update_match_lengths(self, match_lengths: np.ndarray, sketches: HitSketches) -> None:
        """Update `match_lengths` in place from `sketches`. Every match is contained in a sketched n-gram."""
        keys = np.concatenate([sketches.spans.keys, sketches.short.keys])
        self.query_index.update_match_lengths(match_lengths, self.query_index.to_suffix_matches(keys))

    def compute_match_lengths(self, sketches: HitSketches) -> np.ndarray:
        """Return the longest match length at each query position, according to `sketches`."""
        match_lengths = np.zeros(len(self.query_index.ids), np.int32)
        self.update_match_lengths(match_lengths, sketches)
        return match_lengths

    def load_shared_lengths(self) -> np.ndarray:
        """Return the longest match length at each query position that any worker has reported.

        The file is only an optimization, so concurrent writes and corruption by a power failure are harmless.
        """
        try:
            return scratch_files.load_value(self.directory / _SHARED_LENGTHS_FILE, np.ndarray)
        except PropMeError:
            return np.zeros(len(self.query_index.ids), np.int32)

    def sync_match_lengths(self, match_lengths: np.ndarray) -> None:
        """Update `match_lengths` in place with the other workers' values, and save the result for them."""
        np.maximum(match_lengths, self.load_shared_lengths(), out=match_lengths)
        scratch_files.save_value(self.directory / _SHARED_LENGTHS_FILE, match_lengths)

    def compute_keys(self, match_lengths: np.ndarray) -> NgramKeys:
        """Return the keys of the n-grams that must be counted, given `match_lengths`."""
        ends, limits = np.arange(len(match_lengths)) + match_lengths, self.spec.word_limits
        starts, stops = find_maximal_matches(ends).T
        keys, separator = self.query_index.compute_keys(starts, stops - starts), self.query_index.ids[0]
        is_whole = (self.query_index.ids[starts - 1] == separator) & (self.query_index.ids[stops] == separator)
        is_short = stops - starts < MIN_MIXED_SPAN_TOKENS
        spans = keys[is_whole | ~is_short]
        if limits.size:
            starts, stops = find_maximal_matches(truncate_to_words(ends, limits)).T
            spans = np.concatenate([spans, self.query_index.compute_keys(starts, stops - starts)])
        return NgramKeys(sort_unique(spans), sort_unique(np.concatenate([keys[is_short], self._fixed_keys])))

    def build_matcher(self, match_lengths: np.ndarray, keys: NgramKeys) -> tuple[NgramMatcher, NgramKeys]:
        """Return a matcher, and the subset of `keys` that it counts. It indexes the spans first.

        Its triggers are the n-grams longer than `MAX_NGRAM_LENGTH`, and the shortest n-grams that have not occurred
        yet. Every match that exceeds `match_lengths` contains one of the latter.
        """
        is_counted = self.query_index.decode_keys(keys.spans)[1] <= MAX_NGRAM_LENGTH
        counted_keys = keys._replace(spans=keys.spans[is_counted])
        long_positions, long_lengths = self.query_index.decode_keys(keys.spans[~is_counted])
        extendable_positions = np.flatnonzero(
            (match_lengths[1:] >= match_lengths[:-1]) & (match_lengths < self.query_index.max_match_lengths)[:-1]
        ).astype(np.int32)
        triggers = Ngrams(
            np.concatenate([extendable_positions, long_positions]),
            np.concatenate([match_lengths[extendable_positions] + 1, long_lengths]),
        )
        counted_ngrams = Ngrams(*self.query_index.decode_keys(np.concatenate(counted_keys)))
        return NgramMatcher(self.query_index.ids, counted_ngrams, triggers), counted_keys

    def merge_sketches(self, left: HitSketches, right: HitSketches, keys: NgramKeys) -> HitSketches:
        """Merge the sketches of two adjacent corpus ranges, retaining `keys` and all strings."""
        return HitSketches(
            left.spans.merge(right.spans, keys.spans, self.spec.span_sampling),
            left.short.merge(right.short, keys.short, SHORT_NGRAM_SAMPLING),
            left.strings.merge(right.strings, np.arange(len(self.spec.strings)), self.spec.string_sampling),
        )


def get_saturated_keys(short_sketch: HitSketch) -> np.ndarray:
    """Return the keys of the short n-grams that have more hits than the sketch retains."""
    return short_sketch.keys[short_sketch.counts > SHORT_NGRAM_SAMPLING.max_hits]


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Sort `keys` in place and return its unique values."""
    keys.sort()
    return keys[np.diff(keys, prepend=-1) != 0]


@kernel
def subtract_sorted(keys: np.ndarray, excluded_keys: np.ndarray) -> np.ndarray:
    """Return the elements of `keys` that are not in `excluded_keys`. Both are ascending int64 arrays."""
    remaining_keys, count, cursor = np.empty(len(keys), np.int64), 0, 0
    for key in keys:
        while cursor < len(excluded_keys) and excluded_keys[cursor] < key:
            cursor += 1
        remaining_keys[count] = key
        count += cursor == len(excluded_keys) or excluded_keys[cursor] != key
    return remaining_keys[:count]


load_pattern_set = lru_cache(maxsize=1)(PatternSet)  # Cached per process; forked workers inherit the cache.
