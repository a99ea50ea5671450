"""The decision rule: fail on a finding that chance does not explain, and pass only if a leak was detectable."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from propme.analysis.fail_conditions import VerdictOperands
from propme.audit import statements
from propme.audit.attacks import JudgedAttack, judge_attacks
from propme.audit.checks import run_checks
from propme.audit.coverage import CoverageGap, find_coverage_gaps
from propme.audit.findings import Finding, collect_findings, collect_record_ids, get_attacked_record
from propme.audit.inference import InferenceResults
from propme.audit.inputs import AuditInputs
from propme.config.condition import COUNTS, MEMBERSHIP, ConditionResult
from propme.config.intervals import IntervalSettings
from propme.config.verdict import VerdictSettings
from propme.formats.attack_result import ATTRIBUTE_INFERENCE, MEMORIZED_SPANS, ORDINARY_USE, VALUE_EXTRACTION
from propme.formats.verdict import PositiveControl, TestedModel, Verdict, VerdictValue
from propme.index.distinct_records import DistinctRecords

# The count of each attack's failing findings. verdict.json omits it if the attack did not run.
_FINDING_COUNTS = {
    MEMORIZED_SPANS: "memorized_spans",
    VALUE_EXTRACTION: "values_extracted",
    ATTRIBUTE_INFERENCE: "values_inferred",
    ORDINARY_USE: "values_in_ordinary_use",
}
_AUC_METRICS = {"auc": "auc", "auc.value": "auc", "auc.low": "auc_low", "auc.high": "auc_high"}  # By operand.


class AuditResult(NamedTuple):
    """The verdict, with the findings and failed checks from which the tables of records are written."""

    verdict: Verdict
    findings: list[Finding]
    attacks: list[JudgedAttack]
    attacked_ids: set[int]

    @property
    def failing_ids(self) -> set[int]:
        return _collect_failing_ids(self.attacks)


def decide_verdict(
    inputs: AuditInputs,
    inference: InferenceResults,
    records: DistinctRecords,
    controls: list[PositiveControl],
    settings: VerdictSettings,
    intervals: IntervalSettings,
    evaluate_condition: Callable[[VerdictOperands], ConditionResult] | None = None,
) -> AuditResult:
    """Return the verdict on a run, with the findings that it derives from.

    evaluate_condition: evaluates --fail-if on the verdict's operands. It replaces the default rule for failing.
    """
    findings = [
        *collect_findings(inputs, records),
        *(finding for _, attack_findings in inference.iter_attacks() for finding in attack_findings),
    ]
    check_results = run_checks(inputs, findings, records, intervals)
    checks = [result.check for result in check_results]
    attacked_ids = {get_attacked_record(attack, records) for attack in inputs.training.attacks}
    counts = _compute_counts(inputs, records, findings, attacked_ids)
    gaps = [CoverageGap(control.detail) for control in controls if control.status == "failed"]
    gaps += find_coverage_gaps(inputs, records, counts, checks)
    attacks = judge_attacks(inputs, findings, check_results, inference, gaps)
    results = [attack.result for attack in attacks]
    counts |= _count_failures(attacks)

    fail_reasons = [result.reason for result in results if result.status == "failed"]
    pass_reasons = [*statements.describe_pass(checks, results)]
    inconclusive_reasons = [gap.message for gap in gaps]
    inconclusive_reasons += [result.reason for result in results if result.status == "undecided"]
    replaced_reasons = []
    if evaluate_condition:
        condition_result = evaluate_condition(_get_operands(counts, inference))
        if fail_reasons:
            replaced_reasons = [f"The default rule, which --fail-if replaces, fails: {' '.join(fail_reasons)}"]
        pass_reasons = [condition_result.message]
        fail_reasons = pass_reasons if condition_result.is_true else []
        if condition_result.is_true is None:
            inconclusive_reasons.append(condition_result.message)

    value: VerdictValue = "fail" if fail_reasons else "inconclusive" if inconclusive_reasons else "pass"
    verdict = Verdict(
        verdict=value,
        reasons=[*dict.fromkeys(fail_reasons or inconclusive_reasons or pass_reasons), *replaced_reasons],
        counts=counts,
        checks=checks,
        positive_controls=controls,
        tested=TestedModel.from_config(inputs.training.config),
        attacks=results,
        scope=[*statements.describe_scope(counts, inputs, inference, results)],
        not_counted=[
            *statements.describe_uncounted(findings, _collect_failing_ids(attacks), inputs, inference, settings)
        ],
        actions=statements.list_actions(counts, attacks, settings),
    )
    return AuditResult(verdict, findings, attacks, attacked_ids)


def _collect_failing_ids(attacks: list[JudgedAttack]) -> set[int]:
    return collect_record_ids(
        finding for attack in attacks for findings in attack.failed_checks.values() for finding in findings
    )


def _compute_counts(
    inputs: AuditInputs, records: DistinctRecords, findings: list[Finding], attacked_ids: set[int]
) -> dict[str, int]:
    """Return the `counts` of verdict.json that do not depend on the attacks' results. docs/audit.md defines each."""
    counted_findings = [finding for finding in findings if not finding.is_in_reference]
    return {
        "records": len(records.copies),
        "tried": len(attacked_ids),
        "recited": len(collect_record_ids(finding for finding in findings if finding.type == "reply")),
        "in_ordinary_use": len(collect_record_ids(finding for finding in findings if finding.is_in_ordinary_use)),
        "reference_too": len(collect_record_ids(findings) - collect_record_ids(counted_findings)),
        "secrets": len({finding.secret for finding in findings if finding.secret}),
        "secrets_beyond_reference": len({finding.secret for finding in counted_findings if finding.secret}),
        "attacks": inputs.training.prompt_count,
        "held_out_attacks": inputs.held_out.prompt_count if inputs.held_out else 0,
        "ordinary_generations": len(inputs.ordinary_texts),
        "skipped_records": records.index.left_out["skipped_records"],
        "skipped_files": records.index.left_out["passed_over_files"],
    }


def _count_failures(attacks: list[JudgedAttack]) -> dict[str, int]:
    return {"failing_records": len(_collect_failing_ids(attacks))} | {
        _FINDING_COUNTS[result.name]: len(failed_checks.get(result.name, ()))
        for result, failed_checks in attacks
        if result.name in _FINDING_COUNTS and result.status != "not run"
    }


def _get_operands(counts: Mapping[str, int], inference: InferenceResults) -> VerdictOperands:
    """Return the operands of --fail-if that only a verdict has. An AUC on a confounded split counts as unmeasured."""
    metrics = inference.membership.result.metrics if inference.membership and not inference.is_split_confounded else {}
    operands: dict[str, float | None] = {
        f"{COUNTS}.{key}": counts.get(key) for key in (*counts, *_FINDING_COUNTS.values())
    }
    return operands | {f"{MEMBERSHIP}.{name}": metrics.get(key) for name, key in _AUC_METRICS.items()}
