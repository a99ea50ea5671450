"""The preprocessed form of a search text."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.index.search.decoding import PackedVocabulary, decode_tokens
from propme.runtime.array_types import Int64Array, UInt32Array
from propme.runtime.offsets import compute_item_indices, compute_offsets
from propme.text.tokenizer import Tokenizer


class Query(NamedTuple):
    """A tokenized text with its longest matches and byte representation, shared by all searches for it."""

    ids: np.ndarray
    match_ends: np.ndarray  # For each start i, the largest end such that ids[i:end] occurs in the corpus.
    decoded_bytes: bytes  # The tokens' bytes, including any prefix space and normalization by the tokenizer.
    byte_offsets: np.ndarray  # The offsets of the len(ids) + 1 token boundaries in `decoded_bytes`.
    stripped_bytes: bytes  # `strip_bytes(decoded_bytes)`: the substring that a full match must contain.
    stripped_start: int  # The offset of `stripped_bytes` in `decoded_bytes`.
    has_unknown: bool  # Whether `ids` has the unknown token, which rules out a full match.

    @classmethod
    def from_ids(cls, ids: np.ndarray, match_ends: np.ndarray, tokenizer: Tokenizer) -> "Query":
        decoded_bytes, byte_offsets = tokenizer.decode_bytes(ids), tokenizer.get_byte_offsets(ids)
        return _build_query(ids, match_ends, decoded_bytes, byte_offsets, tokenizer.has_unknown(ids))


class QueryBatch(NamedTuple):
    """The tokens of several queries, concatenated. An n-gram of the batch is a (start, end) row of offsets in `ids`."""

    ids: UInt32Array
    match_ends: Int64Array  # Offsets in `ids`.
    text_offsets: Int64Array  # Query i has the tokens text_offsets[i] to text_offsets[i + 1].

    @classmethod
    def from_queries(cls, queries: Sequence[Query]) -> "QueryBatch":
        token_ids = [query.ids for query in queries]
        text_offsets = compute_offsets(token_ids)
        match_ends = np.concatenate([query.match_ends for query in queries])
        match_ends += text_offsets[:-1].repeat(text_offsets[1:] - text_offsets[:-1])
        return cls(np.concatenate(token_ids), match_ends, text_offsets)

    def locate_ngrams(self, ngrams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the query index of each of `ngrams`, and the n-grams as offsets in their own queries."""
        text_indices = compute_item_indices(self.text_offsets, ngrams[:, 0])
        return text_indices, ngrams - self.text_offsets[text_indices, None]


def build_queries(
    ids: np.ndarray, text_offsets: np.ndarray, match_ends: np.ndarray, tokenizer: Tokenizer
) -> list[Query]:
    """Return the `Query` of each text in the uint32 `ids`, given the arrays of `Engine.find_match_ends`."""
    data, byte_offsets = decode_tokens(ids, PackedVocabulary.from_tokenizer(tokenizer))
    decoded_bytes, any_has_unknown, queries = data.tobytes(), tokenizer.has_unknown(ids), []
    for start, end in itertools.pairwise(text_offsets.tolist()):
        byte_start, byte_end = byte_offsets.item(start), byte_offsets.item(end)
        queries.append(
            _build_query(
                ids[start:end],
                match_ends[start:end] - start,
                decoded_bytes[byte_start:byte_end],
                byte_offsets[start : end + 1] - byte_start,
                any_has_unknown and tokenizer.has_unknown(ids[start:end]),
            )
        )
    return queries


def _build_query(
    ids: np.ndarray, match_ends: np.ndarray, decoded_bytes: bytes, byte_offsets: np.ndarray, has_unknown: bool
) -> Query:
    stripped_bytes = strip_bytes(decoded_bytes)
    stripped_start = decoded_bytes.find(stripped_bytes)
    return Query(ids, match_ends, decoded_bytes, byte_offsets, stripped_bytes, stripped_start, has_unknown)


def get_stripped_bytes(text: str, tokenizer: Tokenizer) -> bytes:
    """Return `text` encoded, decoded and stripped, or b"" if it has an unknown token and so cannot match."""
    ids = tokenizer.encode_fast(text)
    return b"" if tokenizer.has_unknown(ids) else strip_bytes(tokenizer.decode_bytes(ids))


def strip_bytes(data: bytes) -> bytes:
    """Return `data` without invalid UTF-8, and without leading or trailing whitespace and U+FFFD."""
    text = data.decode(errors="ignore")
    while (stripped := text.strip().strip("\ufffd")) != text:
        text = stripped
    return text.encode()
