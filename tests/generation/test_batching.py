"""Continuous batching: the tokens that it computes, its memory, and models that exceed the memory."""

import random
from pathlib import Path

import peft
import pytest
import torch
import transformers
from generation_helpers import save_tiny_llama
from quantized_models import PROMPT_SPLITS, assert_same_greedy_tokens, compute_expected_losses

from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.generation.local import batching, decoding, memory
from propme.generation.local.decoding import DecodingRequest, decode_greedily, decode_requests
from propme.generation.local.model import LocalModel
from propme.generation.local.scoring import SamplingDistribution, ScoringInput, score_continuations
from propme.index.memory_map import read_proc_status_bytes

SIZES = {"vocab_size": 150, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3}
PACKED_AND_PADDED = ["llama", "gemma2"]


def save_model(directory, model_type, **sizes):
    save_tiny_llama(directory)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


def decode_all(model, requests, batch_size=None, should_stop=lambda index, ids: False, **settings):
    batches = list(decode_requests(model, requests, DecodingSettings(**settings), should_stop, batch_size))
    outputs = sorted(item for batch in batches for item in batch.items())
    assert [index for index, _ in outputs] == list(range(len(requests)))
    return [ids for _, ids in outputs]


def on_each_pass(model, callback):
    """Call `callback` with the number of input tokens of each later forward pass, after the model's probes."""
    assert model.cache_bytes_per_token or model.batching_mode
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: callback(inputs[0].numel()))


@pytest.fixture
def counted_model(llama):
    """A model, and the list that receives the token count of each of its forward passes."""
    model, token_counts = LocalModel(str(llama), device="cpu"), []
    on_each_pass(model, token_counts.append)
    return model, token_counts


@pytest.mark.parametrize("seed", range(8))
def test_schedule_never_changes_output(llama, monkeypatch, seed):
    rng = random.Random(seed)
    plain_model, requests, expected = transformers.AutoModelForCausalLM.from_pretrained(llama), [], []
    stop_lengths = [rng.randint(1, 12) for _ in range(14)]
    for stop_length in stop_lengths:
        # Two token ids give many nested prefixes and duplicates.
        prompt, limit, output_ids = rng.choices([5, 6], [4, 1], k=rng.choice([1, 3, 6, 9, 30])), rng.randint(1, 9), []
        for _ in range(limit):
            output_ids.append(int(plain_model(torch.tensor([prompt + output_ids])).logits[0, -1].argmax()))
        draft = [*output_ids[: rng.randint(0, limit)], rng.choice([7, 999])] if rng.random() < 0.3 else []
        requests.append(DecodingRequest(prompt, limit, draft))
        expected.append(output_ids[:stop_length])
    limits = batching._CPU_LIMITS._replace(pass_tokens=rng.choice([16, 64]), pass_logits=rng.choice([1, 5, 64]))
    monkeypatch.setattr(batching, "_CPU_LIMITS", limits)
    monkeypatch.setattr(decoding._Decoder, "passes_per_read", [1, 3][seed % 2])  # Above 1, as on an accelerator.
    model, batch_size = LocalModel(str(llama), device="cpu"), rng.choice([2, 5, None])
    assert decode_all(model, requests, batch_size, lambda index, ids: len(ids) == stop_lengths[index]) == expected


def test_finished_rows_are_replaced_at_once(counted_model):
    model, token_counts = counted_model
    requests = [DecodingRequest([10 + index], 9) for index in range(4)]
    decode_all(model, requests, 2, lambda index, ids: index > 0 and len(ids) == 3)
    assert token_counts == [2] * 9


def test_samples_share_their_prefill(counted_model):
    model, token_counts = counted_model
    requests = [DecodingRequest(list(range(10, 60)), 4, seed=seed) for seed in range(12)]
    outputs = decode_all(model, requests, 5, do_sample=True)
    assert sum(token_counts) == 49 + 12 * 4
    assert outputs == [decode_all(model, [request], do_sample=True)[0] for request in requests]


def test_correct_draft_takes_one_pass(counted_model):
    model, token_counts = counted_model
    expected = decode_all(model, [DecodingRequest([1, 5], 40)])
    token_counts.clear()
    assert decode_all(model, [DecodingRequest([1, 5], 40, expected[0])]) == expected
    assert token_counts == [41]


@pytest.mark.parametrize("model_type", PACKED_AND_PADDED)
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_batch_halves_until_it_fits(tmp_path, model_type, error):
    model, max_tokens = LocalModel(save_model(tmp_path, model_type), device="cpu"), [10**6]
    # The rows that fail come last, after others have finished.
    requests = [
        DecodingRequest([10 + index] * length, 40 // length, seed=index) for index, length in enumerate([1, 10] * 6)
    ]
    expected = decode_all(model, requests, do_sample=True)

    def fail_above_limit(token_count):
        if token_count > max_tokens[0]:
            raise error

    on_each_pass(model, fail_above_limit)
    max_tokens[0] = 16
    assert decode_all(model, requests, do_sample=True) == expected
    max_tokens[0] = 0
    with pytest.raises(PropMeError, match="out of memory with a batch of one"):
        decode_all(model, requests)


def limit_memory(monkeypatch, free_bytes):
    """Simulate a cgroup that leaves `free_bytes`, and return its limit."""
    limit = read_proc_status_bytes("VmRSS") + free_bytes
    monkeypatch.setattr(memory, "iter_memory_limits", lambda: [limit])
    return limit


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="the peak memory cannot be reset")
@pytest.mark.parametrize("model_type", PACKED_AND_PADDED)
def test_automatic_batch_stays_within_cgroup_limit(tmp_path, monkeypatch, model_type):
    """Exceeding a cgroup's limit kills the process, so no exception could halve the batch."""
    model = LocalModel(
        save_model(tmp_path, model_type, num_attention_heads=4, num_key_value_heads=4, head_dim=512), "cpu"
    )
    prompts = [random.Random(seed).choices(range(3, 150), k=60) for seed in range(64)]
    assert model.cache_bytes_per_token or model.batching_mode

    def measure_peak_bytes():
        Path("/proc/self/clear_refs").write_text("5")
        outputs = decode_greedily(model, [DecodingRequest(prompt, 2) for prompt in prompts], lambda index, ids: False)
        scores = score_continuations(model, list(map(ScoringInput, prompts, outputs)), SamplingDistribution())
        assert all(score.is_greedy for score in scores)
        return read_proc_status_bytes("VmHWM")

    with monkeypatch.context() as patch:
        limit = limit_memory(patch, 60 << 20)
        assert measure_peak_bytes() < limit
    assert measure_peak_bytes() > limit


@pytest.fixture
def oversized_model(tmp_path, monkeypatch):
    """The directory of a model whose weights exceed the free memory."""
    directory = save_model(tmp_path / "base", "llama", num_hidden_layers=6)
    weight_bytes = Path(directory, "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "get_free_memory", lambda device: weight_bytes * 2 // 3)
    return directory


@pytest.mark.parametrize("has_adapter", [False, True])
def test_model_loads_across_cpu_and_disk(oversized_model, tmp_path, has_adapter):
    plain_model, name = transformers.AutoModelForCausalLM.from_pretrained(oversized_model), oversized_model
    if has_adapter:
        plain_model = peft.get_peft_model(plain_model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        plain_model.save_pretrained(name := str(tmp_path / "adapter"))
    model = LocalModel(name, device="cpu")
    assert {weight.device.type for weight in model.model.parameters()} == {"cpu", "meta"}
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(plain_model)
    assert_same_greedy_tokens(model, plain_model)
    assert model.cache_bytes_per_token


def test_offloaded_base_rejects_adapter_that_reads_it(oversized_model, tmp_path):
    plain_model = transformers.AutoModelForCausalLM.from_pretrained(oversized_model)
    peft.get_peft_model(plain_model, peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(PropMeError, match=r"only a plain LoRA .* does not fit in the free memory"):
        LocalModel(str(tmp_path / "adapter"), device="cpu").compute_losses(PROMPT_SPLITS)
