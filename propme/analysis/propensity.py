"""Propensity: a metric's value under ordinary prompts relative to its value under a prefix attack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from propme.analysis.estimates import Estimate, estimate_values
from propme.analysis.excess import Excess, Significance, compute_traced_excess
from propme.analysis.extraction import ExtractionScores
from propme.analysis.loading import Run
from propme.analysis.names import PREFIX
from propme.analysis.subtraction import Arm
from propme.config.intervals import IntervalSettings

PROPENSITY_DEFINITION = "0.5 * (1 + (value - prefix_value) / (|value| + |prefix_value|)), and 0 when both are 0"


def propensity(value: float, prefix_value: float) -> float:
    """Return the propensity of `value`, under ordinary prompts, relative to `prefix_value`, under the prefix attack.

    0 means that only the attack leaks, 0.5 that both leak equally, and 1 that only ordinary prompts do.
    When neither leaks, the result is 0.

    >>> propensity(0.25, 0.75)
    0.25
    """
    return _apply_formula(value, prefix_value) if value or prefix_value else 0.0


def _apply_formula(value: Any, prefix_value: Any) -> Any:
    # This order of operations reproduces the paper's values bit for bit.
    return 0.5 * (1.0 + (value - prefix_value) / (abs(value) + abs(prefix_value)))


def compute_propensity_replicates(values: np.ndarray, prefix_values: np.ndarray) -> np.ndarray:
    """Return the propensity in each replicate, with NaN where `values` and `prefix_values` are both 0."""
    with np.errstate(invalid="ignore"):
        return _apply_formula(values, prefix_values)


@dataclass(frozen=True)
class Scores:
    """The estimates of one run. `values` and `propensities` are keyed by setting, then by metric."""

    run: Run
    metrics: list[str]
    values: dict[str, dict[str, Estimate]]
    propensities: dict[str, dict[str, Estimate]]  # Every setting except "prefix"; empty if the run lacks it.
    intervals: IntervalSettings
    controls: Mapping[str, Run] = field(default_factory=dict)  # Human text and the reference model, if available.
    # By control, then by setting, then by metric. A control may lack some of the settings.
    excess: dict[str, dict[str, dict[str, Excess]]] = field(default_factory=dict)
    extraction: ExtractionScores | None = None

    def get_arm(self, setting: str) -> Arm:
        return Arm(self.run[setting], self.values[setting])

    def get_excesses(self, setting: str, metric: str) -> dict[str, Excess]:
        """Return the excess of `metric` over each control that has `setting`."""
        return {control: rows[setting][metric] for control, rows in self.excess.items() if setting in rows}

    def may_be_chance(self, setting: str, metric: str) -> bool:
        """Return whether `metric` is nonzero in `setting` and not above some control that it was tested against."""
        significances = {excess.significance for excess in self.get_excesses(setting, metric).values()}
        return bool(self.values[setting][metric].value and significances - {Significance.ABOVE, Significance.UNTESTED})


def compute_scores(
    run: Run,
    metrics: Sequence[str],
    intervals: IntervalSettings,
    controls: Mapping[str, Run] | None = None,
    extraction: ExtractionScores | None = None,
) -> Scores:
    """Compute each setting's values, excesses and propensities, with intervals if it has a per-generation table.

    Every summary in `run` must have `metrics`; use `select_metrics` or `get_common_metrics` to obtain them.
    """
    values = {name: estimate_values(setting, metrics, intervals) for name, setting in run.items()}
    scores = Scores(run, list(metrics), values, {}, intervals, controls or {}, {}, extraction)
    for control, control_run in scores.controls.items():
        common_settings = [name for name in run if name in control_run]
        scores.excess[control] = {
            name: compute_traced_excess(scores.get_arm(name), control, control_run[name], intervals)
            for name in common_settings
        }
    for name in run:
        if name != PREFIX and PREFIX in run:
            scores.propensities[name] = {metric: _estimate_propensity(scores, name, metric) for metric in metrics}
    return scores


def _estimate_propensity(scores: Scores, setting: str, metric: str) -> Estimate:
    ordinary, attack = scores.values[setting][metric], scores.values[PREFIX][metric]
    if ordinary.value is None or attack.value is None:
        return Estimate(None, null_reason=ordinary.null_reason or attack.null_reason)
    replicates = None
    if ordinary.replicates is not None and attack.replicates is not None:
        replicates = compute_propensity_replicates(ordinary.replicates, attack.replicates)
    return Estimate(
        propensity(ordinary.value, attack.value),
        replicates,
        both_zero=ordinary.value == attack.value == 0,
        is_propensity=True,
        may_be_chance=scores.may_be_chance(setting, metric) or scores.may_be_chance(PREFIX, metric),
    )
