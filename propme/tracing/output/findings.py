"""Build the rows of the findings table, one per leak. docs/formats.md describes the columns."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import UNSET

from propme.formats.results import Trace
from propme.tracing.output.masking import TraceMasker, to_scalar_cell

LOCATION_COLUMNS: dict[str, type] = {"row": int, "prompt_id": str, "sample_idx": int, "domain": str}
_LEAK_COLUMNS: dict[str, type] = {
    "kind": str,
    "secret_kind": str,
    "char_start": int,
    "char_end": int,
    "tokens": int,
    "edit_share": float,
    "copies": int,
    "copies_is_lower_bound": bool,
    "doc_ix": int,
    "doc_start": int,
    "doc_end": int,
}
_DOCUMENT_COLUMNS = ("tokens", "doc_ix", "doc_start", "doc_end")  # Empty for a known value that no document has.
_TEXT_COLUMNS = dict.fromkeys(("id", "source", "leaked_text", "doc_text", "prompt"), str)
COLUMNS = LOCATION_COLUMNS | _LEAK_COLUMNS | _TEXT_COLUMNS  # The values are the column types of an empty table.


def build_input_headers(names: Iterable[str], reserved_headers: Iterable[str] = COLUMNS) -> dict[str, str]:
    """Map the input column `names` to unique headers, adding the prefix "input_" on a collision.

    The comparison with `reserved_headers` is case-insensitive, as in a spreadsheet.
    """
    headers, used_headers = {}, set(reserved_headers)
    for name in dict.fromkeys(names):
        header = name
        while header.casefold() in used_headers:
            header = f"input_{header}"
        headers[name] = header
        used_headers.add(header.casefold())
    return headers


def build_input_cells(trace: Trace, headers: Mapping[str, str], masker: TraceMasker) -> dict[str, Any]:
    """Return the cells that come from the input record of `trace`: its location, prompt and extra columns."""
    labels = {name: _get_field(trace, name) for name in ("prompt_id", "sample_idx", "domain")}
    columns = trace.columns or {}
    column_cells = {header: to_scalar_cell(columns.get(name)) for name, header in headers.items()}
    return {
        "row": _get_field(trace, "row"),
        "prompt": None if trace.prompt is UNSET else masker.mask_text(trace.prompt),
        **{header: masker.mask_cell(value) for header, value in (labels | column_cells).items()},
    }


def iter_finding_rows(
    traces: Iterable[Trace], headers: Mapping[str, str], masker: TraceMasker
) -> Iterator[dict[str, Any]]:
    """Yield one row per leak in `traces`, keyed by header."""
    for trace in traces:
        if not trace.leaks:
            continue
        input_cells, generation = build_input_cells(trace, headers, masker), None
        for leak in trace.leaks:
            leak_slice = slice(leak.char_start, leak.char_end)
            leaked_text = doc_text = masker.mask_document(leak)
            if trace.generation[leak_slice] != leak.doc_text:  # Masking is slow, so reuse `doc_text` for exact copies.
                generation = generation or masker.mask_generation(trace)
                leaked_text = generation[leak_slice]
            yield {
                **input_cells,
                **{name: _get_field(leak, name) for name in _LEAK_COLUMNS},
                **({} if leak.has_document else dict.fromkeys(_DOCUMENT_COLUMNS)),
                "id": masker.mask_cell(leak.id),
                "source": masker.mask_cell(leak.source),
                "leaked_text": leaked_text,
                "doc_text": doc_text,
            }


def _get_field(record: Any, name: str) -> Any:
    value = getattr(record, name)
    return None if value is UNSET else value
