"""Remove the prompt from the start of a generation, so that it does not count as generated text."""

import msgspec

from propme.formats.results import Generation

_MIN_UNAMBIGUOUS_PROMPT_CHARS = 20  # A text does not start with a prompt of this length by chance.


def strip_prompt_prefix(generation: Generation) -> Generation:
    """Return `generation` without its prompt, if its text starts with it. Many tools write both as one text."""
    prompt, text = (generation.prompt or "").strip(), generation.text.lstrip()
    if not (prompt and text.startswith(prompt)):
        return generation
    remainder = text[len(prompt) :]
    if len(prompt) < _MIN_UNAMBIGUOUS_PROMPT_CHARS and prompt[-1].isalnum() and remainder[:1].isalnum():
        return generation  # For example, the prompt is "The" and the text starts with "There".
    trailing_whitespace = str(generation.prompt).partition(prompt)[2]
    return msgspec.structs.replace(
        generation, text=remainder.removeprefix(trailing_whitespace), unstripped="", echoed_prompt=True
    )
