"""The inputs of one analysis command: each run's summaries, extraction file and controls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from propme.analysis.comparability import (
    require_comparable_controls,
    require_comparable_extraction,
    require_comparable_runs,
)
from propme.analysis.extraction import ExtractionScores, score_extraction
from propme.analysis.loading import Run, find_summaries, load_run, load_setting, select_metrics
from propme.analysis.names import HUMAN_TEXT, PREFIX, REFERENCE, UNSEEN_PREFIXES
from propme.analysis.propensity import Scores, compute_scores
from propme.config.intervals import IntervalSettings
from propme.errors import PropMeError
from propme.formats.extraction import read_extraction_file
from propme.formats.run_paths import RunDirectory, get_per_generation_path


@dataclass(frozen=True)
class RunPaths:
    """The input paths of one run. Each mapping holds a summary path per setting."""

    summaries: dict[str, Path] = field(default_factory=dict)
    human_text: dict[str, Path] = field(default_factory=dict)
    reference: dict[str, Path] = field(default_factory=dict)
    extraction: Path | None = None
    unseen_extraction: Path | None = None
    reference_extraction: Path | None = None

    @property
    def all_summaries(self) -> list[Path]:
        return [*self.summaries.values(), *self.human_text.values(), *self.reference.values()]

    @property
    def inputs(self) -> list[Path]:
        extraction_files = (self.extraction, self.unseen_extraction, self.reference_extraction)
        return [*self.all_summaries, *filter(None, extraction_files)]


def find_run_paths(
    run_dir: Path, settings: Sequence[str] | None = None, reference: Path | None = None, without: Collection[str] = ()
) -> RunPaths:
    """Return the paths in `run_dir` for `settings` (default: all), with those of the controls that exist.

    `without` may contain "human_text", "unseen_prefixes" and "extraction". `reference` is ignored if it is `run_dir`.
    """
    run_directory = RunDirectory(run_dir)
    extraction = None if "extraction" in without else _get_existing_file(run_directory.extraction_path)
    has_only_extraction = extraction and not (settings or run_directory.list_traced_settings())
    summaries = {} if has_only_extraction else find_summaries(run_dir, settings)
    include_unseen = extraction and UNSEEN_PREFIXES not in without
    paths = RunPaths(
        summaries,
        human_text={} if HUMAN_TEXT in without else _find_existing_summaries(run_directory.human_text, summaries),
        extraction=extraction,
        unseen_extraction=_get_existing_file(run_directory.unseen_prefixes.extraction_path) if include_unseen else None,
    )
    return add_reference_paths(paths, reference) if reference and reference.resolve() != run_dir.resolve() else paths


def add_reference_paths(paths: RunPaths, reference: Path) -> RunPaths:
    """Return `paths` plus the corresponding files in `reference`, the reference model's run directory."""
    run_directory = RunDirectory(reference)
    summaries = _find_existing_summaries(run_directory, paths.summaries)
    extraction = paths.reference_extraction or (
        _get_existing_file(run_directory.extraction_path) if paths.extraction else None
    )
    if not (summaries or extraction):
        # Return the nonexistent paths, so that loading reports them instead of silently dropping the reference.
        summaries = {name: run_directory.get_summary_path(name) for name in paths.summaries}
        extraction = run_directory.extraction_path if paths.extraction else None
    return replace(paths, reference=summaries, reference_extraction=extraction)


def _get_existing_file(path: Path) -> Path | None:
    return path if path.is_file() else None


def _find_existing_summaries(run_directory: RunDirectory, settings: Collection[str]) -> dict[str, Path]:
    return {name: path for name in settings if (path := run_directory.get_summary_path(name)).is_file()}


class Study(NamedTuple):
    """The runs of one preset or experiment file, or those specified by flags."""

    runs: dict[str, RunPaths]  # By label.
    target: str = ""  # The preset or the experiment file, if there is one.
    title: str = ""
    output_directory: RunDirectory | None = None  # The target's default output directory.
    swept: bool = False  # Allow incomparable runs; they are displayed but not subtracted.

    @property
    def summaries(self) -> dict[str, dict[str, Path]]:
        """The summary paths by run label, then by setting, excluding controls."""
        return {label: paths.summaries for label, paths in self.runs.items()}

    @property
    def inputs(self) -> list[Path]:
        return [*dict.fromkeys(path for paths in self.runs.values() for path in paths.inputs)]

    @property
    def tables(self) -> list[Path]:
        """The per-generation table path of each summary, including controls."""
        return [get_per_generation_path(path) for paths in self.runs.values() for path in paths.all_summaries]

    def require_comparison(self) -> None:
        """Raise PropMeError if a run has no propensity, no control and no extraction file."""
        for label, paths in self.runs.items():
            has_propensity = PREFIX in paths.summaries and len(paths.summaries) > 1
            if not (has_propensity or paths.extraction or paths.human_text or paths.reference):
                description = f"{label or 'this run'} has only {', '.join(paths.summaries)}"
                raise PropMeError(
                    f"a propensity needs the prefix setting and another, and {description}; add the missing summary"
                )

    def load_runs(self) -> dict[str, Run]:
        """Load each run's settings, without its controls."""
        if self.target and (missing := [path for path in self.inputs if not path.exists()]):
            raise PropMeError(f"{missing[0]} is missing; run run_memorization_experiments.py {self.target} first")
        return {label: load_run(paths) for label, paths in self.summaries.items()}

    def score_runs(
        self, runs: Mapping[str, Run], metrics: Sequence[str], intervals: IntervalSettings
    ) -> dict[str, Scores]:
        """Score `runs`, as returned by `load_runs`, with controls and extraction. Raise if they are not comparable."""
        require_comparable_runs(runs, metrics, self.swept)
        scores = {}
        for label, run in runs.items():
            paths = self.runs[label]
            controls = _load_traced_controls(paths)
            require_comparable_controls(run, controls, metrics)
            select_metrics(controls.values(), metrics)  # Raises if a control lacks one of `metrics`.
            scores[label] = compute_scores(run, metrics, intervals, controls, _load_extraction_scores(paths, intervals))
        return scores


def _load_traced_controls(paths: RunPaths) -> dict[str, Run]:
    # The name HUMAN_TEXT makes the bootstrap cluster by document even for a promptless setting.
    human_text = {name: load_setting(HUMAN_TEXT, path) for name, path in paths.human_text.items()}
    controls = {HUMAN_TEXT: human_text, REFERENCE: load_run(paths.reference)}
    return {control: run for control, run in controls.items() if run}


def _load_extraction_scores(paths: RunPaths, intervals: IntervalSettings) -> ExtractionScores | None:
    if paths.extraction is None:
        return None
    file = read_extraction_file(paths.extraction)
    controls = {}
    for control, path in ((UNSEEN_PREFIXES, paths.unseen_extraction), (REFERENCE, paths.reference_extraction)):
        if path:
            controls[control] = read_extraction_file(path)
            require_comparable_extraction(paths.extraction, file, path, controls[control], control)
    return score_extraction(file, controls, intervals)
