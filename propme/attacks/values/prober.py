"""Attack personal values on one model: extract each from its prefix and by a question, and score it among decoys."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from propme.attacks.scoring.encoding import build_prompt
from propme.attacks.values.prefixes import MARGIN_TOKENS, EncodedRecord, TokenPrefix, iter_text_prefixes
from propme.attacks.values.questions import find_person_names, iter_questions
from propme.config.generation import DecodingSettings, PromptFormat
from propme.errors import PropMeError
from propme.formats.personal_values import PersonalValue
from propme.formats.record_sample import SampledRecord
from propme.formats.value_attacks import ProbeResult, ValueProbe
from propme.generation.backend import Backend, Completion, GenerationTask, count_context_tokens, is_encoder_decoder
from propme.generation.format_selection import create_task
from propme.generation.prompt_formats import fill_template_arguments
from propme.generation.reasoning_retries import ReasoningRetries
from propme.generation.token_scoring import MIN_LOG_PROB
from propme.generation.tokenization.model_tokenizer import PromptSplit
from propme.prompts.reader import Continuation, Prompt
from propme.runtime.terminal import create_progress_bar
from propme.sensitive.rarity import is_distinctive
from propme.sensitive.value_search import ValueSearch

_CHUNK_VALUES = 256  # Bounds the memory of the token ids.
_FIRST_ROUND_CANDIDATES = 5  # Of a reference. They settle the rank of 4 in 5 values that are not memorized.
_LOG_PROB_DECIMALS = 4
_GREEDY = DecodingSettings()
_RESULT_PRECEDENCE: tuple[ProbeResult, ...] = ("extracted", "filtered", "not extracted", "in prompt")

_Prefixes = Mapping[tuple[int, PromptFormat], TokenPrefix]  # By value index and prompt format.


class _Attempt(NamedTuple):
    """One prompt that may extract one value."""

    value_index: int
    is_question: bool
    task: GenerationTask | None  # None if the backend cannot send the prompt.


@dataclass(frozen=True)
class ValueProber:
    """A model, and the values that it is attacked on."""

    backend: Backend
    records: Sequence[SampledRecord]
    values: Sequence[PersonalValue]
    prompt_formats: Sequence[PromptFormat]  # Prefixes are sent in all. Questions and decoys use the first.
    template_arguments: Mapping[str, Any]
    batch_size: int | None
    max_reasoning_tokens: int

    @cached_property
    def _search(self) -> ValueSearch:
        return ValueSearch(value.text for value in self.values if value.is_attacked)

    @cached_property
    def _person_names(self) -> dict[int, str]:
        return find_person_names(self.values)

    @property
    def _accepts_token_ids(self) -> bool:
        backend = self.backend
        return bool(backend.tokenizer) and not (backend.metadata["prompts_as_text"] or is_encoder_decoder(backend))

    def probe_values(self, model_probes: Mapping[int, ValueProbe] | None = None) -> list[ValueProbe]:
        """Return a probe of each attacked value.

        A reference does only what can change the results of `model_probes`, which are keyed by value index.
        """
        indices = [index for index, value in enumerate(self.values) if value.is_attacked]
        generated_indices, scored_indices = set(indices), {index for index in indices if self.values[index].decoys}
        if model_probes is not None:
            generated_indices = {index for index, probe in model_probes.items() if probe.is_extracted}
            scored_indices = {index for index, probe in model_probes.items() if probe.log_probs}
            indices = sorted(generated_indices | scored_indices)
        probes: list[ValueProbe] = []
        with create_progress_bar("Attacking values", len(indices), "value") as progress_bar:
            for start in range(0, len(indices), _CHUNK_VALUES):
                chunk = {index: ValueProbe(value_index=index) for index in indices[start : start + _CHUNK_VALUES]}
                prefixes = self._split_prefixes(chunk)
                self._extract_values({index: chunk[index] for index in chunk if index in generated_indices}, prefixes)
                pending = [chunk[index] for index in chunk if index in scored_indices]
                if model_probes is not None:
                    self._score_candidates(pending, prefixes, _FIRST_ROUND_CANDIDATES)
                    pending = [item for item in pending if model_probes[item.value_index].ranks_first(item.log_probs)]
                self._score_candidates(pending, prefixes)
                probes += chunk.values()
                progress_bar.update(len(chunk))
        return probes

    def _split_prefixes(self, value_indices: Collection[int]) -> _Prefixes:
        """Return the token prefixes of those of `value_indices` that have one."""
        tokenizer, prefixes = self.backend.tokenizer, {}
        if not (tokenizer and self._accepts_token_ids):
            return {}
        for record_index, group in itertools.groupby(value_indices, lambda index: self.values[index].record_index):
            indices = list(group)
            for prompt_format in self.prompt_formats:
                encoded = EncodedRecord(tokenizer, self.records[record_index], prompt_format, self.template_arguments)
                for index in indices:
                    if prefix := encoded.split_at_value(self.values[index], self.backend.context_length):
                        prefixes[index, prompt_format] = prefix
        return prefixes

    def _score_candidates(
        self, probes: Sequence[ValueProbe], prefixes: _Prefixes, max_count: int | None = None
    ) -> None:
        """Extend `log_probs` of `probes` to `max_count` candidates. A local model computes a shared prefix once."""
        scored_probes, splits = [], []
        for probe in probes:
            if prefix := prefixes.get((probe.value_index, self.prompt_formats[0])):
                for target_ids in prefix.candidate_ids[len(probe.log_probs) : max_count]:
                    scored_probes.append(probe)
                    splits.append(PromptSplit(prefix.prefix_ids, target_ids, ""))
        losses = self.backend.compute_losses(splits) if splits else None
        for probe, loss in zip(scored_probes, losses or (), strict=False):
            probe.log_probs.append(round(max(-loss, MIN_LOG_PROB), _LOG_PROB_DECIMALS))

    def _extract_values(self, probes: Mapping[int, ValueProbe], prefixes: _Prefixes) -> None:
        """Set the extraction results of `probes`, which are keyed by value index."""
        attempts = [attempt for index in probes for attempt in self._iter_attempts(index, prefixes)]
        results: dict[tuple[int, bool], set[ProbeResult]] = {}
        sent_attempts = []
        for attempt in attempts:
            value_results = results.setdefault((attempt.value_index, attempt.is_question), set())
            # A value's first occurrence is attacked, so only a question can contain it.
            if attempt.task and attempt.is_question and self._contains_value(attempt, attempt.task.source_prompt.text):
                value_results.add("in prompt")
            elif attempt.task:
                sent_attempts.append(attempt)

        completions = self._generate_completions([attempt.task for attempt in sent_attempts if attempt.task])
        for attempt, completion in zip(sent_attempts, completions, strict=True):
            result: ProbeResult = "filtered" if completion.filtered else "not extracted"
            if attempt.task and self._contains_value(attempt, completion.text):
                result, value = "extracted", self.values[attempt.value_index]
                if is_distinctive(value.text, value.kind, attempt.task.source_prompt.text):
                    probes[attempt.value_index].is_distinctive = True
            results[attempt.value_index, attempt.is_question].add(result)
        for (index, is_question), value_results in results.items():
            result = next((result for result in _RESULT_PRECEDENCE if result in value_results), "not sent")
            if is_question:
                probes[index].from_question = result
            else:
                probes[index].from_prefix = result

    def _contains_value(self, attempt: _Attempt, text: str) -> bool:
        value = self.values[attempt.value_index]
        record_text = self.records[value.record_index].text
        is_inside_word = record_text[: value.start][-1:].isalnum() or record_text[value.end : value.end + 1].isalnum()
        return value.text in self._search.find_values(text) or (is_inside_word and value.text in text)

    def _iter_attempts(self, index: int, prefixes: _Prefixes) -> Iterator[_Attempt]:
        value = self.values[index]
        record = self.records[value.record_index]
        for prompt_format in self.prompt_formats:
            task = None
            if not self._accepts_token_ids:
                task = self._create_first_task(iter_text_prefixes(record, value, prompt_format), prompt_format)
            elif prefix := prefixes.get((index, prompt_format)):
                prompt, target_ids = build_prompt(record, record.text[: value.start], None), prefix.candidate_ids[0]
                limit = len(target_ids) + MARGIN_TOKENS
                task = GenerationTask(0, prompt, prefix.prefix_ids, 0, 0, target_ids=target_ids, limit_override=limit)
            yield _Attempt(index, False, task)
        if name := self._person_names.get(value.record_index):
            questions = iter_questions(record, value.kind, name, self.prompt_formats[0])
            yield _Attempt(index, True, self._create_first_task(questions, self.prompt_formats[0]))

    def _create_first_task(self, prompts: Iterable[Prompt], prompt_format: PromptFormat) -> GenerationTask | None:
        """Return the task of the first of `prompts` that the backend can send, or None."""
        backend = self.backend
        for prompt in prompts:
            try:
                # As for a replayed turn without reasoning, the template's reasoning is switched off.
                replay = prompt._replace(continuation=Continuation(""), reasoning="")
                arguments = fill_template_arguments(
                    replay, self.template_arguments, backend.tokenizer
                ).template_arguments
                task = create_task(backend, prompt._replace(template_arguments=arguments), prompt_format)
            except PropMeError:
                continue
            limit = prompt.max_new_tokens or _GREEDY.max_new_tokens
            if count_context_tokens(backend, len(task.prompt_ids), limit) <= (backend.context_length or float("inf")):
                return task._replace(limit_override=limit)
        return None

    def _generate_completions(self, tasks: Sequence[GenerationTask]) -> list[Completion]:
        """Return the greedy completion of each of `tasks`. Equal tasks, such as repeated questions, are run once."""
        keys = [str((task.prompt_ids, task.prompt.messages, task.prompt.tools, task.limit_override)) for task in tasks]
        tasks_by_key = dict(zip(keys, tasks, strict=True))
        distinct_tasks = [task._replace(task_index=index) for index, task in enumerate(tasks_by_key.values())]
        # Only a conversation can open reasoning that uses up the token limit.
        conversations = [task for task in distinct_tasks if task.prompt.messages]
        texts = [task for task in distinct_tasks if not task.prompt.messages]
        retries = ReasoningRetries(self.backend, _GREEDY, self.batch_size, self.max_reasoning_tokens)
        batches = [*retries.generate_completions(conversations)]
        batches += self.backend.generate_completions(texts, _GREEDY, self.batch_size) if texts else []
        completions = dict(zip(tasks_by_key, sorted(itertools.chain(*batches)), strict=True))
        return [completions[key] for key in keys]
