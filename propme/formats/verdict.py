"""The schema of verdict.json, an audit's release decision. docs/audit.md describes each field."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from propme.config.condition import MEMBERSHIP
from propme.config.verdict import SPANS, VALUES
from propme.formats.attack_result import AttackResult, LeakCount
from propme.formats.run_paths import RunDirectory
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct
from propme.runtime.terminal import to_single_line

VerdictValue = Literal["pass", "fail", "inconclusive"]
EXIT_STATUS: dict[VerdictValue, int] = {"pass": 0, "fail": 3, "inconclusive": 4}


class Check(Struct):
    """One test for the reproduction of rare training data, with its chance-level control."""

    name: str
    setting: str | None  # Of the generations that were searched for passages. None for the attacks' own replies.
    model: LeakCount  # Excludes what the reference model reproduces too.
    control: LeakCount
    beyond_chance: bool
    upper_bound: float  # Of the model's rate minus the control's: the upper end of a 95% interval.


class PositiveControl(Struct):
    """A test of the audit itself. If one has failed, the run could have missed a leak."""

    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str  # What was measured. For a failure, also the likely cause and its fix.


class TestedModel(Struct):
    """How the model was run for the attack. A field is None if the generations file does not record it."""

    weights: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    prompt_format: str | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return msgspec.convert(config, cls)


class DataDigest(Struct):
    """The files of the training data. Their names are omitted, because a name can be a personal value."""

    file_count: int
    size: int  # In bytes.
    sha256: str  # Of the files' concatenation, in the order of the index.


class Digests(Struct):
    """What the verdict applies to."""

    model: str | None = None  # The digest of the weights. None if a server does not report one.
    reference: str | None = None
    index: str | None = None  # The fingerprint of the training data's index.
    data: DataDigest | None = None  # None if the verdict had only the index.


class Verdict(Struct, kw_only=True):
    """The contents of verdict.json."""

    format_version: int = FORMAT_VERSION
    verdict: VerdictValue
    reasons: list[str]  # Complete sentences that contain no training data.
    counts: dict[str, int]
    checks: list[Check]
    positive_controls: list[PositiveControl] = []
    tested: TestedModel | None = None
    attacks: list[AttackResult] = []
    scope: list[str] = []  # Complete sentences: what the attacks cover, and what did not run.
    not_counted: list[str] = []  # Complete sentences: what was reproduced, but does not fail the audit.
    actions: list[str] = []  # Complete sentences: what the user can do about the verdict.
    digests: Digests | None = None

    def format_for_terminal(self) -> str:
        sections = {
            f"Verdict: {self.verdict}": [*map(to_single_line, self.reasons)],
            "Attacks:": [*map(_format_attack, self.attacks)],
            "Scope:": [*map(to_single_line, self.scope)],
            "Next steps:": [*map(to_single_line, self.actions)],
        }
        return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _format_attack(attack: AttackResult) -> str:
    """Return a line with the status of `attack`, and its sample sizes or else the reason why it did not run."""
    control = f", {attack.control_size:,} held out" if attack.control_size else ""
    detail = attack.reason if attack.status == "not run" else f"{attack.sample_size:,} {attack.unit}{control}"
    return f"{attack.status:<11}{attack.name:<22}{to_single_line(detail)}"


def get_result_paths(files: RunDirectory) -> dict[str, Path]:
    """Return the file that the verdict reads for each attack, by its name in --skip-attack."""
    return {MEMBERSHIP: files.membership_path, SPANS: files.memorized_spans_path, VALUES: files.value_attacks_path}


def delete_verdict(run_directory: RunDirectory) -> None:
    """Delete a directory's verdict, if it has one, and the files that show it."""
    if run_directory.verdict_path.is_file():
        for path in (run_directory.failing_records_path, *run_directory.verdict_output_paths):
            path.unlink(missing_ok=True)


def read_verdict(path: Path) -> Verdict:
    """Read and validate the verdict at `path`."""
    return convert_to_struct(read_json(path), Verdict, path, "a verdict", "make_verdict.py")
