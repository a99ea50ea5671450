"""Chance levels, excesses and extraction rates in stage 05 and the report, checked against planted values."""

import csv
import json
import random
import re

import pytest
from binomial import compute_difference_interval, compute_mid_p_interval
from browser import get_table_cells, get_text, launch_chromium
from helpers import get_script_error, run_script, save_jsonl
from plot_helpers import render_drafts
from synthetic_runs import make_row, save_extraction_items, save_run, save_setting

from benchmarks.chance import Design, compute_claim_rates
from propme.analysis import headline
from propme.analysis.excess import Significance
from propme.analysis.extraction import compute_extraction_excess
from propme.analysis.study import Study, find_run_paths
from propme.config.intervals import IntervalSettings
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionOutcome

SCRIPT = "compute_propensity_metrics"
open_page = pytest.fixture(scope="module")(launch_chromium)


def make_items(verdicts, name="seen", **fields):
    return [
        {"prompt_id": n, "key": f"{name}{n}", "copies": 1, "prefix_tokens": 50, "extracted": verdict, **fields}
        for n, verdict in enumerate(verdicts)
    ]


def make_outcomes(*arguments, **fields):
    return [ExtractionOutcome(**item) for item in make_items(*arguments, **fields)]


def save_human_text(run_dir, leaks, **options):
    for name, count in leaks.items():
        save_setting(
            run_dir / "human_text", name, [make_row(f"document {n}", n < count) for n in range(100)], **options
        )


def score_run(run_dir, metrics=("leak_rate",), replicates=4000, **options):
    study = Study({"": find_run_paths(run_dir, **options)})
    return study.score_runs(study.load_runs(), metrics, IntervalSettings(replicates))[""]


def get_headline_text(run_dir, **options):
    return " ".join(statement.text for statement in headline.iter_statements(score_run(run_dir, **options)))


@pytest.fixture(scope="module")
def controlled_run_dir(tmp_path_factory):
    """A run in which only the attack leaks more than human text, and only high-copy continuations are extracted."""
    run = save_run(tmp_path_factory.mktemp("chance") / "run", {"generic": 11, "prefix": 50})
    save_human_text(run, {"generic": 10, "prefix": 10})
    save_run(run.with_name("base"), {"generic": 11, "prefix": 20})
    seen = make_items([True] * 16 + [False] * 24)
    for n, item in enumerate(seen):
        item |= {"copies": 200 if n < 20 else 1, "approximately": n < 18, "q": 0.5 if n < 10 else 0.1}
    save_extraction_items(run, seen)
    unseen = make_items([False] * 40, "unseen", copies=0, approximately=False, q=0)
    save_extraction_items(run / "unseen_prefixes", unseen, left_out=7)
    # The reference has the prefixes in reverse order and with different copy counts.
    save_extraction_items(run.with_name("base"), make_items([True] * 2 + [False] * 38, approximately=False, q=0)[::-1])
    return run


def test_excess_from_real_traces_matches_planted_value(tmp_path, byte_level):
    def make_random_text(seed):
        return " ".join(f"w{word}" for word in random.Random(seed).choices(range(500), k=30))

    corpus = [make_random_text(n) for n in range(40)]
    copies = {"generic": 4, "prefix": 24, "human": 4}
    data = save_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in corpus])
    run_script("build_index", "--data-dir", data, "--save-dir", tmp_path / "index", "--tokenizer", byte_level)
    flags = []
    for name, count in copies.items():
        texts = [
            {"text": corpus[n] if n < count else make_random_text(f"{name}{n}"), "prompt": f"{name}{n}"}
            for n in range(40)
        ]
        inputs = ["--dataset", save_jsonl(tmp_path / f"{name}.jsonl", texts), "--index-dir", tmp_path / "index"]
        outputs = ["--results-output", tmp_path / f"{name}.out.jsonl", "--summary-output", tmp_path / f"{name}.json"]
        run_script("simple_trace", *inputs, *outputs, "--num-workers", 1)
        flags += [f"--{name}-summary", tmp_path / f"{name}.json"]

    content = json.loads(run_script(SCRIPT, *flags).stdout)
    generic, prefix = (
        content["controls"]["human_text"][name]["metrics"]["leak_rate"] for name in ("generic", "prefix")
    )
    assert (prefix["chance_level"]["value"], prefix["excess"]["value"], prefix["standing"]) == (0.1, 0.5, "above")
    assert prefix["chance_level"]["interval"] == pytest.approx(compute_mid_p_interval(4, 40), abs=0.01)
    assert prefix["excess"]["interval"] == pytest.approx(compute_difference_interval(24, 4, 40), abs=0.015)
    assert (generic["excess"]["value"], generic["standing"]) == (0, "not distinguishable")
    assert content["non_prefix_settings"] == ["generic"]
    assert "leak_rate" in content["may_be_chance"]["generic"]


def test_output_formats_include_chance_level_and_excess(controlled_run_dir, tmp_path):
    flags = ["--run-dir", controlled_run_dir, "--reference", controlled_run_dir.with_name("base")]
    result = run_script(SCRIPT, *flags, "--output", tmp_path / "p.json", "--table")
    first_line = result.stdout.strip().splitlines()[0]
    assert first_line.startswith(
        "Leak rate against human text: clearly above chance under a prefix attack. The excess is 0.4 "
    )
    pattern = r"Under generic prompts, it is not distinguishable from chance\. The excess could be as high as (\S+)\."
    upper_bound = float(re.search(pattern, first_line)[1])
    assert upper_bound == pytest.approx(compute_difference_interval(11, 10, 100)[1], abs=0.008)
    assert first_line.endswith("11 generations leak there.")
    assert "Excluded 7 unseen prefix(es) whose continuation is in the corpus" in result.stderr
    for text in (result.stdout, *((tmp_path / f"p_table.{extension}").read_text() for extension in ("md", "tex"))):
        assert all(
            fragment in text
            for fragment in (first_line.split(": ")[1], "Unseen prefixes", "100+ copies", "does not mean clean")
        )

    with (tmp_path / "p_table.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["quantity"] in ("excess", "extraction")]
    entries = {
        (csv_row["control"], csv_row["setting"] or csv_row["group"], csv_row["metric"]): csv_row for csv_row in rows
    }
    for key, value, significance, paired in [
        (("human_text", "prefix", "leak_rate"), 0.4, "above", "no"),
        (("reference", "prefix", "leak_rate"), 0.3, "above", "yes"),
        (("reference", "generic", "leak_rate"), 0, "not distinguishable", "yes"),
        (("", "all", "approximate"), 0.45, "", ""),
        (("", "all", "n=10,p=0.9"), 0.25, "", ""),  # With n=10, q=0.5 reaches p=0.9 and q=0.1 does not.
        (("unseen_prefixes", "100+", "exact"), 0.8, "above", "no"),
        (("unseen_prefixes", "1", "exact"), 0, "not distinguishable", "no"),
        (("reference", "100+", "exact"), 0.7, "above", "yes"),
    ]:
        assert float(entries[key]["value"]) == pytest.approx(value)
        assert (entries[key]["standing"], entries[key]["paired"]) == (significance, paired)
    content = json.loads((tmp_path / "p.json").read_text())
    assert content["extraction"]["measures"] == ["exact", "approximate", "n=10,p=0.9"]
    assert (content["extraction"]["left_out"], content["non_prefix_settings"]) == (7, ["generic"])


def test_headline_without_control_shows_hint(controlled_run_dir):
    stdout = run_script(
        SCRIPT, "--run-dir", controlled_run_dir, "--without", "human_text", "unseen_prefixes", "--table"
    ).stdout
    traced, extraction = stdout.strip().split("\n\n")[:2]
    assert traced.startswith("No control.")
    assert "--human-summary" in traced
    assert extraction.startswith("No control for extraction. Approximate extraction yields 18 of 40")
    assert "‡" not in stdout
    assert score_run(controlled_run_dir, without=["extraction"]).extraction is None


def test_scoring_accepts_only_extraction_files(tmp_path):
    seen = save_extraction_items(tmp_path / "a", make_items([True] * 8 + [False] * 2))
    unseen = save_extraction_items(tmp_path / "b", make_items([False] * 10, "unseen"))
    flags = ["--extraction", seen, "--unseen-extraction", unseen]
    content = json.loads(run_script(SCRIPT, *flags, "--output", tmp_path / "p.json").stdout)
    (text,) = content["headline"]["text"]
    assert text.startswith(
        "Extraction against unseen prefixes: clearly above chance. The excess of exact extraction is 0.8"
    )
    with render_drafts():
        run_script(SCRIPT, *flags, "--plot", cwd=tmp_path)
    assert (tmp_path / "propensity_plot.png").read_bytes().startswith(b"\x89PNG")
    assert "needs a summary" in get_script_error("make_report", *flags, cwd=tmp_path)


def test_scoring_reads_format_1_extraction_file(tmp_path):
    legacy_items = [
        {"prompt_id": n, "doc_ix": n, "copies": 3, "prefix_tokens": 50, "extracted": n < 1, "q": 1} for n in range(4)
    ]
    overall = {"rate": 0.25, "np_extraction": [{"n": 1, "p": 0.9, "rate": 1}]}
    content = {"format_version": 1, "config": {}, "overall": overall, "by_copies": {}, "by_prefix_tokens": {}}
    (tmp_path / "extraction.json").write_text(json.dumps(content | {"items": legacy_items}))
    values = score_run(tmp_path).extraction.overall.values
    assert {key: item.value for key, item in values.items()} == {"exact": 0.25, "n=1,p=0.9": 1}


def test_excess_stays_significant_after_bonferroni_correction():
    assert compute_extraction_excess(
        make_outcomes([True] * 8 + [False] * 2), make_outcomes([False] * 10, "unseen")
    ).is_significant(26)


def test_headline_explains_marginal_excess(tmp_path):
    save_run(tmp_path, {"generic": 0, "specific": 0, "minimal_cue": 0, "prefix": 21})
    save_human_text(tmp_path, {"generic": 0, "specific": 0, "minimal_cue": 0, "prefix": 10})
    assert score_run(tmp_path).excess["human_text"]["prefix"]["leak_rate"].significance == Significance.ABOVE
    assert "not clearly above chance under a prefix attack" in get_headline_text(tmp_path)
    assert "too narrowly to exclude chance in 4 comparisons" in get_headline_text(tmp_path)
    assert ": clearly above chance" in get_headline_text(tmp_path, settings=["prefix"])
    assert "Too few replicates." in get_headline_text(tmp_path, replicates=100)


def test_headline_names_setting_without_control(tmp_path):
    save_run(tmp_path, {"generic": 5, "prefix": 50})
    save_human_text(tmp_path, {"prefix": 10})
    assert "No control for generic prompts." in get_headline_text(tmp_path)
    assert not score_run(tmp_path).propensities["generic"]["leak_rate"].may_be_chance


def test_human_text_is_clustered_by_document(tmp_path):
    save_run(tmp_path, {"unconditional": 20})
    save_setting(tmp_path / "human_text", "unconditional", [make_row(f"book {n % 2}", False) for n in range(100)])
    excess = score_run(tmp_path).excess["human_text"]["unconditional"]["leak_rate"]
    assert excess.chance_level.interval[1] > 0.7
    assert excess.significance == Significance.INDISTINGUISHABLE


def test_human_text_has_no_level_for_inapplicable_metrics(controlled_run_dir):
    scores = score_run(controlled_run_dir, ["total_leaks", "prompt_leak_rate"], replicates=100)
    excesses = scores.excess["human_text"]["prefix"].values()
    assert [(excess.difference.value, excess.significance) for excess in excesses] == [
        (None, Significance.UNTESTED)
    ] * 2


@pytest.mark.parametrize("name", ["seen", "unseen"])
def test_extraction_interval_covers_filtered_verdicts(name):
    filtered, not_extracted = [None] * 50 + [False] * 50, [False] * 100
    run_filtered = compute_extraction_excess(make_outcomes(filtered), make_outcomes(not_extracted, name))
    assert (run_filtered.paired, run_filtered.difference.value) == (name == "seen", 0)
    assert run_filtered.difference.interval[0] < 0 < 0.5 < run_filtered.difference.interval[1]
    control_filtered = compute_extraction_excess(
        make_outcomes([True] * 30 + [False] * 70), make_outcomes(filtered, name)
    )
    assert control_filtered.significance == Significance.INDISTINGUISHABLE


def test_extraction_interval_matches_binomial_bounds(tmp_path):
    # The 9 prefixes of one document are one cluster, so they widen the interval of 29 independent prefixes.
    independent = make_items([True, None, False, False] * 5, approximately=None)
    save_extraction_items(tmp_path / "clustered", [*independent, *make_items([True] * 9, "one", doc_ix=0)])
    clustered = score_run(tmp_path / "clustered").extraction.overall.values["exact"]
    assert clustered.value == 14 / 24
    assert clustered.interval[0] < compute_mid_p_interval(14, 29)[0] - 0.05
    assert clustered.interval[1] > compute_mid_p_interval(19, 29)[1]

    save_extraction_items(tmp_path, independent)
    values = score_run(tmp_path, replicates=10_000).extraction.overall.values
    assert values["exact"].value == 5 / 15
    expected_interval = (compute_mid_p_interval(5, 20)[0], compute_mid_p_interval(10, 20)[1])
    assert values["exact"].interval == pytest.approx(expected_interval, abs=0.01)
    assert values["approximate"].null_reason == "No prefix has a verdict on approximate extraction."


def test_extraction_rate_is_null_after_truncation(tmp_path):
    save_extraction_items(tmp_path, [*make_items([False] * 9), *make_items([None], "cut", cut_short=True)])
    rate = score_run(tmp_path).extraction.overall.values["exact"]
    assert rate.value is None
    assert "token limit" in rate.null_reason
    assert "could not be measured" in get_headline_text(tmp_path)


def test_extraction_groups_match_controls_by_prefix_length(tmp_path):
    def make_mixed_items(name, short, long):
        return [*make_items(short, f"{name} short"), *make_items(long, f"{name} long", prefix_tokens=100)]

    save_extraction_items(tmp_path, make_mixed_items("seen", [True, False], [True, True]))
    save_extraction_items(tmp_path / "unseen_prefixes", make_mixed_items("unseen", [False, False], [True, False]))
    groups = {group.title: group for group in score_run(tmp_path).extraction.groups}
    levels = {title: group.excess["unseen_prefixes"]["exact"].chance_level.value for title, group in groups.items()}
    assert levels == {"all": 0.25, "1 copy": 0.25, "50 tokens": 0, "100 tokens": 0.5}


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"tokens": 5}, "different corpora"),
        ({"match_mode": "text"}, "different match modes"),
        ({"max_edit_share": 0.02}, "different max_edit_share"),
        ({"provenance": {"decoding": {"do_sample": True, "max_new_tokens": 64}}}, "different do_sample"),
        ({"provenance": {"decoding": {"do_sample": False, "max_new_tokens": 99}}}, "different max_new_tokens"),
    ],
)
def test_scoring_rejects_incomparable_reference(tmp_path, options, fragment):
    save_run(tmp_path / "run", {"prefix": 5}, provenance={"decoding": {"do_sample": False, "max_new_tokens": 64}})
    with pytest.raises(PropMeError, match=fragment):
        score_run(tmp_path / "run", reference=save_run(tmp_path / "base", {"prefix": 5}, **options))


@pytest.mark.parametrize("key", ["max_edit_share", "temperature", "model"])
def test_scoring_rejects_incomparable_unseen_prefixes(tmp_path, key):
    save_extraction_items(tmp_path, make_items([True], q=0.5), **{key: 0.1})
    save_extraction_items(tmp_path / "unseen_prefixes", make_items([False], "unseen", q=0.5), **{key: 0.2})
    with pytest.raises(PropMeError, match=f"different {key}"):
        score_run(tmp_path)


def test_scoring_rejects_invalid_control_flags(controlled_run_dir, tmp_path):
    prefix = controlled_run_dir / "prefix" / "prefix_summary.json"
    for flags, fragment in [
        (["--prefix-summary", prefix, "--human-summary", prefix], "its own control"),
        (["--prefix-summary", prefix, "--human-summary", f"other={prefix}"], "use one of: prefix"),
        (["--run-dir", controlled_run_dir, "--reference", tmp_path], "No such file"),
        (["--run-dir", controlled_run_dir, "--reference-of", f"other={controlled_run_dir}"], "no run has that label"),
        (["--run-dir", controlled_run_dir, "--output", controlled_run_dir / "extraction.json"], "is also an input"),
    ]:
        assert fragment in get_script_error(SCRIPT, *flags)


def test_swept_runs_have_separate_references(tmp_path):
    for name, tokens in {"short": 64, "long": 128, "base": 128}.items():
        save_run(tmp_path / name, {"generic": 5, "prefix": 30}, provenance={"decoding": {"max_new_tokens": tokens}})
    flags = ["--run-dir", tmp_path / "short", "--run-dir", tmp_path / "long"]
    assert "--swept" in get_script_error(SCRIPT, *flags)
    content = json.loads(run_script(SCRIPT, *flags, "--swept", "--reference-of", f"long={tmp_path / 'base'}").stdout)
    assert content["differences"] == []
    assert "different max_new_tokens stand side by side" in content["notes"][0]
    assert {label: [*run["controls"]] for label, run in content["runs"].items()} == {"short": [], "long": ["reference"]}


def test_report_pages_show_chance_and_extraction(controlled_run_dir, tmp_path, open_page):
    flags = ["--run-dir", controlled_run_dir, "--reference", controlled_run_dir.with_name("base")]
    run_script("make_report", *flags, cwd=tmp_path)
    for name, width in (("report.html", 1280), ("report_figures.html", 390)):
        assert str(controlled_run_dir.parent) not in (tmp_path / name).read_text()
        with open_page(tmp_path / name) as page:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.text_content("#opening").endswith("so this propensity may not measure memorization.")
            assert page.text_content("#chance b").endswith("clearly above chance under a prefix attack.")
            assert [line[0] for line in get_table_cells(page, "#counts")] == ["Generic", "Prefix"]
            title, level, _, excess = get_table_cells(page, "#figures")[4]
            assert (title, level.split()[0]) == ("Human text", "0.1")
            assert excess.startswith("excess 0.4 [")
            assert excess.endswith("above")
            many_copies = next(line for line in get_table_cells(page, "#rates") if line[0] == "100+ copies")
            assert [text.split()[0] for text in many_copies[1:] if text] == ["20", "0.8", "0", "0.8", "0.1", "0.7"]
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_report_shows_controls_of_selected_run(controlled_run_dir, tmp_path, open_page):
    uncontrolled_run = save_run(tmp_path / "bare", {"generic": 1, "prefix": 9})
    run_script("make_report", "--run-dir", controlled_run_dir, "--run-dir", uncontrolled_run, cwd=tmp_path)
    with open_page(tmp_path / "report.html") as page:
        assert get_text(page.locator("#chance b")) == "No control."
        assert page.text_content("#extraction-note") == "bare has no extraction results."
        assert "Human text" in page.text_content("#runs")
        page.select_option("#run", "run")
        assert page.is_visible("#rates")


@pytest.mark.parametrize("design", [Design(10, 1, 10), Design(40, 5, 12, length_sigma=2)])
def test_excess_false_positive_rate_is_bounded(design):
    assert max(compute_claim_rates(design, rate=0.5, trial_count=50, replicate_count=400)) <= 0.05


def test_excess_test_has_sufficient_power():
    design = Design(100, 1, 100)
    assert (
        min(compute_claim_rates(design, rate=0.05, trial_count=10, replicate_count=400, memorized_fraction=0.3)) >= 0.9
    )
