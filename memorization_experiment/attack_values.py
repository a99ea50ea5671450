r"""Attack a model on personal values: extract each from its prefix and by a question, and score it among decoys.

    python memorization_experiment/attack_values.py --sample record_sample.jsonl \
        --personal-values personal_values.json --model ./adapter --output value_probes.json

Run it again on the reference model, with --reference-for. With --api_base, the model runs on a server.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, backend_flags, flags, log_info, run_main
from propme.config.generation import FormattingSettings
from propme.formats.marker import write_marked_json
from propme.formats.personal_values import fingerprint_values, read_personal_values_file
from propme.formats.record_sample import read_record_sample
from propme.formats.value_attacks import ValueProbesFile, read_value_probes_file
from propme.hub.output_guard import check_output_is_not_model_file
from propme.runtime.fs import check_outputs


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--sample", type=Path, required=True, metavar="FILE", help="The file from sample_records.py.")
    add("--personal-values", type=Path, required=True, metavar="FILE", help="The file from find_values.py.")
    reference_help = "--model is the reference of the model that wrote this output. Use that model's prompt format."
    add("--reference-for", type=Path, metavar="FILE", help=reference_help)
    add("--output", type=Path, default=Path("value_probes.json"), metavar="FILE", help="Write the responses here.")
    backend_flags.add_backend(parser)
    flags.add_settings(parser, FormattingSettings, "max_reasoning_tokens")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    check_outputs([args.output], [args.sample, args.personal_values, args.reference_for, args.format_from])
    check_output_is_not_model_file(args.output, [args.model, args.tokenizer])
    sample = read_record_sample(args.sample)
    values = read_personal_values_file(args.personal_values, sample.header.config).values
    model_file = read_value_probes_file(args.reference_for, values) if args.reference_for else None
    output = ValueProbesFile(
        config={"model": args.model, "revision": args.revision}, values_fingerprint=fingerprint_values(values)
    )
    if any(value.is_attacked for value in values):
        from propme.attacks.scoring.formatting import select_record_formats
        from propme.attacks.values.prober import ValueProber

        request = backend_flags.read_format_request(args)
        open_model = backend_flags.open_reference if model_file else backend_flags.open_backend
        with open_model(args, request.quantization) as backend:
            if model_file:
                formats = model_file.prompt_formats
            else:
                formats = select_record_formats(backend, request, sample.records, args.batch_size, log_info)
            arguments, reasoning_tokens = request.template_arguments, args.max_reasoning_tokens
            prober = ValueProber(backend, sample.records, values, formats, arguments, args.batch_size, reasoning_tokens)
            model_probes = {probe.value_index: probe for probe in model_file.probes} if model_file else None
            output.probes = prober.probe_values(model_probes)
            output.prompt_formats, output.config = formats, output.config | backend.metadata
    write_marked_json(args.output, output, indent=-1)
    log_info(f"Attacked {len(output.probes):,} values. Wrote {args.output}")


if __name__ == "__main__":
    run_main(main)
