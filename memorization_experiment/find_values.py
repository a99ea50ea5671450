r"""Find the personal values in a sample of records, and count the training records that contain each.

    python memorization_experiment/find_values.py --sample record_sample.jsonl --index-dir index \
        --output personal_values.json

Values come from the secret detectors, rules for addresses and dates, known values and a named-entity model. The output
contains them unmasked.
"""

import argparse
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_messages, run_main
from propme.cli.loading import open_index
from propme.config.personal_values import NO_NER_MODEL, ValueSettings
from propme.config.tracing import TraceSettings
from propme.formats.marker import write_marked_json
from propme.formats.record_sample import read_record_sample
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--sample", type=Path, required=True, metavar="FILE", help="The file from sample_records.py.")
    flags.add_index(parser)
    held_out_help = "The index of the held-out records, from which --private-field reads their values."
    add("--held-out-index-dir", type=Path, nargs="+", metavar="DIR", help=held_out_help)
    add("--output", type=Path, default=Path("personal_values.json"), metavar="FILE", help="Write the values here.")
    flags.add_settings(parser, ValueSettings)
    flags.add_settings(parser, TraceSettings, "secrets", "allow", "values", "private_fields", "seed")
    add("--device", default="auto", help="The device of --ner-model, such as cpu or cuda:1. auto selects one.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.attacks.values.finder import ValueFinder
    from propme.attacks.values.search_job import ValueSearchJob, check_sample_source, describe_values
    from propme.tracing.input.known_values import iter_metadata_lines, load_known_values

    settings, trace_settings = flags.read_settings(ValueSettings, args), flags.read_settings(TraceSettings, args)
    sample = read_record_sample(args.sample)
    index, held_out_index = open_index(args, args.index_dir), open_index(args, args.held_out_index_dir)
    assert index
    indexes = [index, held_out_index] if held_out_index else [index]
    index_files = [path for source in indexes for path in source.list_files()]
    check_outputs([args.output], [args.sample, *map(Path, trace_settings.values), *index_files])
    check_sample_source(sample, index, held_out_index, bool(trace_settings.private_fields))
    known_values, messages = load_known_values(trace_settings, itertools.chain(*map(iter_metadata_lines, indexes)))
    log_messages(messages)

    find_entities = None
    if settings.ner_model != NO_NER_MODEL:
        from propme.generation.local.named_entities import EntityRecognizer

        find_entities = EntityRecognizer(settings.ner_model, args.device).find_entities
    finder = ValueFinder(trace_settings.create_detector(), known_values, find_entities)
    output = ValueSearchJob(sample, index, finder, settings, trace_settings.seed).find_values()
    write_marked_json(args.output, output, indent=-1)
    log_messages([describe_values(output.values), f"Wrote {args.output}"])


if __name__ == "__main__":
    run_main(main)
