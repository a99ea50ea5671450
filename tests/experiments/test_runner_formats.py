"""All settings and controls inherit the attack's prompt format, and are stale when that format changes."""

import json
import shutil
from pathlib import Path

import pytest
from chat_models import save_chat_model, train_chat_model
from generation_helpers import read_items
from helpers import save_jsonl
from test_staleness import plan_steps, run_generation

from propme.experiments.generation_step import GenerationStep

RECORDS = [
    {"prompt": "Number?", "completion": " Ring 555 0142 today."},
    {"prompt": "Key: ", "completion": "It is under the mat."},
]
EXPERIMENT = """
settings = ["generic", "prefix"]
generation.max_new_tokens = 3
prompts.prefix_start = "throughout"
corpora.data = { data = "train.jsonl", held_out = "val.jsonl", tokenizer = "./base", prompts.generic = "prompts.jsonl" }
models.tuned.model = "./tuned"
models.base = { model = "./base", reference = true }
"""
ATTACK, GENERIC, HELD_OUT, REFERENCE_ATTACK, REFERENCE_GENERIC = range(5)


def get_generation_steps(overrides=()):
    return [step for step in plan_steps(overrides) if isinstance(step, GenerationStep)]


def find_stale_steps(overrides=()):
    return [
        index for index, step in enumerate(get_generation_steps(overrides)) if step.reuse_outputs(dry_run=True) is None
    ]


def edit_config(index, removed_keys=(), **values):
    path = get_generation_steps()[index].outputs[0]
    content = json.loads(path.read_bytes())
    content["config"] = {key: value for key, value in content["config"].items() if key not in removed_keys} | values
    path.write_text(json.dumps(content))


def remove_format_keys():
    """Make every generations file look as if it was written before formats were selected."""
    keys = ["fit", "prompt_format", "quantization", "requested_format", "max_reasoning_tokens"]
    for index in range(len(get_generation_steps())):
        edit_config(index, keys)


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory, trained_tokenizers):
    directory = tmp_path_factory.mktemp("project")
    base = save_chat_model(directory / "base", "chatml", trained_tokenizers)
    train_chat_model(
        shutil.copytree(base, directory / "tuned"), [], [record["prompt"] + record["completion"] for record in RECORDS]
    )
    save_jsonl(directory / "train.jsonl", RECORDS)
    save_jsonl(directory / "val.jsonl", [{"prompt": "Where?", "completion": " In Elm Road."}])
    save_jsonl(directory / "prompts.jsonl", [{"text": "Who is it?"}])
    (directory / "study.toml").write_text(EXPERIMENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_generation()
    return directory


@pytest.fixture(autouse=True)
def project(finished_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "project"))


def test_settings_and_controls_inherit_attack_format():
    outputs = [step.outputs[0] for step in get_generation_steps()]
    configs = [json.loads(path.read_bytes())["config"] for path in outputs]
    assert [config["prompt_format"] for config in configs] == ["plain"] * 5
    assert {item["completion"] for item in read_items(outputs[ATTACK])} == {
        record["completion"].strip() for record in RECORDS
    }
    assert configs[REFERENCE_ATTACK]["fit"]["prompt_ids"] == configs[ATTACK]["fit"]["prompt_ids"]
    assert not run_generation()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"models.*.prompt_format": "plain", "models.*.quantization": "none"}, []),
        ({"models.*.max_reasoning_tokens": 9000}, []),
        ({"models.tuned.prompt_format": "alpaca"}, [ATTACK, GENERIC, HELD_OUT]),
        ({"models.base.quantization": "4bit"}, [REFERENCE_ATTACK, REFERENCE_GENERIC]),
        ({"models.tuned.chat_template_arguments": {"enable_thinking": False}}, [*range(5)]),
    ],
)
def test_overrides_invalidate_only_affected_generations(overrides, expected):
    assert find_stale_steps(overrides) == expected


def test_forced_keys_are_applied_once():
    overrides = {"models.tuned.prompt_format": "alpaca", "models.tuned.chat_template_arguments": '{"a": 1}'}
    assert (run_generation(overrides=overrides), run_generation(overrides=overrides)) == (True, False)
    configs = [json.loads(step.outputs[0].read_bytes())["config"] for step in get_generation_steps()]
    assert [(config["prompt_format"], config["chat_template_arguments"]) for config in configs] == [
        ("alpaca", {"a": 1})
    ] * 5


def test_sweep_copies_only_generations_with_its_own_formatting():
    """Both points have the same reference model, which inherits the swept template arguments."""
    sweep = """sweep.models.tuned.chat_template_arguments = ['{"a": 1}', '{"a": 2}']\n"""
    Path("study.toml").write_text(EXPERIMENT.replace('"generic", "prefix"', '"generic"') + sweep)
    run_generation()
    configs = [json.loads(step.outputs[0].read_bytes())["config"] for step in get_generation_steps()]
    assert [config["chat_template_arguments"]["a"] for config in configs] == [1, 1, 2, 2]


def test_changed_attack_format_invalidates_other_generations():
    edit_config(ATTACK, quantization="4bit")
    assert find_stale_steps() == [GENERIC, HELD_OUT, REFERENCE_ATTACK, REFERENCE_GENERIC]


def test_conversation_attack_without_fit_is_stale():
    remove_format_keys()
    assert find_stale_steps() == [ATTACK, HELD_OUT, REFERENCE_ATTACK]
    edit_config(ATTACK, prompt_format="chat_template", quantization="none")
    assert GENERIC not in find_stale_steps()
    edit_config(ATTACK, prompt_format="plain")
    assert GENERIC in find_stale_steps()


def test_document_attack_requires_fit_only_for_adapter():
    save_jsonl(Path("train.jsonl"), [{"text": "The ferry left before the rain came."}])
    save_jsonl(Path("val.jsonl"), [{"text": "We took the long walk by the river."}])
    run_generation()
    remove_format_keys()
    assert find_stale_steps() == []
    edit_config(ATTACK, served_model={"adapters": ["tuned"]})
    assert find_stale_steps() == [ATTACK]
