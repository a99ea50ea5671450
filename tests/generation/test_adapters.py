"""A PEFT adapter as --model must generate what PeftModel does, and never fall back to its base silently."""

import argparse
import json
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from generation_helpers import PYTHIA, SENTENCES, SMOLLM, read_output_config, run_generation, save_tiny_llama
from helpers import ROOT
from quantized_models import PROMPT_SPLITS, compute_expected_losses

from propme.cli.loading import get_weight_cache, load_model
from propme.errors import PropMeError
from propme.generation.local.checkpoint import Checkpoint
from propme.generation.local.model import LocalModel
from propme.hub.model_sources import find_adapter_base, find_tokenizer_source, has_chat_template, read_chat_template
from propme.hub.weights import has_same_weights, identify_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's warnings concern training.
PROMPTS = [*SENTENCES[2:4], "the rain <ticket>"]


@pytest.fixture
def base(llama, tmp_path):
    torch.manual_seed(0)  # For the adapter that a test creates.
    return shutil.copytree(llama, tmp_path / "base")


def save_adapter(base, config=None, new_tokens=(), tied=False):
    """Save an adapter with random weights next to `base`. Return its directory and peft's completions of PROMPTS."""
    directory = base.parent / "runs" / "adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if tied:
        model.config.tie_word_embeddings = True
        model = transformers.AutoModelForCausalLM.from_config(model.config)
        model.save_pretrained(base)
    if new_tokens:
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save_pretrained(directory)
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    model = peft.get_peft_model(model, config or create_lora_config()).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in PROMPTS]
    rows = [model.generate(input_ids=ids, max_new_tokens=5)[0, ids.shape[1] :] for ids in prompts]
    return directory, [tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]


def create_lora_config(target_modules=("q_proj", "v_proj"), **options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(target_modules), **options)


def generate_completions(model, directory):
    items = run_generation("generate", directory, "--model", model, "--max_new_tokens", 5, prompts=PROMPTS)
    return [item["completion"] for item in items]


def update_adapter_config(adapter, **values):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"config": create_lora_config(use_dora=True)},
        {"config": peft.IA3Config(task_type="CAUSAL_LM")},
        {"new_tokens": ["<ticket>"]},
        {"new_tokens": ["<ticket>"], "config": create_lora_config(modules_to_save=["embed_tokens", "lm_head"])},
        {"new_tokens": ["<ticket>"], "config": create_lora_config(["embed_tokens", "lm_head"])},
        {"new_tokens": ["<ticket>"], "config": create_lora_config(trainable_token_indices=[5, 140]), "tied": True},
        {"config": create_lora_config(["lm_head"]), "tied": True},
        {"config": create_lora_config(modules_to_save=["lm_head"]), "tied": True},
    ],
)
def test_adapter_completions_match_peft(base, tmp_path, options):
    adapter, expected = save_adapter(base, **options)
    assert generate_completions(base, tmp_path) != generate_completions(adapter, tmp_path) == expected


def test_adapter_logits_match_peft_in_bfloat16(base):
    adapter, _ = save_adapter(base)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    ids = torch.tensor([[1, 20, 30]])
    actual_logits = LocalModel(str(adapter), dtype="bfloat16").model(ids).logits
    assert torch.equal(actual_logits, peft.PeftModel.from_pretrained(reference_model, adapter)(ids).logits)


@pytest.mark.parametrize(
    ("config", "expected_loads"), [(None, 1), (create_lora_config(modules_to_save=["lm_head"]), 2)]
)
def test_adapter_and_base_share_one_load(base, config, expected_loads):
    adapter, _ = save_adapter(base, config)
    plain_base = transformers.AutoModelForCausalLM.from_pretrained(base)
    base_losses = compute_expected_losses(plain_base)
    adapter_losses = compute_expected_losses(peft.PeftModel.from_pretrained(plain_base, adapter))
    args = argparse.Namespace(device="cpu", dtype="auto")
    get_weight_cache().clear()
    with mock.patch.object(Checkpoint, "load_base", autospec=True, side_effect=Checkpoint.load_base) as load_base:
        model, reference = (load_model(args, str(name), None) for name in (adapter, base))
        assert model.compute_losses(PROMPT_SPLITS) == adapter_losses
        assert reference.compute_losses(PROMPT_SPLITS) == base_losses
        assert model.compute_losses(PROMPT_SPLITS) == adapter_losses
        assert load_model(args, str(adapter), None).compute_losses(PROMPT_SPLITS) == adapter_losses
        assert load_base.call_count == expected_loads
    save_tiny_llama(base, seed=1)
    assert load_model(args, str(base), None).compute_losses(PROMPT_SPLITS) != base_losses


def test_relative_base_is_resolved_and_identified(base, tmp_path):
    adapter, expected = save_adapter(base)
    update_adapter_config(adapter, base_model_name_or_path="./base")
    assert generate_completions(adapter, tmp_path) == expected
    assert find_adapter_base(str(adapter)) == find_tokenizer_source(str(adapter)) == (str(base), None)
    with pytest.raises(PropMeError, match="would replace a model's file"):
        run_generation("generate", tmp_path, "--model", adapter, "--output_file", base / "config.json")

    weights = read_output_config(tmp_path)["weights"]
    assert has_same_weights(weights, str(adapter)) is True
    save_tiny_llama(base, seed=1)
    assert has_same_weights(weights, str(adapter)) is False
    assert identify_weights(str(adapter)) != weights


def test_hub_base_uses_adapter_config_revision(base):
    adapter, _ = save_adapter(base)
    commit = identify_weights(PYTHIA)
    update_adapter_config(adapter, base_model_name_or_path=PYTHIA, revision=commit)
    assert find_adapter_base(str(adapter)) == (PYTHIA, commit)
    assert identify_weights(str(adapter)).endswith(f"+{commit}")


def test_adapter_loads_from_hub_cache(base, tmp_path, monkeypatch):
    adapter, expected = save_adapter(base)
    repository = tmp_path / "hub" / "models--made-up--adapter"
    shutil.copytree(adapter, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert generate_completions("made-up/adapter", tmp_path) == expected
    assert read_output_config(tmp_path)["weights"] == "a" * 40 + "+" + identify_weights(str(base))
    assert has_chat_template("made-up/adapter") is False
    assert has_chat_template("made-up/absent") is None


@pytest.mark.parametrize(
    ("rename", "config", "message"),
    [
        (lambda key: key.replace("model.layers", "module.layers"), {}, "do not fit"),
        (lambda key: None if "1.self_attn" in key else key, {}, "do not fit"),
        (lambda key: None, {}, "do not fit"),
        (str, {"target_modules": ["q_proj"]}, "do not fit"),
        (str, {"target_modules": ["absent"]}, "do not fit"),
        (str, {"r": 3}, "do not fit"),
        (str, {"modules_to_save": ["lm_head"]}, "cannot load"),
        (str, {"alora_invocation_tokens": [5]}, "acts on the prompt"),
        (str, {"base_model_name_or_path": None}, "names no base model"),
        (str, {"base_model_name_or_path": "/absent/base"}, "correct base_model_name_or_path"),
    ],
)
def test_mismatched_adapter_is_rejected(base, tmp_path, rename, config, message):
    adapter, _ = save_adapter(base)
    weights = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    renamed_weights = {rename(key): tensor.clone() for key, tensor in weights.items() if rename(key)}
    safetensors.torch.save_file(renamed_weights, adapter / "adapter_model.safetensors")
    update_adapter_config(adapter, **config)
    with pytest.raises(PropMeError, match=message):
        generate_completions(adapter, tmp_path)


def test_prompt_tuning_adapter_is_rejected(base, tmp_path):
    adapter, _ = save_adapter(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(PropMeError, match="acts on the prompt"):
        generate_completions(adapter, tmp_path)


def test_adapter_template_falls_back_to_base(base):
    adapter, _ = save_adapter(base, new_tokens=["<ticket>"])
    assert find_tokenizer_source(str(adapter)) == (str(adapter), None)
    assert has_chat_template(str(adapter)) is False
    for directory in (base, adapter):
        (directory / "chat_template.jinja").write_text(directory.name)
        assert read_chat_template(str(adapter)) == directory.name


def test_template_lookup_imports_no_model_library():
    program = (
        "import sys; from propme.hub.model_sources import has_chat_template as has;"
        f"print(has('{SMOLLM}'), has('{PYTHIA}'), {{'torch', 'transformers'}} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT) == "True False set()\n"
