"""generate_vllm.py against a real `transformers serve`, and against a mock server with injected faults."""

import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
from fake_vllm_server import API_KEY, FakeVllmServer, make_choice
from generation_helpers import PYTHIA, SENTENCES, read_output_config, run_generation
from helpers import build_command, get_script_error
from real_servers import run_transformers_server, save_llama

from propme.errors import PropMeError
from propme.generation.server.connection import is_loopback


@pytest.fixture(scope="module")
def pythia_server(tmp_path_factory):
    with run_transformers_server(PYTHIA, tmp_path_factory.mktemp("server") / "log") as api_base:
        yield api_base


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "prompts"),
    [
        ([], [*SENTENCES, ""]),
        (["--repetition_penalty", 1.5], ["one", {"text": "The", "start_of_document": True}]),
    ],
)
def test_greedy_completions_match_local_model(pythia_server, tmp_path, flags, prompts):
    flags = ["--model", PYTHIA, "--max_new_tokens", 16, *flags]
    server_items = run_generation("generate_vllm", tmp_path, *flags, "--api_base", pythia_server, prompts=prompts)
    assert (read_output_config(tmp_path)["backend"], read_output_config(tmp_path)["served_model"]["source"]) == (
        "transformers",
        PYTHIA,
    )
    assert server_items == run_generation("generate", tmp_path, *flags, prompts=prompts)
    assert all(item["completion"] for item in server_items)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A Llama with random weights and Pythia's tokenizer."""
    return save_llama(tmp_path_factory.mktemp("tiny"), Path(huggingface_hub.hf_hub_download(PYTHIA, "tokenizer.json")))


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory, tiny_model):
    with run_transformers_server(tiny_model, tmp_path_factory.mktemp("server") / "log") as api_base:
        yield api_base


def test_text_prefix_preserves_document_tokenization(tiny_server, tiny_model, tmp_path):
    """The two newlines are two tokens in the document, but one token at the end of a text."""
    prefix = {"text": "Notes\n\n", "continuation": "The end", "copies": 1}
    flags = ["--model", tiny_model, "--api_base", tiny_server, "--max_new_tokens", 4]
    (expected,) = run_generation("generate_vllm", tmp_path, *flags, prompts=["Notes\n"])
    (actual,) = run_generation("generate_vllm", tmp_path, *flags, prompts=[prefix])
    assert (actual["prompt"], actual["full_text"]) == ("Notes\n\n", expected["full_text"])
    assert read_output_config(tmp_path)["prompts_as_text"]


def test_server_samples_are_reproducible_by_seed(tiny_server, tiny_model, tmp_path):
    flags = [
        "--model",
        tiny_model,
        "--api_base",
        tiny_server,
        "--max_new_tokens",
        8,
        "--do_sample",
        "--num_generations",
        2,
    ]
    actual = run_generation("generate_vllm", tmp_path, *flags, prompts=["My dog", "My dog"])
    assert len({item["completion"] for item in actual}) == 4
    assert actual == run_generation("generate_vllm", tmp_path, *flags, prompts=["My dog", "My dog"])


def test_wrong_model_revision_or_tokenizer_is_rejected(tiny_server, tiny_model, tmp_path, byte_level_llama):
    flags = ["--api_base", tiny_server, "--tokenizer", byte_level_llama, "--max_new_tokens", 1]
    for wrong_flags in (["--model", "example/other"], ["--model", tiny_model, "--revision", "step1000"]):
        with pytest.raises(PropMeError, match=f"pinned to '{tiny_model}'"):
            run_generation("generate_vllm", tmp_path, *flags, *wrong_flags)
    with pytest.raises(PropMeError, match="the server's tokenizer is not"):
        run_generation("generate_vllm", tmp_path, *flags, "--model", tiny_model, prompts=SENTENCES[:1])


@pytest.fixture
def server(tmp_path, llama):
    with FakeVllmServer(llama, tmp_path) as server:
        yield server


def test_transient_errors_are_retried(server):
    expected = server.generate()
    server.attempts.clear()
    server.inject_fault = lambda body, attempt: (
        time.sleep(1.5) if attempt == 1 else {2: (429, {}), 3: (500, {})}.get(attempt)
    )
    assert server.generate("--request_timeout_s", 1) == expected
    assert min(server.attempts.values()) >= 4


def test_concurrent_responses_map_to_their_prompts(server):
    sequential_items = server.generate("--batch_size", 1)
    barrier = threading.Barrier(len(SENTENCES), timeout=20)
    server.inject_fault = lambda body, attempt: time.sleep(0.02 * barrier.wait())
    assert server.generate("--max_retries", 0) == sequential_items
    assert len({item["completion"] for item in sequential_items}) == len(SENTENCES)


def test_beams_are_selected_by_choice_index(server):
    actual = server.generate("--num_beams", 3, "--num_generations", 2)
    assert [item["completion"][-1] for item in actual] == ["0", "1"] * len(SENTENCES)


def test_top_k_is_sent_or_rejected(server):
    server.generate("--do_sample", "--top_k", 40)
    assert server.requests[-1]["top_k"] == 40
    for dialect, message in {"openai": "has no top-k", "sglang": "top-k before top-p"}.items():
        with pytest.raises(PropMeError, match=message):
            server.generate("--do_sample", "--top_k", 40, "--server", dialect)


def test_sampling_fields_are_sent_and_key_unrecorded(server, tmp_path):
    server.generate("--do_sample", "--num_generations", 5)
    expected = {"temperature": 0.7, "top_p": 0.95, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "max_tokens": 256}
    sample_requests = server.requests[-30:]  # Earlier requests are probes.
    assert all(body.items() >= (expected | {"authorization": f"Bearer {API_KEY}"}).items() for body in sample_requests)
    assert all(body["prompt"][0] == 1 for body in sample_requests)  # vLLM adds no start token to ids.
    assert len({body["seed"] for body in sample_requests}) == 30
    assert API_KEY not in (tmp_path / "out.json").read_text()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, {}), "line 3: .* returned HTTP 500"),
        ((401, {"error": f"{API_KEY} is wrong"}), r"\[key\] is wrong.*check --api_key"),
        ((200, {"choices": []}), "line 3: the server returned 0 of 1 choices"),
        ((200, {"choices": [make_choice(None)]}), "0 of 1 choices"),
        ((200, {"choices": [make_choice("a")], "usage": {"prompt_tokens": 9}}), "counted 9 prompt tokens"),
        ((200, {"model": "other", "choices": [{"text": "a"}]}), "responded as other, not served"),
        (
            (200, {"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 16}}),
            "truncated a completion at 16 of 256 new tokens.*--max_new_tokens 16",
        ),
        ((200, {"choices": [{"text": "a", "finish_reason": "length", "token_ids": [9] * 255}]}), "at 255 of 256"),
        ((200, {"choices": [make_choice("ĠtheĠmillĊ")]}), "raw Ġ and Ċ"),
        ((200, b"<html>"), "OpenAI's format"),
    ],
)
def test_persistent_error_leaves_resumable_job(server, tmp_path, reply, message):
    server.inject_fault = lambda body, attempt: reply if len(body["prompt"]) == 2 else None
    with pytest.raises(PropMeError, match=message):
        server.generate()
    assert not (tmp_path / "out.json").exists()
    server.inject_fault, server.requests = lambda body, attempt: None, []
    resumed = server.generate()
    assert len(server.requests) == 1
    assert resumed == server.generate()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--server", "llama.cpp", "--num_beams", 2], "only vLLM supports --num_beams"),
        (["--server", "openai", "--repetition_penalty", 2], "no repetition penalty"),
        (["--server", "sglang", "--num_beams", 2], "only vLLM supports --num_beams"),
        (["--server", "sglang", "--repetition_penalty", 2], "excludes the prompt"),
        (["--server", "transformers"], "drops the leading space"),
        (["--max_new_tokens", 400], "context of 400"),
    ],
)
def test_unsupported_decoding_is_rejected(server, flags, message):
    with pytest.raises(PropMeError, match=message):
        server.generate(*flags)
    assert not server.requests


def count_journaled_completions(directory):
    """Count the journaled completions. Each of the mock's starts with its prompt ids, the first of which is 1."""
    return sum(path.read_bytes().count(b'" [1, ') for path in directory.glob("*/journal.jsonl"))


def test_sigint_exits_promptly_and_same_revision_resumes(server, tmp_path):
    expected, release = server.generate(), threading.Event()

    def block_request(body, attempt):
        if len(body["prompt"]) == 2:
            release.wait()

    server.inject_fault = block_request
    files = ["--input_jsonl", tmp_path / "in.jsonl", "--output_file", tmp_path / "out.json"]
    with subprocess.Popen(build_command("generate_vllm", *server.flags, *files)) as process:
        try:
            while process.poll() is None and count_journaled_completions(tmp_path) < 5:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            release.set()
    for flags, request_count in [(["--revision", "other"], 6), ([], 1)]:
        server.requests = []
        assert server.generate(*flags) == expected
        assert len(server.requests) == request_count


def test_timeout_and_connection_errors_give_hints(server):
    server.inject_fault = lambda body, attempt: time.sleep(0.5)
    with pytest.raises(PropMeError, match="raise --request_timeout_s"):
        server.generate("--request_timeout_s", 0.1, "--max_retries", 0)
    with socket.socket() as unlistening_socket, pytest.raises(PropMeError, match="start the server"):
        unlistening_socket.bind(("127.0.0.1", 0))  # Bound by this test, but not listening.
        server.generate("--api_base", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/v1", "--max_retries", 0)


@pytest.mark.parametrize(
    ("reply", "expected_completion"),
    [
        ((400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}), ""),
        ((200, {"choices": [{"text": None, "finish_reason": "content_filter"}]}), ""),
        ((200, {"choices": [{"text": " two and", "finish_reason": "content_filter"}]}), "two and"),
        ((200, {"choices": [{"text": " two and", "finish_reason": "abort"}]}), "two and"),
        ((200, {"choices": [{"text": " two and", "finish_reason": {"type": "stop"}}]}), "two and"),
        ((200, {"choices": [{"text": " two and"}]}), "two and"),
    ],
)
def test_filtered_completion_is_marked_and_job_finishes(server, capsys, reply, expected_completion):
    expected = server.generate()
    expected[2] |= {
        "completion": expected_completion,
        "full_text": f"one {expected_completion}".strip(),
        "filtered": True,
    }
    server.inject_fault = lambda body, attempt: reply if server.has_prompt(body, "one") else None
    assert server.generate("--batch_size", 1) == expected
    assert "1 of 6 completions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("response_bytes", "expected_completion"),
    [
        (rb"half \ud83d of a pair", "half \ufffd of a pair"),
        (rb"cut at the end\ud83d", "cut at the end"),
        (rb"a whole \ud83d\ude00", "a whole \U0001f600"),
        (b"a stray \xe6 byte", "a stray \ufffd byte"),
        ("Ġorġ minn Ċirkewwa".encode(), "Ġorġ minn Ċirkewwa"),
    ],
)
def test_invalid_unicode_is_replaced(server, response_bytes, expected_completion):
    server.inject_fault = lambda body, attempt: (
        200,
        b'{"choices": [{"text": "%s", "finish_reason": "stop"}]}' % response_bytes,
    )
    assert [item["completion"] for item in server.generate(prompts=["one"])] == [expected_completion]


def test_completion_at_requested_limit_or_stop_is_accepted(server):
    for reason, token_count in [("length", 256), ("stop", 16)]:
        reply = {"choices": [{"text": "a", "finish_reason": reason}], "usage": {"completion_tokens": token_count}}
        server.inject_fault = lambda body, attempt, reply=reply: (200, reply)
        assert server.generate(prompts=["one"])[0]["completion"] == "a"


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_connection_ignores_proxy(server, llama, tmp_path, monkeypatch, variable, host):
    with FakeVllmServer(llama, tmp_path) as proxy:
        proxy_clients = []
        proxy.verify_request = lambda request, client: proxy_clients.append(client)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv(variable, proxy.address)
        actual = server.generate("--api_base", f"http://{host}:{server.server_port}/v1", "--max_retries", 0)
    assert (len(actual), proxy_clients) == (6, [])


def test_is_loopback_classifies_hosts():
    """No request is made."""
    assert all(map(is_loopback, ["127.8.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "localhost.", "gpu.localhost"]))
    assert not any(map(is_loopback, ["192.0.2.1", "localhost.example", "127.0.0.1.example", "notlocalhost"]))


@pytest.mark.parametrize("address", ["127.0.0.1:8000/v1", "http://127.0.0.1:port/v1", "http://[::1/v1", "http:///v1"])
def test_malformed_api_base_is_rejected(address):
    assert "--api_base" in get_script_error(
        "generate_vllm", "--model", "m", "--input_jsonl", "none", "--api_base", address
    )
