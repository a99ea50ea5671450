"""Inspection of rendered matplotlib figures."""

import itertools
from contextlib import contextmanager
from unittest.mock import patch

from matplotlib.colors import to_hex
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from synthetic_runs import save_extraction_items

from propme.analysis.study import Study, find_run_paths
from propme.config.intervals import IntervalSettings
from propme.metrics.registry import HEADLINE_METRICS
from propme.reporting.plots import canvas

BLUE, GREEN, RED, BLACK, GREY = "#0072b2", "#009e73", "#d55e00", "#222222", "#999999"


def save_extraction(directory, extracted_by_copies):
    """Write an extraction file with 20 prefixes per copy count, of which `extracted_by_copies` are extracted."""
    items = [
        {"prompt_id": 100 * copies + n, "key": f"{copies} {n}", "copies": copies, "extracted": n < count}
        for copies, count in extracted_by_copies.items()
        for n in range(20)
    ]
    save_extraction_items(directory, items)
    return directory


def compute_scores(directories, metrics=HEADLINE_METRICS, reference=None):
    study = Study({label: find_run_paths(directory, reference=reference) for label, directory in directories.items()})
    return study.score_runs(study.load_runs(), metrics, IntervalSettings(200))


@contextmanager
def render_drafts():
    """Draw and save figures at 30 dpi, without the layout engine and font embedding, which have their own tests."""
    draft_parameters = {"savefig.dpi": 30, "pdf.use14corefonts": True}
    with patch.object(ConstrainedLayoutEngine, "execute"), patch.dict(canvas._RC_PARAMS, draft_parameters):
        yield


@contextmanager
def render_and_check_layout(figure_spec):
    """Yield the figure and its texts, after asserting that no text overlaps, is clipped or is below 7 pt."""
    drawn_texts, draw = [], Text.draw
    with canvas.render_figure(figure_spec) as figure:
        figure.get_layout_engine().execute(figure)
        figure.set_layout_engine("none")
        with patch.object(Text, "draw", lambda text, renderer: (drawn_texts.append(text), draw(text, renderer))):
            figure.draw_without_rendering()
        drawn_texts = [text for text in drawn_texts if text.get_visible() and text.get_text()]
        boxes = [(text.get_text(), text.get_window_extent()) for text in drawn_texts if text.get_rotation() != 45]
        assert not any(text.get_parse_math() for text in drawn_texts)
        assert min(text.get_size() for text in drawn_texts) >= 7
        assert [name for name, box in boxes if not all(figure.bbox.contains(*corner) for corner in box.corners())] == []
        pairs = itertools.combinations(boxes, 2)
        assert [(a, b) for (a, a_box), (b, b_box) in pairs if a_box.padded(-0.5).overlaps(b_box)] == []
        yield figure, [text.get_text().replace("\n", " ") for text in drawn_texts]


def _get_lines(axes, color):
    return [line for line in axes.lines if line.get_clip_on() and to_hex(line.get_color()) == color]


def get_points(axes, color):
    """Return the data markers of `color`. Arrowheads, whose marker is a list of vertices, are excluded."""
    return [
        line for line in _get_lines(axes, color) if isinstance(line.get_marker(), str) and len(line.get_xdata()) == 1
    ]


def get_x_values(axes, color):
    return [line.get_xdata()[0] for line in get_points(axes, color)]


def get_error_bars(axes, color):
    return [tuple(line.get_xdata()) for line in _get_lines(axes, color) if line.get_marker() == "none"]


def get_arrowheads(axes):
    return [line.get_xdata()[0] for line in axes.lines if isinstance(line.get_marker(), list)]


def get_margin_marker_labels(axes):
    """Return the label of the nearest row for each marker outside the axes."""
    rows = dict(zip(axes.get_yticks(), (text.get_text() for text in axes.get_yticklabels()), strict=True))
    y_positions = [line.get_ydata()[0] for line in axes.lines if not line.get_clip_on()]
    return [rows[min(rows, key=lambda row: abs(row - y_position))] for y_position in y_positions]


def get_legend_labels(legend):
    """Return the labels of `legend` in row-major order."""

    def get_sort_key(text):
        box = text.get_window_extent()
        return -round(box.y0 + box.y1) // 10, box.x0

    return [text.get_text() for text in sorted(legend.get_texts(), key=get_sort_key)]
