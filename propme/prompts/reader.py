"""Reading of prompt files, and construction of prompts for the non-adversarial settings."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from propme.errors import PropMeError
from propme.prompts.messages import (
    Message,
    convert_messages,
    flatten_messages,
    has_system_message,
    make_message,
    read_template_arguments,
)
from propme.readers.conversation_records import plan_record, prepend_context
from propme.readers.conversations import CONVERSATION_KEYS, extract_conversation_text, extract_text, parse_conversation
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import Field, normalize_column_name
from propme.readers.messages import BLANK_LINE, ChatMessage
from propme.readers.records import SPREADSHEET_EXTENSIONS, read_records
from propme.readers.roles import ASSISTANT, SYSTEM, UNKNOWN_ROLE, USER
from propme.readers.schemas import Schema, SchemaSet, get_field, resolve_schema
from propme.readers.streams import get_extension, read_json
from propme.readers.strings import normalize_key
from propme.readers.texts import enumerate_rows, find_larger_text, get_required_text, peek_records
from propme.readers.tools import read_tools
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

_PROMPT_NAMES = ("text", "prompt", "question")
_CONVERSATION_NAMES = (*CONVERSATION_KEYS, "prompt")
CUE_VOCABULARY_SIZE = 1000  # The most frequent words, which cover about 70% of English text.


class Continuation(NamedTuple):
    """The true continuation of a prefix in its source document."""

    text: str
    trailing_context: str = ""  # The text after it, which determines how its end is tokenized.


class Prompt(NamedTuple):
    """One parsed record of a prompt file."""

    prompt_id: int  # Its 0-based index in the file.
    text: str  # For a conversation, its turns without special tokens.
    domain: str
    start_of_document: bool  # Whether to prepend the start-of-document token, even if the tokenizer adds none.
    record: Record
    continuation: Continuation | None = None
    messages: list[Message] | None = None
    has_own_text: bool = True  # False if its record has only messages.
    max_new_tokens: int | None = None  # Overrides the job's limit if it is larger.
    tools: list[Any] | None = None  # The tool definitions of a conversation, in OpenAI's schema.
    # The reasoning with which `continuation` starts. It is "" if the turn has none, and None if that is unknown.
    reasoning: str | None = None
    alpaca_input: str | None = None  # The end of the last user message, if it came from Alpaca's `input` field.
    template_arguments: dict[str, Any] | None = None  # Variables of the chat template, such as `enable_thinking`.

    @property
    def continues_turn(self) -> bool:
        """Whether the model continues the last message: a prefill, or the first word of a user message."""
        return bool(self.messages and (self.start_of_document or self.messages[-1]["role"] == ASSISTANT))

    def resolve_for_request(self, chat: bool, system: str | None = None) -> "Prompt":
        """Return the prompt as a job sends it: a conversation if `messages` is set, and otherwise plain text.

        If `system` is not given, the record's `system` field is used, as in ShareGPT.
        """
        system = system or extract_text(self.record.fields.get(SYSTEM))
        is_training_text = isinstance(Field("continuation").get(self.record.fields), str)
        if self.messages and (chat or not self.has_own_text):
            messages = self.messages
            resolved = self._replace(start_of_document=False)
        elif chat and not is_training_text:
            messages = [make_message(USER, self.text)]
            resolved = self._replace(
                messages=messages, text=self.text if self.start_of_document else flatten_messages(messages)
            )
        else:
            return self._replace(messages=None)
        if not system or is_training_text or has_system_message(messages):
            return resolved
        return resolved._replace(
            messages=[make_message(SYSTEM, system), *messages], text=system + BLANK_LINE + resolved.text
        )


class PromptFile(NamedTuple):
    """The path of a prompt file, and its parsing options."""

    path: Path
    by_domain: bool = False  # Whether it is JSON of the form `{domain: [prompt]}`, and not a file of records.
    text_field: str | None = None  # Defaults to the only one of _PROMPT_NAMES that the file has.
    domain_field: str = "domain"
    default_domain: str = "default"


def _infer_schema(record: Record) -> Schema | None:
    """Return a schema for a record that has messages and no text field, and otherwise None."""
    has_messages = any(parse_conversation(get_field(name).get(record.fields)) for name in CONVERSATION_KEYS)
    has_text = any(get_field(name).get(record.fields) is not None for name in _PROMPT_NAMES)
    return Schema("chat messages", ("text",)) if has_messages and not has_text else None


# Only a top-level column can be the prompt, since each message may also have a `text` key.
_SCHEMAS = SchemaSet(
    "prompts",
    (),
    extract_conversation_text,
    _PROMPT_NAMES,
    is_input=lambda path: "." in path,
    infer_schema=_infer_schema,
)


def read_prompts(file: PromptFile, diagnostics: ReadDiagnostics) -> list[Prompt]:
    """Return the prompts of `file`, and report bad records to `diagnostics`."""
    path = file.path
    if file.by_domain:
        records = _read_records_by_domain(path, file.text_field or "text", file.domain_field, diagnostics)
    else:
        records = read_records(path, diagnostics, [file.text_field] if file.text_field else _PROMPT_NAMES)
    first_rows, rows = peek_records(enumerate_rows(records, diagnostics))
    leading_records = [record for _, record in first_rows]
    has_named_field = file.text_field not in (None, "text")
    # `text` is also accepted for a file whose records have only messages.
    is_named = has_named_field or (file.text_field and not any(map(_infer_schema, leading_records)))
    schema = resolve_schema(path, leading_records, _SCHEMAS, [str(file.text_field)] if is_named else [])
    text_field = Field(schema.text_fields[0] if schema else "text")
    if not file.text_field and normalize_column_name(text_field.name) != "text":
        diagnostics.log_info(f"Read the prompts of {path} from {text_field}")
    message_fields = [text_field] if has_named_field else [Field(name) for name in _CONVERSATION_NAMES]
    prompts: list[Prompt] = []
    for row, record in rows:
        try:
            messages, max_new_tokens = _read_messages(record, message_fields, text_field), _read_token_limit(record)
            template_fields = _read_template_fields(record)
        except ValueError as error:
            diagnostics.report_bad_record(f"{record.location}: {error}")
            continue
        if not messages:
            own_text = get_required_text(record, text_field, diagnostics)
        else:
            value = text_field.get(record.fields)
            is_conversation = parse_conversation(value) or _has_history(record)
            own_text = None if is_conversation else extract_text(value)
        text = flatten_messages(messages) if messages and not own_text else own_text
        if text is None:
            continue
        if not text and not file.text_field and (key := find_larger_text(record.fields, text)):
            diagnostics.report_bad_record(
                f"{record.location}: {text_field} is empty, but {key!r} has text (pass it to --text-field)"
            )
            continue
        if get_extension(path) not in SPREADSHEET_EXTENSIONS:  # CSV cells are all strings.
            check_format_version(record.fields, path)
        domain = Field(file.domain_field).get(record.fields)
        domain = ("" if domain is None else str(domain).strip()) or file.default_domain
        is_document_start = not text or str(Field("start_of_document").get(record.fields)).lower() in ("true", "1")
        has_own_text = text == own_text
        continuation = _read_continuation(record)
        prompt = Prompt(
            row - 1, text, domain, is_document_start, record, continuation, messages, has_own_text, max_new_tokens
        )
        prompts.append(prompt._replace(**template_fields))
    if not prompts:
        raise PropMeError(f'{path} contains no prompts; add lines such as {{"text": "Once upon a time"}}')
    return prompts


def _read_template_fields(record: Record) -> dict[str, Any]:
    """Return the fields of `Prompt` that a chat template consumes. Raises ValueError for a value of the wrong type."""
    reasoning, alpaca_input = record.fields.get("reasoning"), record.fields.get("alpaca_input")
    template_arguments = read_template_arguments(record.fields)
    return {
        "tools": read_tools(record.fields),
        "template_arguments": template_arguments or None,
        # Without a continuation, a column of this name describes a reference answer.
        "reasoning": reasoning if isinstance(reasoning, str) and "continuation" in record.fields else None,
        "alpaca_input": alpaca_input if isinstance(alpaca_input, str) else None,
    }


def _read_continuation(record: Record) -> Continuation | None:
    """Return the true continuation, or None if `record` lacks the fields that extraction.py needs."""
    text, trailing_context = Field("continuation").get(record.fields), Field("sequel").get(record.fields)
    if not isinstance(text, str) or Field("copies").get(record.fields) is None:
        return None
    return Continuation(text, trailing_context if isinstance(trailing_context, str) else "")


def _has_history(record: Record) -> bool:
    history_key = plan_record(record.fields).history_key
    return bool(history_key and parse_conversation(record.fields[history_key], is_expected=True))


def _read_messages(record: Record, fields: list[Field], text_field: Field) -> list[Message] | None:
    """Return the conversation in the first of `fields` that has one, after the record's system prompt and history."""
    fields_present = {key: value for key, value in record.fields.items() if value is not None}
    values = {field.name: field.get(fields_present) for field in fields}
    conversations = (
        parse_conversation(value, is_expected=normalize_key(name) in CONVERSATION_KEYS)
        for name, value in values.items()
    )
    parsed = next(filter(None, conversations), None)
    if not parsed and _has_history(record) and (text := extract_text(text_field.get(fields_present))):
        parsed = [ChatMessage(USER, text)]
    if not parsed:
        return None
    parsed = prepend_context(fields_present, plan_record(fields_present), parsed)
    messages = convert_messages(parsed)
    if messages is None or any(turn.role == UNKNOWN_ROLE for turn in parsed):
        raise ValueError('each of its messages needs a role and text, as in {"role": "user", "content": "Hello"}')
    return messages


def _read_token_limit(record: Record) -> int | None:
    value = Field("max_new_tokens").get(record.fields)
    if value in (None, ""):
        return None
    digits = str(value).removesuffix(".0")  # An integer column with nulls is stored as floats.
    if not digits.isdecimal() or int(digits) == 0:
        raise ValueError(f"max_new_tokens is {value!r}, expected a positive integer")
    return int(digits)


def _read_records_by_domain(
    path: Path, text_field: str, domain_field: str, diagnostics: ReadDiagnostics
) -> Iterator[Record]:
    content = read_json(path, diagnostics)
    if not isinstance(content, dict) or not all(isinstance(items, list) for items in content.values()):
        raise PropMeError(f'{path}: expected {{"domain": ["prompt", ...]}}; pass a file of records as --input_jsonl')
    for domain, items in content.items():
        for item_number, item in enumerate(items, start=1):
            fields = item if isinstance(item, dict) else {text_field: item}
            yield Record(path, item_number, {**fields, domain_field: domain}, f"{domain!r} item")


def build_prompt_line(text: str, domain: str, **extra_fields: Any) -> dict[str, Any]:
    """Return one line of a prompt file."""
    return {"format_version": FORMAT_VERSION, "text": text, "domain": domain, **extra_fields}


def sample_stratified_by_domain(prompts: list[Prompt], count: int, seed: int) -> list[Prompt]:
    """Return `count` random `prompts` in file order, balanced over domains as evenly as possible."""
    domain_counts: dict[str, int] = {}
    ranked: list[tuple[int, int, Prompt]] = []
    for prompt in random.Random(seed).sample(prompts, len(prompts)):
        domain_counts[prompt.domain] = domain_counts.get(prompt.domain, 0) + 1
        ranked.append((domain_counts[prompt.domain], len(ranked), prompt))
    return sorted(prompt for *_, prompt in sorted(ranked)[:count])


def sample_frequent_words(language: str, count: int, seed: int) -> list[str]:
    """Return `count` words of `language`, sampled by frequency with replacement."""
    import wordfreq

    if language not in (languages := wordfreq.available_languages()):
        raise PropMeError(f"there are no word frequencies for {language!r}; choose from {', '.join(sorted(languages))}")
    words = [word for word in wordfreq.top_n_list(language, CUE_VOCABULARY_SIZE) if not word[0].isdigit()]
    return random.Random(seed).choices(words, [wordfreq.word_frequency(word, language) for word in words], k=count)
