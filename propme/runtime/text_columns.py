"""Align rows of text in columns for a terminal."""

import unicodedata
from collections.abc import Sequence


def format_columns(
    rows: Sequence[Sequence[str]],
    separator: str = "  ",
    align_right: bool = False,
    min_label_width: int = 0,
    min_value_width: int = 0,
) -> list[str]:
    """Return a line for each of `rows`, with every cell padded to the width of its column.

    The first column holds labels, and is always left-aligned. `align_right` and `min_value_width` apply to the others.
    """
    label_width, *value_widths = (max(map(_get_display_width, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *values in rows:
        cells = [_pad_cell(label, max(label_width, min_label_width), align_right=False)]
        for value, width in zip(values, value_widths, strict=True):
            cells.append(_pad_cell(value, max(width, min_value_width), align_right))
        lines.append(separator.join(cells))
    return lines


def _pad_cell(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _get_display_width(text))
    return padding + text if align_right else text + padding


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text)
