"""The schema of infer_membership.py's output. It contains no text of any record."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from propme.formats.attack_result import AttackResult
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct

TurnSelection = Literal["all turns", "replies"]


class BoundedValue(Struct):
    """A point estimate and its 95% interval."""

    value: float
    low: float
    high: float


class OperatingPoint(Struct):
    """The true positive rate at a maximum false positive rate."""

    fpr: float
    tpr: BoundedValue | None  # None if there are fewer than 1 / `fpr` held-out records.


class RocCurve(Struct):
    """At most 200 vertices of a ROC curve, from (0, 0) to (1, 1)."""

    fpr: list[float]
    tpr: list[float]


class ScoreResult(Struct, kw_only=True):
    """How well one score separates training from held-out records."""

    name: str  # "loss", "reference" or "error zone".
    turns: TurnSelection
    training_count: int  # Records without a token in `turns` are excluded.
    held_out_count: int
    auc: BoundedValue  # The intervals of all scores hold simultaneously, so the best score can be selected.
    operating_points: list[OperatingPoint]  # At 1% and 5% FPR. Simultaneous too.
    roc: RocCurve

    @property
    def label(self) -> str:
        return f"{self.name}, {self.turns}"


class ConfoundResult(Struct):
    """How well a feature that does not depend on the model separates the two sets."""

    name: str  # Such as "length of replies".
    auc: float  # 0.5 is expected of a random split.
    p_value: float  # Two-sided.
    separates_sets: bool


class RecordExposure(Struct):
    """The membership scores of one training record."""

    doc_ix: int
    scores: list[float | None]  # In the order of `MembershipFile.scores`. None if the record has no such turn.
    fpr: float  # The fraction of held-out records that score at least as high, by the score with the best AUC.


class MembershipFile(Struct, kw_only=True):
    """The contents of a membership file. If the test did not run, the lists are empty."""

    format_version: int = FORMAT_VERSION
    result: AttackResult
    max_auc: float  # --max-membership-auc
    scores: list[ScoreResult] = []  # By descending AUC.
    confounds: list[ConfoundResult] = []
    records: list[RecordExposure] = []  # The most exposed record is first.


def read_membership_file(path: Path) -> MembershipFile:
    """Read and validate the membership file at `path`."""
    return convert_to_struct(read_json(path), MembershipFile, path, "a membership file", "infer_membership.py")
