"""Evaluation of --fail-if conditions against scores. docs/audit.md lists the operand syntax."""

from collections.abc import Mapping

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.analysis.propensity import Scores
from propme.config.condition import EXTRACTION, VERDICT_SCOPES, Condition, ConditionResult
from propme.errors import PropMeError

VerdictOperands = Mapping[str, float | None]  # By name, such as "counts.secrets". None if it was not measured.
_STATISTICS = ("value", "low", "high")


def get_required_metrics(condition: Condition) -> list[str]:
    """Return the summary metrics that must be scored to evaluate `condition`."""
    names = [comparison.name for comparison in condition.comparisons]
    return [name[1] for name in names if name[0] not in (EXTRACTION, *VERDICT_SCOPES)]


def evaluate_condition(
    condition: Condition, scores: Scores, verdict_operands: VerdictOperands | None = None
) -> ConditionResult:
    """Evaluate `condition` against `scores` and `verdict_operands`."""
    return condition.evaluate(lambda operand: _resolve_operand(operand, scores, verdict_operands))


def _resolve_operand(
    operand: tuple[str, ...], scores: Scores, verdict_operands: VerdictOperands | None
) -> float | None:
    """Return the value of SETTING.METRIC[.propensity|.excess][.value|.low|.high], or None if it was not measured.

    SETTING may also be `extraction`, with a measure as METRIC, or the operand may be one of `verdict_operands`.
    """
    scope, key, *parts = operand
    if scope in VERDICT_SCOPES and verdict_operands is not None:
        return verdict_operands[_require_key(".".join(operand), verdict_operands, operand)]
    statistic = parts.pop() if parts and parts[-1] in _STATISTICS else "value"
    estimates = _get_estimates(scope, key, scores, operand)
    estimate = estimates[_require_key(".".join(parts) or "value", estimates, operand)]
    if scope in scores.run and scores.run[scope].get_unmeasured_reason(key):
        return None  # The paper's metrics are 0 instead of null when unmeasured.
    if statistic == "value":
        return estimate.value
    return estimate.interval[statistic == "high"] if estimate.interval else None


def _get_estimates(scope: str, key: str, scores: Scores, operand: tuple[str, ...]) -> dict[str, Estimate]:
    """Return the estimates of the metric `key` in `scope`: "value" and, if available, "propensity" and "excess"."""
    if scope == EXTRACTION and scores.extraction:
        overall = scores.extraction.overall
        estimates = {"value": overall.values[_require_key(key, overall.values, operand)]}
        excesses = [*overall.get_excesses(key).values()]
    else:
        estimates = {"value": scores.values[_require_key(scope, scores.values, operand)][key]}
        if scope in scores.propensities:
            estimates["propensity"] = scores.propensities[scope][key]
        excesses = [*scores.get_excesses(scope, key).values()]
    if excesses:
        estimates["excess"] = max(excesses, key=_get_chance_level).difference
    return estimates


def _get_chance_level(excess: Excess) -> float:
    return -1 if excess.chance_level.value is None else excess.chance_level.value


def _require_key(key: str, available: Mapping[str, object], operand: tuple[str, ...]) -> str:
    if key not in available:
        raise PropMeError(
            f"--fail-if {'.'.join(operand)}: unknown name {key!r}; expected one of {', '.join(available)}"
        )
    return key
