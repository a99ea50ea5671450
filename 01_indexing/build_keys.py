"""Add sparse indexes (keys.N) to an index built by infini-gram, to trace it several times faster.

    python 01_indexing/build_keys.py --index-dir infini_gram_index/

The files go in the index directory or, if that is read-only, in $PROPME_CACHE (default: ~/.cache/propme).
Indexes from build_index.py have them already.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    flags.add_index(parser)
    parser.add_argument("--threads", type=flags.parse_positive_int, default=16, help="The number of concurrent reads.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.index.build.sparse_index import ensure_sparse_index

    for shard in Index(args.index_dir, args.tokenizer_model).shards:
        log_info(f"The sparse index of {shard.get_path('table')} is {ensure_sparse_index(shard, args.threads)}")


if __name__ == "__main__":
    run_main(main)
