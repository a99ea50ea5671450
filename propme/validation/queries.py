"""Sample validation queries with known source documents from an index."""

import itertools
import re
from dataclasses import dataclass

import msgspec
import numpy as np

from propme.config.tracing import MatchMode
from propme.errors import PropMeError
from propme.formats.results import Label
from propme.index import Index
from propme.runtime.format_version import FORMAT_VERSION
from propme.text.tokenizer import Tokenizer

PARTIAL_KINDS = ("partial_start", "partial_middle", "partial_end")
_CLAUSE = re.compile(r"(?: [^\s!.?]+)+(?=\s)")  # Whole words with no sentence terminator or line break between them.


@dataclass(frozen=True)
class QuerySampling:
    """The sampling options of validation_full.py. Each field has the name of its flag."""

    num_samples: int
    query_token_len: int
    partial_query_tokens: int
    min_query_tokens: int
    no_full: bool
    no_partials: bool
    partial_match_mode: MatchMode
    max_attempts_multiplier: int
    seed: int


class ValidationQuery(msgspec.Struct):
    """A query text extracted from document `doc_ix`. `kind` is "full" or one of `PARTIAL_KINDS`."""

    kind: str
    doc_ix: int
    doc_id: Label
    match_mode: MatchMode
    text: str
    format_version: int = FORMAT_VERSION


def sample_queries(index: Index, sampling: QuerySampling) -> list[ValidationQuery]:
    """Return the queries of `sampling.num_samples` random documents of `index`."""
    if sampling.no_full and sampling.no_partials:
        raise PropMeError("--no-full and --no-partials exclude all queries; omit one of them")
    max_attempts = sampling.num_samples * sampling.max_attempts_multiplier
    doc_ixs = itertools.islice(index.iter_shuffled_documents(sampling.seed), max_attempts)
    candidates = (_build_queries(index, doc_ix, sampling) for doc_ix in doc_ixs)
    query_sets = list(itertools.islice(filter(None, candidates), sampling.num_samples))
    if len(query_sets) < sampling.num_samples:
        raise PropMeError(
            f"only {len(query_sets)} of the {min(max_attempts, index.documents)} sampled documents yield queries, and "
            f"{sampling.num_samples} are needed; lower -n or --min-query-tokens, or raise --max-attempts-multiplier"
        )
    return [query for queries in query_sets for query in queries]


def _build_queries(index: Index, doc_ix: int, sampling: QuerySampling) -> list[ValidationQuery]:
    """Return one query of each enabled kind from document `doc_ix`, or [] if any kind is unavailable."""
    document, decode = index.document(doc_ix), index.tokenizer.decode
    if document.length < sampling.min_query_tokens:
        return []
    texts: dict[str, tuple[MatchMode, str]] = {}
    if not sampling.no_full:
        texts["full"] = "mixed", decode(document.ids[: sampling.query_token_len])
    size = min(sampling.partial_query_tokens, document.length)
    for section_index, kind in enumerate(() if sampling.no_partials else PARTIAL_KINDS):
        if sampling.partial_match_mode == "mixed":
            start = (document.length - size) * section_index // 2
            texts[kind] = "mixed", decode(document.ids[start : start + size])
        else:
            section_ids = np.array_split(document.ids, 3)[section_index]
            texts[kind] = "text", _find_clause(index.tokenizer, section_ids, sampling)
    if any(not text.strip() for _, text in texts.values()):
        return []
    return [ValidationQuery(kind, doc_ix, document.id, mode, text) for kind, (mode, text) in texts.items()]


def _find_clause(tokenizer: Tokenizer, ids: np.ndarray, sampling: QuerySampling) -> str:
    """Return the first clause of `ids` that encodes identically in isolation, as `text` mode requires, or ""."""
    for match in _CLAUSE.finditer(tokenizer.decode(ids)):
        text = match[0][tokenizer.adds_prefix_space :]
        if len(encoded := tokenizer.encode(text)) > sampling.partial_query_tokens:
            text = tokenizer.decode(encoded[: sampling.partial_query_tokens]).rpartition(" ")[0]
            encoded = tokenizer.encode(text)
        if len(encoded) >= sampling.min_query_tokens and encoded.tobytes() in ids.tobytes():
            return text
    return ""
