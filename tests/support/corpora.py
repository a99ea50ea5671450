"""Texts, tokenizers and third-party index layouts for the tests."""

import json
import random
import sysconfig
from functools import cache
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics

import naive
import numpy as np
import wordfreq
from helpers import save_jsonl
from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import propme


@cache
def get_texts(kind):
    if kind == "prose":
        return [text[:4000] for _, text in sorted(topics.items())][:40]
    if kind == "code":
        return [
            path.read_text("utf-8")[:4000] for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[c-p]*.py"))
        ][:40]
    language, separator, punctuation = {
        "danish": ("da", " ", [". ", ", ", "?\n", " – "]),
        "chinese": ("zh", "", "。，？"),
    }[kind]
    rng, vocabulary = random.Random(kind), wordfreq.top_n_list(language, 1500)
    weights = [1 / rank for rank in range(1, len(vocabulary) + 1)]
    clauses = [separator.join(rng.choices(vocabulary, weights, k=rng.randint(3, 12))).capitalize() for _ in range(900)]
    return ["".join(rng.choice(clauses) + rng.choice(punctuation) for _ in range(40)) for _ in range(40)]


def train_tokenizer(style, path):
    """Train a tokenizer of `style`: byte-level (GPT-2), sentencepiece (Llama) or multiword (SuperBPE)."""
    sample = [text for kind in ("prose", "code", "danish", "chinese") for text in get_texts(kind)]
    if style == "byte-level":
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(sample, vocab_size=3000, special_tokens=["<|endoftext|>"], show_progress=False)
    elif style == "multiword":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"vocab_size": 3000, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
        lines = [line[:200] for text in sample for line in text.splitlines(keepends=True)]
        tokenizer.train_from_iterator(lines, trainers.BpeTrainer(**options))
    else:
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()]
        )
        reserved_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        options = {"vocab_size": 3000, "special_tokens": reserved_tokens, "limit_alphabet": 200, "show_progress": False}
        trained.train_from_iterator([text.replace("\n", " ") for text in sample], trainers.BpeTrainer(**options))
        model = json.loads(trained.to_str())["model"]
        tokenizer = Tokenizer(
            models.BPE(
                model["vocab"], list(map(tuple, model["merges"])), unk_token="<unk>", byte_fallback=True, fuse_unk=True
            )
        )
        tokenizer.add_special_tokens(reserved_tokens[:3])
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(path))
    return path


def build_test_index(documents, directory, tokenizer, **options):
    corpus = save_jsonl(directory / "corpus.jsonl", [{"id": f"d{n}", "text": text} for n, text in enumerate(documents)])
    return propme.build_index(corpus, directory / "index", tokenizer, **{"cpus": 1, **options})


def write_foreign_index(directory, shards, width=2, pointer_width=None, suffixes=None):
    """Write `shards` as a third-party index, without manifest, tokenizer, metadata, unigrams or keys."""
    directory.mkdir(parents=True)
    for documents, suffix in zip(shards, suffixes or [f".{n}" for n in range(len(shards))], strict=True):
        data = naive.build_token_file(documents, width)
        offsets = [0, *accumulate(width * (len(ids) + 1) for ids in documents[:-1])]
        (directory / f"tokenized{suffix}").write_bytes(data)
        (directory / f"table{suffix}").write_bytes(naive.build_suffix_array_file(data, width, pointer_width))
        (directory / f"offset{suffix}").write_bytes(np.array(offsets, "<u8").tobytes())
    return directory


def sample_queries(documents, count, seed, max_length=400):
    """Return `count` random substrings of `documents`: verbatim, edited, concatenated or with shuffled words."""
    rng = random.Random(seed)

    def sample_substring():
        document = rng.choice(documents)
        start = rng.randrange(len(document))
        return document[start : start + rng.randint(1, max_length)]

    def sample_edited():
        return " ".join("zebra" if rng.random() < 0.06 else word for word in sample_substring().split(" "))

    def sample_shuffled():
        return " ".join(sorted(sample_substring().split(" "), key=lambda _: rng.random()))

    return [
        rng.choice(
            [sample_substring, sample_edited, sample_shuffled, lambda: sample_substring() + sample_substring()]
        )()
        for _ in range(count)
    ]


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}
