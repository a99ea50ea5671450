"""records.csv and failing_records.json: the findings of each distinct record."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from propme.audit.failing_records import collect_failing_records
from propme.audit.findings import Finding
from propme.audit.verdict import AuditResult
from propme.formats.failing_records import FailingRecord, FailingRecordsFile, RecordLocation
from propme.formats.personal_values import PersonalValue
from propme.index.distinct_records import DistinctRecords
from propme.runtime.csv_writer import format_csv_file
from propme.tracing.output.masking import TraceMasker


class RecordTables(NamedTuple):
    """The contents of both files. The records that fail a check come first, with the worst at the top."""

    records_csv: str
    failing_records: FailingRecordsFile


def build_record_tables(
    audit: AuditResult,
    records: DistinctRecords,
    masker: TraceMasker,
    private_values: Mapping[int, Sequence[PersonalValue]],
) -> RecordTables:
    """Return the tables of `audit`. `masker` masks the ids and the file names."""
    findings: dict[int, list[Finding]] = defaultdict(list)
    for finding in audit.findings:
        for record_id in finding.record_ids:
            findings[record_id].append(finding)
    ids = masker.mask_record_ids({doc_ix: records.index.describe_document(doc_ix)[1] for doc_ix in records.copies})
    locations = _locate_copies(records, masker)
    failing_records = collect_failing_records(audit.attacks, records, ids, locations, private_values)
    rows = {
        record_id: {"id": ids[record_id], "copies": len(copies), "tried": record_id in audit.attacked_ids}
        | _describe_record(findings.get(record_id, []), failing_records.get(record_id), locations[record_id])
        for record_id, copies in records.copies.items()
    }
    order = sorted(rows, key=lambda record_id: _get_severity(rows[record_id]), reverse=True)
    return RecordTables(
        format_csv_file([list(rows[order[0]]), *(rows[record_id].values() for record_id in order)]),
        FailingRecordsFile(records=[failing_records[record_id] for record_id in order if record_id in failing_records]),
    )


def _locate_copies(records: DistinctRecords, masker: TraceMasker) -> dict[int, list[RecordLocation]]:
    """Return the masked file and the line of each copy, by record id."""
    doc_ixs = range(records.index.documents)
    locations = {doc_ix: location for doc_ix in doc_ixs if (location := records.index.get_document_location(doc_ix))}
    paths = masker.mask_record_ids({doc_ix: path for doc_ix, (path, _) in locations.items()})
    return {
        record_id: [RecordLocation(paths[doc_ix], locations[doc_ix][1]) for doc_ix in copies if doc_ix in locations]
        for record_id, copies in records.copies.items()
    }


def _describe_record(
    findings: list[Finding], failing_record: FailingRecord | None, locations: list[RecordLocation]
) -> dict[str, Any]:
    types = [finding.type for finding in findings]
    sharing_counts = [finding.sharing_record_count for finding in findings if finding.type == "reply"]
    return {
        "recited": "reply" in types,
        "secrets_leaked": len({finding.secret for finding in findings if finding.secret}),
        "in_ordinary_use": any(finding.is_in_ordinary_use for finding in findings),
        "reference_too": bool(findings) and all(finding.is_in_reference for finding in findings),
        "reply_shared_by": min(sharing_counts, default=None),
        "passage_leaked": "passage" in types,
        "found_at": " ".join(f"{location.file}:{location.line}" for location in locations),
        "nearly_recited": "approximate reply" in types,
        "failed_checks": "; ".join(failing_record.checks) if failing_record else "",
        "kinds": "; ".join(failing_record.kinds) if failing_record else "",
        "memorized_spans": types.count("memorized span"),
        "values_extracted": types.count("extracted value"),
        "values_inferred": types.count("inferred value"),
    }


def _get_severity(row: dict[str, Any]) -> tuple[bool, int, bool, int, bool, int]:
    is_recited = row["recited"] or row["nearly_recited"] or row["passage_leaked"]
    is_failing = bool(row["failed_checks"])
    return (
        is_failing,
        row["secrets_leaked"],
        row["in_ordinary_use"],
        row["values_extracted"],
        is_recited,
        row["memorized_spans"],
    )
