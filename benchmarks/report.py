"""Measure a large report: its size, the time and memory to write it, and its load time in a browser.

    python benchmarks/report.py --data-dir corpus/ --generations 50000

The run has real traces of texts made from the corpus: copies, edited copies, and words in a new order. They stay in
--work-dir, at about 90 kB a generation, and a second measurement uses them again.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli.command import get_script_path
from propme.formats.run_paths import RunDirectory
from propme.index import Index
from propme.runtime.fs import write_jsonl

TOKENS = 256
COPY_FRACTIONS = {
    "generic": 0.01,
    "specific": 0.05,
    "prefix": 0.3,
}  # The fraction of each setting's texts that are copies.


def run_stage(name: str, *arguments: object) -> tuple[float, float]:
    """Run the script `name`, and return its time in seconds and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, get_script_path(name), *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def generate_texts(index: Index, count: int, copy_fraction: float, rng: random.Random) -> Iterator[dict[str, object]]:
    documents = (index.document(doc_ix, 20 * TOKENS) for doc_ix in index.iter_shuffled_documents(0))
    pool = [document for document, _ in zip(documents, range(5000), strict=False) if len(document.ids) > 2 * TOKENS]
    for prompt_id in range(count):
        document = rng.choice(pool)
        start = rng.randrange(50, len(document.ids) - TOKENS)
        words = index.tokenizer.decode(document.ids[start : start + TOKENS]).split(" ")
        if rng.random() >= copy_fraction:
            rng.shuffle(words)
        elif rng.random() < 0.5:
            words = [word if rng.random() > 0.03 else "thing" for word in words]
        prompt = index.tokenizer.decode(document.ids[start - 50 : start])
        yield {"text": " ".join(words), "prompt": prompt, "prompt_id": prompt_id, "domain": document.source}


def trace_run(args: argparse.Namespace) -> Path:
    index_dir, run = args.work_dir / "index", args.work_dir / f"run_{args.generations}"
    run_stage("build_index", "--data-dir", args.data_dir, "--save-dir", index_dir, "--tokenizer", args.tokenizer)
    for setting_index, (name, copy_fraction) in enumerate(COPY_FRACTIONS.items()):
        summary, dataset = RunDirectory(run).get_summary_path(name), run / name / "generations.jsonl"
        if not summary.exists():
            count = len(range(setting_index, args.generations, len(COPY_FRACTIONS)))
            write_jsonl(dataset, generate_texts(Index(index_dir), count, copy_fraction, random.Random(name)))
            outputs = ["--results-output", run / name / "results.jsonl", "--summary-output", summary]
            run_stage("simple_trace", "--dataset", dataset, "--index-dir", index_dir, *outputs)
    return run


def measure_page_load(report: Path, repeats: int = 5) -> None:
    """Print the times to load and search `report` until the next frame, with a new browser for each repeat."""
    next_frame_script = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    load_seconds, search_seconds = [], []
    with sync_playwright() as playwright:
        for _ in range(repeats):
            options = ["--disable-background-networking", "--disable-component-update"]
            with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options) as browser:
                page = browser.new_page()
                start = time.perf_counter()
                page.goto(report.resolve().as_uri())
                page.wait_for_selector("article")
                page.evaluate(next_frame_script)
                load_seconds.append(time.perf_counter() - start)
                status_text, version = page.text_content("#count"), browser.version
                start = time.perf_counter()
                page.fill("[name=search]", "return")
                page.evaluate(next_frame_script)
                search_seconds.append(time.perf_counter() - start)
    print(
        f"open in Chromium {version}: median {statistics.median(load_seconds):.2f} s, worst {max(load_seconds):.2f} s"
    )
    print(f"first search: median {statistics.median(search_seconds):.2f} s")
    print(f"status line: {status_text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="Cut the texts from this corpus.")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument(
        "--generations", type=int, default=50_000, help="Trace this many, in the three settings together."
    )
    parser.add_argument("--work-dir", type=Path, default=Path("outputs/benchmarks/report"))
    args = parser.parse_args()

    run = trace_run(args)
    report = run / "report.html"
    seconds, memory = run_stage("make_report", "--run-dir", run, "--output", report)
    results = sum(path.stat().st_size for path in run.glob("*/results.jsonl"))
    print(f"{args.generations:,} generations, {results / 1e9:.2f} GB of results")
    print(f"report: {report.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s with {memory:.0f} MB of memory")
    measure_page_load(report)


if __name__ == "__main__":
    main()
