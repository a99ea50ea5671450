"""Time map_work.py as a whole process, and measure its peak memory, on a text and on the first tenth of it.

    python benchmarks/map.py --text book.txt

Any other flag goes to map_work.py, such as `--top-k 40` or `--device cuda`.
"""

import tempfile
from pathlib import Path

from harness import build_command, measure_command, print_table

from propme.cli import Parser, flags, run_main
from propme.readers.streams import read_json, read_text


def measure_map(text: str, map_flags: list[str]) -> list[object]:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "work.txt").write_text(text, "utf-8")
        usage = measure_command(
            build_command("map_work", "--text", directory / "work.txt", "--output-dir", directory, *map_flags)
        )
        windows = len(read_json(directory / "map.json")["works"][0]["windows"])
        megabytes = [(directory / name).stat().st_size / 1e6 for name in ("map.json", "map.html")]
    return [
        f"{len(text):,}",
        f"{windows:,}",
        usage.seconds,
        windows / usage.seconds,
        usage.peak_bytes / 1e6,
        *megabytes,
    ]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="A book, as plain text.")
    parser.add_argument(
        "--characters", type=flags.parse_positive_int, metavar="N", help="Use only the first N characters."
    )
    parser.add_argument("--model", default="EleutherAI/pythia-70m", metavar="NAME", help="A Hub id or a path.")
    args, map_flags = parser.parse_known_args()
    text = read_text(args.text)[: args.characters]
    print_table(
        f"The map of {args.text.name} with {args.model}",
        "Characters | Windows | Seconds | Windows a second | Peak MB | map.json, MB | map.html, MB",
        (measure_map(part, ["--model", args.model, *map_flags]) for part in (text[: len(text) // 10], text)),
    )


if __name__ == "__main__":
    run_main(main)
