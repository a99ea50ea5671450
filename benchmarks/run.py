"""Benchmark PropMe against its peers on any corpus: whole processes, on the same cores, in one run.

    pip install -c constraints.txt '.[benchmark]'
    python benchmarks/run.py my_corpus/ [--only indexing tracing]

Nothing else should run meanwhile. With 5,000 texts, infini-gram alone takes several minutes.
"""

import filecmp
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness import (
    TEXT_KINDS,
    Workspace,
    build_command,
    build_parser,
    measure_best_seconds,
    measure_command,
    print_table,
)

from propme.runtime.fs import remove_path
from propme.runtime.parallel import get_usable_cpu_count

PEERS_COMMAND = [sys.executable, str(Path(__file__).with_name("peers.py"))]
Rows = Iterator[list[object]]


def measure_search(tool: str, index: Path, texts: Path, threads: int = 1, repeat_count: int = 1) -> tuple[float, float]:
    """Return the seconds and the page reads that `tool` needs to find matches, excluding start-up."""
    arguments = map(str, ("find", tool, index, texts, threads, repeat_count))
    seconds, pages = subprocess.check_output([*PEERS_COMMAND, *arguments], text=True).split()
    return float(seconds), float(pages)


def measure_indexing(workspace: Workspace) -> Rows:
    propme_directory, peer_directory = workspace.directory / "propme", workspace.directory / "infini-gram"
    flags = [
        "--data_dir",
        workspace.corpus.absolute(),
        "--tokenizer",
        "gpt2",
        "--add_metadata",
        "--cpus",
        get_usable_cpu_count(),
    ]
    flags += ["--mem", 16, "--ulimit", 1024, "--save_dir"]
    times = []
    for directory, command in [(propme_directory, build_command("build_index"))] * 3 + [
        (peer_directory, [sys.executable, "-m", "infini_gram.indexing"])
    ]:
        remove_path(directory)
        times.append(measure_command([*command, *flags, directory]).seconds)
    equal = filecmp.cmpfiles(
        propme_directory, peer_directory, ["tokenized.0", "table.0", "offset.0", "metadata.0"], shallow=False
    )[0]
    yield [min(times[:3]), times[3], times[3] / min(times[:3]), ", ".join(equal)]


def measure_sorting(workspace: Workspace) -> Rows:
    shard = workspace.get_index().shards[0]
    for tool in ("propme", "pydivsufsort", "tokengrams"):
        remove_path(workspace.directory / "sorted")
        usage = measure_command(
            [*PEERS_COMMAND, "sort", tool, shard.get_path("tokenized"), workspace.directory / "sorted"], timeout=120
        )
        yield [tool, usage.seconds, usage.peak_bytes / shard.token_count or ""]


def measure_tracing(workspace: Workspace) -> Rows:
    for kind in TEXT_KINDS:
        index = workspace.warm_index()
        propme_seconds = measure_best_seconds(3, workspace.build_trace_command(index, workspace.get_texts_path(kind)))
        documents = json.loads((workspace.directory / "summary.json").read_text())["total_docs"] / workspace.text_count
        peer_seconds = measure_command(
            [*PEERS_COMMAND, "find", "infini-gram", index, workspace.get_texts_path(kind)]
        ).seconds
        yield [kind, documents, propme_seconds, peer_seconds, peer_seconds / propme_seconds]


def measure_matching(workspace: Workspace) -> Rows:
    for shard_count in (1, 8):
        for kind in TEXT_KINDS:
            texts, index = workspace.get_texts_path(kind, 2000), workspace.warm_index(shard_count)
            propme_ms, peer_ms = (
                measure_search(tool, index, texts, repeat_count=2)[0] / 2 for tool in ("propme", "fastgram")
            )
            yield [shard_count, kind, f"{propme_ms:.3f}", f"{peer_ms:.3f}", peer_ms / propme_ms]


def measure_memory(workspace: Workspace) -> Rows:
    for count in (1000, 50_000):
        usage = measure_command(
            workspace.build_trace_command(workspace.warm_index(), workspace.get_texts_path("unseen", count)),
            profile_memory=True,
        )
        yield [count, usage.worker_bytes // 10**6, usage.peak_bytes // 10**6]


def measure_sharding(workspace: Workspace) -> Rows:
    for count in (1, 8, 64):
        command = workspace.build_trace_command(workspace.warm_index(count), workspace.get_texts_path("unseen"))
        yield [
            count,
            measure_best_seconds(2, command),
            measure_command(command, profile_memory=True).page_table_bytes / 1e6,
        ]


class Benchmark(NamedTuple):
    """One table of results."""

    measure_rows: Callable[[Workspace], Rows]
    title: str
    header: str


BENCHMARKS = {
    "indexing": Benchmark(
        measure_indexing,
        "Building an index with GPT-2's tokenizer",
        "PropMe s | infini-gram s | Times as fast | Files equal",
    ),
    "sorting": Benchmark(
        measure_sorting, "Sorting the suffixes, with a limit of two minutes", "Tool | Seconds | Peak bytes a token"
    ),
    "tracing": Benchmark(
        measure_tracing,
        "A complete trace",
        "Texts | Documents a text | PropMe s | infini-gram's attribute() alone s | Times as fast",
    ),
    "matching": Benchmark(
        measure_matching,
        "Finding matches on one core",
        "Shards | Texts | PropMe ms a text | Fastgram ms a text | Times as fast",
    ),
    "memory": Benchmark(
        measure_memory,
        "Memory of a trace",
        "Generations | Private MB a worker | MB in all processes, the mapped index included",
    ),
    "shards": Benchmark(
        measure_sharding,
        "The same corpus in more shards, unseen texts",
        "Shards | Seconds | Page tables of a worker, MB",
    ),
}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), help="Run only these benchmarks."
    )
    args = parser.parse_args()
    workspace = Workspace(args)
    for benchmark in map(BENCHMARKS.__getitem__, args.only):
        print_table(benchmark.title, benchmark.header, benchmark.measure_rows(workspace))


if __name__ == "__main__":
    main()
