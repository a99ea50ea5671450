"""Build step 2: concatenate tokenized chunks into shards, and write each shard's suffix array."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from propme.index.build.planning import BuildBudget, ChunkSlice
from propme.index.build.sparse_index import extract_keys
from propme.index.build.tokenize import FILE_PAIRS, create_directory_atomically, read_offsets
from propme.index.layout import get_pointer_width
from propme.index.shard import KEY_STRIDE, SPARSE_INDEX_HEADER, Shard
from propme.index.sort.blockwise import add_counts
from propme.index.sort.pointers import pack_integers
from propme.index.sort.suffix_sort import sort_suffixes
from propme.index.token_counts import format_counts
from propme.runtime.fs import start_writeback, write_json, write_text
from propme.runtime.parallel import get_usable_cpu_count

FILE_INFO_NAME = "notes.json"  # The sizes and checksums of a shard's files, for the manifest.
_READ_BLOCK_BYTES = 1 << 20
_WRITEBACK_BYTES = 16 << 20


class ShardTask(NamedTuple):
    """The arguments for building one shard in `directory`. Its file names end with `suffix`."""

    slices: list[ChunkSlice]
    directory: Path
    suffix: str
    vocabulary_size: int
    thread_count: int | None
    budget: BuildBudget


def write_shard(task: ShardTask) -> None:
    """Write all files of the shard that `task` describes, unless `task.directory` exists."""
    if task.directory.exists():
        return
    with create_directory_atomically(task.directory) as temp_directory:
        checksums = {}
        for pair in FILE_PAIRS:
            content_path, offsets_path = (temp_directory / (file_stem + task.suffix) for file_stem in pair)
            checksums[content_path.name] = _concatenate_slices(task.slices, content_path, offsets_path)
        text_path, token_width = temp_directory / f"tokenized{task.suffix}", task.budget.token_width
        spare_memory = task.budget.get_spare_memory(text_path.stat().st_size // token_width)
        suffix_array_path, sparse_index_path = text_path.with_stem("table"), text_path.with_stem("keys")
        thread_count = task.thread_count or get_usable_cpu_count()
        write_suffix_array(text_path, suffix_array_path, sparse_index_path, token_width, thread_count, spare_memory)
        counts = _count_tokens(text_path, token_width, task.vocabulary_size)
        write_text(text_path.with_stem("unigram"), format_counts(Shard(temp_directory, task.suffix), counts))
        sizes = {path.name: path.stat().st_size for path in sorted(temp_directory.iterdir())}
        write_json(temp_directory / FILE_INFO_NAME, {"sizes": sizes, "checksums": checksums})


def _concatenate_slices(slices: Sequence[ChunkSlice], content_path: Path, offsets_path: Path) -> int:
    """Concatenate one content file and its offsets from `slices`, and return the content's CRC-32."""
    checksum = 0
    with content_path.open("wb") as content, offsets_path.open("wb") as offsets_file:
        for directory, start, stop in slices:
            offsets = read_offsets(directory, offsets_path.stem)[start : stop + 1]
            offsets_file.write((offsets[:-1] - offsets[0] + content.tell()).data)
            with (directory / content_path.stem).open("rb") as source:
                source.seek(offsets[0])
                for position in range(offsets[0], offsets[-1], _READ_BLOCK_BYTES):
                    block = source.read(min(_READ_BLOCK_BYTES, offsets[-1] - position))
                    content.write(block)
                    checksum = zlib.crc32(block, checksum)
        start_writeback(content, 0)
    return checksum


def write_suffix_array(
    text_path: Path,
    suffix_array_path: Path,
    sparse_index_path: Path,
    token_width: int,
    thread_count: int,
    spare_memory: int = 0,
) -> None:
    """Write the suffix array of the token file `text_path`, and its sparse index in the same pass."""
    pointer_size, rank, writeback_offset = get_pointer_width(text_path.stat().st_size), 0, 0
    with (
        suffix_array_path.open("wb") as suffix_array_file,
        sparse_index_path.open("wb") as sparse_index_file,
        closing(sort_suffixes(text_path, token_width, thread_count, spare_memory)) as buckets,
    ):
        sparse_index_file.write(SPARSE_INDEX_HEADER)
        for pointers, text in buckets:
            suffix_array_file.write(pack_integers(pointers, pointer_size).data)
            if suffix_array_file.tell() - writeback_offset >= _WRITEBACK_BYTES:
                start_writeback(suffix_array_file, writeback_offset)
                writeback_offset = suffix_array_file.tell()
            sparse_index_file.write(extract_keys(text, pointers[-rank % KEY_STRIDE :: KEY_STRIDE].copy()).tobytes())
            rank += len(pointers)


def _count_tokens(text_path: Path, token_width: int, vocabulary_size: int) -> np.ndarray:
    counts = np.zeros(vocabulary_size, np.int64)
    with text_path.open("rb") as text:
        while block := text.read(_READ_BLOCK_BYTES):
            add_counts(np.frombuffer(block, f"<u{token_width}"), counts)
    return counts
