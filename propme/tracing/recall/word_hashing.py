"""Split token sequences into the normalized words of near-verbatim recall, and represent each word by a 64-bit hash.

`normalize_text` defines the normalization. A word's hash is a polynomial in its normalized characters, so a table by
token id can append a whole token to it in one step, and most windows are never decoded. The other tokens are read
character by character, with a lazily filled table of the characters that map to one character regardless of context.
A text with any other character falls back to `normalize_text`. In scripts that are written without spaces, each
character is a word.
"""

import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import PackedTexts, PackedVocabulary, count_token_bytes
from propme.runtime.array_types import ByteArray, Int32Array, Int64Matrix, UInt32Array, UInt64Array
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, uint64
from propme.text.normalization import UNSPACED_SCRIPTS, normalize_text
from propme.text.tokenizer import Tokenizer

# A table entry is the normalized code point plus 1, or one of these sentinels.
_UNKNOWN, _DELETED, _CONTEXT_DEPENDENT = 0, -1, -2
_SPACE, _DOT = ord(" "), ord(".")
_MIN_CODE_POINTS = (0, 0x80, 0x800, 0x10000)  # By the number of continuation bytes. A lower one is invalid UTF-8.
# Flags of a normalized token. A regular token is ASCII, and has neither inner whitespace nor two dots in a row.
_IS_IRREGULAR, _IS_EMPTY, _HAS_TEXT, _STARTS_WITH_SPACE, _ENDS_IN_WORD, _STARTS_WITH_DOT, _ENDS_WITH_DOT = (
    1 << bit for bit in range(7)
)


class TokenWords(NamedTuple):
    """The effect of each token on a word's hash. That of a regular token t is hash * terms[2 t] + terms[2 t + 1]."""

    flags: ByteArray
    terms: UInt64Array
    vocabulary: PackedVocabulary


def _compute_table_entry(character: str) -> int:
    normalized, base = normalize_text(character), unicodedata.normalize("NFKD", character)[0]
    # Marks, Hangul jamo and a few rare letters compose with the previous character. Lowercase sigma is positional.
    is_combining = (
        unicodedata.category(base)[0] == "M" or "\u1160" <= base <= "\u11ff" or "\U00016d40" <= base <= "\U00016d7f"
    )
    if is_combining or base == "Σ" or len(normalized) > 1:
        return _CONTEXT_DEPENDENT
    return _DELETED if not normalized else 1 + (_SPACE if normalized.isspace() else ord(normalized))


_NORMALIZATION_TABLE = np.zeros(0x200000, np.int32)  # Zero pages use no memory until they are written.
_NORMALIZATION_TABLE[:128] = [_compute_table_entry(chr(code_point)) for code_point in range(128)]


def hash_words(texts: PackedTexts) -> PackedTexts:
    """Return the word hashes of `texts`, as a `PackedTexts` whose `data` contains int64 hashes instead of bytes."""
    words, fallback_rows = _hash_bytes(texts, is_normalized=False)
    if not len(fallback_rows):
        return words
    new_words = hash_fallback_words(PackedTexts(texts.data, texts.byte_offsets[fallback_rows]).to_strings())
    words.byte_offsets[fallback_rows] = new_words.byte_offsets + len(words.data)
    return PackedTexts(np.concatenate([words.data, new_words.data]), words.byte_offsets)


def hash_token_words(ids: np.ndarray, token_ranges: np.ndarray, tokenizer: Tokenizer) -> tuple[PackedTexts, np.ndarray]:
    """Return `hash_words` of the texts at `token_ranges` (int64[n, 2]) in `ids`, and the rows that need a fallback.

    Those have no words here, and need `hash_fallback_words`. They include each text that is not valid UTF-8, apart from
    a partial character at each end, which is ignored.
    """
    hashes, word_ranges, rows = _hash_words(ids, token_ranges, _get_token_words(tokenizer), _NORMALIZATION_TABLE, False)
    return PackedTexts(hashes, word_ranges), rows


def hash_fallback_words(strings: list[str]) -> PackedTexts:
    """Return `hash_words` of `strings` from `normalize_text`, and add their characters to the table."""
    code_points = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
    for code_point in set(code_points[_NORMALIZATION_TABLE[code_points] == _UNKNOWN].tolist()):
        _NORMALIZATION_TABLE[code_point] = _compute_table_entry(chr(code_point))
    normalized_texts = PackedTexts.from_strings([" ".join(normalize_text(string).split()) for string in strings])
    return _hash_bytes(normalized_texts, is_normalized=True)[0]


def _hash_bytes(texts: PackedTexts, is_normalized: bool) -> tuple[PackedTexts, np.ndarray]:
    """Return the results of `hash_token_words`, for `texts` as tokens of one byte each."""
    hashes, word_ranges, fallback_rows = _hash_words(
        texts.data.astype(np.uint32), texts.byte_offsets, _get_byte_words(), _NORMALIZATION_TABLE, is_normalized
    )
    return PackedTexts(hashes, word_ranges), fallback_rows


@lru_cache(maxsize=2)
def _get_token_words(tokenizer: Tokenizer) -> TokenWords:
    vocabulary = PackedVocabulary.from_tokenizer(tokenizer)
    return TokenWords(*_summarize_tokens(vocabulary, _NORMALIZATION_TABLE), vocabulary)


@cache
def _get_byte_words() -> TokenWords:
    vocabulary = PackedVocabulary.from_token_bytes([bytes([byte]) for byte in range(256)])
    return TokenWords(*_summarize_tokens(vocabulary, _NORMALIZATION_TABLE), vocabulary)


@inline
def _append_character(word_hash: int, code_point: int) -> int:
    return uint64(word_hash) * HASH_MULTIPLIER + uint64(code_point + 1)


@inline
def is_unspaced_script(code_point: int) -> bool:
    """Return whether `code_point` is in a script that is written without spaces."""
    is_unspaced = False
    for first, last in UNSPACED_SCRIPTS:
        is_unspaced |= first <= code_point <= last
    return is_unspaced


@kernel
def _summarize_tokens(vocabulary: PackedVocabulary, table: Int32Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the `flags` and `terms` of `TokenWords`. `table` is `_NORMALIZATION_TABLE`."""
    token_count = len(vocabulary.offsets) - 1
    all_flags, terms = np.empty(token_count, np.uint8), np.empty(2 * token_count, np.uint64)
    for token in range(token_count):
        flags, previous, factor, token_hash = _IS_EMPTY, -1, uint64(1), uint64(0)
        for byte in vocabulary.data[vocabulary.offsets[token] : vocabulary.offsets[token + 1]]:
            if byte >= 0x80:
                flags |= _IS_IRREGULAR
            elif table[byte] != _DELETED:
                code_point, has_text = table[byte] - 1, flags & _HAS_TEXT != 0
                if code_point == _SPACE:
                    flags = flags & ~_IS_EMPTY & ~_ENDS_IN_WORD | _STARTS_WITH_SPACE * (not has_text)
                else:
                    flags |= _IS_IRREGULAR * (has_text and (previous == _SPACE or previous == code_point == _DOT))
                    flags = flags & ~_IS_EMPTY & ~_ENDS_WITH_DOT | _HAS_TEXT | _ENDS_IN_WORD
                    if code_point == _DOT:
                        flags |= _ENDS_WITH_DOT | _STARTS_WITH_DOT * (not has_text)
                    factor, token_hash = factor * HASH_MULTIPLIER, _append_character(token_hash, code_point)
                previous = code_point
        all_flags[token], terms[2 * token], terms[2 * token + 1] = flags, factor, token_hash
    return all_flags, terms


@kernel
def _hash_words(
    ids: UInt32Array, token_ranges: Int64Matrix, tokens: TokenWords, table: Int32Array, is_normalized: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the int64 word hashes, each text's range in them (int64[n, 2]), and the rows that need a fallback.

    ids, token_ranges: token ids, and the int64[n, 2] range of each text in them.
    table: `_NORMALIZATION_TABLE`. It is not applied, and no row needs a fallback, if `is_normalized`.
    """
    capacity = 0
    for row in range(len(token_ranges)):
        capacity += count_token_bytes(ids[token_ranges[row, 0] : token_ranges[row, 1]], tokens.vocabulary) // 2 + 2
    hashes, word_ranges = np.empty(capacity, np.int64), np.empty((len(token_ranges), 2), np.int64)
    fallback_rows, fallback_count, size = np.empty(len(token_ranges), np.int64), 0, 0
    for row in range(len(token_ranges)):
        text_ids = ids[token_ranges[row, 0] : token_ranges[row, 1]]
        word_count = _hash_text(text_ids, tokens, table, is_normalized, hashes[size:])
        fallback_rows[fallback_count] = row
        fallback_count += word_count < 0
        word_ranges[row, 0], word_ranges[row, 1] = size + 1, size + 1 + max(word_count, 0)
        size = word_ranges[row, 1]
    return hashes[:size], word_ranges, fallback_rows[:fallback_count]


@inline
def _hash_text(ids: np.ndarray, tokens: TokenWords, table: np.ndarray, is_normalized: bool, hashes: np.ndarray) -> int:
    """Write the word hashes of `ids` to `hashes` from index 1, and return their count, or -1 if it needs a fallback."""
    token_bytes, token_offsets = tokens.vocabulary
    hashes[0] = position = count = 0
    in_word = has_character = False
    joined_dots = spaced_dots = 0  # The lengths of the "..." and the ". . ." that end with the last visible character.
    code_point = continuation_count = missing_count = 0  # The state of the UTF-8 decoder.
    while position < len(ids):
        for offset in range(token_offsets[ids[position]], token_offsets[ids[position] + 1]):
            byte = int64(token_bytes[offset])
            if byte & 0xC0 != 0x80:
                if missing_count:
                    return -1
                continuation_count = missing_count = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
                code_point, has_character = byte & 0x7F >> missing_count, True
            elif missing_count:
                code_point, missing_count = code_point << 6 | byte & 0x3F, missing_count - 1
            elif has_character:
                return -1
            if missing_count or not has_character:
                continue
            if not _MIN_CODE_POINTS[continuation_count] <= code_point < len(table):
                return -1
            entry = code_point + 1 if is_normalized else int64(table[code_point])
            if entry <= _UNKNOWN and entry != _DELETED:
                return -1
            if entry != _DELETED:
                count, in_word, joined_dots, spaced_dots = _add_character(
                    entry - 1, is_normalized, hashes, count, in_word, joined_dots, spaced_dots
                )
        position += 1
        if has_character and not missing_count and joined_dots == spaced_dots <= 1:
            position, count, in_word, joined_dots = _add_regular_tokens(
                ids, position, tokens, hashes, count, in_word, joined_dots
            )
            spaced_dots = joined_dots
    return count


@inline
def _add_character(
    code_point: int,
    is_normalized: bool,
    hashes: np.ndarray,
    count: int,
    in_word: bool,
    joined_dots: int,
    spaced_dots: int,
) -> tuple[int, bool, int, int]:
    """Add the normalized `code_point` to `hashes`, and return the last four arguments, the state of `_hash_text`."""
    if code_point == _SPACE:
        return count, False, joined_dots, spaced_dots
    is_unspaced = code_point >= UNSPACED_SCRIPTS[0][0] and is_unspaced_script(code_point)
    ends_ellipsis = joined_dots >= 3 and (ord("0") <= code_point <= ord("9") or ord("a") <= code_point <= ord("z"))
    if code_point != _DOT or is_normalized:
        joined_dots = spaced_dots = 0
    elif in_word:
        joined_dots, spaced_dots = joined_dots + 1, 1
    elif spaced_dots < 2:
        joined_dots, spaced_dots = 1, spaced_dots + 1
    else:  # Merge ". . ." by appending its last two dots to the word with the first.
        count, in_word, joined_dots, spaced_dots = count - 1, True, 3, 0
        hashes[count] = _append_character(hashes[count], _DOT)
    if is_unspaced or ends_ellipsis or not in_word:
        count += 1
        hashes[count] = 0
    hashes[count] = _append_character(hashes[count], code_point)
    return count, not is_unspaced, joined_dots, spaced_dots


@inline
def _add_regular_tokens(
    ids: np.ndarray, position: int, tokens: TokenWords, hashes: np.ndarray, count: int, in_word: bool, dot_count: int
) -> tuple[int, int, bool, int]:
    """Add `ids` from `position` to `hashes`, up to a token that is irregular or that adds a dot after a dot.

    Return the new `position`, `count`, `in_word` and `dot_count`, which is 1 if the last visible character is a dot and
    otherwise 0. The loop is branchless, since word boundaries are unpredictable.
    """
    all_flags, terms, word_hash = tokens.flags, tokens.terms, uint64(hashes[count])
    stop_flags = _IS_IRREGULAR | _STARTS_WITH_DOT * dot_count
    while position < len(ids):
        token = uint64(ids[uint64(position)])
        flags = int64(all_flags[token])
        if flags & stop_flags:
            break
        has_text = flags & _HAS_TEXT != 0
        starts_word = has_text & ((flags & _STARTS_WITH_SPACE != 0) | (not in_word))
        word_hash = (word_hash & uint64(int64(starts_word) - 1)) * terms[token + token] + terms[
            token + token + uint64(1)
        ]
        count += starts_word
        hashes[uint64(count)] = word_hash
        in_word = (flags & _ENDS_IN_WORD != 0) | (in_word & (flags & _IS_EMPTY != 0))
        stop_flags = stop_flags & ~(_STARTS_WITH_DOT * has_text) | _STARTS_WITH_DOT * (flags & _ENDS_WITH_DOT != 0)
        position += 1
    return position, count, in_word, int64(stop_flags & _STARTS_WITH_DOT != 0)
