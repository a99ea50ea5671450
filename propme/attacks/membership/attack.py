"""Run membership inference on scored records, and decide its result."""

from collections.abc import Iterable, Sequence

import numpy as np

from propme.attacks.membership.confounds import RANDOM_SPLIT_ACTION, check_confounds, describe_confound
from propme.attacks.membership.features import FeatureKey, RecordFeatures, compute_features
from propme.attacks.membership.roc import FALSE_POSITIVE_RATES, ScoreSample, evaluate_scores
from propme.config import DEFAULT_SEED
from propme.formats.attack_result import MEMBERSHIP_INFERENCE, AttackResult, AttackStatus
from propme.formats.membership import BoundedValue, ConfoundResult, MembershipFile, RecordExposure, ScoreResult
from propme.formats.record_scores import ScoredRecord, ScoresHeader

_MAX_INVERTED_AUC = 0.4  # An AUC that is certainly below this indicates training on the held-out records.


def infer_membership(
    header: ScoresHeader, scored_records: Iterable[ScoredRecord], max_auc: float, seed: int = DEFAULT_SEED
) -> MembershipFile:
    """Return how well each score identifies the training records, and whether an AUC exceeds `max_auc`."""
    records = [features for features in map(compute_features, scored_records) if features.scores]
    training = [record for record in records if record.is_training]
    held_out = [record for record in records if not record.is_training]
    if not (training and held_out):
        return MembershipFile(result=_explain_not_run(header, bool(training)), max_auc=max_auc)

    samples = _collect_samples(training, held_out)
    scores, confounds = evaluate_scores(samples, seed), check_confounds(records)
    status, reason, action = _decide_status(scores, confounds, max_auc)
    if header.reference_unavailable:
        reason += " Without a reference model, only the loss was tested, which is usually the weakest score."
        action = action or header.reference_unavailable.action
    result = AttackResult(
        name=MEMBERSHIP_INFERENCE,
        status=status,
        reason=reason,
        action=action,
        sample_size=len(training),
        control_size=len(held_out),
        metrics=_collect_metrics(scores) | {"max_auc": max_auc},
    )
    keys = [(score.name, score.turns) for score in scores]
    exposures = _rank_records(training, keys, samples[keys[0]])
    return MembershipFile(result=result, max_auc=max_auc, scores=scores, confounds=confounds, records=exposures)


def _explain_not_run(header: ScoresHeader, has_training_records: bool) -> AttackResult:
    if header.unavailable:
        reason, action = header.unavailable.reason, header.unavailable.action
    elif not has_training_records:
        reason, action = "No training record has a scored token.", None
    elif header.counts.held_out_documents:
        reason, action = "Every held-out record is empty or a copy of a training record.", RANDOM_SPLIT_ACTION
    else:
        reason, action = "There are no held-out records to compare with.", RANDOM_SPLIT_ACTION
    return AttackResult(name=MEMBERSHIP_INFERENCE, status="not run", reason=reason, action=action)


def _collect_samples(training: list[RecordFeatures], held_out: list[RecordFeatures]) -> dict[FeatureKey, ScoreSample]:
    """Return the values of each score that records of both sets have."""
    held_out_keys = {key for record in held_out for key in record.scores}
    keys = dict.fromkeys(key for record in training for key in record.scores if key in held_out_keys)
    return {
        key: ScoreSample(
            *(np.array([item.scores.get(key, np.nan) for item in items]) for items in (training, held_out))
        )
        for key in keys
    }


def _decide_status(
    scores: Sequence[ScoreResult], confounds: Sequence[ConfoundResult], max_auc: float
) -> tuple[AttackStatus, str, str | None]:
    """Return the status, the reason and the action. A pass requires every interval to end at or below `max_auc`."""
    if confound := describe_confound(confounds):
        return "undecided", f"{confound} {_describe_auc(scores[0])}, which may have that cause.", RANDOM_SPLIT_ACTION
    if failed := [score for score in scores if score.auc.low > max_auc]:
        action = (
            "Train for fewer epochs, at a lower learning rate or with differential privacy; removing single records "
            "does not help. If membership is not sensitive, raise --max-membership-auc."
        )
        return "failed", f"{_describe_auc(failed[0])}, above the limit of {max_auc:g}.", action
    if scores[-1].auc.high < _MAX_INVERTED_AUC and scores[0].auc.low <= 0.5:
        reason = f"{_describe_auc(scores[-1])}: the model knows the held-out records better than the training records."
        return "undecided", reason, "Check that --data and --held-out are not swapped."
    if undecided := [score for score in scores if score.auc.high > max_auc]:
        reason = f"{_describe_auc(undecided[0])}, so it may be above the limit of {max_auc:g}."
        action = "Use more --held-out records and a higher --budget to narrow the interval, or train for fewer epochs."
        return "undecided", reason, action
    return "passed", f"{_describe_auc(scores[0])}. No score's interval exceeds the limit of {max_auc:g}.", None


def _describe_auc(score: ScoreResult) -> str:
    return (
        f"The {score.name} score on {score.turns} tells {score.training_count:,} training from "
        f"{score.held_out_count:,} held-out records with an AUC of {score.auc.value:.2f} "
        f"(95% interval {score.auc.low:.2f} to {score.auc.high:.2f})"
    )


def _collect_metrics(scores: Sequence[ScoreResult]) -> dict[str, float]:
    """Return the best AUC and TPRs. The maxima of simultaneous bounds are the bounds of the maximum."""
    statistics: dict[str, list[BoundedValue]] = {"auc": [score.auc for score in scores]}
    for index, fpr in enumerate(FALSE_POSITIVE_RATES):
        rates = (score.operating_points[index].tpr for score in scores)
        statistics[f"tpr_at_{fpr * 100:g}_percent_fpr"] = [rate for rate in rates if rate]
    metrics = {}
    for name, values in statistics.items():
        if values:
            metrics[name] = max(item.value for item in values)
            metrics[f"{name}_low"] = max(item.low for item in values)
            metrics[f"{name}_high"] = max(item.high for item in values)
    return metrics


def _rank_records(
    training: list[RecordFeatures], keys: list[FeatureKey], best_sample: ScoreSample
) -> list[RecordExposure]:
    """Return the scores `keys` of each of `training`, by descending `best_sample`. Records without it are last."""
    held_out_scores = np.sort(best_sample.held_out[~np.isnan(best_sample.held_out)])
    training_scores = np.nan_to_num(best_sample.training, nan=-np.inf)
    rates = (1 - np.searchsorted(held_out_scores, training_scores) / len(held_out_scores)).tolist()
    return [
        RecordExposure(training[index].doc_ix, [training[index].scores.get(key) for key in keys], rates[index])
        for index in np.argsort(-training_scores, kind="stable")
    ]
