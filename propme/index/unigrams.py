"""The unigram probability file that stage 02 writes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from propme.errors import PropMeError
from propme.index.index import Index
from propme.index.token_counts import count_tokens
from propme.readers.streams import read_json
from propme.text.tokenizer import Tokenizer

_CHECK_SAMPLE_SIZE = 24  # Tokens of a probability file that are compared with the index.
# In the unigram files published with the paper, each probability is the token id divided by the sum of all ids.
TOKEN_IDS, TOKEN_COUNTS = "token ids", "token counts"
_SUM_OF_IDS = sum(range(1 << 16))


def describe_tokens(index: Index) -> dict[str, dict[str, Any]]:
    """Return the content of the probability file: text, `log_prob` and `prob` by id, for each token of `index`."""
    entries, counts = {}, index.token_counts
    for token in np.flatnonzero(counts).tolist():
        probability = int(counts[token]) / index.tokens
        text = index.tokenizer.token_bytes[token].decode(errors="replace")
        entries[str(token)] = {"token": text, "log_prob": math.log(probability), "prob": probability}
    return entries


def _read_probabilities(tokenizer: Tokenizer, path: Path) -> np.ndarray:
    probabilities = np.zeros(len(tokenizer.token_bytes))
    try:
        for token, entry in read_json(path).items():
            if int(token) < len(probabilities):
                probabilities[int(token)] = entry["prob"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise PropMeError(
            f"{path} is not a file of unigram probabilities; create one with compute_unigrams.py"
        ) from None
    return probabilities


def _is_proportional_to_ids(probabilities: np.ndarray) -> bool:
    return np.allclose(probabilities * _SUM_OF_IDS, np.arange(len(probabilities)))


def get_unigram_source(tokenizer: Tokenizer, path: Path | None) -> str:
    """Return what the probabilities in `path` are proportional to: `TOKEN_IDS` or `TOKEN_COUNTS`."""
    return TOKEN_IDS if path and _is_proportional_to_ids(_read_probabilities(tokenizer, path)) else TOKEN_COUNTS


def load_token_probabilities(index: Index, path: Path | None = None) -> np.ndarray:
    """Return the probability of each token id, from the file `path` if it is set, or else from `index`."""
    if path is None:
        return index.token_counts / index.tokens
    count_in_index = partial(count_tokens, index.engine)
    return read_verified_probabilities(path, index.tokenizer, count_in_index, index.tokens, index.documents)


def read_verified_probabilities(
    path: Path,
    tokenizer: Tokenizer,
    count_in_corpus: Callable[[np.ndarray], np.ndarray],
    token_count: int,
    document_count: int,
) -> np.ndarray:
    """Read the probabilities in `path`, and verify a sample against the corpus with `count_in_corpus`.

    `token_count` includes one separator per document. A file that is proportional to token ids is not verified.
    """
    probabilities = _read_probabilities(tokenizer, path)
    if _is_proportional_to_ids(probabilities):
        return probabilities
    ids_by_rank = np.argsort(-probabilities)
    sample = ids_by_rank[np.geomspace(1, len(ids_by_rank), _CHECK_SAMPLE_SIZE).astype(int) - 1]
    file_counts = np.array([*probabilities[sample], probabilities.sum()]) * token_count
    if not np.allclose(file_counts, [*count_in_corpus(sample), token_count - document_count], rtol=1e-9, atol=0.01):
        raise PropMeError(f"{path} was computed from another corpus than this one; omit it or recompute it")
    return probabilities
