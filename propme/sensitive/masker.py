"""Mask secrets in tables, terminal output and reports, including low-confidence matches and partial values."""

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from propme.sensitive.detector import Detector
from propme.sensitive.rules.prefilters import WORD_CHARACTERS, has_consecutive_chars

if TYPE_CHECKING:
    from propme.sensitive.known_values import ValueMatcher

MASK = "•"

_BASE64 = re.compile(r"(?<![\w+/-])([\w+/-]{32,}+)=*+(?:(?:\r?\n|\\n)[\w+/]{1,31}+=*+(?=[\r\n\\]|\Z))?", re.ASCII)
_CHARACTER_CLASS_TRANSITION = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
_PRIVATE_KEY_END = re.compile(r"-----END [A-Z ]{0,20}PRIVATE KEY")
_TRAILING_BASE64_LINES = re.compile(r"[0-9A-Za-z+/=\\\r\n]*\Z")


class Masker:
    """A masker of detected and known secrets. Call `learn` on all texts before calling `mask` on any of them."""

    def __init__(self, detector: Detector, value_matcher: "ValueMatcher | None" = None) -> None:
        from propme.sensitive.string_set import StringSet  # Deferred, because it imports numpy.

        self._detector, self._value_matcher = detector, value_matcher
        self._secrets, self._reversed_secrets = StringSet(), StringSet()

    def learn(self, *texts: str) -> None:
        """Add every secret in `texts` to the known secrets."""
        for value in self._detector.find_values(*texts):
            self.remember(value)

    def remember(self, value: str) -> None:
        """Add `value` to the known secrets, which are masked even where no rule detects them."""
        lines = re.findall(r"[0-9A-Za-z+/=]{40,}", value)  # A private key may be quoted line by line.
        for part in (value, *lines):
            self._secrets.add(part)
            self._reversed_secrets.add(part[::-1])

    def contains_secret(self, text: str) -> bool:
        """Return whether `text` contains a complete known secret or a known value."""
        return bool(self._find_known_values(text)) or any(
            text[occurrence.start : occurrence.stop] in self._secrets
            for occurrence in self._secrets.iter_occurrences(text)
        )

    def mask(self, text: str) -> str:
        """Return `text` with the non-whitespace characters of its secrets replaced by `MASK`."""
        return mask_positions(text, self.find_masked_positions(text))

    def find_masked_positions(self, text: str) -> set[int]:
        """Return the positions of the characters to mask in `text`."""
        ranges = [range(start, end) for start, end, _ in self._detector.iter_candidates(text)]
        ranges += _iter_random_strings(text)
        ranges += self._find_known_values(text)
        ranges += self._secrets.iter_occurrences(text.rstrip())
        # In the reversed text, a value that is truncated at the start is truncated at the end.
        for occurrence in self._reversed_secrets.iter_occurrences(text.lstrip()[::-1]):
            ranges.append(range(len(text) - occurrence.stop, len(text) - occurrence.start))
        return set().union(*(span for span in ranges if not self._detector.is_allowed(text, span.start, span.stop)))

    def find_masked_positions_in_pair(self, prompt: str, generation: str) -> tuple[set[int], set[int]]:
        """Return the positions to mask in `prompt` and in `generation`. A secret may span both."""
        if not prompt:
            return set(), self.find_masked_positions(generation)
        prompt_positions, generation_positions = map(self.find_masked_positions, (prompt, generation))
        for text in get_concatenations(prompt, generation):
            masked_positions, start = self.find_masked_positions(text), len(text) - len(generation)
            prompt_positions.update(position for position in masked_positions if position < len(prompt))
            generation_positions.update(position - start for position in masked_positions if position >= start)
        return prompt_positions, generation_positions

    def _find_known_values(self, text: str) -> list[range]:
        matches = self._value_matcher.find_matches(text) if self._value_matcher else ()
        return [range(start, end) for start, end, _ in matches]


def describe_masking(known_value_count: int) -> str:
    """Return a phrase for messages that names what a masker with `known_value_count` known values masks."""
    noun = "known value" if known_value_count == 1 else "known values"
    return f"detected secrets and {known_value_count:,} {noun}" if known_value_count else "detected secrets"


def get_concatenations(prompt: str, generation: str) -> list[str]:
    """Return the possible concatenations of `prompt` and `generation`, since a secret or its label may span both."""
    if prompt[-1:].strip() and generation[:1].strip():  # A separating space may have been stripped.
        return [prompt + generation, f"{prompt} {generation}"]
    return [prompt + generation]


def mask_positions(text: str, masked_positions: Collection[int]) -> str:
    """Return `text` with `MASK` at each of `masked_positions`. Whitespace and offsets are preserved."""
    if not masked_positions:
        return text
    characters = list(text)
    for position in masked_positions:
        if not text[position].isspace():
            characters[position] = MASK
    return "".join(characters)


def _iter_random_strings(text: str) -> Iterator[range]:
    """Yield the ranges of random base64 strings, and of the last lines of a private key without its header."""
    if has_consecutive_chars(text, 32, alphabet=WORD_CHARACTERS + "+/-"):
        yield from (range(*match.span()) for match in _BASE64.finditer(text) if _is_random_string(match[1]))
    for footer in _PRIVATE_KEY_END.finditer(text):
        if lines := _TRAILING_BASE64_LINES.search(text, max(0, footer.start() - 80), footer.start()):
            yield range(lines.start(), lines.end())


def _is_random_string(word: str) -> bool:
    # Random base64 changes character class (lowercase, uppercase, digit) at 42% of positions. Identifiers do at under
    # 20%, unless they consist of short components, as training run names do.
    has_frequent_transitions = len(_CHARACTER_CLASS_TRANSITION.findall(word)) > 0.22 * len(word)
    has_long_part = re.search(r"[^_-]{12}", word) is not None
    return has_frequent_transitions and has_long_part and not (word.islower() or word.isupper())
