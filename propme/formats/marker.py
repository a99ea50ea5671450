"""The marker that identifies a file as PropMe's output, so that it is never indexed as corpus text.

Skipping a user's data would hide real leaks, so the marker stops matching when a user adds data to an output:

- In JSON it is the last key. A field that a user appends to a record follows it.
- In JSON Lines it is on every line, because a header line would reach readers as a record. A file to which a user
  appended records has unmarked lines.
- In Markdown, LaTeX and HTML it is a comment on the first line, with a fingerprint of the remaining text.

CSV has no comment syntax, and an extra row or column would reach readers as data. It has no marker, and neither have
the formats that others define. corpus/own_outputs.py lists their signatures.
"""

import re
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

import msgspec

from propme.errors import PropMeError
from propme.formats.migrations import unmarked_outputs
from propme.readers.streams import MAX_RECORD_BYTES, open_bytes
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import to_json, write_chunks

MARKER_KEY = "propme_output"
MARKED_LINE_END = f',"{MARKER_KEY}":true}}\n'.encode()  # Replaces the closing brace of an encoded object.
HTML_COMMENT, LATEX_COMMENT = "<!-- {} -->", "% {}"  # Markdown uses HTML's comments.

_HEAD_BYTES = 4 << 10
_BLOCK_BYTES = 1 << 20
_MAX_CHECKED_BYTES = 16 << 20  # Results can have many gigabytes, so lines that start after this offset are not checked.
# Other files are not read past their head. Validation records start with `kind`.
_JSON_START = re.compile(rb'\s*\{\s*"(format_version|kind)":')
_JSON_MARKER = re.compile(rf'"{MARKER_KEY}": ?true\s*\}}\s*\Z'.encode())
_COMMENT_MARKER = re.compile(rf"(?:<!--|%) {MARKER_KEY}: ([0-9a-f]{{16}})(?: -->)?\n".encode())


def write_marked_json(path: Path, value: Any, indent: int = 2) -> None:
    """Write the dict or Struct `value` to `path` as JSON with the marker, on one line if `indent` is negative."""
    line = _encode_marked_line(value)
    write_chunks(path, [line] if indent < 0 else [msgspec.json.format(line, indent=indent), b"\n"])


def write_marked_jsonl(path: Path, values: Iterable[Any]) -> None:
    """Write the dicts or Structs `values` to `path` as JSON Lines, each with the marker."""
    write_chunks(path, map(_encode_marked_line, values))


def _encode_marked_line(value: Any) -> bytes:
    if isinstance(value, dict):  # A record that was read from another output already has the marker.
        value = {key: item for key, item in value.items() if key != MARKER_KEY}
    return to_json(value).removesuffix(b"}\n") + MARKED_LINE_END


def add_marker_comment(text: str, comment_template: str) -> str:
    """Return `text` after a line with the marker. `comment_template` is HTML_COMMENT or LATEX_COMMENT."""
    marker = f"{MARKER_KEY}: {compute_fingerprint(text.encode())}"
    return f"{comment_template.format(marker)}\n{text}"


def is_output_file(path: Path, signatures: Collection[unmarked_outputs.Signature] = ()) -> bool:
    """Return whether `path` has the marker, is an output of a release without it, or matches one of `signatures`."""
    if not path.is_file():
        return False
    try:
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
            if comment := _COMMENT_MARKER.match(head):
                text = head[comment.end() :] + file.read(MAX_RECORD_BYTES)
                return compute_fingerprint(text).encode() == comment[1]
        if _JSON_START.match(head):
            return _is_json_output(path)
    except PropMeError:
        return False  # The reader of `path` reports the error.
    return any(signature.matches(path, head) for signature in (*signatures, *unmarked_outputs.TEXT_SIGNATURES))


def _is_json_output(path: Path) -> bool:
    with open_bytes(path) as file:
        first_line = file.readline(MAX_RECORD_BYTES)
        if first_line.strip() == b"{":  # The file is a single indented object.
            head = first_line + file.read(_BLOCK_BYTES)
            tail = b"".join([head, *deque(iter(lambda: file.read(_BLOCK_BYTES), b""), maxlen=2)])
            return _ends_with_marker(tail) or unmarked_outputs.is_json_output(head)
        if f'"{MARKER_KEY}":'.encode() not in first_line:
            return unmarked_outputs.is_json_output(first_line)
        return _ends_with_marker(first_line) and _has_only_marked_lines(file)


def _has_only_marked_lines(file: IO[bytes]) -> bool:
    return all(_ends_with_marker(line) for line in file.readlines(_MAX_CHECKED_BYTES) if not line.isspace())


def _ends_with_marker(data: bytes) -> bool:
    return bool(_JSON_MARKER.search(data[-64:]))
