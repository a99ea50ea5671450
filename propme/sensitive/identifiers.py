"""Find the strings that could be secrets without a label. Only their context in the corpus can confirm it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from propme.sensitive.rules.accounts import is_card_number
from propme.sensitive.rules.prefilters import extract_digits, find_digit_sequences, replace_whitespace_escapes
from propme.sensitive.secret import ACCOUNT, KEY, PHONE

_MIN_CHARS, _MAX_CHARS = 8, 512
_CHUNK = re.compile(rf"[0-9A-Za-z!#$%&*+,./:;=?@^_~-]{{{_MIN_CHARS},}}+")  # Brackets and quotes delimit a value.
_FIELD = re.compile(r"[^=:,;]+=*(?![^:,;])|[^=:,;]+")
_ENCLOSING_PUNCTUATION = "*_~.,:;?"
_DIGIT = re.compile("[0-9]")
# Corpus searches are slow, so a value needs three digits, two digits before letters, or a digit and a symbol.
_SECRET_EVIDENCE = re.compile(r"(?:[^0-9]*+[0-9]){3}|(?:.*?[0-9][A-Za-z]){2}|(?=.*[0-9]).*[!#$%@]")
_NOT_A_SECRET = re.compile(
    r"""[&*-]?0[xX].*                                     # A hexadecimal constant.
      | (?:[a-z.]+-?)?[0-9]{4}-[0-9]{2}-[0-9]{2}.*        # A date.
      | v?[0-9.,:+e-]*[.,:][0-9.,:+e-]*                   # A version, a decimal or a time.
      | .*//.* | /?[a-z]{2,}/[a-z].* | .*\.[a-z]{1,4}     # A URL, a path or a file name.
      | [A-Za-z_]+=[^=]+                                  # An assignment, whose value is tested by itself.
      | [A-Za-z_.&*/-]*(?:(?:8|16|32|64|128|256|512)[A-Za-z_./-]*)+  # A name such as uint64.""",
    re.VERBOSE,
)
_NATIONAL_PHONE_DIGITS = re.compile(r"1?[2-9][0-9]{2}[2-9][0-9]{6}|0[1-9][0-9]{8,9}|[2-9][0-9]{7}")
_PHONE_GROUPS = re.compile(r"(?![0-9]{4}[.-][0-9]{2}[.-][0-9]{2}\Z)(?:1[ .-])?[0-9]{2,}(?:[ .-][0-9]{2,}){0,4}")


class Identifier(NamedTuple):
    """A string that may be a secret, and the kind whose spellings are searched for it."""

    start: int
    end: int
    kind: str


def iter_identifiers(text: str) -> Iterator[Identifier]:
    """Yield the numbers that could be phone or card numbers, then the words with a digit. They may overlap."""
    if not _DIGIT.search(text):
        return
    text = replace_whitespace_escapes(text)
    for start, sequence in find_digit_sequences(text):
        digits = extract_digits(sequence)
        if is_card_number(digits) and len(set(digits)) > 1:
            yield Identifier(start, start + len(sequence), ACCOUNT)
        elif (
            _NATIONAL_PHONE_DIGITS.fullmatch(digits) and _PHONE_GROUPS.fullmatch(sequence) and sequence.count(".") != 1
        ):
            yield Identifier(start, start + len(sequence), PHONE)
    for chunk in _CHUNK.finditer(text):
        if len(chunk[0]) <= _MAX_CHARS and _DIGIT.search(chunk[0]):
            fields = (field.span() for field in _FIELD.finditer(text, *chunk.span()))
            for start, end in dict.fromkeys(_strip_range(text, *span) for span in (chunk.span(), *fields)):
                value = text[start:end]
                if len(value) >= _MIN_CHARS and _SECRET_EVIDENCE.match(value) and not _NOT_A_SECRET.fullmatch(value):
                    yield Identifier(start, end, KEY)


def _strip_range(text: str, start: int, end: int) -> tuple[int, int]:
    """Return the range from `start` to `end` without the emphasis marks and the punctuation that enclose it."""
    value = text[start:end].lstrip(_ENCLOSING_PUNCTUATION)
    return end - len(value), end - len(value) + len(value.rstrip(_ENCLOSING_PUNCTUATION))
