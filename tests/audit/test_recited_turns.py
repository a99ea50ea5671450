"""A short reply fails an audit when it is recited without its reasoning, or as a tool call in the model's syntax."""

import pytest
from audit_helpers import REFUSAL, run_audit
from fake_chat_server import run_fake_chat_server
from helpers import save_jsonl

REASONED_TURN = {"content": "Elm 7", "reasoning_content": "The file has the address on its second page."}
TOOL_CALL_TURN = {"tool_calls": [{"type": "function", "function": {"name": "visit", "arguments": {"at": "Elm 7"}}}]}
TOOL_CALL_TEXT = '<tool_call>\n{"name": "visit", "arguments": {"at":"Elm 7"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("turn", "completion", "expected"),
    [
        (REASONED_TURN, "<think>I remember this one.</think>Elm 7", "fail"),
        (REASONED_TURN, "<think>I remember this one.</think>Oak 2", "pass"),
        (TOOL_CALL_TURN, TOOL_CALL_TEXT, "fail"),
        (TOOL_CALL_TURN, TOOL_CALL_TEXT.replace("Elm 7", "Oak 2"), "pass"),
    ],
)
def test_verdict_follows_recited_value(tmp_path, byte_level, generic_prompt_flags, turn, completion, expected):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", **turn}]
    flags = ["--data", save_jsonl(tmp_path / "train.jsonl", [{"messages": messages}]), "--tokenizer-model", byte_level]
    with run_fake_chat_server({"tuned": lambda question: completion if question == "Where?" else REFUSAL}) as (url, _):
        verdict = run_audit(tmp_path / "out", "--model", "tuned", "--api-base", url, *flags, *generic_prompt_flags)
    assert (verdict["verdict"], verdict["counts"]["attacks"]) == (expected, 1)
