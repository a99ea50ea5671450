"""Plot one run: each metric with its chance level, propensity, extraction, span lengths and novelty.

    python memorization_experiment/plot_memorization_results.py --run-dir outputs/quickstart

Each figure is saved as PNG and PDF, and overview.png summarizes them on one page.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, plot_command, run_main, target_flags
from propme.errors import PropMeError


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    target_flags.add_figures(parser, "the run directory")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    for study in plot_command.read_studies(args, is_comparison=False):
        if len(study.runs) > 1:
            raise PropMeError("this script plots one run; for several runs, use plot_comparison_overviews.py")
        from propme.reporting.plots.figures import build_run_figures

        plot_command.plot_study(
            study,
            args,
            lambda runs, title: build_run_figures(next(iter(runs.values())), title),
            default_directory=next(iter(dict(args.runs).values()), Path()),
            include_k_eidetic=True,
        )


if __name__ == "__main__":
    run_main(main)
