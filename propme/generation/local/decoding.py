"""Generate tokens greedily, by sampling or by beam search."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from propme.config.generation import DecodingSettings
from propme.generation.local.batching import Batch, RowSize, run_batches
from propme.generation.local.longrope import limit_to_switch
from propme.generation.local.padding import pad_rows
from propme.generation.local.sampling import NON_FINITE_TOKEN, NonFiniteLogitsError, check_finite, choose_tokens
from propme.generation.local.scheduler import Row, RowPolicy, Scheduler

if TYPE_CHECKING:
    from propme.generation.local.model import LocalModel

StopCondition = Callable[[int, list[int]], bool]  # Takes a request's index and its output ids so far.

# An accelerator runs this many passes without waiting for the host. A finished row stays in the rest of them.
_ACCELERATOR_PASSES_PER_READ = 8


class DecodingRequest(NamedTuple):
    """A prompt to continue."""

    prompt_ids: list[int]
    max_new_tokens: int
    draft_ids: Sequence[int] = ()  # The expected output. It can make greedy decoding faster, and never changes it.
    seed: int = 0


def decode_requests(
    model: "LocalModel",
    requests: Sequence[DecodingRequest],
    decoding: DecodingSettings,
    should_stop: StopCondition,
    batch_size: int | None,
) -> Iterator[dict[int, list[int]]]:
    """Yield the output ids of `requests` by index, as they finish. End tokens do not stop decoding.

    `should_stop` is called after each token. If memory runs out, it is called again from a row's first token.
    """

    def run_batch(batch: Batch) -> Iterator[dict[int, list[int]]]:
        decoder = _Decoder(model, {index: requests[index] for index in batch.indices}, decoding, should_stop)
        if batch.is_packed:
            finished_rows = Scheduler(model.model, decoder.rows, batch.limits, decoder).iter_finished_rows()
        else:
            finished_rows = _decode_padded(model.model, decoder)
        return ({row.index: row.output_ids for row in rows} for rows in finished_rows)

    return run_batches(model, _get_sizes(requests), run_batch, batch_size)


def decode_greedily(
    model: "LocalModel", requests: Sequence[DecodingRequest], should_stop: StopCondition, batch_size: int | None = None
) -> list[list[int]]:
    """Return the greedy output ids of each of `requests`, as `decode_requests` computes them."""
    outputs: dict[int, list[int]] = {}
    for finished_outputs in decode_requests(model, requests, DecodingSettings(), should_stop, batch_size):
        outputs |= finished_outputs
    return [outputs[index] for index in range(len(requests))]


def _get_sizes(requests: Sequence[DecodingRequest]) -> list[RowSize]:
    return [RowSize(len(request.prompt_ids), request.max_new_tokens) for request in requests]


class _Decoder(RowPolicy):
    """Chooses the tokens of a batch's rows, and accepts a draft as far as it equals them."""

    def __init__(
        self,
        model: "LocalModel",
        requests: dict[int, DecodingRequest],
        decoding: DecodingSettings,
        should_stop: StopCondition,
    ) -> None:
        self._decoding, self._should_stop = decoding, should_stop
        self._has_penalty = decoding.repetition_penalty != 1
        can_draft = not (decoding.do_sample or self._has_penalty)
        vocabulary_size = len(model.model.get_input_embeddings().weight)
        self.rows = [Row(index, request.prompt_ids, request.max_new_tokens) for index, request in requests.items()]
        for row, request in zip(self.rows, requests.values(), strict=True):
            if can_draft and max(request.draft_ids, default=0) < vocabulary_size:
                row.draft_ids = request.draft_ids
        self._seeds = {index: request.seed for index, request in requests.items()}
        self._rngs: dict[int, random.Random] = {}  # Of the rows in progress.
        if model.device.type != "cpu" and not self._has_penalty:
            self.passes_per_read = _ACCELERATOR_PASSES_PER_READ

    def get_draft_length(self, row: Row, spare_count: int) -> int:
        return max(spare_count, len(row.output_ids) // 2)

    def reduce_logits(self, logits: torch.Tensor, rows: Sequence[Row], logit_counts: Sequence[int]) -> torch.Tensor:
        if self._has_penalty:
            histories = [row.prompt_ids + row.output_ids for row in rows]
            max_length = max(map(len, histories))
            ids = torch.tensor([history + history[:1] * (max_length - len(history)) for history in histories])
            processor = RepetitionPenaltyLogitsProcessor(float(self._decoding.repetition_penalty))
            logits = processor(ids.to(logits.device), logits.float())
        rngs = [self._get_rng(row.index) for row in rows] if self._decoding.do_sample else []
        return choose_tokens(logits, rngs, self._decoding)

    def _get_rng(self, index: int) -> random.Random:
        if index not in self._rngs:
            self._rngs[index] = random.Random(self._seeds[index])
        return self._rngs[index]

    def accept_results(self, row: Row, results: list[int]) -> None:
        for token in results:
            if token == NON_FINITE_TOKEN:
                raise NonFiniteLogitsError
            position = len(row.output_ids)
            row.output_ids.append(token)
            if self._should_stop(row.index, row.output_ids) or position + 1 == row.max_new_tokens:
                row.is_finished = True
                self._rngs.pop(row.index, None)
                return
            if position >= len(row.draft_ids) or token != row.draft_ids[position]:
                row.draft_ids = ()
                return


def _decode_padded(model: Any, decoder: _Decoder) -> Iterator[list[Row]]:
    """Run the rows of `decoder` with `model.generate`, and yield them as they finish.

    `model.generate` computes every row until the last one finishes. So it is interrupted when half have finished, and
    the others are prefilled again.
    """
    rows = decoder.rows

    def force_chosen_tokens(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = decoder.reduce_logits(scores, rows, [1] * len(rows))
        for row, token in zip(rows, tokens.tolist(), strict=True):
            if not row.is_finished:
                decoder.accept_results(row, [token])
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None].clamp(min=0), 0.0)

    def is_half_finished(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        finished_count = sum(row.is_finished for row in rows)
        return torch.full((len(rows),), 2 * finished_count >= len(rows), device=input_ids.device)

    while rows:
        if model.config.is_encoder_decoder:
            inputs = pad_rows(model, [row.prompt_ids for row in rows])
            if rows[0].output_ids:  # `model.generate` prepends the start token.
                inputs["decoder_input_ids"] = torch.tensor([row.output_ids for row in rows], device=model.device)
        else:
            inputs = pad_rows(model, [row.prompt_ids + row.output_ids for row in rows])
        remaining_tokens = max(row.max_new_tokens - len(row.output_ids) for row in rows)
        with torch.inference_mode():
            model.generate(
                **inputs,
                max_new_tokens=limit_to_switch(model.config, inputs["input_ids"].shape[1], remaining_tokens),
                eos_token_id=None,
                logits_processor=[force_chosen_tokens],
                stopping_criteria=[is_half_finished],
            )
        if finished_rows := [row for row in rows if row.is_finished]:
            yield finished_rows
        rows = [row for row in rows if not row.is_finished]


def search_beams(
    model: "LocalModel",
    requests: Sequence[DecodingRequest],
    decoding: DecodingSettings,
    end_ids: list[int],
    batch_size: int | None,
) -> Iterator[dict[int, list[list[int]]]]:
    """Yield the output ids of all beams of `requests` by index, best first. All must have the same token limit."""

    def run_batch(batch: Batch) -> Iterator[dict[int, list[list[int]]]]:
        inputs = pad_rows(model.model, [requests[index].prompt_ids for index in batch.indices])
        with torch.inference_mode():
            output = model.model.generate(
                **inputs,
                max_new_tokens=requests[0].max_new_tokens,
                eos_token_id=end_ids or None,
                logits_processor=[check_finite],
                repetition_penalty=decoding.repetition_penalty,
                num_beams=decoding.num_beams,
                num_return_sequences=decoding.num_beams,
            )
        prompt_length = 1 if model.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        beams = output[:, prompt_length:].reshape(len(batch.indices), decoding.num_beams, -1).tolist()
        yield dict(zip(batch.indices, beams, strict=True))

    return run_batches(model, _get_sizes(requests), run_batch, batch_size, decoding.num_beams)
