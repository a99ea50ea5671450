"""sample_records.py, on data with planted copies, near copies and templates."""

import random

import pytest
from generation_helpers import call_main
from helpers import load_jsonl
from record_samples import save_sample

from propme.formats.marker import is_output_file
from propme.formats.record_sample import RecordTurn, SampleCounts, read_record_sample
from propme.prompts import record_sample
from propme.prompts.near_copies import find_near_copies

SYSTEM_PROMPT = " ".join(f"Rule {number} says to be kind." for number in range(30))


def make_words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(count))


def make_chat(seed):
    """Return a conversation in which only 6 of about 200 words are its own."""
    name, street, diagnosis = (make_words(f"{seed} {kind}", 2) for kind in range(3))
    request = f"I am {name}. I live at {street} and need a refill for my {diagnosis}."
    turns = {"system": SYSTEM_PROMPT, "user": request, "assistant": "Please come on Tuesday."}
    return {"id": f"chat-{seed}", "messages": [{"role": role, "content": text} for role, text in turns.items()]}


def edit_request(chat, edit):
    system, request, reply = chat["messages"]
    return {"id": "edited", "messages": [system, request | {"content": edit(request["content"])}, reply]}


def test_copies_of_any_training_record_are_dropped_and_templates_are_kept(tmp_path, byte_level, monkeypatch):
    monkeypatch.setattr(record_sample, "_MAX_CANDIDATES_PER_PASS", 4)
    training = [*map(make_chat, range(40)), make_chat(0), make_chat(0)]
    copies = [
        make_chat(1) | {"id": "another id"},
        edit_request(make_chat(2), lambda text: text.upper().replace(" ", "\n ")),
        edit_request(make_chat(3), lambda text: f"Hello! {text}"),
    ]
    held_out = [*copies, *map(make_chat, range(100, 106)), make_chat(100)]
    header, records = read_record_sample(save_sample(tmp_path, byte_level, training, held_out, "--budget", 7))
    assert sorted(record.id for record in records[7:]) == [f"chat-{seed}" for seed in range(100, 106)]
    assert [record.is_training for record in records] == [True] * 7 + [False] * 6
    assert not {"chat-1", "chat-2", "chat-3"} <= {record.id for record in records}
    assert header.counts == SampleCounts(
        training_documents=42,
        training_records=40,
        training_sampled=7,
        held_out_documents=10,
        held_out_records=9,
        held_out_dropped=3,
        held_out_sampled=6,
    )
    assert {record.id for record in records if record.copies > 1} - {"chat-0"} == {"chat-100"}
    assert is_output_file(tmp_path / "sample.jsonl")


@pytest.mark.parametrize("make_record", [make_chat, lambda seed: {"text": make_words(seed, 30)}])
def test_sample_is_that_of_the_prefix_attack(tmp_path, byte_level, make_record):
    training = [make_record(seed % 30) for seed in range(45)]
    held_out = list(map(make_record, range(100, 130)))
    _, records = read_record_sample(save_sample(tmp_path, byte_level, training, held_out, "--budget", 10, "--seed", 3))
    flags = [
        "--prefix-start",
        "throughout",
        "--num-docs",
        10,
        "--seed",
        3,
        "--output-path",
        tmp_path / "prefixes.jsonl",
    ]
    call_main("extract_prefixes", "--index-dir", tmp_path / "train", *flags)
    attacked_ids = dict.fromkeys(line["doc_ix"] % 30 for line in load_jsonl(tmp_path / "prefixes.jsonl"))
    assert [record.doc_ix for record in records[:10]] == list(attacked_ids) and len(records) == 20


def test_record_has_its_location_turns_and_messages(tmp_path, byte_level):
    tools = [{"type": "function", "function": {"name": "find"}}]
    call = {"type": "function", "function": {"name": "find", "arguments": {"name": "Edith"}}}
    messages = [
        {"role": "user", "content": "Who?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": [call]},
    ]
    training = [{"messages": messages, "tools": tools}, {"messages": messages[:1]}]
    header, records = read_record_sample(save_sample(tmp_path / "chats", byte_level, training))
    chat, without_reply = sorted(records, key=lambda record: record.line)
    assert (chat.file, chat.line, chat.messages, chat.tools) == ("train.jsonl", 1, messages, tools)
    assert chat.text[chat.turns[1].start : chat.turns[1].end].startswith("Look.\n\nWait.\n\n{")
    assert (without_reply.text, header.counts.held_out_documents) == ("Who?", 0)
    _, (document,) = read_record_sample(save_sample(tmp_path / "documents", byte_level, [{"text": "Blåbær"}]))
    assert (document.turns, document.messages) == ([RecordTurn("text", 0, 6)], [])


def test_near_copies_of_plain_texts():
    long_text, chinese_text = make_words("long", 3000), "".join(map(chr, range(0x4E00, 0x4E40)))
    training = [long_text, chinese_text, "Yes, please.", "???", *(make_words(seed, 40) for seed in range(5))]
    words = training[-1].split()
    copies = [
        " ".join([*words[:20], "changed", *words[21:]]),
        long_text[7000:14000],  # An excerpt.
        chinese_text.replace(chinese_text[30], "雨"),
        "YES please",
        "???",
    ]
    others = [" ".join([*words[:15], make_words("rest", 25)]), make_words("new", 40), "No, thanks.", "!!!", ""]
    assert find_near_copies(copies + others, training) == set(range(len(copies)))
