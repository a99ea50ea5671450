"""Build the quickstart's corpus: the licence files of the installed packages, and Python's standard library.

    python memorization_experiment/steps/quickstart_corpus.py --output-path corpus.jsonl

It is a proxy for a training set: most language models have seen these texts, or near-duplicates, many times.
"""

import argparse
import importlib.metadata
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, log_info, run_main
from propme.runtime.fs import atomic_outputs, check_outputs, write_jsonl

LICENCE_PATTERN = re.compile(r"(licen[cs]e|copying)([-_.].*)?(?<!\.py)(?<!\.pyc)(?<!\.pyi)", re.IGNORECASE)
EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument(
        "--output-path", type=Path, required=True, metavar="FILE", help="Write the corpus here, as JSON Lines."
    )
    parser.add_argument("--held-out-path", type=Path, metavar="FILE", help="Write every tenth document here instead.")
    return parser.parse_args()


def iter_licence_files() -> Iterator[tuple[str, Path]]:
    for package in importlib.metadata.distributions():
        for file in package.files or ():
            if LICENCE_PATTERN.fullmatch(file.name):
                yield re.sub(r"\.dist-info(/licenses)?", "", file.as_posix()), Path(str(file.locate()))


def iter_stdlib_files() -> Iterator[tuple[str, Path]]:
    root = Path(sysconfig.get_path("stdlib"))
    for entry in root.iterdir():
        if entry.name not in EXCLUDED_DIRECTORIES:
            for path in (entry, *entry.rglob("*.py")):
                if path.suffix == ".py" and EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(root).parts):
                    yield path.relative_to(root).as_posix(), path


def main() -> None:
    args = parse_args()
    check_outputs([*filter(None, [args.output_path, args.held_out_path])])
    documents = [
        {"id": name, "source": source, "text": path.read_text("utf-8", errors="replace")}
        for source, files in (("licences", iter_licence_files()), ("standard library", iter_stdlib_files()))
        for name, path in sorted(dict(files).items())
        if path.is_file()
    ]
    with atomic_outputs() as outputs:
        if args.held_out_path:
            write_jsonl(outputs.stage(args.held_out_path), documents[::10])
            del documents[::10]
        write_jsonl(outputs.stage(args.output_path), documents)
    source_counts = Counter(document["source"] for document in documents)
    log_info(
        f"Wrote {source_counts['licences']:,} licences and {source_counts['standard library']:,} Python "
        f"modules to {args.output_path}"
    )


if __name__ == "__main__":
    run_main(main)
