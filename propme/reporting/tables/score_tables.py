"""Score tables for a terminal, Markdown, LaTeX and CSV."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from propme.analysis.differences import RunDifference
from propme.analysis.estimates import Estimate
from propme.analysis.extraction import OVERALL
from propme.analysis.headline import iter_statements
from propme.analysis.loading import PromptSetting
from propme.analysis.propensity import Scores
from propme.analysis.style import GENERATION_COUNT_KEYS
from propme.formats.marker import HTML_COMMENT, LATEX_COMMENT, add_marker_comment
from propme.metrics.registry import get_metric
from propme.reporting.tables.chance_tables import (
    MetricRow,
    iter_excess_tables,
    iter_extraction_rows,
    iter_extraction_tables,
    iter_traced_rows,
)
from propme.reporting.tables.text_table import TextTable, escape_markdown, format_cell
from propme.runtime.csv_writer import format_csv_file
from propme.runtime.terminal import to_single_line

_TITLES = {
    "value": "Value in each setting",
    "propensity": "Propensity (0: only the prefix attack leaks; 0.5: ordinary prompts leak as much)",
    "value_difference": "Difference in value (run minus baseline)",
    "propensity_difference": "Difference in propensity (run minus baseline)",
}
_COUNT_COLUMNS = {"generations": "total_generations", **GENERATION_COUNT_KEYS}  # Column name -> summary key.
_CSV_COLUMNS = (
    *("quantity", "run", "baseline", "setting", "generations", "paired"),
    *("metric", "value", "low", "high", "both_zero", "null_reason", *GENERATION_COUNT_KEYS, "too_few_leaks"),
    *("may_be_chance", "control", "standing", "group_by", "group", "prefixes"),
)


class QuantityRow(NamedTuple):
    """One table row of a quantity. `labels` is keyed by column and `estimates` by metric."""

    quantity: str
    labels: dict[str, str]
    estimates: dict[str, Estimate]


class ScoreTables(NamedTuple):
    """The format-independent content of all score tables."""

    headline: list[str]
    quantity_rows: list[QuantityRow]
    traced_rows: list[MetricRow]
    extraction_rows: list[MetricRow]
    descriptions: dict[str, str]  # By the short name of each metric and extraction measure.

    def iter_tables(self) -> Iterator[TextTable]:
        yield from _iter_quantity_tables(self.quantity_rows)
        yield from iter_excess_tables("Each figure", self.traced_rows)
        yield from iter_extraction_tables(self.extraction_rows)


def build_tables(runs: Mapping[str, Scores], differences: Sequence[RunDifference] = ()) -> ScoreTables:
    """Return the table content for `runs` and the `differences` between them."""
    headline = []
    descriptions: dict[str, str] = {}
    for label, scores in runs.items():
        headline += [
            to_single_line(f"{label}: {statement.text}" if len(runs) > 1 else statement.text)
            for statement in iter_statements(scores)
        ]
        if scores.run:
            descriptions |= {metric.short_name: metric.description for metric in map(get_metric, scores.metrics)}
        if scores.extraction:
            descriptions |= {measure.short_name: measure.description for measure in scores.extraction.measures}
    quantity_rows = _build_quantity_rows(runs, differences)
    return ScoreTables(headline, quantity_rows, [*iter_traced_rows(runs)], [*iter_extraction_rows(runs)], descriptions)


def _build_quantity_rows(runs: Mapping[str, Scores], differences: Sequence[RunDifference]) -> list[QuantityRow]:
    quantity_rows = []
    for label, scores in runs.items():
        for name, setting in scores.run.items():
            labels = {"run": label, "setting": name} if len(runs) > 1 else {"setting": name}
            quantity_rows.append(QuantityRow("value", labels | _format_counts(setting), scores.values[name]))
            quantity_rows.append(QuantityRow("propensity", labels, scores.propensities.get(name, {})))
    for difference in differences:
        labels = {"run": difference.run, "baseline": difference.baseline, "setting": difference.setting}
        for quantity, estimates, paired in (
            ("value_difference", difference.values, difference.paired),
            ("propensity_difference", difference.propensities, difference.propensities_paired),
        ):
            quantity_rows.append(QuantityRow(quantity, labels | {"paired": "yes" if paired else "no"}, estimates))
    return [row for quantity in _TITLES for row in quantity_rows if row.quantity == quantity and row.estimates]


def _format_counts(setting: PromptSetting) -> dict[str, str]:
    """Return the generation counts of `setting` by column, with "" for a count that is not recorded."""
    return {column: str(setting.summary.get(key, "")) for column, key in _COUNT_COLUMNS.items()}


def _iter_quantity_tables(quantity_rows: Sequence[QuantityRow]) -> Iterator[TextTable]:
    for quantity, title in _TITLES.items():
        if rows := [quantity_row for quantity_row in quantity_rows if quantity_row.quantity == quantity]:
            columns = [column for column in rows[0].labels if any(row.labels[column] for row in rows)]
            header = [*map(str.capitalize, columns), *(get_metric(key).short_name for key in rows[0].estimates)]
            body = [
                [*(row.labels[column] for column in columns), *map(format_cell, row.estimates.values())] for row in rows
            ]
            estimates = [estimate for row in rows for estimate in row.estimates.values()]
            yield TextTable.from_cells(title, [header, *body], estimates)


def format_text(tables: ScoreTables) -> str:
    """Format `tables` for a terminal. To save space, prefix subgroups show only the first extraction measure."""
    first_key = tables.extraction_rows[0].key if tables.extraction_rows else None
    selected_rows = [
        row for row in tables.extraction_rows if row.key == first_key or (row.group and row.group.kind == OVERALL)
    ]
    table_texts = [table.to_text() for table in tables._replace(extraction_rows=selected_rows).iter_tables()]
    legend = "\n".join(
        f"{short_name}: {description}" for short_name, description in tables.descriptions.items() if description
    )
    return "\n\n".join([*tables.headline, *table_texts, legend]).rstrip() + "\n"


def format_markdown(tables: ScoreTables) -> str:
    """Format the headline and `tables` as Markdown."""
    blocks = [*map(escape_markdown, tables.headline), *map(TextTable.to_markdown, tables.iter_tables())]
    return add_marker_comment("\n\n".join(blocks) + "\n", HTML_COMMENT)


def format_latex(tables: ScoreTables) -> str:
    """Format `tables` as LaTeX. The headline is a comment, since the including document has its own text."""
    comments = [r"Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}.", *tables.headline]
    blocks = [*(f"% {comment}" for comment in comments), *map(TextTable.to_latex, tables.iter_tables())]
    return add_marker_comment("\n".join(blocks), LATEX_COMMENT)


def format_csv(tables: ScoreTables) -> str:
    """Format `tables` as CSV, with one value per row at full precision."""
    rows: list[Sequence[Any]] = [_CSV_COLUMNS]
    for quantity_row in [*tables.quantity_rows, *_iter_chance_rows([*tables.traced_rows, *tables.extraction_rows])]:
        labels = {column: to_single_line(label) for column, label in quantity_row.labels.items()}
        for metric, estimate in quantity_row.estimates.items():
            low, high = estimate.interval or (None, None)
            fields = {
                "quantity": quantity_row.quantity,
                **labels,
                "metric": to_single_line(metric),
                "value": estimate.value,
                "low": low,
                "high": high,
                "both_zero": int(estimate.both_zero),
                "null_reason": to_single_line(estimate.null_reason or ""),
                "too_few_leaks": int(estimate.too_few_leaks),
                "may_be_chance": int(estimate.may_be_chance),
            }
            rows.append([fields.get(column, "") for column in _CSV_COLUMNS])
    return format_csv_file(rows)


def _iter_chance_rows(rows: Sequence[MetricRow]) -> Iterator[QuantityRow]:
    """Yield the CSV rows for the extraction rates, chance levels and excesses of `rows`."""
    for row in rows:
        labels = {"run": row.run, "setting": row.setting}
        if group := row.group:
            labels |= {"group_by": group.kind, "group": group.name, "prefixes": str(len(group.outcomes))}
            yield QuantityRow("extraction", labels | {"filtered": str(group.filtered_count)}, {row.key: row.value})
        for control, excess in row.excesses.items():
            control_labels = labels | {"control": control}
            test_labels = {"paired": "yes" if excess.paired else "no", "standing": excess.significance.value}
            yield QuantityRow("chance_level", control_labels, {row.key: excess.chance_level})
            yield QuantityRow("excess", control_labels | test_labels, {row.key: excess.difference})


FORMATTERS = {".csv": format_csv, ".md": format_markdown, ".tex": format_latex}
