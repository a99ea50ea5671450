"""Estimate whether a model could generate a value by chance. docs/personal-values.md has the rule.

A phrase is at most as frequent as its rarest word. Adding up its words would make every famous name seem rare.
"""

import math
import re
from functools import cache, lru_cache

import numpy as np

from propme.sensitive.personal import LOCATION, ORGANIZATION, OTHER_ENTITY, is_date
from propme.text.normalization import normalize_text

MIN_DISTINCTIVE_BITS = 24
_MIN_WORD_FREQUENCY = 1e-8  # wordfreq's English list ends here.
_FREQUENT_WORD_BITS = 20  # Its small lists end at a frequency of 1e-6.
_MIN_IDENTIFIER_LETTERS = 8
_MIN_EMBEDDED_CHARACTERS = 6  # A shorter part can be a substring of a prompt by chance.
_IMPERSONAL_KINDS = (LOCATION, ORGANIZATION, OTHER_ENTITY)
_PART = re.compile(r"[^\W\d_]+|\d+")
_PLACEHOLDER_DIGITS = re.compile(r"(\d)\1{2,}|0?123(?:4(?:5(?:6(?:7(?:8(?:90?)?)?)?)?)?)?")  # Each counts as one.


def is_distinctive(value: str, kind: str, prompt: str = "") -> bool:
    """Return whether the words and numbers of `value` that `prompt` lacks are too rare to generate by chance."""
    if kind in _IMPERSONAL_KINDS or is_date(value):
        return False
    parts = _split_parts(value)
    if len(parts) == 1 and parts[0].isalpha():  # A single word is, only if it is an identifier that no list has.
        word = parts[0]
        if len(word) < _MIN_IDENTIFIER_LETTERS or not word.isascii() or _get_english_frequency(word):
            return False
    prompt_parts = _split_parts(prompt)
    joined_prompt, known_parts = "".join(prompt_parts), set(prompt_parts)
    new_parts = [
        part
        for part in parts
        if part not in known_parts and (len(part) < _MIN_EMBEDDED_CHARACTERS or part not in joined_prompt)
    ]
    digit_count = len(_PLACEHOLDER_DIGITS.sub("0", "".join(filter(str.isdecimal, new_parts))))
    word_bits = max(map(_compute_word_bits, filter(str.isalpha, new_parts)), default=0)
    return word_bits + digit_count * math.log2(10) >= MIN_DISTINCTIVE_BITS


def is_common_word(value: str) -> bool:
    """Return whether `value` is one frequent word or short number, such as a first name, a city or a year."""
    parts = _split_parts(value)
    if len(parts) != 1:
        return False
    bits = len(parts[0]) * math.log2(10) if parts[0].isdecimal() else _compute_word_bits(parts[0])
    return bits <= _FREQUENT_WORD_BITS


def _split_parts(text: str) -> list[str]:
    """Return the runs of letters and the runs of digits of `text`, normalized."""
    return _PART.findall(normalize_text(text.replace("_", " ")))


@lru_cache(maxsize=1 << 14)
def _compute_word_bits(word: str) -> float:
    """Return the surprisal of `word` in the language that uses it most, or that of random letters if it is lower."""
    bits = min(-math.log2(_get_english_frequency(word) or _MIN_WORD_FREQUENCY), len(word) * math.log2(26))
    if bits <= _FREQUENT_WORD_BITS:
        return bits
    hashes, word_hash = _load_frequent_word_hashes(), hash(word.casefold())
    is_frequent = word_hash in hashes[hashes.searchsorted(word_hash) :][:1]
    return _FREQUENT_WORD_BITS if is_frequent else bits


def _get_english_frequency(word: str) -> float:
    import wordfreq

    return float(wordfreq.get_frequency_dict("en", "large").get(word, 0))


@cache
def _load_frequent_word_hashes() -> np.ndarray:
    """Return the sorted hashes of the frequent words of all languages, which take a tenth of the words' memory."""
    import wordfreq

    paths = wordfreq.available_languages("small").values()
    words = (word for path in paths for bucket in wordfreq.read_cBpack(path) for word in bucket)
    return np.sort(np.fromiter(map(hash, words), np.int64))
