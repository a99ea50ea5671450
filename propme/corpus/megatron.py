"""The `.idx` file that describes a `.bin` token file of Megatron-LM or GPT-NeoX.

Three arrays follow the header: each sequence's length in tokens, each sequence's offset in bytes, and the index of each
document's first sequence. The last array has one more entry, which ends the last document.
"""

import struct
from bisect import bisect_left
from pathlib import Path

import numpy as np

from propme.errors import PropMeError
from propme.readers.streams import check_not_lfs_pointer

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # The other codes are floating-point types.


def get_idx_path(bin_path: Path) -> Path:
    """Return the path of the `.idx` file that describes `bin_path`."""
    return bin_path.with_suffix(".idx")


class MegatronIndex:
    """A memory-mapped `.idx` file, validated against the size of its `.bin` file."""

    def __init__(self, bin_path: Path) -> None:
        path = get_idx_path(bin_path)
        check_not_lfs_pointer(path)
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, dtype_code, sequence_count, document_count = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, _VERSION) or dtype_code not in _DTYPES:
            raise PropMeError(f"{path} is not a Megatron index of token ids; write it with --dataset-impl mmap")
        if path.stat().st_size < _HEADER.size + 12 * sequence_count + 8 * document_count:
            raise PropMeError(f"{path} is truncated; download or copy it again")

        data = np.memmap(path, mode="r")
        lengths = np.frombuffer(data, "<i4", sequence_count, _HEADER.size)
        self._offsets = np.frombuffer(data, "<i8", sequence_count, _HEADER.size + 4 * sequence_count)
        self._first_sequences = np.frombuffer(data, "<i8", document_count, _HEADER.size + 12 * sequence_count)
        self.dtype = np.dtype(_DTYPES[dtype_code])
        self.has_document_index = document_count > 1
        expected_size = int(self._offsets[-1]) + int(lengths[-1]) * self.dtype.itemsize if sequence_count else 0
        if (actual_size := bin_path.stat().st_size) != expected_size:
            raise PropMeError(
                f"{bin_path} has {actual_size:,} bytes, but {path.name} specifies {expected_size:,}; copy both again"
            )

    def find_document_starts(self, start: int, stop: int) -> np.ndarray:
        """Return the token positions in [start, stop) at which a document begins."""
        # The arrays are unaligned, so np.searchsorted would copy them.
        sequence_range = [bisect_left(self._offsets, position * self.dtype.itemsize) for position in (start, stop)]
        first_document, end_document = (bisect_left(self._first_sequences, sequence) for sequence in sequence_range)
        return self._offsets[self._first_sequences[first_document:end_document]] // self.dtype.itemsize
