"""Offsets of the items of a batch whose data is concatenated into one array."""

import itertools
from collections.abc import Iterable, Sized
from typing import Any, TypeVar

import numpy as np

Rows = TypeVar("Rows", np.ndarray, list[Any])


def compute_offsets(items: Iterable[Sized]) -> np.ndarray:
    """Return int64[n + 1]: the offset of each of `items` in their concatenation, and its total length."""
    return np.array(list(itertools.accumulate(map(len, items), initial=0)), np.int64)


def compute_item_indices(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the index of the item that contains each of `positions`, given the result of `compute_offsets`."""
    return offsets[1:].searchsorted(positions, "right")


def compute_row_offsets(item_indices: np.ndarray, item_count: int) -> np.ndarray:
    """Return int64[item_count + 1]: the offset of each item's rows, given the ascending item index of each row."""
    return item_indices.searchsorted(np.arange(item_count + 1))


def split_rows(rows: Rows, item_indices: np.ndarray, item_count: int) -> list[Rows]:
    """Return the slice of `rows` that belongs to each item, given the ascending item index of each row."""
    return [
        rows[start:end] for start, end in itertools.pairwise(compute_row_offsets(item_indices, item_count).tolist())
    ]
