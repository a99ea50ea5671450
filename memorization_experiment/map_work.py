"""Map which parts of a text, such as a book or a licence, a model reproduces.

    python memorization_experiment/map_work.py --model EleutherAI/gpt-neo-125m --text book.txt --output-dir map

A window slides over the text. Given each window's prefix, the script measures whether greedy decoding produces the
continuation, and the probability q that one sample does. It needs no corpus and no index.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, generation_flags, log_info, log_messages, run_main
from propme.cli.loading import load_model
from propme.config.generation import BatchingSettings, FormattingSettings
from propme.config.work_map import MapSettings, NpExtractionSettings
from propme.formats.work_map import MapPaths, read_cached_windows
from propme.runtime.fs import check_outputs
from propme.runtime.text_columns import format_columns


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    generation_flags.add_model(parser)
    file_options: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--text", required=True, **file_options, help="The works to map, as plain text in UTF-8.")
    add("--control", **file_options, help="Similar text that the model has not seen. It sets a threshold on q.")
    add("--reference", metavar="NAME", help="A model that has not seen the works. It scores the same windows.")
    add("--reference-revision", metavar="REVISION", help="The reference's branch, tag or commit on the Hub.")
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Write map.json, map.png and map.html here.")
    flags.add_settings(parser, MapSettings)
    flags.add_settings(parser, NpExtractionSettings)
    generation_flags.add_device(parser)
    help_text = "Load the model and the reference in this quantization. auto selects by the loss on the works."
    flags.add_settings(parser, FormattingSettings, "quantization", help=help_text)
    flags.add_settings(parser, BatchingSettings, "batch_size")
    args = parser.parse_args()
    if args.reference_revision and not args.reference:
        parser.error("--reference-revision requires --reference")
    return args


def main() -> None:
    args = parse_args()
    from propme.work_map.works import read_works

    # Validate the inputs before the slow import of torch.
    settings, paths = flags.read_settings(MapSettings, args), MapPaths.from_directory(args.output_dir)
    check_outputs(list(paths), args.text + args.control)
    all_works, cached_windows = read_works(args.text + args.control), read_cached_windows(paths.results)
    from propme.work_map.job import MapJob
    from propme.work_map.table import build_table

    job = MapJob(
        works=all_works[: len(args.text)],
        controls=all_works[len(args.text) :],
        model_name=args.model,
        revision=args.revision,
        reference_name=args.reference,
        reference_revision=args.reference_revision,
        selects_quantization=args.quantization == "auto",
        batch_size=args.batch_size,
        settings=settings,
        np_settings=flags.read_settings(NpExtractionSettings, args),
        load_model=partial(load_model, args, quantization=args.quantization),
    )
    result = job.write_map(paths, cached_windows)
    print(*format_columns(build_table(result), "", align_right=True, min_value_width=16), sep="\n")
    log_messages(result.cautions)
    log_info(f"Wrote {paths.results}, {paths.plot.name} and {paths.page.name}")


if __name__ == "__main__":
    run_main(main)
