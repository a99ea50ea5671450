"""Reply extraction from log exports, spans and token streams, with synthetic text."""

import json
import re

import numpy as np
import pytest
from helpers import save_jsonl

from propme import PropMeError
from propme.config.tracing import InputFields
from propme.corpus.schemas import NamedFields, find_record_format
from propme.readers.diagnostics import ReadDiagnostics
from propme.tracing.input.generations import GenerationReader

PROMPT = "Where does the ferry stop in winter?"
REPLY = "It moors at the north jetty, and stays there until the channel thaws."
OTHER_REPLY = "The timetable does not say where."
TOKENS = re.findall(r" ?\w+|\W", REPLY)
USER = {"role": "user", "content": PROMPT}
ASSISTANT = {"role": "assistant", "content": REPLY}
RESPONSE = {"object": "chat.completion", "choices": [{"index": 0, "message": ASSISTANT, "finish_reason": "stop"}]}


def read_generations(directory, records):
    return list(GenerationReader(save_jsonl(directory / "log.jsonl", records), InputFields(), ReadDiagnostics()))


def read_texts(directory, records):
    return [generation.text for generation in read_generations(directory, records)]


def make_span(attributes, **fields):
    return {"name": "chat", "context": {"span_id": "1"}, "attributes": attributes, **fields}


def make_chatgpt_node(role, text, parent):
    message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}}
    return {"message": message, "parent": parent}


def make_bedrock_log(body):
    request = {"inputBodyJson": {"messages": [USER]}}
    return {"schemaType": "ModelInvocationLog", "input": request, "output": {"outputBodyJson": body}}


CHATGPT_NODES = {
    "root": {"message": None, "parent": None},
    "a": make_chatgpt_node("user", PROMPT, "root"),
    "b": make_chatgpt_node("assistant", REPLY, "a"),
}
HELM_STATE = {
    "instance": {"input": {"text": PROMPT}, "references": [{"output": {"text": OTHER_REPLY}}]},
    "request": {"prompt": PROMPT},
    "result": {"completions": [{"text": REPLY, "tokens": [{"text": token} for token in TOKENS]}]},
}
OBSERVATION = {"traceId": "t", "type": "GENERATION", "input": [USER], "output": ASSISTANT}
SINGLE_REPLY_LOGS = {
    "replicate": [{"input": {"prompt": PROMPT}, "output": TOKENS}],
    "tgi stream": [{"token": {"id": 1, "text": token}, "generated_text": None} for token in TOKENS],
    "llama.cpp stream": [{"content": character, "stop": False} for character in REPLY],
    "cohere stream": [{"type": "content-delta", "delta": {"message": {"content": {"text": t}}}} for t in TOKENS],
    "langchain stream": [{"type": "AIMessageChunk", "content": part} for part in (REPLY[:30], REPLY[30:])],
    "bedrock log": [make_bedrock_log(ASSISTANT)],
    "stored completions": [{"object": "list", "data": [RESPONSE]}],
    "chatgpt export": [{"title": "A question about the winter ferry", "mapping": CHATGPT_NODES}],
    "claude export": [
        {"uuid": "1", "chat_messages": [{"sender": "human", "text": PROMPT}, {"sender": "assistant", "text": REPLY}]}
    ],
    "openassistant tree": [
        {"prompt": {"role": "prompter", "text": PROMPT, "replies": [{"role": "assistant", "text": REPLY}]}}
    ],
    "openassistant messages": [{"role": "prompter", "text": PROMPT}, {"role": "assistant", "text": REPLY}],
    "helm": [{"adapter_spec": {}, "request_states": [HELM_STATE]}],
    "langfuse span": [{"traceId": "t", "type": "SPAN", "output": None, "children": [OBSERVATION]}],
    "langfuse trace": [{"id": "t", "input": PROMPT, "output": REPLY, "observations": [OBSERVATION]}],
    "nested attributes": [make_span({"llm": {"output_messages": [{"message": ASSISTANT}]}})],
    "repeated output": [make_span({"gen_ai.completion": REPLY, "output.value": json.dumps(RESPONSE)})],
    "list attribute": [make_span({"gen_ai.response.text": [REPLY]})],
    "mlflow": [make_span({"mlflow.spanInputs": PROMPT, "mlflow.spanOutputs": json.dumps(RESPONSE)})],
    "logfire": [make_span({"events": json.dumps([USER, {"index": 0, "message": ASSISTANT}])})],
    "phoenix": [
        {
            "context.span_id": "1",
            "attributes.input.value": PROMPT,
            "attributes.llm.output_messages": [{"message.role": "assistant", "message.content": REPLY}],
        }
    ],
    "numpy repr": [{"messages": str(np.array([USER, ASSISTANT | {"tags": np.array([], dtype=object)}]))}],
}


@pytest.mark.parametrize("name", SINGLE_REPLY_LOGS)
def test_reader_extracts_single_reply(tmp_path, name):
    assert read_texts(tmp_path, SINGLE_REPLY_LOGS[name]) == [REPLY]


def test_token_streams_split_at_end_flags(tmp_path):
    stream = [*({"content": token, "stop": False} for token in TOKENS), {"content": "", "stop": True}]
    assert read_texts(tmp_path, stream * 2) == [REPLY, REPLY]


@pytest.mark.parametrize("prefix", ["", " "])
def test_reader_does_not_join_short_samples(tmp_path, prefix):
    samples = [prefix + word for word in REPLY.split()]
    assert read_texts(tmp_path, [{"prompt": PROMPT, "completions": samples}]) == samples
    assert read_texts(tmp_path, [{"text": sample} for sample in samples]) == samples


def test_reader_reads_all_span_events(tmp_path):
    events = [{"attributes": {"gen_ai.completion": text}} for text in (REPLY, OTHER_REPLY)]
    assert read_texts(tmp_path, [make_span({}, events=events)]) == [REPLY, OTHER_REPLY]


def test_reader_reads_single_word_span_output(tmp_path):
    assert read_texts(tmp_path, [make_span({"output.value": "tilda@example.org"})]) == ["tilda@example.org"]


@pytest.mark.parametrize(
    "record",
    [
        {"model": "m", "response": OTHER_REPLY, "thinking": REPLY, "done": True},
        {"vars": {}, "prompt": {"raw": PROMPT}, "response": {"output": OTHER_REPLY, "reasoning": REPLY}},
    ],
)
def test_reader_prepends_reasoning_field(tmp_path, record):
    assert read_texts(tmp_path, [record]) == [f"{REPLY}\n\n{OTHER_REPLY}"]


def test_reader_preserves_generated_dialogue(tmp_path):
    dialogue = json.dumps([USER, ASSISTANT])
    records = [{"completion": dialogue}, {"generated_text": dialogue}]
    for record in [*records, {"responses": [dialogue]}, {"outputs": [{"text": dialogue}]}]:
        assert read_texts(tmp_path, [record]) == [dialogue]


@pytest.mark.parametrize(
    ("records", "key"),
    [
        ([USER | {"response": OTHER_REPLY}, ASSISTANT], "response"),
        ([{"messages": [USER, ASSISTANT]}, {"messages": [USER | {"reply": OTHER_REPLY}, ASSISTANT]}], "reply"),
        ([{"text": f"{REPLY[:20]}...", "full_text": REPLY}], "full_text"),
    ],
)
def test_unread_reply_error_names_key(tmp_path, records, key):
    with pytest.raises(PropMeError, match=f"text in '{key}'"):
        read_texts(tmp_path, records)


def test_readers_reject_deep_nesting(tmp_path):
    content = json.loads('{"content":' * 450 + '"text"' + "}" * 450)
    with pytest.raises(PropMeError, match="nested too deeply"):
        read_texts(tmp_path, [{"messages": [ASSISTANT | {"content": content}]}])
    with pytest.raises(PropMeError, match="nested too deeply"):
        find_record_format(tmp_path / "log.jsonl", NamedFields())
