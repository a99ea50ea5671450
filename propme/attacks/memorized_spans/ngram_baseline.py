"""The probability of each token according to text that is not private: templates, common values and repetition.

The counts pool training and held-out records, so a token's baseline does not depend on which set its record is in.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from propme.metrics.thresholds import MAX_RARE_COPIES

# Each length after 1 doubles the last. Short contexts alone are ambiguous inside a long template.
_CONTEXT_LENGTHS = (0, 1, 2, 4, 8, 16, 32)
_REPETITION_CONTEXT_LENGTH = 2


def compute_ngram_probabilities(sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the baseline probability of each token of `sequences`, the token ids of each record, in linear time.

    It is the highest relative frequency of the token after one of its contexts in the other records. An n-gram counts
    only if more than `MAX_RARE_COPIES` records have it, so the few records with a private value do not explain each
    other. A token that repeats an earlier trigram of its own record can be copied, and has probability 1.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.concatenate(sequences).astype(np.int64)
    records = np.repeat(np.arange(len(sequences)), lengths)
    positions = np.arange(len(tokens)) - (np.cumsum(lengths) - lengths)[records]

    def shift_ids(ids: np.ndarray, distance: int) -> np.ndarray:
        """Return 1 + the id that is `distance` tokens earlier, or 0 if that is before the record's start."""
        return np.where(positions >= distance, np.roll(ids, distance) + 1, 0)

    probabilities, contexts = np.zeros(len(tokens)), np.zeros_like(tokens)
    for length in _CONTEXT_LENGTHS:
        if length:
            contexts = (
                shift_ids(tokens, 1) if length == 1 else _encode_pairs(shift_ids(contexts, length // 2), contexts)
            )
        ngrams = _encode_pairs(contexts, tokens)
        record_ngrams = _encode_pairs(ngrams, records)
        is_first = np.diff(np.maximum.accumulate(record_ngrams), prepend=-1) > 0
        is_common = np.bincount(ngrams[is_first])[ngrams] > MAX_RARE_COPIES
        ngram_counts = _count_occurrences(ngrams) - _count_occurrences(record_ngrams)
        context_counts = _count_occurrences(contexts) - _count_occurrences(_encode_pairs(contexts, records))
        np.maximum(probabilities, ngram_counts / np.maximum(context_counts, 1), out=probabilities, where=is_common)
        if length == _REPETITION_CONTEXT_LENGTH:
            probabilities[~is_first] = 1
    return np.split(probabilities, np.cumsum(lengths)[:-1])


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return an id for each pair of non-negative 31-bit integers, numbered from 0 in order of first occurrence."""
    ids: np.ndarray = pa.array(first << 32 | second).dictionary_encode().indices.to_numpy()
    return ids.astype(np.int64)


def _count_occurrences(ids: np.ndarray) -> np.ndarray:
    return np.bincount(ids)[ids]
