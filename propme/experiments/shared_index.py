"""Indexes in directories that the runner manages. Experiments with the same data and tokenizer share one.

A directory's name contains a hash of the original data paths. A sibling metadata file records the current locations, so
the directory is found again after the project moves. The builder always decides whether the index is up to date.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from propme.experiments.config import CorpusConfig
from propme.experiments.locations import Location, ProjectRoots
from propme.experiments.steps import Step, read_state_file, write_state_file
from propme.runtime.fingerprints import compute_fingerprint


class IndexMetadata(Struct, frozen=True):
    """The sources of a shared index, as stored in its `.NAME.label` file."""

    data: list[Location]
    tokenizer: Location | None
    text_field: str | list[str] | None

    def matches(self, previous_metadata: "IndexMetadata") -> bool:
        """Return whether `previous_metadata` describes the same sources, allowing for a moved project."""
        locations = [*self.data, self.tokenizer]
        previous_locations = [*previous_metadata.data, previous_metadata.tokenizer]
        if self.text_field != previous_metadata.text_field or len(locations) != len(previous_locations):
            return False
        pairs = zip(locations, previous_locations, strict=True)
        return all(
            current.matches(previous) if current and previous else current is previous for current, previous in pairs
        )


class SharedIndex(NamedTuple):
    """The directory of a shared index, and the current locations of its sources."""

    directory: Path
    metadata: IndexMetadata

    @property
    def is_tokenizer_missing(self) -> bool:
        """Whether the index was built with a local tokenizer that no longer exists on this machine."""
        previous_metadata = read_state_file(_get_metadata_path(self.directory), IndexMetadata)
        current, previous = self.metadata.tokenizer, previous_metadata and previous_metadata.tokenizer
        return bool(current and previous and previous.on_disk and not current.on_disk)

    def write_metadata(self) -> None:
        if not self.is_tokenizer_missing:
            write_state_file(_get_metadata_path(self.directory), self.metadata)


@dataclass(frozen=True, kw_only=True)
class IndexStep(Step):
    """An index build. It has no stamp and always runs, because the builder returns at once if nothing has changed."""

    shared_index: SharedIndex | None  # None for a user-specified directory.
    always_runs: bool = True
    resource: str = "a build"
    is_recheck: bool = False  # True if it repeats an earlier build to detect changes to the data.

    @contextmanager
    def record_execution(self) -> Iterator[list[str]]:
        if self.shared_index:
            # Written first, so that an interrupted build is also found after a move.
            self.shared_index.write_metadata()
        yield []


def find_shared_index(name: str, corpus: CorpusConfig, project: ProjectRoots) -> SharedIndex:
    """Return the shared index of `corpus`, reusing a directory from before the project moved if there is one."""
    tokenizer = project.get_location(corpus.tokenizer) if corpus.tokenizer else None
    metadata = IndexMetadata([project.get_location(path) for path in corpus.data], tokenizer, corpus.text_field)
    suffix = compute_fingerprint(corpus.data, corpus.tokenizer, corpus.text_field)[:8]
    default_directory = project.indexes_directory / f"{name}-{suffix}"
    if not default_directory.exists():
        for directory in sorted(default_directory.parent.glob(f"{name}-{'?' * len(suffix)}")):
            previous_metadata = read_state_file(_get_metadata_path(directory), IndexMetadata)
            if previous_metadata and metadata.matches(previous_metadata):
                return SharedIndex(directory, metadata)
    return SharedIndex(default_directory, metadata)


def _get_metadata_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.label")
