"""The version of PropMe's file formats, and its check when a file is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from propme.errors import PropMeError

Value = TypeVar("Value")
FORMAT_VERSION = 2  # Applies to every file format in docs/formats.md.


def convert_to_struct(content: Any, struct_type: type[Value], path: Path, description: str, script: str) -> Value:
    """Validate `content`, the parsed JSON of `path`, and convert it to `struct_type`.

    The error message calls the expected file type `description` and names the `script` that writes it.
    """
    if isinstance(content, dict):
        check_format_version(content, path)
    try:
        return msgspec.convert(content, struct_type)
    except msgspec.ValidationError as error:
        raise PropMeError(f"{path} is not {description} ({error}); create it with {script}") from None


def check_format_version(content: Mapping[str, Any], path: Path) -> None:
    """Raise PropMeError if `content` has an unsupported `format_version`.

    A file without the key, such as one from the paper's code, is accepted.
    """
    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise PropMeError(f"{path} has format version {version!r}, expected at most {FORMAT_VERSION}; upgrade PropMe")
