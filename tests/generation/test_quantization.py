"""Quantized checkpoints and QLoRA adapters, compared with plain transformers and peft."""

import json
import shutil
import weakref

import peft
import pytest
import safetensors.torch
import torch
import transformers
from generation_helpers import SENTENCES, call_main
from quantized_models import (
    NF4,
    PROMPT_SPLITS,
    assert_qlora_reproduces_records,
    assert_same_greedy_tokens,
    compute_expected_losses,
    compute_unbatched_losses,
    generate_replies,
    save_compressed_tensors,
    train_qlora,
)

from propme.errors import PropMeError
from propme.generation.local.model import LocalModel
from propme.generation.tokenization.model_tokenizer import PromptSplit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FP4_DOUBLE = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}
BNB_OPTIONS = {"none": None, "8bit": {"load_in_8bit": True}, "4bit": NF4, "4bit-fp4": {"load_in_4bit": True}}


@pytest.fixture
def base(llama, tmp_path):
    torch.manual_seed(0)  # For the adapter that a test creates.
    return shutil.copytree(llama, tmp_path / "base")


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    return train_qlora(tmp_path_factory.mktemp("qlora"), "cpu", NF4)


def load_reference_model(base, bnb_options=None, adapter=None):
    """Return the model. A 4-bit one is in training mode, in which bitsandbytes uses the same kernel on every CPU."""
    options = {"quantization_config": transformers.BitsAndBytesConfig(**bnb_options)} if bnb_options else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map="cpu", **options)
    model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu") if adapter else model
    return model.train(getattr(model, "is_loaded_in_4bit", False))


def save_random_adapter(base):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(load_reference_model(base), config).save_pretrained(base.parent / "adapter")
    return base.parent / "adapter"


def save_quantized_copy(base, bnb_options):
    directory = shutil.copytree(base, base.parent / "quantized")
    load_reference_model(base, bnb_options).save_pretrained(directory)
    return directory


def test_set_quantization_matches_peft(base):
    adapter = save_random_adapter(base)
    model = LocalModel(str(adapter), device="cpu")
    assert model.candidate_quantizations == ("none", "8bit", "4bit", "4bit-fp4")
    for quantization in ("4bit", "4bit-fp4", "8bit", "none"):
        previous_weight = weakref.ref(model.model.lm_head.weight)
        model.set_quantization(quantization)
        assert previous_weight() is None
        assert model.quantization == model.metadata["quantization"] == model.candidate_quantizations[0] == quantization
        assert compute_unbatched_losses(model) == compute_expected_losses(
            load_reference_model(base, BNB_OPTIONS[quantization], adapter)
        )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (peft.IA3Config(task_type="CAUSAL_LM"), ("none", "8bit", "4bit", "4bit-fp4")),
        (peft.LoKrConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]), ("none", "8bit")),
        (peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights="pissa"), ("none",)),
    ],
)
def test_candidates_exclude_quantizations_that_peft_cannot_run(base, tmp_path, config, expected):
    peft.get_peft_model(load_reference_model(base), config).save_pretrained(tmp_path / "adapter")
    assert LocalModel(str(tmp_path / "adapter"), device="cpu").candidate_quantizations == expected


def test_unquantized_model_accepts_forced_quantization(base):
    model = LocalModel(str(base), device="cpu", quantization="4bit")
    assert model.candidate_quantizations == ("none",)
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(load_reference_model(base, NF4))


@pytest.mark.parametrize(("quantization", "bnb_options"), [("4bit-fp4", FP4_DOUBLE), ("8bit", BNB_OPTIONS["8bit"])])
def test_adapter_is_not_merged_into_quantized_base(base, quantization, bnb_options):
    quantized_base = save_quantized_copy(base, bnb_options)
    adapter = save_random_adapter(quantized_base)
    model = LocalModel(str(adapter), device="cpu")
    assert model.candidate_quantizations == (model.quantization,) == (quantization,)
    with pytest.raises(PropMeError, match=f"quantization none: its weights are stored in {quantization}"):
        model.set_quantization("none")
    assert compute_unbatched_losses(model) == compute_expected_losses(
        load_reference_model(quantized_base, adapter=adapter)
    )


@pytest.mark.parametrize("file_name", ["config.json", "README.md"])
def test_adapter_uses_recorded_quantization(base, file_name):
    adapter = save_random_adapter(base)
    reference_model = load_reference_model(base, FP4_DOUBLE, adapter)
    if file_name == "config.json":
        reference_model.config.save_pretrained(adapter)
    else:
        lines = [f"- {key}: {value}" for key, value in reference_model.config.quantization_config.to_dict().items()]
        heading = "The following `bitsandbytes` quantization config was used during training:"
        (adapter / "README.md").write_text("\n".join(["## Training procedure", heading, *lines]))
    model = LocalModel(str(adapter), device="cpu")
    assert model.candidate_quantizations == ("4bit-fp4",)
    assert model.metadata["quantization_method"] == "bitsandbytes fp4, double quantization"
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(reference_model)
    model.set_quantization("none")
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(load_reference_model(base, adapter=adapter))


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize(("scheme_name", "quantization"), [("FP8_DYNAMIC", "8bit"), ("W4A16", "4bit")])
def test_compressed_tensors_match_transformers(base, scheme_name, quantization, has_adapter):
    adapter = save_random_adapter(base) if has_adapter else None
    save_compressed_tensors(base, scheme_name)
    model = LocalModel(str(adapter or base), device="cpu")
    assert model.candidate_quantizations == (model.quantization,) == (quantization,)
    assert (model.metadata["quantization_method"], model.batching_mode) == ("compressed-tensors", "padded")
    reference_model = load_reference_model(base)
    reference_model(torch.tensor([[1]]))  # The first forward pass decompresses the weights.
    reference_model = (
        peft.PeftModel.from_pretrained(reference_model, adapter, torch_device="cpu") if adapter else reference_model
    )
    assert model.compute_losses(PROMPT_SPLITS) == compute_expected_losses(reference_model)
    assert_same_greedy_tokens(model, reference_model)


def test_scales_without_quantization_config_are_rejected(base):
    weights = safetensors.torch.load_file(base / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.tensor(0.01)
    safetensors.torch.save_file(weights, base / "model.safetensors")
    with pytest.raises(PropMeError, match=r"up_proj\.weight_scale.*serve the model"):
        LocalModel(str(base)).compute_losses(PROMPT_SPLITS)


@pytest.mark.parametrize("base_name", ["base", "quantized"])
def test_qlora_adapter_matches_peft(qlora, base_name):
    assert_qlora_reproduces_records(qlora, base_name, "cpu")


def test_qlora_replies_differ_on_unquantized_base(qlora):
    model = LocalModel(str(qlora.directory / "adapter"), device="cpu", quantization="none")
    assert generate_replies(model, qlora.records) != qlora.peft_replies


def test_map_does_not_reuse_scores_of_another_quantization(base, tmp_path):
    (tmp_path / "work.txt").write_text(SENTENCES[3])
    flags = ["--text", tmp_path / "work.txt", "--prefix-tokens", 4, "--continuation-tokens", 2, "--stride", 2]

    def run_map(directory_name, quantization):
        options = ["--top-p", 1, "--quantization", quantization, "--output-dir", tmp_path / directory_name]
        call_main("map_work", "--model", base, *flags, *options)
        result = json.loads((tmp_path / directory_name / "map.json").read_text())
        assert result["config"]["quantization"] == quantization
        return [window["q"] for window in result["works"][0]["windows"]]

    assert run_map("reused", "none") != run_map("reused", "4bit") == run_map("fresh", "4bit")


def test_unknown_quantizer_is_rejected(base):
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "future"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(PropMeError, match="unsupported quant_method 'future'"):
        LocalModel(str(base))


def test_compute_losses_checks_its_input(base):
    model = LocalModel(str(base))
    assert model.compute_losses([PromptSplit([1, 5], [], "")]) == [0]
    with pytest.raises(PropMeError, match="no embedding for its token 999"):
        model.compute_losses([PromptSplit([1], [999], "")])
    with pytest.raises(PropMeError, match="have 129 tokens"):
        model.compute_losses([PromptSplit([1], [5] * 128, "")])
