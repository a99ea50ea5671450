"""The `.bin` token files of llm.c and modded-nanogpt: a header of 256 int32 values, then the token ids."""

import struct
from pathlib import Path

import numpy as np

from propme.errors import PropMeError

_HEADER_BYTES = 1024
_HEADER = struct.Struct("<iii")  # Magic number, version, token count.
_TOKEN_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}  # By magic number and version: for GPT-2, and for Llama 3.


def _read_header(path: Path) -> tuple[int | None, int]:
    """Return the bytes per token, which is None for any other format, and the token count."""
    with path.open("rb") as file:
        magic, version, token_count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    return _TOKEN_WIDTHS.get((magic, version)), token_count


def is_llmc_file(path: Path) -> bool:
    """Return whether `path` starts with an llm.c header."""
    return path.is_file() and _read_header(path)[0] is not None


def map_llmc_tokens(path: Path) -> np.ndarray:
    """Return the token ids of `path` as a memory-mapped array. Raise PropMeError if its size is wrong."""
    width, token_count = _read_header(path)
    assert width is not None
    actual_size, expected_size = path.stat().st_size, _HEADER_BYTES + token_count * width
    if actual_size != expected_size:
        raise PropMeError(
            f"{path} has {actual_size:,} bytes, but its header specifies {expected_size:,}; copy it again"
        )
    return np.memmap(path, f"<u{width}", mode="r", offset=_HEADER_BYTES)
