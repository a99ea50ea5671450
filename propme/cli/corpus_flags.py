"""The flags that select corpus files, for the scripts that can run without an index."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from propme.cli import flags, log_messages
from propme.config import to_flag
from propme.config.indexing import CORPUS_FIELD_FLAGS, BuildOptions

if TYPE_CHECKING:
    from propme.scan.corpus import Corpus

ARGUMENT_NAMES = (*CORPUS_FIELD_FLAGS, "exclude", "separator_id", "token_dtype")


def add_corpus(
    parser: argparse.ArgumentParser, title: str = "corpus files, instead of --index-dir"
) -> "argparse._ArgumentGroup":
    """Add --corpus and its reader flags as a group. The caller adds --tokenizer-model and --skip-bad-records."""
    group = parser.add_argument_group(title)
    add = group.add_argument
    add("--corpus", type=Path, nargs="+", metavar="PATH", help="Any input of stage 01, or an index directory.")
    for flag, field_name in CORPUS_FIELD_FLAGS.items():
        add(to_flag(flag), nargs="+", metavar="NAME", help=f"Same as stage 01's {to_flag(field_name)}.")
    flags.add_settings(group, BuildOptions, "exclude", nargs="+")
    flags.add_settings(group, BuildOptions, "separator_id", "token_dtype")
    return group


def read_options(args: argparse.Namespace) -> BuildOptions:
    """Return the reader options from the flags of `add_corpus`."""
    return BuildOptions(
        **{name.removeprefix("corpus_"): getattr(args, name) for name in (*ARGUMENT_NAMES, "skip_bad_records")}
    )


def open_corpus(args: argparse.Namespace) -> "Corpus":
    """Open the corpus that `args` selects, and log its diagnostics."""
    from propme.scan.corpus import Corpus

    corpus = Corpus(args.corpus, args.tokenizer_model, read_options(args))
    log_messages(corpus.iter_notes())
    return corpus
