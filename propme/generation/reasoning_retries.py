"""Retry the completions whose token limit was spent on reasoning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from propme.config.generation import DecodingSettings
from propme.generation.backend import Backend, Completion, GenerationTask
from propme.prompts.reasoning import (
    find_reply_start,
    has_reasoning,
    is_unfinished_reasoning,
    split_at_tags,
    starts_with_opening_tag,
)

_FIRST_RETRY_DIVISOR = 4  # The first retry adds 1/4 of `max_reasoning_tokens`, and the second adds all of it.
_REENCODING_RATIO = 0.8  # Generated text may encode to fewer tokens than the model generated.
_TEMPLATE_TOKENS = 128  # An allowance for what a server's chat template adds to the messages.


@dataclass(frozen=True)
class ReasoningRetries:
    """A backend wrapper that raises a task's token limit by up to `max_reasoning_tokens` when reasoning uses it up."""

    backend: Backend
    decoding: DecodingSettings
    batch_size: int | None
    max_reasoning_tokens: int
    _probe_results: dict[str, bool] = field(default_factory=dict, init=False)  # Keyed by `template_arguments`.

    def generate_completions(self, tasks: Sequence[GenerationTask]) -> Iterator[list[Completion]]:
        """Yield batches of final completions. One that ends inside reasoning at the highest limit is `filtered`."""
        tasks_by_index = {task.task_index: task for task in tasks}
        attempts = tasks_by_index
        while attempts:
            retries: dict[int, GenerationTask] = {}
            for batch in self.backend.generate_completions(list(attempts.values()), self.decoding, self.batch_size):
                final_completions = []
                for completion in batch:
                    task = tasks_by_index[completion.task_index]
                    limit = attempts[task.task_index].get_token_limit(self.decoding)
                    reply = self._find_truncated_reply(task, completion, limit)
                    if reply is not None and (next_limit := self._get_next_limit(task, limit)):
                        retries[task.task_index] = task._replace(limit_override=next_limit)
                    else:
                        final_completions.append(completion._replace(filtered=True) if reply == "" else completion)
                if final_completions:
                    yield final_completions
            attempts = retries

    def _find_truncated_reply(self, task: GenerationTask, completion: Completion, limit: int) -> str | None:
        """Return the reply if reasoning left it fewer tokens than the task's own limit, and otherwise None.

        The reply is "" if it has not started.
        """
        text, prompt = completion.text, task.prompt
        if not prompt.messages and prompt.continuation and has_reasoning(prompt.continuation.text):
            return None  # The tags are part of the document that is being continued.
        if is_unfinished_reasoning(text):
            return ""
        reply_start = find_reply_start(text)
        if self._count_tokens(text) < _REENCODING_RATIO * limit:
            return None
        if reply_start is None:
            return "" if self._opens_reasoning(task, completion) else None
        reasoning, reply = text[:reply_start], text[reply_start:].strip()
        has_full_limit = self._count_tokens(reasoning) + task.get_token_limit(self.decoding) <= limit
        return None if reply and (has_full_limit or not split_at_tags(reasoning)) else reply

    def _opens_reasoning(self, task: GenerationTask, completion: Completion) -> bool:
        """Return whether the prompt of `task` ends in a tag that opens reasoning, so that its completion has none."""
        tokenizer, prompt = self.backend.tokenizer, task.prompt
        if tokenizer and (tokenizer.template_text or not prompt.messages):
            return tokenizer.opens_reasoning(prompt, is_served=not task.prompt_ids)
        if not (prompt.messages and completion.is_truncated):
            return False
        # The template is the server's. If it opens reasoning, a long completion closes it and never opens it.
        key = str(prompt.template_arguments)
        if key not in self._probe_results:
            limit = task.get_token_limit(self.decoding)
            while next_limit := self._get_next_limit(task, limit):
                limit = next_limit
            [[probe]] = self.backend.generate_completions([task._replace(limit_override=limit)], self.decoding, 1)
            is_closed = find_reply_start(probe.text) is not None
            self._probe_results[key] = is_closed and not starts_with_opening_tag(probe.text)
        return self._probe_results[key]

    def _get_next_limit(self, task: GenerationTask, limit: int) -> int | None:
        """Return the lowest retry limit above `limit` that the context allows, or None if there is none."""
        extra_tokens = (self.max_reasoning_tokens // _FIRST_RETRY_DIVISOR, self.max_reasoning_tokens)
        limits = [task.get_token_limit(self.decoding) + token_count for token_count in extra_tokens]
        if context_length := self.backend.context_length:
            conversation_text = f"{task.prompt.messages}{task.prompt.tools}"
            prompt_tokens = len(task.prompt_ids) or self._count_tokens(conversation_text) + _TEMPLATE_TOKENS
            limits = [min(next_limit, context_length - prompt_tokens) for next_limit in limits]
        return next((next_limit for next_limit in limits if next_limit > limit), None)

    def _count_tokens(self, text: str) -> int:
        """Return the token count of `text` or, without a tokenizer, the upper bound of one token per byte."""
        tokenizer = self.backend.tokenizer
        return len(tokenizer.encode(text).ids) if tokenizer else len(text.encode())
