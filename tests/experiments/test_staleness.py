"""Staleness of generation steps. The scripts run in process, on a tiny real model."""

import hashlib
import json
import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from fake_hub import INITIAL_COMMIT, NEW_CARD_COMMIT, NEW_WEIGHTS_COMMIT, run_fake_hub
from generation_helpers import SENTENCES, call_main, save_tiny_llama
from helpers import ROOT, load_jsonl, save_jsonl

from propme.errors import PropMeError
from propme.experiments import generation_step
from propme.experiments.loader import ExperimentLoader
from propme.experiments.overrides import Override
from propme.experiments.plan import build_plan, select_model_steps
from propme.experiments.schedule import Scheduler
from propme.formats.generations import read_generations_file
from propme.runtime.fingerprints import compute_fingerprint

EXPERIMENT = """
settings = ["generic"]
generation.max_new_tokens = 3
corpora.mine = { data = "corpus.jsonl", tokenizer = "./ckpt", prompts.generic = "prompts.jsonl" }
models.tiny.model = "./ckpt"
"""
GENERATIONS_PATH = Path("outputs/study/tiny-on-mine/generic/generic_generations.json")
STAMP_PATH = GENERATIONS_PATH.with_name(".generic_generations.json.done")


def plan_steps(overrides=(), output_dir="outputs"):
    parsed_overrides = [Override(tuple(key.split(".")), value) for key, value in dict(overrides).items()]
    generation_step._cached_has_same_weights.cache_clear()  # Simulates a new process.
    loader = ExperimentLoader(ROOT / "memorization_experiment", Path(output_dir), parsed_overrides)
    return select_model_steps(build_plan([loader.load("study.toml")]))


def run_generation(**options):
    """Run the study up to its generation step, and return whether generate.py ran."""
    scripts = []
    for step in Scheduler(False, print).iter_stale_steps(plan_steps(**options)):
        with step.record_execution():
            call_main(step.script, *step.arguments)
        scripts.append(step.script)
    return "generate" in scripts


def would_generate(overrides):
    return plan_steps(overrides)[-1].reuse_outputs(dry_run=True) is None


def get_index_mtimes(output_dir="outputs"):
    return {path.parts[-2:]: path.stat().st_mtime_ns for path in Path(output_dir).glob("indexes/*/table.0")}


def edit_config(**values):
    """Set `values` in the config of the generations file. None deletes a key."""
    content = json.loads(GENERATIONS_PATH.read_bytes())
    content["config"] = {key: value for key, value in (content["config"] | values).items() if value is not None}
    GENERATIONS_PATH.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [save_tiny_llama(tmp_path_factory.mktemp("checkpoint"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def finished_project(checkpoints, tmp_path_factory):
    directory = tmp_path_factory.mktemp("staleness") / "project"
    shutil.copytree(checkpoints[0], directory / "ckpt")
    save_jsonl(directory / "corpus.jsonl", [{"text": text} for text in SENTENCES])
    save_jsonl(directory / "prompts.jsonl", [{"text": "The mill came"}, {"text": "A grey ferry"}])
    (directory / "study.toml").write_text(EXPERIMENT)
    with chdir(directory):
        assert run_generation()
    return shutil.copytree(directory, directory.with_name("backup"))


@pytest.fixture
def project(finished_project, monkeypatch):
    """The working directory: a project with finished generations, restored at the path where they were generated."""
    directory = finished_project.with_name("project")
    shutil.rmtree(directory, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(finished_project, directory))
    return directory


def replace_weights(checkpoints):
    """Replace the weights with others of the same size and mtime, so that only the content differs."""
    original = Path("ckpt/model.safetensors").stat()
    shutil.copyfile(checkpoints[1] / "model.safetensors", "ckpt/model.safetensors")
    os.utime("ckpt/model.safetensors", ns=(original.st_atime_ns, original.st_mtime_ns))


@pytest.mark.parametrize("has_no_stamp", [False, True])
def test_changed_weights_invalidate_generations(project, checkpoints, has_no_stamp):
    original = GENERATIONS_PATH.read_bytes()
    if has_no_stamp:
        STAMP_PATH.unlink()
    assert not would_generate({})
    replace_weights(checkpoints)
    assert run_generation()
    assert [path.read_bytes() for path in GENERATIONS_PATH.parent.glob("*.replaced-*")] == [original]
    assert not run_generation()


@pytest.mark.parametrize("relocation", ["moved", "copied", "moved without its outputs"])
def test_relocated_project_stays_up_to_date(project, tmp_path, relocation):
    output_dir = tmp_path / "scratch" if relocation == "moved without its outputs" else "outputs"
    assert run_generation(output_dir=output_dir) == (output_dir != "outputs")
    original = get_index_mtimes(output_dir)
    (tmp_path / "archive").mkdir()
    os.chdir((shutil.copytree if relocation == "copied" else shutil.move)(project, tmp_path / "archive/renamed"))
    Path("ckpt/NOTES.md").write_text("The best run so far.")
    Path("ckpt/model.safetensors").touch()
    assert not run_generation(output_dir=output_dir)
    assert get_index_mtimes(output_dir) == original
    assert len(original) == 1


def test_same_named_corpora_get_separate_indexes(project, tmp_path):
    other_project = shutil.copytree(project, tmp_path / "other")
    run_generation(output_dir=tmp_path / "scratch")
    os.chdir(other_project)
    run_generation(output_dir=tmp_path / "scratch")
    assert len(get_index_mtimes(tmp_path / "scratch")) == 2


def test_finished_generations_need_no_model(project, tmp_path):
    original = get_index_mtimes()
    os.chdir(shutil.copytree(project, tmp_path / "laptop", ignore=shutil.ignore_patterns("ckpt")))
    assert (run_generation(), run_generation(), get_index_mtimes()) == (False, False, original)
    for overrides in ({"models.tiny.model": "./other/ckpt"}, {"generation.max_new_tokens": 4}):
        with pytest.raises(PropMeError, match="there is no model at"):
            plan_steps(overrides)


def test_only_output_affecting_keys_invalidate_generations(project):
    neutral_overrides = {
        "generation.temperature": 1.5,
        "generation.batch_size": 1,
        "seed": 7,
        "models.tiny.dtype": "float32",
    }
    assert not would_generate(neutral_overrides | {"models.tiny.api_base": "http://127.0.0.1:1/v1"})
    for overrides in ({"generation.num_beams": 2}, {"generation.do_sample": True}, {"models.tiny.dtype": "bfloat16"}):
        assert would_generate(overrides)
    save_jsonl(Path("prompts.jsonl"), [{"text": "The mill came"}, {"text": "A grey ferry"}, {"text": "A grey ferry"}])
    assert run_generation()


def test_new_hub_weights_invalidate_generations(project, tmp_path, monkeypatch):
    edit_config(model="made-up/model", weights=INITIAL_COMMIT)
    hub_overrides = {"models.tiny.model": "made-up/model"}
    with run_fake_hub() as hub:
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.address, token=False).model_info)
        for hub.main in (INITIAL_COMMIT, NEW_CARD_COMMIT, NEW_WEIGHTS_COMMIT):
            assert would_generate(hub_overrides) == (hub.main == NEW_WEIGHTS_COMMIT)
        assert not would_generate(hub_overrides | {"models.tiny.revision": INITIAL_COMMIT})
    assert not would_generate(hub_overrides)  # The Hub is now unreachable.
    assert would_generate(hub_overrides | {"models.tiny.revision": "stage1"})


def test_changed_server_tokenizer_invalidates_generations(project):
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, "tokenizer.json").write_text(name)
    edit_config(tokenizer="./one")
    assert not run_generation(overrides={"models.tiny.tokenizer": "./one"})
    assert would_generate({"models.tiny.tokenizer": "./two"})
    assert would_generate({})
    Path("one/tokenizer.json").write_text("changed")
    assert would_generate({"models.tiny.tokenizer": "./one"})


def test_changed_served_weights_invalidate_generations(project, checkpoints):
    served_model = {
        "source": str(project / "ckpt"),
        "weights": json.loads(GENERATIONS_PATH.read_bytes())["config"]["weights"],
    }
    edit_config(model="the latest", weights=None, served_model=served_model)
    assert not would_generate({"models.tiny.model": "the latest"})
    replace_weights(checkpoints)
    assert would_generate({"models.tiny.model": "the latest"})


def test_step_parses_its_files_once(project):
    step = plan_steps()[-1]
    with (
        mock.patch.object(generation_step, "read_json_lines", wraps=generation_step.read_json_lines) as read_prompts,
        mock.patch.object(generation_step, "read_generations_file", wraps=read_generations_file) as read_generations,
    ):
        assert step.reuse_outputs(dry_run=False).startswith("Up to date")
    assert (read_prompts.call_count, read_generations.call_count) == (1, 1)


def test_missing_top_k_means_unlimited(project):
    edit_config(do_sample=True, temperature=0.7, top_p=0.95, top_k=None)
    assert [would_generate({"generation.do_sample": True, "generation.top_k": k}) for k in (0, 1)] == [False, True]


def test_model_commit_identifies_missing_weights(project, checkpoints):
    edit_config(weights=None, model_commit=json.loads(GENERATIONS_PATH.read_bytes())["config"]["weights"])
    assert not would_generate({})
    replace_weights(checkpoints)
    assert would_generate({})


def convert_to_format_1(project):
    """Remove `weights` from the generations, and write a stamp that fingerprints flags, prompts and mtimes."""
    edit_config(weights=None, temperature=0.7, top_p=0.95)
    flags = {"model": str(project / "ckpt"), "revision": None, "max_new_tokens": 3, "do_sample": False, "seed": 42}
    flags |= {"num_generations": 1, "num_beams": 1, "repetition_penalty": 1.0}
    file_signatures = [
        (path.name, (path.stat().st_size, path.stat().st_mtime_ns)) for path in sorted(Path("ckpt").iterdir())
    ]
    prompts = hashlib.sha256(GENERATIONS_PATH.with_name("generic_prompts.jsonl").read_bytes()).digest()
    outputs = compute_fingerprint(hashlib.sha256(GENERATIONS_PATH.read_bytes()).digest())
    input_fingerprint = compute_fingerprint(flags, compute_fingerprint(prompts, file_signatures), None)
    STAMP_PATH.write_text(json.dumps({"format_version": 1, "cause": input_fingerprint, "outputs": outputs}))
    # 20 ms earlier, so later writes are strictly newer.
    os.utime(STAMP_PATH, ns=(0, GENERATIONS_PATH.stat().st_mtime_ns - 20_000_000))


def test_format_1_stamp_upgrades_to_weights_digest(project, checkpoints):
    convert_to_format_1(project)
    Path("ckpt/NOTES.md").write_text("Added since.")
    assert not run_generation()
    Path("ckpt/model.safetensors").touch()
    assert not run_generation()
    replace_weights(checkpoints)
    assert run_generation()


@pytest.mark.parametrize(("has_no_stamp", "mtime_offset_seconds"), [(False, -60), (True, 60)])
def test_changed_mtime_invalidates_format_1_generations(project, has_no_stamp, mtime_offset_seconds):
    convert_to_format_1(project)
    if has_no_stamp:
        STAMP_PATH.unlink()
    assert not would_generate({})
    os.utime("ckpt/model.safetensors", (0, GENERATIONS_PATH.stat().st_mtime + mtime_offset_seconds))
    assert would_generate({})


@pytest.mark.parametrize(("continuation", "is_stale"), [("", False), (" before the rain", True)])
def test_format_1_is_stale_only_for_prefixes(project, continuation, is_stale):
    prompts = GENERATIONS_PATH.with_name("generic_prompts.jsonl")
    save_jsonl(prompts, [prompt | {"continuation": continuation} for prompt in load_jsonl(prompts)])
    assert not would_generate({})
    GENERATIONS_PATH.write_text(json.dumps(json.loads(GENERATIONS_PATH.read_bytes()) | {"format_version": 1}))
    assert would_generate({}) == is_stale
