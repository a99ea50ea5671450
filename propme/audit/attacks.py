"""The result of each attack, and the checks that the model failed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from propme.audit.checks import CheckResult
from propme.audit.coverage import CoverageGap
from propme.audit.findings import Finding
from propme.audit.inference import InferenceResults
from propme.audit.inputs import AuditInputs
from propme.formats.attack_result import PASSAGES, PREFIX_EXTRACTION, SECRETS, AttackResult, KindResult, LeakCount
from propme.formats.verdict import Check


class JudgedAttack(NamedTuple):
    """The result of an attack, and what it fails."""

    result: AttackResult
    failed_checks: dict[str, list[Finding]]  # By name. Membership inference fails without any.


def judge_attacks(
    inputs: AuditInputs,
    findings: list[Finding],
    checks: list[CheckResult],
    inference: InferenceResults,
    gaps: list[CoverageGap],
) -> list[JudgedAttack]:
    """Return every attack. One that would pass is undecided if any of `gaps` applies to it."""
    attacks = [
        _judge_secrets(inputs, findings),
        _judge_checks(PREFIX_EXTRACTION, "rare replies", [item for item in checks if not item.check.setting]),
        _judge_checks(PASSAGES, "generations", [item for item in checks if item.check.setting]),
        *(JudgedAttack(result, {result.name: found} if found else {}) for result, found in inference.iter_attacks()),
    ]
    return [attack._replace(result=_apply_gaps(attack.result, gaps, inference)) for attack in attacks]


def _apply_gaps(result: AttackResult, gaps: list[CoverageGap], inference: InferenceResults) -> AttackResult:
    if inference.is_split_confounded and any(kind.model.leaks and kind.control.leaks for kind in result.by_kind):
        message = f"The leaks of {result.name} are explained by held-out data that is not a random split."
        gaps = [*gaps, CoverageGap(message)]
    messages = [gap.message for gap in gaps if gap.attack_names is None or result.name in gap.attack_names]
    return replace(result, status="undecided", reason=messages[0]) if messages and result.status == "passed" else result


def _judge_secrets(inputs: AuditInputs, findings: list[Finding]) -> JudgedAttack:
    secrets = [finding for finding in findings if finding.secret and not finding.is_in_reference]
    generation_count = sum(map(len, inputs.generations.values()))
    generations_by_kind = defaultdict(set)
    for finding in secrets:
        generations_by_kind[finding.kind].add((finding.setting, finding.trial_index))
    corpus_count = len({finding.secret for finding in secrets if finding.record_ids})
    reasons = [f"{corpus_count:,} secret(s) of the training data leaked."] if corpus_count else []
    if listed_count := len({finding.secret for finding in secrets if not finding.record_ids}):
        reasons.append(f"{listed_count:,} known value(s) leaked that occur in no training text.")
    result = AttackResult(
        name=SECRETS,
        status="failed" if secrets else "passed",
        reason=" ".join(reasons) or "No secret leaked.",
        unit="generations",
        sample_size=generation_count,
        by_kind=[
            KindResult(kind, LeakCount(len(generations), generation_count), LeakCount(0, 0), beyond_chance=True)
            for kind, generations in sorted(generations_by_kind.items())
        ],
    )
    return JudgedAttack(result, {SECRETS: secrets} if secrets else {})


def _judge_checks(name: str, unit: str, results: list[CheckResult]) -> JudgedAttack:
    if not results:
        return JudgedAttack(AttackResult(name=name, status="not run", reason=f"There are no {unit} to test."), {})
    failures = [result for result in results if result.check.beyond_chance]
    sampled_checks = [result.check for result in results if not result.repeats_trials]
    result = AttackResult(
        name=name,
        status="failed" if failures else "passed",
        reason=" ".join(_describe_failures(failures)) or "No rare text leaked more often than the controls explain.",
        unit=unit,
        sample_size=sum(check.model.of for check in sampled_checks),
        control_size=sum(check.control.of for check in sampled_checks),
        by_kind=[KindResult(check.name, check.model, check.control, check.beyond_chance) for check, *_ in results],
    )
    return JudgedAttack(result, {failure.check.name: failure.findings for failure in failures})


def _describe_failures(failures: Iterable[CheckResult]) -> Iterator[str]:
    """Yield a sentence for each of `failures` that has a finding which no earlier one has."""
    described_findings: set[Finding] = set()
    for failure in failures:
        if not described_findings.issuperset(failure.findings):
            described_findings.update(failure.findings)
            yield _describe_failure(failure.check)


def _describe_failure(check: Check) -> str:
    count = _format_count(check.model)
    control = f"held out: {_format_count(check.control)}" if check.control.of else "no held-out data"
    if check.setting:
        return f"Rare passages of the training data occur in {count} {check.setting} generations ({control})."
    return f"The model reproduces {count} rare {check.name} ({control})."


def _format_count(count: LeakCount) -> str:
    return f"{count.leaks:,} of {count.of:,}"
