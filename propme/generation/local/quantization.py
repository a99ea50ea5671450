"""Read the quantization that a checkpoint records, and choose the bitsandbytes options where it records none."""

import json
import re
from typing import Any

import transformers

from propme.config.generation import Quantization
from propme.generation.load_errors import QUANTIZATION_HINT, ModelLoadError
from propme.hub.model_sources import ModelSource, list_file_names, read_model_file, read_model_json

QuantizationConfig = dict[str, Any]  # The value of `quantization_config` in a config.json. Empty if unquantized.

# NF4 is the default of TRL, Axolotl, Unsloth and LLaMA-Factory. Double quantization changes only the block scales.
DEFAULT_CONFIGS: dict[Quantization, QuantizationConfig] = {
    "none": {},
    "8bit": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "4bit": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4bit-fp4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
}
_MODEL_CARD_HEADING = "The following `bitsandbytes` quantization config was used during training:"
_MODEL_CARD_OPTION = re.compile(r"^- (load_in_[48]bit|bnb_4bit_quant_type|bnb_4bit_use_double_quant): (\w+)", re.M)
# Quantizers give their bit width in an option such as `bits`, `nbits` or `num_bits`, or in their name.
_AT_MOST_4_BITS = re.compile(r'bits": [1-4]\b|"load_in_4bit": true|"quant_method": "\w*fp4')


def get_checkpoint_quantization(config: Any) -> QuantizationConfig:
    """Return the quantization of the stored weights of the model that `config` describes."""
    for section in (config, config.get_text_config(decoder=True)):
        if quantization_config := getattr(section, "quantization_config", None):
            # transformers would skip an unknown method, and use the quantized values without their scales.
            if not transformers.quantizers.AutoHfQuantizer.supports_quant_method(quantization_config):
                raise ModelLoadError(
                    f"unsupported quant_method {quantization_config.get('quant_method')!r}", QUANTIZATION_HINT
                )
            return dict(quantization_config)
    return {}


def read_training_quantization(adapter: ModelSource) -> QuantizationConfig:
    """Return the bitsandbytes options that `adapter` records for its base, or {} if it records none.

    adapter_config.json has no such key. Axolotl saves the base's config.json with the adapter, and older versions of
    peft list the options in the model card.
    """
    names = list_file_names(adapter)
    options: QuantizationConfig = {}
    if "config.json" in names:
        options = (read_model_json(adapter, "config.json") or {}).get("quantization_config") or {}
    if not options and "README.md" in names:
        section = (read_model_file(adapter, "README.md") or "").rpartition(_MODEL_CARD_HEADING)
        matches = _MODEL_CARD_OPTION.findall(section[2]) if section[1] else []
        options = {key: {"True": True, "False": False}.get(value, value) for key, value in matches}
    return options | {"quant_method": "bitsandbytes"} if _is_bitsandbytes(options) else {}


def _is_bitsandbytes(config: QuantizationConfig) -> bool:
    return bool(config.get("load_in_4bit") or config.get("load_in_8bit"))


def classify_quantization(config: QuantizationConfig) -> Quantization:
    """Return "4bit-fp4" for bitsandbytes' FP4, "4bit" for other weights of at most 4 bits, and otherwise "8bit"."""
    if not config:
        return "none"
    if config.get("load_in_4bit") and config.get("bnb_4bit_quant_type", "fp4") == "fp4":
        return "4bit-fp4"
    return "4bit" if _AT_MOST_4_BITS.search(json.dumps(config)) else "8bit"


def describe_quantization_method(config: QuantizationConfig) -> str | None:
    """Return the name of the quantizer, with the data type for bitsandbytes. Return None if `config` is empty."""
    if not _is_bitsandbytes(config):
        return config.get("quant_method")
    if config.get("load_in_8bit"):
        return "bitsandbytes int8"
    suffix = ", double quantization" if config.get("bnb_4bit_use_double_quant") else ""
    return f"bitsandbytes {config.get('bnb_4bit_quant_type', 'fp4')}{suffix}"
