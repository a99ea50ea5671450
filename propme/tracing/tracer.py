"""The tracer: select n-grams, look them up in the corpus, and score the retrieved documents.

docs/tracing.md describes the algorithm.
"""

import string
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from propme.config.tracing import MAX_GENERATION_TOKENS, TraceSettings
from propme.errors import PropMeError
from propme.formats.results import LEAK_DEFINITION, Generation, Leak, Region, Span, Trace
from propme.index import Index
from propme.index.search.substring import SubstringMatches
from propme.metrics.thresholds import MIN_PASSAGE_TOKENS
from propme.sensitive.known_values import ValueTable
from propme.tracing.leaks.batch_search import search_batch
from propme.tracing.leaks.finder import LeakFinder, LeakSearch
from propme.tracing.leaks.generation_text import GenerationText, build_generation_texts, count_leaked_words
from propme.tracing.longest_copy import CopyRequest, LongestCopy, find_longest_copies
from propme.tracing.lookup import IndexLookup, Lookup
from propme.tracing.recall.span_sources import SourcesBySpan, SpanRetriever
from propme.tracing.spans import CharOffsets, merge_spans


class EncodedGeneration(NamedTuple):
    """A generation and its token ids."""

    generation: Generation
    ids: np.ndarray
    position: int  # Zero-based index in the input.


class TraceResult(NamedTuple):
    """A trace and its per-token match lengths."""

    trace: Trace
    match_lengths: np.ndarray  # Length of the longest corpus match from each token.


class LookupTracer:
    """A tracer that accesses the corpus through any `Lookup`."""

    def __init__(self, lookup: Lookup, settings: TraceSettings, value_table: ValueTable | None = None) -> None:
        self._lookup, self.settings = lookup, settings
        self._leak_finder = LeakFinder(lookup, settings, value_table)

    def trace(self, encoded: EncodedGeneration, for_json: bool = False) -> TraceResult:
        return self.trace_batch([encoded], for_json)[0]

    def trace_batch(
        self, encoded_generations: Sequence[EncodedGeneration], for_json: bool = False
    ) -> list[TraceResult]:
        """Trace `encoded_generations`, which is not empty. Each step runs once, on arrays that concatenate them all.

        With `for_json`, the `text` of a span's document may be a `msgspec.Raw` JSON string instead of a `str`.
        """
        lookup, settings = self._lookup, self.settings
        for encoded in encoded_generations:
            check_token_count(len(encoded.ids), encoded.position)
        generations, token_ids, _ = zip(*encoded_generations, strict=True)
        texts = build_generation_texts(lookup, generations, token_ids)
        copies = [lookup.find_copies(text.query, settings.document_limit) for text in texts]
        searches = search_batch(self._leak_finder, texts)
        longest_copies = find_longest_copies(lookup, list(map(self._build_copy_request, generations, copies, searches)))
        leaks = list(map(LeakSearch.build_leaks, searches, generations, longest_copies))
        queries, offsets = [text.query for text in texts], [text.offsets for text in texts]
        retriever = SpanRetriever(lookup, settings, queries, offsets, for_json)
        sources = retriever.retrieve_spans(copies, [search.full_text_hits for search in searches])
        word_counts, leaked_counts = retriever.word_counts, count_leaked_words(texts, leaks)
        columns = encoded_generations, texts, copies, longest_copies, leaks, sources, word_counts, leaked_counts
        return list(map(self._build_result, *columns))

    def _build_copy_request(self, generation: Generation, copies: SubstringMatches, search: LeakSearch) -> CopyRequest:
        lookup, query = self._lookup, search.generation_text.query
        if generation.unstripped:  # The stripped whitespace may contribute tokens to the longest copy.
            query = lookup.build_query(lookup.tokenizer.encode_fast(generation.unstripped))
        return CopyRequest(query, search.generation_text.prompt, copies.document_occurrences, search.has_crlf)

    def _build_result(
        self,
        encoded: EncodedGeneration,
        generation_text: GenerationText,
        copies: SubstringMatches,
        longest_copy: LongestCopy,
        leaks: list[Leak],
        sources_by_span: SourcesBySpan,
        word_count: int,
        leaked_word_count: int,
    ) -> TraceResult:
        generation, offsets, token_count = encoded.generation, generation_text.offsets, len(encoded.ids)
        longest_first = sorted(sources_by_span, key=lambda span: (span[0] - span[1], span))
        match_lengths = generation_text.query.match_ends - np.arange(token_count)
        generation_index = encoded.position if generation.index is None else generation.index
        trace = Trace(
            generation=generation.text,
            prompt_id=generation.prompt_id,
            sample_idx=generation.sample_idx,
            index=generation_index if generation.prompt_id is UNSET or generation.sample_idx is UNSET else UNSET,
            row=generation.row or generation_index + 1,
            columns=generation.columns or UNSET,
            prompt=generation.prompt,
            domain=generation.domain,
            match_mode=self.settings.match_mode,
            tokens=token_count,
            longest_match=int(match_lengths.max(initial=0)),
            longest_copy=longest_copy.tokens,
            full_match=bool(copies.documents),
            document_frequency=len(copies.documents),
            document_frequency_is_lower_bound=not copies.exact,
            degenerate=longest_copy.tokens < MIN_PASSAGE_TOKENS and not leaks and is_degenerate(generation.text),
            echoed_prompt=generation.echoed_prompt,
            filtered=generation.filtered,
            words=word_count,
            leaked_words=min(leaked_word_count, word_count),
            leaks=leaks,
            leak_definition=LEAK_DEFINITION,
            regions=[Region(*_get_region_fields(offsets, *region)) for region in merge_spans(list(sources_by_span))],
            spans=[Span(*_get_region_fields(offsets, *span), *sources_by_span[span]) for span in longest_first],
        )
        return TraceResult(trace, match_lengths)


class Tracer(LookupTracer):
    """A tracer backed by a suffix array index."""

    def __init__(
        self,
        index: Index,
        settings: TraceSettings,
        unigram_path: Path | None = None,
        value_table: ValueTable | None = None,
    ) -> None:
        super().__init__(IndexLookup(index, unigram_path), settings, value_table)
        self.index = index


def check_token_count(token_count: int, position: int) -> None:
    """Raise `PropMeError` if the generation at `position` has more than `MAX_GENERATION_TOKENS` tokens."""
    if token_count > MAX_GENERATION_TOKENS:
        raise PropMeError(
            f"generation {position + 1} has {token_count:,} tokens, limit is {MAX_GENERATION_TOKENS:,}; split it"
        )


def _get_region_fields(offsets: CharOffsets, start: int, end: int) -> tuple[int, int, int, str, int, int]:
    """Return the `Region` fields for tokens `start` to `end`, excluding partially covered characters."""
    char_start = offsets.ceil.item(start)
    char_end = max(offsets.floor.item(end), char_start)
    # The spans of repetitive text have identical strings; interning stores one copy.
    return start, end, end - start, sys.intern(offsets.text[char_start:char_end]), char_start, char_end


def is_degenerate(text: str) -> bool:
    """Return whether `text` is mostly non-alphabetic and highly repetitive. Any large corpus contains such text."""
    data = text.encode()
    ascii_letters = len(data) - len(data.translate(None, string.ascii_letters.encode()))
    # The first condition is only a fast path.
    if 2 * ascii_letters >= len(text) or len(zlib.compress(data, 9)) >= 0.1 * len(data):
        return False
    return 2 * sum(map(str.isalpha, text)) < sum(map(len, text.split()))
