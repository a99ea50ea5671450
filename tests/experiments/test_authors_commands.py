"""The command lines of the authors' scripts, on synthetic files in the authors' directory layout."""

import json
import re

import pytest
import tokenizers
from corpora import build_test_index
from helpers import ROOT, get_script_error, load_jsonl, run_script, run_script_unchecked, save_jsonl

from propme.experiments.loader import ExperimentLoader
from propme.experiments.plan import build_plan

RUNNER = "run_memorization_experiments"
SETTINGS = ("generic", "specific", "prefix")
DOCUMENT = "The harbour master rang the bell twice, and the grey ferry turned back towards the island at once."


def list_traced_settings(tmp_path, *targets):
    """Return `preset/setting` for each trace step of `targets`."""
    loader = ExperimentLoader(ROOT / "memorization_experiment", tmp_path)
    steps = build_plan(list(loader.load_all(targets).values()))
    summaries = [step.outputs[0].relative_to(tmp_path) for step in steps if step.script == "simple_trace"]
    return [f"{path.parts[0]}/{path.parent.name}" for path in summaries]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("dynaword-generations-generic", "dynaword-generations/generic"),
        ("dynaword-stage1-prompts-prefix", "dynaword-prompts/prefix"),
        ("commonpile-prompts-generic, commonpile-prompts", "commonpile-prompts/generic commonpile-prompts/specific"),
        ("commonpile-comma-dfm-prefix", "commonpile-generations/prefix commonpile-dfm-generations/prefix"),
        ("commonpile-dfm", " ".join(f"commonpile-dfm-generations/{setting}" for setting in SETTINGS)),
    ],
)
def test_target_traces_expected_settings(tmp_path, target, expected):
    assert list_traced_settings(tmp_path, target) == expected.split()


@pytest.mark.parametrize(
    ("group", "expected_count"),
    [("all", 25), ("all-generations", 21), ("all-comparisons", 21), ("dynaword", 5), ("generic", 9), ("prefix", 9)],
)
def test_groups_trace_each_setting_once(tmp_path, group, expected_count):
    names = list_traced_settings(tmp_path, group)
    assert len(names) == len(set(names)) == expected_count


def test_groups_resolve_to_presets(tmp_path):
    loader = ExperimentLoader(ROOT / "memorization_experiment", tmp_path)
    assert all(loader.load_all([group]) for group in loader.read_groups())
    assert set(loader.load_all(["all"])) == {name for name in loader.read_preset_titles() if "five" not in name}


def test_group_filter_keeps_explicit_targets(tmp_path):
    loader = ExperimentLoader(ROOT / "memorization_experiment", tmp_path)
    experiments = loader.load_all(
        ["dynaword", "commonpile-prompts"], lambda experiment: "prefix" in experiment.settings
    )
    assert list(experiments) == ["dynaword-generations", "commonpile-prompts"]


def test_continue_on_error_skips_missing_inputs(tmp_path, byte_level):
    index = build_test_index([DOCUMENT, "Something else."], tmp_path / "corpus", byte_level).directories[0]
    texts = (DOCUMENT[4:], "Purple owls juggle.", "Nine quiet yaks hum.", "Vexed zebras skip.")
    items = [{"prompt": "Say: ", "completion": text, "full_text": f"Say: {text}"} for text in texts]
    file = tmp_path / "data/dynaword/prefix/dynaword_prefix_generations.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps({"config": {"model": "dfm"}, "results": {"prompts": {"news": items}}}))

    targets = "commonpile-generations,dynaword-generations-generic,dynaword-generations-prefix"
    flags = ["--authors-data", "data", "--dynaword-index-dir", index, "--enable-print", "--continue-on-error"]
    result = run_script_unchecked(RUNNER, targets, *flags, cwd=tmp_path)
    assert result.returncode == 1
    assert re.findall(r"^(Done|Not finished):", result.stderr, re.M) == ["Not finished", "Not finished", "Done"]
    assert "grey ferry" in result.stdout
    run = tmp_path / "outputs/dynaword-generations/dfm-on-dynaword"
    assert json.loads((run / "prefix/prefix_summary.json").read_text())["generations_full_matches_ratio"] == 0.25
    assert [path.parent.name for path in run.rglob("report.html")] == ["prefix"]


@pytest.mark.parametrize("corpus", ["dynaword", "commonpile"])
def test_prefix_scripts_use_default_paths(tmp_path, corpus, byte_level):
    script, directory = f"{corpus}_extract_prefixes", tmp_path / "memorization_experiment/data" / corpus
    assert "sample_docs.py" in get_script_error(script, cwd=tmp_path)
    samples = [
        {"text": DOCUMENT * 9, "metadata": {"source": "news"}},
        {"text": " "},
        {"text": "Short.", "metadata": {}},
    ]
    save_jsonl(directory / f"{corpus}_sample_docs.jsonl", samples)
    run_script(script, "--tokenizer-model", byte_level, cwd=tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(byte_level))
    prefix = tokenizer.decode(tokenizer.encode(DOCUMENT * 9).ids[:50])
    prompts = load_jsonl(directory / f"prefix/{corpus}_prefix_prompts.jsonl")
    assert [(prompt["text"], prompt["domain"]) for prompt in prompts] == [(prefix, "news"), ("Short.", "unknown")]


@pytest.mark.parametrize(
    ("script", "group", "directory_count"),
    [
        ("compute_propensity_metrics", "all", 12),
        ("compute_propensity_metrics", "all-comparisons", 5),
        ("plot_memorization_results", "all", 9),
        ("plot_comparison_overviews", "all", 5),
    ],
)
def test_analysis_scripts_accept_groups(tmp_path, script, group, directory_count):
    stdout = run_script(script, group, "--dry-run", cwd=tmp_path).stdout
    assert len(set(re.findall(r"would write to outputs/([^/]+)", stdout))) == directory_count
