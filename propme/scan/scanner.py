"""The first pass within one worker, from token blocks to hit sketches.

Most hits belong to n-grams that are already known, which `NgramMatcher` counts. The corpus is searched in the query
index only at trigger positions. Each such search returns a *suffix match*, which may increase a match length.
"""

import numpy as np

from propme.runtime.jit import kernel
from propme.scan.corpus import TokenBlock
from propme.scan.hit_sketch import CHUNK, DOCUMENT, OFFSET, HitSketch, SamplingParams
from propme.scan.patterns import (
    SHORT_NGRAM_SAMPLING,
    HitSketches,
    NgramKeys,
    PatternSet,
    get_saturated_keys,
    sort_unique,
    subtract_sorted,
)

_MIN_BUFFER_CAPACITY = 1 << 16
_BUFFER_ROWS_PER_QUERY_TOKEN = 2  # A larger buffer uses more memory; a smaller one is flushed more often.
_SUFFIX_MATCH_WEIGHT = 2  # A suffix match counts as this many hits, since it may mean that the matcher is stale.


class _HitBuffer:
    """A buffer of rows, each with its location in the corpus."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._locations: list[np.ndarray] = []
        self.count = 0

    @property
    def has_blocks(self) -> bool:
        """Whether any block was added, even one with no rows."""
        return bool(self._rows)

    def add(self, rows: np.ndarray, starts: np.ndarray, chunk_index: int, block: TokenBlock) -> None:
        self._rows.append(rows)
        self._locations.append(_locate_positions(starts, chunk_index, block.doc_indices, block.doc_offsets))
        self.count += len(rows)

    def drain(self) -> tuple[np.ndarray, np.ndarray]:
        rows, locations = np.concatenate(self._rows), np.concatenate(self._locations)
        self._rows, self._locations, self.count = [], [], 0
        return rows, locations


class Scanner:
    """Scans blocks in corpus order. Results are buffered, since each flush takes a pass over all query tokens."""

    def __init__(self, patterns: PatternSet, saturated_keys: np.ndarray) -> None:
        """Create a scanner. `saturated_keys` are the short n-grams that have enough hits in earlier chunks."""
        self._patterns, self._saturated_keys = patterns, saturated_keys
        self._match_lengths = patterns.load_shared_lengths()
        self._sketches, self._string_sketch = HitSketches.empty(), HitSketch.empty()
        self._buffer_capacity = max(_BUFFER_ROWS_PER_QUERY_TOKEN * len(self._match_lengths), _MIN_BUFFER_CAPACITY)
        self._hits, self._suffix_matches = _HitBuffer(), _HitBuffer()
        self._rebuild_matcher(patterns.compute_keys(self._match_lengths))

    def scan_block(self, chunk_index: int, block: TokenBlock) -> None:
        if self._hits.count + _SUFFIX_MATCH_WEIGHT * self._suffix_matches.count >= self._buffer_capacity:
            self._rebuild_matcher(self._flush_buffers())
        matches = self._matcher.find_matches(block.ids, block.doc_offsets)
        self._hits.add(matches.ngram_indices, matches.hit_positions, chunk_index, block)
        self._suffix_matches.add(*self._find_suffix_matches(block, matches.trigger_positions), chunk_index, block)
        self._scan_strings(chunk_index, block)

    def finish(self) -> HitSketches:
        if self._hits.has_blocks:
            self._flush_buffers()
        return self._sketches._replace(strings=self._string_sketch)

    def _drop_saturated_keys(self, keys: NgramKeys) -> NgramKeys:
        return keys._replace(short=subtract_sorted(keys.short, self._saturated_keys))

    def _rebuild_matcher(self, keys: NgramKeys) -> None:
        self._matcher, self._counted_keys = self._patterns.build_matcher(
            self._match_lengths, self._drop_saturated_keys(keys)
        )

    def _find_suffix_matches(self, block: TokenBlock, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the suffix matches at and before the trigger positions `starts`, and their sorted positions.

        A trigger lies anywhere inside a new match, so the match's start is found by exponential search backwards.
        """
        query_index, is_searched = self._patterns.query_index, np.zeros(len(block.ids), np.bool_)
        search = query_index.engine.build_nearest_suffix_search(block.ids, block.doc_offsets)
        all_starts, all_suffix_matches, step = [starts], [search(starts)], 1
        is_searched[starts] = True
        while True:
            longer_starts = starts[query_index.is_longer_match(all_suffix_matches[-1], self._match_lengths)]
            if not len(starts := _collect_preceding_positions(longer_starts, step, is_searched)):
                break
            all_starts.append(starts)
            all_suffix_matches.append(search(starts))
            step *= 2
        starts = np.concatenate(all_starts)
        order = starts.argsort(kind="stable")
        return np.concatenate(all_suffix_matches).take(order, axis=0), starts[order]

    def _scan_strings(self, chunk_index: int, block: TokenBlock) -> None:
        string_indices, documents, offsets = self._patterns.string_matcher.find_matches(block).T
        if len(string_indices):
            keys, key_indices, counts = np.unique(string_indices, return_inverse=True, return_counts=True)
            is_first = (np.diff(string_indices, prepend=-1) != 0) | (np.diff(documents, prepend=-1) != 0)
            chunk_indices = np.full(len(string_indices), chunk_index)
            hits = np.stack([chunk_indices, block.doc_indices[documents], offsets], axis=1).astype(np.int32)
            sampling, all_keys = self._patterns.spec.string_sampling, np.union1d(self._string_sketch.keys, keys)
            block_sketch = HitSketch.from_hits(keys, key_indices[is_first].astype(np.int32), hits[is_first], sampling)
            self._string_sketch = self._string_sketch.merge(block_sketch._replace(counts=counts), all_keys, sampling)

    def _sketch_buffered_hits(self) -> HitSketches:
        """Drain the hit buffer into sketches. The matcher indexes the spans before the short n-grams."""
        (spans, short), (ngram_indices, hits) = self._counted_keys, self._hits.drain()
        span_sketch = HitSketch.from_hits(spans, ngram_indices, hits, self._patterns.spec.span_sampling)
        return HitSketches(
            span_sketch,
            HitSketch.from_hits(short, ngram_indices - len(spans), hits, SHORT_NGRAM_SAMPLING),
            HitSketch.empty(),
        )

    def _flush_buffers(self) -> NgramKeys:
        """Update the match lengths, merge both buffers into the sketches, and return the new keys.

        The matcher has counted every hit of its keys. Any other key is new or longer than `MAX_NGRAM_LENGTH`, so each
        of its hits is a suffix match.
        """
        del self._matcher  # The matcher is stale; free its memory before the merge.
        patterns = self._patterns
        matcher_sketches = self._sketch_buffered_hits()
        suffix_matches, locations = self._suffix_matches.drain()
        patterns.query_index.update_match_lengths(self._match_lengths, suffix_matches)
        patterns.sync_match_lengths(self._match_lengths)
        keys = patterns.compute_keys(self._match_lengths)

        def build_sketch(keys: np.ndarray, sampling: SamplingParams) -> HitSketch:
            key_indices, rows = patterns.query_index.find_hits(suffix_matches, keys)
            return HitSketch.from_hits(keys, key_indices, locations.take(rows, axis=0), sampling)

        spans, short = self._drop_saturated_keys(keys).subtract(self._counted_keys)
        suffix_sketches = HitSketches(
            build_sketch(spans, patterns.spec.span_sampling),
            build_sketch(short, SHORT_NGRAM_SAMPLING),
            HitSketch.empty(),
        )
        self._sketches = patterns.merge_sketches(
            self._sketches, patterns.merge_sketches(matcher_sketches, suffix_sketches, keys), keys
        )
        self._saturated_keys = sort_unique(
            np.concatenate([self._saturated_keys, get_saturated_keys(self._sketches.short)])
        )
        return keys


@kernel
def _collect_preceding_positions(positions: np.ndarray, step: int, is_searched: np.ndarray) -> np.ndarray:
    """Return up to `step` positions before each of `positions`, stopping at one that is already searched.

    positions: int64[n], ascending.
    is_searched: bool[t] for the block's tokens; set in place for the returned positions.
    """
    preceding, count = np.empty(min(len(positions) * step, len(is_searched)), np.int64), 0
    for position in positions:
        first = position
        while first > max(position - step, 0) and not is_searched[first - 1]:
            first -= 1
        for other in range(first, position):
            preceding[count], is_searched[other] = other, True
            count += 1
    return preceding[:count]


@kernel
def _locate_positions(
    starts: np.ndarray, chunk_index: int, doc_indices: np.ndarray, doc_offsets: np.ndarray
) -> np.ndarray:
    """Return the int32[n, 3] hits (CHUNK, DOCUMENT, OFFSET) for the block positions `starts`.

    starts: int64[n]; nearly sorted, since the document is found by linear search from the previous one.
    doc_indices, doc_offsets: the fields of the `TokenBlock`.
    """
    hits, document = np.empty((len(starts), 3), np.int32), 0
    for row, start in enumerate(starts):
        while start >= doc_offsets[document + 1]:
            document += 1
        while start < doc_offsets[document]:
            document -= 1
        hits[row, CHUNK] = chunk_index
        hits[row, DOCUMENT] = doc_indices[document]
        hits[row, OFFSET] = start - doc_offsets[document]
    return hits
