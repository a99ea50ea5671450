"""Read a JSON Lines file that has a header line, followed by lines of one type."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from propme.errors import PropMeError
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.runtime.format_version import convert_to_struct

Value = TypeVar("Value")


def read_header(path: Path, header_type: type[Value], description: str, script: str) -> Value:
    """Return the first line of `path`. `description` and `script` are those of `convert_to_struct`."""
    first_line = next(read_json_lines(path, ReadDiagnostics()), None)
    return convert_to_struct(first_line and first_line.fields, header_type, path, description, script)


def read_lines(
    path: Path, line_type: type[Value], expected_count: int, description: str, script: str
) -> Iterator[Value]:
    """Yield the lines of `path` after its header. Raise PropMeError at the end unless there were `expected_count`."""
    line_count = 0
    for line in itertools.islice(read_json_lines(path, ReadDiagnostics()), 1, None):
        line_count += 1
        yield convert_to_struct(line.fields, line_type, path, description, script)
    if line_count != expected_count:
        raise PropMeError(f"{path} has {line_count:,} records, expected {expected_count:,}; rerun {script}")
