"""Clients that request exactly the configured decoding from each type of server.

Every sampling field is sent, since an omitted field takes the server's or the model's default.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

from msgspec import Struct

from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.generation.server.chat import TEMPLATE_ARGUMENTS_FIELD, ChatEndpoint
from propme.generation.server.connection import Connection
from propme.generation.server.responses import Choice, CompletionResponse, TokenUsage
from propme.generation.server.served_model import ModelCard, ServedModel
from propme.prompts.messages import Message
from propme.readers.roles import ASSISTANT


class CompletionRequest(NamedTuple):
    """The parameters of one completion request, apart from the prompt."""

    seed: int
    decoding: DecodingSettings  # Normalized, so that greedy decoding has the sampling parameters GREEDY.
    end_ids: Sequence[int] = ()  # The tokens that end a reply, if known. The server may not stop at all of them.
    end_texts: Sequence[str] = ()  # The text of each of `end_ids`.
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] | None = None
    has_user_arguments: bool = False  # If not, `template_arguments` only switch reasoning, and may be omitted.


class PromptLogprob(NamedTuple):
    """The log-probability of a prompt's token, and the highest at its position. None is a value that is missing."""

    logprob: float | None
    top_logprob: float | None


class _TokenizeResponse(Struct):
    tokens: list[int]


class ServerClient:
    """The base class of clients. It sends OpenAI's standard fields, and subclasses override what differs."""

    name: str  # The value of --server.
    accepts_token_ids = False
    default_concurrency = 16  # More requests could time out in the queue of a server that runs few at once.
    continues_prefills = False  # Whether /chat/completions continues a final assistant message.
    prefers_client_template = False  # Whether conversations are sent as text in the tokenizer's template, if any.
    drops_leading_space = False  # Whether the server decodes a completion separately from its prompt.
    loads_any_model = False  # Whether a model that is not in /models can be requested.
    supports_beam_search = False
    repetition_penalty_error: str | None = None  # The message if the server's penalty is not that of transformers.

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._chat_endpoint = ChatEndpoint(connection)

    def check_decoding(self, decoding: DecodingSettings) -> None:
        """Raise PropMeError if this server does not implement `decoding` as generate.py does."""
        has_penalty = decoding.repetition_penalty != 1
        if decoding.num_beams > 1 and (has_penalty or not self.supports_beam_search):
            raise PropMeError("only vLLM supports --num_beams, and only without a repetition penalty; use generate.py")
        if has_penalty and self.repetition_penalty_error:
            raise PropMeError(self.repetition_penalty_error)

    def get_request_name(self, model: str, revision: str | None) -> str:
        return model

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        """Return what the server reports about the model of `card`. `cards` is its full model list."""
        return ServedModel(card.id, context=card.max_model_len)

    def fetch_token_ids(self, model: str, text: str) -> list[int] | None:
        """Return the server's token ids for `text`, or None if it has no /tokenize endpoint."""
        body = self._build_tokenize_body(model, text)
        response = self.connection.send_optional_request("/tokenize", _TokenizeResponse, body)
        return response.tokens if response else None

    def request_completion(self, model: str, prompt: str | list[int], request: CompletionRequest) -> CompletionResponse:
        body = self._build_body(model, request) | {"prompt": prompt}
        return self.connection.send_request("/completions", CompletionResponse, body)

    def fetch_logprobs(self, model: str, card: ModelCard | None, token_ids: list[int]) -> list[PromptLogprob]:
        """Return each token's log-probability after the tokens before it.

        The list is empty if the server has no prompt log-probabilities, or returns them for other tokens.
        """
        return []

    def fetch_echoed_logprobs(self, model: str, token_ids: list[int]) -> list[PromptLogprob]:
        """Return the result of `fetch_logprobs` by OpenAI's `echo`, which some other servers have instead."""
        return []

    def request_chat_completion(
        self, model: str, messages: list[Message], request: CompletionRequest
    ) -> CompletionResponse:
        """Send `messages` for the server to apply its chat template. A final assistant message is continued."""
        body = self._build_body(model, request) | {"messages": messages}
        if request.tools:
            body["tools"] = request.tools
        if request.template_arguments:
            body[TEMPLATE_ARGUMENTS_FIELD] = request.template_arguments
        if messages[-1]["role"] == ASSISTANT:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return self._chat_endpoint.send_request(body, are_arguments_optional=not request.has_user_arguments)

    def _build_body(self, model: str, request: CompletionRequest) -> dict[str, Any]:
        decoding = request.decoding
        return {
            "model": model,
            "seed": request.seed,
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            **self._build_extra_fields(request),
        }

    def _build_tokenize_body(self, model: str, text: str) -> dict[str, Any]:
        return {"model": model, "prompt": text}

    def _build_extra_fields(self, request: CompletionRequest) -> dict[str, Any]:
        return {"frequency_penalty": 0.0, "presence_penalty": 0.0}


class OpenAIClient(ServerClient):
    """The client for a server that has only OpenAI's standard fields."""

    name = "openai"
    repetition_penalty_error = "OpenAI's API has no repetition penalty; drop --repetition_penalty, or change --server"

    def check_decoding(self, decoding: DecodingSettings) -> None:
        super().check_decoding(decoding)
        if decoding.normalize().top_k:
            raise PropMeError("OpenAI's API has no top-k; drop --top_k, or choose another --server")


class _VllmLogprob(Struct):
    logprob: float | None = None
    rank: int | None = None


class _EchoedLogprobs(Struct):
    token_logprobs: list[float | None] = []  # Of the prompt's tokens, and then of the generated token.
    top_logprobs: list[dict[str, float] | None] = []


class _VllmLogprobChoice(Struct):
    logprobs: _EchoedLogprobs | None = None
    prompt_logprobs: list[dict[str, _VllmLogprob] | None] | None = None  # For each position, by token id.


class _VllmLogprobResponse(Struct):
    choices: tuple[_VllmLogprobChoice]


class VllmClient(ServerClient):
    """The client for vLLM."""

    name = "vllm"
    default_concurrency = 128
    accepts_token_ids = True
    continues_prefills = True
    supports_beam_search = True

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        # An adapter has its own card, whose `parent` is the base model.
        base = next((other_card for other_card in cards if other_card.id == card.parent), card)
        adapters = [] if base is card else [card.root or card.id]
        return ServedModel(card.id, source=base.root, adapters=adapters, context=base.max_model_len)

    def fetch_logprobs(self, model: str, card: ModelCard | None, token_ids: list[int]) -> list[PromptLogprob]:
        choice = self._request_logprobs(model, token_ids, {"prompt_logprobs": 1})
        positions = [position or {} for position in choice.prompt_logprobs or []]
        if len(positions) != len(token_ids):
            return []
        return [
            PromptLogprob(
                position.get(str(token_id), _VllmLogprob()).logprob,
                next((entry.logprob for entry in position.values() if entry.rank == 1), None),
            )
            for position, token_id in zip(positions, token_ids, strict=True)
        ]

    def fetch_echoed_logprobs(self, model: str, token_ids: list[int]) -> list[PromptLogprob]:
        echoed = self._request_logprobs(model, token_ids, {"echo": True, "logprobs": 1}).logprobs
        if not (echoed and len(echoed.token_logprobs) == len(echoed.top_logprobs) == len(token_ids) + 1):
            return []
        top_logprobs = [max(position.values()) if position else None for position in echoed.top_logprobs]
        return list(map(PromptLogprob, echoed.token_logprobs[:-1], top_logprobs))

    def _request_logprobs(self, model: str, token_ids: list[int], fields: dict[str, Any]) -> _VllmLogprobChoice:
        body = {"model": model, "prompt": token_ids, "max_tokens": 1, "temperature": 0.0, **fields}
        response = self.connection.send_optional_request("/completions", _VllmLogprobResponse, body, at_root=False)
        return response.choices[0] if response else _VllmLogprobChoice()

    def _build_extra_fields(self, request: CompletionRequest) -> dict[str, Any]:
        decoding = request.decoding
        return super()._build_extra_fields(request) | {
            "top_k": decoding.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": decoding.repetition_penalty,
            "n": decoding.num_beams,
            "use_beam_search": decoding.num_beams > 1,
            "return_token_ids": True,
            "stop_token_ids": list(request.end_ids),
        }


class _SglangInfo(Struct):
    model_path: str


class _SglangMetadata(Struct):
    input_token_logprobs: list[tuple[float | None, int, str | None]]  # Log-probability, token id and token text.
    input_top_logprobs: list[list[tuple[float | None, int, str | None]] | None] | None = None


class _SglangLogprobResponse(Struct):
    meta_info: _SglangMetadata


class SglangClient(VllmClient):
    """The client for SGLang, which accepts vLLM's fields and ignores those that it does not implement."""

    name = "sglang"
    supports_beam_search = False
    repetition_penalty_error = "SGLang's penalty excludes the prompt; drop --repetition_penalty, or use generate.py"

    def check_decoding(self, decoding: DecodingSettings) -> None:
        super().check_decoding(decoding)
        if decoding.normalize().top_k and decoding.top_p < 1:
            raise PropMeError("SGLang does not apply top-k before top-p; pass --top_p 1, or use generate.py")

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        served_model = super().describe_model(card, cards)
        # SGLang's `root` only repeats the model name. Older versions have /get_model_info instead of /model_info.
        send_request = self.connection.send_optional_request
        info = send_request("/model_info", _SglangInfo) or send_request("/get_model_info", _SglangInfo)
        served_model.source = info.model_path if info else None
        return served_model

    def fetch_logprobs(self, model: str, card: ModelCard | None, token_ids: list[int]) -> list[PromptLogprob]:
        """Use the native /generate endpoint, which has no `model` field and selects an adapter by `lora_path`."""
        if card is None:  # Without the model list, `model` may or may not name an adapter.
            return []
        body = {
            "input_ids": token_ids,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0.0},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 1,
            "lora_path": card.id if card.parent else None,
        }
        response = self.connection.send_optional_request("/generate", _SglangLogprobResponse, body)
        positions = response.meta_info.input_token_logprobs if response else []
        if not response or [token_id for _, token_id, _ in positions] != token_ids:
            return []
        top_positions = response.meta_info.input_top_logprobs or []
        if len(top_positions) != len(positions):
            top_positions = [None] * len(positions)
        return [
            PromptLogprob(logprob, top_entries[0][0] if top_entries else None)
            for (logprob, _, _), top_entries in zip(positions, top_positions, strict=True)
        ]


class _LlamaProperties(Struct):
    model_path: str
    default_generation_settings: dict[str, Any] = {}


class _LlamaAdapter(Struct):
    path: str
    scale: float


class _LlamaResponse(Struct):
    content: str
    tokens_evaluated: int
    tokens_predicted: int
    model: str | None = None
    tokens: list[int] | None = None
    stop_type: str | None = None


class LlamaCppClient(ServerClient):
    """The client for llama.cpp. It uses the native /completion endpoint, since /v1/completions returns no token ids."""

    name = "llama.cpp"
    accepts_token_ids = True
    continues_prefills = True
    # The server parses even a plain completion as a chat message, and returns HTTP 500 for invalid UTF-8. This parser
    # accepts any output.
    _PASSTHROUGH_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        query = urlencode({"model": card.id})  # One server may route to several models.
        served_model = ServedModel(card.id)
        if properties := self.connection.send_optional_request(f"/props?{query}", _LlamaProperties):
            served_model.source = properties.model_path
            served_model.context = properties.default_generation_settings.get("n_ctx")
        adapters = self.connection.send_optional_request(f"/lora-adapters?{query}", list[_LlamaAdapter]) or []
        served_model.adapters = [f"{adapter.path} at scale {adapter.scale:g}" for adapter in adapters if adapter.scale]
        return served_model

    def request_completion(self, model: str, prompt: str | list[int], request: CompletionRequest) -> CompletionResponse:
        body = self._build_body(model, request) | {"prompt": prompt, "chat_parser": self._PASSTHROUGH_PARSER}
        # By default the penalty covers only the last 64 tokens. Newer versions reject -1, which meant all tokens.
        body["repeat_last_n"] = len(prompt) + request.decoding.max_new_tokens
        response = self.connection.send_request(f"{self.connection.root_url}/completion", _LlamaResponse, body)
        choice = Choice(text=response.content, token_ids=response.tokens, finish_reason=response.stop_type)
        usage = TokenUsage(response.tokens_evaluated, response.tokens_predicted)
        return CompletionResponse(response.model, [choice], usage)

    def request_chat_completion(
        self, model: str, messages: list[Message], request: CompletionRequest
    ) -> CompletionResponse:
        if request.decoding.repetition_penalty != 1:
            raise PropMeError("llama.cpp's repetition penalty needs the prompt's length in tokens; pass --tokenizer")
        response = super().request_chat_completion(model, messages, request)
        prefill = messages[-1]["content"] if messages[-1]["role"] == ASSISTANT else ""
        for choice in response.choices or []:
            # The reply repeats the prefill, without any whitespace that the template trims.
            if choice.text:
                choice.text = choice.text.removeprefix(prefill if choice.text.startswith(prefill) else prefill.strip())
        return response

    def _build_tokenize_body(self, model: str, text: str) -> dict[str, Any]:
        return {"model": model, "content": text, "add_special": True}

    def _build_extra_fields(self, request: CompletionRequest) -> dict[str, Any]:
        decoding = request.decoding
        return super()._build_extra_fields(request) | {
            "n_predict": decoding.max_new_tokens,
            "samplers": ["penalties", "temperature", "top_k", "top_p"],  # By default the temperature comes last.
            "repeat_penalty": decoding.repetition_penalty,
            "top_k": decoding.top_k,
            "min_p": 0.0,
            "mirostat": 0,
            "dynatemp_range": 0.0,
            "return_tokens": True,
        }


class TransformersClient(ServerClient):
    """The client for `transformers serve`."""

    name = "transformers"
    drops_leading_space = True
    loads_any_model = True

    def get_request_name(self, model: str, revision: str | None) -> str:
        """Append `revision` to `model`, since the server loads the revision main for a bare name."""
        return model if revision in (None, "main") or "@" in model else f"{model}@{revision}"

    def describe_model(self, card: ModelCard, cards: list[ModelCard]) -> ServedModel:
        return ServedModel(card.id, source=card.id)  # There are no aliases: a name is a Hub id or a directory.

    def request_completion(self, model: str, prompt: str | list[int], request: CompletionRequest) -> CompletionResponse:
        return self._strip_default_revision(model, super().request_completion(model, prompt, request))

    def request_chat_completion(
        self, model: str, messages: list[Message], request: CompletionRequest
    ) -> CompletionResponse:
        return self._strip_default_revision(model, super().request_chat_completion(model, messages, request))

    def _strip_default_revision(self, model: str, response: CompletionResponse) -> CompletionResponse:
        if response.model and "@" not in model:
            response.model = response.model.replace("@main", "")
        return response

    def _build_extra_fields(self, request: CompletionRequest) -> dict[str, Any]:
        """Return only `generation_config`: the server rejects unknown fields, and misreads `frequency_penalty`.

        It would apply `frequency_penalty` as a repetition penalty.
        """
        decoding = request.decoding
        config: dict[str, Any] = {
            "do_sample": decoding.do_sample,
            "repetition_penalty": decoding.repetition_penalty,
            "num_beams": 1,
            "no_repeat_ngram_size": 0,
        }
        if decoding.do_sample:
            config |= {"top_k": decoding.top_k, "min_p": 0.0, "typical_p": 1.0}
        if request.end_ids:
            config["eos_token_id"] = request.end_ids
        return {"generation_config": json.dumps(config)}
