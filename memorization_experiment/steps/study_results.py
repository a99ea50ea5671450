"""Tabulate and plot the controlled study: extraction by copies planted, for each checkpoint.

    python memorization_experiment/steps/study_results.py --run "epoch 1=runs/epoch-1" --run "epoch 2=runs/epoch-2" \
        --output-dir .

Each run directory contains extraction.json and unseen_prefixes/extraction.json. This writes study.md, study.png and
study.pdf, and prints the table.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.analysis.extraction import compute_extraction_excess
from propme.cli import Parser, log_info, run_main
from propme.cli.summary_flags import parse_labelled_path
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionOutcome, read_extraction_file
from propme.formats.marker import HTML_COMMENT, add_marker_comment
from propme.formats.run_paths import RunDirectory
from propme.metrics.extraction import EXACT, ExtractionMeasure, make_np_measure
from propme.runtime.fs import atomic_outputs, write_text
from propme.runtime.terminal import to_single_line

MEASURES = {"Greedy decoding": EXACT, "Within 100 samples": make_np_measure(n=100, p=0.9)}
HELD_OUT_COPIES = 0
OutcomeGroups = dict[int, list[ExtractionOutcome]]  # Keyed by the number of copies in the corpus.


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    run_help = "A run's label and directory. Repeat in training order."
    add("--run", type=parse_labelled_path, action="append", required=True, metavar="LABEL=DIR", help=run_help)
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Write the table and the figure here.")
    return parser.parse_args()


def load_groups(run_directory: RunDirectory) -> OutcomeGroups:
    paths = (run_directory.unseen_prefixes.extraction_path, run_directory.extraction_path)
    outcomes = [outcome for path in paths for outcome in read_extraction_file(path).items]
    if any(outcome.q is None for outcome in outcomes):
        raise PropMeError(f"{run_directory.path} has no probabilities; run extraction.py with --model")
    copies = sorted({outcome.copies for outcome in outcomes})
    return {count: [outcome for outcome in outcomes if outcome.copies == count] for count in copies}


def format_heading(copies: int) -> str:
    return "Held out" if copies == HELD_OUT_COPIES else f"{copies}×"


def get_verdicts(outcomes: list[ExtractionOutcome], measure: ExtractionMeasure) -> list[bool]:
    return [bool(measure.get_verdict(outcome)) for outcome in outcomes]


def format_count_cells(groups: OutcomeGroups, measure: ExtractionMeasure) -> list[str]:
    return [f"{sum(get_verdicts(group, measure))} of {len(group)}" for group in groups.values()]


def iter_excess_cells(groups: OutcomeGroups) -> Iterator[str]:
    """Yield each planted group's excess over the held-out group, in bold if significant after correction."""
    planted = [group for copies, group in groups.items() if copies != HELD_OUT_COPIES]
    for group in planted:
        excess = compute_extraction_excess(group, groups[HELD_OUT_COPIES])
        assert excess.difference.value is not None and excess.difference.interval
        text = "{:.2f} [{:.2f}, {:.2f}]".format(excess.difference.value, *excess.difference.interval)
        yield f"**{text}**" if excess.is_significant(len(planted)) else text


def format_table(runs: dict[str, OutcomeGroups]) -> str:
    columns = [*next(iter(runs.values()))]
    escaped_runs = [(to_single_line(label).replace("|", "\\|"), groups) for label, groups in runs.items()]
    rows = [["Passages extracted", "Checkpoint", *map(format_heading, columns)], ["---"] * (2 + len(columns))]
    for title, measure in MEASURES.items():
        rows += [[title, label, *format_count_cells(groups, measure)] for label, groups in escaped_runs]
    rows += [["Greedy, excess over held out", label, "", *iter_excess_cells(groups)] for label, groups in escaped_runs]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def save_plot(runs: dict[str, OutcomeGroups], paths: list[Path]) -> None:
    from matplotlib import colormaps, ticker

    from propme.reporting.plots import canvas

    def build_panel(title: str, measure: ExtractionMeasure) -> canvas.Panel:
        def draw_lines(axes: Any) -> None:
            for run_index, (label, groups) in enumerate(runs.items()):
                rates = [statistics.mean(get_verdicts(group, measure)) for group in groups.values()]
                x_offset = 0.07 * (run_index - (len(runs) - 1) / 2)  # Keeps equal values visible.
                color = colormaps["viridis_r"](0.15 + 0.85 * run_index / max(1, len(runs) - 1))
                style = {"color": color, "marker": "osD^v"[run_index % 5], "markersize": 4, "linewidth": 1}
                x_values = [group_index + x_offset for group_index in range(len(groups))]
                axes.plot(x_values, rates, label=canvas.wrap_label(label, 20), **style)
                axes.set_xticks(range(len(groups)), map(format_heading, groups))
            axes.set(xlabel="Copies in the corpus", ylabel="Passages extracted", ylim=(-0.04, 1.04))
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
            axes.grid(axis="y")
            axes.legend(loc="upper left")

        return canvas.Panel(title, draw_lines)

    canvas.save_figure(canvas.FigureSpec([build_panel(*pair) for pair in MEASURES.items()], {}), paths)


def main() -> None:
    args = parse_args()
    runs = {label: load_groups(RunDirectory(run_directory)) for label, run_directory in args.run}
    if len({tuple(groups) for groups in runs.values()}) > 1:
        raise PropMeError("the runs have different copy counts; run extraction.py with the same --prefixes for each")
    text = format_table(runs)
    with atomic_outputs() as outputs:
        save_plot(runs, [outputs.stage(args.output_dir / name) for name in ("study.png", "study.pdf")])
        write_text(outputs.stage(args.output_dir / "study.md"), add_marker_comment(text, HTML_COMMENT))
    print(text, end="")
    log_info(f"Wrote study.md, study.png and study.pdf to {args.output_dir}")


if __name__ == "__main__":
    run_main(main)
