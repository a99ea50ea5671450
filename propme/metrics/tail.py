"""Extrapolate a distribution beyond the largest value of a sample, with an exponential tail."""

import math
from typing import NamedTuple, Self

import numpy as np

_TAIL_FRACTION = 0.25
_MAX_TAIL_COUNT = 20


class ExponentialTail(NamedTuple):
    """A peaks-over-threshold fit: the `tail_count` largest of `sample_size` values exceed `origin`."""

    origin: float
    scale: float  # The mean excess over `origin`.
    tail_count: int
    sample_size: int

    @classmethod
    def from_sample(cls, values: np.ndarray) -> Self:
        """Fit the largest of `values`, which has at least 2 items."""
        tail_count = min(math.ceil(_TAIL_FRACTION * len(values)), _MAX_TAIL_COUNT)
        origin, *tail = np.sort(values)[-tail_count - 1 :].tolist()
        return cls(origin, sum(tail) / tail_count - origin, tail_count, len(values))

    def compute_prediction_bound(self, probability: float) -> float:
        """Return the value that a new observation exceeds with `probability`.

        An excess divided by the estimated scale has a Lomax distribution, which includes the estimate's uncertainty.
        """
        ratio = (self.tail_count + 1) / (self.sample_size + 1) / probability
        return float(self.origin + self.tail_count * self.scale * (ratio ** (1 / self.tail_count) - 1))
