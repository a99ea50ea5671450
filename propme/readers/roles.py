"""Determine the role of a chat message of any API or dataset."""

from functools import lru_cache
from typing import Any

from propme.readers.strings import is_prose, normalize_key

SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL = "system", "developer", "user", "assistant", "tool"
UNKNOWN_ROLE = "unknown"  # The role of an item of a conversation that names none.
KNOWN_ROLES = (SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL)

_ROLE_NAMES = {
    SYSTEM: ("system",),
    DEVELOPER: ("developer",),
    USER: ("user", "human", "prompter", "customer"),
    ASSISTANT: ("assistant", "gpt", "chatgpt", "chat_gpt", "model", "bot", "chatbot", "ai", "agent", "function_call"),
    TOOL: ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
ROLES_BY_NAME = {name: role for role, names in _ROLE_NAMES.items() for name in names}
ROLE_KEYS = ("role", "from")  # Any string is a role under these. Under other keys it must be a known name.
WEAK_ROLE_KEYS = ("speaker", "author", "sender", "type", "message_type")
# In a record that has no role field, these keys hold the user's turn and the assistant's, in order of precedence.
PROMPT_KEYS = ("prompt", "question", "instruction", "input", "query")
REPLY_KEYS = ("response", "reply", "completion", "output", "answer")


@lru_cache(maxsize=1 << 10)
def map_role(name: str) -> str | None:
    """Return the known role for `name`. It may be a class such as `AIMessageChunk`, or an enum such as `Role.USER`."""
    name = normalize_key(name.rpartition(".")[2]).removesuffix("_chunk")
    return ROLES_BY_NAME.get(name.removesuffix("message").rstrip("_"))


def get_role(value: Any) -> str | None:
    """Return the role of the message `value`, or None if it is not a message. An unknown role keeps its name."""
    if not isinstance(value, dict):
        return None
    names = value if "role" in value else {normalize_key(key): item for key, item in value.items()}
    for key in ROLE_KEYS:
        if isinstance(name := names.get(key), str) and name:
            return map_role(name) or (UNKNOWN_ROLE if is_prose(name) else name.lower())
    for key in WEAK_ROLE_KEYS:
        name = names.get(key)
        role = map_role(name) if isinstance(name, str) else get_role(name) if key == "author" else None
        if role and name not in ("function", "function_call"):  # Those are types of tool calls.
            return role
    if "lc" in value and isinstance(class_path := value.get("id"), list) and class_path:
        return map_role(str(class_path[-1]))
    return get_role(value.get("data")) if value.get("type") == "chat" else None


def get_item_role(value: Any) -> str | None:
    """Return the role of an item of OpenAI's Responses API that has only a `type`."""
    item_type = value.get("type") if isinstance(value, dict) else None
    if not isinstance(item_type, str):
        return None
    if item_type.endswith("_call_output"):
        return TOOL
    return ASSISTANT if item_type == "reasoning" or item_type.endswith("_call") else None


def is_response_item(value: Any) -> bool:
    """Return whether `value` is a reasoning item or a tool call in the `output` of OpenAI's Responses API."""
    return get_item_role(value) == ASSISTANT
