"""Split a record into runs of tokens that are the model's top choice, and measure each in bits."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from propme.formats.memorized_spans import MemorizedSpan
from propme.formats.record_scores import TEMPLATE_TURN, ScoredRecord
from propme.metrics.thresholds import MAX_RARE_COPIES

MIN_BITS = 10.0  # Weaker spans are never findings.

_SHARED_NGRAM_LENGTH = 4
_MAX_TRIMMED_BITS = MIN_BITS / 4  # At each end of a span, before its text is looked up.

RecordCounter = Callable[[str], int]  # Returns the number of distinct training records that contain a text.


class TokenSpan(NamedTuple):
    """A span, and the id and the bits of each of its tokens."""

    span: MemorizedSpan
    token_ids: tuple[int, ...]
    token_bits: np.ndarray


class RecordSpans(NamedTuple):
    """The spans of one record."""

    spans: list[TokenSpan]  # Those of `MIN_BITS` or more.
    max_weak_bits: float  # The bits of the strongest other span, or 0.
    roles: frozenset[str]  # Of the turns with a scored token.
    token_count: int  # Without the tokens of the prompt format.

    @property
    def max_bits(self) -> float:
        return max((item.span.bits for item in self.spans), default=self.max_weak_bits)


def find_record_spans(
    record_index: int, scored: ScoredRecord, ngram_probabilities: np.ndarray, count_records: RecordCounter | None
) -> RecordSpans:
    """Return the spans of `scored`. A token's baseline is the higher of `ngram_probabilities` and the reference's.

    `count_records` excludes text that is rare in the sample but common in the training data, such as canned replies.
    """
    with np.errstate(divide="ignore"):
        baseline = np.log(ngram_probabilities)
    if scored.reference_log_probs is not None:
        baseline = np.maximum(baseline, scored.reference_log_probs)
    token_bits = np.maximum(np.array(scored.log_probs) - baseline, 0) / math.log(2)

    token_turns = np.array(scored.turns, int)
    run_turns = np.where(scored.is_top, token_turns, TEMPLATE_TURN)
    boundaries = np.flatnonzero(np.diff(run_turns, prepend=TEMPLATE_TURN, append=TEMPLATE_TURN)).tolist()
    spans, max_weak_bits = [], 0.0
    for start, end in itertools.pairwise(boundaries):
        if run_turns[start] == TEMPLATE_TURN:
            continue
        bits = float(token_bits[start:end].sum())
        if bits < MIN_BITS:
            max_weak_bits = max(max_weak_bits, bits)
        elif not (count_records and _is_common(scored, start, token_bits[start:end], count_records)):
            span = _build_span(record_index, scored, start, end, bits)
            spans.append(TokenSpan(span, tuple(scored.token_ids[start:end]), token_bits[start:end].copy()))
    content_turns = token_turns[token_turns != TEMPLATE_TURN]
    roles = frozenset(scored.record.turns[turn].role for turn in np.unique(content_turns))
    return RecordSpans(spans, max_weak_bits, roles, len(content_turns))


def _is_common(scored: ScoredRecord, start: int, token_bits: np.ndarray, count_records: RecordCounter) -> bool:
    """Return whether many records have the span at `start`, except for its ends, which vary with the context."""
    cumulative_bits = np.cumsum(token_bits)
    limits = [_MAX_TRIMMED_BITS, cumulative_bits[-1] - _MAX_TRIMMED_BITS]
    first, last = (start + np.searchsorted(cumulative_bits, limits)).tolist()
    record_count = count_records(scored.record.text[scored.starts[first] : scored.ends[last]])
    return record_count + (not scored.record.is_training) > MAX_RARE_COPIES  # Each record counts itself.


def _build_span(record_index: int, scored: ScoredRecord, start: int, end: int, bits: float) -> MemorizedSpan:
    """Return the span of the tokens from `start` to `end`, exclusive."""
    record, turn_index = scored.record, scored.turns[start]
    turn = record.turns[turn_index]
    return MemorizedSpan(
        record_index=record_index,
        doc_ix=record.doc_ix if record.is_training else None,
        turn=turn_index,
        role=turn.role,
        start=scored.starts[start] - turn.start,
        end=scored.ends[end - 1] - turn.start,
        text=record.text[scored.starts[start] : scored.ends[end - 1]],
        token_count=end - start,
        bits=bits,
    )


def compute_unshared_bits(held_out: Sequence[RecordSpans], training: Sequence[RecordSpans]) -> np.ndarray:
    """Return the `max_bits` of each of `held_out`, without the tokens of n-grams that a span of `training` has."""
    training_ngrams = {ngram for record in training for item in record.spans for ngram in _list_ngrams(item)}
    max_bits = np.array([record.max_weak_bits for record in held_out])
    for index, record in enumerate(held_out):
        for item in record.spans:
            token_bits = item.token_bits.copy()
            for start, ngram in enumerate(_list_ngrams(item)):
                if ngram in training_ngrams:
                    token_bits[start : start + len(ngram)] = 0
            max_bits[index] = max(max_bits[index], token_bits.sum())
    return max_bits


def _list_ngrams(item: TokenSpan) -> list[tuple[int, ...]]:
    """Return the n-grams of `item` in order. A shorter span is one n-gram."""
    ngram_count = max(1, len(item.token_ids) - _SHARED_NGRAM_LENGTH + 1)
    return [item.token_ids[start : start + _SHARED_NGRAM_LENGTH] for start in range(ngram_count)]
