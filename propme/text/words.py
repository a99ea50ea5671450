"""The words that the leak search compares, which do not depend on a text's formatting.

A word is a run of letters and digits, after compatibility normalization and case folding. In a script that is written
without spaces, each letter is a word. All other characters separate words, with these exceptions:

- Format characters, such as the soft hyphen, are ignored.
- A word that is hyphenated at a line break is one word.
- Backslash escapes are decoded, at any nesting depth.
- The number of a list item or a table row is a separator.

Words are hashed in NFKD. Two strings have the same NFKD exactly if they have the same NFKC, and NFKD maps each
character independently of its neighbours, so one table lookup per character preserves the offsets.
"""

import itertools
import threading
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.runtime.array_types import ByteArray, Int32Array, Int64Array, Int64Matrix
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, uint64
from propme.runtime.offsets import compute_offsets
from propme.text.normalization import UNSPACED_SCRIPTS

# A folded character is (class << _CLASS_SHIFT | code point). Zero terminates a character's expansion.
_SEPARATOR, _IGNORED, _LETTER, _DIGIT, _UNSPACED_LETTER, _MARK = range(1, 7)
_CLASS_SHIFT = 21
_CODE_POINT_COUNT = 1 << _CLASS_SHIFT
_MAX_SPLIT_EXPANSION = 3  # A longer expansion is one word, so that a text never has more words than bytes.
_MAX_LIST_NUMBER_DIGITS = 3
_NEWLINE, _SPACE, _HYPHEN, _BACKSLASH, _SOFT_HYPHEN, _UNICODE_HYPHEN = map(ord, "\n -\\\u00ad\u2010")
_ASCII_FOLDED = np.array([ord(chr(byte).lower()) * (byte < 128 and chr(byte).isalnum()) for byte in range(256)])
_IS_PLAIN_SEPARATOR = np.array([byte < 128 and not _ASCII_FOLDED[byte] and byte not in b"\n-\\" for byte in range(256)])


class Words(NamedTuple):
    """The words of one or more texts."""

    hashes: Int64Array
    starts: Int64Array  # Offsets into the original text.
    ends: Int64Array
    text_offsets: Int64Array  # Text i has the words text_offsets[i] to text_offsets[i + 1].


class _FoldingTable:
    """The folded expansion of each code point, computed when a text first contains it.

    Kernels in other threads read the arrays without the GIL. So the arrays are never replaced, and an expansion is
    written before its offset. Their zero pages use no memory.
    """

    def __init__(self) -> None:
        self.offsets = np.zeros(_CODE_POINT_COUNT, np.int32)  # Into `expansions`; 0 if not computed yet.
        self.expansions = np.zeros(3 * _CODE_POINT_COUNT, np.int32)  # Nearly every code point needs two entries.
        self._size, self._lock = 1, threading.Lock()
        self.add_code_points(list(range(128)))

    def add_code_points(self, code_points: list[int]) -> None:
        with self._lock:
            for code_point in code_points:
                if not self.offsets[code_point]:
                    expansion = _fold_character(code_point)
                    self.expansions[self._size : self._size + len(expansion)] = expansion
                    self.offsets[code_point] = self._size
                    self._size += len(expansion) + 1


def _classify_character(character: str) -> int:
    category = unicodedata.category(character)
    if category == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        return _IGNORED
    if category[0] in "LN" and any(first <= ord(character) <= last for first, last in UNSPACED_SCRIPTS):
        return _UNSPACED_LETTER
    return {"L": _LETTER, "N": _DIGIT, "M": _MARK}.get(category[0], _SEPARATOR)


def _fold_character(code_point: int) -> list[int]:
    """Return the folded characters that `code_point` expands to. An escape can name an invalid code point."""
    character = chr(code_point) if code_point <= 0x10FFFF else " "
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    classes = [_classify_character(part) for part in folded]
    if len(folded) > _MAX_SPLIT_EXPANSION:
        classes[1:] = [_MARK] * (len(folded) - 1)
    return [character_class << _CLASS_SHIFT | ord(part) for character_class, part in zip(classes, folded, strict=True)]


_FOLDING_TABLE = _FoldingTable()


def split_packed_words(data: np.ndarray, text_ranges: np.ndarray) -> Words:
    """Return the words, with byte offsets, of the texts at `text_ranges` (int64[n, 2]) in the UTF-8 bytes `data`."""
    table = _FOLDING_TABLE
    hashes, starts, ends, text_offsets, unknown = _split_words(data, text_ranges, table.offsets, table.expansions)
    if len(unknown):
        table.add_code_points(np.unique(unknown).tolist())
        return split_packed_words(data, text_ranges)
    return Words(hashes, starts, ends, text_offsets)


def split_words(text: str) -> Words:
    """Return the words of `text`, with character offsets."""
    data = np.frombuffer(bytearray(text, "utf-8", "surrogatepass"), np.uint8)
    words = split_packed_words(data, np.array([[0, len(data)]]))
    starts, ends = convert_to_char_offsets(data, len(text), words.starts, words.ends)
    return Words(words.hashes, starts, ends, words.text_offsets)


def split_texts(texts: Sequence[str]) -> list[Words]:
    """Return `split_words` of each of `texts`, from one kernel call."""
    encoded_texts = [text.encode("utf-8", "surrogatepass") for text in texts]
    data, byte_offsets = np.frombuffer(bytearray().join(encoded_texts), np.uint8), compute_offsets(encoded_texts)
    words = split_packed_words(data, np.column_stack([byte_offsets[:-1], byte_offsets[1:]]))
    char_offsets = compute_offsets(texts)
    text_starts = char_offsets[:-1].repeat(np.diff(words.text_offsets))
    starts, ends = convert_to_char_offsets(data, char_offsets.item(-1), words.starts, words.ends)
    starts, ends = starts - text_starts, ends - text_starts
    return [
        Words(words.hashes[first:stop], starts[first:stop], ends[first:stop], np.array([0, stop - first]))
        for first, stop in itertools.pairwise(words.text_offsets.tolist())
    ]


def convert_to_char_offsets(data: np.ndarray, char_count: int, *byte_offsets: np.ndarray) -> Sequence[np.ndarray]:
    """Convert each array of `byte_offsets` in the UTF-8 bytes `data`, which encode `char_count` characters."""
    if len(data) == char_count:
        return byte_offsets
    continuation_offsets = np.flatnonzero(data & 0xC0 == 0x80)
    return [offsets - continuation_offsets.searchsorted(offsets) for offsets in byte_offsets]


@kernel
def _split_words(
    data: ByteArray, text_ranges: Int64Matrix, expansion_offsets: Int32Array, expansions: Int32Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `Words`, and the code points that the table lacks. If there are any, the words are invalid.

    data, text_ranges: uint8 UTF-8 bytes, and the int64[n, 2] byte range of each text.
    expansion_offsets, expansions: the int32 arrays of `_FoldingTable`.
    """
    byte_count = 0
    for text_index in range(len(text_ranges)):
        byte_count += text_ranges[text_index, 1] - text_ranges[text_index, 0]
    hashes, starts = np.empty(byte_count, np.int64), np.empty(byte_count, np.int64)
    ends, unknown = np.empty(byte_count, np.int64), np.empty(byte_count, np.int64)
    text_offsets = np.zeros(len(text_ranges) + 1, np.int64)
    count = unknown_count = 0
    for text_index in range(len(text_ranges)):
        position, end = text_ranges[text_index, 0], text_ranges[text_index, 1]
        open_class = _SEPARATOR  # The class of the last word's last letter, while that word can continue.
        is_line_start = True
        hyphen_newlines = -1  # The line breaks since a hyphen that follows a letter, or -1 if there is no such hyphen.
        while position < end:
            if _IS_PLAIN_SEPARATOR[data[uint64(position)]]:  # Fast path for spaces and most punctuation.
                open_class, position = _SEPARATOR, position + 1
                continue
            if is_line_start:
                position = _skip_list_number(data, position, end)
            code_point, next_position = _read_character(data, position, end)
            offset = expansion_offsets[code_point]
            if not offset:
                unknown[unknown_count] = code_point
                unknown_count += 1
            if code_point == _NEWLINE:
                is_line_start = True
                hyphen_newlines += hyphen_newlines >= 0
            elif code_point in (_HYPHEN, _UNICODE_HYPHEN, _SOFT_HYPHEN) and hyphen_newlines < 1:
                hyphen_newlines = 0 if open_class == _LETTER else -1
            while expansions[offset]:
                character_class, folded = expansions[offset] >> _CLASS_SHIFT, expansions[offset] % _CODE_POINT_COUNT
                offset += 1
                if character_class == _IGNORED:
                    continue
                if character_class == _SEPARATOR or (character_class == _MARK and open_class == _SEPARATOR):
                    open_class = _SEPARATOR
                    continue
                if character_class != _MARK:
                    is_adjacent = open_class in (_LETTER, _DIGIT) and character_class != _UNSPACED_LETTER
                    if not (is_adjacent or (hyphen_newlines == 1 and character_class == _LETTER)):
                        hashes[count], starts[count] = 0, position
                        count += 1
                    open_class, is_line_start, hyphen_newlines = character_class, False, -1
                hashes[count - 1], ends[count - 1] = _append_to_hash(hashes[count - 1], folded), next_position
            position = next_position
            if open_class in (_LETTER, _DIGIT) and hyphen_newlines < 0:  # Fast path for the rest of an ASCII word.
                word_hash = hashes[count - 1]
                while position < end and _ASCII_FOLDED[data[uint64(position)]]:
                    word_hash = _append_to_hash(word_hash, _ASCII_FOLDED[data[uint64(position)]])
                    position += 1
                if position > next_position:
                    hashes[count - 1], ends[count - 1] = word_hash, position
                    open_class = _DIGIT if data[position - 1] <= ord("9") else _LETTER
        text_offsets[text_index + 1] = count
    return hashes[:count], starts[:count], ends[:count], text_offsets, unknown[:unknown_count]


@inline
def _append_to_hash(word_hash: int, code_point: int) -> int:
    mixed = (uint64(word_hash) + uint64(code_point)) * HASH_MULTIPLIER
    return int64(mixed ^ mixed >> uint64(32))


@inline
def _skip_list_number(data: np.ndarray, start: int, end: int) -> int:
    """Return the end of the digits at `start` if they number an item, as in "1. ", "2) " or "3 |", or else `start`."""
    position = start
    while position < min(end, start + _MAX_LIST_NUMBER_DIGITS) and ord("0") <= data[position] <= ord("9"):
        position += 1
    if position + 1 >= end:
        return start
    first, second = data[position], data[position + 1]
    is_area_code = first == ord(")") and position - start == _MAX_LIST_NUMBER_DIGITS
    is_list_item = (first == ord(".") or first == ord(")")) and second == _SPACE and not is_area_code
    return position if is_list_item or (first == _SPACE and second == ord("|")) else start


@inline
def _read_character(data: np.ndarray, position: int, end: int) -> tuple[int, int]:
    """Return the code point at `position`, with escapes decoded, and the position after it."""
    code_point = int64(data[position])
    if code_point == _BACKSLASH:
        code_point, position = _read_escape(data, position, end)
        if 0xD800 <= code_point < 0xDC00 and position < end and data[position] == _BACKSLASH:
            low_surrogate, pair_end = _read_escape(data, position, end)
            if 0xDC00 <= low_surrogate < 0xE000:
                return 0x10000 + (code_point - 0xD800 << 10) + low_surrogate - 0xDC00, pair_end
        return code_point, position
    if code_point < 0x80:
        return code_point, position + 1
    size = 1 + (code_point >= 0xC0) + (code_point >= 0xE0) + (code_point >= 0xF0)
    if size == 1 or position + size > end:  # A partial character, at the edge of a window.
        return _SPACE, position + 1
    code_point &= 0x7F >> size
    for offset in range(1, size):
        code_point = code_point << 6 | data[position + offset] & 0x3F
    return code_point, position + size


@inline
def _read_escape(data: np.ndarray, position: int, end: int) -> tuple[int, int]:
    """Return the code point of the escape at `position`, and the position after it.

    Each level of nesting doubles the backslashes, so any number of them starts an escape. Backslashes that start no
    escape are returned as one.
    """
    while position < end and data[position] == _BACKSLASH:
        position += 1
    letter = data[position] if position < end else 0
    if letter == ord("n") or letter == ord("r") or letter == ord("t"):
        return _NEWLINE if letter == ord("n") else _SPACE, position + 1
    digit_count = 2 * (letter == ord("x")) + 4 * (letter == ord("u")) + 8 * (letter == ord("U"))
    if not digit_count or position + digit_count >= end:
        return _BACKSLASH, position
    code_point = 0
    for byte in data[position + 1 : position + 1 + digit_count]:
        digit = _ASCII_FOLDED[byte]
        if not 0 < digit <= ord("f"):
            return _BACKSLASH, position
        code_point = 16 * code_point + digit - (ord("0") if digit <= ord("9") else ord("a") - 10)
    return min(code_point, _CODE_POINT_COUNT - 1), position + 1 + digit_count
