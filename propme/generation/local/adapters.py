"""Apply a PEFT adapter to its base model. An adapter that silently had no effect would appear to leak nothing."""

import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from propme.generation.load_errors import OFFLOAD_HINT, PROMPT_ADAPTER_HINT, WEIGHT_MISMATCH_HINT, ModelLoadError


def apply_adapter(base: Any, name: str, revision: str | None) -> tuple[Any, Callable[[], object] | None]:
    """Modify `base` in place to compute the same outputs as a PeftModel with the adapter `name`.

    Return it, and for a plain LoRA a function that removes the adapter again.
    """
    adapter_weights = peft.load_peft_weights(name, device="cpu", revision=revision)
    is_removable = is_plain_lora(name, revision)
    if not is_removable and any(weight.is_meta for weight in base.parameters()):
        raise ModelLoadError("only a plain LoRA can be applied to weights that are offloaded", OFFLOAD_HINT)
    _resize_embeddings(base, adapter_weights)
    vars(base).pop("hf_device_map", None)  # Otherwise peft distributes the model again, ignoring the memory limits.
    with warnings.catch_warnings(action="ignore"):  # peft's warnings concern training.
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        model = peft.PeftModel(base, config)
        _allocate_offloaded_matrices(base)
        load_result = model.load_adapter(name, "default", revision=revision, torch_device="cpu")
    if not isinstance(model.base_model, BaseTuner) or getattr(config, "alora_invocation_tokens", None):
        raise ModelLoadError(
            "it is an adapter that acts on the prompt, and not on the weights alone", PROMPT_ADAPTER_HINT
        )
    unexpected_keys = load_result.unexpected_keys
    unused_keys = [key for key in unexpected_keys if not _is_duplicate_weight(key, adapter_weights, unexpected_keys)]
    if mismatched_keys := load_result.missing_keys + unused_keys:
        raise ModelLoadError(
            f"the adapter's weights and modules do not match at {min(mismatched_keys)}", WEIGHT_MISMATCH_HINT
        )
    if is_removable:
        return model.get_base_model(), model.unload
    return model.merge_and_unload() if _can_merge_exactly(model) else model.get_base_model(), None


def is_plain_lora(name: str, revision: str | None) -> bool:
    """Return whether the adapter `name` is only LoRA matrices, whose initialization does not read the base."""
    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    keys = peft.load_peft_weights(name, device="cpu", revision=revision)
    has_only_matrices = all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in keys)
    if not has_only_matrices or getattr(config, "layer_replication", None):
        return False
    return getattr(config, "init_lora_weights", None) in (True, False, "gaussian")


def has_matching_layer_names(base: Any, name: str, revision: str | None) -> bool:
    """Return whether each weight of the adapter `name` belongs to a module of `base` that has parameters."""
    leaf_paths = {path.rpartition(".")[0] for path, _ in base.named_parameters(remove_duplicate=False)}
    prefixes = tuple(f"base_model.model.{path}." for path in leaf_paths)
    return all(key.startswith(prefixes) for key in peft.load_peft_weights(name, device="cpu", revision=revision))


def _allocate_offloaded_matrices(base: Any) -> None:
    """Allocate the LoRA matrices of offloaded layers. peft creates them on the meta device, which ignores a load."""
    for name, module in base.named_modules():
        if name.endswith((".lora_A.default", ".lora_B.default")) and any(p.is_meta for p in module.parameters()):
            module.to_empty(device=base.device)


def _resize_embeddings(base: Any, adapter_weights: dict[str, torch.Tensor]) -> None:
    """Resize the embeddings of `base` to those in `adapter_weights`, which are larger if training added tokens."""
    embeddings = (base.get_input_embeddings(), base.get_output_embeddings())
    key_prefixes = tuple(f"base_model.model.{path}." for path, module in base.named_modules() if module in embeddings)
    if keys := [key for key in adapter_weights if key.startswith(key_prefixes) and key.endswith(".weight")]:
        base.resize_token_embeddings(max(len(adapter_weights[key]) for key in keys), mean_resizing=False)


def _is_duplicate_weight(key: str, adapter_weights: dict[str, torch.Tensor], unexpected_keys: list[str]) -> bool:
    """Return whether `key` duplicates a loaded weight. peft saves some resized embeddings twice, and reads one."""
    return key in adapter_weights and any(
        torch.equal(adapter_weights[key], adapter_weights[other_key])
        for other_key in adapter_weights
        if other_key not in unexpected_keys
    )


def _can_merge_exactly(model: Any) -> bool:
    """Return whether the adapter of `model` can be merged into the base weights, which makes inference faster.

    Quantized or half-precision weights would lose small updates to rounding. An update to one of two tied embeddings
    would also apply to the other.
    """
    base = model.get_base_model()
    embeddings = (base.get_input_embeddings(), base.get_output_embeddings())
    changes_embeddings = any(isinstance(module, BaseTunerLayer) for module in embeddings)
    has_float32_weights = base.dtype == torch.float32 and not getattr(base, "is_quantized", False)
    return model.peft_type == peft.PeftType.LORA and has_float32_weights and not changes_embeddings
