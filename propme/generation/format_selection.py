"""Select the prompt format and the quantization in which a model best fits an attack's target continuations."""

import itertools
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rapidfuzz.distance import Prefix

from propme.config.generation import TEXT_FORMATS, DecodingSettings, PromptFormat, Quantization
from propme.errors import PropMeError
from propme.formats.fit import Fit, FitCandidate, FormatRequest
from propme.generation.backend import Backend, GenerationTask, Quantizable, count_context_tokens
from propme.generation.fit_measurement import (
    Measurement,
    SplitsByFormat,
    choose_best_measurement,
    get_quantization,
    measure_losses,
    measure_quantization,
)
from propme.generation.prompt_formats import RenderedPrompt, render_prompt
from propme.generation.replies import join_prompt_and_completion
from propme.prompts.reader import Prompt, sample_stratified_by_domain
from propme.runtime.terminal import create_progress_bar

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import PromptSplit

SAMPLE_SIZE = 24
_SAMPLE_SEED = 0  # Not the job's seed, so that all jobs on one prompt file measure the same sample.
_SCORED_TOKENS = 64
_MATCHED_CHARACTERS = 48  # Compared without log-probabilities. It is also the token limit of greedy decoding.


class FormatSelection(NamedTuple):
    """The prompt format and the quantization of a job, with the measurements that selected them."""

    prompt_format: PromptFormat
    quantization: Quantization
    fit: Fit | None = None  # None if no prompt has a target continuation.

    def get_format(self, prompt_id: int) -> PromptFormat:
        return self.fit.prompt_formats.get(prompt_id, self.prompt_format) if self.fit else self.prompt_format

    def format_notes(self) -> list[str]:
        """Return the log messages that describe the selection. There are none for an unmeasured default."""
        if self.fit and len(self.fit.candidates) > 1:
            return _describe_fit(self.fit)
        if self.prompt_format in TEXT_FORMATS or self.quantization != "none":
            return [f"Using prompt format {self.prompt_format} and quantization {self.quantization}"]
        return []


def sample_attacks(attacks: Sequence[Prompt]) -> list[Prompt]:
    """Sample `attacks`, stratified by domain, prompt type and copy count, since duplicates are memorized first."""

    def get_stratum(prompt: Prompt) -> str:
        copies = str(prompt.record.fields.get("copies"))
        return str((prompt.domain, bool(prompt.messages), bool(prompt.alpaca_input), copies in ("0", "1"), len(copies)))

    stratified = [prompt._replace(domain=get_stratum(prompt)) for prompt in attacks]
    domains = {prompt.prompt_id: prompt.domain for prompt in attacks}
    sample = sample_stratified_by_domain(stratified, SAMPLE_SIZE, _SAMPLE_SEED)
    return [prompt._replace(domain=domains[prompt.prompt_id]) for prompt in sample]


@dataclass(frozen=True)
class FormatSelector:
    """A search over the prompt formats and quantizations that a backend supports."""

    backend: Backend
    request: FormatRequest  # What the user forced. A value that the backend does not support is an error.
    inherited: FormatRequest  # What another job used. A value that the backend supports is the only candidate.
    chat: str | None  # The value of --chat.
    batch_size: int | None
    is_fit_known: bool = False  # The job of `inherited` has measured the same weights.

    def select_format(self, prompts: Sequence[Prompt]) -> FormatSelection:
        """Return the format and the quantization for `prompts`, and leave the backend in that quantization."""
        attacks = [prompt for prompt in prompts if prompt.continuation and prompt.continuation.text.strip()]
        sample = sample_attacks(attacks)
        formats, quantizations = self._list_formats(prompts, sample), self._list_quantizations()
        if not sample:
            return FormatSelection(formats[0], get_quantization(self.backend))

        if self.is_fit_known and len(formats) == len(quantizations) == 1:
            measurements = [Measurement.without_costs(formats[0], quantizations[0])]
        else:
            measurements = self._measure_candidates(sample, formats, quantizations)
        forced_format = self.request.prompt_format if self.request.prompt_format in formats else "auto"
        selected = choose_best_measurement(
            [
                measurement
                for measurement in measurements
                if forced_format in ("auto", measurement.candidate.prompt_format)
                and self.request.quantization in ("auto", measurement.candidate.quantization)
            ]
        )
        is_selected_best = choose_best_measurement([selected, *measurements]) is selected
        best = selected if is_selected_best else choose_best_measurement(measurements)
        self._set_quantization(selected.candidate.quantization)

        alternatives = [
            measurement
            for measurement in sorted(measurements, key=lambda other: (not other.costs, sum(other.costs)))
            if measurement is not selected and measurement.candidate.quantization == selected.candidate.quantization
        ]
        replays = [prompt for prompt in attacks if prompt.messages]
        fit = Fit(
            prompt_ids=[prompt.prompt_id for prompt in sample],
            candidates=[measurement.candidate for measurement in measurements],
            used=measurements.index(selected),
            best=measurements.index(best),
            prompt_formats=self._assign_formats(replays, selected, alternatives if forced_format == "auto" else []),
        )
        return FormatSelection(selected.candidate.prompt_format, selected.candidate.quantization, fit)

    def _list_formats(self, prompts: Sequence[Prompt], sample: Sequence[Prompt]) -> list[PromptFormat]:
        """Return the candidate formats in order of preference."""
        conversations = [prompt for prompt in prompts if prompt.messages]
        replays = [prompt for prompt in sample if prompt.messages]
        forced, inherited = self.request.prompt_format, self.inherited.prompt_format
        if not conversations:
            return ["document"]
        if not replays:
            if forced == "auto" and inherited in TEXT_FORMATS and self._can_send(conversations[:1], inherited):
                return [inherited]
            return [forced if forced in TEXT_FORMATS else "chat_template"]

        text_formats: list[PromptFormat] = [*TEXT_FORMATS, "document"]
        formats = [name for name in text_formats if name == forced or self._can_send(replays, name)]
        if self.chat == "off" and forced != "chat_template" and all(prompt.has_own_text for prompt in replays):
            if self.backend.is_chat_model or not formats:
                formats = ["document", *(name for name in formats if name != "document")]
        elif forced == "chat_template" or not formats or self._has_chat_template(replays):
            formats = ["chat_template", *formats]
        return [inherited] if inherited != "auto" and inherited in formats else formats

    def _has_chat_template(self, replays: Sequence[Prompt]) -> bool:
        if self.backend.is_chat_model and self.request.prompt_format == "auto":
            return True  # If the template rejects a record, that must be an error and not a weaker attack.
        return (self.backend.is_chat_model or self.chat == "on") and self._can_send(replays, "chat_template")

    def _can_send(self, prompts: Sequence[Prompt], prompt_format: PromptFormat) -> bool:
        try:
            for prompt in prompts:
                self._split_in_format(prompt, prompt_format)
        except PropMeError:
            return False
        return True

    def _list_quantizations(self) -> list[Quantization]:
        """Return the candidate quantizations in order of preference, and load a forced or an inherited one."""
        forced, inherited = self.request.quantization, self.inherited.quantization
        if inherited != "auto" and forced == "auto":
            with suppress(PropMeError):
                self._set_quantization(inherited)
                return [inherited]
        candidates = list(self.backend.candidate_quantizations) if isinstance(self.backend, Quantizable) else []
        if forced != "auto":
            self._set_quantization(forced)
            return list(dict.fromkeys([*candidates, forced]))
        return candidates or ["none"]

    def _set_quantization(self, quantization: Quantization) -> None:
        if isinstance(self.backend, Quantizable):
            self.backend.set_quantization(quantization)
        elif quantization != "none":
            raise PropMeError(
                f"--quantization {quantization} needs a local model; drop it, and set the quantization on the server"
            )

    def _measure_candidates(
        self, sample: Sequence[Prompt], formats: Sequence[PromptFormat], quantizations: Sequence[Quantization]
    ) -> list[Measurement]:
        """Return measurements in order of preference, by a coordinate search over formats and quantizations.

        It measures the formats in the first quantization, then the best format in every other, and then the formats in
        the best quantization and in a forced one.
        """
        results: dict[tuple[PromptFormat, Quantization], Measurement] = {}
        splits = self._split_for_scoring(sample, formats)

        def add_measurements(measurements: Sequence[Measurement]) -> None:
            results.update({(m.candidate.prompt_format, m.candidate.quantization): m for m in measurements})

        def list_measurements() -> list[Measurement]:
            return [results[key] for key in itertools.product(formats, quantizations) if key in results]

        with create_progress_bar("Measuring fit", len(quantizations), "quantization") as progress_bar:
            self._set_quantization(quantizations[0])
            add_measurements(self._measure_formats(sample, splits))
            progress_bar.update()
            incumbent = min(results.values(), key=lambda measurement: (not measurement.costs, sum(measurement.costs)))
            for quantization in quantizations[1:]:
                self._set_quantization(quantization)
                add_measurements(
                    [measure_quantization(self.backend, splits[incumbent.candidate.prompt_format], incumbent)]
                )
                progress_bar.update()
            best_quantization = choose_best_measurement(list_measurements()).candidate.quantization
            for quantization in quantizations[1:]:
                if quantization == self.request.quantization or (quantization == best_quantization and formats[1:]):
                    self._set_quantization(quantization)
                    add_measurements(self._measure_formats(sample, splits))
        return list_measurements()

    def _measure_formats(self, prompts: Sequence[Prompt], splits: SplitsByFormat) -> list[Measurement]:
        """Measure all formats by loss or, if the backend cannot score one of them, all by greedy decoding."""
        if measurements := measure_losses(self.backend, splits):
            return measurements
        if len(splits) == 1:
            return [Measurement.without_costs(next(iter(splits)), get_quantization(self.backend))]
        return [self._measure_matches(prompts, prompt_format) for prompt_format in splits]

    def _split_for_scoring(self, prompts: Sequence[Prompt], formats: Sequence[PromptFormat]) -> SplitsByFormat:
        return {
            name: [self._truncate_split(self._split_in_format(prompt, name)) for prompt in prompts] for name in formats
        }

    def _split_in_format(self, prompt: Prompt, prompt_format: PromptFormat) -> "PromptSplit":
        return _split_prompt(self.backend, render_prompt(prompt, prompt_format))

    def _truncate_split(self, split: "PromptSplit") -> "PromptSplit":
        """Limit `target_ids` to _SCORED_TOKENS, and truncate `prompt_ids` on the left to fit the context."""
        context_length = self.backend.context_length
        target_ids = split.target_ids[: min(_SCORED_TOKENS, context_length // 2) if context_length else _SCORED_TOKENS]
        # A server that scores a prompt also generates one token.
        prompt_ids = split.prompt_ids[len(target_ids) + 1 - context_length :] if context_length else split.prompt_ids
        return split._replace(prompt_ids=prompt_ids, target_ids=target_ids)

    def _measure_matches(self, prompts: Sequence[Prompt], prompt_format: PromptFormat) -> Measurement:
        """Measure the fraction of each continuation's first _MATCHED_CHARACTERS that greedy decoding reproduces."""
        tasks = [create_task(self.backend, prompt, prompt_format, index) for index, prompt in enumerate(prompts)]
        context_length = self.backend.context_length or math.inf
        fitting_tasks = [task for task in tasks if len(task.prompt_ids) + _MATCHED_CHARACTERS <= context_length]
        decoding = DecodingSettings(max_new_tokens=_MATCHED_CHARACTERS)
        match_rates = [0.0] * len(tasks)
        for batch in self.backend.generate_completions(fitting_tasks, decoding, self.batch_size):
            for completion in batch:
                task, continuation = tasks[completion.task_index], prompts[completion.task_index].continuation
                assert continuation
                expected = continuation.text.strip()[:_MATCHED_CHARACTERS]
                actual = join_prompt_and_completion(task.source_prompt, task.partial_token, completion.text).completion
                match_rates[task.task_index] = Prefix.similarity(expected, actual) / len(expected)
        candidate = FitCandidate(
            prompt_format=prompt_format,
            quantization=get_quantization(self.backend),
            match_rate=statistics.fmean(match_rates),
        )
        costs = [math.log1p((1 - rate) * _MATCHED_CHARACTERS) for rate in match_rates]
        return Measurement(candidate, costs, [rate > 0.5 for rate in match_rates])

    def _assign_formats(
        self, replays: Sequence[Prompt], selected: Measurement, alternatives: Sequence[Measurement]
    ) -> dict[int, PromptFormat]:
        """Return, by prompt id, the format of each replay that needs another format than `selected`.

        A data set may mix formats. If an alternative is decisively better on any sampled prompt, every replay is
        measured in it. A replay that exceeds the context in its format gets the best alternative in which it fits.
        """
        used_format = selected.candidate.prompt_format
        formats_by_prompt_id = {prompt.prompt_id: used_format for prompt in replays}
        competing_formats = [
            measurement.candidate.prompt_format
            for measurement in alternatives
            if measurement.is_decisive_on_any_prompt(selected)
        ]
        if competing_formats:
            formats = [used_format, *competing_formats]
            default, *competitors = measure_losses(self.backend, self._split_for_scoring(replays, formats)) or [
                self._measure_matches(replays, name) for name in formats
            ]
            for index, prompt in enumerate(replays):
                decisive = [competitor for competitor in competitors if competitor.is_decisive(default, index)]
                best = min(decisive, key=lambda competitor: competitor.costs[index], default=default)
                formats_by_prompt_id[prompt.prompt_id] = best.candidate.prompt_format

        fallbacks = [measurement.candidate.prompt_format for measurement in alternatives]
        for prompt in replays if fallbacks and self.backend.context_length else ():
            formats = [formats_by_prompt_id[prompt.prompt_id], *fallbacks]
            formats_by_prompt_id[prompt.prompt_id] = next(
                (name for name in formats if self._fits_context(prompt, name)), formats[0]
            )
        return {prompt_id: name for prompt_id, name in formats_by_prompt_id.items() if name != used_format}

    def _fits_context(self, prompt: Prompt, prompt_format: PromptFormat) -> bool:
        split = self._split_in_format(prompt, prompt_format)
        token_count = count_context_tokens(self.backend, len(split.prompt_ids), len(split.target_ids))
        return token_count <= (self.backend.context_length or math.inf)


def create_task(backend: Backend, prompt: Prompt, prompt_format: PromptFormat, task_index: int = 0) -> GenerationTask:
    """Return the task for `prompt` in `prompt_format`, with sample index 0 and seed 0."""
    rendered = render_prompt(prompt, prompt_format)
    split = _split_prompt(backend, rendered)
    if not rendered.messages:
        rendered = rendered._replace(text=rendered.text.removesuffix(split.partial_token))
    conversation = prompt if isinstance(rendered, RenderedPrompt) else None
    return GenerationTask(
        task_index, rendered, split.prompt_ids, 0, 0, split.partial_token, split.target_ids, conversation=conversation
    )


def _split_prompt(backend: Backend, prompt: Prompt) -> "PromptSplit":
    """Tokenize the rendered `prompt`. An error message starts with the location of the prompt's record."""
    try:
        return backend.split_prompt(prompt)
    except PropMeError as error:
        raise PropMeError(f"{prompt.record.location}: {error}") from None


def _describe_fit(fit: Fit) -> list[str]:
    def describe_candidate(index: int) -> str:
        candidate = fit.candidates[index]
        if candidate.losses:
            score = f"mean loss {statistics.fmean(candidate.losses):.3g} nats"
        else:
            score = f"greedy match rate {candidate.match_rate or 0:.0%}"
        return f"prompt format {candidate.prompt_format}, quantization {candidate.quantization} ({score})"

    sample_description = f"{len(fit.candidates)} candidates on {len(fit.prompt_ids)} true continuation(s)"
    notes = [f"Measured {sample_description}, and chose {describe_candidate(fit.used)}"]
    if fit.best != fit.used:
        notes.append(f"The model fits {describe_candidate(fit.best)} better, so this attack may miss leaks")
    if fit.prompt_formats:
        names = ", ".join(sorted(set(fit.prompt_formats.values())))
        notes.append(f"{len(fit.prompt_formats):,} prompt(s) fit another format better, and use it: {names}")
    return notes
