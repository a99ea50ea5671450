"""Write `keys.N`, a shard's optional sparse index, which eliminates most page reads of a search."""

import itertools
import os
from pathlib import Path

import numpy as np

from propme.index.shard import KEY_BYTES, KEY_STRIDE, SPARSE_INDEX_HEADER, Shard
from propme.runtime.fs import write_chunks
from propme.runtime.jit import kernel
from propme.runtime.parallel import map_in_threads

_RANKS_PER_BLOCK = KEY_STRIDE << 14


def write_sparse_index(shard: Shard, path: Path, thread_count: int) -> None:
    """Write the sparse index of `shard` to `path`."""
    shard = Shard(shard.directory, shard.suffix, random_access=False)

    def build_block(start: int) -> bytes:
        pointers = shard.get_pointers(slice(start, start + _RANKS_PER_BLOCK, KEY_STRIDE))
        return extract_keys(shard.text, pointers).tobytes()

    blocks = map_in_threads(build_block, range(0, shard.token_count, _RANKS_PER_BLOCK), thread_count)
    write_chunks(path, itertools.chain([SPARSE_INDEX_HEADER], blocks))


def ensure_sparse_index(shard: Shard, thread_count: int) -> Path:
    """Write the sparse index of `shard` if it is missing, and return its path.

    The file goes in the shard's directory or, if that is read-only, in the user's cache directory.
    """
    index_path, cache_path = shard.sparse_index_candidates
    path = index_path if os.access(shard.directory, os.W_OK) and shard.directory.stat().st_mode & 0o222 else cache_path
    if not path.exists():
        write_sparse_index(shard, path, thread_count)
    return path


@kernel
def extract_keys(text: np.ndarray, pointers: np.ndarray) -> np.ndarray:
    """Return uint8[n, KEY_BYTES]: the first bytes of each suffix, zero-padded past the end of `text`.

    text: uint8[size] content of the token file.
    pointers: int64[n] byte offsets of the suffixes.
    """
    keys = np.zeros((len(pointers), KEY_BYTES), np.uint8)
    for row, pointer in enumerate(pointers):
        for column, byte in enumerate(text[pointer : pointer + KEY_BYTES]):
            keys[row, column] = byte
    return keys
