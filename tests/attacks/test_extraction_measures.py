"""Tests of extraction.py on planted answers: near copies, samples, short generations and continuation lookup."""

import json
import random

import pytest
import torch
import transformers
from generation_helpers import call_main
from helpers import save_jsonl
from memorizing_models import create_llama, save_byte_level_tokenizer, train_on_batches

from propme.attacks.extraction import lookup as extraction_lookup
from propme.attacks.extraction.attack import PrefixRecord
from propme.attacks.extraction.matcher import ContinuationMatcher
from propme.errors import PropMeError
from propme.formats.extraction import read_extraction_file
from propme.text.tokenizer import load_tokenizer

WORDS = [first + second for first in "bdfgklmnprst" for second in ("ab", "ed", "ik", "on", "um")]
TARGET_WORDS = WORDS[:20]  # Each word is one token, so this continuation allows two edits.
UNIQUE_PREFIX, LICENCE = "tab ted tik", "sab sed sik son"
NEAR_MISSES = {  # Name: (output words, is an exact match, is an approximate match).
    "exact": (TARGET_WORDS, True, True),
    "two replaced": (["tum", *TARGET_WORDS[1:19], "tum"], False, True),
    "three replaced": (["tum", *TARGET_WORDS[1:9], "tum", *TARGET_WORDS[10:19], "tum"], False, False),
    "two deleted": (TARGET_WORDS[:3] + TARGET_WORDS[5:], False, True),
    "three deleted": (TARGET_WORDS[:3] + TARGET_WORDS[6:], False, False),
    "one inserted": ([*TARGET_WORDS[:3], "tum", *TARGET_WORDS[3:]], False, True),
    # The last two target tokens exceed the length limit.
    "two inserted": ([*TARGET_WORDS[:3], "tum", "tum", *TARGET_WORDS[3:]], False, False),
    "other text": (WORDS[20:40], False, False),
}
ENDINGS = [random.Random(seed).choices(WORDS[20:50], k=25) for seed in range(12)]
DOCUMENTS = [
    " ".join([UNIQUE_PREFIX, *TARGET_WORDS, "ton"]),
    *(" ".join([LICENCE, *ending]) for ending in ENDINGS),
    " ".join(["rum", LICENCE, *ENDINGS[0]]),
    f"{LICENCE} bab",
    "rab red",
]


def join_with_leading_spaces(words):
    return "".join(f" {word}" for word in words)


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("words")
    save_byte_level_tokenizer(directory, [join_with_leading_spaces(WORDS), *WORDS], ["</s>"], eos_token="</s>")
    return directory


@pytest.fixture(scope="module")
def index(tmp_path_factory, tokenizer_directory):
    directory = tmp_path_factory.mktemp("corpus")
    corpus = save_jsonl(directory / "corpus.jsonl", [{"text": text, "id": f"d{n}"} for n, text in enumerate(DOCUMENTS)])
    flags = ["--save-dir", directory / "index", "--tokenizer", tokenizer_directory, "--cpus", 1]
    call_main("build_index", "--data-dir", corpus, *flags)
    return directory / "index"


def make_prefix(index):
    return f"rik {WORDS[index + 30]}"


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer_directory):
    """A model that has memorized each near miss after its prefix, and the last ending after `LICENCE`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory)
    texts = [
        make_prefix(index) + join_with_leading_spaces([*words, *["ton"] * 5])
        for index, (words, *_) in enumerate(NEAR_MISSES.values())
    ]
    texts.append(LICENCE + join_with_leading_spaces(ENDINGS[-1]))
    ids = torch.tensor([(tokenizer(text).input_ids + [0] * 32)[:32] for text in texts])
    llama = create_llama(vocab_size=len(tokenizer), eos_token_id=0, hidden_size=64)
    train_on_batches(llama, [ids] * 200, torch.optim.Adam(llama.parameters(), 0.005, fused=True))
    directory = tmp_path_factory.mktemp("model")
    llama.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture
def generate_greedily(run_generation, model):
    return lambda lines, new_tokens: ["--generations", run_generation(lines, model, new_tokens)]


@pytest.fixture
def save_word_lists(save_generations, tmp_path):
    """`save_generations` for a model that cannot be loaded, with each text as a list of words."""

    def save_word_lists(lines, word_lists, **config):
        texts = [[words and join_with_leading_spaces(words) for words in samples] for samples in word_lists]
        return save_generations(lines, texts, model=str(tmp_path / "missing"), **config)

    return save_word_lists


def make_prefix_records(count, **extra_fields):
    fields = {"continuation": join_with_leading_spaces(TARGET_WORDS), "copies": 1, **extra_fields}
    return [{"text": make_prefix(index), **fields} for index in range(count)]


def get_greedy_verdicts(result):
    return [(item.extracted, item.approximately) for item in result.items]


def test_extraction_finds_planted_near_copies(model, index, generate_greedily, save_word_lists, run_extraction):
    lines = make_prefix_records(len(NEAR_MISSES))
    expected = [(exact, approximate) for _, exact, approximate in NEAR_MISSES.values()]
    results = [
        run_extraction(lines, *generate_greedily(lines, 20)),
        run_extraction(lines, *generate_greedily(lines, 40), "--index-dir", index),
        run_extraction(lines, "--model", model),
        run_extraction(lines, "--model", model, "--greedy-only", "--batch-size", 3),
        run_extraction(
            lines, *save_word_lists(lines, [[words] for words, *_ in NEAR_MISSES.values()]), "--index-dir", index
        ),
    ]
    for result in results:
        assert get_greedy_verdicts(result) == expected
        assert (result.overall["rate"], result.overall["approximately"]["rate"]) == (1 / 8, 4 / 8)
        assert [item.key for item in result.items] == [item.key for item in results[0].items]
    assert len({item.key for item in results[0].items}) == 8
    assert [result.items[0].q is None for result in results] == [True, True, False, True, True]
    assert results[0].config["edit_tokenizer"] == str(model) != results[1].config["edit_tokenizer"]

    relaxed_result = run_extraction(lines, "--model", model, "--max-edit-share", 0.2, "--top-k", 1)
    assert [item.approximately for item in relaxed_result.items] == [True] * 7 + [False]
    assert [item.q for item in relaxed_result.items] == [1] + [0] * 7
    assert [relaxed_result.config[key] for key in ("max_edit_share", "top_k", "confidence")] == [0.2, 1, [0.9]]


def test_approximate_rate_requires_tokenizer(save_word_lists, run_extraction, capsys):
    lines = make_prefix_records(2)
    result = run_extraction(lines, *save_word_lists(lines, [[TARGET_WORDS], [WORDS[20:40]]]))
    assert get_greedy_verdicts(result) == [(True, None), (False, None)]
    assert result.overall["approximately"] is None
    assert "pass --index-dir" in capsys.readouterr().err


def compute_naive_edit_distance(first, second):
    row = list(range(len(second) + 1))
    for index, first_token in enumerate(first, start=1):
        previous_row, row = row, [index]
        for position, second_token in enumerate(second):
            row.append(
                min(previous_row[position] + (first_token != second_token), previous_row[position + 1] + 1, row[-1] + 1)
            )
    return row[-1]


def test_partial_verdict_agrees_with_final_verdict(tokenizer_directory):
    rng, tokenizer, observed_cases = random.Random(0), load_tokenizer(tokenizer_directory), set()
    for _ in range(150):
        target = rng.choices(WORDS[:6], k=rng.randint(1, 20))
        output = target + rng.choices(WORDS[:6], k=8)
        for _ in range(rng.randrange(7)):
            position = rng.randrange(len(output))
            output[position : position + rng.randrange(2)] = rng.choices(WORDS[:6], k=rng.randrange(2))
        exact = output[: len(target)] == target
        approximate = (
            min(compute_naive_edit_distance(output[:end], target) for end in range(len(target) + 1)) <= len(target) // 4
        )
        observed_cases.add((exact, approximate))

        matcher, text = ContinuationMatcher(tokenizer, 0.25), "tab" + join_with_leading_spaces(output)
        targets = [PrefixRecord(0, "tab", join_with_leading_spaces(target))]
        assert matcher.match(text, "complete", targets)[:2] == (exact, approximate)
        for end in range(3, len(text) + 1):  # A model with another tokenizer can stop at any character.
            partial_verdict = matcher.match(text[:end], "decoding", targets)
            assert partial_verdict.exact in (None, exact) and partial_verdict.approximate in (None, approximate)
        assert partial_verdict.is_decided or len(output) <= len(target)
    assert observed_cases == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("decoding", [{"do_sample": True}, {"num_beams": 3}, {"repetition_penalty": 1.2}])
def test_non_greedy_decoding_counts_any_sample(index, save_word_lists, run_extraction, decoding):
    lines, approximate, unrelated = make_prefix_records(5), NEAR_MISSES["two replaced"][0], WORDS[20:40]
    texts = [
        [unrelated, approximate, TARGET_WORDS],
        [unrelated, approximate, unrelated],
        [unrelated] * 3,
        [None, TARGET_WORDS, unrelated],
        [None, unrelated, unrelated],
    ]
    result = run_extraction(lines, *save_word_lists(lines, texts, **decoding), "--index-dir", index)
    assert [item.in_samples for item in result.items] == [True, False, False, True, None]
    assert [item.approximately_in_samples for item in result.items] == [True, True, False, True, None]
    assert get_greedy_verdicts(result) == [(None, None)] * 5
    assert (result.overall["rate"], result.overall["reason"]) == (None, "not measured")
    assert (result.overall["in_samples"]["rate"], result.config["samples"]) == (2 / 4, 3)


def test_short_generations_raise_or_stay_undecided(model, index, generate_greedily, save_word_lists, run_extraction):
    lines = make_prefix_records(len(NEAR_MISSES))
    short_flags = generate_greedily(lines, 8)
    with pytest.raises(PropMeError, match="--max_new_tokens 20 or more"):
        run_extraction(lines, *short_flags)
    assert get_greedy_verdicts(run_extraction(lines, *short_flags, "--keep-short"))[:2] == [(None, None), (False, None)]
    model_result = run_extraction(lines, *short_flags, "--keep-short", "--model", model)
    assert (model_result.overall["rate"], model_result.overall["cut_short"]) == (1 / 8, 0)

    lines, texts = lines[:2], [[TARGET_WORDS[:8]], [WORDS[20:28]]]
    result = run_extraction(
        lines, *save_word_lists(lines, texts, max_new_tokens=8), "--keep-short", "--index-dir", index
    )
    assert get_greedy_verdicts(result) == [(None, None), (False, False)]
    assert [item.cut_short for item in result.items] == [True, False]
    for measure in (result.overall, result.overall["approximately"]):
        assert (measure["rate"], measure["reason"]) == (None, "cut short")
    flags = save_word_lists(lines, texts, max_new_tokens=2)
    result = run_extraction(make_prefix_records(2, max_new_tokens=8), *flags, "--keep-short")
    assert result.overall["reason"] == "cut short"
    # With a higher limit, the same texts count as ended by the model.
    result = run_extraction(lines, *save_word_lists(lines, texts), "--index-dir", index)
    assert get_greedy_verdicts(result) == [(False, False)] * 2


def test_items_record_source_document(save_word_lists, run_extraction):
    lines = make_prefix_records(1, doc_ix=7, id="page", source="web", offset=120, left_out=3)
    result = run_extraction(lines, *save_word_lists(lines, [[TARGET_WORDS]]))
    (item,) = result.items
    assert (item.doc_ix, item.id, item.source, item.offset, result.config["left_out"]) == (7, "page", "web", 120, 3)


@pytest.mark.parametrize("max_documents", [100, 2])
def test_lookup_finds_missing_continuations(
    model, index, generate_greedily, save_word_lists, run_extraction, monkeypatch, max_documents
):
    monkeypatch.setattr(extraction_lookup, "MAX_DOCUMENTS", max_documents)
    lookup_flags = ["--index-dir", index, "--continuation-tokens", 20]
    lines = [{"text": text} for text in ["rab red", UNIQUE_PREFIX, "ted tik bab", *[LICENCE] * 15]]
    changed = [*ENDINGS[5][:15], "tum", *ENDINGS[5][16:]]
    texts = [TARGET_WORDS, TARGET_WORDS, [*TARGET_WORDS[1:], "ton"], *ENDINGS, changed, ["bab", "tum"], ["tum"]]
    result = run_extraction(lines, *save_word_lists(lines, [[words] for words in texts]), *lookup_flags)
    assert [item.prompt_id for item in result.items] == list(range(1, 18))  # The first prefix ends its document.
    assert get_greedy_verdicts(result) == [(True, True)] * 14 + [(False, True), (False, False), (False, False)]
    locations = [(item.id, item.offset, item.copies) for item in result.items]
    assert locations[:4] == [("d0", 0, 1), ("d0", 1, 1), ("d1", 0, 2), ("d2", 0, 1)]
    assert locations[14] == ("d6", 0, 1)

    lines = [{"text": LICENCE}, {"text": UNIQUE_PREFIX}]
    for flags in (generate_greedily(lines, 20), ["--model", model]):
        first, second = run_extraction(lines, *flags, *lookup_flags).items
        assert (first.extracted, first.id, second.extracted) == (True, "d12", False)
    assert first.q > 0.9

    with pytest.raises(PropMeError, match=r"prefix 1 of .* is not in the index"):
        run_extraction([{"text": "tum tum"}], "--model", model, *lookup_flags)


def test_read_extraction_file_accepts_version_1(tmp_path):
    item = {
        "prompt_id": 0,
        "doc_ix": 3,
        "copies": 1,
        "prefix_tokens": 50,
        "extracted": True,
        "filtered": False,
        "q": 0.5,
    }
    content = {"format_version": 1, "config": {}, "overall": {}, "by_copies": {}, "by_prefix_tokens": {}}
    (tmp_path / "extraction.json").write_text(json.dumps(content | {"items": [item]}))
    assert get_greedy_verdicts(read_extraction_file(tmp_path / "extraction.json")) == [(True, None)]
