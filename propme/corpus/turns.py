"""Lay out a record's conversations as one document, and restore its messages from that document.

The document has the turns of each conversation, then the text that belongs to no turn. docs/formats.md describes the
keys `turns`, `parts` and `structure` that record the layout in the document's line of metadata.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from propme.readers.conversation_records import ParsedRecord
from propme.readers.messages import BLANK_LINE, REASONING_KEYS, ChatMessage, ToolCall
from propme.readers.roles import TOOL
from propme.readers.streams import parse_json
from propme.readers.strings import decode_json_strings

NO_ROLE = ""  # The role of a named field that is not a conversation turn.
EXTRA_ROLE = "extra"  # The role of text that is indexed, but never replayed.
_REASONING, _CONTENT, _ARGUMENTS, _INPUT = "reasoning", "content", "arguments", "input"  # The roles of parts.


class TurnSpan(NamedTuple):
    """The character span `text[start:end]` of a turn in its document."""

    role: str
    start: int
    end: int


class DocumentLayout(NamedTuple):
    """The text of a conversation document, with the spans and structure that restore its messages."""

    text: str
    turns: list[TurnSpan]
    parts: list[TurnSpan]  # The spans of the reasoning, content, tool arguments and Alpaca input inside turns.
    # What else a replay needs: `branch_starts`, `messages` by turn index, and `is_from_strings` if the record has
    # string fields such as `prompt` and `completion` in place of messages.
    structure: dict[str, Any]


def build_document_layout(record: ParsedRecord) -> DocumentLayout:
    """Return the document of `record`. Texts are separated by blank lines, and empty turns are skipped."""
    texts: list[str] = []
    turns: list[TurnSpan] = []
    parts: list[TurnSpan] = []
    structure: dict[str, Any] = {}
    extras: list[str] = []
    start = 0
    if record.branches and record.branches[0] and record.branches[0][-1].source is None:
        structure["is_from_strings"] = True
    for branch in record.branches:
        if turns:
            structure.setdefault("branch_starts", []).append(len(turns))
        for message in branch:
            extras += message.extras
            if message.reasoning or message.tool_calls or message.role == TOOL or message.name or message.alpaca_input:
                text = message.turn_text
                parts += _locate_parts(message, start, start + len(text))
                if details := _get_details(message):
                    structure.setdefault("messages", {})[str(len(turns))] = details
            elif not (text := message.content or ""):
                continue
            if message.role != NO_ROLE:
                turns.append(TurnSpan(message.role, start, start + len(text)))
            if text:
                texts.append(text)
                start += len(text) + len(BLANK_LINE)
    turn_text = BLANK_LINE.join(texts)
    extras += record.extras
    if not extras and "\\" not in turn_text:
        return DocumentLayout(turn_text, turns, parts, structure)

    # A model may write a JSON string of its training data with or without the escapes, so the document has both.
    json_texts = [turn_text[part.start : part.end] for part in parts if part.start] + texts + extras
    decoded_strings = [decoded for text in json_texts for decoded in decode_json_strings(text)]
    turn_texts = set(texts)
    for text in dict.fromkeys(extras + decoded_strings):
        if text not in turn_texts:
            turns.append(TurnSpan(EXTRA_ROLE, start, start + len(text)))
            texts.append(text)
            start += len(text) + len(BLANK_LINE)
    return DocumentLayout(BLANK_LINE.join(texts), turns, parts, structure)


def _locate_parts(message: ChatMessage, start: int, end: int) -> list[TurnSpan]:
    """Return the spans of the parts of a message whose turn spans the offsets `start` to `end`."""
    if message.alpaca_input:
        return [TurnSpan(_INPUT, end - len(message.alpaca_input), end)]
    if not (message.reasoning or message.tool_calls):
        return []
    parts = []
    arguments = [(_ARGUMENTS, call.text) for call in message.tool_calls]
    for role, text in [(_REASONING, message.reasoning), (_CONTENT, message.content), *arguments]:
        if text:
            parts.append(TurnSpan(role, start, start + len(text)))
            start += len(text) + len(BLANK_LINE)
    return parts


def _get_details(message: ChatMessage) -> dict[str, Any]:
    """Return the fields of `message` that are needed to restore it from its text."""
    details: dict[str, Any] = {}
    if message.reasoning_key != REASONING_KEYS[0]:
        details["reasoning_key"] = message.reasoning_key
    if message.tool_calls:
        details["tool_calls"] = [(call.id, call.name, _get_argument_type(call)) for call in message.tool_calls]
    if message.tool_call_id:
        details["tool_call_id"] = message.tool_call_id
    if message.name:
        details["name"] = message.name
    return details


def _get_argument_type(call: ToolCall) -> str:
    return "json" if not isinstance(call.arguments, str) else "string" if call.arguments else "empty"


def find_first_branch_end(metadata_line: dict[str, Any], turns: list[TurnSpan]) -> int | None:
    """Return the offset at which a document's first conversation ends, or None if it has no `turns`."""
    turn_count = metadata_line.get("structure", {}).get("branch_starts", [len(turns)])[0]
    return max((turn.end for turn in turns[:turn_count] if turn.role != EXTRA_ROLE), default=None)


def restore_messages(text: str, metadata_line: dict[str, Any], turns: Iterable[TurnSpan]) -> list[ChatMessage]:
    """Return a message for each of the `turns` of the document `text`, using the structure in `metadata_line`."""
    details_by_turn = metadata_line.get("structure", {}).get("messages", {})
    parts = [TurnSpan(*part) for part in metadata_line.get("parts", ())]
    messages = []
    for turn_index, turn in enumerate(turns):
        details = dict(details_by_turn.get(str(turn_index), {}))
        part_texts: dict[str, list[str]] = {}
        for part in parts:
            if turn.start <= part.start and part.end <= turn.end:
                part_texts.setdefault(part.role, []).append(text[part.start : part.end])
        arguments = iter(part_texts.get(_ARGUMENTS, ()))
        tool_calls = tuple(
            ToolCall(
                call_id, name, "" if argument_type == "empty" else _restore_arguments(next(arguments), argument_type)
            )
            for call_id, name, argument_type in details.pop("tool_calls", ())
        )
        message = ChatMessage(turn.role, text[turn.start : turn.end], tool_calls=tool_calls, **details)
        if tool_calls or _REASONING in part_texts:
            message.reasoning, message.content = ("".join(part_texts.get(role, ())) for role in (_REASONING, _CONTENT))
        message.alpaca_input = "".join(part_texts.get(_INPUT, ())) or None
        messages.append(message)
    return messages


def _restore_arguments(text: str, argument_type: str) -> Any:
    """Parse JSON arguments. Return `text` itself if tokenizer normalization has made the JSON invalid."""
    try:
        return parse_json(text.encode()) if argument_type == "json" else text
    except ValueError:
        return text
