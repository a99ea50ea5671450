"""Parse one chat message of any API or dataset, without losing text.

A known key only decides which part of a message its text belongs to. Text under any other key goes to `extras`.
"""

from dataclasses import dataclass, field
from typing import Any

from propme.readers.messages import (
    BLANK_LINE,
    CALL,
    CONTENT,
    KINDS_BY_KEY,
    REASONING,
    REASONING_KEYS,
    RESULT,
    WRAPPER,
    ChatMessage,
    ToolCall,
    merge_messages,
)
from propme.readers.roles import ASSISTANT, TOOL, WEAK_ROLE_KEYS, get_item_role, get_role, map_role
from propme.readers.strings import (
    decode_bytes,
    decode_container,
    format_field,
    is_media_block,
    is_prose,
    iter_strings,
    normalize_key,
    serialize_json,
)

_CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "id")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_RESULT_KEYS = ("content", "output", "response", "result")
_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")


@dataclass(slots=True)
class _MessageParser:
    """Accumulates the text of one message."""

    message: ChatMessage
    tool_results: list[ChatMessage] = field(default_factory=list)
    arguments_by_call: dict[tuple[str | None, str | None], list[Any]] = field(default_factory=dict)  # By id and name.
    is_after_text: bool = False  # Adjacent text blocks are concatenated, as chat templates do.

    def read_value(self, value: Any, kind: str = CONTENT) -> None:
        """Read a string, a content block or a list of those into the content or the reasoning."""
        if isinstance(value, str):
            self._add_text(value, kind)
        elif isinstance(value, dict):
            self._read_block(value, kind)
        elif isinstance(value, list | tuple):
            for item in value:
                self.is_after_text &= isinstance(item, dict)
                self.read_value(item, kind)
        elif isinstance(value, bytes):
            self._add_text(decode_bytes(value), kind)
        elif value is not None and not isinstance(value, bool):
            self._add_text(str(value), kind)

    def read_fields(self, fields: dict[Any, Any], kind: str = CONTENT) -> None:
        """Read the fields of a message or a block. If none has a known key, the longest string is the text."""
        unknown_strings: list[tuple[str, str]] = []
        has_known_key = has_read_value = False
        for key, value in fields.items():
            name = normalize_key(key)
            key_kind = REASONING if kind == REASONING and name == "summary" else KINDS_BY_KEY.get(name)
            if key_kind is None or (key_kind == WRAPPER and not isinstance(value, dict)):
                if value is not None and not (isinstance(value, str) and name in WEAK_ROLE_KEYS and map_role(value)):
                    unknown_strings += iter_strings({key: value})
                continue
            if value is None:
                has_known_key |= key_kind == CONTENT
                continue
            self.is_after_text &= not has_read_value
            has_known_key = has_read_value = True
            if key_kind == CONTENT:
                self.read_value(serialize_json(value) if name == "json" else _decode_content(value), kind)
            elif key_kind == WRAPPER:
                self.read_fields(value, kind)
            elif key_kind == REASONING:
                if name in REASONING_KEYS and "type" not in fields and isinstance(value, str):
                    self.message.reasoning_key = name
                self.read_value(value, REASONING)
            else:
                self._read_tool_use(value, key_kind)
        if isinstance(fields.get("name"), str) and "content" in fields:
            self.message.name = fields["name"]
        if isinstance(fields.get("tool_call_id"), str):
            self.message.tool_call_id = fields["tool_call_id"]
        if unknown_strings and not has_known_key:
            longest = max(unknown_strings, key=lambda pair: len(pair[1]))
            unknown_strings.remove(longest)
            self.is_after_text = False
            self._add_text(longest[1] if kind != CONTENT or "type" not in fields else _format_block(*longest), kind)
            self.is_after_text = False
        self._add_extras(unknown_strings)

    def _read_block(self, block: dict[Any, Any], kind: str) -> None:
        block_type = block.get("type")
        type_kind = KINDS_BY_KEY.get(normalize_key(block_type)) if isinstance(block_type, str) else None
        if type_kind in (CALL, RESULT):
            self._read_tool_use(block, str(type_kind))
        elif is_media_block(block):
            self._add_extras(list(iter_strings(block)))
        else:
            is_reasoning = type_kind == REASONING or block.get("thought") is True
            self.read_fields(block, REASONING if is_reasoning else kind)

    def _read_tool_use(self, value: Any, kind: str) -> None:
        """Read the tool calls or the tool results in `value`."""
        self.is_after_text = False
        value = decode_container(value)
        if isinstance(value, list):
            for item in value:
                self._read_tool_use(item, kind)
            return
        if not isinstance(value, dict):
            self._add_extras(list(iter_strings(value)))
            return
        fields = [(normalize_key(key), key, item) for key, item in value.items() if item is not None]
        if isinstance(function := value.get("function"), dict):
            fields = [entry for entry in fields if entry[0] != "function"]
            fields += [(normalize_key(key), key, item) for key, item in function.items()]
        values_by_name = {name: item for name, _, item in fields}
        call_id = next((values_by_name[key] for key in _CALL_ID_KEYS if isinstance(values_by_name.get(key), str)), None)
        name_key = next(
            (key for key in ("name", "function", "tool_name") if isinstance(values_by_name.get(key), str)), ""
        )
        payload_key = next(
            (key for key in (_ARGUMENT_KEYS if kind == CALL else _RESULT_KEYS) if key in values_by_name), ""
        )
        payload = values_by_name.get(payload_key)
        for name, key, item in fields:
            if not (name == payload_key and item is payload) and (name != name_key or is_prose(str(item))):
                self._add_extras(list(iter_strings({key: item})))
        if kind == RESULT:
            result = parse_content(payload, TOOL)
            result.tool_call_id, result.name = call_id, values_by_name.get(name_key)
            self.tool_results.append(result)
        elif payload is not None:
            call = ToolCall(call_id, values_by_name.get(name_key), payload)
            # LangChain stores each call twice: as the provider sent it, and parsed.
            seen_arguments = self.arguments_by_call.setdefault((call.id, call.name), [])
            if (arguments := decode_container(payload)) not in seen_arguments:
                seen_arguments.append(arguments)
                self.message.tool_calls += (call,)

    def _add_text(self, text: str, kind: str) -> None:
        message = self.message
        if kind == REASONING:
            if text not in message.reasoning:  # Servers repeat the reasoning under several keys.
                message.reasoning += BLANK_LINE + text if message.reasoning else text
        elif not message.content:
            message.content, self.is_after_text = text, True
        elif text:
            message.content += text if self.is_after_text else BLANK_LINE + text
            self.is_after_text = True

    def _add_extras(self, strings: list[tuple[str, str]]) -> None:
        if strings:
            self.message.extras += tuple(filter(None, (format_field(key, text) for key, text in strings)))


def _format_block(key: str, text: str) -> str:
    return format_field(key, text) or text


def is_block_list(value: Any) -> bool:
    """Return whether `value` is a list of content blocks, as opposed to messages or a tool's own data."""
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def is_typed_block_list(value: Any) -> bool:
    """Return whether `value` is a list of content blocks, one of which has a text, reasoning or tool-use `type`."""
    return is_block_list(value) and any(block.get("type") and not is_media_block(block) for block in value)


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict) or get_role(value):
        return False
    if isinstance(block_type := value.get("type"), str):
        return block_type in _TEXT_BLOCK_TYPES or normalize_key(block_type) in KINDS_BY_KEY or is_media_block(value)
    names = [normalize_key(key) for key, item in value.items() if item is not None and key != "thought"]
    names = [name for name in names if name != "thought_signature"]
    return len(names) == 1 and (names[0] in KINDS_BY_KEY or is_media_block({"type": names[0]}))


def _decode_content(value: Any) -> Any:
    """Decode serialized content blocks. Other JSON is text that a model or a tool wrote, and stays as it is."""
    if isinstance(value, str):
        decoded = decode_container(value) if value.startswith("[{") else None
        return decoded if is_typed_block_list(decoded) else value
    if isinstance(value, dict) and "type" not in value and not any(normalize_key(key) in KINDS_BY_KEY for key in value):
        return serialize_json(value)
    return value


def parse_content(value: Any, role: str) -> ChatMessage:
    """Return a message of `role` whose content is `value`: a string, content blocks, or any other JSON value."""
    if isinstance(value, dict | list) and not is_block_list(value):
        return ChatMessage(role, serialize_json(value) if value else None)
    return merge_messages(parse_message({"content": value}, role), role)


def parse_message(value: dict[Any, Any], role: str) -> list[ChatMessage]:
    """Return the message `value`, preceded by the tool results that Anthropic, Bedrock and Gemini nest in it."""
    content = value.get("content", value.get("value"))
    if "function_call" in (value.get("from"), value.get("role")) and isinstance(content, str):
        calls = decode_container(content)  # LLaMA-Factory serializes the calls as the turn's text.
        if isinstance(calls, dict | list):
            value = {key: item for key, item in value.items() if item is not content} | {"tool_calls": calls}
    elif role == TOOL and isinstance(content, dict | list) and not is_block_list(content):
        value = {key: serialize_json(item) if item is content else item for key, item in value.items()}
    parser = _MessageParser(ChatMessage(role, source=value))
    if get_item_role(value) and not get_role(value):
        parser.read_value(value)
    else:
        parser.read_fields(value)
    message, results = parser.message, parser.tool_results
    if message.extras:
        turn_text = message.turn_text
        message.extras = tuple(text for text in dict.fromkeys(message.extras) if text not in turn_text)
    if role == ASSISTANT:  # The result of a tool that the provider ran is part of the reply.
        message.extras += tuple(filter(None, (result.text for result in results)))
        return [message]
    return [*results, message] if not results or message.text else results
