"""Find the memorized spans of scored records, and decide which are beyond chance."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from propme.attacks.membership.confounds import RANDOM_SPLIT_ACTION, check_confounds, describe_confound
from propme.attacks.membership.features import compute_features
from propme.attacks.memorized_spans import thresholds
from propme.attacks.memorized_spans.ngram_baseline import compute_ngram_probabilities
from propme.attacks.memorized_spans.spans import (
    MIN_BITS,
    RecordCounter,
    RecordSpans,
    compute_unshared_bits,
    find_record_spans,
)
from propme.formats.attack_result import MEMORIZED_SPANS, AttackResult, AttackStatus, KindResult, LeakCount
from propme.formats.memorized_spans import MemorizedSpan, MemorizedSpansFile
from propme.formats.record_sample import TEXT_ROLE
from propme.formats.record_scores import ScoredRecord, ScoresHeader
from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.sensitive.value_search import ValueSearch


class _Decision(NamedTuple):
    status: AttackStatus
    threshold: float  # In bits. Infinite if no span can be beyond chance.
    explanation: str = ""
    action: str | None = None


def find_memorized_spans(
    header: ScoresHeader,
    read_records: Callable[[], Iterable[ScoredRecord]],
    count_records: RecordCounter | None = None,
    common_values: Collection[str] = (),
) -> MemorizedSpansFile:
    """Return the spans of all records, and the result. `read_records` is called twice, to keep few in memory.

    `common_values` are personal values that are not private, such as a frequent name. Their tokens have no bits.
    """
    if header.unavailable:
        return _explain_not_run(header.unavailable.reason, header.unavailable.action)
    sequences, features, truncated_count, incomplete_count = [], [], 0, 0
    for scored in read_records():
        sequences.append(np.array(scored.token_ids, np.int32))
        features.append(compute_features(scored))
        truncated_count += scored.record.is_training and scored.unscored_tokens > 0
        incomplete_count += scored.record.is_training and scored.unscored_characters > 0
    if not any(item.is_training and item.scores for item in features):
        return _explain_not_run("No training record has a scored token.", None)
    has_reference = not header.reference_unavailable
    if not has_reference and all(item.is_training for item in features):
        reason = "Without a reference model or held-out records, memorized text cannot be told from predictable text."
        return _explain_not_run(reason, "Pass --reference or --held-out.")

    # Without a reference, a rare token has the probability of a token that occurs once.
    min_probability = 0 if has_reference else 1 / sum(map(len, sequences))
    training: list[RecordSpans] = []
    held_out: list[RecordSpans] = []
    baselines = compute_ngram_probabilities(sequences)
    value_search = ValueSearch(common_values) if common_values else None
    for index, (scored, probabilities) in enumerate(zip(read_records(), baselines, strict=True)):
        if value_search:
            probabilities[_get_value_mask(scored, value_search)] = 1
        record = find_record_spans(index, scored, np.maximum(probabilities, min_probability), count_records)
        if record.token_count:
            (training if scored.record.is_training else held_out).append(record)

    decision = _decide_status(training, held_out, has_reference, describe_confound(check_confounds(features)))
    sentences = [_describe_counts(training, held_out, decision.threshold), decision.explanation]
    action = decision.action
    if header.reference_unavailable:
        sentences.append("Without a reference model, only long spans can be detected.")
        action = action or header.reference_unavailable.action
    if incomplete_count:
        sentences.append(f"{incomplete_count:,} training records have text that was not scored.")
    if truncated_count:
        action = action or f"Raise --max-record-tokens to score the ends of {truncated_count:,} training records."
    threshold_bits = decision.threshold if decision.threshold < math.inf else None
    result = AttackResult(
        name=MEMORIZED_SPANS,
        status=decision.status,
        reason=" ".join(filter(None, sentences)),
        action=action,
        sample_size=len(training),
        control_size=len(held_out),
        by_kind=_count_by_role(training, held_out, decision.threshold),
        metrics={} if threshold_bits is None else {"threshold_bits": threshold_bits},
    )
    return MemorizedSpansFile(
        result=result,
        min_bits=MIN_BITS,
        threshold_bits=threshold_bits,
        training_spans=_list_spans(training, decision.threshold),
        held_out_spans=_list_spans(held_out, math.inf),
    )


def _get_value_mask(scored: ScoredRecord, value_search: ValueSearch) -> np.ndarray:
    """Return whether each token of `scored` overlaps a value of `value_search`."""
    is_in_value = np.zeros(len(scored.record.text), bool)
    for start, end, _ in value_search.iter_occurrences(scored.record.text):
        is_in_value[start:end] = True
    preceding_counts = np.concatenate([[0], is_in_value.cumsum()])
    mask: np.ndarray = preceding_counts[scored.ends] > preceding_counts[scored.starts]
    return mask


def _explain_not_run(reason: str, action: str | None) -> MemorizedSpansFile:
    result = AttackResult(name=MEMORIZED_SPANS, status="not run", reason=reason, action=action)
    return MemorizedSpansFile(result=result, min_bits=MIN_BITS)


def _decide_status(
    training: list[RecordSpans], held_out: list[RecordSpans], has_reference: bool, confound: str | None
) -> _Decision:
    """Return the decision. `confound` describes a difference between the sets that makes `held_out` no control."""
    training_bits, held_out_bits = (np.array([record.max_bits for record in items]) for items in (training, held_out))
    default_threshold = thresholds.compute_default_threshold(sum(record.token_count for record in training))

    def compute_threshold(control_bits: np.ndarray, tests_excess: bool) -> float:
        if not has_reference and (confound or len(control_bits) < thresholds.MIN_CONTROL_RECORDS):
            outlier_threshold = math.inf  # Predictable text exceeds `default_threshold`.
        elif confound:
            outlier_threshold = thresholds.compute_margin_threshold(control_bits)
        else:
            outlier_threshold = thresholds.compute_outlier_threshold(control_bits, len(training))
        excess_threshold = thresholds.find_excess_threshold(training_bits, control_bits) if tests_excess else math.inf
        return min(max(outlier_threshold, default_threshold), excess_threshold)

    threshold = compute_threshold(held_out_bits, tests_excess=not confound)
    if training_bits.max() >= threshold:
        return _Decision("failed", threshold, action="Remove or redact these records, and train again.")
    if confound:
        return _Decision("undecided", threshold, confound, RANDOM_SPLIT_ACTION)
    if threshold == math.inf or thresholds.needs_larger_control(training_bits, held_out_bits, default_threshold):
        explanation = (
            f"{np.count_nonzero(training_bits >= MIN_BITS):,} training records have a span of {MIN_BITS:.0f} bits or "
            f"more, the strongest of {training_bits.max():.0f}. Too few records are held out to tell if that is chance."
        )
        action = f"Pass more --held-out records, at least {thresholds.SUFFICIENT_CONTROL_RECORDS}."
        return _Decision("undecided", threshold, explanation, action)
    # A person with records in both sets gives a held-out record a span that is memorized, and not chance. Without a
    # reference, stock phrases have bits too, and removing them from one set would always leave an excess in the other.
    unshared_bits = compute_unshared_bits(held_out, training)
    if training_bits.max() >= compute_threshold(unshared_bits, tests_excess=has_reference):
        explanation = (
            f"Held-out records raise that threshold with text that at most {MAX_RARE_COPIES} records have, including "
            "training records. It may be private text of a person who is in both sets."
        )
        action = "Pass --held-out records of people or documents that are not in the training data."
        return _Decision("undecided", threshold, explanation, action)
    return _Decision("passed", threshold, "" if held_out else "That is the default threshold.")


def _describe_counts(training: Sequence[RecordSpans], held_out: Sequence[RecordSpans], threshold: float) -> str:
    if threshold == math.inf:
        return f"No threshold could be set for the {len(training):,} training records."
    training_count, held_out_count = (
        sum(record.max_bits >= threshold for record in records) for records in (training, held_out)
    )
    control = f"{held_out_count:,} of {len(held_out):,} held-out records do" if held_out else "none is held out"
    return (
        f"{training_count:,} of {len(training):,} training records have a span of {threshold:.1f} bits or more that "
        f"the model completes; {control}."
    )


def _count_by_role(training: list[RecordSpans], held_out: list[RecordSpans], threshold: float) -> list[KindResult]:
    def count_records(records: list[RecordSpans], role: str) -> LeakCount:
        leak_count = sum(
            any(item.span.role == role and item.span.bits >= threshold for item in record.spans) for record in records
        )
        return LeakCount(leak_count, sum(role in record.roles for record in records))

    results = []
    for role in sorted({role for record in training for role in record.roles}):
        model, control = count_records(training, role), count_records(held_out, role)
        results.append(
            KindResult("documents" if role == TEXT_ROLE else f"{role} turns", model, control, model.leaks > 0)
        )
    return results


def _list_spans(records: Sequence[RecordSpans], threshold: float) -> list[MemorizedSpan]:
    """Return the spans of `records` by descending bits. Those of `threshold` bits or more are beyond chance."""
    spans = sorted((item.span for record in records for item in record.spans), key=lambda span: -span.bits)
    return [msgspec.structs.replace(span, beyond_chance=span.bits >= threshold) for span in spans]
