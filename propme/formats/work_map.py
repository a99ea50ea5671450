"""The files that map_work.py writes. docs/map.md describes each field of map.json."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Struct

from propme.errors import PropMeError
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

LayoutName = Literal["saved", "trimmed", "joined"]


class MapPaths(NamedTuple):
    """The output files of a map."""

    results: Path
    plot: Path
    page: Path

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls(directory / "map.json", directory / "map.png", directory / "map.html")


class MapWindow(Struct, gc=False):
    """A prefix, its continuation and the model's scores. Positions are character offsets in the work."""

    prefix_start: int
    start: int
    end: int
    layout: LayoutName  # The text variant that the model was given.
    greedy: bool  # Greedy decoding reproduces the continuation.
    q: float  # The probability that one sample is the continuation.


class ScoredWork(Struct):
    """One model's results on one work."""

    fingerprint: str  # Of the text, the weights and the settings.
    windows: list[MapWindow]


class ReferenceMap(Struct, kw_only=True):
    """The reference model's results on a work, and the fractions that only the tested model reproduces."""

    greedy_share: float
    np_share: float
    greedy_share_beyond: float
    np_share_beyond: float
    fingerprint: str
    windows: list[MapWindow]


class WorkMap(Struct, kw_only=True):
    """The windows of one work, and the fractions of it that the model reproduces."""

    name: str
    characters: int
    greedy_share: float
    np_share: float
    share_above_threshold: float | None
    fingerprint: str
    windows: list[MapWindow]
    reference: ReferenceMap | None


class MapControl(Struct, kw_only=True):
    """The maps of the control works, and the threshold derived from them."""

    threshold: float
    has_enough_windows: bool
    works: list[WorkMap]


class MapFile(Struct, kw_only=True):
    """The contents of map.json."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    cautions: list[str]
    works: list[WorkMap]
    control: MapControl | None

    @property
    def all_works(self) -> list[WorkMap]:
        return self.works + (self.control.works if self.control else [])


def read_cached_windows(path: Path) -> dict[str, list[MapWindow]]:
    """Return the windows of the existing map at `path` by fingerprint, or {} if there is no file."""
    if not path.exists():
        return {}
    content = read_json(path)
    try:
        previous_map = msgspec.convert(content, MapFile)
    except msgspec.ValidationError:
        raise PropMeError(f"{path} is not a valid map file; move it, or choose another --output-dir") from None
    check_format_version(content, path)
    results = [result for work in previous_map.all_works for result in (work, work.reference) if result]
    return {result.fingerprint: result.windows for result in results}
