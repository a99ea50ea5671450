"""Selection of the steps to run, and removal of the verdicts that running them invalidates."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from propme.experiments.generation_step import GenerationStep
from propme.experiments.shared_index import IndexStep
from propme.experiments.specs import Experiment, RunSpec
from propme.experiments.steps import Step
from propme.formats.verdict import EXIT_STATUS, delete_verdict, get_result_paths, read_verdict


class Scheduler:
    """Iterates over a plan, and skips the steps that are up to date or that depend on a failed step."""

    def __init__(self, dry_run: bool, log: Callable[[str], None]) -> None:
        self.dry_run, self.log = dry_run, log
        self.unavailable_paths: set[Path] = set()  # Outputs that are missing or stale because a step failed.
        self._pending_paths: set[Path] = set()  # In a dry run, the outputs of the steps yielded so far.

    def iter_stale_steps(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yield the steps that must run. Each is checked lazily, after the caller has run the previous one."""
        for step in steps:
            if not self.unavailable_paths.isdisjoint(step.inputs):
                self.unavailable_paths.update(step.outputs)
            elif self._pending_paths.isdisjoint(step.inputs) and step.has_empty_input:
                self.log(f"# Nothing to do for {step.outputs[0]}, since {step.required_input} is empty")
                if not (self.dry_run or isinstance(step, GenerationStep)):
                    step.outputs[0].unlink(missing_ok=True)  # It was computed from prompts that no longer exist.
            elif self._pending_paths.isdisjoint(step.inputs) and (reason := step.reuse_outputs(self.dry_run)):
                self.log(f"# {reason}")
            else:
                yield step
                # Only the builder can check whether an index is up to date, so a dry run assumes that it is.
                if self.dry_run and not isinstance(step, IndexStep):
                    self._pending_paths.update(step.outputs)


def delete_verdicts(experiments: Iterable[Experiment]) -> None:
    """Delete the verdict of each run of `experiments` that has a [verdict] table, and its skipped attacks' files."""
    for run in _iter_runs(experiments):
        if run.verdict:
            delete_verdict(run.files)
            for name in run.verdict.skip_attacks:
                get_result_paths(run.files)[name].unlink(missing_ok=True)


def delete_outdated_verdicts(step: Step, experiments: Iterable[Experiment]) -> None:
    """Delete any verdict that make_verdict.py gave a run with no [verdict] table, if `step` changes that run.

    The results of its inference attacks are deleted too, since no step of that run will update them.
    """
    output = step.outputs[0]
    for run in _iter_runs(experiments):
        is_verdict_input = output == run.files.extraction_path or run.directory in output.parent.parents
        if is_verdict_input and not run.verdict:
            delete_verdict(run.files)
            for path in get_result_paths(run.files).values():
                path.unlink(missing_ok=True)


def get_verdict_status(experiments: Iterable[Experiment]) -> int:
    """Return the exit status of the worst verdict. A fail takes precedence over an inconclusive one."""
    runs = _iter_runs(experiment for experiment in experiments if not experiment.is_single_setting)
    statuses = {EXIT_STATUS[read_verdict(run.files.verdict_path).verdict] for run in runs if run.verdict}
    return min(statuses - {0}, default=0)


def _iter_runs(experiments: Iterable[Experiment]) -> Iterator[RunSpec]:
    return (run for experiment in experiments for run in experiment.runs.values())
