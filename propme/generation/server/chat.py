"""Send requests to /chat/completions, where hosted models reject some of OpenAI's standard fields."""

import json
import re
from collections.abc import Callable
from typing import Any

from propme.errors import PropMeError
from propme.generation.server.connection import Connection, ServerHTTPError
from propme.generation.server.responses import CONTENT_FILTER_CODE, CompletionResponse
from propme.prompts.messages import Message

TEMPLATE_ARGUMENTS_FIELD = "chat_template_kwargs"
# A field with this value has no effect on decoding, so it can be omitted for a model that rejects it.
_NEUTRAL_VALUES = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


class ChatEndpoint:
    """A server's /chat/completions endpoint, with the set of optional fields that it has rejected."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rejected_fields: frozenset[str] = frozenset()

    def send_request(self, body: dict[str, Any], are_arguments_optional: bool) -> CompletionResponse:
        """Post `body`, omitting fields that the server rejects and that do not affect decoding.

        Chat template arguments are omitted only if `are_arguments_optional`. Tools are never omitted.
        """
        body = body | {"messages": [map_tool_arguments(message, _encode_arguments) for message in body["messages"]]}
        rejected_fields = self._rejected_fields
        neutral_fields = {name for name, value in _NEUTRAL_VALUES.items() if body.get(name) == value}
        optional_fields = {"max_tokens", "seed", *neutral_fields}
        if are_arguments_optional:
            optional_fields.add(TEMPLATE_ARGUMENTS_FIELD)
        while True:
            omitted_fields = rejected_fields & optional_fields
            request_body = {name: value for name, value in body.items() if name not in omitted_fields}
            if "max_tokens" not in request_body:
                request_body["max_completion_tokens"] = body["max_tokens"]
            try:
                response = self._connection.send_request("/chat/completions", CompletionResponse, request_body)
            except ServerHTTPError as error:
                if not error.is_unsupported_request or error.code == CONTENT_FILTER_CODE:
                    raise
                mentioned_fields = request_body.keys() & set(re.findall(r"\w+", error.response_text))
                if mentioned_fields & optional_fields:
                    rejected_fields |= mentioned_fields & optional_fields
                elif mentioned_fields & {"temperature", "top_p"}:
                    hint = "if its sampling parameters are fixed, pass --do_sample --temperature 1 --top_p 1"
                    raise PropMeError(
                        f"the model rejects this decoding ({error.response_text[:300]}); {hint}"
                    ) from None
                elif TEMPLATE_ARGUMENTS_FIELD in request_body.keys() & optional_fields:
                    rejected_fields |= {TEMPLATE_ARGUMENTS_FIELD}  # Some APIs do not name an unknown field.
                elif unsupported_fields := mentioned_fields & {TEMPLATE_ARGUMENTS_FIELD, "tools"}:
                    raise PropMeError(
                        f"the server rejects {' and '.join(sorted(unsupported_fields))} ({error.response_text[:300]}); "
                        "remove that from the prompts and flags, or use --tokenizer on a server with /completions"
                    ) from None
                else:
                    raise
            else:
                self._rejected_fields |= rejected_fields  # The success confirms that these fields caused the errors.
                return response


def map_tool_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """Return the message with `convert` applied to the `function.arguments` of each tool call."""

    def convert_call(call: Any) -> Any:
        match call:
            case {"function": {"arguments": arguments} as function}:
                return call | {"function": {**function, "arguments": convert(arguments)}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(convert_call, calls))} if isinstance(calls, list) else message


def _encode_arguments(arguments: Any) -> str:
    """Return `arguments` as a JSON string, as OpenAI's schema requires. Training data often has an object."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
