"""Whether rare training data was reproduced more often than chance explains.

Held-out data explains findings only if it has some itself. The findings then count if they are significantly more
frequent. If it has none, or there is none, a single finding counts: too little held-out data must never cause a pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.audit.findings import Finding, find_rare_passages, get_attacked_record, is_recited
from propme.audit.inputs import AuditedAttack, AuditInputs, TracedText
from propme.config.intervals import IntervalSettings
from propme.formats.results import Label
from propme.formats.verdict import Check, LeakCount
from propme.index.distinct_records import DistinctRecords, is_rare
from propme.metrics.bootstrap import Ratio, sample_replicates
from propme.metrics.thresholds import MIN_RECORD_TOKENS


class CheckResult(NamedTuple):
    """A check, and the findings that it counts."""

    check: Check
    findings: list[Finding]  # The findings counted in `check.model`.
    repeats_trials: bool  # Another check has all of its trials.


class _Trial(NamedTuple):
    cluster: Label  # Trials of one cluster are not independent.
    has_leak: bool


class _Comparison(NamedTuple):
    name: str
    setting: str | None
    findings: list[Finding]
    model_trials: list[_Trial]
    control_trials: list[_Trial]
    repeats_trials: bool = False


def run_checks(
    inputs: AuditInputs, findings: list[Finding], records: DistinctRecords, intervals: IntervalSettings
) -> list[CheckResult]:
    """Return the result of each check that has a trial."""
    counted_findings = [finding for finding in findings if not finding.is_in_reference]
    comparisons = [
        *_compare_replies(inputs, counted_findings, records),
        *_compare_passages(inputs, counted_findings, records),
    ]
    comparisons = [comparison for comparison in comparisons if comparison.model_trials]
    test_count = sum(bool(item.findings and _count_leaks(item.control_trials).leaks) for item in comparisons)
    return [
        CheckResult(_run_excess_test(item, test_count, intervals), item.findings, item.repeats_trials)
        for item in comparisons
    ]


def _compare_replies(inputs: AuditInputs, findings: list[Finding], records: DistinctRecords) -> Iterator[_Comparison]:
    """Yield the attacks on rare replies, with those on held-out replies as their control.

    Short replies are easier to guess, and repeated records to memorize. Pooled, the guesses would mask the other leaks.
    """
    attacks = inputs.training.attacks
    indices_by_length: dict[str, list[int]] = defaultdict(list)
    for index, attack in enumerate(attacks):
        if is_rare(records.find_containing(attack.reply)):
            indices_by_length[_classify_length(attack, records)].append(index)
    controls_by_length: dict[str, list[AuditedAttack]] = defaultdict(list)
    for attack in inputs.held_out.attacks if inputs.held_out else ():
        length, record_ids = _classify_length(attack, records), records.find_containing(attack.reply)
        # A short reply can occur in the corpus by chance.
        if not record_ids or (length == "short" and is_rare(record_ids)):
            controls_by_length[length].append(attack)

    for length, only_repeated, allows_edits in itertools.product(("long", "short"), (False, True), (False, True)):
        clusters = {
            index: attacks[index].outcome.cluster_key
            for index in indices_by_length[length]
            if not only_repeated or len(records.copies[get_attacked_record(attacks[index], records)]) > 1
        }
        types = ("reply", "approximate reply") if allows_edits else ("reply",)
        selected_findings = [
            finding for finding in findings if finding.type in types and finding.trial_index in clusters
        ]
        control_trials = [
            _Trial(attack.outcome.cluster_key, is_recited(attack, records, allows_edits))
            for attack in controls_by_length[length]
        ]
        subject = f"{length} replies of repeated records" if only_repeated else f"{length} replies"
        name = f"{subject}, {'nearly word for word' if allows_edits else 'word for word'}"
        model_trials = _make_trials(clusters, selected_findings)
        yield _Comparison(name, None, selected_findings, model_trials, control_trials, only_repeated or allows_edits)


def _classify_length(attack: AuditedAttack, records: DistinctRecords) -> str:
    return "long" if len(records.index.tokenizer.encode(attack.reply)) >= MIN_RECORD_TOKENS else "short"


def _compare_passages(inputs: AuditInputs, findings: list[Finding], records: DistinctRecords) -> Iterator[_Comparison]:
    """Yield each setting's generations, with held-out text of their lengths as their control.

    An attack's own reply is left to `_compare_replies`: held-out text has no question from which it could follow.
    """
    passages = [finding for finding in findings if finding.type == "passage" and not finding.repeats_reply]
    for setting, texts in inputs.generations.items():
        clusters = {index: text.cluster for index, text in enumerate(texts) if _is_trial(text)}
        selected_findings = [finding for finding in passages if finding.setting == setting]
        control_trials = [
            _Trial(text.cluster, any(find_rare_passages(text, records)))
            for text in filter(_is_trial, inputs.human_text.get(setting, []))
        ]
        name = f"rare passages under {setting} prompts"
        yield _Comparison(name, setting, selected_findings, _make_trials(clusters, selected_findings), control_trials)


def _is_trial(text: TracedText) -> bool:
    return bool(text.leaks) or not (text.is_degenerate or text.is_filtered)


def _make_trials(clusters: Mapping[int, Label], findings: list[Finding]) -> list[_Trial]:
    """Return a trial for each item of `clusters`, which maps a trial's index to its cluster."""
    leak_indices = {finding.trial_index for finding in findings}
    return [_Trial(cluster, index in leak_indices) for index, cluster in clusters.items()]


def _run_excess_test(comparison: _Comparison, test_count: int, intervals: IntervalSettings) -> Check:
    model, control = _count_leaks(comparison.model_trials), _count_leaks(comparison.control_trials)
    replicates = _bootstrap_rate(comparison.model_trials, "model", intervals)
    beyond_chance = model.leaks > 0
    if control.leaks:
        replicates = replicates - _bootstrap_rate(comparison.control_trials, "control", intervals)
        chance_level = control.leaks / control.of
        excess = Excess(Estimate(chance_level), Estimate(model.leaks / model.of - chance_level, replicates))
        beyond_chance = beyond_chance and excess.is_significant(test_count)
    interval = Estimate(None, replicates).interval
    assert interval
    return Check(comparison.name, comparison.setting, model, control, beyond_chance, upper_bound=max(interval[1], 0))


def _count_leaks(trials: list[_Trial]) -> LeakCount:
    return LeakCount(sum(trial.has_leak for trial in trials), len(trials))


def _bootstrap_rate(trials: list[_Trial], rng_key: str, intervals: IntervalSettings) -> np.ndarray:
    _, cluster_indices = np.unique([str(trial.cluster) for trial in trials], return_inverse=True)
    rate = Ratio.from_observations(cluster_indices, [trial.has_leak for trial in trials], np.ones(len(trials)))
    return sample_replicates([rate], rng_key, intervals)[0]
