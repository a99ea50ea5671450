"""Find the matches of a batch of generations. Each corpus lookup and each kernel call serves the whole batch."""

import itertools
from collections.abc import Sequence

import numpy as np

from propme.index.search.query import QueryBatch
from propme.runtime.offsets import split_rows
from propme.tracing.leaks.candidates import CandidateFinder, Candidates
from propme.tracing.leaks.copies import MIN_COPY_COVERAGE
from propme.tracing.leaks.finder import LeakFinder, LeakSearch
from propme.tracing.leaks.generation_text import EncodedSpelling, GenerationText, encode_other_spellings
from propme.tracing.leaks.matches import Match
from propme.tracing.leaks.passages import align_candidates
from propme.tracing.leaks.seeds import select_probes, select_seeds
from propme.tracing.leaks.sources import HITS_PER_PROBE
from propme.tracing.lookup import HITS_PER_SEED

_MIN_ALIGNMENT_WORDS = 8  # A shorter alignment is retained only if it may cover the whole generation.


def search_batch(finder: LeakFinder, texts: Sequence[GenerationText]) -> list[LeakSearch]:
    """Return the completed search of each of `texts`: in its own spelling, and then in its others if necessary."""
    searches = [LeakSearch(finder, text) for text in texts]
    _SpellingRound(finder, searches, texts).run()
    searches_to_continue = [search for search in searches if search.needs_other_spellings]
    other_spellings = encode_other_spellings(finder.lookup, [item.generation_text for item in searches_to_continue])
    for search, spellings in zip(searches_to_continue, other_spellings, strict=True):
        search.generation_text.other_spellings = spellings
    for row in itertools.zip_longest(*other_spellings):
        _SpellingRound(finder, list(itertools.compress(searches_to_continue, row)), list(filter(None, row))).run()
    return searches


class _SpellingRound:
    """A search for one spelling of each generation in `searches`."""

    def __init__(self, finder: LeakFinder, searches: list[LeakSearch], spellings: Sequence[EncodedSpelling]) -> None:
        self._lookup, self._max_edit_rate = finder.lookup, finder.settings.max_edit_share
        self._searches, self._spellings = searches, spellings
        self._queries = QueryBatch.from_queries([spelling.query for spelling in spellings])
        self._candidate_finder = CandidateFinder(self._lookup, self._queries)

    def run(self) -> None:
        seeds, min_words = select_seeds(self._queries, self._lookup), [_MIN_ALIGNMENT_WORDS] * len(self._searches)
        self._select_matches(self._align_hits(seeds, HITS_PER_SEED, min_words))
        # Other copies, often better sources, have different line wrapping and share only short n-grams.
        matches_by_rank = itertools.zip_longest(*(search.selected for search in self._searches))
        self._select_matches({index for matches in matches_by_rank for index in self._probe_matches(matches)})

    def _select_matches(self, text_indices: set[int]) -> None:
        for text_index in text_indices:
            self._searches[text_index].select_matches()

    def _probe_matches(self, matches: Sequence[Match | None]) -> set[int]:
        """Call `_align_hits` for the probes of one match of each text, or of none."""
        token_ranges = [
            spelling.get_token_range(match.start, match.end) if match else (0, 0)
            for spelling, match in zip(self._spellings, matches, strict=True)
        ]
        probes = select_probes(self._queries, np.array(token_ranges), self._lookup.tokenizer)
        min_words = [int(MIN_COPY_COVERAGE * (match.end - match.start)) if match else 0 for match in matches]
        return self._align_hits(probes, HITS_PER_PROBE, min_words)

    def _align_hits(self, ngrams: np.ndarray, max_hits: int, min_words: list[int]) -> set[int]:
        """Align the similar documents among the hits of `ngrams`, and return the indices of the texts with new ones.

        A short alignment is retained if it has its text's `min_words` words.
        """
        sample = self._lookup.sample_similar(self._queries.ids, ngrams, max_hits)
        text_indices, ngrams = self._queries.locate_ngrams(ngrams)
        candidates = self._candidate_finder.find_candidates(ngrams, text_indices, sample)
        # The document limit retains the hits of the rarest n-grams first.
        max_counts = np.where(candidates.is_complete, max_hits, HITS_PER_SEED)[text_indices] if candidates else max_hits
        is_exhausted = sample.counts <= max_counts
        exhausted_ngrams = split_rows(ngrams[is_exhausted], text_indices[is_exhausted], len(self._searches))
        for search, spelling, text_ngrams in zip(self._searches, self._spellings, exhausted_ngrams, strict=True):
            if len(text_ngrams):
                search.exhausted_ngrams.append((spelling, text_ngrams))
        if candidates is None:
            return set()
        self._add_matches(candidates, min_words)
        return set(candidates.text_indices.tolist())

    def _add_matches(self, candidates: Candidates, min_words: list[int]) -> None:
        searches, hits = self._searches, list(map(tuple, candidates.hits.tolist()))
        alignments_by_text = align_candidates(
            [search.generation_text.word_hashes for search in searches],
            self._spellings,
            candidates,
            self._lookup,
            self._max_edit_rate,
            np.minimum(min_words, [search.full_text_words for search in searches]),
        )
        may_be_record = candidates.is_whole_document | self._lookup.has_turns
        record_doc_ixs = candidates.doc_ixs[may_be_record].tolist()
        doc_ixs_by_text = split_rows(record_doc_ixs, candidates.text_indices[may_be_record], len(searches))
        for search, alignments, doc_ixs in zip(searches, alignments_by_text, doc_ixs_by_text, strict=True):
            if alignments.rows:
                search.add_alignments(alignments, hits)
            if doc_ixs:
                search.add_record_matches(doc_ixs)
