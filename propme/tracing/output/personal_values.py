"""Locate personal values in a text for masking: in any case or format, whole or in part.

A leak is counted only for a whole value, but a surname or a house number alone also identifies a person.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate

from propme.sensitive.known_values import DEFAULT_KIND, KnownValue, ValueTable
from propme.text.words import split_words

_STOP_WORD = re.compile("[a-z]|and|at|for|in|is|my|of|on|the|with")  # These identify nobody, even inside a value.
_MONTH = re.compile(
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sept?(ember)?|(oct|nov|dec)(ober|ember)?"
)
_MIN_EMBEDDED_NAME_CHARS = 4  # A shorter name occurs inside too many other words.
_MIN_TRUNCATED_CHARS = 3
_MIN_IDENTIFYING_CHARS = 5
_IDENTIFIER_SEPARATOR = " \ua66e "  # A letter that is in no value, so that no match spans two identifiers.
_DIGITS = re.compile(r"\d+")


class PersonalValueMatcher:
    """A matcher of `values`, of which `names` are the names of people.

    searched_doc_ixs: the training records that were searched for values of every kind.
    """

    def __init__(self, values: Collection[str], names: Collection[str], searched_doc_ixs: Collection[int]) -> None:
        self.searched_doc_ixs = frozenset(searched_doc_ixs)
        self._value_words, self._name_words = _collect_words(values), _collect_words(names)
        self._joined_words = f" {' '.join(self._value_words)} "  # For a fast search of their prefixes and suffixes.
        self._embedded_name_lengths = {len(word) for word in self._name_words if len(word) >= _MIN_EMBEDDED_NAME_CHARS}
        identifying_values = [KnownValue(text, DEFAULT_KIND, 0, "") for text in values if _is_identifying(text)]
        self._whole_value_matcher = ValueTable(identifying_values).matcher

    def iter_ranges(self, text: str) -> Iterator[range]:
        """Yield the range of each word of `text` that is part of a value, or has a name in it.

        Numbers, and the months next to them, are always included: a date has too many formats to match.
        """
        yield from (range(*number.span()) for number in _DIGITS.finditer(text))  # A list item's number is not a word.
        words = _split_folded_words(text)
        is_number = [any(map(str.isnumeric, word)) for word, _ in words]
        for index, (word, word_range) in enumerate(words):
            is_date_part = _MONTH.fullmatch(word) and any(is_number[max(index - 2, 0) : index + 3])
            is_value_part = word in self._value_words or self._contains_name(word)
            if is_number[index] or is_date_part or is_value_part or self._is_truncated_word(word, word_range, text):
                yield word_range

    def find_identifiers(self, identifiers: Sequence[str]) -> set[str]:
        """Return those of `identifiers`, which are record ids or file paths, that have a whole value or a name.

        Other parts of values do not count: "ticket-12" must not match "12 Elm Street" or "Ticket Office".
        """
        text, is_name = _IDENTIFIER_SEPARATOR.join(identifiers), cache(self._is_name)
        ends = [*accumulate(len(identifier) + len(_IDENTIFIER_SEPARATOR) for identifier in identifiers)]
        starts = [match.start for match in self._whole_value_matcher.find_matches(text)]
        starts += [span.start for word, span in _split_folded_words(text) if any(map(is_name, _DIGITS.split(word)))]
        return {identifiers[bisect_right(ends, start)] for start in starts}

    def _contains_name(self, word: str) -> bool:
        return any(
            word[start : start + length] in self._name_words
            for length in self._embedded_name_lengths
            for start in range(len(word) - length + 1)
        )

    def _is_truncated_word(self, word: str, word_range: range, text: str) -> bool:
        """Return whether `word` may be what the start or the end of `text` has left of a value's word."""
        return len(word) >= _MIN_TRUNCATED_CHARS and (
            (word_range.start == 0 and f"{word} " in self._joined_words)
            or (word_range.stop == len(text) and f" {word}" in self._joined_words)
        )

    def _is_name(self, word: str) -> bool:
        """Return whether `word` is a name, two concatenated names, or an initial and a long name."""
        names = self._name_words
        has_initial = len(word) > _MIN_IDENTIFYING_CHARS and (word[1:] in names or word[:-1] in names)
        return (
            word in names or has_initial or any(word[:end] in names and word[end:] in names for end in range(len(word)))
        )


def _is_identifying(value: str) -> bool:
    """Return whether `value` is too specific to be in an identifier by chance, as "Oslo" or "12" could be."""
    is_plain_word = value.isalpha() and value.isascii()
    return len(value) >= _MIN_IDENTIFYING_CHARS and not is_plain_word


def _collect_words(values: Collection[str]) -> set[str]:
    words = {word for word, _ in _split_folded_words(" ; ".join(values))}
    return {word for word in words if word and not _STOP_WORD.fullmatch(word)}


def _split_folded_words(text: str) -> list[tuple[str, range]]:
    """Return each word of `text` without case and accents, and its character range."""
    words = split_words(text)
    return [
        ("".join(filter(str.isalnum, unicodedata.normalize("NFKD", text[start:end]).casefold())), range(start, end))
        for start, end in zip(words.starts.tolist(), words.ends.tolist(), strict=True)
    ]
