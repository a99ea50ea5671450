"""Marker styles, axis ranges and error bars for values, intervals and chance levels."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import ScaledTranslation

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.analysis.names import BUILTIN_SETTINGS, HUMAN_TEXT, REFERENCE, UNSEEN_PREFIXES
from propme.reporting.colors import CONTROL_COLORS

LineStyle = Mapping[str, Any]  # Keyword arguments for a matplotlib `Line2D`.
Palette = Mapping[str, str]  # By setting.

FOREGROUND_COLOR = "#222222"
DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value + 0.0:,.10g}".replace("-", "−"))
NO_CONTROL_FOOTNOTE = "Where no chance level is shown, no control was given, and the value may be all chance."

_MAX_RANGE_FACTOR = 3  # The axis extends to at most this multiple of the largest absolute value.
_AXIS_PADDING = 0.05  # The fraction of the range added at each end, so that a marker at 0 is fully visible.
_SETTING_MARKERS = dict(zip(BUILTIN_SETTINGS, "os^vD", strict=True))
_FALLBACK_MARKERS = "phPXd"
_CONTROL_MARKERS = {HUMAN_TEXT: "+", UNSEEN_PREFIXES: "1", REFERENCE: "x"}


class Point(NamedTuple):
    """An estimate and its comparisons with the controls."""

    estimate: Estimate
    excesses: Mapping[str, Excess]  # By control name.

    @property
    def chance_levels(self) -> dict[str, Estimate]:
        return {control: excess.chance_level for control, excess in self.excesses.items()}


def make_marker_style(marker: Any, color: str = FOREGROUND_COLOR, size: float = 3.6) -> LineStyle:
    """Return the style of a `marker` without a connecting line."""
    return {"marker": marker, "color": color, "markersize": size, "markeredgewidth": 0.7, "linestyle": "none"}


def get_setting_style(name: str, colors: Palette) -> LineStyle:
    """Return the style of the setting `name`. Markers differ between settings for grayscale printing."""
    custom_settings = [setting for setting in colors if setting not in _SETTING_MARKERS]
    markers = _SETTING_MARKERS | dict(zip(custom_settings, itertools.cycle(_FALLBACK_MARKERS), strict=False))
    return make_marker_style(markers[name], colors[name], size=3 if markers[name] == "D" else 3.6)


def get_control_style(control: str) -> LineStyle:
    """Return the style of `control`. Its marker is larger than a setting's, so it is visible if they coincide."""
    return {**make_marker_style(_CONTROL_MARKERS[control], CONTROL_COLORS[control], size=5), "zorder": 2.5}


def make_x_offset(axes: Axes, points: float) -> ScaledTranslation:
    """Return a transform that translates to the right by `points` typographic points."""
    return ScaledTranslation(points / 72, 0, axes.figure.dpi_scale_trans)


def _make_hollow(style: LineStyle) -> LineStyle:
    return {**style, "markerfacecolor": "white"}


class AxisRange(NamedTuple):
    """The range of an axis in which values and intervals are drawn."""

    low: float
    high: float

    @classmethod
    def from_estimates(cls, estimates: Collection[Estimate]) -> "AxisRange":
        """Return a range that includes 0, all values of `estimates`, and their intervals up to `_MAX_RANGE_FACTOR`."""
        values = [0.0, *(estimate.value for estimate in estimates if estimate.value is not None)]
        bounds = [*values, *(bound for estimate in estimates for bound in estimate.interval or ())]
        low, high = min(bounds), max(bounds)
        if max_magnitude := _MAX_RANGE_FACTOR * max(map(abs, values)):
            low, high = max(low, -max_magnitude), min(high, max_magnitude)
        return cls(low, high) if low < high else cls(0, 1)

    @property
    def limits(self) -> tuple[float, float]:
        padding = _AXIS_PADDING * (self.high - self.low)
        return self.low - padding, self.high + padding

    def is_clipped(self, estimate: Estimate) -> bool:
        return any(not self.low <= bound <= self.high for bound in estimate.interval or ())


class ErrorBarPlotter(NamedTuple):
    """Draws estimates along one axis. A `position` is the coordinate on the other axis."""

    axes: Axes
    axis_range: AxisRange
    is_vertical: bool = False

    def draw_point(self, position: float, estimate: Estimate, style: LineStyle) -> None:
        """Draw the value of `estimate`. The marker is hollow for exactly 0, to distinguish it from small values."""
        if estimate.value is not None:
            self._plot(position, [estimate.value], {"zorder": 3, **(style if estimate.value else _make_hollow(style))})

    def draw_interval(self, position: float, estimate: Estimate, style: LineStyle) -> None:
        """Draw the interval of `estimate` as a line, with an arrowhead at each end that is clipped."""
        if estimate.interval is None:
            return
        clipped_bounds = [min(max(bound, self.axis_range.low), self.axis_range.high) for bound in estimate.interval]
        line_style = {**style, "marker": "none", "linestyle": "-", "linewidth": 0.7, "zorder": 2}
        self._plot(position, clipped_bounds, line_style)
        for bound, clipped_bound in zip(estimate.interval, clipped_bounds, strict=True):
            if bound != clipped_bound:
                arrow_style = _make_arrow_style(1 if bound > clipped_bound else -1, self.is_vertical, style["color"])
                self._plot(position, [clipped_bound], {**style, **arrow_style})

    def _plot(self, position: float, values: list[float], style: LineStyle) -> None:
        positions = [position] * len(values)
        self.axes.plot(*((positions, values) if self.is_vertical else (values, positions)), **style)


def _make_arrow_style(direction: int, is_vertical: bool, color: str = FOREGROUND_COLOR) -> LineStyle:
    """Return the style of an arrowhead marker with its tip at the origin. `direction` is 1 or -1."""
    vertices = [(-direction, 0.7), (0, 0), (-direction, -0.7)]
    marker = [(y, x) for x, y in vertices] if is_vertical else vertices
    return {**make_marker_style(marker, color), "fillstyle": "none"}


def build_legend_entries(
    estimates: Collection[Estimate], axis_range: AxisRange, is_vertical: bool = False
) -> dict[str, LineStyle]:
    """Return the legend entries for the markers that `ErrorBarPlotter` draws for `estimates`."""
    entries = {}
    if any(estimate.value == 0 for estimate in estimates):
        entries["Hollow: exactly 0"] = _make_hollow(make_marker_style("o"))
    if any(estimate.interval for estimate in estimates):
        entries["95% interval"] = make_marker_style("|" if is_vertical else "_", size=8)
    if any(map(axis_range.is_clipped, estimates)):
        entries["Interval goes on"] = {**_make_arrow_style(1, is_vertical), "markersize": 5}
    return entries


def get_missing_control_footnotes(points: Collection[Point]) -> list[str]:
    """Return a footnote if any of `points` has no control."""
    return [] if all(point.excesses for point in points) else [NO_CONTROL_FOOTNOTE]
