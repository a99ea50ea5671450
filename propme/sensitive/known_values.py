"""Match the values that a user knows to be private, in any formatting. docs/known-values.md has the rules.

A value is reduced to 64-bit keys, and so is each word sequence of a text. A match is a key that both have:

- The word key hashes the normalized words.
- The number key hashes the characters of a long number without its separators, so it matches any grouping.
- The phone keys hash a phone number without leading zeros, with and without its country code.

The work per text does not depend on the number of values: a Bloom filter rejects nearly every key with one read.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, uint64
from propme.text.words import Words, convert_to_char_offsets, split_packed_words

DEFAULT_KIND = "known value"
MIN_NUMBER_DIGITS = 7  # A shorter number in another grouping is usually another number, as "$142.24" is not "14224".
_MAX_NUMBER_LETTERS, _MAX_NUMBER_CHARS = 8, 40  # These allow for an IBAN.
_MAX_PHONE_DIGITS, _MIN_INTERNATIONAL_DIGITS, _MAX_COUNTRY_CODE_DIGITS = 15, 11, 3
_WORD_KEY, _NUMBER_KEY, _PHONE_KEY = range(1, 4)
_MAX_KEYS_PER_BLOCK = 3  # The mean number of keys in a 64-bit block of the Bloom filter.
_PHONE_KIND = re.compile("phone|mobil|cell|fax|tel|tlf", re.IGNORECASE)
_FULL_WIDTH_DIGIT = re.compile("[\uff10-\uff19]")
# Without these separators, `split_packed_words` cannot skip a value's digits as a list number, as in "12. Elm Road".
_LIST_PUNCTUATION_TO_SPACES = bytes.maketrans(b".)|", b"   ")
_NO_KEYS = np.empty(0, np.int64)


class KnownValue(msgspec.Struct, array_like=True, gc=False):
    """A private value, and the record that lists it."""

    text: str
    kind: str
    record_id: str | int
    source: str  # The name of the file or field that it is from.


class KeyMatch(NamedTuple):
    """A character range of a text that has the key at `key_index` of a `ValueMatcher`."""

    start: int
    end: int
    key_index: int


class ValueMatcher:
    """A matcher of known values that holds only their keys, so it can be stored with the results for masking.

    value_keys: the key that identifies each value. alias_keys: the values' other keys.
    word_counts: the word counts of the values.
    """

    def __init__(self, value_keys: np.ndarray, alias_keys: np.ndarray, word_counts: np.ndarray) -> None:
        self.value_keys, self.alias_keys, self.word_counts = map(_sort_unique, (value_keys, alias_keys, word_counts))
        self.keys = _sort_unique(np.concatenate([value_keys, alias_keys]))
        self._is_word_count = np.bincount(self.word_counts, minlength=1) > 0
        self._key_filter = np.zeros(1 << (len(self.keys) // _MAX_KEYS_PER_BLOCK).bit_length(), np.int64)
        _fill_filter(self._key_filter, self.keys)

    def merge(self, other: "ValueMatcher") -> "ValueMatcher":
        """Return a matcher of the values of this matcher and of `other`."""
        return ValueMatcher(
            np.append(self.value_keys, other.value_keys),
            np.append(self.alias_keys, other.alias_keys),
            np.append(self.word_counts, other.word_counts),
        )

    @property
    def value_count(self) -> int:
        return len(self.value_keys)

    def compute_fingerprint(self) -> str:
        """Return a fingerprint of the keys, which does not depend on the order or the formatting of the values."""
        arrays = self.value_keys, self.alias_keys, self.word_counts
        return compute_fingerprint(*(array.astype("<i8").tobytes() for array in arrays))

    def find_matches(self, text: str) -> list[KeyMatch]:
        """Return every match in `text`, including those that overlap. A range is listed once for each matching key."""
        data, words = _split_texts([text])
        rows = _compute_keys(data, *words, self._is_word_count, _get_country_codes(), self._key_filter, self.keys)
        if not len(rows):
            return []
        starts, ends = convert_to_char_offsets(data, len(text), words.starts[rows[:, 0]], words.ends[rows[:, 1] - 1])
        return [
            KeyMatch(_include_number_prefix(text, start, end), end, key_index)
            for start, end, key_index in zip(starts.tolist(), ends.tolist(), rows[:, 2].tolist(), strict=True)
        ]


class ValueTable:
    """The distinct `values` that have a word and are not among `allowed_values`. The first of equal values is kept."""

    def __init__(self, values: Sequence[KnownValue], allowed_values: Sequence[str] = ()) -> None:
        all_values = [*values, *(KnownValue(text, DEFAULT_KIND, 0, "") for text in allowed_values)]
        word_counts, owners, keys, key_types = _compute_value_keys(all_values)
        self.wordless_indices: list[int] = np.flatnonzero(word_counts[: len(values)] == 0).tolist()

        identity_keys = np.zeros(len(all_values), np.int64)
        for key_type in (_WORD_KEY, _NUMBER_KEY):  # A number key overrides the word key.
            identity_keys[owners[key_types == key_type]] = keys[key_types == key_type]
        is_kept = np.zeros(len(all_values), bool)
        is_kept[np.unique(identity_keys, return_index=True)[1]] = True
        is_kept &= word_counts > 0
        is_kept[owners[np.isin(keys, keys[owners >= len(values)])]] = False
        owners, keys = owners[is_kept[owners]], keys[is_kept[owners]]

        self.matcher = ValueMatcher(identity_keys[is_kept], keys[keys != identity_keys[owners]], word_counts[is_kept])
        self._owner_by_key = owners[np.unique(keys, return_index=True)[1]]
        # One buffer instead of an object per value, so that its pages stay shared with forked workers.
        self._lines = msgspec.json.Encoder().encode_lines(values)
        self._line_offsets = np.append(0, np.flatnonzero(np.frombuffer(self._lines, np.uint8) == ord("\n")) + 1)
        self.fingerprint = compute_fingerprint(self._lines, allowed_values)

    def get_value(self, key_index: int) -> KnownValue:
        """Return the first value that has the key at `key_index` of `matcher`."""
        owner = self._owner_by_key[key_index]
        return msgspec.json.decode(self._lines[slice(*self._line_offsets[owner : owner + 2])], type=KnownValue)


def is_phone_number(value: KnownValue) -> bool:
    """Return whether a `value` of digits may have dialing prefixes. Bare digits of another kind, an id, may not."""
    return value.kind == DEFAULT_KIND or not value.text.isdecimal() or bool(_PHONE_KIND.search(value.kind))


def _compute_value_keys(values: Sequence[KnownValue]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the word count of each of `values`, and for each key its value's index, the key and its type."""
    data, words = _split_texts([value.text for value in values])
    word_counts = np.diff(words.text_offsets)
    is_word_count = np.bincount(word_counts, minlength=1) > 0
    rows = _compute_keys(data, *words, is_word_count, _get_country_codes(), _NO_KEYS, _NO_KEYS)
    owners = words.text_offsets.searchsorted(rows[:, 0], "right") - 1
    is_valid = rows[:, 3] != _PHONE_KEY
    is_valid[~is_valid] = [is_phone_number(values[owner]) for owner in owners[~is_valid].tolist()]
    return word_counts, owners[is_valid], rows[is_valid, 2], rows[is_valid, 3]


def _split_texts(texts: Sequence[str]) -> tuple[np.ndarray, Words]:
    """Return the concatenated UTF-8 bytes of `texts`, and their words. Character offsets are preserved."""
    encoded_texts = [
        (text if text.isascii() else _FULL_WIDTH_DIGIT.sub(lambda digit: str(int(digit[0])), text)).encode(
            errors="surrogatepass"
        )
        for text in texts
    ]
    data = np.frombuffer(bytearray().join(encoded_texts).translate(_LIST_PUNCTUATION_TO_SPACES), np.uint8)
    offsets = np.cumsum([0, *map(len, encoded_texts)])
    return data, split_packed_words(data, np.column_stack([offsets[:-1], offsets[1:]]))


def _sort_unique(array: np.ndarray) -> np.ndarray:
    """Return `np.unique(array)`, whose hash table is slower than sorting for millions of distinct keys."""
    array = np.sort(array)
    return array[np.append(True, array[1:] != array[:-1])[: len(array)]]


def _include_number_prefix(text: str, start: int, end: int) -> int:
    """Return `start`, moved before the plus sign or the opening parenthesis of a phone number."""
    if text[start].isdecimal():
        start -= text[start - 1 : start] == "+"
        start -= text[start - 1 : start] == "(" and text.count(")", start, end) > text.count("(", start, end)
    return start


@cache
def _get_country_codes() -> np.ndarray:
    """Return bool[1000]: whether each number is a country calling code. No code is a prefix of another."""
    import phonenumbers

    return np.isin(np.arange(10**_MAX_COUNTRY_CODE_DIGITS), list(phonenumbers.COUNTRY_CODE_TO_REGION_CODE))


@kernel
def _compute_keys(
    data: np.ndarray,
    hashes: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    text_offsets: np.ndarray,
    is_word_count: np.ndarray,
    is_country_code: np.ndarray,
    key_filter: np.ndarray,
    table_keys: np.ndarray,
) -> np.ndarray:
    """Return int64[n, 4] rows of (first word, end word, key, key type).

    data, hashes, starts, ends, text_offsets: uint8 UTF-8 bytes, and the fields of their `Words`.
    is_word_count: bool array; whether some value has each number of words.
    key_filter: int64 blocks of a Bloom filter of `table_keys`. If it is empty, the texts are values, and the rows are
        the keys of each whole text. Otherwise they are the word sequences that have one of the sorted int64
        `table_keys`, with the key's index in place of the key.
    """
    are_values = len(key_filter) == 0
    candidates = np.empty((len(is_word_count) + 3 * _MAX_NUMBER_CHARS, 3), np.int64)  # (end word, key, key type)
    rows = []
    for text_index in range(len(text_offsets) - 1):
        first, stop = text_offsets[text_index], text_offsets[text_index + 1]
        for start in range(first, min(first + 1, stop) if are_values else stop):
            count, key = 0, _WORD_KEY
            for end in range(start + 1, min(stop + 1, start + len(is_word_count))):
                key = _append_to_key(key, hashes[end - 1])
                if is_word_count[end - start]:
                    candidates[count, 0], candidates[count, 1], candidates[count, 2] = end, key, _WORD_KEY
                    count += 1
            count = _add_number_keys(data, starts, ends, start, stop, are_values, is_country_code, candidates, count)
            for row in range(count):
                end, key = candidates[row, 0], candidates[row, 1]
                if are_values:
                    is_match = end == stop
                else:
                    bits = _compute_filter_bits(key)
                    key = _find_key(table_keys, key) if key_filter[key & (len(key_filter) - 1)] & bits == bits else -1
                    is_match = key >= 0
                if is_match:
                    rows.append((start, end, key, candidates[row, 2]))
    result = np.empty((len(rows), 4), np.int64)
    for row in range(len(rows)):
        result[row, 0], result[row, 1], result[row, 2], result[row, 3] = rows[row]
    return result


@inline
def _add_number_keys(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    start: int,
    stop: int,
    is_value: bool,
    is_country_code: np.ndarray,
    candidates: np.ndarray,
    count: int,
) -> int:
    """Append the number and phone keys of the sequences that begin at word `start`, and return the new `count`."""
    key, number = _NUMBER_KEY, 0
    letter_count = digit_count = leading_zeros = 0
    has_plus = starts[start] > 0 and data[starts[start] - 1] == ord("+")
    # In a text, a separate number before a phone number is more often a list number than a country code.
    may_omit_plus = is_value or ends[start] - starts[start] > _MAX_COUNTRY_CODE_DIGITS
    for end in range(start + 1, stop + 1):
        for position in range(starts[end - 1], ends[end - 1]):
            character = data[position] | 32
            if ord("0") <= data[position] <= ord("9"):
                if digit_count - leading_zeros < _MAX_PHONE_DIGITS:
                    number = 10 * number + character - ord("0")
                digit_count += 1
                leading_zeros += number == 0
            else:
                letter_count += 1 if ord("a") <= character <= ord("z") else _MAX_NUMBER_CHARS
            if letter_count > _MAX_NUMBER_LETTERS or letter_count + digit_count > _MAX_NUMBER_CHARS:
                return count
            key = _append_to_key(key, character)
        if digit_count >= MIN_NUMBER_DIGITS:
            candidates[count, 0], candidates[count, 1], candidates[count, 2] = end, key, _NUMBER_KEY
            count += 1
        length = digit_count - leading_zeros
        if letter_count or not MIN_NUMBER_DIGITS <= length <= _MAX_PHONE_DIGITS:
            continue
        omits_plus = may_omit_plus and not leading_zeros and length >= _MIN_INTERNATIONAL_DIGITS
        is_international = has_plus or leading_zeros == 2 or omits_plus
        national_number = _strip_country_code(number, length, is_country_code) if is_international else 0
        for phone_number in (number, national_number):
            if phone_number >= 10 ** (MIN_NUMBER_DIGITS - 1):
                phone_key = _append_to_key(_append_to_key(0, _PHONE_KEY), phone_number)
                candidates[count, 0], candidates[count, 1], candidates[count, 2] = end, phone_key, _PHONE_KEY
                count += 1
    return count


@inline
def _strip_country_code(number: int, length: int, is_country_code: np.ndarray) -> int:
    """Return `number`, which has `length` digits, without its country code, or 0 if it starts with none."""
    for code_length in range(1, _MAX_COUNTRY_CODE_DIGITS + 1):
        modulus = int64(10 ** (length - code_length))
        if is_country_code[number // modulus]:
            return int64(number % modulus)
    return 0


@inline
def _append_to_key(key: int, item: int) -> int:
    mixed = (uint64(key) * HASH_MULTIPLIER + uint64(item)) * HASH_MULTIPLIER
    return int64(mixed ^ mixed >> uint64(32))


@kernel
def _fill_filter(key_filter: np.ndarray, keys: np.ndarray) -> None:
    """Add the int64 `keys` to the int64 blocks of `key_filter`, whose length is a power of 2."""
    for key in keys:
        key_filter[key & (len(key_filter) - 1)] |= _compute_filter_bits(key)


@inline
def _compute_filter_bits(key: int) -> int:
    """Return the bits that `key` sets in its block. Its high bits select them, and its low bits the block."""
    return 1 << (key >> 58 & 63) | 1 << (key >> 52 & 63) | 1 << (key >> 46 & 63) | 1 << (key >> 40 & 63)


@inline
def _find_key(sorted_keys: np.ndarray, key: int) -> int:
    """Return the index of `key` in `sorted_keys`, or -1."""
    low, high = 0, len(sorted_keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sorted_keys[middle] < key else (low, middle)
    return low if low < len(sorted_keys) and sorted_keys[low] == key else -1
