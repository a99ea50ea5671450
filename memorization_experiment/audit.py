"""Find out whether a fine-tuned model leaks its training data, and so whether it may be released.

    python memorization_experiment/audit.py --model ./adapter --data train.jsonl --held-out val.jsonl

It writes verdict.json, records.csv with the records to remove, and report.html. The exit status is 0 for a pass, 3
for a fail, and 4 if the run could not have detected a leak. Other flags are forwarded to `propme run`.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, run_main, runner_flags
from propme.cli.runner import run_audit
from propme.config.tracing import TraceSettings
from propme.experiments.audit import build_audit_experiment, delete_audit_verdicts
from propme.experiments.config import VERDICT_SETTINGS_TYPES
from propme.formats.run_paths import RunDirectory
from propme.runtime.fs import check_outputs


def parse_args() -> tuple[argparse.Namespace, argparse.Namespace]:
    """Return the arguments of the audit, and those of the runner."""
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="A model or a PEFT adapter: a directory, Hub id or API name.")
    add("--data", type=Path, nargs="+", required=True, metavar="PATH", help="The model's training data.")
    add("--held-out", type=Path, nargs="+", default=[], metavar="PATH", help="Similar data that was not trained on.")
    add_reference = parser.add_mutually_exclusive_group().add_argument
    add_reference(
        "--reference", metavar="NAME", help="A model not trained on --data. The default is an adapter's base."
    )
    add_reference("--no-reference", action="store_true", help="Run without a reference model.")
    add("--api-base", metavar="URL", help="The OpenAI-compatible server that runs the model.")
    add("--reference-api-base", metavar="URL", help="The server that runs the reference. By default it runs locally.")
    add_count = partial(add, type=flags.parse_positive_int, metavar="N")
    add_count("--budget", default=1000, help="Attack at most this many distinct records.")
    add_count("--num-prompts", default=200, help="The number of prompts per setting.")
    add("--prompts", type=Path, metavar="FILE", help="Typical user prompts. The default is the held-out questions.")
    flags.add_settings(parser, TraceSettings, "secrets", "values", "private_fields")
    for settings_type in VERDICT_SETTINGS_TYPES:
        flags.add_settings(parser, settings_type)
    add_output_flags(parser)
    args, runner_argv = parser.parse_known_args()
    runner_parser = Parser()
    runner_flags.add_runner(runner_parser)
    runner_parser.set_defaults(output_dir=args.output_dir, dry_run=args.dry_run)
    runner_args = runner_parser.parse_args(runner_argv)
    if runner_args.targets or runner_args.list or runner_args.only_index or runner_args.next_model:
        parser.error("a target, --list, --only-index and --next-model give no verdict; pass them to `propme run`")
    return args, runner_args


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-dir", type=Path, default=Path("outputs/audit"), metavar="DIR", help="The output directory.")
    add("--dry-run", action="store_true", help="Show the steps that would run, and write nothing.")


def delete_previous_verdict() -> None:
    """Delete the verdict in --output-dir before other flags are validated, so that no error leaves a stale one."""
    parser = Parser(add_help=False)
    add_output_flags(parser)
    parser.add_argument("-h", "--help", action="store_true")
    args, _ = parser.parse_known_args()
    if not (args.dry_run or args.help):
        delete_audit_verdicts(args.output_dir)


def main() -> int:
    delete_previous_verdict()
    args, runner_args = parse_args()
    outputs = RunDirectory(args.output_dir).verdict_output_paths
    check_outputs(outputs, [*args.data, *args.held_out, args.prompts])
    if args.clean_output and not Path(args.clean_output).is_dir():
        check_outputs([*outputs, Path(args.clean_output)])
    return run_audit(build_audit_experiment(args), args.model, runner_args)


if __name__ == "__main__":
    run_main(main)
