"""Padded batches, for beam search and for models that cannot run packed."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from propme.generation.local.memory import is_out_of_memory

BatchingMode = Literal["padded", "equal_length", "unbatched"]  # Which prompts can be in one batch.


def pad_rows(model: Any, rows: Sequence[list[int]]) -> dict[str, torch.Tensor]:
    """Return `input_ids` and `attention_mask` for `rows`, padded on the left for a decoder and right for an encoder.

    Each row is padded with its own first token. Attention ignores padding but the repetition penalty does not, so
    padding with the end token, as is usual, would penalize that token in padded rows.
    """
    max_length = max(map(len, rows))
    ids = torch.tensor([row[:1] for row in rows]).repeat(1, max_length)
    mask = torch.zeros_like(ids)
    for row_index, row in enumerate(rows):
        columns = slice(len(row)) if model.config.is_encoder_decoder else slice(max_length - len(row), max_length)
        ids[row_index, columns] = torch.tensor(row)
        mask[row_index, columns] = 1
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def detect_batching_mode(model: Any, probe_ids: list[int]) -> BatchingMode:
    """Return the least restrictive mode in which batching leaves the logits of a slice of `probe_ids` unchanged.

    Some models attend to padding, some count it in position ids, and some mix state between the rows of a batch. A
    model's configuration does not indicate any of these.
    """
    prompt_ids = probe_ids[-3:]
    unbatched_logits = _compute_last_row_logits(model, [prompt_ids])

    def is_unchanged_in_batch(other_ids: list[int]) -> bool:
        try:
            batched_logits = _compute_last_row_logits(model, [other_ids, prompt_ids])
        except RuntimeError as error:  # Mixing state between rows can cause a shape mismatch.
            if is_out_of_memory(error):
                raise
            return False
        return has_same_logits(model, batched_logits, unbatched_logits)

    if is_unchanged_in_batch(probe_ids):
        return "padded"
    return "equal_length" if is_unchanged_in_batch(probe_ids[: len(prompt_ids)]) else "unbatched"


def has_same_logits(model: Any, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two computations of the logits of `model` differ only by rounding."""
    actual, expected = actual.nan_to_num(neginf=0.0), expected.nan_to_num(neginf=0.0)
    # Rounding changes a logit by a few ULPs, and a batching bug by far more than `tolerance`. A quantizer may round
    # activations to about 8 bits, as bfloat16 does, regardless of the model's dtype.
    dtype = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
    tolerance = torch.finfo(dtype).eps ** 0.5 * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)


@torch.inference_mode()
def _compute_last_row_logits(model: Any, rows: Sequence[list[int]]) -> torch.Tensor:
    """Return the last row's logits for the prefill and one cached step. Each row is forced to emit its second token."""
    output = model.generate(
        **pad_rows(model, rows),
        max_new_tokens=2,
        prefix_allowed_tokens_fn=lambda row, _: rows[row][1:2],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack([logits[-1] for logits in output.logits])
