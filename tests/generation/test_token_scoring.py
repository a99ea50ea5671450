"""Scores of whole token sequences, compared with plain transformers on one sequence at a time."""

import random

import pytest
import torch
import transformers
from generation_helpers import save_tiny_llama
from record_samples import compute_expected_scores

from propme.errors import PropMeError
from propme.generation.backend import TokenSequence
from propme.generation.local.model import LocalModel
from propme.generation.token_scoring import iter_windows, score_sequences

VOCABULARY_SIZE = 150
DECODER = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = DECODER | {"num_attention_heads": 2, "num_key_value_heads": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
ARCHITECTURES = {
    "llama": ATTENTION,
    "gpt2": ATTENTION,
    "gemma2": ATTENTION | {"head_dim": 16, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "cohere": ATTENTION | {"logit_scale": 0.25},
    "granite": ATTENTION | {"logits_scaling": 4.0},
    "opt": ATTENTION | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.3},
    "phi3": ATTENTION | {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE},
    "mamba": DECODER,
    "rwkv": DECODER,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def load_models(directory, architecture, device="cpu", **options):
    """Return a tiny model with random weights, as a LocalModel and as a plain transformers model."""
    save_tiny_llama(directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | options)
    plain_model = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain_model.save_pretrained(directory)
    return LocalModel(str(directory), device=device), plain_model


def make_ids(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY_SIZE), k=length)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_equal_plain_transformers(tmp_path, architecture, device):
    model, plain_model = load_models(tmp_path, architecture, device)
    sequences = [TokenSequence(make_ids(length, length)) for length in (18, 1, 23, 2, 19, 22, 40)]
    sequences.append(TokenSequence(make_ids(17), scored_from=12))
    greedy_ids = plain_model.generate(torch.tensor([make_ids(5)]), max_new_tokens=4, min_new_tokens=4, do_sample=False)
    sequences.append(TokenSequence(greedy_ids[0].tolist()))
    all_scores = score_sequences(model, sequences)
    for (ids, scored_from), scores in zip(sequences, all_scores, strict=True):
        log_probs, is_top = compute_expected_scores(plain_model, ids)
        assert scores.log_probs.tolist() == pytest.approx(log_probs[scored_from - 1 :], abs=2e-4)
        assert scores.is_top.tolist() == is_top[scored_from - 1 :]
    assert all_scores[-1].is_top[4:].any()


def test_logits_of_long_sequence_are_computed_in_chunks(tmp_path):
    model, plain_model = load_models(tmp_path, "gemma2", vocab_size=1 << 15, hidden_size=8)
    position_counts, ids = [], make_ids(700)
    head = model.model.get_output_embeddings()
    head.register_forward_hook(lambda module, inputs, logits: position_counts.append(logits.shape[:-1].numel()))
    (scores,) = score_sequences(model, [TokenSequence(ids)])
    assert scores.log_probs.tolist() == pytest.approx(compute_expected_scores(plain_model, ids)[0], abs=2e-4)
    assert max(position_counts) < 699


@pytest.mark.parametrize("max_length", [3, 4, 9, 16])
def test_windows_score_each_token_once_with_context(max_length):
    for length in range(1, 50):
        for scored_from in (1, 5, 20):
            windows = list(iter_windows(TokenSequence(list(range(length)), scored_from), max_length))
            assert [token for ids, start in windows for token in ids[start:]] == list(range(scored_from, length))
            for ids, start in windows:
                assert ids[0] == 0 and start < len(ids) <= max_length
                assert ids[1:] == list(range(ids[1], ids[-1] + 1))
                assert start == ids[start] or start > max_length // 2


def test_sequence_beyond_context_is_scored_whole(tmp_path):
    model, plain_model = load_models(tmp_path, "gpt2", n_positions=17)
    ids = make_ids(30)
    expected = compute_expected_scores(plain_model, ids[:16])[0]
    for start in (16, 23):  # The first token, 8 tokens of context, and 7 new tokens.
        expected += compute_expected_scores(plain_model, ids[:1] + ids[start - 8 : start + 7])[0][-7:]
    assert score_sequences(model, [TokenSequence(ids)])[0].log_probs.tolist() == pytest.approx(expected, abs=2e-4)


def test_overflow_is_an_error(tmp_path):
    model, _ = load_models(tmp_path, "llama")
    model.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(PropMeError, match="logits are not finite"):
        score_sequences(model, [TokenSequence(make_ids(5))])
