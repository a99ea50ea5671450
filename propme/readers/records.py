"""Read the records of a file in the format that its extension indicates."""

import codecs
import itertools
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from propme.errors import PropMeError
from propme.readers import columnar, streams
from propme.readers.csv import read_spreadsheet_rows
from propme.readers.diagnostics import ReadDiagnostics, Record

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
SPREADSHEET_EXTENSIONS = (".csv", ".tsv")
DEFAULT_TEXT_FIELD = "text"  # A top-level string or list is wrapped in a record with this single field.
_EVENT_DATA = re.compile(rb'data: ?\{"')
SCHEMA_SAMPLE_SIZE = 200  # The number of leading records that determine a file's schema and validate field names.


def read_records(
    path: Path,
    diagnostics: ReadDiagnostics,
    columns: Collection[str] = (),
    max_json_bytes: int = streams.MAX_RECORD_BYTES,
) -> Iterator[Record]:
    """Return an iterator over the records of `path`. An unknown extension is read as JSON Lines.

    A spreadsheet's header is the line that contains one of `columns`. `max_json_bytes` limits the size of a file that
    is a single JSON value.
    """
    extension = streams.get_extension(path)
    if extension in columnar.EXTENSIONS:
        return columnar.read_rows(path)
    streams.check_is_text(path)
    if extension in SPREADSHEET_EXTENSIONS:
        return read_spreadsheet_rows(path, columns, diagnostics)
    if extension in (".txt", ".json") and path.is_fifo():  # Detecting their format consumes the first lines.
        raise PropMeError(f"{path} is a named pipe; save its content to a file, or name a pipe of JSON Lines *.jsonl")
    if extension == ".txt" and not _read_first_lines(path)[0].startswith(b'{"'):
        return _read_text_lines(path)
    if is_json_lines_file(path):
        return read_json_lines(path, diagnostics)
    return _read_json_items(path, diagnostics, max_json_bytes)


def is_json_lines_file(path: Path) -> bool:
    """Return whether to parse `path` as JSON Lines.

    That is true for every extension but `.json`. A `.json` file qualifies if its first line is a complete object and
    more lines follow, as in the `.json.gz` files of many corpora.
    """
    if streams.get_extension(path) != ".json":
        return True
    first_line, second_line = _read_first_lines(path)
    return first_line.startswith(b"{") and first_line.endswith(b"}") and bool(second_line)


def _read_first_lines(path: Path, line_count: int = 2) -> list[bytes]:
    """Return the first `line_count` non-blank lines, padded with empty lines if the file has fewer."""
    with streams.open_bytes(path) as file:
        lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in iter(lambda: file.readline(1 << 26), b""))
        return list(itertools.islice(itertools.chain(filter(None, lines), itertools.repeat(b"")), line_count))


def read_json_lines(
    path: Path, diagnostics: ReadDiagnostics, start: int = 0, stop: int = sys.maxsize, first_line_number: int = 1
) -> Iterator[Record]:
    """Yield the records whose lines begin in the byte range [start, stop). `start` must be the start of a line."""
    has_records = bool(start)
    with streams.open_bytes(path) as file:
        position = file.seek(start) if start else 0
        for line_number in itertools.count(first_line_number):
            if position >= stop or not (line := file.readline(streams.MAX_RECORD_BYTES + 1)):
                return
            if len(line) > streams.MAX_RECORD_BYTES:
                raise PropMeError(
                    f"{path}, line {line_number}: exceeds {streams.MAX_RECORD_BYTES >> 20} MiB; split the record"
                )
            position += len(line)
            try:
                value = streams.parse_json(line, diagnostics)
            except ValueError as error:
                if not line.removeprefix(codecs.BOM_UTF8).strip():
                    continue
                message = streams.format_parse_error(error, path, line_number)
                if not (has_records := has_records or _has_object_lines(path)):
                    raise PropMeError(f"{message}; no line is a JSON object, so this is not JSON Lines") from None
                diagnostics.report_bad_record(message)
            else:
                has_records = True
                if type(value) is dict:  # Inlined to avoid a function call for each of billions of records.
                    yield Record(path, line_number, value)
                else:
                    yield from _validate_record(Record(path, line_number, value), diagnostics)


def _has_object_lines(path: Path) -> bool:
    """Return whether a leading line is a JSON object. A pipe cannot be read twice, so the result for one is True."""
    for line in _read_first_lines(path, SCHEMA_SAMPLE_SIZE) if path.is_file() else [b"{}"]:
        with suppress(ValueError):
            if isinstance(streams.parse_json(line), dict):
                return True
    return False


def _read_json_items(path: Path, diagnostics: ReadDiagnostics, max_bytes: int) -> Iterator[Record]:
    content = streams.read_json(path, diagnostics, max_bytes)
    for item_number, value in enumerate(content if isinstance(content, list) else [content], start=1):
        yield from _validate_record(Record(path, item_number, value, "item"), diagnostics)


def _validate_record(record: Record, diagnostics: ReadDiagnostics) -> Iterator[Record]:
    """Yield `record`, with a string or list wrapped in an object. Report any other non-object as a bad record."""
    value: Any = record.fields
    if isinstance(value, dict):
        yield record
    elif isinstance(value, str | list):
        yield record._replace(fields={DEFAULT_TEXT_FIELD: value})
    else:
        diagnostics.report_bad_record(f'{record.location}: expected an object such as {{"text": "..."}}')


def is_event_stream_file(path: Path) -> bool:
    """Return whether `path` is a capture of server-sent events. A pipe cannot be read twice, and gives False."""
    if not path.is_file() or streams.get_extension(path) in (*columnar.EXTENSIONS, *SPREADSHEET_EXTENSIONS):
        return False
    return any(_EVENT_DATA.match(line) for line in _read_first_lines(path))


def read_server_sent_events(path: Path, diagnostics: ReadDiagnostics) -> Iterator[Record]:
    """Yield the JSON object of each `data:` line."""
    for line_number, line in enumerate(streams.read_lines(path), start=1):
        if line.strip() not in ("", "data: [DONE]") and not line.startswith(("event:", "id:", "retry:", ":")):
            try:
                value = streams.parse_json(line.removeprefix("data:").encode(), diagnostics)
            except ValueError as error:
                diagnostics.report_bad_record(streams.format_parse_error(error, path, line_number))
            else:
                yield from _validate_record(Record(path, line_number, value), diagnostics)


def _read_text_lines(path: Path) -> Iterator[Record]:
    for line_number, line in enumerate(streams.read_lines(path), start=1):
        if line.strip():
            yield Record(path, line_number, {DEFAULT_TEXT_FIELD: line.rstrip("\r\n")})
