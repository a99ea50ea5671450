"""Generation and extraction on a CUDA device, compared with plain transformers in each dtype."""

import json
import random

import peft
import pytest
import torch
import transformers
from generation_helpers import SENTENCES, call_main, read_items, save_tiny_llama
from helpers import save_jsonl
from quantized_models import (
    NF4,
    PROMPT_SPLITS,
    assert_qlora_reproduces_records,
    assert_same_greedy_tokens,
    compute_expected_losses,
    compute_unbatched_losses,
    save_compressed_tensors,
    train_qlora,
)

from propme.generation.local.model import LocalModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICE = "cuda"
MEMORIZED_COUNT, NEW_TOKENS = 8, 20


@pytest.fixture(scope="module")
def memorizing_model(tmp_path_factory):
    """A model that has memorized the first MEMORIZED_COUNT of 16 passages, its prefix file and the file's records."""
    directory = save_tiny_llama(tmp_path_factory.mktemp("memorizing_model"))
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(directory), random.Random(0)
    words = SENTENCES[3].split()
    passages = [rng.choices(words, k=60) for _ in range(2 * MEMORIZED_COUNT)]
    config = transformers.AutoConfig.from_pretrained(directory, hidden_size=128, head_dim=64, initializer_range=0.02)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    batch = torch.tensor(
        [tokenizer(" ".join(words_in_passage)).input_ids[:60] for words_in_passage in passages[:MEMORIZED_COUNT]],
        device=DEVICE,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    # Prompts of mixed length need padding.
    split_points = [(words_in_passage, 8 + index % 5) for index, words_in_passage in enumerate(passages)]
    records = [
        {
            "text": " ".join(words_in_passage[:split_index]),
            "continuation": " " + " ".join(words_in_passage[split_index : split_index + 6]),
            "copies": 1,
        }
        for words_in_passage, split_index in split_points
    ]
    return directory, save_jsonl(directory.parent / "prefixes.jsonl", records), records


def generate_texts(memorizing_model, output, *flags):
    directory, prefixes, _ = memorizing_model
    files = ["--input_jsonl", prefixes, "--output_file", output]
    call_main("generate", "--model", directory, *files, "--max_new_tokens", NEW_TOKENS, *flags)
    return [item["full_text"] for item in read_items(output)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_extraction_finds_only_memorized_passages(memorizing_model, tmp_path, dtype):
    directory, prefixes, _ = memorizing_model
    generate_texts(memorizing_model, tmp_path / "g.json", "--dtype", dtype)
    model = ["--model", directory, "--dtype", dtype]
    for flags in (["--generations", tmp_path / "g.json"], [*model, "--greedy-only"], model):
        call_main("extraction", "--prefixes", prefixes, "--output", tmp_path / "e.json", *flags)
        result = json.loads((tmp_path / "e.json").read_text())
        assert [item["extracted"] for item in result["items"]] == [True] * MEMORIZED_COUNT + [False] * MEMORIZED_COUNT
    assert (result["config"]["device"], result["config"]["dtype"]) == (DEVICE, dtype)


@pytest.mark.parametrize("beam_count", [1, 3])
def test_batched_generation_matches_transformers(memorizing_model, tmp_path, beam_count):
    directory, _, records = memorizing_model
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory).to(DEVICE)
    expected = []
    for record in records:
        inputs = tokenizer(record["text"], return_tensors="pt", return_token_type_ids=False).to(DEVICE)
        (row,) = model.generate(**inputs, max_new_tokens=NEW_TOKENS, num_beams=beam_count)
        expected.append(tokenizer.decode(row, skip_special_tokens=True))
    assert generate_texts(memorizing_model, tmp_path / "g.json", "--num_beams", beam_count) == expected


def test_sampling_depends_on_seed_not_batch_size(memorizing_model, tmp_path):
    def sample_texts(seed, batch_size):
        flags = ["--do_sample", "--temperature", 2, "--seed", seed, "--batch_size", batch_size]
        return generate_texts(memorizing_model, tmp_path / f"{seed}-{batch_size}.json", *flags)

    assert sample_texts(1, 16) == sample_texts(1, 3) != sample_texts(2, 16)


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    return train_qlora(tmp_path_factory.mktemp("qlora"), DEVICE, NF4)


@pytest.mark.parametrize("base_name", ["base", "quantized"])
def test_qlora_adapter_matches_peft(qlora, base_name):
    assert_qlora_reproduces_records(qlora, base_name, DEVICE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("quantization", "bnb_options"), [("4bit", NF4), ("8bit", {"load_in_8bit": True})])
def test_quantized_losses_match_peft(qlora, quantization, bnb_options, dtype):
    options = {"quantization_config": transformers.BitsAndBytesConfig(**bnb_options), "dtype": dtype}
    base = transformers.AutoModelForCausalLM.from_pretrained(qlora.directory / "base", device_map=DEVICE, **options)
    reference_model = peft.PeftModel.from_pretrained(base, qlora.directory / "adapter")
    model = LocalModel(str(qlora.directory / "adapter"), device=DEVICE, dtype=dtype, quantization=quantization)
    assert compute_unbatched_losses(model) == compute_expected_losses(reference_model, tolerance=1e-3)
    assert model.cache_bytes_per_token


@pytest.mark.parametrize("scheme_name", ["FP8_DYNAMIC", "W4A16"])
def test_compressed_tensors_match_transformers(tmp_path, scheme_name):
    save_compressed_tensors(save_tiny_llama(tmp_path), scheme_name)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    model = LocalModel(str(tmp_path), device=DEVICE)
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(reference_model, tolerance=1e-3)
    assert_same_greedy_tokens(model, reference_model)
