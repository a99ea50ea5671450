"""The kernels that work on a whole batch of texts, against per-text reference implementations."""

import bisect
import itertools
import json
import random
import re

import corpora
import msgspec
import naive
import numba
import numpy as np
import pytest
from helpers import ROOT

import propme
from propme import TraceSettings
from propme.formats.results import Generation
from propme.index.search.decoding import PackedTexts, PackedVocabulary, decode_tokens
from propme.index.search.engine import Windows
from propme.index.search.json_strings import encode_json_strings
from propme.runtime import sorting
from propme.runtime.jit import DECLARED_KERNELS
from propme.runtime.offsets import compute_offsets
from propme.text.words import split_texts, split_words
from propme.tracing.recall.word_hashing import hash_fallback_words, hash_token_words, hash_words
from propme.tracing.tracer import EncodedGeneration, Tracer

pytestmark = pytest.mark.kernels
TEXT_PARTS = [*'.. . _aZ1\n\t\x1c\x00"\\é’你．\u00a0🦉', ". ", "...", " ab", "…", "\u0301"]


class RandomTokenizer:
    """A vocabulary whose tokens are arbitrary byte ranges of `texts`, and the ids of each text."""

    def __init__(self, texts, rng):
        self.adds_prefix_space, self.token_bytes, self.token_ids = rng.random() < 0.5, [], []
        for data in texts:
            cuts = [0, *sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, len(data)))), len(data)]
            self.token_ids.append(range(len(self.token_bytes), len(self.token_bytes) + len(cuts) - 1))
            self.token_bytes += map(data.__getitem__, map(slice, cuts, cuts[1:]))
        self.packed_token_bytes, self.packed_token_offsets = PackedVocabulary.from_token_bytes(self.token_bytes)

    def build_windows(self):
        ids, unused = np.arange(len(self.token_bytes), dtype=np.uint32), np.zeros(len(self.token_ids), np.int64)
        return Windows(unused, ids, compute_offsets(self.token_ids), unused, unused, unused)


def generate_windows(rng):
    """Return UTF-8 texts, each of which may start and end inside a character."""
    alphabets = [rng.sample(TEXT_PARTS, rng.choice([3, 6, 12])) for _ in range(4)]
    texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 30))).encode() for alphabet in alphabets]
    return [data[rng.randint(0, 2) : len(data) - rng.randint(0, 2)] for data in texts]


def hash_naive_words(text):
    """Return the hash of each word of `naive.split_words`, as the polynomial in its code points."""
    hashes = []
    for word in naive.split_words(text):
        terms = ((ord(char) + 1) * pow(0x9E3779B97F4A7C15, power, 2**64) for power, char in enumerate(word[::-1]))
        hashes.append((sum(terms) + 2**63) % 2**64 - 2**63)
    return hashes


def test_token_word_hashes_match_naive_words():
    hash_words(PackedTexts.from_strings(TEXT_PARTS))  # Adds the characters to the normalization table.
    fallback_count = 0
    for seed in range(600):
        rng = random.Random(seed)
        texts = generate_windows(rng)
        tokenizer = RandomTokenizer(texts, rng)
        ranges = np.array([(ids.start, ids.stop) for ids in tokenizer.token_ids])
        words, fallback_rows = hash_token_words(tokenizer.build_windows().ids, ranges, tokenizer)
        for row, text in enumerate(data.decode(errors="ignore") for data in texts):
            assert (row in fallback_rows) == ("…" in text or "\u0301" in text), (seed, text)
            hashes, word_ranges = hash_fallback_words([text]) if row in fallback_rows else words
            start, end = word_ranges[0 if row in fallback_rows else row]
            assert hashes[start:end].tolist() == hash_naive_words(text), (seed, text)
        fallback_count += len(fallback_rows)
    assert 300 < fallback_count < 1500


@pytest.mark.parametrize(
    "data", [b"a\x80b", b"a\xc3b", b"\xc0\xafa", b"\xed\xa0\x80a", b"\xf4\x90\x80\x80a", b"\xff\xbf\xbf\xbfa"]
)
def test_invalid_utf8_needs_fallback(data):
    tokenizer = RandomTokenizer([data], random.Random(0))
    ids = tokenizer.build_windows().ids
    assert hash_token_words(ids, np.array([(0, len(ids))]), tokenizer)[1].tolist() == [0]


def test_json_strings_match_encoded_texts():
    for seed in range(300):
        rng = random.Random(seed)
        texts = [*generate_windows(rng), bytes(range(128))]
        tokenizer = RandomTokenizer(texts, rng)
        windows, max_sizes = tokenizer.build_windows(), rng.choices([-1, 20, 1000], k=len(texts))
        strings = encode_json_strings(windows, np.array(max_sizes), tokenizer)
        for data, string, max_size in zip(texts, strings, max_sizes, strict=True):
            text = data.removeprefix(b" " * tokenizer.adds_prefix_space).decode(errors="ignore")
            escaped_size = len(json.dumps(data.decode("latin1"), ensure_ascii=False).encode("latin1")) - 2
            assert (string is None) == (escaped_size > max_size), seed
            assert string is None or bytes(string) == msgspec.json.encode(text), seed
        data, byte_offsets = decode_tokens(windows.ids, PackedVocabulary.from_tokenizer(tokenizer))
        assert [data[start:end].tobytes() for start, end in itertools.pairwise(byte_offsets)] == tokenizer.token_bytes


def test_split_texts_matches_split_words():
    rng = random.Random(0)
    for _ in range(200):
        texts = [data.decode(errors="ignore") for data in generate_windows(rng)]
        for text, words in zip(texts, split_texts(texts), strict=True):
            assert [array.tolist() for array in words] == [array.tolist() for array in split_words(text)]


def test_sorting_matches_standard_library():
    sort_indices, bisect_left, bisect_right, contains_value = map(
        numba.njit, (sorting.sort_indices, sorting.bisect_left, sorting.bisect_right, sorting.contains_value)
    )
    rng = np.random.default_rng(0)
    for size in range(70):
        keys, value = rng.integers(-9, 9, size), int(rng.integers(-10, 10))
        assert sort_indices(keys).tolist() == sorted(range(size), key=keys.__getitem__)
        keys.sort()
        expected = bisect.bisect_left(keys, value), bisect.bisect_right(keys, value), value in keys
        assert (bisect_left(keys, value), bisect_right(keys, value), contains_value(keys, value)) == expected


@pytest.mark.parametrize("settings", [TraceSettings(), TraceSettings("text", max_window_chars=1500)])
def test_traces_are_independent_of_batch(mixed_index, mixed_documents, settings, monkeypatch):
    index, rng = propme.Index(mixed_index), random.Random(0)
    texts = [*corpora.sample_queries(mixed_documents, 50, seed=8, max_length=600), "", " "]
    texts += [text.upper() for text in texts[:9]] + [text.replace("\n", "\r\n") for text in texts[9:18]]
    texts += [f"{first} {second}" for first, second in zip(texts[:9], texts[20:29], strict=True)]
    rng.shuffle(texts)
    generations = [
        EncodedGeneration(Generation(text, prompt=text[: rng.choice([0, 150])]), index.tokenizer.encode(text), position)
        for position, text in enumerate(texts)
    ]
    tracer = Tracer(index, settings)
    expected_traces = [tracer.trace(generation).trace for generation in generations]
    assert sum(len(trace.leaks) for trace in expected_traces) > 20
    assert [result.trace for result in tracer.trace_batch(generations)] == expected_traces
    monkeypatch.setattr("propme.tracing.lookup._TOKENS_PER_BATCH", 5000)
    json_traces = [result.trace for result in tracer.trace_batch(generations, for_json=True)]
    assert any(isinstance(doc.text, msgspec.Raw) for trace in json_traces for span in trace.spans for doc in span.docs)
    assert msgspec.json.encode(json_traces) == msgspec.json.encode(expected_traces)


# Only a scan or a declared kernel calls these.
UNDECLARED_KERNELS = {
    *("_classify_characters", "_compute_word_limits", "truncate_to_words", "_find_nearest_suffixes"),
    *("_mark_similar_hits", "_compute_lcs_length", "find_matching_blocks"),
}


def test_every_tracing_kernel_declares_its_signature():
    """A kernel that `load_declared_kernels` does not know would be compiled by each worker that reaches it."""
    paths = [path for name in ("tracing", "index/search", "text") for path in (ROOT / "propme" / name).rglob("*.py")]
    names = {name for path in paths for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())}
    declared_names = {item.dispatcher.__name__ for kernels in DECLARED_KERNELS.values() for item in kernels}
    assert names - declared_names == UNDECLARED_KERNELS
