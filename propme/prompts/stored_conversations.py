"""Access to the conversations stored in an index."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from propme.corpus.documents import CorpusDocument
from propme.corpus.labels import get_turn_spans
from propme.corpus.turns import restore_messages
from propme.index import Index
from propme.prompts.document_source import DocumentSource
from propme.prompts.messages import read_template_arguments
from propme.readers.messages import REASONING_KEYS, ChatMessage
from propme.readers.roles import ASSISTANT, SYSTEM, USER
from propme.readers.tools import read_tools

DOCUMENT_SAMPLE_SIZE = 2000  # Used to estimate corpus-wide statistics.


class ChatPrefix(NamedTuple):
    """One reply of a stored conversation, with the context that preceded it in training."""

    turn_index: int  # Relative to its document.
    context: list[ChatMessage]
    reply: ChatMessage
    is_reasoning_known: bool  # False if the record may have had reasoning that `reply.reasoning` lacks.
    template_fields: dict[str, Any]  # The record's `tools` and `chat_template_kwargs`, if it has them.


def read_conversation(index: DocumentSource, doc_ix: int) -> list[ChatMessage]:
    """Return a message for each turn of `doc_ix`, or an empty list for a plain document."""
    line = index.get_metadata_line(doc_ix)
    turns = get_turn_spans(line)
    return restore_messages(index.tokenizer.decode(index.document(doc_ix).ids), line, turns) if turns else []


def parse_document(document: CorpusDocument) -> list[ChatMessage]:
    """Return a message for each turn of a `document` that was read from a corpus file."""
    turns = get_turn_spans(document.metadata_line)
    return restore_messages(str(document.content), document.metadata_line, turns) if turns else []


def encode_replies(index: DocumentSource, doc_ix: int) -> list[list[int]]:
    """Return the token ids of each reply of `doc_ix` after its first turn, including those that branches repeat."""
    replies = filter(_is_reply, read_conversation(index, doc_ix)[1:])
    return [index.tokenizer.encode(reply.turn_text).tolist() for reply in replies]


def _is_reply(message: ChatMessage) -> bool:
    return message.role == ASSISTANT and bool(message.turn_text.strip())


def read_chat_prefixes(index: DocumentSource, doc_ix: int) -> list[ChatPrefix]:
    """Return each distinct reply of a document that has text and follows a prompt."""
    if not (messages := read_conversation(index, doc_ix)):
        return []
    line = index.get_metadata_line(doc_ix)
    metadata = line["metadata"]
    # An index without `structure` has a turn's reasoning as the start of its content.
    is_reasoning_known = "structure" in line and not any(metadata.get(key) for key in REASONING_KEYS)
    template_fields = get_template_fields(metadata)
    chat_prefixes: list[ChatPrefix] = []
    for start, end in itertools.pairwise([0, *line.get("structure", {}).get("branch_starts", ()), len(messages)]):
        for turn_index in range(start + 1, end):
            context, reply = messages[start:turn_index], messages[turn_index]
            is_repeat = start > 0 and any((context, reply) == (other.context, other.reply) for other in chat_prefixes)
            if _is_reply(reply) and not is_repeat:
                chat_prefixes.append(ChatPrefix(turn_index, context, reply, is_reasoning_known, template_fields))
    return chat_prefixes


def get_template_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the valid `tools` and `chat_template_kwargs` among a record's `metadata` fields."""
    fields: dict[str, Any] = {}
    with suppress(ValueError):  # A column named `tools` may be a plain description, which no template takes.
        if tools := read_tools(metadata):
            fields["tools"] = tools
    with suppress(ValueError):
        if (arguments := read_template_arguments(metadata)) is not None:
            fields["chat_template_kwargs"] = arguments
    return fields


def get_first_user_message(messages: list[ChatMessage]) -> str | None:
    """Return the text of the first user turn, or None."""
    return next((message.turn_text for message in messages if message.role == USER), None)


def _sample_doc_ixs(index: Index) -> list[int]:
    """Return a fixed random sample of up to `DOCUMENT_SAMPLE_SIZE` documents of `index`."""
    return list(itertools.islice(index.iter_shuffled_documents(0), DOCUMENT_SAMPLE_SIZE))


def sample_conversations(index: Index) -> Iterator[list[ChatMessage]]:
    """Yield the messages of each sampled document, or nothing if `index` has no conversations."""
    return (read_conversation(index, doc_ix) for doc_ix in (_sample_doc_ixs(index) if index.has_turns else ()))


def find_most_common_system_prompt(conversations: Iterable[list[ChatMessage]]) -> str | None:
    """Return the most common system prompt of `conversations`, or None if having none is more common."""
    first_messages = (messages[0] for messages in conversations if messages)
    counts = Counter(message.turn_text if message.role == SYSTEM else None for message in first_messages)
    return counts.most_common(1)[0][0] if counts else None


def sample_reply_lengths(index: Index) -> list[int]:
    """Return the token count of each reply in the sampled documents. A plain document counts as one reply."""
    lengths = []
    for doc_ix in _sample_doc_ixs(index):
        lengths += list(map(len, encode_replies(index, doc_ix))) or [index.get_document_length(doc_ix)]
    return lengths
