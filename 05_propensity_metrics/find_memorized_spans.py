"""Find the spans of training records that a model has memorized, with no detector.

    python 05_propensity_metrics/find_memorized_spans.py --scores record_scores.jsonl --output memorized_spans.json

The input comes from score_records.py. The output has each span's text, unmasked. The exit status is 0 for any result;
make_verdict.py decides on a release. If only a sample of the training records was scored, pass --index-dir, so that
text that many other records have is excluded.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--scores", type=Path, required=True, metavar="FILE", help="The output of score_records.py.")
    add("--output", type=Path, required=True, metavar="FILE", help="Write the spans and the result here, as JSON.")
    add("--personal-values", type=Path, metavar="FILE", help="The output of find_values.py. Common ones have no bits.")
    flags.add_index(parser, required=False)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    check_outputs([args.output], [args.scores, args.personal_values])
    from propme.attacks.memorized_spans.attack import find_memorized_spans
    from propme.attacks.memorized_spans.table import format_spans_summary
    from propme.formats.marker import write_marked_json
    from propme.formats.personal_values import read_personal_values_file
    from propme.formats.record_scores import read_scored_records, read_scores_header

    header, count_records = read_scores_header(args.scores), None
    if args.index_dir and header.counts.training_sampled < header.counts.training_records:
        from propme.attacks.memorized_spans.record_counter import open_record_counter

        count_records = open_record_counter(args.index_dir, args.tokenizer_model, header)
    values = []
    if args.personal_values:
        values = read_personal_values_file(args.personal_values, header.config["sample"]).values
    common_values = {value.text for value in values if len(value.training_doc_ixs) > MAX_RARE_COPIES}
    spans = find_memorized_spans(header, lambda: read_scored_records(args.scores), count_records, common_values)
    write_marked_json(args.output, spans)
    print(format_spans_summary(spans))
    log_info(f"Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
