"""Extract a model's replies from one field of a log: texts, messages, a conversation or an API response."""

import re
from typing import Any, NamedTuple

from propme.readers.conversations import CONVERSATION_KEYS, parse_conversation
from propme.readers.finish_reasons import FinishStatus, classify_finish_reason
from propme.readers.message_parser import is_block_list, is_typed_block_list, parse_content, parse_message
from propme.readers.messages import ChatMessage, join_messages, merge_messages
from propme.readers.roles import ASSISTANT, KNOWN_ROLES, REPLY_KEYS, USER, get_role, is_response_item
from propme.readers.strings import decode_container, normalize_key, serialize_json
from propme.tracing.input.stream_chunks import merge_chunk_list

CHOICE_KEYS = ("choices", "candidates", "generations")  # Each holds the alternative replies to one request.
_PAYLOAD_KEYS = ("output", "message", "body", "response", "result")  # These wrap a reply or a response.
# In order of precedence: vLLM also has a `stop_reason`, which is the stop string.
_FINISH_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "completionReason")
_METADATA_KEYS = ("response_metadata", "generation_info", "kwargs", "data")  # LangChain has the reason in these.
GENERATED_TEXT_KEYS = (*REPLY_KEYS, "text", "content", "generation", "prediction", "predict")
_TEXT_KEY = re.compile(rf"(.*_)?({'|'.join(GENERATED_TEXT_KEYS)})s?")
_MAX_DEPTH = 32


class LoggedReply(NamedTuple):
    """One model reply in a log, or the reason that it cannot be read."""

    text: str | None  # None if a reply was expected and is missing.
    prompt: str | None = None  # For a turn of a conversation, the turns before it.
    finish_reason: Any = None
    error: str | None = None  # Why the value cannot be read.
    trailing_text: str = ""  # The turns after the last reply of a conversation, which are neither a prompt nor a reply.

    @property
    def is_undecided(self) -> bool:
        """Whether the log has a finish reason that is not a known normal ending."""
        return self.finish_reason is not None and classify_finish_reason(self.finish_reason) is FinishStatus.UNDECIDED


def get_finish_reason(value: Any) -> Any:
    """Return the finish reason that a message, a choice or a response states, or None."""
    if not isinstance(value, dict):
        return None
    for key in _FINISH_KEYS:
        if reason := value.get(key):
            return reason.get("type", reason) if isinstance(reason, dict) else reason  # SGLang's is an object.
    if value.get("object") == "response":
        details = value.get("incomplete_details")
        return (details.get("reason") if isinstance(details, dict) else None) or value.get("status")
    return next(filter(None, (get_finish_reason(value.get(key)) for key in _METADATA_KEYS)), None)


def read_replies(value: Any, key: str = "", depth: int = 0) -> list[LoggedReply]:
    """Return the replies in the field `key`. Return one with no text if `value` has no structure that holds replies."""
    if isinstance(value, str):
        decoded = decode_container(value)
        if decoded is value or depth > _MAX_DEPTH or not is_reply_structure(decoded, key):
            return [LoggedReply(value)]
        replies = read_replies(decoded, key, depth + 1)
        # JSON that only resembles a response is the reply itself, and so is a model-generated dialogue.
        is_unreadable = key not in CONVERSATION_KEYS and any(reply.text is None for reply in replies)
        is_dialogue = _TEXT_KEY.fullmatch(key) and any(reply.prompt or reply.trailing_text for reply in replies)
        if is_unreadable or is_dialogue:
            return [LoggedReply(value)]
        return replies
    if isinstance(value, list | tuple) and value:
        return _read_list(list(value), key, depth + 1)
    if isinstance(value, dict):
        return _read_object(value, depth + 1)
    return [LoggedReply(None)]


def is_reply_structure(value: Any, key: str, depth: int = 0) -> bool:
    """Return whether the decoded string `value` is a log's own structure, as opposed to JSON that a model wrote."""
    if isinstance(value, list):
        items = [decode_container(item) for item in value]
        messages = [*items, *(item.get("message") for item in items if isinstance(item, dict))]
        is_conversation = any(get_role(item) == ASSISTANT or is_response_item(item) for item in messages)
        return (
            key in CONVERSATION_KEYS or is_conversation or is_typed_block_list(value) or bool(merge_chunk_list(value))
        )
    if not isinstance(value, dict) or depth > _MAX_DEPTH:
        return False
    if get_role(value) == ASSISTANT:
        return True
    if any(
        _is_api_choice(choice) for name in CHOICE_KEYS if isinstance(value.get(name), list) for choice in value[name]
    ):
        return True
    nested_values = (decode_container(value.get(name)) for name in (*_PAYLOAD_KEYS, *CONVERSATION_KEYS))
    return any(is_reply_structure(nested, "", depth + 1) for nested in nested_values)


def _is_api_choice(value: Any) -> bool:
    """Return whether `value` is one of the alternative replies in an API's response."""
    if isinstance(value, list):
        return any(map(_is_api_choice, value))
    if not isinstance(value, dict):
        return False
    has_message = isinstance(value.get("message") or value.get("delta") or value.get("content"), dict)
    return has_message or get_finish_reason(value) is not None or {"index", "text"} <= value.keys()


def _read_list(items: list[Any], key: str, depth: int) -> list[LoggedReply]:
    if responses := merge_chunk_list(items):
        return [reply for response in responses for reply in _read_object(response, depth)]
    if key in CHOICE_KEYS and any(isinstance(item, dict | list) for item in items):
        return [reply for item in items for reply in _read_choice(item, depth)]
    # Under another key, objects that have only a `text` are samples.
    is_content = is_block_list(items) if key in ("content", "parts") else is_typed_block_list(items)
    if is_content and not all(map(is_response_item, items)):
        return [LoggedReply(parse_content(items, ASSISTANT).text or "")]
    is_output = any(map(is_response_item, items))
    if messages := parse_conversation(items, is_expected=is_output or key in CONVERSATION_KEYS):
        return _read_conversation(messages, items)
    return [reply for item in items for reply in read_replies(item, key if isinstance(item, str) else "", depth)]


def find_attached_reply(message: Any) -> LoggedReply | None:
    """Return an unreadable reply if the user's `message` has a field such as `response`, which would not be traced."""
    if get_role(message) != USER:
        return None
    key = next((key for key in REPLY_KEYS if message.get(key) and not isinstance(message[key], int)), None)
    return LoggedReply(None, error=f"a user message with text in {key!r} that would not be traced") if key else None


def _read_conversation(messages: list[ChatMessage], items: list[Any]) -> list[LoggedReply]:
    """Return each assistant turn. If all `messages` are assistant turns, they are alternatives without a prompt."""
    if unknown_role := next((message.role for message in messages if message.role not in KNOWN_ROLES), None):
        keys = sorted({str(key) for item in items if isinstance(item, dict) and not get_role(item) for key in item})
        description = (
            f"a message with no role (it has {', '.join(map(repr, keys))})" if keys else f"the role {unknown_role!r}"
        )
        return [LoggedReply(None, error=f"{description}, which is none of {', '.join(KNOWN_ROLES)}")]
    if attached_reply := next(filter(None, map(find_attached_reply, items)), None):
        return [attached_reply]
    positions = [position for position, message in enumerate(messages) if message.role == ASSISTANT]
    if not positions:
        return [LoggedReply(None, trailing_text=join_messages(messages))]
    reasons = [get_finish_reason(item) for item in items if get_role(item) == ASSISTANT]
    if len(reasons) != len(positions):
        reasons = [None] * len(positions)
    has_prompt = len(positions) < len(messages)
    replies = [
        LoggedReply(messages[position].text, join_messages(messages[:position]) if has_prompt else None, reason)
        for position, reason in zip(positions, reasons, strict=True)
    ]
    replies[-1] = replies[-1]._replace(trailing_text=join_messages(messages[positions[-1] + 1 :]))
    return replies


def _read_choice(choice: Any, depth: int) -> list[LoggedReply]:
    if isinstance(choice, list):
        return [reply for item in choice for reply in _read_choice(item, depth)]
    if not isinstance(choice, dict):
        return read_replies(choice, "", depth)
    reason = get_finish_reason(choice) or get_finish_reason(choice.get("message"))
    message = merge_messages(parse_message(choice, ASSISTANT), ASSISTANT)
    if isinstance(text := choice.get("text"), str) and choice.get("message"):  # LangChain repeats the message's text.
        other_fields = {key: value for key, value in choice.items() if key != "text"}
        deduplicated_message = merge_messages(parse_message(other_fields, ASSISTANT), ASSISTANT)
        message = deduplicated_message if text in (deduplicated_message.text or "") else message
    return [LoggedReply(message.text, finish_reason=reason)]


def _read_object(value: dict[Any, Any], depth: int) -> list[LoggedReply]:
    if role := get_role(value):
        return _read_conversation(parse_message(value, role), [value])
    if is_response_item(value):
        return _read_list([value], "", depth)
    if not is_reply_structure(value, ""):
        return [LoggedReply(None)]
    replies = []
    for key, nested in value.items():
        name = normalize_key(key)
        if nested and (
            name in CHOICE_KEYS or (name in _PAYLOAD_KEYS and is_reply_structure(decode_container(nested), ""))
        ):
            replies += read_replies(nested, name, depth)
    for key in () if replies else CONVERSATION_KEYS:  # If there is a response, the conversation is its request.
        replies += read_replies(value[key], key, depth) if value.get(key) else []
    reason = get_finish_reason(value)
    return [reply._replace(finish_reason=reply.finish_reason or reason) for reply in replies]


def read_structured_reply(value: Any) -> LoggedReply:
    """Return the reply in a field that is known to hold one, although `read_replies` recognizes no structure in it."""
    if isinstance(value, dict) and not value.keys().isdisjoint(("content", "parts", "tool_calls")):
        return LoggedReply(
            merge_messages(parse_message(value, ASSISTANT), ASSISTANT).text, None, get_finish_reason(value)
        )
    return LoggedReply(serialize_json(value), None, get_finish_reason(value))
