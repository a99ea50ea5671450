"""Write a self-contained HTML report of a run's metrics, leaks and their source documents.

    python 05_propensity_metrics/make_report.py --run-dir outputs/quickstart --output report.html

Pass several runs to compare models or checkpoints. The page needs no server, network or index.
It contains training text, with detected secrets and known values masked. A second page in the same directory,
such as report_figures.html, contains only the metrics and is the one to share.
With --verdict, the pages show the verdict, its attacks and the failing records instead of the generations.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, log_messages, run_main, summary_flags
from propme.errors import PropMeError
from propme.formats.run_paths import RunDirectory, get_figures_page_path
from propme.formats.verdict import read_verdict
from propme.runtime.fs import atomic_outputs, check_outputs, write_text


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    current_directory = RunDirectory(Path())
    parser.add_argument(
        "--output", type=Path, default=current_directory.report_path, metavar="FILE", help="Path of the report."
    )
    parser.add_argument("--title", default="Memorization report", help="Title of the report.")
    parser.add_argument(
        "--note", action="append", default=[], metavar="TEXT", help="Show TEXT at the top of the report."
    )
    parser.add_argument("--verdict", type=Path, metavar="FILE", help="Write an audit's pages for this verdict.json.")
    parser.add_argument("--no-mask", action="store_true", help="Do not mask secrets and personal values.")
    parser.add_argument(
        "--max-text-mb",
        type=flags.make_range_parser(float, 0, 200),
        default=15,
        metavar="MB",
        help="Maximum size of the included generations and excerpts, in megabytes.",
    )
    summary_flags.add_summaries(parser)
    summary_flags.add_metrics(parser, "NVR, FMR, extraction_rate_50 and ALS; leak_rate is always first")
    summary_flags.add_intervals(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.analysis.loading import get_common_metrics, select_headline_metrics
    from propme.analysis.run_warnings import iter_all_warnings
    from propme.analysis.study import Study
    from propme.metrics.registry import LEAK_RATE
    from propme.reporting.html.page import ReportOptions, build_pages

    study = Study(summary_flags.read_runs(args), swept=args.swept)
    runs = study.load_runs()
    if not runs:
        raise PropMeError("no run specified; pass --run-dir DIR, or summary flags such as --prefix-summary FILE")
    if not all(runs.values()):
        raise PropMeError(
            "a report needs a summary of each run; for extraction only, use compute_propensity_metrics.py"
        )
    settings = [setting for run_settings in runs.values() for setting in run_settings.values()]
    metrics_page_path = get_figures_page_path(args.output)
    inputs = [args.verdict, *study.inputs, *study.tables, *(setting.results_path for setting in settings)]
    check_outputs([args.output, metrics_page_path], inputs)
    primary_metrics = get_common_metrics(runs.values(), [LEAK_RATE.key])
    metrics = [*dict.fromkeys(primary_metrics + select_headline_metrics(runs.values(), args.metrics))]
    scores = study.score_runs(runs, metrics, summary_flags.read_intervals(args))

    verdict = read_verdict(args.verdict) if args.verdict else None
    options = ReportOptions(args.title, args.note, not args.no_mask, int(args.max_text_mb * 1e6), verdict)
    pages = build_pages(scores, args.output, options)
    with atomic_outputs() as outputs:
        write_text(outputs.stage(metrics_page_path), pages.metrics_only)
        write_text(outputs.stage(args.output), pages.full)

    log_messages(iter_all_warnings(scores))
    for setting in settings:
        if not (setting.results_path and setting.results_path.is_file()):
            log_info(f"Found no results file for {setting.path}: the report has its metrics but not its generations.")
    size = f"{args.output.stat().st_size / 1e6:.1f} MB"
    log_info(f"Wrote {args.output} ({size}), which contains {pages.content}")
    log_info(f"Wrote {metrics_page_path}, which contains only the metrics and is the page to share")


if __name__ == "__main__":
    run_main(main)
