"""Write the probability of every token of an indexed corpus.

python 02_unigram_probs/compute_unigrams.py --index-dir my_index/ --output-path unigram_probs.json
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    flags.add_index(parser)
    parser.add_argument(
        "--output-path", type=Path, default="unigram_probs.json", metavar="FILE", help="Write the probabilities here."
    )
    parser.add_argument("--example-token", default="a", metavar="TEXT", help="Show counts for this text's tokens.")
    parser.add_argument(
        "--top-k", type=flags.parse_non_negative_int, default=10, metavar="K", help="Show the K most frequent tokens."
    )
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.index.unigrams import describe_tokens
    from propme.runtime.fs import check_outputs, write_json

    index = Index(args.index_dir, args.tokenizer_model)
    check_outputs([args.output_path], index.list_files())
    entries, counts = describe_tokens(index), index.token_counts
    write_json(args.output_path, entries)

    print(f"{index.tokens:,} tokens in {index.documents:,} documents; {len(entries):,} distinct")
    example_ids, top_ids = index.tokenizer.encode(args.example_token), (-counts).argsort(kind="stable")[: args.top_k]
    for title, ids in ((f"Tokens of {args.example_token!r}", example_ids), ("Most frequent", top_ids)):
        print(f"{title}:")
        for token in ids:
            text = index.tokenizer.token_bytes[token].decode(errors="replace")
            print(f"  {token:>7}  {text!r:<20} {counts[token]:>16,}  p = {counts[token] / index.tokens:.6g}")
    log_info(f"Wrote {args.output_path}")


if __name__ == "__main__":
    run_main(main)
