"""The corpus scans that trace runs with `index = false`. One scan serves all runs with the same corpus and flags."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from propme.experiments.run_steps import RunStepBuilder, get_trace_outputs
from propme.experiments.specs import RunSpec
from propme.experiments.step_flags import get_tracing_flags, get_value_paths, to_flags
from propme.experiments.steps import Step
from propme.formats.results import PROMPTLESS
from propme.formats.run_paths import RunDirectory
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import write_jsonl


@dataclass(frozen=True, kw_only=True)
class ScanStep(Step):
    """A corpus scan. It writes `jobs` to the --jobs file before it runs."""

    jobs: dict[Path, dict[str, Any]] = field(default_factory=dict)  # By the first output of each job.

    @contextmanager
    def record_execution(self) -> Iterator[list[str]]:
        write_jsonl(self.runtime_options["jobs"], self.jobs.values())
        with super().record_execution() as messages:
            yield messages


class _ScanJob(NamedTuple):
    record: dict[str, Any]  # One line of the --jobs file.
    source: Path
    outputs: list[Path]


def build_scan_steps(builders: Iterable[RunStepBuilder]) -> list[ScanStep]:
    """Return one scan step for each group of runs in `builders` with the same corpus and tracing settings."""
    scans_by_fingerprint: dict[str, ScanStep] = {}
    for builder in builders:
        scan = _build_empty_scan_step(builder)
        scan = scans_by_fingerprint.setdefault(compute_fingerprint(scan.options, scan.inputs), scan)
        for record, source, outputs in _iter_scan_jobs(builder):
            if outputs[0] not in scan.jobs:
                scan.jobs[outputs[0]] = record
                scan.inputs.append(source)
                scan.outputs.extend(outputs)
    return list(scans_by_fingerprint.values())


def _build_empty_scan_step(builder: RunStepBuilder) -> ScanStep:
    run, corpus, table = builder.run, builder.run.corpus, builder.run.config.tracing
    return ScanStep(
        script="simple_trace",
        options=builder.corpus_flags | get_tracing_flags(run) | to_flags(table, "limit"),
        runtime_options={
            **to_flags(table, "num_workers"),
            **to_flags(corpus, "memory_gib", "scheduler"),
            **to_flags(table, "enable_print", "values"),
            "unigram_probs_path": corpus.unigram_probs,
            "jobs": run.files.scan_jobs_path,
        },
        inputs=[*corpus.unigram_paths, *get_value_paths(run)],
        outputs=[],
        always_runs=table.enable_print,
    )


def _iter_scan_jobs(builder: RunStepBuilder) -> Iterator[_ScanJob]:
    run, human_text = builder.run, builder.run.files.human_text
    for setting in run.settings:
        is_ordinary = run.should_generate and setting not in ("prefix", *PROMPTLESS)
        prompts_path = builder.get_prompts_path(setting) if is_ordinary else None
        yield _build_trace_job(run, builder.get_traced_path(setting), run.files, setting, prompts=prompts_path)
        if run.held_out_index:
            yield _build_trace_job(run, human_text.get_human_text_path(setting), human_text, setting)
    if run.has_extraction:
        yield _build_count_job(builder.get_prompts_path("prefix"), run.files)
    if run.has_unseen_prefixes:
        yield _build_count_job(builder.unseen_prefixes_path, run.files.unseen_prefixes)


def _build_trace_job(
    run: RunSpec, dataset: Path, files: RunDirectory, setting: str, **extra_fields: object
) -> _ScanJob:
    record = {
        "dataset": dataset,
        "results_output": files.get_results_path(setting),
        "summary_output": files.get_summary_path(setting),
    }
    return _ScanJob(record | extra_fields, dataset, get_trace_outputs(run, files, setting))


def _build_count_job(prefixes_path: Path, files: RunDirectory) -> _ScanJob:
    output = files.get_prompts_path("prefix")
    return _ScanJob({"prefixes": prefixes_path, "counted_output": output}, prefixes_path, [output])
