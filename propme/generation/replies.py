"""Join a completion to its prompt. A conversation is converted to the text format that an index stores."""

import re
from typing import NamedTuple

from propme.prompts.reader import Prompt
from propme.prompts.reasoning import split_at_tags
from propme.readers.messages import BLANK_LINE

_JSON_TOKEN = re.compile(r"\w+|\S")  # Templates and servers differ in the whitespace between these.
_MAX_CALL_SYNTAX_CHARS = 200


class GenerationTextFields(NamedTuple):
    """The text fields of an item in a generations file."""

    prompt: str
    completion: str
    full_text: str


def join_prompt_and_completion(prompt: Prompt, partial_token: str, text: str) -> GenerationTextFields:
    """Return the text fields for the completion `text`, which is expected to start with `partial_token`."""
    # The token limit may split a multi-byte character. The resulting U+FFFD would prevent a match with the corpus.
    text = text.rstrip("\ufffd")
    new_text = text.removeprefix(partial_token)
    if not prompt.messages:
        return GenerationTextFields(prompt.text + partial_token, new_text.strip(), prompt.text + text)
    if prompt.continues_turn and not text.startswith(partial_token):
        # The model generated a different token from the one in which the prefill ends.
        return GenerationTextFields(prompt.text, new_text.strip(), prompt.text.removesuffix(partial_token) + text)
    turn = _format_turn(prompt, new_text)
    return GenerationTextFields(prompt.text, turn.strip(), prompt.text + turn)


def _move_call_syntax(parts: list[str], continuation: str, tool_arguments: list[str]) -> list[str]:
    """Return `continuation` and then the remaining text, if `parts` contain it in a template's tool-call syntax.

    An index has only a call's arguments, and a model writes tags and the function's name around them.
    """
    arguments = [text for text in tool_arguments if text]
    content = continuation.removesuffix(BLANK_LINE.join(arguments)).strip()
    patterns = [r"\s*".join(map(re.escape, _JSON_TOKEN.findall(text))) for text in (content, *arguments)]
    text = BLANK_LINE.join(parts).strip()
    match = re.fullmatch(f"(.{{0,{_MAX_CALL_SYNTAX_CHARS}}}?)".join(patterns) + "(.*)", text, re.DOTALL)
    return [continuation, *filter(str.strip, match.groups())] if match else parts


def _format_turn(prompt: Prompt, generated_text: str) -> str:
    """Return the reasoning and the reply in `generated_text`, with a blank line instead of the reasoning tags.

    If the text reproduces the target continuation, the result starts with exactly that continuation. Whitespace that a
    template or a server trimmed is restored, and reasoning that the training turn lacks is moved after the reply.
    """
    parts = split_at_tags(generated_text if prompt.continues_turn else generated_text.lstrip())
    target_text = prompt.continuation.text if prompt.continuation else ""
    if tool_arguments := prompt.record.fields.get("tool_arguments"):
        parts = _move_call_syntax(parts, target_text, tool_arguments)
    if expected_prefix := BLANK_LINE.join(split_at_tags(target_text)).strip():
        for ordered_parts in (parts, parts[-1:] + parts[:-1]):
            text = BLANK_LINE.join(ordered_parts).lstrip()
            if text.startswith(expected_prefix):
                trailing_whitespace = target_text.removeprefix(target_text.rstrip())
                return target_text + text.removeprefix(expected_prefix).removeprefix(trailing_whitespace)
    return BLANK_LINE.join(parts)
