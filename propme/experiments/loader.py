"""Loading of experiment files, presets and preset groups."""

import copy
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path

from propme.errors import PropMeError
from propme.experiments import sweeps
from propme.experiments.config import ExperimentConfig, parse_config
from propme.experiments.expansion import RunExpander, check_prompts
from propme.experiments.locations import resolve_model_name, resolve_path
from propme.experiments.overrides import Override, TomlTable, merge_tables, nest_value
from propme.experiments.specs import Experiment, RunSpec, SweepAxis
from propme.formats.results import PROMPTLESS
from propme.readers.streams import read_text
from propme.runtime.format_version import check_format_version

_BUILT_IN_SETTINGS = ("generic", "specific", *PROMPTLESS, "prefix")


class ExperimentLoader:
    """Resolves targets to experiments. `root_directory` contains presets/ and prompts/."""

    def __init__(self, root_directory: Path, output_dir: Path, overrides: Sequence[Override] = ()) -> None:
        self.root_directory, self.output_dir, self.overrides = root_directory, output_dir, overrides
        self.applied_overrides: list[Override] = []

    def read_preset_titles(self) -> dict[str, str]:
        """Return the title of each preset by name. Files that start with `_` are base files, and are skipped."""
        paths = sorted(self.root_directory.glob("presets/[!_]*.toml"), key=lambda path: path.stem)
        return {path.stem: self._read_file(path, ()).get("title", "") for path in paths}

    def read_groups(self) -> dict[str, list[str]]:
        """Return the member targets of each group, by group name."""
        return tomllib.loads((self.root_directory / "presets" / "_groups.toml").read_text("utf-8"))

    def load_all(
        self, targets: Iterable[str], group_filter: Callable[[Experiment], bool] | None = None
    ) -> dict[str, Experiment]:
        """Return the experiments of `targets` by name. A target may be a comma-separated list.

        `group_filter` selects among the members of a group. It does not apply to targets that are named directly.
        """
        experiments = {}
        for target in _split_at_commas(targets):
            for name in self._expand_group(target):
                experiment = self.load(name)
                if name == target or group_filter is None or group_filter(experiment):
                    experiments[name] = experiment
        return experiments

    def _expand_group(self, target: str) -> list[str]:
        """Return the members of the group `target`, recursively, or `[target]` if it is not a group."""
        groups = self.read_groups()
        base_target, setting = _split_setting(target)
        if target in groups:
            return [name for member in groups[target] for name in self._expand_group(member)]
        return [f"{name}-{setting}" for name in self._expand_group(base_target)] if base_target in groups else [target]

    def load(self, target: str) -> Experiment:
        """Load a file or a preset. A setting suffix, as in `dynaword-generations-generic`, selects one setting."""
        base_target, setting = _split_setting(target)
        experiment = self._load_experiment(base_target, Path(), ())
        if setting is None:
            return experiment
        for run in experiment.runs.values():
            check_prompts(setting, run.corpus, self._find_shipped_prompts(), base_target)
        return experiment._replace(
            title=f"{experiment.title}: {setting}",
            directory=experiment.directory / setting,
            runs={label: run.with_settings([setting]) for label, run in experiment.runs.items()},
            is_single_setting=True,
        )

    def _load_experiment(self, target: str, base_directory: Path, parent_paths: tuple[Path, ...]) -> Experiment:
        path = self._find_file(target, base_directory, parent_paths)
        content = self._read_file(path, parent_paths)
        ignored_keys = content.keys() - {"format_version", "title", "extends", "compare"}
        if "compare" in content and ignored_keys:
            raise PropMeError(
                f"{path}: {min(ignored_keys)!r} has no effect with [compare]; set it in the compared files"
            )
        self.applied_overrides += [override for override in self.overrides if override.apply(content)]
        config = parse_config(self._resolve_paths(content, Path()), "the command line")
        expander = RunExpander(path, self.output_dir, self._find_shipped_prompts())
        axes: tuple[SweepAxis, ...] = ()
        if config.compare:
            runs = list(self._iter_compared_runs(config, path, parent_paths))
        elif config.sweep:
            runs, axes = self._expand_sweep(content, expander, path)
        else:
            runs = list(expander.iter_runs(config))

        if not runs:
            raise PropMeError(f'{path} names no corpus; add [corpora.NAME] with data = "DIR" or index = "DIR"')
        if len({str(run.directory).casefold() for _, run in runs}) < len(runs):
            raise PropMeError(
                f"{path}: two runs would share a directory; use names that differ beyond case and symbols"
            )
        output_directory = expander.directory if len(runs) > 1 else runs[0][1].directory
        return Experiment(config.title or path.stem, output_directory, dict(runs), axes=axes)

    def _iter_compared_runs(
        self, config: ExperimentConfig, path: Path, parent_paths: tuple[Path, ...]
    ) -> Iterator[tuple[str, RunSpec]]:
        for label, target in config.compare.items():
            runs = self._load_experiment(target, path.parent, (*parent_paths, path)).runs
            yield from ((f"{label}: {name}" if len(runs) > 1 else label, run) for name, run in runs.items())

    def _expand_sweep(
        self, content: TomlTable, expander: RunExpander, path: Path
    ) -> tuple[list[tuple[str, RunSpec]], tuple[SweepAxis, ...]]:
        """Return the labelled runs of all sweep points, and an axis for each swept key."""
        points = sweeps.expand_points(content["sweep"], path)
        axes = tuple(SweepAxis(".".join(override.keys), [], []) for override in points[0])
        runs = []
        for point in points:
            point_label = sweeps.format_point(point)
            point_runs = list(expander.iter_runs(self._build_point_config(point, content, path), point_label))
            for label, run in point_runs:
                name = label if len(point_runs) > 1 else ""
                runs.append((_join_labels(name, point_label), run))
                for axis, axis_override in zip(axes, point, strict=True):
                    other_overrides = tuple(override for override in point if override is not axis_override)
                    axis.values.append(sweeps.format_value(axis_override.value))
                    axis.series.append(_join_labels(name, sweeps.format_point(other_overrides)))
        return runs, axes

    def _build_point_config(self, point: sweeps.SweepPoint, content: TomlTable, path: Path) -> ExperimentConfig:
        """Return the config at `point`. Raise if a swept key has no effect, since its runs would be identical."""
        content = copy.deepcopy(content)
        for override in point:
            key = ".".join(override.keys)
            if any(cli_override.keys == override.keys for cli_override in self.overrides):
                raise PropMeError(f"{path} sweeps {key}; change its values with --set 'sweep.{key}=[...]'")
            if not override.apply(content):
                raise PropMeError(f"{path}: sweep.{key} names no model or corpus of the experiment; check its name")
        config = parse_config(content, f"{path}, [sweep]")
        sweeps.check_sampling(point, config, path)
        return config

    def _find_file(self, target: str, base_directory: Path, parent_paths: tuple[Path, ...]) -> Path:
        path = base_directory / Path(target).expanduser()
        if path.suffix.lower() != ".toml":
            path = self.root_directory / "presets" / f"{target}.toml"
        if not path.is_file():
            message_prefix = f"{parent_paths[-1]}: " if parent_paths else ""
            raise PropMeError(
                f"{message_prefix}{target} is neither a .toml file nor a preset; --list shows the presets"
            )
        if path.resolve() in map(Path.resolve, parent_paths):
            raise PropMeError(f"{path} extends or compares itself through {parent_paths[-1]}; remove the cycle")
        return path

    def _read_file(self, path: Path, parent_paths: tuple[Path, ...]) -> TomlTable:
        """Return the content of `path`, merged over the content of the file that it extends."""
        try:
            content = tomllib.loads(read_text(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise PropMeError(
                f"{path}: invalid TOML: {error}; use ASCII quotes, and 'single quotes' for paths"
            ) from None
        check_format_version(content, path)
        base = parse_config(self._resolve_paths(content, path.parent), str(path)).extends
        if base is None:
            return content
        parent_paths = (*parent_paths, path)
        inherited = self._read_file(self._find_file(base, path.parent, parent_paths), parent_paths)
        return merge_tables(inherited | {"title": None}, content)

    def _resolve_paths(self, content: TomlTable, base_directory: Path) -> TomlTable:
        """Resolve the paths in `content` in place. Values of the wrong type are left for `parse_config` to reject."""
        if isinstance(content.get("authors_data"), str):
            content["authors_data"] = resolve_path(content["authors_data"], base_directory)
        if isinstance(content.get("sweep"), dict):
            sweep_tables = [
                self._resolve_sweep_paths(*override, base_directory)
                for override in sweeps.iter_swept_keys(content["sweep"])
            ]
            content["sweep"] = reduce(merge_tables, sweep_tables, TomlTable())
        other_tables = [content[key] for key in ("tracing", "verdict") if isinstance(content.get(key), dict)]
        for table in (*_get_subtables(content, "models"), *_get_subtables(content, "corpora"), *other_tables):
            for key, value in table.items():
                if key in ("data", "held_out", "index", "exclude", "values") and isinstance(value, str | list):
                    items = [value] if isinstance(value, str) else value
                    table[key] = [
                        resolve_path(item, base_directory) if isinstance(item, str) else item for item in items
                    ]
                elif key == "private_fields" and isinstance(value, str):
                    table[key] = [value]
                elif key in ("unigram_probs", "clean_output") and isinstance(value, str):
                    table[key] = resolve_path(value, base_directory)
                elif key in ("model", "tokenizer", "ner_model") and isinstance(value, str):
                    table[key] = resolve_model_name(value, base_directory)
                elif key == "prompts" and isinstance(value, dict):
                    value |= {
                        name: self._resolve_prompts(item, base_directory)
                        for name, item in value.items()
                        if type(item) is str
                    }
        return content

    def _resolve_sweep_paths(self, keys: tuple[str, ...], values: object, base_directory: Path) -> TomlTable:
        """Return `values` nested under `keys`, with each value resolved as if it were the key's only value."""
        if isinstance(values, list):
            values = [
                reduce(getitem, keys, self._resolve_paths(nest_value(keys, value), base_directory)) for value in values
            ]
        return dict(nest_value(keys or [""], values))

    def _resolve_prompts(self, name: str, base_directory: Path) -> str:
        return self._find_shipped_prompts().get(name) or resolve_path(name, base_directory)

    def _find_shipped_prompts(self) -> dict[str, str]:
        return {path.stem: str(path) for path in self.root_directory.glob("prompts/*.jsonl")}


def _split_at_commas(targets: Iterable[str]) -> Iterator[str]:
    for target in targets:
        is_file = Path(target).expanduser().is_file()  # A file name may contain a comma.
        yield from [target] if is_file else filter(None, map(str.strip, target.split(",")))


def _split_setting(target: str) -> tuple[str, str | None]:
    """Return `target` without its setting suffix, and that setting or None."""
    base_target, _, suffix = target.rpartition("-")
    return (base_target, suffix) if base_target and suffix in _BUILT_IN_SETTINGS else (target, None)


def _get_subtables(content: TomlTable, key: str) -> list[TomlTable]:
    tables = content.get(key)
    return [table for table in tables.values() if isinstance(table, dict)] if isinstance(tables, dict) else []


def _join_labels(*parts: str) -> str:
    return ", ".join(filter(None, parts))
