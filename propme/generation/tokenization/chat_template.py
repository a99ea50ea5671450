"""Render a conversation with a model's chat template."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import jinja2
import tokenizers
from rapidfuzz.distance import Prefix

from propme.errors import PropMeError
from propme.prompts.messages import Message, make_message
from propme.prompts.reasoning import REASONING_SWITCHES
from propme.readers.messages import BLANK_LINE, REASONING_KEYS
from propme.readers.roles import ASSISTANT, USER

# Unicode reserves these two noncharacters for a program's internal use.
# The first is inserted into a special token's text so that it is encoded as text. The normalizer removes it.
ESCAPE_CHARACTER = "\ufdd0"
_END_SENTINEL = "\ufdd1"  # Marks the end of a message in a template's output.
_WHITESPACE_PROBE_TEXT = "a b\nc"
_PROBE_ROLE_SEQUENCES = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


class ChatTemplate:
    """A chat template that escapes special tokens in messages, with the tokenizer that encodes its output."""

    def __init__(self, hf_tokenizer: Any, tokenizer_json: str) -> None:
        """Wrap `hf_tokenizer`, as transformers loads it. `tokenizer_json` is the content of its tokenizer.json."""
        self._hf_tokenizer = hf_tokenizer
        self._text: str = hf_tokenizer.get_chat_template()
        self._variables: dict[str, Any] = {}
        added_tokens = hf_tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        template_tokens = {token.content for token in added_tokens if token.content in self._text}
        control_tokens = special_tokens | {text for text in template_tokens if text.strip()}
        self._special_token_pattern = _compile_alternation(control_tokens)
        # A model generates the non-special control tokens itself, such as <think>.
        self._reply_special_token_pattern = _compile_alternation(special_tokens)
        definition = get_training_definition(hf_tokenizer, tokenizer_json)
        self.tokenizer = _build_unescaping_tokenizer(definition, control_tokens)

        probe_text = self._render([make_message(USER, "a"), make_message(ASSISTANT, "a" + _END_SENTINEL)])
        turn_suffix = probe_text.partition(_END_SENTINEL)[2].strip()
        # The token that ends a reply or, if the template's delimiter is not in the vocabulary, its text.
        self.end_id: int | None = None
        self.end_text: str | None = None
        if token := self._special_token_pattern.match(turn_suffix):
            self.end_id = self.tokenizer.token_to_id(token[0])
        elif text := re.match(r"<[^\s<>]+>", turn_suffix):
            self.end_text = text[0]

    def bind(self, tools: list[Any] | None, arguments: Mapping[str, Any] | None) -> "ChatTemplate":
        """Return a copy that renders with these tool definitions and template variables."""
        bound_template = copy.copy(self)
        bound_template._variables = {"tools": self._escape_special_tokens(tools, USER), **(arguments or {})}
        return bound_template

    def get_reasoning_switches(self, is_enabled: bool) -> dict[str, bool]:
        """Return the variables that switch reasoning on or off and change nothing but the generation prompt.

        A switch that changes a complete conversation, as SmolLM3's does, would depart from what training saw.
        """
        messages = [make_message(USER, "a"), make_message(ASSISTANT, "b")]
        return {
            name: is_enabled
            for name in REASONING_SWITCHES
            if re.search(rf"\b{name}\b", self._text)
            and self._render(messages, **{name: is_enabled}) == self._render(messages)
        }

    def render_conversation(self, messages: list[Message]) -> str:
        """Render all of `messages`, as for training."""
        return self._render(self._escape_messages(messages))

    def render_generation_prompt(self, messages: list[Message]) -> str:
        """Render `messages`, followed by the start of the assistant's next turn."""
        return self._render(self._escape_messages(messages), add_generation_prompt=True)

    def render_open_turn(self, messages: list[Message]) -> str:
        """Render `messages` up to the end of the last message's content, without whitespace that the template trims."""
        *history, last_message = self._escape_messages(messages)
        marked_message = last_message | {"content": f"{last_message['content']}{_END_SENTINEL} "}
        text, sentinel, suffix = self._render([*history, marked_message]).partition(_END_SENTINEL)
        if not sentinel:
            raise PropMeError("the chat template omits the last message; end the conversation with a user turn")
        return text.rstrip() if last_message["content"].strip() and not suffix.startswith(" ") else text

    def split_replay(self, messages: list[Message], continuation: str, skip_reasoning: bool = False) -> tuple[str, str]:
        """Render a training conversation as in training, and split it into (prompt text, target text).

        Trailing whitespace of the turn is excluded, since many templates trim it. With `skip_reasoning`, the prompt
        includes everything before the reply's text, such as the empty reasoning block that Qwen3 inserts.
        """
        has_prefill = messages[-1]["role"] == ASSISTANT
        history, last_message = _split_prefill(messages)
        prefill = last_message["content"]
        full_text = self.render_open_turn([*history, last_message | {"content": (prefill + continuation).rstrip()}])
        target_text = self._escape_reply(continuation.rstrip() if has_prefill else continuation.strip())
        if not has_prefill and full_text.startswith(prompt_text := self.render_generation_prompt(history)):
            inserted_text = full_text.removeprefix(prompt_text).removesuffix(target_text)
            if not (skip_reasoning and full_text.endswith(target_text) and inserted_text.strip()):
                return prompt_text, full_text.removeprefix(prompt_text)
        if full_text.endswith(target_text):
            return full_text.removesuffix(target_text), target_text
        # The template has rewritten the turn, as some templates do to its reasoning.
        return self.render_generation_prompt(history) + self._escape_reply(prefill), target_text

    def split_reasoning_replay(self, messages: list[Message], turn: str, reasoning: str) -> tuple[str, str] | None:
        """Return (prompt text, target text) for a `turn` whose leading `reasoning` was a separate message field.

        Return None if the template does not render such a field.
        """
        fields = [field for field in REASONING_KEYS if field in self._text]
        if not (fields and turn.lstrip().startswith(reasoning.strip())):
            return None
        history, last_message = _split_prefill(messages)
        prefill = last_message["content"]
        reply = turn.lstrip().removeprefix(reasoning.strip()).strip()
        full_reasoning = (prefill + reasoning).strip()
        full_message = make_message(ASSISTANT, reply) | dict.fromkeys(fields, full_reasoning)
        full_text = self.render_open_turn([*history, full_message])
        generation_prompt = self.render_generation_prompt(history)
        turn_start = Prefix.similarity(generation_prompt, full_text)
        reasoning_start = full_text.find(self._escape_reply(full_reasoning), turn_start)
        if reasoning_start < 0:
            return None
        if prefill or not full_text.startswith(generation_prompt):
            turn_start = reasoning_start + len(self._escape_reply(prefill.lstrip()))
        return full_text[:turn_start], full_text[turn_start:]

    def iter_reasoning_splits(self, messages: list[Message], turn: str) -> Iterator[tuple[str, str]]:
        """Yield each possible split of a `turn` whose reasoning is unknown. Any blank line may end the reasoning."""
        turn = turn.strip()
        for blank_line in re.finditer(BLANK_LINE, turn):
            if replay := self.split_reasoning_replay(messages, turn, turn[: blank_line.start()]):
                yield replay

    def _render(self, messages: list[Message], **options: bool) -> str:
        try:
            return str(self._hf_tokenizer.apply_chat_template(messages, tokenize=False, **self._variables | options))
        except Exception as error:  # A Jinja template can raise any exception.
            roles = ", ".join(turn["role"] for turn in messages) or "no"
            raise PropMeError(
                f"the chat template rejects a conversation of {roles} turns ({error}); change the turns, or --system"
            ) from None

    def _escape_messages(self, messages: list[Message]) -> list[Message]:
        return [self._escape_special_tokens(turn, turn["role"]) for turn in messages]

    def _escape_reply(self, text: str) -> str:
        return str(self._escape_special_tokens(text, ASSISTANT))

    def _escape_special_tokens(self, value: Any, role: str) -> Any:
        """Insert ESCAPE_CHARACTER into each special token in `value`, recursing into lists and dicts."""
        if isinstance(value, dict):
            return {key: self._escape_special_tokens(item, role) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_special_tokens(item, role) for item in value]
        if isinstance(value, str):
            pattern = self._reply_special_token_pattern if role == ASSISTANT else self._special_token_pattern
            return pattern.sub(lambda match: match[0][0] + ESCAPE_CHARACTER + match[0][1:], value)
        return value


def find_template_special_tokens(hf_tokenizer: Any) -> set[str]:
    """Return the special tokens that the chat templates of `hf_tokenizer` can emit.

    Some are literals in a template. Others come from a variable or are built from a role name, and appear only when the
    template is rendered.
    """
    templates = hf_tokenizer.chat_template or {}
    texts = []
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        texts.append(template)
        for roles in _PROBE_ROLE_SEQUENCES:
            messages = [{"role": role, "content": "a"} for role in roles]
            with suppress(jinja2.TemplateError, TypeError):  # A template may reject a role, or require `tools`.
                texts.append(hf_tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
    special_tokens = [token.content for token in hf_tokenizer.added_tokens_decoder.values() if token.special]
    return {token for token in special_tokens if any(token in text for text in texts)}


def get_training_definition(hf_tokenizer: Any, tokenizer_json: str) -> dict[str, Any]:
    """Return the JSON definition of the tokenizer that fine-tuning used, without post-processing.

    That is the one that transformers builds. If transformers builds it incorrectly, training cannot have used it, and
    it is the model's own `tokenizer_json`.
    """
    tokenizer, file_tokenizer = hf_tokenizer.backend_tokenizer, tokenizers.Tokenizer.from_str(tokenizer_json)
    probe_ids = [candidate.encode(_WHITESPACE_PROBE_TEXT).ids for candidate in (tokenizer, file_tokenizer)]
    is_built_correctly = len({file_tokenizer.decode(ids).strip() for ids in probe_ids}) == 1
    definition: dict[str, Any] = json.loads(tokenizer.to_str() if is_built_correctly else tokenizer_json)
    return definition | {"post_processor": None, "padding": None, "truncation": None}


def _split_prefill(messages: list[Message]) -> tuple[list[Message], Message]:
    """Return the history and the final assistant message of `messages`. That message is empty without a prefill."""
    if messages[-1]["role"] == ASSISTANT:
        return messages[:-1], messages[-1]
    return messages, make_message(ASSISTANT, "")


def _compile_alternation(texts: set[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `texts` at each position, or nothing if `texts` is empty."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _build_unescaping_tokenizer(definition: dict[str, Any], control_tokens: set[str]) -> tokenizers.Tokenizer:
    """Return the tokenizer `definition`, changed to match `control_tokens` and then remove each ESCAPE_CHARACTER."""
    for token in definition["added_tokens"]:
        token["normalized"] = token["normalized"] and token["content"] not in control_tokens
    unescape_normalizer = {"type": "Replace", "pattern": {"String": ESCAPE_CHARACTER}, "content": ""}
    normalizers = [unescape_normalizer, *filter(None, [definition["normalizer"]])]
    definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    return tokenizers.Tokenizer.from_str(json.dumps(definition))
