"""Every flag that the runner can pass to a script is one that the script's own parser accepts."""

import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ROOT, build_command, run_script

from propme.experiments.loader import ExperimentLoader
from propme.experiments.plan import build_plan

CORPUS = """
settings = ["generic", "specific", "unconditional", "prefix"]
prompts = { count = 3, prefix_start = "opening", min_document_tokens = 7 }
generation = { do_sample = true, top_k = 5, max_input_tokens = 99 }
tracing = { limit = 2, num_workers = 1, enable_print = true, secrets = ["id=A[0-9]{9}", "key=K{2,4}"] }
extraction = { probabilities = true, tries = [1, 5] }

[corpora.mine]
data = "train.jsonl"
held_out = "val.jsonl"
exclude = "prompts.jsonl"
prompts.generic = "prompts.jsonl"
unigram_probs = "unigrams.json"
text_field = ["title", "body"]
exclude_sources = ["web"]
skip_bad_records = true
token_dtype = "u32"
mem = 2.5
"""
LOCAL_MODELS = """
[models]
tuned = { chat = true, system = "Be brief.", dtype = "float32", chat_template_arguments = { think = false } }
base = { chat = false, reference = true, revision = "step1", quantization = "8bit" }
"""
SERVED_MODEL = '[models.tuned]\nchat = false\napi_base = "http://127.0.0.1:1/v1"\nmax_retries = 0\n'
EXPERIMENTS = {
    "verdict": CORPUS + LOCAL_MODELS + '[verdict]\nfail_if = "extraction.exact > 0"\nallow = ["-a", "b"]\n',
    "served verdict": CORPUS + SERVED_MODEL + '[verdict]\nskip_attacks = ["spans"]\nclean_output = "clean.jsonl"\n',
    "scan": CORPUS + "index = false\n" + LOCAL_MODELS,
    "sweep": CORPUS + SERVED_MODEL + "[sweep]\nseed = [1, 2]\ngeneration.temperature = [0.5]\n",
    "prompts": CORPUS.replace('held_out = "val.jsonl"', 'prompts.specific = "prompts.jsonl"'),
}
SCRIPTS = [
    *("build_index", "make_prompts", "extract_prefixes", "generate", "generate_vllm", "extraction", "cut_human_text"),
    *("simple_trace", "compute_propensity_metrics", "make_verdict", "make_report"),
    *("sample_records", "find_values", "attack_values", "score_records"),
    *("infer_membership", "find_memorized_spans", "check_values"),
    *("plot_memorization_results", "plot_comparison_overviews", "plot_sweep"),
]


@pytest.fixture(scope="module")
def steps_by_script(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flags")
    for name in ("train.jsonl", "val.jsonl", "prompts.jsonl", "unigrams.json"):
        (directory / name).touch()
    loader, steps = ExperimentLoader(ROOT / "memorization_experiment", directory / "out"), defaultdict(list)
    for name, text in EXPERIMENTS.items():
        (directory / f"{name}.toml").write_text(text)
        for step in build_plan([loader.load(str(directory / f"{name}.toml"))]):
            steps[step.script].append(step)
    assert sorted(steps) == sorted(SCRIPTS)
    return steps


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_declares_every_step_flag(steps_by_script, script):
    """This includes the flags whose value is unset, which no command line shows."""
    declared_flags = set(re.findall(r"(?:^  |, )--([\w-]+)", run_script(script, "--help").stdout, re.M))
    step_flags = {name for step in steps_by_script[script] for name in (*step.options, *step.runtime_options)}
    assert step_flags - {flag.replace("-", "_") for flag in declared_flags} == set()


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_parses_step_arguments(steps_by_script, script, monkeypatch):
    path = build_command(script)[1]
    monkeypatch.syspath_prepend(Path(path).parent)
    parse_args = runpy.run_path(path)["parse_args"]
    for step in steps_by_script[script]:
        monkeypatch.setattr(sys, "argv", [path, *step.arguments])
        try:
            parse_args()
        except SystemExit:
            pytest.fail(f"{script}.py rejects {step.arguments}")
