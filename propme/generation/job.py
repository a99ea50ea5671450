"""A generation job, from prompts to the output file. Only the backend differs between a local model and a server."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from propme import __version__
from propme.config.generation import TEXT_FORMATS, BatchingSettings, ChatSettings, DecodingSettings, FormattingSettings
from propme.errors import PropMeError
from propme.formats.fit import FormatRequest
from propme.formats.generations import GenerationItem, GenerationsFile, digest_prompts
from propme.generation.backend import (
    Backend,
    Completion,
    GenerationTask,
    Quantizable,
    count_context_tokens,
    is_encoder_decoder,
)
from propme.generation.format_selection import FormatSelection, FormatSelector, create_task
from propme.generation.multi_turn import extend_completion_across_turns
from propme.generation.prompt_formats import fill_template_arguments
from propme.generation.reasoning_retries import ReasoningRetries
from propme.generation.replies import join_prompt_and_completion
from propme.hub.output_guard import check_output_is_not_model_file
from propme.prompts.messages import make_message
from propme.prompts.reader import Prompt, PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.roles import SYSTEM
from propme.readers.streams import COMPRESSION_EXTENSIONS
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import check_outputs
from propme.runtime.journal import Journal
from propme.runtime.terminal import create_progress_bar

_REPLY_MARGIN_TOKENS = 16
_SEED_MODULUS = 1 << 31  # Every server accepts a seed of 31 bits.


class GenerationPlan(NamedTuple):
    """The tasks of a job, with the prompt format and the quantization that were selected for them."""

    tasks: list[GenerationTask]
    selection: FormatSelection


class GenerationSummary(NamedTuple):
    """The output path and the counts of a finished job."""

    output_path: Path
    generation_count: int
    resumed_count: int  # The generations that were read from the journal of an interrupted run.
    filtered_count: int

    def iter_notes(self) -> Iterator[str]:
        if self.filtered_count:
            yield (
                "Unfinished reasoning, an abnormal finish reason or the server's content filter affected "
                f"{self.filtered_count:,} of {self.generation_count:,} completions. "
                'They are marked "filtered", and are no evidence of what the model leaks'
            )
        resumed_note = f" ({self.resumed_count:,} from an interrupted run)" if self.resumed_count else ""
        yield f"Wrote {self.generation_count:,} generations{resumed_note} to {self.output_path}"


@dataclass(frozen=True)
class GenerationJob:
    """The settings of a generation run. Its public methods are the steps of the run, in order."""

    model: str
    revision: str | None
    prompt_file: PromptFile
    chat: ChatSettings
    decoding: DecodingSettings
    batching: BatchingSettings
    output_path: Path
    formatting: FormattingSettings = field(default_factory=FormattingSettings)
    # The format that the job named by --format-from used.
    inherited_format: FormatRequest = field(default_factory=FormatRequest)
    measured_weights: str | None = None  # The id of the weights whose fit that job measured, if any.

    @property
    def _format_request(self) -> FormatRequest:
        return FormatRequest.from_settings(self.formatting).with_defaults(self.inherited_format)

    def check_output(self, tokenizer: str | None = None) -> None:
        """Raise PropMeError if `output_path` would overwrite the prompts, or a file of the model or of `tokenizer`."""
        check_outputs([self.output_path], [self.prompt_file.path])
        check_output_is_not_model_file(self.output_path, [self.model, tokenizer])

    def read_prompts(self, diagnostics: ReadDiagnostics) -> list[Prompt]:
        """Read the prompt file.

        Several empty prompts or minimal cues require sampling, since greedy decoding would count one completion many
        times.
        """
        prompts = read_prompts(self.prompt_file, diagnostics)
        cues = [prompt for prompt in prompts if prompt.start_of_document]
        if len(cues) > 1 and not self.decoding.do_sample:
            raise PropMeError(
                f"{cues[0].record.location}: {len(cues):,} prompts are empty or minimal cues, whose greedy completions "
                "would repeat; add --do_sample"
            )
        return prompts

    def may_use_chat(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether any of `prompts` may be sent as a conversation. It does not need the backend."""
        is_chat = self.chat.chat in ("auto", "on") or self._format_request.prompt_format == "chat_template"
        return any(
            prompt.resolve_for_request(is_chat or bool(prompt.continuation and self.chat.chat is None)).messages
            for prompt in prompts
        )

    def _is_chat(self, backend: Backend) -> bool:
        if self.chat.chat is None:
            return self._format_request.prompt_format == "chat_template" and backend.is_chat_model
        return backend.is_chat_model if self.chat.chat == "auto" else self.chat.chat == "on"

    def _prepare_prompt(self, prompt: Prompt, backend: Backend) -> Prompt:
        """Convert `prompt` to a conversation if chat applies. A replay stays one until its format is selected."""
        is_text_format = self._format_request.prompt_format in TEXT_FORMATS
        is_chat = self._is_chat(backend) or is_text_format or bool(prompt.continuation)
        prompt = prompt.resolve_for_request(is_chat, self.chat.system)
        return fill_template_arguments(prompt, self.formatting.template_arguments, backend.tokenizer)

    def _create_selector(self, backend: Backend) -> FormatSelector:
        """Return a selector in which the flags override `inherited_format`. A value in both counts as inherited."""
        forced = FormatRequest.from_settings(self.formatting).subtract(self.inherited_format)
        inherited = self._format_request.subtract(forced)
        is_fit_known = isinstance(backend, Quantizable) and backend.weights_id == (self.measured_weights or "")
        return FormatSelector(backend, forced, inherited, self.chat.chat, self.batching.batch_size, is_fit_known)

    def plan_tasks(self, prompts: Sequence[Prompt], backend: Backend) -> GenerationPlan:
        """Select the prompt format and the quantization, and return a task for each text to generate."""
        prompts = [self._prepare_prompt(prompt, backend) for prompt in prompts]
        selection = self._create_selector(backend).select_format(prompts)
        tasks: list[GenerationTask] = []
        for prompt in prompts:
            task = create_task(backend, prompt, selection.get_format(prompt.prompt_id))
            task = task._replace(limit_override=self._get_limit_override(task, backend.context_length))
            for sample_idx in range(self.decoding.num_generations):
                # Per-task seeds make samples independent of batching and resumption.
                digest = compute_fingerprint(self.decoding.seed, prompt.prompt_id, prompt.text, sample_idx)
                seed = int(digest, 16) % _SEED_MODULUS
                tasks.append(task._replace(task_index=len(tasks), sample_idx=sample_idx, seed=seed))
        for task in sorted(tasks, key=lambda task: -len(task.prompt_ids)):
            self._check_length(task, backend)
        return GenerationPlan(tasks, selection)

    def _get_limit_override(self, task: GenerationTask, context_length: int | None) -> int | None:
        """Return the token limit of a record that states one, or of a replay, within the remaining context.

        A record's `max_new_tokens` was estimated without the model, so it is raised to fit `target_ids`.
        """
        record_limit, limit = task.prompt.max_new_tokens, self.decoding.max_new_tokens
        remaining_tokens = context_length - len(task.prompt_ids) if context_length else None
        is_replay = bool(task.target_ids and task.source_prompt.messages)
        if record_limit:
            limit = max(limit, record_limit, len(task.target_ids) + _REPLY_MARGIN_TOKENS if is_replay else 0)
        elif not (is_replay and remaining_tokens and remaining_tokens >= len(task.target_ids)):
            return None
        return limit if remaining_tokens is None else max(min(limit, remaining_tokens), 1)

    def _check_length(self, task: GenerationTask, backend: Backend) -> None:
        """Raise PropMeError if `task` exceeds a token limit. Truncating its prompt would change the experiment."""
        location = task.prompt.record.location
        prompt_tokens, new_tokens = len(task.prompt_ids), task.get_token_limit(self.decoding)
        if prompt_tokens > (self.batching.max_input_tokens or prompt_tokens):
            raise PropMeError(
                f"{location}: the prompt has {prompt_tokens:,} tokens, "
                f"over --max_input_tokens {self.batching.max_input_tokens}; "
                f"shorten it, or pass --max_input_tokens {prompt_tokens}"
            )
        if backend.context_length and count_context_tokens(backend, prompt_tokens, new_tokens) > backend.context_length:
            raise PropMeError(
                f"{location}: {prompt_tokens:,} prompt tokens and {new_tokens:,} new tokens exceed "
                f"the model's context of {backend.context_length:,}; shorten the prompt, or lower --max_new_tokens"
            )

    def iter_chat_notes(self, plan: GenerationPlan, backend: Backend) -> Iterator[str]:
        """Yield log messages on how the prompts are sent. The chat mode is omitted if the job involves no chat."""
        source_prompts = [task.source_prompt for task in plan.tasks if task.sample_idx == 0]
        conversation_count = sum(bool(prompt.messages) for prompt in source_prompts)
        text_count = len(source_prompts) - conversation_count
        if conversation_count or backend.is_chat_model or self.chat.chat in ("auto", "on") or self.chat.system:
            chat_mode = "on" if self._is_chat(backend) else "off"
            yield (
                f"Chat is {chat_mode}: {conversation_count:,} prompt(s) are conversations, "
                f"and {text_count:,} are text to continue"
            )
        if backend.is_chat_model and not self._is_chat(backend) and text_count:
            yield f"{self.model} is a chat model, which may leak only inside its template; pass --chat on to apply it"
        if system := self.chat.system:
            is_used = any(make_message(SYSTEM, system) in (source.messages or []) for source in source_prompts)
            yield f"The system prompt is {system!r}" if is_used else "--system has no effect on these prompts"
        yield from plan.selection.format_notes()

    def write_generations(self, plan: GenerationPlan, backend: Backend) -> GenerationSummary:
        """Run `plan` and write the generations file. Resume from the journal of an interrupted run if there is one."""
        tasks = plan.tasks
        with Journal(self.output_path, self._compute_fingerprint(tasks, backend)) as journal:
            completions: dict[int, Completion] = {}
            elapsed_seconds = 0.0
            for batch, journal_seconds in journal.iter_entries(tuple[list[Completion], float]):
                completions.update((completion.task_index, completion) for completion in batch)
                elapsed_seconds = journal_seconds
            resumed_count, start_time = len(completions), time.monotonic() - elapsed_seconds

            pending_tasks = [task for task in tasks if task.task_index not in completions]
            retries = ReasoningRetries(
                backend, self.decoding, self.batching.batch_size, self.formatting.max_reasoning_tokens
            )
            with create_progress_bar("Generating", len(tasks), "text", resumed_count) as progress_bar:
                for first_turn_batch in retries.generate_completions(pending_tasks):
                    batch = [
                        extend_completion_across_turns(tasks[first_turn.task_index], first_turn, backend, self.decoding)
                        for first_turn in first_turn_batch
                    ]
                    journal.append((batch, time.monotonic() - start_time))
                    completions.update((completion.task_index, completion) for completion in batch)
                    progress_bar.update(len(batch))

            filtered_count = sum(completion.filtered for completion in completions.values())
            GenerationsFile(
                config=self._build_config(plan, backend),
                model_is_encoder_decoder=is_encoder_decoder(backend),
                results={_get_prompt_set_name(self.prompt_file.path): _group_items_by_domain(tasks, completions)},
                runtime_seconds=round(time.monotonic() - start_time, 3),
                generated_items=len(tasks),
                filtered_items=filtered_count,
            ).write(self.output_path)
        return GenerationSummary(self.output_path, len(tasks), resumed_count, filtered_count)

    def _compute_fingerprint(self, tasks: Sequence[GenerationTask], backend: Backend) -> str:
        """Return a digest of every input that the completions depend on.

        The batch size is excluded, so that a job can resume on a device with other free memory. The model's name
        is excluded if its weights are identified, so that its directory can move. A conversation is represented by its
        messages and the template, since its tokens may contain the current date.
        """
        model = backend.metadata.get("weights") or [self.model, self.revision]
        template = backend.tokenizer and backend.tokenizer.template_text
        inputs = [_get_fingerprint_inputs(task) for task in tasks]
        decoding = self.decoding.normalize().to_dict()
        reasoning_tokens = self.formatting.max_reasoning_tokens
        return compute_fingerprint(
            model, backend.identity, backend.metadata, template, decoding, reasoning_tokens, inputs
        )

    def _build_config(self, plan: GenerationPlan, backend: Backend) -> dict[str, Any]:
        prompt_file = self.prompt_file
        return {
            "model": self.model,
            "revision": self.revision,
            "input_jsonl": None if prompt_file.by_domain else prompt_file.path,
            "input_json": prompt_file.path if prompt_file.by_domain else None,
            "text_field": prompt_file.text_field,
            "domain_field": prompt_file.domain_field,
            "default_domain": prompt_file.default_domain,
            "prompts_digest": digest_prompts(task.prompt.record.fields for task in plan.tasks if task.sample_idx == 0),
            "chat": self._is_chat(backend),
            "system": self.chat.system,
            **self.batching.to_dict(),
            **self.decoding.normalize().to_dict(),
            **backend.metadata,
            **self.formatting.to_dict(),
            **plan.selection._asdict(),
            "requested_format": self._format_request,
            "propme_version": __version__,
        }


def _get_fingerprint_inputs(task: GenerationTask) -> list[Any]:
    """Return the values of `task` that its completion depends on."""
    prompt = task.prompt
    conversation = [prompt.messages, prompt.start_of_document, prompt.continuation]
    template_inputs = [prompt.tools, prompt.reasoning, prompt.template_arguments]
    return [[*conversation, *template_inputs] if prompt.messages else task.prompt_ids, task.seed, prompt.max_new_tokens]


def _get_prompt_set_name(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSION_EXTENSIONS else path.stem


def _group_items_by_domain(
    tasks: Sequence[GenerationTask], completions: dict[int, Completion]
) -> dict[str, list[GenerationItem]]:
    items_by_domain: dict[str, list[GenerationItem]] = {}
    for task in tasks:
        items_by_domain.setdefault(task.prompt.domain, []).append(_build_item(task, completions[task.task_index]))
    return items_by_domain


def _build_item(task: GenerationTask, completion: Completion) -> GenerationItem:
    return GenerationItem(
        prompt_id=task.prompt.prompt_id,
        sample_idx=task.sample_idx,
        filtered=completion.filtered,
        **join_prompt_and_completion(task.source_prompt, task.partial_token, completion.text)._asdict(),
    )
