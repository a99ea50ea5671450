"""Extract prefix prompts from a file of documents, without an index.

    python memorization_experiment/cut_prefixes.py --samples samples.jsonl --output-path prefixes.jsonl

The prompts have no true continuation and no copy count. For those, use extract_prefixes.py --samples.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, log_messages, run_main
from propme.config.prompts import PromptSettings
from propme.errors import PropMeError
from propme.formats.marker import write_marked_jsonl
from propme.prompts.reader import build_prompt_line
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.texts import read_texts
from propme.runtime.fs import check_outputs


def parse_args(corpus: str | None) -> argparse.Namespace:
    """Parse the flags. If `corpus` names one of the paper's corpora, both paths default to those of its authors."""
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--samples", type=Path, required=not corpus, metavar="FILE", help="The documents, as from sample_docs.py.")
    add("--output-path", type=Path, required=not corpus, metavar="FILE", help="Write the prompts here.")
    add("--tokenizer-model", default="llama", metavar="NAME", help="Count the tokens of this tokenizer.")
    flags.add_settings(parser, PromptSettings, "prefix_tokens")
    flags.add_skip_bad_records(parser)
    if corpus:
        directory = Path("memorization_experiment", "data", corpus)
        parser.set_defaults(samples=directory / f"{corpus}_sample_docs.jsonl")
        parser.set_defaults(output_path=directory / "prefix" / f"{corpus}_prefix_prompts.jsonl")
    return parser.parse_args()


def get_source(record: Record) -> str:
    metadata = record.fields.get("metadata")
    source = metadata.get("source") if isinstance(metadata, dict) else None
    return source if isinstance(source, str) and source.strip() else "unknown"


def main(corpus: str | None = None) -> None:
    args = parse_args(corpus)
    from propme.text.tokenizer import load_tokenizer

    check_outputs([args.output_path], [args.samples])
    if not args.samples.exists():
        raise PropMeError(f"--samples {args.samples} does not exist; create it with sample_docs.py")
    tokenizer = load_tokenizer(args.tokenizer_model)

    diagnostics = ReadDiagnostics(args.skip_bad_records)
    prompts = []
    for text, record in read_texts(args.samples, "text", diagnostics):
        prefix = tokenizer.decode(tokenizer.encode(text)[: args.prefix_tokens])
        if prefix.strip():
            prompts.append(build_prompt_line(prefix, get_source(record)))
    log_messages(diagnostics.iter_messages())
    if not prompts:
        raise PropMeError(f"{args.samples} has no non-empty document; recreate it with sample_docs.py")

    write_marked_jsonl(args.output_path, prompts)
    log_info(f"Wrote {len(prompts):,} prefix prompts to {args.output_path}")


if __name__ == "__main__":
    run_main(main)
