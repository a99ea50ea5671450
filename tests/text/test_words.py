"""Tests of the words that the leak search compares."""

import random
from concurrent.futures import ThreadPoolExecutor

import naive
import numpy as np
import pytest

from propme.text.words import split_packed_words, split_words

pytestmark = pytest.mark.kernels
PIECES = [
    *"  \n\n-_*>|.)aBz07éÉß你の，\u00ad\u200bﬁＡ",
    "e\u0301",
    "\\n",
    "\\\\t",
    '\\"',
    "\\u00c9",
    "\\ud835\\udc00",
    "1. ",
]


def get_word_texts(text):
    words = split_words(text)
    return [text[start:end] for start, end in zip(words.starts, words.ends, strict=True)]


def test_split_words_matches_naive_rules():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(PIECES, k=rng.randint(0, 12)))
        expected_hashes = [split_words(word).hashes.item() for word in naive.split_leak_words(text)]
        assert split_words(text).hashes.tolist() == expected_hashes, repr(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**Name:** Ana_Maria", ["Name", "Ana", "Maria"]),
        ("> frü-\n> here, well-known", ["frü-\n> here", "well", "known"]),
        ("1. one\n| 22 | two | 33 |\n1984. three", ["one", "two", "33", "1984", "three"]),
        ("(202) 555-\n0143", ["202", "555", "0143"]),
        ('"a\\nb \\u00e6ble"', ["a", "b", "\\u00e6ble"]),
        ("Go语言。が", ["Go", "语", "言", "が"]),
        ("\\", []),
    ],
)
def test_split_words_returns_original_offsets(text, expected):
    assert get_word_texts(text) == expected


def test_split_words_is_thread_safe_while_its_table_grows():
    blocks = ["".join(map(chr, range(start, start + 20))) for start in range(0x20000, 0x20000 + 4000, 20)]
    texts = [block + " filler" * 5000 + "".join(blocks[index : index + 4]) for index, block in enumerate(blocks)]
    with ThreadPoolExecutor(8) as executor:
        word_counts = [len(words.hashes) for words in executor.map(split_words, texts)]
    assert word_counts == [len(text) - len(" filler") * 5000 + 5000 for text in texts]


def test_distinct_words_have_distinct_hashes():
    words = ["ab", "ba", "abc", "a", "á", "10", "01", "か", "が"]
    assert len(set(split_words(" ".join(words)).hashes.tolist())) == len(words)


def test_split_packed_words_stops_at_each_text_end():
    data = np.frombuffer(bytearray("abcd\\u00e9é".encode()), np.uint8)
    words = split_packed_words(data, np.array([[0, 2], [2, 8], [10, 11], [11, 12]]))
    assert list(zip(words.starts, words.ends, strict=True)) == [(0, 2), (2, 4), (5, 8)]
    assert words.text_offsets.tolist() == [0, 1, 3, 3, 3]
