"""Validate retrieval: each query must trace to its source document, with no false matches."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from propme.config.tracing import MatchMode, TraceSettings
from propme.formats.marker import write_marked_json, write_marked_jsonl
from propme.formats.results import Generation, Label, Trace
from propme.index import Index
from propme.index.search.infini_gram_engine import is_infini_gram_installed, open_infini_gram
from propme.runtime.format_version import FORMAT_VERSION
from propme.runtime.fs import atomic_outputs, write_text
from propme.runtime.terminal import create_progress_bar, to_single_line
from propme.tracing.tracer import EncodedGeneration, Tracer
from propme.validation.queries import ValidationQuery

_CROSS_CHECKED_MATCHES = 4  # Start positions checked with infini-gram, per query and per shuffled query.


class RetrievalResult(msgspec.Struct):
    """The outcome of one validation query."""

    kind: str
    doc_ix: int
    doc_id: Label
    source_doc_retrieved: bool
    exact_text_match: bool  # Whether any retrieved window contains the query.
    passed: bool
    false_matches: list[str]
    format_version: int = FORMAT_VERSION


class RetrievalReport(NamedTuple):
    """The validation queries, with one trace and one result each."""

    queries: list[ValidationQuery]
    traces: list[Trace]
    results: list[RetrievalResult]
    is_cross_checked: bool  # Whether infini-gram checked the matches.

    @property
    def failure_lines(self) -> list[str]:
        return list(map(to_single_line, _format_failures(self.results)))

    def write_outputs(self, paths: dict[str, Path], config: dict[str, Any]) -> dict[str, Any]:
        """Write the five outputs to `paths`, which is keyed by flag name, and return the summary."""
        summary = _summarize_results(self.results)
        summary |= {"confirmed_by_infini_gram": self.is_cross_checked, "config": config, "outputs": paths}
        with atomic_outputs() as outputs:
            write_marked_jsonl(outputs.stage(paths["sample_output"]), self.queries)
            write_marked_jsonl(outputs.stage(paths["trace_output"]), self.traces)
            write_marked_jsonl(outputs.stage(paths["per_query_output"]), self.results)
            write_text(outputs.stage(paths["failed_log_output"]), "".join(f"{line}\n" for line in self.failure_lines))
            write_marked_json(outputs.stage(paths["summary_output"]), summary)
        return summary


class RetrievalValidator:
    """Traces validation queries, and cross-checks their matches with infini-gram if it is installed."""

    def __init__(self, index: Index, docs_per_span: int, seed: int, unigram_path: Path | None) -> None:
        self._index, self._docs_per_span, self._rng = index, docs_per_span, random.Random(seed)
        self._tracers = {
            mode: Tracer(index, TraceSettings(mode, docs_per_span, seed), unigram_path) for mode in get_args(MatchMode)
        }
        self._infini_gram = open_infini_gram(index.shards) if is_infini_gram_installed() else None

    def validate_queries(self, queries: list[ValidationQuery]) -> RetrievalReport:
        """Trace and check each of `queries`."""
        report = RetrievalReport(queries, [], [], self._infini_gram is not None)
        with create_progress_bar("Validating", len(queries), "query") as bar:
            for position, query in enumerate(queries):
                trace, result = self._validate_query(query, position)
                report.traces.append(trace)
                report.results.append(result)
                bar.update()
        return report

    def _validate_query(self, query: ValidationQuery, position: int) -> tuple[Trace, RetrievalResult]:
        """Trace `query` as generation number `position`, and return the trace and its outcome."""
        ids = self._index.tokenizer.encode(query.text)
        trace = self._tracers[query.match_mode].trace(EncodedGeneration(Generation(query.text), ids, position)).trace
        documents = [document for span in trace.spans for document in span.docs]
        containing_doc_ixs = {document.doc_ix for document in documents if query.text.strip() in document.text}
        exceeds_docs_per_span = any(
            span.span_length == trace.tokens and span.count > self._docs_per_span for span in trace.spans
        )
        words = query.text.split()
        shuffled_text = " ".join(self._rng.sample(words, len(words)))
        return trace, RetrievalResult(
            kind=query.kind,
            doc_ix=query.doc_ix,
            doc_id=query.doc_id,
            source_doc_retrieved=any(document.doc_ix == query.doc_ix for document in documents),
            exact_text_match=bool(containing_doc_ixs),
            passed=query.doc_ix in containing_doc_ixs or (exceeds_docs_per_span and bool(containing_doc_ixs)),
            false_matches=[
                *self._iter_false_full_matches(shuffled_text),
                *self._iter_engine_mismatches(query.text),
                *self._iter_engine_mismatches(shuffled_text),
            ],
        )

    def _iter_false_full_matches(self, shuffled_text: str) -> Iterator[str]:
        """Yield a message for each reported full match whose document lacks `shuffled_text`.

        A full match alone is not an error, because shuffled words can form real text, such as "0, 0, 0,".
        """
        for doc_ix in self._index.containing(shuffled_text, limit=3).documents:
            # A full match ignores U+FFFD at the ends of a text.
            if shuffled_text.strip("\ufffd ") not in self._index.tokenizer.decode(self._index.document(doc_ix).ids):
                yield f"its shuffled words are a full match with document {doc_ix}, which does not contain them"

    def _iter_engine_mismatches(self, text: str) -> Iterator[str]:
        if self._infini_gram is None:
            return
        ids = self._index.tokenizer.encode(text)
        ends, query = self._index.find_match_ends(ids).tolist(), ids.tolist()
        for start in self._rng.sample(range(len(ids)), min(_CROSS_CHECKED_MATCHES, len(ids))):
            match, extended_match = query[start : ends[start]], query[start : ends[start] + 1]
            if not self._infini_gram.count(match)["count"]:
                yield f"infini-gram does not find the match {self._index.tokenizer.decode(match)[:80]!r}"
            if extended_match != match and self._infini_gram.count(extended_match)["count"]:
                yield f"infini-gram finds a longer match, {self._index.tokenizer.decode(extended_match)[:80]!r}"


def _format_failures(results: Sequence[RetrievalResult]) -> list[str]:
    """Return one message for each failed query and each false match in `results`."""
    lines = []
    for result in results:
        query = f"the {result.kind} query of document {result.doc_ix} ({result.doc_id})"
        if not result.passed:
            lines.append(f"{query}: it was not traced to its source")
        lines += [f"{query}: {reason}" for reason in result.false_matches]
    return lines


def _summarize_results(results: Sequence[RetrievalResult]) -> dict[str, Any]:
    """Return the retrieval rates of `results`, overall and by query kind, and up to 100 failure messages."""

    def compute_rates(subset: Sequence[RetrievalResult], *names: str) -> dict[str, float]:
        columns = zip(
            *((item.source_doc_retrieved, item.exact_text_match, item.passed) for item in subset), strict=True
        )
        return {name: sum(column) / len(subset) for name, column in zip(names, columns, strict=True)}

    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "queries": len(results)}
    summary |= compute_rates(results, "source_doc_retrieval_rate", "exact_text_match_rate", "pass_rate")
    for kind in dict.fromkeys(result.kind for result in results):
        names = (f"{kind}_{name}_rate" for name in ("doc_retrieval", "exact_text_match", "pass"))
        summary |= compute_rates([result for result in results if result.kind == kind], *names)
    return summary | {
        "partial_query_doc_id_not_retrieved_but_span_exact_match_count": sum(
            item.kind != "full" and item.exact_text_match and not item.source_doc_retrieved for item in results
        ),
        "false_matches": sum(len(result.false_matches) for result in results),
        "failed_examples": _format_failures(results)[:100],
    }
