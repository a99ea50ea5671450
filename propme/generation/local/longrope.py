"""Keep LongRoPE (Phi-3) from making a row's logits depend on the other rows of a forward pass.

transformers switches all positions of a forward pass to other frequencies once any position is beyond
`original_max_position_embeddings`, the switch length. Keys that were cached before the switch are then invalid.
Dynamic NTK scaling also depends on the length, but only beyond `max_position_embeddings`, which no row reaches.
"""

import math
from typing import Any


def get_switch_length(config: Any) -> float:
    """Return the maximum input length that uses the short frequencies, or infinity for a model without LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    sections = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]  # By layer type.
    longrope_sections = [section for section in sections if section.get("rope_type") == "longrope"]
    return min((section["original_max_position_embeddings"] for section in longrope_sections), default=math.inf)


def has_uniform_frequencies(switch_length: float, min_length: int, max_length: int, new_token_count: int) -> bool:
    """Return whether prompts of `min_length` to `max_length` tokens use the same frequencies at every step."""
    return max_length + new_token_count <= switch_length or min_length > switch_length or min_length == max_length


def limit_to_switch(config: Any, input_length: int, new_token_count: int) -> int:
    """Return how many of `new_token_count` tokens after `input_length` are predicted with the first's frequencies."""
    switch_length = get_switch_length(config)
    if input_length > switch_length:
        return new_token_count
    return int(min(new_token_count, switch_length + 1 - input_length))
