"""Plot metrics, propensities and span lengths across models, checkpoints or corpora.

    python memorization_experiment/plot_comparison_overviews.py --run "Before=runs/base" --run "After=runs/tuned"

Each figure is saved as PNG and PDF, and overview.png shows the metrics and propensities.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, plot_command, run_main, target_flags
from propme.errors import PropMeError


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    target_flags.add_figures(parser, "the target's directory or the current directory")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    for study in plot_command.read_studies(args, is_comparison=True):
        if len(study.runs) < 2:
            raise PropMeError("this script compares two runs or more; for one run, use plot_memorization_results.py")
        from propme.reporting.plots.figures import build_comparison_figures

        plot_command.plot_study(study, args, build_comparison_figures)


if __name__ == "__main__":
    run_main(main)
