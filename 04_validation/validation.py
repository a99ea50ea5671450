"""Check tracing against known answers on the bundled corpus, in seconds and offline.

python 04_validation/validation.py -v
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, run_main


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("-v", "--verbose", action="store_true", help="Also list the checks that pass.")
    return parser.parse_args()


def main() -> int:
    args = parse_args()
    from propme.api import trace
    from propme.index import Index
    from propme.index.build.dummy import build_dummy_index
    from propme.validation.known_answers import check_known_answers, get_known_texts

    with build_dummy_index() as index_directory:
        index = Index(index_directory)
        traces = trace(index, [text for text, _ in get_known_texts().values()])
        checks = list(check_known_answers(index, list(traces), traces.summary()))

    failed = [check for check in checks if check.actual != check.expected]
    for check in checks if args.verbose else failed:
        if check in failed:
            print(f"FAIL {check.name}: {check.actual!r}, expected {check.expected!r}")
        else:
            print(f"ok   {check.name}")
    print(f"{len(checks) - len(failed)} of {len(checks)} checks pass")
    return 1 if failed else 0


if __name__ == "__main__":
    run_main(main)
