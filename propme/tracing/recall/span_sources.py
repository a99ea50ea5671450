"""Select the spans of a batch of generations, and retrieve and score the documents of each span."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propme.config.tracing import TraceSettings
from propme.formats.results import Document
from propme.index.search.engine import LEFT_TOKENS, RIGHT_TOKENS
from propme.index.search.query import Query, QueryBatch
from propme.index.search.substring import SubstringMatches
from propme.runtime.offsets import split_rows
from propme.tracing.lookup import Lookup, RandomSeeds
from propme.tracing.recall.documents import DocumentScorer
from propme.tracing.spans import CharOffsets, select_spans

Hit = tuple[int, ...]  # (SHARD, RANK, LEFT_TOKENS, RIGHT_TOKENS)


class SpanSources(NamedTuple):
    """A span's corpus occurrence count and sampled documents."""

    occurrences: int
    documents: list[Document]


SourcesBySpan = dict[tuple[int, int], SpanSources]


def compute_window_context(token_count: int) -> tuple[int, int]:
    """Return the number of window tokens before a hit and from the hit on. Their sum is 5 * `token_count`."""
    return 5 * token_count // 2, -(-5 * token_count // 2)


class SpanRetriever:
    """A retriever of the spans of the generations with `queries` and `offsets`. `for_json` is `DocumentScorer`'s."""

    def __init__(
        self,
        lookup: Lookup,
        settings: TraceSettings,
        queries: Sequence[Query],
        offsets: Sequence[CharOffsets],
        for_json: bool,
    ) -> None:
        self._lookup, self._settings, self._queries, self._offsets = lookup, settings, queries, offsets
        self._scorer = DocumentScorer(lookup, settings, [item.text for item in offsets], queries, for_json)
        self._contexts = [compute_window_context(len(query.ids)) for query in queries]
        self.word_counts: list[int] = self._scorer.word_counts.tolist()

    def retrieve_spans(
        self, copies: Sequence[SubstringMatches], full_text_hits: Sequence[list[Hit]]
    ) -> list[SourcesBySpan]:
        """Return each generation's spans, given its `copies`, and hits in the documents that have all of its words."""
        finds_whole_texts = self._settings.finds_whole_texts
        full_matches = {index: item for index, item in enumerate(copies) if item.documents and finds_whole_texts}
        sources = self._retrieve_partial_matches([index for index in range(len(copies)) if index not in full_matches])
        if finds_whole_texts:
            self._add_normalized_matches(sources, full_text_hits)
        sources |= self._retrieve_full_matches(full_matches)
        return [sources[index] for index in range(len(copies))]

    def _retrieve_partial_matches(self, indices: list[int]) -> dict[int, SourcesBySpan]:
        """Return the rarest maximal matches of the generations with `indices`, with a random sample of documents."""
        if not indices:
            return {}
        lookup, settings, offsets = self._lookup, self._settings, [self._offsets[index] for index in indices]
        queries = QueryBatch.from_queries([self._queries[index] for index in indices])
        spans = select_spans(offsets, queries, lookup.log_probabilities, not settings.finds_whole_texts)
        span_text_indices, local_spans = queries.locate_ngrams(spans)
        seeds = RandomSeeds([f"{settings.seed}:{item.text}" for item in offsets], span_text_indices)
        sample = lookup.sample_random(queries.ids, spans, settings.docs_per_span, seeds)
        text_indices = np.array(indices)[span_text_indices[sample.ngram_indices]]
        sample.hits[:, [LEFT_TOKENS, RIGHT_TOKENS]] = np.array(self._contexts)[text_indices]
        documents = split_rows(self._scorer.score_hits(sample.hits, text_indices), sample.ngram_indices, len(spans))
        sources = map(SpanSources, sample.counts.tolist(), documents)
        items = list(zip(map(tuple, local_spans.tolist()), sources, strict=True))
        return dict(zip(indices, map(dict, split_rows(items, span_text_indices, len(indices))), strict=True))

    def _add_normalized_matches(self, sources: dict[int, SourcesBySpan], full_text_hits: Sequence[list[Hit]]) -> None:
        """Add a span over the whole text to each of `sources` if a document contains it after `normalize_layout`.

        The documents tested are those of the spans and those at `full_text_hits`.
        """
        hits: dict[int, list[Hit]] = {
            index: [(shard, rank, *self._contexts[index]) for shard, rank, *_ in full_text_hits[index]]
            for index, sources_by_span in sources.items()
            if (0, len(self._queries[index].ids)) not in sources_by_span
        }
        for index, aligned_documents in self._score_hits(hits).items():
            documents = [document for span in sources[index].values() for document in span.documents]
            containing_documents: dict[int, Document] = {}
            for document in documents + aligned_documents:
                if document.match_tier == "exact_full_normalized":
                    containing_documents.setdefault(document.doc_ix, document)
            if selected_documents := list(containing_documents.values())[: self._settings.docs_per_span]:
                sources[index][0, len(self._queries[index].ids)] = SpanSources(0, selected_documents)

    def _retrieve_full_matches(self, full_matches: dict[int, SubstringMatches]) -> dict[int, SourcesBySpan]:
        """Return the single span of each full match. Its subspans would only score the same documents again."""
        hits = {index: self._get_full_match_hits(index, copies) for index, copies in full_matches.items()}
        sources = {}
        for index, documents in self._score_hits(hits).items():
            ids, occurrences = self._queries[index].ids, full_matches[index].occurrence_count
            if not full_matches[index].exact:  # `find_copies` stopped at its limit, but `count_occurrences` has none.
                occurrences = max(occurrences, self._lookup.count_occurrences(ids))
            sources[index] = {(0, len(ids)): SpanSources(occurrences, documents)}
        return sources

    def _get_full_match_hits(self, index: int, copies: SubstringMatches) -> list[Hit]:
        """Return the hits of `copies`, with windows that are centred on the start of generation `index`."""
        query, (before, after) = self._queries[index], self._contexts[index]
        occurrences = copies.document_occurrences[: self._settings.docs_per_span]
        offsets = query.byte_offsets.searchsorted([query.stripped_start + item.byte_offset for item in occurrences])
        return [
            (occurrence.shard, occurrence.rank, before + offset, after - offset)
            for occurrence, offset in zip(occurrences, offsets.tolist(), strict=True)
        ]

    def _score_hits(self, hits_by_index: dict[int, list[Hit]]) -> dict[int, list[Document]]:
        """Return the scored documents of the hits of each generation. The keys of `hits_by_index` are ascending."""
        text_indices = [index for index, hits in hits_by_index.items() for _ in hits]
        documents_by_index: dict[int, list[Document]] = {index: [] for index in hits_by_index}
        if text_indices:
            all_hits = np.array([hit for hits in hits_by_index.values() for hit in hits], np.int64)
            documents = self._scorer.score_hits(all_hits, np.array(text_indices))
            for index, document in zip(text_indices, documents, strict=True):
                documents_by_index[index].append(document)
        return documents_by_index
