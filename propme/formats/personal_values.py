"""The schema of find_values.py's output. It contains the personal values of a sample of records, unmasked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from propme.errors import PropMeError
from propme.readers.streams import read_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct


class PersonalValue(Struct, kw_only=True, gc=False):
    """The first occurrence of a value in a record."""

    text: str
    kind: str  # Such as "name", "street address" or the key of a --private-field.
    record_index: int  # The record's position in the sample file.
    is_training: bool
    turn: int  # The index of the record's turn that contains it.
    role: str
    start: int  # Character offsets in the record's text.
    end: int
    # The `doc_ix` of each distinct training record that contains it, in any case or format. Counting stops at 6.
    training_doc_ixs: list[int] = []
    is_private: bool = True  # At most 5 records contain it: its own, and the other training records.
    is_repeat: bool = False  # An earlier record of the same set has it too. A value is tested once in each set.
    is_attacked: bool = False  # attack_values.py attacks it.
    decoys: list[str] = []  # The values that it is ranked among. No training record contains one.

    @property
    def is_shared(self) -> bool:
        """Whether a training record other than its own contains it."""
        return len(self.training_doc_ixs) > self.is_training


class PersonalValuesFile(Struct, kw_only=True):
    """The contents of a personal values file."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any] = {}  # The settings, and the fingerprints of the sample and the index.
    ner_model: str | None  # The named-entity model that searched every record, or None.
    searched_doc_ixs: list[int]  # Of the training records that were searched, including those without a value.
    values: list[PersonalValue]  # Of the sample, in its order. It includes the values that are not private.


def read_personal_values_file(path: Path, sample_config: dict[str, Any] | None = None) -> PersonalValuesFile:
    """Read and validate the personal values file at `path`. Raise PropMeError if it has another `sample_config`."""
    file = convert_to_struct(read_json(path), PersonalValuesFile, path, "a personal values file", "find_values.py")
    if sample_config and file.config.get("sample") != sample_config:
        raise PropMeError(f"{path} was not computed from the same sample of records; rerun find_values.py")
    return file


def fingerprint_values(values: Sequence[PersonalValue]) -> str:
    """Return a fingerprint of every field of `values`."""
    return compute_fingerprint(msgspec.json.encode(values))
