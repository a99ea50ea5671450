"""Serialization of an audit's verdict, attacks and ROC curves. The result contains no text or id of any record."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from propme.formats.failing_records import FailingRecord, read_failing_records
from propme.formats.membership import MembershipFile, read_membership_file
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import Verdict, read_verdict


class Audit(NamedTuple):
    """A verdict, and the files of its run that the pages show."""

    verdict: Verdict
    records: list[FailingRecord] | None = None  # None if the run does not list them.
    membership: MembershipFile | None = None


def read_audit(verdict: Verdict, runs: Iterable[RunDirectory]) -> Audit:
    """Return `verdict` with the files of the one of `runs` that has this verdict. Other files would contradict it."""
    run = next((run for run in runs if run.verdict_path.is_file() and read_verdict(run.verdict_path) == verdict), None)
    if run is None:
        return Audit(verdict)
    records = read_failing_records(run.failing_records_path).records if run.failing_records_path.is_file() else None
    membership = read_membership_file(run.membership_path) if run.membership_path.is_file() else None
    has_curves = membership and membership.scores
    is_current = membership and any(attack.metrics == membership.result.metrics for attack in verdict.attacks)
    return Audit(verdict, records, membership if has_curves and is_current else None)


def serialize_audit(audit: Audit) -> dict[str, Any]:
    """Return the fields of verdict.json, the membership scores, and the number of failing records of each kind."""
    records, membership = audit.records, audit.membership
    return {
        **msgspec.to_builtins(audit.verdict),
        "failingCount": None if records is None else len(records),
        "failingKinds": Counter(kind for record in records or () for kind in record.kinds).most_common(),
        "membership": membership and {"maxAuc": membership.max_auc, "scores": msgspec.to_builtins(membership.scores)},
    }
