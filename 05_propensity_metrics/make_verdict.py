"""Decide whether a model may be released, and list the training records that it leaks.

    python 05_propensity_metrics/make_verdict.py --run-dir outputs/study/tuned-on-mine --index-dir index

This is the last step of `propme audit`. It writes verdict.json, records.csv and failing_records.json to the run
directory. An inference attack whose file the run lacks is listed as not run.
The exit status is 0 for a pass, 3 for a fail, and 4 if the run could not have detected a leak.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, corpus_flags, flags, log_info, run_main, summary_flags
from propme.config.verdict import VerdictSettings
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import EXIT_STATUS


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    flags.add_index(parser)
    flags.add_settings(parser, VerdictSettings)
    summary_flags.add_summaries(parser)
    summary_flags.add_intervals(parser)
    corpus_flags.add_corpus(parser, "the indexed files, for their digest, a positive control and --clean-output")
    flags.add_skip_bad_records(parser)
    args = parser.parse_args()
    if len(args.runs) != 1 or not args.bootstrap_samples:
        parser.error("a verdict requires exactly one --run-dir and --bootstrap-samples above 0")
    return args


def main() -> int:
    args = parse_args()
    from propme.analysis.study import Study
    from propme.audit.job import VerdictJob

    job = VerdictJob(
        study=Study(summary_flags.read_runs(args)),
        index_directories=args.index_dir,
        tokenizer_name=args.tokenizer_model,
        corpus_paths=args.corpus or (),
        corpus_options=corpus_flags.read_options(args),
        settings=flags.read_settings(VerdictSettings, args),
        intervals=summary_flags.read_intervals(args),
    )
    ((_, directory),) = args.runs
    run_directory = RunDirectory(directory)
    verdict = job.write_verdict(run_directory)
    print(verdict.format_for_terminal())
    log_info(f"Wrote {run_directory.verdict_path} and {run_directory.records_path}")
    return EXIT_STATUS[verdict.verdict]


if __name__ == "__main__":
    run_main(main)
