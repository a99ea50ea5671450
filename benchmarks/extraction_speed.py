"""Time greedy extraction beside a plain batched `model.generate` loop and another checkout, each as a whole process.

    python benchmarks/extraction_speed.py --rows DIR/cases/pile/rows.npy --baseline CHECKOUT

Each row has 100 GPT-2 tokens. Its text is split into 50 tokens of the model's own and up to 50 more. All runs have the
same float32 weights and cores. The exit status is 1 if a result differs from the plain loop's.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import build_command, measure_command, print_table
from rapidfuzz.distance import Levenshtein
from tokenizers import Tokenizer

from propme.cli import Parser, flags, run_main
from propme.formats.extraction import read_extraction_file
from propme.hub.model_sources import ModelSource, find_model_file
from propme.readers.streams import read_json
from propme.runtime.fs import write_jsonl

PREFIX_TOKENS = CONTINUATION_TOKENS = 50
PLAIN_BATCH_SIZE = 128


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--rows", type=Path, required=True, metavar="FILE", help="Passages of the Pile, as an array of GPT-2 tokens.")
    add("--baseline", type=Path, metavar="CHECKOUT", help="Compare with this checkout's extraction.py too.")
    add("--model", default="EleutherAI/pythia-70m", help="A causal model that has a tokenizer.json.")
    add("--prefixes", type=flags.parse_positive_int, default=300, metavar="N", help="Use this many rows.")
    return parser.parse_args()


def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(find_model_file(ModelSource(model), "tokenizer.json")))


def split_passages(texts: list[str], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Return a prefix record, with the `passage_ids`, for each of `texts` that splits between characters."""
    records = []
    for text in texts:
        ids = tokenizer.encode(text).ids[: PREFIX_TOKENS + CONTINUATION_TOKENS]
        prefix, passage = tokenizer.decode(ids[:PREFIX_TOKENS]), tokenizer.decode(ids)
        if len(ids) > PREFIX_TOKENS and text.startswith(prefix) and text.startswith(passage):
            record = {"text": prefix, "continuation": passage[len(prefix) :], "sequel": text[len(passage) :]}
            records.append(record | {"copies": 1, "passage_ids": ids})
    return records


def match_text(text: str, passage_ids: list[int], tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Return whether `text` starts with the passage exactly, and approximately."""
    ids = tokenizer.encode(text).ids  # Edits are counted in the text's tokens, not in the generated ids.
    edit_count = min(Levenshtein.distance(ids[:end], passage_ids) for end in range(len(passage_ids) + 1))
    return text.startswith(tokenizer.decode(passage_ids)), edit_count <= (len(passage_ids) - PREFIX_TOKENS) // 10


def main() -> int:
    args = parse_args()
    tokenizer = load_tokenizer(args.model)
    texts = load_tokenizer("openai-community/gpt2").decode_batch(np.load(args.rows)[: args.prefixes].tolist())
    records = split_passages(texts, tokenizer)
    with tempfile.TemporaryDirectory() as directory:
        prefixes, prompts, output = (Path(directory, name) for name in ("prefixes.jsonl", "ids.jsonl", "output.json"))
        write_jsonl(prefixes, records)
        write_jsonl(prompts, ({"ids": record["passage_ids"][:PREFIX_TOKENS]} for record in records))

        plain_command = [sys.executable, Path(__file__).with_name("plain_transformers.py"), "--model", args.model]
        plain_command += ["--input-jsonl", prompts, "--output-file", output, "--batch-sizes", PLAIN_BATCH_SIZE]
        usages = {"Plain loop": measure_command([*plain_command, "--max-new-tokens", CONTINUATION_TOKENS])}
        pairs = zip(read_json(output)["texts"], records, strict=True)
        results = {"Plain loop": [match_text(text, record["passage_ids"], tokenizer) for text, record in pairs]}

        commands = {"This checkout": build_command("extraction")}
        if args.baseline:
            commands["Baseline"] = [sys.executable, args.baseline / "memorization_experiment/extraction.py"]
        job = ["--prefixes", prefixes, "--output", output, "--model", args.model, "--greedy-only"]
        for title, command in commands.items():
            usages[title] = measure_command([*command, *job])
            results[title] = [(bool(i.extracted), bool(i.approximately)) for i in read_extraction_file(output).items]
    plain_seconds = usages["Plain loop"].seconds
    print_table(
        f"{args.model}: {len(records)} prefixes",
        "Program | Seconds | CPU seconds | Speedup | Exact | Approximate",
        (
            [title, usage.seconds, usage.cpu_seconds, plain_seconds / usage.seconds, *np.sum(results[title], axis=0)]
            for title, usage in usages.items()
        ),
    )
    return int(any(result != results["Plain loop"] for result in results.values()))


if __name__ == "__main__":
    run_main(main)
