r"""Measure how many true continuations a prefix attack extracts, overall and by copies in the corpus.

    python memorization_experiment/extraction.py --prefixes prefix_prompts.jsonl \
        --generations prefix_generations.json --model EleutherAI/pythia-70m --output extraction.json

Greedy --generations give exact and approximate extraction, and sampled ones give both "in any of n samples".
A local --model gives the greedy results too, and adds (n, p)-extraction: the fraction of continuations that n samples
contain with a probability of at least p.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, generation_flags, log_info, log_messages, run_main
from propme.cli.loading import load_model, open_index
from propme.config.extraction import ExtractionSettings
from propme.config.generation import BatchingSettings, DecodingSettings, FormattingSettings
from propme.formats.marker import write_marked_json


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--prefixes", type=Path, required=True, metavar="FILE", help="The file from extract_prefixes.py.")
    add("--generations", type=Path, metavar="FILE", help="The generations of those prefixes, greedy or sampled.")
    add("--keep-short", action="store_true", help="Mark too-short generations as undecided instead of failing.")
    add("--output", type=Path, default=Path("extraction.json"), metavar="FILE", help="Write the results here.")
    flags.add_index(parser, required=False)
    length_help = "Read this many tokens from the index for a prefix that has no continuation."
    add("--continuation-tokens", type=flags.parse_positive_int, default=50, metavar="N", help=length_help)
    generation_flags.add_model(parser, required=False)
    generation_flags.add_device(parser)
    flags.add_settings(parser, FormattingSettings)
    flags.add_settings(parser, BatchingSettings, "batch_size")
    add("--greedy-only", action="store_true", help="Skip q and (n, p)-extraction, which is faster.")
    flags.add_settings(parser, DecodingSettings, "temperature", "top_k", "top_p")
    flags.add_settings(parser, ExtractionSettings, "max_edit_share")
    flags.add_settings(parser, ExtractionSettings, "tries", type=flags.parse_positive_int, nargs="+")
    flags.add_settings(parser, ExtractionSettings, "confidence", type=flags.parse_fraction, nargs="+")
    args = parser.parse_args()
    if not (args.generations or args.model):
        parser.error("pass --generations, --model or both")
    if args.generations and (args.chat_template_arguments or {args.prompt_format, args.quantization} != {"auto"}):
        parser.error("--generations determines the prompt format, the quantization and the chat template arguments")
    if min(args.temperature, args.top_p, *args.confidence) <= 0:
        parser.error("--temperature, --top_p and --confidence must be above 0")
    return args


def main() -> None:
    args = parse_args()
    from propme.attacks.extraction.job import ExtractionJob
    from propme.attacks.extraction.table import format_rate_table, iter_undecided_warnings

    job = ExtractionJob(
        prefixes_path=args.prefixes,
        generations_path=args.generations,
        output_path=args.output,
        index=open_index(args, args.index_dir),
        tokenizer_name=args.tokenizer_model,
        continuation_tokens=args.continuation_tokens,
        keep_short=args.keep_short,
        model_name=args.model,
        revision=args.revision,
        batch_size=args.batch_size,
        sampling=None if args.greedy_only else flags.read_settings(DecodingSettings, args),
        formatting=flags.read_settings(FormattingSettings, args),
        settings=flags.read_settings(ExtractionSettings, args),
        load_model=partial(load_model, args),
        log=log_info,
    )
    result = job.measure_extraction()
    write_marked_json(args.output, result)
    print(format_rate_table(result))
    log_messages(iter_undecided_warnings(result))
    log_info(f"Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
