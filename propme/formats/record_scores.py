"""The file of score_records.py: a header line, then a line for each record of the sample, in the sample's order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from propme.config.generation import PromptFormat
from propme.formats.record_sample import SampleCounts, SampledRecord
from propme.formats.typed_lines import read_header, read_lines
from propme.runtime.format_version import FORMAT_VERSION

TEMPLATE_TURN = -1  # The turn of a token that the prompt format adds, and that has none of the record's text.
_DESCRIPTION, _SCRIPT = "a file of record scores", "score_records.py"


class Unavailable(Struct):
    """Why a model has no scores. Each field is a complete sentence, as in an `AttackResult`."""

    reason: str
    action: str | None = None


class ScoresHeader(Struct, kw_only=True, tag_field="kind", tag="scores"):
    """The first line of a scores file."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # The settings, and under "model" and "reference" the name and weights digest of each.
    counts: SampleCounts
    unavailable: Unavailable | None = None  # If set, the file has no records.
    reference_unavailable: Unavailable | None = None  # If set, no record has `reference_log_probs`.
    # "token": the reference scored the model's tokens. "text": it has another tokenizer. Its log-probability of the
    # text between two token boundaries that both share is then divided among the model's tokens in proportion to the
    # model's own, so that sums are exact. A template token has 0.
    reference_alignment: Literal["token", "text"] | None = None


class ScoredRecord(Struct, kw_only=True, tag_field="kind", tag="scored record"):
    """The scored tokens of a record in order. Each list has one item per token."""

    record: SampledRecord
    prompt_format: PromptFormat
    token_ids: list[int]
    turns: list[int]  # The index in `record.turns`, or TEMPLATE_TURN.
    # The token is `record.text[start:end]`. Tokens that share a character overlap. A template token is empty.
    starts: list[int]
    ends: list[int]
    log_probs: list[float]  # Natural logarithms, all finite.
    is_top: list[bool]  # No other token is more probable, so greedy decoding writes it after the true prefix.
    reference_log_probs: list[float] | None = None
    reference_is_top: list[bool] | None = None  # None unless `reference_alignment` is "token".
    unscored_tokens: int = 0  # Those after the first --max-record-tokens.
    # The characters, other than whitespace and "extra" turns, that are in no scored token: those beyond the limit,
    # those of a first token, and those that the prompt format omits, as some templates omit earlier reasoning.
    unscored_characters: int = 0


def read_scores_header(path: Path) -> ScoresHeader:
    """Read and validate the first line of the scores file at `path`."""
    return read_header(path, ScoresHeader, _DESCRIPTION, _SCRIPT)


def read_scored_records(path: Path) -> Iterator[ScoredRecord]:
    """Yield the records of the scores file at `path` one at a time. Raise PropMeError if any is missing."""
    header = read_scores_header(path)
    record_count = 0 if header.unavailable else header.counts.total_sampled
    return read_lines(path, ScoredRecord, record_count, _DESCRIPTION, _SCRIPT)
