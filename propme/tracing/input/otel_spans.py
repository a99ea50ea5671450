"""Convert OpenTelemetry spans and log records, of any instrumentation, into one record for each call of a model."""

import re
from collections.abc import Iterator
from typing import Any

from propme.readers.messages import BLANK_LINE
from propme.readers.strings import (
    decode_container,
    decode_json_strings,
    is_object_list,
    is_prose,
    iter_strings,
    normalize_key,
)
from propme.tracing.input.replies import is_reply_structure, read_replies
from propme.tracing.input.schemas import TEXT_NAMES

_OTLP_KEYS = ("resourceSpans", "scopeSpans", "spans", "resourceLogs", "scopeLogs", "logRecords")
# The attributes of the current conventions, of earlier ones, and of OpenInference. The first that a span has applies.
_OUTPUT_ATTRIBUTES = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_INPUT_ATTRIBUTES = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages")
_GENERATING_OPERATIONS = ("chat", "text_completion", "generate_content")
_COLUMN_PREFIX = "attributes."
# These three patterns match `normalize_key(key)`.
_OUTPUT_KEY = re.compile("output|response|completion|result|reply|answer|generat|reasoning")
_INPUT_KEY = re.compile("input|prompt|request|system|history")
_TEXT_KEY = re.compile("(output_value|text|content)$")  # Its value is traced even if it is one word, such as a secret.
_TOOL_OPERATIONS = ("execute_tool", "TOOL", "RETRIEVER", "RERANKER", "EMBEDDING")  # With those of OpenInference.
_CHOICE_EVENT = "gen_ai.choice"


def unpack_spans(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows of a span or of an OTLP export, or None if `fields` is neither."""
    if any(key in fields for key in _OTLP_KEYS[::3]):
        return [row for span in _iter_otlp_spans(fields) for row in _unpack_span(span)]
    span_ids = fields["context"] if isinstance(fields.get("context"), dict) else fields
    is_span = "context.span_id" in fields or (
        "attributes" in fields and ("span_id" in span_ids or "spanId" in span_ids)
    )
    if (is_span or any(name in fields for name in _OUTPUT_ATTRIBUTES)) and fields.keys().isdisjoint(TEXT_NAMES):
        return _unpack_span(fields)
    return None


def _iter_otlp_spans(value: dict[str, Any]) -> Iterator[dict[str, Any]]:
    key = next((key for key in _OTLP_KEYS if isinstance(value.get(key), list)), None)
    if key is None:
        yield value
    for child in value[key] if key else ():
        yield from _iter_otlp_spans(child)


def _decode_otlp(value: Any) -> Any:
    """Return the plain form of OTLP's `AnyValue`, or of its list of `{key, value}` pairs."""
    if is_object_list(value) and all("key" in pair for pair in value):
        return {pair["key"]: _decode_otlp(pair.get("value")) for pair in value}
    if not (isinstance(value, dict) and len(value) == 1 and next(iter(value)).endswith("Value")):
        return value
    ((value_type, content),) = value.items()
    if value_type == "arrayValue":
        return [_decode_otlp(item) for item in content.get("values", ())]
    return _decode_otlp(content.get("values")) if value_type == "kvlistValue" else content


def _get_attributes(span: dict[str, Any]) -> dict[str, Any]:
    attributes = _decode_otlp(decode_container(span.get("attributes")))
    return attributes if isinstance(attributes, dict) else {}


def _flatten_attributes(attributes: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `attributes` with dotted keys in place of nested objects, and without Phoenix's column prefix."""
    flattened: dict[str, Any] = {}
    for key, value in attributes.items():
        name = f"{prefix}{key}".removeprefix(_COLUMN_PREFIX)
        if isinstance(value, dict) and name not in (*_OUTPUT_ATTRIBUTES, *_INPUT_ATTRIBUTES):
            flattened |= _flatten_attributes(value, f"{name}.")
        else:
            flattened[name] = value
    return flattened


def _unpack_span(span: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the row of an OpenTelemetry span or log record, or an empty list if it is not a model call."""
    events = span["events"] if is_object_list(span.get("events")) else []
    columns = {key: value for key, value in span.items() if key not in ("attributes", "events", "resource")}
    scopes = [_flatten_attributes(_get_attributes(event)) for event in (span, *events)]
    scopes[0] = _flatten_attributes(columns) | scopes[0]
    attributes = {key: value for scope in scopes for key, value in scope.items()}
    choices = [choice for scope in scopes for choice in _convert_choices(_get_attribute(scope, _OUTPUT_ATTRIBUTES))]
    choices = choices or [
        _decode_otlp(event.get("body")) or _get_attributes(event)
        for event in (span, *events)
        if _CHOICE_EVENT in (event.get("name"), event.get("eventName"), _get_attributes(event).get("event.name"))
    ]
    row = {
        "span_id": span.get("span_id") or span.get("spanId") or span.get("context.span_id"),
        "prompt": _get_attribute(attributes, _INPUT_ATTRIBUTES),
    }
    operation = attributes.get("gen_ai.operation.name") or attributes.get("openinference.span.kind")
    if operation not in _TOOL_OPERATIONS:
        choices += [{"text": text} for text in _find_other_outputs(scopes, choices)]
    if choices:
        return [row | {"choices": choices}]
    return (
        [row | {"error": f"the span has no {_OUTPUT_ATTRIBUTES[0]!r}"}] if operation in _GENERATING_OPERATIONS else []
    )


def _convert_choices(output: Any) -> list[dict[str, Any]]:
    if output is None:
        return []
    output = decode_container(output)
    items = output if isinstance(output, list) else [output]
    return [_nest_keys(item) if isinstance(item, dict) else {"text": item} for item in items]


def _find_other_outputs(scopes: list[dict[str, Any]], choices: list[dict[str, Any]]) -> list[str]:
    """Return the generated text that is not in `choices`, from attributes of any instrumentation."""
    seen_texts = [reply.text or "" for reply in read_replies(choices, "choices")]
    other_texts = []
    for key, value in (pair for scope in scopes for pair in scope.items()):
        name = normalize_key(key)
        is_output = bool(_OUTPUT_KEY.search(name)) and ".request." not in key  # A request may have an output schema.
        if key.startswith(_OUTPUT_ATTRIBUTES) or (not is_output and _INPUT_KEY.search(name)):
            continue
        for text in _iter_output_texts(value, name, is_output):
            paragraphs = text.split(BLANK_LINE)
            if not all(any(paragraph in seen_text for seen_text in seen_texts) for paragraph in paragraphs):
                seen_texts.append(text)
                other_texts.append(text)
    return other_texts


def _iter_output_texts(value: Any, name: str, is_output: bool) -> Iterator[str]:
    """Yield the assistant messages in an attribute or, if `is_output` and it has none, its text."""
    decoded = decode_container(value)
    if is_reply_structure(decoded, ""):
        replies = [reply.text for reply in read_replies(decoded) if reply.text]
        if replies:
            yield from replies
            return
    if is_output:
        texts = [value] if isinstance(value, str) else [text for _, text in iter_strings(value)]
        is_text_attribute = _TEXT_KEY.search(name) and isinstance(value, str)
        yield from (text for text in texts if is_text_attribute or is_prose(text) or decode_json_strings(text))


def _get_attribute(attributes: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the first of the attributes `names`. Flattened keys such as `NAME.0.content` are nested again."""
    for name in names:
        if attributes.get(name) is not None:
            return attributes[name]
        prefix = f"{name}."
        if nested := {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}:
            return _convert_indexed_keys(_nest_keys(nested))
    return None


def _nest_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with nested objects in place of dotted keys."""
    nested: dict[str, Any] = {}
    for key, value in fields.items():
        *path, leaf_key = key.split(".")
        parent = nested
        for step in path:
            child = parent.get(step)
            parent[step] = child if isinstance(child, dict) else {"value": child} if step in parent else {}
            parent = parent[step]
        parent[leaf_key] = value
    return nested


def _convert_indexed_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields = {key: _convert_indexed_keys(item) for key, item in value.items() if item is not None}
    return [fields[key] for key in sorted(fields, key=int)] if all(map(str.isdecimal, fields)) else fields
