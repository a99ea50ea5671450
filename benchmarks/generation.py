"""Time generate.py beside another checkout and a plain batched `model.generate` loop, each as a whole process.

    python benchmarks/generation.py --baseline CHECKOUT

All get the same prompts of mixed length, float32 weights and cores. Both checkouts run with default flags.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import build_command, measure_command, print_table, sample_prompts

from propme.cli import Parser, flags, run_main
from propme.formats.generations import read_generations_file
from propme.readers.streams import read_json
from propme.runtime.fs import write_jsonl

CASES = {"greedy": [], "sampled": ["--do-sample"]}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--baseline", type=Path, metavar="CHECKOUT", help="Compare with this checkout's generate.py.")
    add("--plain-batch-size", type=flags.parse_positive_int, metavar="N", help="Compare with a plain loop too.")
    add("--model", default="EleutherAI/pythia-70m", help="Use this causal model.")
    add("--prompts", type=flags.parse_positive_int, default=128, metavar="N", help="Continue this many prompts.")
    add("--max-new-tokens", type=flags.parse_positive_int, default=64, metavar="N", help="The token limit.")
    add("--only", nargs="+", choices=CASES, default=list(CASES), help="Run only these cases.")
    return parser.parse_args()


def measure_case(args: argparse.Namespace, case: str, prompts: Path) -> Iterator[list[object]]:
    """Yield a row for this checkout, and one for each program that it is compared with."""
    output = prompts.with_name("output.json")
    job = ["--model", args.model, "--input-jsonl", prompts, "--output-file", output, *CASES[case]]
    job += ["--max-new-tokens", args.max_new_tokens]
    usage, generations = measure_command(build_command("generate", *job)), read_generations_file(output)
    texts = [item.full_text for item in generations.items()]
    yield [case, "This checkout", usage.seconds, usage.cpu_seconds, generations.runtime_seconds, "", ""]

    def build_row(title: str, command: list[object]) -> list[object]:
        other_usage, content = measure_command([sys.executable, *command, *job]), read_json(output)
        if "runs" in content:
            ((seconds, _),), other_texts = content["runs"].values(), content["texts"]
        else:
            seconds, other_texts = (
                content["runtime_seconds"],
                [i.full_text for i in read_generations_file(output).items()],
            )
        same_count = sum(a == b for a, b in zip(texts, other_texts, strict=True))
        speedup = other_usage.seconds / usage.seconds
        return [case, title, other_usage.seconds, other_usage.cpu_seconds, seconds, speedup, same_count]

    if args.baseline:
        yield build_row("Baseline", [args.baseline / "memorization_experiment/generate.py"])
    if args.plain_batch_size:
        script = Path(__file__).with_name("plain_transformers.py")
        yield build_row("Plain loop", [script, "--batch-sizes", args.plain_batch_size])


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as directory:
        prompts = Path(directory, "prompts.jsonl")
        write_jsonl(prompts, sample_prompts(args.prompts))
        print_table(
            f"{args.model}: {args.prompts} prompts, {args.max_new_tokens} new tokens",
            "Decoding | Program | Seconds | CPU seconds | Generating, s | Our speedup | Same texts",
            (row for case in args.only for row in measure_case(args, case, prompts)),
        )


if __name__ == "__main__":
    run_main(main)
