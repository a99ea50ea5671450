"""Tokenize a record as training did, and locate each token in the record's text."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq, Postfix

from propme.config.generation import PromptFormat
from propme.formats.record_sample import RecordTurn, SampledRecord
from propme.formats.record_scores import TEMPLATE_TURN
from propme.generation.prompt_formats import render_prompt
from propme.prompts.messages import Message
from propme.prompts.reader import Prompt
from propme.readers.diagnostics import Record

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

_END_MARKER = "\ufdd2{}\ufdd3"  # Noncharacters around a message's index. It marks the end of that message's content.
_END_MARKER_PATTERN = re.compile(_END_MARKER.format(r"(\d+)"))
_WORD_OR_SYMBOL = re.compile(r"\w+|\S")
_NO_OFFSET = -1


class EncodedText(NamedTuple):
    """The tokens of one conversation or document. The other fields are those of `ScoredRecord`."""

    ids: list[int]
    turns: list[int]
    starts: list[int]
    ends: list[int]

    def truncate(self, token_count: int) -> "EncodedText":
        """Return the first `token_count` tokens."""
        return EncodedText(*(values[:token_count] for values in self))


class _Block(NamedTuple):
    """A substring that a record's text and its rendered text share."""

    record_start: int
    rendered_start: int
    length: int


def encode_record(
    tokenizer: "ModelTokenizer",
    record: SampledRecord,
    prompt_format: PromptFormat,
    template_arguments: Mapping[str, Any] | None = None,
) -> list[EncodedText]:
    """Return the tokens of each conversation of `record` in `prompt_format`, or those of a plain document."""
    encoded_texts = []
    for first, last in itertools.pairwise([0, *record.branch_starts, record.content_turn_count]):
        if not (turns := record.turns[first:last]):
            continue
        prompt = build_prompt(record, record.text[turns[0].start : turns[-1].end], template_arguments)
        if prompt_format == "document" or not record.messages:
            rendered_text, ids, offsets = tokenizer.encode_training_text(prompt)
            blocks = [_Block(turn.start, turn.start - turns[0].start, turn.end - turn.start) for turn in turns]
        else:
            messages = record.messages[first:last]
            if prompt_format != "chat_template":  # Other formats have no syntax for reasoning or tool calls.
                messages = [{"role": turn.role, "content": record.text[turn.start : turn.end]} for turn in turns]
            alpaca_input = next((turn.alpaca_input for turn in reversed(turns) if turn.alpaca_input), None)
            prompt = prompt._replace(messages=messages, alpaca_input=alpaca_input)
            rendered_text, ids, offsets = tokenizer.encode_training_text(render_prompt(prompt, prompt_format))
            marked_text = tokenizer.render_training_text(render_prompt(_mark_content_ends(prompt), prompt_format))
            blocks = _align_turns(record.text, turns, messages, rendered_text, marked_text)
        encoded_texts.append(_locate_tokens(record.turns, ids, offsets, blocks, len(rendered_text)))
    return encoded_texts


def build_prompt(record: SampledRecord, text: str, template_arguments: Mapping[str, Any] | None) -> Prompt:
    """Return a prompt of `text` with the location and tools of `record`. `template_arguments` override its own."""
    location = Record(Path(record.file or "the index"), record.line or record.doc_ix, {"copies": record.copies})
    arguments = {**(record.template_arguments or {}), **(template_arguments or {})}
    return Prompt(record.doc_ix, text, "", False, location, tools=record.tools, template_arguments=arguments or None)


def get_covered_mask(text_length: int, starts: Sequence[int], ends: Sequence[int]) -> np.ndarray:
    """Return whether each character of a text is in one of the spans from `starts` to `ends`."""
    start_counts, end_counts = (np.bincount(np.asarray(x, int), minlength=text_length + 1) for x in (starts, ends))
    return np.cumsum(start_counts - end_counts)[:text_length] > 0


def _mark_content_ends(prompt: Prompt) -> Prompt:
    """Return `prompt` with _END_MARKER after each content, before any whitespace that a template may trim."""

    def add_marker(content: str, index: int) -> str:
        stripped = content.rstrip()
        return stripped + _END_MARKER.format(index) + content[len(stripped) :] if stripped else content

    messages, alpaca_input = [], prompt.alpaca_input
    for index, message in enumerate(prompt.messages or []):
        messages.append(message | {"content": add_marker(message["content"], index)})
        if prompt.alpaca_input and message["content"].endswith(prompt.alpaca_input):
            alpaca_input = add_marker(prompt.alpaca_input, index)
    return prompt._replace(messages=messages, alpaca_input=alpaca_input)


def _align_turns(
    text: str, turns: Sequence[RecordTurn], messages: Sequence[Message], rendered_text: str, marked_text: str
) -> list[_Block]:
    """Return the blocks of `turns` that are in `rendered_text`. Where two overlap, the later one is right.

    A search for a short content could find it in the template's own text, so each is located by its marker. The rest,
    such as reasoning and tool arguments, is aligned between those anchors, since a template may rewrite or omit it.
    """
    pieces = _END_MARKER_PATTERN.split(marked_text)  # Alternately text and a message's index.
    content_ends = {}
    if "".join(pieces[::2]) == rendered_text:  # Otherwise the markers have changed what the template does.
        content_ends = dict(zip(map(int, pieces[1::2]), itertools.accumulate(map(len, pieces[::2])), strict=False))
    anchors = []
    for index, (turn, message) in enumerate(zip(turns, messages, strict=True)):
        content = message["content"].strip()
        if index in content_ends and (start := text.rfind(content, turn.start, turn.end)) >= 0:
            rendered_end = content_ends[index]
            length = Postfix.similarity(content, rendered_text[max(rendered_end - len(content), 0) : rendered_end])
            anchors.append(_Block(start + len(content) - length, rendered_end - length, length))

    blocks = []
    first, last = _Block(turns[0].start, 0, 0), _Block(turns[-1].end, len(rendered_text), 0)
    for left, right in itertools.pairwise([first, *anchors, last]):
        record_start, rendered_start = left.record_start + left.length, left.rendered_start + left.length
        record_gap = text[record_start : right.record_start]
        for block in _iter_shared_blocks(record_gap, rendered_text[rendered_start : right.rendered_start]):
            blocks.append(
                _Block(record_start + block.record_start, rendered_start + block.rendered_start, block.length)
            )
    return blocks + anchors


def _iter_shared_blocks(text: str, rendered_text: str) -> Iterator[_Block]:
    """Yield `text` as one block if `rendered_text` has it, and otherwise a longest common subsequence of words."""
    if not (stripped := text.strip()):
        return
    if (start := rendered_text.rfind(stripped)) >= 0:
        yield _Block(text.index(stripped), start, len(stripped))
        return
    words, rendered_words = list(_WORD_OR_SYMBOL.finditer(text)), list(_WORD_OR_SYMBOL.finditer(rendered_text))
    opcodes = LCSseq.opcodes([word[0] for word in words], [word[0] for word in rendered_words])
    for match in opcodes.as_matching_blocks():
        pairs = list(
            zip(words[match.a : match.a + match.size], rendered_words[match.b : match.b + match.size], strict=True)
        )
        if any(word[0].isalnum() for word, _ in pairs):  # Symbols alone also match a template's syntax by chance.
            for word, rendered_word in pairs:
                # Include the whitespace before the word, so that consecutive tokens are adjacent in the record.
                space_length = _count_shared_whitespace(text, word.start(), rendered_text, rendered_word.start())
                yield _Block(
                    word.start() - space_length, rendered_word.start() - space_length, space_length + len(word[0])
                )


def _count_shared_whitespace(first: str, first_end: int, second: str, second_end: int) -> int:
    """Return the number of equal whitespace characters before `first_end` and `second_end`."""
    count = 0
    while count < min(first_end, second_end):
        character = first[first_end - count - 1]
        if not character.isspace() or character != second[second_end - count - 1]:
            break
        count += 1
    return count


def _locate_tokens(
    turns: Sequence[RecordTurn],
    ids: list[int],
    offsets: Sequence[tuple[int, int]],
    blocks: Sequence[_Block],
    rendered_length: int,
) -> EncodedText:
    """Convert the tokens' `offsets` in the rendered text to turns and to offsets in the record."""
    record_offsets = np.full(rendered_length, _NO_OFFSET)
    for record_start, rendered_start, length in blocks:
        record_offsets[rendered_start : rendered_start + length] = np.arange(record_start, record_start + length)
    (shared_positions,) = np.nonzero(record_offsets != _NO_OFFSET)
    shared_offsets = np.append(record_offsets[shared_positions], 0)  # The last item is read only for template tokens.
    first, after_last = np.searchsorted(shared_positions, np.array(offsets, int).reshape(-1, 2)).T
    starts, ends = shared_offsets[first], shared_offsets[after_last - 1] + 1

    # A token that spans two turns, as in a format with no separator, belongs to the second.
    turn_starts, turn_ends = np.array([(turn.start, turn.end) for turn in turns]).T
    turn_indices = np.searchsorted(turn_starts, ends - 1, side="right") - 1
    starts = np.clip(starts, turn_starts[turn_indices], ends - 1)
    is_content = (first < after_last) & (ends <= turn_ends[turn_indices])
    return EncodedText(
        ids,
        np.where(is_content, turn_indices, TEMPLATE_TURN).tolist(),
        np.where(is_content, starts, 0).tolist(),
        np.where(is_content, ends, 0).tolist(),
    )
