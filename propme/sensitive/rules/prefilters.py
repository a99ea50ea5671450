"""Cheap prefilters that skip the slow regexes for most texts. Numbers are searched for only in digit sequences."""

import functools
import re
import string
from typing import NamedTuple

WORD_CHARACTERS = string.ascii_letters + string.digits + "_"


def has_consecutive_chars(text: str, length: int, alphabet: str, ignored_chars: str = "") -> bool:
    """Return whether `text` has `length` consecutive ASCII characters of `alphabet`, after removing `ignored_chars`."""
    membership = text.encode("ascii", "replace").translate(_build_membership_table(alphabet), ignored_chars.encode())
    return b"\1" * length in membership


@functools.cache
def _build_membership_table(characters: str) -> bytes:
    """Return a `bytes.translate` table that maps `characters` to 1 and all other bytes to 0."""
    return bytes(chr(byte) in characters for byte in range(256))


_ASCII_SEPARATORS = str.maketrans("\u00a0\u202f\u2010\u2011\u2012\u2013", "  ----")
_DIGIT_SEQUENCE = re.compile(
    r"""[+(0-9] (?<![0-9A-Za-z_][0-9]) (?<![UC+]\+)  # A run does not begin inside a word, U+2018 or C++.
        (?: (?!\.\ ) [ ()+./\u00a0\u202f\u2010-\u2013-]{0,3}+ [0-9] ){6,}+  # The end of a sentence ends it.""",
    re.VERBOSE,
)


class DigitSequence(NamedTuple):
    """A sequence of digits and separators, and its offset in the text."""

    start: int
    text: str  # Unicode spaces and dashes are replaced by their ASCII forms.


def find_digit_sequences(text: str) -> list[DigitSequence]:
    """Return the sequences of about 7 or more digits in `text`, without a final group that starts a word (12ab)."""
    sequences = []
    for match in _DIGIT_SEQUENCE.finditer(text):
        sequence = match[0].translate(_ASCII_SEPARATORS)
        if re.match(r"(?!x[0-9]{1,5}\b)[A-Za-z_]", text[match.end() : match.end() + 7]):  # x12 is a phone extension.
            sequence = sequence.rstrip("0123456789").rstrip(" ()+./-")
        sequences.append(DigitSequence(match.start(), sequence))
    return sequences


def extract_digits(text: str) -> str:
    """Return the ASCII digits of `text`."""
    return re.sub(r"[^0-9]", "", text)


def replace_whitespace_escapes(text: str) -> str:
    """Replace escaped line breaks and tabs, as in JSON, with whitespace of equal length, so that they delimit words."""
    if "\\" in text:
        for escape in (r"\n", r"\r", r"\t"):
            text = text.replace(escape, "\v\v")
    return text
