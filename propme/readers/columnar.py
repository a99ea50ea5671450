"""Read Parquet and Arrow files. Both store rows in groups that can be read independently."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from propme.errors import PropMeError
from propme.readers.diagnostics import Record
from propme.readers.streams import check_not_lfs_pointer, get_extension, parse_json

EXTENSIONS = (".parquet", ".arrow", ".arrows", ".feather")
_ARROW_FILE_MAGIC = b"ARROW1"  # Absent from the IPC stream format, which `save_to_disk` writes.
_BATCH_ROWS = 256


def read_rows(path: Path, row_groups: range | None = None, first_row_number: int = 1) -> Iterator[Record]:
    """Yield the rows of `path`, or only those in `row_groups`, numbered from `first_row_number`."""
    with _translate_read_errors(path):
        iter_batches = _iter_parquet_batches if get_extension(path) == ".parquet" else _iter_arrow_batches
        rows = itertools.chain.from_iterable(map(convert_rows, iter_batches(path, row_groups)))
        for row_number, row in enumerate(rows, start=first_row_number):
            yield Record(path, row_number, row, "row")


def read_row_group_sizes(path: Path) -> list[int]:
    """Return the row count of each row group in `path`."""
    import pyarrow.parquet

    with _translate_read_errors(path):
        if get_extension(path) != ".parquet":
            return [row_group.num_rows for row_group in _iter_arrow_row_groups(path, None)]
        metadata = pyarrow.parquet.read_metadata(path)
        return [metadata.row_group(row_group).num_rows for row_group in range(metadata.num_row_groups)]


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    import pyarrow

    check_not_lfs_pointer(path)
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        format_name = "Parquet" if get_extension(path) == ".parquet" else "Arrow"
        raise PropMeError(f"{path} is not readable as {format_name} ({error}); download or copy it again") from None


def _iter_parquet_batches(path: Path, row_groups: range | None) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from file.iter_batches(
            batch_size=_BATCH_ROWS, row_groups=row_groups and list(row_groups), use_threads=False
        )


def _iter_arrow_batches(path: Path, row_groups: range | None) -> Iterator[Any]:
    for row_group in _iter_arrow_row_groups(path, row_groups):
        for start in range(0, row_group.num_rows, _BATCH_ROWS):
            yield row_group.slice(start, _BATCH_ROWS)


def _iter_arrow_row_groups(path: Path, row_groups: range | None) -> Iterator[Any]:
    """Yield the record batches. The file is memory-mapped, so skipping a batch of a stream reads only its header."""
    import pyarrow.ipc

    with pyarrow.memory_map(str(path)) as source:
        is_stream = source.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
        source.seek(0)
        if is_stream:
            stream = pyarrow.ipc.open_stream(source)
            yield from itertools.islice(stream, row_groups.start, row_groups.stop) if row_groups else stream
        else:
            file = pyarrow.ipc.open_file(source)
            yield from map(file.get_batch, row_groups or range(file.num_record_batches))


def convert_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Return the rows of a pyarrow table or record batch, with JSON columns decoded and maps as dictionaries."""
    names = batch.schema.names
    return (dict(zip(names, values, strict=True)) for values in zip(*map(_convert_column, batch.columns), strict=True))


def _convert_column(column: Any) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = [_convert_scalar(scalar) for scalar in column]
    return [_decode_value(value, column.type) for value in values] if _should_decode(column.type) else values


def _is_json_type(data_type: Any) -> bool:
    """Return whether `data_type` is the Arrow type of a `datasets.Json()` column."""
    return getattr(data_type, "extension_name", None) == "arrow.json"


def _should_decode(data_type: Any) -> bool:
    import pyarrow

    if _is_json_type(data_type) or pyarrow.types.is_map(data_type):
        return True
    return any(_should_decode(data_type.field(index).type) for index in range(data_type.num_fields))


def _decode_value(value: Any, data_type: Any) -> Any:
    import pyarrow

    if value is None:
        return None
    if _is_json_type(data_type):
        try:
            return parse_json(value.encode())
        except ValueError:  # `datasets` stores a string that is not JSON unchanged.
            return value
    if pyarrow.types.is_map(data_type):
        pairs = [(key, _decode_value(item, data_type.item_type)) for key, item in value]
        # A dict supports paths such as `meta.source`.
        return dict(pairs) if data_type.key_type == pyarrow.string() else pairs
    if pyarrow.types.is_struct(data_type):
        return {field.name: _decode_value(value[field.name], field.type) for field in data_type}
    return [_decode_value(item, data_type.value_type) for item in value] if data_type.num_fields == 1 else value


def _convert_scalar(scalar: Any) -> Any:
    """Convert `scalar` to Python. A timestamp outside Python's range (after year 9999) stays a raw integer."""
    import pyarrow

    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pyarrow.StructScalar):
            return {field.name: _convert_scalar(scalar[index]) for index, field in enumerate(scalar.type)}
        if isinstance(scalar, pyarrow.MapScalar):
            return [(_convert_scalar(pair[0]), _convert_scalar(pair[1])) for pair in scalar.values]
        if isinstance(scalar, pyarrow.ListScalar):
            return [_convert_scalar(item) for item in scalar.values]
        if isinstance(scalar, pyarrow.StringScalar):  # Invalid UTF-8.
            return scalar.as_buffer().to_pybytes()
        return _convert_scalar(scalar.value) if isinstance(scalar.value, pyarrow.Scalar) else scalar.value
