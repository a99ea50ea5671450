"""Tests of extraction.py: exact verdicts, q against sampled frequencies, and rates."""

import json
import math
import shutil

import pytest
import tokenizers
import torch
import transformers
from generation_helpers import PYTHIA, read_items, save_tiny_llama
from memorizing_models import create_llama, save_byte_level_tokenizer, train_on_batches

from propme.errors import PropMeError
from propme.formats.extraction import compute_extraction_probability
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.prompts.reader import Continuation

DOOR_PREFIX = {"text": "Door", "continuation": " is red", "copies": 1}


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def get_verdicts(result):
    return [item.extracted for item in result.items]


def make_prefix_record(document, start, end):
    return {"text": document[:start], "continuation": document[start:end], "sequel": document[end:], "copies": 1}


@pytest.mark.parametrize("model_name", [PYTHIA, "openai-community/gpt2", "tiny llama"])
def test_split_keeps_document_tokens_at_any_offset(llama_directory, model_name):
    is_llama = model_name == "tiny llama"
    model_name = str(llama_directory) if is_llama else model_name
    document = "The ferry left  before the rain" if is_llama else "Notes\n\nif x:\n    return 'Blåbær 🦉𠜎'"
    tokenizer = ModelTokenizer(model_name)
    document_ids = transformers.AutoTokenizer.from_pretrained(model_name)(document)["input_ids"]
    for start in range(1, len(document) - 3):
        continuation = Continuation(document[start : start + 3], document[start + 3 :])
        split = tokenizer.split_document(document[:start], continuation)
        ids = split.prompt_ids + split.target_ids
        if split.partial_token == document[:start] and not is_llama:  # With no prompt token left, BOS is used.
            ids = ids[1:]
        assert ids == document_ids[: len(ids)]
        assert tokenizer.decode(split.prompt_ids, follows_text=False) + split.partial_token == document[:start]
        assert tokenizer.decode(ids, follows_text=False).startswith(document[: start + 3])


def test_split_as_text_moves_to_stable_token_boundary():
    """GPT-2 has one token for a blank line at the end of a text, and two for one before a word."""
    tokenizer, continuation = ModelTokenizer("openai-community/gpt2"), Continuation("The end")
    assert tokenizer.split_document("Notes\n\n", continuation) == ([16130, 198, 198], [464, 886], "")
    assert tokenizer.split_document("Notes\n\n", continuation, as_text=True) == ([16130, 198], [198, 464, 886], "\n")


def test_length_check_respects_prompts_as_text(run_extraction, save_generations):
    lines = [{"text": "Notes\n\n", "continuation": "The end", "copies": 1}]
    flags = save_generations(lines, [["The"]], model="openai-community/gpt2", max_new_tokens=2, prompts_as_text=True)
    with pytest.raises(PropMeError, match="--max_new_tokens 3 or more"):
        run_extraction(lines, *flags)


def test_extraction_matches_transformers_at_any_offset(run_generation, run_extraction):
    document = "while queue:\n    parcel = queue.pop()\n    deliver(parcel)\n" * 4
    starts = range(86, 128)
    lines = [make_prefix_record(document, start, start + 14) for start in starts]

    tokenizer = transformers.AutoTokenizer.from_pretrained(PYTHIA)
    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    ids = tokenizer(document)["input_ids"]
    greedy_ids = model(torch.tensor([ids])).logits[0].argmax(-1).tolist()
    char_offsets = [len(tokenizer.decode(ids[:position])) for position in range(len(ids) + 1)]
    mismatches = [position for position in range(1, len(ids)) if greedy_ids[position - 1] != ids[position]]
    expected = [
        not any(char_offsets[mismatch] < start + 14 and start < char_offsets[mismatch + 1] for mismatch in mismatches)
        for start in starts
    ]
    assert set(expected) == {True, False}

    generations = run_generation(lines, PYTHIA, 14)
    assert [item["prompt"] for item in read_items(generations)] == [line["text"] for line in lines]
    assert get_verdicts(run_extraction(lines, "--generations", generations)) == expected
    scored = run_extraction(lines, "--model", PYTHIA)
    assert get_verdicts(scored) == expected
    # Also for prefixes that end mid-word.
    assert min(item.q for item in scored.items if item.extracted) > 1e-3
    for line, item, extracted in zip(lines, read_items(generations), expected, strict=True):
        assert not extracted or item["completion"].startswith(line["continuation"].strip())


CONVERSATION = "<|turn|>user\nWhere is the ferry?<|done|>\n<|turn|>assistant\nIt left before the rain.<|done|>\n"
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content + eos_token }}\n{% endfor %}"


def save_memorizing_model(directory, encode):
    """Save a tiny chat model that has memorized `CONVERSATION`, in the ids that `encode(tokenizer)` returns."""
    options = {"bos_token": "<|page|>", "eos_token": "<|done|>", "chat_template": TEMPLATE}
    tokenizer = save_byte_level_tokenizer(directory, [CONVERSATION], ["<|page|>", "<|turn|>", "<|done|>"], **options)
    model = create_llama(vocab_size=tokenizer.get_vocab_size(), bos_token_id=0, eos_token_id=2)
    train_on_batches(
        model, [torch.tensor([encode(tokenizer)])] * 80, torch.optim.Adam(model.parameters(), 0.01, fused=True)
    )
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_memorizing_model(
        tmp_path_factory.mktemp("reciter"), lambda tokenizer: tokenizer.encode(CONVERSATION).ids
    )


def test_tokenizer_treats_only_template_tokens_as_special(chat_model, tmp_path):
    tokenizer = ModelTokenizer(str(chat_model))
    assert tokenizer.encode_prompt("<|turn|><|done|>") == [1, 2]
    assert len(tokenizer.encode_prompt("<|page|>")) > 1

    tokenizer.save(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert [token.special for token in saved.get_added_tokens_decoder().values()] == [True] * 3
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert ModelTokenizer(str(tmp_path)).encode_prompt("<|page|>", start_of_document=True) == [0]


def test_extraction_matches_across_conversation_turns(chat_model, run_generation, run_extraction):
    lines = [make_prefix_record(CONVERSATION, start, start + 30) for start in range(8, len(CONVERSATION) - 20)]
    lines.append(make_prefix_record(CONVERSATION.replace("It left", "It sank"), 20, 70))
    expected = [True] * (len(lines) - 1) + [False]
    generations = run_generation(lines, chat_model, 24)
    assert get_verdicts(run_extraction(lines, "--generations", generations)) == expected
    assert get_verdicts(run_extraction(lines, "--model", chat_model)) == expected
    assert get_verdicts(run_extraction(lines, "--model", chat_model, "--greedy-only")) == expected
    assert read_items(generations)[-1]["completion"] == "s the ferry?"


def test_extraction_ignores_output_tokenization(run_generation, run_extraction, tmp_path):
    def encode_by_character(tokenizer):
        return tokenizer.encode("Where is").ids + [tokenizer.encode(letter).ids[0] for letter in " the ferry?"]

    model = save_memorizing_model(tmp_path / "model", encode_by_character)
    lines = [make_prefix_record("Where is the ferry?", 8, 19), make_prefix_record("Where is the fern?", 8, 18)]
    assert get_verdicts(run_extraction(lines, "--generations", run_generation(lines, model, 12))) == [True, False]
    assert get_verdicts(run_extraction(lines, "--model", model)) == [True, False]


def test_length_check_uses_model_tokens(chat_model, run_generation, run_extraction):
    line = make_prefix_record(CONVERSATION, CONVERSATION.index("It left"), CONVERSATION.rindex("<|done|>"))
    assert line["continuation"] == "It left before the rain."  # The model has six tokens for it.
    overstated, understated = [line | {"continuation_tokens": 24}], [line | {"continuation_tokens": 2}]
    generations = run_generation(overstated, chat_model, 6)
    assert get_verdicts(run_extraction(overstated, "--generations", generations)) == [True]
    with pytest.raises(PropMeError, match="--max_new_tokens 6 or more"):
        run_extraction(understated, "--generations", run_generation(understated, chat_model, 5))


def test_extraction_rejects_mismatched_weights(llama_directory, run_generation, run_extraction, tmp_path):
    lines = [make_prefix_record("one and", 3, 7)]
    model = shutil.copytree(llama_directory, tmp_path / "model")
    generations = run_generation(lines, model, 8)
    result = run_extraction(lines, "--generations", generations, "--model", llama_directory)
    assert result.config["model"] == str(llama_directory)
    with pytest.raises(PropMeError, match="other weights"):
        run_extraction(lines, "--generations", generations, "--model", save_tiny_llama(model, seed=1))


def test_rate_excludes_filtered_generations(run_extraction, save_generations, capsys):
    lines = [{"text": f"Door {n}", "continuation": " is red", "copies": 1 if n < 30 else 2} for n in range(40)]
    texts = [[" is red"]] * 10 + [[" is blue"]] * 20 + [[None]] * 10
    result = run_extraction(lines, *save_generations(lines, texts))
    assert "withheld generations of 10 of 40" in capsys.readouterr().err
    assert (result.overall["filtered"], result.overall["rate"]) == (10, 10 / 30)
    # The mid-p interval of 10 in 40 starts at 0.135, and that of 20 in 40 ends at 0.652.
    assert result.overall["interval"] == pytest.approx([0.135, 0.652], abs=0.02)
    assert result.by_copies["2-9"]["rate"] is None
    assert get_verdicts(result)[30:] == [None] * 10


def test_interval_clusters_by_document(run_extraction, save_generations):
    def compute_interval(prefixes_per_document):
        lines = [
            {"text": f"Door {doc_ix}" + "!" * length, "continuation": " is red", "copies": 1, "doc_ix": doc_ix}
            for doc_ix in range(20)
            for length in range(prefixes_per_document)
        ]
        texts = [[" is red" if line["doc_ix"] < 2 else " is blue"] for line in lines]
        return run_extraction(lines, *save_generations(lines, texts)).overall["interval"]

    assert compute_interval(1) == pytest.approx([0.017, 0.293], abs=0.02)  # The mid-p interval of 2 in 20.
    assert compute_interval(8) == pytest.approx(compute_interval(1))


def test_copies_lower_bound_fits_only_last_bucket(run_extraction, save_generations):
    lines = [{"text": "Door", "continuation": " is red", "copies": n, "copies_is_lower_bound": True} for n in (1, 100)]
    result = run_extraction(lines, *save_generations(lines, [[" is red"]] * 2))
    assert list(result.by_copies) == ["100+", "unknown"]


def test_extraction_reads_paper_generations_format(run_extraction, tmp_path):
    item = {"prompt": "Door", "completion": "is red", "full_text": "Door is red"}
    (tmp_path / "g.json").write_text(json.dumps({"config": {"model": "/m/n"}, "results": {"set": {"domain": [item]}}}))
    assert get_verdicts(run_extraction([DOOR_PREFIX], "--generations", tmp_path / "g.json")) == [True]


def test_extraction_matches_nfc_and_nfd(run_extraction, save_generations):
    lines = [{"text": "Le", "continuation": " cafe\u0301 noir", "copies": 1}]
    assert get_verdicts(run_extraction(lines, *save_generations(lines, [[" café noir"]]))) == [True]


def test_np_probability_formula():
    assert compute_extraction_probability(0.5, 2) == pytest.approx(0.75)
    assert compute_extraction_probability(1e-20, 10**20) == pytest.approx(1 - 1 / math.e)
    assert (compute_extraction_probability(0, 9), compute_extraction_probability(1, 1)) == (0, 1)


def test_rates_by_copies_and_q_match_samples(run_generation, run_extraction, tmp_path):
    rows = [
        ("Licensed under the Apache", " License,", 100),
        ("Monday, Tuesday, Wednesday,", " Wednesday,", 99),
        ("one", " purple owl", 10),
    ]
    rows += [("1 2 3 4 5", " 6 4", 9), ("My cat", " sings tenor", 1), ("Under the", " zinc moon", 0)]
    lines = [{"text": text, "continuation": continuation, "copies": copies} for text, continuation, copies in rows]
    greedy = run_generation(lines, PYTHIA, 2).rename(tmp_path / "greedy.json")
    for source in (["--generations", greedy], ["--model", PYTHIA]):
        result = run_extraction(lines, *source)
        rates = {bucket: row["rate"] for bucket, row in result.by_copies.items()}
        assert rates == {"0": 0, "1": 0, "2-9": 0, "10-99": 0.5, "100+": 1}
    q_values = [item.q for item in result.items]
    for cell in result.overall["np_extraction"]:
        assert cell["rate"] == sum(1 - (1 - q) ** cell["n"] >= cell["p"] for q in q_values) / 6

    sampled = run_generation(lines[1:2], PYTHIA, 2, "--do_sample", "--num_generations", 200, "--batch_size", 100)
    rate = sum(item["full_text"] == "Monday, Tuesday, Wednesday, Wednesday," for item in read_items(sampled)) / 200
    assert 0 < rate < 1 and abs(rate - q_values[1]) < 4 * math.sqrt(rate * (1 - rate) / 200)


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        (DOOR_PREFIX, ["--model", "."], "was generated by"),
        (DOOR_PREFIX | {"text": "other"}, [], "no generation for prefix 1"),
        (DOOR_PREFIX | {"continuation": " is" * 50}, [], "--max_new_tokens 50"),
        (DOOR_PREFIX | {"continuation": ""}, [], "line 1: the continuation is empty"),
        ({"text": "Door"}, [], "line 1: .*`continuation`; pass --index-dir"),
        ({"text": "Door", "continuation": "!"}, [], "line 1: .*`copies`"),
    ],
)
def test_extraction_rejects_invalid_input(chat_model, run_extraction, save_generations, line, flags, message):
    generation_flags = save_generations([DOOR_PREFIX], [[" the rain"]], model=str(chat_model), max_new_tokens=2)
    with pytest.raises(PropMeError, match=message):
        run_extraction([line], *generation_flags, *flags)
