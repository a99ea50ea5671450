"""Read a possibly compressed file as bytes, as text or as a single JSON value."""

import codecs
import io
import itertools
import json
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
from xopen import xopen

from propme.errors import PropMeError
from propme.readers.diagnostics import ReadDiagnostics

COMPRESSION_EXTENSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
MAX_RECORD_BYTES = 512 << 20  # Limits what is loaded into memory at once: a line, a text file or a JSON file.
MAX_GENERATIONS_JSON_BYTES = 4 << 30
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HEAD_BYTES = 1024
_BUFFER_BYTES = 256 << 10  # Reads long lines 5 times as fast as the default of 8 KiB.
_SURROGATE = re.compile("[\ud800-\udfff]")


def get_extension(path: Path) -> str:
    """Return the lowercase extension of `path`, ignoring compression: `.jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_EXTENSIONS else name.suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for reading, with transparent decompression. Read errors become a PropMeError that names `path`."""
    try:
        with xopen(path, "rb", threads=0) as file:
            yield io.BufferedReader(file, _BUFFER_BYTES)  # type: ignore[type-var]
    except Exception as error:
        # Each decompressor has its own exception class, in a module that may not be installed.
        if isinstance(error, OSError) and error.strerror:
            raise PropMeError(f"cannot read {path}: {error.strerror}") from None
        if isinstance(error, OSError | EOFError | lzma.LZMAError) or re.search("zlib|zstd", str(type(error)), re.I):
            raise PropMeError(f"{path} is truncated or corrupt ({error}); download or copy it again") from None
        raise


def read_bytes(path: Path, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    """Return the decompressed content of `path`. Raise PropMeError if it exceeds `max_bytes`."""
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(1 << 20), b"")
        data = b"".join(itertools.islice(blocks, (max_bytes >> 20) + 1))
    if len(data) > max_bytes:
        raise PropMeError(f"{path} exceeds {max_bytes >> 20} MiB; split it, or save it as JSON Lines")
    return data


def check_not_lfs_pointer(path: Path) -> None:
    """Raise PropMeError if `path` is a Git LFS pointer file."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise PropMeError(f"{path} is a Git LFS pointer; download its content with `git lfs pull`")


def check_is_text(path: Path) -> None:
    """Raise PropMeError if `path` is a Git LFS pointer, UTF-16 or binary. A pipe is not checked."""
    check_not_lfs_pointer(path)
    if path.is_file():
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise PropMeError(f"{path} is UTF-16, expected UTF-8; save the file as UTF-8")
        if sum(byte < 9 for byte in head) > 2:  # Tolerate up to 2 control characters in a text file.
            raise PropMeError(f"{path} is a binary file, expected text; convert it to JSON Lines or Parquet")


def read_text(path: Path) -> str:
    """Return the text of the UTF-8 file `path`, without newline translation."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PropMeError(format_parse_error(error, path)) from None


def read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, each with its terminator (LF, CRLF or CR)."""
    return io.StringIO(read_text(path), newline="").readlines()


def parse_json(data: bytes, diagnostics: ReadDiagnostics | None = None) -> Any:
    """Parse `data` as JSON, accepting the NaN and lone surrogates that Python writes. Raise ValueError if invalid."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        try:
            return repair_surrogates(json.loads(data.decode("utf-8-sig")), diagnostics or ReadDiagnostics())
        except RecursionError:
            raise ValueError("nested too deeply") from None


def repair_surrogates(value: Any, diagnostics: ReadDiagnostics) -> Any:
    """Return `value` with each lone surrogate in its strings replaced by U+FFFD."""
    if isinstance(value, str):
        value, replacement_count = _SURROGATE.subn("\ufffd", value)
        diagnostics.repaired += replacement_count
    elif isinstance(value, list):
        return [repair_surrogates(item, diagnostics) for item in value]
    elif isinstance(value, dict):
        return {
            repair_surrogates(key, diagnostics): repair_surrogates(item, diagnostics) for key, item in value.items()
        }
    return value


def format_parse_error(error: ValueError, path: Path, first_line_number: int = 1) -> str:
    """Return a message with the location and cause of `error`, for data that starts at `first_line_number`."""
    if isinstance(error, UnicodeDecodeError):
        line_number = first_line_number + error.object.count(b"\n", 0, error.start)
        return f"{path}, line {line_number}: not UTF-8 (byte 0x{error.object[error.start]:02x}); save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError) and error.doc.strip() == "[":
        return (
            f"{path}, line {first_line_number}: found a JSON array, expected one object per line; rename it to *.json"
        )
    if isinstance(error, json.JSONDecodeError):
        line_number = first_line_number + error.doc.rstrip().count("\n", 0, error.pos)
        return f"{path}, line {line_number}: invalid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"{path}, line {first_line_number}: invalid JSON ({error})"


def read_json(path: Path, diagnostics: ReadDiagnostics | None = None, max_bytes: int = MAX_RECORD_BYTES) -> Any:
    """Return the single JSON value in `path`. Raise PropMeError if it is invalid or exceeds `max_bytes`."""
    try:
        return parse_json(read_bytes(path, max_bytes), diagnostics)
    except ValueError as error:
        raise PropMeError(format_parse_error(error, path)) from None
