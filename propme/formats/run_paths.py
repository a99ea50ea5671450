"""The file paths of a run. A run is one model on one corpus, with one directory per setting."""

import re
from pathlib import Path
from typing import NamedTuple

from propme.runtime.fs import get_sibling_path

TABLE_SUFFIXES = (".csv", ".md", ".tex")


class RunDirectory(NamedTuple):
    """The output directory of a run, or of a comparison, which has scores, figures and a report but no settings."""

    path: Path

    @classmethod
    def from_summary_path(cls, summary_path: Path) -> "RunDirectory":
        """Return the run for which `get_summary_path` gives `summary_path`."""
        return cls(summary_path.resolve().parent.parent)

    def _get_path(self, setting: str, suffix: str) -> Path:
        return self.path / setting / f"{setting}_{suffix}"

    def get_prompts_path(self, setting: str) -> Path:
        return self._get_path(setting, "prompts.jsonl")

    def get_generations_path(self, setting: str) -> Path:
        return self._get_path(setting, "generations.json")

    def get_results_path(self, setting: str) -> Path:
        return self._get_path(setting, "results.jsonl.zst")

    def get_summary_path(self, setting: str) -> Path:
        return self._get_path(setting, "summary.json")

    def get_trace_paths(self, setting: str) -> list[Path]:
        """Return the tracing outputs of `setting` that stage 05 reads."""
        summary_path = self.get_summary_path(setting)
        return [
            summary_path,
            self.get_results_path(setting),
            get_per_generation_path(summary_path),
            get_exact_lengths_path(summary_path),
        ]

    def list_traced_settings(self) -> list[str]:
        """Return the settings that have a summary in this directory."""
        return [
            directory.name
            for directory in sorted(self.path.iterdir())
            if self.get_summary_path(directory.name).is_file()
        ]

    def get_human_text_path(self, setting: str) -> Path:
        """Return the path of the held-out excerpts for `setting`. It exists only under `human_text`."""
        return self._get_path(setting, "stretches.jsonl")

    @property
    def uncounted_prefixes_path(self) -> Path:
        """Prefixes sampled without an index. A scan counts their copies and writes the setting's prompts."""
        return self._get_path("prefix", "uncounted.jsonl")

    @property
    def scan_jobs_path(self) -> Path:
        """The --jobs file. It is hidden, so that corpus discovery skips it."""
        return self.path / ".scan_jobs.jsonl"

    @property
    def extraction_path(self) -> Path:
        return self.path / "extraction.json"

    @property
    def record_sample_path(self) -> Path:
        """The training and held-out records that the inference attacks use."""
        return self.path / "inference" / "record_sample.jsonl"

    @property
    def record_scores_path(self) -> Path:
        return self.path / "inference" / "record_scores.jsonl"

    @property
    def membership_path(self) -> Path:
        return self.path / "inference" / "membership.json"

    @property
    def memorized_spans_path(self) -> Path:
        return self.path / "inference" / "memorized_spans.json"

    @property
    def personal_values_path(self) -> Path:
        """The personal values of the sampled records, in plain text."""
        return self.path / "inference" / "personal_values.json"

    @property
    def value_probes_path(self) -> Path:
        """One model's responses to the attacks on personal values."""
        return self.path / "inference" / "value_probes.json"

    @property
    def reference_value_probes_path(self) -> Path:
        """The reference's responses. They depend on the audited model's, so they are in that model's directory."""
        return self.path / "inference" / "reference_value_probes.json"

    @property
    def value_attacks_path(self) -> Path:
        return self.path / "inference" / "value_attacks.json"

    @property
    def human_text(self) -> "RunDirectory":
        """The control directory with held-out text of the same lengths as each setting's generations."""
        return RunDirectory(self.path / "human_text")

    @property
    def unseen_prefixes(self) -> "RunDirectory":
        """The control directory with the prompts, generations and extraction file of held-out prefixes."""
        return RunDirectory(self.path / "unseen_prefixes")

    @property
    def scores_path(self) -> Path:
        return self.path / "propensity.json"

    @property
    def verdict_path(self) -> Path:
        return self.path / "verdict.json"

    @property
    def records_path(self) -> Path:
        return self.path / "records.csv"

    @property
    def failing_records_path(self) -> Path:
        return self.path / "failing_records.json"

    @property
    def verdict_output_paths(self) -> list[Path]:
        """The files that show a verdict. verdict.json is last, so that it is written and deleted last."""
        return [self.records_path, self.report_path, get_figures_page_path(self.report_path), self.verdict_path]

    @property
    def figures_directory(self) -> Path:
        return self.path / "figures"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"


def get_replaced_generations_path(generations_path: Path, version: str) -> Path:
    """Return the backup path for a superseded `version` of a generations file."""
    return get_sibling_path(generations_path, f".replaced-{version}.json")


def get_per_generation_path(summary_path: Path) -> Path:
    """Return the path of a summary's per-generation table."""
    return get_sibling_path(summary_path, "_per_generation.json")


def get_findings_path(summary_path: Path) -> Path:
    """Return the path of a summary's findings table."""
    return get_sibling_path(summary_path, "_findings.csv")


def get_known_values_path(summary_path: Path) -> Path:
    """Return the path of the keys of a summary's known values. It exists only if the run has known values."""
    return get_sibling_path(summary_path, "_known_values.json")


def get_exact_lengths_path(summary_path: Path) -> Path:
    """Return the path of a summary's exact span length distribution."""
    return get_sibling_path(summary_path, "_spans_length_exact.json")


def get_chart_path(scores_path: Path) -> Path:
    """Return the path of the chart of a scores file."""
    return get_sibling_path(scores_path, "_plot.png")


def get_score_table_paths(scores_path: Path) -> list[Path]:
    """Return the path of a scores file's table for each of `TABLE_SUFFIXES`."""
    return [get_sibling_path(scores_path, f"_table{suffix}") for suffix in TABLE_SUFFIXES]


def to_file_stem(key: str) -> str:
    """Return `key` with each non-word character replaced by an underscore."""
    return re.sub(r"\W", "_", key)


def get_figure_paths(directory: Path, stem: str) -> list[Path]:
    """Return the PNG and PDF paths of the figure `stem`."""
    return [directory / f"{stem}.png", directory / f"{stem}.pdf"]


def get_sweep_stem(key: str) -> str:
    """Return the file stem of the figure for the sweep over `key`."""
    return f"sweep_{to_file_stem(key)}"


def get_sweep_paths(directory: Path, key: str) -> list[Path]:
    """Return the PNG and PDF paths of the figure for the sweep over `key`."""
    return get_figure_paths(directory, get_sweep_stem(key))


def get_figures_page_path(report_path: Path) -> Path:
    """Return the path of a report's figures page."""
    return get_sibling_path(report_path, "_figures.html")
