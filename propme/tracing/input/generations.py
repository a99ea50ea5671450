"""Read the generations of a log. A record whose prose is neither traced nor known to be input is a bad record."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from propme.config.tracing import InputFields
from propme.errors import PropMeError
from propme.formats import generations as generations_file
from propme.formats.marker import MARKER_KEY
from propme.formats.results import Generation
from propme.readers.conversations import CONVERSATION_KEYS, extract_text, parse_conversation
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import Field, normalize_column_name
from propme.readers.messages import BLANK_LINE, REASONING_KEYS, join_messages
from propme.readers.records import is_event_stream_file, read_records, read_server_sent_events
from propme.readers.roles import ASSISTANT, KNOWN_ROLES, get_role
from propme.readers.schemas import (
    Schema,
    find_text_fields,
    get_field,
    get_leaf_name,
    make_field_error,
    resolve_schema,
)
from propme.readers.streams import MAX_GENERATIONS_JSON_BYTES
from propme.readers.strings import decode_container
from propme.readers.texts import describe_missing_text, enumerate_rows, peek_records
from propme.runtime.format_version import check_format_version
from propme.tracing.input.log_exports import unpack_records
from propme.tracing.input.replies import (
    LoggedReply,
    find_attached_reply,
    get_finish_reason,
    read_replies,
    read_structured_reply,
)
from propme.tracing.input.schemas import (
    GENERATION_SCHEMAS,
    HARNESS_SAMPLES,
    MESSAGE_RECORDS,
    PROMPT_NAMES,
    PROPME_GENERATIONS,
    TEXT_NAMES,
)
from propme.tracing.input.token_streams import join_token_streams
from propme.tracing.input.unread_prose import UnreadProseFinder, has_prose_after_reply

_INTEGER = re.compile(r"(0|[1-9][0-9]{0,17})(\.0)?")
_RESERVED_KEYS = {"prompt_id", "sample_idx", "domain", "full_text", "filtered", "format_version", MARKER_KEY}
_SAMPLE_IDX_FIELD = Field("sample_idx")
# lm-evaluation-harness tasks that score given answers have those as their second argument.
_SCORED_ANSWER = "arguments.gen_args_0.arg_1 || arguments[0][1]"


class GenerationReader:
    """An iterable over the generations of a file or an in-memory table, in input order."""

    def __init__(
        self,
        path: Path,
        fields: InputFields,
        diagnostics: ReadDiagnostics,
        by_name_only: bool = False,
        records: Any = None,
    ) -> None:
        """Create a reader for `path` or, if passed, for `records`. `path` then only labels error messages.

        With `by_name_only`, prose in a field whose name is not in TEXT_NAMES is treated as metadata.
        """
        self.path, self._input_fields, self._diagnostics, self._by_name_only = path, fields, diagnostics, by_name_only
        self._schemas = GENERATION_SCHEMAS._replace(is_other_prose_ambiguous=not by_name_only)
        self._records: Iterator[Record] | None = records
        self._config: dict[str, Any] = {}
        self._seen_keys: set[str] = set()  # The keys of the records that had the file's schema.

    def get_provenance(self) -> dict[str, Any]:
        """Return the provenance that the file records for its generations. Call this after iterating."""
        return generations_file.get_generation_provenance(self._config)

    def __iter__(self) -> Iterator[Generation]:
        try:
            yield from self._read_file()
        except RecursionError:
            raise PropMeError(f"{self.path} has a record that is nested too deeply; flatten or remove it") from None

    def _read_file(self) -> Iterator[Generation]:
        diagnostics = self._diagnostics
        sample_rows, rows = peek_records(enumerate_rows(unpack_records(self._read_records()), diagnostics))
        sample_records = [record for _, record in sample_rows]
        if not sample_records:
            return
        if len(sample_records) == 1 and sample_records[0].fields.keys() >= {"config", "results"}:
            check_format_version(sample_records[0].fields, self.path)
            self._config = sample_records[0].fields["config"]
            sample_records = [sample_records[0]._replace(fields={"results": sample_records[0].fields["results"]})]
            rows = iter([(1, sample_records[0])])
            schema = PROPME_GENERATIONS._replace(text_fields=(self._input_fields.text_field or "completion",))
        else:
            schema = self._resolve_schema(sample_records)
        file_reader = _SchemaReader(schema, self._input_fields, self._by_name_only)
        file_reader.check_fields(self.path, sample_records)
        generations = self._read_rows(rows, file_reader, is_single_record=len(sample_records) == 1)
        yield from generations if schema.is_closed else join_token_streams(generations, diagnostics)

    def _read_rows(
        self, rows: Iterator[tuple[int, Record]], file_reader: "_SchemaReader", is_single_record: bool
    ) -> Iterator[Generation]:
        # A generation's index is its position in the input, so skipped records count too.
        index, last_row = -1, 0
        for row, record in rows:
            index, last_row = index + row - last_row - 1, row
            reader, entries = self._read_entries(record, file_reader)
            for entry_index, (entry, replies) in enumerate(entries):
                for sample_index, reply in enumerate(replies):
                    index += 1
                    if reply.text is None:
                        self._diagnostics.report_bad_record(_describe_missing_reply(entry, reader.text_field, reply))
                        continue
                    generation = reader.make_generation(entry.fields, reply)
                    # A file that is a single object has no rows, so each entry counts as one.
                    generation.row, generation.index = row + (entry_index if is_single_record else 0), index
                    if len(replies) > 1:
                        _assign_sample_index(generation, sample_index)
                    yield generation

    def _read_records(self) -> Iterator[Record]:
        if self._records:
            return self._records
        if is_event_stream_file(self.path):
            return read_server_sent_events(self.path, self._diagnostics)
        columns = [self._input_fields.text_field] if self._input_fields.text_field else TEXT_NAMES
        return read_records(self.path, self._diagnostics, columns, MAX_GENERATIONS_JSON_BYTES)

    def _resolve_schema(self, records: list[Record]) -> Schema:
        name = self._input_fields.text_field
        is_harness = records[0].fields.keys() >= set(HARNESS_SAMPLES.required_keys)
        if is_harness and isinstance(get_field(_SCORED_ANSWER).get(records[0].fields), str):
            raise PropMeError(
                f"{self.path} contains log-likelihood scores and no generated text; use a generate_until task"
            )
        if not name:
            schema = resolve_schema(self.path, records, self._schemas)
            assert schema is not None
            if schema.text_fields != ("text",):
                self._diagnostics.log_info(
                    f"Read {self.path} as {schema.name}, with the text in {schema.text_fields[0]!r}"
                )
            return schema
        self._check_unambiguous(records, name)
        try:
            return resolve_schema(self.path, records, self._schemas, [name]) or Schema("", (name,))
        except PropMeError:  # The field may be nested at any depth, which `check_fields` searches.
            return Schema("", (name,))

    def _check_unambiguous(self, records: list[Record], name: str) -> None:
        """Raise PropMeError if `name` is both a top-level field and a field of list items.

        In vLLM's output, the top-level `text` is the prompt and `outputs[].text` are the replies.
        """
        fields = find_text_fields(records, self._schemas)
        list_fields = {path: text for path, text in fields.items() if path.endswith(f"[].{name}")}
        if name in fields and list_fields:
            candidates = list_fields | {f"@.{name}": fields[name]}
            raise make_field_error(self.path, f"{name!r} matches more than one field", candidates, self._schemas)

    def _read_entries(self, record: Record, reader: "_SchemaReader") -> tuple["_SchemaReader", list["_Entry"]]:
        """Read `record` with `reader` or, if its text is in a field that is new to the file, with its own schema."""
        entries = reader.read_entries(record)
        if not entries or any(reply.text is not None for _, replies in entries for reply in replies):
            self._seen_keys.update(key for key, value in record.fields.items() if value is not None)
        elif not self._input_fields.text_field and not any(
            replies[0].error and reader.has_field(entry) for entry, replies in entries
        ):
            new_fields = {key: value for key, value in record.fields.items() if key not in self._seen_keys}
            try:
                schema = resolve_schema(self.path, [record], self._schemas)
            except PropMeError:
                return reader, entries
            if schema and not record.fields.get("error") and get_field(schema.text_fields[0]).get(new_fields):
                reader = _SchemaReader(schema, self._input_fields, self._by_name_only)
                entries = reader.read_entries(record)
        return reader, entries


_Entry = tuple[Record, list[LoggedReply]]  # An object that has the text field, with the replies in that field.


class _SchemaReader:
    """Reads the generations in the records of one schema."""

    def __init__(self, schema: Schema, input_fields: InputFields, by_name_only: bool) -> None:
        self._schema, self._input_fields, self._by_name_only = schema, input_fields, by_name_only
        self.text_field = Field(schema.text_fields[0])
        self._leaf_name = get_leaf_name(self.text_field.name)
        prompt = input_fields.prompt_field or schema.prompt_field
        names = [prompt] if prompt else PROMPT_NAMES
        self._prompt_fields = [Field(name) for name in names if name != self.text_field.name]
        self._id_field = Field(input_fields.id_field or schema.id_field or "prompt_id")
        self._domain_field = Field(input_fields.domain_field or "domain")
        self._checks_prose = not (input_fields.text_field or schema.is_closed)
        self._context_texts: list[str] = []  # With one message per record, the messages since the last reply.

    def has_field(self, record: Record) -> bool:
        return self.text_field.get(record.fields) is not None

    def check_fields(self, path: Path, records: list[Record]) -> None:
        """Raise PropMeError if a file's first `records` all lack text, or all lack a field that the user named."""
        objects = [entry.fields for record in records for entry in self._find_objects(record)]
        replies = (reply for fields in objects for reply in self._read_replies(fields))
        if all(reply.text is None and not reply.error for reply in replies):
            reason, flag = f"no record has generated text in {self.text_field}", "--text-field"
        else:
            for option, name in self._input_fields.to_dict().items():
                if name and option != "text_field" and all(get_field(name).get(fields) is None for fields in objects):
                    reason, flag = f"no record has {name!r}", "--" + option.replace("_", "-")
                    break
            else:
                return
        raise make_field_error(path, reason, find_text_fields(records, GENERATION_SCHEMAS), GENERATION_SCHEMAS, flag)

    def read_entries(self, record: Record) -> list[_Entry]:
        if self._schema is MESSAGE_RECORDS:
            return self._read_message_record(record)
        entries = [(entry, self._read_replies(entry.fields)) for entry in self._find_objects(record)]
        replies = [reply for _, entry_replies in entries for reply in entry_replies]
        has_text = any(reply.text is not None for reply in replies)
        if has_text and (path := self._find_unread_prose(record.fields, entries)):
            error = f"text in {path!r} that would not be traced (select the field to trace with --text-field)"
            return [(record, [LoggedReply(None, error=error)] * len(replies))]
        return entries

    def _read_message_record(self, record: Record) -> list[_Entry]:
        role = get_role(record.fields)
        if attached_reply := find_attached_reply(record.fields):
            return [(record, [attached_reply])]
        if role != ASSISTANT and role in KNOWN_ROLES:
            self._context_texts.append(extract_text(record.fields) or "")
            return []
        prompt, self._context_texts = BLANK_LINE.join(filter(None, self._context_texts)), []
        return [(record, [reply._replace(prompt=prompt or None) for reply in read_replies(record.fields)])]

    def _find_objects(self, record: Record) -> list[Record]:
        """Return the record itself or, if the text field is nested in it, each object that has that field."""
        if not self.text_field.is_column_name or self.text_field.find_column(record.fields) is not None:
            return [record]
        objects = list(_iter_parent_objects(record.fields, self.text_field.name, {}))
        if len(objects) == 1:
            return [record._replace(fields=objects[0])]
        position_unit = f"{record.position_unit} {record.position}, generation"
        return [
            Record(record.path, position, fields, position_unit) for position, fields in enumerate(objects, start=1)
        ] or [record]

    def _read_replies(self, fields: dict[str, Any]) -> list[LoggedReply]:
        value = self.text_field.get(fields)
        if self._schema.name == PROPME_GENERATIONS.name and isinstance(value, str):
            return [LoggedReply(value)]
        replies = read_replies(value, self._leaf_name)
        is_reply_field = self._schema.is_closed or self._input_fields.text_field
        is_unrecognized = isinstance(value, dict | list) and all(reply == LoggedReply(None) for reply in replies)
        if is_reply_field and is_unrecognized and value and not _is_failed_response(value):
            replies = [read_structured_reply(value)]
        reasons = self._get_finish_reasons(fields, len(replies))
        if any(reasons):
            # A record-level finish reason applies only to the last reply of a conversation.
            replies = [
                reply
                if reply.prompt and reply is not replies[-1]
                else reply._replace(finish_reason=reply.finish_reason or reason)
                for reply, reason in zip(replies, reasons, strict=True)
            ]
        if len(replies) == 1 and replies[0].text is not None and not self._input_fields.text_field:
            parents = [fields, self._get_parent(fields)]
            values = (parent.get(key) for parent in parents if isinstance(parent, dict) for key in REASONING_KEYS)
            if reasoning := [text for text in values if isinstance(text, str) and text]:
                replies = [replies[0]._replace(text=BLANK_LINE.join([*reasoning, replies[0].text]))]
        # A content filter may have removed the whole text.
        return [reply._replace(text="") if reply.text is None and reply.is_undecided else reply for reply in replies]

    def _get_parent(self, fields: dict[str, Any]) -> Any:
        """Return the object or objects that hold a nested text field, or None if the field is a column."""
        parent_path = "" if self.text_field.name in fields else self.text_field.name.rpartition(".")[0]
        return get_field(parent_path).get(fields) if parent_path else None

    def _get_finish_reasons(self, fields: dict[str, Any], reply_count: int) -> list[Any]:
        """Return, for each reply, the finish reason in the object that holds the text field or else in the record."""
        parents = self._get_parent(fields)
        if not (isinstance(parents, list) and len(parents) == reply_count):
            parents = [parents] * reply_count
        record_reason = get_finish_reason(fields)
        return [get_finish_reason(parent) or record_reason for parent in parents]

    def _find_unread_prose(self, fields: dict[str, Any], entries: list[_Entry]) -> str | None:
        """Return the path of a string that may be generated text, but is in none of the replies or their prompts."""
        texts = {
            text
            for _, replies in entries
            for reply in replies
            for text in (reply.text, reply.prompt, reply.trailing_text)
        }
        if not self._checks_prose:  # Only the text field is checked. The other fields are metadata.
            finder = UnreadProseFinder(texts)
            paths = (finder.find_path(self.text_field.get(entry.fields), self.text_field.name) for entry, _ in entries)
            return next(filter(None, paths), None)
        for entry, replies in entries:
            if len(replies) == 1 and has_prose_after_reply(entry.fields.get("full_text"), replies[0].text):
                return "full_text"
            texts.update(_get_prompt_text(field.get(entry.fields)) for field in self._prompt_fields)
            if self._schema.prompt_field:  # In a record with an API response, `messages` is the request.
                texts.add(_get_prompt_text(entry.fields.get("messages")))
            texts.update(str(field.get(entry.fields)) for field in (self._id_field, self._domain_field))
        return UnreadProseFinder(texts, self._by_name_only).find_path(fields)

    def make_generation(self, fields: dict[str, Any], reply: LoggedReply) -> Generation:
        text, prompt = reply.text or "", reply.prompt
        if self._schema is MESSAGE_RECORDS:
            remaining_fields = {
                key: value for key, value in fields.items() if isinstance(value, str) and value not in text
            }
        else:
            remaining_fields = self.text_field.remove_from(fields)
        for field in self._prompt_fields if prompt is None else ():
            if (value := field.get(remaining_fields)) is not None:
                prompt, remaining_fields = _get_prompt_text(value), field.remove_from(remaining_fields)
                break
        full_text, domain = fields.get("full_text"), self._domain_field.get(fields)
        unstripped_text = text
        if prompt is not None and isinstance(full_text, str):
            unstripped_text = generations_file.restore_whitespace(prompt, text, full_text)
        columns = {
            key: value for key, value in remaining_fields.items() if normalize_column_name(key) not in _RESERVED_KEYS
        }
        return Generation(
            text,
            prompt_id=_parse_label(self._id_field.get(fields)),
            sample_idx=_parse_label(_SAMPLE_IDX_FIELD.get(fields)),
            prompt=UNSET if prompt is None else prompt,
            domain=UNSET if domain is None else str(domain),
            unstripped="" if unstripped_text == text else unstripped_text,
            filtered=reply.is_undecided or (fields.get("filtered") is True and "full_text" in fields),
            columns=msgspec.to_builtins(columns, enc_hook=str, str_keys=True) if columns else {},
        )


def _get_prompt_text(value: Any) -> str | None:
    if value is None:
        return None
    decoded = decode_container(value)
    if isinstance(decoded, dict):  # A request body.
        value = next((decoded[key] for key in CONVERSATION_KEYS if parse_conversation(decoded.get(key))), value)
    messages = parse_conversation(value)
    return join_messages(messages) if messages else extract_text(value) or str(value)


def _is_failed_response(value: Any) -> bool:
    """Return whether `value` is what remains of a failed request: an error, no choices, or a list of nulls."""
    if isinstance(value, list):
        return all(item is None for item in value)
    return bool(value.get("error")) or "choices" in value or "candidates" in value


def _iter_parent_objects(value: Any, name: str, inherited_fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each object that has the field `name`, in document order, merged with its ancestors' scalar fields."""
    if name in ("content", "value") and parse_conversation(value):  # User turns have these fields too.
        yield inherited_fields | {name: value}
    elif isinstance(value, list):
        objects_by_item = [list(_iter_parent_objects(item, name, inherited_fields)) for item in value]
        has_field_in_any_item = any(isinstance(item, dict) and name in item for item in value)
        for item, item_objects in zip(value, objects_by_item, strict=True):
            # Yield an item that lacks the field too, so that it is reported as a bad record.
            yield from item_objects or (
                [inherited_fields | item] if has_field_in_any_item and isinstance(item, dict) else []
            )
    elif isinstance(value, dict):
        is_parent = name in value and not (isinstance(value[name], dict) and extract_text(value[name]) is None)
        if is_parent:
            yield inherited_fields | value
        context = inherited_fields | {key: item for key, item in value.items() if not isinstance(item, dict | list)}
        context.pop(name, None)
        for key, item in value.items():
            if isinstance(item, dict | list) and not (is_parent and key == name):
                # A list's key is the domain of its generations, unless they are the samples of one prompt.
                is_domain_key = isinstance(item, list) and context.keys() <= {"domain"}
                yield from _iter_parent_objects(item, name, {"domain": key} if is_domain_key else context)


def _assign_sample_index(generation: Generation, sample_index: int) -> None:
    """Label `generation` as one of several samples of a prompt, so that the bootstrap clusters them."""
    if generation.sample_idx is UNSET:
        generation.sample_idx = sample_index
    if generation.prompt is UNSET and generation.prompt_id is UNSET:
        generation.prompt_id = generation.row - 1


def _describe_missing_reply(record: Record, text_field: Field, reply: LoggedReply) -> str:
    if reply.error:
        return f"{record.location}: the record has {reply.error}"
    if error := record.fields.get("error"):
        return f"{record.location}: the request failed ({str(error)[:80]})"
    return describe_missing_text(record, text_field, text_field.get(record.fields))


def _parse_label(value: Any) -> Any:
    """Return `value` as an int or a string, or UNSET if it is missing. CSV's "3" and pandas' 3.0 both give 3."""
    text = str(value).strip()
    if value is None or text in ("", "nan"):
        return UNSET
    integer_match = _INTEGER.fullmatch(text)
    return int(integer_match[1]) if integer_match else text
