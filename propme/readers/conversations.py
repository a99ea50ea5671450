"""Parse a list of chat messages, in any layout, into a conversation."""

from typing import Any, cast

from propme.readers.common_messages import parse_common_message
from propme.readers.message_parser import is_block_list, parse_content, parse_message
from propme.readers.messages import KINDS_BY_KEY, ChatMessage, join_messages, merge_messages
from propme.readers.roles import (
    ASSISTANT,
    KNOWN_ROLES,
    PROMPT_KEYS,
    REPLY_KEYS,
    ROLE_KEYS,
    ROLES_BY_NAME,
    UNKNOWN_ROLE,
    USER,
    get_item_role,
    get_role,
)
from propme.readers.strings import decode_container, format_field, iter_strings, normalize_key

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "contents", "dialog", "dialogue", "chat", "turns")

# The keys of an exchange that has no role field, such as {"input": ..., "output": ...}.
_EXCHANGE_ROLES = ROLES_BY_NAME | dict.fromkeys(PROMPT_KEYS, USER) | dict.fromkeys(REPLY_KEYS, ASSISTANT)


def parse_conversation(value: Any, is_expected: bool = False) -> list[ChatMessage] | None:
    """Return the messages of a possibly serialized conversation, or None if `value` is not a conversation.

    Set `is_expected` if the field's name indicates a conversation. Any nonempty list is then accepted.
    """
    items = value if type(value) is list else _get_items(value)
    if not items:
        return None
    common_messages = list(map(parse_common_message, items))
    if all(common_messages):
        return cast(list[ChatMessage], common_messages)
    items = [_decode_item(item) for item in items if item is not None]
    roles = list(map(get_role, items))
    if not (is_expected or any(roles)):
        return None
    messages: list[ChatMessage] = []
    is_turn_open = False  # Whether the last message consists of Responses items, whose turn the next item continues.
    for position, (item, role) in enumerate(zip(items, roles, strict=True)):
        item_role = None if role else get_item_role(item)
        if resolved_role := role or item_role:
            common_message = parse_common_message(item)
            parsed = [common_message] if common_message else parse_message(item, resolved_role)
        else:
            parsed = _parse_unlabelled_item(item, position)
        if resolved_role == ASSISTANT and messages and messages[-1].role == ASSISTANT and (is_turn_open or item_role):
            parsed = [merge_messages([messages.pop(), *parsed], ASSISTANT)]
        messages += parsed
        is_turn_open = item_role == ASSISTANT
    return messages


def _get_items(value: Any) -> list[Any] | None:
    value = decode_container(value)
    if isinstance(value, dict) and any(isinstance(value.get(key), list) for key in ROLE_KEYS):
        columns = list(value.values())  # `datasets` stores a Sequence of structs as a struct of lists.
        if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return list(value) if isinstance(value, list | tuple) else None


def _decode_item(item: Any) -> Any:
    """Decode a serialized message, or LangChain's `(role, content)` pair."""
    if isinstance(item, str):
        decoded = decode_container(item)
        return decoded if get_role(decoded) or get_item_role(decoded) else item
    if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) and item[0] in ROLES_BY_NAME:
        return {"role": item[0], "content": item[1]}
    return item


def _parse_unlabelled_item(item: Any, position: int) -> list[ChatMessage]:
    """Parse an item of a conversation that has no role field. Bare texts alternate between user and assistant."""
    if isinstance(item, list | tuple):
        return parse_conversation(item, is_expected=True) or []
    if not isinstance(item, dict):
        return [parse_content(item, ASSISTANT if position % 2 else USER)]
    for key, value in item.items():
        if (
            isinstance(value, str)
            and normalize_key(key) not in KINDS_BY_KEY
            and (role := ROLES_BY_NAME.get(value.lower()))
        ):
            return parse_message({name: child for name, child in item.items() if name != key}, role)
    if role := get_role(item.get("message")):
        return parse_message(item, role)
    roles = {key: _EXCHANGE_ROLES.get(normalize_key(key)) for key in item if key != "model"}
    messages = [parse_content(item[key], role) for key, role in roles.items() if role and item[key] is not None]
    if not messages:
        return parse_message(item, UNKNOWN_ROLE)
    other_strings = iter_strings({key: value for key, value in item.items() if not roles.get(key)})
    messages[-1].extras += tuple(filter(None, (format_field(key, text) for key, text in other_strings)))
    return sorted(messages, key=lambda message: KNOWN_ROLES.index(message.role))


def extract_text(value: Any) -> str | None:
    """Return the text of a string, a message or a list of content blocks. Return None for any other value."""
    if isinstance(value, str):
        return value
    if role := get_role(value):
        return merge_messages(parse_message(value, role), role).text
    return (parse_content(value, ASSISTANT).text or "") if is_block_list(value) else None


def extract_conversation_text(value: Any) -> str | None:
    """Return the joined turns of `value` if it is a conversation, and otherwise `extract_text(value)`."""
    messages = parse_conversation(value)
    return join_messages(messages) if messages else extract_text(value)
