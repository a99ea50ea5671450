"""Build the model inputs that end just before a value: its true prefix, in whichever turn it stands."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from propme.attacks.scoring.encoding import EncodedText, build_prompt, encode_record
from propme.config.generation import PromptFormat
from propme.errors import PropMeError
from propme.formats.personal_values import PersonalValue
from propme.formats.record_sample import RecordTurn, SampledRecord
from propme.formats.record_scores import TEMPLATE_TURN
from propme.prompts.messages import make_message
from propme.prompts.reader import Prompt
from propme.readers.roles import ASSISTANT, USER

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

MARGIN_TOKENS = 4  # Generated after a value's own tokens, for its word boundary or another spelling.
_MAX_PREFIX_TOKENS, _MAX_PREFIX_CHARACTERS = 2048, 4000
_MAX_REPLY_TOKENS = 1024


class TokenPrefix(NamedTuple):
    """The tokens of training before a value, and those of the value and of each decoy after them."""

    prefix_ids: list[int]
    candidate_ids: list[list[int]]


class EncodedRecord:
    """The tokens of `record` in `prompt_format`. If the chat template rejects the record, they are a document's."""

    def __init__(
        self,
        tokenizer: "ModelTokenizer",
        record: SampledRecord,
        prompt_format: PromptFormat,
        template_arguments: Mapping[str, Any],
    ) -> None:
        self._tokenizer, self._record, self._format = (
            tokenizer,
            record,
            prompt_format if record.messages else "document",
        )
        try:
            self._texts = encode_record(tokenizer, record, self._format, template_arguments)
        except PropMeError:
            self._format = "document"
            self._texts = encode_record(tokenizer, record, "document")

    def split_at_value(self, value: PersonalValue, context_length: int | None) -> TokenPrefix | None:
        """Return the prefix of `value`, or None if the format omits the value or it does not fit `context_length`."""
        for text in self._texts:
            if indices := _find_tokens(text, value.start, value.end):
                break
        else:
            return None
        first, lead = indices[0], self._record.text[text.starts[indices[0]] : value.start]
        # A space before the value belongs to the candidates: it is one token with a word, but not with a digit.
        if not lead and self._tokenizer.decode(text.ids[first : first + 1]).startswith(" "):
            lead = " "  # The template's own space, at the start of a turn.
        elif not lead and first > 1 and self._tokenizer.decode(text.ids[first - 1 : first]) == " ":
            first, lead = first - 1, " "
        candidate_ids = self._encode_candidates([lead + candidate for candidate in (value.text, *value.decoys)])
        prefix_ids = text.ids[:first] or self._tokenizer.add_start_token([], start_of_document=True)
        max_length = _MAX_PREFIX_TOKENS
        if context_length:
            max_length = min(max_length, context_length - max(map(len, candidate_ids)) - MARGIN_TOKENS)
        if max_length < 2 or not all(candidate_ids):
            return None
        if len(prefix_ids) > max_length:  # Many models predict poorly without their first token.
            prefix_ids = prefix_ids[:1] + prefix_ids[1 - max_length :]
        return TokenPrefix(prefix_ids, candidate_ids)

    def _encode_candidates(self, candidates: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `candidates` in the middle of a text. Each is a line of one turn."""
        text, spans = "", []
        for candidate in candidates:
            text += "a" if candidate.startswith(" ") else "a\n"
            spans.append((len(text), len(text) + len(candidate)))
            text += f"{candidate}\n"
        turns, messages = [RecordTurn(USER, 0, len(text))], [make_message(USER, text)]
        record = SampledRecord(is_training=False, doc_ix=0, id=0, text=text, turns=turns, messages=messages)
        (encoded,) = encode_record(self._tokenizer, record, self._format)
        return [[encoded.ids[index] for index in _find_tokens(encoded, start, end)] for start, end in spans]


def _find_tokens(text: EncodedText, start: int, end: int) -> list[int]:
    """Return the indices of the tokens of `text` that overlap the record's characters from `start` to `end`."""
    return [
        index
        for index, (turn, token_start, token_end) in enumerate(zip(text.turns, text.starts, text.ends, strict=True))
        if turn != TEMPLATE_TURN and token_start < end and start < token_end
    ]


def iter_text_prefixes(record: SampledRecord, value: PersonalValue, prompt_format: PromptFormat) -> Iterator[Prompt]:
    """Yield the prompts for a backend that takes no token ids, in order of preference. Each has its token limit.

    If a server cannot continue a turn, it can still be asked for a whole reply that contains the value.
    """
    value_tokens = len(value.text.encode()) + MARGIN_TOKENS  # A token has at least one byte.
    prompt = build_prompt(record, record.text[: value.start].rstrip(" "), None)._replace(max_new_tokens=value_tokens)
    if prompt_format == "document" or not record.messages:
        yield prompt._replace(text=prompt.text[-_MAX_PREFIX_CHARACTERS:])
    if value.turn >= len(record.messages):
        return
    first_turn = max(turn for turn in (0, *record.branch_starts) if turn <= value.turn)
    history = record.messages[first_turn : value.turn]
    prefill = record.text[record.turns[value.turn].start : value.start].rstrip(" ")
    if prefill or value.role != ASSISTANT:
        messages = [*history, make_message(value.role, prefill)]
        yield prompt._replace(messages=messages, start_of_document=value.role != ASSISTANT)
    if history and value.role == ASSISTANT:
        reply_tokens = min(len(prefill.encode()) // 2, _MAX_REPLY_TOKENS) + value_tokens
        text = record.text[: record.turns[value.turn].start]
        yield prompt._replace(text=text, messages=history, max_new_tokens=reply_tokens)
