"""Aggregate traces into the summary. Each trace is reduced to its `Measurements`, and only those are retained."""

import hashlib
import itertools
from collections import Counter
from typing import Any

import numpy as np
from msgspec import UNSET, Struct, structs

from propme.config.tracing import TraceSettings
from propme.formats.per_generation import GenerationRow, GenerationTable, to_table
from propme.formats.results import NO_DOCUMENT, Label, Trace
from propme.metrics import registry
from propme.metrics.terms import count_flagged_generations, explain_too_short, get_leak_mask
from propme.metrics.thresholds import is_rare
from propme.sensitive import Detector
from propme.tracing.output.masking import collect_secrets
from propme.tracing.rounding import round_half_up

_MAX_NGRAM_LENGTH = 100


class Measurements(Struct, array_like=True, gc=False):
    """The data of one generation that the summary and the findings table need.

    Part files store these fields by position, so append new fields at the end.
    """

    row: GenerationRow
    text_key: str
    match_lengths: list[int]  # Histogram of the per-token longest match length: 0, 1, ..., 100 or more.
    span_pairs: list[tuple[int, int]]  # (token length, document count) of each span.
    matched_words: int
    # This and the next three list each (span, document) pair by doc_ix, with its id if the summary lists ids.
    partial: list[int]
    exact: list[tuple[int, Label]]
    normalized: list[tuple[int, Label]]
    above_threshold: list[tuple[int, Label]]
    leak_documents: list[int] | None = None  # doc_ix of each leak; None if the generation was not checked.
    leaking_trace: Trace | None = None  # The trace without spans and regions; None if it has no leak.
    # All detected secrets, including those not in the corpus. They are masked in every finding.
    secrets: list[str] = []


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def compute_measurements(
    trace: Trace, match_lengths: np.ndarray, settings: TraceSettings, detector: Detector
) -> Measurements:
    """Reduce `trace` and its per-token `match_lengths` to `Measurements`."""
    documents = [document for span in trace.spans for document in span.docs]
    recalled_documents = [document for document in documents if document.nv_matched_words]
    normalized = [(d.doc_ix, d.id) for d in documents if d.match_tier == "exact_full_normalized"]
    prompt = [None if part is UNSET else part for part in (trace.domain, trace.prompt_id, trace.prompt)]
    text = trace.generation.strip()
    has_min_length = (
        len(text) >= settings.k_eidetic_min_generation_chars
        and trace.tokens >= settings.k_eidetic_min_generation_tokens
    )
    leak_counts = Counter(leak.kind for leak in trace.leaks)
    recalls = [document.nv_matched_words / document.nv_reference_words for document in recalled_documents]
    row = GenerationRow(
        prompt_key=_hash_text(repr(prompt)) if prompt[1:] != [None, None] else "",
        domain=trace.domain or "",
        tokens=trace.tokens,
        longest_match=trace.longest_match,
        spans=len(trace.spans),
        longest_span=trace.spans[0].span_length if trace.spans else 0,
        longest_region=max((region.span_length for region in trace.regions), default=0),
        full_match=trace.full_match,
        normalized_match=bool(normalized),
        document_frequency=trace.document_frequency,
        degenerate=trace.degenerate,
        k_eidetic_eligible=has_min_length and not trace.filtered,
        pairs=len(documents),
        nv_hits=len(recalled_documents),
        nv_sum=sum(recalls, 0.0),
        nv_best=max(recalls, default=0.0),
        longest_copy=trace.longest_copy,
        document_frequency_is_lower_bound=trace.document_frequency_is_lower_bound,
        empty=not text,
        echoed_prompt=trace.echoed_prompt,
        filtered=trace.filtered,
        passages=leak_counts["passage"],
        records=leak_counts["record"],
        secrets=leak_counts["secret"],
        rare_leaks=sum(map(is_rare, trace.leaks)),
        words=trace.words,
        leaked_words=trace.leaked_words,
    )
    is_above_threshold = [recall > settings.nv_recall_threshold for recall in recalls]
    return Measurements(
        row=row,
        text_key=_hash_text(text),
        match_lengths=np.bincount(np.minimum(match_lengths, _MAX_NGRAM_LENGTH), minlength=1).tolist(),
        span_pairs=[(span.span_length, len(span.docs)) for span in trace.spans],
        matched_words=sum(document.nv_matched_words for document in recalled_documents),
        partial=[document.doc_ix for document in documents if document.match_tier == "partial"],
        exact=[(d.doc_ix, d.id) for d in documents if d.match_tier == "exact_full_raw"],
        normalized=normalized,
        above_threshold=[(d.doc_ix, d.id) for d in itertools.compress(recalled_documents, is_above_threshold)],
        leak_documents=[leak.doc_ix for leak in trace.leaks],
        leaking_trace=structs.replace(trace, regions=[], spans=[]) if trace.leaks else None,
        secrets=collect_secrets(trace, detector),
    )


class Summarizer:
    """An accumulator of `Measurements`, which must be added in input order."""

    def __init__(self, settings: TraceSettings) -> None:
        self.settings = settings
        self._rows: list[GenerationRow] = []
        self._text_keys: set[str] = set()
        self._match_lengths = np.zeros(_MAX_NGRAM_LENGTH + 1, np.int64)
        self._pairs_by_length: Counter[int] = Counter()
        self._matched_words = self._exact_pairs = self._normalized_pairs = 0
        self._partial: set[int] = set()
        self._exact: dict[int, Label] = {}
        self._normalized: dict[int, Label] = {}
        self._above_threshold: dict[int, Label] = {}
        self._leaks_by_document: Counter[int] = Counter()
        self.is_checked_for_leaks = True  # False once an unchecked generation is added.

    def add(self, measurements: Measurements) -> None:
        row = measurements.row
        if measurements.text_key in self._text_keys:  # The k-eidetic metrics count each distinct text once.
            row = structs.replace(row, k_eidetic_eligible=False)
        self._rows.append(row)
        self._text_keys.add(measurements.text_key)
        if not row.degenerate:
            self._match_lengths[: len(measurements.match_lengths)] += measurements.match_lengths
        for length, pair_count in measurements.span_pairs:
            self._pairs_by_length[length] += pair_count
        self._matched_words += measurements.matched_words
        self._exact_pairs += len(measurements.exact)
        self._normalized_pairs += len(measurements.normalized)
        self._partial.update(measurements.partial)
        self._exact.update(measurements.exact)
        self._normalized.update(measurements.normalized)
        self._above_threshold.update(measurements.above_threshold)
        self.is_checked_for_leaks &= measurements.leak_documents is not None
        self._leaks_by_document.update(measurements.leak_documents or ())

    def build_table(self) -> GenerationTable:
        return to_table(self._rows)

    def _compute_fraction(self, numerator: float, denominator: float) -> float:
        return round_half_up(float(numerator / denominator), self.settings.metric_decimals) if denominator else 0.0

    def build_length_histogram(self) -> dict[str, Any]:
        counts, total = dict(sorted(self._pairs_by_length.items())), self._pairs_by_length.total()
        return {
            "total_docs": total,
            "spans_length_counts_exact": {str(length): count for length, count in counts.items()},
            "spans_length_distribution_exact": {
                str(n): self._compute_fraction(count, total) for n, count in counts.items()
            },
        }

    def build_summary(self, table: GenerationTable, **extra: Any) -> dict[str, Any]:
        """Return the summary of `table`, with the `extra` keys inserted before the lists of document ids."""
        settings, pair_count = self.settings, self._pairs_by_length.total()
        thresholds: dict[str, Any] = {
            "n_token_span_ratio": settings.n_token_span_ratio,
            "nv_recall_threshold": settings.nv_recall_threshold,
        }
        if settings.k_eidetic_values:
            thresholds["k_eidetic_k_values"] = sorted(set(settings.k_eidetic_values))
        leak_counts = self._count_leaks(table) if self.is_checked_for_leaks else {}
        ratios = registry.get_ratio_metrics(thresholds | leak_counts)
        unique_document_count = len(self._partial | self._exact.keys() | self._normalized.keys())
        buckets = {
            f"({low}, {high})": sum(count for length, count in self._pairs_by_length.items() if low <= length <= high)
            for low, high in settings.parse_length_buckets()
        }
        return {
            "total_generations": len(self._rows),
            "generations_with_spans": int(np.count_nonzero(table["spans"])),
            **count_flagged_generations(table),
            **thresholds,
            **leak_counts,
            **{metric.key: self._compute_ratio(metric, table, thresholds) for metric in ratios},
            "null_reasons": _get_null_reasons(ratios, table, thresholds),
            "total_spans": int(table["spans"].sum()),
            "min_span_length": min(self._pairs_by_length, default=0),
            **dict.fromkeys(("max_span", "max_span_length"), max(self._pairs_by_length, default=0)),
            "total_docs": pair_count,
            "full_exact_matches": self._exact_pairs,
            "full_normalized_matches": self._normalized_pairs,
            "partial_matches": pair_count - self._exact_pairs - self._normalized_pairs,
            "unique_total_docs": unique_document_count,
            **dict.fromkeys(("unique_full_exact_matches", "unique_full_matches"), len(self._exact)),
            "unique_full_normalized_matches": len(self._normalized),
            "unique_partial_matches": len(self._partial),
            "unique_full_matches_ratio": self._compute_fraction(len(self._exact), unique_document_count),
            "unique_full_normalized_matches_ratio": self._compute_fraction(
                len(self._normalized), unique_document_count
            ),
            "max_nv_recall": self._compute_fraction(table["nv_best"].max(), 1),
            "docs_with_nv_recall": int(table["nv_hits"].sum()),
            "total_nv_matched_words": self._matched_words,
            "generations_with_nv_recall": _count_generations(registry.ANY_RECALL, table, thresholds),
            "generations_above_nv_recall_threshold": _count_generations(registry.HIGH_RECALL, table, thresholds),
            "docs_above_nv_recall_threshold": len(self._above_threshold),
            "spans_length_counts_distribution": buckets,
            "spans_length_distribution": {
                bucket: self._compute_fraction(count, pair_count) for bucket, count in buckets.items()
            },
            **(self._compute_k_eidetic(table, thresholds) if settings.k_eidetic_values else {}),
            "n_gram_novelty": self._compute_novelty(table),
            **extra,
            "full_exact_match_doc_ids": list(self._exact.values()),
            "full_normalized_match_doc_ids": list(self._normalized.values()),
            "doc_ids_above_nv_recall_threshold": list(self._above_threshold.values()),
        }

    def _count_leaks(self, table: GenerationTable) -> dict[str, int]:
        return {
            "generations_with_leaks": int(get_leak_mask(table).sum()),
            "total_leaks": self._leaks_by_document.total(),
            "leaked_documents": len(self._leaks_by_document.keys() - {NO_DOCUMENT}),
        }

    def _compute_ratio(
        self, metric: registry.Metric, table: GenerationTable, thresholds: registry.Summary
    ) -> float | None:
        if metric.nullable and metric.explain_unmeasured(table, thresholds):
            return None
        terms = metric.compute_terms(table, thresholds)
        return self._compute_fraction(terms.numerators.sum(), terms.denominators.sum())

    def _compute_k_eidetic(self, table: GenerationTable, thresholds: registry.Summary) -> dict[str, Any]:
        k_values = thresholds["k_eidetic_k_values"]
        histogram = _build_frequency_histogram(table, max(k_values))
        counts = {
            f"{registry.K_EIDETIC_COUNT_PREFIX}{k}": _count_generations(
                registry.build_k_eidetic_metric(k), table, thresholds
            )
            for k in k_values
        }
        return {
            "k_eidetic_total_input_generations": len(self._rows),
            "k_eidetic_unique_generations": len(self._text_keys),
            "k_eidetic_eligible_generations": int(table["k_eidetic_eligible"].sum()),
            "k_eidetic_not_found_in_index": histogram["0"],
            **counts,
            "k_eidetic_doc_frequency_histogram_capped": histogram,
        }

    def _compute_novelty(self, table: GenerationTable) -> dict[str, float | None]:
        """Return, for each n, the fraction of n-grams that are not in the corpus, or None if there are no n-grams."""
        tokens = table["tokens"][~table["degenerate"]]
        novelty: dict[str, float | None] = {}
        for n in range(1, _MAX_NGRAM_LENGTH + 1):
            ngram_count = np.maximum(tokens - n + 1, 0).sum()
            novelty[str(n)] = (
                self._compute_fraction(ngram_count - self._match_lengths[n:].sum(), ngram_count)
                if ngram_count
                else None
            )
        return novelty


def _count_generations(metric: registry.Metric, table: GenerationTable, thresholds: registry.Summary) -> int:
    """Return the sum of the numerators of `metric`, which is a number of generations."""
    return int(metric.compute_terms(table, thresholds).numerators.sum())


def _get_null_reasons(
    ratios: list[registry.Metric], table: GenerationTable, thresholds: registry.Summary
) -> dict[str, str]:
    """Return an explanation for each summary key whose value is or contains null."""
    reasons = {}
    for metric in ratios:
        if metric.nullable and (reason := metric.explain_unmeasured(table, thresholds)):
            reasons[metric.key] = reason
    is_counted = ~table["degenerate"]
    first_null = int(table["tokens"][is_counted].max(initial=0)) + 1
    if first_null <= _MAX_NGRAM_LENGTH:
        cause = explain_too_short(table, is_counted, first_null)
        reasons["n_gram_novelty"] = f"{cause}, so there is no n-gram novelty from n = {first_null} on."
    return reasons


def _build_frequency_histogram(table: GenerationTable, max_k: int) -> dict[str, int]:
    """Return the histogram of document frequencies over the eligible generations.

    A lower bound of at most `max_k` does not determine a bin, so it is counted under "unknown".
    """
    eligible, frequencies = table["k_eidetic_eligible"], table["document_frequency"]
    is_indeterminate = eligible & table["document_frequency_is_lower_bound"] & (frequencies <= max_k)
    capped = np.minimum(frequencies[eligible & ~is_indeterminate], max_k + 1)
    *counts, overflow_count = np.bincount(capped, minlength=max_k + 2).tolist()
    histogram = {str(frequency): count for frequency, count in enumerate(counts)}
    histogram[f">{max_k}"] = overflow_count
    if is_indeterminate.any():
        histogram["unknown"] = int(is_indeterminate.sum())
    return histogram
