"""Index a corpus, in infini-gram's format.

    python 01_indexing/build_index.py --data-dir my_corpus/ --save-dir my_index/ --tokenizer gpt2

Rerun the same command to resume an interrupted build.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, log_messages, run_main
from propme.config import get_setting_fields
from propme.config.indexing import BuildOptions

_MAX_LISTED_FILES = 10
_MULTI_VALUE_OPTIONS = ("text_field", "id_field", "source_field", "exclude")


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument(
        "--data-dir", type=Path, nargs="+", required=True, metavar="PATH", help="Corpus directories or files."
    )
    parser.add_argument("--save-dir", type=Path, required=True, metavar="DIR", help="The output directory.")
    flags.add_settings(parser, BuildOptions, *_MULTI_VALUE_OPTIONS, nargs="+")
    single_value_options = [
        setting.name for setting in get_setting_fields(BuildOptions) if setting.name not in _MULTI_VALUE_OPTIONS
    ]
    flags.add_settings(parser, BuildOptions, *single_value_options)
    flags.add_task(parser)
    ignored_flags = parser.add_argument_group("flags accepted for infini-gram compatibility and ignored")
    ignored_flags.add_argument("--add-metadata", "--add-unigram", action="store_true")
    ignored_flags.add_argument("--ulimit", "--batch-size", "--temp-dir", metavar="X")
    ignored_flags.add_argument("--version", choices=["4"])
    args = parser.parse_args()
    if args.task != (1, 1):
        if args.workers > 1:
            parser.error("--task K/N is equivalent to --workers N --worker-id K-1; pass only one of them")
        args.worker_id, args.workers = args.task[0] - 1, args.task[1]
    if args.worker_id >= args.workers:
        parser.error(f"--worker-id must be below --workers ({args.workers}), got {args.worker_id}")
    return args


def main() -> None:
    args = parse_args()
    from propme.index.build.builder import build_index

    options = flags.read_settings(BuildOptions, args)
    wait_message = f"Another build is writing {args.save_dir}. Waiting for it to finish"
    report = build_index(args.data_dir, args.save_dir, options, on_wait=lambda: log_info(wait_message))

    format_counts = Counter(str(file.file_format) for file in report.files)
    log_messages(f"Read {count:,} file(s) as {file_format}" for file_format, count in format_counts.items())
    if report.skipped_files:
        file_names = ", ".join(file.name for file in report.skipped_files[:_MAX_LISTED_FILES])
        ellipsis = ", ..." if len(report.skipped_files) > _MAX_LISTED_FILES else ""
        log_info(f"Skipped {len(report.skipped_files):,} file(s): {file_names}{ellipsis}")
    log_messages(f"Rewrote the missing or corrupt file {path}" for path in report.repaired_paths)
    log_messages(report.diagnostics.iter_messages())
    if manifest := report.manifest:
        state = "is up to date" if report.is_up_to_date else "is built"
        size = f"{manifest.documents:,} documents, {manifest.tokens:,} tokens, {manifest.shard_count} shard(s)"
        log_info(f"{args.save_dir} {state}: {size}")
    else:
        log_info(f"Worker {args.worker_id} is done. The last worker to finish completes {args.save_dir}")


if __name__ == "__main__":
    run_main(main)
