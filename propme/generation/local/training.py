"""The training loop of the two studies, which fine-tune a small model to plant known leaks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LRScheduler

_IGNORE_INDEX = -100  # transformers excludes tokens with this label from the loss.


class TrainingExample(NamedTuple):
    """The token `ids` of one text. The first `prompt_length` are excluded from the loss."""

    ids: list[int]
    prompt_length: int = 0

    @property
    def labels(self) -> list[int]:
        return [_IGNORE_INDEX] * self.prompt_length + self.ids[self.prompt_length :]


class Trainer:
    """Updates the unfrozen weights of a causal `model` with AdamW and gradient clipping."""

    def __init__(self, model: Any, learning_rate: float, create_scheduler: Callable[[Any], LRScheduler]) -> None:
        self._model = model.train()
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, lr=learning_rate, weight_decay=0, fused=True)
        self._scheduler = create_scheduler(self._optimizer)

    def train_batches(
        self, examples: Sequence[TrainingExample], batch_size: int, on_progress: Callable[[int], Any]
    ) -> float:
        """Take one step per batch of `examples`, in order, and return the mean loss."""
        loss_sums = []
        for start in range(0, len(examples), batch_size):
            batch = examples[start : start + batch_size]
            ids = pad_sequence([torch.tensor(example.ids) for example in batch], batch_first=True)
            labels = pad_sequence([torch.tensor(example.labels) for example in batch], True, _IGNORE_INDEX)
            device = self._model.device
            loss = self._model(input_ids=ids.to(device), labels=labels.to(device), use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._scheduler.step()
            loss_sums.append(float(loss.detach()) * len(batch))
            on_progress(len(batch))
        return sum(loss_sums) / len(examples)
