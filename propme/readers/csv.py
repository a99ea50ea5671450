"""Read CSV and TSV files, both spreadsheet exports and unquoted program output."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from propme.errors import PropMeError
from propme.readers import streams
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import normalize_column_name

_MAX_HEADER_RECORDS = 20  # Spreadsheets may have title rows above the header, so this many records are searched.
_TOTAL_LABEL = re.compile(r"(grand |sub-?)?totals?:?|(sum|i alt|average|mean):?", re.IGNORECASE)
_UNIT_CELL = re.compile(r"\s*(\(.{0,20}\)|\[.{0,20}\]|[-%])?\s*")
_NUMERIC_CELL = re.compile(r"[-+\d\s.,%]*|=.*")
# A quoted cell without any character that requires quoting.
_REDUNDANT_QUOTES = re.compile(r'(^|\t)"[^"\t\r\n,]+"(\t|\r?$)')


class _CsvHeader(NamedTuple):
    line: int  # 1-based.
    end_line: int  # Inclusive. A quoted name may contain line breaks.
    delimiter: str
    names: list[str]

    @property
    def column_count(self) -> int:
        """The number of named columns, plus leading unnamed ones such as pandas' index.

        Other empty cells are the padding of merged title cells.
        """
        leading_count = next((index for index, name in enumerate(self.names) if name), 0)
        return leading_count + sum(map(bool, self.names))


class _CsvRow(NamedTuple):
    line: int  # The row's first line, 1-based.
    cells: list[str]


def read_spreadsheet_rows(path: Path, columns: Collection[str], diagnostics: ReadDiagnostics) -> Iterator[Record]:
    """Yield the data rows of `path`. The header is the row that contains one of `columns`.

    Titles above the header, blank rows, repeated headers, a row of units and rows of totals are skipped.
    """
    lines = streams.read_lines(path)
    if not any(map(str.strip, lines)):
        return
    csv.field_size_limit(streams.MAX_RECORD_BYTES)
    text_columns = set(map(normalize_column_name, columns))
    header = _find_header(path, lines, text_columns)
    if any(line.strip(f" \r\n{header.delimiter}") for line in lines[: header.line - 1]):
        diagnostics.log_info(f"Skipped the title rows above the header at {path}, line {header.line}")
    text_indices = {index for index, name in enumerate(header.names) if normalize_column_name(name) in text_columns}

    def has_no_text(row: _CsvRow) -> bool:
        return bool(text_indices) and not any(cell for index, cell in enumerate(row.cells) if index in text_indices)

    column_count = len(header.names)
    rows = [row for row in _parse_rows(path, lines, header) if not _is_ignorable_row(row, lines, header)]
    if column_count > 1 and rows and has_no_text(rows[0]) and _is_units_row(rows[0].cells):
        diagnostics.log_info(f"Skipped the row of units at {path}, line {rows.pop(0).line}")
    while rows and has_no_text(rows[-1]) and _is_totals_row(rows[-1].cells):
        diagnostics.log_info(f"Skipped the row of totals at {path}, line {rows.pop().line}")
    for row in rows:
        if any(row.cells[column_count:]):
            diagnostics.report_bad_record(
                f"{path}, line {row.line}: more cells than columns (quote cells that contain {header.delimiter!r})"
            )
        else:
            yield Record(
                path, row.line, {name: cell for name, cell in zip(header.names, row.cells, strict=False) if name}
            )


def _find_header(path: Path, lines: list[str], text_columns: set[str]) -> _CsvHeader:
    """Return the first record that contains one of `text_columns` and follows only titles, or else the first record."""
    delimiters = "\t,;" if streams.get_extension(path) == ".tsv" else ",;\t"
    records_by_delimiter = [_parse_leading_records(lines, delimiter) for delimiter in delimiters]
    # With the wrong delimiter, a line inside a quoted cell parses as a record of its own.
    continuation_lines = {
        line
        for records in records_by_delimiter
        for record in records
        for line in range(record.line + 1, record.end_line + 1)
    }
    records_by_delimiter = [
        [record for record in records if record.line not in continuation_lines] for records in records_by_delimiter
    ]
    candidates = [
        (record, records[index + 1 :])
        for records in records_by_delimiter
        for index, record in enumerate(records)
        if not text_columns.isdisjoint(map(normalize_column_name, record.names))
        and _are_titles(records[:index], record)
    ]
    # A title such as "Output" is also a column name, so multi-column headers take precedence.
    wide_headers = [record for record, following_records in candidates if _is_table_header(record, following_records)]
    best_candidates = (
        wide_headers
        or [record for record, _ in candidates]
        or [records[0] for records in records_by_delimiter if records]
    )
    header = min(
        best_candidates,
        key=lambda record: (record.line, -record.column_count),
        default=_CsvHeader(1, 1, delimiters[0], []),
    )
    for name in text_columns:
        if [*map(normalize_column_name, header.names)].count(name) > 1:
            raise PropMeError(f"{path}, line {header.line}: two columns are named {name!r}; rename one")
    return header


def _parse_leading_records(lines: list[str], delimiter: str) -> list[_CsvHeader]:
    """Return the first non-blank records, each as a candidate header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line = [], 1
    with suppress(csv.Error):  # `_parse_quoted_rows` reports the error with its line number.
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                records.append(_CsvHeader(line, reader.line_num, delimiter, names))
            if len(records) == _MAX_HEADER_RECORDS:
                break
            line = reader.line_num + 1
    return records


def _are_titles(records: list[_CsvHeader], header: _CsvHeader) -> bool:
    """Return whether `records`, which precede `header`, have too few columns to belong to the same table."""
    if header.column_count > 1 or not records:
        return all(record.column_count < header.column_count for record in records)
    is_separate = len(records) == 1 or records[-1].end_line + 1 < header.line
    return is_separate and all(record.column_count == 1 for record in records)


def _is_table_header(header: _CsvHeader, records: list[_CsvHeader]) -> bool:
    """Return whether `header` has several columns, and is on line 1 or precedes mostly multi-column `records`."""
    wide_count = sum(len(record.names) > 1 for record in records)
    return header.column_count > 1 and (header.line == 1 or 2 * wide_count > len(records))


def _parse_rows(path: Path, lines: list[str], header: _CsvHeader) -> list[_CsvRow]:
    """Return the rows below `header`, parsed with or without quoting.

    Programs often write TSV without quoting. In such a file, a quote at the start of a cell is part of the text.
    """
    body = list(enumerate(lines[header.end_line :], start=header.end_line + 1))
    unquoted_rows = (
        [_CsvRow(line_number, line.rstrip("\r\n").split("\t")) for line_number, line in body]
        if header.delimiter == "\t"
        else []
    )
    may_be_unquoted = bool(unquoted_rows) and all(
        len(row.cells) == len(header.names) for row in unquoted_rows if any(row.cells)
    )
    may_be_unquoted &= not lines[header.line - 1].startswith('"')
    try:
        quoted_rows = _parse_quoted_rows(path, lines, header)
    except PropMeError:
        if may_be_unquoted:
            return unquoted_rows
        raise
    has_merged_rows = len(header.names) > 1 and len(quoted_rows) < len(unquoted_rows)
    if may_be_unquoted and (has_merged_rows or any(_REDUNDANT_QUOTES.search(line) for _, line in body)):
        return unquoted_rows
    return quoted_rows


def _parse_quoted_rows(path: Path, lines: list[str], header: _CsvHeader) -> list[_CsvRow]:
    # Manually written files have a space after each delimiter.
    has_space_after_delimiter = f"{header.delimiter} " in lines[header.line - 1]
    reader = csv.reader(
        lines[header.end_line :], delimiter=header.delimiter, strict=True, skipinitialspace=has_space_after_delimiter
    )
    rows, line = [], header.end_line + 1
    try:
        for cells in reader:
            rows.append(_CsvRow(line, cells))
            line = header.end_line + reader.line_num + 1
    except csv.Error as error:
        raise PropMeError(f"{path}, line {line}: invalid quoting ({error}); double each quote in a cell") from None
    return rows


def _is_ignorable_row(row: _CsvRow, lines: list[str], header: _CsvHeader) -> bool:
    """Return whether `row` is blank or repeats the header. In a single-column file, `""` is an empty text."""
    if any(map(str.strip, row.cells)):
        return len(header.names) > 1 and [cell.strip().removeprefix("\ufeff") for cell in row.cells] == header.names
    return len(header.names) > 1 or not lines[row.line - 1].strip()


def _is_units_row(cells: list[str]) -> bool:
    return all(map(_UNIT_CELL.fullmatch, cells))


def _is_totals_row(cells: list[str]) -> bool:
    label, *values = [cell.strip() for cell in cells if cell.strip()] or [""]
    return bool(_TOTAL_LABEL.fullmatch(label)) and all(map(_NUMERIC_CELL.fullmatch, values))
