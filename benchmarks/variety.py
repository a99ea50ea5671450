"""Benchmark the text kinds, input formats and interfaces that the headline benchmarks omit, to find the slowest.

    python benchmarks/variety.py my_corpus/ --languages da=danish_corpus/ zh=chinese_corpus/

Each further corpus is indexed by itself, and traced with texts held out from it.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
from harness import Workspace, build_command, build_parser, measure_best_seconds, measure_command, print_table
from run import PEERS_COMMAND, Rows

from propme import build_index
from propme.cli.command import find_scripts
from propme.corpus.delimiter_tokens import find_delimiter_tokens
from propme.runtime.fs import remove_path, write_chunks, write_jsonl

COMMAND = [sys.executable, "-m", "propme"]


def measure_per_token(name: str, workspace: Workspace, texts: Path, *flags: object) -> list[object]:
    command = workspace.build_trace_command(workspace.warm_index(), texts, *flags)
    seconds = measure_best_seconds(2, command)
    summary, per_generation = (
        json.loads((workspace.directory / f"summary{end}.json").read_text()) for end in ("", "_per_generation")
    )
    size, tokens = (workspace.directory / "results.jsonl").stat().st_size, sum(per_generation["tokens"])
    count = summary["total_generations"]
    return [name, f"{count:,}", summary["total_docs"] / count, seconds, 1e6 * seconds / tokens, size // tokens]


def train_large_tokenizer(workspace: Workspace) -> Path:
    path = workspace.directory / "tokenizer-100k.json"
    if not path.exists():
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        texts = (str(record["text"]) for record in itertools.islice(workspace.iter_documents(False), 0, None, 3))
        tokenizer.train_from_iterator(texts, vocab_size=100_000, min_frequency=1, show_progress=False)
        tokenizer.save(str(path))
    return path


def measure_text_kinds(args: argparse.Namespace, workspace: Workspace) -> Rows:
    default_texts = workspace.get_texts_path("unseen")
    yield measure_per_token("The corpus itself", workspace, default_texts)
    for name, directory in (pair.split("=") for pair in args.languages):
        other = Workspace(argparse.Namespace(**vars(args) | {"corpus": Path(directory)}))
        yield measure_per_token(name, other, other.get_texts_path("unseen"))
    if args.generations:
        yield measure_per_token("Model output", workspace, args.generations)
    yield measure_per_token("Text mode", workspace, default_texts, "--match-mode", "text")
    yield measure_per_token(
        "k-eidetic, copied", workspace, workspace.get_texts_path("copied"), "--k-eidetic-values", "1,5,10"
    )
    for tokens in (20, 2560, 4000, 32_000):
        count = args.texts * 256 // tokens // (1 if tokens < 256 else 4)
        yield measure_per_token(f"{tokens:,} tokens", workspace, workspace.get_texts_path("unseen", count, tokens))
    wide = Workspace(argparse.Namespace(**vars(args) | {"tokenizer": str(train_large_tokenizer(workspace))}))
    yield measure_per_token("100,000 ids", wide, wide.get_texts_path("unseen"))


def write_corpus_formats(workspace: Workspace) -> Iterator[tuple[str, Path]]:
    records, directory = list(workspace.iter_documents(False)), workspace.directory / "forms"
    remove_path(directory)
    for name in ("plain.jsonl", "one.jsonl.zst"):
        write_jsonl(directory / name, records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), directory / "a.parquet", row_group_size=1000)
    for record_index, record in enumerate(records):
        write_chunks(directory / f"files/{record_index}.txt", [str(record["text"]).encode()], scratch=True)
    text = "".join(str(record["text"]) for record in records)
    for name, size in (("tenth.jsonl", len(text) // 10), ("whole.jsonl", len(text))):
        write_jsonl(directory / name, [{"text": text[:size]}])
    write_jsonl(directory / "twice.jsonl", [{"text": text[: len(text) // 2]}] * 2)
    yield from (("JSON Lines", directory / "plain.jsonl"), ("One zstd file", directory / "one.jsonl.zst"))
    yield from (("Parquet", directory / "a.parquet"), (f"{len(records):,} text files", directory / "files"))
    yield from (
        ("A tenth as one document", directory / "tenth.jsonl"),
        ("All as one document", directory / "whole.jsonl"),
    )
    yield "Half as one document, twice", directory / "twice.jsonl"


def measure_corpus_formats(workspace: Workspace) -> Rows:
    directory = workspace.directory / "form-index"
    for name, path in write_corpus_formats(workspace):
        remove_path(directory)
        usage = measure_command(
            build_command(
                "build_index", "--data-dir", path, "--save-dir", directory, "--tokenizer", workspace.tokenizer
            )
        )
        tokens = json.loads((directory / "manifest.json").read_text())["tokens"]
        yield [name, f"{tokens:,}", usage.seconds, tokens / usage.seconds / 1e6, usage.peak_bytes // 10**6]


def measure_min_seconds(command: list[object], output: Path) -> list[float]:
    """Return the minimum wall time and CPU time of three runs of `command`, deleting `output` before each."""
    runs = []
    for _ in range(3):
        remove_path(output)
        runs.append(measure_command(command))
    return [min(run.seconds for run in runs), min(run.cpu_seconds for run in runs)]


def measure_text_fields(workspace: Workspace, baseline_checkout: Path | None) -> Rows:
    """Yield indexing times of the same texts in several schemas, as documents and as their first 200,000 lines."""
    directory = workspace.directory / "fields"
    output, documents = directory / "output", [str(record["text"]) for record in workspace.iter_documents(False)]
    lines = (line for document in documents for line in document.splitlines() if line)

    def build(path: Path, *flags: object) -> list[object]:
        return build_command(
            "build_index", "--data-dir", path, "--save-dir", output, "--tokenizer", workspace.tokenizer, *flags
        )

    for length, texts in (("Documents", documents), ("Lines", list(itertools.islice(lines, 200_000)))):
        remove_path(directory)
        write_jsonl(directory / "plain.jsonl", ({"id": n, "text": text} for n, text in enumerate(texts)))
        write_jsonl(directory / "nested.jsonl", ({"id": n, "doc": {"text": text}} for n, text in enumerate(texts)))
        write_jsonl(directory / "listed.jsonl", ({"id": n, "parts": [{"text": text}]} for n, text in enumerate(texts)))
        index = build_index(directory / "plain.jsonl", directory / "index", workspace.tokenizer, shards=1)
        shard, end_id = index.shards[0], find_delimiter_tokens(index.tokenizer, None).separator_id or 0
        np.save(directory / "ids.npy", np.where(shard.ids == shard.ids[0], end_id, shard.ids))
        commands = {
            "JSON Lines": build(directory / "plain.jsonl"),
            "doc.text": build(directory / "nested.jsonl", "--text-field", "doc.text"),
            "parts[].text": build(directory / "listed.jsonl", "--text-field", "parts[].text"),
            "Token file": build(directory / "ids.npy", "--separator-id", end_id),
            "The sorter alone": [*PEERS_COMMAND, "sort", "propme", shard.get_path("tokenized"), output],
        }
        if baseline_checkout:
            program = [sys.executable, baseline_checkout / "01_indexing/build_index.py"]
            commands["JSON Lines, --earlier"] = [*program, *commands["JSON Lines"][2:]]
        for name, command in commands.items():
            yield [length, name, *measure_min_seconds(command, output)]


def measure_interfaces(workspace: Workspace) -> Rows:
    directory = workspace.warm_index()
    helps = {
        name: measure_best_seconds(2, [*COMMAND, name, "--help"])
        for name, path in find_scripts().items()
        if path.suffix == ".py"
    }
    yield [f"--help, the slowest of {len(helps)} commands ({max(helps, key=helps.__getitem__)})", max(helps.values())]
    for count in (5, workspace.text_count):
        texts = workspace.get_texts_path("unseen", count)
        command = workspace.build_trace_command(directory, texts)
        read = f"[json.loads(line)['text'] for line in open({str(texts)!r})]"
        program = f"import json, propme; propme.trace(propme.Index({str(directory)!r}), {read}).summary()"
        yield [f"simple_trace.py, {count:,} texts", measure_best_seconds(3, command)]
        yield [f"propme trace, {count:,} texts", measure_best_seconds(3, [*COMMAND, "trace", *command[2:]])]
        yield [f"propme.trace(), {count:,} texts", measure_best_seconds(2, [sys.executable, "-c", program])]
    index = ["--index-dir", directory]
    outputs = [
        f"--{name}-output={workspace.directory / name}"
        for name in ("sample", "trace", "per-query", "summary", "failed-log")
    ]
    for name, *flags in (
        ["compute_unigrams", *index, "--output-path", workspace.directory / "unigrams.json"],
        ["sample_docs", *index, "--output-path", workspace.directory / "samples.jsonl", "--num-docs", 1000],
        ["extract_prefixes", *index, "--output-path", workspace.directory / "prefixes.jsonl", "--num-docs", 1000],
        ["validation"],
        ["validation_full", *index, *outputs, "-n", 200],
        ["verify_index", *index],
        ["verify_index", *index, "--full"],
    ):
        yield [
            f"{name}.py" + " --full" * ("--full" in flags),
            measure_best_seconds(1, build_command(str(name), *flags)),
        ]


def measure_scan_commands(workspace: Workspace) -> Rows:
    """Yield the times of the commands that read a corpus without an index, and of sampling their control."""
    held_out, directory = workspace.held_out_index.directories[0], workspace.directory
    corpus = ["--corpus", directory / "seen.jsonl", "--tokenizer-model", workspace.tokenizer]
    outputs = ["--results-output", directory / "results.jsonl", "--summary-output", directory / "summary.json"]
    for count in (5, workspace.text_count):
        command = build_command(
            "simple_trace", *corpus, "--dataset", workspace.get_texts_path("unseen", count), *outputs
        )
        yield [f"simple_trace.py --corpus, {count:,} texts", measure_best_seconds(1, command)]
    command = build_command(
        "extract_prefixes", *corpus, "--num-docs", 1000, "--output-path", directory / "prefixes.jsonl"
    )
    yield ["extract_prefixes.py --corpus", measure_best_seconds(1, command)]
    like = [
        "--index-dir",
        workspace.warm_index(),
        "--held-out-index-dir",
        held_out,
        "--like",
        directory / "summary.json",
    ]
    yield [
        "cut_human_text.py",
        measure_best_seconds(1, build_command("cut_human_text", *like, "--output-path", directory / "human.jsonl")),
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--languages", nargs="+", default=[], metavar="NAME=DIR", help="Time these corpora too.")
    parser.add_argument("--generations", type=Path, help="Time this file of a real model's output too.")
    parser.add_argument("--earlier", type=Path, metavar="DIR", help="Time this other checkout's builder too.")
    parser.add_argument(
        "--only", nargs="+", default=["kinds", "inputs", "fields", "interfaces"], help="Print only these tables."
    )
    args = parser.parse_args()
    workspace = Workspace(args)
    if "kinds" in args.only:
        header = "Kind | Texts | Documents a text | Seconds | µs a token | Result bytes a token"
        print_table("Tracing unseen text", header, measure_text_kinds(args, workspace))
    if "inputs" in args.only:
        print_table(
            "Indexing",
            "Input | Tokens | Seconds | M tokens a second | Peak MB of one process",
            measure_corpus_formats(workspace),
        )
    if "fields" in args.only:
        print_table(
            "Reading a corpus",
            "Texts | Input | Seconds | Processor seconds",
            measure_text_fields(workspace, args.earlier),
        )
    if "interfaces" in args.only:
        print_table(
            "Interfaces",
            "Command | Seconds",
            itertools.chain(measure_interfaces(workspace), measure_scan_commands(workspace)),
        )


if __name__ == "__main__":
    main()
