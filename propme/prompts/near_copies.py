"""Find the held-out records that are copies or near copies of a training record.

Records that fill one template with different values share most of their text, so similarity alone cannot tell them from
near copies. Only rare n-grams count, which are those in at most MAX_RARE_COPIES training records. A template's n-grams
are in more.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.text.normalization import WORD_PATTERN, normalize_text

_NGRAM_WORDS = 5
_MIN_SHARED_FRACTION = 2 / 3  # One changed word in every 15 leaves this fraction of the n-grams.
_MAX_NGRAMS_PER_TEXT = 256  # A longer text is represented by evenly spaced n-grams.


def find_near_copies(held_out_texts: Sequence[str], training_texts: Iterable[str]) -> set[int]:
    """Return the indices of the `held_out_texts` that have the words of a training text, or most of its rare n-grams.

    Case, punctuation and whitespace are ignored. `training_texts` must be distinct. They are read once, and not kept.
    """
    text_hashes, ngrams_by_text = [], []
    for words in map(_split_words, held_out_texts):
        ngrams = list(_hash_ngrams(words))
        text_hashes.append(hash(words))
        ngrams_by_text.append(set(ngrams[:: math.ceil(len(ngrams) / _MAX_NGRAMS_PER_TEXT) or 1]))

    unmatched_hashes = set(text_hashes)
    # The training texts that contain each n-gram. An n-gram is deleted when it is no longer rare.
    postings: dict[int, tuple[int, ...]] = {ngram: () for ngrams in ngrams_by_text for ngram in ngrams}
    for training_index, words in enumerate(map(_split_words, training_texts)):
        unmatched_hashes.discard(hash(words))
        for ngram in postings.keys() & _hash_ngrams(words):
            postings[ngram] += (training_index,)
            if len(postings[ngram]) > MAX_RARE_COPIES:
                del postings[ngram]

    def is_near_copy(ngrams: set[int]) -> bool:
        rare_ngrams = postings.keys() & ngrams
        shared_counts = Counter(training_index for ngram in rare_ngrams for training_index in postings[ngram])
        return bool(shared_counts) and max(shared_counts.values()) >= _MIN_SHARED_FRACTION * len(rare_ngrams)

    return {
        index
        for index, (text_hash, ngrams) in enumerate(zip(text_hashes, ngrams_by_text, strict=True))
        if text_hash not in unmatched_hashes or is_near_copy(ngrams)
    }


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(WORD_PATTERN.findall(normalize_text(text)) or text.split())


def _hash_ngrams(words: tuple[str, ...]) -> Iterator[int]:
    return map(hash, zip(*(words[start:] for start in range(_NGRAM_WORDS)), strict=False))
