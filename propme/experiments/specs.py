"""The resolved form of an experiment file: a set of runs, each of one model on one corpus."""

from pathlib import Path
from typing import NamedTuple

from propme.config.prompts import PromptSettings
from propme.config.verdict import VerdictSettings
from propme.experiments.config import CorpusConfig, ExperimentConfig, ModelConfig
from propme.experiments.locations import ProjectRoots
from propme.experiments.shared_index import SharedIndex
from propme.formats.run_paths import RunDirectory


class RunSpec(NamedTuple):
    """One model on one corpus. With no model, the prompts themselves are traced."""

    title: str
    directory: Path
    model: ModelConfig | None
    corpus: CorpusConfig
    shared_index: SharedIndex | None
    held_out_index: SharedIndex | None
    settings: list[str]
    config: ExperimentConfig
    project: ProjectRoots
    reference: "RunSpec | None" = None  # The run of the reference model on the same corpus and prompts.
    audited_run: "RunSpec | None" = None  # Set in a reference's run: the run whose prompts it uses.

    @property
    def files(self) -> RunDirectory:
        return RunDirectory(self.directory)

    @property
    def should_generate(self) -> bool:
        return self.model is not None and not self.config.authors_data

    @property
    def has_extraction(self) -> bool:
        return self.should_generate and "prefix" in self.settings

    @property
    def has_unseen_prefixes(self) -> bool:
        return self.has_extraction and self.held_out_index is not None

    @property
    def verdict(self) -> VerdictSettings | None:
        table = self.config.verdict
        return None if table is None else VerdictSettings.from_attributes(table)

    @property
    def held_out_directory(self) -> Path:
        """The directory of the held-out index, which the run must have."""
        assert self.held_out_index
        return self.held_out_index.directory

    def get_prompt_count(self, setting: str) -> int:
        table = self.config.prompts
        return table.counts.get(setting) or PromptSettings.from_attributes(table).count

    def with_settings(self, settings: list[str]) -> "RunSpec":
        reference = self.reference.with_settings(settings) if self.reference else None
        return self._replace(settings=settings, reference=reference)


class SweepAxis(NamedTuple):
    """A swept key. `values` and `series` have one entry for each run of the experiment."""

    key: str
    values: list[str]
    series: list[str]  # The label of each run without this key.


class Experiment(NamedTuple):
    """The runs that are analyzed and reported together."""

    title: str
    directory: Path  # For tables, plots and the report. With one run, it is that run's directory.
    runs: dict[str, RunSpec]  # By label, without the runs of reference models.
    is_single_setting: bool = False  # If True, the plots and reports that cover all settings are not rewritten.
    axes: tuple[SweepAxis, ...] = ()

    @property
    def settings(self) -> list[str]:
        """The settings that are common to all runs."""
        first_run, *other_runs = self.runs.values()
        return [name for name in first_run.settings if all(name in run.settings for run in other_runs)]

    @property
    def has_scores(self) -> bool:
        """Whether stage 05 can compute a propensity (the prefix setting and another) or compare with a control."""
        if "prefix" in self.settings and len(self.settings) > 1:
            return True
        return not self.is_single_setting and all(
            run.has_extraction or run.held_out_index or run.reference for run in self.runs.values()
        )

    @property
    def runs_with_references(self) -> list[RunSpec]:
        return [run_spec for run in self.runs.values() for run_spec in (run, run.reference) if run_spec]

    @property
    def absent_parts(self) -> list[str]:
        """The --without values for the parts that no run has, since stale files of those parts may exist."""
        runs = self.runs.values()
        present = {
            "human_text": any(run.held_out_index for run in runs),
            "unseen_prefixes": any(run.has_unseen_prefixes for run in runs),
            "extraction": any(run.has_extraction for run in runs),
        }
        return [part for part, is_present in present.items() if not is_present]
