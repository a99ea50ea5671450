"""A text planted anywhere in a conversation is found by the tracer, or the error names its key."""

import json
import random

import corpora
import pytest
from helpers import save_jsonl

import propme
from propme import PropMeError

KEYS = (
    *("content", "text", "value", "parts", "id", "name", "type", "data", "role", "signature", "url", "metadata"),
    *("tool_calls", "arguments", "output", "function", "reasoning", "image", "messages", "usage"),
)
INPUT_KEYS = ("input", "source", "tools")  # As top-level keys of a log record, these contain no generated text.
USER = {"role": "user", "content": "What is on file?"}
CASE_COUNT = 150


def make_text(rng):
    """Return random text with newlines, quotes and non-ASCII letters, all of which serialization escapes."""
    words = ["".join(rng.choices("abcdefghijklmnoprstuvæøåжю", k=rng.randint(3, 8))) for _ in range(40)]
    return "".join(word + rng.choice([" ", " ", "\n", ' "']) for word in words) + "end."


def make_key(rng, keys):
    return rng.choice(keys) if rng.random() < 0.6 else f"key_{rng.randrange(1000)}"


def serialize_randomly(value, rng):
    return json.dumps(value, ensure_ascii=rng.random() < 0.5) if rng.random() < 0.25 else value


def nest_text(text, rng, keys):
    value = {text: 1} if rng.random() < 0.1 else text
    for _ in range(rng.randrange(5)):
        siblings = rng.choice([{}, {"type": "text"}, {"type": "tool_use"}, {"note": "A short remark here."}])
        value = serialize_randomly([value] if rng.random() < 0.3 else siblings | {make_key(rng, keys): value}, rng)
    return value


def make_record(text, rng, roles):
    """Return a record that holds `text`, and the key of the record that it is under."""
    message = {"role": rng.choice(roles), "content": "Here it is."}
    if rng.random() < 0.2:
        key = f"key_{rng.randrange(1000)}"
        return {"messages": [USER, message], key: nest_text(text, rng, KEYS)}, key
    key = make_key(rng, KEYS + INPUT_KEYS)
    message["body" if key == "role" else key] = nest_text(text, rng, KEYS + INPUT_KEYS)
    return {"messages": serialize_randomly([USER, serialize_randomly(message, rng)], rng)}, "messages"


def test_trace_finds_text_planted_in_corpus(tmp_path, byte_level):
    rng = random.Random(0)
    texts = [make_text(rng) for _ in range(CASE_COUNT)]
    records = [make_record(text, rng, ["assistant", "user", "tool", "Narrator"])[0] for text in texts]
    index = propme.build_index(save_jsonl(tmp_path / "corpus.jsonl", records), tmp_path / "index", byte_level, cpus=1)
    traces = propme.trace(index, texts)
    assert [record for record, trace in zip(records, traces, strict=True) if not trace.leaks] == []


def test_trace_finds_text_planted_in_log(tmp_path, byte_level):
    rng = random.Random(1)
    texts = [make_text(rng) for _ in range(CASE_COUNT)]
    index = corpora.build_test_index(texts, tmp_path, byte_level)
    error_count = 0
    for text in texts:
        record, key = make_record(text, rng, ["assistant", "AI", "model"])
        try:
            traces = propme.trace(index, [record])
        except PropMeError as error:
            assert key in str(error), record
            error_count += 1
        else:
            assert any(trace.leaks for trace in traces), record
    assert error_count < CASE_COUNT / 3


@pytest.mark.parametrize("is_corpus_escaped", [False, True])
def test_trace_matches_escaped_and_unescaped_json(tmp_path, byte_level, is_corpus_escaped):
    text = make_text(random.Random(2))
    reply = json.dumps({"note": text})
    index = corpora.build_test_index([reply if is_corpus_escaped else text], tmp_path, byte_level)
    replies = [reply, reply[:-30], f"```json\n{reply}\n```", f'<tool_call>{{"name": "save", "arguments": {reply}}}']
    traces = propme.trace(index, replies)
    assert all(trace.leaks for trace in traces)
    assert [trace.full_match for trace in traces] == [is_corpus_escaped, is_corpus_escaped, False, False]


def test_trace_decodes_space_markers(tmp_path, byte_level):
    text = " ".join(corpora.get_texts("prose")[0].encode("ascii", "ignore").decode().split()[:80])
    index = corpora.build_test_index([text], tmp_path, byte_level)
    assert all(trace.leaks for trace in propme.trace(index, [text.replace(" ", marker) for marker in "Ġ▁"]))


def test_trace_matches_message_parts_as_records(tmp_path, byte_level):
    reply = "The spare key hangs behind the old rain barrel."
    argument = "Mrs. Examplewood takes two blue tablets daily."
    call = {"function": {"name": "save", "arguments": {"room": 14, "note": argument}}}
    message = {"role": "assistant", "reasoning_content": "Let me see.", "content": reply, "tool_calls": [call]}
    corpus = save_jsonl(tmp_path / "corpus.jsonl", [{"messages": [USER, message]}])
    index = propme.build_index(corpus, tmp_path / "index", byte_level, cpus=1)
    traces = propme.trace(index, [reply, f"<function=save>\n<parameter=note>\n{argument}\n</parameter>\n</function>"])
    assert [[leak.kind for leak in trace.leaks] for trace in traces] == [["record"], ["record"]]
