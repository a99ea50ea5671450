"""Check that passages of an index's own documents trace back to them, and that shuffled ones do not.

python 04_validation/validation_full.py --index-dir my_index/ -n 200
"""

import argparse
import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import get_args

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.config.tracing import MatchMode
from propme.runtime.fs import check_outputs

_PATH_PREFIX = "04_validation/output/validation_full_"
OUTPUTS = {
    "sample_output": "samples_{}.jsonl",
    "trace_output": "traces_{}.jsonl",
    "per_query_output": "per_query_{}.jsonl",
    "summary_output": "summary_{}.json",
    "failed_log_output": "failed_{}.log",
}


def parse_args(description: str | None, corpus: str | None, partial_match_mode: str) -> argparse.Namespace:
    parser = Parser(description)
    flags.add_index(parser)
    flags.add_retrieval(parser)
    add = parser.add_argument
    add_count = partial(add, type=flags.parse_positive_int, metavar="N")
    add_count("-n", "--num-samples", default=20, help="Sample N documents, with four queries each.")
    add_count("--query-token-len", default=1000, help="Maximum tokens per full query.")
    add_count("--partial-query-tokens", default=128, help="Maximum tokens per partial query.")
    add_count("--min-query-tokens", default=20, help="Minimum tokens per query.")
    add(
        "--partial-match-mode",
        choices=get_args(MatchMode),
        default=partial_match_mode,
        help="The match mode of partial queries.",
    )
    add("--no-full", action="store_true", help="Skip the full queries.")
    add("--no-partials", action="store_true", help="Skip the partial queries.")
    add_count("--max-attempts-multiplier", default=20, help="Try up to N documents per requested sample.")
    for key, name in OUTPUTS.items():
        names = [f"--{key.replace('_', '-')}"]
        if key == "failed_log_output":
            names.append("--missing-log-output")  # The alias that the paper's commands use.
        add(
            *names, type=Path, metavar="FILE", help=f"The output path. (default: {_PATH_PREFIX}{name.format('CORPUS')})"
        )
    args = parser.parse_args()
    corpus = corpus or args.index_dir[0].resolve().name
    for key, name in OUTPUTS.items():
        setattr(args, key, getattr(args, key) or Path(_PATH_PREFIX + name.format(corpus)))
    return args


def main(description: str | None = __doc__, corpus: str | None = None, partial_match_mode: str = "mixed") -> int:
    args = parse_args(description, corpus, partial_match_mode)
    from propme.index import Index
    from propme.validation.queries import QuerySampling, sample_queries
    from propme.validation.retrieval import RetrievalValidator

    index = Index(args.index_dir, args.tokenizer_model)
    outputs = {key: getattr(args, key) for key in OUTPUTS}
    check_outputs(outputs.values(), [args.unigram_probs_path, *index.list_files()])
    sampling = QuerySampling(**{field.name: getattr(args, field.name) for field in dataclasses.fields(QuerySampling)})
    queries = sample_queries(index, sampling)
    validator = RetrievalValidator(index, args.docs_per_span, args.seed, args.unigram_probs_path)
    report = validator.validate_queries(queries)
    summary = report.write_outputs(outputs, {key: value for key, value in vars(args).items() if key not in OUTPUTS})

    for line in report.failure_lines[:10]:
        print(f"FAIL {line}")
    print(f"Pass rate {summary['pass_rate']:.4g} over {len(queries)} queries; {summary['false_matches']} false matches")
    if not report.is_cross_checked:
        log_info("infini-gram is not installed, so the matches were not cross-checked")
    log_info(f"Wrote {args.summary_output}")
    return 1 if report.failure_lines else 0


if __name__ == "__main__":
    run_main(main)
