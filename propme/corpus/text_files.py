"""Read prose and source files. Each is one document, unless a separator token splits it into several."""

import codecs
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from propme.errors import PropMeError
from propme.readers import streams
from propme.readers.diagnostics import ReadDiagnostics

_MAX_PRECHECK_BYTES = 16 << 20  # Larger files are not validated in advance, to avoid reading them twice.


class TextFormat(NamedTuple):
    """The parameters for reading a text file."""

    separator: bytes  # If empty, the file is never split.

    def __str__(self) -> str:
        if self.separator:
            return f"text (split at any {self.separator.decode(errors='replace')})"
        return "text (one document per file)"


class TextSegment(NamedTuple):
    """One document of a text file."""

    text: str
    line_number: int  # The first line, 1-based.
    offset: int | None  # The byte offset, or None if the segment is the whole file.


def _compile_separator_pattern(separator: bytes) -> re.Pattern[bytes]:
    """Return a pattern for `separator` on its own line, or for `separator` and an optional newline after it."""
    return re.compile(rb"\r?\n%b\r?\n|%b(?:\r?\n)?" % (re.escape(separator), re.escape(separator)))


def iter_split_offsets(path: Path, text_format: TextFormat, min_distance_bytes: int) -> Iterator[int]:
    """Yield the byte offsets of document starts, at least `min_distance_bytes` apart."""
    separator, offset = text_format.separator, 0
    pattern = _compile_separator_pattern(separator)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while separator and (separator_offset := data.find(separator, offset + min_distance_bytes)) >= 0:
            separator_match = pattern.match(data[separator_offset : separator_offset + len(separator) + 2])
            assert separator_match
            offset = separator_offset + separator_match.end()
            yield offset


def read_segments(
    path: Path,
    text_format: TextFormat,
    diagnostics: ReadDiagnostics,
    start: int = 0,
    stop: int | None = None,
    line_number: int = 1,
) -> Iterator[TextSegment]:
    """Yield the documents of `path`, or of its byte range [start, stop), which begins at `line_number`."""
    data = streams.read_bytes(path) if stop is None else _read_slice(path, start, stop)
    try:
        if b"\0" in data:
            streams.check_is_text(path)
    except PropMeError as error:  # A bad record, so that one binary file in a large source tree can be skipped.
        diagnostics.report_bad_record(str(error))
        return
    has_separator = text_format.separator and text_format.separator in data
    separator_matches = list(_compile_separator_pattern(text_format.separator).finditer(data)) if has_separator else []
    is_whole_file = not separator_matches and stop is None
    segment_starts = [
        len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0,
        *(separator_match.end() for separator_match in separator_matches),
    ]
    segment_ends = [*(separator_match.start() for separator_match in separator_matches), len(data)]
    counted_offset = 0
    for segment_start, segment_end in zip(segment_starts, segment_ends, strict=True):
        line_number += data.count(b"\n", counted_offset, segment_start)
        counted_offset = segment_start
        try:
            text = data[segment_start:segment_end].decode()
        except UnicodeDecodeError as error:
            diagnostics.report_bad_record(streams.format_parse_error(error, path, line_number))
        else:
            if is_whole_file or text.strip():
                yield TextSegment(text, line_number, None if is_whole_file else start + segment_start)


def check_has_valid_segment(path: Path, text_format: TextFormat) -> None:
    """Raise PropMeError if every segment of `path`, the only file of a corpus, is a bad record. A pipe is skipped."""
    streams.check_is_text(path)
    if path.is_file() and path.stat().st_size < _MAX_PRECHECK_BYTES:
        diagnostics = ReadDiagnostics(skip_bad_records=True)
        if not any(read_segments(path, text_format, diagnostics)) and diagnostics.examples:
            raise PropMeError(diagnostics.examples[0])


def _read_slice(path: Path, start: int, stop: int) -> bytes:
    if stop - start > streams.MAX_RECORD_BYTES:
        raise PropMeError(f"{path} has a document that exceeds {streams.MAX_RECORD_BYTES >> 20} MiB; split it")
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)
