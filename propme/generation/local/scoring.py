"""Score target tokens with a local model: whether greedy decoding generates them, and their sampling probability."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from propme.generation.backend import TokenScores, TokenSequence
from propme.generation.local.batching import Batch, RowSize, run_batches
from propme.generation.local.chunked_head import ChunkedHead
from propme.generation.local.longrope import limit_to_switch
from propme.generation.local.packed_attention import upload_indices
from propme.generation.local.padding import pad_rows
from propme.generation.local.sampling import apply_top_k, check_finite, find_greedy_tokens
from propme.generation.local.scheduler import Row, RowPolicy, Scheduler

if TYPE_CHECKING:
    from propme.generation.local.model import LocalModel

# Takes logits of [tokens, vocabulary] and the token ids that they predict, and returns floats of [tokens, values].
LogitReducer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
TokenValues = list[list[float]]  # The values of a LogitReducer for each target token of a passage.

_CPU_CHUNK_LOGITS = 1 << 20  # A reducer reads the logits several times, so a chunk should fit the CPU's cache.
_ACCELERATOR_CHUNK_LOGITS = 1 << 26
_PADDED_CHUNK_LOGITS = 1 << 24


class ScoringInput(NamedTuple):
    """A prompt and the target tokens to score after it."""

    prompt_ids: list[int]
    target_ids: list[int]  # At least one token.


class SamplingDistribution(NamedTuple):
    """The sampling parameters to score under. Temperature applies first, then top-k (0 disables it), then top-p."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


class ContinuationScore(NamedTuple):
    """The result of scoring one target continuation."""

    is_greedy: bool  # Whether greedy decoding generates the target tokens.
    log_probability: float  # Of sampling all target tokens.

    @property
    def q(self) -> float:
        """The probability of sampling all target tokens."""
        return math.exp(self.log_probability)


def score_continuations(
    model: "LocalModel",
    passages: Sequence[ScoringInput],
    sampling: SamplingDistribution,
    batch_size: int | None = None,
    on_progress: Callable[[int], object] = lambda passage_count: None,
) -> list[ContinuationScore]:
    """Return the score of each of `passages`, in order. `on_progress` receives the count of each finished group.

    Under top-k or top-p, a passage is screened: scoring stops at its first token with a probability of 0, which for
    most text is among the first few. The greedy token is never masked, so such a passage is not greedy either.
    """

    def reduce_logits(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return torch.stack(
            [compute_log_probabilities(logits, tokens, sampling), find_greedy_tokens(logits) == tokens], 1
        )

    def is_impossible(token_scores: TokenValues) -> bool:
        return any(log_probability == -math.inf for log_probability, _ in token_scores)

    should_stop = is_impossible if sampling.top_k or sampling.top_p < 1 else None
    scores: dict[int, ContinuationScore] = {}
    for results in iter_token_scores(model, passages, reduce_logits, batch_size, should_stop):
        for index, token_scores in results.items():
            log_probabilities, is_greedy = zip(*token_scores, strict=True)
            scores[index] = ContinuationScore(all(is_greedy), min(0.0, math.fsum(log_probabilities)))
        on_progress(len(results))
    return [scores[index] for index in range(len(passages))]


def score_tokens(model: "LocalModel", sequences: Sequence[TokenSequence]) -> list[TokenScores]:
    """Return the scores of each of `sequences`, in order. Each must fit the context, and have a token to score."""

    def reduce_logits(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        is_top = logits.gather(1, tokens[:, None]) == logits.amax(1, keepdim=True)
        return torch.cat([logits.float().log_softmax(1).gather(1, tokens[:, None]), is_top], 1)

    passages = [ScoringInput(ids[:scored_from], ids[scored_from:]) for ids, scored_from in sequences]
    scores: dict[int, TokenScores] = {}
    for results in iter_token_scores(model, passages, reduce_logits, as_in_training=True):
        for index, values in results.items():
            log_probs, is_top = np.array(values, np.float32).T
            scores[index] = TokenScores(log_probs, is_top.astype(bool))
    return [scores[index] for index in range(len(sequences))]


def iter_token_scores(
    model: "LocalModel",
    passages: Sequence[ScoringInput],
    reducer: LogitReducer,
    batch_size: int | None = None,
    should_stop: Callable[[TokenValues], bool] | None = None,
    as_in_training: bool = False,
) -> Iterator[dict[int, TokenValues]]:
    """Teacher-force `passages`, and yield the values of `reducer` by passage index, as they finish.

    With `should_stop`, targets are scored in chunks of doubling size, and a passage may end at the first chunk for
    which it returns True. Under LongRoPE, `as_in_training` gives all tokens the frequencies of the whole passage.
    """

    def run_batch(batch: Batch) -> Iterator[dict[int, TokenValues]]:
        # In this order, prompts with a common prefix are in the cache together.
        indices = sorted(batch.indices, key=passages.__getitem__)
        rows = [Row(index, passages[index][0], len(passages[index][1]), passages[index][1]) for index in indices]
        scorer = _Scorer(reducer, should_stop)
        if batch.is_packed:
            for finished_rows in Scheduler(model.model, rows, batch.limits, scorer).iter_finished_rows():
                yield {row.index: scorer.scores.pop(row.index) for row in finished_rows}
        elif model.model.config.is_encoder_decoder:
            _score_encoder_decoder(model.model, rows, scorer)
            yield scorer.scores
        else:
            _score_padded(model.model, rows, scorer, as_in_training)
            yield scorer.scores

    sizes = [RowSize(len(passage.prompt_ids), len(passage.target_ids)) for passage in passages]
    return run_batches(model, sizes, run_batch, batch_size, is_scoring=True)


class _Scorer(RowPolicy):
    """Forces each row's draft as its output, and collects the scores of its tokens."""

    def __init__(self, reducer: LogitReducer, should_stop: Callable[[TokenValues], bool] | None) -> None:
        self._reducer, self._should_stop = reducer, should_stop
        self.scores: dict[int, TokenValues] = {}

    def get_draft_length(self, row: Row, spare_count: int) -> int:
        return max(1, len(row.output_ids) - 1) if self._should_stop else row.max_new_tokens

    def reduce_logits(self, logits: torch.Tensor, rows: Sequence[Row], logit_counts: Sequence[int]) -> torch.Tensor:
        chunks = (_get_next_targets(row, count) for row, count in zip(rows, logit_counts, strict=True))
        tokens = upload_indices([token for chunk in chunks for token in chunk], logits.device)
        check_finite(tokens, logits)
        chunk_size = max((_CPU_CHUNK_LOGITS if logits.is_cpu else _ACCELERATOR_CHUNK_LOGITS) // logits.shape[1], 1)
        return torch.cat(list(map(self._reducer, logits.split(chunk_size), tokens.split(chunk_size))))

    def accept_results(self, row: Row, results: TokenValues) -> None:
        self.scores.setdefault(row.index, []).extend(results)
        row.output_ids += _get_next_targets(row, len(results))
        is_stopped = bool(self._should_stop and self._should_stop(results))
        row.is_finished = is_stopped or len(row.output_ids) == row.max_new_tokens


def _get_next_targets(row: Row, count: int) -> Sequence[int]:
    return row.draft_ids[len(row.output_ids) : len(row.output_ids) + count]


@torch.inference_mode()
def _score_encoder_decoder(model: Any, rows: Sequence[Row], scorer: _Scorer) -> None:
    # The model shifts the labels right and prepends its start token.
    labels = _pad_right([row.draft_ids for row in rows], model.device)
    logits = model(**pad_rows(model, [row.prompt_ids for row in rows]), labels=labels, use_cache=False).logits
    for row, row_logits in zip(rows, logits, strict=True):
        results = scorer.reduce_logits(row_logits[: row.max_new_tokens], [row], [row.max_new_tokens])
        scorer.accept_results(row, results.tolist())


@torch.inference_mode()
def _score_padded(model: Any, rows: Sequence[Row], scorer: _Scorer, as_in_training: bool) -> None:
    """Score `rows` in one forward pass, or else in one on each side of LongRoPE's switch."""
    head, chunk_length = ChunkedHead(model), _PADDED_CHUNK_LOGITS // len(model.get_input_embeddings().weight) + 1
    while rows := [row for row in rows if len(row.output_ids) < row.max_new_tokens]:
        lengths = [len(row.prompt_ids) + len(row.output_ids) for row in rows]
        counts = [row.max_new_tokens - len(row.output_ids) for row in rows]
        if not as_in_training:
            counts = [limit_to_switch(model.config, *pair) for pair in zip(lengths, counts, strict=True)]
        # Generation never inputs the last token.
        ends = [length + count - (not as_in_training) for length, count in zip(lengths, counts, strict=True)]
        inputs = [[*row.prompt_ids, *row.draft_ids][:end] for row, end in zip(rows, ends, strict=True)]
        states = head.compute_states(_pad_right(inputs, model.device))
        for row, row_states, length, count in zip(rows, states, lengths, counts, strict=True):
            for chunk in row_states[length - 1 : length - 1 + count].split(chunk_length):
                results = scorer.reduce_logits(head.compute_logits(chunk), [row], [len(chunk)])
                scorer.accept_results(row, results.tolist())


def _pad_right(rows: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Return `rows` as a matrix. A causal model needs no mask for it, since no token attends to those after it."""
    max_length = max(map(len, rows))
    return torch.tensor([[*row, *[row[-1]] * (max_length - len(row))] for row in rows], device=device)


def compute_log_probabilities(
    logits: torch.Tensor, tokens: torch.Tensor, sampling: SamplingDistribution
) -> torch.Tensor:
    """Return the natural log of the probability of sampling each of `tokens`, given the `logits` that predict it.

    Top-k and top-p treat tokens of equal probability equally.
    """
    log_probs = apply_top_k(logits.float() / sampling.temperature, sampling.top_k).log_softmax(-1)
    target_log_probs = log_probs.gather(1, tokens[:, None])
    if sampling.top_p < 1:
        probs = log_probs.exp()
        is_in_nucleus = (probs * (log_probs > target_log_probs)).sum(-1) < sampling.top_p
        target_log_probs[is_in_nucleus] -= _compute_nucleus_mass(probs[is_in_nucleus], sampling.top_p).log()
        target_log_probs[~is_in_nucleus] = -math.inf
    return target_log_probs[:, 0]


def _compute_nucleus_mass(probs: torch.Tensor, top_p: float) -> torch.Tensor:
    """Return the total probability of each row's nucleus. Most are small, so the top-k grows only as needed."""
    top_probs = probs.amax(-1, keepdim=True)
    while top_probs.shape[-1] < probs.shape[-1] and (top_probs.sum(-1) < top_p).any():
        top_probs = probs.topk(min(top_probs.shape[-1] * 32, probs.shape[-1])).values
    nucleus_size = (top_probs.cumsum(-1) - top_probs < top_p).sum(-1, keepdim=True)
    min_prob = top_probs.gather(1, nucleus_size - 1)
    return (probs * (probs >= min_prob)).sum(-1, keepdim=True)
