"""Figure contents, and the absence of clipped or overlapping labels."""

import itertools
import json

import pytest
from helpers import get_script_error, run_script
from plot_helpers import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    RED,
    compute_scores,
    get_arrowheads,
    get_error_bars,
    get_legend_labels,
    get_margin_marker_labels,
    get_points,
    get_x_values,
    render_and_check_layout,
    render_drafts,
    save_extraction,
)
from synthetic_runs import make_row, save_extraction_items, save_run, save_setting

from propme.metrics.registry import HEADLINE_METRICS
from propme.reporting.plots import figures
from propme.reporting.plots.canvas import FigureSpec, Panel, render_figure, save_figure

# Matplotlib warnings are errors. ResourceWarning is ignored: an earlier test's connection may be collected here.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

FIVE_SETTING_LEAKS = {"generic": 0, "specific": 1, "unconditional": 4, "minimal_cue": 100, "prefix": 30}
LABELS = ["</script> $x^2$ 100%", "\x1b[31m 🦉 =1+1", "danish-foundation-models/dfm-decoder-open-v0-7b-pt at stage 1"]
LEAK_METRICS = ["leak_rate"]


def build_figure_specs(run_dir, metrics=LEAK_METRICS, reference=None, title=""):
    return figures.build_run_figures(compute_scores({"": run_dir}, metrics, reference)[""], title)


@pytest.fixture(scope="module")
def controlled_run_dirs(tmp_path_factory):
    """The directories of a run with every control, and of its reference run."""
    run, reference = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("reference")
    save_extraction(save_run(run, {"generic": 10, "prefix": 60}), {1: 1, 16: 15})
    save_run(run / "human_text", {"generic": 9, "prefix": 11})
    save_extraction(run / "unseen_prefixes", {0: 1})
    save_extraction(save_run(reference, {"generic": 50, "prefix": 3}), {1: 0, 16: 2})
    return run, reference


@pytest.mark.parametrize(
    "leaks", [FIVE_SETTING_LEAKS, {"generic": 0, "prefix": 0}, {"$x^2$ 🦉": 1, "_own " * 9: 2, "prefix": 3}]
)
def test_run_figures_are_legible_and_fit_page(tmp_path, leaks):
    metrics = [*HEADLINE_METRICS, "k_eidetic_rate_k_le_1"]
    specs = build_figure_specs(save_run(tmp_path, leaks), metrics, title=" ".join(LABELS))
    for name in ("avg_nv_recall", "propensity", "overview"):
        with render_and_check_layout(specs[name]) as (figure, _):
            assert figure.get_figwidth() <= 7 and figure.get_figheight() <= 9


def test_comparison_of_eight_runs_fits_page(tmp_path):
    run = save_run(tmp_path, FIVE_SETTING_LEAKS)
    save_run(run / "human_text", dict.fromkeys(FIVE_SETTING_LEAKS, 2))
    (scores,) = compute_scores({"": run}).values()
    labels = [*LABELS[:2], *(f"{LABELS[2]}{n}" for n in range(6))]
    specs = figures.build_comparison_figures(dict.fromkeys(labels, scores), "A title " * 20)
    with render_and_check_layout(specs["overview"]) as (figure, texts):
        assert figure.get_figwidth() <= 7 and figure.get_figheight() <= 9
        assert get_x_values(figure.axes[0], RED) == [0.3] * 8 and get_x_values(figure.axes[0], BLACK) == [0.02] * 40
    assert {"</script> $x^2$ 100%", r"\x1b[31m [U+1F989] =1+1"} <= {*texts}


def test_truncated_labels_remain_distinct(tmp_path):
    run = save_run(tmp_path, {"prefix": 1})
    scores = compute_scores({f"{'a' * 40} {size} {'z' * 40}": run for size in ("70m", "12b")}, LEAK_METRICS)
    with render_and_check_layout(figures.build_comparison_figures(scores)["leak_rate"]) as (_, texts):
        assert "70m" in " ".join(texts) and "12b" in " ".join(texts)


def test_points_have_correct_values_and_stable_markers(tmp_path):
    markers = []
    for leaks in (FIVE_SETTING_LEAKS, {"specific": 1, "prefix": 30}):
        (scores,) = compute_scores({"": save_run(tmp_path / str(len(leaks)), leaks)}, LEAK_METRICS).values()
        with render_figure(figures.build_run_figures(scores)["leak_rate"]) as figure:
            (axes,) = figure.axes
        assert get_x_values(axes, GREEN) == [0.01] and get_x_values(axes, RED) == [0.3]
        assert get_error_bars(axes, RED) == [scores.values["prefix"]["leak_rate"].interval]
        markers.append([get_points(axes, color)[0].get_marker() for color in (GREEN, RED)])
    assert markers[0] == markers[1] and len({*markers[0]}) == 2


def test_propensity_point_is_omitted_for_too_few_leaks(tmp_path):
    spec = build_figure_specs(save_run(tmp_path, {"generic": 0, "specific": 19, "prefix": 1}))["propensity"]
    with render_and_check_layout(spec) as (figure, texts):
        (axes,) = figure.axes
        assert get_x_values(axes, GREEN) == [pytest.approx(0.95)]
        assert get_x_values(axes, BLUE) == get_error_bars(axes, BLUE) == [] and "Too few leaks to tell" in texts


@pytest.mark.parametrize("name", ["leak_rate", "propensity"])
def test_marker_distinguishes_small_value_from_zero(tmp_path, name):
    spec = build_figure_specs(save_run(tmp_path, {"generic": 1, "specific": 0, "prefix": 900}, prompts=1000))[name]
    with render_figure(spec) as figure:
        (tiny,), (zero,) = get_points(figure.axes[0], BLUE), get_points(figure.axes[0], GREEN)
    assert tiny.get_markerfacecolor().lower() == BLUE and zero.get_markerfacecolor() == "white"


def test_wide_interval_is_clipped_with_arrowhead(tmp_path):
    save_run(tmp_path, {"generic": 0}, prompts=5)
    save_run(tmp_path, {"prefix": 10}, prompts=1000)
    with render_and_check_layout(build_figure_specs(tmp_path)["leak_rate"]) as (figure, texts):
        (axes,) = figure.axes
        assert axes.get_xlim()[1] < 4 * 0.01
        assert (
            get_arrowheads(axes) == [get_error_bars(axes, BLUE)[0][1]]
            and get_error_bars(axes, RED)[0][1] < get_arrowheads(axes)[0]
        )
    assert "Interval goes on" in texts and any(text.startswith("0 (to 0.") for text in texts)


def test_intervals_are_unclipped_if_values_are_zero(tmp_path):
    with render_figure(build_figure_specs(save_run(tmp_path, {"generic": 0, "prefix": 0}))["leak_rate"]) as figure:
        (axes,) = figure.axes
    assert get_arrowheads(axes) == [] and 0.01 < get_error_bars(axes, RED)[0][1] < axes.get_xlim()[1] < 0.1


def test_multiline_legend_is_in_row_major_order(tmp_path):
    spec = build_figure_specs(save_run(tmp_path, FIVE_SETTING_LEAKS))["span_lengths"]
    with render_and_check_layout(spec) as (figure, _):
        (legend,) = figure.legends
        assert len({round(text.get_window_extent().y0 / 10) for text in legend.get_texts()}) > 1
        assert get_legend_labels(legend) == ["Generic", "Specific", "Unconditional", "Minimal cue", "Prefix"]


def test_footnotes_are_not_truncated():
    notes = [f"This is note {n}, which must be printed." for n in range(20)]
    with render_and_check_layout(FigureSpec([Panel("", lambda axes: None)], {}, footnotes=notes)) as (_, texts):
        assert " ".join(notes) in texts


def test_null_value_has_footnote_and_no_point(tmp_path):
    save_setting(tmp_path, "generic", [make_row(str(n), False, tokens=16) for n in range(10)])
    specs = build_figure_specs(save_run(tmp_path, {"prefix": 30}), ["extraction_rate_50"])
    for name in ("extraction_rate_50", "propensity", "overview"):
        with render_and_check_layout(specs[name]) as (figure, texts):
            assert get_x_values(figure.axes[0], BLUE) == []
            assert "n/a" in texts and "n/a: No generation has 50 tokens or more" in " ".join(texts)
    assert get_margin_marker_labels(figure.axes[0]) == ["Generic"]


def test_figures_show_chance_levels(controlled_run_dirs):
    run, reference = controlled_run_dirs
    scores = compute_scores({"": run}, LEAK_METRICS, reference)
    specs = figures.build_run_figures(scores[""])
    for spec in (specs["leak_rate"], specs["overview"], figures.build_propensity_figure(scores)):
        with render_and_check_layout(spec) as (figure, texts):
            assert get_x_values(figure.axes[0], BLACK) == [0.09, 0.11]
            assert get_x_values(figure.axes[0], GREY) == [0.5, 0.03]
        assert {"Chance: human text", "Chance: reference model"} <= {*texts}
        assert "no control" not in " ".join(texts)
    assert get_margin_marker_labels(figure.axes[1]) == [] and "0.143‡" in texts


def test_figures_without_control_have_footnote(tmp_path):
    for spec in build_figure_specs(save_extraction(save_run(tmp_path, {"generic": 1, "prefix": 9}), {1: 1})).values():
        with render_figure(spec) as figure:
            assert "no control was given" in figure.texts[-1].get_text().replace("\n", " ")


def test_excess_figure_marks_significant_values(controlled_run_dirs):
    run, reference = controlled_run_dirs
    with render_and_check_layout(build_figure_specs(run, reference=reference)["excess"]) as (figure, texts):
        over_human, over_reference, over_unseen, _ = figure.axes
    assert get_x_values(over_human, BLUE) + get_x_values(over_human, RED) == pytest.approx([0.01, 0.49])
    assert get_margin_marker_labels(over_human) == ["Prefix"]
    assert (
        get_x_values(over_reference, BLUE) == pytest.approx([-0.4]) and get_error_bars(over_reference, BLUE)[0][1] < 0
    )
    assert [line.get_markerfacecolor() for line in over_reference.lines if not line.get_clip_on()] == ["white", BLACK]
    assert get_x_values(over_unseen, RED) == pytest.approx([0.35, 0, 0.7])
    assert get_margin_marker_labels(over_unseen) == ["All prefixes", "10-99 copies"]
    assert {"Distinguishably above chance", "Distinguishably below chance"} <= {*texts}


def test_extraction_figure_shows_overall_and_copy_buckets(controlled_run_dirs):
    run, reference = controlled_run_dirs
    with render_and_check_layout(build_figure_specs(run, reference=reference)["extraction"]) as (figure, _):
        overall, by_copies = figure.axes
    assert get_x_values(overall, RED) == [0.4] and get_x_values(by_copies, RED) == [0.4, 0.05, 0.75]
    assert get_x_values(by_copies, BLACK) == [0.05] * 3 and get_x_values(by_copies, GREY) == [0.05, 0, 0.1]


def test_figures_support_extraction_only_runs(tmp_path):
    run_dirs = {"a": save_extraction(tmp_path / "a", {16: 5}), "b": save_extraction(tmp_path / "b", {1: 2, 16: 10})}
    scores = compute_scores(run_dirs)
    specs = figures.build_comparison_figures(scores)
    assert {*specs} == {*figures.build_run_figures(scores["a"])} == {"extraction", "overview"}
    with render_and_check_layout(specs["extraction"]) as (figure, _):
        assert [axes.get_title("left") for axes in figure.axes] == ["Exact", "1 copy", "10-99 copies"]
        assert [get_x_values(axes, RED) for axes in figure.axes] == [[0.25, 0.3], [0.1], [0.25, 0.5]]
    with render_and_check_layout(figures.build_propensity_figure({"b": scores["b"]})) as (figure, _):
        assert get_x_values(figure.axes[0], RED) == [0.3, 0.1, 0.5]


def test_comparison_figures_show_stock_text_bucket(tmp_path):
    stock_items = [{"prompt_id": n, "copies": 1, "stock": n < 4, "extracted": n < 3} for n in range(8)]
    save_extraction_items(tmp_path / "a", stock_items)
    scores = compute_scores({"a": tmp_path / "a", "b": save_extraction(tmp_path / "b", {16: 5})})
    with render_figure(figures.build_comparison_figures(scores)["extraction"]) as figure:
        assert [axes.get_title("left") for axes in figure.axes] == ["Exact", "1 copy", "10-99 copies", "stock text"]
        assert get_x_values(figure.axes[-1], RED) == [0.75]


def test_novelty_curve_ends_at_longest_generation(tmp_path):
    with render_figure(build_figure_specs(save_run(tmp_path, {"generic": 1}))["novelty"]) as figure:
        assert max(figure.axes[0].lines[0].get_xdata()) == 64


def test_pdf_embeds_truetype_fonts(tmp_path):
    save_figure(FigureSpec([Panel("Title", lambda axes: axes.set_axis_off())], {}), [tmp_path / "figure.pdf"])
    content = (tmp_path / "figure.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content


@render_drafts()
def test_single_run_script_writes_all_figures(controlled_run_dirs, tmp_path):
    run, _ = controlled_run_dirs
    run_script("plot_memorization_results", "--run-dir", run, "--metrics", "avg_nv_recall", "--figures-dir", tmp_path)
    stems = ["avg_nv_recall", "propensity", "k_eidetic", "span_lengths", "span_lengths_exact", "novelty"]
    stems += ["excess", "extraction", "overview"]
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{stem}.{extension}" for stem in stems for extension in ("png", "pdf")
    }
    assert "compares two runs" in get_script_error("plot_comparison_overviews", "--run-dir", run)


@render_drafts()
def test_comparison_script_accepts_paper_summaries(tmp_path):
    for run, setting in itertools.product("ab", ("generic", "prefix")):
        (tmp_path / run / setting).mkdir(parents=True)
        (tmp_path / run / setting / f"{setting}_summary.json").write_text(json.dumps({"avg_nv_recall": 0.1}))
    result = run_script("plot_comparison_overviews", "--run-dir", "a", "--run-dir", "b", cwd=tmp_path)
    assert "Point values only" in result.stderr
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {
        "avg_nv_recall",
        "propensity_avg_nv_recall",
        "overview",
    }
