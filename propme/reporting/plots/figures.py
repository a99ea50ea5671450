"""The figure specs for a single run and for a comparison of runs."""

from collections.abc import Sequence

from propme.analysis.extraction import BY_COPIES, OVERALL, ExtractionGroup, ExtractionScores
from propme.analysis.names import PREFIX, sort_settings
from propme.analysis.propensity import Scores
from propme.analysis.run_warnings import get_comparison_warnings
from propme.analysis.style import CONTROLS
from propme.formats.extraction import BUCKET_NAMES
from propme.formats.run_paths import to_file_stem
from propme.metrics.registry import K_EIDETIC_RATE_PREFIX
from propme.reporting.colors import assign_colors
from propme.reporting.plots.canvas import FigureSpec, Panel, PanelRow
from propme.reporting.plots.length_panels import build_length_panels, build_span_length_panels
from propme.reporting.plots.marks import Palette
from propme.reporting.plots.panel_data import (
    PanelData,
    ScoresByRun,
    build_excess_data,
    build_extraction_data,
    build_overall_extraction_data,
    build_propensity_data,
    build_value_data,
    get_extraction_measures,
)
from propme.reporting.plots.point_panels import MAX_PANELS_PER_ROW, build_panel_rows, build_wide_panel

_PROPENSITY_LABEL = "Propensity (0.5 is neutral)"
_EXTRACTION_LABEL = "Share of prefixes extracted"
_MAX_CHART_MEASURES = 4  # The number of panels with printed values that fit in one row.


def build_run_figures(scores: Scores, title: str = "") -> dict[str, FigureSpec]:
    """Return `overview` and every other figure for which `scores` has data, by file stem."""
    runs, palette = {"": scores}, get_palette({"": scores})
    k_eidetic = [metric for metric in get_metrics(runs) if metric.startswith(K_EIDETIC_RATE_PREFIX)]
    metrics = [metric for metric in get_metrics(runs) if metric not in k_eidetic]
    values = {metric: build_value_data(runs, metric) for metric in metrics}
    rates = [build_value_data(runs, metric) for metric in k_eidetic]
    lengths = build_length_panels(scores, palette)

    panels = {to_file_stem(metric): build_wide_panel(data, palette) for metric, data in values.items()}
    if propensities := _build_propensity_data(runs, metrics):
        stacked = _stack_panel_data("Propensity", propensities)
        panels["propensity"] = build_wide_panel(stacked, palette, _PROPENSITY_LABEL)
    if rates:
        stacked = _stack_panel_data("k-eidetic rate", rates)
        panels["k_eidetic"] = build_wide_panel(stacked, palette, "Share found in 1 to k documents")
    specs = {stem: FigureSpec([panel], palette) for stem, panel in (panels | lengths).items()}
    if scores.extraction:
        specs["extraction"] = FigureSpec(_build_extraction_panels(scores, scores.extraction, palette), palette)
    by_group = _build_group_data(scores.extraction)[:MAX_PANELS_PER_ROW] if scores.extraction else []
    if excess := _build_excess_rows([*values.values()], by_group, palette):
        specs["excess"] = FigureSpec([], palette, panel_rows=excess)

    overview = [
        *_build_headline_rows(runs, metrics, palette),
        *build_panel_rows(_EXTRACTION_LABEL, by_group, palette, share_axis=True),
        *build_panel_rows("Share found whole in 1 to k documents", rates, palette, share_axis=True),
        *([PanelRow("Lengths of overlap", [*lengths.values()])] if lengths else []),
    ]
    return specs | {"overview": FigureSpec([], palette, title, panel_rows=overview)}


def build_comparison_figures(runs: ScoresByRun, title: str = "") -> dict[str, FigureSpec]:
    """Return `overview` and the figures that compare `runs`, by file stem."""
    palette, metrics = get_palette(runs), get_metrics(runs)
    values = [build_value_data(runs, metric) for metric in metrics]
    specs = {}
    for metric, data in zip(metrics, values, strict=True):
        specs[to_file_stem(metric)] = FigureSpec([build_wide_panel(data, palette)], palette)
    for metric, data in zip(metrics, _build_propensity_data(runs, metrics), strict=False):
        panel = build_wide_panel(data, palette, _PROPENSITY_LABEL)
        specs[f"propensity_{to_file_stem(metric)}"] = FigureSpec([panel], palette)
    if spans := build_span_length_panels(runs, palette):
        specs["span_lengths"] = FigureSpec(spans, palette, "Span lengths")
    if extraction := _build_extraction_rows(runs, palette):
        specs["extraction"] = FigureSpec([], palette, panel_rows=extraction)
    if excess := _build_excess_rows(values, build_overall_extraction_data(runs)[:MAX_PANELS_PER_ROW], palette):
        specs["excess"] = FigureSpec([], palette, panel_rows=excess)
    overview = _build_headline_rows(runs, metrics, palette) or extraction
    specs["overview"] = FigureSpec([], palette, title, panel_rows=overview)
    warnings = get_comparison_warnings(runs)
    return {stem: spec._replace(footnotes=warnings) for stem, spec in specs.items()}


def build_propensity_figure(runs: ScoresByRun, title: str = "") -> FigureSpec:
    """Return stage 05's chart: values with chance levels, propensities, and extraction rates."""
    palette, first, is_single_run = get_palette(runs), next(iter(runs.values())), len(runs) == 1
    if is_single_run and first.extraction:
        extraction = _build_group_data(first.extraction)
    else:
        extraction = build_overall_extraction_data(runs)
    labelled_runs = {"": first} if is_single_run else runs
    chart = _build_headline_rows(labelled_runs, get_metrics(runs), palette, show_values=is_single_run)
    chart += build_panel_rows(
        _EXTRACTION_LABEL, extraction[:_MAX_CHART_MEASURES], palette, show_values=is_single_run, share_axis=True
    )
    return FigureSpec([], palette, title, get_comparison_warnings(runs), panel_rows=chart)


def get_palette(runs: ScoresByRun) -> Palette:
    """Return the setting colors for `runs`. "prefix" is always included, because extraction uses its color."""
    return assign_colors(sort_settings([*(name for scores in runs.values() for name in scores.run), PREFIX]))


def get_metrics(runs: ScoresByRun) -> list[str]:
    """Return the scored metrics of `runs`, or [] if they have only extraction results."""
    return next((scores.metrics for scores in runs.values() if scores.run), [])


def _build_propensity_data(runs: ScoresByRun, metrics: Sequence[str]) -> list[PanelData]:
    has_propensities = any(scores.propensities for scores in runs.values())
    return [build_propensity_data(runs, metric) for metric in metrics] if has_propensities else []


def _stack_panel_data(title: str, panel_data: Sequence[PanelData]) -> PanelData:
    """Combine the `panel_data` of a single run into one panel, with a group for each."""
    return PanelData(title, title, {data.short_title: data.groups[""] for data in panel_data}, panel_data[0].kind)


def _build_headline_rows(
    runs: ScoresByRun, metrics: Sequence[str], palette: Palette, show_values: bool = False
) -> list[PanelRow]:
    value_data = [build_value_data(runs, metric) for metric in metrics]
    values = build_panel_rows("Overlap with the corpus", value_data, palette, show_values)
    return values + build_panel_rows(_PROPENSITY_LABEL, _build_propensity_data(runs, metrics), palette, show_values)


def _build_excess_rows(
    values: Sequence[PanelData], extraction: Sequence[PanelData], palette: Palette
) -> list[PanelRow]:
    panel_rows = []
    for subject, panel_data in (("overlap", values), ("extraction", extraction)):
        for control, control_text in CONTROLS.items():
            excesses = [build_excess_data(data, control) for data in panel_data]
            if any(data.points for data in excesses):
                panel_rows += build_panel_rows(f"Excess {subject} over {control_text.phrase}", excesses, palette)
    return panel_rows


def _build_group_data(extraction: ExtractionScores) -> list[PanelData]:
    """Return the panel data of each measure, with a row for each prefix group of `extraction`."""
    groups = {"All prefixes" if group.kind == OVERALL else group.title: group for group in extraction.groups}
    return [build_extraction_data(groups, measure) for measure in extraction.measures]


def _build_extraction_panels(scores: Scores, extraction: ExtractionScores, palette: Palette) -> list[Panel]:
    """Return a panel with all overall rates, and per-group panels for the first three measures."""
    overall = _stack_panel_data("Extraction", build_overall_extraction_data({"": scores}))
    panel_data = [overall, *_build_group_data(extraction)[:3]]
    return [build_wide_panel(data, palette, _EXTRACTION_LABEL) for data in panel_data]


def _build_extraction_rows(runs: ScoresByRun, palette: Palette) -> list[PanelRow]:
    """Return panel rows that compare `runs`: overall, and by prefix group for the first two measures."""
    overall = build_overall_extraction_data(runs)[:MAX_PANELS_PER_ROW]
    panel_rows = build_panel_rows(_EXTRACTION_LABEL, overall, palette, share_axis=True)
    extractions = {label: scores.extraction for label, scores in runs.items() if scores.extraction}
    labelled_groups = [(label, group) for label, extraction in extractions.items() for group in extraction.groups[1:]]
    by_title: dict[str, dict[str, ExtractionGroup | None]] = {}
    for label, group in sorted(labelled_groups, key=lambda pair: _get_group_sort_key(pair[1])):
        by_title.setdefault(group.title, dict.fromkeys(extractions))[label] = group
    for measure in get_extraction_measures(runs)[:2]:
        panel_data = [
            build_extraction_data(groups, measure)._replace(short_title=title) for title, groups in by_title.items()
        ]
        panel_rows += build_panel_rows(f"{measure.title}, by group of prefixes", panel_data, palette, share_axis=True)
    return panel_rows


def _get_group_sort_key(group: ExtractionGroup) -> tuple[str, int]:
    """Return a sort key that orders copy-count buckets first, then prefix lengths."""
    return group.kind, BUCKET_NAMES.index(group.name) if group.kind == BY_COPIES else int(group.name)
