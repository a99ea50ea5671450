"""Figure layout and saving, with one matplotlib style for all figures."""

import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.text import Text

from propme.analysis.style import CONTROLS, format_setting_title
from propme.errors import PropMeError
from propme.formats.run_paths import get_figure_paths
from propme.reporting.plots.marks import LineStyle, get_control_style, get_setting_style
from propme.runtime.fs import atomic_outputs
from propme.runtime.terminal import to_single_line

_PANEL_INCHES = 3.5  # One column of a two-column paper, so that text prints at its stated size.
_PAGE_INCHES = 9
_MIN_PANEL_SCALE = 0.88  # Panels shrink by at most this factor, and only if the figure then fits the page.
_HEADING_INCHES = 0.2
_GAP_INCHES = 0.05
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#E5E5E5",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # TrueType; publishers reject the default, Type 3.
    "text.parse_math": False,
    "text.usetex": False,
}


class Panel(NamedTuple):
    """One subplot: its draw callback and its contributions to the figure's legends and footnotes."""

    title: str
    draw: Callable[[Axes], None]
    height: float = 2.3  # Inches.
    footnotes: Sequence[str] = ()
    legend_settings: Collection[str] = ()  # Settings that are identified only by color and marker.
    legend_entries: Mapping[str, LineStyle] = {}  # Additional legend entries, by label.
    controls: Collection[str] = ()  # Controls whose chance levels are drawn.


class PanelRow(NamedTuple):
    """A row of narrow panels under one heading, spanning two page columns."""

    heading: str
    panels: Sequence[Panel]


class FigureSpec(NamedTuple):
    """The declarative description of a figure, which `render_figure` draws."""

    panels: Sequence[Panel]
    colors: Mapping[str, str]  # By setting, in legend order.
    title: str = ""
    footnotes: Sequence[str] = ()
    column_count: int = 2
    panel_rows: Sequence[PanelRow] = ()  # Drawn above `panels`.
    series: Mapping[str, LineStyle] = {}  # The line style of each series (model), by name.


def wrap_label(text: str, width: int, max_lines: int | None = 6) -> str:
    """Wrap `text` to `width` characters and `max_lines` lines, and escape characters that the font lacks.

    Excess text is elided in the middle, because run names often differ only at the start or end.
    """
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    escaped = "".join(char if ord(char) in glyphs else f"[U+{ord(char):04X}]" for char in to_single_line(text))
    wrapped = textwrap.wrap(escaped, width)
    if max_lines:
        edge_chars = min(len(escaped), width * max_lines) // 2
        while len(wrapped) > max_lines:
            edge_chars -= 1
            wrapped = textwrap.wrap(f"{escaped[:edge_chars]}…{escaped[len(escaped) - edge_chars :]}", width)
    return "\n".join(wrapped)


def wrap_distinct_labels(texts: Sequence[str], width: int, max_lines: int) -> list[str]:
    """Wrap each of `texts`, without elision if that would make two labels equal."""
    labels = [wrap_label(text, width, max_lines) for text in texts]
    return labels if len(set(labels)) == len(labels) else [wrap_label(text, width, max_lines=None) for text in texts]


@contextmanager
def render_figure(spec: FigureSpec) -> Iterator[Figure]:
    """Yield `spec` as a matplotlib figure: title, panel rows, panels, legends and footnotes, from top to bottom."""
    column_count = 2 if spec.panel_rows else min(spec.column_count, len(spec.panels))
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure((_PANEL_INCHES * column_count, 1), layout="constrained")
        FigureCanvasAgg(figure)
        title_text = wrap_label(spec.title, 38 * column_count, max_lines=3)
        title = figure.text(0.5, 1, title_text, size=10, ha="center", va="top")
        footer = _draw_footer(figure, spec, column_count)
        body_inches = _draw_body(figure, spec, column_count)

        # The title and footer are positioned manually; the layout engine gets the rectangle between them.
        title_inches = _measure_height(title) if spec.title else 0
        footer_inches = sum(map(_measure_height, footer)) + _GAP_INCHES
        available_inches = _PAGE_INCHES - title_inches - footer_inches
        if _MIN_PANEL_SCALE * body_inches <= available_inches < body_inches:
            body_inches = available_inches
        height = title_inches + body_inches + footer_inches
        figure.set_figheight(height)
        figure.set_layout_engine("constrained", rect=(0, footer_inches / height, 1, body_inches / height), hspace=0)
        title.set_y(1 - _GAP_INCHES / height)
        top = footer_inches - _GAP_INCHES
        for artist in footer:
            if isinstance(artist, Legend):
                artist.set_bbox_to_anchor((0.5, top / height))
            else:
                artist.set_y(top / height)
            top -= _measure_height(artist)
        yield figure


def _measure_height(artist: Text | Legend) -> float:
    """Return the height of `artist` plus a gap, in inches."""
    return artist.get_window_extent().height / matplotlib.rcParams["figure.dpi"] + _GAP_INCHES


def _draw_body(figure: Figure, spec: FigureSpec, column_count: int) -> float:
    """Draw the panel rows and panels of `spec`, and return their total height in inches."""
    heights = [_HEADING_INCHES + max(panel.height for panel in panel_row.panels) for panel_row in spec.panel_rows]
    if spec.panels:
        heights.append(sum(_compute_row_heights(spec.panels, column_count)))
    subfigures = figure.subfigures(len(heights), height_ratios=heights, squeeze=False, facecolor="none")[:, 0]
    for panel_row, subfigure in zip(spec.panel_rows, subfigures, strict=False):
        subfigure.suptitle(panel_row.heading, x=0.005, ha="left", size=9, weight="bold")
        _draw_panels(subfigure, panel_row.panels, len(panel_row.panels), title_size=8)
    if spec.panels:
        _draw_panels(subfigures[-1], spec.panels, column_count, title_size=9)
    return sum(heights)


def _compute_row_heights(panels: Sequence[Panel], column_count: int) -> list[float]:
    return [
        max(panel.height for panel in panels[start : start + column_count])
        for start in range(0, len(panels), column_count)
    ]


def _draw_panels(subfigure: SubFigure, panels: Sequence[Panel], column_count: int, title_size: int) -> None:
    heights = _compute_row_heights(panels, column_count)
    grid = subfigure.add_gridspec(len(heights), column_count, height_ratios=heights, hspace=0.03, wspace=0.04)
    for index, panel in enumerate(panels):
        axes = subfigure.add_subplot(grid[index])
        axes.set_title(wrap_label(panel.title, min(30, 80 // column_count), max_lines=3), size=title_size)
        panel.draw(axes)


def _draw_footer(figure: Figure, spec: FigureSpec, column_count: int) -> list[Text | Legend]:
    """Draw and return the legends for settings, series and other markers, then the footnotes."""
    panels = [*(panel for panel_row in spec.panel_rows for panel in panel_row.panels), *spec.panels]
    legend_settings = [name for name in spec.colors if any(name in panel.legend_settings for panel in panels)]
    settings = [(format_setting_title(name), get_setting_style(name, spec.colors)) for name in legend_settings]
    controls = [control for control in CONTROLS if any(control in panel.controls for panel in panels)]
    marker_styles = {f"Chance: {CONTROLS[control].title.lower()}": get_control_style(control) for control in controls}
    marker_styles |= {description: style for panel in panels for description, style in panel.legend_entries.items()}
    legends = [settings, [*spec.series.items()], [*marker_styles.items()]]
    footer: list[Text | Legend] = [_draw_legend(figure, entries) for entries in legends if entries]
    if footnotes := dict.fromkeys([*(line for panel in panels for line in panel.footnotes), *spec.footnotes]):
        text = wrap_label(" ".join(footnotes), 62 * column_count, max_lines=None)
        footer.append(figure.text(0.5, 0, text, size=7, ha="center", va="top"))
    return footer


def _draw_legend(figure: Figure, entries: Sequence[tuple[str, LineStyle]]) -> Legend:
    """Draw a legend of `entries` in row-major order, with the fewest rows that fit the figure's width."""
    row_count = 1
    while True:
        column_count = math.ceil(len(entries) / row_count)
        # Matplotlib fills a legend column by column.
        by_column = [entry for column in range(column_count) for entry in entries[column::column_count]]
        legend = figure.legend(
            [Line2D([], [], **style) for _, style in by_column],
            wrap_distinct_labels([name for name, _ in by_column], 32, max_lines=2),
            loc="upper center",
            ncols=column_count,
            fontsize=7,
            handlelength=2.5 if any(style["linestyle"] != "none" for _, style in entries) else 1,
            handletextpad=0.5,
            columnspacing=1.5,
            borderpad=0,
            borderaxespad=0,
        )
        if column_count == 1 or legend.get_window_extent().width < 0.96 * figure.bbox.width:
            return legend
        legend.remove()
        row_count += 1


def check_figure_path(path: Path) -> None:
    """Raise PropMeError unless `path` has the extension .png, .pdf or .svg."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise PropMeError(f"{path} has an unsupported figure extension; use .png, .pdf or .svg")


def save_figure(spec: FigureSpec, paths: Iterable[Path]) -> None:
    """Write the figure directly to each of `paths`, which callers get from `atomic_outputs`."""
    with render_figure(spec) as figure:
        for path in paths:
            figure.savefig(path)


def save_figures(specs: Mapping[str, FigureSpec], output_directory: Path) -> None:
    """Write each of `specs` to `output_directory` as NAME.png and NAME.pdf, and commit all files together."""
    with atomic_outputs() as outputs:
        for name, spec in specs.items():
            save_figure(spec, map(outputs.stage, get_figure_paths(output_directory, name)))
