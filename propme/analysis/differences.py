"""Differences between runs: models, checkpoints or corpora."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from propme.analysis.comparability import get_incomparability_reason
from propme.analysis.estimates import Estimate
from propme.analysis.names import PREFIX
from propme.analysis.propensity import Scores, compute_propensity_replicates
from propme.analysis.subtraction import compute_joint_replicates, has_same_prompts, subtract_estimates
from propme.metrics.bootstrap import PairedReplicates


class RunDifference(NamedTuple):
    """One setting's estimates in `run` minus those in `baseline`, by metric. The field names are JSON keys."""

    run: str
    baseline: str
    setting: str
    values: dict[str, Estimate]
    paired: bool
    propensities: dict[str, Estimate]
    propensities_paired: bool  # Also requires both runs to have the same prefix prompts.


def iter_differences(runs: Mapping[str, Scores]) -> Iterator[RunDifference]:
    """Yield each of `runs` minus each earlier comparable run, for every setting that both have."""
    for (baseline_label, baseline), (label, scores) in itertools.combinations(runs.items(), 2):
        if get_incomparability_reason(baseline.run, scores.run, scores.metrics):
            continue
        names = [name for name in scores.run if name in baseline.run]
        paired = {name: has_same_prompts(scores.run[name], baseline.run[name]) for name in names}
        replicates = {
            name: compute_joint_replicates(scores.get_arm(name), baseline.get_arm(name), scores.intervals)
            for name in names
        }
        for name in names:
            values = subtract_estimates(scores.values[name], baseline.values[name], replicates[name])
            propensities = {}
            if name in scores.propensities and name in baseline.propensities:
                by_metric = _compute_propensities_by_metric(replicates[name], replicates[PREFIX])
                propensities = subtract_estimates(scores.propensities[name], baseline.propensities[name], by_metric)
            propensities_paired = paired[name] and paired.get(PREFIX, False)
            yield RunDifference(label, baseline_label, name, values, paired[name], propensities, propensities_paired)


def _compute_propensities_by_metric(
    ordinary: Mapping[str, PairedReplicates], attack: Mapping[str, PairedReplicates]
) -> dict[str, PairedReplicates]:
    return {
        metric: compute_paired_propensities(ordinary[metric], attack[metric]) for metric in ordinary if metric in attack
    }


def compute_paired_propensities(ordinary: PairedReplicates, attack: PairedReplicates) -> PairedReplicates:
    """Return both runs' propensities per replicate, with NaN where `ordinary` and `attack` are both 0."""
    return PairedReplicates(
        compute_propensity_replicates(ordinary.first, attack.first),
        compute_propensity_replicates(ordinary.second, attack.second),
    )
