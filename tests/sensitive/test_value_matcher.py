"""Tests of the known value matcher, on examples and against a naive reference."""

import random
import re

import pytest

from propme.sensitive.known_values import DEFAULT_KIND, KnownValue, ValueTable

pytestmark = pytest.mark.kernels


def build_table(*texts, kind=DEFAULT_KIND, allowed_values=()):
    return ValueTable([KnownValue(text, kind, index, "list") for index, text in enumerate(texts)], allowed_values)


def find_longest_match(table, text):
    return max((text[start:end] for start, end, _ in table.matcher.find_matches(text)), key=len, default=None)


@pytest.mark.parametrize(
    ("value", "spelling"),
    [
        ("maren quist", "MAREN** _Quist"),
        ("Søren Ærø", r"S\u00f8ren\n\u00c6r\u00f8"),
        ("王小明", "王小明"),
        ("m.quist@post.dk", "M.Quist@Post.DK"),
        ("12. Oak Lane", "12. oak lane"),
        ("(202) 555-0143", "2025550143"),
        ("(202) 555-0143", "+12025550143"),
        ("(202) 555-0143", "+1 (202) 555 01 43"),
        ("(202) 555-0143", "２０２-５５５０１４３"),
        ("2025550143", "(202) 555-0143"),
        ("+1 202 555 0143", "202.555.0143"),
        ("12025550143", "202 555 0143"),
        ("020 7946 0958", "+44 (0)20 7946 0958"),
        ("020 7946 0958", "00442079460958"),
        ("+44 20 7946 0958", "020 7946 0958"),
        ("13812345678", "+8613812345678"),
        ("GB29NWBK60161331926819", "gb29 nwbk 6016 1331 9268 19"),
    ],
)
@pytest.mark.parametrize("template", ["{}", "7. {}\n", "Blåbær: | **{}** | 7 |"])
def test_value_matches_in_other_spelling(value, spelling, template):
    assert find_longest_match(build_table(value), template.format(spelling)) == spelling


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ("Ann", "name", "annual Anné"),
        ("Al So", "name", "also"),
        ("14224", "zip", "$142.24"),
        ("(202) 555-0143", "phone", "20255501439 and 202 555 0144 and 555-0143"),
        ("2033568069", "order_id", "12033568069"),
    ],
)
def test_other_value_does_not_match(value, kind, text):
    assert find_longest_match(build_table(value, kind=kind), text) is None


def test_table_excludes_duplicate_wordless_and_allowed_values():
    table = build_table("Ann Lee", "ann  LEE", "---", "202 555 0143", "Bo", allowed_values=["+1 (202) 555-0143"])
    assert (table.matcher.value_count, table.wordless_indices) == (2, [2])
    matches = table.matcher.find_matches("ANN LEE, 202 555 0143, bo")
    assert [table.get_value(match.key_index).record_id for match in matches] == [0, 4]
    assert build_table("Bo", allowed_values=["bo"]).matcher.find_matches("Bo") == []


def find_ranges_naively(values, text):
    """Compare every word sequence with every value. `values` have no dialing prefixes."""
    words, ranges = list(re.finditer(r"[^\W_]+", text)), set()
    for value in values:
        value_words = re.findall(r"[^\W_]+", value.casefold())
        is_number = re.fullmatch("[0-9]{7,}", "".join(value_words))
        for first in range(len(words)):
            for last in range(first, min(first + 12, len(words))):
                sequence = [word[0].casefold() for word in words[first : last + 1]]
                if sequence == value_words or (is_number and "".join(sequence) == "".join(value_words)):
                    ranges.add((words[first].start(), words[last].end()))
    return ranges


def test_matches_equal_naive_reference():
    rng, vocabulary, match_count = random.Random(0), ["ann", "an", "n", "ærø", "жук", "lee2", "22", "222", "2"], 0
    for _ in range(150):
        values = [" ".join(rng.choices(vocabulary, k=rng.randint(1, 4))) for _ in range(8)]
        values += ["".join(rng.choices("222223", k=rng.randint(7, 9))) for _ in range(4)]
        words = rng.choices([*vocabulary, "2222", "23", "ANN", "Ærø", "ЖУК"], k=rng.randint(0, 40))
        text = "".join(word + rng.choice([" ", ". ", "\n", "** | ", "-", "_", " — "]) for word in words)
        actual = {(start, end) for start, end, _ in build_table(*values, kind="id").matcher.find_matches(text)}
        assert actual == find_ranges_naively(values, text), (values, text)
        match_count += len(actual)
    assert match_count > 300
