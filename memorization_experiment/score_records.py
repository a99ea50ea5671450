r"""Write each token's log-probability in a sample of records, under a model and its reference.

    python memorization_experiment/score_records.py --sample record_sample.jsonl --model ./adapter \
        --output record_scores.jsonl

Every turn is scored, in the format that the model was trained on. With --api_base, the model runs on a server. If the
model cannot score its input, the file says why and has no records. After an interruption, the same command resumes.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, backend_flags, flags, log_info, run_main, server_flags
from propme.config.scoring import ScoringSettings
from propme.hub.model_sources import ModelSource, find_adapter_base
from propme.hub.output_guard import check_output_is_not_model_file
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--sample", type=Path, required=True, metavar="FILE", help="The file from sample_records.py.")
    add("--output", type=Path, default=Path("record_scores.jsonl"), metavar="FILE", help="Write the scores here.")
    backend_flags.add_backend(parser)
    add_reference = parser.add_mutually_exclusive_group().add_argument
    reference_help = "A model that was not trained on the data. The default is an adapter's base."
    add_reference("--reference", metavar="NAME", help=reference_help)
    add_reference("--no-reference", action="store_true", help="Score without a reference model.")
    add("--reference-revision", metavar="REVISION", help="The branch, tag or commit of --reference on the Hub.")
    api_base_help = "The server that runs the reference. By default it runs locally."
    add("--reference-api-base", type=server_flags.parse_base_url, metavar="URL", help=api_base_help)
    add("--reference-tokenizer", metavar="NAME", help="Like --tokenizer, for --reference-api-base.")
    add("--reference-served-as", metavar="NAME", help="Like --served_as, for --reference-api-base.")
    flags.add_settings(parser, ScoringSettings)
    args = parser.parse_args()
    if args.reference_revision and not args.reference:
        parser.error("--reference-revision needs --reference")
    return args


def find_reference(args: argparse.Namespace) -> ModelSource | None:
    if args.reference:
        return ModelSource(args.reference, args.reference_revision)
    return None if args.no_reference else find_adapter_base(args.model, args.revision)


def build_reference_args(args: argparse.Namespace, reference: ModelSource) -> argparse.Namespace:
    """Return `args` with the reference in place of the model."""
    overrides = {name: getattr(args, f"reference_{name}") for name in ("api_base", "tokenizer", "served_as")}
    overrides |= {"model": reference.name, "revision": reference.revision, "quantization": "auto"}
    if args.reference_api_base != args.api_base:
        overrides |= {"server": "auto", "api_key": None}
    return argparse.Namespace(**vars(args) | overrides)


def main() -> None:
    args = parse_args()
    from propme.attacks.scoring.job import ModelOpener, ScoringJob

    reference = find_reference(args)
    check_outputs([args.output], [args.sample, args.format_from])
    check_output_is_not_model_file(args.output, [args.model, args.tokenizer, reference.name if reference else None])
    reference_opener = None
    if reference:
        open_reference = partial(backend_flags.open_reference, build_reference_args(args, reference))
        reference_opener = ModelOpener(reference, open_reference)
    ScoringJob(
        sample_path=args.sample,
        output_path=args.output,
        model=ModelOpener(ModelSource(args.model, args.revision), partial(backend_flags.open_backend, args)),
        reference=reference_opener,
        format_request=backend_flags.read_format_request(args),
        settings=flags.read_settings(ScoringSettings, args),
        batch_size=args.batch_size,
        log=log_info,
    ).write_scores()
    log_info(f"Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
