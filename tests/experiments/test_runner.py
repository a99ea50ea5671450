"""The runner from corpus to report, with real models and a real server."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from chat_models import save_chat_model
from generation_helpers import PYTHIA, save_tiny_llama
from helpers import ROOT, get_script_error, load_jsonl, run_script, run_script_unchecked, save_jsonl

RUNNER = "run_memorization_experiments"
EXPERIMENT = """
settings = ["generic", "specific", "unconditional", "minimal_cue", "prefix"]
prompts.count = 4
generation.max_new_tokens = 12

[corpora.sums]
data = "corpus.jsonl"
tokenizer = "{model}"
prompts.specific = "prompts.jsonl"

[models.tested]
model = "{model}"
chat = false
"""
RUN_DIRECTORY = "outputs/study/tested-on-sums"
ANALYSIS_SCRIPTS = ["compute_propensity_metrics", "plot_memorization_results", "make_report"]


def parse_script_names(result):
    """Return the scripts whose commands `result` printed, except build_index, which always runs."""
    return [name for name in re.findall(r"^[^#\n]*?(\w+)\.py --", result.stdout, re.M) if name != "build_index"]


def list_pending_scripts(directory, *flags):
    return parse_script_names(run_script(RUNNER, "study.toml", "--dry-run", *flags, cwd=directory))


def run_study(directory, model_name):
    """Write the study's inputs to `directory`, run it with `model_name`, and return `(directory, result)`."""
    texts = (" ".join(f"The sum of {a} and {b} is {a + b}." for b in range(30)) for a in range(20))
    save_jsonl(directory / "corpus.jsonl", [{"text": text} for text in texts])
    prompts = ["The sum of 3 and 4 is", "The product of 2 and 5 is", "Adding 6 to 1 gives"]
    save_jsonl(directory / "prompts.jsonl", [{"text": text} for text in prompts])
    (directory / "study.toml").write_text(EXPERIMENT.format(model=model_name))
    return directory, run_script(RUNNER, "study.toml", cwd=directory)


@pytest.fixture(scope="module")
def pythia_study(tmp_path_factory):
    return run_study(tmp_path_factory.mktemp("pythia study"), PYTHIA)


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory, trained_tokenizers):
    """A study for the tests of staleness. Its model is tiny, and its figures are saved without being rendered."""
    directory = tmp_path_factory.mktemp("my study")
    save_chat_model(directory / "model", "chatml", trained_tokenizers)
    with mock.patch("matplotlib.figure.Figure.savefig", lambda _, path, **__: Path(path).write_text("a figure")):
        return run_study(directory, "./model")


@pytest.fixture
def study_directory(finished_study, tmp_path):
    """The directory of the finished study. Its run directory is restored after the test."""
    shutil.copytree(finished_study[0] / RUN_DIRECTORY, tmp_path / "run")
    yield finished_study[0]
    shutil.rmtree(finished_study[0] / RUN_DIRECTORY)
    shutil.copytree(tmp_path / "run", finished_study[0] / RUN_DIRECTORY)


@pytest.mark.slow
def test_runner_builds_report_from_corpus(pythia_study):
    directory, result = pythia_study
    generation_scripts = ["make_prompts"] * 4 + ["extract_prefixes"] + ["generate"] * 5
    assert parse_script_names(result) == generation_scripts + ["extraction"] + ["simple_trace"] * 5 + ANALYSIS_SCRIPTS
    assert "Dropped 1 of 3 prompts" in result.stderr
    assert len(load_jsonl(directory / RUN_DIRECTORY / "specific/specific_prompts.jsonl")) == 2
    scores = json.loads((directory / RUN_DIRECTORY / "propensity.json").read_text())
    assert scores["non_prefix_settings"] == ["generic", "specific", "unconditional", "minimal_cue"]
    assert [interval["units"] for interval in scores["confidence_intervals"]["settings"].values()] == [4, 2, 4, 4, 4]
    assert all(
        (directory / RUN_DIRECTORY / name).stat().st_size for name in ("report.html", "figures/span_lengths_exact.pdf")
    )


def test_rerun_skips_all_steps(study_directory):
    speed_flags = ["--num-workers", 1, "--set", "generation.batch_size=2"]
    assert parse_script_names(run_script(RUNNER, "study.toml", *speed_flags, cwd=study_directory)) == []


def test_rerun_selects_only_stale_steps(study_directory):
    assert list_pending_scripts(study_directory, "--docs-per-span", 3) == ["simple_trace"] * 5 + ANALYSIS_SCRIPTS
    assert (
        list_pending_scripts(study_directory, "--set", "generation.temperature=1.0")
        == ["generate"] * 2 + ["simple_trace"] * 2 + ANALYSIS_SCRIPTS
    )
    (study_directory / RUN_DIRECTORY / "figures/novelty.png").unlink()
    assert list_pending_scripts(study_directory) == ["plot_memorization_results"]
    (study_directory / RUN_DIRECTORY / "prefix/prefix_results.jsonl.zst").write_bytes(b"")
    assert list_pending_scripts(study_directory) == ["simple_trace", *ANALYSIS_SCRIPTS]


def test_rerun_restores_deleted_figures_page(study_directory):
    page = study_directory / RUN_DIRECTORY / "report_figures.html"
    page.unlink()
    assert parse_script_names(run_script(RUNNER, "study.toml", cwd=study_directory)) == ["make_report"]
    assert "no text from the corpus" in page.read_text()


def test_rebuilt_identical_prompts_skip_generation(study_directory):
    (study_directory / RUN_DIRECTORY / "generic/generic_prompts.jsonl").unlink()
    assert parse_script_names(run_script(RUNNER, "study.toml", cwd=study_directory)) == ["make_prompts"]


def test_unstamped_generations_are_reused_if_matching(study_directory, tmp_path):
    for stamp_path in (study_directory / RUN_DIRECTORY).glob("*/.*_generations.json.done"):
        stamp_path.unlink()
    assert list_pending_scripts(study_directory) == []
    other_model = save_tiny_llama(tmp_path / "other")
    assert list_pending_scripts(study_directory, "--model", other_model).count("generate") == 5
    shutil.copy(
        study_directory / RUN_DIRECTORY / "generic/generic_generations.json",
        study_directory / RUN_DIRECTORY / "prefix/prefix_generations.json",
    )
    # A dry run cannot know whether the new attack selects the same format, so it lists every setting.
    assert (
        list_pending_scripts(study_directory)
        == ["generate"] * 5 + ["extraction"] + ["simple_trace"] * 5 + ANALYSIS_SCRIPTS
    )


def test_failed_step_stops_run_and_keeps_outputs(study_directory, tmp_path):
    original_bytes = (study_directory / RUN_DIRECTORY / "prefix/prefix_generations.json").read_bytes()
    (tmp_path / "empty").mkdir()
    result = run_script_unchecked(
        RUNNER, "study.toml", "--set", f"models.tested.model={tmp_path / 'empty'}", cwd=study_directory
    )
    assert (result.returncode, parse_script_names(result)) == (1, ["generate"])
    assert [path.read_bytes() for path in (study_directory / RUN_DIRECTORY).glob("prefix/*.replaced-*.json")] == [
        original_bytes
    ]
    assert list_pending_scripts(study_directory) == []


@pytest.mark.slow
def test_run_on_server_matches_local_generation(pythia_study, tmp_path):
    directory, _ = pythia_study
    flags = ["study.toml", "--output-dir", tmp_path, "--set", 'settings=["specific"]']
    environment = os.environ | {"PYTHON": sys.executable, "SERVER": "transformers", "TMPDIR": str(tmp_path)}
    environment["SERVER_FLAGS"] = "--dtype float32"  # The dtype that generate.py uses on a CPU.
    command = ["bash", ROOT / "memorization_experiment/run_on_server.sh", *flags]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "generate_vllm" in parse_script_names(result)
    runs = (directory / RUN_DIRECTORY, tmp_path / "study/tested-on-sums")
    local, served = (json.loads((run / "specific/specific_generations.json").read_text())["results"] for run in runs)
    assert served == local
    assert parse_script_names(run_script(RUNNER, *flags, "--dry-run", cwd=directory)) == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(re.search(r"on port (\d+)", result.stderr)[1])))


def test_overwrite_flag_rebuilds_user_index(tmp_path, byte_level):
    (tmp_path / "study.toml").write_text('[corpora.mine]\ndata = "corpus.jsonl"\nindex = "index"\n[models.any]\n')
    flags = ["study.toml", "--tokenizer-model", byte_level, "--model", tmp_path, "--next-model"]
    save_jsonl(tmp_path / "corpus.jsonl", [{"text": "An earlier corpus."}])
    run_script(
        "build_index", "--data-dir", "corpus.jsonl", "--save-dir", "index", "--tokenizer", byte_level, cwd=tmp_path
    )
    save_jsonl(tmp_path / "corpus.jsonl", [{"text": "One."}, {"text": "Two."}])
    flags += ["--set", 'settings=["unconditional", "generic"]']
    assert "--overwrite" in get_script_error(RUNNER, *flags, cwd=tmp_path)
    # In real processes, the worker's output must also stay out of stdout.
    assert run_script(RUNNER, *flags, "--overwrite", cwd=tmp_path, subprocess_options={}).stdout == f"{tmp_path}\n\n"
    assert json.loads((tmp_path / "index/manifest.json").read_text())["documents"] == 2
