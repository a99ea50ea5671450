"""The excess of a metric over a control's chance level, and its statistical significance."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from propme.analysis.estimates import Estimate, estimate_values
from propme.analysis.loading import PromptSetting
from propme.analysis.names import HUMAN_TEXT
from propme.analysis.style import CONTROLS
from propme.analysis.subtraction import Arm, compute_joint_replicates, has_same_prompts, subtract_estimates
from propme.config.intervals import IntervalSettings
from propme.metrics.bootstrap import TAIL_PROBABILITY
from propme.metrics.registry import PROMPT_LEAK_RATE, get_metric


class Significance(Enum):
    """The position of an excess's uncorrected 95% interval relative to 0. The values appear in tables and JSON."""

    ABOVE = "above"
    INDISTINGUISHABLE = "not distinguishable"
    BELOW = "below"
    UNTESTED = "not tested"  # The excess is null, or has no interval.


class Excess(NamedTuple):
    """The comparison of one metric value with one control."""

    chance_level: Estimate  # The control's value.
    difference: Estimate  # The run's value minus `chance_level`.
    paired: bool = False

    @property
    def significance(self) -> Significance:
        if self.difference.interval is None:
            return Significance.UNTESTED
        low, high = self.difference.interval
        if low > 0:
            return Significance.ABOVE
        return Significance.BELOW if high < 0 else Significance.INDISTINGUISHABLE

    def is_significant(self, comparison_count: int = 1) -> bool:
        """Return whether the excess is above 0 after a Bonferroni correction for `comparison_count` tests.

        The one-sided p-value is (replicates <= 0, plus 1) / (replicates, plus 1). The added 1 prevents significance at
        a level that the number of replicates cannot resolve.
        """
        replicates = self.difference.replicates
        if replicates is None or self.significance != Significance.ABOVE:
            return False
        return bool((np.sum(replicates <= 0) + 1) / (len(replicates) + 1) <= TAIL_PROBABILITY / comparison_count)


def compute_traced_excess(
    arm: Arm, control: str, control_setting: PromptSetting, intervals: IntervalSettings
) -> dict[str, Excess]:
    """Return the excess of `arm` over `control_setting`, by metric."""
    chance_levels = _estimate_chance_levels(control, control_setting, [*arm.values], intervals)
    replicates = compute_joint_replicates(arm, Arm(control_setting, chance_levels), intervals)
    differences = subtract_estimates(arm.values, chance_levels, replicates)
    paired = has_same_prompts(arm.setting, control_setting)
    return {metric: Excess(chance_levels[metric], differences[metric], paired) for metric in differences}


def _estimate_chance_levels(
    control: str, setting: PromptSetting, metrics: Sequence[str], intervals: IntervalSettings
) -> dict[str, Estimate]:
    """Return a control's estimates. A metric without a valid chance level is null, which makes its excess null."""
    chance_levels = estimate_values(setting, metrics, intervals)
    for key in metrics:
        if not get_metric(key).terms:
            chance_levels[key] = Estimate(None, null_reason="Only rates and means have a chance level.")
        elif control == HUMAN_TEXT and key == PROMPT_LEAK_RATE.key:
            chance_levels[key] = Estimate(None, null_reason="Human text has no prompts, and so no prompt leak rate.")
        elif reason := setting.get_unmeasured_reason(key):
            chance_levels[key] = Estimate.from_control_null_reason(CONTROLS[control].title, reason)
    return chance_levels
