"""The ordered list of an experiment's steps, from index to report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from propme.experiments.analysis_steps import iter_analysis_steps
from propme.experiments.checks import check_clean_outputs, check_models, check_runs
from propme.experiments.generation_step import link_equivalent_steps
from propme.experiments.inference_steps import InferenceStepBuilder
from propme.experiments.run_steps import RunStepBuilder
from propme.experiments.scan_steps import build_scan_steps
from propme.experiments.shared_index import IndexStep
from propme.experiments.specs import Experiment, RunSpec
from propme.experiments.steps import ModelStep, Step


def build_plan(experiments: Sequence[Experiment]) -> list[Step]:
    """Validate `experiments`, and return their steps in execution order without duplicates."""
    runs = [run for experiment in experiments for run in experiment.runs_with_references]
    check_runs(runs)

    # Runs may share an index, so every index excludes the prompts, held-out data and known values of all runs.
    excluded_paths = sorted(
        {
            name
            for run in runs
            for name in (*run.corpus.prompts.values(), *run.corpus.held_out, *(run.config.tracing.values or ()))
        }
    )
    check_clean_outputs(runs, excluded_paths)
    pre_scan_steps: list[Step] = []
    steps: list[Step] = []
    for experiment in experiments:
        for run in experiment.runs.values():
            for step in _iter_run_steps(run, excluded_paths, bool(run.verdict) and not experiment.is_single_setting):
                # One scan serves every scanned run, so it follows all their steps that do not need its counts.
                is_pre_scan = run.corpus.is_scanned and step.script != "extraction"
                (pre_scan_steps if is_pre_scan else steps).append(step)
            if not experiment.is_single_setting:
                steps += iter_analysis_steps(Experiment(run.title, run.directory, {run.title: run}), excluded_paths)
        if experiment.is_single_setting or len(experiment.runs) > 1:
            steps += iter_analysis_steps(experiment, excluded_paths)
    scan_steps = build_scan_steps(RunStepBuilder(run, excluded_paths) for run in runs if run.corpus.is_scanned)
    steps = link_equivalent_steps(_remove_duplicates([*pre_scan_steps, *scan_steps, *steps]))
    check_models(steps)
    return steps


def _iter_run_steps(run: RunSpec, excluded_paths: list[str], has_verdict: bool) -> Iterator[Step]:
    """Yield the steps of `run` and of its reference, and those of the inference attacks if `has_verdict`.

    The steps that load a model are consecutive, so that they share one worker and its weights.
    """
    builders = [RunStepBuilder(run_spec, excluded_paths) for run_spec in (run, run.reference) if run_spec]
    inference = InferenceStepBuilder(run) if has_verdict else None
    for builder in builders:
        yield from builder.iter_prompt_steps()
    yield from inference.iter_sampling_steps() if inference else ()
    for builder in builders:
        yield from builder.iter_generation_steps()
        yield from inference.iter_model_steps(builder.run) if inference else ()
    for builder in builders:
        yield from builder.iter_tracing_steps()
    yield from inference.iter_result_steps() if inference else ()


def _remove_duplicates(steps: Iterable[Step]) -> list[Step]:
    """Return the first occurrence of each of `steps`. Steps are unhashable, so they are grouped by their paths."""
    steps_by_paths: dict[tuple[Path, ...], list[Step]] = defaultdict(list)
    unique_steps = []
    for step in steps:
        group = steps_by_paths[(*step.outputs, *step.inputs)]
        if step not in group:
            group.append(step)
            unique_steps.append(step)
    return unique_steps


def select_index_steps(steps: Iterable[Step]) -> list[Step]:
    """Return the index builds in `steps`, without those that only repeat an earlier one."""
    return [step for step in steps if isinstance(step, IndexStep) and not step.is_recheck]


def select_model_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the `steps` that run a model and their transitive dependencies, in order."""
    required_paths: set[Path] = set()
    selected_steps = []
    for step in reversed(steps):
        if isinstance(step, ModelStep) or not required_paths.isdisjoint(step.outputs):
            required_paths.update(step.inputs)
            selected_steps.append(step)
    return selected_steps[::-1]
