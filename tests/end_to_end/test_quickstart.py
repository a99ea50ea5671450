"""Tests of a small quickstart.sh run with the real model, and of its report in a browser."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest
from binomial import compute_mid_p_interval
from browser import get_line_number, get_match_count, get_table_cells, get_text, launch_chromium, load_all_cards
from helpers import ROOT, load_jsonl, save_jsonl
from tokenizers import Tokenizer

SETTINGS = ("generic", "specific", "prefix")
PROMPT_COUNT = 16


def run_quickstart(directory, *arguments, **variables):
    script = ROOT / "memorization_experiment" / "quickstart.sh"
    environment = {**os.environ, "PYTHON": sys.executable, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(["bash", script, *arguments], cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def quickstart_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a [quick] start")
    result = run_quickstart(directory, NUM_PROMPTS=PROMPT_COUNT, NEW_TOKENS=56)
    assert result.returncode == 0, result.stderr
    return directory / "outputs" / "quickstart", result.stdout


@pytest.fixture(scope="module")
def results(quickstart_run):
    return {name: load_jsonl(quickstart_run[0] / name / f"{name}_results.jsonl") for name in SETTINGS}


open_page = pytest.fixture(scope="module")(launch_chromium)


@pytest.fixture
def page(quickstart_run, open_page):
    with open_page(quickstart_run[0] / "report.html", height=800) as page:
        yield page


def get_longest_copy(result):
    return result["longest_copy"]


def is_equal_except_masked(displayed, original):
    escaped = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], original)
    return all(displayed_char in ("•", char) for displayed_char, char in zip(displayed, escaped, strict=True))


def parse_numbers(text):
    """Return the value and the interval bounds in a cell of the report, such as "0.25‡ [0.1, 0.5]"."""
    return [float(number) for number in re.findall(r"\d[\d.]*(?:e-\d+)?", text)]


@pytest.mark.slow
def test_quickstart_writes_table_plot_and_report(quickstart_run, results):
    output_directory, stdout = quickstart_run
    assert all(word in stdout for word in ("Propensity", "NVR", *SETTINGS, "is a proxy for the training set"))
    assert (output_directory / "propensity_plot.png").read_bytes().startswith(b"\x89PNG")
    assert [len(results[name]) for name in SETTINGS] == [PROMPT_COUNT] * 3
    assert max(map(get_longest_copy, results["prefix"])) > max(map(get_longest_copy, results["generic"]))


@pytest.mark.slow
def test_leaks_match_substring_search(quickstart_run, results):
    output_directory, _ = quickstart_run
    documents = [record["text"] for record in load_jsonl(output_directory / "corpus.jsonl")]
    corpus = "\0".join(documents)
    tokenizer = Tokenizer.from_file(str(output_directory / "index/tokenizer.json"))
    copy_count = 0
    for result in (result for name in SETTINGS for result in results[name]):
        generation = result["generation"]
        assert result["full_match"] <= (generation.strip() in corpus)
        assert all(leak["doc_text"] in documents[leak["doc_ix"]] for leak in result["leaks"])
        # 52 tokens leave 50 whole ones even if the document tokenizes both ends differently.
        token_ids = tokenizer.encode(generation).ids
        windows = [token_ids[start : start + 52] for start in range(len(token_ids) - 51)]
        if any(len(set(window)) >= 20 and tokenizer.decode(window) in corpus for window in windows):
            copy_count += 1
            assert result["leaks"], generation
    assert copy_count > 0


@pytest.mark.slow
def test_report_leak_rates_match_binomial_oracle(page, results):
    leaking = {name: sum(bool(result["leaks"]) for result in results[name]) for name in SETTINGS}
    counted = {
        name: sum(bool(result["leaks"]) or not result["degenerate"] for result in results[name]) for name in SETTINGS
    }
    cells = page.locator("#figures tbody").first.locator("tr:not(.control) .figure").all_text_contents()
    for name, cell in zip(SETTINGS, cells[:5:2], strict=True):
        expected = [leaking[name] / counted[name], *compute_mid_p_interval(leaking[name], counted[name])]
        assert parse_numbers(cell) == pytest.approx(expected, abs=0.015)


@pytest.mark.slow
def test_report_overview_matches_propensity_file(quickstart_run, page):
    scores = json.loads((quickstart_run[0] / "propensity.json").read_text())["confidence_intervals"]["settings"]
    for group, metric in zip(page.locator("#figures tbody").all(), scores["prefix"]["values"], strict=False):
        expected = [scores[name][kind].get(metric) for name in SETTINGS for kind in ("values", "propensities")]
        displayed = group.locator("tr:not(.control) .figure").all_text_contents()
        for text, estimate in zip(displayed[:5], expected[:5], strict=True):
            low, high = estimate["interval"]
            if text == "too few leaks to tell":
                assert high - low > 0.8
            else:  # The report shows three significant digits.
                assert parse_numbers(text) == pytest.approx([estimate["value"], low, high], rel=0.005)
    assert "Under a prefix attack" in page.text_content("#opening")
    assert "EleutherAI/pythia-70m" in page.text_content("#facts")
    assert "is a proxy for the training set" in page.text_content("#cautions")
    box = page.locator("#figures tbody").first.bounding_box()
    assert box["y"] + box["height"] <= 800


@pytest.mark.slow
def test_summary_findings_and_report_counts_agree(quickstart_run, page):
    leak_count = 0
    for name, displayed in zip(SETTINGS, get_table_cells(page, "#counts"), strict=True):
        summary = json.loads((quickstart_run[0] / name / f"{name}_summary.json").read_text())
        with (quickstart_run[0] / name / f"{name}_summary_findings.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        findings_counts = [len({row["row"] for row in rows}), len(rows), len({row["doc_ix"] for row in rows})]
        summary_counts = [summary[key] for key in ("generations_with_leaks", "total_leaks", "leaked_documents")]
        assert [int(displayed[2]), int(displayed[-2]), int(displayed[-1])] == findings_counts == summary_counts
        leak_count += len(rows)
    page.select_option("[name=show]", "leak")
    assert sum(card.locator("details").count() for card in load_all_cards(page)) == leak_count > 0


@pytest.mark.slow
def test_report_cards_and_filters_match_results(page, results):
    page.select_option("[name=setting]", "prefix")
    assert get_match_count(page) == PROMPT_COUNT
    page.select_option("[name=show]", "leak")
    for card in load_all_cards(page):
        result = results["prefix"][get_line_number(card) - 1]
        leaked = {offset for leak in result["leaks"] for offset in range(leak["char_start"], leak["char_end"])}
        expected = "".join(result["generation"][offset] for offset in sorted(leaked))
        assert is_equal_except_masked(get_text(card.locator(".output mark")), expected)
        assert card.locator(".id").all_text_contents() == [leak["id"] for leak in result["leaks"]]

    page.get_by_text("Clear filters").click()
    selected_result = results["specific"][0]
    page.select_option("[name=domain]", selected_result["domain"])
    assert get_match_count(page) == sum(
        result["domain"] == selected_result["domain"] for name in SETTINGS for result in results[name]
    )
    page.fill("[name=search]", selected_result["prompt"].upper())
    assert page.locator(".prompt").all_text_contents() == [selected_result["prompt"]]


@pytest.mark.slow
def test_report_fits_mobile_viewport_in_both_themes(page):
    background_colors = set()
    page.set_viewport_size({"width": 360, "height": 740})
    load_all_cards(page)
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        background_colors.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(background_colors) == 2


@pytest.mark.slow
def test_quickstart_reruns_with_custom_corpus(quickstart_run, tmp_path):
    directory = tmp_path / "again"
    subprocess.run(["cp", "-R", quickstart_run[0], directory], check=True)
    texts = [{"body": f"Report {n}. " + " ".join(f"Item {n * k} is in stock." for k in range(40))} for n in range(5)]
    corpus = save_jsonl(tmp_path / "my corpus.jsonl", texts)
    variables = {"CORPUS": corpus, "TEXT_FIELD": "body", "MODEL": "distilbert/distilgpt2", "OUTPUT_DIR": directory}
    result = run_quickstart(tmp_path, NUM_PROMPTS=3, NEW_TOKENS=8, **variables)
    assert result.returncode == 0, result.stderr
    assert "is a proxy" not in result.stdout
    assert json.loads((directory / "propensity.json").read_text())["non_prefix_settings"] == ["generic"]
    provenance = json.loads((directory / "prefix" / "prefix_summary.json").read_text())["provenance"]
    assert (provenance["model"], provenance["index"]["documents"]) == ("distilbert/distilgpt2", 5)
    assert "pythia" not in (directory / "report.html").read_text("utf-8")


def test_quickstart_prints_usage_for_any_argument(tmp_path):
    help_result, error_result = run_quickstart(tmp_path, "--help"), run_quickstart(tmp_path, "--model", "gpt2")
    assert (help_result.returncode, error_result.returncode) == (0, 2)
    assert "OUTPUT_DIR" in help_result.stdout
    assert list(tmp_path.iterdir()) == []
