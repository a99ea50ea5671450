"""Combine the results of all secret detection rules."""

import re
from collections.abc import Iterator
from functools import lru_cache

from propme.sensitive.rules import accounts, addresses, credentials, ip_addresses, issued_keys, phones
from propme.sensitive.rules.prefilters import find_digit_sequences, replace_whitespace_escapes
from propme.sensitive.rules.user_patterns import parse_pattern
from propme.sensitive.secret import LOW_CONFIDENCE, Secret


class Detector:
    """A detector of the built-in kinds of secret, and of `patterns`, each in the format NAME=REGEX.

    A match that lies inside one of `allowed_values`, compared case-insensitively, is not a secret.
    """

    def __init__(self, patterns: tuple[str, ...] = (), allowed_values: tuple[str, ...] = ()) -> None:
        self._user_patterns = [parse_pattern(pattern) for pattern in patterns]
        self._allowed_patterns = [re.compile(re.escape(value), re.IGNORECASE) for value in allowed_values]

    def find_secrets(self, text: str) -> list[Secret]:
        """Return the non-overlapping secrets in `text`, in text order. On overlap, the higher-priority rule wins."""
        secrets = []
        is_covered = bytearray(len(text))
        for secret in self.iter_candidates(text):
            if secret.kind != LOW_CONFIDENCE and is_covered.find(1, secret.start, secret.end) < 0:
                is_covered[secret.start : secret.end] = b"\1" * (secret.end - secret.start)
                secrets.append(secret)
        return sorted(secrets)

    def find_values(self, *texts: str) -> set[str]:
        """Return the values of all secrets in `texts`, including overlapping ones."""
        return {
            text[start:end]
            for text in texts
            for start, end, kind in self.iter_candidates(text)
            if kind != LOW_CONFIDENCE
        }

    def iter_candidates(self, text: str) -> Iterator[Secret]:
        """Yield every rule's matches in `text` in priority order, including overlapping and low-confidence ones."""
        user_secrets = [secret for pattern in self._user_patterns for secret in pattern.find_secrets(text)]
        for secret in (*user_secrets, *_find_builtin_candidates(text)):
            if not self.is_allowed(text, secret.start, secret.end):
                yield secret

    def is_allowed(self, text: str, start: int, end: int) -> bool:
        """Return whether `text[start:end]` lies inside an occurrence of an allowed value."""
        for pattern in self._allowed_patterns:
            max_length = len(pattern.pattern)  # Escaping never shortens a value.
            matches = pattern.finditer(text, max(end - max_length, 0), start + max_length)
            if any(match.start() <= start and end <= match.end() for match in matches):
                return True
        return False


@lru_cache(maxsize=256)
def _find_builtin_candidates(text: str) -> tuple[Secret, ...]:
    """Return the matches of the built-in rules, cached because the leak search and masking scan the same text."""
    text = replace_whitespace_escapes(text)
    # str.lower can change the length, which would shift offsets.
    lowercase_text = text.encode("ascii", "replace").lower().decode()
    digit_sequences = find_digit_sequences(text)
    return (
        *issued_keys.find_keys(text, lowercase_text),
        *credentials.find_credentials(text, lowercase_text),
        *addresses.find_addresses(text),
        *accounts.find_accounts(text, lowercase_text, digit_sequences),
        *phones.find_phone_numbers(text, digit_sequences),
        *ip_addresses.find_ip_addresses(text),
    )
