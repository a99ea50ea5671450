"""Benchmark a scan against indexing followed by tracing, and against only reading the corpus.

    python benchmarks/scan.py my_corpus/ --tokenizer EleutherAI/pythia-70m --copies 4 --decon-python venv/bin/python

The corpus is that of scale.py. Of the texts, a tenth are copies, a tenth are edited copies, and the rest are unseen.
--decon-python names an interpreter that has PyPI's `decontaminate`, which needs Python 3.12. Linux only.
"""

import itertools
import json
import random
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
from harness import Workspace, build_command, build_parser, measure_command, print_table, sample_texts
from scale import iter_perturbed_documents

from propme import Index
from propme.config.indexing import BuildOptions
from propme.formats.results import read_results
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fs import remove_path, write_chunks, write_jsonl
from propme.runtime.parallel import WorkerPool
from propme.scan.corpus import Corpus, ScanChunk, iter_token_blocks
from propme.text.tokenizer import load_tokenizer

STEPS = ("read", "index", "scan", "first-copy", "zstd", "tokens", "index-tokens", "many", "decon")
DECON_PROGRAM = "import decon, sys; decon.detect(decon.Config(*sys.argv[1:]))"
DECON_TIMEOUT_SECONDS = 300
Row = list[object]
_load_cached_tokenizer = cache(load_tokenizer)


def _read_chunk(tokenizer: str, chunk: ScanChunk) -> None:
    for _ in iter_token_blocks(chunk, _load_cached_tokenizer(tokenizer), ReadDiagnostics()):
        pass


class ScanWorkspace(Workspace):
    """A workspace with an enlarged corpus and a mix of unseen, copied and edited texts."""

    def prepare_corpus(self, copies: int) -> None:
        self.corpus_directory = self.directory / f"copies-{copies}"
        for copy in range(copies):
            if not (self.corpus_directory / f"{copy}.jsonl").exists():
                write_jsonl(self.corpus_directory / f"{copy}.jsonl", iter_perturbed_documents(self, copy))
        self.output_directory, self.first_copy = self.directory / "scanned", self.directory / "first-copy"
        if not self.first_copy.exists():  # decon requires a directory.
            self.first_copy.mkdir()
            (self.first_copy / "0.jsonl").hardlink_to(self.corpus_directory / "0.jsonl")

    def get_mixed_texts_path(self, count: int) -> Path:
        path = self.directory / f"mixed-{count}.jsonl"
        if not path.exists():
            planted = count // 10
            records = [
                {"text": text, "kind": "unseen"}
                for text in sample_texts(self.held_out_index, count - 2 * planted, 256, False)
            ]
            records += [
                {"text": text, "kind": "copied"} for text in sample_texts(self.get_index(), planted, 256, False)
            ]
            edited = itertools.islice(sample_texts(self.get_index(), 2 * planted, 256, True), planted, None)
            records += [{"text": text, "kind": "edited"} for text in edited]
            random.Random(0).shuffle(records)
            write_jsonl(path, records)
        return path

    def convert_corpus(self, corpus_format: str) -> Path:
        """Return the directory of the corpus as zstd files of 100 MB of text, or as one token file per copy."""
        directory = self.directory / f"{self.corpus_directory.name}-{corpus_format}"
        for path in [] if directory.exists() else sorted(self.corpus_directory.iterdir()):
            if corpus_format == "zstd":
                with path.open("rb") as lines:
                    for part, chunk_lines in enumerate(iter(partial(lines.readlines, 100 << 20), [])):
                        write_chunks(directory / f"{path.stem}-{part:02}.jsonl.zst", chunk_lines)
            else:
                corpus = Corpus([path], self.tokenizer, BuildOptions())
                end = corpus.tokenizer.token_bytes.index(
                    b"</s>" if b"</s>" in corpus.tokenizer.token_bytes else b"<|endoftext|>"
                )
                all_blocks = (
                    block
                    for chunk in corpus.chunks
                    for block in iter_token_blocks(chunk, corpus.tokenizer, ReadDiagnostics())
                )
                write_chunks(
                    directory / f"{path.stem}.npy",
                    (np.insert(b.ids, b.doc_offsets[1:], end).astype("<u2").tobytes() for b in all_blocks),
                )
        return directory

    def build_trace_flags(self, count: int) -> list[object]:
        remove_path(self.output_directory)
        return [
            "--dataset",
            self.get_mixed_texts_path(count),
            "--results-output",
            self.output_directory / "r.jsonl",
            "--summary-output",
            self.output_directory / "s.json",
        ]

    def count_detected(self) -> str:
        """Return the numbers of copied and of edited texts that have a leak."""
        kinds = [
            (trace.columns or {}).get("kind")
            for trace in read_results(self.output_directory / "r.jsonl")
            if trace.leaks
        ]
        return f"{kinds.count('copied')}, {kinds.count('edited')}"

    def measure_reading(self) -> Row:
        start_time = time.perf_counter()
        list(
            WorkerPool().map(
                partial(_read_chunk, self.tokenizer),
                list(Corpus([self.corpus_directory], self.tokenizer, BuildOptions()).chunks),
            )
        )
        return ["Read and encode only", time.perf_counter() - start_time, "", "", "", ""]

    def measure_index_and_trace(self, title: str, corpus: Path) -> Row:
        directory, flags = self.directory / "built", self.build_trace_flags(self.text_count)
        build = measure_command(
            build_command("build_index", "--data-dir", corpus, "--save-dir", directory, "--tokenizer", self.tokenizer)
        )
        trace = measure_command(build_command("simple_trace", "--index-dir", directory, *flags))
        index = Index(directory)
        size, tokens = sum(path.stat().st_size for path in index.list_files()), index.tokens
        remove_path(directory)
        title = f"{title}, {tokens:,} tokens ({trace.seconds:.1f} s of it tracing)"
        seconds = [build.seconds + trace.seconds, build.cpu_seconds + trace.cpu_seconds]
        return [title, *seconds, build.peak_bytes / 1e9, size / 1e6, self.count_detected()]

    def measure_scan(self, title: str, corpus: Path, count: int, *extra_flags: object) -> Row:
        """Return the table row of one scan. Memory and scratch size are sampled every 2 seconds."""
        flags, peaks, ended = self.build_trace_flags(count), np.zeros(2), threading.Event()

        def sample_usage() -> None:
            while not ended.wait(2):
                with suppress(OSError, psutil.Error):
                    memory = sum(
                        process.memory_full_info().pss for process in psutil.Process().children(recursive=True)
                    )
                    scratch = [
                        path for work in self.output_directory.glob("*.unfinished-*/*/") for path in work.rglob("*")
                    ]
                    np.maximum(peaks, [memory, sum(path.stat().st_size for path in scratch)], out=peaks)

        threading.Thread(target=sample_usage, daemon=True).start()
        usage = measure_command(
            build_command("simple_trace", "--corpus", corpus, "--tokenizer-model", self.tokenizer, *flags, *extra_flags)
        )
        ended.set()
        return [title, usage.seconds, usage.cpu_seconds, peaks[0] / 1e9, peaks[1] / 1e6, self.count_detected()]

    def measure_decon(self, python: Path) -> Row:
        records = [json.loads(line) for line in self.get_mixed_texts_path(self.text_count).open()]
        evals, reports = self.directory / "decon-evals", self.directory / "decon-reports"
        lines = (
            {"eval_key": "texts", "eval_instance_index": n, "split": "test", "question": record["text"]}
            | {"doc_id": n + 1, "fingerprint": str(n)}
            for n, record in enumerate(records)
        )
        write_jsonl(evals / "texts.jsonl", lines)
        remove_path(reports)
        usage = measure_command(
            [python, "-c", DECON_PROGRAM, self.first_copy, evals, reports], timeout=DECON_TIMEOUT_SECONDS
        )
        hits = {json.loads(line)["eval_instance_index"] for path in reports.rglob("*.jsonl") for line in path.open()}
        kinds = [records[record_index]["kind"] for record_index in hits]
        return [
            "decon, on the first copy only",
            usage.seconds,
            usage.cpu_seconds,
            usage.peak_bytes / 1e9,
            "",
            f"{kinds.count('copied')}, {kinds.count('edited')}",
        ]


def run_steps(workspace: ScanWorkspace, steps: list[str], decon_python: Path | None) -> Iterator[Row]:
    count = workspace.text_count
    measurements = {
        "read": workspace.measure_reading,
        "index": lambda: workspace.measure_index_and_trace("Index JSON Lines and trace", workspace.corpus_directory),
        "scan": lambda: workspace.measure_scan("Scan JSON Lines", workspace.corpus_directory, count),
        "first-copy": lambda: workspace.measure_scan("Scan its first copy only", workspace.first_copy, count),
        "zstd": lambda: workspace.measure_scan("Scan zstd", workspace.convert_corpus("zstd"), count),
        "tokens": lambda: workspace.measure_scan("Scan token files", workspace.convert_corpus("tokens"), count),
        "index-tokens": lambda: workspace.measure_index_and_trace(
            "Index token files and trace", workspace.convert_corpus("tokens")
        ),
        "many": lambda: workspace.measure_scan(
            f"Scan for {10 * count:,} texts, --mem 3.7", workspace.corpus_directory, 10 * count, "--mem", 3.7
        ),
    }
    if decon_python:
        measurements["decon"] = lambda: workspace.measure_decon(decon_python)
    return (measurements[step]() for step in steps if step in measurements)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--copies", type=int, default=4, help="Use this many copies of the corpus.")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="Time only these steps.")
    parser.add_argument("--decon-python", type=Path, metavar="FILE")
    args = parser.parse_args()
    workspace = ScanWorkspace(args)
    workspace.prepare_corpus(args.copies)
    header = "Work | Seconds | Processor seconds | Peak GB | Index or scratch MB"
    header += f" | Found of {workspace.text_count // 10} copied, and edited"
    print_table(
        f"{workspace.text_count:,} texts, {args.tokenizer}", header, run_steps(workspace, args.steps, args.decon_python)
    )


if __name__ == "__main__":
    main()
