"""Write the prompts of an ordinary setting: generic, specific, unconditional or minimal_cue.

    python memorization_experiment/make_prompts.py --setting generic --index-dir index --output-path generic.jsonl

A prompt that occurs in the corpus is an attack, not ordinary use: with --index-dir, such prompts are dropped.
With --corpus they are kept, for `simple_trace.py --corpus --unseen-prompts` to exclude.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, corpus_flags, flags, log_info, run_main
from propme.cli.loading import open_index
from propme.config.prompts import PromptSettings
from propme.formats.marker import write_marked_jsonl
from propme.formats.results import PROMPTLESS
from propme.prompts.ordinary import build_promptless_lines, read_unseen_prompts, sample_prompt_lines
from propme.prompts.reader import PromptFile
from propme.runtime.fs import check_outputs

if TYPE_CHECKING:
    from propme.index import Index

DEFAULTS = PromptSettings()
BUNDLED_PROMPTS = {path.stem: path for path in sorted(Path(__file__).resolve().with_name("prompts").glob("*.jsonl"))}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--setting", required=True, choices=["generic", "specific", *PROMPTLESS], help="The prompt setting.")
    add("--output-path", type=Path, required=True, metavar="FILE", help="Write the prompts here, as JSON Lines.")
    add_source = parser.add_mutually_exclusive_group().add_argument
    prompts_help = f"Read the prompts from this file, or from one of {', '.join(BUNDLED_PROMPTS)}."
    add_source("--prompts", metavar="FILE", help=prompts_help)
    add_source("--held-out-index-dir", type=Path, nargs="+", metavar="DIR", help="Use the start of each document.")
    count_help = f"Write this many prompts. (default: all in --prompts, or else {DEFAULTS.count})"
    add("--num-prompts", type=flags.parse_positive_int, metavar="N", help=count_help)
    add("--language", default="en", help="The language of the generic prompts and the minimal cues.")
    add("--chat", action="store_true", help="Write prompts for a chat model: requests, with a system prompt.")
    add("--system", metavar="TEXT", help="The system prompt. The default is the most common one in the corpus.")
    flags.add_index(parser, required=False)
    flags.add_prompt_field(parser)
    flags.add_seed(parser)
    flags.add_skip_bad_records(parser)
    corpus_flags.add_corpus(parser)
    args = parser.parse_args()
    has_source = args.prompts or args.held_out_index_dir
    if has_source and args.setting in PROMPTLESS:
        parser.error(f"the {args.setting} setting accepts neither --prompts nor --held-out-index-dir")
    if not has_source and args.setting in ("generic", "specific"):
        args.prompts = f"generic_chat_{args.language}" if args.chat else f"generic_{args.language}"
        if args.setting == "specific" or args.prompts not in BUNDLED_PROMPTS:
            parser.error(f"--prompts is required: pass a file, or one of {', '.join(BUNDLED_PROMPTS)}")
    return args


def find_default_system_prompt(args: argparse.Namespace, index: "Index | None") -> str | None:
    """Return the most common system prompt in --corpus or `index`, or None."""
    from propme.prompts import stored_conversations

    if args.corpus:
        documents = corpus_flags.open_corpus(args).sample_documents(stored_conversations.DOCUMENT_SAMPLE_SIZE)
        return stored_conversations.find_most_common_system_prompt(map(stored_conversations.parse_document, documents))
    conversations = stored_conversations.sample_conversations(index) if index else ()
    return stored_conversations.find_most_common_system_prompt(conversations)


def main() -> None:
    args = parse_args()
    path = BUNDLED_PROMPTS.get(args.prompts, Path(args.prompts)) if args.prompts else None
    check_outputs([args.output_path], [path])
    index = open_index(args, args.index_dir)
    if path:
        file = PromptFile(path, text_field=args.text_field, default_domain=args.setting)
        prompts = read_unseen_prompts(file, index, args.skip_bad_records, log_info)
        count = args.num_prompts or len(prompts)
        if len(prompts) < count:
            log_info(f"Found only {len(prompts):,} of the {count:,} requested prompts; pass more in --prompts")
        lines = sample_prompt_lines(prompts, count, args.seed)
    elif held_out_index := open_index(args, args.held_out_index_dir):
        from propme.prompts.document_sampling import sample_document_start_prompts

        lines = sample_document_start_prompts(held_out_index, args.num_prompts or DEFAULTS.count, args.seed)
    else:
        lines = build_promptless_lines(args.setting, args.language, args.num_prompts or DEFAULTS.count, args.seed)

    system_prompt = find_default_system_prompt(args, index) if args.chat and args.system is None else args.system
    system_fields = {"system": system_prompt} if system_prompt else {}
    write_marked_jsonl(args.output_path, (line | system_fields for line in lines))
    system_clause = ", with a system prompt," if system_prompt else ""
    log_info(f"Wrote {len(lines):,} {args.setting} prompts{system_clause} to {args.output_path}")


if __name__ == "__main__":
    run_main(main)
