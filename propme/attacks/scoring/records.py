"""Score the tokens of records under the audited model."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propme.attacks.scoring.encoding import EncodedText, encode_record, get_covered_mask
from propme.config.generation import PromptFormat
from propme.errors import PropMeError
from propme.formats.record_sample import SampledRecord
from propme.formats.record_scores import TEMPLATE_TURN, ScoredRecord
from propme.generation.backend import Backend, TokenScores, TokenSequence
from propme.generation.token_scoring import concatenate_scores, score_sequences
from propme.readers.roles import ASSISTANT

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

_LOG_PROB_DECIMALS = 6


class ModelScores(NamedTuple):
    """A scored record, with the model's inputs. The first token of each sequence has no score."""

    scored: ScoredRecord
    sequences: list[list[int]]


class RecordScorer(NamedTuple):
    """The model and the settings with which records are scored."""

    backend: Backend
    prompt_formats: Sequence[PromptFormat]
    template_arguments: Mapping[str, Any]
    max_record_tokens: int

    def score_records(self, records: Sequence[SampledRecord]) -> list[ModelScores]:
        """Return the scores of each of `records` in the one of `prompt_formats` that fits its replies best.

        Held-out records have the same choice as training records. Otherwise the choice would tell the sets apart.
        """
        candidates = [self._score_in_format(records, prompt_format) for prompt_format in self.prompt_formats]
        return [max(scores, key=_compute_reply_fit) for scores in zip(*candidates, strict=True)]

    def _score_in_format(self, records: Sequence[SampledRecord], prompt_format: PromptFormat) -> list[ModelScores]:
        assert self.backend.tokenizer
        encodings = [self._encode_record(self.backend.tokenizer, record, prompt_format) for record in records]
        limited_texts = [_limit_tokens(texts, self.max_record_tokens) for _, texts in encodings]
        sequences = [[text.ids for text in texts] for texts in limited_texts]
        results = []
        for index, scores in enumerate(score_groups(self.backend, sequences)):
            (used_format, all_texts), tokens = encodings[index], join_scored_tokens(limited_texts[index])
            scored = ScoredRecord(
                record=records[index],
                prompt_format=used_format,
                token_ids=tokens.ids,
                turns=tokens.turns,
                starts=tokens.starts,
                ends=tokens.ends,
                log_probs=round_log_probs(scores.log_probs),
                is_top=scores.is_top.tolist(),
                unscored_tokens=sum(len(text.ids) for text in all_texts) - sum(map(len, sequences[index])),
                unscored_characters=_count_unscored_characters(records[index], tokens),
            )
            results.append(ModelScores(scored, sequences[index]))
        return results

    def _encode_record(
        self, tokenizer: "ModelTokenizer", record: SampledRecord, prompt_format: PromptFormat
    ) -> tuple[PromptFormat, list[EncodedText]]:
        """Return the format and the tokens of `record`. A template was not used on a conversation that it rejects."""
        if record.messages:
            try:
                return prompt_format, encode_record(tokenizer, record, prompt_format, self.template_arguments)
            except PropMeError:
                if not tokenizer.template_text:
                    raise
        return "document", encode_record(tokenizer, record, "document")


def score_groups(backend: Backend, groups: Sequence[list[list[int]]]) -> list[TokenScores]:
    """Return the concatenated scores of each group of token sequences."""
    scores = iter(score_sequences(backend, [TokenSequence(ids) for group in groups for ids in group]))
    return [concatenate_scores(list(itertools.islice(scores, len(group)))) for group in groups]


def join_scored_tokens(texts: Sequence[EncodedText]) -> EncodedText:
    """Concatenate `texts`, without the first token of each."""
    joined = EncodedText([], [], [], [])
    for text in texts:
        for joined_values, values in zip(joined, text, strict=True):
            joined_values += values[1:]
    return joined


def round_log_probs(log_probs: np.ndarray) -> list[float]:
    """Return `log_probs` with few enough digits to keep the file small."""
    rounded: list[float] = log_probs.round(_LOG_PROB_DECIMALS).tolist()
    return rounded


def _limit_tokens(texts: Sequence[EncodedText], max_tokens: int) -> list[EncodedText]:
    preceding_counts = itertools.accumulate((len(text.ids) for text in texts), initial=0)
    return [text.truncate(max(max_tokens - count, 0)) for text, count in zip(texts, preceding_counts, strict=False)]


def _count_unscored_characters(record: SampledRecord, tokens: EncodedText) -> int:
    text = record.text[: record.turns[record.content_turn_count - 1].end]
    is_unscored = ~get_covered_mask(len(record.text), tokens.starts, tokens.ends)
    return sum(not character.isspace() for character in itertools.compress(text, is_unscored.tolist()))


def _compute_reply_fit(scores: ModelScores) -> float:
    """Return the mean log-probability of the replies' tokens, which every format has, or -inf if there are none."""
    scored = scores.scored
    is_reply = (turn != TEMPLATE_TURN and scored.record.turns[turn].role == ASSISTANT for turn in scored.turns)
    return statistics.fmean(list(itertools.compress(scored.log_probs, is_reply)) or [-math.inf])
