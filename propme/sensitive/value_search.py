"""Search texts for a list of values in any formatting, and report which of the values occur."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from propme.sensitive.known_values import DEFAULT_KIND, KnownValue, ValueTable


class ValueOccurrence(NamedTuple):
    """A character range of a text that matches `value`."""

    start: int
    end: int
    value: str


class ValueSearch:
    """A search for `values` by the rules of `ValueMatcher`. Every spelling of a matching value is reported."""

    def __init__(self, values: Iterable[str]) -> None:
        distinct_values = list(dict.fromkeys(values))
        self._matcher = ValueTable([KnownValue(value, DEFAULT_KIND, 0, "") for value in distinct_values]).matcher
        self._values_by_key: dict[int, list[str]] = defaultdict(list)
        self._first_keys: dict[str, int] = {}
        for value in distinct_values:
            matches = self._matcher.find_matches(value)
            whole_length = max((match.end - match.start for match in matches), default=0)
            for match in matches:
                if match.end - match.start == whole_length:  # A shorter match is another value inside this one.
                    self._values_by_key[match.key_index].append(value)
                    self._first_keys[value] = min(self._first_keys.get(value, match.key_index), match.key_index)

    def get_identity(self, value: str) -> int | None:
        """Return a number that the spellings of `value` share, or None if it has no word and cannot be matched."""
        return self._first_keys.get(value)

    def iter_occurrences(self, text: str) -> Iterator[ValueOccurrence]:
        """Yield the occurrences in `text` by ascending start, including those that overlap."""
        for start, end, key_index in sorted(self._matcher.find_matches(text)):
            for value in self._values_by_key.get(key_index, ()):
                yield ValueOccurrence(start, end, value)

    def find_values(self, text: str) -> set[str]:
        """Return the values that occur in `text`."""
        return {occurrence.value for occurrence in self.iter_occurrences(text)}

    def find_generated_values(self, prompt: str, completion: str) -> set[str]:
        """Return the values that end in `completion`, and that `prompt` lacks. One may begin in the prompt."""
        values = self.find_values(completion) | self.find_values(prompt + completion)
        return values and values - self.find_values(prompt)
