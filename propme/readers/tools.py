"""Convert the tool definitions of any API to OpenAI's schema, which chat templates accept."""

from typing import Any

from propme.readers.strings import decode_container, normalize_key

TOOL_KEYS = ("tools", "functions", "tool_config")
_NESTING_KEYS = ("tools", "function_declarations", "tool_spec")  # Bedrock's and Gemini's.


def read_tools(fields: dict[str, Any]) -> list[Any] | None:
    """Return the tools in `fields`, or None if there are none. Raise ValueError if they are a non-JSON string."""
    values = {normalize_key(key): value for key, value in fields.items() if value}
    key = next((key for key in TOOL_KEYS if key in values), None)
    tools = decode_container(values[key]) if key else []
    if not isinstance(tools, dict | list):
        raise ValueError(f"its {key!r} is not a JSON array")
    return _convert_tools(tools) or None


def _convert_tools(value: Any) -> list[Any]:
    value = decode_container(value)
    if isinstance(value, list):
        return [tool for item in value for tool in _convert_tools(item)]
    if not isinstance(value, dict) or "function" in value:
        return [value]
    for key, nested in value.items():
        if nested and normalize_key(key) in _NESTING_KEYS:
            return _convert_tools(nested)
    if "name" not in value:  # A provider's built-in tool has only a type, and its settings have neither.
        return [value] if "type" in value else []
    function = {}
    for key, item in value.items():
        if normalize_key(key) == "input_schema":
            function["parameters"] = item.get("json", item) if isinstance(item, dict) else item
        elif key != "type":
            function[key] = item
    return [{"type": "function", "function": function}]
