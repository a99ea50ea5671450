"""Prompt messages in the schema that chat templates and servers accept."""

from typing import Any

from propme.readers.conversations import extract_text
from propme.readers.messages import BLANK_LINE, ChatMessage
from propme.readers.roles import ASSISTANT, DEVELOPER, SYSTEM
from propme.readers.strings import decode_container

Message = dict[str, Any]


def convert_messages(messages: list[ChatMessage]) -> list[Message] | None:
    """Return a prompt's messages in OpenAI's schema, or None if one has no text or none is left."""
    if any(parsed.text is None for parsed in messages):
        return None
    if messages[-1].role == ASSISTANT and not messages[-1].text:  # There is no prefill, so the model starts the turn.
        messages = messages[:-1]
    return [parsed.template_fields | parsed.to_chat_format() for parsed in messages] or None


def make_message(role: str, content: str) -> Message:
    """Return a message in OpenAI's schema."""
    return {"role": role, "content": content}


def has_system_message(messages: list[Message]) -> bool:
    """Return whether `messages` includes a system or developer message."""
    return any(entry["role"] in (SYSTEM, DEVELOPER) for entry in messages)


def flatten_messages(messages: list[Message]) -> str:
    """Return `messages` as the text that an index stores, up to the position where the model continues."""
    text = BLANK_LINE.join(filter(None, map(extract_text, messages)))
    return text if messages[-1]["role"] == ASSISTANT else text + BLANK_LINE


def read_template_arguments(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return a record's `chat_template_kwargs`, or None if it has none. Raise ValueError if they are not an object."""
    arguments = decode_container(fields.get("chat_template_kwargs"))
    if isinstance(arguments, dict):
        # A Parquet struct has null for each argument that only other records set.
        return {name: value for name, value in arguments.items() if value is not None}
    if arguments:
        raise ValueError("'chat_template_kwargs' is not a JSON object")
    return None
