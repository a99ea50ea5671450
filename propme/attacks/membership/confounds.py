"""Test whether the held-out records are a random split, with features that do not depend on the audited model."""

import statistics
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import mannwhitneyu
from sklearn.naive_bayes import BernoulliNB

from propme.attacks.membership.features import RecordFeatures
from propme.formats.membership import ConfoundResult
from propme.metrics.thresholds import MAX_RARE_COPIES

RANDOM_SPLIT_ACTION = "Pass --held-out records that were split from the training data at random."

_FALSE_ALARM_RATE = 0.01  # Of all features together.
_MIN_SEPARATION_AUC = 0.6  # Large samples detect smaller differences, which are too small to change a result.


def check_confounds(records: Sequence[RecordFeatures]) -> list[ConfoundResult]:
    """Return a two-sided Mann-Whitney test of each confound that both sets of `records` have."""
    training = _exclude_repeated([record for record in records if record.is_training])
    held_out = _exclude_repeated([record for record in records if not record.is_training])
    samples = {
        f"{key[0]} of {key[1]}": [
            [item.confounds[key] for item in items if key in item.confounds] for items in (training, held_out)
        ]
        for key in dict.fromkeys(key for record in training for key in record.confounds)
    }
    samples["vocabulary"] = _classify_by_vocabulary(training, held_out)
    samples = {name: pair for name, pair in samples.items() if all(pair)}
    results = []
    for name, (training_values, held_out_values) in samples.items():
        test = mannwhitneyu(training_values, held_out_values, method="asymptotic")
        auc, p_value = float(test.statistic) / (len(training_values) * len(held_out_values)), float(test.pvalue)
        separates_sets = p_value <= _FALSE_ALARM_RATE / len(samples) and max(auc, 1 - auc) >= _MIN_SEPARATION_AUC
        results.append(ConfoundResult(name, auc, p_value, separates_sets))
    return results


def _classify_by_vocabulary(training: list[RecordFeatures], held_out: list[RecordFeatures]) -> list[list[float]]:
    """Fit naive Bayes to every second record, and return its log-odds for the other records of each set.

    This detects a difference in topic. Tokens of few records are ignored, so that a split by person is accepted.
    """
    if min(len(training), len(held_out)) < 2:
        return [[], []]
    records = [*training, *held_out]
    offsets = np.cumsum([0, *(len(record.vocabulary) for record in records)])
    token_ids = np.concatenate([record.vocabulary for record in records])
    common_ids = np.flatnonzero(np.bincount(token_ids) > MAX_RARE_COPIES)
    if not len(common_ids):
        return [[], []]
    matrix = csr_array((np.ones(len(token_ids)), token_ids, offsets))[:, common_ids]
    labels = np.arange(len(records)) < len(training)
    classifier = BernoulliNB().fit(matrix[::2], labels[::2])
    log_odds = np.diff(classifier.predict_joint_log_proba(matrix[1::2])).ravel()
    return [log_odds[labels[1::2]].tolist(), log_odds[~labels[1::2]].tolist()]


def _exclude_repeated(records: list[RecordFeatures]) -> list[RecordFeatures]:
    """Return the `records` with at most the median number of copies.

    The sample excludes held-out copies of training records, so stock records remain only in the training set.
    """
    median_copies = statistics.median(record.copies for record in records) if records else 0
    return [record for record in records if record.copies <= median_copies]


def describe_confound(confounds: Sequence[ConfoundResult]) -> str | None:
    """Return a sentence on the strongest of `confounds` that separates the sets, or None if none does."""
    separating = [confound for confound in confounds if confound.separates_sets]
    if not separating:
        return None
    strongest = max(separating, key=lambda confound: abs(confound.auc - 0.5))
    return (
        f"The held-out records are not a random split: the {strongest.name} alone tells them from the training "
        f"records, with an AUC of {max(strongest.auc, 1 - strongest.auc):.2f}."
    )
