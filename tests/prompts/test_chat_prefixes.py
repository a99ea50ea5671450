"""Tests of chat prefixes and of --prefix-start throughout, from both an index and corpus files."""

import unicodedata

import pytest
from chat_models import make_conversation
from generation_helpers import call_main
from helpers import load_jsonl, save_jsonl

import propme

PYTHIA = "EleutherAI/pythia-70m"  # Its tokenizer composes accents.


@pytest.fixture(params=["index", "files"])
def extract_prefixes(request, tmp_path):
    def extract_prefixes(records, *flags):
        corpus = save_jsonl(tmp_path / "corpus.jsonl", records)
        source = ["--corpus", corpus, "--tokenizer-model", PYTHIA]
        if request.param == "index":
            source = ["--index-dir", propme.build_index(corpus, tmp_path / "index", PYTHIA, cpus=1).directories[0]]
        call_main(
            "extract_prefixes", *source, "--prefix-start", "throughout", *flags, "--output-path", tmp_path / "out.jsonl"
        )
        return load_jsonl(tmp_path / "out.jsonl")

    return extract_prefixes


def test_chat_prefixes_cover_each_distinct_reply(extract_prefixes):
    messages = make_conversation("Who is it?", "Zo Ka", "Where?", "In Elm Road, at 7.", system="Be brief.")
    lines = extract_prefixes([{"messages": messages}] * 3)
    assert [(line["messages"], line["continuation"]) for line in lines] == [
        (messages[:2], "Zo Ka"),
        (messages[:4], "In Elm Road, at 7."),
    ]


def test_prefill_excludes_last_word(extract_prefixes):
    lines = extract_prefixes(
        [{"messages": make_conversation("Who?", "Zo Ka", "Where?", "In Elm Road, at 7.")}], "--prefill-words", 3
    )
    assert [(line["messages"][-1]["content"], line["continuation"]) for line in lines] == [
        ("Zo", " Ka"),
        ("In Elm Road,", " at 7."),
    ]


def test_turn_offsets_follow_unicode_normalization(extract_prefixes):
    texts = ["Où est le café, s'il vous plaît?", "À côté de l'hôtel.", "Merci, et l'église?", "Derrière."]
    lines = extract_prefixes([{"messages": make_conversation(*(unicodedata.normalize("NFD", text) for text in texts))}])
    assert (lines[-1]["messages"], lines[-1]["continuation"]) == (make_conversation(*texts[:3]), texts[3])


def test_throughout_mode_covers_short_and_long_documents(extract_prefixes):
    lines = extract_prefixes(
        [{"id": "short", "text": "one two three four five six"}, {"id": "long", "text": " word" * 550}]
    )
    short, long = ([line for line in lines if line["id"] == name] for name in ("short", "long"))
    assert [(line["text"], line["continuation"]) for line in short] == [("one two three", " four five six")]
    assert [line["offset"] for line in long] == [0, 200, 400]
