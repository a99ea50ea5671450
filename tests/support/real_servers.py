"""Real inference servers on free loopback ports, and tiny models in GGUF format."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

needs_llama_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on PATH")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _run_server(command, log_path, port=None):
    """Run a server that takes --host and --port until the block ends. Yields its --api_base."""
    port = port or find_free_port()
    return _run_server_process([*command, "--host", "127.0.0.1", "--port", port], log_path, port, "/health")


def run_transformers_server(model, log_path):
    """Run `transformers serve` with only `model`, on the CPU in float32. Yields its --api_base."""
    flags = ["--device", "cpu", "--dtype", "float32", "--no-continuous-batching"]
    return _run_server([Path(sys.executable).with_name("transformers"), "serve", model, *flags], log_path)


def run_llama_server(gguf_path, log_path, *flags, port=None):
    """Run llama-server on one CPU thread, with a float32 KV cache instead of float16. Yields its --api_base."""
    float32_flags = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = ["llama-server", "--model", gguf_path, "--threads", 1, "--gpu-layers", 0, *float32_flags, *flags]
    return _run_server(command, log_path, port)


@contextlib.contextmanager
def run_ollama(directory):
    """Run Ollama offline, with its state in `directory`. Yields its --api_base and a function that imports a model."""
    port = find_free_port()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",  # `ollama serve` has no update check; only the desktop application has.
        "OLLAMA_CONTEXT_LENGTH": "64",
    }

    def create_model(name, gguf_path, *instructions):
        modelfile = directory / "Modelfile"
        modelfile.write_text("\n".join([f"FROM {gguf_path}", "PARAMETER num_thread 1", *instructions]))
        subprocess.run(["ollama", "create", name, "--file", modelfile], env=environment, check=True, timeout=60)

    with _run_server_process(["ollama", "serve"], directory / "log", port, "/api/version", environment) as api_base:
        yield api_base, create_model


@contextlib.contextmanager
def _run_server_process(command, log_path, port, health_path, environment=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log_path.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, env=environment)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            with contextlib.suppress(OSError):
                opener.open(f"http://127.0.0.1:{port}{health_path}", timeout=5).close()
                break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def save_llama(directory, tokenizer_file, seed=0):
    """Save a Llama with random weights and a tokenizer from corpora.py as a transformers directory."""
    import torch
    import transformers

    if "<s>" in json.loads(tokenizer_file.read_bytes())["model"]["vocab"]:
        special_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    else:
        special_tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), **special_tokens)
    tokenizer.save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        initializer_range=0.3,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


def save_gguf(directory, path):
    """Convert the Llama in `directory` to a float32 GGUF file at `path`."""
    import gguf
    import safetensors.torch

    config = json.loads((directory / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)  # The tokenizers of corpora.py add none.
    _add_vocabulary(writer, json.loads((directory / "tokenizer.json").read_bytes()))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.torch.load_file(directory / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp rotates neighbours.
            halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    _write_gguf(writer)
    return path


def save_gguf_adapter(path, width=32):
    """Save a LoRA adapter with random weights for the models of `save_llama`."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 1.0)
    rng = np.random.default_rng(0)
    writer.add_tensor("blk.0.attn_v.weight.lora_a", rng.standard_normal((2, width), np.float32))
    writer.add_tensor("blk.0.attn_v.weight.lora_b", rng.standard_normal((width, 2), np.float32))
    _write_gguf(writer)
    return path


def _write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, tokenizer):
    from gguf import TokenType

    vocabulary, special_tokens = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    is_sentencepiece = tokenizer["model"].get("byte_fallback")

    def get_token_type(token):
        if is_sentencepiece and token.startswith("<0x"):
            return TokenType.BYTE
        return TokenType.CONTROL if token in special_tokens else TokenType.NORMAL

    writer.add_token_list(tokens)
    writer.add_token_types([get_token_type(token) for token in tokens])
    if is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(rank) for rank in range(len(tokens))])  # Earlier tokens merge first.
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        merges = tokenizer["model"]["merges"]
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
