"""The steps that the plot scripts share. `target_flags.add_figures` adds their flags."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from propme.cli import log_info, log_messages, summary_flags, target_flags
from propme.formats.run_paths import RunDirectory

if TYPE_CHECKING:
    from propme.analysis.propensity import Scores
    from propme.analysis.study import Study
    from propme.reporting.plots.canvas import FigureSpec


def read_studies(args: argparse.Namespace, is_comparison: bool) -> "list[Study]":
    """Return the studies that `args` selects. With --list, print the presets and return none.

    `is_comparison` selects the members of a group of presets that have several runs, instead of those with one.
    """
    if args.list:
        target_flags.print_presets(args)
        return []
    return target_flags.read_studies(
        args, args.figures_dir, group_filter=lambda experiment: (len(experiment.runs) > 1) == is_comparison
    )


def plot_study(
    study: "Study",
    args: argparse.Namespace,
    build_figures: "Callable[[dict[str, Scores], str], dict[str, FigureSpec]]",
    default_directory: Path = Path(),
    include_k_eidetic: bool = False,
) -> None:
    """Score `study` and save its figures, or only print the paths if `args.dry_run` is set.

    build_figures: takes the scores by run label and the title. Returns figures by file stem, with the main one last.
    default_directory: the parent of figures/ if there is neither a target nor --figures-dir.
    """
    output_directory = args.figures_dir or (study.output_directory or RunDirectory(default_directory)).figures_directory
    if args.dry_run:
        target_flags.print_dry_run(study.inputs, [output_directory])
        return
    from propme.analysis.loading import get_k_eidetic_metrics, select_headline_metrics
    from propme.analysis.run_warnings import iter_all_warnings
    from propme.reporting.plots.canvas import save_figures

    runs = study.load_runs()
    metrics = select_headline_metrics(runs.values(), args.metrics)
    if include_k_eidetic:
        metrics += [metric for metric in get_k_eidetic_metrics(runs.values()) if metric not in metrics]
    scores = study.score_runs(runs, metrics, summary_flags.read_intervals(args))
    log_messages(iter_all_warnings(scores))
    specs = build_figures(scores, args.title or study.title)
    save_figures(specs, output_directory)
    log_info(f"Wrote {len(specs)} figure(s) to {output_directory}; start with {[*specs][-1]}.png")
