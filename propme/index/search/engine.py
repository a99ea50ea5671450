"""The search interface that tracing uses: longest matches, suffix array ranges and document windows."""

from typing import NamedTuple, Protocol

import numpy as np

from propme.runtime.array_types import Int64Array, Int64Tensor, UInt32Array
from propme.runtime.jit import inline, kernel
from propme.runtime.offsets import compute_offsets

# The columns of a hit array. A hit is one occurrence; its window has up to LEFT_TOKENS tokens before the occurrence and
# RIGHT_TOKENS from its start.
SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS = range(4)


class Windows(NamedTuple):
    """The tokens around a batch of hits, clipped to their documents."""

    doc_ixs: Int64Array
    ids: UInt32Array  # The concatenated tokens of all windows.
    window_offsets: Int64Array  # Window i is ids[window_offsets[i] : window_offsets[i + 1]].
    left_context_lengths: Int64Array  # The token offset of each hit in its window.
    hit_positions: Int64Array  # The token offset of each hit in its document.
    doc_lengths: Int64Array

    def select_rows(self, rows: np.ndarray) -> "Windows":
        """Return the windows with the indices `rows`, which are ascending and not empty."""
        if len(rows) == len(self.doc_ixs):
            return self
        token_ids = [self.ids[self.window_offsets[row] : self.window_offsets[row + 1]] for row in rows.tolist()]
        columns = (column[rows] for column in (self.left_context_lengths, self.hit_positions, self.doc_lengths))
        return Windows(self.doc_ixs[rows], np.concatenate(token_ids), compute_offsets(token_ids), *columns)


class Engine(Protocol):
    """A search backend over the shards of an index."""

    def find_match_ends(self, ids: np.ndarray, text_offsets: np.ndarray) -> np.ndarray:
        """Return, for each start i, the largest end such that `ids[i:end]` occurs in the corpus.

        Text t is `ids[text_offsets[t] : text_offsets[t + 1]]`, and no match extends past the end of its text.
        """

    def find_ranges(self, ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """Return int64[len(spans), shards, 2]: the half-open rank range of `ids[start:end]` for each span."""

    def read_windows(self, hits: np.ndarray) -> Windows:
        """Return the tokens around each row of `hits`, clipped to its document."""


def count_hits(ranges: np.ndarray) -> np.ndarray:
    """Return the size of each span's `ranges`, summed over shards."""
    return (ranges[..., 1] - ranges[..., 0]).sum(axis=-1)


@inline
def count_span_hits(ranges: np.ndarray, span_index: int) -> int:
    """Return `count_hits(ranges)[span_index]`, in a kernel."""
    hit_count = 0
    for shard in range(ranges.shape[1]):
        hit_count += ranges[span_index, shard, 1] - ranges[span_index, shard, 0]
    return hit_count


@inline
def locate_hit(ranges: np.ndarray, span_index: int, hit_index: int) -> tuple[int, int]:
    """Return the shard and rank of hit `hit_index` of span `span_index`, whose hits are ordered by shard and rank."""
    shard = 0
    while hit_index >= ranges[span_index, shard, 1] - ranges[span_index, shard, 0]:
        hit_index, shard = hit_index - (ranges[span_index, shard, 1] - ranges[span_index, shard, 0]), shard + 1
    return shard, ranges[span_index, shard, 0] + hit_index


@kernel
def locate_hits(ranges: Int64Tensor, span_indices: Int64Array, hit_indices: Int64Array) -> np.ndarray:
    """Return int64[n, 4] hits with empty windows: row i is hit `hit_indices[i]` of span `span_indices[i]`.

    ranges: int64[spans, shards, 2], from `Engine.find_ranges`.
    span_indices, hit_indices: int64[n].
    """
    hits = np.zeros((len(hit_indices), 4), np.int64)
    for row in range(len(hit_indices)):
        hits[row, SHARD], hits[row, RANK] = locate_hit(ranges, span_indices[row], hit_indices[row])
    return hits
