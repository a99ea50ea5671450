"""Run a transformers decoder on tokens of many rows that are packed into one sequence, without padding.

Attention is the only operation that relates tokens, so it alone is replaced. It writes each token's key and value into
the cache slot of its row, and attends within that slot.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from propme.generation.local.memory import is_out_of_memory, upload_tensor
from propme.generation.local.padding import has_same_logits

_IMPLEMENTATION_NAME = "propme_packed"
_KEY_ALIGNMENT = 16  # For other key lengths, the GPU kernel copies the mask in every layer.
_CPU_SLOTS_PER_GROUP = 16  # Each group attends up to its longest row, and a call on a CPU has little overhead.
# cuDNN's kernel is excluded, since it builds a plan for each new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


class Segment(NamedTuple):
    """The consecutive tokens of one row in a forward pass."""

    slot: int
    start: int  # The position of the first token in its row.
    length: int
    logit_count: int  # Logits are computed for this many tokens at the end.
    # The slot to copy each of the positions just before `start` from, where another row has the same prefix.
    source_slots: Sequence[int] = ()


class SlotCache:
    """A KV cache with `slot_count` slots of `capacity` tokens. Each attention call allocates its part on first use."""

    def __init__(self, slot_count: int, capacity: int) -> None:
        self.slot_count, self.capacity = slot_count, _align_key_length(capacity)
        self.layers: list[list[torch.Tensor]] = []  # Keys and values, each [slot_count, heads, capacity, head size].
        self.sliding_windows: set[int] = set()  # Those that the model has passed to attention.

    def add_layer(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Allocate a layer for states like `keys` and `values`. It is zeroed, since masking does not remove a NaN."""
        self.layers.append([self._allocate_zeros(states) for states in (keys, values)])

    def _allocate_zeros(self, states: torch.Tensor) -> torch.Tensor:
        shape = (self.slot_count, states.shape[1], self.capacity, states.shape[3])
        if not states.is_cpu:
            return states.new_zeros(shape)
        # Unlike PyTorch, NumPy leaves the pages of unused slots untouched.
        return torch.from_numpy(np.zeros(math.prod(shape) * states.itemsize, np.uint8)).view(states.dtype).view(shape)


def _align_key_length(length: int) -> int:
    return math.ceil(length / _KEY_ALIGNMENT) * _KEY_ALIGNMENT


def upload_indices(values: Any, device: torch.device) -> torch.Tensor:
    """Return the integers `values` on `device`."""
    return upload_tensor(torch.from_numpy(np.asarray(values, np.int64)), device)


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(start, start + length) for each pair."""
    ranges: np.ndarray = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return ranges


class _AttentionGroup:
    """Segments of similar length, whose queries are padded to a matrix for one call of the attention kernel."""

    def __init__(self, table: np.ndarray, device: torch.device) -> None:
        """`table` has the slot, start, length and packed offset of each segment."""
        slots, starts, lengths, offsets = table.T
        first_slot, slot_span = slots.min(), np.ptp(slots) + 1
        # Attending in some unused slots is cheaper than gathering the used ones.
        is_dense = slot_span <= 2 * len(slots)
        self._slots = slice(first_slot, first_slot + slot_span) if is_dense else upload_indices(slots, device)
        rows = slots - first_slot if is_dense else np.arange(len(slots))
        shape = (rows.max() + 1, lengths.max())
        self.cell_count = math.prod(shape)
        self.token_indices = _concatenate_ranges(offsets, lengths)
        self.cell_indices = _concatenate_ranges(rows * shape[1], lengths)  # Of each token, in the flattened matrix.
        cells = np.zeros((2, self.cell_count), np.int64)
        cells[:, self.cell_indices] = self.token_indices, _concatenate_ranges(starts, lengths)
        self._query_indices, self._positions = upload_indices(cells, device).view(2, *shape)
        self._key_length = _align_key_length((starts + lengths).max())
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def attend(
        self, queries: torch.Tensor, layer: list[torch.Tensor], scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Return the output of each cell as [cells, heads, head size], for `queries` of [tokens, heads, head size]."""
        keys, values = (states[self._slots, :, : self._key_length] for states in layer)
        # The query heads that share a key head become additional queries, so that each key is read once.
        repeat_count = queries.shape[1] // keys.shape[1]
        grouped_queries = queries[self._query_indices].unflatten(2, (-1, repeat_count)).transpose(1, 2).flatten(2, 3)
        mask = self._get_mask(window, repeat_count, queries.dtype)
        outputs = torch.nn.functional.scaled_dot_product_attention(grouped_queries, keys, values, mask, scale=scale)
        return outputs.unflatten(2, (-1, repeat_count)).transpose(1, 2).reshape(self.cell_count, queries.shape[1], -1)

    def _get_mask(self, window: int | None, repeat_count: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, repeat_count) not in self._masks:
            positions = self._positions[:, None, :, None, None].expand(-1, -1, -1, repeat_count, -1).flatten(2, 3)
            key_positions = torch.arange(self._key_length, device=positions.device)
            is_masked = (key_positions > positions) | (key_positions <= positions - (window or self._key_length))
            self._masks[window, repeat_count] = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(
                is_masked, -math.inf
            )
        return self._masks[window, repeat_count]


class _PassIndices:
    """The indices that all layers on one device need for a forward pass."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        slots, starts, lengths, logit_counts = np.array([segment[:4] for segment in segments]).T
        ends = lengths.cumsum()
        self.slots = upload_indices(slots.repeat(lengths), device)
        self.positions = upload_indices(_concatenate_ranges(starts, lengths), device)
        self.logit_indices = upload_indices(_concatenate_ranges(ends - logit_counts, logit_counts), device)

        copy_counts = np.array([len(segment.source_slots) for segment in segments])
        self.copies: torch.Tensor | None = None  # The source slots, target slots and positions.
        if copy_counts.any():
            sources = np.concatenate([segment.source_slots for segment in segments])
            positions = _concatenate_ranges(starts - copy_counts, copy_counts)
            self.copies = upload_indices([sources, slots.repeat(copy_counts), positions], device)

        members: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, segment in enumerate(segments):
            slot_group = segment.slot // _CPU_SLOTS_PER_GROUP if device.type == "cpu" else 0
            members[(segment.length - 1).bit_length(), slot_group].append(index)
        table = np.column_stack([slots, starts, lengths, ends - lengths])
        self.groups = [_AttentionGroup(table[indices], device) for indices in members.values()]
        cell_indices, cell_offset = np.empty(ends[-1], np.int64), 0
        for group in self.groups:
            cell_indices[group.token_indices] = cell_offset + group.cell_indices
            cell_offset += group.cell_count
        self.cell_indices = upload_indices(cell_indices, device)  # Of each token, in the groups' joined outputs.


class _ForwardPass:
    """The state that the attention calls of one forward pass share."""

    def __init__(self, cache: SlotCache, segments: Sequence[Segment]) -> None:
        self._cache, self._segments = cache, segments
        self._indices_by_device: dict[torch.device, _PassIndices] = {}
        self._call_count = 0

    def get_indices(self, device: torch.device) -> _PassIndices:
        if device not in self._indices_by_device:
            self._indices_by_device[device] = _PassIndices(self._segments, device)
        return self._indices_by_device[device]

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Return the output as [1, tokens, heads, head size], for inputs of [1, heads, tokens, head size]."""
        if self._call_count == len(self._cache.layers):
            self._cache.add_layer(keys, values)
            self._cache.sliding_windows.update([window] if window else [])
        layer, indices = self._cache.layers[self._call_count], self.get_indices(keys.device)
        self._call_count += 1
        for cached_states, states in zip(layer, (keys, values), strict=True):
            cached_states[indices.slots, :, indices.positions] = states[0].transpose(0, 1)
            if indices.copies is not None:  # It follows the write, since a source may be computed in this pass.
                sources, targets, positions = indices.copies
                cached_states[targets, :, positions] = cached_states[sources, :, positions]
        outputs = [group.attend(queries[0].transpose(0, 1), layer, scale, window) for group in indices.groups]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, indices.cell_indices)[None]


_current_pass: ContextVar[_ForwardPass] = ContextVar("current_pass")


def _attend(
    module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Compute attention with the signature of transformers' attention functions."""
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS):
        raise NotImplementedError(f"{type(module).__name__} modifies the attention scores")
    return _current_pass.get().attend(
        queries, keys, values, options.get("scaling"), options.get("sliding_window")
    ), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)


def _attend_gpt_neo(module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any) -> tuple[Any, None]:
    """Replace GPT-Neo's `_attn`. Most published extraction results use this model, which has no attention interface."""
    window = module.config.window_size if module.attention_type == "local" else None
    return _current_pass.get().attend(queries, keys, values, 1.0, window).transpose(1, 2), None


@contextmanager
def _replace_attention(model: Any, forward_pass: _ForwardPass) -> Iterator[None]:
    config = model.config.get_text_config()
    gpt_neo_modules = [block.attn.attention for block in model.transformer.h] if config.model_type == "gpt_neo" else []
    implementation, token = config._attn_implementation, _current_pass.set(forward_pass)
    try:
        config._attn_implementation = _IMPLEMENTATION_NAME
        for module in gpt_neo_modules:
            module._attn = partial(_attend_gpt_neo, module)
        with sdpa_kernel(_SDPA_BACKENDS):
            yield
    finally:
        for module in gpt_neo_modules:
            vars(module).pop("_attn", None)
        config._attn_implementation = implementation
        _current_pass.reset(token)


@torch.inference_mode()
def compute_packed_logits(
    model: Any, cache: SlotCache, segments: Sequence[Segment], token_ids: torch.Tensor
) -> torch.Tensor:
    """Add `token_ids`, the joined tokens of `segments`, to `cache`. Return the requested logits, in the same order."""
    forward_pass = _ForwardPass(cache, segments)
    indices = forward_pass.get_indices(token_ids.device)
    with _replace_attention(model, forward_pass):
        output = model(
            input_ids=token_ids[None],
            position_ids=indices.positions[None],
            logits_to_keep=indices.logit_indices,
            use_cache=False,
        )
    logits: torch.Tensor = output.logits[0]
    return logits


@torch.inference_mode()
def measure_cache_bytes_per_token(model: Any, probe_ids: list[int]) -> int | None:
    """Return the size of one token in a SlotCache, or None unless packing leaves the logits of `model` unchanged."""
    config = model.config.get_text_config()
    is_gpt_neo = config.model_type == "gpt_neo"
    has_plain_attention = model._supports_attention_backend and config._attn_implementation == "sdpa"
    has_parameters = {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
    if model.config.is_encoder_decoder or not (has_parameters and (has_plain_attention or is_gpt_neo)):
        return None
    layers = DynamicCache(config=model.config).layers
    if not {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return None

    # The probe is split between two passes, in each of which it follows the tokens of another row.
    cache, ids, length = SlotCache(2, len(probe_ids)), upload_indices(probe_ids, model.device), len(probe_ids)
    try:
        first_segments = [Segment(0, 0, 2, 0), Segment(1, 0, length - 1, length - 1)]
        first_logits = compute_packed_logits(model, cache, first_segments, torch.cat([ids[-2:], ids[:-1]]))
        last_logits = compute_packed_logits(model, cache, [Segment(0, 2, 1, 0), Segment(1, length - 1, 1, 1)], ids[-2:])
    except Exception as error:  # A model that is incompatible with packing can fail in any way.
        if is_out_of_memory(error):
            raise
        return None
    expected_logits = model(input_ids=ids[None], use_cache=False).logits[0]
    # A window that the model applies only through its mask is longer than the probe.
    has_all_windows = {layer.sliding_window for layer in layers if layer.is_sliding} <= cache.sliding_windows
    if not (has_all_windows and has_same_logits(model, torch.cat([first_logits, last_logits]), expected_logits)):
        return None
    return sum(states[0, :, 0].nbytes for layer in cache.layers for states in layer)
