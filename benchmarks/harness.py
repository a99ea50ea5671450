"""Shared benchmark code: whole-process timing, a corpus with held-out documents, and texts to trace."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme import Index, build_index
from propme.cli import Parser
from propme.cli.command import get_script_path
from propme.corpus.chunks import plan_chunks
from propme.corpus.discovery import find_files
from propme.corpus.documents import read_documents
from propme.index.memory_map import read_proc_status_bytes
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import remove_path, write_jsonl

TEXT_KINDS = ("unseen", "edited", "copied")
_PROMPT_WORD_COUNTS = (4, 8, 16, 30, 60, 120)
_HELD_OUT_STRIDE = 20  # Every 20th document is excluded from the index, as the source of unseen texts.


class ResourceUsage(NamedTuple):
    """The time, memory and I/O of one command."""

    seconds: float
    peak_bytes: int = 0  # RSS of the main process, or with `profile_memory` the PSS of all processes.
    worker_bytes: int = 0  # Anonymous private memory of the largest child process.
    page_table_bytes: int = 0  # In the largest child.
    read_bytes: int = 0
    cpu_seconds: float = 0  # Includes the child processes.


def build_command(name: str, *arguments: object) -> list[object]:
    return [sys.executable, get_script_path(name), *arguments]


def measure_command(command: list[object], profile_memory: bool = False, timeout: float | None = None) -> ResourceUsage:
    """Run `command` and return its resource usage. `profile_memory` slows it down, so time it in a separate run."""
    with tempfile.TemporaryFile() as output_file:
        start_time, peaks = time.perf_counter(), np.zeros(3, np.int64)
        process = subprocess.Popen(list(map(str, command)), stdout=output_file, stderr=output_file)
        threading.Thread(target=_sample_memory, args=(process.pid, peaks, profile_memory), daemon=True).start()
        kill_timer = threading.Timer(timeout or 1e6, process.kill)
        kill_timer.daemon = True
        kill_timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        kill_timer.cancel()
        if timeout and seconds >= timeout:
            return ResourceUsage(float("inf"))
        if status:
            output_file.seek(0)
            raise SystemExit(f"{command} failed:\n{output_file.read().decode()[-2000:]}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ResourceUsage(seconds, int(peaks[0]), int(peaks[1]), int(peaks[2]), usage.ru_inblock * 512, cpu_seconds)


def _sample_memory(pid: int, peaks: np.ndarray, include_children: bool) -> None:
    while psutil.pid_exists(pid):
        with suppress(psutil.Error, OSError):
            peaks[0] = max(peaks[0], read_proc_status_bytes("VmHWM", pid))
            if include_children:
                children = psutil.Process(pid).children()
                total = sum(process.memory_full_info().pss for process in [psutil.Process(pid), *children])
                private = [sum(m.private_dirty for m in child.memory_maps() if m.path[0] != "/") for child in children]
                tables = [read_proc_status_bytes("VmPTE", child.pid) for child in children]
                np.maximum(peaks, [total, max(private, default=0), max(tables, default=0)], out=peaks)
        time.sleep(0.1)


def measure_best_seconds(repeat_count: int, command: list[object]) -> float:
    """Return the minimum time of `repeat_count` runs of `command`, deleting the previous results before each."""
    times = []
    for _ in range(repeat_count):
        if "--results-output" in command:
            remove_path(Path(str(command[command.index("--results-output") + 1])))
        times.append(measure_command(command).seconds)
    return min(times)


def print_table(title: str, header: str, rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )


def build_parser(description: str | None) -> Parser:
    parser = Parser(description)
    parser.add_argument("corpus", type=Path, help="The corpus, as a directory of JSON Lines files.")
    parser.add_argument("--tokenizer", default="gpt2", help="The tokenizer, as build_index.py takes it.")
    parser.add_argument("--work-dir", type=Path, default="outputs/benchmarks", help="Keep indexes and texts here.")
    parser.add_argument("--texts", type=int, default=5000, help="Trace this many texts.")
    return parser


class Workspace:
    """A working directory that caches the indexes and texts derived from one corpus and tokenizer."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.corpus, self.tokenizer, self.text_count = args.corpus, args.tokenizer, args.texts
        self.files = find_files([args.corpus]).files
        self.directory = args.work_dir.absolute() / compute_fingerprint(
            [file.identity for file in self.files], args.tokenizer
        )

    def iter_documents(self, held_out: bool) -> Iterator[dict[str, object]]:
        documents = (item for chunk in plan_chunks(self.files) for item in read_documents(chunk, ReadDiagnostics()))
        for document_index, (text, line) in enumerate(documents):
            if (document_index % _HELD_OUT_STRIDE == 0) == held_out:
                yield {**line["metadata"], "text": text}

    def _build_split_index(self, name: str, held_out: bool, shards: int) -> Index:
        path = self.directory / f"{name}.jsonl"
        if not path.exists():
            write_jsonl(path, self.iter_documents(held_out))
        return build_index(path, self.directory / f"{name}-{shards}", self.tokenizer, shards=shards)

    def get_index(self, shards: int = 1) -> Index:
        return self._build_split_index("seen", False, shards)

    def warm_index(self, shards: int = 1) -> Path:
        """Load the index's files into the page cache, and return its directory."""
        index = self.get_index(shards)
        for path in index.list_files():
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
        return index.directories[0]

    @property
    def held_out_index(self) -> Index:
        return self._build_split_index("unseen", True, 1)

    def get_texts_path(self, kind: str, count: int = 0, token_count: int = 256) -> Path:
        path = self.directory / f"{kind}-{count or self.text_count}-{token_count}.jsonl"
        if not path.exists():
            source = self.held_out_index if kind == "unseen" else self.get_index()
            write_jsonl(
                path,
                (
                    {"text": text}
                    for text in sample_texts(source, count or self.text_count, token_count, kind == "edited")
                ),
            )
        return path

    def build_trace_command(self, index: Path, texts: Path, *flags: object) -> list[object]:
        outputs = [
            "--results-output",
            self.directory / "results.jsonl",
            "--summary-output",
            self.directory / "summary.json",
        ]
        return build_command("simple_trace", "--index-dir", index, "--dataset", texts, *outputs, *flags)


def sample_prompts(count: int) -> list[dict[str, str]]:
    """Return `count` prompts of 4 to 120 words from Python's documentation."""
    from pydoc_data.topics import topics

    words, rng = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()], random.Random(0)
    starts = [rng.randrange(len(words) - max(_PROMPT_WORD_COUNTS)) for _ in range(count)]
    return [{"text": " ".join(words[start : start + rng.choice(_PROMPT_WORD_COUNTS)])} for start in starts]


def sample_texts(index: Index, count: int, token_count: int, edit: bool) -> Iterator[str]:
    """Yield `count` passages of uniformly sampled documents. With `edit`, one word in 25 is replaced."""
    rng = random.Random(0)
    while count:
        ids = index.document(rng.randrange(index.documents)).ids
        if len(ids) >= token_count:
            start, count = rng.randint(0, len(ids) - token_count), count - 1
            words = index.tokenizer.decode(ids[start : start + token_count]).split(" ")
            yield " ".join("zebra" if edit and word and rng.random() < 0.04 else word for word in words)
