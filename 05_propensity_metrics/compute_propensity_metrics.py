r"""Compute propensities and the excess over chance from stage 03 summaries, with intervals, tables and a chart.

    python 05_propensity_metrics/compute_propensity_metrics.py --prefix-summary prefix_summary.json \
        --generic-summary generic_summary.json --output propensity.json --plot

Controls and extraction.py results are read from the run directory or specified by flags.
Pass several runs (--run LABEL=DIR) to compare models or checkpoints. Prints a table to a terminal, JSON otherwise.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, log_messages, run_main, summary_flags, target_flags
from propme.config.condition import Condition, ConditionResult
from propme.config.verdict import VerdictSettings
from propme.formats.verdict import EXIT_STATUS
from propme.runtime.fs import check_outputs, to_json
from propme.runtime.terminal import to_single_line

if TYPE_CHECKING:
    from propme.analysis.study import Study
    from propme.reporting.score_outputs import FormattedScores, ScoreOutputPaths


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    target_flags.add_targets(parser)
    summary_flags.add_summaries(parser)
    summary_flags.add_metrics(parser, "leak_rate, NVR, FMR and extraction_rate_50, where available")
    summary_flags.add_intervals(parser)
    flags.add_settings(parser, VerdictSettings, "fail_if")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="Write the JSON to FILE, and the CSV, Markdown and LaTeX tables to the same directory.",
    )
    parser.add_argument("--table", action="store_true", help="Print the table even if stdout is not a terminal.")
    parser.add_argument("--plot", action="store_true", help="Write a chart to <output stem>_plot.png.")
    parser.add_argument("--plot-output", type=Path, metavar="FILE", help="Write the chart to FILE (.png, .pdf, .svg).")
    parser.add_argument("--plot-title", metavar="TEXT", help="Title of the chart.")
    return parser.parse_args()


def get_output_paths(study: Study, args: argparse.Namespace) -> ScoreOutputPaths:
    from propme.reporting.score_outputs import ScoreOutputPaths

    scores_path = args.output or (study.output_directory.scores_path if study.output_directory else None)
    return ScoreOutputPaths.from_scores_path(scores_path, args.plot_output, args.plot)


def analyze_study(
    study: Study, condition: Condition | None, args: argparse.Namespace
) -> tuple[FormattedScores, list[ConditionResult]]:
    """Score `study` and write its files. Return its printable scores, and the result of `condition` for each run."""
    from propme.analysis.fail_conditions import evaluate_condition, get_required_metrics
    from propme.analysis.loading import select_metrics
    from propme.analysis.run_warnings import iter_all_warnings
    from propme.reporting.score_outputs import write_score_outputs

    study.require_comparison()
    outputs = get_output_paths(study, args)
    check_outputs(outputs.get_paths(), [*study.inputs, *study.tables])
    runs = study.load_runs()
    metrics = select_metrics(runs.values(), args.metrics)
    if condition:
        metrics = select_metrics(runs.values(), metrics + get_required_metrics(condition))
    scores = study.score_runs(runs, metrics, summary_flags.read_intervals(args))
    results = [evaluate_condition(condition, run_scores) for run_scores in scores.values()] if condition else []
    log_messages(iter_all_warnings(scores))
    formatted_scores = write_score_outputs(scores, outputs, args.plot_title or study.title)
    if outputs.get_paths():
        log_info(f"Wrote {', '.join(map(str, outputs.get_paths()))}")
    return formatted_scores, results


def print_tables(scores_by_target: dict[str, FormattedScores]) -> None:
    for target, scores in scores_by_target.items():
        if len(scores_by_target) > 1:
            print(f"\n{to_single_line(target)}")
        print(f"\n{scores.table}")


def print_json(scores_by_target: dict[str, FormattedScores]) -> None:
    """Print a single study's JSON, or an object keyed by target if there are several."""
    contents = {target: scores.content for target, scores in scores_by_target.items()}
    sys.stdout.buffer.write(to_json(contents if len(contents) > 1 else next(iter(contents.values())), indent=2))


def get_exit_status(results: list[ConditionResult]) -> int:
    if any(result.is_true for result in results):
        return EXIT_STATUS["fail"]
    return EXIT_STATUS["inconclusive" if any(result.is_true is None for result in results) else "pass"]


def main() -> int:
    args = parse_args()
    condition = flags.read_settings(VerdictSettings, args).condition
    if args.list:
        target_flags.print_presets(args)
        return 0
    studies = target_flags.read_studies(
        args, args.output, args.plot_output, group_filter=lambda experiment: experiment.has_scores
    )
    if args.dry_run:
        for study in studies:
            target_flags.print_dry_run(study.inputs, get_output_paths(study, args).get_paths())
        return 0

    scores_by_target, condition_results = {}, []
    for study in studies:
        scores_by_target[study.target], study_results = analyze_study(study, condition, args)
        condition_results += study_results
    if args.table or sys.stdout.isatty():
        print_tables(scores_by_target)
    else:
        print_json(scores_by_target)
    log_messages(result.message for result in condition_results)
    return get_exit_status(condition_results)


if __name__ == "__main__":
    run_main(main)
