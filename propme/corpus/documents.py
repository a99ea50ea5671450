"""Read and tokenize the documents of a corpus chunk."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from propme.corpus.chunks import CorpusChunk
from propme.corpus.discovery import CorpusFile
from propme.corpus.labels import LABEL_FIELDS
from propme.corpus.schemas import NoTextError, RecordFormat, get_label, read_document
from propme.corpus.text_files import TextFormat, read_segments
from propme.corpus.token_files import TokenFile, TokenFormat
from propme.corpus.turns import TurnSpan
from propme.readers import columnar
from propme.readers.diagnostics import ReadDiagnostics, Record
from propme.readers.fields import normalize_column_name
from propme.readers.records import SPREADSHEET_EXTENSIONS, read_json_lines, read_records
from propme.readers.streams import get_extension, repair_surrogates
from propme.text.tokenizer import Tokenizer

_BATCH_SIZE = 2 << 20  # In characters or in tokens.
_METADATA_SIZE = 200  # Added to the size of each document, which also bounds batches of empty documents.


class CorpusDocument(NamedTuple):
    """The content and metadata of one document."""

    content: str | np.ndarray  # The text, or the token ids if the source is a token file.
    metadata_line: dict[str, Any]  # Described in docs/formats.md.


def batch_documents(indexed_documents: Iterable[tuple[int, CorpusDocument]]) -> Iterator[dict[int, CorpusDocument]]:
    """Group `(doc_index, document)` pairs into batches of about `_BATCH_SIZE`, keyed by document index."""
    batch: dict[int, CorpusDocument] = {}
    batch_size = 0
    for doc_index, document in indexed_documents:
        batch[doc_index] = document
        batch_size += len(document.content) + _METADATA_SIZE
        if batch_size >= _BATCH_SIZE:
            yield batch
            batch, batch_size = {}, 0
    if batch:
        yield batch


def encode_documents(documents: Collection[CorpusDocument], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Return the token ids of each of `documents`. Those from a token file are returned unchanged.

    A tokenizer may normalize a text, for example by composing accents. The turn spans are then updated in place to
    offsets in the decoded text, since an index stores only token ids.
    """
    encoded_texts = iter(tokenizer.encode_batch([content for content, _ in documents if isinstance(content, str)]))
    all_ids = [next(encoded_texts) if isinstance(content, str) else content for content, _ in documents]
    for (content, metadata_line), ids in zip(documents, all_ids, strict=True):
        if "turns" in metadata_line and isinstance(content, str) and tokenizer.decode(ids) != content:
            for key in metadata_line.keys() & ("turns", "parts"):
                metadata_line[key] = [
                    TurnSpan(role, *(_compute_decoded_length(content[:offset], tokenizer) for offset in offsets))
                    for role, *offsets in metadata_line[key]
                ]
    return all_ids


def _compute_decoded_length(text: str, tokenizer: Tokenizer) -> int:
    return len(tokenizer.decode(tokenizer.encode_batch([text])[0]))


def read_documents(chunk: CorpusChunk, diagnostics: ReadDiagnostics) -> Iterator[CorpusDocument]:
    """Yield the documents of `chunk` in order, and report bad records to `diagnostics`."""
    for file in chunk.files:
        file_name = repair_surrogates(file.name, diagnostics)
        if isinstance(file.file_format, TokenFormat):
            yield from _read_token_documents(chunk, TokenFile(file.path, file.file_format), file_name)
        elif isinstance(file.file_format, TextFormat):
            for segment in read_segments(
                file.path, file.file_format, diagnostics, chunk.start, chunk.stop, chunk.first_record
            ):
                doc_id = file_name if segment.offset is None else f"{file_name}#{segment.offset}"
                metadata_line = {"path": file_name, "linenum": segment.line_number - 1, "metadata": {"id": doc_id}}
                yield CorpusDocument(segment.text, metadata_line)
        else:
            records = _read_chunk_records(chunk, file, file.file_format, diagnostics)
            yield from _read_record_documents(records, file.file_format, file_name, diagnostics)


def _read_token_documents(chunk: CorpusChunk, token_file: TokenFile, file_name: str) -> Iterator[CorpusDocument]:
    for position, ids in token_file.iter_documents(chunk.start, chunk.stop or len(token_file.ids)):
        yield CorpusDocument(ids, {"path": file_name, "linenum": position, "metadata": {}})


def _read_chunk_records(
    chunk: CorpusChunk, file: CorpusFile, record_format: RecordFormat, diagnostics: ReadDiagnostics
) -> Iterator[Record]:
    if chunk.stop is None:
        records = read_records(file.path, diagnostics, record_format.header_columns)
        return map(_normalize_label_keys, records) if get_extension(file.path) in SPREADSHEET_EXTENSIONS else records
    if get_extension(file.path) in columnar.EXTENSIONS:
        return columnar.read_rows(file.path, range(chunk.start, chunk.stop), chunk.first_record)
    return read_json_lines(file.path, diagnostics, chunk.start, chunk.stop, chunk.first_record)


def _normalize_label_keys(record: Record) -> Record:
    """Return `record` with column headers such as "ID" and "Source" renamed to `id` and `source`."""
    fields = {
        normalize_column_name(key) if normalize_column_name(key) in LABEL_FIELDS else key: cell
        for key, cell in record.fields.items()
    }
    return record._replace(fields=fields)


def _read_record_documents(
    records: Iterator[Record], record_format: RecordFormat, file_name: str, diagnostics: ReadDiagnostics
) -> Iterator[CorpusDocument]:
    id_fields, source_fields = record_format.named_fields.id, record_format.named_fields.source
    for record in records:
        try:
            document, metadata = read_document(record, record_format)
        except NoTextError as error:
            diagnostics.report_bad_record(str(error))
            continue
        except RecursionError:
            diagnostics.report_bad_record(f"{record.location}: the record is nested too deeply")
            continue
        metadata_line = {"path": file_name, "linenum": record.position - 1, "metadata": metadata}
        if not isinstance(document, str):
            if document.turns:
                metadata_line["turns"], metadata_line["structure"] = document.turns, document.structure
            if document.parts:
                metadata_line["parts"] = document.parts
            document = document.text
        if id_fields:
            metadata_line["named_id"] = get_label(record, id_fields)
        if source_fields:
            metadata_line["named_source"] = get_label(record, source_fields)
        yield CorpusDocument(document, metadata_line)
