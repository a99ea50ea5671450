"""Convert traces to pyarrow tables for the Python API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow

from propme.formats.per_generation import GenerationRow
from propme.formats.results import Trace
from propme.tracing.output.findings import (
    COLUMNS,
    LOCATION_COLUMNS,
    build_input_cells,
    build_input_headers,
    iter_finding_rows,
)
from propme.tracing.output.masking import TraceMasker

_ARROW_TYPES = {int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_(), str: pyarrow.string()}
_METRIC_COLUMNS = {
    field.name: field.type
    for field in msgspec.structs.fields(GenerationRow)
    if field.name not in ("domain", "prompt_key", "k_eidetic_eligible")  # The last two are used only by the summary.
}
_GENERATION_COLUMNS = LOCATION_COLUMNS | {"prompt": str, "generation": str, "leaks": int} | _METRIC_COLUMNS


def build_findings_table(traces: Sequence[Trace], masker: TraceMasker) -> pyarrow.Table:
    """Return a table with one row per leak in `traces`, masked by `masker`."""
    headers = _get_input_headers(traces, COLUMNS)
    return _build_table([*iter_finding_rows(traces, headers, masker)], COLUMNS, headers.values())


def build_generations_table(
    traces: Sequence[Trace], metric_rows: Sequence[GenerationRow], masker: TraceMasker
) -> pyarrow.Table:
    """Return a table with one row per trace and the metrics of `metric_rows`, masked by `masker`."""
    headers = _get_input_headers(traces, _GENERATION_COLUMNS)
    rows = [
        {
            **build_input_cells(trace, headers, masker),
            "generation": masker.mask_generation(trace),
            "leaks": len(trace.leaks),
            **{name: getattr(row, name) for name in _METRIC_COLUMNS},
        }
        for trace, row in zip(traces, metric_rows, strict=True)
    ]
    return _build_table(rows, _GENERATION_COLUMNS, headers.values())


def _get_input_headers(traces: Sequence[Trace], builtin_columns: Iterable[str]) -> dict[str, str]:
    return build_input_headers((name for trace in traces for name in trace.columns or ()), builtin_columns)


def _build_table(
    rows: list[dict[str, Any]], builtin_columns: Mapping[str, type], input_headers: Iterable[str]
) -> pyarrow.Table:
    column_types = {**builtin_columns, **dict.fromkeys(input_headers, str)}
    return pyarrow.table(
        {
            header: _build_column([row[header] for row in rows], column_type)
            for header, column_type in column_types.items()
        }
    )


def _build_column(values: list[Any], default_type: type) -> pyarrow.Array:
    if all(value is None for value in values):
        return pyarrow.nulls(len(values), _ARROW_TYPES[default_type])
    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):  # Mixed types, such as integer and string ids.
        return pyarrow.array([None if value is None else str(value) for value in values])
