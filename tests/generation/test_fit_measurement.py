"""Elimination of quantizations, on a backend with planted losses."""

import random

import pytest

from propme.generation.fit_measurement import select_document_quantization
from propme.generation.tokenization.model_tokenizer import PromptSplit

PROMPT_COUNT = 24
# Every fourth prompt is memorized.
LOSSES = [0.3 if index % 4 == 1 else random.Random(index).uniform(8, 14) for index in range(PROMPT_COUNT)]
SPLITS = [PromptSplit([index], [0] * 30, "") for index in range(PROMPT_COUNT)]


class PlantedBackend:
    """Its loss is `get_loss(quantization, prompt_index)`."""

    candidate_quantizations = ("none", "8bit", "4bit")
    weights_id = None

    def __init__(self, get_loss):
        self.get_loss, self.quantization, self.scored_count = get_loss, "none", 0

    def set_quantization(self, quantization):
        self.quantization = quantization

    def compute_losses(self, splits):
        self.scored_count += len(splits)
        return [self.get_loss(self.quantization, split.prompt_ids[0]) for split in splits]


@pytest.mark.parametrize(("training_quantization", "expected_count"), [("none", 36), ("4bit", 54)])
def test_quantization_is_selected_by_memorized_prompts(training_quantization, expected_count):
    backend = PlantedBackend(
        lambda name, index: (
            LOSSES[index] + 2 * (name != training_quantization) * (index % 4 == 1) + 0.1 * (name == "8bit")
        )
    )
    select_document_quantization(backend, SPLITS)
    assert (backend.quantization, backend.scored_count) == (training_quantization, expected_count)
