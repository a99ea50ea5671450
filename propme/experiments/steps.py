"""A step, which is one stage command, and the staleness rule.

A step is up to date if every part of its fingerprint matches the one that was recorded with its outputs.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from propme import __version__
from propme.config import to_flag
from propme.config.indexing import CORPUS_FIELD_FLAGS
from propme.errors import PropMeError
from propme.experiments.config import ModelConfig
from propme.experiments.locations import Location
from propme.formats.index_paths import is_shard_file
from propme.runtime.fingerprints import compute_fingerprint, get_file_signature
from propme.runtime.format_version import FORMAT_VERSION
from propme.runtime.fs import write_json

Flags = Mapping[str, Any]
PartComparisons = Iterator[tuple[str, bool]]  # The name of each fingerprint part, and whether it is unchanged.
StructT = TypeVar("StructT", bound=Struct)
MODEL_RESOURCE = "a model"  # The worker keeps the last model's weights, which an adapter shares with its base.
_MAX_HASHED_BYTES = 1 << 28


class StepStamp(Struct):
    """The hidden file next to a step's first output. `cause` fingerprints its inputs, and `outputs` its outputs."""

    cause: str
    outputs: str
    format_version: int = FORMAT_VERSION


class GenerationStamp(Struct):
    """The stamp of a generations file: the parts of its fingerprint that the file itself does not record."""

    outputs: str = ""
    weights: str | None = None
    model: Location | None = None
    tokenizer: Location | None = None
    tokenizer_files: str | None = None
    domains: str | None = None
    cause: str | None = None  # Only `migrations` reads it.
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True, kw_only=True)
class Step:
    """One invocation of a stage script, with the files that it reads and writes."""

    script: str
    options: Flags  # The flags that affect the result. They are fingerprinted.
    runtime_options: Flags  # Paths and flags that affect only the speed. They are not fingerprinted.
    inputs: list[Path]
    outputs: list[Path]
    version: str = __version__  # Fingerprinted, because an upgrade may change a metric.
    always_runs: bool = False
    required_input: Path | None = None  # The step is skipped if this file is empty.
    success_statuses: tuple[int, ...] = (0,)  # The exit statuses that count as success.
    resource: str = "an index"  # Consecutive steps that load the same resource share one worker process.

    @property
    def arguments(self) -> list[str]:
        """The command-line arguments. True is a bare flag, a list gives several values, a tuple repeats the flag."""
        arguments = []
        for name, value in {**self.options, **self.runtime_options}.items():
            flag = to_flag(name)
            if isinstance(value, list):
                arguments += [flag, *map(str, value)] if value else []
            elif value is True:
                arguments.append(flag)
            elif value is not None and value is not False:
                for text in map(str, value if isinstance(value, tuple) else [value]):
                    arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
        return arguments

    @property
    def stamp_path(self) -> Path:
        return self.outputs[0].with_name(f".{self.outputs[0].name}.done")

    @property
    def has_empty_input(self) -> bool:
        path = self.required_input
        return path is not None and path.is_file() and path.stat().st_size == 0

    def reuse_outputs(self, dry_run: bool) -> str | None:
        """Accept stored outputs that have this step's fingerprint, and return a message. Return None if it must run."""
        for stored in () if self.always_runs else self._iter_stored_outputs():
            if self._find_changed_part(stored) is None:
                return self._accept_outputs(stored, dry_run)
        return None

    @contextmanager
    def record_execution(self) -> Iterator[list[str]]:
        """Wrap the command's execution: yield the messages to log first, and write the stamp on success."""
        input_fingerprint = self._compute_input_fingerprint()
        yield []
        write_state_file(self.stamp_path, StepStamp(input_fingerprint, hash_files(self.outputs)))

    def _find_changed_part(self, stored: Any) -> str | None:
        """Return the name of the first fingerprint part that differs from the one recorded in `stored`, or None."""
        return next((name for name, is_same in self._compare_fingerprint(stored) if not is_same), None)

    def _iter_stored_outputs(self) -> Iterator[Any]:
        """Yield the record of each set of outputs that this step might reuse."""
        if stamp := read_state_file(self.stamp_path, StepStamp):
            yield stamp

    def _compare_fingerprint(self, stored: Any) -> PartComparisons:
        yield "the options, inputs or version", stored.cause == self._compute_input_fingerprint()
        yield "the outputs", stored.outputs == hash_files(self.outputs)

    def _accept_outputs(self, stored: Any, dry_run: bool) -> str:
        return f"Up to date: {self.outputs[0]}"

    def _compute_input_fingerprint(self) -> str:
        """Return a fingerprint of the options, the input files, the version, and the files that --corpus selects."""
        fingerprint = compute_fingerprint(self.options, hash_files(self.inputs), self.version)
        return _add_corpus_fingerprint(fingerprint, self.options) if "corpus" in self.options else fingerprint


@dataclass(frozen=True, kw_only=True)
class ModelStep(Step):
    """A step that runs a model, locally or on its server."""

    model: ModelConfig
    resource: str = MODEL_RESOURCE

    @property
    def model_name(self) -> str:
        return str(self.model.model)


def _add_corpus_fingerprint(fingerprint: str, options: Flags) -> str:
    """Return `fingerprint` extended with the corpus files that `options` select, and with the reader's version."""
    from propme.corpus.discovery import find_files
    from propme.corpus.schemas import CONVERSATION_READER_VERSION, NamedFields

    sources, excluded_paths = ([*map(Path, options[flag])] for flag in ("corpus", "exclude"))
    named_fields = NamedFields(*(tuple(options[flag]) for flag in CORPUS_FIELD_FLAGS))
    try:
        state: object = [file.identity for file in find_files(sources, excluded_paths, named_fields).files]
    except PropMeError:  # The sources are an index's token files, or the script will report the error.
        state = hash_files(sources)
    return compute_fingerprint(fingerprint, state, CONVERSATION_READER_VERSION)


def read_state_file(path: Path, struct_type: type[StructT]) -> StructT | None:
    """Return the `struct_type` stored at `path`, or None if the file is missing or corrupt."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=struct_type)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def write_state_file(path: Path, state: Struct) -> None:
    """Write `state` to `path` as JSON, unless the file already has that value."""
    if read_state_file(path, type(state)) != state:
        write_json(path, state)


def hash_files(paths: Iterable[Path]) -> str:
    """Return a fingerprint of `paths`. Rewriting a small file with the same content does not change it."""
    return compute_fingerprint(*map(get_file_state, paths))


def get_file_state(path: Path) -> Any:
    """Return the SHA-256 of a small file, the size and mtime of a large one, or None if `path` is missing.

    For a directory, return the name, size and mtime of each file.
    """
    if path.is_dir():  # An index is too large to hash.
        # infini-gram's workers each write their shards to a subdirectory.
        files = sorted([*path.glob("[!.]*"), *filter(is_shard_file, path.glob("[!.]*/*"))])
        return [(str(file.relative_to(path)), get_file_signature(file)) for file in files if file.is_file()]
    if not path.is_file():
        return None
    if path.stat().st_size > _MAX_HASHED_BYTES:
        return get_file_signature(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
