r"""Write a control: spans of held-out text with the lengths of a setting's generations.

    python memorization_experiment/cut_human_text.py --index-dir index --held-out-index-dir held_out_index \
        --like generic_summary.json --output-path generic_stretches.jsonl

Trace the spans with the same flags as the generations. Their overlap with the corpus is the chance level.
Without --index-dir, trace them with `simple_trace.py --corpus`, which excludes held-out documents in the corpus.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.cli.loading import open_index
from propme.config.tracing import InputFields
from propme.formats.marker import write_marked_jsonl
from propme.formats.run_paths import get_per_generation_path
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fs import check_outputs

if TYPE_CHECKING:
    from propme.text.tokenizer import Tokenizer

MIN_RECOMMENDED_DOCUMENTS = 20  # With fewer, the interval of even a chance level of 0 extends past 0.1.


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    flags.add_index(parser, required=False)
    add("--held-out-index-dir", type=Path, nargs="+", required=True, metavar="DIR", help="The held-out index.")
    add_length_source = parser.add_mutually_exclusive_group(required=True).add_argument
    add_length_source("--like", type=Path, metavar="FILE", help="Match the generations of this stage 03 summary.")
    add_length_source(
        "--like-generations", type=Path, metavar="FILE", help="Match this generations file, traced or not."
    )
    add("--output-path", type=Path, required=True, metavar="FILE", help="Write the spans here, as JSON Lines.")
    add("--count", type=flags.parse_positive_int, default=1000, metavar="N", help="Sample this many spans.")
    flags.add_seed(parser)
    return parser.parse_args()


def read_untraced_lengths(path: Path, tokenizer: "Tokenizer") -> list[int]:
    from propme.tracing.input.generations import GenerationReader
    from propme.tracing.input.prompt_echo import strip_prompt_prefix

    generations = map(strip_prompt_prefix, GenerationReader(path, InputFields(), ReadDiagnostics()))
    texts = [generation.text for generation in generations if not generation.filtered]
    return [*map(len, tokenizer.encode_batch(texts))] or [0]


def main() -> None:
    args = parse_args()
    from propme.index import Index
    from propme.prompts.human_text import HumanTextSampler, read_generation_lengths

    corpus = open_index(args, args.index_dir)
    held_out = Index(args.held_out_index_dir, args.tokenizer_model)
    length_sources = [args.like, get_per_generation_path(args.like)] if args.like else [args.like_generations]
    corpus_files = corpus.list_files() if corpus else []
    check_outputs([args.output_path], [*length_sources, *corpus_files, *held_out.list_files()])
    if args.like:
        lengths = read_generation_lengths(args.like)
    else:
        lengths = read_untraced_lengths(args.like_generations, held_out.tokenizer)
    human_text = HumanTextSampler(held_out, corpus, args.seed)
    lines = human_text.sample_lines(lengths, args.count)
    write_marked_jsonl(args.output_path, lines)

    document_count = len({line["doc_ix"] for line in lines})
    if human_text.excluded_count:
        log_info(f"Excluded {human_text.excluded_count:,} held-out document(s) that also occur in the corpus")
    if human_text.too_short_count:
        log_info(f"{human_text.too_short_count:,} spans are shorter than their generation: no document is long enough")
    if document_count < MIN_RECOMMENDED_DOCUMENTS:
        log_info(
            f"The chance level from {document_count:,} document(s) is imprecise; hold out more, or split long ones"
        )
    log_info(f"Wrote {len(lines):,} spans from {document_count:,} document(s) to {args.output_path}")


if __name__ == "__main__":
    run_main(main)
