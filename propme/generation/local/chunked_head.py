"""Run a causal model's output head on a few positions at a time, so that memory does not grow with all logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class ChunkedHead:
    """A causal model, split before its output embeddings.

    Many models scale, cap or mask their logits in `forward`, after those embeddings. `compute_logits` therefore calls
    `forward` too, with a cached output of the transformer and with the embeddings' input replaced.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        self._transformer = next(
            module
            for module in model.modules()
            if embeddings in module.modules() and self._head not in module.modules()
        )
        self._transformer_output: Any = None
        self._placeholder_ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)

    def compute_states(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the input of the output embeddings at each position of `ids`."""
        captured_states = []

        def capture_states(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            captured_states.append(inputs[0])
            return inputs[0][:, :1]

        with self._head.register_forward_pre_hook(capture_states):
            self._model(input_ids=ids, use_cache=False)
        return captured_states.pop()

    def compute_logits(self, states: torch.Tensor) -> torch.Tensor:
        """Return the model's logits for each row of `states`."""
        with self._cache_transformer_output(), self._head.register_forward_pre_hook(lambda *_: states[None]):
            logits: torch.Tensor = self._model(input_ids=self._placeholder_ids, use_cache=False).logits
        return logits[0]

    @contextmanager
    def _cache_transformer_output(self) -> Iterator[None]:
        """Run the transformer only on the first call of all. Its output for the placeholder is never used."""
        forward = self._transformer.forward

        def forward_once(*arguments: Any, **options: Any) -> Any:
            if self._transformer_output is None:
                self._transformer_output = forward(*arguments, **options)
            return self._transformer_output

        self._transformer.forward = forward_once
        try:
            yield
        finally:
            self._transformer.forward = forward
