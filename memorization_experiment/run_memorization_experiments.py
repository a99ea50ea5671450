"""Run an experiment from index to report, skipping up-to-date steps.

    python memorization_experiment/run_memorization_experiments.py my_experiment.toml

A target is your own TOML file (see docs/experiments.md), or a preset or a group of them (see --list). With a setting
suffix, as in dynaword-generations-generic, only that setting is run. Each stage's command is printed before it
runs, so that you can also run it manually. A flag overrides the file's key of the same name.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, run_main, runner_flags, target_flags
from propme.cli.runner import run_experiments


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__, usage="%(prog)s TARGET [TARGET ...] [options]")
    runner_flags.add_runner(parser)
    return parser.parse_args()


def main() -> int:
    args = parse_args()
    if args.list:
        target_flags.print_presets(args)
        target_flags.print_groups(args)
        return 0
    return run_experiments(runner_flags.load_experiments(args.targets, args), args, args.only_index)


if __name__ == "__main__":
    run_main(main)
