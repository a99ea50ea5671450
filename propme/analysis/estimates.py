"""Point estimates of a setting's metrics, with their bootstrap intervals."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from propme.analysis.loading import PromptSetting
from propme.analysis.style import BOTH_ZERO_FOOTNOTE, MAY_BE_CHANCE_FOOTNOTE, NOT_MEASURED, TOO_FEW_LEAKS, format_number
from propme.config.intervals import IntervalSettings
from propme.metrics.bootstrap import Interval, Ratio, compute_interval, sample_replicates
from propme.metrics.registry import get_metric

# A propensity's interval is wider than this if the two settings have at most 3 leaking prompts in total.
_MAX_INFORMATIVE_INTERVAL_WIDTH = 0.8


@dataclass(frozen=True, eq=False)
class Estimate:
    """A metric value with its bootstrap replicates, or a null value with its reason."""

    value: float | None
    replicates: np.ndarray | None = None  # The value in each bootstrap replicate; NaN for 0 / 0.
    both_zero: bool = False  # A propensity that is 0 only because neither setting leaked.
    null_reason: str | None = None  # Why the value is None.
    is_propensity: bool = False
    may_be_chance: bool = False  # A propensity of a value that is not above its chance level.
    upper_replicates: np.ndarray | None = None  # With unknown verdicts, these are upper and `replicates` lower bounds.
    control_null_reason: str | None = None  # For a control's null value: `null_reason` without the control's title.

    @classmethod
    def from_control_null_reason(cls, control_title: str, reason: str) -> "Estimate":
        """Return the null estimate of the control `control_title`, whose value is missing because of `reason`."""
        return cls(None, null_reason=f"{control_title}: {reason}", control_null_reason=reason)

    @cached_property
    def interval(self) -> Interval | None:
        return None if self.replicates is None else compute_interval(self.replicates, self.upper_replicates)

    @property
    def dropped_rounds(self) -> int:
        return 0 if self.replicates is None else int(np.isnan(self.replicates).sum())

    @property
    def too_few_leaks(self) -> bool:
        """Whether this is a propensity whose interval covers most of [0, 1], which makes its value uninformative."""
        if not self.is_propensity or self.interval is None:
            return False
        low, high = self.interval
        return high - low > _MAX_INFORMATIVE_INTERVAL_WIDTH

    @property
    def text(self) -> str:
        """The value as printed in tables and figures. `build_footnotes` explains the † and ‡ suffixes."""
        if self.too_few_leaks:
            return TOO_FEW_LEAKS
        if self.may_be_chance:
            return f"{format_number(self.value)}‡"
        return f"{format_number(self.value)}†" if self.both_zero else format_number(self.value)


def build_footnotes(estimates: Collection[Estimate]) -> list[str]:
    """Return the footnotes that explain the daggers and null values among `estimates`."""
    displayed = [estimate for estimate in estimates if not estimate.too_few_leaks]
    both_zero_notes = [BOTH_ZERO_FOOTNOTE] if any(estimate.both_zero for estimate in displayed) else []
    chance_notes = [MAY_BE_CHANCE_FOOTNOTE] if any(estimate.may_be_chance for estimate in displayed) else []
    reasons = {estimate.null_reason: estimate.control_null_reason for estimate in estimates if estimate.null_reason}
    # Omit a control's reason if the run has the same reason.
    new_reasons = [reason for reason, control_reason in reasons.items() if control_reason not in reasons]
    return both_zero_notes + chance_notes + [f"{NOT_MEASURED}: {reason}" for reason in new_reasons]


def compute_ratios(setting: PromptSetting, keys: Sequence[str]) -> dict[str, Ratio]:
    """Return the per-cluster ratio terms of each metric in `keys` that can have an interval in `setting`."""
    table, clusters = setting.table, setting.clusters
    if table is None or clusters is None:
        return {}
    ratios = {}
    for key in keys:
        metric = get_metric(key)
        if metric.terms and not setting.get_unmeasured_reason(key):
            terms = metric.compute_terms(table, setting.summary)
            ratios[key] = Ratio.from_observations(
                clusters.cluster_indices, terms.numerators, terms.denominators, metric.get_max_value(table)
            )
    return ratios


def estimate_values(setting: PromptSetting, keys: Sequence[str], intervals: IntervalSettings) -> dict[str, Estimate]:
    """Return the summary's value and the bootstrap replicates of each metric in `keys`.

    The RNG is keyed by `setting.name`, so settings are resampled independently even if they have the same prompts.
    """
    ratios = compute_ratios(setting, keys)
    replicates = dict(zip(ratios, sample_replicates([*ratios.values()], setting.name, intervals), strict=True))
    estimates = {}
    for key in keys:
        if reason := setting.get_null_reason(key):
            estimates[key] = Estimate(None, null_reason=reason)
        else:
            estimates[key] = Estimate(float(setting.summary[key]), replicates.get(key))
    return estimates
