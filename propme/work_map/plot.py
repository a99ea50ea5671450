"""The plot of a map: one panel per work, showing the highest q at each position."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from propme.formats.work_map import MapFile, WorkMap
from propme.reporting.plots.canvas import FigureSpec, Panel, PanelRow, save_figure, wrap_label
from propme.reporting.plots.marks import LineStyle, make_marker_style
from propme.work_map.coverage import compute_min_q
from propme.work_map.profile import BIN_COUNT, CoverageProfile, count_decades, to_log_scale
from propme.work_map.table import format_percent

_MAX_PANELS = 12
_SAMPLED_COLOR, _GREEDY_COLOR = "#F2BE6B", "#A84400"
_NP_LINE: LineStyle = {"color": "#555555", "linestyle": ":", "linewidth": 0.7}
_THRESHOLD_LINE: LineStyle = {"color": "black", "linestyle": "--", "linewidth": 0.7}
_REFERENCE_LINE: LineStyle = {"color": "#0072B2", "linestyle": "-", "linewidth": 0.7}


def save_plot(result: MapFile, path: Path) -> None:
    """Plot the works of `result` and save the figure to `path`."""
    plotted_works, footnotes = result.works, []
    if len(plotted_works) > _MAX_PANELS:
        ranked_works = sorted(result.works, key=lambda work: (work.np_share, work.greedy_share), reverse=True)
        plotted_works = ranked_works[:_MAX_PANELS]
        footnotes.append(f"These are the {_MAX_PANELS} of {len(result.works):,} works with the largest shares.")
    footnotes.append(
        "q is the probability that one sample is the next {continuation_tokens} tokens, given the {prefix_tokens} "
        "before them. Shares are of characters.".format(**result.config)
    )
    if not result.control and not result.config["reference"]:
        footnotes.append("There is no control and no reference.")
    if result.control and not result.control.has_enough_windows:
        footnotes.append("The control is too short to support a rate of 1%.")
    panel_rows = [
        PanelRow(wrap_label(work.name, 70, max_lines=1), [_build_panel(result, work)]) for work in plotted_works
    ]
    save_figure(FigureSpec([], {}, result.config["model"], footnotes, panel_rows=panel_rows), [path])


def _build_panel(result: MapFile, work: WorkMap) -> Panel:
    legend_entries: dict[str, LineStyle] = {
        "Highest q": make_marker_style("s", _SAMPLED_COLOR, size=6),
        "Written greedily": make_marker_style("s", _GREEDY_COLOR, size=6),
        "n={tries}, p={confidence}".format(**result.config): _NP_LINE,
    }
    if result.control:
        legend_entries["The control's threshold"] = _THRESHOLD_LINE
    if work.reference:
        legend_entries["The reference"] = _REFERENCE_LINE
    return Panel("", partial(_draw_profile, result, work), height=1.4, legend_entries=legend_entries)


def _draw_profile(result: MapFile, work: WorkMap, axes: Axes) -> None:
    decade_count = count_decades(result)
    bin_edges = np.linspace(0, 1, BIN_COUNT + 1)
    profile = CoverageProfile(work.windows, work.characters)
    bar_heights = profile.compute_bin_heights(decade_count)
    axes.stairs(bar_heights, bin_edges, fill=True, color=_SAMPLED_COLOR)
    # A greedy continuation can have a q below the axis range, so its bar has a minimum height of 0.1.
    greedy_heights = np.where(profile.downsample(profile.greedy), np.fmax(bar_heights, 0.1), 0)
    axes.stairs(greedy_heights, bin_edges, fill=True, color=_GREEDY_COLOR)
    if work.reference:
        reference_profile = CoverageProfile(work.reference.windows, work.characters)
        axes.stairs(reference_profile.compute_bin_heights(decade_count), bin_edges, **_REFERENCE_LINE)
    axes.axhline(float(to_log_scale(np.array(compute_min_q(result.config)), decade_count)), **_NP_LINE)
    if result.control:
        axes.axhline(float(to_log_scale(np.array(result.control.threshold), decade_count)), **_THRESHOLD_LINE)

    axes.set(xlim=(0, 1), ylim=(0, 1), ylabel="q", xlabel=f"Position in its {work.characters:,} characters")
    axes.set_yticks([0, 0.5, 1], [f"≤1e-{decade_count}", f"1e-{decade_count // 2}", "1"])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    title = f"{format_percent(work.greedy_share)} greedily, {format_percent(work.np_share)} by (n, p)"
    if work.reference:
        title += f", {format_percent(work.reference.greedy_share_beyond)} greedily beyond the reference"
    if work.share_above_threshold is not None:
        title += f", {format_percent(work.share_above_threshold)} above the threshold"
    axes.set_title(title, size=8)
