"""Reduce a record's token log-probabilities to its membership scores."""

from typing import NamedTuple

import numpy as np

from propme.formats.membership import TurnSelection
from propme.formats.record_scores import TEMPLATE_TURN, ScoredRecord
from propme.readers.roles import ASSISTANT

FeatureKey = tuple[str, TurnSelection]


class RecordFeatures(NamedTuple):
    """The features of one record. A key is missing if the record has no such turn, or there is no reference."""

    is_training: bool
    doc_ix: int
    copies: int
    vocabulary: np.ndarray  # The distinct token ids of its turns.
    scores: dict[FeatureKey, float]  # A higher score indicates a training record.
    confounds: dict[FeatureKey, float]  # These do not depend on the audited model.


def compute_features(scored: ScoredRecord) -> RecordFeatures:
    """Return the features of `scored`, from the tokens of its turns. Tokens of the prompt format are ignored."""
    record, token_turns = scored.record, np.array(scored.turns, int)
    reply_turns = [index for index, turn in enumerate(record.turns) if turn.role == ASSISTANT]
    masks: dict[TurnSelection, np.ndarray] = {
        "all turns": token_turns != TEMPLATE_TURN,
        "replies": np.isin(token_turns, reply_turns),
    }
    vocabulary = np.unique(np.array(scored.token_ids, np.int32)[masks["all turns"]])
    features = RecordFeatures(record.is_training, record.doc_ix, record.copies, vocabulary, scores={}, confounds={})
    for turns, mask in masks.items():
        if not mask.any():
            continue
        log_probs = np.array(scored.log_probs)[mask]
        features.scores["loss", turns] = float(log_probs.mean())
        features.confounds["length", turns] = len(log_probs)
        if scored.reference_log_probs is not None:
            reference_log_probs = np.array(scored.reference_log_probs)[mask]
            gains = log_probs - reference_log_probs
            features.scores["reference", turns] = float(gains.mean())
            features.scores["error zone", turns] = _compute_error_zone_score(gains[~np.array(scored.is_top)[mask]])
            features.confounds["reference loss", turns] = float(reference_log_probs.mean())
    return features


def _compute_error_zone_score(gains: np.ndarray) -> float:
    """Return P / (P + N), where P and N are the absolute sums of the positive and the negative `gains`.

    It ranks records as P / N does (arXiv:2601.12104), and is finite. If N is 0, it is 1 + P. Such records rank
    highest, and are not tied: a tie with held-out records would leave no threshold with a low false positive rate.
    """
    positive_sum, negative_sum = gains[gains > 0].sum(), -gains[gains < 0].sum()
    return float(positive_sum / (positive_sum + negative_sum) if negative_sum else 1 + positive_sum)
