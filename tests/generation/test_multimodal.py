"""Multimodal checkpoints and their adapters, compared with the class that each was trained in."""

import json

import peft
import pytest
import transformers
from generation_helpers import save_tiny_llama
from quantized_models import PROMPT_SPLITS, assert_same_greedy_tokens, compute_expected_losses, save_compressed_tensors
from trl.trainer.utils import create_model_from_path

from propme.generation.local.model import LocalModel
from propme.hub.model_sources import read_chat_template

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TEXT = SIZES | {"vocab_size": 150, "num_key_value_heads": 2, "initializer_range": 0.3}
QWEN_TEXT = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
CONFIGS = {
    "qwen3_5": {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION},
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": SIZES | {"model_type": "pixtral", "image_size": 32},
        "image_token_index": 149,
    },
}


def save_multimodal_model(directory, model_type):
    save_tiny_llama(directory)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    return str(directory)


def assert_same_outputs(name, reference_model):
    model = LocalModel(str(name), device="cpu")
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(reference_model)
    assert model.batching_mode == "padded"
    assert_same_greedy_tokens(model, reference_model)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_multimodal_model_matches_transformers(tmp_path, model_type):
    base = save_multimodal_model(tmp_path, model_type)
    assert_same_outputs(base, transformers.AutoModelForImageTextToText.from_pretrained(base))


@pytest.mark.parametrize(
    ("model_type", "load_base"),
    [
        ("qwen3_5", create_model_from_path),
        ("qwen3_5", transformers.AutoModelForCausalLM.from_pretrained),
        ("mistral3", create_model_from_path),
    ],
)
def test_multimodal_adapter_matches_peft(tmp_path, model_type, load_base):
    base = save_multimodal_model(tmp_path / "base", model_type)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    reference_model = peft.get_peft_model(load_base(base), config).eval()
    reference_model.save_pretrained(tmp_path / "adapter")
    assert_same_outputs(tmp_path / "adapter", reference_model)


def test_chat_template_is_read_from_processor_file(tmp_path):
    (save_tiny_llama(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert read_chat_template(str(tmp_path)) == "{{ messages }}"


def test_quantized_multimodal_model_matches_transformers(tmp_path):
    base = save_multimodal_model(tmp_path, "qwen3_5")
    save_compressed_tensors(base, "W4A16", transformers.AutoModelForImageTextToText)
    assert_same_outputs(base, transformers.AutoModelForImageTextToText.from_pretrained(base))
