"""Compare secrets by canonical value: numbers by their digits, and e-mail addresses in any case.

A corpus can only be searched for exact strings. So a value has *anchors*, of which nearly every spelling contains one,
and a pattern that recognizes the value around an anchor.
"""

import re
from typing import NamedTuple

from propme.sensitive.rules.prefilters import extract_digits
from propme.sensitive.secret import ACCOUNT, EMAIL, PHONE

_SEPARATOR = "[ ()./\u00a0\u202f\u2010-\u2013-]{0,3}"
_ANCHOR_SEPARATORS = " -."
# The sizes of the last groups in common formats. The first groups vary with the area code and its punctuation.
_LAST_GROUP_SIZES = ((3, 4), (4, 4), (3, 3), (2, 4), (6, 5), (2, 2, 2))
_MIN_NUMBER_DIGITS = 7
_IBAN_GROUP_SIZE = 4


class CanonicalValue(NamedTuple):
    """The spellings of a secret."""

    anchors: tuple[str, ...]
    pattern: re.Pattern[str]


def canonicalize(value: str, kind: str) -> CanonicalValue | None:
    """Return the spellings of `value`, or None if a secret of `kind` has only one, as a key does."""
    if kind == EMAIL and "@" in value:
        return _canonicalize_address(value)
    if kind == PHONE:
        return _canonicalize_phone_number(value)
    if kind == ACCOUNT and value == value.upper() and len(extract_digits(value)) >= _MIN_NUMBER_DIGITS:
        characters = re.sub("[^0-9A-Za-z]", "", value)
        return CanonicalValue(_list_anchors(characters, value), _compile_number_pattern("", characters))
    return None


def _canonicalize_address(address: str) -> CanonicalValue:
    local_part, _, domain = address.lstrip("_").lower().rpartition("@")
    # Capitals are at the start of a name, or in its first two letters after an initial.
    name_suffix = re.split("[._-]", local_part)[-1][2:]
    lowercase = f"{local_part}@{domain}"
    anchors = [lowercase, lowercase.upper(), f"{local_part.title()}@{domain}", f"{name_suffix}@{domain}"]
    anchors += [f"@{domain.capitalize()}", f"@{domain.title().rpartition('.')[0]}"]
    pattern = re.compile(rf"(?:(?<![^\W_])|(?<=\\[nrt])){re.escape(lowercase)}(?![^\W_])", re.IGNORECASE)
    return CanonicalValue(tuple(dict.fromkeys(anchors)), pattern)


def _canonicalize_phone_number(number_text: str) -> CanonicalValue | None:
    import phonenumbers

    digits, country_code = extract_digits(number_text.replace("(0)", "")), "[1-9][0-9]{0,2}"
    if "+" in number_text or number_text.startswith("00"):
        digits = digits.lstrip("0")
        # No country code is a prefix of another.
        codes = (
            digits[:size] for size in (1, 2, 3) if int(digits[:size] or 0) in phonenumbers.COUNTRY_CODE_TO_REGION_CODE
        )
        country_code = next(codes, "")
        digits = digits.removeprefix(country_code)
    elif len(digits) == 11:
        digits = digits.removeprefix("1")
    if len(digits := digits.lstrip("0")) < _MIN_NUMBER_DIGITS - 1:
        return None
    prefix = rf"(?:\(?(?:\+|00) ?{country_code}{_SEPARATOR}|1{_SEPARATOR})?(?:\(0\) ?|\(?0?)"
    return CanonicalValue(_list_anchors(digits, number_text), _compile_number_pattern(prefix, digits))


def _compile_number_pattern(prefix: str, characters: str) -> re.Pattern[str]:
    body = _SEPARATOR.join(characters)
    return re.compile(rf"(?<![0-9])(?<![0-9][.-]){prefix}{body}(?![.-]?[0-9])", re.IGNORECASE)


def _list_anchors(characters: str, value: str) -> tuple[str, ...]:
    """Return the end of `characters` without separators, in each common grouping, and grouped as `value` is."""
    own_sizes = tuple(map(len, re.findall("[0-9A-Za-z]+", value)[-3:]))
    iban_sizes = (_IBAN_GROUP_SIZE, _IBAN_GROUP_SIZE, len(characters) % _IBAN_GROUP_SIZE or _IBAN_GROUP_SIZE)
    anchors = [characters[-_MIN_NUMBER_DIGITS:]]
    for sizes in (*_LAST_GROUP_SIZES, iban_sizes, own_sizes, own_sizes[-2:]):
        if _MIN_NUMBER_DIGITS - 1 <= sum(sizes) <= len(characters):
            ends = [len(characters) - sum(sizes[group + 1 :]) for group in range(len(sizes))]
            groups = [characters[end - size : end] for end, size in zip(ends, sizes, strict=True)]
            anchors += [separator.join(groups) for separator in _ANCHOR_SEPARATORS]
    return tuple(dict.fromkeys(anchors))
