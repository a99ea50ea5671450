"""The terminal output of extraction.py: a table of rates, and warnings about undecided attacks."""

from collections.abc import Iterator
from typing import Any

from propme.formats.extraction import ExtractionFile, NullRateReason
from propme.runtime.text_columns import format_columns

_OPTIONAL_HEADINGS = {
    "approximately": "approximate",
    "in_samples": "in samples",
    "approximately_in_samples": "approximate in samples",
}


def format_rate_table(result: ExtractionFile) -> str:
    """Return a table with a row for each copy count and prefix length of `result`, and one for all prefixes."""
    groups = {"1 copy" if name == "1" else f"{name} copies": group for name, group in result.by_copies.items()}
    if len(result.by_prefix_tokens) > 1:
        groups |= {f"{name} tokens": group for name, group in result.by_prefix_tokens.items()}
    groups["all"] = result.overall
    rows = [["", *_format_cells(result.overall)]]
    rows += [[name, *_format_cells(group).values()] for name, group in groups.items()]
    return "\n".join(format_columns(rows, "   ", align_right=True, min_label_width=14))


def _format_cells(group: dict[str, Any]) -> dict[str, str]:
    """Return the formatted values of `group`, by column heading."""
    measures = {"greedy": group} if group["reason"] != NullRateReason.NOT_MEASURED else {}
    measures |= {heading: group[name] for name, heading in _OPTIONAL_HEADINGS.items() if group[name]}
    cells = {"prefixes": f"{group['prefixes']:,}"}
    for heading, measure in measures.items():
        cells[heading] = measure["reason"] or f"{measure['rate']:.1%}"
        cells.setdefault("95% interval", "{:.1%} to {:.1%}".format(*measure["interval"]))
    return cells | {f"n={cell['n']} p={cell['p']}": f"{cell['rate']:.1%}" for cell in group["np_extraction"]}


def iter_undecided_warnings(result: ExtractionFile) -> Iterator[str]:
    """Yield a warning if generations were filtered, and one if truncated generations leave a rate unknown."""
    overall, total_count = result.overall, len(result.items)
    if overall["filtered"]:
        is_evaluated = "samples" not in result.config and all(item.extracted is not None for item in result.items)
        treatment = "--model evaluated those" if is_evaluated else "the rates exclude the undecided ones"
        yield (
            f"A content filter or unfinished reasoning withheld generations of {overall['filtered']:,} of "
            f"{total_count:,} prefixes; {treatment}"
        )
    measures = [overall, *filter(None, map(overall.get, _OPTIONAL_HEADINGS))]
    if any(measure["reason"] == NullRateReason.TRUNCATED for measure in measures):
        yield (
            f"The token limit truncated the generations of {overall['cut_short']:,} of {total_count:,} prefixes while "
            "they still matched, so some rates are unknown; generate with a higher --max_new_tokens"
        )
