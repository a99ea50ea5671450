"""The sweep figure: each metric against the one key in which the runs differ."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from propme.analysis.estimates import build_footnotes
from propme.analysis.run_warnings import get_comparison_warnings
from propme.analysis.style import NOT_MEASURED
from propme.errors import PropMeError
from propme.formats.run_paths import get_sweep_stem
from propme.reporting.plots.canvas import FigureSpec, Panel, wrap_distinct_labels, wrap_label
from propme.reporting.plots.figures import get_metrics, get_palette
from propme.reporting.plots.marks import (
    DECIMAL_FORMATTER,
    FOREGROUND_COLOR,
    AxisRange,
    ErrorBarPlotter,
    LineStyle,
    Palette,
    Point,
    build_legend_entries,
    get_control_style,
    get_missing_control_footnotes,
    get_setting_style,
    make_x_offset,
)
from propme.reporting.plots.panel_data import PanelData, ScoresByRun, build_overall_extraction_data, build_value_data

_LOG_SCALE_MIN_RATIO = 100  # Ratio of the largest to the smallest positive value.
_AXIS_CHARACTERS = 36  # The number of characters that fit along a panel's x axis.
_LINE_OFFSET_POINTS = 4  # Horizontal offset between adjacent lines, in typographic points.
_MAX_TOTAL_OFFSET_POINTS = 18  # With many lines, offsets shrink to stay within this total.
_OFFSET_FOOTNOTE = "Marks at one value are set a little apart, so that all show."


class SweepLayout(NamedTuple):
    """The x position and series of each run. Both mappings are keyed by run label."""

    key: str
    positions: Mapping[str, float]  # The numeric value, or the index of its category.
    series: Mapping[str, str]
    categories: Sequence[str]  # Empty if all values are numbers.

    @property
    def sorted_positions(self) -> list[float]:
        return sorted(set(self.positions.values()))


def build_sweep_layout(
    key: str, labels: Sequence[str], values: Sequence[str], series: Sequence[str] | None
) -> SweepLayout:
    """Assign each run its x position and series. `labels`, `values` and `series` are in run order."""
    series = series or [""] * len(labels)
    for flag, flag_values in (("--at", values), ("--series", series)):
        if len(flag_values) != len(labels):
            raise PropMeError(f"{flag} has {len(flag_values)} value(s) for {len(labels)} run(s); pass one per run")
    categories = [] if all(map(_is_number, values)) else [*dict.fromkeys(values)]
    positions = [categories.index(value) if categories else float(value) for value in values]
    layout = SweepLayout(
        key, dict(zip(labels, positions, strict=True)), dict(zip(labels, series, strict=True)), categories
    )
    for first, second in itertools.combinations(labels, 2):
        if layout.positions[first] == layout.positions[second] and layout.series[first] == layout.series[second]:
            raise PropMeError(f"the runs {first!r} and {second!r} have the same --at; distinguish them with --series")
    return layout


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def build_sweep_figures(layout: SweepLayout, runs: ScoresByRun, title: str) -> dict[str, FigureSpec]:
    """Return the sweep figure of `runs` by its file stem."""
    return {get_sweep_stem(layout.key): build_sweep_figure(runs, layout, title)}


def build_sweep_figure(runs: ScoresByRun, layout: SweepLayout, title: str = "") -> FigureSpec:
    """Return a figure with a panel for each metric and for the first three extraction measures."""
    palette = get_palette(runs)
    panel_data = [build_value_data(runs, metric) for metric in get_metrics(runs)]
    panel_data += build_overall_extraction_data(runs)[:3]
    warnings = get_comparison_warnings(runs, swept_key=layout.key.rpartition(".")[2])
    series = {name: style for name, style in _get_series_styles(layout).items() if name}
    panels = [_build_panel(data, layout, palette) for data in panel_data]
    return FigureSpec(panels, palette, title, warnings, series=series)


def _get_series_styles(layout: SweepLayout) -> dict[str, LineStyle]:
    """Return each series' line style: solid, then dashed, then dash-dot with one more dot per series."""
    styles: dict[str, LineStyle] = {}
    for index, name in enumerate(dict.fromkeys(layout.series.values())):
        dashes = (0, (4, 1.5, *(1, 1.5) * (index - 1))) if index else "-"
        styles[name] = {"color": FOREGROUND_COLOR, "linestyle": dashes, "linewidth": 0.9}
    return styles


def _draw_line(
    plotter: ErrorBarPlotter,
    points: Mapping[float, Point | None],
    style: LineStyle,
    line_style: LineStyle,
    offset: float,
) -> None:
    """Draw one setting of one series. `points` is keyed by x position; a missing value leaves a gap."""
    offset_style = {"transform": plotter.axes.transData + make_x_offset(plotter.axes, offset)}
    values = dict.fromkeys(sorted(points), math.nan)
    for position in values:
        point = points[position]
        if point is None or point.estimate.value is None:
            continue
        values[position] = point.estimate.value
        plotter.draw_interval(position, point.estimate, {**style, **offset_style})
        plotter.draw_point(position, point.estimate, {**style, **offset_style})
        for control, chance_level in point.chance_levels.items():
            plotter.draw_point(position, chance_level, {**get_control_style(control), **offset_style})
    plotter.axes.plot([*values], [*values.values()], **{**line_style, **offset_style, "color": style["color"]})


def _build_panel(data: PanelData, layout: SweepLayout, colors: Palette) -> Panel:
    axis_range, series_styles = AxisRange.from_estimates(data.estimates), _get_series_styles(layout)
    settings = [name for name in colors if any(name in points for points in data.groups.values())]
    lines = [*itertools.product(settings, series_styles)]

    def draw_panel(axes: Axes) -> None:
        if layout.categories:
            _format_category_axis(axes, layout)
        else:
            _format_numeric_axis(axes, layout.sorted_positions)
        plotter = ErrorBarPlotter(axes, axis_range, is_vertical=True)
        for index, (name, series) in enumerate(lines):
            runs = [run for run in layout.series if layout.series[run] == series]
            points = {layout.positions[run]: data.groups.get(run, {}).get(name) for run in runs}
            offset = min(_LINE_OFFSET_POINTS, _MAX_TOTAL_OFFSET_POINTS / len(lines)) * (index - (len(lines) - 1) / 2)
            _draw_line(plotter, points, get_setting_style(name, colors), series_styles[series], offset)
        axes.set(
            xlabel=wrap_label(layout.key, 40, max_lines=2),
            ylabel=wrap_label(data.short_title, 22, max_lines=2),
            ylim=axis_range.limits,
        )
        axes.yaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=DECIMAL_FORMATTER)
        axes.grid(axis="y")

    legend_entries = build_legend_entries(data.estimates, axis_range, is_vertical=True)
    notes = [*([_OFFSET_FOOTNOTE] if len(lines) > 1 else []), *get_missing_control_footnotes(data.points)]
    if reasons := build_footnotes(data.estimates):
        notes += [f"A missing point is {NOT_MEASURED}.", *reasons]
    return Panel(data.title, draw_panel, _compute_panel_height(layout), notes, settings, legend_entries, data.controls)


def _compute_panel_height(layout: SweepLayout) -> float:
    """Return the panel height in inches, which grows with the category labels."""
    if _has_rotated_labels(layout):
        return 2.5
    return 1.75 + 0.11 * max((name.count("\n") for name in _get_category_labels(layout)), default=0)


def _get_category_labels(layout: SweepLayout) -> list[str]:
    width, max_lines = (24, 1) if _has_rotated_labels(layout) else (_get_label_width(layout), 4)
    return wrap_distinct_labels(layout.categories, width, max_lines)


def _has_rotated_labels(layout: SweepLayout) -> bool:
    """Return whether a category name contains a word that is too long for its label width."""
    return any(len(word) >= _get_label_width(layout) for name in layout.categories for word in re.split("[- ]", name))


def _get_label_width(layout: SweepLayout) -> int:
    return _AXIS_CHARACTERS // len(layout.sorted_positions)


def _format_category_axis(axes: Axes, layout: SweepLayout) -> None:
    axes.set_xlim(-0.5, len(layout.categories) - 0.5)
    axes.set_xticks(layout.sorted_positions, _get_category_labels(layout), size=7)
    if _has_rotated_labels(layout):
        for text in axes.get_xticklabels():
            text.set(rotation=45, ha="right", rotation_mode="anchor")


def _format_numeric_axis(axes: Axes, positions: Sequence[float]) -> None:
    """Set the x scale and limits, with ticks at `positions` unless their labels would overlap."""
    min_positive = min((position for position in positions if position > 0), default=math.inf)
    if positions[0] >= 0 and positions[-1] / min_positive >= _LOG_SCALE_MIN_RATIO:
        if positions[0] == 0:  # log(0) is undefined, so the axis is linear up to the smallest positive value.
            axes.set_xscale("symlog", linthresh=min_positive)
        else:
            axes.set_xscale("log")
    scale = axes.xaxis.get_transform()
    scaled = scale.transform(positions).ravel()
    span = scaled[-1] - scaled[0] or 1
    axes.set_xlim(*scale.inverted().transform([scaled[0] - 0.08 * span, scaled[-1] + 0.08 * span]))
    label_span = span * (max(len(DECIMAL_FORMATTER(position)) for position in positions) + 1) / _AXIS_CHARACTERS
    if all(second - first >= label_span for first, second in itertools.pairwise(scaled)):
        axes.set_xticks(positions)
    axes.xaxis.set(major_formatter=DECIMAL_FORMATTER, minor_locator=NullLocator())
