"""Convert the inputs that `propme.trace` accepts into generations."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from propme.config.tracing import InputFields
from propme.errors import PropMeError
from propme.formats.results import Generation
from propme.readers import columnar
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.records import JSON_EXTENSIONS, SPREADSHEET_EXTENSIONS
from propme.readers.streams import get_extension, repair_surrogates
from propme.tracing.input.generations import GenerationReader

_DATA_EXTENSIONS = (*JSON_EXTENSIONS, *SPREADSHEET_EXTENSIONS, *columnar.EXTENSIONS, ".txt")
_TABLE_DISPLAY_PATH = Path("the table")  # Replaces the file path in error messages.


def read_generations(source: Any, fields: InputFields) -> Iterable[Generation]:
    """Return the generations in `source`: a path, a string, a table, or an iterable of texts or rows."""
    diagnostics = ReadDiagnostics()
    if isinstance(source, os.PathLike):
        return GenerationReader(Path(source), fields, diagnostics)
    if isinstance(source, str):
        if get_extension(Path(source)) in _DATA_EXTENSIONS and os.path.isfile(source):  # noqa: PTH113 (It takes any string.)
            raise PropMeError(f"{source!r} is a file; pass Path({source!r}) to trace its content, or [{source!r}]")
        source = [source]
    items: Iterator[Any] = iter(
        _convert_table(source) if isinstance(source, Mapping) or hasattr(source, "columns") else source
    )
    first_items = list(itertools.islice(items, 1))
    items = itertools.chain(first_items, items)
    if not (first_items and isinstance(first_items[0], Mapping)):
        return convert_to_generations(items, diagnostics)
    rows = (repair_surrogates(_convert_row(row), diagnostics) for row in items)
    records = (Record(_TABLE_DISPLAY_PATH, row_number, row, "row") for row_number, row in enumerate(rows, start=1))
    return GenerationReader(_TABLE_DISPLAY_PATH, fields, diagnostics, records=records)


def convert_to_generations(items: Iterable[str | Generation], diagnostics: ReadDiagnostics) -> Iterator[Generation]:
    """Yield a Generation for each of `items`, with lone surrogates repaired. Raise PropMeError for other types."""
    for position, item in enumerate(items, start=1):
        if not isinstance(item, str | Generation):
            raise PropMeError(f"generation {position} has type {type(item).__name__}, expected str or Generation")
        yield Generation(repair_surrogates(item, diagnostics)) if isinstance(item, str) else item


def _convert_row(row: Mapping[str, Any]) -> Any:
    """Return `row` with lists and dictionaries in place of the NumPy arrays and the SDK objects in it."""

    def convert_object(value: Any) -> Any:
        convert = getattr(value, "tolist", None) or getattr(value, "model_dump", None)
        return convert() if convert else dict(value) if isinstance(value, Mapping) else str(value)

    return msgspec.to_builtins(dict(row), builtin_types=(bytes,), enc_hook=convert_object)


def _convert_table(table: Any) -> list[dict[str, Any]]:
    """Return the rows of a pandas, Polars or pyarrow table, or of a dictionary of columns."""
    import pyarrow

    try:
        return list(columnar.convert_rows(pyarrow.table(table)))
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise PropMeError(f"cannot read the table ({error}); use one type per column, or pass a list") from None
