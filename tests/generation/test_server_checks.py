"""A server must have the requested model and tokenizer, and its samples must vary with the seed."""

import re
import shutil

import pytest
import tokenizers
from fake_vllm_server import FakeVllmServer, make_choice
from generation_helpers import SENTENCES, read_output_config
from real_servers import save_llama

from propme.errors import PropMeError

SAMPLING_FLAGS = ["--do_sample", "--num_generations", 4]


@pytest.fixture
def server(tmp_path, byte_level_llama):
    with FakeVllmServer(byte_level_llama, tmp_path) as server:
        yield server


def set_response_model_name(server, name):
    server.inject_fault = lambda body, attempt: (200, server.build_completion(body) | {"model": name})


def run_interrupted_job(server, *flags):
    """Run a job that fails on its third prompt."""
    server.inject_fault = lambda body, attempt: (400, {}) if server.has_prompt(body, SENTENCES[2]) else None
    with pytest.raises(PropMeError, match="returned HTTP 400"):
        server.generate("--batch_size", 1, *flags)
    server.inject_fault = lambda body, attempt: None
    server.requests.clear()


@pytest.mark.parametrize("owner", ["vllm", "sglang", "someone"])
def test_model_list_must_contain_requested_model(server, tmp_path, owner):
    server.model_cards = [{"id": "served-instruct", "owned_by": owner}]
    with pytest.raises(PropMeError, match=r"serves served-instruct, not served; .* --served_as"):
        server.generate()
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    server.generate("--served_as", "served-instruct")
    assert server.requests[-1]["model"] == "served-instruct"
    assert (read_output_config(tmp_path)["model"], read_output_config(tmp_path)["served_model"]["name"]) == (
        "served",
        "served-instruct",
    )


def test_response_model_must_be_an_alias(server):
    server.model_cards += [
        server.model_cards[0] | {"id": "alias"},
        server.model_cards[0] | {"id": "other", "root": "example/second"},
    ]
    set_response_model_name(server, "alias")
    assert len(server.generate()) == 6
    set_response_model_name(server, "other")
    with pytest.raises(PropMeError, match="responded as other, not served"):
        server.generate()


def test_response_model_is_checked_without_model_list(server, tmp_path):
    server.get_responses["/v1/models"] = b"never requested"
    set_response_model_name(server, "served-2025")
    with pytest.raises(PropMeError, match="responded as served-2025"):
        server.generate("--skip_server_check")
    server.generate("--skip_server_check", "--served_as", "served-2025")
    assert (read_output_config(tmp_path)["backend"], read_output_config(tmp_path)["dialect"]) == ("unknown", "vllm")


def test_adapter_is_recorded_with_base_model(server, tmp_path):
    server.model_cards.append({"id": "tuned", "owned_by": "vllm", "root": "example/adapter", "parent": "served"})
    server.generate("--model", "tuned")
    expected_model = {"name": "tuned", "source": "example/first", "adapters": ["example/adapter"], "weights": None}
    assert read_output_config(tmp_path)["served_model"] == expected_model
    with pytest.raises(PropMeError, match="context of 400"):
        server.generate("--model", "tuned", "--max_new_tokens", 400)


@pytest.mark.parametrize("endpoint", ["/model_info", "/get_model_info"])
def test_sglang_backend_and_source_are_recorded(server, tmp_path, endpoint):
    server.model_cards = [{"id": "served", "owned_by": "sglang", "root": "served"}]
    server.get_responses[endpoint] = {"model_path": "example/first"}
    server.generate()
    assert (read_output_config(tmp_path)["backend"], read_output_config(tmp_path)["served_model"]["source"]) == (
        "sglang",
        "example/first",
    )


def test_swapped_model_completions_are_discarded(server, tmp_path):
    expected, original_cards = server.generate(), server.model_cards

    def swap_model(body, attempt):
        if server.has_prompt(body, SENTENCES[3]):
            server.model_cards = [original_cards[0] | {"root": "example/second"}]
        return (
            None
            if server.model_cards is original_cards
            else (200, {"model": "served", "choices": [{"text": "from the second"}]})
        )

    server.inject_fault = swap_model
    with pytest.raises(PropMeError, match=r"changed from served \(example/first\) to served \(example/second\)"):
        server.generate("--batch_size", 1)
    with pytest.raises(PropMeError, match=r"is from served \(example/first\), but the server now has served \(ex"):
        server.generate()

    server.model_cards, server.inject_fault, server.requests = original_cards, lambda body, attempt: None, []
    assert server.generate() == expected
    assert len(server.requests) < 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.json"]


def test_overwritten_checkpoint_requires_restart(server, byte_level_llama, byte_level, tmp_path):
    checkpoint = shutil.copytree(byte_level_llama, tmp_path / "checkpoint")
    server.model_cards[0] |= {"id": str(checkpoint), "root": str(checkpoint)}
    server.generate("--model", checkpoint)
    first_weights = read_output_config(tmp_path)["weights"]
    run_interrupted_job(server, "--model", checkpoint)

    save_llama(checkpoint, byte_level, seed=1)
    with pytest.raises(PropMeError, match="but the server now has") as error_info:
        server.generate("--model", checkpoint)
    shutil.rmtree(re.search("delete (.*) to restart", str(error_info.value))[1])
    server.generate("--model", checkpoint)
    assert len(server.requests) == 6
    assert read_output_config(tmp_path)["weights"] != first_weights


def test_job_resumes_with_new_port_and_context(server, byte_level_llama, tmp_path):
    run_interrupted_job(server)
    with FakeVllmServer(byte_level_llama, tmp_path) as restarted:
        restarted.model_cards[0]["max_model_len"] = 800
        assert len(restarted.generate()) == 6
    assert len(restarted.requests) == 4


def test_job_without_completions_accepts_new_model(server):
    server.inject_fault = lambda body, attempt: (400, {})
    with pytest.raises(PropMeError, match="returned HTTP 400"):
        server.generate()
    server.model_cards[0]["root"], server.inject_fault = "example/second", lambda body, attempt: None
    assert len(server.generate()) == 6


@pytest.mark.parametrize("has_tokenize_endpoint", [True, False])
def test_wrong_tokenizer_is_rejected_before_generation(server, trained_tokenizers, has_tokenize_endpoint):
    if not has_tokenize_endpoint:
        server.tokenize = None
    assert len(server.generate()) == 6
    server.tokenizer, server.requests = tokenizers.Tokenizer.from_file(str(trained_tokenizers["sentencepiece"])), []
    with pytest.raises(PropMeError, match=r"the server's tokenizer is not .* --tokenizer"):
        server.generate()
    assert all(isinstance(body["prompt"], str) for body in server.requests)


def test_old_ollama_is_rejected(server):
    server.model_cards[0]["owned_by"], server.get_responses["/api/version"] = "library", {"version": "0.9.6"}
    with pytest.raises(PropMeError, match=r"Ollama version 0\.9\.6, which may truncate prompts"):
        server.generate()


def test_unverifiable_tokenizer_requires_text_prompts(server):
    server.tokenize, server.inject_fault = None, lambda body, attempt: (200, {"choices": [make_choice("a")]})
    with pytest.raises(PropMeError, match="pass --server openai"):
        server.generate()
    assert len(server.generate("--server", "openai")) == 6


def test_larger_server_vocabulary_is_rejected(server):
    unknown_id = server.tokenizer.get_vocab_size() + 5
    ids = [*server.tokenizer.encode(" the mill").ids, unknown_id]
    server.inject_fault = lambda body, attempt: (200, {"choices": [make_choice(" the mill", token_ids=ids)]})
    assert server.generate()[0]["completion"] == "the mill"  # The id decodes to nothing on both sides.
    server.inject_fault = lambda body, attempt: (200, {"choices": [make_choice(" the mill水車", token_ids=ids)]})
    with pytest.raises(PropMeError, match=f"a token with the id {unknown_id}"):
        server.generate()
    server.tokenizer.add_tokens([" " * 8])
    server.requests.clear()
    with pytest.raises(PropMeError, match="a token with the id"):
        server.generate()
    assert not server.requests


def test_client_decoding_overrides_raw_server_tokens(server):
    """transformers does this to some byte-level tokenizers: it drops their spaces, and decodes to raw tokens."""
    text = " left før the rain.\n\n    So we walked"
    encoding = server.tokenizer.encode(text + "<|endoftext|>")
    raw_text = "".join(encoding.tokens[:-1])
    assert "ĠtheĠrain.Ċ" in raw_text

    def respond_with_raw_tokens(body, attempt):
        ids = {"token_ids": encoding.ids} if body.get("return_token_ids") else {}
        return 200, {"choices": [{"text": raw_text, "finish_reason": "stop", **ids}]}

    server.tokenize = lambda text: server.tokenizer.encode("".join(text.split())).ids
    server.inject_fault = respond_with_raw_tokens
    assert server.generate(prompts=["The ferry"])[0]["full_text"] == "The ferry" + text


def test_sampling_check_rejects_ignored_seed(server, tmp_path):
    def ignore_seed(body, attempt):
        is_cached = any(previous_body["prompt"] == body["prompt"] for previous_body in server.requests[:-1])
        return 200, server.build_completion(body | {"seed": int(is_cached)})

    server.inject_fault = ignore_seed
    with pytest.raises(PropMeError, match="the same text for different seeds"):
        server.generate(*SAMPLING_FLAGS)
    assert not (tmp_path / "out.json").exists()
    assert len(server.generate()) == 6


def test_sampling_check_allows_identical_memorized_samples(server):
    def respond_with_memorized_text(body, attempt):
        if any(server.has_prompt(body, sentence) for sentence in SENTENCES):
            return 200, {"choices": [make_choice(" memorized")]}
        return None

    server.inject_fault = respond_with_memorized_text
    assert [item["completion"] for item in server.generate(*SAMPLING_FLAGS)] == ["memorized"] * 24
