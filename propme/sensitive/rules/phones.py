"""Detect phone numbers: a regex finds candidates, and the phonenumbers library validates them."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from propme.sensitive.rules.prefilters import DigitSequence, extract_digits
from propme.sensitive.secret import LOW_CONFIDENCE, PHONE, Secret

if TYPE_CHECKING:
    from phonenumbers import PhoneNumber

REGIONS_WITH_LEADING_ZERO = ("GB", "DE", "FR", "NL", "SE", "CH", "AU", "JP")

_NUMBER_FORMATS = re.compile(
    r"""(?<![0-9]) (?<![0-9][.-]) (?:
        (?P<international> (?:\((?=\+[0-9]{1,3}\)))? (?:\+\ ?|^00\ ?)[1-9] (?:[ ()./-]{0,3}[0-9]){6,16} )
      | (?P<american> (?:(?:001|1)[ .-])? (?:\([2-9][0-9]{2}\)[ -]?|[2-9][0-9]{2}[ ./-]) [0-9]{3}[ .-][0-9]{4} )
      | (?P<leading_zero> ^(?!..[./-]..[./-][0-9]{4}\ ) \(?0[1-9][0-9]{0,3} (?:\)?[ ./-][0-9]{2,8}){1,4}$ )  # No date.
      | (?P<danish> (?<![0-9]\ ) [2-9][0-9](?:\ [0-9]{2}){3} (?!\ [0-9]{1,3}\b) )
    ) (?![0-9]) (?![.-][0-9])""",
    re.VERBOSE,
)
_LABEL = re.compile(
    r"(?:\b|_)(?:tel|tlf|(?:tele|cell)?(?:phone|fon|fax)|mobile?|cell(?!\.)|whatsapp|call (?:me|us)(?: at| on)?)"
    r"(?:[\W_]{0,2}(?:n[or]|number|nummer))?(?: is| er)?\W{1,6}\Z",
    re.IGNORECASE,
)
_DATE_OR_DECIMAL = re.compile(r"\+?[0-9]+\.[0-9]+|[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{4}|[0-9]{4}(?:[./-][0-9]{2}){2}")
_EXTENSION = re.compile(r"x[0-9]{1,5}\b")
_PAIRS = re.compile(r"[0-9]{2}(?: +[0-9]{2})+")
_HEX_PAIR = re.compile(r"\s(?:[0-9][a-f]|[a-f][0-9])\s")


def find_phone_numbers(text: str, digit_sequences: list[DigitSequence]) -> Iterator[Secret]:
    """Yield the phone numbers among the `digit_sequences` of `text`."""
    for start, sequence in digit_sequences:
        is_labelled = _LABEL.search(text, max(0, start - 30), start) is not None
        if not is_labelled and (_DATE_OR_DECIMAL.fullmatch(sequence) or _is_in_hex_dump(text, start, sequence)):
            continue
        for candidate in _NUMBER_FORMATS.finditer(sequence):
            length = _get_valid_length(candidate)
            if length:
                yield Secret(start + candidate.start(), start + candidate.start() + length, PHONE)
            if length or candidate.lastgroup == "international":
                yield Secret(start + candidate.start(), start + candidate.end(), LOW_CONFIDENCE)
        if extension := _EXTENSION.match(text, start + len(sequence)):
            yield Secret(start, extension.end(), LOW_CONFIDENCE)
        if is_labelled:
            yield Secret(
                start, start + len(sequence), PHONE if 7 <= len(extract_digits(sequence)) <= 15 else LOW_CONFIDENCE
            )


def _is_in_hex_dump(text: str, start: int, sequence: str) -> bool:
    """Return whether `sequence` consists of digit pairs and is near a hexadecimal byte such as 6c."""
    context = text[max(0, start - 12) : start + len(sequence) + 12]
    return bool(_PAIRS.fullmatch(sequence) and _HEX_PAIR.search(context))


def _get_valid_length(candidate: re.Match[str]) -> int:
    """Return the length of the prefix of `candidate` that is a valid phone number, or 0."""
    number_text = candidate[0]
    match candidate.lastgroup:
        case "international":
            return _get_international_length(number_text)
        case "american":
            # Parentheses or hyphens are sufficient evidence. With only spaces, it may be a row of numbers.
            has_punctuation = not number_text.replace(" ", "").isdigit()
            is_number = has_punctuation or (number_text == candidate.string and _is_national_number(number_text, "US"))
        case "danish":
            is_number = _is_national_number(number_text, "DK")
        case _:
            has_min_length = len(number_text) >= 10
            is_number = has_min_length and any(
                _is_national_number(number_text, region) for region in REGIONS_WITH_LEADING_ZERO
            )
    return len(number_text) if is_number else 0


def _get_international_length(number_text: str) -> int:
    """Return the length of the longest valid prefix of `number_text`, which a postal code may follow, or 0."""
    import phonenumbers

    ends = [group.end() for group in re.finditer(r"[0-9]+", number_text)]
    has_plus = "+" in number_text
    if not has_plus and len(ends) == 1:
        return 0  # Probably a zero-padded number.
    if number_text.count("(") != number_text.count(")"):
        return 0  # Probably an arithmetic expression.
    # Region DK makes 00 the international prefix.
    numbers_by_end = {end: number for end in ends if (number := _parse_number(number_text[:end], "DK"))}
    valid_ends = [end for end, number in numbers_by_end.items() if phonenumbers.is_valid_number(number)]
    if not valid_ends and re.match(r"\(?\+[0-9]{1,3}\)?[ -]", number_text):
        # Synthetic records use unassigned number ranges, so a possible length is sufficient.
        valid_ends = [end for end, number in numbers_by_end.items() if phonenumbers.is_possible_number(number)]
    return max(valid_ends, default=0)


def _is_national_number(number_text: str, region: str) -> bool:
    """Return whether `number_text` is valid in `region`, and its first group matches the national format."""
    import phonenumbers

    number = _parse_number(number_text, region)
    if number is None or not phonenumbers.is_valid_number(number):
        return False
    national_format = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL)
    return re.findall(r"[0-9]+", national_format)[0] in re.findall(r"[0-9]+", number_text)[:2]


def _parse_number(number_text: str, region: str) -> "PhoneNumber | None":
    import phonenumbers

    try:
        return phonenumbers.parse(number_text, region)
    except phonenumbers.NumberParseException:
        return None
