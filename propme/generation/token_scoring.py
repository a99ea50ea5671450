"""Score each token of a sequence after the tokens before it, on any backend and at any length."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from propme.generation.backend import Backend, ScoringUnavailableError, TokenScores, TokenSequence, is_encoder_decoder

MIN_LOG_PROB = -9999.0  # Replaces -inf, which JSON cannot represent. vLLM returns the same value.
_PROBE_TEXT = "The ferry left before the rain came."


def check_can_score(backend: Backend) -> None:
    """Raise ScoringUnavailableError unless `backend` can score every token of a text."""
    if is_encoder_decoder(backend):
        raise ScoringUnavailableError("An encoder-decoder model gives no probabilities for the tokens of its input.")
    if not backend.tokenizer:
        raise ScoringUnavailableError(
            "No tokenizer of the served model could be loaded, so the server cannot be sent tokens to score.",
            "Load the model locally, or serve it with vLLM or SGLang and name its tokenizer.",
        )
    score_sequences(backend, [TokenSequence(backend.tokenizer.encode_prompt(_PROBE_TEXT))])


def score_sequences(backend: Backend, sequences: Sequence[TokenSequence]) -> list[TokenScores]:
    """Return the scores of `ids[scored_from:]` for each of `sequences`, in order."""
    # A server generates one token after the sequence that it scores.
    max_length = backend.context_length - 1 if backend.context_length else None
    windows = [list(iter_windows(sequence, max_length)) for sequence in sequences]
    window_scores = iter(backend.score_tokens(list(itertools.chain.from_iterable(windows))))
    return [concatenate_scores(list(itertools.islice(window_scores, len(group)))) for group in windows]


def iter_windows(sequence: TokenSequence, max_length: int | None) -> Iterator[TokenSequence]:
    """Yield sequences of at most `max_length` tokens that together score each token of `sequence` once.

    Beyond the first `max_length` tokens, each has at least half a window of context. Every window starts with the first
    token, since many models predict poorly without their start token.
    """
    ids, position = sequence
    max_length = max_length or len(ids)
    if position < min(len(ids), max_length):
        yield TokenSequence(ids[:max_length], position)
    context_length = max_length // 2
    for start in range(max(position, max_length), len(ids), max(max_length - context_length - 1, 1)):
        end = start + max_length - context_length - 1
        yield TokenSequence(ids[:1] + ids[start - context_length : end], context_length + 1)


def concatenate_scores(parts: list[TokenScores]) -> TokenScores:
    """Join `parts`, with log-probabilities as finite float64 values."""
    log_probs = np.concatenate([np.empty(0), *(part.log_probs for part in parts)])
    is_top = np.concatenate([np.empty(0, bool), *(part.is_top for part in parts)])
    return TokenScores(log_probs.clip(MIN_LOG_PROB, 0), is_top)
