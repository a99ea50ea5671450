"""The flags that select presets and experiment files, for the runner, stage 05 and the plot scripts."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from propme.cli import summary_flags
from propme.cli.command import get_script_path
from propme.errors import PropMeError
from propme.experiments.loader import ExperimentLoader
from propme.experiments.overrides import Override
from propme.experiments.specs import Experiment
from propme.formats.run_paths import RunDirectory
from propme.runtime.terminal import to_single_line

if TYPE_CHECKING:
    from propme.analysis.study import Study


def add_targets(parser: argparse.ArgumentParser) -> None:
    """Add the TARGET arguments, --list, --dry-run and --output-dir."""
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help="A preset, a group of them, or your own .toml file."
    )
    parser.add_argument("--list", action="store_true", help="List the presets.")
    parser.add_argument("--dry-run", action="store_true", help="Print the actions without executing them.")
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path("outputs"),
        metavar="DIR",
        help="The parent directory of every target's outputs.",
    )


def add_figures(parser: argparse.ArgumentParser, default_location: str) -> None:
    """Add all flags of a plot script. `default_location` describes the default of --figures-dir in the help."""
    add_targets(parser)
    summary_flags.add_summaries(parser)
    summary_flags.add_metrics(parser, "the leak rate, NVR, FMR, extraction_rate_50 and ALS")
    summary_flags.add_intervals(parser)
    parser.add_argument(
        "--figures-dir",
        type=Path,
        metavar="DIR",
        help=f"The output directory of the figures. (default: figures/ in {default_location})",
    )
    parser.add_argument("--title", metavar="TEXT", help="The title of the overview figure.")


def create_loader(args: argparse.Namespace, overrides: Sequence[Override] = ()) -> ExperimentLoader:
    """Return a loader for the bundled presets that writes under `args.output_dir` and applies `overrides`."""
    return ExperimentLoader(get_script_path("run").parent, args.output_dir, overrides)


def print_presets(args: argparse.Namespace) -> None:
    """Print the name and title of each preset."""
    for name, title in create_loader(args).read_preset_titles().items():
        print(f"{name:<40}{title}")


def print_groups(args: argparse.Namespace) -> None:
    """Print the name and the members of each group of presets."""
    for name, members in create_loader(args).read_groups().items():
        print(f"{name:<40}Group: {', '.join(members)}")


def read_studies(
    args: argparse.Namespace, *outputs: Path | None, group_filter: Callable[[Experiment], bool]
) -> "list[Study]":
    """Return one study for each target in `args`, or a single study of the runs or summaries that it selects.

    outputs: the values of the script's output flags, which must be unset if there are several targets.
    group_filter: selects the members of a group that the script can process.
    """
    from propme.analysis.study import Study

    runs = summary_flags.read_runs(args)
    if bool(runs) == bool(args.targets):
        raise PropMeError("give one of: a TARGET, --run-dir DIR, or summaries such as --prefix-summary FILE")
    if runs:
        return [Study(runs, swept=args.swept)]

    experiments = create_loader(args).load_all(args.targets, group_filter)
    if not experiments:
        raise PropMeError(f"{args.targets[0]} has no member that this script supports; --list shows the presets")
    if len(experiments) > 1 and any(outputs):
        raise PropMeError("several targets cannot share an output; omit the output flag to use each target's directory")
    studies = []
    for target, experiment in experiments.items():
        directories = {label: run.directory for label, run in experiment.runs.items()}
        runs = summary_flags.find_runs(
            directories, args.settings or experiment.settings, _add_default_controls(args, experiment)
        )
        is_swept = args.swept or bool(experiment.axes)
        studies.append(Study(runs, target, experiment.title, RunDirectory(experiment.directory), is_swept))
    return studies


def _add_default_controls(args: argparse.Namespace, experiment: Experiment) -> argparse.Namespace:
    """Return a copy of `args` in which the controls default to those of `experiment`."""
    default_references = [(label, run.reference.directory) for label, run in experiment.runs.items() if run.reference]
    references = args.reference_of if args.reference_of or args.reference else default_references
    excluded_parts = [*args.without, *experiment.absent_parts]
    return argparse.Namespace(**vars(args) | {"reference_of": references, "without": excluded_parts})


def print_dry_run(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Print the `inputs` that a script would read, marking missing ones, and the `outputs` that it would write."""
    for path in inputs:
        print(to_single_line(f"would read {path}" if path.exists() else f"would read {path} (missing)"))
    for path in outputs:
        print(to_single_line(f"would write to {path}"))
