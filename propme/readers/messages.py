"""The canonical representation of chat messages."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from propme.readers.strings import normalize_key, serialize_json

BLANK_LINE = "\n\n"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # The keys that chat templates read.

CONTENT, REASONING, CALL, RESULT, WRAPPER = "content", "reasoning", "call", "result", "wrapper"
_KIND_NAMES = {
    CONTENT: ("content", "text", "value", "parts", "refusal", "message", "delta", "json"),
    REASONING: (*REASONING_KEYS, "thought", "thoughts", "reasoning_text", "reasoning_details", "thinking_blocks"),
    CALL: ("tool_calls", "tool_call", "tool_use", "function_call", "invalid_tool_calls", "server_tool_use"),
    RESULT: ("tool_result", "tool_call_response", "function_response", "function_call_output"),
    WRAPPER: ("data", "kwargs", "additional_kwargs"),  # LangChain nests a message's fields under these.
}
KINDS_BY_KEY = {name: kind for kind, names in _KIND_NAMES.items() for name in names}  # By key, or by a block's `type`.


class ToolCall(NamedTuple):
    """A tool call of an assistant message."""

    id: str | None
    name: str | None
    arguments: Any  # A string, or the decoded value, as in the record.

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else serialize_json(self.arguments)


@dataclass(slots=True)
class ChatMessage:
    """A chat message, independent of the API or dataset that it came from."""

    role: str
    content: str | None = None
    reasoning: str = ""
    reasoning_key: str = REASONING_KEYS[0]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    alpaca_input: str | None = None  # The end of the content, if that came from Alpaca's `input` field.
    extras: tuple[str, ...] = ()  # Text under unknown keys.
    source: dict[Any, Any] | None = field(default=None, compare=False)  # The original message in the record.

    @property
    def template_fields(self) -> dict[str, Any]:
        """The unknown fields of a message in OpenAI's schema. A model's own chat template may read them."""
        fields = self.source if self.source and "role" in self.source else {}
        return {
            key: value for key, value in fields.items() if value is not None and normalize_key(key) not in KINDS_BY_KEY
        }

    @property
    def turn_text(self) -> str:
        """The reasoning, the content and the arguments of each tool call, separated by blank lines."""
        if not (self.reasoning or self.tool_calls):
            return self.content or ""
        return BLANK_LINE.join(filter(None, [self.reasoning, self.content, *[call.text for call in self.tool_calls]]))

    @property
    def text(self) -> str | None:
        """All text of the message, or None if it has none."""
        return BLANK_LINE.join(filter(None, [self.turn_text, *self.extras])) or self.content

    def to_chat_format(self) -> dict[str, Any]:
        """Return the message in OpenAI's schema, which chat templates and servers accept."""
        optional_fields = {
            self.reasoning_key: self.reasoning,
            "tool_calls": [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"id": call.id} if call.id else {})
                for call in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        present_fields = {key: value for key, value in optional_fields.items() if value}
        return {"role": self.role, "content": self.content or "", **present_fields}


def merge_messages(messages: list[ChatMessage], role: str) -> ChatMessage:
    """Return one message of `role` that has all the text of `messages`."""
    if len(messages) == 1 and messages[0].role == role:
        return messages[0]
    contents = [message.content for message in messages if message.content is not None]
    return ChatMessage(
        role,
        BLANK_LINE.join(filter(None, contents)) if contents else None,
        BLANK_LINE.join(message.reasoning for message in messages if message.reasoning),
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        extras=tuple(text for message in messages for text in message.extras),
    )


def join_messages(messages: list[ChatMessage]) -> str:
    """Return the texts of `messages`, separated by blank lines."""
    return BLANK_LINE.join(filter(None, (message.text for message in messages)))
