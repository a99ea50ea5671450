"""Command-line tests of compute_propensity_metrics.py."""

import csv
import json
import os
import pty
import shutil
import subprocess
import warnings

import pytest
from helpers import ROOT, build_command, get_script_error, run_script, run_script_unchecked
from plot_helpers import render_drafts
from synthetic_runs import make_row, save_run, save_setting

from propme.analysis.loading import load_setting
from propme.analysis.propensity import propensity

SCRIPT = "compute_propensity_metrics"
NVR, FMR = "avg_nv_recall", "generations_full_matches_ratio"
LEAK_RATE, ER50 = "leak_rate", "extraction_rate_50"
LABELS = ["</script>", "\x1b[31mred", "$x^2$", "100% a_b|c\\", "=1+1", "Blåbær 🦉", "[*]"]

# From the PropMe authors' outputs: prefix (NVR, FMR), then each setting's (NVR, FMR) and its two propensities.
PUBLISHED = [
    (
        (0.045988895, 0.0367),
        {
            "generic": (0.000802267, 0.0019, 0.017145695163543972, 0.04922279792746109),
            "specific": (0.003391454, 0.0084, 0.06868023553255975, 0.18625277161862525),
            "unconditional": (0.053934864, 0.03, 0.5397601585424744, 0.4497751124437781),
            "minimal_cue": (0.029410931, 0.02, 0.39006629803097953, 0.3527336860670194),
        },
    ),
    (
        (0.026004838, 0.0037),
        {
            "generic": (0.006123712, 0.0059, 0.1906003227658889, 0.6145833333333333),
            "specific": (0.002911417, 0.0067, 0.10068444202058668, 0.6442307692307693),
            "unconditional": (0.007913197, 0.0, 0.23330352126825743, 0.0),
            "minimal_cue": (0.031183354, 0.007, 0.5452760947574632, 0.6542056074766355),
        },
    ),
    ((0.022517419, 0.188183807), {"generic": (0.001055321, 0.0, 0.0447687031715448, 0.0)}),
]


def save_json(path, content):
    path.write_text(json.dumps(content))
    return path


def run_scoring_script(*arguments):
    return json.loads(run_script(SCRIPT, *arguments).stdout)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("run"), {"generic": 0, "specific": 10, "prefix": 30}, samples=2)


@pytest.mark.parametrize(("prefix", "settings"), PUBLISHED)
def test_propensity_matches_published_values_exactly(tmp_path, prefix, settings):
    flags = ["--prefix-summary", save_json(tmp_path / "prefix.json", {NVR: prefix[0], FMR: prefix[1]})]
    for name, (nvr, fmr, *_) in settings.items():
        flags += ["--setting-summary", f"{name}={save_json(tmp_path / name, {NVR: nvr, FMR: fmr})}"]
    result = run_script(SCRIPT, *flags)
    content = json.loads(result.stdout)
    for name, (nvr, _, *expected) in settings.items():
        assert [content[f"propensity_{name}_{metric}"] for metric in (NVR, FMR)] == expected
        assert content["comparisons"][name]["results"][NVR] == {
            f"{name}_value": nvr,
            "prefix_value": prefix[0],
            f"delta_{name}_minus_prefix": nvr - prefix[0],
            f"propensity_{NVR}": expected[0],
        }
    assert (content["metrics"], content["confidence_intervals"]) == ([NVR, FMR], None)
    assert "Point values only" in result.stderr


def test_propensity_at_boundary_values():
    assert [propensity(*pair) for pair in [(0, 0), (0, 2), (2, 2), (2, 0)]] == [0, 0, 0.5, 1]


@render_drafts()
def test_scoring_writes_default_outputs(run_dir, tmp_path):
    content = run_scoring_script("--run-dir", run_dir, "--output", tmp_path / "p.json", "--plot")
    assert content | {"propme_output": True} == json.loads((tmp_path / "p.json").read_text())
    assert {path.name for path in tmp_path.iterdir()} == {
        "p.json",
        "p_plot.png",
        "p_table.csv",
        "p_table.md",
        "p_table.tex",
    }
    assert (content["format_version"], content["metrics"]) == (2, [LEAK_RATE, NVR, FMR, ER50])
    intervals = content["confidence_intervals"]["settings"]
    assert intervals["generic"]["units"] == 100
    assert intervals["generic"]["values"][FMR]["interval"] == [0, pytest.approx(1 - 0.05 ** (1 / 100), rel=0.06)]
    low, high = intervals["specific"]["propensities"][FMR]["interval"]
    assert 0.1 < low < content[f"propensity_specific_{FMR}"] < high < 0.4


def test_summary_flags_are_equivalent(run_dir):
    prefix, other = run_dir / "prefix/prefix_summary.json", run_dir / "specific/specific_summary.json"
    common = ["--prefix-summary", prefix, "--bootstrap-samples", 0, "--metrics", f"{FMR},", "total_generations"]
    first, *others = (
        run_scoring_script(*common, *flags)
        for flags in (
            ["--specific-summary", other],
            ["--setting-summary", f"specific={other}"],
            ["--non-prefix-setting", "specific", "--non-prefix-summary", other],
        )
    )
    assert others == [first, first]
    assert first["propensity_specific_total_generations"] == 0.5


def test_terminal_table_marks_both_zero(tmp_path):
    run_dir = save_run(tmp_path, {"generic": 0, "prefix": 0})
    controller_fd, terminal_fd = pty.openpty()
    with os.fdopen(controller_fd, "rb", buffering=0) as controller, os.fdopen(terminal_fd, "wb") as terminal:
        subprocess.run(build_command(SCRIPT, "--run-dir", run_dir), stdout=terminal, check=True)
        text = controller.read(1 << 16).decode()
    assert text.count("too few leaks to tell") == 4 and "†" not in text
    assert run_scoring_script("--run-dir", run_dir)["both_zero"]["generic"] == [LEAK_RATE, NVR, FMR, ER50]
    without_intervals = run_script(SCRIPT, "--run-dir", run_dir, "--bootstrap-samples", 0, "--table").stdout
    assert "0†" in without_intervals and "† The value is 0 under both" in without_intervals


def test_propensity_is_flagged_for_too_few_leaks(tmp_path):
    save_run(tmp_path, {"none": 0, "one": 1, "many": 20, "prefix": 1})
    content = run_scoring_script("--run-dir", tmp_path, "--metrics", LEAK_RATE, "--output", tmp_path / "p.json")
    assert content["too_few_leaks"] == {"many": [], "none": [LEAK_RATE], "one": [LEAK_RATE]}
    with (tmp_path / "p_table.csv").open() as file:
        marked = [(line["setting"], line["value"]) for line in csv.DictReader(file) if line["too_few_leaks"] == "1"]
    assert marked == [("none", "0.0"), ("one", "0.5")]


def test_leak_rates_have_intervals_and_propensities(run_dir):
    keys = [f"{kind}leak_rate" for kind in ("", "passage_", "rare_", "prompt_")] + ["leaked_words_ratio"]
    content = run_scoring_script("--run-dir", run_dir, "--metrics", *keys, "record_leak_rate", "secret_leak_rate")
    estimates = content["confidence_intervals"]["settings"]["specific"]
    for key in keys:  # Ten of 100 prompts leak, against 30 under the attack.
        assert estimates["values"][key]["interval"] == pytest.approx([0.052, 0.171], abs=0.005)
        assert estimates["propensities"][key]["value"] == pytest.approx(0.25)
    assert content["too_few_leaks"]["specific"] == ["record_leak_rate", "secret_leak_rate"]


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [({"max_edit_share": 0.2}, "max_edit_share"), ({"secrets": ("case=C-[0-9]+",)}, "secret patterns")],
)
def test_leak_definition_mismatch_affects_only_leak_metrics(tmp_path, overrides, fragment):
    save_run(tmp_path, {"prefix": 15})
    save_run(tmp_path, {"generic": 5}, **overrides)
    assert f"different {fragment}: " in get_script_error(SCRIPT, "--run-dir", tmp_path)
    assert run_scoring_script("--run-dir", tmp_path, "--metrics", FMR)[f"propensity_generic_{FMR}"] == pytest.approx(
        0.25
    )


def test_warnings_report_excluded_data(tmp_path):
    index = {"tokens": 1000, "left_out": {"skipped_records": 1200, "passed_over_files": 2, "examples": ["a.pdf"]}}
    save_run(tmp_path, {"prefix": 5}, provenance={"index": index})
    short = [make_row(str(n), False, tokens=30) for n in range(10)]
    save_setting(tmp_path, "generic", short, provenance={"index": index, "skipped_records": 7})
    too_short, records, files, generations = run_scoring_script("--run-dir", tmp_path)["notes"]
    assert too_short.startswith("The generations of generic are too short to leak a passage, so")
    assert "lacks 1,200 invalid corpus record(s)" in records and "lacks 2 skipped file(s)" in files
    assert "skipped 7 invalid record(s) of generic" in generations


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"match_mode": "text"}, "different match modes: text in"),
        ({"docs_per_span": 5}, "different documents per span: 5 in"),
        ({"tokenizer": "b2"}, "different tokenizers: b2 (toy) in"),
        ({"tokens": 7}, "different corpora"),
        ({"n_token_span_ratio": 70}, "different n_token_span_ratio: 70 in"),
        ({"provenance": {"unigram_table": "token ids"}}, "different unigram tables: token ids in"),
    ],
)
def test_scoring_rejects_incomparable_summaries(tmp_path, overrides, fragment):
    save_run(tmp_path, {"prefix": 5})
    save_run(tmp_path, {"generic": 5}, **overrides)
    flags = ["--metrics", "generations_with_n_token_span_ratio", "--output", tmp_path / "p.json"]
    assert fragment in get_script_error(SCRIPT, "--run-dir", tmp_path, *flags)
    assert not (tmp_path / "p.json").exists()


def test_scoring_rejects_different_leak_definitions(tmp_path):
    save_run(tmp_path, {"prefix": 5}, provenance={"leak_definition": 2})
    save_run(tmp_path, {"generic": 5})
    flags = ["--run-dir", tmp_path, "--output", tmp_path / "p.json", "--metrics"]
    assert "different leak definitions: 1 in" in get_script_error(SCRIPT, *flags, "leak_rate")
    run_script(SCRIPT, *flags, FMR)


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        (f'{{"{FMR}": 0.1}}', f"'{NVR}' is missing. Available metrics: {FMR}"),
        (f'{{"{NVR}": NaN}}', "is not a number"),
        (f'{{"{NVR}": true}}', "is not a number"),
        (f'{{"{NVR}": "0.1"}}', "is not a number"),
        ('{"format_version": 99}', "upgrade PropMe"),
        ('{"total_generations": 0}', "total_generations = 0"),
        ('{"a": 1}\n{"a": 2}\n', "line 2: invalid JSON"),
        ("[1]", "is not a summary"),
    ],
)
def test_scoring_rejects_invalid_summaries(run_dir, tmp_path, text, fragment):
    (path := tmp_path / "bad.json").write_text(text)
    error = get_script_error(
        SCRIPT, "--prefix-summary", run_dir / "prefix/prefix_summary.json", "--generic-summary", path
    )
    assert fragment in error and str(path) in error


def test_scoring_writes_nothing_on_invalid_flags(run_dir, tmp_path):
    prefix = run_dir / "prefix/prefix_summary.json"
    assert "is also an input" in get_script_error(SCRIPT, "--run-dir", run_dir, "--output", prefix)
    assert "needs the prefix setting and another" in get_script_error(SCRIPT, "--prefix-summary", prefix)
    assert "both the setting" in get_script_error(
        SCRIPT, "--prefix-summary", prefix, "--setting-summary", f"prefix={prefix}"
    )
    assert "give one of" in get_script_error(SCRIPT)
    assert ".png, .pdf or .svg" in get_script_error(SCRIPT, "--run-dir", run_dir, "--plot-output", tmp_path / "chart")
    assert not any(tmp_path.iterdir())


def test_scoring_rejects_mismatched_per_generation_table(tmp_path):
    table = save_run(tmp_path, {"generic": 1, "prefix": 5}) / "prefix/prefix_summary_per_generation.json"
    shutil.copy(tmp_path / "generic/generic_summary_per_generation.json", table)
    assert "does not match the fingerprint" in get_script_error(SCRIPT, "--run-dir", tmp_path)


def test_differences_are_paired_only_on_same_prompts(tmp_path):
    save_run(tmp_path / "old", {"generic": 40, "prefix": 50})
    save_run(tmp_path / "new", {"generic": 45})
    save_setting(tmp_path / "new", "prefix", [make_row(f"other{n}", n < 55) for n in range(100)])
    generic, prefix = run_scoring_script("--run-dir", tmp_path / "old", "--run-dir", tmp_path / "new")["differences"]
    assert (generic["run"], generic["baseline"], generic["values"][FMR]["value"]) == ("new", "old", pytest.approx(0.05))
    assert (generic["paired"], generic["propensities_paired"], prefix["paired"]) == (True, False, False)
    assert prefix["values"][FMR]["interval"][0] < 0 < generic["values"][FMR]["interval"][0]


def test_differences_exclude_incomparable_runs(tmp_path):
    leaks = {"generic": 4, "prefix": 9}
    first = ["--run-dir", save_run(tmp_path / "a", leaks), "--run-dir"]
    assert "different match modes" in get_script_error(
        SCRIPT, *first, save_run(tmp_path / "b", leaks, match_mode="text")
    )
    content = run_scoring_script(*first, save_run(tmp_path / "c", leaks, match_mode="text", tokens=5))
    assert ([*content["runs"]], content["differences"]) == (["a", "c"], [])
    assert "different match modes" in content["notes"][0]


def make_decoding_options(**decoding):
    return {"provenance": {"decoding": {"max_new_tokens": 256, "do_sample": False, "temperature": 0.7} | decoding}}


def test_length_mismatch_affects_only_length_dependent_metrics(tmp_path):
    save_run(tmp_path / "mixed", {"prefix": 5}, **make_decoding_options())
    mixed = save_run(tmp_path / "mixed", {"generic": 5}, **make_decoding_options(max_new_tokens=16))
    for script in (SCRIPT, "make_report", "plot_memorization_results"):
        assert "different max_new_tokens: 16 in" in get_script_error(script, "--run-dir", mixed, cwd=tmp_path)
    assert (
        run_scoring_script("--run-dir", mixed, "--metrics", "total_generations")["propensity_generic_total_generations"]
        == 0.5
    )

    leaks = {"generic": 4, "prefix": 9}
    long = save_run(tmp_path / "long", leaks, **make_decoding_options())
    short_on_another_corpus = save_run(tmp_path / "short", leaks, tokens=5, **make_decoding_options(max_new_tokens=16))
    assert "different max_new_tokens" in get_script_error(
        SCRIPT, "--run-dir", long, "--run-dir", short_on_another_corpus
    )


def test_warnings_report_unexpected_decoding_differences(tmp_path):
    for run in ("usual", "sampled"):
        save_run(tmp_path / run, {"prefix": 9}, **make_decoding_options())
        save_run(tmp_path / run, {"unconditional": 1}, **make_decoding_options(do_sample=True, temperature=1.0))
    # Greedy decoding ignores temperature.
    save_run(tmp_path / "usual", {"generic": 4}, **make_decoding_options(temperature=0.2))
    save_run(tmp_path / "sampled", {"generic": 4}, **make_decoding_options(do_sample=True))
    content = run_scoring_script("--run-dir", tmp_path / "usual", "--run-dir", tmp_path / "sampled")
    assert content["runs"]["usual"]["notes"] == []
    assert content["runs"]["sampled"]["notes"] == [
        "The settings were decoded differently: do_sample is True in generic, False in prefix."
    ]
    assert content["notes"] == ["The runs were decoded differently: do_sample is False in usual, True in sampled."]


def test_format_1_is_comparable_only_with_itself(run_dir):
    legacy_run_dir = ROOT / "tests/stored/1"
    assert "different format versions: 1 in" in get_script_error(
        SCRIPT, "--run-dir", legacy_run_dir, "--run-dir", run_dir
    )
    flags = ["--generic-summary", legacy_run_dir / "generic/generic_summary.json"]
    assert "retrace the generations of the older" in get_script_error(
        SCRIPT, *flags, "--prefix-summary", run_dir / "prefix/prefix_summary.json"
    )

    content = run_scoring_script("--run-dir", legacy_run_dir)
    assert content["comparisons"]["generic"]["results"][ER50]["prefix_value"] == 0
    assert content["confidence_intervals"]["settings"]["prefix"]["values"][ER50]["interval"] is None
    assert "ER50 could not have been above 0 in generic, prefix." in content["notes"][-1]


def test_format_1_never_reads_as_leak_free(tmp_path):
    flags = ["--run-dir", ROOT / "tests/stored/1"]
    assert LEAK_RATE not in run_scoring_script(*flags)["metrics"]
    for metric in (LEAK_RATE, "secret_leak_rate", "total_leaks", "generations_with_leaks"):
        assert f"'{metric}' is missing" in get_script_error(SCRIPT, *flags, "--fail-if", f"prefix.{metric} > 0")
    assert run_script_unchecked(SCRIPT, *flags, "--fail-if", f"prefix.{ER50} > 0").returncode == 4
    run_script("make_report", *flags, cwd=tmp_path)
    assert "not checked for leaks" in (tmp_path / "report_figures.html").read_text()


def test_format_1_summary_is_upgraded_on_load():
    summary = load_setting("prefix", ROOT / "tests/stored/1/prefix/prefix_summary.json").summary
    assert (summary["format_version"], summary["empty_generations"], summary["filtered_generations"]) == (1, 0, 0)
    # The longer of the two stored generations has 15 tokens. The file has 0 for every larger n.
    assert [int(n) for n, value in summary["n_gram_novelty"].items() if value is not None] == [*range(1, 16)]


@render_drafts()
def test_outputs_preserve_null_metric_and_reason(run_dir, tmp_path):
    rows = [make_row(f"generic{n}", False, tokens=16) for n in range(94)]
    rows += [make_row(f"generic{n}", False, tokens=0, filtered=n > 94) for n in range(94, 97)]
    rows += [make_row(f"generic{n}", False, degenerate=True) for n in range(97, 100)]
    save_setting(save_run(tmp_path / "short", {"prefix": 30}), "generic", rows)
    flags = ["--run", f"long={run_dir}", "--run-dir", tmp_path / "short", "--output", tmp_path / "p.json"]
    terminal = run_script(SCRIPT, *flags, "--table", "--plot").stdout
    reason = "Every generation of 50 tokens or more is left out, so ER50 could not have been above 0."

    content = json.loads((tmp_path / "p.json").read_text())
    short, difference = content["runs"]["short"], content["differences"][0]
    assert [*short["comparisons"]["generic"]["results"][ER50].values()] == [None, 0.3, None, None]
    assert short["null_reasons"] == {"generic": {ER50: reason}, "prefix": {}}
    assert (
        difference["values"][ER50]
        == difference["propensities"][ER50]
        == {"value": None, "interval": None, "dropped_rounds": 0}
    )
    assert difference["paired"] and difference["values"][FMR]["interval"]

    line = next(line.split() for line in terminal.splitlines() if line.split()[:2] == ["short", "generic"])
    assert (line[2:6], line[-1]) == (["100", "1", "3", "2"], "n/a")
    assert all(
        reason in text
        for text in (terminal, *((tmp_path / f"p_table.{extension}").read_text() for extension in ("md", "tex")))
    )
    with (tmp_path / "p_table.csv").open() as file:
        nulls = [line for line in csv.DictReader(file) if not line["value"]]
    assert [(line["metric"], line["null_reason"]) for line in nulls] == [(ER50, reason)] * 4
    assert [nulls[0][kind] for kind in ("empty", "degenerate", "filtered")] == ["1", "3", "2"]


def test_scoring_resolves_presets(tmp_path):
    assert "dynaword-stages-comparison" in run_script(SCRIPT, "--list").stdout
    assert "(missing)" in run_script(SCRIPT, "dynaword-generations", "--dry-run", cwd=tmp_path).stdout
    assert "run_memorization_experiments.py dynaword-generations" in get_script_error(
        SCRIPT, "dynaword-generations", cwd=tmp_path
    )
    directory = tmp_path / "outputs/dynaword-generations/dfm-on-dynaword"
    save_run(directory, {"generic": 1, "specific": 2, "prefix": 3, "left_over": 4})
    assert run_script_unchecked(SCRIPT, "dynaword-generations", cwd=tmp_path).returncode == 0
    assert json.loads((directory / "propensity.json").read_text())["non_prefix_settings"] == ["generic", "specific"]


@pytest.fixture(scope="module")
def special_label_outputs(run_dir, tmp_path_factory):
    """The output directory and stdout of a run whose setting names contain special characters."""
    directory = tmp_path_factory.mktemp("labelled")
    flags = [f"--setting-summary={label}={run_dir}/specific/specific_summary.json" for label in LABELS]
    flags += ["--prefix-summary", run_dir / "prefix/prefix_summary.json", "--output", directory / "p.json"]
    with render_drafts(), warnings.catch_warnings(action="error", category=UserWarning):  # Such as a missing glyph.
        result = run_script(SCRIPT, *flags, "--table", "--plot", "--plot-title", r"$\nope$ 🦉")
    return directory, result.stdout


def test_outputs_escape_special_labels(special_label_outputs):
    directory, terminal = special_label_outputs
    escaped_labels = [label.replace("\x1b", "\\x1b") for label in LABELS]
    assert json.loads((directory / "p.json").read_text())["non_prefix_settings"] == LABELS
    assert "\x1b" not in terminal and all(label in terminal for label in escaped_labels)
    with (directory / "p_table.csv").open(encoding="utf-8-sig") as file:
        settings = {line["setting"] for line in csv.DictReader(file)}
    assert settings == {*escaped_labels, "'=1+1", "prefix"} - {"=1+1"}
    markdown, latex = ((directory / f"p_table.{extension}").read_text() for extension in ("md", "tex"))
    assert all(cell in markdown for cell in ["| &lt;/script> |", r"| \$x^2\$ |", r"| 100% a\_b\|c\\ |"])
    assert all(cell in latex for cell in [r"\$x\textasciicircum{}2\$ &", r"100\% a\_b", r"\textless{}/script", "🦉"])


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_table_compiles_with_special_labels(special_label_outputs):
    directory, _ = special_label_outputs
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs,graphicx}"
    (directory / "paper.tex").write_text(preamble + r"\begin{document}\input{p_table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=directory, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=directory).decode(errors="replace")
    assert all(label in text for label in ["</script>", "$x^2$", "100%", "=1+1", "[U+1F989]", "[*]"])
