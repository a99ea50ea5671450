"""Detect and mask secrets in text. docs/secrets.md lists what is and is not detected.

`Detector` returns exact values for counting. `Masker` masks those values and any text that may be part of a secret.
Third-party libraries are imported on first use, so importing this package is cheap.

Run time is linear in the text length: every regex quantifier is bounded or consumes its input. Most patterns start with
a literal character before any lookbehind, which lets `re` skip non-matching positions quickly.
"""

from propme.sensitive.detector import Detector
from propme.sensitive.masker import MASK, Masker
from propme.sensitive.rules.user_patterns import parse_pattern
from propme.sensitive.secret import ACCOUNT, EMAIL, KEY, KINDS, PHONE, Secret

__all__ = ["ACCOUNT", "EMAIL", "KEY", "KINDS", "MASK", "PHONE", "Detector", "Masker", "Secret", "parse_pattern"]
