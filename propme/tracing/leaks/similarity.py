"""Estimate which tokens of a document also occur in a generation, without decoding the document.

Each token is reduced to its *letters*: its bytes in lowercase, without whitespace or punctuation. A document token is
*similar* if the `_GRAM_BYTES` letters that end with it occur in the generation at about the same position. The measure
therefore depends on neither formatting nor tokenization.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from propme.runtime.array_types import BoolArray, ByteArray, Int64Array, ReadOnlyByteArray, UInt32Array, UInt64Array
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, uint64
from propme.text.tokenizer import Tokenizer

# A hit passes the filter if most tokens are similar in some document window of this length around it.
PASSAGE_FILTER_TOKENS, TURN_FILTER_TOKENS = 50, 14
SEED_CONTEXT_TOKENS = 6  # Added to the window's right side, which starts with the seed.
MIN_SIMILAR_FRACTION = 0.6
# Masks of the buckets in which a gram may occur: its own and both neighbours, or any.
ADJACENT_BUCKETS, ALL_BUCKETS = 0b111, 2**32 - 1
_GRAM_BYTES = 6
_GRAM_MASK = np.uint64(256**_GRAM_BYTES - 1)
_COUNT_SHIFT = np.uint64(8 * _GRAM_BYTES)
_BUCKET_BYTES = 32


class TokenLetters(NamedTuple):
    """The letters of each token of a vocabulary."""

    data: ByteArray  # Token t has the letters data[offsets[t] : offsets[t + 1]].
    offsets: Int64Array
    suffixes: UInt64Array  # Per token: letter count << _COUNT_SHIFT | last _GRAM_BYTES letters. 0 if none.
    is_whitespace: BoolArray


@lru_cache(maxsize=2)
def get_token_letters(tokenizer: Tokenizer) -> TokenLetters:
    """Return the letters of the tokens of `tokenizer`."""
    return TokenLetters(*_extract_letters(tokenizer.packed_token_bytes, tokenizer.packed_token_offsets))


def mark_similar_hits(
    ids: np.ndarray,
    query_ranges: np.ndarray,
    doc_ids: np.ndarray,
    hits: np.ndarray,
    tokenizer: Tokenizer,
    has_turns: bool,
) -> np.ndarray:
    """Return whether each of `hits`, from any number of generations, passes `has_similar_window`.

    ids, doc_ids: the concatenated token ids of the generations, and of the documents.
    query_ranges: int64[n, 3] rows of (generation start, seed start, generation end) in `ids`.
    hits: int64[n, 3] rows of (document start, hit position, document end) in `doc_ids`.
    """
    filter_length = TURN_FILTER_TOKENS if has_turns else PASSAGE_FILTER_TOKENS
    return _mark_similar_hits(ids, query_ranges, doc_ids, hits, get_token_letters(tokenizer), filter_length)


@kernel
def _extract_letters(token_bytes: ReadOnlyByteArray, token_offsets: UInt32Array) -> tuple[np.ndarray, ...]:
    """Return the fields of `TokenLetters`. Token t is token_bytes[token_offsets[t] : token_offsets[t + 1]] (uint8)."""
    token_count = len(token_offsets) - 1
    data, offsets = np.empty(len(token_bytes), np.uint8), np.zeros(token_count + 1, np.int64)
    suffixes, is_whitespace = np.zeros(token_count, np.uint64), np.ones(token_count, np.bool_)
    size = 0
    for token in range(token_count):
        position, end, suffix = int64(token_offsets[token]), int64(token_offsets[token + 1]), uint64(0)
        while position < end:
            byte, next_byte = token_bytes[position], token_bytes[position + 1] if position + 1 < end else 0
            is_whitespace[token] &= byte <= ord(" ")
            if byte == 0xC2 and next_byte:  # U+0080 to U+00BF: the no-break space, the soft hyphen and symbols.
                position += 2
            elif byte in (0xE2, 0xE3) and next_byte == 0x80:  # General and CJK punctuation.
                position += 3
            else:
                if byte >= 0x80 or ord("0") <= byte <= ord("9") or ord("a") <= byte | 32 <= ord("z"):
                    data[size] = byte if byte >= 0x80 else byte | 32
                    suffix, size = (suffix << uint64(8) | uint64(data[size])) & _GRAM_MASK, size + 1
                position += 1
        offsets[token + 1] = size
        suffixes[token] = uint64(size - offsets[token]) << _COUNT_SHIFT | suffix
    return data, offsets, suffixes, is_whitespace


@inline
def _get_slot(gram: int, gram_table: np.ndarray) -> int:
    return uint64(gram) * HASH_MULTIPLIER >> uint64(40) & uint64(len(gram_table) - 1)


@inline
def _get_bucket(position: int) -> int:
    """Return the bucket (0 to 31, cyclic) of `position`, an offset among the generation's letters."""
    return position // _BUCKET_BYTES & 31


@inline
def build_gram_table(ids: np.ndarray, letters: TokenLetters) -> tuple[np.ndarray, np.ndarray]:
    """Index the letters of the generation `ids`.

    Return a uint32 hash table from each gram to a bit mask of the buckets in which it ends, and the int64[n + 1] offset
    of each token among the letters.
    """
    slot_count = 1024
    while slot_count < 32 * len(ids):
        slot_count *= 2
    gram_table, letter_offsets = np.zeros(slot_count, np.uint32), np.zeros(len(ids) + 1, np.int64)
    gram, position = uint64(0), 0
    for token_index, token in enumerate(ids):
        for offset in range(letters.offsets[token], letters.offsets[token + 1]):
            gram, position = (gram << uint64(8) | uint64(letters.data[offset])) & _GRAM_MASK, position + 1
            gram_table[_get_slot(gram, gram_table)] |= 1 << _get_bucket(position)
        letter_offsets[token_index + 1] = position
    return gram_table, letter_offsets


@inline
def count_similar_tokens(
    doc_ids: np.ndarray,
    gram_table: np.ndarray,
    suffixes: np.ndarray,
    position: int,
    bucket_mask: int,
    similar_counts: np.ndarray,
) -> None:
    """Write the cumulative count of the similar tokens of `doc_ids` to `similar_counts` (int64[n + 1]).

    `doc_ids[0]` is aligned with the generation's letter `position`. A token without letters is similar if the previous
    token is. `suffixes` is that of `TokenLetters`.
    """
    gram, count = uint64(0), 0
    for token_index, token in enumerate(doc_ids):
        letter_count = suffixes[token] >> _COUNT_SHIFT
        gram = (gram << uint64(8) * min(letter_count, uint64(_GRAM_BYTES)) | suffixes[token]) & _GRAM_MASK
        position += int64(letter_count)
        buckets = int64(gram_table[_get_slot(gram, gram_table)])
        count += (buckets | buckets << 32) >> _get_bucket(position - _BUCKET_BYTES) & bucket_mask != 0
        similar_counts[token_index + 1] = count


@inline
def has_similar_window(
    doc_ids: np.ndarray,
    hit_index: int,
    seed_position: int,
    gram_table: np.ndarray,
    suffixes: np.ndarray,
    filter_length: int,
    similar_counts: np.ndarray,
) -> bool:
    """Return whether most tokens are similar in some `filter_length` consecutive `doc_ids`.

    `doc_ids[hit_index]` is aligned with the generation's letter `seed_position`. `similar_counts` is a buffer from
    `allocate_similar_counts`.
    """
    for token in doc_ids[:hit_index]:
        seed_position -= int64(suffixes[token] >> _COUNT_SHIFT)
    count_similar_tokens(doc_ids, gram_table, suffixes, seed_position, ADJACENT_BUCKETS, similar_counts)
    size, max_similar = min(filter_length, len(doc_ids)), 0
    for start in range(len(doc_ids) - size + 1):
        max_similar = max(max_similar, similar_counts[start + size] - similar_counts[start])
    return max_similar + 1 >= MIN_SIMILAR_FRACTION * size  # The first token's gram is incomplete.


@inline
def allocate_similar_counts() -> np.ndarray:
    """Return a buffer that fits the cumulative counts of any filter window."""
    return np.zeros(2 * PASSAGE_FILTER_TOKENS + SEED_CONTEXT_TOKENS + 1, np.int64)


@kernel
def _mark_similar_hits(
    ids: np.ndarray,
    query_ranges: np.ndarray,
    doc_ids: np.ndarray,
    hits: np.ndarray,
    letters: TokenLetters,
    filter_length: int,
) -> np.ndarray:
    """Return bool[n] for the arrays of `mark_similar_hits`. Consecutive rows of one generation share its gram table."""
    is_similar, similar_counts = np.empty(len(hits), np.bool_), allocate_similar_counts()
    gram_table, letter_offsets = build_gram_table(ids[:0], letters)
    for row, (doc_start, hit, doc_end) in enumerate(hits):
        text_start, seed_start, text_end = query_ranges[row]
        if row == 0 or text_start != query_ranges[row - 1, 0]:
            gram_table, letter_offsets = build_gram_table(ids[text_start:text_end], letters)
        start, end = max(hit - filter_length, doc_start), min(hit + filter_length + SEED_CONTEXT_TOKENS, doc_end)
        position, size = letter_offsets[seed_start - text_start], min(filter_length, text_end - text_start)
        is_similar[row] = has_similar_window(
            doc_ids[start:end], hit - start, position, gram_table, letters.suffixes, size, similar_counts
        )
    return is_similar
