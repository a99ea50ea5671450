"""Reading of works, and the whitespace layouts in which a model may have seen them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.errors import PropMeError
from propme.formats.work_map import LayoutName
from propme.readers.streams import read_text
from propme.runtime.terminal import escape_control_characters

_NON_PLAIN_TEXT = re.compile(r"\A%PDF-|\A\{\\rtf|\x00")
_WRAPPED_LINE = re.compile(r"^.{1,120}\n(?=[ \t]*\S)", re.MULTILINE)
_BREAK_IN_PARAGRAPH = r"(?<=\S)[ \t]*\n[ \t]*(?=\S)"
_TRAILING_WHITESPACE = r"(?<![ \t])[ \t]+\n"
# The whitespace that each layout rewrites. A match of the group "space" becomes " ", and any other match a newline.
_GAP_PATTERNS = {
    "trimmed": re.compile(rf"(?P<space>\xa0)|{_TRAILING_WHITESPACE}"),
    "joined": re.compile(rf"(?P<space>\xa0|{_BREAK_IN_PARAGRAPH})|{_TRAILING_WHITESPACE}"),
}
_MAX_CHARS_PER_GAP = 5000  # Sparser whitespace affects too few windows to justify a second pass.


class Work(NamedTuple):
    """A text to map, and its display name."""

    name: str
    text: str


def read_works(paths: Sequence[Path]) -> list[Work]:
    """Read a work from each of `paths`. Its name is the file name, or the full path if file names collide."""
    path_counts = Counter(path.resolve() for path in paths)
    if duplicates := [path for path in paths if path_counts[path.resolve()] > 1]:
        raise PropMeError(f"{duplicates[0]} is given twice; pass each file once, in --text or --control")
    name_counts = Counter(path.name for path in paths)
    names = [path.name if name_counts[path.name] == 1 else str(path) for path in paths]
    return [
        Work(escape_control_characters(name), _read_plain_text(path)) for name, path in zip(names, paths, strict=True)
    ]


def _read_plain_text(path: Path) -> str:
    """Read `path` with newlines normalized to LF and Unicode to NFC, since a model fails on a form it has not seen."""
    text = read_text(path)
    if _NON_PLAIN_TEXT.search(text):
        raise PropMeError(f"{path} is not plain text; save it as plain text in UTF-8")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).rstrip()


def detect_layouts(text: str) -> list[LayoutName]:
    """Return the layouts in which to score `text`.

    A model that memorized the text with different whitespace fails at each difference, which would hide the
    memorization.
    """
    names: list[LayoutName] = ["saved"]
    if len(_GAP_PATTERNS["trimmed"].findall(text)) > len(text) / _MAX_CHARS_PER_GAP:
        names.append("trimmed")
    if sum(len(line[0]) for line in _WRAPPED_LINE.finditer(text)) > len(text) / 3:
        names.append("joined")
    return names


class WorkLayout:
    """A work's text in one whitespace layout.

    "saved" is unchanged. "trimmed" has no trailing whitespace on lines, and plain spaces for no-break spaces.
    "joined" is trimmed and has the lines of each paragraph joined.
    """

    def __init__(self, text: str, name: LayoutName) -> None:
        self.name, self.text = name, text
        # For the segment after each gap: its start in this layout, and the number of characters removed before it.
        self._starts, self._removed_counts = [0], [0]
        if name != "saved":
            self.text = _GAP_PATTERNS[name].sub(lambda gap: " " if gap["space"] else "\n", text)
            for gap in _GAP_PATTERNS[name].finditer(text):
                self._removed_counts.append(self._removed_counts[-1] + len(gap[0]) - 1)
                self._starts.append(gap.end() - self._removed_counts[-1])

    def to_work_offsets(self, positions: np.ndarray) -> np.ndarray:
        """Convert `positions` in this layout's text to character offsets in the original text."""
        return positions + np.take(self._removed_counts, np.searchsorted(self._starts, positions, "right") - 1)
