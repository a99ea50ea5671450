"""Reassemble streamed responses, so that a copy that is split over many chunks is traced as one text."""

from typing import Any

from propme.readers.strings import decode_container, is_structural_key

_RESPONSES_PREFIX = "response."  # Of the type of each event of OpenAI's Responses API.
_ANTHROPIC_EVENTS = ("message_start", "message_delta", "message_stop", "ping")
_BEDROCK_EVENTS = frozenset(
    ("messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop")
)
_ARGUMENT_DELTA_KEYS = ("partial_json", "toolUse")


class StreamMerger:
    """Merges chunks into responses that have OpenAI's `choices`, or else the form of their API's whole response."""

    def __init__(self) -> None:
        self._open_responses: dict[Any, dict[str, Any]] = {}

    def add_chunk(self, chunk: dict[str, Any]) -> tuple[bool, dict[str, Any] | None]:
        """Return whether `chunk` is part of a stream and, if it starts one, the response that later chunks extend."""
        event_type = chunk.get("type")
        if "choices" in chunk:
            return self._add_choices(chunk, "choices", chunk.get("id") if "object" in chunk else None)
        if "candidates" in chunk:
            return self._add_choices(chunk, "candidates", chunk.get("responseId") or chunk.get("response_id"))
        if "done" in chunk and "created_at" in chunk and (chunk["done"] is False or "ollama" in self._open_responses):
            return True, self._add_ollama_chunk(chunk)
        if isinstance(event_type, str) and event_type.startswith(_RESPONSES_PREFIX):
            return True, self._add_responses_event(chunk, event_type)
        if isinstance(event_type, str) and (event_type in _ANTHROPIC_EVENTS or event_type.startswith("content_block_")):
            return True, self._add_block_event(chunk, event_type == "message_start")
        if names := _BEDROCK_EVENTS.intersection(chunk):
            return True, self._add_block_event(chunk[min(names)], "messageStart" in names)
        return chunk.keys() == {"metadata"} and "blocks" in self._open_responses, None

    def _open_stream(self, key: Any, response: dict[str, Any]) -> dict[str, Any]:
        self._open_responses[key] = response
        return response

    def _add_choices(self, chunk: dict[str, Any], key: str, stream_id: Any) -> tuple[bool, dict[str, Any] | None]:
        choices, stream_key = chunk[key] or [], (key, str(stream_id))
        if not (isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
            return False, None
        response = self._open_responses.get(stream_key)
        choices_by_index = {choice.get("index") or 0: choice for choice in response[key]} if response else {}
        finished_flags = [_is_finished(choices_by_index.get(choice.get("index") or 0, {})) for choice in choices]
        is_delta = chunk.get("object") == "chat.completion.chunk" or any(choice.get("delta") for choice in choices)
        if (
            not is_delta
        ):  # Completions and Gemini stream in their usual form: one id, and no finish reason until the end.
            starts_stream = bool(choices) and not any(_is_finished(choice) or "message" in choice for choice in choices)
            if not (stream_id and (starts_stream or (response and not any(finished_flags)))):
                return False, None
        if response is not None and not any(finished_flags):
            new_fields = {name: value for name, value in chunk.items() if response.get(name) is None}
            _merge_delta(response, new_fields | {key: choices})
            return True, None
        if not any(_has_text(choice) or (not _is_finished(choice) and not response) for choice in choices):
            return True, None  # It has only usage or the results of a content filter.
        return True, self._open_stream(stream_key, _merge_delta({}, chunk))

    def _add_ollama_chunk(self, chunk: dict[str, Any]) -> dict[str, Any] | None:
        is_new = "ollama" not in self._open_responses
        response = _merge_delta(self._open_responses.setdefault("ollama", {}), chunk)
        if chunk["done"]:
            del self._open_responses["ollama"]
        return response if is_new else None

    def _add_responses_event(self, event: dict[str, Any], event_type: str) -> dict[str, Any] | None:
        """Merge an event of the Responses API. The deltas form `output` until the last event repeats it in full."""
        is_new = event_type == "response.created" or "responses" not in self._open_responses
        if is_new:
            self._open_stream("responses", {"object": "response", "status": "in_progress", "output": []})
        response = self._open_responses["responses"]
        if isinstance(snapshot := event.get("response"), dict):
            response.update(snapshot, output=list(snapshot.get("output") or response["output"]))
            if event_type in ("response.completed", "response.incomplete", "response.failed"):
                del self._open_responses["responses"]
        elif isinstance(event.get("delta"), str) and event_type != "response.audio.delta":
            block = {"index": event.get("output_index") or 0, "type": "output_text", "text": event["delta"]}
            _merge_delta(response, {"output": [{"index": 0, "role": "assistant", "content": [block]}]})
        return response if is_new else None

    def _add_block_event(self, event: dict[str, Any], starts_message: bool) -> dict[str, Any] | None:
        """Merge an event of Anthropic's or Bedrock's stream."""
        is_new = starts_message or "blocks" not in self._open_responses
        response = (
            self._open_stream("blocks", {"choices": [{"index": 0}]}) if is_new else self._open_responses["blocks"]
        )
        delta = dict(event.get("delta") or event.get("content_block") or {})
        choice: dict[str, Any] = {"index": 0, "stop_reason": delta.pop("stop_reason", event.get("stopReason"))}
        index = event.get("index", event.get("contentBlockIndex"))
        for key in _ARGUMENT_DELTA_KEYS:
            if (arguments := delta.pop(key, None)) is not None:
                text = arguments.get("input") if isinstance(arguments, dict) else arguments
                choice["tool_calls"] = [{"index": index, "arguments": text}]
        if index is not None and (delta.get("type") != "tool_use" or delta.get("input")):
            choice["content"] = [delta | {"index": index}]
        _merge_delta(response, {"choices": [choice]})
        return response if is_new else None


def _is_finished(choice: dict[str, Any]) -> bool:
    return bool(choice.get("finish_reason") or choice.get("finishReason"))


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta")
    return bool(any(delta.values()) if isinstance(delta, dict) else choice.get("text") or choice.get("content"))


def _merge_delta(target: dict[str, Any], delta: dict[str, Any]) -> dict[str, Any]:
    """Append the strings of `delta` to those of `target`, at any depth, and return `target`."""
    for key, value in delta.items():
        previous = target.get(key)
        if isinstance(value, dict):
            target[key] = _merge_delta(previous if isinstance(previous, dict) else {}, value)
        elif isinstance(value, list):
            items = target[key] = previous if isinstance(previous, list) else []
            for item in value:
                _merge_item(items, item, default_index=0 if key in ("choices", "candidates") else None)
        elif isinstance(value, str) and isinstance(previous, str) and not is_structural_key(key):
            target[key] = previous + value
        elif value is not None and (value != "" or previous is None):
            target[key] = value
    return target


def _merge_item(items: list[Any], item: Any, default_index: int | None) -> None:
    """Merge `item` into the one that has its `index`, or else append it."""
    if not isinstance(item, dict):
        items.append(item)
        return
    index = default_index if item.get("index") is None else item["index"]
    matches = (other for other in items if isinstance(other, dict) and other.get("index", default_index) == index)
    if index is not None and (target := next(matches, None)) is not None:
        _merge_delta(target, item)
    else:
        items.append(_merge_delta({}, item))


def merge_chunk_list(items: list[Any]) -> list[dict[str, Any]]:
    """Return the responses that `items` stream, or an empty list if any item is not a chunk."""
    merger, responses = StreamMerger(), []
    for item in map(decode_container, items):
        is_chunk, response = merger.add_chunk(item) if isinstance(item, dict) else (False, None)
        if not is_chunk:
            return []
        responses += [response] if response is not None else []
    return responses
