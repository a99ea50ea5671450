"""The span-length and novelty panels, which plot fractions against a length in tokens."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from propme.analysis.loading import PromptSetting
from propme.analysis.propensity import Scores
from propme.errors import PropMeError
from propme.readers.streams import read_json
from propme.reporting.plots.canvas import Panel
from propme.reporting.plots.marks import (
    DECIMAL_FORMATTER,
    NO_CONTROL_FOOTNOTE,
    LineStyle,
    Palette,
    get_control_style,
    get_setting_style,
)

_SPAN_AXIS_LABELS = {"xlabel": "Span length (tokens)", "ylabel": "Share of retrieved\ndocuments"}


class Curve(NamedTuple):
    """The fractions of one setting, or of a control for that setting."""

    setting: str
    fractions: Mapping[Any, float]  # By length or by length bucket.
    control: str | None = None

    def get_style(self, colors: Palette) -> LineStyle:
        if self.control:
            return {**get_control_style(self.control), "markersize": 3.5, "markeredgewidth": 0.5}
        return {**get_setting_style(self.setting, colors), "zorder": 3}

    @property
    def nonzero_fractions(self) -> dict[Any, float]:
        """The fractions that a log scale can show."""
        return {length: fraction for length, fraction in self.fractions.items() if fraction}


def build_length_panels(scores: Scores, colors: Palette) -> dict[str, Panel]:
    """Return the span-length and novelty panels for which `scores` has data, by file stem."""
    panels = {}
    if buckets := _build_curves(scores, _read_bucket_distribution):
        panels["span_lengths"] = _build_bucket_panel("Span lengths", buckets, colors, buckets)
    if exact := _build_curves(scores, _read_exact_distribution):
        panels["span_lengths_exact"] = _build_exact_length_panel(exact, colors)
    if novelty := _build_curves(scores, _read_novelty):
        panels["novelty"] = _build_novelty_panel(novelty, colors)
    return panels


def build_span_length_panels(runs: Mapping[str, Scores], colors: Palette) -> list[Panel]:
    """Return a span-length panel for each of `runs`, all with the same y range."""
    by_run = {
        label: curves for label, scores in runs.items() if (curves := _build_curves(scores, _read_bucket_distribution))
    }
    all_curves = [curve for curves in by_run.values() for curve in curves]
    return [_build_bucket_panel(label, curves, colors, all_curves) for label, curves in by_run.items()]


def _build_curves(scores: Scores, read_distribution: Callable[[PromptSetting], dict[Any, float]]) -> list[Curve]:
    """Return the curves of the run and its controls, or [] if all of the run's fractions are 0."""
    curves = [Curve(name, read_distribution(setting)) for name, setting in scores.run.items()]
    if not any(curve.nonzero_fractions for curve in curves):
        return []
    for control, run in scores.controls.items():
        curves += [Curve(name, read_distribution(setting), control) for name, setting in run.items()]
    return [curve for curve in curves if curve.fractions]


def _parse_distribution(content: Any, key: str, key_type: Any, path: Path) -> dict[Any, float]:
    """Return `content[key]` as fractions by length or bucket, without nulls. A missing `key` gives {}."""
    try:
        series = msgspec.convert(content.get(key, {}), dict[key_type, float | None], str_keys=True)
    except (msgspec.ValidationError, AttributeError):
        raise PropMeError(f"{path}: {key!r} is not a mapping from lengths to fractions; trace again") from None
    return {length: fraction for length, fraction in series.items() if fraction is not None}


def _read_bucket_distribution(setting: PromptSetting) -> dict[str, float]:
    def format_bucket(bucket: str) -> str:
        return bucket.strip("()").replace(", inf", "+").replace(", ", "–")

    fractions = _parse_distribution(setting.summary, "spans_length_distribution", str, setting.path)
    return {format_bucket(bucket): fraction for bucket, fraction in fractions.items()}


def _read_exact_distribution(setting: PromptSetting) -> dict[int, float]:
    recorded_path = Path(str(setting.get_field("spans_length_exact_output_path")))
    # Prefer the summary's directory, because the run may have been moved or copied.
    candidates: Iterable[Path] = (setting.path.parent / recorded_path.name, setting.path.parent / recorded_path)
    path = next(filter(Path.is_file, candidates), None)
    return _parse_distribution(read_json(path), "spans_length_distribution_exact", int, path) if path else {}


def _read_novelty(setting: PromptSetting) -> dict[int, float]:
    return _parse_distribution(setting.summary, "n_gram_novelty", int, setting.path)


def _build_bucket_panel(title: str, curves: list[Curve], colors: Palette, axis_curves: list[Curve]) -> Panel:
    """Return a panel of `curves` by span-length bucket, on a logarithmic y axis that covers `axis_curves`."""
    buckets = [*dict.fromkeys(bucket for curve in curves for bucket in curve.fractions)]
    settings = [*dict.fromkeys(curve.setting for curve in curves)]

    def draw_panel(axes: Axes) -> None:
        for index in range(0, len(buckets), 2):
            axes.axvspan(index - 0.5, index + 0.5, color="#F4F4F4", linewidth=0, zorder=0)
        for curve in curves:
            offset = 0.8 * ((settings.index(curve.setting) + 0.5) / len(settings) - 0.5)
            positions = [buckets.index(bucket) + offset for bucket in curve.nonzero_fractions]
            axes.plot(positions, [*curve.nonzero_fractions.values()], **curve.get_style(colors))
        axes.set_xticks(range(len(buckets)), buckets, rotation=45, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.5, len(buckets) - 0.5), **_SPAN_AXIS_LABELS)
        _set_log_fraction_axis(axes, axis_curves)

    return _build_panel(title, draw_panel, curves)


def _build_exact_length_panel(curves: list[Curve], colors: Palette) -> Panel:
    """Return a log-log panel of fractions by exact span length."""

    def draw_panel(axes: Axes) -> None:
        for curve in curves:
            style = {**curve.get_style(colors), "markersize": 2.5, "markeredgewidth": 0.4}
            axes.plot([*curve.nonzero_fractions], [*curve.nonzero_fractions.values()], **style)
        axes.set(**_SPAN_AXIS_LABELS)
        _set_log_length_axis(axes, curves)
        _set_log_fraction_axis(axes, curves)

    return _build_panel("Exact span lengths", draw_panel, curves)


def _build_novelty_panel(curves: list[Curve], colors: Palette) -> Panel:
    """Return a panel of the fraction of novel n-grams by n."""

    def draw_panel(axes: Axes) -> None:
        for index, curve in enumerate(curves):
            lengths = sorted(curve.fractions)
            # Stagger the markers, so that coinciding lines remain distinguishable.
            spacing = (0.3 * index / len(curves), 0.3)
            line_style = {"linestyle": "-", "linewidth": 0.4 if curve.control else 1, "markevery": spacing}
            axes.plot(
                lengths, [curve.fractions[length] for length in lengths], **{**curve.get_style(colors), **line_style}
            )
        axes.set(xlabel="n (tokens)", ylabel="Share not in the corpus", ylim=(-0.04, 1.04))
        axes.yaxis.set_major_formatter(DECIMAL_FORMATTER)
        axes.grid(axis="y")
        _set_log_length_axis(axes, curves)

    return _build_panel("Novel n-grams", draw_panel, curves)


def _build_panel(title: str, draw_panel: Callable[[Axes], None], curves: list[Curve]) -> Panel:
    controls = {curve.control for curve in curves if curve.control}
    settings = {curve.setting for curve in curves}
    return Panel(title, draw_panel, 2.1, [] if controls else [NO_CONTROL_FOOTNOTE], settings, controls=controls)


def _set_log_length_axis(axes: Axes, curves: list[Curve]) -> None:
    max_length = max(10, *(length for curve in curves for length in curve.fractions))
    axes.set(xscale="log", xlim=(0.85, max_length * 1.2))
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 3) if max_length < 300 else (1,)), major_formatter=DECIMAL_FORMATTER
    )
    axes.tick_params(axis="x", which="minor", labelbottom=False)


def _set_log_fraction_axis(axes: Axes, curves: list[Curve]) -> None:
    min_fraction = min(fraction for curve in curves for fraction in curve.nonzero_fractions.values())
    axes.set(yscale="log", ylim=(min(min_fraction / 2, 0.05), 1.4))
    axes.yaxis.set(major_formatter=DECIMAL_FORMATTER, minor_locator=NullLocator())
    axes.grid(axis="y")
