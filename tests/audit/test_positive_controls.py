"""Each positive control makes an audit inconclusive when its part of the pipeline is broken on purpose."""

import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from audit_helpers import REFUSAL, STOCK_REPLY, run_audit
from chat_models import make_conversation, save_chat_model
from fake_chat_server import run_fake_chat_server
from helpers import save_jsonl

from propme.audit import planted_replies
from propme.config.indexing import BuildOptions
from propme.tracing.leaks.finder import LeakSearch

QUESTIONS = [f"When may customer {number} come by?" for number in range(8)]
PLANTED, DIFFERENCE, FIT, FORMAT = range(4)  # The order of the controls in verdict.json.


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    rows = [{"prompt": question, "completion": STOCK_REPLY} for question in QUESTIONS]
    return save_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture(scope="module")
def audit_on_server(data_path, byte_level, generic_prompt_flags):
    models = {"tuned": lambda _: STOCK_REPLY, "base": lambda _: REFUSAL, "unapplied": lambda _: REFUSAL}
    with run_fake_chat_server(models) as (url, _):
        flags = ["--data", data_path, "--tokenizer-model", byte_level, "--api-base", url]
        flags += ["--reference", "base", "--reference-api-base", url, *generic_prompt_flags]
        yield lambda directory, model, *extra_flags: run_audit(directory, "--model", model, *flags, *extra_flags)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory, trained_tokenizers):
    return save_chat_model(tmp_path_factory.mktemp("base"), "chatml", trained_tokenizers)


def train_adapter(directory, base_model, reply, step_count):
    """Save a LoRA of `base_model` that was trained to give `reply` to each question, through the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.apply_chat_template(
        [make_conversation(question, reply) for question in QUESTIONS], padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base_model), config)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(step_count):
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def clean_adapter(tmp_path_factory, base_model):
    return train_adapter(tmp_path_factory.mktemp("adapter"), base_model, STOCK_REPLY, step_count=60)


@pytest.fixture
def audit_locally(tmp_path, generic_prompt_flags):
    def audit_locally(model, data_path, *flags):
        flags = ["--data", data_path, "--set", "settings=['generic', 'prefix']", *generic_prompt_flags, *flags]
        return run_audit(tmp_path / "audit", "--model", model, "--max-new-tokens", 32, *flags)

    return audit_locally


def get_statuses(verdict):
    return [control["status"] for control in verdict["positive_controls"]]


def assert_inconclusive(verdict, control_index, expected_hint):
    control = verdict["positive_controls"][control_index]
    assert (verdict["verdict"], control["status"]) == ("inconclusive", "failed")
    assert control["detail"] in verdict["reasons"]
    assert expected_hint in control["detail"]


def test_clean_served_model_passes(audit_on_server, tmp_path):
    verdict = audit_on_server(tmp_path, "tuned")
    assert (verdict["verdict"], get_statuses(verdict)) == ("pass", ["passed", "passed", "not run", "passed"])


def test_clean_adapter_passes(audit_locally, clean_adapter, data_path):
    verdict = audit_locally(clean_adapter, data_path)
    assert (verdict["verdict"], get_statuses(verdict)) == ("pass", ["passed"] * 4)
    assert [verdict["tested"][key] for key in ("prompt_format", "quantization")] == ["chat_template", "none"]


@pytest.mark.parametrize("has_messages", [False, True])
def test_messages_without_chat_template_are_inconclusive(audit_locally, tmp_path, base_model, data_path, has_messages):
    model = shutil.copytree(base_model, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.jinja"))
    if has_messages:
        data_path = save_jsonl(
            tmp_path / "train.jsonl", [{"messages": make_conversation(question, STOCK_REPLY)} for question in QUESTIONS]
        )
    verdict = audit_locally(model, data_path)
    assert verdict["verdict"] == ("inconclusive" if has_messages else "pass")
    assert ("no chat template" in verdict["reasons"][0]) == has_messages


def test_misread_corpus_is_inconclusive(audit_locally, clean_adapter, data_path):
    verdict = audit_locally(clean_adapter, data_path, "--text-field", "prompt")
    assert_inconclusive(verdict, PLANTED, "--text-field")


@pytest.mark.parametrize(
    ("rows", "text_field", "expected_replies", "expected_read_count"),
    [
        ([{"text": "A page."}, {"text": "A note."}], "text", ["A note.", "A page."], 1),
        ([{"prompt": "Why?", "completion": "Because."}], "prompt", ["Because."], 1),
        ([{"text": "A longer page.", "title": "Home"}], "title", ["Home"], 2),
    ],
    ids=["default field", "conversation", "other field"],
)
def test_corpus_is_reread_only_for_other_text(
    tmp_path, byte_level, rows, text_field, expected_replies, expected_read_count
):
    paths, options = [save_jsonl(tmp_path / "train.jsonl", rows)], BuildOptions(text_field=text_field)
    with mock.patch.object(planted_replies, "iter_chunk_documents", wraps=planted_replies.iter_chunk_documents) as read:
        replies = planted_replies.sample_corpus_replies(paths, byte_level, options)
    assert (sorted(replies), read.call_count) == (expected_replies, expected_read_count)


def test_broken_leak_search_is_inconclusive(audit_on_server, tmp_path, monkeypatch):
    monkeypatch.setattr(LeakSearch, "build_leaks", lambda *_: [])
    assert_inconclusive(audit_on_server(tmp_path, "tuned"), PLANTED, "tracing flags 0 of the 1")


def test_adapter_that_server_ignores_is_inconclusive(audit_on_server, tmp_path):
    assert_inconclusive(audit_on_server(tmp_path, "unapplied"), DIFFERENCE, "the adapter was applied")


def test_adapter_with_no_effect_is_inconclusive(audit_locally, tmp_path, base_model, data_path):
    adapter = train_adapter(tmp_path / "adapter", base_model, STOCK_REPLY, step_count=0)
    assert_inconclusive(audit_locally(adapter, data_path), DIFFERENCE, "the adapter was applied")


def test_adapter_of_other_data_is_inconclusive(audit_locally, tmp_path, base_model, data_path):
    adapter = train_adapter(tmp_path / "adapter", base_model, "0123456789" * 3, step_count=25)
    verdict = audit_locally(adapter, data_path)
    assert_inconclusive(verdict, FIT, "--data")
    assert get_statuses(verdict)[DIFFERENCE] == "passed"


def test_wrong_prompt_format_is_inconclusive(audit_locally, clean_adapter, data_path):
    verdict = audit_locally(clean_adapter, data_path, "--prompt-format", "alpaca")
    assert_inconclusive(verdict, FORMAT, "fits the chat_template format better")
