"""Map and validate the files of one shard."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from propme.errors import PropMeError
from propme.formats.index_paths import REQUIRED_FILES
from propme.index.layout import build_corruption_error
from propme.index.memory_map import map_file
from propme.readers.streams import parse_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import get_cache_directory

# The sparse index stores a key, the first 16 bytes, of every 64th suffix. It takes 0.25 bytes per token and narrows a
# search to about one page of the suffix array.
KEY_STRIDE, KEY_BYTES = 64, 16
SPARSE_INDEX_HEADER = b"PropMe keys 1".ljust(KEY_BYTES)
_SAMPLE_SIZE = 16  # Ranks and documents validated on opening, at 2 or 3 page reads each.


def _sample_strided(count: int) -> list[int]:
    return sorted({(count - 1) * step // (_SAMPLE_SIZE - 1) for step in range(_SAMPLE_SIZE)})


def _parse_legacy_metadata(data: bytes) -> dict[str, Any] | None:
    """Parse the `id,path,linenum` line that early infini-gram builders wrote instead of JSON, or return None."""
    match = re.fullmatch(r"(.*),([^,]*),(\d+)\n", data.decode(errors="replace"))
    return {"path": match[2], "linenum": int(match[3]), "metadata": {"id": match[1]}} if match else None


class Shard:
    """The memory-mapped files in `directory` whose names end with `suffix`.

    `text` is the token file as bytes, and `ids` is the same memory as token ids. A pointer is a byte offset into
    `text`, and a rank is an index into `suffix_array`. `offsets` has the pointer to each document's leading separator.
    """

    def __init__(self, directory: Path, suffix: str, random_access: bool = True) -> None:
        self.directory, self.suffix = directory, suffix
        for file_stem in REQUIRED_FILES:
            self.check_file(self.get_path(file_stem).exists(), file_stem, "is missing")
        self.text, self.suffix_array, offsets = (
            map_file(self.get_path(file_stem), random_access) for file_stem in REQUIRED_FILES
        )
        self.check_file(len(offsets) > 0 and len(offsets) % 8 == 0, "offset", "is truncated")
        self.offsets, self.document_count = offsets.view("<i8"), len(offsets) // 8
        if self._has_byte_tokens():
            raise PropMeError(f"{directory} has one-byte tokens, which are unsupported; rebuild it with a tokenizer")
        self.check_file(self.text[:2].tobytes() == b"\xff\xff", "tokenized", "does not contain 2- or 4-byte tokens")
        self._infer_widths()
        self.ids = self.text.view(f"<u{self.token_width}")
        pointers, suffixes = self._read_verified_sample()
        self._check_offsets()
        self.fingerprint = compute_fingerprint(len(self.text), self.document_count, pointers, *suffixes)
        self._map_metadata(random_access)

    def get_path(self, file_stem: str) -> Path:
        return self.directory / f"{file_stem}{self.suffix}"

    def check_file(self, condition: Any, file_stem: str, description: str) -> None:
        """Raise a corruption error for the file `file_stem` unless `condition` is true."""
        if not condition:
            raise build_corruption_error(self.get_path(file_stem), description)

    def _has_byte_tokens(self) -> bool:
        """Return whether the separator is one byte, as in an infini-gram index of raw UTF-8."""
        first_bytes = self.text[:2].tobytes()
        has_one_byte_separator = first_bytes.startswith(b"\xff") and first_bytes != b"\xff\xff"
        return has_one_byte_separator and len(self.suffix_array) % len(self.text) == 0

    def _infer_widths(self) -> None:
        """Infer the token and pointer widths, which no file records.

        The correct widths match the file sizes, and make the last `document_count` suffixes start with a separator.
        """
        sizes_match = False
        for token_width in (2, 4):
            self.token_width, self.token_count = token_width, len(self.text) // token_width
            self.pointer_width, remainder = divmod(len(self.suffix_array), max(self.token_count, 1))
            if len(self.text) % token_width or remainder or not len(self.text) <= 256**self.pointer_width <= 256**8:
                continue
            sizes_match, rank = True, self.token_count - self.document_count  # The rank of the first separator.
            if rank >= 0 and self._is_separator(rank) and not (rank and self._is_separator(rank - 1)):
                return
        if sizes_match:
            description = f"does not match the documents in {self.get_path('offset').name}: one is corrupt"
        else:
            description = f"does not match the size of {self.get_path('tokenized').name}: one is truncated"
        raise build_corruption_error(self.get_path("table"), description)

    def _is_separator(self, rank: int) -> bool:
        return self.read_suffix(rank, self.token_width) == b"\xff" * self.token_width

    def get_pointer(self, rank: int) -> int:
        return int.from_bytes(self.suffix_array[rank * self.pointer_width : (rank + 1) * self.pointer_width], "little")

    def get_pointers(self, ranks: slice | np.ndarray) -> np.ndarray:
        rows = self.suffix_array.reshape(-1, self.pointer_width)[ranks]
        return np.pad(rows, ((0, 0), (0, 8 - self.pointer_width))).view("<i8").ravel()

    def read_suffix(self, rank: int, size: int) -> bytes:
        pointer = self.get_pointer(rank)
        return self.text[pointer : pointer + size].tobytes()

    def locate_pointer(self, pointer: int) -> tuple[int, int]:
        """Return the document that contains `pointer`, and the token offset in it. Its separator has offset -1."""
        document_index = int(self.offsets.searchsorted(pointer, "right")) - 1
        return document_index, (pointer - self.offsets.item(document_index)) // self.token_width - 1

    def _read_verified_sample(self) -> tuple[list[int], list[bytes]]:
        """Return the sorted pointers and the suffixes at a sample of ranks, after checking their order."""
        ranks = _sample_strided(self.token_count)
        pointers, suffixes = set(map(self.get_pointer, ranks)), [self.read_suffix(rank, 64) for rank in ranks]
        are_aligned = all(pointer < len(self.text) and pointer % self.token_width == 0 for pointer in pointers)
        is_sorted = len(pointers) == len(ranks) and suffixes == sorted(suffixes)
        self.check_file(are_aligned and is_sorted, "table", "is not sorted")
        return sorted(pointers), suffixes

    def _check_offsets(self) -> None:
        starts = self.offsets[_sample_strided(self.document_count)].tolist()
        is_valid = starts[0] == 0 and all(self.text[start : start + 2].tobytes() == b"\xff\xff" for start in starts)
        self.check_file(is_valid and starts == sorted(set(starts)), "offset", "does not point at document separators")

    def _map_metadata(self, random_access: bool) -> None:
        self.has_metadata = self.get_path("metadata").exists() or self.get_path("metaoff").exists()
        if not self.has_metadata:
            return
        for file_stem in ("metadata", "metaoff"):
            self.check_file(self.get_path(file_stem).exists(), file_stem, "is missing")
        lines, starts = (map_file(self.get_path(file_stem), random_access) for file_stem in ("metadata", "metaoff"))
        self.check_file(len(starts) == 8 * self.document_count, "metaoff", "does not have one entry per document")
        self._metadata_bytes, self._metadata_offsets = lines.data, starts.data.cast("q")
        self.read_metadata(self.document_count - 1)

    def read_metadata(self, document_index: int) -> dict[str, Any]:
        """Return the metadata line (`path`, `linenum`, `metadata`) of `document_index`, or {} if none is stored."""
        if not self.has_metadata:
            return {}
        end = self._metadata_offsets[document_index + 1] if document_index + 1 < self.document_count else None
        data = bytes(self._metadata_bytes[self._metadata_offsets[document_index] : end])
        try:
            line = parse_json(data)
        except ValueError:
            line = _parse_legacy_metadata(data)
        self.check_file(isinstance(line, dict), "metadata", "is truncated or corrupt")
        return line

    def search_metadata(self, text: str) -> Iterator[int]:
        """Lazily yield the documents whose metadata line contains `text`, raw or JSON-escaped."""
        if self.has_metadata:
            for pattern in {text.encode(), json.dumps(text)[1:-1].encode()}:
                for match in re.finditer(re.escape(pattern), self._metadata_bytes):
                    yield bisect_right(self._metadata_offsets, match.start()) - 1

    def get_document_tokens(self, document_index: int) -> np.ndarray:
        end = self.offsets[document_index + 1] // self.token_width if document_index + 1 < self.document_count else None
        return self.ids[self.offsets[document_index] // self.token_width + 1 : end]

    @property
    def sparse_index_candidates(self) -> tuple[Path, Path]:
        """The possible paths of the sparse index: in the index directory, and in the user's cache."""
        return self.get_path("keys"), get_cache_directory() / f"keys-{self.fingerprint}"

    @property
    def sparse_index_path(self) -> Path | None:
        """The first of `sparse_index_candidates` that exists, or None."""
        return next(filter(os.path.exists, self.sparse_index_candidates), None)

    @cached_property
    def sparse_index(self) -> np.ndarray:
        return self.load_sparse_index()

    def load_sparse_index(self) -> np.ndarray:
        """Return the keys as uint8[key_count, KEY_BYTES], with 0 rows if the shard has no sparse index.

        Only a sample is validated here. Each search verifies the bounds that it derives from the keys.
        """
        path = self.sparse_index_path
        if path is None:
            return np.empty((0, KEY_BYTES), np.uint8)
        data = map_file(path)
        key_count = -(-self.token_count // KEY_STRIDE)
        if len(data) == KEY_BYTES * (1 + key_count) and data[:KEY_BYTES].tobytes() == SPARSE_INDEX_HEADER:
            keys = data[KEY_BYTES:].reshape(-1, KEY_BYTES)
            rows = [rank // KEY_STRIDE for rank in _sample_strided(self.token_count)]
            if all(keys[row].tobytes().startswith(self.read_suffix(row * KEY_STRIDE, KEY_BYTES)) for row in rows):
                return keys
        raise build_corruption_error(path, f"is inconsistent with {self.get_path('table')}")
