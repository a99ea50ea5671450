"""The steps that compute scores, plots, the verdict and the report from finished runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from propme.experiments.run_steps import RunStepBuilder
from propme.experiments.specs import Experiment, RunSpec
from propme.experiments.step_flags import get_index_flags, to_flags
from propme.experiments.steps import Step
from propme.formats import run_paths
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import EXIT_STATUS, get_result_paths


def iter_analysis_steps(experiment: Experiment, excluded_paths: list[str]) -> Iterator[Step]:
    """Yield the analysis steps of `experiment` in execution order. `excluded_paths` are not part of any corpus."""
    files, title, settings = RunDirectory(experiment.directory), experiment.title, experiment.settings
    inputs = [path for run in experiment.runs_with_references for path in _iter_result_paths(run, settings)]
    run_flags = _get_run_flags(experiment)

    def build_step(script: str, options: dict[str, Any], runtime_options: dict[str, Any], outputs: list[Path]) -> Step:
        return Step(
            script=script,
            options=run_flags | options,
            runtime_options=runtime_options,
            inputs=inputs,
            outputs=outputs,
        )

    if experiment.has_scores:
        outputs = [
            files.scores_path,
            run_paths.get_chart_path(files.scores_path),
            *run_paths.get_score_table_paths(files.scores_path),
        ]
        flags = {"output": files.scores_path, "plot": True, "table": True}
        yield build_step("compute_propensity_metrics", {"plot_title": title}, flags, outputs)

    plot_script = "plot_comparison_overviews" if len(experiment.runs) > 1 else "plot_memorization_results"
    if all(run.config.figures for run in experiment.runs.values()):
        yield build_step(
            plot_script, {"title": title}, {"figures_dir": files.figures_directory}, [files.figures_directory]
        )
    for axis in experiment.axes if len(experiment.runs) > 1 else ():
        series = axis.series if any(axis.series) else []
        options = {"title": title, "axis": axis.key, "at": axis.values, "series": series}
        yield build_step(
            "plot_sweep", options, {"figures_dir": files.path}, run_paths.get_sweep_paths(files.path, axis.key)
        )

    verdict_flags = {}
    for run in experiment.runs.values():
        if run.verdict and run.directory == experiment.directory:
            inference_paths = [files.personal_values_path, *get_result_paths(files).values()]
            yield from _iter_verdict_steps(run, [*inputs, *inference_paths], run_flags, excluded_paths)
            inputs = [*inputs, *inference_paths, files.verdict_path, files.failing_records_path]
            verdict_flags = {"verdict": files.verdict_path}

    report_paths = [files.report_path, run_paths.get_figures_page_path(files.report_path)]
    yield build_step("make_report", {"title": title}, {"output": files.report_path, **verdict_flags}, report_paths)


def _iter_verdict_steps(
    run: RunSpec, inputs: list[Path], run_flags: dict[str, Any], excluded_paths: list[str]
) -> Iterator[Step]:
    """Yield a second index build, then the verdict step of `run`.

    If the data was replaced during generation, that build changes the index, and make_verdict.py rejects the traces.
    """
    assert run.verdict
    corpus_flags = {}
    if run.corpus.data:
        builder = RunStepBuilder(run, excluded_paths)
        yield replace(builder.build_index_step(), inputs=[run.files.extraction_path], is_recheck=True)
        corpus_flags = builder.corpus_flags
    yield Step(
        script="make_verdict",
        options=run_flags | to_flags(run.verdict),
        runtime_options=corpus_flags | get_index_flags(run.corpus),
        inputs=[*inputs, *map(Path, run.corpus.index_directories)],
        outputs=[run.files.verdict_path, run.files.records_path, run.files.failing_records_path],
        success_statuses=tuple(EXIT_STATUS.values()),
    )


def _get_run_flags(experiment: Experiment) -> dict[str, Any]:
    """Return the flags that select the runs of `experiment`.

    `settings` and `without` exclude files that a previous version of the experiment left in the run directories.
    """
    runs = experiment.runs.items()
    return {
        "run": tuple(f"{label}={run.directory}" for label, run in runs),
        "reference_of": tuple(f"{label}={run.reference.directory}" for label, run in runs if run.reference),
        "settings": experiment.settings,
        "without": experiment.absent_parts,
        "swept": bool(experiment.axes),
    }


def _iter_result_paths(run: RunSpec, settings: list[str]) -> Iterator[Path]:
    for setting in settings:
        yield from run.files.get_trace_paths(setting)
        if run.held_out_index:
            yield from run.files.human_text.get_trace_paths(setting)
    if run.has_extraction:
        yield run.files.extraction_path
    if run.has_unseen_prefixes:
        yield run.files.unseen_prefixes.extraction_path
