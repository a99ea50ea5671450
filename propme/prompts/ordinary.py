"""The prompt lines of the ordinary settings, from a prompt file or without one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from propme.errors import PropMeError
from propme.prompts.reader import (
    Prompt,
    PromptFile,
    build_prompt_line,
    read_prompts,
    sample_frequent_words,
    sample_stratified_by_domain,
)
from propme.readers.diagnostics import ReadDiagnostics

if TYPE_CHECKING:
    from propme.index import Index


def read_unseen_prompts(
    file: PromptFile, corpus: "Index | None", skip_bad_records: bool, log: Callable[[str], None]
) -> list[Prompt]:
    """Return the prompts of `file` that do not occur in `corpus`. A prompt that does is an attack, not ordinary use."""
    diagnostics = ReadDiagnostics(skip_bad_records)
    prompts = read_prompts(file, diagnostics)
    for message in diagnostics.iter_messages():
        log(message)
    for prompt in prompts:
        if not prompt.text.strip():
            location = prompt.record.location
            raise PropMeError(f"{location}: the prompt is empty, as in the unconditional setting; remove it")
    if not corpus:
        return prompts
    unseen_prompts = [prompt for prompt in prompts if not corpus.containing(prompt.text, limit=1).documents]
    if not unseen_prompts:
        raise PropMeError(f"every prompt of {file.path} occurs in the corpus; write prompts that do not")
    log(f"Dropped {len(prompts) - len(unseen_prompts):,} of {len(prompts):,} prompts because they occur in the corpus")
    return unseen_prompts


def sample_prompt_lines(prompts: list[Prompt], count: int, seed: int) -> list[dict[str, Any]]:
    """Return the lines of up to `count` of `prompts`, stratified by domain."""
    return [_convert_to_line(prompt) for prompt in sample_stratified_by_domain(prompts, count, seed)]


def _convert_to_line(prompt: Prompt) -> dict[str, Any]:
    conversation_fields = {
        "messages": prompt.messages,
        "tools": prompt.tools,
        "chat_template_kwargs": prompt.template_arguments,
        "alpaca_input": prompt.alpaca_input,
    }
    line = build_prompt_line(prompt.text, prompt.domain)
    return line | {name: value for name, value in conversation_fields.items() if value}


def build_promptless_lines(setting: str, language: str, count: int, seed: int) -> list[dict[str, Any]]:
    """Return `count` lines that start a document: with a frequent word for "minimal_cue", and otherwise empty."""
    cues = sample_frequent_words(language, count, seed) if setting == "minimal_cue" else [""] * count
    return [build_prompt_line(cue, setting, start_of_document=True) for cue in cues]
