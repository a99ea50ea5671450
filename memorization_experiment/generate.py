r"""Continue prompts, or reply to them, with a local transformers model.

    python memorization_experiment/generate.py --model EleutherAI/pythia-70m \
        --input_jsonl memorization_experiment/prompts/generic_en.jsonl --output_file generic_generations.json

Only the flags configure decoding. After an interruption, the same command resumes from the completed texts.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, generation_flags, log_messages, run_main
from propme.cli.loading import load_model
from propme.readers.diagnostics import ReadDiagnostics


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    generation_flags.add_job(parser)
    generation_flags.add_device(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    job = generation_flags.read_job(args)

    # Loading a model can take minutes, so validate the inputs and outputs first.
    job.check_output()
    diagnostics = ReadDiagnostics(args.skip_bad_records)
    prompts = job.read_prompts(diagnostics)
    log_messages(diagnostics.iter_messages())

    model = load_model(args, args.model, args.revision)
    plan = job.plan_tasks(prompts, model)
    log_messages(job.iter_chat_notes(plan, model))
    summary = job.write_generations(plan, model)
    log_messages(summary.iter_notes())


if __name__ == "__main__":
    run_main(main)
