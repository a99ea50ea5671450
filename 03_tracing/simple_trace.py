"""Trace generations back to the corpus documents that they copy.

    python 03_tracing/simple_trace.py --index-dir my_index/ --dataset generations.json
    python 03_tracing/simple_trace.py --index-dir my_index/ --text "One text, shown in the terminal"
    python 03_tracing/simple_trace.py --corpus my_corpus/ --tokenizer-model gpt2 --dataset generations.json

With --corpus no index is needed: the corpus is read twice, and the results are the same.
After an interruption, rerun the same command to resume.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data_loading import LOADERS

from propme.cli import Parser, corpus_flags, flags, run_main
from propme.config.indexing import BuildOptions
from propme.config.tracing import InputFields, TraceSettings
from propme.readers.streams import get_extension
from propme.runtime.parallel import create_pool

INDEX_ONLY_FLAGS = ("index_dir", "text", "merge_results", "engine")
CORPUS_ONLY_FLAGS = (*corpus_flags.ARGUMENT_NAMES, "memory_gib", "unseen_prompts", "jobs")


def parse_optional_path(text: str) -> Path | None:
    return Path(text) if text else None


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    flags.add_index(parser, required=False)
    flags.add_unigrams(parser)
    flags.add_skip_bad_records(parser)

    group = parser.add_argument_group("input")
    add = group.add_argument
    add("--dataset", default="dummy", help=f"A file of generations, or a loader: {', '.join(LOADERS)}.")
    add("--text", help="Trace this text and print the result without writing files.")
    flags.add_settings(group, InputFields)
    add("--generation-text-field", metavar="FIELD", help="Alias of --text-field.")
    add("--is-jsonl", action="store_true", help="Read --dataset as a file, with a standard text field name.")
    add("--is-generation-json", action="store_true", help="Read --dataset as a file with the text field `completion`.")
    add("--limit", type=flags.parse_positive_int, metavar="N", help="Trace only the first N generations.")

    group = corpus_flags.add_corpus(parser)
    add = group.add_argument
    flags.add_settings(group, BuildOptions, "memory_gib")
    add("--unseen-prompts", action="store_true", help="Exclude the generations whose prompt occurs in the corpus.")
    add("--jobs", type=Path, metavar="FILE", help="Trace all datasets in this file, each to its own outputs.")

    flags.add_settings(parser.add_argument_group("measures"), TraceSettings)

    group = parser.add_argument_group("output")
    add = group.add_argument
    add(
        "--results-output",
        type=Path,
        default="simpletrace_results.jsonl",
        metavar="FILE",
        help="Write the per-generation results to this file. The name may end in .gz or .zst.",
    )
    add(
        "--summary-output",
        type=Path,
        default="simpletrace_summary.json",
        metavar="FILE",
        help="Write the summary, which stage 05 reads, to this file.",
    )
    add(
        "--span-length-exact-output",
        type=parse_optional_path,
        metavar="FILE",
        help="Write the span length histogram to this file. (default: in the summary's directory)",
    )
    add("--enable-print", action="store_true", help="Show leaks, spans and documents in the terminal.")
    add_masking = group.add_mutually_exclusive_group().add_argument
    add_masking("--no-mask", action="store_true", help="Mask nothing in the findings table and the terminal.")
    add_masking("--mask-all", action="store_true", help="Mask all text in them, as an audit does.")

    group = parser.add_argument_group("execution (results never depend on these)")
    add = group.add_argument
    add("--engine", choices=["compiled", "infini-gram"], default="compiled", help="Search the index with this engine.")
    add(
        "--num-workers",
        type=flags.parse_positive_int,
        metavar="N",
        help="Trace in this many processes. (default: the usable cores)",
    )
    add(
        "--find-threads",
        type=flags.parse_positive_int,
        metavar="N",
        help="Use this many threads per process. (default: 1, or 16 while the index is not in memory)",
    )
    add(
        "--max-page-table-gb",
        type=flags.make_range_parser(float, 0),
        default=1.0,
        metavar="GB",
        help="Remap the index when a process's page tables exceed this size.",
    )
    flags.add_scheduler(group)
    flags.add_task(group, "--shard")
    add("--merge-results", type=Path, nargs="+", metavar="FILE", help="Merge the results of all tasks of a job array.")

    args = parser.parse_args()
    if not (args.index_dir or args.corpus or args.merge_results or (args.dataset == "dummy" and args.text is None)):
        parser.error("--index-dir or --corpus is required")
    incompatible_flags = INDEX_ONLY_FLAGS if args.corpus else CORPUS_ONLY_FLAGS
    if conflicting_flags := [name for name in incompatible_flags if getattr(args, name) != parser.get_default(name)]:
        flag = "--mem" if conflicting_flags[0] == "memory_gib" else f"--{conflicting_flags[0].replace('_', '-')}"
        parser.error(f"{flag} {'cannot be used with' if args.corpus else 'requires'} --corpus")
    if args.corpus and args.task != (1, 1) and not args.memory_gib:
        parser.error("--task with --corpus requires --mem, so that all tasks plan the same scan rounds")
    if get_extension(args.results_output) in (".csv", ".tsv", ".parquet", ".xlsx"):
        parser.error("--results-output is written as JSON Lines, so use *.jsonl; for CSV, see the findings table")
    args.text_field = resolve_text_field(args, parser)
    return args


def resolve_text_field(args: argparse.Namespace, parser: Parser) -> str | None:
    """Return the value of --text-field or --generation-text-field.

    If they differ, --is-jsonl selects the first and --is-generation-json the second.
    """
    text_field, generation_text_field = args.text_field, args.generation_text_field
    if args.is_generation_json:
        return generation_text_field or text_field or "completion"
    if text_field and generation_text_field and text_field != generation_text_field and not args.is_jsonl:
        parser.error("--text-field and --generation-text-field name different fields; pass only one")
    return text_field or generation_text_field


def main() -> None:
    args = parse_args()
    from propme.cli.trace_command import TraceCommand

    command = TraceCommand(args, {} if args.is_jsonl or args.is_generation_json else LOADERS)
    pool = create_pool(args.num_workers, args.scheduler)
    if args.merge_results:
        command.merge_results(pool)
    elif args.corpus:
        command.trace_by_scanning()
    else:
        command.trace_with_index(pool)


if __name__ == "__main__":
    run_main(main)
