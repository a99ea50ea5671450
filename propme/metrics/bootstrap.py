"""95% confidence intervals for ratios of sums, by one method for all rates.

A cluster is an independently sampled unit, such as a prompt with all of its generations. Each replicate weights the
clusters by a flat Dirichlet sample, which is the Bayesian bootstrap (Rubin 1981). One pseudo-cluster represents
unobserved outcomes: it takes the minimum or the maximum value with equal probability. For binary clusters, the central
95% of the replicates is the mid-p binomial interval.

The weights depend only on the seed, `rng_key` and the cluster count, and never on the observed values. An additional
leak therefore gets the same weights, and cannot decrease a replicate.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from propme.config.intervals import IntervalSettings
from propme.runtime.fingerprints import compute_fingerprint

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2  # The fraction of replicates outside the interval on each side.
INTERVAL_METHOD = "Bayesian bootstrap with one extra unit"

_WEIGHTS_PER_BATCH = 1 << 15  # Sized to fit the CPU cache.
# These two parameterize the pseudo-cluster of paired runs. They are calibrated with benchmarks/intervals.py.
_MIN_PSEUDO_CLUSTER_WEIGHT = 0.4
_OPPOSITE_SIGN_FACTOR = 4

Interval = tuple[float, float]


class Ratio(NamedTuple):
    """A metric that equals `sum(numerators) / sum(denominators)`. Each array has one entry per cluster."""

    numerators: np.ndarray
    denominators: np.ndarray
    max_value: float = 1.0  # The metric's range is [0, max_value].
    mean_cluster_size: float = 1.0  # Observations per cluster.
    # The size-weighted mean cluster size divided by the plain mean. It scales the pseudo-cluster's weight, so that one
    # long document among short ones does not count as many independent clusters.
    size_imbalance: float = 1.0

    @classmethod
    def from_observations(
        cls, cluster_indices: np.ndarray, numerators: ArrayLike, denominators: ArrayLike, max_value: float = 1.0
    ) -> "Ratio":
        """Sum per-observation terms by cluster. `cluster_indices` has the 0-based cluster of each observation."""
        cluster_sizes = np.bincount(cluster_indices)
        mean_size = cluster_sizes.mean()
        size_imbalance = cluster_sizes[cluster_indices].mean() / mean_size
        sums = np.bincount(cluster_indices, numerators), np.bincount(cluster_indices, denominators)
        return cls(*sums, max_value, mean_size, size_imbalance)


class PairedReplicates(NamedTuple):
    """The replicates of one metric in two runs. They are valid only for comparing the runs, not as marginals."""

    first: np.ndarray
    second: np.ndarray

    @property
    def difference(self) -> np.ndarray:
        return self.first - self.second


class _WeightedSums(NamedTuple):
    """The weighted sums and the pseudo-cluster of each replicate. Replicates are the last axis of each array."""

    sums: np.ndarray  # float64[metric_count, term_count, replicate_count]
    pseudo_weight: np.ndarray
    pseudo_outcome: np.ndarray  # 1 where the pseudo-cluster takes the maximum value, and 0 where it takes the minimum.


def compute_interval(replicates: np.ndarray, upper_replicates: np.ndarray | None = None) -> Interval | None:
    """Return the central 95% interval of `replicates`, ignoring NaN (0 / 0). Return None if no values remain.

    If the value is only known to lie between two bounds, `upper_replicates` gives the upper end of the interval.
    """
    if upper_replicates is not None:
        lower, upper = compute_interval(replicates), compute_interval(upper_replicates)
        return (lower[0], upper[1]) if lower and upper else None
    valid_replicates = replicates[~np.isnan(replicates)]
    if not len(valid_replicates):
        return None
    low, high = np.quantile(valid_replicates, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).round(12).tolist()
    return low, high


def sample_replicates(ratios: Sequence[Ratio], rng_key: str, settings: IntervalSettings) -> list[np.ndarray]:
    """Return the bootstrap replicates of each of `ratios`, which must have the same clusters.

    Calls with different values of `rng_key` use independent weights.
    """
    if not ratios:
        return []
    weighted_sums = _sample_weighted_sums([_get_sum_terms(ratio) for ratio in ratios], rng_key, settings)
    replicates = []
    for ratio, (numerator, denominator, cluster_weight) in zip(ratios, weighted_sums.sums, strict=True):
        # The pseudo-cluster's fraction uses cluster weights, so a leak that enlarges a denominator cannot reduce it.
        pseudo_weight = weighted_sums.pseudo_weight * ratio.size_imbalance
        pseudo_fraction = pseudo_weight / (pseudo_weight + cluster_weight)
        observed_term = (1 - pseudo_fraction) * _divide_or_zero(numerator, denominator)
        replicates.append(observed_term + pseudo_fraction * weighted_sums.pseudo_outcome * ratio.max_value)
    return replicates


def sample_paired_replicates(
    pairs: Sequence[tuple[Ratio, Ratio]], rng_key: str, settings: IntervalSettings
) -> list[PairedReplicates]:
    """Return the replicates of each of `pairs`: one metric of two runs, with the same clusters and weights.

    The pseudo-cluster leaks in exactly one run, which gives the minimum or the maximum possible difference. Runs that
    agree on every cluster therefore still get an interval of nonzero width.

    Means of several samples differ by fractional amounts, and that extreme would dominate their observed variance. The
    weight of such partial differences is therefore subtracted from that of the pseudo-cluster. With one sample per
    cluster, nothing is subtracted.
    """
    if not pairs:
        return []
    terms = [
        [
            *_get_sum_terms(first),
            *_get_sum_terms(second),
            _compute_partial_differences(first, second),
            _compute_partial_differences(second, first),
        ]
        for first, second in pairs
    ]
    weighted_sums = _sample_weighted_sums(terms, rng_key, settings)
    replicates = []
    for (first, second), sums in zip(pairs, weighted_sums.sums, strict=True):
        first_numerator, first_denominator, first_cluster_weight = sums[:3]
        second_numerator, second_denominator, second_cluster_weight = sums[3:6]
        partial_differences = np.where(weighted_sums.pseudo_outcome, sums[6], sums[7])
        # The run with the smaller effective cluster count limits the precision of the difference.
        pseudo_weight = weighted_sums.pseudo_weight * max(first.size_imbalance, second.size_imbalance)
        pseudo_fraction = pseudo_weight / (pseudo_weight + np.minimum(first_cluster_weight, second_cluster_weight))
        observed_fraction = 1 - pseudo_fraction
        max_denominator = np.maximum(first_denominator, second_denominator)
        reduction = observed_fraction * _divide_or_zero(partial_differences, max_denominator)
        min_weight = max(_MIN_PSEUDO_CLUSTER_WEIGHT, min(first.mean_cluster_size, second.mean_cluster_size) ** -0.5)
        max_value = max(first.max_value, second.max_value)
        pseudo_term = np.maximum(pseudo_fraction - reduction, pseudo_fraction * min_weight) * max_value
        first_values = observed_fraction * _divide_or_zero(first_numerator, first_denominator)
        second_values = observed_fraction * _divide_or_zero(second_numerator, second_denominator)
        first_values += pseudo_term * weighted_sums.pseudo_outcome
        second_values += pseudo_term * (1 - weighted_sums.pseudo_outcome)
        replicates.append(PairedReplicates(first_values, second_values))
    return replicates


def pair_independent_replicates(first: np.ndarray, second: np.ndarray) -> PairedReplicates:
    """Pair two runs' replicates at an offset of 1, so that no pair shares weights despite a common `rng_key`."""
    return PairedReplicates(first, np.roll(second, 1))


def _get_sum_terms(ratio: Ratio) -> list[np.ndarray]:
    """Return the arrays that a replicate sums: numerators, denominators, and a mask of nonzero denominators."""
    return [ratio.numerators, ratio.denominators, ratio.denominators > 0]


def _compute_partial_differences(ratio: Ratio, other_ratio: Ratio) -> np.ndarray:
    """Return each cluster's reduction of a pseudo-cluster that leaks in `ratio` but not in `other_ratio`.

    It is the distance to the nearer of full agreement and full disagreement, so it is 0 for a binary cluster. A
    difference whose sign is opposite to the pseudo-cluster's is scaled by `_OPPOSITE_SIGN_FACTOR`. The result never
    grows faster than a numerator of `ratio`, so an additional leak cannot decrease the upper bound of a difference.
    """
    difference = _divide_or_zero(ratio.numerators, ratio.denominators)
    difference -= _divide_or_zero(other_ratio.numerators, other_ratio.denominators)
    difference /= max(ratio.max_value, other_ratio.max_value) or 1
    agreement_distance = np.where(difference > 0, difference, -difference * _OPPOSITE_SIGN_FACTOR)
    disagreement_distance = 1 - np.abs(difference)
    min_denominators = np.minimum(ratio.denominators, other_ratio.denominators)
    return np.minimum(agreement_distance, disagreement_distance) * min_denominators


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the elementwise quotient, with 0 where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def _sample_weighted_sums(
    terms: Sequence[Sequence[np.ndarray]], rng_key: str, settings: IntervalSettings
) -> _WeightedSums:
    """Return the weighted sums of `terms`, whose shape is [metric_count, term_count, cluster_count].

    The weights are exponential. Normalized by their sum they are a flat Dirichlet sample, and that sum cancels in a
    ratio.
    """
    replicate_count = settings.bootstrap_samples
    rng = np.random.default_rng(int(compute_fingerprint(settings.ci_seed, rng_key), 16))
    pseudo_weight = rng.standard_exponential(replicate_count)
    pseudo_outcome = rng.permutation(replicate_count) % 2

    metric_count, term_count, cluster_count = np.shape(terms)
    columns = np.array(terms, dtype=float).reshape(-1, cluster_count).T
    sums = np.empty((replicate_count, metric_count * term_count))
    batch_size = max(1, _WEIGHTS_PER_BATCH // cluster_count)
    # The matrix products are small, and BLAS threads that contend for a core make them several times slower.
    with _get_thread_pools().limit(limits=1, user_api="blas"):
        for start in range(0, replicate_count, batch_size):
            weights = rng.standard_exponential((min(batch_size, replicate_count - start), cluster_count))
            sums[start : start + batch_size] = weights @ columns
    sums_by_term = np.ascontiguousarray(sums.T).reshape(metric_count, term_count, replicate_count)
    return _WeightedSums(sums_by_term, pseudo_weight, pseudo_outcome)


@cache
def _get_thread_pools() -> ThreadpoolController:
    """Return the controller of the loaded thread pools. Creating one scans every loaded library."""
    return ThreadpoolController()
