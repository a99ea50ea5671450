"""Select the n-grams of a generation whose hits the leak search examines. Each is a (start, end) row of tokens."""

import numpy as np

from propme.index.search.query import QueryBatch
from propme.runtime.array_types import BoolArray, Int64Array, Int64Matrix, UInt64Array
from propme.runtime.jit import kernel
from propme.text.tokenizer import Tokenizer
from propme.text.words import split_packed_words
from propme.tracing.leaks.similarity import SEED_CONTEXT_TOKENS, get_token_letters
from propme.tracing.lookup import Lookup
from propme.tracing.spans import find_maximal_matches

_BLOCK_TOKENS, _SEEDS_PER_BLOCK = 16, 2  # Seeds are selected among the matches that start in each block.
_MIN_SEED_TOKENS = 3
_MAX_PROBES, _PROBE_TOKENS = 12, SEED_CONTEXT_TOKENS
_MAX_TERM_TOKENS = 24  # A longer term is represented by its last tokens.
_UNSPACED_LEAD_BYTE = 0xE0  # In UTF-8, every letter of a script without spaces starts with at least this byte.
_UNSPACED_TERM_WORDS = 3  # In a script without spaces each character is a word, and no single one is rare.


def select_seeds(queries: QueryBatch, lookup: Lookup) -> np.ndarray:
    """Return the rarest maximal matches in each block of each of `queries`."""
    matches, letters = find_maximal_matches(queries.match_ends), get_token_letters(lookup.tokenizer)
    return matches[_mark_rarest_per_block(matches, queries, lookup.log_probabilities, letters.suffixes)]


def select_probes(queries: QueryBatch, token_ranges: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Return short matches in each query's `token_ranges` that cross no line break, and so find rewrapped copies."""
    return _select_probes(queries, token_ranges, get_token_letters(tokenizer).is_whitespace, _MAX_PROBES)


def select_all_probes(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Return probes that cover all of `ids`, for a lookup that must select them before any match is known."""
    whole_range = np.array([(0, len(ids))])
    queries = QueryBatch(ids, np.full(len(ids), len(ids)), whole_range[0])
    return _select_probes(queries, whole_range, get_token_letters(tokenizer).is_whitespace, len(ids))


def select_terms(ids: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Return the n-gram of each term of `ids`, and the hash of its last word.

    A term is the unit whose rarity in the corpus is counted: a word, or several in a script without spaces.
    """
    data = np.frombuffer(bytearray(tokenizer.decode_bytes(ids)), np.uint8)
    words, byte_offsets = split_packed_words(data, np.array([[0, len(data)]])), tokenizer.get_byte_offsets(ids)
    first_words = np.arange(len(words.hashes))
    is_unspaced = data[words.starts] >= _UNSPACED_LEAD_BYTE
    touches_previous = (words.starts == np.append(-1, words.ends[:-1])) & is_unspaced & np.roll(is_unspaced, 1)
    for _ in range(_UNSPACED_TERM_WORDS - 1):
        first_words -= touches_previous[first_words]
    starts = byte_offsets.searchsorted(words.starts[first_words], "right") - 1
    ends = byte_offsets.searchsorted(words.ends)
    return np.stack([np.maximum(starts, ends - _MAX_TERM_TOKENS), ends], axis=1), words.hashes


@kernel
def _mark_rarest_per_block(
    matches: Int64Matrix, queries: QueryBatch, log_probabilities: Int64Array, letter_suffixes: UInt64Array
) -> np.ndarray:
    """Return bool[n]: whether each match is among the `_SEEDS_PER_BLOCK` rarest that start in its block of tokens.

    matches: int64[n, 2] n-grams of `queries`, sorted by start.
    log_probabilities, letter_suffixes: int64 and uint64 [vocabulary]; a token without letters adds no rarity.
    """
    scores, is_seed = np.zeros(len(matches), np.int64), np.zeros(len(matches), np.bool_)
    prefix_sums = np.zeros(len(queries.ids) + 1, np.int64)
    for position, token in enumerate(queries.ids):
        prefix_sums[position + 1] = prefix_sums[position] + log_probabilities[token] * (letter_suffixes[token] != 0)
    first = text_index = 0
    while first < len(matches):
        while queries.text_offsets[text_index + 1] <= matches[first, 0]:
            text_index += 1
        block_start = matches[first, 0] - (matches[first, 0] - queries.text_offsets[text_index]) % _BLOCK_TOKENS
        block_end, stop = min(block_start + _BLOCK_TOKENS, queries.text_offsets[text_index + 1]), first
        while stop < len(matches) and matches[stop, 0] < block_end:
            scores[stop] = prefix_sums[matches[stop, 1]] - prefix_sums[matches[stop, 0]]
            stop += 1
        for row in range(first, stop):
            rarer_count = 0
            for other in range(first, stop):
                rarer_count += scores[other] < scores[row] or (scores[other] == scores[row] and other < row)
            has_min_length = matches[row, 1] - matches[row, 0] >= _MIN_SEED_TOKENS
            is_seed[row] = rarer_count < _SEEDS_PER_BLOCK and has_min_length and scores[row] < 0
        first = stop
    return is_seed


@kernel
def _select_probes(
    queries: QueryBatch, token_ranges: Int64Matrix, is_whitespace: BoolArray, max_probes: int
) -> np.ndarray:
    """Return int64[k, 2]: up to `max_probes` evenly spaced matches without whitespace tokens for each of `queries`.

    token_ranges: int64[queries, 2] range in each query's own tokens that contains its probes. It may be empty.
    is_whitespace: bool[vocabulary].
    """
    ids, probes, count = queries.ids, np.empty((len(queries.ids), 2), np.int64), 0
    for text_index in range(len(token_ranges)):
        # Skip the first token of a span or line, which is often tokenized differently.
        first = queries.text_offsets[text_index] + token_ranges[text_index, 0] + 1
        end, first_row = queries.text_offsets[text_index] + token_ranges[text_index, 1], count
        while first < end:
            stop = first
            while stop < min(queries.match_ends[first], end, first + _PROBE_TOKENS) and not is_whitespace[ids[stop]]:
                stop += 1
            if stop - first >= _MIN_SEED_TOKENS:
                probes[count, 0], probes[count, 1] = first, stop
                count += 1
            first = max(stop, first + 1)
            first += is_whitespace[ids[first - 1]]
        selected_count = min(count - first_row, max_probes)
        for step in range(selected_count):
            row = first_row + step * (count - first_row) // selected_count
            probes[first_row + step, 0], probes[first_row + step, 1] = probes[row, 0], probes[row, 1]
        count = first_row + selected_count
    return probes[:count]
