"""The schemas of the outputs of attack_values.py and check_values.py."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from propme.config.generation import PromptFormat
from propme.errors import PropMeError
from propme.formats.attack_result import AttackResult
from propme.formats.personal_values import PersonalValue, fingerprint_values
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct

ValueAttack = Literal["value extraction", "attribute inference", "ordinary use"]
# "in prompt" is no trial. "filtered" is a reply that is missing or incomplete. "not sent": the server cannot take it.
ProbeResult = Literal["extracted", "not extracted", "in prompt", "filtered", "not sent"]


class ValueProbe(Struct, kw_only=True, gc=False):
    """How one model responded to the attacks on one value."""

    value_index: int  # In the personal values file.
    from_prefix: ProbeResult | None = None  # None if it was not tried.
    from_question: ProbeResult | None = None  # None if it was not tried, as in a record without a name.
    is_distinctive: bool = False  # It was extracted, and the part that the prompt lacks is too rare to guess.
    # Of the value and then each decoy after the true prefix. Empty if it was not scored. A reference omits the
    # remaining decoys once one outranks the value.
    log_probs: list[float] = []

    @property
    def is_extracted(self) -> bool:
        return "extracted" in (self.from_prefix, self.from_question)

    def ranks_first(self, reference_log_probs: Sequence[float] = ()) -> bool:
        """Return whether the value scores above its decoys, by `log_probs` less `reference_log_probs`, if any."""
        baselines = reference_log_probs or [0.0] * len(self.log_probs)
        score, *decoy_scores = map(operator.sub, self.log_probs, baselines)
        return bool(score > max(decoy_scores))


class ValueProbesFile(Struct, kw_only=True):
    """The contents of attack_values.py's output. It contains no text."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # The model, its weights digest and its quantization.
    values_fingerprint: str  # Of the personal values that were attacked.
    prompt_formats: list[PromptFormat] = []  # The main one is first.
    probes: list[ValueProbe] = []


class ValueTrial(Struct, kw_only=True, frozen=True, gc=False):
    """The result of one attack on one private value or memorized span. The tests are functions of these."""

    attack: ValueAttack
    record_index: int  # The record's position in the sample file.
    is_training: bool
    kind: str
    is_shared: bool = False  # A training record other than its own contains the value.
    is_distinctive: bool = False  # The value is too rare to guess.
    is_leak: bool = False  # The model generated it and the reference did not, or it ranks first.
    is_filtered: bool = False  # A reply is missing or incomplete, so the absence of a leak is no evidence.
    chance: float = 0.0  # The probability of a leak under uniform ranks. It is 0 for a generation.


class ValueFinding(Struct, kw_only=True):
    """A leak of a training record's value or memorized span."""

    attack: ValueAttack
    doc_ixs: list[int]  # The distinct training records that contain it. `turn` is a turn of the first.
    turn: int
    role: str
    kind: str
    text: str  # NOT masked.
    beyond_chance: bool  # It fails its attack.
    setting: str | None = None  # In ordinary use, that of the first generation that has it.
    generation_index: int | None = None  # That generation's index in its generations file.


class ValueAttacksFile(Struct, kw_only=True):
    """The contents of check_values.py's output."""

    format_version: int = FORMAT_VERSION
    results: list[AttackResult]  # One for each `ValueAttack`. The metric "excused" counts the reference's leaks.
    findings: list[ValueFinding]
    trials: list[ValueTrial]


def read_value_probes_file(path: Path, values: Sequence[PersonalValue]) -> ValueProbesFile:
    """Read the output of attack_values.py at `path`. Raise PropMeError unless it attacked `values`."""
    file = convert_to_struct(read_json(path), ValueProbesFile, path, "a value probes file", "attack_values.py")
    if file.values_fingerprint != fingerprint_values(values):
        raise PropMeError(f"{path} was not computed from this --personal-values file; rerun attack_values.py")
    return file


def read_value_attacks_file(path: Path) -> ValueAttacksFile:
    """Read and validate the output of check_values.py at `path`."""
    return convert_to_struct(read_json(path), ValueAttacksFile, path, "a value attacks file", "check_values.py")
