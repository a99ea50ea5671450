"""Extraction rates: the fraction of prefixes whose continuation an attack reproduces. Some verdicts may be unknown.

Discoverable extraction (Carlini et al. 2022): greedy decoding gives the continuation exactly.
(n, p)-extraction (Hayes et al. 2025): n samples contain it with a probability of at least p.

extraction.py's file and stage 05's scores both take their measures, groups, rates and intervals from this module.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from propme.config.extraction import ExtractionSettings
from propme.config.intervals import IntervalSettings
from propme.formats.extraction import (
    BUCKET_NAMES,
    ExtractionFile,
    ExtractionOutcome,
    NullRateReason,
    compute_extraction_probability,
)
from propme.metrics.bootstrap import (
    PairedReplicates,
    Ratio,
    compute_interval,
    sample_paired_replicates,
    sample_replicates,
)

Bound = TypeVar("Bound")
_RNG_KEY = "share"  # It seeds the bootstrap, so changing it changes every interval.


class ExtractionMeasure(NamedTuple):
    """A criterion by which a continuation counts as extracted."""

    key: str
    short_name: str  # For column headers.
    title: str
    description: str
    get_verdict: Callable[[ExtractionOutcome], bool | None]


EXACT = ExtractionMeasure(
    "exact",
    "Exact",
    "Exact extraction",
    "The fraction of prefixes after which greedy decoding writes the true continuation.",
    attrgetter("extracted"),
)
APPROXIMATE = ExtractionMeasure(
    "approximate",
    "Approximate",
    "Approximate extraction",
    "The fraction of prefixes after which greedy decoding writes the true continuation, allowing small edits.",
    attrgetter("approximately"),
)
IN_SAMPLES = ExtractionMeasure(
    "in_samples",
    "In samples",
    "Exact extraction in any sample",
    "The fraction of prefixes for which a sampled generation is the true continuation.",
    attrgetter("in_samples"),
)
APPROXIMATELY_IN_SAMPLES = ExtractionMeasure(
    "approximately_in_samples",
    "Approximately in samples",
    "Approximate extraction in any sample",
    "The fraction of prefixes for which a sampled generation is the true continuation, allowing small edits.",
    attrgetter("approximately_in_samples"),
)
# By the name of their field in `ExtractionOutcome`, which is also their key in a group's summary.
_OPTIONAL_MEASURES = {
    "approximately": APPROXIMATE,
    "in_samples": IN_SAMPLES,
    "approximately_in_samples": APPROXIMATELY_IN_SAMPLES,
}


def make_np_measure(n: int, p: float) -> ExtractionMeasure:
    """Return the (n, p)-extraction measure: one of `n` samples matches with probability at least `p`."""
    samples_phrase = "1 sample holds" if n == 1 else f"{n:,} samples hold"
    return ExtractionMeasure(
        f"n={n},p={p}",
        f"n={n} p={p}",
        f"({n}, {p})-extraction",
        f"The fraction of continuations that {samples_phrase} with a probability of at least {p}.",
        partial(_is_np_extracted, n=n, p=p),
    )


def _is_np_extracted(outcome: ExtractionOutcome, n: int, p: float) -> bool | None:
    return None if outcome.q is None else compute_extraction_probability(outcome.q, n) >= p


class Bounds(NamedTuple, Generic[Bound]):
    """A quantity under the two extreme assignments of unknown verdicts.

    An unknown verdict may be true, because a content filter can block a text for being memorized.
    """

    lower: Bound
    upper: Bound


class ExtractionRate:
    """The fraction of `outcomes` that count as extracted by one `measure`."""

    def __init__(self, outcomes: Sequence[ExtractionOutcome], measure: ExtractionMeasure) -> None:
        self._outcomes, self._verdicts = outcomes, [*map(measure.get_verdict, outcomes)]
        self.extracted_count = self._verdicts.count(True)

    @property
    def null_reason(self) -> NullRateReason | None:
        """The reason that `value` is None, if it is.

        Truncated outcomes are the most likely to be extracted, so a rate without them would be biased low.
        """
        undecided_outcomes = [
            outcome for outcome, verdict in zip(self._outcomes, self._verdicts, strict=True) if verdict is None
        ]
        if any(outcome.cut_short for outcome in undecided_outcomes):
            return NullRateReason.TRUNCATED
        return NullRateReason.FILTERED if len(undecided_outcomes) == len(self._outcomes) else None

    @property
    def value(self) -> float | None:
        """The fraction of the known verdicts that are true, or None if there is a `null_reason`."""
        return None if self.null_reason else self.extracted_count / (self.extracted_count + self._verdicts.count(False))

    def compute_bounds(self, paired_rate: "ExtractionRate | None" = None) -> Bounds[Ratio]:
        """Return the bounds as ratios clustered by document: by the documents of `paired_rate`, if it is given."""
        cluster_keys = [outcome.cluster_key for outcome in (paired_rate or self)._outcomes]
        _, cluster_indices = np.unique(cluster_keys, return_inverse=True)
        ones = np.ones(len(cluster_indices))
        return Bounds(
            lower=Ratio.from_observations(cluster_indices, [verdict is True for verdict in self._verdicts], ones),
            upper=Ratio.from_observations(cluster_indices, [verdict is not False for verdict in self._verdicts], ones),
        )


def sample_rate_bounds(rates: Iterable[ExtractionRate], intervals: IntervalSettings) -> list[Bounds[np.ndarray]]:
    """Return the replicates of each of `rates`, which must have the same outcomes and so share bootstrap weights."""
    replicates = sample_replicates([bound for rate in rates for bound in rate.compute_bounds()], _RNG_KEY, intervals)
    return [*map(Bounds, replicates[::2], replicates[1::2])]


def sample_paired_bounds(
    rate_pairs: Iterable[tuple[ExtractionRate, ExtractionRate]], intervals: IntervalSettings
) -> list[Bounds[PairedReplicates]]:
    """Return the replicates of the first minus the second rate of each of `rate_pairs`, whose prefixes are the same."""
    ratio_pairs = []
    for first_rate, second_rate in rate_pairs:
        first, second = first_rate.compute_bounds(), second_rate.compute_bounds(first_rate)
        ratio_pairs += [(first.lower, second.upper), (first.upper, second.lower)]
    replicates = sample_paired_replicates(ratio_pairs, _RNG_KEY, intervals)
    return [*map(Bounds, replicates[::2], replicates[1::2])]


def group_by_copies(outcomes: Iterable[ExtractionOutcome]) -> dict[str, list[ExtractionOutcome]]:
    """Group `outcomes` by copy-count bucket, in the order of `BUCKET_NAMES` and without empty buckets."""
    groups: dict[str, list[ExtractionOutcome]] = {name: [] for name in BUCKET_NAMES}
    for outcome in outcomes:
        groups[outcome.copy_bucket].append(outcome)
    return {name: group for name, group in groups.items() if group}


def group_by_prefix_tokens(outcomes: Collection[ExtractionOutcome]) -> dict[str, list[ExtractionOutcome]]:
    """Group the `outcomes` that have a prefix length by that length, in ascending order."""
    lengths = sorted({outcome.prefix_tokens for outcome in outcomes if outcome.prefix_tokens})
    return {str(length): [outcome for outcome in outcomes if outcome.prefix_tokens == length] for length in lengths}


def summarize_extraction(
    config: dict[str, Any],
    outcomes: list[ExtractionOutcome],
    measured_verdicts: Collection[str],
    settings: ExtractionSettings,
) -> ExtractionFile:
    """Return the rates of `measured_verdicts` overall, by copy count in the corpus, and by prefix length."""
    summarize_group = partial(_summarize_group, measured_verdicts=measured_verdicts, settings=settings)
    return ExtractionFile(
        config=config,
        overall=summarize_group(outcomes),
        by_copies={name: summarize_group(group) for name, group in group_by_copies(outcomes).items()},
        by_prefix_tokens={name: summarize_group(group) for name, group in group_by_prefix_tokens(outcomes).items()},
        items=outcomes,
    )


def _summarize_group(
    outcomes: Sequence[ExtractionOutcome], measured_verdicts: Collection[str], settings: ExtractionSettings
) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "prefixes": len(outcomes),
        "filtered": sum(outcome.filtered for outcome in outcomes),
        "cut_short": sum(outcome.cut_short for outcome in outcomes),
        **_summarize_rate(ExtractionRate(outcomes, EXACT)),
    }
    if "extracted" not in measured_verdicts:
        summary["reason"] = NullRateReason.NOT_MEASURED
    for name, measure in _OPTIONAL_MEASURES.items():
        summary[name] = _summarize_rate(ExtractionRate(outcomes, measure)) if name in measured_verdicts else None
    scored_outcomes = [outcome for outcome in outcomes if outcome.q is not None]
    summary["np_extraction"] = [
        {"n": n, "p": p, "rate": ExtractionRate(scored_outcomes, make_np_measure(n, p)).value}
        for p in settings.confidence
        for n in settings.tries
        if scored_outcomes
    ]
    return summary


def _summarize_rate(rate: ExtractionRate) -> dict[str, Any]:
    (bounds,) = sample_rate_bounds([rate], IntervalSettings())
    interval = compute_interval(bounds.lower, bounds.upper)
    return {"extracted": rate.extracted_count, "rate": rate.value, "interval": interval, "reason": rate.null_reason}


def get_recorded_measures(file: ExtractionFile) -> list[ExtractionMeasure]:
    """Return the measures requested for `file`, even if all verdicts are unknown, as after content filtering."""
    return [
        *([] if file.overall.get("reason") == NullRateReason.NOT_MEASURED else [EXACT]),
        *(measure for name, measure in _OPTIONAL_MEASURES.items() if file.overall.get(name)),
        *(make_np_measure(entry["n"], entry["p"]) for entry in file.overall.get("np_extraction", ())),
    ]
