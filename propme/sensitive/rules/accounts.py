"""Detect card and account numbers that python-stdnum validates or that follow a label."""

import importlib
import re
import string
from collections.abc import Iterator

from propme.sensitive.rules.prefilters import DigitSequence, extract_digits, has_consecutive_chars
from propme.sensitive.secret import ACCOUNT, Secret

# Each group name is the stdnum module that validates it, with "_" in place of ".".
_NUMBER_FORMATS = re.compile(
    r"""(?<![0-9]) (?<![0-9][.-]) (?:
        (?P<luhn> (?:4[0-9]|5[1-5]|2[2-7]|35|6[025])[0-9]{2} (?:[ -]?[0-9]{4}){3}  # Payment cards.
                | (?:4[0-9]|62)[0-9]{2} (?:[ -]?[0-9]{4}){3} [ -]?[0-9]{3}
                | 3[0678][0-9]{2} [ -]?[0-9]{6} [ -]?[0-9]{4,5} | 34[0-9]{2} [ -]?[0-9]{6} [ -]?[0-9]{5} )
      | (?P<us_ssn> [0-9]{3}-[0-9]{2}-[0-9]{4} )
      | (?P<dk_cpr> [0-9]{6}-[0-9]{4} )
      | (?P<se_personnummer> (?:19|20)[0-9]{6}-[0-9]{4} )
      | (?P<br_cpf> [0-9]{3}\.[0-9]{3}\.[0-9]{3}-[0-9]{2} )
    ) (?![0-9]) (?![.-][0-9])""",
    re.VERBOSE,
)
_IBAN = re.compile(r"[A-Z](?<!\w.)[A-Z][0-9]{2}(?: ?[0-9A-Z]){11,30}\b")
_LABEL = re.compile(  # Matched against lowercase text.
    r"""(?: account | acct | konto | card(?!\ [0-9]) | customer | kunde | member(?:ship)? | policy | patient
          | passport | driver'?s\ licen[cs]e | routing | iban | ssn | social\ security | cpr | personnummer )
        (?: [ ._-]{0,2} (?:number|nummer|num|no|nr|id) (?:\ (?:for|of|on)\ [a-z' .]{1,40}?(?=\ is|:))? )?
        (?: \ is | \ was | \ er )? [\s"'`*:=#.(|]{1,8}+ (?=[a-z_-]{0,10}[0-9])""",
    re.VERBOSE,
)
_LABELLED_VALUE = re.compile(
    r"(?!0x)[0-9A-Za-z_]{1,40}+(?:[./-][0-9A-Z]{1,20}\b|-[0-9a-f]{4,12}\b| [0-9]{2,10}\b(?!-)){0,8}"
)
_DATE_OR_AMOUNT = re.compile(r"(?:19|20)[0-9]{2}([./-])[01][0-9]\1[0-3][0-9]\b|[0-9]+\.[0-9]{1,3}$")
_MIN_DIGITS = 5
_CARD_DIGITS = re.compile("[0-9]{12,19}")
_CARD_LABEL = re.compile(r"\b(?:card|cc|visa|kort)\W{1,3}\Z")


def find_accounts(text: str, lowercase_text: str, digit_sequences: list[DigitSequence]) -> Iterator[Secret]:
    """Yield the IBANs, validated numbers and labelled numbers in `text`."""
    if has_consecutive_chars(text, 15, alphabet=string.ascii_uppercase + string.digits, ignored_chars=" "):
        yield from _find_ibans(text)
    for start, sequence in digit_sequences:
        for match in _NUMBER_FORMATS.finditer(sequence):
            if _is_valid(str(match.lastgroup).replace("_", "."), extract_digits(match[0])):
                yield Secret(start + match.start(), start + match.end(), ACCOUNT)
        # After a label, a card may have any issuer's prefix and length.
        if _CARD_LABEL.search(lowercase_text, max(start - 8, 0), start) and is_card_number(extract_digits(sequence)):
            yield Secret(start, start + len(sequence), ACCOUNT)
    if has_consecutive_chars(text, _MIN_DIGITS, alphabet=string.digits, ignored_chars=string.ascii_letters + " _./-"):
        yield from _find_labelled_numbers(text, lowercase_text)


def is_card_number(digits: str) -> bool:
    """Return whether `digits` has the length and the check digit of a payment card number."""
    return _CARD_DIGITS.fullmatch(digits) is not None and _is_valid("luhn", digits)


def _find_ibans(text: str) -> Iterator[Secret]:
    """Yield valid IBANs. A match may extend into an uppercase word or the next IBAN, so try each group as the last."""
    position = 0
    while match := _IBAN.search(text, position):
        position = match.start() + 1
        for group in re.finditer(r"\S+", match[0]):
            if group.end() >= 15 and _is_valid("iban", match[0][: group.end()], check_country=False):
                yield Secret(match.start(), match.start() + group.end(), ACCOUNT)
                break


def _find_labelled_numbers(text: str, lowercase_text: str) -> Iterator[Secret]:
    for label in _LABEL.finditer(lowercase_text):
        before, first = text[label.start() - 1 : label.start()], text[label.start()]
        is_word_start = not before.isalpha() or (before.islower() and first.isupper())  # As in bankAccount.
        value = _LABELLED_VALUE.match(text, label.end())
        if not is_word_start or not value or _DATE_OR_AMOUNT.match(value[0]):
            continue
        if len(extract_digits(value[0])) >= _MIN_DIGITS:
            yield Secret(value.start(), value.end(), ACCOUNT)


def _is_valid(module: str, number: str, **options: bool) -> bool:
    return importlib.import_module(f"stdnum.{module}").is_valid(number, **options)
