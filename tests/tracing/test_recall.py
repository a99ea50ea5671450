"""Tests of word hashing, matching blocks and near-verbatim recall against reference implementations."""

import random
import sys
import unicodedata

import naive
import numba
import numpy as np
import pytest
from helpers import TEST_DATA_DIRECTORY, load_jsonl, needs_test_data
from hypothesis import given, settings
from hypothesis import strategies as st

from propme.index.search.decoding import PackedTexts
from propme.tracing.recall import scoring
from propme.tracing.recall.documents import normalize_layout
from propme.tracing.recall.matching_blocks import find_matching_blocks
from propme.tracing.recall.scoring import score_windows
from propme.tracing.recall.word_hashing import _CONTEXT_DEPENDENT, _compute_table_entry, hash_words
from propme.tracing.rounding import round_half_up

pytestmark = pytest.mark.kernels
EDGE_CASE_CHARACTERS = " \t\n\r.._aZ1é\u0301ΣİKﬁ…．，\u00a0\u3000’“–\u1100\u1161가你のก้。🦉\x00\x1c"
ELLIPSIS_PARTS = [".", ". ", " ", "_", "a", "\u00a0"]


def hash_texts(texts):
    hashes, word_ranges = hash_words(PackedTexts.from_strings(texts))
    return [hashes[start:end] for start, end in word_ranges]


def score_window(generation, window):
    generations, windows = (hash_words(PackedTexts.from_strings(texts)) for texts in (["other", generation], [window]))
    return score_windows(generations, windows, np.array([1]))[0].tolist()


def test_hash_words_matches_naive_word_equality():
    rng = random.Random(0)
    for _ in range(1500):
        alphabets = rng.choices([EDGE_CASE_CHARACTERS, rng.sample(EDGE_CASE_CHARACTERS, 5), ELLIPSIS_PARTS], k=3)
        texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 24))) for alphabet in alphabets]
        assert_hashes_match_words(texts[: rng.randint(0, 3)])


def assert_hashes_match_words(texts):
    texts = [*texts, *(f"\u0301 {text}" for text in texts)]  # The combining mark forces the fallback path.
    expected = [naive.split_words(text) for text in texts]
    for _ in range(2):  # In the second iteration, every character is in the normalization table.
        actual = [row.tolist() for row in hash_texts(texts)]
        assert list(map(len, actual)) == list(map(len, expected)), texts
        pairs = {pair for row, words in zip(actual, expected, strict=True) for pair in zip(row, words, strict=True)}
        assert len(pairs) == len({word_hash for word_hash, _ in pairs}) == len({word for _, word in pairs}), texts


def test_combining_characters_are_context_dependent():
    for code in range(sys.maxunicode + 1):
        parts = unicodedata.normalize("NFD", chr(code))
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == chr(code):
            assert _compute_table_entry(parts[-1]) == _CONTEXT_DEPENDENT, hex(code)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text(EDGE_CASE_CHARACTERS, max_size=24))
def test_normalize_layout_matches_reference(text):
    assert normalize_layout(text) == naive.normalize_text(text)


def test_matching_blocks_equal_difflib():
    for seed in range(1500):
        rng = random.Random(seed)
        alphabet_size = rng.randint(1, 5)
        query_words = rng.choices(range(1, alphabet_size + 1), k=rng.randint(0, 40))
        doc_words = rng.choices(range(rng.randint(0, 1), alphabet_size + 1), k=rng.randint(0, 60))
        if seed % 2:  # Repetitive sequences have many blocks of each length.
            query_words = (query_words[: rng.randint(1, 6)] * 30)[: rng.randint(0, 90)]
            doc_words = [word if rng.random() < 0.85 else rng.randint(0, alphabet_size) for word in query_words * 2]
        blocks = find_matching_blocks(np.array(query_words, np.int32), np.array(doc_words, np.int32))
        assert [(a, b, size) for a, _, b, _, size in blocks.tolist()] == naive.find_matching_blocks(
            query_words, doc_words
        ), seed


def test_lcs_length_matches_dynamic_programming():
    build_position_masks = numba.njit(scoring._build_position_masks)
    for seed in range(150):
        rng = random.Random(seed)
        alphabet_size = rng.choice([1, 3, 40])
        query_words = rng.choices(range(1, alphabet_size + 1), k=rng.randint(1, 200))
        doc_words = rng.choices(range(alphabet_size + 1), k=rng.randint(0, 150))
        row = [0] * (len(query_words) + 1)
        for word in doc_words:
            previous_row, row = row, [0]
            for position, query_word in enumerate(query_words):
                row.append(max(row[-1], previous_row[position + 1], previous_row[position] + (word == query_word)))
        assert (
            scoring._compute_lcs_length(
                build_position_masks(np.array(query_words), alphabet_size), np.array(doc_words, np.int32)
            )
            == row[-1]
        ), seed


def test_score_windows_matches_reference():
    scores = []
    for seed in range(600):
        rng = random.Random(seed)
        vocabulary, noise = [f"w{n}" for n in range(rng.choice([3, 30, 3000]))], rng.choice([0.02, 0.1, 0.3])
        query_words = rng.choices(vocabulary, k=rng.randint(0, rng.choice([12, 350])))
        doc_words = ["x"] * rng.randint(0, 9)
        for word in query_words:
            doc_words += [word] if rng.random() > noise else rng.choices([*vocabulary, "x"], k=rng.choice([0, 1, 1, 4]))
        scores.append(naive.count_matched_words(query_words, doc_words))
        doc_word_count, matched, max_block_length = score_window(" ".join(query_words), " ".join(doc_words))
        assert (doc_word_count, matched) == (len(doc_words), scores[-1]), seed
        assert max_block_length >= max(
            (size for *_, size in naive.find_matching_blocks(query_words, doc_words)), default=0
        ), seed
    assert 100 < scores.count(0) < 500


@pytest.mark.parametrize(("value", "decimals", "rounded"), [(0.125, 2, 0.13), (2.5, 0, 3), (0.285, 2, 0.29)])
def test_round_half_up_rounds_ties_upward(value, decimals, rounded):
    assert round_half_up(value, decimals) == rounded


@needs_test_data
def test_nv_recall_matches_published_values():
    cases = load_jsonl(TEST_DATA_DIRECTORY / "cases/published_nv_recall.jsonl")
    assert cases
    for case in cases:
        words, (doc_word_count, matched, _) = (
            len(hash_texts([case["generation"]])[0]),
            score_window(case["generation"], case["doc_text"]),
        )
        actual = round_half_up(matched / words, 9), matched, words, doc_word_count
        assert actual == tuple(
            case[f"nv_{key}"] for key in ("recall", "matched_words", "reference_words", "candidate_words")
        )
