"""Batched scoring and decoding, compared with a reference implementation: plain transformers, one token at a time."""

import random

import pytest
import torch
import transformers
from generation_helpers import save_tiny_llama

from propme.generation.local.decoding import DecodingRequest, decode_greedily
from propme.generation.local.model import LocalModel
from propme.generation.local.scoring import (
    SamplingDistribution,
    ScoringInput,
    compute_log_probabilities,
    score_continuations,
)

TOKEN_OPTIONS = {"vocab_size": 150, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = TOKEN_OPTIONS | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = DECODER | {"num_attention_heads": 2, "num_key_value_heads": 2}
BART = TOKEN_OPTIONS | {"d_model": 32, "init_std": 0.3, "encoder_layers": 2, "decoder_layers": 2}
ARCHITECTURES = {
    "llama": ATTENTION,
    "gpt2": ATTENTION | {"n_positions": 32},  # Learned position embeddings, so it cannot exceed its context.
    "gpt_neo": ATTENTION | {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 4},
    "bloom": ATTENTION,  # It takes no position ids.
    "mistral": ATTENTION | {"sliding_window": 4, "num_key_value_heads": 1},
    "mamba": DECODER,
    "rwkv": DECODER,  # It mixes state between the rows of a batch.
    "bart": BART,  # As a standalone decoder, it counts padding in position ids.
    "t5": TOKEN_OPTIONS | {"d_model": 32, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def models(request, tmp_path_factory):
    """A tiny model with random weights, as a LocalModel and as a plain transformers model."""
    directory = save_tiny_llama(tmp_path_factory.mktemp(request.param))
    config = transformers.AutoConfig.for_model(request.param, **ARCHITECTURES[request.param])
    auto_class = transformers.AutoModelForSeq2SeqLM if request.param == "t5" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(directory)
    return LocalModel(str(directory), device="cpu"), auto_class.from_pretrained(directory).eval()


@torch.inference_mode()
def compute_next_logits(reference_model, prompt, output_ids):
    if reference_model.config.is_encoder_decoder:
        return reference_model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *output_ids]])).logits[0, -1]
    return reference_model(torch.tensor([prompt + output_ids]), use_cache=False).logits[0, -1]


def compute_reference_probabilities(logits, sampling):
    scores = logits[None].double() / sampling.temperature
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0].tolist()


@pytest.mark.parametrize(
    "sampling", [SamplingDistribution(), SamplingDistribution(0.7, 0.9), SamplingDistribution(1.5, 0.95, 20)]
)
def test_scores_match_reference_implementation(models, sampling):
    model, reference_model = models
    rng = random.Random(0)
    passages, expected_greedy, expected_probabilities = [], [], []
    for _ in range(10):
        prompt = rng.choices(range(3, 150), k=rng.choice([1, 5, 5, 22]))
        target_ids, is_greedy, q = [], True, 1.0
        divergence_index = rng.randrange(12)
        for position in range(rng.randint(1, 9 if len(prompt) > 5 else 18)):
            logits = compute_next_logits(reference_model, prompt, target_ids)
            rank = rng.choice([1, 140]) if position == divergence_index else 0
            target_ids.append(int(logits.argsort(descending=True)[rank]))
            is_greedy = is_greedy and rank == 0
            q *= compute_reference_probabilities(logits, sampling)[target_ids[-1]]
        passages.append(ScoringInput(prompt, target_ids))
        expected_greedy.append(is_greedy)
        expected_probabilities.append(q)
    assert set(expected_greedy) == {True, False}

    scores = score_continuations(model, passages, sampling, batch_size=6)
    assert [result.is_greedy for result in scores] == expected_greedy
    assert [result.q for result in scores] == pytest.approx(expected_probabilities, rel=1e-3, abs=0)


def test_greedy_decoding_matches_reference_and_stops(models):
    model, reference_model = models
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 150), k=rng.choice([1, 5, 5, 22])) for _ in range(10)]
    limits = [9 if len(prompt) > 5 else 18 for prompt in prompts]
    stop_lengths = [rng.randint(1, 20) for _ in prompts]
    expected = [[] for _ in prompts]
    for prompt, output_ids, count in zip(prompts, expected, map(min, limits, stop_lengths), strict=True):
        for _ in range(count):
            output_ids.append(int(compute_next_logits(reference_model, prompt, output_ids).argmax()))
    # Each draft is correct up to a random position.
    drafts = [[*output_ids[: rng.randint(0, 18)], 7, 7, 7] for output_ids in expected]
    # No end token may stop a row.
    model.model.generation_config.eos_token_id = [output_ids[0] for output_ids in expected]
    for requests in (map(DecodingRequest, prompts, limits), map(DecodingRequest, prompts, limits, drafts)):
        actual = decode_greedily(
            model, list(requests), lambda index, ids: len(ids) == stop_lengths[index], batch_size=6
        )
        assert actual == expected


def test_only_compatible_architectures_are_packed(models):
    model, _ = models
    assert bool(model.cache_bytes_per_token) == (
        model.model.config.model_type in ("llama", "gpt2", "gpt_neo", "mistral")
    )


def test_scoring_stops_at_zero_probability(llama):
    model, input_token_counts = LocalModel(str(llama)), []
    passage = ScoringInput([1, 5, 6], list(range(10, 110)))
    assert model.cache_bytes_per_token
    model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: input_token_counts.append(ids[0].numel())
    )
    assert score_continuations(model, [passage], SamplingDistribution(top_k=1))[0].q == 0
    assert sum(input_token_counts) == 4
    input_token_counts.clear()
    assert score_continuations(model, [passage], SamplingDistribution())[0].log_probability > -1000
    assert sum(input_token_counts) == 102  # Each token is processed once.


@pytest.mark.parametrize("seed", range(12))
def test_token_probability_matches_transformers(seed):
    rng = random.Random(seed)
    logits = torch.tensor([rng.gauss(0, 2) for _ in range(rng.choice([2, 9, 200]))])
    sampling = SamplingDistribution(
        rng.choice([0.3, 0.7, 2.0]), rng.choice([0.01, 0.5, 0.95, 1.0]), rng.choice([0, 1, 5, 50])
    )
    log_probabilities = compute_log_probabilities(logits.repeat(len(logits), 1), torch.arange(len(logits)), sampling)
    assert log_probabilities.exp().tolist() == pytest.approx(
        compute_reference_probabilities(logits, sampling), rel=1e-4
    )


@pytest.mark.parametrize("sampling", [SamplingDistribution(top_k=2), SamplingDistribution(top_p=0.6)])
def test_log_probability_includes_tied_tokens(sampling):
    logits = torch.tensor([[0.5, 0.2, 0.2, 0.1]]).log()
    log_probabilities = compute_log_probabilities(logits.repeat(4, 1), torch.arange(4), sampling)
    assert log_probabilities.exp().tolist() == pytest.approx([5 / 9, 2 / 9, 2 / 9, 0])
