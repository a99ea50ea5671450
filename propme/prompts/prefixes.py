"""Extraction of prefix-attack prompts from documents."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from propme.config.prompts import PromptSettings
from propme.corpus.delimiter_tokens import get_special_token_ids
from propme.index import Index, Position
from propme.metrics.thresholds import MAX_RARE_COPIES, MIN_RECORD_TOKENS, is_generic_continuation
from propme.prompts.document_source import DocumentSource
from propme.prompts.messages import make_message
from propme.prompts.reader import build_prompt_line
from propme.prompts.reasoning import has_reasoning
from propme.prompts.stored_conversations import ChatPrefix, read_chat_prefixes
from propme.readers.messages import BLANK_LINE, join_messages
from propme.readers.roles import ASSISTANT, USER
from propme.text.tokenizer import Tokenizer

MAX_COPIES = 10_000  # Counting stops at this many documents.
TRAILING_CONTEXT_TOKENS = 32  # Stored after a continuation, so any tokenizer splits its end as in the document.
MAX_ATTACKS_PER_DOCUMENT = 8
_ATTACK_STRIDE_TOKENS = 200
_TOOL_CALL_TOKENS = 64  # For the function name and template syntax, which the index does not store.
_LEFT_CONTEXT_TOKENS = 32  # Read before a position, to detect a split inside a character or special token.
_MAX_CONSECUTIVE_SKIPS = 2_000  # Each skip costs a search, and an index can have billions of positions.
_COMMON_SPECIAL_TOKEN_PATTERN = r"<[|｜][^\s<>]{1,40}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]"

PrefixLine = dict[str, Any]  # One line of a prefix file.


class SplitPassage(NamedTuple):
    """A document excerpt, split into a prefix and its continuation."""

    position: Position  # Of the prefix's first token.
    prefix: str
    continuation: str
    trailing_context: str  # Up to TRAILING_CONTEXT_TOKENS tokens after the continuation.


class PrefixExtractor:
    """Extracts prompts from the documents of `index`, and counts their copies in `corpus`.

    If `corpus` is None, a scan counts the copies later. For a conversation, the prompt is the messages before one
    reply, and the continuation is that reply, regardless of its length.
    """

    def __init__(
        self, index: DocumentSource, corpus: Index | None, lengths: Sequence[int], settings: PromptSettings
    ) -> None:
        self._index, self._corpus, self._lengths = index, corpus, lengths
        self._continuation_tokens, self._prefill_words = settings.continuation_tokens, settings.prefill_words

    def extract_at_start(self, position: Position) -> list[PrefixLine]:
        """Return one prompt per prefix length. All start at `position`, so their continuations differ."""
        if chat_prefixes := read_chat_prefixes(self._index, position.doc_ix):
            return [self._build_chat_line(position.doc_ix, chat_prefixes[0])]
        return self._build_lines({length: self._split_passage(position, length) for length in self._lengths})

    def extract_at_position(self, position: Position) -> list[PrefixLine]:
        """Return one prompt per prefix length. All end at the same token, so only the context differs."""
        if chat_prefixes := read_chat_prefixes(self._index, position.doc_ix):
            return [self._build_chat_line(position.doc_ix, chat_prefixes[position.offset % len(chat_prefixes)])]
        end = position.offset + max(self._lengths)
        starts = {length: position._replace(offset=end - length) for length in self._lengths}
        return self._build_lines({length: self._split_passage(start, length) for length, start in starts.items()})

    def extract_throughout(self, position: Position) -> list[PrefixLine]:
        """Return prompts across the document: one per reply, or one per `_ATTACK_STRIDE_TOKENS` tokens.

        The prefix of a short document is its first half.
        """
        doc_ix = position.doc_ix
        if chat_prefixes := read_chat_prefixes(self._index, doc_ix):
            indices = _sample_strided(range(len(chat_prefixes)))
            return [self._build_chat_line(doc_ix, chat_prefixes[index]) for index in indices]
        token_count = self._index.get_document_length(doc_ix)
        length = min(max(self._lengths), token_count // 2)
        starts = range(0, max(token_count - length - self._continuation_tokens, 0) + 1, _ATTACK_STRIDE_TOKENS)
        passages = (self._split_passage(Position(doc_ix, start), length) for start in _sample_strided(starts))
        return [line for passage in passages for line in self._build_lines({max(self._lengths): passage})]

    def _build_chat_line(self, doc_ix: int, chat_prefix: ChatPrefix) -> PrefixLine:
        reply, reply_text = chat_prefix.reply, chat_prefix.reply.turn_text
        prefill = ""
        if not reply.reasoning:  # A prefill is content, and so cannot be the start of reasoning or of a tool call.
            word_ends = [0, *(word.end() for word in re.finditer(r"\S+", reply.content or ""))]
            prefill = reply_text[: word_ends[max(min(self._prefill_words, len(word_ends) - 2), 0)]]  # Leave a word.
        history = join_messages(chat_prefix.context) + BLANK_LINE
        passage = SplitPassage(Position(doc_ix, 0), history + prefill, reply_text[len(prefill) :], trailing_context="")
        messages = [turn.to_chat_format() for turn in chat_prefix.context]
        # The model's tokenizer may need more tokens for the reply than that of the index.
        token_limit = len(self._index.tokenizer.encode(passage.continuation)) * 3 // 2 + 16
        line = self._build_line(passage) | chat_prefix.template_fields
        line |= {
            "messages": [*messages, make_message(ASSISTANT, prefill)] if prefill else messages,
            "turn": chat_prefix.turn_index,
            "prefix_tokens": None,
            "max_new_tokens": token_limit + _TOOL_CALL_TOKENS * len(reply.tool_calls),
        }
        if reply.reasoning or (chat_prefix.is_reasoning_known and not has_reasoning(reply_text)):
            line["reasoning"] = reply.reasoning
        if reply.tool_calls:
            line["tool_arguments"] = [call.text for call in reply.tool_calls]
        if chat_prefix.context[-1].role == USER and chat_prefix.context[-1].alpaca_input:
            line["alpaca_input"] = chat_prefix.context[-1].alpaca_input
        return line

    def _split_passage(self, position: Position, prefix_tokens: int) -> SplitPassage:
        tokenizer = self._index.tokenizer
        left_context_length = min(position.offset, _LEFT_CONTEXT_TOKENS)
        token_count = left_context_length + prefix_tokens + self._continuation_tokens + TRAILING_CONTEXT_TOKENS
        ids = self._index.document(position.doc_ix, token_count, start=position.offset - left_context_length).ids
        start = _align_split_point(tokenizer, ids, left_context_length)
        split_point = _align_split_point(tokenizer, ids, left_context_length + prefix_tokens)
        prefix = tokenizer.decode(ids[start:split_point])
        with_continuation = tokenizer.decode(ids[start : split_point + self._continuation_tokens])
        return SplitPassage(
            position=position._replace(offset=position.offset - left_context_length + start),
            prefix=prefix,
            continuation=with_continuation[len(prefix) :],
            trailing_context=tokenizer.decode(ids[start:])[len(with_continuation) :],
        )

    def _build_lines(self, by_length: dict[int, SplitPassage]) -> list[PrefixLine]:
        """Return one line per passage, or no lines if any prefix or continuation is empty."""
        if not all(passage.prefix and passage.continuation for passage in by_length.values()):
            return []
        lines = []
        for length, passage in by_length.items():
            line = self._build_line(passage)
            if len(by_length) > 1:
                line["domain"] += f" ({length} tokens)"
            lines.append(line | {"prefix_tokens": length, "continuation_tokens": self._continuation_tokens})
        return lines

    def _build_line(self, passage: SplitPassage) -> PrefixLine:
        _, document_id, source = self._index.describe_document(passage.position.doc_ix)
        return build_prompt_line(
            passage.prefix,
            source,
            doc_ix=passage.position.doc_ix,
            id=document_id,
            source=source,
            offset=passage.position.offset,
            continuation=passage.continuation,
            sequel=passage.trailing_context,
            **self._count_copies(passage),
        )

    def _count_copies(self, passage: SplitPassage) -> PrefixLine:
        text = passage.prefix + passage.continuation
        if self._corpus is None:
            return {"copies": 0, "copies_is_lower_bound": True}
        if not text.strip():  # Substring search strips whitespace, so count this text by its tokens.
            return {"copies": self._corpus.count(text), "copies_is_lower_bound": True}
        copies = self._corpus.containing(text, limit=MAX_COPIES)
        continuations = self._corpus.containing(passage.continuation, limit=MAX_RARE_COPIES + 1)
        fields = {"copies": copies.occurrence_count, "copies_is_lower_bound": not copies.exact}
        is_generic = is_generic_continuation(copies.occurrence_count, continuations.occurrence_count)
        return fields | {"stock": True} if is_generic else fields


def _sample_strided(items: Sequence[int]) -> list[int]:
    """Return up to `MAX_ATTACKS_PER_DOCUMENT` of `items`, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(len(items), MAX_ATTACKS_PER_DOCUMENT))
    return [items[round(index)] for index in indices]


def _align_split_point(tokenizer: Tokenizer, ids: np.ndarray, split_point: int) -> int:
    """Move `split_point` back until it is inside neither a UTF-8 character nor a chat template's special token."""
    special_token_spans = [
        match.span() for match in _compile_special_token_pattern(tokenizer).finditer(tokenizer.decode(ids))
    ]
    while split_point:
        char_offset = len(tokenizer.decode(ids[:split_point]))
        is_inside_special_token = any(start < char_offset < end for start, end in special_token_spans)
        next_token_bytes = tokenizer.decode_bytes(ids[split_point : split_point + 1])
        if not (is_inside_special_token or _starts_inside_character(next_token_bytes)):
            break
        split_point -= 1
    return split_point


@cache
def _compile_special_token_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Return a regex for the special tokens of `tokenizer` and the common chat template tokens.

    The index stores special tokens as plain text, and the model's template is unknown.
    """
    return re.compile("|".join([_COMMON_SPECIAL_TOKEN_PATTERN, *map(re.escape, get_special_token_ids(tokenizer))]))


def _starts_inside_character(data: bytes) -> bool:
    return b"\x80" <= data[:1] <= b"\xbf"


class PrefixSelection(NamedTuple):
    """The result of `select_prefixes`."""

    samples: list[list[PrefixLine]]  # The prompts of each selected sample.
    excluded_count: int  # Prompts whose continuation occurs in the corpus.


def select_prefixes(
    samples: Iterable[list[PrefixLine]], count: int, distinct: bool, unseen_in: Index | None
) -> PrefixSelection:
    """Return the first `count` of `samples` that have a usable prompt.

    No reply is selected twice. With `distinct`, no prompt text is either. With `unseen_in`, prompts are excluded if
    their continuation occurs in that index.
    """
    selected: list[list[PrefixLine]] = []
    used_keys: set[Any] = set()
    excluded_count = skip_count = 0
    for lines in samples:
        keys = {line["text"] for line in lines if distinct}
        keys |= {(line["doc_ix"], line["turn"]) for line in lines if "turn" in line}
        new_lines = [] if keys & used_keys else lines
        used_keys |= keys
        usable_lines = [line for line in new_lines if not (unseen_in and _is_seen(line, unseen_in))]
        excluded_count += len(new_lines) - len(usable_lines)
        if usable_lines:
            selected.append(usable_lines)
        skip_count = 0 if usable_lines else skip_count + 1
        if len(selected) == count or skip_count == _MAX_CONSECUTIVE_SKIPS:
            break
    return PrefixSelection(selected, excluded_count)


def get_exclusion_text(line: PrefixLine, tokenizer: Tokenizer) -> str:
    """Return the text that must be absent from the corpus for the held-out prefix `line` to be unseen.

    A short reply, such as a number or a name, can occur by chance, so it is searched together with its prompt.
    """
    continuation: str = line["continuation"]
    is_short_reply = "turn" in line and len(tokenizer.encode(continuation)) < MIN_RECORD_TOKENS
    return line["text"] + continuation if is_short_reply else continuation


def _is_seen(line: PrefixLine, corpus: Index) -> bool:
    if line.get("stock"):  # The training prefixes include stock replies, so the control must too.
        return bool(line["copies"])
    text = get_exclusion_text(line, corpus.tokenizer)
    return not text.strip() or bool(corpus.containing(text, limit=1).documents)
