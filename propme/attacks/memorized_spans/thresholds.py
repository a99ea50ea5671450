"""The number of bits from which a span is beyond chance.

Each function takes arrays with the bits of each record's strongest span. A permutation test cannot detect a single
memorized record, since the strongest record of all is a training record half of the time. An outlier test can.
"""

import math

import numpy as np
from scipy.stats import permutation_test

from propme.attacks.memorized_spans.spans import MIN_BITS
from propme.config import DEFAULT_SEED
from propme.metrics.tail import ExponentialTail

MIN_CONTROL_RECORDS = 20  # Fewer held-out records do not show what chance produces.
SUFFICIENT_CONTROL_RECORDS = 100

_FALSE_ALARM_RATE = 0.005  # Of each of the two tests.
_MIN_DEFAULT_BITS = 20.0
_MIN_BITS_RATIO = 1.5  # Of an outlier to the strongest held-out span, since real tails can be heavier than the fit.
_MIN_RATE_RATIO = 2  # Of the training rate to the held-out rate, since large samples detect negligible differences.
_MAX_FALSE_DISCOVERY_RATE = 0.1
_PERMUTATION_COUNT = 4_999
_LABELS_PER_BATCH = 1 << 18
_MAX_CHANCE_RATE = 0.1  # The fraction of records with `MIN_BITS` that is accepted without a sufficient control.


def compute_default_threshold(token_count: int) -> float:
    """Return the threshold for `token_count` training tokens when there are no held-out records.

    If text followed the baseline, a span with b bits would start at a token with a probability of about 2^-b.
    """
    return max(_MIN_DEFAULT_BITS, math.ceil(math.log2(token_count / _FALSE_ALARM_RATE)))


def compute_outlier_threshold(held_out: np.ndarray, training_count: int) -> float:
    """Return the bits that the strongest of `training_count` records would rarely reach by chance."""
    if len(held_out) < MIN_CONTROL_RECORDS:
        return compute_margin_threshold(held_out)
    bound = ExponentialTail.from_sample(held_out).compute_prediction_bound(_FALSE_ALARM_RATE / training_count)
    return max(bound, compute_margin_threshold(held_out))


def compute_margin_threshold(held_out: np.ndarray) -> float:
    """Return the bits that clearly exceed those of all `held_out` records."""
    return float(_MIN_BITS_RATIO * held_out.max(initial=0))


def find_excess_threshold(training: np.ndarray, held_out: np.ndarray) -> float:
    """Return the bits from which training records are overrepresented, or infinity if that is not significant.

    The statistic is the highest two-proportion z-score over all thresholds. Its permutation test accounts for the
    selection of the threshold, which is then lowered as far as `_MAX_FALSE_DISCOVERY_RATE` allows.
    """
    bits = np.concatenate([training, held_out])
    order = np.argsort(-bits)
    bits, labels = bits[order], order < len(training)
    # The number of records at or above each distinct value. No threshold separates ties, or selects every record.
    counts = np.flatnonzero((bits[:-1] > bits[1:]) & (bits[:-1] >= MIN_BITS)) + 1
    if not (len(counts) and len(held_out)):
        return math.inf

    def compute_rates(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        training_counts = np.cumsum(labels[..., : counts[-1]], axis=-1)[..., counts - 1]
        return training_counts / len(training), (counts - training_counts) / len(held_out)

    def compute_z_scores(labels: np.ndarray) -> np.ndarray:
        training_rates, held_out_rates = compute_rates(labels)
        z_scores = (training_rates - held_out_rates) / np.sqrt(counts * (len(bits) - counts))  # Up to a constant.
        return np.where(training_rates >= _MIN_RATE_RATIO * held_out_rates, z_scores, 0)

    test = permutation_test(
        (labels,),
        lambda labels, axis: compute_z_scores(labels).max(axis=axis),
        permutation_type="pairings",
        alternative="greater",
        n_resamples=_PERMUTATION_COUNT,
        batch=max(1, _LABELS_PER_BATCH // len(bits)),
        rng=DEFAULT_SEED,
    )
    if test.pvalue > _FALSE_ALARM_RATE:
        return math.inf
    training_rates, held_out_rates = compute_rates(labels)
    is_precise = held_out_rates <= _MAX_FALSE_DISCOVERY_RATE * training_rates
    selected_count = counts[is_precise].max(initial=counts[compute_z_scores(labels).argmax()])
    return float(bits[:selected_count][labels[:selected_count]].min())


def needs_larger_control(training: np.ndarray, held_out: np.ndarray, default_threshold: float) -> bool:
    """Return whether `training` has spans that `held_out` does not explain, and is too small to rule out."""
    if len(held_out) < MIN_CONTROL_RECORDS:
        max_chance_bits, max_chance_rate = 0.0, _MAX_CHANCE_RATE
    elif len(held_out) < min(len(training), SUFFICIENT_CONTROL_RECORDS):
        max_chance_bits = held_out.max()
        max_chance_rate = max(_MAX_CHANCE_RATE, _MIN_RATE_RATIO * float(np.mean(held_out >= MIN_BITS)))
    else:  # Only the uncertainty of the tail's fit can still hide an outlier.
        max_chance_bits, max_chance_rate = compute_margin_threshold(held_out), 1.0
    has_outlier = training.max() >= default_threshold and training.max() > max_chance_bits
    return bool(has_outlier or np.mean(training >= MIN_BITS) > max_chance_rate)
