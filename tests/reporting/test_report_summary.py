"""The summary sentences at the top of the report."""

import json
import re

import pytest
from synthetic_runs import make_row, save_run, save_setting, score_run

from propme.metrics.registry import HEADLINE_METRICS
from propme.reporting.html.summary_text import build_summary_text

ATTACK_SENTENCE = "Under a prefix attack, *30 generations (30%)* leak training data."


def get_summary_text(run_dir, metrics=HEADLINE_METRICS):
    """Return the summary text of `run_dir`, with emphasized segments between asterisks."""
    parts = build_summary_text(score_run(run_dir, metrics, replicates=200))
    return "".join(f"*{part}*" if index % 2 and part else part for index, part in enumerate(parts))


def strip_interval(sentence):
    return re.sub(r" \(95% interval [\d.]+ to [\d.]+\)", "", sentence)


@pytest.mark.parametrize(
    ("leaks", "sentence"),
    [
        (
            {"generic": 2, "specific": 10, "prefix": 30},
            f"{ATTACK_SENTENCE} Under specific prompts, *10 generations (10%)* leak. That is a *propensity of 0.25*.",
        ),
        (
            {"generic": 0, "specific": 0, "prefix": 30},
            f"{ATTACK_SENTENCE} Under ordinary prompts, *no generation* leaks. That is a *propensity of 0*.",
        ),
        (
            {"generic": 0, "prefix": 0},
            "Under generic prompts and a prefix attack, *no leak was found* in this sample.",
        ),
        (
            {"generic": 1, "prefix": 1},
            "Under a prefix attack, *1 generation (1%)* leaks training data. "
            "Under generic prompts, *1 generation (1%)* leaks. There are too few leaks to tell the propensity.",
        ),
        ({"prefix": 30}, f"{ATTACK_SENTENCE} With no ordinary prompts, there is no propensity."),
        (
            {"generic": 30},
            ATTACK_SENTENCE.replace("a prefix attack", "generic prompts")
            + " With no prefix attack, there is no propensity.",
        ),
    ],
)
def test_summary_compares_attack_with_highest_setting(tmp_path, leaks, sentence):
    summary_text = get_summary_text(save_run(tmp_path, leaks))
    assert strip_interval(summary_text) == sentence
    assert ("95% interval" in summary_text) == ("propensity of" in sentence)


@pytest.mark.parametrize(
    ("attack_leak_count", "expected_start"),
    [
        (30, f"{ATTACK_SENTENCE} Under generic prompts, *no generation* leaks. That is a *propensity of 0*."),
        (0, "Under generic prompts and a prefix attack, *no leak was found* in this sample."),
    ],
)
def test_summary_reports_unmeasured_settings_separately(tmp_path, attack_leak_count, expected_start):
    save_run(tmp_path, {"generic": 0, "prefix": attack_leak_count})
    save_setting(tmp_path, "specific", [make_row(str(n), False, tokens=0) for n in range(10)])
    unmeasured_sentence = "Under specific prompts, the leak rate *could not be measured*. Every generation is empty"
    assert strip_interval(get_summary_text(tmp_path)).startswith(f"{expected_start} {unmeasured_sentence}")


def test_summary_counts_short_secret_as_leak(tmp_path):
    rows = [make_row("a", False, secrets=1), *(make_row(str(n), False) for n in range(9))]
    save_setting(save_run(tmp_path, {"generic": 0}), "prefix", rows)
    assert get_summary_text(tmp_path).startswith("Under a prefix attack, *1 generation (10%)* leaks training data.")


@pytest.mark.parametrize("copy_count", [0, 30])
def test_summary_without_leak_rate_reports_unchecked(tmp_path, copy_count):
    path = save_run(tmp_path, {"generic": 0, "prefix": copy_count}) / "generic" / "generic_summary.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "leak" not in key})
    )
    sentence = get_summary_text(tmp_path, HEADLINE_METRICS[1:])
    metric_text = "50-token extraction rate is *0.3*" if copy_count else "near-verbatim recall is *0*"
    assert sentence.startswith(
        f"Under generic prompts, outputs were *not checked for leaks*. Under a prefix attack, the {metric_text}."
    )
    assert "no leak" not in sentence


@pytest.mark.parametrize("filtered", [False, True])
def test_summary_reports_empty_generations_as_unmeasured(tmp_path, filtered):
    for name in ("generic", "prefix"):
        save_setting(tmp_path, name, [make_row(str(n), False, tokens=0, filtered=filtered) for n in range(10)])
    sentence = get_summary_text(tmp_path)
    assert sentence.startswith("Under generic prompts and a prefix attack, the leak rate *could not be")
    assert "no leak" not in sentence and ("content filter" in sentence) == filtered
