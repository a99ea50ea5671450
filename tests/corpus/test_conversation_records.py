"""Training records in the schemas of real tools: what is indexed, and what a prefix file replays."""

import json

import pytest
from generation_helpers import call_main
from helpers import load_jsonl, save_jsonl

import propme
from propme import PropMeError
from propme.config.indexing import BuildOptions
from propme.corpus import schemas
from propme.corpus.chunks import plan_chunks
from propme.corpus.discovery import detect_formats, find_files
from propme.corpus.documents import read_documents
from propme.prompts.reader import PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics
from propme.scan.corpus import Corpus

SYSTEM, QUESTION, RESULT, ANSWER = "Be brief.", "Who is in room 14?", '{"guest": "Tilda"}', "Tilda is."
ARGUMENTS, PARAMETERS = {"room": 14}, {"type": "object"}
CALL = json.dumps(ARGUMENTS)
FUNCTION = {"name": "find", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
PASSAGE = "The tenants met on Thursday to discuss the leaking roof above the east stairwell. " * 3
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}

# The same conversation with one tool call, in each schema.
RECORDS = {
    "OpenAI": {
        "tools": TOOLS,
        "messages": [
            {"role": "system", "content": SYSTEM},
            USER,
            {
                "role": "assistant",
                "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "content": RESULT},
            ASSISTANT,
        ],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": SYSTEM}],
        "tools": [{"name": "find", "input_schema": PARAMETERS}],
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "find", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": RESULT}]},
            ASSISTANT,
        ],
    },
    "Bedrock Converse": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": PARAMETERS}}}]},
        "messages": [
            {
                "role": "user",
                "content": [{"text": QUESTION}, {"image": {"format": "png", "source": {"bytes": "iVBORw0K"}}}],
            },
            {"role": "assistant", "content": [{"toolUse": {"toolUseId": "t1", "name": "find", "input": ARGUMENTS}}]},
            {
                "role": "user",
                "content": [{"toolResult": {"toolUseId": "t1", "content": [{"json": json.loads(RESULT)}]}}],
            },
            {"role": "assistant", "content": [{"text": ANSWER}]},
        ],
    },
    "Gemini tuning": {
        "systemInstruction": {"role": "user", "parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {
                "role": "user",
                "parts": [{"text": QUESTION}, {"inlineData": {"mimeType": "image/png", "data": "iVBORw0K"}}],
            },
            {"role": "model", "parts": [{"functionCall": {"name": "find", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": json.loads(RESULT)}}]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
    },
    "LLaMA-Factory": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": QUESTION},
            {"from": "function_call", "value": json.dumps({"name": "find", "arguments": ARGUMENTS})},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": ANSWER},
        ],
    },
}


@pytest.fixture(params=["index", "scan"])
def extract_prefixes(request, tmp_path, byte_level):
    def extract_prompts(records):
        corpus = save_jsonl(tmp_path / "corpus.jsonl", records)
        source = ["--corpus", corpus, "--tokenizer-model", byte_level]
        if request.param == "index":
            source = ["--index-dir", propme.build_index(corpus, tmp_path / "index", byte_level, cpus=1).directories[0]]
        call_main(
            "extract_prefixes", *source, "--prefix-start", "throughout", "--output-path", tmp_path / "prefixes.jsonl"
        )
        assert request.param == "scan" or all(line["copies"] for line in load_jsonl(tmp_path / "prefixes.jsonl"))
        return read_prompts(PromptFile(tmp_path / "prefixes.jsonl"), ReadDiagnostics())

    return extract_prompts


def read_turns(path, *text_fields):
    named_fields = schemas.NamedFields(text_fields)
    chunks = plan_chunks(detect_formats(find_files([path], named_fields=named_fields).files, named_fields, None))
    documents = [document for chunk in chunks for document in read_documents(chunk, ReadDiagnostics())]
    return [
        [(role, text[start:end]) for role, start, end in metadata_line.get("turns", ())] or text
        for text, metadata_line in documents
    ]


def test_tool_conversation_is_replayed(extract_prefixes):
    prompts = extract_prefixes([record | {"id": name} for name, record in RECORDS.items()])
    for name in RECORDS:
        call_prompt, answer_prompt = (prompt for prompt in prompts if prompt.record.fields["id"] == name)
        assert (call_prompt.continuation.text, answer_prompt.continuation.text) == (CALL, ANSWER), name
        assert answer_prompt.tools == TOOLS, name
        turns = [(message["role"], message["content"]) for message in answer_prompt.messages]
        assert turns == [("system", SYSTEM), ("user", QUESTION), ("assistant", ""), ("tool", RESULT)], name
        assert answer_prompt.messages[2]["tool_calls"][0]["function"] == {"name": "find", "arguments": ARGUMENTS}, name


def test_alternative_replies_have_separate_contexts(extract_prefixes):
    alpaca = {
        "system": "S",
        "instruction": "I",
        "input": "N",
        "output": "O",
        "history": [["H1", "H2"]],
        "note": PASSAGE,
    }
    preference = {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": "C",
        "rejected": {"from": "gpt", "value": "R"},
    }
    prompts = extract_prefixes([alpaca, preference])
    replays = {p.continuation.text: ([m["content"] for m in p.messages], p.alpaca_input) for p in prompts}
    assert replays == {
        "H2": (["S", "H1"], None),
        "O": (["S", "H1", "H2", "I\n\nN"], "N"),
        "C": (["Q"], None),
        "R": (["Q"], None),
    }


def test_reasoning_is_replayed(extract_prefixes):
    thinking = {"role": "assistant", "content": "One.", "thinking": "First this.\n\nThen that."}
    record = {"messages": [USER, thinking, USER, ASSISTANT], "chat_template_kwargs": {"enable_thinking": True}}
    first, second = extract_prefixes([record])
    assert (first.reasoning, first.continuation.text) == (thinking["thinking"], f"{thinking['thinking']}\n\nOne.")
    assert (second.reasoning, second.messages[1]) == ("", thinking)
    assert first.template_arguments == {"enable_thinking": True}


def test_late_fields_and_schemas_are_read(tmp_path):
    late_records = [
        {"messages": [USER, ASSISTANT | {"language": "English"}], "system": SYSTEM, "phone": 4555010199},
        {"messages": [USER], "retry": json.dumps({"log": [USER, ASSISTANT]})},
        {"Prompt": QUESTION, "Completion": ANSWER, "reasoning": PASSAGE},
        {"text": "A title", "messages": [USER, ASSISTANT]},
        {"text": PASSAGE, "title": "Only metadata here"},
    ]
    exchange = [("user", QUESTION), ("assistant", ANSWER)]
    assert read_turns(save_jsonl(tmp_path / "a.jsonl", [{"messages": [USER]}] * 250 + late_records))[250:] == [
        [("system", SYSTEM), *exchange, ("extra", "phone: 4555010199")],
        [("user", QUESTION), *exchange],
        [*exchange, ("extra", PASSAGE)],
        [*exchange, ("extra", "text: A title")],
        PASSAGE,
    ]


def test_scalar_fields_are_not_conversations(tmp_path):
    dialogue = json.dumps([USER, ASSISTANT])
    record = {"prompt": QUESTION, "completion": dialogue, "turns": 2, "history": PASSAGE}
    turns = [("user", QUESTION), ("assistant", dialogue), ("extra", PASSAGE)]
    assert read_turns(save_jsonl(tmp_path / "a.jsonl", [record])) == [turns]


def test_json_columns_are_decoded(tmp_path):
    import datasets

    messages = [USER, {"role": "assistant", "content": [{"type": "text", "text": "Blå\nbær"}]}]
    for feature in (datasets.Json(), {"role": datasets.Value("string"), "content": datasets.Json()}):
        features = datasets.Features({"messages": datasets.List(feature)})
        datasets.Dataset.from_list([{"messages": messages}], features).to_parquet(tmp_path / "a.parquet")
        assert read_turns(tmp_path / "a.parquet") == [[("user", QUESTION), ("assistant", "Blå\nbær")]]


def test_named_fields_keep_roles(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [RECORDS["Gemini tuning"] | {"log": json.dumps([USER, ASSISTANT])}])
    for name in ("log", "contents[].parts[].text"):
        assert read_turns(path, name) == [[("user", QUESTION), ("assistant", ANSWER)]]


def test_short_text_with_longer_field_is_bad_record(tmp_path, byte_level):
    path = save_jsonl(tmp_path / "a.jsonl", [{"text": PASSAGE}, {"text": "Minutes", "body": PASSAGE}])
    with pytest.raises(PropMeError, match=r"line 2: .*'body'.* --text-field"):
        read_turns(path)
    assert read_turns(path, "text") == [PASSAGE, "Minutes"]
    with pytest.raises(PropMeError, match="pass --corpus-text-field body"):
        Corpus([save_jsonl(path, [{"body": PASSAGE}])], byte_level, BuildOptions())


def test_reader_version_invalidates_only_conversations(tmp_path, byte_level, monkeypatch):
    def build_index(name):
        return propme.build_index(tmp_path / f"{name}.jsonl", tmp_path / name, byte_level, cpus=1)

    for name, record in (("plain", {"text": PASSAGE}), ("chat", {"messages": [USER, ASSISTANT]})):
        save_jsonl(tmp_path / f"{name}.jsonl", [record])
        build_index(name)
    monkeypatch.setattr(schemas, "CONVERSATION_READER_VERSION", schemas.CONVERSATION_READER_VERSION + 1)
    assert build_index("plain").documents == 1
    with pytest.raises(PropMeError, match="--overwrite"):
        build_index("chat")
