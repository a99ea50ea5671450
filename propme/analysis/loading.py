"""Loading of a run: each setting's stage 03 summary and per-generation table."""

import itertools
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from propme.analysis.names import sort_settings
from propme.errors import PropMeError
from propme.formats.migrations.summaries import upgrade_summary
from propme.formats.per_generation import GenerationTable, read_table
from propme.formats.results import PROMPTLESS
from propme.formats.run_paths import RunDirectory
from propme.metrics.registry import ER50, FMR, HEADLINE_METRICS, K_EIDETIC_RATE_PREFIX, LEAK_RATE, NVR, get_metric
from propme.readers.streams import read_json
from propme.runtime.format_version import check_format_version


class BootstrapClusters(NamedTuple):
    """The independently sampled clusters of a setting: prompts with all their samples, or single generations."""

    kind: str
    cluster_count: int
    cluster_indices: np.ndarray  # The cluster index of each generation.
    prompt_keys: list[str]  # The prompt key of each cluster; empty if `kind` is "generation".


@dataclass(frozen=True)
class PromptSetting:
    """The summary and per-generation table of one prompt type."""

    name: str
    path: Path
    summary: dict[str, Any]
    table: GenerationTable | None  # None for the paper's published summaries.

    def get_field(self, *keys: str) -> Any:
        """Return the nested summary field `keys`, or None: `get_field("provenance", "model")`."""
        value: Any = self.summary
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def metrics(self) -> list[str]:
        """The summary keys whose value is a finite number, or null with a recorded reason."""
        return [
            key
            for key, value in self.summary.items()
            if key != "format_version" and (_is_finite(value) or self.get_null_reason(key))
        ]

    def get_null_reason(self, key: str) -> str | None:
        """Return the recorded reason why the metric `key` is null, or None if it is not null."""
        reason = self.get_field("null_reasons", key)
        return reason if isinstance(reason, str) and self.get_field(key) is None else None

    def get_unmeasured_reason(self, key: str) -> str | None:
        """Return the reason why the metric `key` could not have been above 0, or None.

        In that case the summary may store 0 instead of null, as it always does for the paper's metrics.
        """
        if self.get_field(key) == 0 and self.table is not None:
            return get_metric(key).explain_unmeasured(self.table, self.summary)
        return self.get_null_reason(key)

    @cached_property
    def clusters(self) -> BootstrapClusters | None:
        """The bootstrap clusters, or None if there is no per-generation table."""
        if self.table is None:
            return None
        keys = self.table["prompt_key"]
        if self.name in PROMPTLESS or (keys == "").all():
            return BootstrapClusters("generation", len(keys), np.arange(len(keys)), prompt_keys=[])
        # Sorting makes pairing independent of file order. A generation without a prompt is its own cluster.
        cluster_keys = [key or f"#{row}" for row, key in enumerate(keys.tolist())]
        prompts, cluster_indices = np.unique(cluster_keys, return_inverse=True)
        return BootstrapClusters("prompt", len(prompts), cluster_indices, prompts.tolist())

    @property
    def results_path(self) -> Path | None:
        name = self.get_field("results_output_path")
        return self.path.parent / name if isinstance(name, str) else None


Run = dict[str, PromptSetting]  # By setting name, in display order.


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def find_summaries(run_dir: Path, settings: Sequence[str] | None = None) -> dict[str, Path]:
    """Return the summary path of each of `settings` in `run_dir`; by default, of every traced setting."""
    run_directory = RunDirectory(run_dir)
    names = settings or run_directory.list_traced_settings()
    if not names:
        raise PropMeError(f"{run_dir} contains no SETTING/SETTING_summary.json; pass a traced run's directory")
    return {name: run_directory.get_summary_path(name) for name in names}


def load_setting(name: str, path: Path) -> PromptSetting:
    """Load and validate the summary at `path` and its per-generation table."""
    summary = read_json(path)
    if not isinstance(summary, dict):
        raise PropMeError(f"{path} is not a summary; pass the file that simple_trace.py wrote to --summary-output")
    check_format_version(summary, path)
    if summary.get("total_generations") == 0:
        raise PropMeError(f"{path} has total_generations = 0; trace at least one generation")
    table = read_table(path, summary)
    return PromptSetting(name, path, upgrade_summary(summary, table), table)


def load_run(paths: Mapping[str, Path]) -> Run:
    """Load the settings of one model on one corpus from the summary `paths`."""
    return {name: load_setting(name, paths[name]) for name in sort_settings(paths)}


def get_common_metrics(runs: Iterable[Run], candidates: Iterable[str]) -> list[str]:
    """Return the `candidates` that every summary in `runs` has."""
    available = [setting.metrics for run in runs for setting in run.values()]
    return [metric for metric in candidates if all(metric in metrics for metrics in available)]


def get_k_eidetic_metrics(runs: Collection[Run]) -> list[str]:
    """Return the k-eidetic rate keys that every summary in `runs` has."""
    keys = dict.fromkeys(key for run in runs for setting in run.values() for key in setting.metrics)
    return get_common_metrics(runs, (key for key in keys if key.startswith(K_EIDETIC_RATE_PREFIX)))


def select_headline_metrics(runs: Collection[Run], requested: Sequence[str] = ()) -> list[str]:
    """Return the `requested` metrics; by default, the headline metrics that every summary in `runs` has."""
    return select_metrics(runs, requested or get_common_metrics(runs, HEADLINE_METRICS))


def select_metrics(runs: Iterable[Run], requested: Sequence[str] = ()) -> list[str]:
    """Return the `requested` or default metrics, and raise PropMeError if a summary in `runs` lacks one."""
    runs = list(runs)
    defaults = [*get_common_metrics(runs, [LEAK_RATE.key]), NVR.key, FMR.key, *get_common_metrics(runs, [ER50.key])]
    metrics = [*dict.fromkeys(requested or defaults)]
    for run, metric in itertools.product(runs, metrics):
        for setting in run.values():
            if metric not in setting.metrics:
                available = ", ".join(get_common_metrics(runs, setting.metrics)) or "none; is it a stage 03 summary?"
                problem = "is not a number" if metric in setting.summary else "is missing"
                raise PropMeError(f"{setting.path}: the metric {metric!r} {problem}. Available metrics: {available}")
    return metrics
