"""The terminal summary of a memorized spans file. It contains no text of any record."""

from propme.formats.attack_result import LeakCount
from propme.formats.memorized_spans import MemorizedSpansFile
from propme.runtime.terminal import to_single_line
from propme.runtime.text_columns import format_columns


def format_spans_summary(spans: MemorizedSpansFile) -> str:
    """Return a table of the records with a span by role, if there is a threshold, and the result."""
    if spans.threshold_bits is None:
        return spans.result.format_for_terminal()
    rows = [[f"Records with a span of {spans.threshold_bits:.1f} bits", "Training", "Held out"]]
    rows += [[to_single_line(row.kind), *map(_format_count, (row.model, row.control))] for row in spans.result.by_kind]
    return "\n".join([*format_columns(rows, align_right=True), "", spans.result.format_for_terminal()])


def _format_count(count: LeakCount) -> str:
    return f"{count.leaks:,} of {count.of:,}" if count.of else "none"
