"""MessagePack scratch files of arrays and plain values, compressed according to the file extension."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from xopen import xopen

from propme.errors import PropMeError
from propme.readers.streams import open_bytes
from propme.runtime.fs import atomic_path

Value = TypeVar("Value")


def save_value(path: Path, value: Any, *, scratch: bool = True) -> None:
    """Write `value` to `path` atomically. Pass `scratch=False` for a file that must survive a crash."""
    with atomic_path(path, scratch=scratch) as temp_path, xopen(temp_path, "wb", compresslevel=1, threads=0) as file:
        file.write(msgspec.msgpack.encode(value, enc_hook=_encode_array))


def load_value(path: Path, value_type: type[Value]) -> Value:
    """Return the `value_type` instance stored at `path`."""
    with open_bytes(path) as file:
        try:
            return msgspec.msgpack.decode(file.read(), type=value_type, dec_hook=_decode_array)
        except msgspec.DecodeError:
            raise PropMeError(f"{path} is corrupt; delete its directory and rerun the command") from None


def _encode_array(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, array.ravel().data


def _decode_array(value_type: type, parts: list[Any]) -> np.ndarray:
    dtype, shape, data = parts
    return np.frombuffer(data, dtype).reshape(shape).copy()  # Numba would recompile for a read-only array.
