"""ROC curves, AUCs and true positive rates, with 95% intervals that hold for all scores simultaneously.

Each replicate reweights both sets, as in `metrics.bootstrap`. Each set has a pseudo-record that scores above or below
all records with equal probability, so that an AUC of 1 on a few records has a wide interval. All scores share a
replicate's weights, so that the correction for selecting the best score accounts for their correlation.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import auc, roc_curve

from propme.attacks.membership.features import FeatureKey
from propme.formats.membership import BoundedValue, OperatingPoint, RocCurve, ScoreResult
from propme.metrics.bootstrap import TAIL_PROBABILITY
from propme.metrics.tail import ExponentialTail

FALSE_POSITIVE_RATES = (0.01, 0.05)

_REPLICATE_COUNT = 4_000
_WEIGHTS_PER_BATCH = 1 << 17
_MAX_CURVE_POINTS = 200
_AUC_PSEUDO_WEIGHT = 0.5  # An AUC has the pseudo-records of both sets, which together count as one record.


class ScoreSample(NamedTuple):
    """One score of each record, or NaN if the record lacks it. Each array has at least one number."""

    training: np.ndarray
    held_out: np.ndarray


class _Weights(NamedTuple):
    """The weights of one set in a batch of replicates."""

    records: np.ndarray  # float64[record_count, replicate_count]
    pseudo: np.ndarray  # float64[replicate_count]
    is_pseudo_highest: np.ndarray  # bool[replicate_count]


class _WeightedSet(NamedTuple):
    """One score's empirical distribution on one set, in a batch of replicates."""

    scores: np.ndarray  # Ascending, without NaN.
    cumulative: np.ndarray  # float64[len(scores) + 1, replicate_count]; row i is the weight of `scores[:i]`.
    weights: _Weights

    @property
    def total(self) -> np.ndarray:
        return self.cumulative[-1]


def evaluate_scores(samples: Mapping[FeatureKey, ScoreSample], seed: int) -> list[ScoreResult]:
    """Return the result of each of `samples`, by descending AUC. All have the same records, in the same order."""
    lows, highs = _compute_simultaneous_bounds(_sample_replicates(list(samples.values()), seed))
    results = []
    for ((name, turns), sample), low, high in zip(samples.items(), lows, highs, strict=True):
        training, held_out = (scores[~np.isnan(scores)] for scores in sample)
        labels = np.repeat([True, False], [len(training), len(held_out)])
        fpr, tpr, _ = roc_curve(labels, np.concatenate([training, held_out]), drop_intermediate=False)
        values = [auc(fpr, tpr), *(tpr[fpr <= max_fpr].max() for max_fpr in FALSE_POSITIVE_RATES)]
        bounded_auc, *bounded_tprs = map(_to_bounded_value, values, low, high)
        operating_points = [
            OperatingPoint(max_fpr, bounded_tpr if _is_measurable(max_fpr, len(held_out)) else None)
            for max_fpr, bounded_tpr in zip(FALSE_POSITIVE_RATES, bounded_tprs, strict=True)
        ]
        results.append(
            ScoreResult(
                name=name,
                turns=turns,
                training_count=len(training),
                held_out_count=len(held_out),
                auc=bounded_auc,
                operating_points=operating_points,
                roc=_downsample_curve(fpr, tpr),
            )
        )
    return sorted(results, key=lambda result: -result.auc.value)


def _is_measurable(fpr: float, held_out_count: int) -> bool:
    return fpr * held_out_count >= 1


def _to_bounded_value(value: float, low: float, high: float) -> BoundedValue:
    return BoundedValue(*np.round([value, min(low, value), max(high, value)], 12).tolist())


def _downsample_curve(fpr: np.ndarray, tpr: np.ndarray) -> RocCurve:
    """Return at most `_MAX_CURVE_POINTS` of the vertices, evenly spaced on both logarithmic axes."""
    if len(fpr) > _MAX_CURVE_POINTS:
        grids = (np.geomspace(rates[rates > 0][0], 1, _MAX_CURVE_POINTS // 2 - 1) for rates in (fpr, tpr))
        indices = [np.searchsorted(rates, grid, "right") - 1 for rates, grid in zip((fpr, tpr), grids, strict=True)]
        selected = np.unique(np.concatenate([[0], *indices]))
        fpr, tpr = fpr[selected], tpr[selected]
    return RocCurve(fpr.tolist(), tpr.tolist())


def _sample_replicates(samples: list[ScoreSample], seed: int) -> np.ndarray:
    """Return float64[score_count, statistic_count, replicate_count]: the AUC, then each TPR."""
    rng = np.random.default_rng(abs(seed))
    record_counts = [len(scores) for scores in samples[0]]
    batch_size = max(1, _WEIGHTS_PER_BATCH // sum(record_counts))
    replicates = np.zeros((len(samples), 1 + len(FALSE_POSITIVE_RATES), _REPLICATE_COUNT))
    for start in range(0, _REPLICATE_COUNT, batch_size):
        size = min(batch_size, _REPLICATE_COUNT - start)
        weights = [
            _Weights(rng.exponential(size=(count, size)), rng.exponential(size=size), rng.random(size) < 0.5)
            for count in record_counts
        ]
        for sample, statistics in zip(samples, replicates[:, :, start : start + size], strict=True):
            training, held_out = map(_apply_weights, sample, weights)
            statistics[0] = _compute_weighted_auc(training, held_out)
            for index, fpr in enumerate(FALSE_POSITIVE_RATES, 1):
                if _is_measurable(fpr, len(held_out.scores)):
                    statistics[index] = _compute_weighted_tpr(training, _compute_threshold(held_out, fpr))
    return replicates


def _apply_weights(scores: np.ndarray, weights: _Weights) -> _WeightedSet:
    order = np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]  # NaN sorts last.
    cumulative = np.zeros((len(order) + 1, len(weights.pseudo)))
    np.cumsum(weights.records[order], axis=0, out=cumulative[1:])
    return _WeightedSet(scores[order], cumulative, weights)


def _compute_weighted_auc(training: _WeightedSet, held_out: _WeightedSet) -> np.ndarray:
    below = held_out.cumulative[np.searchsorted(held_out.scores, training.scores, "left")]
    below += held_out.cumulative[np.searchsorted(held_out.scores, training.scores, "right")]  # A tie counts half.
    result = np.einsum("ir,ir->r", np.diff(training.cumulative, axis=0), below) / (2 * training.total * held_out.total)
    pseudo_aucs = training.weights.is_pseudo_highest, ~held_out.weights.is_pseudo_highest
    for weighted_set, pseudo_auc in zip((training, held_out), pseudo_aucs, strict=True):
        pseudo_weight = _AUC_PSEUDO_WEIGHT * weighted_set.weights.pseudo
        result += (pseudo_auc - result) * pseudo_weight / (pseudo_weight + weighted_set.total)
    return result


def _compute_threshold(held_out: _WeightedSet, fpr: float) -> np.ndarray:
    """Return for each replicate the lowest score that at most `fpr` of the held-out weight exceeds."""
    max_weight = fpr * (held_out.total + held_out.weights.pseudo)
    pseudo_weight_above = held_out.weights.pseudo * held_out.weights.is_pseudo_highest
    weight_above = pseudo_weight_above + held_out.total - held_out.cumulative[1:-1]
    threshold = held_out.scores[np.count_nonzero(weight_above > max_weight, axis=0)]
    # If the pseudo-record alone outweighs `fpr`, the threshold is in the unobserved tail.
    tail_scale = ExponentialTail.from_sample(held_out.scores).scale
    return threshold + tail_scale * np.log(np.maximum(pseudo_weight_above / max_weight, 1))


def _compute_weighted_tpr(training: _WeightedSet, threshold: np.ndarray) -> np.ndarray:
    weight_below = training.cumulative[np.searchsorted(training.scores, threshold, "right"), np.arange(len(threshold))]
    weight_above = training.total - weight_below + training.weights.pseudo * training.weights.is_pseudo_highest
    return weight_above / (training.total + training.weights.pseudo)


def _compute_simultaneous_bounds(replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bounds of `replicates`, each float64[score_count, statistic_count].

    A statistic's bound has the same rank in every score. It is the tightest one that the replicates of any score
    exceed with probability `TAIL_PROBABILITY` (Besag et al. 1995).
    """

    def compute_upper_bounds(values: np.ndarray) -> np.ndarray:
        max_ranks = rankdata(values, method="min", axis=-1).max(axis=0)
        ranks = np.quantile(max_ranks, 1 - TAIL_PROBABILITY, axis=-1, method="higher").astype(int)
        return np.sort(values, axis=-1)[:, np.arange(len(ranks)), ranks - 1]

    return -compute_upper_bounds(-replicates), compute_upper_bounds(replicates)
