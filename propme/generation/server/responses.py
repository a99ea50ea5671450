"""The schema of a completion response, and the checks that it must pass before its text is stored."""

import re
from dataclasses import replace
from typing import Any

from msgspec import Struct

from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.generation.backend import Completion, GenerationTask
from propme.generation.server.tokenizer import ServerTokenizer
from propme.readers.finish_reasons import FinishStatus, classify_finish_reason
from propme.readers.message_parser import parse_message
from propme.readers.messages import BLANK_LINE, ChatMessage, merge_messages
from propme.readers.roles import ASSISTANT

CONTENT_FILTER_CODE = "content_filter"  # The error code for a prompt that a content filter blocked.
_REASONING_START_TAG, _REASONING_END_TAG = "<think>", "</think>"
_MAX_EMPTY_REPLY_TOKENS = 8  # An empty reply still has its end-of-turn and channel tokens.


def parse_reply_message(message: dict[str, Any]) -> ChatMessage:
    """Parse the assistant `message`, separating its reasoning from all other text."""
    return merge_messages(parse_message(message, ASSISTANT), ASSISTANT)


class Choice(Struct):
    """One entry of a response's `choices`."""

    index: int = 0
    text: str | None = None  # For a chat message, all of its text apart from `reasoning`.
    token_ids: list[int] | None = None
    finish_reason: Any = None
    message: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.message is not None:
            self.text = replace(parse_reply_message(self.message), reasoning="").text or ""

    @property
    def reasoning(self) -> str:
        return parse_reply_message(self.message or {}).reasoning

    @property
    def has_reply(self) -> bool:
        """Whether a chat message has content or a tool call. Text under other keys may be mere metadata."""
        message = parse_reply_message(self.message or {})
        return bool((message.content or "").strip() or message.tool_calls)

    @property
    def full_text(self) -> str:
        """The reasoning, in its tags, and then the reply. This reverses a server's reasoning parser."""
        reasoning = self.reasoning and f"{_REASONING_START_TAG}{self.reasoning}{_REASONING_END_TAG}"
        return _replace_lone_surrogates(f"{reasoning}{self.text or ''}")

    @property
    def status(self) -> FinishStatus:
        return classify_finish_reason(self.finish_reason)


class _CompletionTokenDetails(Struct):
    reasoning_tokens: int | None = None


class TokenUsage(Struct):
    """The token counts of a response."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _CompletionTokenDetails | None = None

    @property
    def output_tokens(self) -> int | None:
        """All generated tokens. Some APIs count reasoning in `total_tokens` but not in `completion_tokens`."""
        if self.total_tokens and self.prompt_tokens:
            return max(self.total_tokens - self.prompt_tokens, self.completion_tokens or 0)
        return self.completion_tokens

    @property
    def reasoning_tokens(self) -> int:
        reported_tokens = self.completion_tokens_details and self.completion_tokens_details.reasoning_tokens
        return reported_tokens or (self.output_tokens or 0) - (self.completion_tokens or 0)

    @property
    def reply_tokens(self) -> int:
        return (self.output_tokens or 0) - self.reasoning_tokens


class CompletionResponse(Struct):
    """The fields of OpenAI's response format that PropMe reads, and the `token_ids` that vLLM and SGLang add."""

    model: str | None = None
    choices: list[Choice] | None = None
    usage: TokenUsage | None = None


def read_completion(
    response: CompletionResponse,
    task: GenerationTask,
    decoding: DecodingSettings,
    tokenizer: ServerTokenizer | None,
    reply_limit: int,
) -> Completion:
    """Return the task's completion. Raise if the server did not use the prompt or the token limit as sent.

    `tokenizer` is None if the server applied the chat template. `reply_limit` is the number of tokens that the job
    allows for the reply itself; `decoding.max_new_tokens` may be higher, to allow for reasoning.
    """
    beam_index = 0 if decoding.do_sample else task.sample_idx
    choice = _select_choice(response, beam_index, decoding.num_beams)
    if choice.status is FinishStatus.UNDECIDED:
        return Completion(task.task_index, choice.full_text, filtered=True)  # Partial text may contain a leak.

    # In beam search, `usage` is the sum over all beams, so it does not describe this one.
    usage = response.usage if response.usage and decoding.num_beams == 1 else TokenUsage()
    if tokenizer and usage.prompt_tokens and usage.prompt_tokens != len(task.prompt_ids):
        raise tokenizer.build_mismatch_error(
            f"it counted {usage.prompt_tokens} prompt tokens, expected {len(task.prompt_ids)}"
        )
    if choice.status is FinishStatus.TOKEN_LIMIT:
        if not tokenizer and _is_truncated_by_reasoning(choice, usage, reply_limit):
            # The unclosed tag makes the job retry with a higher limit.
            text = _REASONING_START_TAG + BLANK_LINE.join(filter(None, [choice.reasoning, choice.text]))
            return Completion(task.task_index, _replace_lone_surrogates(text), filtered=True)
        token_count = len(choice.token_ids) if choice.token_ids else usage.output_tokens
        if token_count is not None and token_count < decoding.max_new_tokens:
            raise PropMeError(
                f"the server truncated a completion at {token_count:,} of {decoding.max_new_tokens:,} new tokens; "
                f"raise its token limit or its context length, or pass --max_new_tokens {token_count}"
            )
    text = _decode_choice_text(choice, task, tokenizer)
    # A server's tool-call or reasoning parser may discard text that it cannot parse.
    is_text_missing = not tokenizer and not text and usage.reply_tokens > _MAX_EMPTY_REPLY_TOKENS
    return Completion(task.task_index, text, is_text_missing, is_truncated=choice.status is FinishStatus.TOKEN_LIMIT)


def _is_truncated_by_reasoning(choice: Choice, usage: TokenUsage, reply_limit: int) -> bool:
    """Return whether reasoning left a chat reply no tokens, or hidden reasoning left it under `reply_limit`."""
    has_hidden_reasoning = usage.reasoning_tokens > 0 and not choice.reasoning
    return not choice.has_reply or (has_hidden_reasoning and usage.reply_tokens < reply_limit)


def _select_choice(response: CompletionResponse, beam_index: int, beam_count: int) -> Choice:
    """Return one beam's choice. A missing choice, or a normally ended one with no text field, is an error."""
    choices = {
        choice.index: choice
        for choice in response.choices or []
        if choice.text is not None or choice.status is FinishStatus.UNDECIDED
    }
    if set(choices) != set(range(beam_count)):
        raise PropMeError(f"the server returned {len(choices)} of {beam_count} choices; see its log, and run again")
    return choices[beam_index]


def _decode_choice_text(choice: Choice, task: GenerationTask, tokenizer: ServerTokenizer | None) -> str:
    """Return the text of `choice`, decoded by `tokenizer` if it has token ids. Servers misdecode some vocabularies."""
    server_text = choice.full_text
    if not (tokenizer and choice.token_ids):
        # Byte-level BPE encodes a space as Ġ and a newline as Ċ. Maltese text has both letters, but also has spaces.
        if re.search("[ĠĊ]", server_text) and not re.search("[ \n]", server_text):
            raise PropMeError(
                "the server returns its tokenizer's raw Ġ and Ċ for whitespace, and no token ids; "
                "upgrade it, or use generate.py"
            )
        return server_text
    client_text = tokenizer.decode_completion(choice.token_ids, task.prompt)
    # Many models have unused ids that decode to nothing. An id that only the server decodes indicates a mismatch.
    if len(server_text.strip()) > len(client_text.strip()):
        tokenizer.check_ids_in_vocabulary(choice.token_ids)
    return client_text


def _replace_lone_surrogates(text: str) -> str:
    """Return `text` with U+FFFD for each lone surrogate, which UTF-8 cannot encode."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
