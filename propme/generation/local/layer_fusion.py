"""Run the costliest layers of a float32 model as fused CPU kernels. Outputs change only by rounding."""

import functools
from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from propme.generation.local.memory import get_free_memory

# Weights in oneDNN's packed layout are faster for small batches, but need a second copy in memory.
_MAX_PACKED_PARAMETERS = 500_000_000
_TYPICAL_BATCH_SIZE = 64
_LORA_CLASS_NAMES = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")


@torch.no_grad()
def fuse_layers(model: Any) -> list[torch.nn.Module]:
    """Run the linear layers of `model` in oneDNN, and GPT-2's GELU in 1 pass instead of 8.

    A small model's layers use packed copies of their weights. A copy includes the layer's LoRA update, and 4-bit
    weights are dequantized into it once instead of in every call. Return the layers whose `forward` was replaced.
    """
    if not _can_use_onednn(model):
        return []
    parameter_count = model.num_parameters()
    has_memory = 2 * parameter_count * torch.float32.itemsize <= get_free_memory(model.device)
    should_pack = parameter_count <= _MAX_PACKED_PARAMETERS and has_memory
    fused_layers = []

    def fuse_recursively(layer: torch.nn.Module) -> None:
        if should_pack and (weight := _compute_dense_weight(layer)) is not None:
            packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH_SIZE)
            layer.forward = functools.partial(_apply_linear, packed_weight, layer.bias)
        elif _is_plain_layer(layer, torch.nn.Linear, Conv1D):
            layer.forward = functools.partial(_apply_linear, _compute_dense_weight(layer), layer.bias)
        elif _is_plain_layer(layer, NewGELUActivation):
            layer.forward = _apply_gelu
        else:
            for child in layer.children():
                fuse_recursively(child)
            return
        fused_layers.append(layer)

    fuse_recursively(model)
    return fused_layers


def _compute_dense_weight(layer: Any) -> Any:
    """Return the float32 matrix of [outputs, inputs] that `layer` multiplies by, or None if it does anything else."""
    # Classes are compared by name, since importing peft and bitsandbytes takes seconds.
    class_name = f"{type(layer).__module__}.{type(layer).__name__}"
    if _is_plain_layer(layer, torch.nn.Linear, Conv1D):
        return layer.weight.T.contiguous() if type(layer) is Conv1D else layer.weight  # Conv1D is GPT-2's linear layer.
    if _is_patched(layer):
        return None
    if class_name == "bitsandbytes.nn.modules.Linear4bit" and layer.compute_dtype == torch.float32:
        from bitsandbytes.functional import dequantize_4bit

        has_float32_bias = layer.bias is None or layer.bias.dtype == torch.float32
        if has_float32_bias and layer.weight.quant_state.dtype == torch.float32:
            return dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    if class_name in _LORA_CLASS_NAMES and not layer.lora_variant and not layer.lora_bias["default"]:
        weight = _compute_dense_weight(layer.base_layer)
        factors = layer.lora_B["default"].weight, layer.lora_A["default"].weight
        return None if weight is None else torch.addmm(weight, *factors, alpha=layer.scaling["default"])
    return None


def enable_onednn_training(model: Any) -> None:
    """Run the linear layers of `model` through oneDNN's slower, differentiable path."""

    def forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()

    for layer in model.modules() if _can_use_onednn(model) else ():
        if _is_plain_layer(layer, torch.nn.Linear):
            layer.forward = functools.partial(forward, layer)


def _is_plain_layer(layer: torch.nn.Module, *layer_types: type) -> bool:
    """Return whether `layer` is exactly one of `layer_types`, with that class's `forward` and float32 parameters.

    Quantizers subclass a layer (bitsandbytes), patch its instance (compressed-tensors) or subclass its tensors
    (torchao). A hook may recompute the weight before each call.
    """
    return (
        type(layer) in layer_types
        and not _is_patched(layer)
        and all(type(tensor) is torch.nn.Parameter and tensor.dtype == torch.float32 for tensor in layer.parameters())
    )


def _is_patched(layer: torch.nn.Module) -> bool:
    return "forward" in vars(layer) or bool(layer._forward_pre_hooks)


def _can_use_onednn(model: Any) -> bool:
    """Return whether oneDNN can run `model`. PyTorch's default, MKL, takes twice as long on AMD processors."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return has_onednn and model.device.type == "cpu" and model.dtype == torch.float32


def _apply_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _apply_gelu(inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(inputs, approximate="tanh")
