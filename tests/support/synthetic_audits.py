"""The files of an audit's run directory, written from planted values and findings without a model."""

from synthetic_runs import save_run

from propme.formats.attack_result import AttackResult, KindResult, LeakCount
from propme.formats.failing_records import FailingRecord, FailingRecordsFile, RecordFinding, RecordLocation
from propme.formats.memorized_spans import MemorizedSpan, MemorizedSpansFile
from propme.formats.personal_values import PersonalValue, PersonalValuesFile
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import Verdict
from propme.runtime.fs import write_json

CONTEXT_CHARS = 300


def save_personal_values(run, kinds_by_value, searched_doc_ixs, ner_model="ner"):
    position = {"record_index": 0, "turn": 0, "role": "user", "start": 0, "end": 0}
    values = [
        PersonalValue(text=text, kind=kind, is_training=True, is_private=False, **position)
        for text, kind in kinds_by_value.items()
    ]
    content = PersonalValuesFile(ner_model=ner_model, searched_doc_ixs=[*searched_doc_ixs], values=values)
    write_json(run.personal_values_path, content)


def save_memorized_spans(run, texts):
    position = {"record_index": 0, "doc_ix": 0, "turn": 0, "role": "user", "start": 0, "end": 0}
    spans = [MemorizedSpan(text=text, token_count=9, bits=30, beyond_chance=True, **position) for text in texts]
    result = AttackResult(name="memorized spans", status="failed", reason="")
    write_json(run.memorized_spans_path, MemorizedSpansFile(result=result, min_bits=10, training_spans=spans))


def make_finding(finding_type, kind, turn_text, text, **fields):
    """Return the finding of `text`, with its context in `turn_text`."""
    before, _, after = turn_text.partition(text)
    context = {"before": before[-CONTEXT_CHARS:], "after": after[:CONTEXT_CHARS]}
    return RecordFinding(type=finding_type, attack="", check="", kind=kind, text=text, **context, **fields)


def make_failing_record(doc_ix, findings, record_id=None, file="train.jsonl"):
    return FailingRecord(
        id=record_id or f"chat-{doc_ix}",
        doc_ix=doc_ix,
        locations=[RecordLocation(file, doc_ix + 1)],
        kinds=[*dict.fromkeys(finding.kind for finding in findings)],
        checks=[],
        findings=findings,
    )


def make_attack(name, status, kinds=(), **fields):
    """Return an attack on 200 records. Each of `kinds` is a name, the training leaks and the held-out leaks."""
    by_kind = [
        KindResult(kind, LeakCount(leak_count, 200), LeakCount(control_count, 150), leak_count > 10 * control_count)
        for kind, leak_count, control_count in kinds
    ]
    sizes = {} if status == "not run" else {"sample_size": 200, "control_size": 150}
    return AttackResult(name=name, status=status, by_kind=by_kind, **{"reason": f"Why {name}."} | sizes | fields)


def save_audit(directory, records, **verdict_fields):
    """Write a run with metrics, the failing `records` and a verdict, and return its `RunDirectory`."""
    run = RunDirectory(save_run(directory, {"generic": 2, "prefix": 30}))
    defaults = {"verdict": "fail", "reasons": ["It leaks."], "counts": {"records": 200}, "checks": []}
    write_json(run.verdict_path, Verdict(**defaults | verdict_fields))
    write_json(run.failing_records_path, FailingRecordsFile(records=records))
    return run
