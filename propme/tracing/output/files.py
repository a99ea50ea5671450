"""Write the output files of a trace: results, summary, per-generation table, span lengths and findings."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from propme.config.tracing import TraceSettings
from propme.formats.known_values import KnownValuesFile
from propme.formats.marker import write_marked_json
from propme.formats.per_generation import write_table
from propme.formats.run_paths import (
    get_exact_lengths_path,
    get_findings_path,
    get_known_values_path,
    get_per_generation_path,
)
from propme.runtime.format_version import FORMAT_VERSION
from propme.runtime.fs import atomic_outputs, commit_file, is_stream
from propme.runtime.parallel import WorkerPool
from propme.tracing.output.findings_file import FindingsWriter
from propme.tracing.output.masking import MaskLevel
from propme.tracing.summary import Measurements, Summarizer


class TraceOutputs(NamedTuple):
    """The output paths of a trace."""

    results: Path
    summary: Path
    exact_lengths: Path
    mask_level: MaskLevel  # Of the findings table.

    @classmethod
    def from_paths(
        cls,
        results_path: Path,
        summary_path: Path,
        exact_lengths: Path | None = None,
        mask_level: MaskLevel = "secrets",
    ) -> "TraceOutputs":
        return cls(results_path, summary_path, exact_lengths or get_exact_lengths_path(summary_path), mask_level)

    @property
    def findings(self) -> Path:
        return get_findings_path(self.summary)

    @property
    def known_values(self) -> Path:
        return get_known_values_path(self.summary)

    @property
    def journal_base_path(self) -> Path:
        """The path from which the journal's is derived: `results`, or `summary` if `results` is a stream."""
        return (self.summary if is_stream(self.results) else self.results).resolve()

    def get_paths(self) -> list[Path]:
        sibling_paths = [self.exact_lengths, get_per_generation_path(self.summary), self.findings, self.known_values]
        return [self.results, self.summary, *sibling_paths, get_part_path(self.results)]


def get_part_path(results_path: Path) -> Path:
    """Return the path of the part file that accompanies `results_path`."""
    return results_path.with_name(f"{results_path.name}.part.json")


def write_outputs(
    outputs: TraceOutputs,
    results_path: Path,
    all_measurements: Iterable[Measurements],
    provenance: dict[str, Any],
    pool: WorkerPool,
    known_values: KnownValuesFile | None,
    version: int = FORMAT_VERSION,
) -> dict[str, Any]:
    """Move `results_path` to `outputs.results`, write the findings and the summary, and return the summary.

    `results_path` is in a scratch directory, and is complete once `all_measurements` is exhausted. `version` is its
    format version.
    """
    settings = msgspec.convert(provenance["settings"], TraceSettings)
    summarizer = Summarizer(settings)
    findings = FindingsWriter(results_path.parent, settings, outputs.mask_level, pool)
    for measurements in all_measurements:
        summarizer.add(measurements)
        findings.add(measurements)

    table, directory = summarizer.build_table(), outputs.summary.parent
    with atomic_outputs() as staged:
        commit_file(results_path, staged.stage(outputs.results))
        if summarizer.is_checked_for_leaks:
            findings.write(staged.stage(outputs.findings), known_values)
        else:  # An empty table would imply zero leaks, and an existing table is from another run.
            staged.stage_deletion(outputs.findings)
        if known_values:
            write_marked_json(staged.stage(outputs.known_values), known_values)
        elif outputs.known_values.is_file():
            staged.stage_deletion(outputs.known_values)
        exact_lengths = {"format_version": FORMAT_VERSION, **summarizer.build_length_histogram()}
        write_marked_json(staged.stage(outputs.exact_lengths), exact_lengths)
        summary = {"format_version": version} | summarizer.build_summary(
            table,
            spans_length_exact_output_path=str(outputs.exact_lengths),
            results_output_path=os.path.relpath(outputs.results, directory),
            per_generation_fingerprint=write_table(staged.stage(get_per_generation_path(outputs.summary)), table),
            provenance=provenance,
        )
        write_marked_json(staged.stage(outputs.summary), summary)
    return summary
