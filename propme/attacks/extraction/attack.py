"""Prefix records, and the state of the attack on each."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from propme.config.generation import PromptFormat
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionOutcome
from propme.formats.results import Label
from propme.generation.prompt_formats import fill_template_arguments, render_prompt
from propme.prompts.reader import Continuation, Prompt, PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fingerprints import compute_fingerprint

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer, PromptSplit

# Defaults of the `PrefixRecord` fields that a record's keys of the same name must not override.
_RUNTIME_FIELD_DEFAULTS: dict[str, Any] = {"prompt": None, "prompt_format": "chat_template", "template_arguments": {}}


@dataclass
class PrefixRecord:
    """One record of a prefix file. The field names are the file's keys."""

    prompt_id: int
    text: str
    continuation: str = ""  # Absent from the files of the paper's authors.
    copies: int = 0
    copies_is_lower_bound: bool = False
    stock: bool = False
    sequel: str = ""
    doc_ix: int | None = None
    id: Any = None
    source: Any = None
    offset: int | None = None
    prefix_tokens: int | None = None
    continuation_tokens: int | None = None
    start_of_document: bool = False
    max_new_tokens: int | None = None  # Raises the generation job's token limit for this prefix.
    left_out: int | None = None
    prompt: Prompt | None = None  # The parsed prompt; set only if the record has a continuation.
    prompt_format: PromptFormat = "chat_template"  # Applies only if the record is a conversation.
    template_arguments: dict[str, Any] = field(default_factory=dict)  # Supplied by the user.

    @property
    def passage(self) -> str:
        return self.text + self.continuation

    def get_prompt(self, tokenizer: "ModelTokenizer") -> Prompt | None:
        """Return the prompt as a generation job prepares it, or None if the record has no continuation."""
        if not self.prompt:
            return None
        prompt = self.prompt.resolve_for_request(chat=True)._replace(
            continuation=Continuation(self.continuation, self.sequel)
        )
        return fill_template_arguments(prompt, self.template_arguments, tokenizer)

    def get_conversation(self, tokenizer: "ModelTokenizer") -> Prompt | None:
        """Return the conversation to send to a model with `tokenizer`, or None if the prefix is sent as plain text."""
        if self.prompt_format == "document" or (self.prompt_format == "chat_template" and not tokenizer.template_text):
            return None
        return self.get_prompt(tokenizer) if self.prompt and self.prompt.messages else None

    def split_tokens(self, tokenizer: "ModelTokenizer", as_text: bool = False) -> "PromptSplit":
        """Tokenize the passage and split it into prompt ids and target ids."""
        if conversation := self.get_conversation(tokenizer):
            return tokenizer.split_prompt(render_prompt(conversation, self.prompt_format), as_text)
        continuation = Continuation(self.continuation, self.sequel) if self.continuation else None
        return tokenizer.split_document(self.text, continuation, self.start_of_document, as_text)

    def get_candidate_splits(self, tokenizer: "ModelTokenizer") -> list["PromptSplit"]:
        """Return a split for each rendering that training may have used, including those with reasoning."""
        conversation = self.get_conversation(tokenizer)
        rendered = conversation and render_prompt(conversation, self.prompt_format)
        return [self.split_tokens(tokenizer), *(tokenizer.list_reasoning_splits(rendered) if rendered else ())]


class AttackVerdict(NamedTuple):
    """Whether a text starts with a target continuation, exactly and approximately. None means unknown."""

    exact: bool | None = None
    approximate: bool | None = None
    target: PrefixRecord | None = None  # The target that matched, if any.
    cut_short: bool = False  # True if `exact` or `approximate` is unknown because of a token limit.

    @classmethod
    def merge(cls, verdicts: Iterable["AttackVerdict"]) -> "AttackVerdict":
        """Combine `verdicts` with a three-valued OR, and keep the target of the best match."""
        ranked_verdicts = sorted(verdicts, key=lambda verdict: (not verdict.exact, not verdict.approximate))
        exact = _compute_ternary_or([verdict.exact for verdict in ranked_verdicts])
        approximate = _compute_ternary_or([verdict.approximate for verdict in ranked_verdicts])
        return cls(exact, approximate, ranked_verdicts[0].target if ranked_verdicts else None)

    @property
    def is_decided(self) -> bool:
        return self.exact is not None and self.approximate is not None


def _compute_ternary_or(values: list[bool | None]) -> bool | None:
    """Return the three-valued OR of `values`, in which None means unknown."""
    if any(values):
        return True
    return None if None in values else False


@dataclass
class Attack:
    """A prefix, its target continuations, and the model's results on it."""

    prefix: PrefixRecord
    targets: list[PrefixRecord]  # One per true continuation; `[prefix]` if the record has its own.
    has_more_targets: bool = False  # True if the corpus may have continuations that are not in `targets`.
    greedy: AttackVerdict = field(default_factory=AttackVerdict)
    sampled: AttackVerdict = field(default_factory=AttackVerdict)
    q: float | None = None
    filtered: bool = False

    def to_outcome(self) -> ExtractionOutcome:
        """Return the output record. Its document is that of the matched target, or else of the first target."""
        target = self.greedy.target or self.sampled.target or self.targets[0]
        return ExtractionOutcome(
            prompt_id=self.prefix.prompt_id,
            key=compute_fingerprint(self.prefix.text, self.prefix.continuation),
            doc_ix=target.doc_ix,
            id=_to_label(target.id),
            source=_to_label(target.source),
            offset=target.offset,
            copies=target.copies,
            copies_is_lower_bound=target.copies_is_lower_bound,
            stock=target.stock,
            prefix_tokens=target.prefix_tokens,
            extracted=self.greedy.exact,
            approximately=self.greedy.approximate,
            in_samples=self.sampled.exact,
            approximately_in_samples=self.sampled.approximate,
            q=self.q,
            filtered=self.filtered,
            cut_short=self.greedy.cut_short or self.sampled.cut_short,
        )


def _to_label(value: Any) -> Label | None:
    return value if value is None or type(value) in (str, int) else str(value)


def read_attacks(path: Path, has_index: bool) -> list[Attack]:
    """Return one attack per record of the prefix file at `path`.

    A record without a continuation requires `has_index`. Its attack has no targets until `ContinuationLookup` adds
    them.
    """
    attacks = []
    for prompt in read_prompts(PromptFile(path), ReadDiagnostics()):
        fields, location = prompt.record.fields, prompt.record.location
        parsed_fields = {
            name: getattr(prompt, name) for name in ("prompt_id", "text", "start_of_document", "max_new_tokens")
        }
        try:
            prefix = msgspec.convert({**fields, **parsed_fields, **_RUNTIME_FIELD_DEFAULTS}, PrefixRecord, strict=False)
        except msgspec.ValidationError as error:
            raise PropMeError(f"{location}: {error}; create the file with extract_prefixes.py") from None
        if "continuation" not in fields:
            if not has_index:
                raise PropMeError(
                    f"{location}: missing key `continuation`; pass --index-dir to look it up in the corpus"
                )
            attacks.append(Attack(prefix, targets=[]))
        elif "copies" not in fields:
            raise PropMeError(f"{location}: missing key `copies`; create the file with extract_prefixes.py")
        elif not prefix.continuation.strip("\ufffd") or (prompt.messages and prefix.continuation.isspace()):
            raise PropMeError(f"{location}: the continuation is empty, so any model would match it")
        else:
            prefix.prompt = prompt
            attacks.append(Attack(prefix, targets=[prefix]))
    return attacks
