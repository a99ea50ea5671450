"""A generation prepared for the leak search: its words, its spellings, and its overlap with the prompt."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from propme.formats.results import Generation, Leak
from propme.index.search.decoding import PackedTexts
from propme.index.search.query import Query
from propme.metrics.thresholds import MIN_PASSAGE_TOKENS
from propme.runtime.array_types import Int64Array
from propme.runtime.jit import HASH_MULTIPLIER, int64, kernel, uint64
from propme.runtime.offsets import compute_offsets
from propme.runtime.sorting import contains_value
from propme.text.words import Words, convert_to_char_offsets, split_texts, split_words
from propme.tracing.leaks.loops import find_periods
from propme.tracing.leaks.spellings import Spelling, iter_spellings
from propme.tracing.lookup import Lookup
from propme.tracing.recall.words import locate_words
from propme.tracing.spans import CharOffsets

_OVERLAP_NGRAM_WORDS = 4  # A word overlaps the prompt if it is in an n-gram of this length that the prompt contains.
_MAX_OVERLAP_GAP = 16  # So does a prompt word in a gap of up to this many words between two such n-grams.
_MIN_FIELD_WORDS, _MIN_FIELD_FRACTION = 3, 0.1  # Fewer novel words within an overlap only correct the prompt's text.


class EncodedSpelling:
    """A spelling of a generation, with its tokens and their corpus matches."""

    def __init__(self, lookup: Lookup, spelling: Spelling, query: Query) -> None:
        self.text, self.word_starts, self.word_ends = spelling
        self.query = query
        token_offsets = lookup.tokenizer.get_char_offsets(self.text, query.ids, query.decoded_bytes)
        self.offsets = CharOffsets(self.text, *token_offsets)

    def get_token_range(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of the tokens that cover words `start` to `end`."""
        first = self.offsets.ceil.searchsorted(self.word_starts[start], "right") - 1
        return int(first), int(self.offsets.floor.searchsorted(self.word_ends[end - 1]))


class GenerationText(EncodedSpelling):
    """A generation in its own spelling, with its prompt."""

    def __init__(self, lookup: Lookup, generation: Generation, words: Words, query: Query) -> None:
        super().__init__(lookup, Spelling(generation.text, words.starts, words.ends), query)
        self._lookup, self.words, self.word_hashes, self.prompt = lookup, words, words.hashes, generation.prompt or ""

    @cached_property
    def other_spellings(self) -> list[EncodedSpelling]:
        """The spellings in which a source that has other formatting may be found."""
        return encode_other_spellings(self._lookup, [self])[0]

    @cached_property
    def is_novel(self) -> np.ndarray:
        """For each word, whether it does not overlap the prompt."""
        if not self.prompt:
            return np.ones(len(self.word_hashes), bool)
        return ~mark_prompt_overlap(self.word_hashes, split_words(self.prompt).hashes)

    @cached_property
    def _word_lengths(self) -> np.ndarray:
        return self.word_ends - self.word_starts + 1

    @cached_property
    def _periods(self) -> np.ndarray:
        return find_periods(self.word_hashes, self._word_lengths)

    def get_word_range(self, char_start: int, char_end: int) -> tuple[int, int]:
        """Return the range of the words that overlap characters `char_start` to `char_end`."""
        return int(self.word_ends.searchsorted(char_start, "right")), int(self.word_starts.searchsorted(char_end))

    def compute_unrepeated_fraction(self, start: int, end: int) -> float:
        """Return the fraction, by length, of words `start` to `end` that is left if each loop counts only once."""
        periods, lengths = self._periods[start:end], self._word_lengths[start:end]
        if not np.count_nonzero(periods):  # Fast path for nearly all texts.
            return 1.0
        is_repeat = (periods > 0) & (periods <= np.arange(end - start))
        return float(1 - lengths[is_repeat].sum() / lengths.sum()) if is_repeat.any() else 1.0

    def count_novel_words(self, leaks: list[Leak], starts: np.ndarray, ends: np.ndarray) -> int:
        """Return how many of the words at the character offsets `starts` to `ends` are novel and overlap `leaks`."""
        is_leaked = np.zeros(len(starts), bool)
        for leak in leaks:
            is_leaked[ends.searchsorted(leak.char_start, "right") : starts.searchsorted(leak.char_end)] = True
        if self.prompt:  # Punctuation that stands alone is novel if the word before it is.
            is_leaked &= np.append(True, self.is_novel)[self.word_starts.searchsorted(ends)]
        return int(np.count_nonzero(is_leaked))

    def has_novel_content(self, start: int, end: int, token_count: int, is_record: bool) -> bool:
        """Return whether words `start` to `end`, which span `token_count` tokens, are not just prompt overlap.

        They qualify if some window of `MIN_PASSAGE_TOKENS` tokens is mostly novel, or if novel words fill in a template
        from the prompt.
        """
        if not self.prompt:
            return True
        is_novel = self.is_novel[start:end]
        window_length = -(-len(is_novel) * min(MIN_PASSAGE_TOKENS, token_count) // token_count)
        novel_prefix_counts = np.concatenate([[0], is_novel.cumsum()])
        if 2 * (novel_prefix_counts[window_length:] - novel_prefix_counts[:-window_length]).max() > window_length:
            return True
        if is_record:
            return bool(novel_prefix_counts[-1] >= _MIN_FIELD_WORDS)
        overlap_positions = np.flatnonzero(~is_novel)
        field_words = novel_prefix_counts[overlap_positions[-1]] - novel_prefix_counts[overlap_positions[0]]
        return bool(field_words >= _MIN_FIELD_WORDS and field_words > _MIN_FIELD_FRACTION * len(is_novel))


def build_generation_texts(
    lookup: Lookup, generations: Sequence[Generation], token_ids: Sequence[np.ndarray]
) -> list[GenerationText]:
    """Return the `GenerationText` of each of `generations`, given its `token_ids`."""
    words, queries = split_texts([generation.text for generation in generations]), lookup.build_queries(token_ids)
    return [GenerationText(lookup, *fields) for fields in zip(generations, words, queries, strict=True)]


def encode_other_spellings(lookup: Lookup, texts: Sequence[GenerationText]) -> list[list[EncodedSpelling]]:
    """Return the `other_spellings` of each of `texts`, from one corpus search."""
    spellings_by_text = [list(iter_spellings(text.text, text.words)) for text in texts]
    token_ids = [lookup.tokenizer.encode_fast(item.text) for spellings in spellings_by_text for item in spellings]
    queries = iter(lookup.build_queries(token_ids) if token_ids else ())
    return [[EncodedSpelling(lookup, item, next(queries)) for item in spellings] for spellings in spellings_by_text]


def count_leaked_words(texts: Sequence[GenerationText], leaks_by_text: Sequence[list[Leak]]) -> list[int]:
    """Return the number of novel words that each text's leaks cover, in the words of `Trace.words`."""
    if not any(leaks_by_text):
        return [0] * len(texts)
    strings = [text.text if leaks else "" for text, leaks in zip(texts, leaks_by_text, strict=True)]
    packed_texts, char_offsets = PackedTexts.from_strings(strings), compute_offsets(strings).tolist()
    words = locate_words(packed_texts)
    starts, ends = convert_to_char_offsets(packed_texts.data, char_offsets[-1], words.starts, words.ends)
    word_ranges = itertools.pairwise(words.text_offsets.tolist())
    return [
        text.count_novel_words(leaks, starts[first:stop] - offset, ends[first:stop] - offset) if leaks else 0
        for text, leaks, (first, stop), offset in zip(texts, leaks_by_text, word_ranges, char_offsets, strict=False)
    ]


def mark_prompt_overlap(words: np.ndarray, prompt: np.ndarray) -> np.ndarray:
    """Return bool[n]: whether each of `words` overlaps `prompt`. Both are int64 word hashes."""
    return _mark_overlap(words, _hash_ngrams(words), np.sort(prompt), np.sort(_hash_ngrams(prompt)))


@kernel
def _hash_ngrams(words: Int64Array) -> np.ndarray:
    """Return the int64 hash of each n-gram of `_OVERLAP_NGRAM_WORDS` of the hashes `words`."""
    ngram_hashes = np.empty(max(len(words) - _OVERLAP_NGRAM_WORDS + 1, 0), np.int64)
    for start in range(len(ngram_hashes)):
        ngram_hash = uint64(0)
        for position in range(start, start + _OVERLAP_NGRAM_WORDS):
            ngram_hash = (ngram_hash ^ uint64(words[position])) * HASH_MULTIPLIER + (ngram_hash >> uint64(32))
        ngram_hashes[start] = int64(ngram_hash)
    return ngram_hashes


@kernel
def _mark_overlap(
    words: Int64Array, ngrams: Int64Array, prompt_words: Int64Array, prompt_ngrams: Int64Array
) -> np.ndarray:
    """Return the result of `mark_prompt_overlap`, from the hashes of words and n-grams. The prompt's are sorted."""
    is_overlap = np.zeros(len(words), np.bool_)
    end = -_MAX_OVERLAP_GAP - 1  # End of the previous overlap.
    for start, ngram_hash in enumerate(ngrams):
        if contains_value(prompt_ngrams, ngram_hash):
            for position in range(end if start - end <= _MAX_OVERLAP_GAP else start, start):
                is_overlap[position] = contains_value(prompt_words, words[position])
            end = start + _OVERLAP_NGRAM_WORDS
            for position in range(start, end):
                is_overlap[position] = True
    return is_overlap
