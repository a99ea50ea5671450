"""Generate on an OpenAI-compatible server.

Each request generates one completion with its own seed, and the server batches concurrent requests. No other form works
on every server: a list of prompts shares one seed, and `n` is capped or ignored.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.generation.backend import Completion, GenerationTask, ScoringUnavailableError, TokenScores, TokenSequence
from propme.generation.job import GenerationJob
from propme.generation.server import concurrency
from propme.generation.server.chat import TEMPLATE_ARGUMENTS_FIELD
from propme.generation.server.clients import (
    CompletionRequest,
    LlamaCppClient,
    OpenAIClient,
    SglangClient,
    TransformersClient,
    VllmClient,
)
from propme.generation.server.connection import Connection, ServerHTTPError
from propme.generation.server.model_validation import ServedModelValidator
from propme.generation.server.ollama import OllamaClient, fetch_ollama_version
from propme.generation.server.responses import CONTENT_FILTER_CODE, CompletionResponse, read_completion
from propme.generation.server.served_model import list_models
from propme.generation.server.tokenizer import TOKENIZER_PROBE_TEXT, ServerTokenizer
from propme.generation.tokenization.model_tokenizer import PromptSplit
from propme.prompts.messages import Message, make_message
from propme.prompts.reader import Prompt
from propme.readers.roles import USER

_CLIENT_CLASSES = {
    client_class.name: client_class
    for client_class in (VllmClient, SglangClient, LlamaCppClient, OllamaClient, TransformersClient, OpenAIClient)
}
# Servers that report their own name as `owned_by` in /models.
_SOFTWARE_BY_OWNER = {"vllm": VllmClient.name, "sglang": SglangClient.name, "llamacpp": LlamaCppClient.name}
_PROBE_IDS = [1]
_ONE_TOKEN_REQUEST = CompletionRequest(seed=0, decoding=DecodingSettings(max_new_tokens=1).normalize())
# Every model has a high-entropy continuation of this prompt at temperature 2, the maximum of OpenAI's API.
_HIGH_ENTROPY_PROMPT = "walrus of seven the, purple whether"
_HIGH_TEMPERATURE_DECODING = DecodingSettings(max_new_tokens=12, do_sample=True, temperature=2.0, top_p=1.0)
_MAX_PROBE_TOKENS = 8192
_MAX_PROBE_SEEDS = 12
_MIN_DISTINCT_SAMPLES = 3  # Two can differ by rounding alone, when the prompt is served from a cache.


class ServerBackend:
    """A generation backend that sends requests to a model server."""

    def __init__(
        self,
        connection: Connection,
        job: GenerationJob,
        tokenizer: ServerTokenizer | None,
        *,
        dialect: str | None = None,
        served_as: str | None = None,
        should_list_models: bool = True,
        may_use_chat: bool = False,
    ) -> None:
        """Detect the server software, and raise PropMeError unless it serves the model of `job`.

        A job that `may_use_chat` can run without token ids, so the prompt types that the server accepts are probed too.
        """
        self.tokenizer = tokenizer
        self._connection = connection
        self._job = job

        cards = list_models(connection) if should_list_models else []
        owners = [card.owned_by for card in cards]
        software = next((name for owner, name in _SOFTWARE_BY_OWNER.items() if owner in owners), None)
        if not software and (should_list_models or not dialect) and fetch_ollama_version(connection):
            software = OllamaClient.name
            if dialect not in (None, software):
                raise PropMeError(
                    f"{connection.address} is Ollama, which adds a repetition penalty under --server {dialect}; "
                    "drop --server, or add --skip_server_check if it is other software"
                )
        if should_list_models and not software and not dialect:
            software = self._detect_software_from_error()
        # An unknown server either accepts vLLM's fields or rejects them by name.
        self._client = _CLIENT_CLASSES[dialect or software or VllmClient.name](connection)
        self.validator = ServedModelValidator(job, self._client, cards, served_as)

        self._accepts_token_ids = bool(
            tokenizer and self._client.accepts_token_ids and (not may_use_chat or self._can_complete(_PROBE_IDS))
        )
        if not (self._accepts_token_ids or dialect or software):
            self._client = OpenAIClient(connection)
        self._is_chat_only = may_use_chat and not self._accepts_token_ids and not self._can_complete("a")
        self._has_template = bool(tokenizer and tokenizer.template_text)
        self.is_chat_model = self._has_template or self._is_chat_only

        served_model = self.validator.served_model
        self.context_length = served_model.context
        # A job can resume at any address that serves the same model, as after a restart on another port or node.
        self.identity: Any = None if served_model.source else connection.address
        self.metadata: dict[str, Any] = {
            "backend": software or dialect or "unknown",
            "dialect": self._client.name,
            "served_model": served_model.to_record(),
            "prompts_as_text": not self._accepts_token_ids,
        }
        if tokenizer:
            self.metadata["tokenizer"] = tokenizer.name
        if served_model.was_loaded_from(job.model):
            self.metadata["weights"] = served_model.weights

    def _detect_software_from_error(self) -> str | None:
        """Detect `transformers serve`, which does not report its name, by its error for a prompt of token ids."""
        body = {"model": self._job.model, "prompt": _PROBE_IDS, "max_tokens": 1}
        try:
            self._connection.send_request("/completions", CompletionResponse, body)
        except ServerHTTPError as error:
            if "prompt must be a string" in str(error):
                return TransformersClient.name
        return None

    def _can_complete(self, prompt: str | list[int]) -> bool:
        """Return whether the completion endpoint accepts a prompt of the type of `prompt`."""
        try:
            self._client.request_completion(self.validator.request_name, prompt, _ONE_TOKEN_REQUEST)
        except ServerHTTPError as error:
            if error.is_unsupported_request:
                return False
            raise
        return True

    def _uses_server_template(self, prompt: Prompt) -> bool:
        """Return whether `prompt` is sent to /chat/completions, where the server applies the chat template.

        A prefilled turn is rendered by the client if possible, since few servers continue a final assistant message.
        """
        if not prompt.messages:
            return False
        if not self._has_template or self._is_chat_only:
            return True
        return not (self._accepts_token_ids or self._client.prefers_client_template or prompt.continues_turn)

    def split_prompt(self, prompt: Prompt) -> PromptSplit:
        if self._uses_server_template(prompt):
            self._check_can_chat(prompt)
            return PromptSplit([], [], "")
        if self._is_chat_only:
            raise PropMeError(
                f"{self._connection.address} rejects /completions, so it cannot complete plain text; "
                "check --model and --api_key, and send only conversations, with --chat on"
            )
        if not self.tokenizer:
            raise PropMeError(
                f"plain text needs the model's tokenizer, and none could be loaded from {self._job.model!r}; "
                "pass its Hub id or directory as --tokenizer, or send only conversations, with --chat on"
            )
        if self._client.drops_leading_space and self.tokenizer.drops_leading_space():
            raise PropMeError(
                f"`transformers serve` drops the leading space of {self.tokenizer.name}'s completions; use generate.py"
            )
        return self.tokenizer.split_prompt(prompt, as_text=not self._accepts_token_ids)

    def _check_can_chat(self, prompt: Prompt) -> None:
        if prompt.start_of_document:
            problem = "cannot generate a user turn; remove empty prompts and minimal cues"
        elif prompt.continues_turn and not self._client.continues_prefills:
            problem = "may not continue a final assistant message; end each conversation with a user turn"
        elif self._job.decoding.num_beams > 1:
            problem = "does not support beam search; drop --num_beams"
        else:
            return
        raise PropMeError(
            f"/chat/completions of {self._connection.address} {problem}, "
            "or use a server that has /completions, with a --tokenizer that has the chat template"
        )

    def check_decoding(self) -> None:
        """Raise PropMeError if the server cannot decode as generate.py does with the job's settings."""
        self._client.check_decoding(self._job.decoding)

    def check_tokenizer(self) -> None:
        """Raise PropMeError if the client's tokenizer differs from the server's.

        A model that received another tokenizer's ids would appear to leak nothing. Prompts that are sent as text need
        no check here, since the token count of every response is checked.
        """
        if not (self.tokenizer and self._accepts_token_ids):
            return
        if server_ids := self._client.fetch_token_ids(self.validator.request_name, TOKENIZER_PROBE_TEXT):
            self.tokenizer.check_token_ids(server_ids)
        else:
            self.tokenizer.check_token_counts(self._count_tokens)

    def _count_tokens(self, text: str) -> int:
        usage = self._request_completion(text, _ONE_TOKEN_REQUEST).usage
        if not usage or not usage.prompt_tokens:
            raise PropMeError(
                f"{self._connection.address} reports neither token ids nor counts, so --tokenizer cannot be verified; "
                "pass --server openai to send prompts as text"
            )
        return usage.prompt_tokens

    def check_sampling(self, tasks: Sequence[GenerationTask]) -> None:
        """Raise PropMeError if the server's samples do not vary with the seed.

        This needs a separate probe, because a model generates a memorized text for every seed.
        """
        if not self._job.decoding.do_sample:
            return
        decoding = _HIGH_TEMPERATURE_DECODING
        if self._uses_server_template(tasks[0].prompt):
            # Hosted models may accept only temperature 1, and may spend many tokens on reasoning before they reply.
            decoding = replace(decoding, temperature=1.0, max_new_tokens=self._job.decoding.max_new_tokens)
            messages = [make_message(USER, f"Write one odd sentence about this: {_HIGH_ENTROPY_PROMPT}")]
            send_probe = partial(self._request_chat_completion, messages)
        elif self.tokenizer and self._accepts_token_ids:
            send_probe = partial(self._request_completion, self.tokenizer.encode_prompt(_HIGH_ENTROPY_PROMPT))
        else:
            send_probe = partial(self._request_completion, _HIGH_ENTROPY_PROMPT)
        texts: set[str] = set()
        for seed in range(1, _MAX_PROBE_SEEDS + 1):
            choices = send_probe(CompletionRequest(seed, decoding)).choices or []
            texts.update(choice.full_text for choice in choices)
            if len(texts) >= _MIN_DISTINCT_SAMPLES:
                return
            if any(choice.message is not None and not choice.full_text for choice in choices):  # Hidden reasoning.
                decoding = replace(decoding, max_new_tokens=min(4 * decoding.max_new_tokens, _MAX_PROBE_TOKENS))
        raise PropMeError(
            f"{self._connection.address} generated the same text for different seeds, even at temperature "
            f"{decoding.temperature:g}, so all samples of a prompt would be equal; upgrade the server, "
            "or disable its response cache or its deterministic mode (SGLang's --enable-deterministic-inference)"
        )

    @property
    def _concurrency(self) -> int:
        return self._job.batching.batch_size or self._client.default_concurrency

    def compute_losses(self, splits: Sequence[PromptSplit]) -> list[float] | None:
        """Return each split's summed negative log-likelihood of `target_ids` after `prompt_ids`, in nats.

        Return None if the server has no prompt log-probabilities, or if any do not match the tokens.
        """
        if not (self._accepts_token_ids and all(split.prompt_ids for split in splits)):
            return None
        losses: dict[int, float] = {}
        for batch in concurrency.map_concurrently(self._compute_loss, enumerate(splits), self._concurrency):
            for index, loss in batch:
                if loss is None:
                    return None
                losses[index] = loss
        self.validator.check_model_unchanged()
        return [losses[index] for index in range(len(splits))]

    def _compute_loss(self, indexed_split: tuple[int, PromptSplit]) -> tuple[int, float | None]:
        index, split = indexed_split
        token_ids = split.prompt_ids + split.target_ids
        logprobs = self._client.fetch_logprobs(self.validator.request_name, self.validator.card, token_ids)
        target_logprobs = [value for value, _ in logprobs[len(split.prompt_ids) :] if value is not None]
        loss = -math.fsum(target_logprobs)
        is_valid = logprobs and len(target_logprobs) == len(split.target_ids) and math.isfinite(loss)
        return index, loss if is_valid else None

    def score_tokens(self, sequences: Sequence[TokenSequence]) -> list[TokenScores]:
        """Return the scores of each of `sequences`. Raise ScoringUnavailableError if the server lacks any."""
        batches = concurrency.map_concurrently(self._score_tokens, enumerate(sequences), self._concurrency)
        scores = {index: token_scores for batch in batches for index, token_scores in batch}
        self.validator.check_model_unchanged()
        return [scores[index] for index in range(len(sequences))]

    def _score_tokens(self, indexed_sequence: tuple[int, TokenSequence]) -> tuple[int, TokenScores]:
        index, (token_ids, scored_from) = indexed_sequence
        client, model = self._client, self.validator.request_name
        logprobs = []
        if self._accepts_token_ids:
            logprobs = client.fetch_logprobs(model, self.validator.card, token_ids)
            logprobs = logprobs or client.fetch_echoed_logprobs(model, token_ids)
        values = np.array(logprobs[scored_from:], float)  # None becomes NaN.
        if not logprobs or np.isnan(values).any():
            raise ScoringUnavailableError(
                f"The server returned no log-probabilities for a prompt of {len(token_ids):,} tokens.",
                "Load the model locally, or serve it with vLLM or SGLang.",
            )
        return index, TokenScores(values[:, 0], values[:, 0] >= values[:, 1])

    def generate_completions(
        self, tasks: Sequence[GenerationTask], decoding: DecodingSettings, batch_size: int | None
    ) -> Iterator[list[Completion]]:
        """Yield batches of completions for `tasks`, with up to `batch_size` concurrent requests."""
        complete_task = partial(self._complete_task, decoding=decoding)
        for batch in concurrency.map_concurrently(complete_task, tasks, batch_size or self._concurrency):
            self.validator.check_and_record_model()
            yield batch

    def _complete_task(self, task: GenerationTask, decoding: DecodingSettings) -> Completion:
        prompt, tokenizer = task.prompt, self.tokenizer
        request = self._build_request(task, decoding)
        reply_limit = max(prompt.max_new_tokens or 0, self._job.decoding.max_new_tokens)
        try:
            if tokenizer and not self._uses_server_template(prompt):
                server_prompt = task.prompt_ids if self._accepts_token_ids else tokenizer.format_server_prompt(prompt)
                response = self._request_completion(server_prompt, request)
                return read_completion(response, task, request.decoding, tokenizer, reply_limit)
            response = self._request_chat_completion(prompt.messages or [], request)
            return read_completion(response, task, request.decoding, None, reply_limit)
        except PropMeError as error:
            if isinstance(error, ServerHTTPError) and error.code == CONTENT_FILTER_CODE:
                return Completion(task.task_index, "", filtered=True)
            raise PropMeError(f"{prompt.record.location}: {error}") from None

    def _build_request(self, task: GenerationTask, decoding: DecodingSettings) -> CompletionRequest:
        prompt, tokenizer = task.prompt, self.tokenizer
        end_ids = tokenizer.get_end_ids(prompt) if tokenizer and self._has_template and prompt.messages else []
        user_arguments = self._job.formatting.template_arguments or prompt.record.fields.get(TEMPLATE_ARGUMENTS_FIELD)
        return CompletionRequest(
            task.seed,
            replace(decoding.normalize(), max_new_tokens=task.get_token_limit(decoding)),
            end_ids,
            tokenizer.get_token_texts(end_ids) if tokenizer else [],
            prompt.tools,
            prompt.template_arguments,
            has_user_arguments=bool(user_arguments),
        )

    def _request_completion(self, prompt: str | list[int], request: CompletionRequest) -> CompletionResponse:
        response = self._client.request_completion(self.validator.request_name, prompt, request)
        self.validator.check_response(response)
        return response

    def _request_chat_completion(self, messages: list[Message], request: CompletionRequest) -> CompletionResponse:
        response = self._client.request_chat_completion(self.validator.request_name, messages, request)
        self.validator.check_response(response)
        return response
