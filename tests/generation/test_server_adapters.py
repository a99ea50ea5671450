"""LoRA adapters and prompt log-probabilities on mocks of vLLM and SGLang, and the closing of connections."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing, suppress
from functools import partial

import pytest
from fake_http_server import JsonHandler
from fake_vllm_server import FakeVllmServer, make_choice
from generation_helpers import read_output_config
from helpers import ROOT

from propme.config.generation import BatchingSettings, ChatSettings, DecodingSettings
from propme.errors import PropMeError
from propme.generation.job import GenerationJob
from propme.generation.server.backend import ServerBackend
from propme.generation.server.connection import Connection
from propme.generation.server.launch import build_vllm_arguments
from propme.generation.server.tokenizer import ServerTokenizer
from propme.generation.tokenization.model_tokenizer import PromptSplit

SPLITS = [PromptSplit([10, 20], [30, 40], ""), PromptSplit([50], [60], "")]


class FakeAdapterServer(FakeVllmServer):
    """A token's log-probability is -id for the base model, and -id / 10 with the adapter.

    `map_ids` converts the ids of a prompt to those for which log-probabilities are returned.
    """

    map_ids = list

    def __init__(self, owner, *arguments):
        super().__init__(*arguments)
        self.model_cards = [
            {"id": "base", "owned_by": owner, "root": "base"},
            {"id": "tuned", "owned_by": owner, "root": "example/adapter", "parent": "base"},
        ]

    def handle_post(self, path, body, headers):
        if path == "/tokenize":
            return super().handle_post(path, body, headers)
        if self.model_cards[0]["owned_by"] == "sglang":  # It echoes any model name, and reads what follows a colon.
            has_adapter = (body.get("model", "").partition(":")[2] or body.get("lora_path")) == "tuned"
        else:
            has_adapter = body.get("model") == "tuned"
        scale = 10 if has_adapter else 1
        if path == "/generate":
            logprobs = [[-token_id / scale, token_id, None] for token_id in self.map_ids(body["input_ids"])]
            logprobs[0][0] = None
            return 200, {"meta_info": {"input_token_logprobs": logprobs[body["logprob_start_len"] :]}}
        choice = make_choice(" secret" if has_adapter else " public")
        if "prompt_logprobs" in body:
            logprobs = [{token_id: {"logprob": -token_id / scale}} for token_id in self.map_ids(body["prompt"])[1:]]
            choice["prompt_logprobs"] = [None, *logprobs]
        return 200, {"model": body["model"], "choices": [choice]}


@pytest.fixture(params=["vllm", "sglang"])
def server(request, tmp_path, byte_level_llama):
    with FakeAdapterServer(request.param, byte_level_llama, tmp_path) as server:
        yield server


def compute_losses(server, byte_level_llama, model, splits=SPLITS, **options):
    job = GenerationJob(
        model, None, None, ChatSettings(), DecodingSettings(), BatchingSettings(), server.directory / "out.json"
    )
    with closing(Connection(server.api_base)) as connection:
        return ServerBackend(connection, job, ServerTokenizer(str(byte_level_llama)), **options).compute_losses(splits)


@pytest.mark.parametrize("dialect", ["auto", "openai"])
def test_adapter_is_applied(server, tmp_path, dialect):
    for model, expected in [("base", "public"), ("tuned", "secret")]:
        assert server.generate("--model", model, "--server", dialect, prompts=["one"])[0]["completion"] == expected


@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_sglang_accepts_base_colon_adapter(server, tmp_path):
    assert server.generate("--model", "base:tuned", prompts=["one"])[0]["completion"] == "secret"
    assert read_output_config(tmp_path)["served_model"]["adapters"] == ["example/adapter"]
    with pytest.raises(PropMeError, match="not base:absent"):
        server.generate("--model", "base:absent")


def test_overwritten_adapter_changes_recorded_weights(server, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", "base", r=8)
    server.model_cards[1]["root"] = str(adapter)
    digests = set()
    for content in (b"epoch 1", b"epoch two"):
        (adapter / "adapter_model.safetensors").write_bytes(content)
        server.generate("--model", "tuned", prompts=["one"])
        digests.add(read_output_config(tmp_path)["served_model"]["weights"])
    assert len(digests) == 2


def test_losses_sum_target_tokens_with_adapter(server, byte_level_llama):
    assert compute_losses(server, byte_level_llama, "base") == [70, 60]
    assert compute_losses(server, byte_level_llama, "tuned") == [7, 6]


@pytest.mark.parametrize(
    "map_ids", [lambda ids: [1, *ids], lambda ids: ids[:-1] or ids, lambda ids: [*ids[:-1], ids[-1] + 1]]
)
def test_misaligned_logprobs_give_no_losses(server, byte_level_llama, map_ids):
    server.map_ids = map_ids
    assert compute_losses(server, byte_level_llama, "tuned") is None


def test_server_without_logprobs_gives_no_losses(server, byte_level_llama):
    assert compute_losses(server, byte_level_llama, "base", dialect="openai") is None
    assert compute_losses(server, byte_level_llama, "base", splits=[PromptSplit([], [], "")]) is None
    server.handle_post = partial(FakeVllmServer.handle_post, server)
    assert compute_losses(server, byte_level_llama, "base") is None


@pytest.mark.parametrize("model", ["served", "absent"])
def test_connections_are_closed_after_success_and_error(byte_level_llama, tmp_path, monkeypatch, model):
    handler_threads, connections = [], []

    class RetainedConnection(Connection):
        """It stays referenced, so the garbage collector cannot close its sockets."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            connections.append(self)

    monkeypatch.setattr("propme.generation.server.connection.Connection", RetainedConnection)

    class KeepAliveHandler(JsonHandler):
        protocol_version = "HTTP/1.1"

        def setup(self):
            handler_threads.append(threading.current_thread())
            super().setup()

    with FakeVllmServer(byte_level_llama, tmp_path) as server:
        server.RequestHandlerClass = KeepAliveHandler
        with suppress(PropMeError):
            server.generate("--model", model)
        for thread in handler_threads:
            thread.join(timeout=10)
        assert {thread.is_alive() for thread in handler_threads} == {False}


def save_adapter(directory, base, **config):
    directory.mkdir()
    (directory / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base), **config}))
    return directory


@pytest.mark.parametrize(
    ("config", "expected_rank"), [({"r": 4}, "8"), ({"r": 64}, "64"), ({"r": 8, "rank_pattern": {"q_proj": 96}}, "128")]
)
def test_max_lora_rank_covers_adapter(byte_level_llama, tmp_path, config, expected_rank):
    arguments = build_vllm_arguments(str(save_adapter(tmp_path / "adapter", byte_level_llama, **config)), None)
    assert arguments[arguments.index("--max-lora-rank") + 1] == expected_rank


def test_unsupported_lora_rank_is_an_error(byte_level_llama, tmp_path):
    with pytest.raises(PropMeError, match="LoRA rank 1024"):
        build_vllm_arguments(str(save_adapter(tmp_path / "adapter", byte_level_llama, r=1024)), None)


def test_vllm_arguments_include_model_revision(byte_level_llama):
    model = str(byte_level_llama)
    assert build_vllm_arguments(model, "v2") == [model, "--generation-config", "vllm", "--revision", "v2"]


def test_run_on_server_serves_base_with_adapter(byte_level_llama, tmp_path):
    """The `vllm` on PATH records its arguments and exits."""
    adapter = save_adapter(tmp_path / "my adapter, v=2", byte_level_llama, r=32)
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > arguments\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "corpus.jsonl").write_text('{"text": "The ferry left."}\n')
    (tmp_path / "study.toml").write_text(
        'settings = ["unconditional"]\n[corpora.mine]\ndata = "corpus.jsonl"\nindex = "index"\n[models.any]\n'
    )
    script = ROOT / "memorization_experiment/run_on_server.sh"
    command = ["bash", script, "study.toml", "--tokenizer-model", byte_level_llama, "--model", adapter]
    overrides = {"PYTHON": sys.executable, "PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | overrides, capture_output=True, text=True)
    assert "the server stopped before it was ready" in result.stderr
    assert (tmp_path / "arguments").read_text().splitlines()[:9] == [
        *["serve", str(byte_level_llama), "--generation-config", "vllm", "--enable-lora", "--max-lora-rank", "32"],
        *["--lora-modules", json.dumps({"name": str(adapter), "path": str(adapter)})],
    ]
