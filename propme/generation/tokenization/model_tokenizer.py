"""Convert between text and a model's tokens, which may differ from the index's tokens."""

import itertools
import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers

from propme.errors import PropMeError
from propme.generation.prompt_formats import RenderedPrompt
from propme.generation.tokenization.chat_template import (
    ESCAPE_CHARACTER,
    ChatTemplate,
    find_template_special_tokens,
    get_training_definition,
)
from propme.hub.model_sources import (
    ModelSource,
    find_adapter_base,
    find_model_file,
    find_tokenizer_source,
    read_chat_template,
)
from propme.prompts.reader import Continuation, Prompt
from propme.prompts.reasoning import enables_reasoning, ends_with_opening_tag, has_reasoning

_GENERATION_CONFIG = "generation_config.json"


def _read_configured_end_ids(model: ModelSource) -> list[int]:
    """Return `eos_token_id` from the generation_config.json or config.json of `model` or its base, as a list."""
    base = find_adapter_base(*model) or model
    candidates = dict.fromkeys([(model, _GENERATION_CONFIG), (base, _GENERATION_CONFIG), (base, "config.json")])
    path = next(filter(None, itertools.starmap(find_model_file, candidates)), None)
    end_ids = json.loads(path.read_bytes()).get("eos_token_id", []) if path else []
    return end_ids if isinstance(end_ids, list) else [end_ids]


class PromptSplit(NamedTuple):
    """A document's tokens, split at the end of a prefix."""

    prompt_ids: list[int]
    target_ids: list[int]  # The shortest sequence of following tokens that covers the continuation.
    partial_token: str  # If the prefix ends inside a token, its part of that token. The model must generate it.


def _split_tokens(
    tokenizer: tokenizers.Tokenizer, prefix: str, continuation: Continuation, as_text: bool
) -> PromptSplit:
    """Encode `prefix` and `continuation` together, and split the tokens at the last token boundary in `prefix`."""
    encoded = tokenizer.encode(prefix + continuation.text + continuation.trailing_context, add_special_tokens=False)
    ids, offsets = encoded.ids, encoded.offsets
    start_offsets = [*(start for start, _ in offsets), len(prefix) + len(continuation.text)]
    end_offsets = [end for _, end in offsets]

    def can_split_before(token_index: int) -> bool:
        if start_offsets[token_index] < end_offsets[token_index - 1]:  # The two tokens share a character.
            return False
        prompt_text = prefix[: start_offsets[token_index]]
        return not as_text or tokenizer.encode(prompt_text, add_special_tokens=False).ids == ids[:token_index]

    target_start = sum(start < len(prefix) and end <= len(prefix) for start, end in offsets)
    while target_start and not can_split_before(target_start):
        target_start -= 1
    target_end = sum(start < len(prefix) + len(continuation.text) for start in start_offsets)
    return PromptSplit(ids[:target_start], ids[target_start:target_end], prefix[start_offsets[target_start] :])


def _restrict_special_tokens(tokenizer: tokenizers.Tokenizer, allowed_tokens: set[str]) -> tokenizers.Tokenizer:
    """Return `tokenizer` with `allowed_tokens` as ordinary added tokens. Other special tokens are encoded as text."""
    if allowed_tokens:
        definition = json.loads(tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["special"] = token["special"] and token["content"] not in allowed_tokens
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.encode_special_tokens = True
    return tokenizer


class ModelTokenizer:
    """A model's tokenizer, which reproduces the tokens of training for documents and conversations."""

    def __init__(self, name: str, revision: str | None = None, is_encoder_decoder: bool = False) -> None:
        self.name = name
        self.is_encoder_decoder = is_encoder_decoder
        source = find_tokenizer_source(name, revision)
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=False
        )
        if find_adapter_base(name, revision) or not hf_tokenizer.chat_template:  # A processor may have saved it.
            hf_tokenizer.chat_template = read_chat_template(name, revision) or None
        self._hf_tokenizer = hf_tokenizer
        self.template_text: str | None = hf_tokenizer.get_chat_template() if hf_tokenizer.chat_template else None
        # transformers overrides the pre-tokenizers of Llama and SmolLM2, so that spaces and digits are split
        # differently from pretraining. Documents are therefore encoded with the model's tokenizer.json.
        json_path = find_model_file(source, "tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(str(json_path)) if json_path else hf_tokenizer.backend_tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer_json: str = tokenizer.to_str()
        self._document_tokenizer = _restrict_special_tokens(tokenizer, find_template_special_tokens(hf_tokenizer))
        self._anchor_ids = self.encode("a").ids
        if self._document_tokenizer.decode(self._anchor_ids).strip() != "a":
            raise ValueError("it has no usable tokenizer")

        self.end_id: int | None = hf_tokenizer.eos_token_id
        # Each of these ends a completion. Chat models have one for the end of a turn.
        end_ids = {self.end_id, *_read_configured_end_ids(ModelSource(name, revision))}
        self.end_ids = sorted(end_id for end_id in end_ids if end_id is not None)
        # Models without a start token were trained with the previous document's end token instead.
        self._start_id: int | None = self.end_id if hf_tokenizer.bos_token_id is None else hf_tokenizer.bos_token_id
        first_ids = hf_tokenizer("a")["input_ids"][0], self._document_tokenizer.encode("a").ids[0]
        self._always_adds_start_token = self._start_id in first_ids
        if not is_encoder_decoder:  # The post-processor would trim the offsets of tokens that begin with a space.
            self._document_tokenizer.post_processor = None

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.template_text:
            raise PropMeError(
                f"{self.name} has no chat template; pass --prompt-format plain or alpaca, "
                "or save the template that it was trained with as chat_template.jinja in its directory"
            )
        return ChatTemplate(self._hf_tokenizer, self._tokenizer_json)

    @cached_property
    def _training_tokenizer(self) -> tokenizers.Tokenizer:
        """The tokenizer as a trainer applies it, which encodes the text of a special token as that token."""
        definition = get_training_definition(self._hf_tokenizer, self._tokenizer_json)
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def save(self, directory: Path) -> None:
        self._hf_tokenizer.save_pretrained(directory)
        (directory / "tokenizer.json").write_text(self._tokenizer_json, "utf-8")

    def encode(self, text: str) -> tokenizers.Encoding:
        return self._document_tokenizer.encode(text, add_special_tokens=False)

    def add_start_token(self, ids: list[int], start_of_document: bool) -> list[int]:
        """Prepend the start token to `ids` if it is required and absent. A chat template may have added it."""
        if ids[:1] == [self._start_id] or (ids and not start_of_document and not self._always_adds_start_token):
            return ids
        if self._start_id is None:
            raise PropMeError(f"{self.name} has no start-of-document token; remove empty and minimal-cue prompts")
        return [self._start_id, *ids]

    def encode_prompt(self, text: str, start_of_document: bool = False) -> list[int]:
        """Return the model's input ids for `text`. A decoder never gets the end token that some tokenizers append."""
        if self.is_encoder_decoder:
            return self._document_tokenizer.encode(text).ids
        return self.add_start_token(self.encode(text).ids, start_of_document)

    def format_prompt_text(self, text: str, start_of_document: bool) -> str:
        """Return the text that a server must receive to produce the same ids as `encode_prompt`."""
        if not (start_of_document or self._always_adds_start_token or not text):
            return text
        start_text = self._document_tokenizer.decode(self.add_start_token([], True), skip_special_tokens=False)
        remaining_text = text.removeprefix(start_text) if self.encode(text).ids[:1] == [self._start_id] else text
        # The server's tokenizer adds an automatic start token.
        return remaining_text if self._always_adds_start_token else start_text + remaining_text

    def split_document(
        self, prefix: str, continuation: Continuation | None, start_of_document: bool = False, as_text: bool = False
    ) -> PromptSplit:
        """Split a document into prompt and target tokens as in training. Encoded separately, they could differ.

        A prompt that is sent `as_text` is encoded separately, so the split moves left until that gives the same ids.
        """
        if continuation is None:
            return PromptSplit(self.encode_prompt(prefix, start_of_document), [], "")
        if self.is_encoder_decoder:
            return PromptSplit(self.encode_prompt(prefix), self.encode(continuation.text).ids, "")
        split = _split_tokens(self._document_tokenizer, prefix, continuation, as_text)
        return split._replace(prompt_ids=self.add_start_token(split.prompt_ids, start_of_document))

    def split_prompt(self, prompt: Prompt, as_text: bool = False) -> PromptSplit:
        """Split `prompt`, a document or a conversation, into prompt and target tokens as in training."""
        if isinstance(prompt, RenderedPrompt) and not self.is_encoder_decoder:
            continuation = Continuation(prompt.continuation.text if prompt.continuation else "")
            split = _split_tokens(self._training_tokenizer, prompt.text, continuation, as_text)
            if self._always_adds_start_token and not as_text:  # A trainer adds it even if the text contains one.
                return split._replace(prompt_ids=self.add_start_token([], True) + split.prompt_ids)
            return split._replace(prompt_ids=self.add_start_token(split.prompt_ids, prompt.start_of_document))
        if not prompt.messages:
            return self.split_document(prompt.text, prompt.continuation, prompt.start_of_document, as_text)
        prompt_text, target_text = self._apply_chat_template(prompt)
        split = _split_tokens(self._template.tokenizer, prompt_text, Continuation(target_text), as_text)
        if prompt.continues_turn and not target_text:
            # The model must generate the whitespace that the template trimmed from the prefill.
            prefill = prompt.messages[-1]["content"]
            trimmed_whitespace = "" if prompt_text[-1:].isspace() else prefill.removeprefix(prefill.rstrip())
            return split._replace(partial_token=trimmed_whitespace)
        return split._replace(partial_token=split.partial_token.replace(ESCAPE_CHARACTER, ""))

    def render_training_text(self, prompt: Prompt) -> str:
        """Return the text of the whole document or conversation `prompt`, as training saw it."""
        if not prompt.messages:
            return prompt.text
        return self._bind_template(prompt).render_conversation(prompt.messages).replace(ESCAPE_CHARACTER, "")

    def encode_training_text(self, prompt: Prompt) -> tuple[str, list[int], list[tuple[int, int]]]:
        """Return the text of `render_training_text`, its token ids as in training, and each token's span in it."""
        if prompt.messages:
            text = self._bind_template(prompt).render_conversation(prompt.messages)
            encoding = self._template.tokenizer.encode(text, add_special_tokens=False)
            escapes = [match.start() for match in re.finditer(ESCAPE_CHARACTER, text)]
            offsets = [(i - bisect_left(escapes, i), j - bisect_left(escapes, j)) for i, j in encoding.offsets]
            return text.replace(ESCAPE_CHARACTER, ""), encoding.ids, offsets
        is_rendered = isinstance(prompt, RenderedPrompt)
        tokenizer = self._training_tokenizer if is_rendered else self._document_tokenizer
        encoding = tokenizer.encode(prompt.text, add_special_tokens=False)
        if is_rendered and self._always_adds_start_token:  # A trainer adds it even if the text contains one.
            ids = self.add_start_token([], True) + encoding.ids
        else:
            ids = self.add_start_token(encoding.ids, prompt.start_of_document)
        return prompt.text, ids, [(0, 0)] * (len(ids) - len(encoding.ids)) + encoding.offsets

    def get_token_names(self, token_ids: Iterable[int]) -> dict[int, str | None]:
        """Return the vocabulary entry of each of `token_ids`, or None for an id that has none."""
        return {token_id: self._hf_tokenizer.backend_tokenizer.id_to_token(token_id) for token_id in token_ids}

    def list_reasoning_splits(self, prompt: Prompt) -> list[PromptSplit]:
        """Return the alternative splits that training may have used for a replayed turn whose reasoning is unknown."""
        if not (prompt.messages and prompt.continuation) or prompt.continues_turn or prompt.reasoning is not None:
            return []
        text_splits = self._bind_template(prompt).iter_reasoning_splits(prompt.messages, prompt.continuation.text)
        return [
            _split_tokens(self._template.tokenizer, prompt_text, Continuation(target_text), as_text=False)
            for prompt_text, target_text in text_splits
        ]

    def get_reasoning_switches(self, is_enabled: bool) -> dict[str, bool]:
        return self._template.get_reasoning_switches(is_enabled)

    def opens_reasoning(self, prompt: Prompt, is_served: bool) -> bool:
        """Return whether the rendered prompt ends in a tag that opens reasoning. A server renders it if `is_served`."""
        if not (prompt.messages and self.template_text):
            return ends_with_opening_tag(prompt.text)
        prompt_text, _ = self._apply_chat_template(prompt._replace(continuation=None) if is_served else prompt)
        return ends_with_opening_tag(prompt_text)

    def format_server_prompt(self, prompt: Prompt) -> str:
        """Return the text that a server must receive to produce the prompt ids of `prompt`."""
        if not prompt.messages:
            return self.format_prompt_text(prompt.text, prompt.start_of_document)
        prompt_text, target_text = self._apply_chat_template(prompt)
        split = _split_tokens(self._template.tokenizer, prompt_text, Continuation(target_text), as_text=True)
        if ESCAPE_CHARACTER in prompt_text:
            raise PropMeError("a message has a special token's text, which this server would parse; use generate.py")
        return self.format_prompt_text(prompt_text.removesuffix(split.partial_token), start_of_document=False)

    def _bind_template(self, prompt: Prompt) -> ChatTemplate:
        return self._template.bind(prompt.tools, prompt.template_arguments)

    def _apply_chat_template(self, prompt: Prompt) -> tuple[str, str]:
        """Render the conversation `prompt`, and return (prompt text, target text). The target may be ""."""
        template, messages = self._bind_template(prompt), prompt.messages or []
        if prompt.continuation:
            turn, reasoning = prompt.continuation.text, prompt.reasoning
            has_reasoning_field = reasoning and not has_reasoning(turn)
            replay = template.split_reasoning_replay(messages, turn, str(reasoning)) if has_reasoning_field else None
            skip_reasoning = reasoning == "" and not enables_reasoning(prompt.template_arguments)
            return replay or template.split_replay(messages, turn, skip_reasoning)
        if prompt.start_of_document:
            # A space before the user's text belongs to its first token.
            return template.render_open_turn(messages).rstrip(" "), ""
        render = template.render_open_turn if prompt.continues_turn else template.render_generation_prompt
        return render(messages), ""

    def decode(self, ids: list[int], follows_text: bool = True) -> str:
        """Return the text of `ids`, including the chat template's special tokens but no others.

        SentencePiece drops a leading space. With `follows_text` it is preserved, by decoding `ids` after an anchor
        word.
        """
        anchor_ids = self._anchor_ids if follows_text else []
        return self._document_tokenizer.decode(anchor_ids + ids)[len(self._document_tokenizer.decode(anchor_ids)) :]

    def get_end_ids(self, prompt: Prompt) -> list[int]:
        """Return the ids that end a completion of `prompt`. For a conversation they include the end-of-turn token."""
        end_of_turn_id = self._template.end_id if prompt.messages else None
        return self.end_ids if end_of_turn_id is None else sorted({*self.end_ids, end_of_turn_id})

    def decode_completion(self, ids: list[int], prompt: Prompt) -> str:
        """Decode the `ids` that were generated for `prompt`, up to the first end token."""
        end_ids = self.get_end_ids(prompt)
        output_ids = list(itertools.takewhile(lambda token: token not in end_ids, ids))
        text = self.decode(output_ids, follows_text=bool(prompt.text or prompt.messages))
        end_text = self._template.end_text if prompt.messages else None
        return text.partition(end_text)[0] if end_text else text

    def drops_leading_space(self) -> bool:
        """Return whether generated tokens lose their leading space when they are decoded without the prompt."""
        ids = self.encode("a b").ids[len(self._anchor_ids) :]
        return self._document_tokenizer.decode(ids) != self.decode(ids)
