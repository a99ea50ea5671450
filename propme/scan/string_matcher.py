"""Multi-pattern substring search that is independent of the tokenization of the corpus.

Documents are decoded to bytes, and fixed-size fragments are looked up in a hash table of the strings' fragments (Karp
and Rabin 1987). A long string is indexed under `stride` consecutive fragments, so only one document position in every
`stride` is probed.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from propme.index.search.decoding import WindowDecoder
from propme.index.search.engine import Windows
from propme.index.search.word_boundaries import mark_whole_words
from propme.runtime.jit import HASH_MULTIPLIER, inline, int64, kernel, load_int64, uint64
from propme.scan.corpus import TokenBlock
from propme.text.tokenizer import Tokenizer

# (fragment size, stride) in bytes. A string uses the last layout for which it has at least size + stride - 1 bytes, so
# every occurrence has an indexed fragment at a probed position.
_FRAGMENT_LAYOUTS = np.array([(1, 1), (2, 1), (3, 2), (5, 4), (9, 8), (32, 32)])
_STRING, _OFFSET, _NEXT = range(3)  # The columns of a fragment. _NEXT is the next row in the slot's chain, or -1.


class StringMatcher:
    """Finds every occurrence of a fixed set of byte strings."""

    def __init__(self, strings: Sequence[bytes], is_whole_word: np.ndarray, tokenizer: Tokenizer) -> None:
        """Build the hash tables for `strings`, which must be non-empty. `is_whole_word` has a flag for each."""
        self._is_whole_word = is_whole_word
        self._decoder, self._token_byte_lengths = WindowDecoder(tokenizer), tokenizer.token_byte_lengths
        self._data = np.frombuffer(bytearray().join([*strings, bytes(8)]), np.uint8)
        self._string_offsets = np.cumsum([0, *map(len, strings)])
        layout_indices = (_FRAGMENT_LAYOUTS.sum(axis=1) - 1).searchsorted(np.diff(self._string_offsets), "right") - 1
        self._tables = []
        for layout_index in np.unique(layout_indices):
            fragment_size, stride = _FRAGMENT_LAYOUTS[layout_index]
            string_indices = np.flatnonzero(layout_indices == layout_index)
            table = _build_hash_table(self._data, self._string_offsets, string_indices, fragment_size, stride)
            self._tables.append((fragment_size, stride, *table))

    def find_matches(self, block: TokenBlock) -> np.ndarray:
        """Return a (string index, document index in `block`, token offset) row per occurrence, sorted."""
        if not self._tables:
            return np.empty((0, 3), np.int64)
        zeros = np.zeros(len(block.doc_indices), np.int64)
        texts, starts = self._decoder.decode(Windows(zeros, block.ids, block.doc_offsets, zeros, zeros, zeros))
        search_table = partial(_find_strings, texts.data, texts.byte_offsets, self._data, self._string_offsets)
        matches = np.concatenate([search_table(*table) for table in self._tables])
        string_indices, documents, match_starts = matches.T.copy()
        match_ends = match_starts + self._string_offsets[string_indices + 1] - self._string_offsets[string_indices]
        is_whole_word = mark_whole_words(texts.data, texts.byte_offsets[documents], match_starts, match_ends)
        matches = matches[is_whole_word | ~self._is_whole_word[string_indices]]
        matches = matches[matches[:, 2].argsort()]
        _convert_to_token_offsets(matches, block.ids, block.doc_offsets, starts, self._token_byte_lengths)
        return matches[matches[:, 0].argsort(kind="stable")]


@inline
def _hash_fragment(data: np.ndarray, start: int, fragment_size: int) -> int:
    """Hash the first and last 8 bytes of a fragment. `data` must be padded for a 64-bit load from each."""
    address, mask = int64(data.ctypes.data) + start, ~uint64(0) >> uint64(8 * max(8 - fragment_size, 0))
    first, last = uint64(load_int64(address)) & mask, uint64(load_int64(address + max(fragment_size - 8, 0))) & mask
    return (first + (last >> uint64(29) | last << uint64(35))) * HASH_MULTIPLIER


@inline
def _hash_to_index(hash_value: int, table_size: int) -> int:
    return (hash_value >> uint64(32)) * uint64(table_size) >> uint64(32)


@kernel
def _build_hash_table(
    data: np.ndarray, string_offsets: np.ndarray, string_indices: np.ndarray, fragment_size: int, stride: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the hash table (bits, slots, fragments) of the strings at `string_indices`.

    data: uint8[b]; string i is data[string_offsets[i] : string_offsets[i + 1]].

    `bits` is a uint8 bit set of the fragment hashes, which rejects most positions. `slots` is int32 and holds the
    first row of each chain. `fragments` is int32[f, 3] with the columns _STRING, _OFFSET and _NEXT.
    """
    fragments = np.empty((len(string_indices) * stride, 3), np.int32)
    bits, slots = np.zeros(8 * len(fragments) + 16384, np.uint8), np.full(2 * len(fragments), -1, np.int32)
    for row, fragment in enumerate(fragments):
        string_index = string_indices[row // stride]
        # The middle of a string is usually more selective than its start.
        length = string_offsets[string_index + 1] - string_offsets[string_index]
        offset = (length - fragment_size - stride + 1) // 2 + row % stride
        hash_value = _hash_fragment(data, string_offsets[string_index] + offset, fragment_size)
        bit, slot = _hash_to_index(hash_value, 8 * len(bits)), _hash_to_index(hash_value, len(slots))
        bits[bit >> uint64(3)] |= 1 << int64(bit & uint64(7))
        fragment[_STRING], fragment[_OFFSET], fragment[_NEXT], slots[slot] = string_index, offset, slots[slot], row
    return bits, slots, fragments


@inline
def _are_equal(left: np.ndarray, left_start: int, right: np.ndarray, right_start: int, length: int) -> bool:
    matched_length = 0
    while matched_length < length and left[left_start + matched_length] == right[right_start + matched_length]:
        matched_length += 1
    return matched_length == length


@kernel
def _filter_positions(
    text: np.ndarray, first: int, last: int, fragment_size: int, stride: int, bits: np.ndarray, positions: np.ndarray
) -> int:
    """Write the probed positions in [`first`, `last`] whose hash is in `bits`, and return their count.

    text: uint8[b]; the decoded documents.
    positions: int64 output.
    """
    position, count = first, 0
    while position <= last:
        bit = _hash_to_index(_hash_fragment(text, position, fragment_size), 8 * len(bits))
        if bits[bit >> uint64(3)] >> (bit & uint64(7)) & uint64(1):
            positions[count] = position
            count += 1
        position += stride
    return count


@kernel
def _find_strings(
    text: np.ndarray,
    doc_ranges: np.ndarray,
    data: np.ndarray,
    string_offsets: np.ndarray,
    fragment_size: int,
    stride: int,
    bits: np.ndarray,
    slots: np.ndarray,
    fragments: np.ndarray,
) -> np.ndarray:
    """Return int64[m, 3] rows of (string index, document, byte offset in `text`) for one table (Karp-Rabin).

    text: uint8[b]; document i is text[doc_ranges[i, 0] : doc_ranges[i, 1]].
    data, string_offsets, bits, slots, fragments: as in `_build_hash_table`.
    """
    match_list, positions = [(0, 0, 0)][:0], np.empty(len(text) // stride + 1, np.int64)
    for document, (doc_start, doc_end) in enumerate(doc_ranges):
        count = _filter_positions(text, doc_start, doc_end - fragment_size, fragment_size, stride, bits, positions)
        for position in positions[:count]:
            row = slots[_hash_to_index(_hash_fragment(text, position, fragment_size), len(slots))]
            while row >= 0:
                string_index, start = int64(fragments[row, _STRING]), position - fragments[row, _OFFSET]
                length = string_offsets[string_index + 1] - string_offsets[string_index]
                if doc_start <= start <= doc_end - length and _are_equal(
                    data, string_offsets[string_index], text, start, length
                ):
                    match_list.append((string_index, document, start))
                row = fragments[row, _NEXT]
    matches = np.empty((len(match_list), 3), np.int64)
    for row, match in enumerate(match_list):
        matches[row, 0], matches[row, 1], matches[row, 2] = match
    return matches


@kernel
def _convert_to_token_offsets(
    matches: np.ndarray,
    ids: np.ndarray,
    doc_offsets: np.ndarray,
    byte_starts: np.ndarray,
    token_byte_lengths: np.ndarray,
) -> None:
    """Convert the last column of `matches` in place from byte offsets to token offsets within the document.

    matches: int64[m, 3] from `_find_strings`, sorted by byte offset.
    ids: uint32[t]; document i is ids[doc_offsets[i] : doc_offsets[i + 1]], and starts at byte byte_starts[i].
    token_byte_lengths: the byte length of each token id.
    """
    document = token = byte = -1
    for match in matches:
        if match[1] != document:
            document = match[1]
            token, byte = doc_offsets[document], byte_starts[document]
        while byte + token_byte_lengths[ids[token]] <= match[2]:
            token, byte = token + 1, byte + token_byte_lengths[ids[token]]
        match[2] = token - doc_offsets[document]
