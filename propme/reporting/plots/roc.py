"""The ROC curves of membership inference, on logarithmic axes, which show the low false positive rates."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from propme.formats.membership import MembershipFile, RocCurve, ScoreResult
from propme.reporting.plots.canvas import FigureSpec, Panel
from propme.reporting.plots.marks import LineStyle

_SCORE_COLORS = {"loss": "#0072B2", "reference": "#009E73", "error zone": "#D55E00"}  # From the Okabe-Ito palette.
_TURN_LINE_STYLES = {"all turns": "solid", "replies": "dashed"}
_CHANCE_STYLE: LineStyle = {"color": "#999999", "linestyle": "dotted", "linewidth": 0.9}
_FOOTNOTE = "Each panel gives the best AUC, with a 95% interval that allows for selecting the best score."


def build_roc_figure(memberships: Mapping[str, MembershipFile]) -> FigureSpec:
    """Return a figure with a panel for each of `memberships`, by title. Each must have scores."""
    scores = [score for membership in memberships.values() for score in membership.scores]
    min_rate = 1 / max(2, *(max(score.training_count, score.held_out_count) for score in scores))
    panels = [
        Panel(title, partial(_draw_curves, membership=membership, min_rate=min_rate), height=2.8)
        for title, membership in memberships.items()
    ]
    series = {score.label: _get_score_style(score) for score in sorted(scores, key=lambda score: score.label)}
    return FigureSpec(panels, colors={}, series=series | {"chance": _CHANCE_STYLE}, footnotes=[_FOOTNOTE])


def _get_score_style(score: ScoreResult) -> LineStyle:
    return {"color": _SCORE_COLORS[score.name], "linestyle": _TURN_LINE_STYLES[score.turns], "linewidth": 1.1}


def _draw_curves(axes: Axes, membership: MembershipFile, min_rate: float) -> None:
    axes.set(xscale="log", yscale="log", xlim=(min_rate, 1), ylim=(min_rate, 1.1))
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate * 100:g}%"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid()
    axes.plot([min_rate, 1], [min_rate, 1], **_CHANCE_STYLE)
    for score in reversed(membership.scores):
        axes.plot(*_clip_curve(score.roc, 1 / score.held_out_count), **_get_score_style(score))
    metrics = membership.result.metrics
    label = f"AUC {metrics['auc']:.2f} ({metrics['auc_low']:.2f} to {metrics['auc_high']:.2f})"
    axes.text(0.97, 0.04, f"{label}\n{membership.result.status.capitalize()}", transform=axes.transAxes, ha="right")


def _clip_curve(curve: RocCurve, min_fpr: float) -> tuple[list[float], list[float]]:
    """Return the part of `curve` from `min_fpr`, the lowest rate that the held-out records can measure."""
    start = int(np.searchsorted(curve.fpr, min_fpr))
    first_tpr = float(np.interp(min_fpr, curve.fpr[start - 1 : start + 1], curve.tpr[start - 1 : start + 1]))
    return [min_fpr, *curve.fpr[start:]], [first_tpr, *curve.tpr[start:]]
