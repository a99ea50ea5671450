"""Add a reference model's scores to scored records: by token, or by text if it has another tokenizer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from propme.attacks.scoring.encoding import EncodedText, encode_record, get_covered_mask
from propme.attacks.scoring.records import ModelScores, join_scored_tokens, round_log_probs, score_groups
from propme.errors import PropMeError
from propme.formats.record_scores import TEMPLATE_TURN, ScoredRecord
from propme.generation.backend import Backend

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

_MIN_WEIGHT = 1e-9  # Tokens that all have a probability of 1 share a log-probability equally.


def add_token_scores(reference: Backend, model_scores: Sequence[ModelScores]) -> list[ScoredRecord]:
    """Return the records of `model_scores` with the scores of `reference` for the same tokens."""
    reference_scores = score_groups(reference, [scores.sequences for scores in model_scores])
    for (scored, _), (log_probs, is_top) in zip(model_scores, reference_scores, strict=True):
        scored.reference_log_probs, scored.reference_is_top = round_log_probs(log_probs), is_top.tolist()
    return [scores.scored for scores in model_scores]


def add_text_scores(
    reference: Backend, template_arguments: Mapping[str, Any], model_scores: Sequence[ModelScores]
) -> list[ScoredRecord]:
    """Return the records of `model_scores` with the scores of `reference` for its own tokens of the same text."""
    assert reference.tokenizer
    records = [scores.scored for scores in model_scores]
    encodings = [_encode_scored_text(reference.tokenizer, scored, template_arguments) for scored in records]
    reference_scores = score_groups(reference, [[text.ids for text in texts] for texts in encodings])
    for scored, texts, (log_probs, _) in zip(records, encodings, reference_scores, strict=True):
        scored.reference_log_probs = round_log_probs(project_log_probs(join_scored_tokens(texts), log_probs, scored))
    return records


def _encode_scored_text(
    tokenizer: "ModelTokenizer", scored: ScoredRecord, template_arguments: Mapping[str, Any]
) -> list[EncodedText]:
    """Encode the part of a record that the model scored, in the model's format unless that omits some of the part."""
    record = scored.record
    is_scored = get_covered_mask(len(record.text), scored.starts, scored.ends)
    candidates = [encode_record(tokenizer, record, "document")]
    with suppress(PropMeError):  # The reference has no chat template, or it rejects the conversation.
        candidates.insert(0, encode_record(tokenizer, record, scored.prompt_format, template_arguments))

    def count_covered_characters(texts: list[EncodedText]) -> int:
        tokens = join_scored_tokens(texts)
        return int((get_covered_mask(len(record.text), tokens.starts, tokens.ends) & is_scored).sum())

    scored_end = max(scored.ends, default=0)
    return [
        text.truncate(next((index for index, start in enumerate(text.starts) if start >= scored_end), len(text.ids)))
        for text in max(candidates, key=count_covered_characters)
    ]


def project_log_probs(tokens: EncodedText, log_probs: np.ndarray, scored: ScoredRecord) -> np.ndarray:
    """Return the `log_probs` of a reference's `tokens` as values for the tokens of `scored`.

    The text is split at the token boundaries that both share. The reference's sum over each segment is divided in
    proportion to the model's log-probabilities, so the two models' difference has one sign within a segment. Where the
    reference has no token, as at the start of a document, the difference is 0.
    """
    text_length = len(scored.record.text)
    starts, ends = np.array(tokens.starts + scored.starts, int), np.array(tokens.ends + scored.ends, int)
    is_inside_token = get_covered_mask(text_length + 1, np.minimum(starts + 1, ends).tolist(), ends.tolist())
    # Segment 0 is that of the template tokens.
    segments = np.where(np.array(tokens.turns + scored.turns) == TEMPLATE_TURN, 0, np.cumsum(~is_inside_token)[starts])
    reference_segments, model_segments = np.split(segments, [len(tokens.ids)])

    model_log_probs = np.array(scored.log_probs)
    weights = _MIN_WEIGHT - model_log_probs
    fractions = weights / np.bincount(model_segments, weights)[model_segments]
    projected = fractions * np.bincount(reference_segments, log_probs, text_length + 2)[model_segments]
    has_reference = np.isin(model_segments, reference_segments)
    return np.where(model_segments == 0, 0.0, np.where(has_reference, projected, model_log_probs))
