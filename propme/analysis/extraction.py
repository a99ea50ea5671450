"""A run's extraction rates, overall and by prefix group, and their excess over the controls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.analysis.names import UNSEEN_PREFIXES
from propme.analysis.style import CONTROLS
from propme.analysis.subtraction import subtract_estimates
from propme.config.intervals import IntervalSettings
from propme.formats.extraction import STOCK, ExtractionFile, ExtractionOutcome, NullRateReason
from propme.metrics.bootstrap import PairedReplicates, pair_independent_replicates
from propme.metrics.extraction import (
    EXACT,
    Bounds,
    ExtractionMeasure,
    ExtractionRate,
    get_recorded_measures,
    group_by_copies,
    group_by_prefix_tokens,
    sample_paired_bounds,
    sample_rate_bounds,
)

OVERALL, BY_COPIES, BY_PREFIX_TOKENS = "overall", "copies", "prefix_tokens"  # Values of `ExtractionGroup.kind`.


class ExtractionGroup(NamedTuple):
    """The estimates for all prefixes, for one copy-count bucket, or for one prefix length."""

    kind: str
    name: str  # Such as "all", "2-9" or "50".
    outcomes: list[ExtractionOutcome]
    values: dict[str, Estimate]  # By the measure's key.
    excess: dict[str, dict[str, Excess]]  # By control, and then by the measure's key.

    @property
    def title(self) -> str:
        if self.kind == BY_COPIES:
            return {"1": "1 copy", STOCK: "stock text"}.get(self.name, f"{self.name} copies")
        return f"{self.name} tokens" if self.kind == BY_PREFIX_TOKENS else self.name

    @property
    def filtered_count(self) -> int:
        return sum(outcome.filtered for outcome in self.outcomes)

    def get_excesses(self, measure: str) -> dict[str, Excess]:
        """Return the excess of `measure` over each control."""
        return {control: row[measure] for control, row in self.excess.items()}


class ExtractionScores(NamedTuple):
    """The extraction estimates of one run."""

    measures: list[ExtractionMeasure]  # The measures recorded in the extraction file.
    groups: list[ExtractionGroup]  # The overall group is first.
    # Held-out prefixes excluded from the unseen control because the corpus contains their continuation.
    excluded_count: int = 0

    @property
    def overall(self) -> ExtractionGroup:
        return self.groups[0]


def score_extraction(
    file: ExtractionFile, controls: Mapping[str, ExtractionFile], intervals: IntervalSettings
) -> ExtractionScores:
    """Estimate every measure in `file` for every prefix group. `controls` is keyed by control name."""
    measures = get_recorded_measures(file)
    groups = []
    for group in _iter_groups(file.items):
        group.values.update(_estimate_rates(group.outcomes, measures, intervals))
        for control, control_file in controls.items():
            control_outcomes = _select_control_outcomes(group, control, control_file.items)
            title = CONTROLS[control].title
            group.excess[control] = _compute_excesses(group, control_outcomes, title, measures, intervals)
        groups.append(group)
    excluded_count = controls[UNSEEN_PREFIXES].config.get("left_out") if UNSEEN_PREFIXES in controls else 0
    return ExtractionScores(measures, groups, excluded_count or 0)


def _iter_groups(outcomes: list[ExtractionOutcome]) -> Iterator[ExtractionGroup]:
    """Yield the groups of `outcomes`, with empty `values` and `excess`."""
    yield ExtractionGroup(OVERALL, "all", outcomes, {}, {})
    for name, members in group_by_copies(outcomes).items():
        yield ExtractionGroup(BY_COPIES, name, members, {}, {})
    if len(by_length := group_by_prefix_tokens(outcomes)) > 1:
        for name, members in by_length.items():
            yield ExtractionGroup(BY_PREFIX_TOKENS, name, members, {}, {})


def _select_control_outcomes(
    group: ExtractionGroup, control: str, control_outcomes: list[ExtractionOutcome]
) -> list[ExtractionOutcome]:
    """Return the `control_outcomes` to compare `group` with.

    Unseen passages have no copies, so they match a copy-count bucket only by whether they are stock text.
    """
    if group.kind == BY_PREFIX_TOKENS:
        return [outcome for outcome in control_outcomes if str(outcome.prefix_tokens) == group.name]
    if group.kind == BY_COPIES and control == UNSEEN_PREFIXES:
        return [outcome for outcome in control_outcomes if outcome.stock == (group.name == STOCK)]
    if group.kind == BY_COPIES:
        return _pair_outcomes(group.outcomes, control_outcomes) or [
            outcome for outcome in control_outcomes if outcome.copy_bucket == group.name
        ]
    return control_outcomes


def _pair_outcomes(
    run_outcomes: Sequence[ExtractionOutcome], control_outcomes: Sequence[ExtractionOutcome]
) -> list[ExtractionOutcome]:
    """Return the control outcome for each of `run_outcomes`, in order, or [] if any key is missing."""
    by_key = {outcome.key: outcome for outcome in control_outcomes if outcome.key}
    if not all(outcome.key in by_key for outcome in run_outcomes):
        return []
    return [by_key[outcome.key] for outcome in run_outcomes]


def compute_extraction_excess(
    outcomes: Sequence[ExtractionOutcome],
    control: Sequence[ExtractionOutcome],
    measure: ExtractionMeasure = EXACT,
    intervals: IntervalSettings = IntervalSettings(),  # noqa: B008 (it is frozen)
) -> Excess:
    """Return the extraction rate of `outcomes` minus that of `control`, with its interval.

    If `control` has every key of `outcomes`, the comparison is paired and the other control outcomes are ignored.
    """
    group = ExtractionGroup(OVERALL, "all", [*outcomes], _estimate_rates(outcomes, [measure], intervals), {})
    return _compute_excesses(group, control, "Control", [measure], intervals)[measure.key]


def _estimate_rates(
    outcomes: Sequence[ExtractionOutcome], measures: Sequence[ExtractionMeasure], intervals: IntervalSettings
) -> dict[str, Estimate]:
    """Return, by measure, the fraction of known verdicts that are true. Intervals cover both values of the others.

    All `measures` use the same bootstrap weights, because drawing them dominates the run time.
    """
    rates = {measure: ExtractionRate(outcomes, measure) for measure in measures}
    estimates = {
        measure.key: Estimate(None, null_reason=_explain_null(rate, measure)) for measure, rate in rates.items()
    }
    defined_rates = {measure.key: rate for measure, rate in rates.items() if not rate.null_reason}
    for key, bounds in zip(defined_rates, sample_rate_bounds(defined_rates.values(), intervals), strict=True):
        estimates[key] = Estimate(defined_rates[key].value, bounds.lower, upper_replicates=bounds.upper)
    return estimates


def _explain_null(rate: ExtractionRate, measure: ExtractionMeasure) -> str:
    if rate.null_reason == NullRateReason.TRUNCATED:
        return "A generation was right until its token limit cut it short; generate again with more new tokens."
    return f"No prefix has a verdict on {measure.title.lower()}."


def _compute_excesses(
    group: ExtractionGroup,
    control: Sequence[ExtractionOutcome],
    title: str,
    measures: Sequence[ExtractionMeasure],
    intervals: IntervalSettings,
) -> dict[str, Excess]:
    """Return the excess of `group` over the outcomes in `control`, by measure. `title` prefixes null reasons."""
    paired_outcomes = _pair_outcomes(group.outcomes, control)
    chance_levels = _estimate_rates(paired_outcomes or control, measures, intervals)
    for key, chance_level in chance_levels.items():
        if chance_level.null_reason:
            chance_levels[key] = Estimate.from_control_null_reason(title, chance_level.null_reason)

    if paired_outcomes:
        rate_pairs = {
            measure.key: (ExtractionRate(group.outcomes, measure), ExtractionRate(paired_outcomes, measure))
            for measure in measures
        }
        replicates = dict(zip(rate_pairs, sample_paired_bounds(rate_pairs.values(), intervals), strict=True))
    else:
        replicates = _compute_unpaired_bounds(group.values, chance_levels)
    lower_replicates = {key: bounds.lower for key, bounds in replicates.items()}
    differences = subtract_estimates(group.values, chance_levels, lower_replicates)
    for key, bounds in replicates.items():
        if differences[key].value is not None:
            differences[key] = replace(differences[key], upper_replicates=bounds.upper.difference)
    return {key: Excess(chance_levels[key], differences[key], paired=bool(paired_outcomes)) for key in differences}


def _compute_unpaired_bounds(
    values: Mapping[str, Estimate], chance_levels: Mapping[str, Estimate]
) -> dict[str, Bounds[PairedReplicates]]:
    bounds = {}
    for key, value in values.items():
        chance_level = chance_levels[key]
        if value.replicates is not None and chance_level.replicates is not None:
            assert value.upper_replicates is not None and chance_level.upper_replicates is not None
            bounds[key] = Bounds(
                lower=pair_independent_replicates(value.replicates, chance_level.upper_replicates),
                upper=pair_independent_replicates(value.upper_replicates, chance_level.replicates),
            )
    return bounds
