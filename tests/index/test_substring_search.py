"""Substring search must match `text in document` for arbitrary substring boundaries."""

import random
import re

import corpora
import numpy as np
import pytest
from helpers import TEST_DATA_DIRECTORY, needs_test_data

import propme
from propme.index.search import substring
from propme.index.search.substring import TokenizationEnumerator
from propme.text.tokenizer import load_tokenizer

LLAMA = pytest.param(TEST_DATA_DIRECTORY / "tokenizers/llama-2", marks=needs_test_data, id="llama-2")
TOKENIZERS = ["byte-level", "sentencepiece", "multiword", "gpt2", "EleutherAI/pythia-70m", LLAMA]
pytestmark = pytest.mark.kernels


def sample_substrings(documents, count, max_length):
    rng = random.Random(0)
    for _ in range(count):
        document = rng.choice(documents)
        start = rng.randrange(len(document))
        text = document[start : start + rng.randint(1, max_length)]
        yield text if rng.random() < 0.8 else rng.choice([f"q{text}", f"{text}q"])


@pytest.mark.parametrize("text_type", ["prose", "code", "danish", "chinese"])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_containing_matches_naive_substring_search(tmp_path, trained_tokenizers, name, text_type):
    documents = corpora.get_texts(text_type) + [f"Again:{text[50:]}" for text in corpora.get_texts(text_type)[:9]]
    index = corpora.build_test_index(documents, tmp_path, trained_tokenizers.get(name, name), shards=2)
    counts = set()
    for text in filter(str.strip, sample_substrings(documents, 250, 70)):
        matches = index.containing(text)
        containing_doc_ixs = [n for n, document in enumerate(documents) if text.strip() in document]
        occurrences = sum(len(re.findall(f"(?={re.escape(text.strip())})", documents[n])) for n in containing_doc_ixs)
        assert (sorted(matches.documents), matches.occurrence_count, matches.exact) == (
            containing_doc_ixs,
            occurrences,
            True,
        ), text
        counts.add(len(containing_doc_ixs))
    assert {0, 1, 2} <= counts


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "multiword"])
def test_find_covering_tokens_matches_brute_force(trained_tokenizers, name):
    tokenizer, rng = load_tokenizer(trained_tokenizers[name]), random.Random(0)
    enumerator = TokenizationEnumerator(tokenizer)
    for text in map(str.encode, sample_substrings(corpora.get_texts("prose") + corpora.get_texts("chinese"), 12, 20)):
        offset = rng.randrange(len(text))
        expected = {
            (token, start, start + len(token_bytes))
            for token, token_bytes in enumerate(tokenizer.token_bytes)
            for start in range(offset - len(token_bytes) + 1, offset + 1)
            if token_bytes[max(-start, 0) : len(text) - start] == text[max(start, 0) : start + len(token_bytes)]
            if token != tokenizer.unknown_id
        }
        assert (
            set(map(tuple, enumerator.find_covering_tokens(np.frombuffer(text, np.uint8), offset).tolist())) == expected
        )


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "multiword"])
def test_search_finds_match_among_frequent_near_matches(tmp_path, trained_tokenizers, name):
    middle = "keeps the value of each name in the class and returns it to"
    texts = [f"Quince {middle} the caller", f"Python {middle} Rowan"]
    documents = [f"Note: Python {middle} the caller."] * 25_000 + [f"Note: {text}." for text in texts]
    index = corpora.build_test_index(documents, tmp_path, trained_tokenizers[name])
    traces = propme.trace(index, texts)
    assert [(t.document_frequency, t.document_frequency_is_lower_bound) for t in traces] == [(1, False)] * 2


def test_containing_finds_documents_despite_repetitive_document(tmp_path, byte_level, monkeypatch):
    text = "the call failed and is tried again"
    documents = [f"{text} " * 60_000, *(f"Run {n}: {text}, zzz" for n in range(40))]
    index = corpora.build_test_index(documents, tmp_path, byte_level)
    matches = index.containing(text)
    assert (matches.occurrence_count, len(matches.documents), matches.exact) == (60_040, 41, True)
    monkeypatch.setattr(substring, "MAX_HIT_LOOKUPS", 10)
    assert not index.containing(text).exact


def test_full_match_ignores_partial_boundary_characters(tmp_path, either_tokenizer):
    index = corpora.build_test_index(["Så spiste de blåbær med fløde på"], tmp_path, either_tokenizer)
    edge_trace, interior_trace = propme.trace(
        index, ["\ufffd spiste de blåbær med fl\ufffd\ufffd", "spiste de bl\ufffdbær med"]
    )
    assert (edge_trace.full_match, edge_trace.spans[0].docs[0].match_tier, interior_trace.full_match) == (
        True,
        "exact_full_raw",
        False,
    )


def test_unknown_token_never_matches(tmp_path):
    index = corpora.build_test_index(["They wrote 你好 on the wall", "今天很好"], tmp_path, "google-t5/t5-small")
    alone, among_words = propme.trace(index, ["明年春天", "They wrote 再见 on the wall"])
    assert not alone.full_match
    assert not among_words.full_match
    assert max(among_words.longest_match, among_words.longest_copy) <= 3  # The 3 words of "on the wall".
    assert {document.match_tier for span in among_words.spans for document in span.docs} <= {"partial"}
    assert index.count("明年春天") == 0


def test_containing_matches_after_space_and_newline(tmp_path, either_tokenizer):
    index = corpora.build_test_index(
        ["the value", "so the value is", "x\nthe value", "the other"], tmp_path, either_tokenizer
    )
    assert sorted(index.containing("the value").documents) == [0, 1, 2]


def test_document_frequency_reports_lower_bound(tmp_path, byte_level):
    index = corpora.build_test_index([f"number {n} is one of the many" for n in range(150)], tmp_path, byte_level)
    (capped,) = propme.trace(index, "is one of the many")
    assert (capped.document_frequency, capped.document_frequency_is_lower_bound) == (100, True)
    summary = propme.trace(index, "is one of the many", propme.TraceSettings(k_eidetic_values=(149, 150))).summary()
    assert (summary["k_eidetic_count_k_le_149"], summary["k_eidetic_count_k_le_150"]) == (0, 1)
