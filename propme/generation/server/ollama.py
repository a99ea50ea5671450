"""The client for Ollama's native API. Its OpenAI endpoints apply a repetition penalty that they cannot turn off."""

import re
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

import msgspec
from msgspec import Struct

from propme.errors import PropMeError
from propme.generation.server.chat import map_tool_arguments
from propme.generation.server.clients import CompletionRequest, ServerClient
from propme.generation.server.connection import Connection
from propme.generation.server.responses import Choice, CompletionResponse, TokenUsage, parse_reply_message
from propme.generation.server.served_model import ModelCard, ServedModel
from propme.prompts.messages import Message
from propme.prompts.reasoning import REASONING_SWITCHES

_MIN_VERSION = (0, 13)  # Earlier versions may ignore `truncate` and `shift`.
_MIN_CONTEXT_TOKENS = 4096
_TEMPLATE_OVERHEAD_TOKENS = 1024
_THINK_ARGUMENTS = ("reasoning_effort", *REASONING_SWITCHES)  # The template variables that `think` sets.


class _VersionResponse(Struct):
    version: str


class _ShowResponse(Struct):
    modelfile: str = ""
    template: str = ""
    model_info: dict[str, Any] | None = None

    def get_instruction_values(self, instruction: str) -> list[str]:
        return re.findall(rf"^{instruction} (.+)$", self.modelfile, re.MULTILINE)

    def get_blob_names(self, instruction: str) -> list[str]:
        """Return the file names, which are SHA-256 digests, of FROM or ADAPTER paths with either separator."""
        return [PureWindowsPath(path).name for path in self.get_instruction_values(instruction)]


class _GenerationResponse(Struct):
    model: str | None = None
    response: str | None = None
    message: dict[str, Any] | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None


def fetch_ollama_version(connection: Connection) -> str | None:
    """Return the server's Ollama version, or None if it is other software."""
    response = connection.send_optional_request("/api/version", _VersionResponse)
    return response.version if response else None


class OllamaClient(ServerClient):
    """The client for Ollama 0.13 or later."""

    name = "ollama"
    prefers_client_template = True  # Its Go templates are rewrites of the templates that training used.
    repetition_penalty_error = "Ollama ignores the repetition penalty for many models; drop it, or use generate.py"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._context_tokens = _MIN_CONTEXT_TOKENS
        self._has_chat_template = False
        version = fetch_ollama_version(connection) or "unknown"
        if tuple(map(int, re.findall(r"\d+", version))) < _MIN_VERSION:
            raise PropMeError(
                f"{connection.address} reports Ollama version {version}, which may truncate prompts silently; "
                f"upgrade to {'.'.join(map(str, _MIN_VERSION))} or later, or correct --server"
            )

    def get_request_name(self, model: str, revision: str | None) -> str:
        """Add the default tag, with which Ollama lists a model."""
        return model if ":" in model.rpartition("/")[2] else f"{model}:latest"

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        details = self._fetch_details(card.id)
        info = details.model_info or {}
        return ServedModel(
            card.id,
            source=next(iter(details.get_blob_names("FROM")), None),
            adapters=details.get_blob_names("ADAPTER"),
            context=info.get(f"{info.get('general.architecture')}.context_length"),
        )

    def request_completion(self, model: str, prompt: str | list[int], request: CompletionRequest) -> CompletionResponse:
        if not prompt:
            raise PropMeError("Ollama generates nothing for an empty prompt; remove empty prompts, or use generate.py")
        # With `think` false, reasoning stays in the text with the tags that the model wrote.
        fields = {"prompt": prompt, "raw": True, "think": False}
        return self._request_generation("/api/generate", model, fields, request)

    def request_chat_completion(
        self, model: str, messages: list[Message], request: CompletionRequest
    ) -> CompletionResponse:
        self._check_chat_template(model)
        arguments = request.template_arguments or {}
        if unsupported := sorted(arguments.keys() - set(_THINK_ARGUMENTS)):
            raise PropMeError(
                f"Ollama cannot pass {', '.join(unsupported)} to its chat template; "
                "pass --tokenizer, so that the model's own template is applied"
            )
        fields: dict[str, Any] = {"messages": [_convert_message(message) for message in messages]}
        if request.tools:
            fields["tools"] = request.tools
        think = next((arguments[name] for name in _THINK_ARGUMENTS if name in arguments), None)
        # Ollama enables reasoning by default where it is supported, and rejects a true `think` elsewhere.
        if think is False or (think and request.has_user_arguments):
            fields["think"] = think
        return self._request_generation("/api/chat", model, fields, request)

    def _fetch_details(self, model: str) -> _ShowResponse:
        return self.connection.send_request(f"{self.connection.root_url}/api/show", _ShowResponse, {"model": model})

    def _check_chat_template(self, model: str) -> None:
        """Reject a model whose template Ollama did not recognize on import. It would get the bare message text."""
        if self._has_chat_template:
            return
        details = self._fetch_details(model)
        if details.template.strip() == "{{ .Prompt }}" and not details.get_instruction_values("RENDERER"):
            raise PropMeError(
                f"Ollama has no chat template for {model}; "
                "pass a --tokenizer that has one, or add a TEMPLATE to its Modelfile"
            )
        self._has_chat_template = True

    def _request_generation(
        self, endpoint: str, model: str, fields: dict[str, Any], request: CompletionRequest
    ) -> CompletionResponse:
        decoding = request.decoding
        options = {
            "num_ctx": self._reserve_context(fields, decoding.max_new_tokens),
            "num_predict": decoding.max_new_tokens,
            "seed": request.seed,
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
            "min_p": 0.0,
            "typical_p": 1.0,
            "repeat_penalty": 1.0,
            "repeat_last_n": 0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop": list(request.end_texts),
        }
        # Without `truncate` and `shift` false, Ollama discards prompt tokens that exceed `num_ctx`.
        body = fields | {"model": model, "options": options, "stream": False, "truncate": False, "shift": False}
        response = self.connection.send_request(self.connection.root_url + endpoint, _GenerationResponse, body)
        choice = Choice(text=response.response, message=response.message, finish_reason=response.done_reason)
        return CompletionResponse(response.model, [choice], TokenUsage(response.prompt_eval_count, response.eval_count))

    def _reserve_context(self, fields: dict[str, Any], max_new_tokens: int) -> int:
        """Return a `num_ctx` that holds the request. Ollama limits it to the model's context length.

        A prompt has at most one token per byte. The value only grows, since each change reloads the model.
        """
        required_tokens = len(msgspec.json.encode(fields)) + _TEMPLATE_OVERHEAD_TOKENS + max_new_tokens
        self._context_tokens = max(self._context_tokens, 1 << (required_tokens - 1).bit_length())
        return self._context_tokens


def _convert_message(message: Message) -> Message:
    """Return the message in Ollama's schema, which has `thinking`, `tool_name` and tool arguments as objects."""
    renamed_fields = {"thinking": parse_reply_message(message).reasoning, "tool_name": message.get("name")}
    converted = map_tool_arguments(message, _decode_arguments)
    return converted | {key: value for key, value in renamed_fields.items() if value}


def _decode_arguments(arguments: Any) -> Any:
    with suppress(TypeError, msgspec.DecodeError):  # Ollama reports arguments that are not an object.
        return msgspec.json.decode(arguments)
    return arguments
