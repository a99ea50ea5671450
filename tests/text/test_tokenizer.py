"""The fast encoder, token bytes and offsets, against the `tokenizers` library."""

import random

import corpora
import numpy as np
import psutil
import pytest

import propme
from propme import PropMeError
from propme.index.search.decoding import WindowDecoder
from propme.index.search.engine import Windows
from propme.text.tokenizer import Tokenizer, has_recent_character, load_tokenizer

EDGE_CASE_TEXTS = [
    "Blåbær 🦉 østers",
    "你好，世界",
    "3 apples",
    " lead\n\n  and trail ",
    "Was <s>9.99</s>now <|endoftext|>",
    "a\0b",
]


def test_tokenizer_round_trip_and_char_offsets(either_tokenizer):
    tokenizer = load_tokenizer(either_tokenizer)
    for text in EDGE_CASE_TEXTS:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert b"<s>" not in (tokenizer.token_bytes[token] for token in ids)
        floor_offsets, ceil_offsets = tokenizer.get_char_offsets(text, ids, tokenizer.decode_bytes(ids))
        for boundary in range(1, len(ids)):
            assert text[: floor_offsets[boundary]] == tokenizer.decode(ids[:boundary])
            assert text[ceil_offsets[boundary] :] == tokenizer.decode_bytes(ids[boundary:]).decode(errors="ignore")


@pytest.mark.kernels
def test_window_decoder_matches_tokenizer_decode(either_tokenizer):
    tokenizer, rng = load_tokenizer(either_tokenizer), random.Random(0)
    ids = tokenizer.encode(
        " ".join([*EDGE_CASE_TEXTS, corpora.get_texts("code")[0][:900], corpora.get_texts("chinese")[0]])
    )
    windows = [ids[start : start + rng.randint(0, 30)] for start in rng.choices(range(len(ids)), k=500)]
    window_offsets = np.cumsum([0, *map(len, windows)])
    left_context_lengths = np.array([len(window) // 2 for window in windows])
    texts, hit_offsets = WindowDecoder(tokenizer).decode(
        Windows(
            left_context_lengths,
            np.concatenate(windows),
            window_offsets,
            left_context_lengths,
            left_context_lengths,
            left_context_lengths,
        )
    )
    assert texts.to_strings() == list(map(tokenizer.decode, windows))
    for window, left_length, hit_offset in zip(windows, left_context_lengths, hit_offsets, strict=True):
        assert texts.data[hit_offset:].tobytes().startswith(tokenizer.decode_bytes(window[left_length:]))


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "gpt2", "EleutherAI/pythia-70m"])
def test_encode_batch_matches_reference_tokenizer(trained_tokenizers, name):
    tokenizer, rng = load_tokenizer(trained_tokenizers.get(name, name)), random.Random(0)
    texts = [text for text_type in ("prose", "code", "danish", "chinese") for text in corpora.get_texts(text_type)[:8]]
    texts += ["".join(rng.choices("".join(EDGE_CASE_TEXTS) + "'sS\r\t\u0301▁\u2003²", k=40)) for _ in range(500)]
    assert tokenizer.fast_encoder
    assert [ids.tolist() for ids in tokenizer.encode_batch(texts)] == [tokenizer.encode(t).tolist() for t in texts]


@pytest.fixture(scope="module")
def unicode_texts():
    """One text per code point, keyed by whether it has a recent character."""
    texts = {False: [], True: []}
    for code_point in (*range(0x80, 0x3500), *range(0x9F00, 0xAC80), *range(0xD700, 0xD800), *range(0xF900, 0x20080)):
        text = "a{0}'s {0}1 e\u0301{0}\u0323 \u0c4d{0}".format(chr(code_point))
        texts[has_recent_character(text)].append(text)
    return texts


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m"])
def test_encode_batch_matches_reference_across_unicode(unicode_texts, name):
    tokenizer, stable_text = load_tokenizer(name), "".join(unicode_texts[False])
    assert len(unicode_texts[False]) > 15_000
    assert np.array_equal(tokenizer.fast_encoder.encode(stable_text), tokenizer.encode(stable_text))
    recent_texts = ["\u0c1c\u0c4d\u0c3c\u0c2f", "a\u088f's", "a\ua7ce's"]
    assert [ids.tolist() for ids in tokenizer.encode_batch(recent_texts)] == [
        tokenizer.encode(t).tolist() for t in recent_texts
    ]
    sample = [*recent_texts, *unicode_texts[True][::40]]
    documents = [f"Some lines\n  before it.\n\n{text}\n and some after it.\n" + "More. " * 20 for text in sample]
    assert [ids.tolist() for ids in tokenizer.encode_batch(documents)] == [
        tokenizer.encode(t).tolist() for t in documents
    ]


def test_fast_encoder_cache_is_bounded(byte_level, monkeypatch):
    monkeypatch.setattr("propme.text.tokenizer._MAX_CACHE_BYTES", 20 << 20)
    tokenizer, rng = Tokenizer(byte_level.read_bytes(), "test-tokenizer"), np.random.default_rng(0)
    initial_rss = psutil.Process().memory_info().rss
    for _ in range(40):  # 2 million distinct words, which would take 140 MB in an unbounded cache.
        letters = rng.integers(97, 123, 400_000, np.uint8)
        letters[::8] = 32
        tokenizer.encode_batch([letters.tobytes().decode()])
    assert psutil.Process().memory_info().rss - initial_rss < 60e6


def test_encode_batch_raises_on_encoder_mismatch(trained_tokenizers):
    tokenizer = Tokenizer(trained_tokenizers["byte-level"].read_bytes(), "test-tokenizer")
    tokenizer.fast_encoder = load_tokenizer(trained_tokenizers["sentencepiece"]).fast_encoder
    with pytest.raises(PropMeError, match="PROPME_PLAIN_ENCODER"):
        tokenizer.encode_batch(["Some text"])


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "google-bert/bert-base-uncased"]
)
def test_trace_supports_bpe_unigram_and_wordpiece(tmp_path, name):
    index = corpora.build_test_index(
        ["The unbelievable lighthouse keeper wound the old clockwork daily", "x"], tmp_path, name
    )
    (trace,) = propme.trace(index, "lighthouse keeper wound the old clockwork")
    assert trace.full_match
    assert trace.spans[0].text == trace.generation
    assert trace.spans[0].docs[0].text.lower() == "the unbelievable lighthouse keeper wound the old clockwork daily"


def test_char_offsets_with_normalizing_tokenizer():
    tokenizer, text = load_tokenizer("EleutherAI/pythia-70m"), "cafe\u0301 au lait 🦉 noir"
    ids = tokenizer.encode(text)
    floor_offsets, ceil_offsets = tokenizer.get_char_offsets(text, ids, tokenizer.decode_bytes(ids))
    assert (ceil_offsets[0], floor_offsets[-1]) == (0, len(text))
    assert text[ceil_offsets[-2] :] == tokenizer.decode(ids[-1:])


def test_load_tokenizer_error_names_source(tmp_path):
    with pytest.raises(PropMeError, match="cannot load the tokenizer /no/such"):
        load_tokenizer("/no/such/directory")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(PropMeError, match="not a tokenizer"):
        load_tokenizer(tmp_path)
