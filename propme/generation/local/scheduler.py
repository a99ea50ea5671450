"""Continuous batching: run rows through packed forward passes, and give each finished row's slot to the next row.

A pass mixes prompts, single new tokens and drafts. A draft is a row's expected output, which is input ahead of time so
that one pass returns the logits of many positions.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from propme.generation.local.batching import BatchLimits
from propme.generation.local.packed_attention import Segment, SlotCache, compute_packed_logits, upload_indices

_UNREAD_TOKEN = -1  # In an input, stands for the row's last token, which is still on the device.


@dataclass(slots=True)
class Row:
    """A prompt and its output so far."""

    index: int
    prompt_ids: list[int]
    max_new_tokens: int
    draft_ids: Sequence[int] = ()  # The expected output. It is emptied when the output differs.
    output_ids: list[int] = field(default_factory=list)
    is_finished: bool = False
    cached_count: int = 0  # The tokens in its slot.
    unread_count: int = 0  # The output tokens that are computed, but not yet in `output_ids`.


class RowPolicy(ABC):
    """Turns logits into output tokens. Decoding chooses the tokens, and scoring forces them."""

    # The results of this many passes are read together. Above 1, `reduce_logits` must return the chosen token ids.
    passes_per_read = 1

    @abstractmethod
    def get_draft_length(self, row: Row, spare_count: int) -> int:
        """Return the number of draft tokens to input. `spare_count` of them add little to the time of a pass."""

    @abstractmethod
    def reduce_logits(self, logits: torch.Tensor, rows: Sequence[Row], logit_counts: Sequence[int]) -> torch.Tensor:
        """Return a result for each of `logits`, on the device. Each of `rows` has its entry of `logit_counts`."""

    @abstractmethod
    def accept_results(self, row: Row, results: list[Any]) -> None:
        """Extend `row.output_ids` by up to one token for each of `results`, and update `row.is_finished`."""


class Scheduler:
    """Runs `rows`, in order of admission, in `limits.row_count` cache slots."""

    def __init__(self, model: Any, rows: Sequence[Row], limits: BatchLimits, policy: RowPolicy) -> None:
        self._model, self._device, self._limits, self._policy = model, model.device, limits, policy
        self._waiting_rows = deque(rows)
        self._rows_by_slot: dict[int, Row] = {}
        self._cache = SlotCache(limits.row_count, max(len(row.prompt_ids) + row.max_new_tokens for row in rows))
        # The prompt whose keys each slot has, padded with -1. A free slot still has that of its last row.
        self._slot_prompts = np.full((limits.row_count, max(len(row.prompt_ids) for row in rows)), -1, np.int32)
        self._is_free = np.ones(limits.row_count, bool)
        self._last_tokens = torch.zeros(limits.row_count, dtype=torch.long, device=self._device)
        self._unread_passes: list[tuple[list[Segment], torch.Tensor]] = []

    def iter_finished_rows(self) -> Iterator[list[Row]]:
        """Run all rows, and yield them as they finish."""
        while self._waiting_rows or self._rows_by_slot:
            segments, token_ids = self._plan_pass()
            # The results of a draft determine its row's next input.
            has_draft = any(self._rows_by_slot[segment.slot].draft_ids for segment in segments)
            if segments:
                self._run_pass(segments, token_ids)
            must_read = has_draft or not segments or len(self._unread_passes) >= self._policy.passes_per_read
            if must_read and (finished_rows := self._read_results()):
                yield finished_rows

    def _plan_pass(self) -> tuple[list[Segment], list[int]]:
        """Return the segments and the joined tokens of the next pass: first the rows in progress, then new rows."""
        segments: list[Segment] = []
        token_ids: list[int] = []
        remaining_logits = self._limits.pass_logits
        row_count = min(self._limits.row_count, len(self._rows_by_slot) + len(self._waiting_rows))
        spare_count = self._limits.pass_logits // (2 * row_count) - 1
        for slot, source_slots in self._iter_slots():
            row, remaining_tokens = self._rows_by_slot[slot], self._limits.pass_tokens - len(token_ids)
            output_count = len(row.output_ids) + row.unread_count
            if output_count == row.max_new_tokens:
                continue
            if output_count:
                input_ids = [_UNREAD_TOKEN] if row.unread_count else row.output_ids[-1:]
            else:
                input_ids = row.prompt_ids[row.cached_count : row.cached_count + remaining_tokens]
            logit_count = int(row.cached_count + len(input_ids) >= len(row.prompt_ids))
            if logit_count and row.draft_ids:
                max_length = min(remaining_tokens - len(input_ids), remaining_logits - 1)
                length = min(self._policy.get_draft_length(row, spare_count), max_length)
                draft_ids = row.draft_ids[output_count : min(output_count + length, row.max_new_tokens - 1)]
                input_ids += draft_ids
                logit_count += len(draft_ids)
            segments.append(Segment(slot, row.cached_count, len(input_ids), logit_count, source_slots))
            token_ids += input_ids
            row.cached_count += len(input_ids)
            row.unread_count += logit_count
            remaining_logits -= logit_count
            if not remaining_logits or len(token_ids) == self._limits.pass_tokens:
                break
        return segments, token_ids

    def _iter_slots(self) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield each used slot, then admit waiting rows one at a time. Each slot comes with its `source_slots`.

        A new row reuses the longest prefix that is in a free slot, and copies any longer one from a used slot. The
        caller has then scheduled the whole prompt of every used slot.
        """
        yield from ((slot, ()) for slot in list(self._rows_by_slot))
        origins: dict[int, np.ndarray] = {}  # For each new row, the slot that holds each position of its prefix.
        while self._waiting_rows and len(self._rows_by_slot) < self._limits.row_count:
            row = self._waiting_rows.popleft()
            is_equal = self._slot_prompts[:, : len(row.prompt_ids)] == np.array(row.prompt_ids, np.int32)
            is_equal[:, -1] = False  # The last token is always computed, for its logits.
            prefix_lengths = is_equal.argmin(1)
            slot = int(np.where(self._is_free, prefix_lengths, -1).argmax())
            self._is_free[slot] = False
            source = int(np.where(self._is_free, -1, prefix_lengths).argmax())
            row.cached_count, reused_count = int(prefix_lengths[source]), prefix_lengths[slot]

            origin = np.full(row.cached_count, source)
            if source in origins:  # Its own copy happens in this pass too.
                origin[: len(origins[source])] = origins[source][: row.cached_count]
            origins[slot], self._rows_by_slot[slot] = origin, row
            self._slot_prompts[slot] = -1
            self._slot_prompts[slot, : len(row.prompt_ids)] = row.prompt_ids
            yield slot, origin[reused_count:].tolist()

    @torch.inference_mode()
    def _run_pass(self, segments: list[Segment], token_ids: list[int]) -> None:
        inputs = upload_indices(token_ids, self._device)
        if self._unread_passes:
            slots = np.repeat([segment.slot for segment in segments], [segment.length for segment in segments])
            inputs = torch.where(inputs < 0, self._last_tokens[upload_indices(slots, self._device)], inputs)
        logits = compute_packed_logits(self._model, self._cache, segments, inputs)
        if segments := [segment for segment in segments if segment.logit_count]:
            rows = [self._rows_by_slot[segment.slot] for segment in segments]
            results = self._policy.reduce_logits(logits, rows, [segment.logit_count for segment in segments])
            self._unread_passes.append((segments, results))
            if self._policy.passes_per_read > 1 and len(results) == len(segments):
                slot_indices = upload_indices([segment.slot for segment in segments], self._device)
                self._last_tokens[slot_indices] = results.clamp(min=0).to(self._device)

    def _read_results(self) -> list[Row]:
        """Wait for the device, update the rows of the unread passes, and return those that finished."""
        finished_rows = []
        for segments, tensor in self._unread_passes:
            results, end = tensor.tolist(), 0
            for segment in segments:
                end += segment.logit_count
                if row := self._rows_by_slot.get(segment.slot):  # Otherwise it finished in an earlier pass.
                    self._policy.accept_results(row, results[end - segment.logit_count : end])
                    # This discards the rest of a rejected draft.
                    row.cached_count, row.unread_count = len(row.prompt_ids) + len(row.output_ids) - 1, 0
                    if row.is_finished:
                        finished_rows.append(self._rows_by_slot.pop(segment.slot))
                        self._is_free[segment.slot] = True
        self._unread_passes.clear()
        return finished_rows
