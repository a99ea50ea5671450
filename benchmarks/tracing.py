"""Time simple_trace.py as a whole process beside another checkout of PropMe, and check that their outputs are equal.

    git worktree add ../baseline COMMIT
    python benchmarks/tracing.py my_corpus/ --baseline ../baseline [--first-use]

The exit status is 1 if an output differs. Nothing else should run meanwhile.
"""

import filecmp
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import TEXT_KINDS, Workspace, build_parser, measure_command, print_table, sample_texts

from propme.runtime.fs import remove_path, write_jsonl

CHECKOUT = Path(__file__).resolve().parents[1]
ORDINARY_TOKENS = 256
LOOP_TOKENS = 16
# The summary is excluded, since it records the version and the output paths.
COMPARED_FILES = ["results.jsonl", "summary_findings.csv", "summary_per_generation.json"]
Rows = Iterator[list[object]]


def get_output_directory(workspace: Workspace, checkout: Path) -> Path:
    return workspace.directory / ("current" if checkout == CHECKOUT else "baseline")


def measure_trace(workspace: Workspace, checkout: Path, texts: Path, *flags: object, environment: str = "") -> float:
    """Return the seconds that `checkout` takes to trace `texts`. `environment` is one NAME=VALUE setting."""
    directory = get_output_directory(workspace, checkout)
    remove_path(directory)
    command: list[object] = [
        "env",
        *filter(None, [environment]),
        sys.executable,
        checkout / "03_tracing/simple_trace.py",
    ]
    command += ["--index-dir", workspace.warm_index(), "--dataset", texts, *flags]
    command += ["--results-output", directory / "results.jsonl", "--summary-output", directory / "summary.json"]
    return measure_command(command).seconds


def compare_checkouts(workspace: Workspace, baseline: Path, text_counts: list[int], repeat_count: int) -> Rows:
    """Yield the best time of each checkout, from alternating runs, and the output files that differ."""
    checkouts = (baseline, CHECKOUT)
    for checkout in checkouts:  # Compile the kernels.
        measure_trace(workspace, checkout, workspace.get_texts_path("edited", text_counts[0]), "--limit", 200)
    for text_count in text_counts:
        for kind in TEXT_KINDS:
            texts = workspace.get_texts_path(kind, text_count)
            times = [[measure_trace(workspace, checkout, texts) for checkout in checkouts] for _ in range(repeat_count)]
            baseline_seconds, seconds = map(min, zip(*times, strict=True))
            expected, actual = (get_output_directory(workspace, checkout) for checkout in checkouts)
            _, different_files, missing_files = filecmp.cmpfiles(expected, actual, COMPARED_FILES, shallow=False)
            differences = ", ".join(different_files + missing_files)
            yield [kind, text_count, baseline_seconds, seconds, baseline_seconds / seconds, differences]


def measure_text_shapes(workspace: Workspace, text_count: int) -> Rows:
    """Yield the time per token of unseen texts of several shapes, with the tokens of `text_count` ordinary ones."""
    loops_path = workspace.directory / f"looping-{text_count}.jsonl"
    periods = sample_texts(workspace.held_out_index, text_count, LOOP_TOKENS, edit=False)
    write_jsonl(loops_path, ({"text": " ".join([period] * (ORDINARY_TOKENS // LOOP_TOKENS))} for period in periods))
    token_count = text_count * ORDINARY_TOKENS
    paths = {
        f"{length:,} tokens": workspace.get_texts_path("unseen", token_count // length, length)
        for length in (ORDINARY_TOKENS, 20, 4000)
    }
    paths[f"A loop of {LOOP_TOKENS} tokens"] = loops_path
    times = {name: measure_trace(workspace, CHECKOUT, path) for name, path in paths.items()}
    for name, seconds in times.items():
        yield [name, seconds, 1e6 * seconds / token_count, seconds / times[f"{ORDINARY_TOKENS} tokens"]]


def measure_first_use(workspace: Workspace, baseline: Path, text_count: int) -> Rows:
    """Yield the time that each checkout takes to trace a few texts with an empty kernel cache."""
    texts = workspace.get_texts_path("edited", text_count)
    for checkout in (baseline, CHECKOUT):
        with tempfile.TemporaryDirectory() as directory:
            environment = f"NUMBA_CACHE_DIR={directory}"
            yield [checkout, measure_trace(workspace, checkout, texts, "--limit", 4, environment=environment)]


def main() -> None:
    parser = build_parser(__doc__)
    parser.set_defaults(texts=2000)
    add = parser.add_argument
    add("--baseline", type=Path, required=True, help="Compare with this checkout.")
    add("--more-texts", type=int, nargs="*", default=[5000], help="Also trace these numbers of texts.")
    add("--repeats", type=int, default=2, help="Report the best of this many runs.")
    add("--first-use", action="store_true", help="Also time the first trace, which compiles the kernels.")
    add("--allow-differences", action="store_true", help="Exit with status 0 even if the outputs differ.")
    args = parser.parse_args()
    workspace, baseline = Workspace(args), args.baseline.resolve()
    rows = list(compare_checkouts(workspace, baseline, [args.texts, *args.more_texts], args.repeats))
    print_table("Tracing", "Texts | Count | Baseline s | PropMe s | Times as fast | Files that differ", rows)
    header = "Texts | Seconds | µs a token | Times an ordinary text"
    print_table("Other shapes of text", header, measure_text_shapes(workspace, args.texts))
    if args.first_use:
        print_table("The first trace", "Checkout | Seconds", measure_first_use(workspace, baseline, args.texts))
    if not args.allow_differences and any(differences for *_, differences in rows):
        raise SystemExit("the outputs differ from those of --baseline")


if __name__ == "__main__":
    main()
