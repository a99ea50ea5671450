"""Convert corpus records to documents: from user-specified fields, as plain text, or as conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from propme.corpus.turns import NO_ROLE, DocumentLayout, build_document_layout
from propme.errors import PropMeError
from propme.readers.conversation_records import ParsedRecord, parse_record, plan_record
from propme.readers.conversations import CONVERSATION_KEYS, extract_conversation_text, extract_text, parse_conversation
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.message_parser import parse_message
from propme.readers.messages import BLANK_LINE, ChatMessage, join_messages
from propme.readers.records import read_records
from propme.readers.roles import ASSISTANT, get_role
from propme.readers.schemas import Schema, SchemaSet, check_fields_exist, get_field, resolve_schema
from propme.readers.strings import normalize_key
from propme.readers.texts import describe_missing_text, find_larger_text

# Increment this when the text or the metadata of a conversation changes. Indexes of conversations then become stale.
CONVERSATION_READER_VERSION = 2
_TEXT_FIELD = "text"
_NAMED_SCHEMA_NAME = "the named text"  # Schema names are part of an index's input fingerprint.
# The header of a spreadsheet is the row that has one of these columns.
_HEADER_COLUMNS = (_TEXT_FIELD, *CONVERSATION_KEYS, "instruction", "prompt", "question", "output", "response", "chosen")
_CONVERSATION_KEYS = frozenset(CONVERSATION_KEYS)


@dataclass(frozen=True)
class NamedFields:
    """The values of --text-field, --id-field and --source-field."""

    text: tuple[str, ...] = ()
    id: tuple[str, ...] = ()
    source: tuple[str, ...] = ()
    flag_prefix: str = field(default="--", compare=False, kw_only=True)  # "--corpus-" in commands that take --corpus.


class RecordFormat(NamedTuple):
    """How the records of one file become documents."""

    schema: Schema
    named_fields: NamedFields = NamedFields()
    is_plain: bool = True  # Whether the file's first text is a plain string, and not a conversation.

    def __str__(self) -> str:
        return f"{self.schema.name} ({', '.join(self.schema.text_fields)})"

    @property
    def header_columns(self) -> tuple[str, ...]:
        return self.named_fields.text or _HEADER_COLUMNS

    @property
    def single_text_field(self) -> str | None:
        """The plain text field, if that alone determines the documents. Otherwise None."""
        named_fields, text_fields = self.named_fields, self.schema.text_fields
        is_single = self.is_plain and len(text_fields) == 1 and not (named_fields.id or named_fields.source)
        return text_fields[0] if is_single else None

    @property
    def fingerprint_key(self) -> tuple[Any, ...]:
        """Everything that determines the documents. For plain text, stored manifests depend on this exact layout."""
        named_fields, text_fields = self.named_fields, self.schema.text_fields
        if not self.is_plain:
            return CONVERSATION_READER_VERSION, named_fields.text, named_fields.id, named_fields.source
        fields = [(name, NO_ROLE, len(text_fields) > 1) for name in text_fields]
        return self.schema.name, fields, None, named_fields.id, named_fields.source


class NoTextError(ValueError):
    """A record has no text, or has prose that would not be read."""


def _get_text(value: Any) -> str | None:
    text = extract_conversation_text(value)
    if text is None and isinstance(value, list) and any(isinstance(item, str) for item in value):
        return BLANK_LINE.join(item for item in value if isinstance(item, str))
    return text


def _infer_schema(record: Record) -> Schema | None:
    if not parse_record(record.fields):
        return None
    plan = plan_record(record.fields)
    turn_keys = (plan.system_key, plan.history_key, *plan.context_keys, *plan.reply_keys, *plan.preference_keys)
    name = "chat messages" if plan.has_conversation else "conversations"
    return Schema(name, tuple(filter(None, turn_keys)) or plan.extra_keys)


PLAIN_TEXT_FORMAT = RecordFormat(Schema("plain text", (_TEXT_FIELD,)))
_SCHEMAS = SchemaSet("text", (PLAIN_TEXT_FORMAT.schema,), _get_text, infer_schema=_infer_schema)


def find_record_format(path: Path, named_fields: NamedFields) -> RecordFormat:
    """Detect the format of `path` from its first records. Raise PropMeError if they lack text or a named field."""
    schema = Schema(_NAMED_SCHEMA_NAME, named_fields.text) if named_fields.text else PLAIN_TEXT_FORMAT.schema
    if not path.is_file():  # A pipe cannot be read twice.
        return RecordFormat(schema, named_fields, is_plain=False)
    sample_records: list[Record] = []
    records = read_records(path, ReadDiagnostics(skip_bad_records=True), named_fields.text or _HEADER_COLUMNS)

    def iter_records() -> Iterator[Record]:
        yield from list(sample_records)
        for record in records:
            sample_records.append(record)
            yield record

    names = {"text": named_fields.text, "id": named_fields.id, "source": named_fields.source}
    flags = {name: f"{named_fields.flag_prefix}{kind}-field" for kind, fields in names.items() for name in fields}
    try:
        check_fields_exist(path, iter_records(), flags, _SCHEMAS)
        resolved_schema = resolve_schema(
            path, iter_records(), _SCHEMAS, named_fields.text, f"{named_fields.flag_prefix}text-field"
        )
    except RecursionError:
        raise PropMeError(f"{path} has a record that is nested too deeply; flatten or remove it") from None
    if resolved_schema and not named_fields.text:
        schema = resolved_schema
    is_plain = schema.name in (PLAIN_TEXT_FORMAT.schema.name, _NAMED_SCHEMA_NAME)
    return RecordFormat(
        schema, named_fields, is_plain and all(_is_plain(record, schema, named_fields) for record in sample_records)
    )


def _is_plain(record: Record, schema: Schema, named_fields: NamedFields) -> bool:
    """Return whether the text fields of `record` contain only strings that are not serialized conversations."""
    if not named_fields.text and _has_unread_messages(record.fields):
        return False
    for name in schema.text_fields:
        value = get_field(name).get(record.fields)
        items = value if isinstance(value, list) else [value]
        if _parse_named_conversation(record, name) or not all(isinstance(item, str | None) for item in items):
            return False
    return not any(normalize_key(name) in _CONVERSATION_KEYS for name in named_fields.text)


def _has_unread_messages(fields: dict[str, Any]) -> bool:
    """Return whether a record has a conversation that its `text` field does not contain."""
    text = get_field(_TEXT_FIELD).get(fields)
    conversations = (parse_conversation(fields[key]) or () for key in _CONVERSATION_KEYS.intersection(fields))
    texts = (message.text or "" for messages in conversations for message in messages)
    return any(not isinstance(text, str) or turn_text.strip() not in text for turn_text in texts)


def read_document(record: Record, record_format: RecordFormat) -> tuple[DocumentLayout | str, dict[str, Any]]:
    """Return the document of `record` (a string if it has no turns) and its metadata, or raise NoTextError."""
    fields, named_fields = record.fields, record_format.named_fields
    text_key = named_fields.text[0] if named_fields.text else _TEXT_FIELD
    text = fields.get(text_key)
    if type(text) is str and record_format.is_plain and len(named_fields.text) < 2:  # The fast path.
        metadata = fields.copy()
        del metadata[text_key]
        if (
            named_fields.text
            or not metadata
            or (_CONVERSATION_KEYS.isdisjoint(fields) and not find_larger_text(metadata, text))
        ):
            return text, metadata
    if named_fields.text:
        metadata = fields
        for name in named_fields.text:
            metadata = get_field(name).remove_from(metadata)
        return _read_named_fields(record, named_fields.text, record_format.is_plain), metadata

    text_field = get_field(_TEXT_FIELD)
    if text is None and record_format.schema.name == PLAIN_TEXT_FORMAT.schema.name:
        text = text_field.get(fields)
    if text is None or _has_unread_messages(fields):
        if parsed := parse_record(fields, (*named_fields.id, *named_fields.source)):
            return build_document_layout(parsed), parsed.metadata
        if text is None:
            raise NoTextError(describe_missing_text(record, get_field(record_format.schema.text_fields[-1]), None))
    metadata = text_field.remove_from(fields)
    if type(text) is not str or not record_format.is_plain:
        document = _read_named_fields(record, (_TEXT_FIELD,), record_format.is_plain)
        if not isinstance(document, str):
            return document, metadata
        text = document
    if key := find_larger_text(metadata, text):
        if parsed := parse_record(fields, (*named_fields.id, *named_fields.source)):
            return build_document_layout(parsed), parsed.metadata
        flag = f"{named_fields.flag_prefix}text-field"
        raise NoTextError(
            f"{record.location}: most of its text is in {key!r}, not in 'text' (select fields with {flag})"
        )
    return text, metadata


def _read_named_fields(record: Record, names: tuple[str, ...], is_plain: bool) -> DocumentLayout | str:
    """Join the texts of the fields `names`. If there are several, a record may lack some."""
    branches: list[list[ChatMessage]] = [[]]
    extras: list[str] = []
    has_text = False
    for name in names:
        text_field = get_field(name)
        value = text_field.get(record.fields)
        if is_plain and type(value) is str and len(names) == 1:
            return value
        if value is None and len(names) > 1:
            continue
        has_text = True
        if parsed := None if is_plain and type(value) is str else _parse_named_conversation(record, name):
            for branch in parsed.branches:  # Start a new branch if the current one already has a reply.
                if branch[0].role != ASSISTANT and any(message.role == ASSISTANT for message in branches[-1]):
                    branches.append([])
                branches[-1] += branch
            extras += parsed.extras
            continue
        # A projection such as `paragraphs[].text` returns a list, with None for missing values.
        is_projection = isinstance(value, list) and not text_field.is_column_name and extract_text(value) is None
        texts = [extract_text(item) for item in value if item is not None] if is_projection else [extract_text(value)]
        if None in texts:
            raise NoTextError(describe_missing_text(record, text_field, value))
        branches[-1] += [ChatMessage(NO_ROLE, text) for text in texts]
    if not has_text:
        raise NoTextError(describe_missing_text(record, get_field(names[0]), None))
    if len(branches) == 1 and all(message.role == NO_ROLE for message in branches[0]):
        return join_messages(branches[0])
    return build_document_layout(ParsedRecord(branches, extras, {}))


def _parse_named_conversation(record: Record, name: str) -> ParsedRecord | None:
    """Return the conversations in the field `name`, or None if it holds none."""
    text_field = get_field(name)
    value = text_field.get(record.fields)
    if messages := parse_conversation(value, normalize_key(name) in _CONVERSATION_KEYS):
        return ParsedRecord([messages], [], {})
    if role := get_role(value):
        return ParsedRecord([parse_message(value, role)], [], {})
    column, is_projection, _ = name.partition("[")
    items = record.fields.get(column) if is_projection and isinstance(value, list) and value else None
    if isinstance(items, list) and all(roles := list(map(get_role, items))):
        # A projection such as `contents[].parts[].text` is evaluated for each message, which keeps its role.
        texts = [_get_text(text_field.get({column: [item]})) for item in items]
        if BLANK_LINE.join(filter(None, texts)) == BLANK_LINE.join(filter(None, map(extract_text, value))):
            return ParsedRecord(
                [[ChatMessage(str(role), text) for role, text in zip(roles, texts, strict=True)]], [], {}
            )
    return parse_record({"": value}) if isinstance(value, str | dict) else None


def get_label(record: Record, names: Sequence[str]) -> Any:
    """Return the value of a named id or source. Several are joined with "/", and a missing one is skipped."""
    values = [value for name in names if (value := get_field(name).get(record.fields)) is not None]
    return values[0] if len(values) == 1 else "/".join(map(str, values))
