"""Sampling of documents and token positions from an index."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from propme.corpus.labels import get_source_aliases
from propme.errors import PropMeError
from propme.index import Index, Position
from propme.prompts.document_source import DocumentSource
from propme.prompts.reader import build_prompt_line
from propme.prompts.stored_conversations import get_first_user_message, read_conversation
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.texts import read_texts
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

MAX_CONSECUTIVE_REJECTIONS = 200_000  # Without a limit, a filter that rejects everything reads the whole index.
_LEADING_TOKENS = 16
_SOURCE_SAMPLE_SIZE = 1000  # Checked first, so that a common source needs no full metadata search.


def iter_document_starts(doc_ixs: Iterable[int]) -> Iterator[Position]:
    """Yield the position of the first token of each of `doc_ixs`."""
    return (Position(doc_ix, 0) for doc_ix in doc_ixs)


def iter_distinct_documents(index: DocumentSource, doc_ixs: Iterable[int]) -> Iterator[int]:
    """Yield `doc_ixs` without the duplicates of earlier documents."""
    digests = set()
    for doc_ix in doc_ixs:
        if (digest := index.compute_document_digest(doc_ix)) not in digests:
            digests.add(digest)
            yield doc_ix


def sample_document_start_prompts(index: Index, count: int, seed: int) -> list[dict[str, Any]]:
    """Return up to `count` distinct prompts: a conversation's first user message, or a document's first words."""
    lines: dict[str, dict[str, Any]] = {}
    for doc_ix in itertools.islice(index.iter_shuffled_documents(seed), MAX_CONSECUTIVE_REJECTIONS):
        document = index.document(doc_ix, _LEADING_TOKENS)
        words = re.findall(r"\s*\S+", index.tokenizer.decode(document.ids))
        # The last word may be truncated.
        text = get_first_user_message(read_conversation(index, doc_ix)) or "".join(words[:-1] or words)
        if text.strip():
            lines.setdefault(text, build_prompt_line(text, document.source, doc_ix=doc_ix, held_out=True))
        if len(lines) == count:
            break
    return [*lines.values()]


def filter_positions(
    index: DocumentSource,
    candidates: Iterable[Position],
    min_tokens: int,
    min_remaining_tokens: int = 0,
    exclude_sources: Collection[str] = (),
) -> Iterator[Position]:
    """Yield the `candidates` that pass the length and source filters.

    The document needs at least `min_tokens` tokens, of which `min_remaining_tokens` follow the position. A conversation
    is used whole, so it is exempt from both limits.
    """
    rejection_count = 0
    for position in candidates:
        is_long_enough = index.get_document_length(position.doc_ix) >= max(
            min_tokens, position.offset + min_remaining_tokens
        )
        is_eligible = is_long_enough or (index.has_turns and bool(index.turns(position.doc_ix)))
        if is_eligible and _get_source_names(index, position.doc_ix).isdisjoint(exclude_sources):
            rejection_count = 0
            yield position
        elif (rejection_count := rejection_count + 1) == MAX_CONSECUTIVE_REJECTIONS:
            return


def check_sources(index: Index, names: Collection[str]) -> None:
    """Raise if no document has one of the source `names`, since a typo would silently exclude nothing."""
    sample = list(itertools.islice(index.iter_shuffled_documents(0), _SOURCE_SAMPLE_SIZE)) if names else []
    for name in names:
        candidates = itertools.chain(sample, _search_metadata(index, name))
        if not any(name in _get_source_names(index, doc_ix) for doc_ix in candidates):
            common_sources = Counter(index.describe_document(doc_ix)[2] for doc_ix in sample).most_common(10)
            source_list = ", ".join(repr(source) for source, _ in common_sources)
            raise PropMeError(
                f"no document has the source {name!r} to exclude; the index has sources such as {source_list}"
            )


def _search_metadata(index: Index, text: str) -> Iterator[int]:
    first_doc_ix = 0
    for shard in index.shards:
        yield from (first_doc_ix + doc_index for doc_index in shard.search_metadata(text))
        first_doc_ix += shard.document_count


def _get_source_names(index: DocumentSource, doc_ix: int) -> set[str]:
    _, _, source = index.describe_document(doc_ix)
    return get_source_aliases(source)


def build_sample_line(index: Index, doc_ix: int, max_tokens: int | None) -> dict[str, Any]:
    """Return the line of a samples file for `doc_ix`, with the field names of infini-gram's documents."""
    document = index.document(doc_ix, max_tokens=max_tokens)
    return {
        "format_version": FORMAT_VERSION,
        "doc_ix": doc_ix,
        "doc_len": document.length,
        "disp_len": len(document.ids),
        "needle_offset": 0,
        "text": index.tokenizer.decode(document.ids),
        "metadata": document.metadata,
    }


def read_samples(path: Path, index: Index) -> Iterator[int]:
    """Yield each doc_ix in the samples file at `path`, after checking its text against `index`.

    A doc_ix is only valid in the index that it was sampled from.
    """
    diagnostics = ReadDiagnostics()
    for text, record in read_texts(path, "text", diagnostics):
        check_format_version(record.fields, path)
        doc_ix = record.fields.get("doc_ix")
        if not isinstance(doc_ix, int):
            raise PropMeError(f"{record.location}: 'doc_ix' is not an integer; create the file with sample_docs.py")
        is_in_range = 0 <= doc_ix < index.documents
        leading_text = index.tokenizer.decode(index.document(doc_ix, max_tokens=32).ids).strip() if is_in_range else ""
        if not is_in_range or not leading_text.startswith(text.strip().rstrip("\ufffd")[: len(leading_text)]):
            raise PropMeError(
                f"{record.location}: text differs from document {doc_ix} of the index; rerun sample_docs.py"
            )
        yield doc_ix
