"""Sorting and bisection for kernels. Numba's versions take several times as long to compile."""

import numpy as np

from propme.runtime.jit import inline


@inline
def bisect_left(values: np.ndarray, value: int) -> int:
    """Return the number of the sorted integers `values` that are less than `value`."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def bisect_right(values: np.ndarray, value: int) -> int:
    """Return the number of the sorted integers `values` that are at most `value`."""
    return bisect_left(values, value + 1)


@inline
def contains_value(values: np.ndarray, value: int) -> bool:
    """Return whether the sorted integers `values` contain `value`."""
    index = bisect_left(values, value)
    return index < len(values) and values[index] == value


@inline
def sort_indices(keys: np.ndarray) -> np.ndarray:
    """Return the int64 indices that sort `keys`, from a stable bottom-up merge sort."""
    indices, merged = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        indices[index] = index
    run_length = 1
    while run_length < len(keys):
        for start in range(0, len(keys), 2 * run_length):
            middle, end = min(start + run_length, len(keys)), min(start + 2 * run_length, len(keys))
            left, right = start, middle
            for target in range(start, end):
                if right == end or (left < middle and keys[indices[left]] <= keys[indices[right]]):
                    merged[target], left = indices[left], left + 1
                else:
                    merged[target], right = indices[right], right + 1
        indices, merged, run_length = merged, indices, 2 * run_length
    return indices
