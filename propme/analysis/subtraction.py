"""Differences between two settings' estimates, paired if both have the same prompts."""

from collections.abc import Mapping
from typing import NamedTuple

from propme.analysis.estimates import Estimate, compute_ratios
from propme.analysis.loading import PromptSetting
from propme.config.intervals import IntervalSettings
from propme.metrics.bootstrap import PairedReplicates, pair_independent_replicates, sample_paired_replicates


class Arm(NamedTuple):
    """One side of a comparison: a setting and its estimates by metric."""

    setting: PromptSetting
    values: dict[str, Estimate]


def has_same_prompts(first: PromptSetting, second: PromptSetting) -> bool:
    """Return whether `first` and `second` are clustered by the same prompts, and so can be paired."""
    if not (first.clusters and second.clusters):
        return False
    return first.clusters.kind == "prompt" and first.clusters.prompt_keys == second.clusters.prompt_keys


def compute_joint_replicates(first: Arm, second: Arm, intervals: IntervalSettings) -> dict[str, PairedReplicates]:
    """Return the replicates of `first` and `second` for each metric that has an interval in both."""
    if has_same_prompts(first.setting, second.setting):
        first_ratios = compute_ratios(first.setting, [*first.values])
        second_ratios = compute_ratios(second.setting, [*second.values])
        pairs = {key: (ratio, second_ratios[key]) for key, ratio in first_ratios.items() if key in second_ratios}
        return dict(zip(pairs, sample_paired_replicates([*pairs.values()], first.setting.name, intervals), strict=True))
    replicates = {}
    for metric, value in first.values.items():
        other = second.values[metric]
        if value.replicates is not None and other.replicates is not None:
            replicates[metric] = pair_independent_replicates(value.replicates, other.replicates)
    return replicates


def subtract_estimates(
    first: Mapping[str, Estimate], second: Mapping[str, Estimate], replicates: Mapping[str, PairedReplicates]
) -> dict[str, Estimate]:
    """Return `first` minus `second` by metric, with intervals for the metrics in `replicates`."""
    differences = {}
    for metric in first:
        minuend, subtrahend = first[metric], second[metric]
        if minuend.value is None or subtrahend.value is None:
            differences[metric] = minuend if minuend.value is None else subtrahend
        else:
            difference = replicates[metric].difference if metric in replicates else None
            differences[metric] = Estimate(minuend.value - subtrahend.value, difference)
    return differences
