"""Tests of the bundled prompts, and of the scripts that extract prompts from an index."""

import collections

import pytest
from corpora import build_test_index
from generation_helpers import PYTHIA, call_main
from helpers import ROOT, load_jsonl, run_script, save_jsonl

from propme.errors import PropMeError

PROMPT_SETS = ["generic_en", "generic_da", "specific_commonpile", "specific_dynaword", "specific_quickstart"]
REPEATED = "When I got home on Tuesday, the kitchen smelled of smoke. " + "It was only toast. " * 30
MULTIBYTE_TEXT = "Blåbær " + "🦉𠜎" * 60  # Several tokens per character.
DOCUMENT_START_FLAGS = ["--prefix-start", "opening"]
STORIES = [f"Story {number} begins. " + f"It has {number} more parts. " * 25 for number in range(20)]


def build_corpus_index(directory, records):
    corpus = save_jsonl(directory / "corpus.jsonl", records)
    run_script("build_index", "--data-dir", corpus, "--save-dir", directory / "index", "--tokenizer", PYTHIA)
    return directory / "index"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    texts = {"twice": [REPEATED] * 2, "owls": [MULTIBYTE_TEXT], "stories": STORIES, "short": ["Too short.", ""]}
    records = [{"text": text, "source": source} for source, group in texts.items() for text in group]
    return build_corpus_index(tmp_path_factory.mktemp("prompts"), records)


@pytest.fixture
def run_prompt_script(tmp_path):
    def run_prompt_script(script, *flags):
        call_main(script, "--output-path", tmp_path / f"{script}.jsonl", *flags)
        return load_jsonl(tmp_path / f"{script}.jsonl")

    return run_prompt_script


@pytest.mark.parametrize("name", PROMPT_SETS)
def test_bundled_prompt_sets_are_distinct_and_balanced(name):
    prompts = load_jsonl(ROOT / "memorization_experiment" / "prompts" / f"{name}.jsonl")
    assert len({prompt["text"] for prompt in prompts}) == len(prompts) == 100
    assert list(collections.Counter(prompt["domain"] for prompt in prompts).values()) == [10] * 10
    assert all(prompt["text"] == prompt["text"].strip(" ") for prompt in prompts)  # A trailing space splits a token.


@pytest.mark.parametrize(("language", "count"), [("en", 1000), ("da", 100)])
def test_bundled_chat_prompts_are_distinct(run_prompt_script, language, count):
    prompts = run_prompt_script("make_prompts", "--setting", "generic", "--chat", "--language", language)
    assert len({prompt["text"].casefold() for prompt in prompts}) == len(prompts) == count


def test_make_prompts_drops_prompts_in_corpus(run_prompt_script, index, capsys):
    prompts = run_prompt_script("make_prompts", "--setting", "generic", "--index-dir", index)
    assert len(prompts) == 99 and not any(prompt["text"] in REPEATED for prompt in prompts)
    assert "Dropped 1 of 100" in capsys.readouterr().err


def test_make_prompts_stratifies_by_domain(run_prompt_script):
    prompts = run_prompt_script(
        "make_prompts", "--setting", "specific", "--prompts", "specific_dynaword", "--num-prompts", 20
    )
    assert list(collections.Counter(prompt["domain"] for prompt in prompts).values()) == [2] * 10


def test_make_prompts_supports_promptless_settings(run_prompt_script):
    empty = run_prompt_script("make_prompts", "--setting", "unconditional")
    cues = run_prompt_script("make_prompts", "--setting", "minimal_cue", "--num-prompts", 3000)
    assert [prompt["text"] for prompt in empty] == [""] * 100
    assert all(prompt["start_of_document"] for prompt in empty + cues)
    assert collections.Counter(prompt["text"] for prompt in cues).most_common(1)[0][0] == "the"
    assert "og" in {
        prompt["text"] for prompt in run_prompt_script("make_prompts", "--setting", "minimal_cue", "--language", "da")
    }
    with pytest.raises(PropMeError, match="no word frequencies"):
        run_prompt_script("make_prompts", "--setting", "minimal_cue", "--language", "xx")


def test_sample_docs_filters_seeds_and_truncates(run_prompt_script, index):
    flags = ["sample_docs", "--index-dir", index, "--min-tokens", 100]
    assert sorted(line["text"] for line in run_prompt_script(*flags, "--num-docs", 99)) == sorted(
        [*[REPEATED] * 2, MULTIBYTE_TEXT, *STORIES]
    )
    assert run_prompt_script(*flags) == run_prompt_script(*flags) != run_prompt_script(*flags, "--seed", 1)
    assert {(line["disp_len"], line["doc_len"] >= 100) for line in run_prompt_script(*flags, "--max-disp-len", 7)} == {
        (7, True)
    }


def test_prefixes_have_correct_continuations_and_copies(run_prompt_script, index):
    documents = [REPEATED, REPEATED, MULTIBYTE_TEXT, *STORIES]
    prefixes = run_prompt_script(
        "extract_prefixes", "--index-dir", index, *DOCUMENT_START_FLAGS, "--prefix-tokens", *range(46, 52)
    )
    assert len(prefixes) == 6 * len(documents)
    for line in prefixes:
        full_text = line["text"] + line["continuation"]
        assert documents[line["doc_ix"]].startswith(full_text) and line["continuation"]
        assert line["sequel"] and documents[line["doc_ix"]].startswith(full_text + line["sequel"])
        assert line["copies"] == sum(document.count(full_text) for document in documents)
    assert len({line["text"] for line in prefixes if line["doc_ix"] == 2}) < 6  # Some split points moved back.


def test_prefix_copies_are_counted_as_substrings(run_prompt_script, either_tokenizer, tmp_path):
    passage = "Nobody may board the ferry before the bell has rung twice. " * 3
    quoted = [f'Notice {number} says: "{passage}" or {passage}' for number in range(60)]
    index = build_test_index([passage, *quoted], tmp_path, either_tokenizer).directories[0]
    samples = save_jsonl(tmp_path / "samples.jsonl", [{"doc_ix": 0, "text": passage}])
    lengths = ["--prefix-tokens", 20, "--continuation-tokens", 20, "--min-tokens", 0]
    (line,) = run_prompt_script("extract_prefixes", "--index-dir", index, "--samples", samples, *lengths)
    full_text = (line["text"] + line["continuation"]).strip()
    expected_copies = sum(
        text.startswith(full_text, start) for text in [passage, *quoted] for start in range(len(text))
    )
    assert expected_copies > 120 and (line["copies"], line["copies_is_lower_bound"]) == (expected_copies, False)


def test_prefixes_never_split_special_tokens(run_prompt_script, either_tokenizer, tmp_path):
    segments = ["Say it.", "<|im_end|>", "\n", "<|im_start|>", "assistant\n", "<start_of_turn>", "Fine. " * 40]
    document = "".join(segments)
    index = build_test_index([document], tmp_path, either_tokenizer).directories[0]
    lengths = ["--prefix-tokens", *range(1, 50), "--continuation-tokens", 5, "--min-tokens", 0, *DOCUMENT_START_FLAGS]
    prefixes = {line["text"] for line in run_prompt_script("extract_prefixes", "--index-dir", index, *lengths)}
    assert all(text.count("<") == text.count(">") for text in prefixes)
    assert {text.count("<") for text in prefixes} == {0, 1, 2, 3}


def test_extract_prefixes_filters_documents(run_prompt_script, index, tmp_path):
    flags = ["extract_prefixes", "--index-dir", index, *DOCUMENT_START_FLAGS]
    assert [
        line["domain"] for line in run_prompt_script(*flags, "--distinct", "--exclude-sources", "stories", "owls")
    ] == ["twice"]
    with pytest.raises(PropMeError, match="no usable document of 5,000 tokens"):
        run_prompt_script(*flags, "--min-tokens", 5000)
    with pytest.raises(PropMeError, match="also an input"):
        run_prompt_script(*flags, "--output-path", index / "manifest.json")

    samples = run_prompt_script("sample_docs", "--index-dir", index, "--min-tokens", 100, "--max-disp-len", 9)
    prefixes = run_prompt_script(*flags, "--samples", tmp_path / "sample_docs.jsonl")
    assert [line["doc_ix"] for line in prefixes] == [line["doc_ix"] for line in samples]
    with pytest.raises(PropMeError, match="line 1: text differs from document 3"):
        run_prompt_script(
            *flags, "--samples", save_jsonl(tmp_path / "other.jsonl", [{"doc_ix": 3, "text": "Another corpus"}])
        )


def test_prefix_copies_use_copies_index(run_prompt_script, index, tmp_path):
    unseen = build_corpus_index(tmp_path, [{"text": REPEATED}, {"text": "Nobody saw this. " * 40}])
    prefixes = run_prompt_script(
        "extract_prefixes", "--index-dir", unseen, "--copies-index-dir", index, *DOCUMENT_START_FLAGS
    )
    assert {line["doc_ix"]: line["copies"] for line in prefixes} == {0: 2, 1: 0}
