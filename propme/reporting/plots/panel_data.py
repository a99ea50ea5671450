"""Conversion of scores to the groups of points that a panel shows. A single run has the label ""."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from propme.analysis.estimates import Estimate
from propme.analysis.extraction import ExtractionGroup
from propme.analysis.names import PREFIX
from propme.analysis.propensity import Scores
from propme.metrics.extraction import ExtractionMeasure
from propme.metrics.registry import get_metric
from propme.reporting.plots.marks import Point

ScoresByRun = Mapping[str, Scores]


class PanelKind(Enum):
    """The quantity that a panel shows."""

    VALUE = auto()
    PROPENSITY = auto()
    EXCESS = auto()


class PanelData(NamedTuple):
    """The titles and points of one panel."""

    title: str
    short_title: str  # The title of a narrow panel, or the axis label of a wide one.
    groups: Mapping[str, Mapping[str, Point]]  # By label, then by setting. A single group "" is labelled by setting.
    kind: PanelKind = PanelKind.VALUE

    @property
    def points(self) -> list[Point]:
        return [point for group in self.groups.values() for point in group.values()]

    @property
    def estimates(self) -> list[Estimate]:
        return [
            estimate for point in self.points for estimate in (point.estimate, *self.get_chance_levels(point).values())
        ]

    @property
    def controls(self) -> set[str]:
        return {control for point in self.points for control in self.get_chance_levels(point)}

    @property
    def is_labelled_by_setting(self) -> bool:
        return [*self.groups] == [""]

    def get_chance_levels(self, point: Point) -> dict[str, Estimate]:
        """Return the chance levels of `point` by control. Propensity and excess panels have none."""
        return point.chance_levels if self.kind == PanelKind.VALUE else {}


def build_value_data(runs: ScoresByRun, metric: str) -> PanelData:
    """Return the values of `metric`, with one group per run."""
    definition = get_metric(metric)
    groups = {label: _build_points(scores, scores.values, metric) for label, scores in runs.items()}
    short_title = f"{definition.short_name} (tokens)" if definition.range == "tokens" else definition.short_name
    return PanelData(definition.title, short_title, groups)


def build_propensity_data(runs: ScoresByRun, metric: str) -> PanelData:
    """Return the propensities of `metric`, with one group per run that has them."""
    groups = {
        label: _build_points(scores, scores.propensities, metric)
        for label, scores in runs.items()
        if scores.propensities
    }
    short_name = get_metric(metric).short_name
    return PanelData(f"Propensity, {short_name}", short_name, groups, PanelKind.PROPENSITY)


def _build_points(scores: Scores, estimates: Mapping[str, Mapping[str, Estimate]], metric: str) -> dict[str, Point]:
    """Return the point of `metric` for each setting in `estimates`, with its excesses from `scores`."""
    return {name: Point(row[metric], scores.get_excesses(name, metric)) for name, row in estimates.items()}


def build_overall_extraction_data(runs: ScoresByRun) -> list[PanelData]:
    """Return the panel data of each extraction measure, with one group per run."""
    overall = {label: scores.extraction.overall for label, scores in runs.items() if scores.extraction}
    return [build_extraction_data(overall, measure) for measure in get_extraction_measures(runs)]


def get_extraction_measures(runs: ScoresByRun) -> list[ExtractionMeasure]:
    """Return the distinct extraction measures of `runs`, in order of first occurrence."""
    extractions = [scores.extraction for scores in runs.values() if scores.extraction]
    return [*{measure.key: measure for extraction in extractions for measure in extraction.measures}.values()]


def build_extraction_data(groups: Mapping[str, ExtractionGroup | None], measure: ExtractionMeasure) -> PanelData:
    """Return the rates of `measure` for `groups`. A group that is None or lacks `measure` has no point."""
    rows: dict[str, dict[str, Point]] = {label: {} for label in groups}
    for label, group in groups.items():
        if group and measure.key in group.values:
            rows[label][PREFIX] = Point(group.values[measure.key], group.get_excesses(measure.key))
    return PanelData(measure.title, measure.short_name, rows)


def build_excess_data(data: PanelData, control: str) -> PanelData:
    """Return `data` with each value replaced by its excess over `control`."""
    groups = {}
    for label, points in data.groups.items():
        excesses = {name: point.excesses[control] for name, point in points.items() if control in point.excesses}
        groups[label] = {name: Point(excess.difference, {control: excess}) for name, excess in excesses.items()}
    return data._replace(groups=groups, kind=PanelKind.EXCESS)
