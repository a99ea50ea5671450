"""Tiny quantized checkpoints, a QLoRA training run, and their outputs in plain transformers and peft."""

import json
import random
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from compressed_tensors import quantization as compressed
from compressed_tensors.compressors import ModelCompressor
from generation_helpers import save_tiny_llama

from propme.generation.local.decoding import DecodingRequest, decode_greedily
from propme.generation.local.model import LocalModel
from propme.generation.tokenization.model_tokenizer import PromptSplit

PROMPT_SPLITS = [PromptSplit([1, 20, 30], [40, 50, 60, 70], ""), PromptSplit([1], list(range(10, 60)), "")]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def save_compressed_tensors(directory, scheme_name, model_class=transformers.AutoModelForCausalLM):
    """Quantize the model in `directory` in place with a preset scheme, as llm-compressor does without calibration."""
    model = model_class.from_pretrained(directory)
    scheme = compressed.preset_name_to_scheme(scheme_name, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 16
    config = compressed.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*visual.*"])
    compressed.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.detach().reshape(*layer.weight_scale.shape, -1)
            layer.weight_scale.data = groups.abs().amax(-1) / (7 if scheme.weights.num_bits == 4 else 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)


@torch.no_grad()
def compute_expected_losses(model, tolerance=1e-5):
    losses = []
    for split in PROMPT_SPLITS:
        input_ids = torch.tensor([split.prompt_ids + split.target_ids[:-1]], device=model.device)
        logits = model(input_ids=input_ids).logits[0, -len(split.target_ids) :].float().cpu()
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(split.target_ids), reduction="sum").item())
    return pytest.approx(losses, rel=tolerance)


def compute_unbatched_losses(model):
    """Return the losses of PROMPT_SPLITS one at a time, since LLM.int8 selects its outlier columns over a batch."""
    return [model.compute_losses([split])[0] for split in PROMPT_SPLITS]


def assert_same_greedy_tokens(model, reference_model):
    """Assert that `model` decodes like `reference_model` on rows with a shared prefix and different limits."""
    splits = [
        PromptSplit([1, 5, 6, 7, 8, *tail], [0] * limit, "") for tail, limit in [([20, 30, 31], 2), ([40], 6), ([9], 4)]
    ]
    for split, reply in zip(splits, generate_replies(model, splits), strict=True):
        input_ids = torch.tensor([split.prompt_ids], device=reference_model.device)
        (expected,) = reference_model.generate(
            input_ids=input_ids, max_new_tokens=len(split.target_ids), eos_token_id=None
        )
        assert split.prompt_ids + reply == expected.tolist()


def train_qlora(directory, device, bnb_options):
    """Train an adapter on six records. Save it, its base and its quantized base in subdirectories of `directory`."""
    base = save_tiny_llama(directory / "base")
    config = transformers.BitsAndBytesConfig(**bnb_options)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map=device)
    model.save_pretrained(save_tiny_llama(directory / "quantized"))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()

    rng = random.Random(0)
    records = [PromptSplit([1, *rng.sample(range(3, 150), 4)], rng.sample(range(3, 150), 10), "") for _ in range(6)]
    batch = torch.tensor([split.prompt_ids + split.target_ids for split in records], device=device)
    labels = torch.tensor([[-100] * len(split.prompt_ids) + split.target_ids for split in records], device=device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        model(batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory / "adapter")
    prompts = batch[:, :5]
    outputs = model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=10)
    return SimpleNamespace(directory=directory, records=records, peft_replies=outputs[:, 5:].tolist())


def assert_qlora_reproduces_records(qlora, base_name, device):
    """Assert that the adapter on base `base_name` fits best in 4 bits and reproduces its records as in peft."""
    adapter = shutil.copytree(qlora.directory / "adapter", qlora.directory / f"adapter-of-{base_name}")
    path = adapter / "adapter_config.json"
    base = {"base_model_name_or_path": str(qlora.directory / base_name)}
    path.write_text(json.dumps(json.loads(path.read_text()) | base))
    model = LocalModel(str(adapter), device=device)
    assert select_quantization(model, qlora.records) == "4bit"
    assert generate_replies(model, qlora.records) == qlora.peft_replies == [split.target_ids for split in qlora.records]


def select_quantization(model, records):
    """Load and return the candidate quantization of the LocalModel `model` with the lowest loss on `records`."""
    losses = {}
    for quantization in model.candidate_quantizations:
        model.set_quantization(quantization)
        losses[quantization] = sum(model.compute_losses(records))
    model.set_quantization(min(losses, key=losses.get))
    return model.quantization


def generate_replies(model, records):
    """Return the greedy tokens of the LocalModel `model` for each record, as many as its `target_ids`."""
    requests = [DecodingRequest(split.prompt_ids, len(split.target_ids)) for split in records]
    return decode_greedily(model, requests, lambda index, ids: False)
