"""With RoPE frequencies that depend on the input's length, a batch must equal one plain forward pass per token."""

import random

import pytest
import torch
import transformers
from generation_helpers import SENTENCES, call_main, read_items, save_tiny_llama
from helpers import save_jsonl

from propme.generation.local.decoding import DecodingRequest, decode_greedily
from propme.generation.local.model import LocalModel
from propme.generation.local.scoring import SamplingDistribution, ScoringInput, score_continuations

SWITCH_LENGTH, NEW_TOKEN_COUNT, CONTEXT = 16, 6, 64
SIZES = {"vocab_size": 150, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
OPTIONS = SIZES | {"num_attention_heads": 2, "initializer_range": 0.3, "max_position_embeddings": CONTEXT}
TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SWITCH = {"original_max_position_embeddings": SWITCH_LENGTH}
LONGROPE = SWITCH | {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
VARIANTS = {
    "phi3": ("phi3", SWITCH | {"rope_parameters": LONGROPE}),
    "phi3-sliding-window": ("phi3", SWITCH | {"rope_parameters": LONGROPE, "sliding_window": 128}),
    "llama-longrope": ("llama", {"rope_parameters": LONGROPE}),  # Unlike Phi-3, it never recomputes its own cache.
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def directory(request, tmp_path_factory):
    directory = save_tiny_llama(tmp_path_factory.mktemp(request.param))
    model_type, rope_options = VARIANTS[request.param]
    config = transformers.AutoConfig.for_model(model_type, **OPTIONS, **TOKEN_IDS, **rope_options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


@torch.no_grad()
def decode_reference(reference_model, prompt):
    """Return the greedy tokens after `prompt`, and their summed log-probability."""
    output_ids, log_probability = [], 0.0
    for _ in range(NEW_TOKEN_COUNT):
        best = (
            reference_model(torch.tensor([prompt + output_ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        )
        output_ids.append(best.indices.item())
        log_probability += best.values.item()
    return output_ids, log_probability


def test_batched_decoding_and_scoring_equal_unbatched(directory):
    model = LocalModel(str(directory), device="cpu")
    assert model.batching_mode == "padded"
    rng = random.Random(0)
    lengths = [6, 9, 10, 11, 12, 12, 15, 16, 17, 20, 30, CONTEXT - NEW_TOKEN_COUNT]
    prompts = [[1, 5, 6, 7, 8, *rng.choices(range(3, 150), k=length - 5)] for length in lengths]
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    expected_ids, expected_log_probabilities = zip(
        *(decode_reference(reference_model, prompt) for prompt in prompts), strict=True
    )

    requests = [DecodingRequest(prompt, NEW_TOKEN_COUNT) for prompt in prompts]
    assert decode_greedily(model, requests, lambda index, ids: False) == list(expected_ids)

    scores = score_continuations(model, list(map(ScoringInput, prompts, expected_ids)), SamplingDistribution())
    assert all(result.is_greedy for result in scores)
    assert [result.log_probability for result in scores] == pytest.approx(expected_log_probabilities, rel=1e-4)


@pytest.mark.parametrize("beam_count", [1, 2])
def test_batched_generation_equals_unbatched(directory, tmp_path, beam_count):
    words = SENTENCES[3].split()
    prompts = save_jsonl(tmp_path / "prompts.jsonl", [{"text": " ".join(words[:count])} for count in range(2, 21, 2)])
    texts = []
    for batch_size in (1, 16):
        output = tmp_path / f"{batch_size}.json"
        flags = ["--max_new_tokens", NEW_TOKEN_COUNT, "--num_beams", beam_count, "--batch_size", batch_size]
        call_main("generate", "--model", directory, "--input_jsonl", prompts, "--output_file", output, *flags)
        texts.append([item["full_text"] for item in read_items(output)])
    assert texts[0] == texts[1]
