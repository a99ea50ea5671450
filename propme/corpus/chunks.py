"""Split a corpus's files into chunks that can be tokenized in any order.

Numbering the lines of a large file takes a pass over it. The counts are stored, for other jobs and for a resumed build.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from propme.corpus import text_files
from propme.corpus.discovery import CorpusFile
from propme.corpus.text_files import TextFormat
from propme.corpus.token_files import TokenFile, TokenFormat
from propme.readers import columnar
from propme.readers.records import JSON_EXTENSIONS, is_json_lines_file
from propme.readers.streams import MAX_RECORD_BYTES, get_extension
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import write_chunks

# The minimum and maximum: small enough to use all cores, large enough to limit the number of part files.
_CHUNK_BYTES_RANGE = (4 << 20, 256 << 20)


class CorpusChunk(NamedTuple):
    """Either several whole files, or the slice [start, stop) of one file.

    The bounds are byte offsets in a text or JSON Lines file, row group indices in a columnar file, and token positions
    in a token file. `first_record` is 0 until `assign_line_numbers` has numbered a slice's lines.
    """

    files: tuple[CorpusFile, ...]
    size: int
    start: int = 0
    stop: int | None = None
    first_record: int = 1


def plan_chunks(files: Sequence[CorpusFile]) -> list[CorpusChunk]:
    """Partition `files` into chunks in document order, grouping small files and splitting large ones."""
    target_bytes = min(max(sum(file.size for file in files) // 4096, _CHUNK_BYTES_RANGE[0]), _CHUNK_BYTES_RANGE[1])
    chunks: list[CorpusChunk] = []
    pending_files: list[CorpusFile] = []
    pending_bytes = 0
    for file in files:
        is_large = file.size > target_bytes
        if pending_files and (is_large or pending_bytes > target_bytes):
            chunks.append(CorpusChunk(tuple(pending_files), pending_bytes))
            pending_files, pending_bytes = [], 0
        if is_large:
            chunks += _split_file(file, target_bytes)
        else:
            pending_files.append(file)
            pending_bytes += file.size
    return [*chunks, CorpusChunk(tuple(pending_files), pending_bytes)] if pending_files else chunks


def assign_chunk_names(chunks: Iterable[CorpusChunk]) -> dict[str, CorpusChunk]:
    """Return `chunks` keyed by names that depend on their files' identities, but not on their directories."""
    chunks_by_name = {}
    digest_counts: Counter[str] = Counter()
    for chunk in chunks:
        digest = compute_fingerprint([file.identity for file in chunk.files], chunk.start, chunk.stop)
        # Files in two directories may have the same name, size and modification time.
        chunks_by_name[f"{digest}-{digest_counts[digest]}"] = chunk
        digest_counts[digest] += 1
    return chunks_by_name


def _split_file(file: CorpusFile, target_bytes: int) -> Iterator[CorpusChunk]:
    extension, file_format = get_extension(file.path), file.file_format
    if extension != file.path.suffix.lower():  # A compressed stream can be read only from its start.
        yield CorpusChunk((file,), file.size)
    elif isinstance(file_format, TokenFormat):
        token_file = TokenFile(file.path, file_format)
        for start, stop in itertools.pairwise([0, *token_file.iter_split_positions(target_bytes), len(token_file.ids)]):
            yield CorpusChunk((file,), (stop - start) * token_file.ids.itemsize, start, stop)
    elif isinstance(file_format, TextFormat):
        yield from _build_slice_chunks(file, text_files.iter_split_offsets(file.path, file_format, target_bytes))
    elif extension in columnar.EXTENSIONS:
        row_counts = columnar.read_row_group_sizes(file.path)
        groups_per_chunk = max(len(row_counts) * target_bytes // file.size, 1)
        for start in range(0, len(row_counts), groups_per_chunk):
            stop = min(start + groups_per_chunk, len(row_counts))
            yield CorpusChunk(
                (file,), file.size * (stop - start) // len(row_counts), start, stop, 1 + sum(row_counts[:start])
            )
    elif extension in JSON_EXTENSIONS and is_json_lines_file(file.path):
        yield from _build_slice_chunks(file, _iter_line_split_offsets(file, target_bytes))
    else:
        yield CorpusChunk((file,), file.size)


def _iter_line_split_offsets(file: CorpusFile, min_distance_bytes: int) -> Iterator[int]:
    """Yield the byte offsets of line starts, at least `min_distance_bytes` apart."""
    with file.path.open("rb") as stream:
        while stream.seek(stream.tell() + min_distance_bytes) < file.size:
            stream.readline(MAX_RECORD_BYTES + 1)
            yield stream.tell()


def _build_slice_chunks(file: CorpusFile, split_offsets: Iterable[int]) -> list[CorpusChunk]:
    inner_offsets = [offset for offset in split_offsets if offset < file.size]
    if not inner_offsets:
        return [CorpusChunk((file,), file.size)]
    byte_ranges = itertools.pairwise([0, *inner_offsets, file.size])
    return [CorpusChunk((file,), stop - start, start, stop, first_record=0) for start, stop in byte_ranges]


def count_lines(chunk: CorpusChunk) -> int:
    """Return the number of newlines in `chunk`, which is a byte range of one file."""
    with chunk.files[0].path.open("rb") as file:
        file.seek(chunk.start)
        return sum(
            file.read(min(1 << 20, chunk.size - bytes_read)).count(b"\n")
            for bytes_read in range(0, chunk.size, 1 << 20)
        )


class LineCountTask(NamedTuple):
    """A chunk whose lines must be counted, and the file that stores the count."""

    chunk: CorpusChunk
    path: Path

    @property
    def is_done(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0  # A power failure may leave an empty file.


def plan_line_count_tasks(chunks: dict[str, CorpusChunk], work_directory: Path) -> dict[str, LineCountTask]:
    """Return a task for each chunk whose first line number is unknown, keyed by chunk name."""
    return {
        name: LineCountTask(chunk, work_directory / f"lines-{name}")
        for name, chunk in chunks.items()
        if not chunk.first_record
    }


def write_line_count(task: LineCountTask) -> None:
    """Count the lines of `task.chunk` and write the count to `task.path`, unless it is already there."""
    if not task.is_done:
        write_chunks(task.path, [b"%d" % count_lines(task.chunk)], scratch=True)


def assign_line_numbers(
    chunks: dict[str, CorpusChunk], finished_tasks: dict[str, LineCountTask]
) -> dict[str, CorpusChunk]:
    """Return `chunks` with `first_record` set from the line counts of `finished_tasks`."""
    numbered_chunks = dict(chunks)
    line_number = 1
    for name, task in finished_tasks.items():
        if task.chunk.start == 0:
            line_number = 1
        numbered_chunks[name] = task.chunk._replace(first_record=line_number)
        line_number += int(task.path.read_bytes())
    return numbered_chunks
