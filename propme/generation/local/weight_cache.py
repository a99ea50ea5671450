"""Keep one base model in memory, so that consecutive steps, and an adapter and its base, share one load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from propme.generation.local.checkpoint import Checkpoint
from propme.generation.local.quantization import QuantizationConfig


class LoadOptions(NamedTuple):
    """How the weights of a checkpoint are loaded."""

    quantization_config: QuantizationConfig
    device: torch.device
    dtype: str


class WeightCache:
    """One base model, with at most one adapter. A request for another model changes or frees it in place."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Release the weights."""
        self._model: Any = None
        self._base_key: object = None
        self._model_key: object = None
        self._remove_adapter: Callable[[], object] | None = None  # None if the base cannot be restored.
        self._patched_layers: list[torch.nn.Module] = []

    def get_model(
        self, checkpoint: Checkpoint, options: LoadOptions, prepare: Callable[[Any], list[torch.nn.Module]]
    ) -> Any:
        """Return the model of `checkpoint` in evaluation mode. It is valid until another model is requested.

        `prepare` is called on each new model, and returns the layers whose `forward` it has replaced.
        """
        # Weights without an id are equal only to themselves.
        base_key = (checkpoint.base_weights_id or checkpoint, checkpoint.model_class, options)
        model_key = (checkpoint.weights_id or checkpoint, base_key)
        if model_key != self._model_key:
            base = self._take_base(base_key)
            if base is None:
                base = checkpoint.load_base(*options)
            model, remove_adapter = checkpoint.apply_adapter(base)
            self._patched_layers = prepare(model.eval())
            self._model, self._remove_adapter = model, remove_adapter
            self._base_key, self._model_key = base_key, model_key
        return self._model

    def _take_base(self, base_key: object) -> Any:
        """Empty the cache. Return its base in the original state if that has `base_key`, and otherwise None."""
        model, remove_adapter, patched_layers = self._model, self._remove_adapter, self._patched_layers
        is_same_base = base_key == self._base_key
        self.clear()
        if not (is_same_base and remove_adapter):
            return None
        for layer in patched_layers:
            del layer.forward
        remove_adapter()
        return model
