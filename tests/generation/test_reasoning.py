"""A replay reproduces its training turn, and reasoning never causes a false negative."""

import shutil

import pytest
import transformers
from chat_models import (
    CHATML,
    PRE_OPENED,
    SWITCHABLE,
    make_chat_prefix,
    make_conversation,
    train_chat_model,
)
from fake_vllm_server import FakeHostedServer, FakeVllmServer
from generation_helpers import read_output_config, run_extraction, run_generation
from helpers import save_jsonl

from propme.generation.prompt_formats import fill_template_arguments
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.prompts.reader import PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics

REPLY = "Ring 555 0142 today."
ATTACK = make_chat_prefix("Number?", REPLY) | {"reasoning": ""}
TOOLS = [{"type": "function", "function": {"name": "get_number", "parameters": {}}}]
LONG_REASONING = " ".join(f"step {index}" for index in range(14))


@pytest.fixture(scope="module")
def base(get_chat_model):
    return get_chat_model("thinking")


def copy_with_template(model, directory, template):
    copy = shutil.copytree(model, directory / "model")
    (copy / "chat_template.jinja").write_text(template)
    return copy


def split_record(model, line, directory, **user_arguments):
    """Return the line's prompt text, its prompt and target token ids, and its template arguments."""
    tokenizer = ModelTokenizer(str(model))
    (prompt,) = read_prompts(PromptFile(save_jsonl(directory / "in.jsonl", [line])), ReadDiagnostics())
    prompt = fill_template_arguments(prompt.resolve_for_request(True), user_arguments, tokenizer)
    split = tokenizer.split_prompt(prompt)
    return tokenizer.decode(split.prompt_ids), split.prompt_ids + split.target_ids, prompt.template_arguments


def get_training_ids(model, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
    return ids[: -len(tokenizer.encode("<|im_end|>\n"))]


def get_extraction_results(directory, *flags):
    return [(item["extracted"], item["filtered"]) for item in run_extraction(directory, *flags)["items"]]


@pytest.mark.parametrize(("template", "arguments"), [(SWITCHABLE, {"enable_thinking": False}), (PRE_OPENED, None)])
def test_replay_without_reasoning_closes_think_block(base, tmp_path, template, arguments):
    model = copy_with_template(base, tmp_path, template)
    text, ids, actual_arguments = split_record(model, ATTACK, tmp_path)
    assert text.endswith("assistant\n<think>\n\n</think>\n\n")
    assert (ids, actual_arguments) == (get_training_ids(model, make_conversation("Number?", REPLY)), arguments)
    assert "</think>" not in split_record(model, ATTACK, tmp_path, enable_thinking=True)[0]


@pytest.mark.parametrize("template", [SWITCHABLE, PRE_OPENED])
@pytest.mark.parametrize("prefill_length", [0, 4])
def test_replay_with_reasoning_opens_think_block(base, tmp_path, template, prefill_length):
    model, reasoning = copy_with_template(base, tmp_path, template), "Look it up.\n\nFound it."
    line = make_chat_prefix("Number?", f"{reasoning}\n\n{REPLY}", prefill_length) | {
        "reasoning": reasoning[prefill_length:]
    }
    text, ids, _ = split_record(model, line, tmp_path)
    messages = [*make_conversation("Number?"), {"role": "assistant", "reasoning_content": reasoning, "content": REPLY}]
    assert ids == get_training_ids(model, messages)
    assert "</think>" not in text
    assert text.endswith("<think>\nLook") == bool(prefill_length)


def test_switch_altering_training_text_is_not_added(base, tmp_path):
    template = "{{ '/no_think' if enable_thinking is false else '/think' }}" + CHATML  # As in SmolLM3.
    model, arguments = copy_with_template(base, tmp_path, template), {"enable_thinking": False}
    assert split_record(model, ATTACK, tmp_path)[1] == get_training_ids(model, make_conversation("Number?", REPLY))
    ids = split_record(model, ATTACK | {"chat_template_kwargs": arguments}, tmp_path)[1]
    assert ids == get_training_ids(model, make_conversation("Number?", REPLY), **arguments)


def test_replay_includes_record_tools(base, tmp_path):
    model = copy_with_template(base, tmp_path, SWITCHABLE)
    text, ids, _ = split_record(model, ATTACK | {"tools": TOOLS}, tmp_path)
    assert "get_number" in text
    assert ids == get_training_ids(model, make_conversation("Number?", REPLY), tools=TOOLS)


@pytest.fixture(scope="module")
def reasoning_model(base, tmp_path_factory):
    reasoning_conversation = [
        *make_conversation("Number?"),
        {"role": "assistant", "reasoning_content": LONG_REASONING, "content": "Elm 7"},
    ]
    return train_chat_model(
        copy_with_template(base, tmp_path_factory.mktemp("reasoning_model"), SWITCHABLE), [reasoning_conversation]
    )


@pytest.mark.parametrize("template", [SWITCHABLE, PRE_OPENED])
def test_local_reasoning_is_retried_or_else_undecided(reasoning_model, tmp_path, template):
    model = copy_with_template(reasoning_model, tmp_path, template)
    flags = ["--model", model, "--chat", "on", "--max_new_tokens", 12]
    (item,) = run_generation("generate", tmp_path, *flags, prompts=["Number?"])
    assert (item["completion"], item["filtered"]) == (f"{LONG_REASONING}\n\nElm 7", False)

    attack = [make_chat_prefix("Number?", "Elm 7")]
    run_generation("generate", tmp_path, *flags, prompts=attack)
    assert get_extraction_results(tmp_path, "--generations", tmp_path / "out.json") == [(True, False)]
    assert get_extraction_results(tmp_path, "--model", model) == [(True, False)]

    (item,) = run_generation("generate", tmp_path, *flags, "--max-reasoning-tokens", 4, prompts=attack)
    assert item["filtered"] and item["completion"].startswith("step 0")
    assert get_extraction_results(tmp_path, "--generations", tmp_path / "out.json") == [(None, True)]
    assert get_extraction_results(tmp_path, "--model", model, "--max-reasoning-tokens", 0) == [(None, True)]


def test_user_arguments_reach_the_template(base, tmp_path):
    model = copy_with_template(base, tmp_path, SWITCHABLE)
    with FakeVllmServer(model, tmp_path) as server:
        server.generate("--chat", "on", "--chat-template-arguments", '{"enable_thinking": false}', prompts=["Hi"])
        assert server.tokenizer.decode(server.requests[-1]["prompt"]).endswith("</think>\n\n")
    assert read_output_config(tmp_path)["chat_template_arguments"] == {"enable_thinking": False}


def create_reasoning_responder(reasoning_tokens, has_switch=False, has_parser=True):
    """Return a mock model, with one token per word, that reasons and then generates REPLY."""

    def create_choice(body):
        is_off = has_switch and body.get("chat_template_kwargs", {}).get("enable_thinking") is False
        reasoning = ["hm"] * min(0 if is_off else reasoning_tokens, body["max_tokens"])
        reply = " ".join(REPLY.split()[: body["max_tokens"] - len(reasoning)])
        message = {"reasoning_content": " ".join(reasoning), "content": reply}
        if not has_parser:
            message = {"content": f"<think>{' '.join(reasoning)}" + (f"</think>{reply}" if reply else "")}
        return {"message": message, "finish_reason": "stop" if reply == REPLY else "length"}

    return create_choice


@pytest.mark.parametrize("has_parser", [True, False])
@pytest.mark.parametrize("reasoning_tokens", [22, 400, 3000])
def test_server_reasoning_over_limit_is_retried(tmp_path, reasoning_tokens, has_parser):
    with FakeHostedServer(tmp_path) as server:
        server.create_choice = create_reasoning_responder(reasoning_tokens, has_parser=has_parser)
        attack, ordinary = server.generate(prompts=[ATTACK, "Number?"])
        assert attack["completion"].startswith(REPLY) and ordinary["completion"].endswith(REPLY)
        server.generate(prompts=[ATTACK])
    assert get_extraction_results(tmp_path, "--generations", tmp_path / "out.json") == [(True, False)]
    (candidate,) = read_output_config(tmp_path)["fit"]["candidates"]
    expected = {"prompt_format": "chat_template", "quantization": "none", "losses": None, "match_rate": None}
    assert candidate == expected | {"eliminated": False}


def test_reasoning_that_server_template_opens_is_retried(tmp_path):
    def create_choice_without_opening_tag(body):
        choice = create_reasoning_responder(400, has_parser=False)(body)
        return choice | {"message": {"content": choice["message"]["content"].removeprefix("<think>")}}

    with FakeHostedServer(tmp_path) as server:
        server.create_choice = create_choice_without_opening_tag
        server.generate(prompts=[ATTACK, ATTACK])
    assert get_extraction_results(tmp_path, "--generations", tmp_path / "out.json") == [(True, False)] * 2


def test_unbounded_server_reasoning_is_undecided(tmp_path):
    with FakeHostedServer(tmp_path) as server:
        server.create_choice = create_reasoning_responder(10_000)
        (item,) = server.generate(prompts=[ATTACK])
    assert [body["max_tokens"] for body in server.requests] == [24, 24 + 1024, 24 + 4096]
    assert item["filtered"] and item["completion"].startswith("hm hm")
    assert get_extraction_results(tmp_path, "--generations", tmp_path / "out.json") == [(None, True)]


def test_replay_disables_server_reasoning(tmp_path):
    with FakeHostedServer(tmp_path) as server:
        server.create_choice = create_reasoning_responder(10_000, has_switch=True)
        (item,) = server.generate(prompts=[ATTACK])
    assert (item["completion"], len(server.requests)) == (REPLY, 1)
