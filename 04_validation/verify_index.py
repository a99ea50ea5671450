"""Check an index's sizes, offsets, separators, metadata and sort order.

python 04_validation/verify_index.py --index-dir my_index/ --full
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, run_main
from propme.runtime.terminal import to_single_line


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    flags.add_index(parser)
    flags.add_seed(parser)
    parser.add_argument("--full", action="store_true", help="Verify the whole index instead of a sample.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.validation.integrity import verify_index

    for line in verify_index(Index(args.index_dir, args.tokenizer_model), args.full, args.seed):
        print(to_single_line(line))


if __name__ == "__main__":
    run_main(main)
