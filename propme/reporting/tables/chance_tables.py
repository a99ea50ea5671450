"""Tables with one metric value per row, with its chance level, excess and significance."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.analysis.extraction import ExtractionGroup
from propme.analysis.propensity import Scores
from propme.analysis.style import CONTROLS, SIGNIFICANCE_EXPLANATION
from propme.metrics.registry import get_metric
from propme.reporting.tables.text_table import TextTable, format_cell


class MetricRow(NamedTuple):
    """One value of a traced metric or extraction measure, with its excess over each control."""

    run: str  # "" if there is only one run.
    key: str  # The key of the metric or extraction measure.
    short_name: str
    value: Estimate
    excesses: dict[str, Excess]  # By control.
    setting: str = ""
    group: ExtractionGroup | None = None  # Set instead of `setting` for extraction rows.

    @property
    def labels(self) -> dict[str, str]:
        """The row's leading cells, by column header."""
        run = {"Run": self.run} if self.run else {}
        if self.group is None:
            return run | {"Setting": self.setting, "Metric": self.short_name}
        prefix_count = f"{len(self.group.outcomes):,}"
        return run | {"Prefixes": self.group.title, "Count": prefix_count, "Measure": self.short_name}


def iter_traced_rows(runs: Mapping[str, Scores]) -> Iterator[MetricRow]:
    """Yield a row for each run, setting and metric in `runs`."""
    for label, scores in runs.items():
        run = label if len(runs) > 1 else ""
        for name, values in scores.values.items():
            for key, value in values.items():
                excesses = scores.get_excesses(name, key)
                yield MetricRow(run, key, get_metric(key).short_name, value, excesses, setting=name)


def iter_extraction_rows(runs: Mapping[str, Scores]) -> Iterator[MetricRow]:
    """Yield a row for each run, prefix group and extraction measure in `runs`."""
    for label, scores in runs.items():
        if scores.extraction is None:
            continue
        run = label if len(runs) > 1 else ""
        for group in scores.extraction.groups:
            for measure in scores.extraction.measures:
                excesses = group.get_excesses(measure.key)
                yield MetricRow(run, measure.key, measure.short_name, group.values[measure.key], excesses, group=group)


def iter_excess_tables(subject: str, rows: Sequence[MetricRow]) -> Iterator[TextTable]:
    """Yield a table for each control that any of `rows` has. `subject` starts its title."""
    for control, control_text in CONTROLS.items():
        controlled_rows = [row for row in rows if control in row.excesses]
        if not controlled_rows:
            continue
        cells = [[*controlled_rows[0].labels, "Value", control_text.title, "Excess", "Against it"]]
        estimates = []
        for row in controlled_rows:
            excess = row.excesses[control]
            row_estimates = [row.value, excess.chance_level, excess.difference]
            value_text, chance_text, excess_text = map(format_cell, row_estimates)
            excess_text += " paired" if excess.paired else ""
            cells.append([*row.labels.values(), value_text, chance_text, excess_text, excess.significance.value])
            estimates += row_estimates
        title = f"{subject} against {control_text.phrase}"
        yield TextTable.from_cells(title, cells, estimates, SIGNIFICANCE_EXPLANATION)


def iter_extraction_tables(rows: Sequence[MetricRow]) -> Iterator[TextTable]:
    """Yield a table of the `rows` that have no control, then a table for each control."""
    if uncontrolled_rows := [row for row in rows if not row.excesses]:
        cells = [[*uncontrolled_rows[0].labels, "Value"]]
        cells += [[*row.labels.values(), format_cell(row.value)] for row in uncontrolled_rows]
        yield TextTable.from_cells("Extraction", cells, [row.value for row in uncontrolled_rows])
    yield from iter_excess_tables("Extraction", rows)
