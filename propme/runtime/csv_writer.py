"""Format CSV that spreadsheets can open safely, for arbitrary cell text."""

import re
from collections.abc import Iterable
from typing import Any

from propme.runtime.terminal import escape_control_characters

UTF8_BOM = "\ufeff"  # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.

_FORMULA_PREFIX = re.compile(r"\s*[=+\-@＝＋－＠]")
_MAX_CELL_LENGTH = 32_767  # Excel's limit, in UTF-16 code units. A longer cell overflows into the next row.
_TRUNCATION_MARKER = " [cut]"


def format_csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV lines. Numbers are unquoted, None is an empty cell, and other values are quoted text."""
    return "".join(",".join(map(_format_cell, row)) + "\n" for row in rows)


def format_csv_file(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as the content of a CSV file, with a byte order mark if it is not ASCII."""
    text = format_csv_rows(rows)
    return text if text.isascii() else UTF8_BOM + text


def _format_cell(value: Any) -> str:
    """Return `value` as a CSV field. The csv module quotes identically but is several times slower on long text."""
    if value is None:
        return '""'
    if isinstance(value, int | float):
        return str(value)
    return '"' + _sanitize_text(str(value)).replace('"', '""') + '"'


def _sanitize_text(text: str) -> str:
    """Escape control characters and formulas in `text`, and truncate it to `_MAX_CELL_LENGTH`."""
    text = escape_control_characters(text)
    if _FORMULA_PREFIX.match(text):
        text = "'" + text  # A leading apostrophe prevents formula evaluation.
    utf16_bytes = text.encode("utf-16-le")
    if len(utf16_bytes) // 2 <= _MAX_CELL_LENGTH:
        return text
    truncated = utf16_bytes[: 2 * (_MAX_CELL_LENGTH - len(_TRUNCATION_MARKER))]
    return truncated.decode("utf-16-le", errors="ignore") + _TRUNCATION_MARKER
