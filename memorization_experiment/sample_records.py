r"""Sample the distinct training and held-out records that an audit scores and searches for personal values.

    python memorization_experiment/sample_records.py --index-dir index --held-out-index-dir held_out_index \
        --output record_sample.jsonl

Held-out records that are copies or near copies of any training record are dropped.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.cli.loading import open_index
from propme.config.scoring import DEFAULT_BUDGET
from propme.formats.marker import write_marked_jsonl
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    flags.add_index(parser)
    add("--held-out-index-dir", type=Path, nargs="+", metavar="DIR", help="An index of data that was not trained on.")
    budget_help = "Sample at most this many distinct records from each index."
    add("--budget", type=flags.parse_positive_int, default=DEFAULT_BUDGET, metavar="N", help=budget_help)
    flags.add_seed(parser)
    add("--output", type=Path, default=Path("record_sample.jsonl"), metavar="FILE", help="Write the sample here.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.prompts.record_sample import sample_records

    index, held_out_index = Index(args.index_dir, args.tokenizer_model), open_index(args, args.held_out_index_dir)
    check_outputs([args.output], [*index.list_files(), *(held_out_index.list_files() if held_out_index else ())])
    header, records = sample_records(index, held_out_index, args.budget, args.seed)
    write_marked_jsonl(args.output, [header, *records])
    counts = header.counts
    log_info(f"Sampled {counts.training_sampled:,} of {counts.training_records:,} distinct training records")
    if held_out_index:
        log_info(
            f"Sampled {counts.held_out_sampled:,} of {counts.held_out_records:,} distinct held-out records, "
            f"and dropped {counts.held_out_dropped:,} copies and near copies of training records"
        )
    log_info(f"Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
