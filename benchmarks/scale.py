"""Benchmark building an index that exceeds its memory budget, and tracing against it with a cold page cache.

    python benchmarks/scale.py my_corpus/ --copies 4 --mem 5

Each further copy of the corpus gains a word about every 50, which fills it with near-duplicates. Linux only.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness import Workspace, build_command, build_parser, measure_command, print_table, sample_texts
from run import Rows, measure_search

from propme import Index
from propme.runtime.fs import remove_path, write_jsonl
from propme.tracing.worker import COLD_CACHE_THREADS


def iter_perturbed_documents(workspace: Workspace, copy_index: int) -> Iterator[dict[str, object]]:
    """Yield the training documents with a marker word inserted about every 50 words. Copy 0 is unchanged."""
    words = re.compile(rf"(?:\S+\s+){{{45 + 2 * copy_index}}}")
    for record in workspace.iter_documents(held_out=False):
        yield record | {"text": words.sub(rf"\g<0>v{copy_index} ", str(record["text"]))} if copy_index else record


def measure_build(
    workspace: Workspace, corpus: Path, index_directory: Path, memory_gib: float, profile_memory: bool
) -> Rows:
    remove_path(index_directory)
    flags = [
        "--data-dir",
        corpus,
        "--save-dir",
        index_directory,
        "--tokenizer",
        workspace.tokenizer,
        "--mem",
        memory_gib,
    ]
    usage, index = measure_command(build_command("build_index", *flags), profile_memory), Index(index_directory)
    largest = max(shard.token_count for shard in index.shards)
    size = sum(path.stat().st_size for path in index.list_files())
    yield [
        *(f"{index.tokens:,}", len(index.shards), usage.seconds, index.tokens / usage.seconds / 1e6),
        *(usage.peak_bytes / 2**30, usage.peak_bytes / largest, size / index.tokens),
    ]


def evict_from_page_cache(index_directory: Path) -> None:
    os.sync()
    for path in index_directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_cold_tracing(workspace: Workspace, index_directory: Path, count: int) -> Rows:
    for kind in ("unseen", "edited"):
        source = workspace.held_out_index if kind == "unseen" else Index(index_directory)
        texts = workspace.directory / "cold.jsonl"
        write_jsonl(texts, ({"text": text} for text in sample_texts(source, count, 256, kind == "edited")))
        del source  # A mapped page cannot be evicted.
        for tool, threads in (("propme", COLD_CACHE_THREADS), ("infini-gram", 1), ("infini-gram-prefetch", 1)):
            evict_from_page_cache(index_directory)
            seconds, pages = measure_search(tool, index_directory, texts, threads)
            yield [kind, f"{tool}, finding matches", 1000 * seconds / count, round(pages / count)]
        evict_from_page_cache(index_directory)
        usage = measure_command(workspace.build_trace_command(index_directory, texts))
        yield [kind, "propme, whole process", 1000 * usage.seconds / count, usage.read_bytes // 4096 // count]


def main() -> None:
    parser = build_parser(__doc__)
    parser.set_defaults(texts=200)
    parser.add_argument("--copies", type=int, default=4, help="Use this many copies of the corpus.")
    parser.add_argument("--mem", type=float, default=5, help="The build's memory budget, in GiB.")
    parser.add_argument(
        "--watch-memory", action="store_true", help="Include the tokenizer processes in the peak. Slow."
    )
    parser.add_argument("--cold-only", action="store_true", help="Use the index of an earlier run.")
    args = parser.parse_args()
    workspace = Workspace(args)
    corpus = workspace.directory / f"copies-{args.copies}"
    index_directory = workspace.directory / f"copies-{args.copies}-index"
    for copy_index in range(args.copies):
        if not (corpus / f"{copy_index}.jsonl").exists():
            write_jsonl(corpus / f"{copy_index}.jsonl", iter_perturbed_documents(workspace, copy_index))
    if not args.cold_only:
        header = "Tokens | Shards | Seconds | M tokens/s | Peak GiB | Bytes a shard's token | Disk bytes a token"
        rows = measure_build(workspace, corpus, index_directory, args.mem, args.watch_memory)
        print_table(f"Building under --mem {args.mem:g}", header, rows)
    print_table(
        "From a cold disk",
        "Texts | Work | ms a text | Pages read a text",
        measure_cold_tracing(workspace, index_directory, args.texts),
    )


if __name__ == "__main__":
    main()
