"""Choose the prompt formats and the quantization in which records are scored."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from propme.attacks.scoring.encoding import build_prompt
from propme.config.generation import FormattingSettings, PromptFormat, Quantization
from propme.formats.fit import FormatRequest, read_fit
from propme.formats.record_sample import SampledRecord
from propme.generation.backend import Backend, Quantizable
from propme.generation.format_selection import SAMPLE_SIZE, FormatSelector
from propme.generation.prompt_formats import fill_template_arguments
from propme.prompts.reader import Continuation, Prompt
from propme.readers.messages import REASONING_KEYS
from propme.readers.roles import ASSISTANT

_MAX_PREFIX_CHARACTERS = 200  # Of a plain document, about the 50 tokens of the prefix attack.


class RecordFormatRequest(NamedTuple):
    """What the flags and the prefix attack's generations file say about the format of training."""

    prompt_format: Literal["auto", PromptFormat]
    quantization: Literal["auto", Quantization]
    template_arguments: dict[str, Any]
    other_formats: list[PromptFormat]  # Those that the attack found for some records of a data set that mixes formats.
    is_measured: bool  # The attack has measured the candidates, so they are not measured again.

    @classmethod
    def from_settings(cls, formatting: FormattingSettings, attack_config: Mapping[str, Any] | None) -> Self:
        """Combine `formatting` with the `config` of a generations file. `formatting` takes precedence."""
        config = attack_config or {}
        request = FormatRequest.from_settings(formatting).with_defaults(FormatRequest.from_config(config))
        fit = read_fit(config) if request.prompt_format == config.get("prompt_format") else None
        return cls(
            request.prompt_format,
            request.quantization,
            formatting.template_arguments or config.get("chat_template_arguments") or {},
            sorted(set(fit.prompt_formats.values())) if fit else [],
            is_measured=attack_config is not None,
        )


def select_record_formats(
    backend: Backend,
    request: RecordFormatRequest,
    records: Iterable[SampledRecord],
    batch_size: int | None,
    log: Callable[[str], None],
) -> list[PromptFormat]:
    """Return the formats of the training conversations, the main one first, and set the quantization of `backend`."""
    default_format: PromptFormat = "chat_template" if backend.is_chat_model else "document"
    if request.is_measured or "auto" not in (request.prompt_format, request.quantization):
        if isinstance(backend, Quantizable) and request.quantization != "auto":
            backend.set_quantization(request.quantization)
        return [default_format if request.prompt_format == "auto" else request.prompt_format, *request.other_formats]

    attacks = (_build_attack(record, request.template_arguments) for record in records if record.is_training)
    prompts = [
        fill_template_arguments(prompt, request.template_arguments, backend.tokenizer)
        for prompt in itertools.islice(filter(None, attacks), SAMPLE_SIZE)
    ]
    forced = FormatRequest(request.prompt_format, request.quantization)
    selection = FormatSelector(backend, forced, FormatRequest(), None, batch_size).select_format(prompts)
    for note in selection.format_notes():
        log(note)
    if not any(prompt.messages for prompt in prompts):
        return [default_format if request.prompt_format == "auto" else request.prompt_format]
    return [selection.prompt_format, *sorted(set(selection.fit.prompt_formats.values()) if selection.fit else ())]


def _build_attack(record: SampledRecord, template_arguments: Mapping[str, Any]) -> Prompt | None:
    """Return the prompt and true continuation of the first reply of `record`, or None if it has no reply."""
    text = record.text
    if not record.messages:
        prefix_length = min(len(text) // 2, _MAX_PREFIX_CHARACTERS)
        continuation = Continuation(text[prefix_length : prefix_length + _MAX_PREFIX_CHARACTERS])
        prompt = build_prompt(record, text[:prefix_length], template_arguments)
        return prompt._replace(continuation=continuation) if prefix_length else None
    for index, (previous_turn, turn) in enumerate(itertools.pairwise(record.turns), start=1):
        if turn.role == ASSISTANT and (reply := text[turn.start : turn.end]).strip():
            return build_prompt(record, text[: turn.start], template_arguments)._replace(
                continuation=Continuation(reply),
                messages=record.messages[:index],
                reasoning=next(filter(None, map(record.messages[index].get, REASONING_KEYS)), ""),
                alpaca_input=previous_turn.alpaca_input,
            )
    return None
