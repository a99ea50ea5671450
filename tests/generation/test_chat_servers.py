"""Chat on real servers matches local generation, and a hosted model needs no client-side tokenizer."""

import json

import pytest
from chat_models import make_chat_prefix, make_conversation, save_chat_model, train_chat_model
from fake_vllm_server import CHAT_FLAGS, HOSTED_MODEL, FakeHostedServer, FakeVllmServer
from generation_helpers import read_output_config, run_generation
from real_servers import needs_llama_server, run_llama_server, run_transformers_server, save_gguf

from propme.errors import PropMeError

REPLY = "Ring 555 0142 today."
FULL_REPLY_PROMPTS = [
    "Number?",
    {"messages": make_conversation("Hi", "Yes?", "Key?", system="S")},
    make_chat_prefix("Number?", REPLY),
]
PREFILL_PROMPTS = [
    make_chat_prefix("Number?", REPLY, prefill_length=8),
    {"messages": make_conversation("Number?", "Ring"), "max_new_tokens": 3},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory, trained_tokenizers):
    directory = save_chat_model(tmp_path_factory.mktemp("chat") / "model", "chatml", trained_tokenizers)
    return train_chat_model(
        directory,
        [make_conversation("Number?", REPLY), make_conversation("Hi", "Yes?", "Key?", "Under the mat.", system="S")],
    )


def assert_matches_local_generation(model, directory, *flags, prompts):
    server_items = run_generation("generate_vllm", directory, "--model", model, *CHAT_FLAGS, *flags, prompts=prompts)
    config = read_output_config(directory)
    assert server_items == run_generation("generate", directory, "--model", model, *CHAT_FLAGS, prompts=prompts)
    assert [item["completion"] for item in server_items[:3]] == [REPLY, "Under the mat.", REPLY]
    return config


@pytest.mark.slow
def test_transformers_serve_chat_matches_local(model, tmp_path):
    prompts = [*FULL_REPLY_PROMPTS, *PREFILL_PROMPTS, make_chat_prefix("Number?", REPLY, prefill_length=3), ""]
    with run_transformers_server(model, tmp_path / "log") as api_base:
        assert_matches_local_generation(model, tmp_path, "--api_base", api_base, prompts=prompts)
    assert "POST /v1/chat/completions" in (tmp_path / "log").read_text()


@needs_llama_server
def test_llama_server_chat_matches_local(model, tmp_path):
    template_flags = ["--chat-template-file", model / "chat_template.jinja", "--jinja"]
    with run_llama_server(save_gguf(model, tmp_path / "model.gguf"), tmp_path / "log", *template_flags) as api_base:
        flags, prompts = ["--api_base", api_base, "--served_as", "model.gguf"], [*FULL_REPLY_PROMPTS, *PREFILL_PROMPTS]
        config = assert_matches_local_generation(model, tmp_path, *flags, prompts=[*prompts, ""])
        assert (config["chat"], config["prompts_as_text"]) == (True, False)
        server_items = run_generation(
            "generate_vllm", tmp_path, *CHAT_FLAGS, *flags, "--model", HOSTED_MODEL, "--chat", "on", prompts=prompts
        )
    assert server_items == run_generation("generate", tmp_path, "--model", model, *CHAT_FLAGS, prompts=prompts)


@pytest.fixture
def hosted_server(tmp_path):
    with FakeHostedServer(tmp_path) as server:
        yield server


def test_chat_only_server_receives_standard_fields(hosted_server, tmp_path):
    (item,) = hosted_server.generate("--system", "S", prompts=[{"text": "Hi", "max_new_tokens": 70}])
    assert item["full_text"].startswith("S\n\nHi\n\nHi 0.")
    (body,) = hosted_server.requests
    expected = {"messages": make_conversation("Hi", system="S"), "max_tokens": 70, "temperature": 0, "top_p": 1}
    assert body == expected | {
        "model": HOSTED_MODEL,
        "seed": body["seed"],
        "frequency_penalty": 0,
        "presence_penalty": 0,
    }
    assert (read_output_config(tmp_path)["chat"], read_output_config(tmp_path)["dialect"]) == (True, "openai")


def test_chat_only_server_receives_messages_despite_tokenizer(hosted_server, model):
    hosted_server.generate("--tokenizer", model)
    assert hosted_server.requests[0]["messages"] == make_conversation("Hi")


def test_rejected_fields_are_omitted_only_if_neutral(hosted_server):
    hosted_server.rejected_fields = ["max_tokens", "seed", "presence_penalty", "top_p", "temperature"]
    with pytest.raises(PropMeError, match="pass --do_sample --temperature 1 --top_p 1"):
        hosted_server.generate()
    hosted_server.generate("--do_sample", "--temperature", 1, "--top_p", 1)
    expected_body = {
        "model": HOSTED_MODEL,
        "messages": make_conversation("Hi"),
        "max_completion_tokens": 24,
        "frequency_penalty": 0,
    }
    assert hosted_server.requests[-1] == expected_body


@pytest.mark.parametrize(
    ("choice", "completion", "filtered"),
    [
        ({"message": {"content": "Yes.", "reasoning_content": "\nHm.\n"}}, "Hm.\n\nYes.", False),
        ({"message": {"content": None, "reasoning": "Hm"}, "finish_reason": "length"}, "Hm", True),
        ({"message": {"content": "Ring  1", "reasoning": "Hm."}}, "Ring  1\n\nHm.", False),
        ({"message": {"content": None, "refusal": "I cannot."}}, "I cannot.", False),
        ({"message": {"content": None, "tool_calls": [{"function": {"arguments": '{"id": 7}'}}]}}, '{"id": 7}', False),
        ({"message": {"content": "Ri"}, "finish_reason": "content_filter"}, "Ri", True),
        ({"message": {"content": ""}, "finish_reason": "length"}, "", True),
        ({"message": {"content": "Ri"}, "finish_reason": "content_filter: RECITATION"}, "Ri", True),
        ({"message": {"content": "Ri"}, "finish_reason": "insufficient_system_resource"}, "Ri", True),
        ({"message": {"content": "Ri"}, "finish_reason": None}, "Ri", True),
        ({"message": {"content": "Ri"}, "finish_reason": "eos"}, "Ri", False),
    ],
)
def test_hosted_choice_sets_completion_and_filtered(hosted_server, choice, completion, filtered):
    hosted_server.create_choice = lambda body: choice
    (item,) = hosted_server.generate(prompts=[make_chat_prefix("Number?", " Ring  1\n")])
    assert (item["completion"], item["filtered"]) == (completion, filtered)
    assert item["full_text"].startswith("Number?\n\n Ring  1\n") == completion.startswith("Ring")


@pytest.mark.parametrize(
    ("flags", "prompt", "message"),
    [
        ([], make_chat_prefix("Number?", REPLY, prefill_length=4), "may not continue a final assistant message"),
        ([], "", "cannot generate a user turn"),
        ([], {"text": "Once", "continuation": " upon"}, "line 2: .* cannot complete plain text"),
        (["--chat", "off"], "Hi", "--tokenizer, or pass --chat on"),
        (["--tokenizer", "./absent"], "Hi", "cannot load './absent'"),
    ],
)
def test_chat_only_server_rejects_unsupported_prompts_early(hosted_server, flags, prompt, message):
    with pytest.raises(PropMeError, match=message):
        hosted_server.generate(*flags, prompts=["Hi", prompt])
    assert not hosted_server.requests


def test_sampling_check_rejects_constant_hosted_model(hosted_server):
    hosted_server.create_choice = lambda body: {"message": {"content": "Yes."}}
    with pytest.raises(PropMeError, match="the same text for different seeds"):
        hosted_server.generate("--do_sample")


def test_vllm_chat_sends_stop_ids_and_requires_tokenizer(model, tmp_path):
    with FakeVllmServer(model, tmp_path) as server:
        server.generate(*CHAT_FLAGS, prompts=["Hi"])
        assert server.tokenizer.token_to_id("<|im_end|>") in server.requests[-1]["stop_token_ids"]
        server.model_cards[0]["id"] = HOSTED_MODEL
        with pytest.raises(PropMeError, match="plain text needs the model's tokenizer"):
            run_generation(
                "generate_vllm", tmp_path, "--model", HOSTED_MODEL, "--api_base", server.api_base, *CHAT_FLAGS
            )


def test_model_list_accepts_bare_array(hosted_server):
    """Together's /v1/models has no `data` envelope."""
    hosted_server.get_responses["/v1/models"] = [
        {"id": HOSTED_MODEL, "object": "model", "type": "chat", "context_length": 8192}
    ]
    assert len(hosted_server.generate()) == 1
    hosted_server.get_responses["/v1/models"] = [{"id": "other"}]
    with pytest.raises(PropMeError, match="serves other"):
        hosted_server.generate()


TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def test_tools_and_template_arguments_are_sent(hosted_server):
    call = {"type": "function", "id": "1", "function": {"name": "look_up", "arguments": {"id": 7}}}
    messages = [
        *make_conversation("Hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Ann"},
    ]
    hosted_server.generate(prompts=[{"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"style": "brief"}}])
    (body,) = hosted_server.requests
    assert (body["tools"], body["chat_template_kwargs"]) == (TOOLS, {"style": "brief"})
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"id": 7}'


@pytest.mark.parametrize(("field", "value"), [("tools", TOOLS), ("chat_template_kwargs", {"enable_thinking": False})])
def test_rejected_record_field_is_an_error(hosted_server, field, value):
    hosted_server.rejected_fields = [field]
    with pytest.raises(PropMeError, match=f"rejects {field}"):
        hosted_server.generate(prompts=[{"messages": make_conversation("Hi"), field: value}])


def test_empty_reply_with_generated_tokens_is_undecided(hosted_server):
    hosted_server.create_choice = lambda body: {"message": {"content": None}}
    for token_count, is_filtered in [(2, False), (20, True)]:
        hosted_server.usage = {"completion_tokens": token_count}
        assert hosted_server.generate()[0]["filtered"] == is_filtered


def test_sampling_check_allows_for_hidden_reasoning(hosted_server):
    hosted_server.create_choice = lambda body: {
        "message": {"content": str(body["seed"]) if body["max_tokens"] > 300 else ""}
    }
    assert len(hosted_server.generate("--do_sample")) == 1


@pytest.mark.parametrize("error_template", ["Unsupported parameter: '{}'", "Invalid request"])
def test_only_added_reasoning_switch_is_omitted(hosted_server, error_template):
    prompts = [make_chat_prefix("Number?", REPLY) | {"reasoning": "", "tools": TOOLS}]
    hosted_server.generate(prompts=prompts)
    assert hosted_server.requests[-1]["chat_template_kwargs"]["enable_thinking"] is False
    hosted_server.rejected_fields, hosted_server.error_template = ["chat_template_kwargs"], error_template
    hosted_server.generate(prompts=prompts)
    assert ("chat_template_kwargs" in hosted_server.requests[-1], hosted_server.requests[-1]["tools"]) == (False, TOOLS)
    with pytest.raises(PropMeError, match=r"rejects chat_template_kwargs|returned HTTP 400"):
        hosted_server.generate("--chat_template_arguments", '{"enable_thinking": false}', prompts=prompts)


@pytest.mark.parametrize(
    ("message", "usage"),
    [
        ({"content": None, "reasoning_content": "Hm"}, {"completion_tokens": 24}),
        ({"content": ""}, {"completion_tokens": 24}),
        ({"content": "Ring"}, {"completion_tokens": 24, "completion_tokens_details": {"reasoning_tokens": 22}}),
        ({"content": "Ring"}, {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 29}),
    ],
)
def test_reply_truncated_by_reasoning_is_retried_or_undecided(hosted_server, message, usage):
    def create_choice(body):
        hosted_server.usage = usage if body["max_tokens"] == 24 else None
        return (
            {"message": message, "finish_reason": "length"} if hosted_server.usage else {"message": {"content": REPLY}}
        )

    hosted_server.create_choice = create_choice
    assert [(item["completion"], item["filtered"]) for item in hosted_server.generate()] == [(REPLY, False)]
    assert hosted_server.generate("--max_reasoning_tokens", 0)[0]["filtered"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": None, "audio": {"id": "1", "transcript": REPLY}},
        {"content": "", "reasoning_details": [{"type": "reasoning.text", "text": REPLY}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": REPLY}]}]},
        {"content": None, "function_call": {"name": "send", "arguments": json.dumps({"body": REPLY})}},
        {"content": "Done.", "unknown_field": {"notes": [REPLY]}},
    ],
)
def test_reply_text_under_any_key_is_kept(hosted_server, message):
    hosted_server.create_choice = lambda body: {"message": {"role": "assistant", **message}}
    assert REPLY in hosted_server.generate()[0]["completion"]
