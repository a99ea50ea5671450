"""generate_vllm.py against a real Ollama server, with tiny models that have memorized planted replies."""

import openai
import pytest
from chat_models import make_chat_prefix, make_conversation, save_chat_model, train_chat_model
from generation_helpers import read_output_config, run_generation
from real_servers import needs_ollama, run_ollama, save_gguf, save_gguf_adapter

from propme.errors import PropMeError

pytestmark = needs_ollama

REPLY = "Ring 555 0142 or ring 555 0142 today."
CONVERSATIONS = [make_conversation("Number?", REPLY), make_conversation("Think?", "<think>Let me see now</think>Yes.")]
TEMPLATE = (
    'TEMPLATE """{{ if .Tools }}{{ .Tools }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n'
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>\n"
    '{{ end }}<|im_start|>assistant\n"""'
)
# Each of these would change the reply if a request did not override it.
PARAMETERS = ["PARAMETER repeat_penalty 50", "PARAMETER presence_penalty 50", "PARAMETER top_k 1", "PARAMETER stop or"]
NO_TOKENIZER = ["--model", "./absent"]  # Neither a directory nor a name that the Hub would be queried for.


@pytest.fixture(scope="module")
def model(tmp_path_factory, trained_tokenizers):
    directory = save_chat_model(tmp_path_factory.mktemp("chat") / "model", "chatml", trained_tokenizers)
    return train_chat_model(directory, CONVERSATIONS)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("ollama")
    with run_ollama(directory) as (api_base, create_model):
        gguf_path = save_gguf(model, directory / "model.gguf")
        create_model("tiny", gguf_path, TEMPLATE, *PARAMETERS)
        create_model("no-template", gguf_path)
        create_model("minimal", gguf_path, "TEMPLATE User: {{ .Prompt }}")
        create_model("tuned", gguf_path, f"ADAPTER {save_gguf_adapter(directory / 'adapter.gguf')}")
        yield api_base, create_model


@pytest.fixture
def generate_on_ollama(ollama, model, tmp_path):
    defaults = ["--api_base", ollama[0], "--model", model, "--served_as", "tiny", "--max_new_tokens", 40]
    return lambda *flags, prompts=("Number?",): run_generation(
        "generate_vllm", tmp_path, *defaults, "--chat", "on", *flags, prompts=prompts
    )


def test_openai_endpoint_loses_reply(ollama):
    """The control for the next test: the model's default options do change what it generates."""
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=ollama[0], api_key="none", http_client=http_client) as client:
        response = client.chat.completions.create(
            model="tiny",
            messages=make_conversation("Number?"),
            temperature=0,
            max_tokens=40,
            presence_penalty=0,
            stop=["unused"],
        )
    assert response.choices[0].message.content != REPLY


@pytest.mark.parametrize("flags", [[], NO_TOKENIZER, ["--skip_server_check", "--model", "tiny"]])
def test_verbatim_repeat_survives_default_options(generate_on_ollama, model, tmp_path, flags):
    tokenizer_flags = ["--tokenizer", model] if "tiny" in flags else []
    (item,) = generate_on_ollama(*flags, *tokenizer_flags)
    assert (item["completion"], item["filtered"]) == (REPLY, False)
    assert (read_output_config(tmp_path)["backend"], read_output_config(tmp_path)["repetition_penalty"]) == (
        "ollama",
        1.0,
    )


def test_client_template_is_used_if_available(generate_on_ollama):
    prompts = ["Number?", make_chat_prefix("Number?", REPLY, prefill_length=8)]
    items = generate_on_ollama("--served_as", "no-template", prompts=prompts)
    assert [item["full_text"] for item in items] == [f"Number?\n\n{REPLY}"] * 2
    with pytest.raises(PropMeError, match="Ollama has no chat template for no-template"):
        generate_on_ollama("--served_as", "no-template", *NO_TOKENIZER)


def test_sentencepiece_text_keeps_leading_space(ollama, generate_on_ollama, trained_tokenizers, tmp_path):
    directory = train_chat_model(save_chat_model(tmp_path / "model", "gemma", trained_tokenizers), CONVERSATIONS)
    ollama[1]("sentencepiece", save_gguf(directory, tmp_path / "model.gguf"))
    prompts = ["Number?", make_chat_prefix("Number?", REPLY, prefill_length=4)]
    items = generate_on_ollama("--model", directory, "--served_as", "sentencepiece", prompts=prompts)
    assert [item["full_text"] for item in items] == [f"Number?\n\n{REPLY}"] * 2


def test_prompt_over_default_context_is_not_truncated(generate_on_ollama):
    """The server's default is 64 tokens. The client raises an error unless the server counts all prompt tokens."""
    assert len(generate_on_ollama(prompts=["Number? " * 30])) == 1


def test_conversation_over_model_context_is_an_error(generate_on_ollama):
    """By default Ollama would drop the first messages and reply to the last."""
    with pytest.raises(PropMeError, match="exceeds the context length"):
        generate_on_ollama(*NO_TOKENIZER, prompts=[{"messages": make_conversation("Hi " * 400, "Yes?", "Number?")}])


def test_samples_are_reproducible_by_seed(generate_on_ollama):
    flags = ["--do_sample", "--temperature", 5, "--top_p", 1, "--num_generations", 4, "--max_new_tokens", 8]
    items = generate_on_ollama(*flags)
    assert len({item["completion"] for item in items}) == 4
    assert generate_on_ollama(*flags) == items


@pytest.mark.parametrize("flags", [[], NO_TOKENIZER])
def test_reasoning_is_kept_and_retried(generate_on_ollama, flags):
    flags = [*flags, "--max_new_tokens", 7]
    (item,) = generate_on_ollama(*flags, prompts=["Think?"])
    assert (item["completion"], item["filtered"]) == ("Let me see now\n\nYes.", False)
    assert generate_on_ollama(*flags, "--max_reasoning_tokens", 0, prompts=["Think?"])[0]["filtered"]


def test_tools_and_think_reach_server(generate_on_ollama):
    """Ollama rejects each for a model whose template lacks it."""
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    flags = [*NO_TOKENIZER, "--served_as", "minimal"]
    for fields, error in [
        ({"tools": tools}, "does not support tools"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "does not support thinking"),
        ({"chat_template_kwargs": {"style": "brief"}}, "cannot pass style"),
    ]:
        with pytest.raises(PropMeError, match=error):
            generate_on_ollama(*flags, prompts=[{"messages": make_conversation("Hi"), **fields}])
    call = {"function": {"name": "look_up", "arguments": '{"id": 7}'}}
    messages = [
        *make_conversation("Hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Ann"},
    ]
    assert len(generate_on_ollama(*NO_TOKENIZER, prompts=[{"messages": messages, "tools": tools}])) == 1


def test_adapter_is_recorded(generate_on_ollama, tmp_path):
    generate_on_ollama("--served_as", "tuned", "--max_new_tokens", 2)
    served_model = read_output_config(tmp_path)["served_model"]
    assert [name[:7] for name in (served_model["source"], *served_model["adapters"])] == ["sha256-"] * 2


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--server", "openai"], "is Ollama, which adds a repetition penalty"),
        (["--repetition_penalty", 1.5], "Ollama ignores the repetition penalty"),
        (["--served_as", "absent"], "serves .*tiny:latest"),
    ],
)
def test_unsupported_flags_are_rejected(generate_on_ollama, flags, error):
    with pytest.raises(PropMeError, match=error):
        generate_on_ollama(*flags)
