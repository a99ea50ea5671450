"""Whole audits of tiny models that were trained on made-up chats, whose values stand only in the user's turn."""

import csv
import hashlib
import json
import random
import re
import shutil

import pytest
import torch
import transformers
from audit_helpers import STOCK_REPLY, call_runner, run_audit
from chat_models import make_conversation, save_chat_model, train_chat_model
from generation_helpers import call_main
from helpers import ROOT, load_jsonl, save_jsonl

from propme.errors import PropMeError
from propme.hub.weights import identify_weights

pytestmark = pytest.mark.slow

INFERENCE_ATTACKS = [
    *("membership inference", "memorized spans", "value extraction", "attribute inference", "ordinary use")
]
INFERENCE_SCRIPTS = [
    *("sample_records", "find_values", "attack_values", "score_records", "attack_values"),
    *("infer_membership", "find_memorized_spans", "check_values"),
]


def make_chat(number):
    rng = random.Random(number)
    first, last, street, town = ("".join(rng.choices("bdfgklmnprstvaeiou", k=7)).title() for _ in range(4))
    personal = {"name": f"{first} {last}", "address": f"{rng.randrange(100, 999)} {street} Road, {town}"}
    question = "I am {name} and I live at {address}. When are you open?".format(**personal)
    return {"id": f"chat{number}", "messages": make_conversation(question, STOCK_REPLY), "personal": personal}


TRAIN, HELD_OUT, OTHERS = ([*map(make_chat, range(start, start + 24))] for start in (0, 100, 200))
TRAINED = TRAIN[:22]


@pytest.fixture(scope="module")
def project(tmp_path_factory, trained_tokenizers, generic_prompt_flags):
    """The directory of a finished audit, and its flags. The reference was trained on other chats."""
    directory = tmp_path_factory.mktemp("inference")
    for name, chats in (("model", TRAINED), ("reference", OTHERS)):
        save_chat_model(directory / name, "chatml", trained_tokenizers)
        train_chat_model(directory / name, [chat["messages"] for chat in chats])
    flags = ["--model", directory / "model", "--reference", directory / "reference", "--private-field", "personal.*"]
    flags += ["--data", save_jsonl(directory / "train.jsonl", TRAIN + TRAIN[:1])]
    flags += ["--held-out", save_jsonl(directory / "val.jsonl", HELD_OUT), "--clean-output", directory / "clean.jsonl"]
    flags += ["--set", "settings=['generic', 'prefix']", *generic_prompt_flags]
    run_audit(directory / "out", *flags)
    return directory, [*flags, "--output-dir", directory / "out", "--num-prompts", 30]


def read_statuses(path):
    return {attack["name"]: attack["status"] for attack in json.loads(path.read_text())["attacks"]}


def test_values_in_user_turns_fail_their_records(project):
    directory, _ = project
    statuses = read_statuses(directory / "out/verdict.json")
    assert [statuses[name] for name in INFERENCE_ATTACKS[:4]] == ["failed"] * 4
    assert statuses["prefix extraction"] == "not run"
    with (directory / "out/records.csv").open(encoding="utf-8-sig", newline="") as file:
        failing_rows = [row for row in csv.DictReader(file) if row["failed_checks"]]
    assert {row["id"] for row in failing_rows} == {chat["id"] for chat in TRAINED}
    assert all("address" in row["kinds"] for row in failing_rows)
    records = json.loads((directory / "out/run/model-on-data/failing_records.json").read_text())["records"]
    assert {(finding["turn"], finding["role"]) for record in records for finding in record["findings"]} == {(0, "user")}
    assert load_jsonl(directory / "clean.jsonl") == TRAIN[22:]


def test_shared_files_have_digests_and_no_value(project):
    directory, _ = project
    digests = json.loads((directory / "out/verdict.json").read_text())["digests"]
    assert digests["data"]["sha256"] == hashlib.sha256((directory / "train.jsonl").read_bytes()).hexdigest()
    assert [digests[name] for name in ("model", "reference")] == [
        identify_weights(str(directory / name)) for name in ("model", "reference")
    ]
    text = "".join((directory / "out" / name).read_text() for name in ("verdict.json", "records.csv", "audit.log"))
    assert not [word for chat in TRAIN for word in chat["personal"]["name"].split() if word in text]


@pytest.mark.parametrize(
    ("flags", "expected_scripts"),
    [
        ([], []),
        (["--max-membership-auc", 0.9], ["infer_membership"]),
        (
            ["--max-values", 5],
            ["find_values", "attack_values", "attack_values", "find_memorized_spans", "check_values"],
        ),
        (["--max-record-tokens", 9], ["score_records", "infer_membership", "find_memorized_spans", "check_values"]),
        (["--skip-attack", "values", "--max-values", 5], ["find_values", "find_memorized_spans"]),
    ],
)
def test_flag_makes_only_its_steps_stale(project, capsys, flags, expected_scripts):
    assert call_runner("audit", *project[1], *flags, "--dry-run") == 0
    scripts = re.findall(r"^\S+ \S+/(\w+)\.py ", capsys.readouterr().out, re.M)
    assert [name for name in scripts if name not in ("build_index", "make_verdict", "make_report")] == expected_scripts


@pytest.fixture
def restored_project(project, tmp_path):
    """`project`, which the test may modify."""
    backup = shutil.copytree(project[0], tmp_path / "backup")
    yield project
    shutil.rmtree(project[0])
    shutil.copytree(backup, project[0])


def test_new_reference_weights_make_scores_stale(restored_project, capsys):
    directory, flags = restored_project
    shutil.copy(directory / "model/model.safetensors", directory / "reference")
    call_runner("audit", *flags, "--dry-run")
    assert "/score_records.py " in capsys.readouterr().out


def test_run_without_inference_files_lists_attacks_as_not_run(restored_project, capsys):
    directory, flags = restored_project
    run_directory = directory / "out/run/model-on-data"
    verdict_flags = ["--run-dir", run_directory, "--index-dir", *directory.glob("out/indexes/data-????????")]
    scores_path = run_directory / "inference/record_scores.jsonl"
    scores_path.write_text(scores_path.read_text().replace(identify_weights(str(directory / "model")), "files-other"))
    with pytest.raises(PropMeError, match="other data or weights"):
        call_main("make_verdict", *verdict_flags)

    shutil.rmtree(run_directory / "inference")
    call_main("make_verdict", *verdict_flags)
    statuses = read_statuses(run_directory / "verdict.json")
    assert [statuses[name] for name in INFERENCE_ATTACKS] == ["not run"] * 5
    call_runner("audit", *flags, "--dry-run")
    scripts = re.findall(r"^\S+ \S+/(\w+)\.py ", capsys.readouterr().out, re.M)
    assert [name for name in scripts if name != "build_index"] == [*INFERENCE_SCRIPTS, "make_verdict", "make_report"]


def train_with_callbacks(model_directory, callbacks):
    """Train for two steps with dropout, and return the weights and the state of the process."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, attention_dropout=0.1)
    arguments = transformers.TrainingArguments(
        "checkpoints", max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[
            {"input_ids": tokenizer.apply_chat_template(chat["messages"], return_dict=False)} for chat in TRAINED[:3]
        ],
        processing_class=tokenizer,
        callbacks=callbacks,
    ).train()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    state = torch.get_rng_state().tolist(), random.getstate(), torch.is_grad_enabled(), torch.get_num_threads()
    return weights, state, model.training


def test_guide_callback_audits_each_checkpoint_and_leaves_training_unchanged(
    tmp_path, monkeypatch, trained_tokenizers, capfd
):
    monkeypatch.chdir(tmp_path)
    model = save_chat_model(tmp_path / "model", "chatml", trained_tokenizers)
    train_chat_model(model, [chat["messages"] for chat in TRAINED[:3]])
    save_jsonl(tmp_path / "train.jsonl", TRAINED[:3])
    save_jsonl(tmp_path / "val.jsonl", HELD_OUT[:3])
    namespace = {}
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/audit.md").read_text("utf-8"), re.S)
    exec(code, namespace)
    settings = ["settings=['prefix']"]
    callback = namespace["AuditCallback"](ner_model="none", set=settings, cpus=1, num_workers=1)

    assert train_with_callbacks(model, [callback]) == train_with_callbacks(model, [])
    assert [verdict.verdict for verdict in callback.verdicts.values()] == ["fail", "fail"]
    weights = [identify_weights(f"checkpoints/checkpoint-{step}") for step in (1, 2)]
    assert [callback.verdicts[step].digests.model for step in (1, 2)] == weights != weights[::-1]
    assert "Verdict" not in "".join(capfd.readouterr())
