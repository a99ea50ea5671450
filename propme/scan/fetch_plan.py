"""Conversion of the tracer's lookup requests into the hits whose windows the second pass fetches."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.config.tracing import TraceSettings
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.hit_sketch import CHUNK, DOCUMENT, OFFSET, HitSketch
from propme.scan.patterns import SHORT_NGRAM_SAMPLING
from propme.scan.query_plan import RequestKind, RequestRecorder, ScanGeneration
from propme.tracing.leaks.similarity import PASSAGE_FILTER_TOKENS
from propme.tracing.lookup import HITS_PER_SEED
from propme.tracing.recall.span_sources import compute_window_context
from propme.tracing.spans import MIN_MIXED_SPAN_TOKENS

_CONTEXT_TOKENS = 160  # Fetched around a string hit. The context of a leak has at most this many bytes.
_ESTIMATED_SIMILAR_FRACTION = 0.25  # Of the hits that get a similarity check, the fraction expected to pass.

# A request for the hits of the n-gram at query position `start` with `length` tokens. For a string, `start` is the
# string index. `generation` is an index into the batch, `max_hits` limits the hits to fetch, and `count` receives the
# occurrence count.
_REQUEST_FIELDS = "generation kind text_start start length max_hits"
REQUEST_DTYPE = np.dtype([*((name, np.int32) for name in _REQUEST_FIELDS.split()), ("count", np.int64)])
# A hit to fetch with `context_tokens` on each side, or with its whole document if that has at most `max_whole_tokens`.
# If `seed` is nonzero, the hit is retained only if its context is similar to that of query position `seed`, in the text
# [`text_start`, `text_end`).
_PLANNED_HIT_FIELDS = "batch request chunk document offset context_tokens max_whole_tokens text_start seed text_end"
PLANNED_HIT_DTYPE = np.dtype([(name, np.int32) for name in _PLANNED_HIT_FIELDS.split()])


class FetchPlan(NamedTuple):
    """The requests of a batch of generations, and the hits to fetch for them."""

    requests: np.ndarray  # Sorted by generation.
    planned_hits: np.ndarray
    estimated_tokens: int  # The total size of the windows.


class FetchPlanner:
    """Selects the hits that the second pass fetches, from the sketches of the first pass."""

    def __init__(self, first_pass: FirstPassResult, settings: TraceSettings) -> None:
        self._patterns, self._sketches, self._settings = first_pass.patterns, first_pass.sketches, settings
        self._recorder = RequestRecorder(first_pass, settings)
        self._probe_starts = first_pass.patterns.spec.probes[:, 0].copy()

    def plan_batch(self, generations: Sequence[ScanGeneration], batch_index: int) -> FetchPlan:
        """Return the fetch plan for `generations`, with each hit tagged with `batch_index`."""
        query_index, sketches = self._patterns.query_index, self._sketches
        requests = self._build_requests(generations)
        is_string, is_probe = requests["kind"] == RequestKind.STRING, requests["kind"] == RequestKind.PROBE
        keys = requests["start"].astype(np.int64)
        keys[~is_string] = query_index.compute_keys(requests["start"][~is_string], requests["length"][~is_string])
        # Above this, a short n-gram's count depends on the worker scheduling.
        saturation_count = SHORT_NGRAM_SAMPLING.max_hits + 1
        has_span_length = requests["length"] >= MIN_MIXED_SPAN_TOKENS
        is_span = ~is_string & ~is_probe & (has_span_length | (requests["kind"] == RequestKind.RANDOM))
        span_hits = _select_hits(requests, is_span, keys, sketches.spans)
        short_hits = _select_hits(requests, ~is_string & ~is_probe & ~is_span, keys, sketches.short, saturation_count)
        probe_hits = _select_hits(requests, is_probe, keys, sketches.short, saturation_count)
        string_hits = _select_hits(requests, is_string, keys, sketches.strings)
        planned_hits = np.concatenate([span_hits, short_hits, _drop_isolated_hits(probe_hits, requests), string_hits])

        hit_requests = requests[planned_hits["request"]]
        token_counts = [max(len(query_index.get_text_ids(n)) for n in item.text_indices) for item in generations]
        prompt_bytes = np.array([len((item.generation.prompt or "").encode()) for item in generations], np.int64)
        # The widest window is that of a span, or the slightly wider one of a leak candidate.
        context_tokens = np.array([compute_window_context(size)[1] for size in token_counts], np.int64)
        context_tokens += PASSAGE_FILTER_TOKENS
        string_context_tokens = (hit_requests["length"] + _CONTEXT_TOKENS) * is_string[planned_hits["request"]]
        planned_hits["batch"] = batch_index
        planned_hits["context_tokens"] = context_tokens[hit_requests["generation"]] + string_context_tokens
        # A longer document cannot be a record that the generation reproduces or completes.
        max_whole_tokens = 2 * context_tokens + 2 * PASSAGE_FILTER_TOKENS + prompt_bytes
        planned_hits["max_whole_tokens"] = max_whole_tokens[hit_requests["generation"]]
        needs_similarity_check = np.isin(hit_requests["kind"], (RequestKind.SIMILAR, RequestKind.PROBE))
        planned_hits["text_start"] = hit_requests["text_start"]
        planned_hits["seed"] = hit_requests["start"] * needs_similarity_check
        planned_hits["text_end"] = (
            query_index.text_starts[query_index.text_starts.searchsorted(hit_requests["text_start"], "right")] - 1
        )

        _, first_rows = np.unique(_compute_group_ids(planned_hits, requests), return_index=True)
        retained_fractions = np.where(needs_similarity_check[first_rows], _ESTIMATED_SIMILAR_FRACTION, 1)
        window_sizes = 2 * planned_hits["context_tokens"][first_rows] * retained_fractions
        return FetchPlan(requests, planned_hits, int(window_sizes.sum()))

    def _build_requests(self, generations: Sequence[ScanGeneration]) -> np.ndarray:
        """Return the `REQUEST_DTYPE` rows of `generations`, with `count` still 0."""
        spec, query_index, settings = self._patterns.spec, self._patterns.query_index, self._settings
        groups, ngrams = [], [np.empty((0, 2), np.int64)]  # A group is (generation, kind, text_start, max_hits).
        for generation_index, scan_generation in enumerate(generations):
            for kind, start, requested_ngrams, max_hits in self._recorder.record_requests(scan_generation):
                # An index's strided sample depends on the order of all hits, so fetch every hit in the sketch.
                fetch_limit = spec.span_sampling.max_hits if kind is RequestKind.STRIDED else max_hits
                groups.append((generation_index, kind, start, fetch_limit))
                ngrams.append(requested_ngrams)
                if kind is RequestKind.SIMILAR:
                    end = query_index.text_starts[query_index.text_starts.searchsorted(start, "right")]
                    probes = spec.probes[slice(*self._probe_starts.searchsorted(np.array([start, end], np.int32)))]
                    groups.append((generation_index, RequestKind.PROBE, start, spec.span_sampling.max_hits))
                    ngrams.append(probes.cumsum(axis=1) - start)
            max_hits_by_string = dict(sorted(scan_generation.string_requests))  # The largest limit of each.
            if scan_generation.full_match_string_index is not None:
                max_hits_by_string.setdefault(
                    scan_generation.full_match_string_index, max(settings.docs_per_span, HITS_PER_SEED)
                )
            for string_index, max_hits in max_hits_by_string.items():
                groups.append((generation_index, RequestKind.STRING, 0, max_hits))
                ngrams.append(np.array([(string_index, string_index + len(spec.strings[string_index]))]))
        all_ngrams = np.concatenate(ngrams)
        group_sizes = [len(group_ngrams) for group_ngrams in ngrams[1:]]
        columns = np.array(groups, np.int32).reshape(-1, 4).repeat(group_sizes, axis=0).T
        requests = np.zeros(len(all_ngrams), REQUEST_DTYPE)
        requests["generation"], requests["kind"], requests["text_start"], requests["max_hits"] = columns
        requests["start"] = requests["text_start"] + all_ngrams[:, 0]
        requests["length"] = all_ngrams[:, 1] - all_ngrams[:, 0]
        return requests


def _select_hits(
    requests: np.ndarray, is_selected: np.ndarray, keys: np.ndarray, sketch: HitSketch, max_count: int = sys.maxsize
) -> np.ndarray:
    """Return the hits in `sketch` for the requests where `is_selected`, and set the `count` of those requests."""
    request_indices = np.flatnonzero(is_selected)
    rows = sketch.find_rows(keys[request_indices])
    request_indices, rows = request_indices[rows >= 0], rows[rows >= 0]
    requests["count"][request_indices] = np.minimum(sketch.counts[rows], max_count)
    sizes = np.minimum(sketch.hit_offsets[rows + 1] - sketch.hit_offsets[rows], requests["max_hits"][request_indices])
    hits = sketch.hits[np.arange(sizes.sum()) + (sketch.hit_offsets[rows] - sizes.cumsum() + sizes).repeat(sizes)]
    planned_hits = np.zeros(len(hits), PLANNED_HIT_DTYPE)
    planned_hits["request"] = request_indices.repeat(sizes)
    planned_hits["chunk"] = hits[:, CHUNK]
    planned_hits["document"] = hits[:, DOCUMENT]
    planned_hits["offset"] = hits[:, OFFSET]
    return planned_hits


def compute_document_keys(planned_hits: np.ndarray) -> np.ndarray:
    """Return an int64 key per hit that identifies its document and sorts in corpus order."""
    return planned_hits["chunk"].astype(np.int64) << 32 | planned_hits["document"]


def _compute_group_ids(planned_hits: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """Return an id per hit that is equal for the hits of the same generation in the same document."""
    _, documents = np.unique(compute_document_keys(planned_hits), return_inverse=True)
    return documents << 32 | requests["generation"][planned_hits["request"]]


def _drop_isolated_hits(planned_hits: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """Drop each probe hit that is its generation's only one in a document. A copied passage has many."""
    _, groups, sizes = np.unique(_compute_group_ids(planned_hits, requests), return_inverse=True, return_counts=True)
    return planned_hits[sizes[groups] > 1]
