"""Convert exports and streams, whose records are not one request each, into records that are."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from propme.readers.conversations import extract_text, parse_conversation
from propme.readers.diagnostics import Record
from propme.readers.messages import join_messages
from propme.readers.roles import ASSISTANT, KNOWN_ROLES, get_role
from propme.readers.strings import is_object_list
from propme.tracing.input.otel_spans import unpack_spans
from propme.tracing.input.stream_chunks import StreamMerger

_LANGFUSE_TOOL_TYPES = ("TOOL", "RETRIEVER", "EMBEDDING")
_LANGFUSE_CHILD_KEYS = ("observations", "children")
_ATTACHMENT = re.compile(r"attachment://(\w+)")
_Edge = tuple[Any, dict[str, Any]]  # The parent of a message, and the message.


def unpack_records(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a record for each request. A stream takes the position of its first chunk."""
    merger = StreamMerger()
    # Streams may interleave, so all records after the first chunk are buffered until the end.
    pending: list[Record] = []
    for record in records:
        is_chunk, response = merger.add_chunk(record.fields)
        if is_chunk:
            pending += [record._replace(fields=response)] if response is not None else []
            continue
        rows = _unpack_export(record.fields)
        position_unit = f"{record.position_unit} {record.position}, entry"
        unpacked = (
            [record]
            if rows is None
            else [Record(record.path, position, row, position_unit) for position, row in enumerate(rows, 1)]
        )
        if pending:
            pending += unpacked
        else:
            yield from unpacked
    yield from pending


def _unpack_export(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows of an export, or None if `fields` is an ordinary record."""
    if "eval" in fields and is_object_list(fields.get("samples")):
        return [row for sample in fields["samples"] for row in _unpack_inspect_sample(sample)]
    if "epoch" in fields and "target" in fields and isinstance(fields.get("output"), dict):
        return list(_unpack_inspect_sample(fields))
    results = fields.get("results")
    results = results.get("results") if isinstance(results, dict) else results
    if is_object_list(results) and all("vars" in result for result in results):  # promptfoo
        return list(results)
    if fields.keys() == {"data", "meta"} and is_object_list(fields["data"]):  # A page of Langfuse's API.
        return [row for observation in fields["data"] for row in _unpack_langfuse_tree(observation)]
    if _is_langfuse_step(fields) or _get_langfuse_children(fields):
        return _unpack_langfuse_tree(fields)
    if fields.get("object") == "list" and is_object_list(fields.get("data")):  # A page of OpenAI's API.
        return list(fields["data"])
    if "adapter_spec" in fields and is_object_list(fields.get("request_states")):
        return list(map(_convert_helm_state, fields["request_states"]))
    if (rows := _unpack_message_tree(fields)) is not None:
        return rows
    return unpack_spans(fields)


def _is_langfuse_step(fields: dict[str, Any]) -> bool:
    """Return whether `fields` is an observation of something other than a model: a tool, or a span with no output."""
    if "traceId" not in fields and "trace_id" not in fields:
        return False
    step_type = fields.get("type")
    return step_type in _LANGFUSE_TOOL_TYPES or (step_type in ("SPAN", "EVENT") and not fields.get("output"))


def _get_langfuse_children(fields: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Return the observations that are nested in a trace or in another observation, by their key."""
    return {
        key: children
        for key in _LANGFUSE_CHILD_KEYS
        if is_object_list(children := fields.get(key)) and all("traceId" in child for child in children)
    }


def _unpack_langfuse_tree(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each observation of a model, and for `fields` itself unless it only repeats their output."""
    children = _get_langfuse_children(fields)
    rows = [row for nested in children.values() for child in nested for row in _unpack_langfuse_tree(child)]
    output = fields.get("output")
    is_repeated = any(output in (row.get("output"), extract_text(row.get("output"))) for row in rows)
    if _is_langfuse_step(fields) or (children and (not output or is_repeated)):
        return rows
    parent_fields = {key: value for key, value in fields.items() if key not in children}
    return [*rows, {"traceId": fields.get("id")} | parent_fields if children else parent_fields]


def _convert_helm_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the row of a HELM request state, without the `text` fields of its inputs, references and tokens."""
    completions = (state.get("result") or {}).get("completions") or ()
    return {
        "prompt_id": (state.get("instance") or {}).get("id"),
        "prompt": (state.get("request") or {}).get("prompt"),
        "choices": [{key: value for key, value in item.items() if key != "tokens"} for item in completions],
    }


def _unpack_inspect_sample(sample: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each distinct reply in a sample's messages, output and model events. Graders are excluded."""
    sample = _resolve_attachments(sample, sample.get("attachments") or {})
    events = itertools.takewhile(
        lambda event: event.get("type") not in ("scorer", "scorers"), sample.get("events") or ()
    )
    calls = [(sample.get("input"), sample.get("output"))]
    calls += [(event.get("input"), event.get("output")) for event in events if event.get("event") == "model"]
    choices = [(prompt, choice) for prompt, output in calls for choice in (output or {}).get("choices") or ()]
    choices_by_text = {extract_text(choice.get("message")): (prompt, choice) for prompt, choice in reversed(choices)}

    replies = []
    messages = sample.get("messages") or []
    for position, message in enumerate(messages):
        if get_role(message) == ASSISTANT and message.get("source") != "input":
            _, choice = choices_by_text.pop(extract_text(message), (None, {"message": message}))
            replies.append((messages[:position], choice))
    replies += reversed(choices_by_text.values())
    labels = {"prompt_id": sample.get("id"), "epoch": sample.get("epoch")}
    for prompt, choice in replies:
        history = parse_conversation(prompt)
        yield labels | {"prompt": join_messages(history) if history else prompt, "choices": [choice]}
    if not replies:
        yield labels | {"error": sample.get("error") or "the sample has no output"}


def _resolve_attachments(value: Any, attachments: dict[str, str]) -> Any:
    if isinstance(value, str) and (reference := _ATTACHMENT.fullmatch(value)):
        return attachments.get(reference[1], value)
    if isinstance(value, list):
        return [_resolve_attachments(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_attachments(item, attachments) for key, item in value.items()}
    return value


def _unpack_message_tree(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return a row for each reply in any branch, with its parent as the prompt, or None if `fields` has no tree.

    ChatGPT and OpenAssistant export conversations as trees.
    """
    mapping, root = fields.get("mapping"), fields.get("prompt")
    if isinstance(mapping, dict) and is_object_list(nodes := list(mapping.values())):
        messages = {key: node.get("message") for key, node in mapping.items()}
        edges = [(messages.get(node.get("parent")), node["message"]) for node in nodes if get_role(node.get("message"))]
    elif isinstance(root, dict) and "replies" in root and get_role(root):
        edges = list(_iter_nested_edges(None, root))
    else:
        return None
    rows = []
    for parent, message in edges:
        role = get_role(message)
        if role == ASSISTANT:
            rows.append({"prompt": extract_text(parent), "choices": [{"message": message}]})
        elif role not in KNOWN_ROLES:
            rows.append({"error": f"a message has the unknown role {role!r}"})
    return rows if edges else None


def _iter_nested_edges(parent: Any, node: dict[str, Any]) -> Iterator[_Edge]:
    message = {key: value for key, value in node.items() if key != "replies"}
    yield parent, message
    for child in node.get("replies") or ():
        yield from _iter_nested_edges(message, child)
