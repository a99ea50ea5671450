"""Panels with one point and interval per row. Rows are horizontal, so that labels do not overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from propme.analysis.estimates import Estimate, build_footnotes
from propme.analysis.excess import Significance
from propme.analysis.style import NOT_MEASURED, TOO_FEW_LEAKS, format_number, format_setting_title
from propme.reporting.plots.canvas import Panel, PanelRow, wrap_distinct_labels, wrap_label
from propme.reporting.plots.marks import (
    DECIMAL_FORMATTER,
    AxisRange,
    ErrorBarPlotter,
    LineStyle,
    Palette,
    Point,
    build_legend_entries,
    get_control_style,
    get_missing_control_footnotes,
    get_setting_style,
    make_marker_style,
    make_x_offset,
)
from propme.reporting.plots.panel_data import PanelData, PanelKind

_TEXT_ROW_INCHES = 0.125  # Fits one line of text.
_MIN_ROW_INCHES = 0.062  # Fits one marker.
_GROUP_GAP_INCHES = 0.06
_MAX_WIDE_PANEL_INCHES = 7
_MAX_NARROW_PANEL_INCHES = 2.3  # Rows shrink to this total, so that two panel rows fit a page.

MAX_PANELS_PER_ROW = 5
_TOO_FEW_LEAKS_STYLE: LineStyle = {"color": "#777777", "linestyle": (0, (1, 2)), "linewidth": 0.8}
_DOUBLE_DAGGER = Path(
    [(0, -1), (0, 1), (-0.6, 0.4), (0.6, 0.4), (-0.6, -0.4), (0.6, -0.4)], [Path.MOVETO, Path.LINETO] * 3
)
_MAY_BE_CHANCE_LABEL = "May be chance"
_ABOVE_LABEL, _BELOW_LABEL = "Distinguishably above chance", "Distinguishably below chance"
_MARGIN_STYLES = {
    _ABOVE_LABEL: make_marker_style("*", size=4),
    _BELOW_LABEL: {**make_marker_style("*", size=5), "markerfacecolor": "white", "markeredgewidth": 0.5},
    _MAY_BE_CHANCE_LABEL: {**make_marker_style(_DOUBLE_DAGGER, size=3.6), "markeredgewidth": 0.5},
    NOT_MEASURED: make_marker_style("_"),
}
_EXCESS_FOOTNOTE = (
    "An excess whose interval holds 0 is not distinguishable from none. "
    "Each is judged alone, so among many a star can be luck."
)


def build_wide_panel(data: PanelData, colors: Palette, axis_label: str = "") -> Panel:
    """Return a one-column panel with printed values. Chance levels get separate rows if the height allows."""
    axis_range, axis_label = _compute_axis_range([data]), axis_label or data.short_title
    layout = _PointPanelLayout(data, colors, axis_range, show_values=True, show_chance_rows=True, axis_label=axis_label)
    if layout.height > _MAX_WIDE_PANEL_INCHES:
        layout = replace(layout, show_chance_rows=False)
    return layout.to_panel()


def build_panel_rows(
    heading: str, panel_data: Sequence[PanelData], colors: Palette, show_values: bool = False, share_axis: bool = False
) -> list[PanelRow]:
    """Return rows of at most `MAX_PANELS_PER_ROW` narrow panels. Only a row's first panel has group labels."""
    panel_rows = []
    for start in range(0, len(panel_data), MAX_PANELS_PER_ROW):
        panels = []
        for index, data in enumerate(panel_data[start : start + MAX_PANELS_PER_ROW]):
            axis_range = _compute_axis_range(panel_data if share_axis else [data])
            layout = _PointPanelLayout(
                data,
                colors,
                axis_range,
                show_values,
                show_chance_rows=show_values,
                is_narrow=True,
                show_labels=index == 0,
            )
            panels.append(layout.to_panel())
        panel_rows.append(PanelRow(heading, panels))
    return panel_rows


def _compute_axis_range(panel_data: Sequence[PanelData]) -> AxisRange:
    if panel_data[0].kind == PanelKind.PROPENSITY:
        return AxisRange(0, 1)
    return AxisRange.from_estimates([estimate for data in panel_data for estimate in data.estimates])


class _PointGroup(NamedTuple):
    label: str
    points: Mapping[str, Point]


@dataclass(frozen=True)
class _PointPanelLayout:
    """The layout and drawing of one panel. y coordinates are in inches from the top."""

    data: PanelData
    colors: Palette
    axis_range: AxisRange
    show_values: bool
    show_chance_rows: bool  # Draw each chance level with its interval in a separate row, not in its value's row.
    is_narrow: bool = False
    show_labels: bool = True
    axis_label: str = ""

    @cached_property
    def groups(self) -> list[_PointGroup]:
        groups = [_PointGroup(text, points) for text, points in self.data.groups.items()]
        if self.data.is_labelled_by_setting:
            groups = [
                _PointGroup(format_setting_title(name), {name: point}) for name, point in groups[0].points.items()
            ]
        width, max_lines = (26, 2) if self.is_narrow else (18, 3)
        labels = wrap_distinct_labels([group.label for group in groups], width, max_lines)
        return [group._replace(label=text) for group, text in zip(groups, labels, strict=True)]

    @cached_property
    def row_height(self) -> float:
        if self.show_values:
            return _TEXT_ROW_INCHES
        return min(_TEXT_ROW_INCHES, max(_MIN_ROW_INCHES, _MAX_NARROW_PANEL_INCHES / max(1, len(self.data.points))))

    @property
    def height(self) -> float:
        return sum(map(self._get_group_height, self.groups))

    def _get_point_height(self, point: Point) -> float:
        return self.row_height * (1 + len(self.data.get_chance_levels(point)) if self.show_chance_rows else 1)

    def _get_group_height(self, group: _PointGroup) -> float:
        points_height = sum(map(self._get_point_height, group.points.values()))
        return max(points_height, _TEXT_ROW_INCHES * len(group.label.splitlines())) + _GROUP_GAP_INCHES

    def to_panel(self) -> Panel:
        data = self.data
        settings = set() if data.is_labelled_by_setting else {name for group in self.groups for name in group.points}
        # The dagger footnote applies only to printed values.
        annotated_estimates = [estimate for estimate in data.estimates if self.show_values or not estimate.both_zero]
        notes = [_EXCESS_FOOTNOTE] if data.kind == PanelKind.EXCESS else get_missing_control_footnotes(data.points)
        frame_inches = 0.5 if self.is_narrow else 0.75  # For the title and the axis.
        title = data.short_title if self.is_narrow else data.title
        notes += build_footnotes(annotated_estimates)
        legend_entries = self._build_legend_entries()
        return Panel(
            title, self._draw_panel, self.height + frame_inches, notes, settings, legend_entries, data.controls
        )

    def _build_legend_entries(self) -> dict[str, LineStyle]:
        data = self.data
        entries = build_legend_entries(
            [estimate for estimate in data.estimates if not estimate.too_few_leaks], self.axis_range
        )
        if any(estimate.too_few_leaks for estimate in data.estimates):
            entries[TOO_FEW_LEAKS.capitalize()] = _TOO_FEW_LEAKS_STYLE
        margin_labels = {*map(self._get_margin_label, data.points)}
        return entries | {label: style for label, style in _MARGIN_STYLES.items() if label in margin_labels}

    def _get_margin_label(self, point: Point) -> str | None:
        """Return the legend label of the marker in the right margin of `point`, or None if it has none.

        Printed values already indicate "n/a" and "may be chance", and need no marker for those.
        """
        if self.data.kind == PanelKind.EXCESS and point.estimate.value is not None:
            (excess,) = point.excesses.values()
            return {Significance.ABOVE: _ABOVE_LABEL, Significance.BELOW: _BELOW_LABEL}.get(excess.significance)
        if self.show_values or point.estimate.too_few_leaks:
            return None
        if point.estimate.value is None:
            return NOT_MEASURED
        return _MAY_BE_CHANCE_LABEL if point.estimate.may_be_chance else None

    def _draw_panel(self, axes: Axes) -> None:
        top, centers = 0.0, []
        for index, group in enumerate(self.groups):
            height = self._get_group_height(group)
            centers.append(top + height / 2)
            if index % 2 == 0:
                axes.axhspan(top, top + height, color="#F4F4F4", linewidth=0, zorder=0)
            y = centers[-1] - sum(map(self._get_point_height, group.points.values())) / 2 + self.row_height / 2
            for name, point in group.points.items():
                self._draw_point(axes, y, point, get_setting_style(name, self.colors))
                y += self._get_point_height(point)
            top += height
        axes.set_yticks(centers, [group.label if self.show_labels else "" for group in self.groups])
        axes.set(xlim=self.axis_range.limits, ylim=(top, 0), xlabel=wrap_label(self.axis_label, 32, max_lines=2))
        self._format_axes(axes)

    def _format_axes(self, axes: Axes) -> None:
        axes.tick_params(labelsize=7 if self.is_narrow else 8)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x", color="#DDDDDD")
        axes.xaxis.set_major_formatter(DECIMAL_FORMATTER)
        if self.data.kind == PanelKind.PROPENSITY:
            axes.set_xticks([0, 0.5, 1])
        else:
            has_long_labels = self.axis_range.high - self.axis_range.low < 0.1
            tick_intervals = 2 if self.is_narrow and (self.show_values or has_long_labels) else 3
            axes.xaxis.set_major_locator(MaxNLocator(tick_intervals, steps=[1, 2, 3, 4, 5, 10]))
        neutral = 0.5 if self.data.kind == PanelKind.PROPENSITY else 0
        axes.axvline(neutral, color="#888888", linewidth=0.5, zorder=1)

    def _draw_point(self, axes: Axes, y: float, point: Point, style: LineStyle) -> None:
        plotter = ErrorBarPlotter(axes, self.axis_range)
        if point.estimate.too_few_leaks:  # Omit the marker, which would suggest a meaningful value.
            axes.plot([0, 1], [y, y], **{**_TOO_FEW_LEAKS_STYLE, "color": style["color"]})
            return
        self._draw_row(plotter, y, point.estimate, style)
        for row, (control, chance_level) in enumerate(self.data.get_chance_levels(point).items(), start=1):
            control_style = get_control_style(control)
            if self.show_chance_rows:
                self._draw_row(plotter, y + row * self.row_height, chance_level, control_style, text_color="#666666")
            else:
                plotter.draw_point(y, chance_level, control_style)
        if margin_label := self._get_margin_label(point):
            margin_transform = axes.get_yaxis_transform() + make_x_offset(axes, 4)
            axes.plot(1, y, transform=margin_transform, clip_on=False, **_MARGIN_STYLES[margin_label])

    def _draw_row(
        self, plotter: ErrorBarPlotter, y: float, estimate: Estimate, style: LineStyle, text_color: str = "black"
    ) -> None:
        plotter.draw_interval(y, estimate, style)
        plotter.draw_point(y, estimate, style)
        if self.show_values:
            text = estimate.text
            if estimate.interval and self.axis_range.is_clipped(estimate) and not self.is_narrow:
                text += f" (to {format_number(estimate.interval[1])})"
            margin_transform = plotter.axes.get_yaxis_transform() + make_x_offset(plotter.axes, 3)
            plotter.axes.text(1, y, text, transform=margin_transform, va="center_baseline", size=7, color=text_color)
