"""The matches between a generation and documents, and the rules that decide which of them are leaks."""

from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import numpy as np

from propme.metrics.thresholds import MAX_RARE_COPIES, MIN_PASSAGE_TOKENS, MIN_RECORD_TOKENS
from propme.tracing.leaks.generation_text import GenerationText
from propme.tracing.leaks.seeds import select_terms
from propme.tracing.leaks.similarity import get_token_letters
from propme.tracing.leaks.sources import HITS_PER_PROBE, DocumentSpan
from propme.tracing.longest_copy import MIN_DISTINCT_TOKENS, count_distinct_per_window
from propme.tracing.lookup import Lookup

# The minimum number of tokens with a letter or a digit, so that a few words among symbols are no leak.
_MIN_PASSAGE_WORD_TOKENS, _MIN_RECORD_WORD_TOKENS = 15, 8


class Match(Protocol):
    """A word range of a generation, and a document span that it matches."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def edits(self) -> int:
        """An upper bound on the word edit distance."""

    @property
    def doc_ix(self) -> int: ...
    @property
    def source(self) -> DocumentSpan: ...
    @property
    def doc_ids(self) -> np.ndarray:
        """The tokens of `source`."""


def count_overlap(first: Match, second: Match) -> int:
    """Return the number of generation words that `first` and `second` both cover."""
    return max(min(first.end, second.end) - max(first.start, second.start), 0)


def is_eligible(
    lookup: Lookup, generation_text: GenerationText, start: int, end: int, doc_ids: np.ndarray, is_record: bool
) -> bool:
    """Return whether a match of words `start` to `end` with `doc_ids` can be a leak.

    It must be long enough without the repeats of a loop, and must be neither symbols nor prompt overlap.
    """
    min_tokens = MIN_RECORD_TOKENS if is_record else MIN_PASSAGE_TOKENS
    min_word_tokens = _MIN_RECORD_WORD_TOKENS if is_record else _MIN_PASSAGE_WORD_TOKENS
    unrepeated_fraction = generation_text.compute_unrepeated_fraction(start, end)
    word_token_count = int(np.count_nonzero(get_token_letters(lookup.tokenizer).suffixes[doc_ids]))
    return (
        start < end
        and unrepeated_fraction * len(doc_ids) >= min_tokens
        and unrepeated_fraction * word_token_count >= min_word_tokens
        and has_min_distinct_tokens(doc_ids)
        and generation_text.has_novel_content(start, end, len(doc_ids), is_record)
    )


def has_min_distinct_tokens(ids: np.ndarray) -> bool:
    """Return whether some window of `MIN_PASSAGE_TOKENS` tokens in `ids` has `MIN_DISTINCT_TOKENS` distinct tokens.

    For a short `ids`, half of its length suffices.
    """
    min_distinct = min(MIN_DISTINCT_TOKENS, (len(ids) + 1) // 2)
    if len(set(ids[:MIN_PASSAGE_TOKENS].tolist())) >= min_distinct:  # Fast path for nearly all texts.
        return True
    return bool((count_distinct_per_window(ids, MIN_PASSAGE_TOKENS) >= min_distinct).any())


class TermFrequencies:
    """The number of documents that contain each term of a generation, in any of its spellings.

    The corpus is searched on first use, since few generations need it.
    """

    def __init__(self, lookup: Lookup, generation_text: GenerationText) -> None:
        self._lookup, self._generation_text = lookup, generation_text

    @cached_property
    def _terms(self) -> list[tuple[int, bytes, int]]:
        """The word hash, the token ids and the document count of each term."""
        terms = set()
        for spelling in (self._generation_text, *self._generation_text.other_spellings):
            ids = spelling.query.ids.astype(np.uint32)
            ngrams, word_hashes = select_terms(ids, self._lookup.tokenizer)
            counts = self._lookup.count_documents(spelling.query.ids, ngrams, HITS_PER_PROBE)
            term_ids = (ids[start:end].tobytes() for start, end in ngrams.tolist())
            terms |= set(zip(word_hashes.tolist(), term_ids, counts.tolist(), strict=True))
        return list(terms)

    @cached_property
    def _rare_terms(self) -> list[tuple[int, bytes]]:
        return [(word_hash, ids) for word_hash, ids, count in self._terms if 0 < count <= MAX_RARE_COPIES]

    @cached_property
    def _common_words(self) -> set[int]:
        return {word_hash for word_hash, _, count in self._terms if count > MAX_RARE_COPIES}

    @cached_property
    def _absent_words(self) -> set[int]:
        decode = self._lookup.tokenizer.decode
        absent_terms = [(word_hash, ids) for word_hash, ids, count in self._terms if not count]
        # A term of several words, in a script without spaces or case, is absent if any of them is edited.
        texts = ((word_hash, decode(np.frombuffer(ids, np.uint32))) for word_hash, ids in absent_terms)
        cased_words = {word_hash for word_hash, text in texts if text.lower() != text.upper()}
        return cased_words - {word_hash for word_hash, _, count in self._terms if count}

    def has_rare_word(self, word_hashes: set[int], doc_ids: np.ndarray) -> bool:
        """Return whether one of `word_hashes` is rare in the spelling that it has in `doc_ids`."""
        doc_bytes = doc_ids.astype(np.uint32).tobytes()
        return any(word_hash in word_hashes and ids in doc_bytes for word_hash, ids in self._rare_terms)

    def find_absent_words(self, word_hashes: set[int]) -> set[int]:
        """Return those of `word_hashes` that the corpus lacks in every searched spelling."""
        return word_hashes & self._absent_words

    def are_common(self, word_hashes: Iterable[int]) -> bool:
        """Return whether each of `word_hashes` is in more than `MAX_RARE_COPIES` documents."""
        return self._common_words.issuperset(word_hashes)
