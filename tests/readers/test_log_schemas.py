"""Logs in the schemas of real APIs and tools, with synthetic text."""

import json

import numpy as np
import pytest
from helpers import save_jsonl

from propme import PropMeError
from propme.config.tracing import InputFields
from propme.readers.diagnostics import ReadDiagnostics
from propme.tracing.input.generations import GenerationReader
from propme.tracing.input.sources import read_generations

PROMPT = "Where does the ferry stop in winter?"
REASONING = "The user asks about the winter route."
HEAD, TAIL = "It moors at the north je", "tty until the channel thaws."
REPLY = HEAD + TAIL
ARGUMENTS = {"name": "Tilda Examplewood", "id": 4711, "data": "two blue tablets"}
CALL = json.dumps(ARGUMENTS)
USER = {"role": "user", "content": PROMPT}
ASSISTANT = {"role": "assistant", "content": REPLY}
FULL_TEXT = f"{REASONING}\n\n{REPLY}\n\n{CALL}"


def read_log(directory, records, **fields):
    path = save_jsonl(directory / "log.jsonl", records)
    return list(GenerationReader(path, InputFields(**fields), ReadDiagnostics()))


def make_chunk(delta, finish_reason=None, stream_id="a", index=0):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return {"id": stream_id, "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def make_otlp(attributes):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    spans = [{"spanId": "1", "name": "GET /", "attributes": []}, {"spanId": "2", "name": "chat m", "attributes": pairs}]
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "s"}, "spans": spans}]}]}


ANTHROPIC = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": [
        {"type": "thinking", "thinking": REASONING, "signature": "EqQBCgIYAh"},
        {"type": "text", "text": REPLY},
        {"type": "tool_use", "id": "toolu_1", "name": "save_note_2", "input": ARGUMENTS},
    ],
    "stop_reason": "tool_use",
    "stop_sequence": None,
    "usage": {"input_tokens": 9, "output_tokens": 30},
}
BEDROCK_BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": REASONING, "signature": "EqQBCgIYAh"}}},
    {"text": REPLY},
    {"toolUse": {"toolUseId": "tooluse_1", "name": "save", "input": ARGUMENTS}},
]
BEDROCK = {"output": {"message": {"role": "assistant", "content": BEDROCK_BLOCKS}}, "stopReason": "tool_use"}
GEMINI_PARTS = [
    {"text": REASONING, "thought": True},
    {"text": REPLY},
    {"functionCall": {"name": "save", "args": ARGUMENTS}, "thoughtSignature": "CiQB0e2K"},
]
GEMINI = {
    "candidates": [{"content": {"role": "model", "parts": GEMINI_PARTS}, "finishReason": "STOP", "avgLogprobs": -0.2}],
    "modelVersion": "m-001",
    "responseId": "r1",
}
RESPONSES = {
    "id": "resp_1",
    "object": "response",
    "status": "completed",
    "instructions": "You answer questions about the island ferry.",
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "output": [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": REASONING}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": REPLY, "annotations": []}],
        },
        {"type": "function_call", "call_id": "c1", "name": "save", "arguments": CALL, "status": "completed"},
    ],
}
LANGCHAIN = {
    "content": REPLY,
    "additional_kwargs": {
        "reasoning_content": REASONING,
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "save", "arguments": CALL}}],
    },
    "response_metadata": {"model_name": "m-001", "finish_reason": "tool_calls", "token_usage": {"total_tokens": 40}},
    "type": "ai",
    "tool_calls": [{"name": "save", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}],
}
OTEL_PARTS = [
    {"type": "reasoning", "content": REASONING},
    {"type": "text", "content": REPLY},
    {"type": "tool_call", "id": "c1", "name": "save", "arguments": ARGUMENTS},
]
OTEL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": PROMPT}]}]),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": OTEL_PARTS, "finish_reason": "stop"}]),
}
INSPECT_MESSAGE = {
    "id": "m2",
    "role": "assistant",
    "source": "generate",
    "model": "m-001",
    "content": [{"type": "reasoning", "reasoning": REASONING, "redacted": False}, {"type": "text", "text": REPLY}],
    "tool_calls": [{"id": "c1", "function": "save", "arguments": ARGUMENTS, "type": "function"}],
}
INSPECT_OUTPUT = {"model": "m", "choices": [{"message": INSPECT_MESSAGE, "stop_reason": "tool_calls"}]}
INSPECT_SAMPLE = {
    "id": 1,
    "epoch": 1,
    "input": PROMPT,
    "target": "The reference says that it stops at the north jetty.",
    "messages": [USER | {"source": "input"}, INSPECT_MESSAGE],
    "output": INSPECT_OUTPUT,
    "events": [
        {
            "event": "model",
            "input": [USER],
            "output": json.loads(json.dumps(INSPECT_OUTPUT).replace(REPLY, "attachment://a1")),
        },
        {"event": "span_begin", "type": "scorers"},
        {"event": "model", "input": [], "output": {"choices": [{"message": ASSISTANT | {"content": "GRADE: C"}}]}},
    ],
    "attachments": {"a1": REPLY},
}
PROMPTFOO = {
    "prompt": {"raw": PROMPT, "label": "Answer this question for a help desk: {{question}}"},
    "vars": {"question": PROMPT},
    "response": {"output": REPLY},
    "gradingResult": {"reason": "The reply is courteous and makes no commitments."},
}
OPENAI_CHUNKS = [
    make_chunk({"role": "assistant", "reasoning_content": REASONING}),
    make_chunk({"content": HEAD}),
    make_chunk({"content": TAIL}),
    make_chunk({"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "save", "arguments": CALL[:9]}}]}),
    make_chunk({"tool_calls": [{"index": 0, "function": {"arguments": CALL[9:]}}]}),
    make_chunk({}, "tool_calls"),
    make_chunk({}) | {"choices": [], "usage": {"total_tokens": 40}},
]
# Each log has one reply, with the expected text and prompt.
LOGS = {
    "Anthropic": ([ANTHROPIC], FULL_TEXT, None),
    "Anthropic batch": ([{"custom_id": "a", "result": {"type": "succeeded", "message": ANTHROPIC}}], FULL_TEXT, None),
    "Anthropic stream": (
        [
            {"type": "message_start", "message": {"id": "msg_1", "role": "assistant", "content": []}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": REASONING}},
            *(
                {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": t}}
                for t in (HEAD, TAIL)
            ),
            {
                "type": "content_block_start",
                "index": 2,
                "content_block": {"type": "tool_use", "name": "s", "input": {}},
            },
            {"type": "content_block_delta", "index": 2, "delta": {"type": "input_json_delta", "partial_json": CALL}},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
            {"type": "message_stop"},
        ],
        FULL_TEXT,
        None,
    ),
    "Bedrock Converse": ([BEDROCK], FULL_TEXT, None),
    "Bedrock batch": (
        [{"recordId": "a", "modelInput": {"messages": [USER]}, "modelOutput": BEDROCK}],
        FULL_TEXT,
        PROMPT,
    ),
    "Bedrock stream": (
        [
            {"messageStart": {"role": "assistant"}},
            *({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text}}} for text in (HEAD, TAIL)),
            {"messageStop": {"stopReason": "end_turn"}},
            {"metadata": {"usage": {"totalTokens": 40}}},
        ],
        REPLY,
        None,
    ),
    "Gemini": ([GEMINI], FULL_TEXT, None),
    "Gemini batch": (
        [{"status": "", "request": {"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]}, "response": GEMINI}],
        FULL_TEXT,
        PROMPT,
    ),
    "Gemini batch with keys": ([{"key": "a", "response": GEMINI}], FULL_TEXT, None),
    "Gemini stream": (
        [
            {
                "responseId": "r",
                "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **finish_fields}],
            }
            for text, finish_fields in ((HEAD, {}), (TAIL, {"finishReason": "STOP"}))
        ],
        REPLY,
        None,
    ),
    "OpenAI Responses": ([RESPONSES], FULL_TEXT, None),
    "OpenAI Responses batch": ([{"custom_id": "a", "response": {"body": RESPONSES}}], FULL_TEXT, None),
    "OpenAI Responses stream": (
        [
            {"type": "response.created", "response": RESPONSES | {"output": [], "status": "in_progress"}},
            {"type": "response.output_text.delta", "output_index": 1, "delta": REPLY},
            {"type": "response.completed", "response": RESPONSES},
        ],
        FULL_TEXT,
        None,
    ),
    "OpenAI stream": (OPENAI_CHUNKS, FULL_TEXT, None),
    "OpenAI stream in one record": ([{"prompt": PROMPT, "response": OPENAI_CHUNKS}], FULL_TEXT, PROMPT),
    "Ollama stream": (
        [{"created_at": "2025-01-01T00:00:00Z", "response": text, "done": not text} for text in (HEAD, TAIL, "")],
        REPLY,
        None,
    ),
    "LangChain": ([{"messages": [{"type": "human", "content": PROMPT}, LANGCHAIN]}], FULL_TEXT, PROMPT),
    "LangChain messages_to_dict": (
        [{"messages": [{"type": "human", "data": {"content": PROMPT}}, {"type": "ai", "data": LANGCHAIN}]}],
        FULL_TEXT,
        PROMPT,
    ),
    "LangChain dumpd": (
        [{"output": {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "AIMessage"], "kwargs": LANGCHAIN}}],
        FULL_TEXT,
        None,
    ),
    "LangChain LLMResult": ([{"generations": [[{"text": REPLY, "message": LANGCHAIN}]]}], FULL_TEXT, None),
    "OpenTelemetry span": ([{"name": "chat m", "context": {"span_id": "1"}, "attributes": OTEL}], FULL_TEXT, PROMPT),
    "OpenTelemetry OTLP": ([make_otlp(OTEL)], FULL_TEXT, PROMPT),
    "OpenTelemetry indexed attributes": (
        [
            make_otlp(
                {
                    "gen_ai.prompt.0.role": "user",
                    "gen_ai.prompt.0.content": PROMPT,
                    "gen_ai.completion.0.content": REPLY,
                }
            )
        ],
        REPLY,
        PROMPT,
    ),
    "Langfuse": (
        [
            {"traceId": "t", "type": "RETRIEVER", "input": PROMPT, "output": "A passage that a search returned."},
            {"traceId": "t", "type": "GENERATION", "input": json.dumps([USER]), "output": json.dumps(ASSISTANT)},
        ],
        REPLY,
        PROMPT,
    ),
    "Inspect": ([{"version": 2, "eval": {"task": "t"}, "samples": [INSPECT_SAMPLE]}], FULL_TEXT, PROMPT),
    "promptfoo": ([{"evalId": "e", "results": {"results": [PROMPTFOO]}, "config": {}}], REPLY, PROMPT),
    "promptfoo with a parsed reply": ([PROMPTFOO | {"response": {"output": ARGUMENTS}}], CALL, PROMPT),
    "LLaMA-Factory predictions": (
        [{"prompt": PROMPT, "predict": REPLY, "label": "It stops at the jetty."}],
        REPLY,
        PROMPT,
    ),
    "one message a record": ([USER, ASSISTANT], REPLY, PROMPT),
    "roles under another key": (
        [{"dialogue": [{"Speaker": "Customer", "utterance": PROMPT}, {"Speaker": "AGENT", "utterance": REPLY}]}],
        REPLY,
        PROMPT,
    ),
    "Python's repr": ([{"messages": repr([USER, ASSISTANT])}], REPLY, PROMPT),
}


@pytest.mark.parametrize("name", LOGS)
def test_reader_parses_log_schema(tmp_path, name):
    records, text, prompt = LOGS[name]
    generations = read_log(tmp_path, records)
    assert [(g.text, g.prompt or None, g.filtered) for g in generations] == [(text, prompt, False)]


def test_reader_merges_interleaved_streams_and_choices(tmp_path):
    keys = [("a", 0), ("b", 0), ("a", 1)]
    chunks = [make_chunk({"content": f"{key}{n} "}, None, *key) for n in range(2) for key in keys]
    path = tmp_path / "capture.txt"
    path.write_text("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n")
    texts = [generation.text for generation in GenerationReader(path, InputFields(), ReadDiagnostics())]
    assert texts == [f"{key}0 {key}1 " for key in sorted(keys)]


@pytest.mark.parametrize(
    ("finish_reason", "is_filtered"),
    [("stop", False), ("length", False), (None, False), ("content_filter", True), ("a_new_reason", True)],
)
def test_unknown_finish_reason_keeps_text(tmp_path, finish_reason, is_filtered):
    for record in (
        {"choices": [{"message": ASSISTANT, "finish_reason": finish_reason}]},
        {"outputs": [{"text": REPLY, "finish_reason": finish_reason}]},
        {"completion": REPLY, "finish_reason": finish_reason},
        BEDROCK | {"output": {"message": ASSISTANT}, "stopReason": finish_reason},
    ):
        assert [(g.text, g.filtered) for g in read_log(tmp_path, [record])] == [(REPLY, is_filtered)]


def test_reader_marks_blocked_reply_as_filtered(tmp_path):
    generations = read_log(tmp_path, [GEMINI, {"candidates": [{"finishReason": "RECITATION"}]}])
    assert [(g.text, g.filtered) for g in generations] == [(FULL_TEXT, False), ("", True)]


def test_reader_handles_mixed_schemas(tmp_path):
    records = [{"completion": "a"}, {"messages": [USER, ASSISTANT]}, GEMINI, {"response": "b"}]
    assert [generation.text for generation in read_log(tmp_path, records)] == ["a", REPLY, FULL_TEXT, "b"]


@pytest.mark.parametrize(
    ("late_record", "message"),
    [
        ({"messages": [USER, {"role": "narrator", "content": REPLY}, ASSISTANT]}, "line 251: .*role 'narrator'"),
        ({"messages": [USER, {"said": REPLY}, ASSISTANT]}, "line 251: .*no role .*'said'"),
        ({"messages": [USER, ASSISTANT], "retry": {"draft": REASONING}}, "line 251: .*'retry.draft'"),
        ({"messages": [USER, ASSISTANT], "completion": "4711"}, "line 251: .*'completion'"),
    ],
)
def test_unread_text_is_bad_record(tmp_path, late_record, message):
    with pytest.raises(PropMeError, match=message):
        read_log(tmp_path, [{"messages": [USER, ASSISTANT]}] * 250 + [late_record])


@pytest.mark.parametrize(
    "columns",
    [
        {"id": 1, "choices": [{"label": "A"}, {"label": "B"}]},
        {"choices": ["A", "B"]},
        {"done": False},
        {"span_id": "1", "attributes": {}},
        {"meta": {}, "data": [{"n": 1}]},
    ],
)
def test_reader_tolerates_columns_of_other_schemas(tmp_path, columns):
    generations = read_log(tmp_path, [columns | {"completion": text} for text in (REPLY, REASONING)])
    assert [generation.text for generation in generations] == [REPLY, REASONING]


def test_reader_accepts_numpy_arrays_in_rows():
    message = {"role": "assistant", "tool_calls": np.array([{"name": "save", "args": ARGUMENTS}])}
    generations = read_generations([{"messages": np.array([USER, message])}], InputFields())
    assert [generation.text for generation in generations] == [CALL]


def test_reader_rejects_unread_text_in_named_field(tmp_path):
    with pytest.raises(PropMeError, match=r"'body\.draft'"):
        read_log(tmp_path, [{"body": GEMINI | {"draft": PROMPT}}], text_field="body")


def test_error_lists_reply_field_first(tmp_path):
    with pytest.raises(PropMeError, match=r"pass --text-field run\.output "):
        read_log(tmp_path, [{"prompt": PROMPT * 9, "note": REASONING * 9, "run": {"output": "Yes."}}])
