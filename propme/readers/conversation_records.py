"""Assemble the conversations of a training record or a prompt record from all of its fields.

Known keys decide a field's role. The text of every other field goes to `extras`, so that none is lost.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from propme.readers.conversations import CONVERSATION_KEYS, parse_conversation
from propme.readers.message_parser import is_block_list, parse_content, parse_message
from propme.readers.messages import ChatMessage, merge_messages
from propme.readers.roles import ASSISTANT, DEVELOPER, REPLY_KEYS, SYSTEM, USER, get_role
from propme.readers.strings import decode_container, format_field, iter_strings, normalize_key, serialize_json
from propme.readers.tools import TOOL_KEYS

_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_HISTORY_KEYS = ("history", "chat_history")
# The fields of the user's turn, in their order. The first group that a record has applies.
_PROMPT_KEY_GROUPS = (
    ("instruction", "input"),
    ("instruction", "context"),
    ("instruction",),
    ("prompt",),
    ("context", "question"),
    ("question",),
    ("query",),
    ("input",),
)
_REPLY_KEY = re.compile(rf"({'|'.join(REPLY_KEYS)})(s|_[a-z0-9])?")
_PREFERENCE_KEY = re.compile(r"(chosen|rejected|(non_)?preferred)(_(output|response|completion|answer)s?)?")
_MAX_DEPTH = 32


class RecordPlan(NamedTuple):
    """The role of each field of a record, by its key."""

    system_key: str | None
    history_key: str | None
    context_keys: tuple[str, ...]  # The conversation, or the fields of the user's turn.
    has_conversation: bool
    reply_keys: tuple[str, ...]
    preference_keys: tuple[str, ...]
    extra_keys: tuple[str, ...]


class ParsedRecord(NamedTuple):
    """The conversations, extra text and metadata of one record."""

    # Each branch is one training conversation. Alternative replies repeat their context.
    branches: list[list[ChatMessage]]
    extras: list[str]  # The text that belongs to no turn.
    metadata: dict[str, Any]  # The fields that are not turns.


@lru_cache(maxsize=1 << 10)
def _plan_keys(keys: tuple[str, ...], scalar_keys: tuple[str, ...] = ()) -> RecordPlan:
    keys_by_name = {normalize_key(key): key for key in reversed(keys) if key not in scalar_keys}

    def find_key(names: tuple[str, ...]) -> str | None:
        return next((keys_by_name[name] for name in names if name in keys_by_name), None)

    system_key, history_key, conversation_key = map(find_key, (_SYSTEM_KEYS, _HISTORY_KEYS, CONVERSATION_KEYS))
    prompt_names = next((names for names in _PROMPT_KEY_GROUPS if all(name in keys_by_name for name in names)), ())
    context_keys = (conversation_key,) if conversation_key else tuple(keys_by_name[name] for name in prompt_names)
    reply_keys = tuple(key for key in keys if _REPLY_KEY.fullmatch(normalize_key(key)))
    preference_keys = tuple(key for key in keys if _PREFERENCE_KEY.fullmatch(normalize_key(key)))
    turn_keys = {system_key, history_key, *context_keys, *reply_keys, *preference_keys}
    extra_keys = tuple(key for key in keys if key not in turn_keys)
    return RecordPlan(
        system_key, history_key, context_keys, bool(conversation_key), reply_keys, preference_keys, extra_keys
    )


def plan_record(fields: dict[str, Any]) -> RecordPlan:
    """Return the role of each field of a record that is not null."""
    keys = tuple([key for key, value in fields.items() if value is not None])
    plan = _plan_keys(keys)
    scalar_keys: tuple[str, ...] = ()
    while True:  # A count named `turns`, or prose named `history`, is an extra field.
        for key in (plan.history_key, plan.context_keys[0] if plan.has_conversation else None):
            if (
                key
                and type(fields[key]) is not list
                and not isinstance(decode_container(fields[key]), dict | list | tuple)
            ):
                scalar_keys += (key,)
                plan = _plan_keys(keys, scalar_keys)
                break
        else:
            return plan


def parse_record(fields: dict[str, Any], label_keys: tuple[str, ...] = (), depth: int = 0) -> ParsedRecord | None:
    """Return the conversations of a record, or None if it has neither a list of messages nor a reply to a prompt.

    The fields `label_keys` are the record's id and source, and are not text.
    """
    plan = plan_record(fields)
    context: list[ChatMessage] = []
    branches: list[list[ChatMessage]] = []
    extras: list[str] = []
    extra_keys, has_messages = plan.extra_keys, False
    for key in plan.context_keys:
        value = fields[key]
        if messages := _parse_turns(value, USER, plan.has_conversation):
            if context and context[-1].role == messages[0].role == USER:  # Alpaca's instruction and input.
                alpaca_input = messages[0].content if normalize_key(key) == "input" else None
                messages[0] = merge_messages([context.pop(), messages[0]], USER)
                messages[0].alpaca_input = alpaca_input
            has_messages = has_messages or len(messages) > 1 or plan.has_conversation
            context += messages
    if plan.system_key or plan.history_key:
        context = prepend_context(fields, plan, context)

    reply_keys = plan.preference_keys
    # The conversation is complete, so a field such as `answer` is not a reply.
    if context and context[-1].role == ASSISTANT:
        branches.append(context)
        extra_keys += plan.reply_keys
        context = context[:-1]
    else:
        reply_keys = plan.reply_keys + reply_keys
    has_prompt = bool(plan.context_keys or plan.preference_keys)
    for key in reply_keys:
        for reply in _parse_replies(fields[key], key in plan.preference_keys):
            is_full_conversation = len(reply) > 1 and reply[0].role in (SYSTEM, USER)  # It repeats the prompt.
            has_messages = has_messages or has_prompt or is_full_conversation
            branches.append(prepend_context(fields, plan, reply) if is_full_conversation else context + reply)
    if context and not any(branch[: len(context)] == context for branch in branches):
        branches.insert(0, context)

    metadata = {}
    for key in extra_keys:
        value = metadata[key] = fields[key]
        if key not in label_keys:
            branch_count = len(branches)
            _read_extra_field(key, value, branches, extras, depth)
            if len(branches) > branch_count:
                has_messages = True
                del metadata[key]
    if not has_messages:
        return None
    if len(branches) > 1:
        branches = list(_iter_distinct_branches(branches))
    return ParsedRecord(branches, extras, metadata)


def _iter_distinct_branches(branches: list[list[ChatMessage]]) -> Iterator[list[ChatMessage]]:
    """Messages are not hashable, so a branch is compared with those whose last message has the same text."""
    branches_by_text: dict[str | None, list[list[ChatMessage]]] = {}
    for branch in branches:
        similar_branches = branches_by_text.setdefault(branch[-1].text if branch else None, [])
        if branch not in similar_branches:
            similar_branches.append(branch)
            yield branch


def prepend_context(fields: dict[str, Any], plan: RecordPlan, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Return `messages` after the record's system prompt and history."""
    system = _parse_turns(fields[plan.system_key], SYSTEM) if plan.system_key else []
    history = _parse_turns(fields[plan.history_key], USER, is_conversation=True) if plan.history_key else []
    if system:  # Gemini gives its system instruction the role "user".
        system = [merge_messages(system, SYSTEM)]
    if messages and messages[0].role in (SYSTEM, DEVELOPER):
        conversation_system, messages = messages[0], messages[1:]
        system = [*(message for message in system if message.text != conversation_system.text), conversation_system]
    return [*system, *history, *messages]


def _parse_turns(value: Any, role: str, is_conversation: bool = False) -> list[ChatMessage]:
    """Return the messages in a field. Text that names no role gets `role`."""
    if type(value) is str and value[:1] not in '[{" \n':
        return [ChatMessage(role, value)]
    if messages := parse_conversation(value, is_conversation):
        return messages
    decoded = decode_container(value)
    if message_role := get_role(decoded):
        return parse_message(decoded, message_role) + _wrap_serialized_text(value, message_role)
    if isinstance(decoded, dict) and (nested := parse_record(decoded, depth=1)) and nested.branches:
        messages, *other_branches = nested.branches  # A request body, such as {"messages": [...]}.
        other_texts = [message.text for branch in other_branches for message in branch]
        messages[-1].extras += (*filter(None, other_texts), *nested.extras)
        return messages + _wrap_serialized_text(value, role)
    if isinstance(value, dict) and not value.keys().isdisjoint(("parts", "content", "text")):
        return parse_message(value, role)
    message = parse_content(value, role)
    return [message] if message.text and decoded not in ([], {}) else []


def _wrap_serialized_text(value: Any, role: str) -> list[ChatMessage]:
    """Return a string `value` as extra text: it may be model-written JSON that only resembles a message."""
    return [ChatMessage(role, extras=(value,))] if isinstance(value, str) else []


def _parse_replies(value: Any, may_repeat_prompt: bool) -> Iterator[list[ChatMessage]]:
    """Yield each alternative reply in a field. Unless `may_repeat_prompt`, a serialized dialogue is a reply's text."""
    decoded = decode_container(value)
    first_role = get_role(decoded[0] if isinstance(decoded, list) and decoded else decoded)
    if isinstance(value, str) and first_role != ASSISTANT and not (first_role and may_repeat_prompt):
        yield [ChatMessage(ASSISTANT, value)]
    elif isinstance(value, list) and not is_block_list(value) and not parse_conversation(value):
        for item in value:
            yield from _parse_replies(item, may_repeat_prompt)
    elif messages := _parse_turns(value, ASSISTANT):
        yield messages


def _read_extra_field(key: Any, value: Any, branches: list[list[ChatMessage]], extras: list[str], depth: int) -> None:
    """Add the conversations in a field of unknown role to `branches`, and its other text to `extras`."""
    decoded = decode_container(value)
    if not isinstance(decoded, dict | list) or depth > _MAX_DEPTH:
        extras += filter(None, [format_field(*pair) for pair in iter_strings(value, key)])
    elif normalize_key(key) in TOOL_KEYS:  # Chat templates render the definitions as JSON.
        extras += [value if isinstance(value, str) else serialize_json(value)] if decoded else []
    elif messages := parse_conversation(decoded):
        branches.append(messages)
    elif isinstance(decoded, list):
        for item in decoded:
            _read_extra_field(key, item, branches, extras, depth + 1)
    elif nested := parse_record(decoded, depth=depth + 1):
        branches += nested.branches
        extras += nested.extras
    else:
        extras += filter(None, [format_field(*pair) for pair in iter_strings(decoded, key)])
    if (name := str(key)).count(" ") > 1 or not name.isascii():
        extras += [text for _, text in iter_strings({name: None})]
