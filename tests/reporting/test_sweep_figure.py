"""Layout and contents of the sweep figure."""

import pytest
from helpers import run_script
from plot_helpers import BLACK, RED, compute_scores, get_points, render_and_check_layout, render_drafts, save_extraction
from synthetic_runs import save_run

from propme.errors import PropMeError
from propme.reporting.plots.sweep import build_sweep_figure, build_sweep_layout

# Matplotlib warnings are errors. ResourceWarning is ignored: an earlier test's connection may be collected here.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Four runs that leak in 40, 10, 30 and 20 of 100 prompts."""
    run_dirs = {label: tmp_path_factory.mktemp(label) for label in "abcd"}
    for run_dir, count in zip(run_dirs.values(), (40, 10, 30, 20), strict=True):
        save_extraction(save_run(run_dir, {"generic": 0, "prefix": count}), {1: count // 10})
        save_run(run_dir / "human_text", {"prefix": count // 10})
    return compute_scores(run_dirs, ["leak_rate"])


def get_prefix_lines(axes):
    """Return the lines in `axes` that connect the points of the prefix setting."""
    return [line for line in axes.lines if line.get_color().lower() == RED and line.get_marker() == "None"]


def test_sweep_draws_one_sorted_line_per_series(runs):
    sweep = build_sweep_layout(
        "generation.temperature", [*runs], ["1.5", "0.2", "1.5", "0.5"], ["7B", "7B", "$1B$", "$1B$"]
    )
    with render_and_check_layout(build_sweep_figure(runs, sweep)) as (figure, texts):
        leaks, extraction = figure.axes
    assert [line.get_xydata().tolist() for line in get_prefix_lines(leaks)] == [
        [[0.2, 0.1], [1.5, 0.4]],
        [[0.5, 0.2], [1.5, 0.3]],
    ]
    assert [line.get_linestyle() for line in get_prefix_lines(leaks)] == ["-", "--"]
    assert [line.get_ydata()[0] for line in get_points(leaks, BLACK)] == [0.01, 0.04, 0.02, 0.03]
    assert [[*line.get_ydata()] for line in get_prefix_lines(extraction)] == [[0.05, 0.2], [0.1, 0.15]]
    assert {"generation.temperature", "7B", "$1B$", "Chance: human text", "95% interval"} <= {*texts}


@pytest.mark.parametrize(
    ("axis_values", "scale"),
    [("10 20 30 50", "linear"), ("-1 0 1 1.01", "linear"), ("1 2 1e3 143000", "log"), ("0 1 40 1000", "symlog")],
)
def test_sweep_selects_numeric_axis_scale(runs, axis_values, scale):
    with render_and_check_layout(
        build_sweep_figure(runs, build_sweep_layout("key", [*runs], axis_values.split(), None))
    ) as (figure, _):
        axes = figure.axes[0]
    positions = [*map(float, axis_values.split())]
    assert axes.get_xscale() == scale and [*get_prefix_lines(axes)[0].get_xdata()] == positions
    assert axes.get_xlim()[0] < positions[0] and positions[-1] < axes.get_xlim()[1]


def test_sweep_preserves_category_order(runs):
    with render_and_check_layout(
        build_sweep_figure(runs, build_sweep_layout("key", [*runs], ["none", "5", "inf", "long " * 20], None))
    ) as (figure, _):
        axes = figure.axes[0]
    assert [text.get_text() for text in axes.get_xticklabels()][:3] == ["none", "5", "inf"]
    assert [*get_prefix_lines(axes)[0].get_ydata()] == [0.4, 0.1, 0.3, 0.2]


@pytest.mark.parametrize(
    ("axis_values", "series", "message"),
    [(["1"], None, "--at has 1 value"), (["1", "2"], ["x"], "--series has 1"), (["1", "1.0"], None, "the same --at")],
)
def test_sweep_layout_rejects_invalid_positions(axis_values, series, message):
    with pytest.raises(PropMeError, match=message):
        build_sweep_layout("key", ["a", "b"], axis_values, series)


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_sweep_warns_only_about_other_decoding_keys(tmp_path, top_p):
    decodings = {"cool": {"temperature": 0.5, "top_p": 1.0}, "hot": {"temperature": 1.5, "top_p": top_p}}
    for label, decoding in decodings.items():
        save_run(tmp_path / label, {"prefix": 3}, provenance={"decoding": {"do_sample": True, **decoding}})
    runs = compute_scores({label: tmp_path / label for label in decodings}, ["leak_rate"])
    spec = build_sweep_figure(runs, build_sweep_layout("generation.temperature", [*runs], ["0.5", "1.5"], None))
    assert ["top_p" in note for note in spec.footnotes] == ([] if top_p == 1 else [True])


def test_sweep_omits_swept_key_warning_for_any_label(tmp_path):
    directories = {"a; b": tmp_path / "first", "c": tmp_path / "second"}
    for directory, temperature in zip(directories.values(), (0.5, 1.5), strict=True):
        save_run(directory, {"prefix": 3}, provenance={"decoding": {"do_sample": True, "temperature": temperature}})
    runs = compute_scores(directories, ["leak_rate"])
    assert (
        build_sweep_figure(runs, build_sweep_layout("generation.temperature", [*runs], ["0.5", "1.5"], None)).footnotes
        == []
    )


@render_drafts()
def test_sweep_script_accepts_incomparable_runs(tmp_path):
    for length in (64, 128):
        save_run(tmp_path / str(length), {"prefix": 3}, provenance={"decoding": {"max_new_tokens": length}})
    flags = ["--axis", "generation.max_new_tokens", "--at", "64", "128", "--metrics", "leak_rate"]
    run_script("plot_sweep", "--run", "short=64", "--run", "long=128", *flags, cwd=tmp_path)
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {
        "sweep_generation_max_new_tokens.png",
        "sweep_generation_max_new_tokens.pdf",
    }
