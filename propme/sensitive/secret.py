"""The `Secret` match type and the kinds of secret."""

from typing import NamedTuple

KINDS = EMAIL, PHONE, KEY, ACCOUNT = "e-mail address", "phone number", "secret key", "card or account number"
LOW_CONFIDENCE = "possible secret"  # Masked, but never counted as a leak.


class Secret(NamedTuple):
    """A match whose value is `text[start:end]`. `kind` is in `KINDS`, `LOW_CONFIDENCE`, or a user pattern's name."""

    start: int
    end: int
    kind: str
