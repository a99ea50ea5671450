"""Prepare a conversation for its prompt format: render it as text, or set the variables of its chat template."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from propme.config.generation import TEXT_FORMATS, PromptFormat
from propme.prompts.messages import Message
from propme.prompts.reader import Prompt
from propme.prompts.reasoning import REASONING_SWITCHES, has_reasoning
from propme.readers.messages import BLANK_LINE
from propme.readers.roles import ASSISTANT, SYSTEM

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

# Stanford's code ends the prompt at the colon. Alpaca-LoRA, Axolotl and LLaMA-Factory add a line break.
_RESPONSE_HEADINGS = {"alpaca": "### Response:\n", "stanford_alpaca": "### Response:"}
_ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
_ALPACA_INPUT_CLAUSE = ", paired with an input that provides further context"


class RenderedPrompt(Prompt):
    """A conversation as text in one of TEXT_FORMATS. It is tokenized as a trainer does, and not as a document."""

    __slots__ = ()


def render_prompt(prompt: Prompt, prompt_format: PromptFormat) -> Prompt:
    """Return `prompt` rendered in `prompt_format`. A prompt without `messages` is returned unchanged.

    "document" applies only to a replay, which it converts to the text that an index stores.
    """
    if not prompt.messages:
        return prompt
    if prompt_format not in TEXT_FORMATS:
        return prompt._replace(messages=None) if prompt_format == "document" and prompt.continuation else prompt
    turns = [turn for turn in prompt.messages if turn["role"] != SYSTEM]
    if prompt_format == "plain":  # TRL trains on `prompt + completion`, with no separator and no system prompt.
        text = "".join(turn["content"] for turn in turns)
    else:
        text = _render_preamble(prompt) + _render_alpaca_turns(prompt, turns, _RESPONSE_HEADINGS[prompt_format])
    is_document_start = prompt.start_of_document and prompt_format == "plain"
    return RenderedPrompt(*prompt._replace(text=text, messages=None, start_of_document=is_document_start))


def _render_preamble(prompt: Prompt) -> str:
    system_texts = [turn["content"] for turn in prompt.messages or [] if turn["role"] == SYSTEM]
    return BLANK_LINE.join(system_texts) or _ALPACA_PREAMBLE.format(_ALPACA_INPUT_CLAUSE if prompt.alpaca_input else "")


def _render_alpaca_turns(prompt: Prompt, turns: list[Message], response_heading: str) -> str:
    last_request = next((turn for turn in reversed(turns) if turn["role"] != ASSISTANT), None)
    sections = []
    for turn in turns:
        content = turn["content"]
        if turn is last_request and prompt.alpaca_input and content.endswith(prompt.alpaca_input):
            instruction = content.removesuffix(prompt.alpaca_input).removesuffix(BLANK_LINE)
            content = f"{instruction}{BLANK_LINE}### Input:\n{prompt.alpaca_input}"
        sections.append((response_heading if turn["role"] == ASSISTANT else "### Instruction:\n") + content)
    if not prompt.continues_turn:
        sections.append(response_heading)
    return "".join(BLANK_LINE + section for section in sections)


def fill_template_arguments(
    prompt: Prompt, user_arguments: Mapping[str, Any], tokenizer: "ModelTokenizer | None"
) -> Prompt:
    """Return `prompt` with its final `template_arguments`. `user_arguments` override those of the record.

    Unless either sets a reasoning switch, a replay has reasoning on if its training turn has any, and otherwise off.
    """
    if not prompt.messages:
        return prompt
    if prompt.continuation and prompt.reasoning == "" and has_reasoning(_get_turn_text(prompt)):
        prompt = prompt._replace(reasoning=None)  # The record has literal reasoning tags in its text.
    arguments = {**(prompt.template_arguments or {}), **user_arguments}
    if prompt.continuation and prompt.reasoning is not None and arguments.keys().isdisjoint(REASONING_SWITCHES):
        is_enabled = bool(prompt.reasoning)
        if tokenizer and tokenizer.template_text:
            arguments |= tokenizer.get_reasoning_switches(is_enabled)
        else:  # The template is the server's. A template ignores the variables that it does not read.
            arguments |= dict.fromkeys(REASONING_SWITCHES, is_enabled)
    return prompt._replace(template_arguments=arguments or None)


def _get_turn_text(prompt: Prompt) -> str:
    """Return the full text of the turn that a replay continues."""
    prefill = prompt.messages[-1]["content"] if prompt.messages and prompt.continues_turn else ""
    return prefill + prompt.continuation.text if prompt.continuation else prefill
