"""Execution of experiments and audits in a worker process. `args` holds the flags of `runner_flags.add_runner`."""

import argparse
import os
import shlex
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path

from propme.cli import log_error, log_info, log_messages, redirect_to_log
from propme.cli.command import get_script_path
from propme.cli.runner_flags import load_experiments
from propme.cli.script_worker import ScriptWorker
from propme.errors import PropMeError
from propme.experiments.audit import copy_verdict, set_max_new_tokens, write_experiment
from propme.experiments.checks import find_missing_indexes
from propme.experiments.overrides import TomlTable
from propme.experiments.plan import build_plan, select_index_steps, select_model_steps
from propme.experiments.schedule import Scheduler, delete_outdated_verdicts, delete_verdicts, get_verdict_status
from propme.experiments.specs import Experiment
from propme.experiments.steps import ModelStep, Step
from propme.formats.run_paths import RunDirectory, get_figures_page_path
from propme.formats.verdict import EXIT_STATUS, read_verdict
from propme.runtime.terminal import to_single_line


class StageError(Exception):
    """A stage script failed. The script has already printed its error."""


def run_experiments(experiments: list[Experiment], args: argparse.Namespace, only_index: bool = False) -> int:
    """Run the stale steps of `experiments`, or only their index builds, and return the exit status."""
    if not args.dry_run:  # Deleted first, so that a failure cannot leave a stale verdict.
        delete_verdicts(experiments)
    steps = build_plan(experiments)
    if only_index:
        steps = select_index_steps(steps)
    scheduler = Scheduler(args.dry_run, lambda line: print(to_single_line(line), flush=True))
    scheduler.unavailable_paths.update(_check_indexes(experiments, args))

    stdout = sys.stdout
    worker = ScriptWorker(args.python, {"OPENAI_API_KEY": args.api_key} if args.api_key else {})
    # With --next-model, stdout contains only the model name and revision.
    with redirect_stdout(sys.stderr if args.next_model else stdout), closing(worker):
        for step in scheduler.iter_stale_steps(select_model_steps(steps) if args.next_model else steps):
            if args.next_model and isinstance(step, ModelStep):
                print(step.model_name, step.model.revision or "", sep="\n", file=stdout)
                return 0
            command = [args.python, str(get_script_path(step.script)), *step.arguments]
            print(" ".join(map(_quote_argument, command)), flush=True)
            if args.dry_run:
                continue
            delete_outdated_verdicts(step, experiments)
            try:
                _execute_step(step, worker)
            except StageError as error:
                if not args.continue_on_error:
                    log_info(f"Stopped: {error}. Rerun the command to resume.")
                    return 1
                log_info(f"Continuing: {error}.")
                scheduler.unavailable_paths.update(step.outputs)

    if args.dry_run or args.next_model or only_index:
        return 0
    for experiment in experiments:
        report_path = RunDirectory(experiment.directory).report_path
        is_finished = report_path not in scheduler.unavailable_paths
        log_info(f"Done: open {report_path}" if is_finished else f"Not finished: {experiment.title}")
    return 1 if scheduler.unavailable_paths else get_verdict_status(experiments)


def _check_indexes(experiments: list[Experiment], args: argparse.Namespace) -> list[Path]:
    """Raise if an index is missing. With --continue-on-error, log and return the missing directories."""
    missing_directories = [] if args.dry_run else find_missing_indexes(experiments)
    hint = "set the corpus's `data` or `index`, or for a preset pass a flag such as --dynaword-index-dir"
    for directory in missing_directories:
        message = f"there is no index at {directory}; {hint} (see preprocess.md for the presets' indexes)"
        if not args.continue_on_error:
            raise PropMeError(message)
        log_error(message)
    return missing_directories


def _quote_argument(argument: str) -> str:
    """Return `argument` quoted for a shell. One with non-printable characters is hex-escaped."""
    if argument.isprintable():
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


def _execute_step(step: Step, worker: ScriptWorker) -> None:
    with step.record_execution() as messages:
        log_messages(messages)
        status = worker.run(get_script_path(step.script), step.arguments, step.resource)
        if status not in step.success_statuses:
            worker.close()  # State left by the failed step must not affect the next one.
            raise StageError(f"{step.script}.py failed (status {status}) to write {step.outputs[0]}")


def run_audit(content: TomlTable, model_name: str, args: argparse.Namespace) -> int:
    """Run the audit experiment `content`, copy its verdict to `args.output_dir`, and return the exit status."""
    if args.dry_run:
        with tempfile.TemporaryDirectory() as directory:
            set_max_new_tokens(content, _load_audit(content, Path(directory), args))
            return run_experiments([_load_audit(content, Path(directory), args)], args)

    files, log_path = RunDirectory(args.output_dir), args.output_dir / "audit.log"
    experiment = _load_audit(content, args.output_dir, args)
    log_info(f"Auditing {model_name}. The steps are logged to {log_path}")
    with redirect_to_log(log_path):
        if status := run_experiments([experiment], args, only_index=True):
            return status
        set_max_new_tokens(content, experiment)
        status = run_experiments([_load_audit(content, args.output_dir, args)], args)
    if status in EXIT_STATUS.values():
        copy_verdict(RunDirectory(experiment.directory), files)
        print(read_verdict(files.verdict_path).format_for_terminal())
        log_info(f"Open {files.report_path} for the details, and share {get_figures_page_path(files.report_path)}")
    return status


def _load_audit(content: TomlTable, directory: Path, args: argparse.Namespace) -> Experiment:
    """Write `content` to `directory`, and load it with the overrides in `args`."""
    (experiment,) = load_experiments([str(write_experiment(content, directory))], args)
    return experiment
