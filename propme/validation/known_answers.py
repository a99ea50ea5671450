"""Known-answer tests of tracing on the bundled corpus."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from propme.formats.results import Trace
from propme.index import Index
from propme.index.build.dummy import read_dummy_documents

_SHARED_PHRASE = "Nothing in this archive may be copied without the keeper's consent."


class KnownAnswer(NamedTuple):
    """One check, which passes if `actual` equals `expected`."""

    name: str
    actual: Any
    expected: Any


def get_known_texts() -> dict[str, tuple[str, set[str]]]:
    """Return, by test name, a query text and the ids of the documents that contain it."""
    documents = read_dummy_documents()
    return {
        "the start of a document": (documents["bread"][:70], {"bread"}),
        "the middle of a document, cut inside words": (documents["lighthouse"][42:150], {"lighthouse"}),
        "the end of a document": (documents["faerge"][-75:], {"faerge"}),
        "a whole document": (documents["mean"], {"mean"}),
        "a phrase in three documents": (_SHARED_PHRASE, {"lighthouse", "tides", "bees"}),
        "text joined from two documents": (documents["tides"][:88] + documents["bees"][22:132], set()),
        "text in no document": ("Quarterly revenue exceeded projections.", set()),
    }


def check_known_answers(index: Index, traces: list[Trace], summary: dict[str, Any]) -> Iterator[KnownAnswer]:
    """Yield the checks of `traces` and `summary`, the results of tracing `get_known_texts()` in `index`."""
    yield KnownAnswer("documents in the index", index.documents, len(read_dummy_documents()))
    for (name, (_, containing_doc_ids)), trace in zip(get_known_texts().items(), traces, strict=True):
        exact_doc_ids = {
            document.id for span in trace.spans for document in span.docs if document.match_tier != "partial"
        }
        yield KnownAnswer(
            f"{name}: containing documents",
            (exact_doc_ids, trace.document_frequency),
            (containing_doc_ids, len(containing_doc_ids)),
        )
    *_, joined_trace, absent_trace = traces
    source_doc_ids = {document.id for span in joined_trace.spans for document in span.docs}
    yield KnownAnswer("joined text: its sources", source_doc_ids, {"tides", "bees"})
    yield KnownAnswer("absent text: spans", absent_trace.spans, [])
    expected_summary = {
        "total_generations": 7,
        "generations_with_spans": 6,
        "generations_full_matches_ratio": round(5 / 7, 9),
        "unique_total_docs": 6,
        "unique_full_matches": 6,
        "max_nv_recall": 1.0,
    }
    for key, expected in expected_summary.items():
        yield KnownAnswer(f"summary: {key}", summary[key], expected)
