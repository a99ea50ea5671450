"""The `[sweep]` table, which assigns lists of values to keys. The experiment runs at every combination."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from propme.config.generation import GREEDY
from propme.errors import PropMeError
from propme.experiments.config import ExperimentConfig
from propme.experiments.overrides import Override, TomlTable, split_key
from propme.formats.results import PROMPTLESS

MAX_POINTS = 200
_UNSWEEPABLE_KEYS = ("format_version", "title", "extends", "compare", "sweep")

SweepPoint = tuple[Override, ...]  # One value for each swept key.


def iter_swept_keys(table: TomlTable, parent_keys: tuple[str, ...] = ()) -> Iterator[Override]:
    """Yield each leaf key path of `table` with its values. Top-level keys are split at dots even if quoted."""
    for name, value in table.items():
        keys = (*parent_keys, name) if parent_keys else split_key(name)
        if isinstance(value, dict):
            yield from iter_swept_keys(value, keys)
        else:
            yield Override(keys, value)


def expand_points(table: TomlTable, path: Path) -> list[SweepPoint]:
    """Return the Cartesian product of the values in `table`. An empty table gives one empty point."""
    values_by_key = dict(iter_swept_keys(table))
    for keys, values in values_by_key.items():
        name = ".".join(keys)
        if keys[0] in _UNSWEEPABLE_KEYS:
            raise PropMeError(f"{path}: {name!r} cannot be swept; remove it from [sweep]")
        if not isinstance(values, list) or not values:
            raise PropMeError(f"{path}: sweep.{name} must be a non-empty list, such as {name} = [1, 2]")
    if (point_count := math.prod(map(len, values_by_key.values()))) > MAX_POINTS:
        raise PropMeError(
            f"{path}: [sweep] has {point_count:,} combinations, over {MAX_POINTS}; sweep fewer keys or values"
        )
    return list(
        itertools.product(*([Override(keys, value) for value in values] for keys, values in values_by_key.items()))
    )


def check_sampling(point: SweepPoint, config: ExperimentConfig, path: Path) -> None:
    """Raise if `point` sweeps a sampling parameter although `config` never samples."""
    keys = [override.keys for override in point]
    is_sampled = config.generation.do_sample or set(config.settings) & set(PROMPTLESS)
    if is_sampled or config.extraction.probabilities or ("generation", "do_sample") in keys:
        return
    for name in GREEDY:
        if ("generation", name) in keys:
            raise PropMeError(f"{path}: greedy decoding has no {name} to sweep; add generation.do_sample = true")


def format_value(value: Any) -> str:
    """Return `value` as it appears in labels. An absolute path is shortened to its last component."""
    if isinstance(value, list):
        return "+".join(map(format_value, value))
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    return str(value).lower()


def format_point(point: SweepPoint) -> str:
    """Return the label of `point`, such as "temperature 0.7, prefix_tokens 50"."""
    return ", ".join(f"{keys[-1]} {format_value(value)}" for keys, value in point)
