"""Split rows into batches that fit a token budget and the free memory, and halve them if memory runs out."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from propme.errors import PropMeError
from propme.generation.backend import count_context_tokens
from propme.generation.local.longrope import get_switch_length, has_uniform_frequencies
from propme.generation.local.memory import get_free_memory, is_out_of_memory

if TYPE_CHECKING:
    from propme.generation.local.model import LocalModel

ResultT = TypeVar("ResultT")

# All slots of a packed batch have its longest row's size. Rows that are shorter by this ratio start another batch, once
# they have filled the last round of slots. The lower ratio applies if smaller slots would allow more rows.
_MAX_LENGTH_RATIO, _MEMORY_BOUND_LENGTH_RATIO = 3, 1.25
_MIN_PASS_TOKENS = 16
_PASS_MEMORY_FRACTION = 1 / 8  # The most that a packed pass spends on activations, and again on logits.
# Upper estimates of the values that are alive at once.
_ACTIVATIONS_PER_HIDDEN_UNIT, _COPIES_PER_LOGIT, _COPIES_PER_ATTENTION_SCORE = 32, 4, 3
_FLOAT32_BYTES = 4


class RowSize(NamedTuple):
    """A row's prompt length and its maximum number of new tokens."""

    prompt_tokens: int
    new_tokens: int


class BatchLimits(NamedTuple):
    """Upper bounds on a batch. The free memory may lower each."""

    row_count: int  # The rows in progress.
    cached_tokens: int  # The capacity of those rows together.
    pass_tokens: int  # The input tokens of a packed forward pass.
    pass_logits: int  # The tokens of that pass that get logits.
    memory_fraction: float  # Of the device's free memory.


# Larger batches are no faster. On a CPU, exceeding the memory kills the process, so the margin is wider.
# With 50,000 tokens, 160 rows of logits are under the 32 MiB above which glibc maps new pages for each allocation.
_CPU_LIMITS = BatchLimits(row_count=128, cached_tokens=1 << 16, pass_tokens=1024, pass_logits=160, memory_fraction=0.5)
_ACCELERATOR_LIMITS = BatchLimits(
    row_count=1024, cached_tokens=1 << 20, pass_tokens=8192, pass_logits=2048, memory_fraction=0.9
)


class Batch(NamedTuple):
    """Rows that run together. A packed batch has more rows than `limits.row_count`, and refills its slots from them."""

    indices: list[int]
    is_packed: bool
    limits: BatchLimits


def run_batches(
    model: "LocalModel",
    sizes: Sequence[RowSize],
    run_batch: Callable[[Batch], Iterator[dict[int, ResultT]]],
    batch_size: int | None,
    beam_count: int = 1,
    is_scoring: bool = False,
) -> Iterator[dict[int, ResultT]]:
    """Yield the results of `run_batch`, which are keyed by index into `sizes`, until every row has one.

    `batch_size` overrides the device's maximum number of rows. If memory runs out, the unfinished rows start again in
    batches of half the size. `is_scoring` means that a row needs the logits of all its new tokens at once.
    """
    pending_sizes = dict(enumerate(sizes))
    limits = _CPU_LIMITS if model.device.type == "cpu" else _ACCELERATOR_LIMITS
    if batch_size:
        limits = limits._replace(row_count=batch_size, cached_tokens=batch_size * max(map(sum, sizes), default=0))
    while pending_sizes:
        batch = None
        try:
            for batch in _BatchPlanner(model, limits, beam_count, is_scoring).plan_batches(dict(pending_sizes)):
                for results in run_batch(batch):
                    for index in results:
                        del pending_sizes[index]
                    yield results
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()
        limits = _halve_limits(model, batch)


def _halve_limits(model: "LocalModel", batch: Batch | None) -> BatchLimits:
    """Return half the limits of `batch`, which ran out of memory. Raise PropMeError if it cannot be smaller."""
    if batch:
        limits = batch.limits
        if limits.row_count > 1 or (batch.is_packed and limits.pass_tokens > _MIN_PASS_TOKENS):
            return limits._replace(
                row_count=max(limits.row_count // 2, 1),
                pass_tokens=max(limits.pass_tokens // 2, _MIN_PASS_TOKENS),
                pass_logits=max(limits.pass_logits // 2, 1),
            )
    raise PropMeError(
        f"{model.device} is out of memory with a batch of one; free some memory, or try --dtype bfloat16, "
        "shorter prompts or a lower --max_new_tokens"
    )


class _BatchPlanner:
    """Plans batches within `limits`, from estimates of the memory that a token needs."""

    def __init__(self, model: "LocalModel", limits: BatchLimits, beam_count: int, is_scoring: bool) -> None:
        self._model, self._limits, self._beam_count, self._is_scoring = model, limits, beam_count, is_scoring
        self._cache_bytes_per_token = model.cache_bytes_per_token if beam_count == 1 else None
        self._switch_length = get_switch_length(model.model.config)

        devices = {weight.device for weight in model.model.parameters() if not weight.is_meta}
        self._memory_bytes = limits.memory_fraction * min(map(get_free_memory, devices))
        config = model.model.config.get_text_config(decoder=True)
        vocabulary_size, hidden_size = model.model.get_input_embeddings().weight.shape
        head_count = getattr(config, "num_attention_heads", 0)
        attention_size = head_count * (getattr(config, "head_dim", 0) or 0)
        hidden_size = max(hidden_size, attention_size, getattr(config, "hidden_size", 0))
        self._hidden_bytes = hidden_size * model.model.dtype.itemsize
        self._layer_count = getattr(config, "num_hidden_layers", 1)
        # A state-space model expands each hidden unit into a state.
        activation_count = _ACTIVATIONS_PER_HIDDEN_UNIT + 8 * getattr(config, "state_size", 0)
        self._activation_bytes = activation_count * self._hidden_bytes
        self._score_bytes = _COPIES_PER_ATTENTION_SCORE * _FLOAT32_BYTES * head_count
        self._logit_bytes = _COPIES_PER_LOGIT * _FLOAT32_BYTES * vocabulary_size

    def plan_batches(self, sizes: Mapping[int, RowSize]) -> Iterator[Batch]:
        """Yield batches of the keys of `sizes`. Long rows come first, so that running out of memory happens early."""
        # Beyond the switch length, keys would depend on how a row is split into passes.
        max_packed_length = self._switch_length if self._cache_bytes_per_token else 0
        lengths = {index: sum(size) for index, size in sizes.items()}
        yield from self._plan_padded({index: sizes[index] for index in sizes if lengths[index] > max_packed_length})
        indices = sorted((index for index in sizes if lengths[index] <= max_packed_length), key=lambda i: -lengths[i])
        while indices:
            capacity = lengths[indices[0]]
            limits = self._compute_packed_limits(capacity)
            ratio = _MAX_LENGTH_RATIO if limits.row_count == self._limits.row_count else _MEMORY_BOUND_LENGTH_RATIO
            similar_count = sum(lengths[index] * ratio >= capacity for index in indices)
            row_count = min(math.ceil(similar_count / limits.row_count) * limits.row_count, len(indices))
            # With rows of equal length, this leaves no nearly empty last round.
            slot_count = math.ceil(row_count / math.ceil(row_count / limits.row_count))
            yield Batch(indices[:row_count], True, limits._replace(row_count=slot_count))
            indices = indices[row_count:]

    def _compute_packed_limits(self, capacity: int) -> BatchLimits:
        """Return the limits of a packed batch whose longest row has `capacity` tokens."""
        assert self._cache_bytes_per_token
        limits, pass_bytes = self._limits, _PASS_MEMORY_FRACTION * self._memory_bytes
        token_bytes = self._activation_bytes + capacity * self._score_bytes
        pass_tokens = max(int(min(limits.pass_tokens, pass_bytes // token_bytes)), _MIN_PASS_TOKENS)
        pass_logits = max(int(min(limits.pass_logits, pass_bytes // self._logit_bytes)), 1)
        cache_bytes = self._memory_bytes - pass_tokens * token_bytes - pass_logits * self._logit_bytes
        # Attention may copy the cache of one layer.
        cached_tokens = cache_bytes / (self._cache_bytes_per_token * (1 + 1 / self._layer_count))
        row_count = max(int(min(limits.row_count, min(limits.cached_tokens, cached_tokens) // capacity)), 1)
        return limits._replace(row_count=row_count, pass_tokens=pass_tokens, pass_logits=pass_logits)

    def _plan_padded(self, sizes: Mapping[int, RowSize]) -> Iterator[Batch]:
        indices: list[int] = []
        new_tokens = 0
        for index in sorted(sizes, key=lambda i: (sizes[i].new_tokens.bit_length(), sizes[i]), reverse=True):
            size = sizes[index]
            new_tokens = max(new_tokens, size.new_tokens)
            if indices and not self._fits_padded_batch(size, sizes[indices[0]], len(indices) + 1, new_tokens):
                yield Batch(indices, False, self._limits._replace(row_count=len(indices)))
                indices, new_tokens = [], size.new_tokens
            indices.append(index)
        if indices:
            yield Batch(indices, False, self._limits._replace(row_count=len(indices)))

    def _fits_padded_batch(self, size: RowSize, first: RowSize, row_count: int, new_tokens: int) -> bool:
        """Return whether a row of `size` can be row number `row_count`, with the same logits as on its own.

        `first` has the batch's longest prompt, and `new_tokens` is its highest limit. Some models count padding toward
        their context length, so the padded length must fit it.
        """
        model, length = self._model, first.prompt_tokens + new_tokens
        # transformers copies its cache of keys and values for each new token.
        token_bytes = 4 * self._layer_count * self._hidden_bytes + self._activation_bytes + length * self._score_bytes
        row_bytes = length * token_bytes + (new_tokens if self._is_scoring else 1) * self._logit_bytes
        mode, max_tokens = model.batching_mode, self._limits.pass_tokens if self._is_scoring else math.inf
        return (
            (mode == "padded" or (mode == "equal_length" and size.prompt_tokens == first.prompt_tokens))
            and size.new_tokens.bit_length() == first.new_tokens.bit_length()
            and (sum(size) > self._switch_length) == (sum(first) > self._switch_length)
            and row_count <= self._limits.row_count
            and row_count * length <= min(self._limits.cached_tokens, max_tokens)
            and row_count * self._beam_count * row_bytes <= self._memory_bytes
            and count_context_tokens(model, first.prompt_tokens, new_tokens) <= (model.context_length or math.inf)
            and has_uniform_frequencies(self._switch_length, size.prompt_tokens, first.prompt_tokens, new_tokens)
        )
