"""Tests of prefixes at random offsets, and of the two controls that are extracted from held-out documents."""

import collections
import json
import random

import pytest
import tokenizers
from corpora import build_test_index
from generation_helpers import call_main
from helpers import build_trace_flags, load_jsonl, run_script, save_jsonl

from propme.errors import PropMeError

WORDS = ["river", "bridge", "ferry", "rain", "walk", "mill", "grey", "afternoon", "blåbær", "🦉", "north", "stone"]
SHORT_PREFIX_FLAGS = ["--prefix-tokens", 5, "--continuation-tokens", 5, "--min-tokens", 0]


def make_prose(word_count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


@pytest.fixture
def run_prompt_script(tmp_path):
    def run_prompt_script(script, *flags):
        call_main(script, "--output-path", tmp_path / "lines.jsonl", *flags)
        return load_jsonl(tmp_path / "lines.jsonl")

    return run_prompt_script


@pytest.fixture
def make_index(tmp_path, byte_level):
    def make_index(name, documents, tokenizer=byte_level, **options):
        (tmp_path / name).mkdir()
        return build_test_index(documents, tmp_path / name, tokenizer, **options).directories[0]

    return make_index


def test_prefixes_record_offsets_and_preserve_characters(run_prompt_script, make_index, either_tokenizer):
    documents = [make_prose(word_count, word_count) for word_count in (40, 0, 90, 3, 60)]
    directory = make_index("corpus", documents, either_tokenizer, shards=2)
    reference_tokenizer = tokenizers.Tokenizer.from_file(str(either_tokenizer))
    prefixes = run_prompt_script("extract_prefixes", "--index-dir", directory, *SHORT_PREFIX_FLAGS, "--num-docs", 150)
    assert len(prefixes) == 150
    for line in prefixes:
        passage = line["text"] + line["continuation"]
        remaining_text = reference_tokenizer.decode(
            reference_tokenizer.encode(documents[line["doc_ix"]]).ids[line["offset"] :]
        )
        assert remaining_text.startswith(passage + line["sequel"]) and line["id"] == f"d{line['doc_ix']}"
        assert line["copies"] >= sum(document.count(passage.strip()) for document in documents) > 0


def test_prefixes_are_uniform_over_tokens(run_prompt_script, make_index, byte_level):
    documents = [" ".join(f"{number} of {size}" for number in range(size)) for size in (3000, 1000)]
    sizes = [len(tokenizers.Tokenizer.from_file(str(byte_level)).encode(text).ids) for text in documents]
    prefixes = run_prompt_script(
        "extract_prefixes", "--index-dir", make_index("corpus", documents), *SHORT_PREFIX_FLAGS, "--num-docs", 400
    )
    cells = collections.Counter((line["doc_ix"], 4 * line["offset"] // sizes[line["doc_ix"]]) for line in prefixes)
    expected = {(doc, quarter): 100 * sizes[doc] / sum(sizes) for doc in (0, 1) for quarter in range(4)}
    chi_square = sum((cells[cell] - count) ** 2 / count for cell, count in expected.items())
    assert chi_square < 24.3  # The 99.9th percentile, for 7 degrees of freedom.


def test_prefixes_of_several_lengths_share_their_continuation(run_prompt_script, make_index):
    flags = ["--index-dir", make_index("corpus", [make_prose(300, 0)]), "--prefix-tokens", 10, 40, "--num-docs", 20]
    prefixes = run_prompt_script("extract_prefixes", *flags)
    for short, long in zip(prefixes[::2], prefixes[1::2], strict=True):
        assert long["text"].endswith(short["text"]) and len(long["text"]) > len(short["text"])
        assert short["continuation"] == long["continuation"]


def test_unseen_prefixes_exclude_continuations_in_corpus(run_prompt_script, make_index):
    ending = " ".join(f"clause {number}" for number in range(60))
    corpus = make_index("corpus", [f"Another opening. {ending}"])
    held_out = make_index(
        "held_out", [f"{make_prose(2, 1)} {ending}", f"{make_prose(3, 2)} {ending}", make_prose(100, 3)]
    )
    flags = ["extract_prefixes", "--unseen-in", corpus, "--prefix-start", "opening", "--index-dir"]
    assert [(line["doc_ix"], line["copies"], line["left_out"]) for line in run_prompt_script(*flags, held_out)] == [
        (2, 0, 2)
    ]
    assert run_prompt_script(*flags, corpus) == []


@pytest.fixture
def trace_texts(tmp_path):
    def trace_texts(corpus, texts):
        dataset = save_jsonl(tmp_path / "generations.jsonl", [{"text": text} for text in texts])
        run_script("simple_trace", *build_trace_flags(corpus, dataset, tmp_path))
        return tmp_path / "summary.json"

    return trace_texts


def test_human_text_matches_lengths_and_excludes_corpus(run_prompt_script, make_index, trace_texts, byte_level, capsys):
    seen, unseen = "The minutes were read and agreed. " * 30, [f"Item {n} is open. " * 40 for n in range(30)]
    corpus = make_index("corpus", [seen])
    generations = ["", "Only a few words", "A longer one, which goes on for a while before it comes to its end"]
    summary = trace_texts(corpus, generations)
    flags = ["cut_human_text", "--index-dir", corpus, "--like", summary, "--count", 300, "--held-out-index-dir"]
    excerpts = run_prompt_script(*flags, make_index("held_out", [*unseen, seen]))

    reference_tokenizer = tokenizers.Tokenizer.from_file(str(byte_level))
    expected_counts = {len(reference_tokenizer.encode(text).ids): 100 for text in generations}
    assert (
        collections.Counter(len(reference_tokenizer.encode(line["text"]).ids) for line in excerpts) == expected_counts
    )
    assert all(line["text"] in unseen[line["prompt_id"]] for line in excerpts)
    assert "Excluded 1 held-out document" in capsys.readouterr().err
    with pytest.raises(PropMeError, match="held-out documents occur in the corpus"):
        run_prompt_script(*flags, corpus)


def test_human_text_clusters_excerpts_by_document(run_prompt_script, make_index, trace_texts, tmp_path):
    corpus = make_index("corpus", [make_prose(50, 0)])
    held_out = make_index("held_out", [make_prose(30, seed) for seed in (1, 2, 3)])
    summary = trace_texts(corpus, [make_prose(200, 4)])
    excerpts = run_prompt_script(
        "cut_human_text", "--index-dir", corpus, "--held-out-index-dir", held_out, "--like", summary
    )
    assert len({line["text"] for line in excerpts}) == 3  # No document is long enough, so the longest are used.

    summary = trace_texts(corpus, [make_prose(5, 4)])
    run_prompt_script(
        "cut_human_text", "--index-dir", corpus, "--held-out-index-dir", held_out, "--like", summary, "--count", 60
    )
    run_script("simple_trace", *build_trace_flags(corpus, tmp_path / "lines.jsonl", tmp_path))
    assert len(set(json.loads((tmp_path / "summary_per_generation.json").read_text())["prompt_key"])) == 3
