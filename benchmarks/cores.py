"""Time indexing, tracing and scanning as whole processes on 1, 2, 4, 8 and 16 cores. It needs Linux.

    python benchmarks/cores.py my_corpus/ --tokenizer gpt2

The texts are unseen. Each run is pinned to that many of this process's cores, and uses default flags.
"""

import os
from collections.abc import Iterator

from harness import Workspace, build_command, build_parser, measure_command, print_table

from propme.cli import flags, run_main
from propme.runtime.fs import remove_path

SCANNED_TEXT_COUNT = 1000


def measure_scaling(workspace: Workspace, core_counts: list[int]) -> Iterator[list[object]]:
    """Yield the seconds and the speedup of each command, for each of `core_counts` that this machine has."""
    index, corpus = workspace.warm_index(), workspace.directory / "seen.jsonl"
    new_index, results_path = workspace.directory / "rebuilt", workspace.directory / "results.jsonl"
    scan_flags = ["--corpus", corpus, "--tokenizer-model", workspace.tokenizer, "--results-output", results_path]
    scan_flags += ["--summary-output", workspace.directory / "summary.json"]
    commands = [
        build_command("build_index", "--data-dir", corpus, "--save-dir", new_index, "--tokenizer", workspace.tokenizer),
        workspace.build_trace_command(index, workspace.get_texts_path("unseen")),
        build_command("simple_trace", *scan_flags, "--dataset", workspace.get_texts_path("unseen", SCANNED_TEXT_COUNT)),
    ]

    def measure_commands() -> Iterator[float]:
        for command in commands:
            remove_path(new_index)
            remove_path(results_path)
            yield measure_command(command).seconds

    list(measure_commands())  # Compiles the kernels.
    cores, first_seconds = sorted(os.sched_getaffinity(0)), None
    for core_count in (count for count in core_counts if count <= len(cores)):
        os.sched_setaffinity(0, cores[:core_count])
        seconds = list(measure_commands())
        first_seconds = first_seconds or seconds
        yield [core_count, *(cell for a, b in zip(seconds, first_seconds, strict=True) for cell in (a, b / a))]


def main() -> None:
    parser = build_parser(__doc__)
    options = {"type": flags.parse_positive_int, "nargs": "+", "default": [1, 2, 4, 8, 16], "metavar": "N"}
    parser.add_argument("--cores", **options, help="Use each of these numbers of cores.")  # type: ignore[arg-type]
    args = parser.parse_args()
    workspace = Workspace(args)
    print_table(
        f"{workspace.get_index().tokens:,} tokens; {args.texts:,} texts traced, {SCANNED_TEXT_COUNT:,} scanned",
        "Cores | Indexing, s | Speedup | Tracing, s | Speedup | Scanning, s | Speedup",
        measure_scaling(workspace, args.cores),
    )


if __name__ == "__main__":
    run_main(main)
