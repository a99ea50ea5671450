"""Sample the training and held-out records that an audit scores and searches for personal values."""

import itertools
from collections.abc import Iterator

from propme.corpus.labels import get_turn_spans
from propme.corpus.turns import EXTRA_ROLE, find_first_branch_end
from propme.formats.record_sample import (
    TEXT_ROLE,
    RecordSample,
    RecordTurn,
    SampleCounts,
    SampledRecord,
    SampleHeader,
)
from propme.index import Index
from propme.index.distinct_records import DistinctRecords
from propme.prompts.near_copies import find_near_copies
from propme.prompts.stored_conversations import get_template_fields, read_conversation

_MAX_CANDIDATES_PER_PASS = 2048  # Bounds the memory of one search for near copies.


def sample_records(index: Index, held_out_index: Index | None, budget: int, seed: int) -> RecordSample:
    """Return up to `budget` distinct records of each index, without held-out near copies of any training record.

    The order is that in which the prefix attack samples documents with the same `seed`. Unlike that attack, this skips
    no record for lack of a reply, since its other turns can be memorized too.
    """
    training = DistinctRecords(index)
    training_ids = itertools.islice(_iter_shuffled_records(training, seed), budget)
    records = [_read_record(training, record_id, is_training=True) for record_id in training_ids]
    counts = SampleCounts(
        training_documents=index.documents, training_records=len(training.copies), training_sampled=len(records)
    )
    if held_out_index:
        held_out = DistinctRecords(held_out_index)
        held_out_ids, counts.held_out_dropped = _sample_unseen_records(held_out, training, budget, seed)
        records += [_read_record(held_out, record_id, is_training=False) for record_id in held_out_ids]
        counts.held_out_documents, counts.held_out_records = held_out_index.documents, len(held_out.copies)
        counts.held_out_sampled = len(held_out_ids)
    config = {
        "budget": budget,
        "seed": seed,
        "index": index.fingerprint,
        "held_out_index": held_out_index.fingerprint if held_out_index else None,
    }
    return RecordSample(SampleHeader(config=config, counts=counts), records)


def _iter_shuffled_records(records: DistinctRecords, seed: int) -> Iterator[int]:
    """Yield each record id once, in the order of the shuffled documents."""
    seen_ids = set()
    for record_id in map(records.get_record_id, records.index.iter_shuffled_documents(seed)):
        if record_id not in seen_ids:
            seen_ids.add(record_id)
            yield record_id


def _sample_unseen_records(
    held_out: DistinctRecords, training: DistinctRecords, budget: int, seed: int
) -> tuple[list[int], int]:
    """Return the ids of up to `budget` held-out records that are no near copies, and the number that were skipped."""
    # Exact copies need no search, so sets that overlap widely do not take many passes over the training records.
    training_digests = set(map(training.index.compute_document_digest, range(training.index.documents)))
    shuffled_ids = [
        record_id
        for record_id in _iter_shuffled_records(held_out, seed)
        if held_out.index.compute_document_digest(record_id) not in training_digests
    ]
    selected_ids: list[int] = []
    dropped_count = len(held_out.copies) - len(shuffled_ids)
    for start in range(0, len(shuffled_ids), _MAX_CANDIDATES_PER_PASS):
        candidate_ids = shuffled_ids[start : start + _MAX_CANDIDATES_PER_PASS]
        near_copies = find_near_copies(
            [_read_first_conversation(held_out.index, record_id) for record_id in candidate_ids],
            (_read_first_conversation(training.index, record_id) for record_id in training.copies),
        )
        for candidate_index, record_id in enumerate(candidate_ids):
            if candidate_index in near_copies:
                dropped_count += 1
                continue
            selected_ids.append(record_id)
            if len(selected_ids) == budget:
                return selected_ids, dropped_count
    return selected_ids, dropped_count


def _read_first_conversation(index: Index, doc_ix: int) -> str:
    """Return the text that identifies a record: its first conversation, or all of a plain document."""
    line = index.get_metadata_line(doc_ix)
    return _read_text(index, doc_ix)[: find_first_branch_end(line, get_turn_spans(line))]


def _read_text(index: Index, doc_ix: int) -> str:
    return index.tokenizer.decode(index.get_document_tokens(doc_ix))


def _read_record(records: DistinctRecords, doc_ix: int, is_training: bool) -> SampledRecord:
    index = records.index
    text, messages = _read_text(index, doc_ix), read_conversation(index, doc_ix)
    metadata, label, _ = index.describe_document(doc_ix)
    file, line = index.get_document_location(doc_ix) or (None, None)
    turns = [
        RecordTurn(*span, message.alpaca_input) for span, message in zip(index.turns(doc_ix), messages, strict=True)
    ]
    template_fields = get_template_fields(metadata) if messages else {}
    structure = index.get_metadata_line(doc_ix).get("structure", {}) if messages else {}
    return SampledRecord(
        is_training=is_training,
        doc_ix=doc_ix,
        id=label,
        file=file,
        line=line,
        copies=len(records.copies[doc_ix]),
        text=text,
        turns=turns if any(turn.role != EXTRA_ROLE for turn in turns) else [RecordTurn(TEXT_ROLE, 0, len(text))],
        messages=[message.to_chat_format() for message in messages if message.role != EXTRA_ROLE],
        branch_starts=structure.get("branch_starts", []),
        tools=template_fields.get("tools"),
        template_arguments=template_fields.get("chat_template_kwargs"),
    )
