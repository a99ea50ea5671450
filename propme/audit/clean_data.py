"""--clean-output: a copy of the training data without some of its records, in the data's own format."""

import codecs
import csv
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xopen import xopen

from propme.corpus.chunks import CorpusChunk
from propme.corpus.discovery import CorpusFile
from propme.corpus.documents import encode_documents, read_documents
from propme.corpus.file_types import RECORD_FILE_TYPES, FileType, get_file_type
from propme.corpus.schemas import RecordFormat
from propme.errors import PropMeError
from propme.index import Index
from propme.readers import columnar, streams
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.records import SPREADSHEET_EXTENSIONS, is_json_lines_file, read_records
from propme.runtime.fs import StagedOutputs, check_outputs

_PARQUET = ".parquet"
_ARRAY_PUNCTUATION = re.compile(r"[\ufeff \t\r\n]*[\[,]?[ \t\r\n]*")
_COMPRESSION_FORMATS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst"}

Positions = Collection[int]  # The 1-based line, row or item numbers of records in one file.


def plan_clean_paths(files: Sequence[CorpusFile], output: Path, input_paths: Iterable[Path]) -> list[Path]:
    """Return the path of the copy of each of `files`. `output` is a directory, or for a single file that path.

    Raise PropMeError if a copy cannot be written, or would be at or inside one of `input_paths`.
    """
    for file in files:
        _check_is_writable(file)
    first_path = files[0].path
    if len(files) == 1 and not output.is_dir() and (output.suffix or not first_path.suffix):
        if streams.get_extension(output) != streams.get_extension(first_path) or (
            streams.get_extension(output) == _PARQUET and output.suffix.lower() != _PARQUET
        ):
            raise PropMeError(f"--clean-output {output} gets the format of {first_path}; give it the same extension")
        paths = [output]
    elif output.is_file() or (not output.is_dir() and get_file_type(output) in RECORD_FILE_TYPES):
        raise PropMeError(f"--clean-output {output} names a file, but the data has {len(files)}; name a directory")
    else:
        paths = [output / file.name for file in files]
    if len(set(paths)) < len(paths):
        raise PropMeError("--clean-output cannot copy two data files of one name; pass a directory that has both")

    check_outputs(paths, [file.path for file in files])
    for input_path in input_paths:
        if any(path.resolve().is_relative_to(input_path.resolve()) for path in paths):
            raise PropMeError(f"--clean-output {output} would write into the input {input_path}; choose another path")
    return paths


def _check_is_writable(file: CorpusFile) -> None:
    is_arrow = streams.get_extension(file.path) in set(columnar.EXTENSIONS) - {_PARQUET}
    has_records = get_file_type(file.path) in (*RECORD_FILE_TYPES, FileType.UNKNOWN) and not file.is_plain_text
    if is_arrow or not has_records:
        raise PropMeError(
            f"--clean-output writes JSON Lines, JSON, CSV, TSV and Parquet, and {file.path} is none of them; "
            "convert it, or omit the flag and remove the records that records.csv lists"
        )


def stage_clean_data(
    files: Sequence[CorpusFile], paths: Sequence[Path], index: Index, doc_ixs: Collection[int], outputs: StagedOutputs
) -> None:
    """Stage each of `files`, from which `index` was built, at its item of `paths`, without the documents `doc_ixs`."""
    for file, path, positions in zip(files, paths, _locate_documents(files, index, doc_ixs), strict=True):
        temp_path = outputs.stage(path)
        if streams.get_extension(file.path) == _PARQUET:
            _filter_parquet(file.path, positions, temp_path)
        else:
            with xopen(temp_path, "wb", threads=0, format=_COMPRESSION_FORMATS.get(path.suffix.lower())) as stream:
                stream.writelines(_select_filter(file.path)(file, positions))
        shutil.copymode(file.path, temp_path)  # The copy is as private as the data.


def _locate_documents(files: Sequence[CorpusFile], index: Index, doc_ixs: Collection[int]) -> list[Positions]:
    """Return the positions of `doc_ixs` in each of `files`. Raise PropMeError if the files do not match `index`."""
    error = PropMeError("the data files are not those of the index, so --clean-output cannot find the failing records")
    positions: list[set[int]] = [set() for _ in files]
    doc_ix = 0
    for file, file_positions in zip(files, positions, strict=True):
        for document in read_documents(CorpusChunk((file,), file.size), ReadDiagnostics(skip_bad_records=True)):
            if doc_ix in doc_ixs:
                (ids,) = encode_documents([document], index.tokenizer)
                if not np.array_equal(ids, index.get_document_tokens(doc_ix)):
                    raise error
                file_positions.add(document.metadata_line["linenum"] + 1)
            doc_ix += 1
    if doc_ix != index.documents:
        raise error
    return [*positions]


def _select_filter(path: Path) -> Callable[[CorpusFile, Positions], Iterator[bytes]]:
    if streams.get_extension(path) in SPREADSHEET_EXTENSIONS:
        return _filter_spreadsheet
    return _filter_json_lines if is_json_lines_file(path) else _filter_json_array


def _filter_json_lines(file: CorpusFile, positions: Positions) -> Iterator[bytes]:
    with streams.open_bytes(file.path) as lines:
        yield from (line for line_number, line in enumerate(lines, start=1) if line_number not in positions)


def _filter_json_array(file: CorpusFile, positions: Positions) -> Iterator[bytes]:
    """Yield the array's text without the items at `positions`. A file with any other value is a single record."""
    text = streams.read_bytes(file.path).decode()
    offset = _skip_punctuation(text, 0)
    if "[" not in text[:offset]:
        yield b"[]\n" if positions else text.encode()
        return
    yield text[:offset].encode()
    decoder, previous_end, position, is_first = json.JSONDecoder(), offset, 1, True
    while text[offset] != "]":
        end = decoder.raw_decode(text, offset)[1]
        if position not in positions:
            yield text[offset if is_first else previous_end : end].encode()
            is_first = False
        previous_end, offset, position = end, _skip_punctuation(text, end), position + 1
    yield text[previous_end:].encode()


def _skip_punctuation(text: str, offset: int) -> int:
    """Return the offset after the whitespace and the one bracket or comma that may start at `offset`."""
    match = _ARRAY_PUNCTUATION.match(text, offset)
    assert match
    return match.end()


def _filter_spreadsheet(file: CorpusFile, positions: Positions) -> Iterator[bytes]:
    assert isinstance(file.file_format, RecordFormat)
    lines = streams.read_lines(file.path)
    removed_indices: set[int] = set()
    for record in read_records(file.path, ReadDiagnostics(skip_bad_records=True), file.file_format.header_columns):
        if record.position in positions:
            start = record.position - 1
            removed_indices.update(range(start, start + _count_row_lines(record, lines)))
    with streams.open_bytes(file.path) as stream:
        if stream.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            yield codecs.BOM_UTF8
    yield from (line.encode() for line_index, line in enumerate(lines) if line_index not in removed_indices)


def _count_row_lines(record: Record, lines: list[str]) -> int:
    """Return the number of `lines` that `record` spans. A quoted cell may contain line breaks."""
    for delimiter in ",;\t":
        remaining_lines = (lines[line_index] for line_index in range(record.position - 1, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True)
        if {*map(str.strip, next(reader))} >= {*map(str.strip, record.fields.values())}:
            return reader.line_num
    return 1  # The file has no quoting.


def _filter_parquet(source: Path, positions: Positions, target: Path) -> None:
    """Write `source` to `target` without the rows at `positions`, with the same schema, codec and row groups."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(source) as file:
        codec = file.metadata.row_group(0).column(0).compression if file.num_row_groups else "SNAPPY"
        with pyarrow.parquet.ParquetWriter(
            target, file.schema_arrow, compression="NONE" if codec == "UNCOMPRESSED" else codec
        ) as writer:
            first_position = 1
            for table in map(file.read_row_group, range(file.num_row_groups)):
                is_kept = [first_position + row_index not in positions for row_index in range(table.num_rows)]
                if any(is_kept):
                    writer.write_table(table.filter(is_kept))
                first_position += table.num_rows
