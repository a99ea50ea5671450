"""Per-position scores of a work. Each position takes the maximum over the windows that cover it."""

import math
from collections.abc import Sequence

import numpy as np

from propme.formats.work_map import MapFile, MapWindow

BIN_COUNT = 400


class CoverageProfile:
    """A work split into segments at every continuation boundary. `q` and `greedy` have one value per segment."""

    def __init__(self, windows: Sequence[MapWindow], char_count: int) -> None:
        spans = [(window.start, window.end) for window in windows]
        self.boundaries = np.union1d(spans, [0, char_count])
        # The first prefix stays NaN, since no continuation covers it.
        self.q = np.full(len(self.boundaries) - 1, np.nan)
        self.greedy = np.zeros(len(self.q), bool)
        for window, (start, stop) in zip(windows, np.searchsorted(self.boundaries, spans), strict=True):
            self.q[start:stop] = np.fmax(self.q[start:stop], window.q)
            self.greedy[start:stop] |= window.greedy

    def compute_fraction(self, mask: np.ndarray) -> float:
        """Return the fraction of the work's characters in the segments that `mask` selects."""
        return float(np.diff(self.boundaries)[mask].sum() / self.boundaries[-1])

    def downsample(self, values: np.ndarray) -> np.ndarray:
        """Reduce per-segment `values` to `BIN_COUNT` bins by maximum, so that short passages stay visible."""
        bin_edges = np.linspace(0, self.boundaries[-1], BIN_COUNT + 1)
        starts = np.searchsorted(self.boundaries, bin_edges[:-1], "right") - 1
        stops = np.searchsorted(self.boundaries, bin_edges[1:])
        return np.array([np.fmax.reduce(values[start:stop]) for start, stop in zip(starts, stops, strict=True)])

    def compute_bin_heights(self, decade_count: int) -> np.ndarray:
        """Return the highest q of each of `BIN_COUNT` bins, on the scale of `to_log_scale`."""
        return to_log_scale(self.downsample(self.q), decade_count)


def count_decades(result: MapFile) -> int:
    """Return the number of decades on the q axis: enough to show the threshold, but not unmemorized prose."""
    default_decades = 0.4 * result.config["continuation_tokens"]
    threshold = result.control.threshold if result.control else 0
    return 4 * math.ceil(max(default_decades, 1 - math.log10(threshold or 1)) / 4)


def to_log_scale(q: np.ndarray, decade_count: int) -> np.ndarray:
    """Map `q` to a log scale from 0, at 10**-`decade_count` or less, to 1, at q = 1."""
    return 1 + np.log10(np.fmax(q, 10.0**-decade_count)) / decade_count
