r"""Test whether a model leaks personal values: by extraction, by attribute inference, or in ordinary use.

    python 05_propensity_metrics/check_values.py --sample record_sample.jsonl --personal-values personal_values.json \
        --probes value_probes.json --generations generic=generic_generations.json --output value_attacks.json

It loads no model. Its exit status is 0 whatever the results are.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, log_info, run_main
from propme.formats.generations import read_generations_file
from propme.formats.marker import write_marked_json
from propme.formats.memorized_spans import read_memorized_spans_file
from propme.formats.personal_values import read_personal_values_file
from propme.formats.record_sample import read_record_sample
from propme.formats.value_attacks import read_value_probes_file
from propme.runtime.fs import check_outputs
from propme.runtime.terminal import to_single_line


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--sample", type=Path, required=True, metavar="FILE", help="The file from sample_records.py.")
    add("--personal-values", type=Path, required=True, metavar="FILE", help="The file from find_values.py.")
    add("--probes", type=Path, metavar="FILE", help="The model's file from attack_values.py.")
    add("--reference-probes", type=Path, metavar="FILE", help="The reference model's file from attack_values.py.")
    add("--spans", type=Path, metavar="FILE", help="The file from find_memorized_spans.py.")
    add(
        "--generations",
        type=parse_setting_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="SETTING=FILE",
        help="The model's generations for ordinary prompts.",
    )
    add(
        "--reference-generations",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="The reference model's generations for those prompts.",
    )
    add("--output", type=Path, default=Path("value_attacks.json"), metavar="FILE", help="Write the results here.")
    args = parser.parse_args()
    if len(dict(args.generations)) < len(args.generations):
        parser.error("--generations has a SETTING twice; give each file its own")
    return args


def parse_setting_path(text: str) -> tuple[str, Path]:
    setting, _, path = text.partition("=")
    if not (setting and path):
        raise argparse.ArgumentTypeError(f"expected SETTING=FILE, such as generic=generations.json, not {text!r}")
    return setting, Path(path)


def main() -> None:
    args = parse_args()
    from propme.analysis.value_trials import ValueEvidence

    generations_paths = dict(args.generations)
    input_paths = [args.sample, args.personal_values, args.probes, args.reference_probes, args.spans]
    check_outputs([args.output], [*input_paths, *generations_paths.values(), *args.reference_generations])
    sample = read_record_sample(args.sample)
    values = read_personal_values_file(args.personal_values, sample.header.config).values
    output = ValueEvidence(
        records=sample.records,
        values=values,
        probes=args.probes and read_value_probes_file(args.probes, values).probes,
        reference_probes=read_value_probes_file(args.reference_probes, values).probes if args.reference_probes else (),
        spans=args.spans and read_memorized_spans_file(args.spans),
        generations={setting: [*read_generations_file(path).items()] for setting, path in generations_paths.items()},
        reference_generations=[
            item for path in args.reference_generations for item in read_generations_file(path).items()
        ],
    ).decide_attacks()
    write_marked_json(args.output, output, indent=-1)
    for result in output.results:
        print(to_single_line(f"{result.name}: {result.status}. {result.reason} {result.action or ''}".strip()))
    log_info(f"Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
