"""Load a model, or an adapter with its base, in a given quantization."""

import copy
import gc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
import transformers

from propme.config.generation import Quantization
from propme.errors import PropMeError
from propme.generation.load_errors import (
    INCOMPLETE_MODEL_HINT,
    OFFLOAD_HINT,
    QUANTIZATION_HINT,
    ModelLoadError,
    translate_load_errors,
)
from propme.generation.local.memory import get_placement_options
from propme.generation.local.quantization import (
    DEFAULT_CONFIGS,
    QuantizationConfig,
    classify_quantization,
    get_checkpoint_quantization,
    read_training_quantization,
)
from propme.hub.model_sources import ADAPTER_CONFIG, ModelSource, find_adapter_base
from propme.hub.weights import identify_weights

logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It warns of its own casts in every 8-bit run.


class Checkpoint:
    """The configuration of a model or an adapter. It keeps no weights in memory."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        # The weights are identified before they are loaded, so that a change during the load makes the output stale.
        self.weights_id = identify_weights(*source)
        base = find_adapter_base(*source)
        self.is_adapter = base is not None
        self._base = base or source
        self.base_weights_id = (self.weights_id or "").partition("+")[2] if base else self.weights_id
        self._hub_options = {"revision": self._base.revision, "trust_remote_code": False}
        with self._translate_base_errors():
            self.config = transformers.AutoConfig.from_pretrained(self._base.name, **self._hub_options)
            self._stored_config = get_checkpoint_quantization(self.config)
        self._recorded_config = self._stored_config or (read_training_quantization(source) if base else {})
        self.default_quantization = classify_quantization(self._recorded_config)

    def find_candidate_quantizations(
        self, device: torch.device, dtype: str, free_weights: Callable[[], object]
    ) -> list[Quantization]:
        """Return the quantizations in which the checkpoint may have been trained.

        If peft cannot run an adapter on a quantized base (PiSSA, or LoKr in 4 bits), it was not trained on one.
        Finding that out takes trial loads, before which `free_weights` is called.
        """
        if self._recorded_config or not self.is_adapter:
            return [self.default_quantization]
        with translate_load_errors(*self.source):
            from propme.generation.local.adapters import is_plain_lora

            if is_plain_lora(*self.source):  # It runs on every base, which saves the trial loads.
                return list(DEFAULT_CONFIGS)
        free_weights()
        return [name for name, config in DEFAULT_CONFIGS.items() if not config or self._can_run(config, device, dtype)]

    def _can_run(self, quantization_config: QuantizationConfig, device: torch.device, dtype: str) -> bool:
        from propme.generation.local.adapters import apply_adapter

        base = self.load_base(quantization_config, device, dtype)
        token_ids = torch.zeros(1, 2, dtype=torch.long, device=device)
        with translate_load_errors(*self.source), torch.no_grad():
            try:
                apply_adapter(base, *self.source)[0].eval()(input_ids=token_ids, labels=token_ids)
            except (torch.OutOfMemoryError, MemoryError, OSError):
                raise
            except Exception:  # peft has no check for this. Each tuner fails in its own way.
                return False
        return True

    def get_quantization_config(self, quantization: Quantization) -> QuantizationConfig:
        """Return the options for `quantization`. Raise PropMeError if the stored weights are quantized otherwise."""
        if quantization == self.default_quantization:
            return self._recorded_config
        if self._stored_config:
            raise PropMeError(
                f"cannot load {self._base.name} with quantization {quantization}: its weights are stored in "
                f"{self.default_quantization}; use --quantization auto, or name an unquantized checkpoint"
            )
        return DEFAULT_CONFIGS[quantization]

    def apply_adapter(self, base: Any) -> tuple[Any, Callable[[], object] | None]:
        """Return `base` with the adapter applied in place, and a function that removes it if that is possible."""
        if not self.is_adapter:
            return base, lambda: None
        with translate_load_errors(*self.source):
            from propme.generation.local.adapters import apply_adapter

            return apply_adapter(base, *self.source)

    def load_base(self, quantization_config: QuantizationConfig, device: torch.device, dtype: str) -> Any:
        """Return the model, or the adapter's base. Layers that do not fit on `device` go to other devices or disk."""
        gc.collect()  # Layers are in reference cycles, which would keep a previous model in memory.
        model_class = self.model_class
        options = self._hub_options | {"dtype": dtype, "output_loading_info": True} | get_placement_options(device)
        with self._translate_base_errors():
            if quantization_config and not self._stored_config:
                options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(quantization_config)
            model, report = model_class.from_pretrained(self._base.name, **options)
            _check_loading_report(model, report)
            if model.device.type != device.type:
                raise ModelLoadError(f"not even its embeddings fit on {device}", OFFLOAD_HINT)
            # compressed-tensors would do this in the first forward pass, too late for an adapter and for fusing.
            if hasattr(model, "ct_decompress_hook"):
                model.hf_quantizer.compressor.decompress_model(model)
        _disable_packed_cpu_kernel(model)
        return model

    @cached_property
    def model_class(self) -> Any:
        """The auto class for text, or the class that the checkpoint was saved from if that one is needed.

        The two differ for a multimodal model. Its text-only class, if it has one, gives the layers other names than
        those by which an adapter or a quantization config may refer to them.
        """
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        auto_class = transformers.AutoModelForCausalLM
        text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        saved_class = getattr(transformers, (self.config.architectures or [""])[0], None)
        is_multimodal = self.config.get_text_config() is not self.config
        if not (is_multimodal and saved_class and saved_class.can_generate()) or saved_class is text_class:
            return auto_class
        if text_class is None:
            return saved_class
        if self.is_adapter:
            with translate_load_errors(*self.source):
                from propme.generation.local.adapters import has_matching_layer_names

                with torch.device("meta"):
                    meta_model = saved_class(copy.deepcopy(self.config))
                return saved_class if has_matching_layer_names(meta_model, *self.source) else auto_class
        return saved_class if self._stored_config else auto_class

    def _translate_base_errors(self) -> AbstractContextManager[None]:
        hint = f"correct base_model_name_or_path in {self.source.name}/{ADAPTER_CONFIG}" if self.is_adapter else ""
        return translate_load_errors(*self._base, hint)


def _check_loading_report(model: Any, report: dict[str, Any]) -> None:
    """Raise ModelLoadError if the loaded weights differ from the checkpoint's. Such a model would leak nothing."""
    if report["missing_keys"]:  # They are initialized randomly.
        raise ModelLoadError(f"its weights lack {min(report['missing_keys'])}", INCOMPLETE_MODEL_HINT)
    linear_names = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    scale_prefixes = tuple(f"{name}.weight_scale" for name in linear_names)
    if unused_scales := [key for key in report["unexpected_keys"] if key.startswith(scale_prefixes)]:
        raise ModelLoadError(f"no quantization_config describes the scale {min(unused_scales)}", QUANTIZATION_HINT)


def _disable_packed_cpu_kernel(model: Any) -> None:
    """Make 4-bit layers compute as they do in training, on every CPU.

    With AVX512-BF16, bitsandbytes repacks them for inference. That rounds scales and activations to bfloat16, and
    raises an error unless the layer's dimensions are multiples of its block sizes.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
