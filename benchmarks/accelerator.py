"""Test and time every command that runs a model on a CUDA device, then time the CPU stages on 1 to 16 cores.

    python benchmarks/accelerator.py

It downloads nothing. The model has the shape of Llama-2-7B and random weights in bfloat16, and needs 14 GB of disk. The
corpus is the Python source of the installed packages, and the tokenizer is trained on it.
"""

import argparse
import itertools
import random
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import build_command, measure_command, print_table, sample_prompts

from propme.cli import Parser, flags, run_main
from propme.readers.streams import read_json
from propme.runtime.fs import remove_path, write_jsonl

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PARTS = ("tests", "generation", "baselines", "commands", "cores")
VOCABULARY_SIZE, HEAD_SIZE = 32000, 128
PASSAGE_CHARACTERS = 200  # About 50 tokens.
RECORD_CHARACTERS = 1000
BASELINE_TIMEOUT_SECONDS = 300

Row = list[object]


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--work-dir", type=Path, default="outputs/accelerator", help="Keep the model, corpus and outputs here.")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="Run only these parts.")
    for flag, default, help_text in [
        ("--prompts", 1024, "The number of prompts, prefixes, windows and records."),
        ("--max-new-tokens", 256, "Generate this many tokens for each prompt."),
        ("--layers", 32, "The model's number of layers."),
        ("--heads", 32, f"The model's number of attention heads, each of size {HEAD_SIZE}."),
        ("--corpus-mb", 200, "The maximum size of the corpus."),
    ]:
        add(flag, type=flags.parse_positive_int, default=default, metavar="N", help=help_text)
    help_text = "Try `model.generate` with each of these batch sizes."
    add("--batch-sizes", type=int, nargs="+", default=[128, 205, 256, 342], metavar="N", help=help_text)
    return parser.parse_args()


def read_source_files(max_bytes: int) -> list[str]:
    """Return the text of random Python files of the installed packages, up to about `max_bytes`."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    sizes = itertools.accumulate(path.stat().st_size for path in paths)
    selected_paths = itertools.takewhile(lambda pair: pair[1] <= max_bytes, zip(paths, sizes, strict=True))
    return [text for path, _ in selected_paths if (text := path.read_text("utf-8", "replace")).strip()]


def save_models(args: argparse.Namespace, documents: list[str], directory: Path) -> None:
    """Save a tokenizer and a random model in `directory`/model, and a random LoRA of it in `directory`/adapter."""
    import peft
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents[:2000], VOCABULARY_SIZE, show_progress=False, special_tokens=["</s>"])
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="</s>")
    wrapper.save_pretrained(directory / "model")
    hidden_size = args.heads * HEAD_SIZE
    config = transformers.LlamaConfig(
        vocab_size=len(wrapper),
        hidden_size=hidden_size,
        intermediate_size=hidden_size * 43 // 16,
        num_hidden_layers=args.layers,
        num_attention_heads=args.heads,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=wrapper.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[wrapper.eos_token_id] = 0  # Greedy decoding then never ends early.
    model.save_pretrained(directory / "model")
    model.name_or_path = str(directory / "model")
    lora_config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora_config).save_pretrained(str(directory / "adapter"))


def prepare_inputs(args: argparse.Namespace) -> None:
    """Write the corpus, the models and each command's input to `args.work_dir`."""
    directory, count = args.work_dir, args.prompts
    documents = read_source_files(args.corpus_mb * 10**6)
    write_jsonl(directory / "corpus/source.jsonl", ({"text": text} for text in documents))
    write_jsonl(directory / "prompts.jsonl", sample_prompts(count))
    # The end of a file is less often a licence than its start.
    records = [text[-RECORD_CHARACTERS:] for text in documents if len(text) > 2 * RECORD_CHARACTERS][:count]
    write_jsonl(directory / "records.jsonl", ({"text": text} for text in records))
    pairs = ((text[:PASSAGE_CHARACTERS], text[PASSAGE_CHARACTERS : 2 * PASSAGE_CHARACTERS]) for text in records)
    write_jsonl(directory / "prefixes.jsonl", ({"text": a, "continuation": b, "copies": 1} for a, b in pairs))
    (directory / "work.txt").write_text("".join(records[: count // 8 + 1]), "utf-8")
    save_models(args, documents, directory)


def measure_generation(args: argparse.Namespace) -> Iterator[Row]:
    directory, output = args.work_dir, args.work_dir / "generations.json"
    job = ["--input-jsonl", directory / "prompts.jsonl", "--max-new-tokens", args.max_new_tokens]
    job += ["--output-file", output]

    def build_row(title: str, process_seconds: float, seconds: float) -> Row:
        return [title, process_seconds, seconds, f"{args.prompts * args.max_new_tokens / seconds:,.0f}"]

    cases = {
        "generate.py": ["model"],
        "generate.py, sampled": ["model", "--do-sample"],
        "generate.py, LoRA": ["adapter"],
    }
    for title, (model, *extra_flags) in cases.items() if "generation" in args.only else ():
        usage = measure_command(build_command("generate", "--model", directory / model, *job, *extra_flags))
        yield build_row(title, usage.seconds, read_json(output)["runtime_seconds"])
    baselines = {"model.generate": ["--batch-sizes", *args.batch_sizes], "generate_batch": []}
    for title, batch_flags in baselines.items() if "baselines" in args.only else ():
        command = [sys.executable, BENCHMARK_DIRECTORY / "plain_transformers.py", "--model", directory / "model"]
        process_seconds = measure_command([*command, *job, *batch_flags], timeout=BASELINE_TIMEOUT_SECONDS).seconds
        if process_seconds > BASELINE_TIMEOUT_SECONDS:
            yield [title, f"Over {BASELINE_TIMEOUT_SECONDS}", "", ""]
            continue
        runs = read_json(output)["runs"]
        startup_seconds = process_seconds - sum(seconds for seconds, _ in runs.values())
        for batch_size, (seconds, is_complete) in runs.items():
            row = build_row(f"{title}, batch size {batch_size}", startup_seconds + seconds, seconds)
            yield row if is_complete else [row[0], "Out of memory", "", ""]


def measure_commands(directory: Path) -> Iterator[Row]:
    model = ["--model", directory / "model"]
    extraction = ["--prefixes", directory / "prefixes.jsonl", "--output", directory / "extraction.json"]
    for title, extra_flags in {"Extraction, greedy": ["--greedy-only"], "Extraction, with q": []}.items():
        usage = measure_command(build_command("extraction", *model, *extraction, *extra_flags))
        yield [title, f"{len(read_json(directory / 'extraction.json')['items']):,} prefixes", usage.seconds]

    remove_path(directory / "map")
    map_flags = ["--text", directory / "work.txt", "--keep-layout", "--output-dir", directory / "map"]
    usage = measure_command(build_command("map_work", *model, *map_flags))
    yield ["Map", f"{len(read_json(directory / 'map/map.json')['works'][0]['windows']):,} windows", usage.seconds]

    index, sample, scores = directory / "index", directory / "sample.jsonl", directory / "scores.jsonl"
    index_flags = ["--save-dir", index, "--tokenizer", directory / "model/tokenizer.json"]
    measure_command(build_command("build_index", "--data-dir", directory / "records.jsonl", *index_flags))
    measure_command(build_command("sample_records", "--index-dir", index, "--output", sample))
    scoring_flags = ["--sample", sample, "--output", scores, "--quantization", "none"]
    usage = measure_command(build_command("score_records", "--model", directory / "adapter", *scoring_flags))
    yield ["Scoring, LoRA and base", f"{len(scores.read_bytes().splitlines()) - 1:,} records", usage.seconds]


def main() -> None:
    args = parse_args()
    args.work_dir = directory = args.work_dir.absolute()
    if "tests" in args.only:
        tests = ["tests/generation/test_accelerator.py", "tests/generation/test_token_scoring.py"]
        subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], cwd=BENCHMARK_DIRECTORY.parent, check=True)
    if not (directory / "adapter").exists():
        with ProcessPoolExecutor(1) as executor:  # Its exit frees the GPU.
            executor.submit(prepare_inputs, args).result()
    if {"generation", "baselines"} & set(args.only):
        title = f"{args.prompts:,} prompts, {args.max_new_tokens} new tokens"
        print_table(title, "Method | Whole process, s | Generating, s | Tokens a second", measure_generation(args))
    if "commands" in args.only:
        print_table("Other commands", "Command | Input | Whole process, s", measure_commands(directory))
    if "cores" in args.only:
        cores_flags = ["--tokenizer", directory / "model/tokenizer.json", "--work-dir", directory / "cores"]
        subprocess.run(
            [sys.executable, BENCHMARK_DIRECTORY / "cores.py", directory / "corpus", *cores_flags], check=True
        )


if __name__ == "__main__":
    run_main(main)
