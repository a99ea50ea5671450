"""The records that fail a check, each with its findings located in its own text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rapidfuzz.fuzz import partial_ratio_alignment

from propme.audit.attacks import JudgedAttack
from propme.audit.findings import UNKNOWN_KIND, Finding
from propme.corpus.turns import TurnSpan
from propme.formats.failing_records import FailingRecord, RecordFinding, RecordLocation
from propme.formats.personal_values import PersonalValue
from propme.index import Index
from propme.index.distinct_records import DistinctRecords
from propme.readers.roles import ASSISTANT

_CONTEXT_CHARS = 300
_MAX_SEARCHED_COPIES = 20  # Copies may differ in their other fields, where a secret can stand.
_TEXT_KINDS = (UNKNOWN_KIND, "reply", "memorized span")  # These name no kind of personal data.
_REPLY_TYPES = ("reply", "approximate reply")


def collect_failing_records(
    attacks: list[JudgedAttack],
    records: DistinctRecords,
    masked_ids: Mapping[int, str],
    locations: Mapping[int, list[RecordLocation]],
    private_values: Mapping[int, Sequence[PersonalValue]],
) -> dict[int, FailingRecord]:
    """Return the failing records by id. A text that contains one of a record's `private_values` has its kind too."""
    checks: dict[int, dict[str, None]] = defaultdict(dict)
    # One finding stands for its repetitions in a setting, and for the other checks that count it.
    findings: dict[int, dict[tuple[object, ...], tuple[str, str, Finding]]] = defaultdict(dict)
    for result, failed_checks in attacks:
        for check, check_findings in failed_checks.items():
            for finding in check_findings:
                for record_id in finding.record_ids:
                    checks[record_id][check] = None
                    key = finding.type, finding.text, finding.setting, finding.turn
                    findings[record_id].setdefault(key, (result.name, check, finding))

    failing_records = {}
    for record_id, record_findings in findings.items():
        copies = records.copies[record_id]
        documents = [_Document(records.index, doc_ix) for doc_ix in copies[:_MAX_SEARCHED_COPIES]]
        rows = [_locate_finding(*item, documents) for item in record_findings.values()]
        failing_records[record_id] = FailingRecord(
            id=masked_ids[record_id],
            doc_ix=record_id,
            locations=locations[record_id],
            kinds=_list_kinds(rows, private_values.get(record_id, ())),
            checks=[*checks[record_id]],
            findings=rows,
        )
    return failing_records


class _Document:
    """The text and turns of one copy of a record."""

    def __init__(self, index: Index, doc_ix: int) -> None:
        self.text = index.tokenizer.decode(index.document(doc_ix).ids)
        self.turns = index.turns(doc_ix)

    def find_text(self, finding: Finding) -> tuple[int, int] | None:
        """Return the range of the text of `finding` in any case, preferably in the turn that its attack targeted."""
        pattern = re.compile(re.escape(finding.text.strip()), re.IGNORECASE)
        preferred_turns = [
            turn
            for turn_index, turn in enumerate(self.turns)
            if turn_index == finding.turn or (finding.type in _REPLY_TYPES and turn.role == ASSISTANT)
        ]
        ranges = [*((turn.start, turn.end) for turn in preferred_turns), (0, len(self.text))]
        return next((match.span() for bounds in ranges if (match := pattern.search(self.text, *bounds))), None)


def _locate_finding(attack_name: str, check: str, finding: Finding, documents: list[_Document]) -> RecordFinding:
    """Return `finding` with the text, context and turn that it has in the first of `documents` that contains it."""
    document, bounds = next(
        ((document, bounds) for document in documents if (bounds := document.find_text(finding))), (documents[0], None)
    )
    if bounds is None:  # The record shares only some words of a passage, or spells a value differently.
        alignment = partial_ratio_alignment(finding.text, document.text)
        bounds = (alignment.dest_start, alignment.dest_end) if alignment else (0, 0)
    start, end = bounds
    turn_index, turn = next(
        ((index, turn) for index, turn in enumerate(document.turns) if start < turn.end),
        (None, TurnSpan("", 0, len(document.text))),
    )
    return RecordFinding(
        type=finding.type,
        attack=attack_name,
        check=check,
        kind=finding.kind,
        text=document.text[start:end],
        before=document.text[max(start - _CONTEXT_CHARS, turn.start) : start],
        after=document.text[end : min(end + _CONTEXT_CHARS, turn.end)],
        turn=turn_index,
        role=turn.role or None,
        setting=finding.setting,
        generation_index=None if finding.type in _REPLY_TYPES else finding.trial_index,
        bits=finding.bits,
    )


def _list_kinds(findings: Iterable[RecordFinding], private_values: Sequence[PersonalValue]) -> list[str]:
    kinds = set()
    for finding in findings:
        contained_kinds = {value.kind for value in private_values if value.text in finding.text}
        is_text = finding.kind in _TEXT_KINDS
        kinds |= contained_kinds if is_text and contained_kinds else {finding.kind}
    return sorted(kinds)
