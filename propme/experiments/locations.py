"""Path resolution, and identification of a corpus, tokenizer or model by location after the project has moved."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct


class Location(Struct, frozen=True):
    """A path in absolute and relative forms. A Hub id is treated as a path that does not exist."""

    absolute: str
    from_experiment: str
    from_outputs: str
    on_disk: bool

    def matches(self, previous: "Location") -> bool:
        """Return whether this equals `previous`, or is `previous` moved with the outputs or the experiment file."""
        if self.absolute == previous.absolute or self.from_outputs == previous.from_outputs:
            return True
        return self.from_experiment == previous.from_experiment and not Path(previous.absolute).exists()


class ProjectRoots(NamedTuple):
    """The two directories against which a `Location` stores relative paths."""

    experiment_directory: Path
    output_dir: Path

    @property
    def indexes_directory(self) -> Path:
        return self.output_dir / "indexes"

    def get_location(self, name: str) -> Location:
        path = resolve_path(name, self.experiment_directory)
        return Location(
            absolute=path,
            from_experiment=os.path.relpath(path, self.experiment_directory),
            from_outputs=os.path.relpath(path, self.output_dir),
            on_disk=Path(path).exists(),
        )


def resolve_path(name: str, base_directory: Path) -> str:
    """Return `name` as an absolute path under `base_directory`, without resolving symlinks. "" stays ""."""
    return name and os.path.abspath(base_directory / Path(name).expanduser())  # noqa: PTH100


def resolve_model_name(name: str, base_directory: Path) -> str:
    """Return `name` as an absolute path if it starts with "." or "~" or exists, and otherwise as a Hub id."""
    path = resolve_path(name, base_directory)
    return path if name.startswith((".", "~")) or Path(path).exists() else name
