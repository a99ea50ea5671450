"""Write the prompts of the prefix attack: spans of random training documents.

    python memorization_experiment/extract_prefixes.py --index-dir index --num-docs 100 --output-path prefixes.jsonl

Each prompt records its position in the corpus, its true continuation, and the copy count of the two together.
For a conversation, the prompt is the turns before one of its replies.
For a control, sample from an index of held-out documents, and pass the training corpus's index as --unseen-in.
With --corpus or --unseen-later, no index of the corpus is needed, and `simple_trace.py --corpus` counts the copies.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, corpus_flags, flags, log_info, log_messages, run_main
from propme.cli.loading import open_index
from propme.config.prompts import PromptSettings
from propme.formats.marker import write_marked_jsonl
from propme.runtime.fs import check_outputs
from propme.runtime.parallel import WorkerPool

if TYPE_CHECKING:
    from propme.index import Index
    from propme.prompts.document_source import DocumentSource

DEFAULTS = PromptSettings()


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    flags.add_index(parser, required=False)
    add("--output-path", type=Path, required=True, metavar="FILE", help="Write the prompts here, as JSON Lines.")
    add("--samples", type=Path, metavar="FILE", help="Use the first tokens of these documents from sample_docs.py.")
    count_help = f"Sample this many documents or positions. (default: {DEFAULTS.count}, or all of --samples)"
    add("--num-docs", type=flags.parse_positive_int, metavar="N", help=count_help)
    flags.add_settings(
        parser, PromptSettings, "prefix_tokens", dest="lengths", nargs="+", default=[DEFAULTS.prefix_tokens]
    )
    flags.add_settings(
        parser, PromptSettings, "continuation_tokens", "prefix_start", "prefill_words", "min_document_tokens"
    )
    add("--exclude-sources", nargs="+", default=[], metavar="NAME", help="Skip these sources, files or directories.")
    add("--distinct", action="store_true", help="Skip duplicate prompts.")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--copies-index-dir", type=Path, nargs="+", metavar="DIR", help="Count copies in this other corpus.")
    add("--unseen-in", type=Path, nargs="+", metavar="DIR", help="Exclude continuations that occur in this corpus.")
    unseen_later_help = "Mark the continuations, so that a scan excludes those that occur in its corpus."
    add("--unseen-later", action="store_true", help=unseen_later_help)
    flags.add_seed(parser)
    corpus_flags.add_corpus(parser)
    flags.add_skip_bad_records(parser)
    args = parser.parse_args()
    if bool(args.index_dir) == bool(args.corpus):
        parser.error("pass either --index-dir or --corpus")
    if args.corpus and args.samples:
        parser.error("--samples refers to the documents of an index; pass --index-dir instead of --corpus")
    return args


def open_source(args: argparse.Namespace) -> tuple["DocumentSource", "Index | None"]:
    """Return the documents to sample prefixes from, and the index in which to count copies, if any."""
    from propme.index import Index
    from propme.prompts.document_sampling import check_sources
    from propme.scan.document_sampling import CorpusSampler

    copies_index = open_index(args, args.unseen_in or args.copies_index_dir)
    inputs = [args.samples, *(copies_index.list_files() if copies_index else ())]
    if args.corpus:
        corpus = corpus_flags.open_corpus(args)
        check_outputs([args.output_path], [*inputs, *corpus.list_input_files()])
        sampled_corpus = CorpusSampler(corpus, WorkerPool(), args.exclude_sources)
        log_messages(sampled_corpus.diagnostics.iter_messages())
        return sampled_corpus, copies_index
    index = Index(args.index_dir, args.tokenizer_model)
    check_outputs([args.output_path], [*inputs, *index.list_files()])
    check_sources(index, args.exclude_sources)
    return index, None if args.unseen_later else copies_index or index


def main() -> None:
    args = parse_args()
    from propme.prompts.document_sampling import read_samples
    from propme.prompts.prefix_job import PrefixJob

    source, copies_index = open_source(args)
    doc_ixs = list(read_samples(args.samples, cast("Index", source))) if args.samples else None
    job = PrefixJob(
        source=source,
        copies_index=copies_index,
        doc_ixs=doc_ixs,
        count=args.num_docs or (DEFAULTS.count if doc_ixs is None else len(doc_ixs)),
        lengths=sorted(set(args.lengths)),
        settings=flags.read_settings(PromptSettings, args),
        excluded_sources=args.exclude_sources,
        is_distinct=args.distinct,
        excludes_seen=bool(args.unseen_in),
        marks_unseen=args.unseen_later,
        seed=args.seed,
        log=log_info,
    )
    lines = job.sample_lines()
    write_marked_jsonl(args.output_path, lines)
    log_info(f"Wrote {len(lines):,} prefix prompts to {args.output_path}")


if __name__ == "__main__":
    run_main(main)
