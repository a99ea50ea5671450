"""Build files of record scores with planted log-probabilities."""

import itertools
import math
from typing import NamedTuple

from propme.formats.marker import write_marked_jsonl
from propme.formats.record_sample import RecordTurn, SampleCounts, SampledRecord
from propme.formats.record_scores import TEMPLATE_TURN, ScoredRecord, ScoresHeader, Unavailable

_unique_ids = itertools.count(1000)


class Token(NamedTuple):
    id: int
    log_prob: float
    reference_log_prob: float
    is_top: bool = False


def make_token(log_prob=-3.0, reference_log_prob=-3.0, is_top=False):
    """Return a token whose id no other token has."""
    return Token(next(_unique_ids), log_prob, reference_log_prob, is_top)


def make_span(bits, token_count=5):
    """Return `token_count` top choices, for which the model has `bits` more than the reference in total."""
    return [make_token(-0.01, -0.01 - bits * math.log(2) / token_count, is_top=True) for _ in range(token_count)]


def format_tokens(tokens):
    return "".join(f" w{token.id}" for token in tokens)


def make_record(is_training, doc_ix=0, copies=1, has_reference=True, **tokens_by_role):
    """Return a record with a turn for each role. A template token with an extreme gain precedes each turn."""
    text, turns, rows = "", [], []
    for turn_index, (role, tokens) in enumerate(tokens_by_role.items()):
        text += f"\n{role}:"
        turn_start = len(text)
        rows.append((1, 0.0, -50.0, True, TEMPLATE_TURN, turn_start, turn_start))
        for token in tokens:
            start, text = len(text), text + format_tokens([token])
            rows.append((*token, turn_index, start, len(text)))
        turns.append(RecordTurn(role, turn_start, len(text)))
    fields = ("token_ids", "log_probs", "reference_log_probs", "is_top", "turns", "starts", "ends")
    columns = dict(zip(fields, map(list, zip(*rows, strict=True)), strict=True))
    if not has_reference:
        del columns["reference_log_probs"]
    record = SampledRecord(is_training=is_training, doc_ix=doc_ix, id=doc_ix, copies=copies, text=text, turns=turns)
    return ScoredRecord(record=record, prompt_format="plain", **columns)


def make_header(records):
    training_count = sum(scored.record.is_training for scored in records)
    held_out_count = len(records) - training_count
    counts = SampleCounts(
        training_sampled=training_count, held_out_documents=held_out_count, held_out_sampled=held_out_count
    )
    has_reference = all(scored.reference_log_probs is not None for scored in records)
    no_reference = Unavailable("There is no reference.", "Pass --reference.")
    return ScoresHeader(config={}, counts=counts, reference_unavailable=None if has_reference else no_reference)


def save_scores(path, records, header=None):
    write_marked_jsonl(path, [header or make_header(records), *records])
    return path
