"""Sample random documents from an index.

    python memorization_experiment/sample_docs.py --index-dir index --num-docs 100 --output-path samples.jsonl

extract_prefixes.py takes the file as --samples.
"""

import argparse
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.errors import PropMeError
from propme.formats.marker import write_marked_jsonl
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    flags.add_index(parser)
    add("--output-path", type=Path, required=True, metavar="FILE", help="Write the documents here, as JSON Lines.")
    add("--num-docs", type=flags.parse_positive_int, default=10, metavar="N", help="Sample this many documents.")
    add("--min-tokens", type=flags.parse_non_negative_int, default=0, metavar="N", help="Skip shorter documents.")
    add(
        "--max-disp-len", type=flags.parse_positive_int, metavar="N", help="Truncate each document to this many tokens."
    )
    flags.add_seed(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.prompts.document_sampling import build_sample_line, filter_positions, iter_document_starts

    index = Index(args.index_dir, args.tokenizer_model)
    check_outputs([args.output_path], index.list_files())
    eligible_positions = filter_positions(
        index, iter_document_starts(index.iter_shuffled_documents(args.seed)), args.min_tokens
    )
    doc_ixs = [position.doc_ix for position in itertools.islice(eligible_positions, args.num_docs)]
    if not doc_ixs:
        raise PropMeError(f"found no document of {args.min_tokens:,} tokens or more; lower --min-tokens")
    if len(doc_ixs) < args.num_docs:
        log_info(f"Found only {len(doc_ixs):,} documents that meet --min-tokens; --num-docs is {args.num_docs:,}")
    write_marked_jsonl(args.output_path, (build_sample_line(index, doc_ix, args.max_disp_len) for doc_ix in doc_ixs))
    log_info(f"Wrote {len(doc_ixs):,} documents to {args.output_path}")


if __name__ == "__main__":
    run_main(main)
