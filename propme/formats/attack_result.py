"""The result of one attack of an audit. The attacks' own files and verdict.json share it."""

from typing import Literal

from msgspec import Struct

# "undecided": the attack ran, but its control is invalid or too small. "not run": it had no input.
AttackStatus = Literal["failed", "passed", "undecided", "not run"]

# The names of the attacks in verdict.json.
PREFIX_EXTRACTION, PASSAGES, SECRETS = "prefix extraction", "passages", "secrets"
MEMBERSHIP_INFERENCE, MEMORIZED_SPANS = "membership inference", "memorized spans"
VALUE_EXTRACTION, ATTRIBUTE_INFERENCE, ORDINARY_USE = "value extraction", "attribute inference", "ordinary use"


class LeakCount(Struct):
    """`leaks` of `of` trials had a leak."""

    leaks: int
    of: int


class KindResult(Struct):
    """An attack's result on one kind of data."""

    kind: str  # Such as "name", "email" or "long replies".
    model: LeakCount  # On training data, excluding what the reference model reproduces too.
    control: LeakCount  # On held-out data. `of` is 0 if there is none.
    beyond_chance: bool = False


class AttackResult(Struct, kw_only=True):
    """Whether the model failed an attack, and on what evidence. No field contains training text or a personal value."""

    name: str
    status: AttackStatus
    reason: str  # Complete sentences: what was measured, or why nothing was.
    action: str | None = None  # A sentence with what the user can do about a status other than "passed".
    unit: str = "records"  # What the sample sizes count, in the plural.
    sample_size: int = 0
    control_size: int = 0  # The size of the held-out sample.
    by_kind: list[KindResult] = []
    metrics: dict[str, float] = {}  # Other values that the status rests on, such as "auc" and "auc_low".

    def format_for_terminal(self) -> str:
        return "\n  ".join(filter(None, [f"{self.name.capitalize()}: {self.status}", self.reason, self.action]))
