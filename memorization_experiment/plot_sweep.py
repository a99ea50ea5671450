r"""Plot the headline metrics and extraction rates against a key that is swept across runs.

    python memorization_experiment/plot_sweep.py --run-dir runs/cool --run-dir runs/hot \
        --axis generation.temperature --at 0.5 1.5

The figure is saved as sweep_KEY.png and sweep_KEY.pdf.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, plot_command, run_main, target_flags
from propme.errors import PropMeError


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    target_flags.add_figures(parser, "the target's directory or the current directory")
    sweep_group = parser.add_argument_group("the sweep")
    sweep_group.add_argument("--axis", metavar="NAME", help="The key that was swept, such as generation.temperature.")
    sweep_group.add_argument(
        "--at", nargs="+", metavar="VALUE", help="The key's value in each run, in the order of the runs."
    )
    sweep_group.add_argument(
        "--series", nargs="+", metavar="NAME", help="The series of each run, such as its model's name."
    )
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if not (args.list or (args.axis and args.at)):
        raise PropMeError("--axis (the swept key) and --at (its value in each run) are required")
    for study in plot_command.read_studies(args, is_comparison=True):
        from propme.reporting.plots.sweep import build_sweep_figures, build_sweep_layout

        layout = build_sweep_layout(args.axis, [*study.runs], args.at, args.series)
        plot_command.plot_study(study._replace(swept=True), args, partial(build_sweep_figures, layout))


if __name__ == "__main__":
    run_main(main)
