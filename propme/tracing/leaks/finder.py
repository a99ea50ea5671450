"""Select a generation's leaks among its matches, reporting each span once. docs/leaks.md describes the steps."""

from functools import cached_property

import numpy as np

from propme.config.tracing import TraceSettings
from propme.formats.results import Generation, Leak
from propme.metrics.thresholds import MAX_RARE_COPIES, MIN_PASSAGE_TOKENS
from propme.sensitive.known_values import ValueTable
from propme.tracing.leaks.copies import count_copies, is_count_exact
from propme.tracing.leaks.generation_text import EncodedSpelling, GenerationText
from propme.tracing.leaks.known_values import KnownValueFinder
from propme.tracing.leaks.matches import TermFrequencies, count_overlap, is_eligible
from propme.tracing.leaks.passages import Alignment, TextAlignments, compute_edit_rate
from propme.tracing.leaks.secrets import SecretFinder
from propme.tracing.leaks.sources import MAX_COPIES, WindowReader, find_string_spans
from propme.tracing.leaks.whole_records import RecordFinder, RecordMatch
from propme.tracing.longest_copy import LongestCopy
from propme.tracing.lookup import Lookup
from propme.tracing.rounding import round_half_up

_MIN_UNCOVERED_WORDS = 6  # If leaks cover all but fewer words, another spelling can find no further leak.
_BOUNDARY_WORDS = 2  # A full-text copy may differ in its first and last word, which the document may extend.

_Match = Alignment | RecordMatch


class LeakFinder:
    """The state that the leak searches of all generations share."""

    def __init__(self, lookup: Lookup, settings: TraceSettings, value_table: ValueTable | None = None) -> None:
        self.lookup, self.settings = lookup, settings
        self.record_finder = RecordFinder(lookup, settings.max_edit_share)
        self.secret_finder = SecretFinder(lookup, settings.create_detector())
        self.value_finder = KnownValueFinder(lookup, value_table, settings.create_detector()) if value_table else None


class LeakSearch:
    """The matches of one generation. `search_batch` adds them, and `build_leaks` reports the result."""

    def __init__(self, finder: LeakFinder, generation_text: GenerationText) -> None:
        self._finder, self._lookup, self.generation_text = finder, finder.lookup, generation_text
        self._term_frequencies = TermFrequencies(finder.lookup, generation_text)
        self._window_reader = WindowReader(finder.lookup)
        self._alignments: list[Alignment] = []
        self._record_matches = list(finder.record_finder.iter_completions(generation_text))
        self._record_doc_ixs: set[int] = set()  # The documents whose records have been compared.
        self._full_text_hits: dict[int, tuple[int, ...]] = {}  # Keyed by doc_ix.
        self.full_text_words = max(len(generation_text.word_hashes) - _BOUNDARY_WORDS, 1)
        self.exhausted_ngrams: list[tuple[EncodedSpelling, np.ndarray]] = []  # Every hit of these was examined.
        self.selected: list[_Match] = []
        self.has_crlf = False  # Whether it has an alignment, and either side has CRLF, which may split a long copy.

    @property
    def full_text_hits(self) -> list[tuple[int, ...]]:
        """One hit per document that contains all the generation's words, and so may be a normalized match."""
        return list(self._full_text_hits.values())

    @property
    def needs_other_spellings(self) -> bool:
        covered_words = sum(match.end - match.start for match in self.selected)
        return not self.selected or len(self.generation_text.word_hashes) - covered_words >= _MIN_UNCOVERED_WORDS

    def build_leaks(self, generation: Generation, longest_copy: LongestCopy) -> list[Leak]:
        """Return the records, passages and secrets that `generation` leaks, in text order."""
        leaks = [leak for match in self.selected if (leak := self._build_leak(match))]
        leaks += self._find_exact_passage(longest_copy, leaks)
        secrets, value_finder = self._finder.secret_finder.find_leaks(generation), self._finder.value_finder
        leaks += value_finder.add_leaks(generation, secrets) if value_finder else secrets
        return sorted(leaks, key=lambda leak: (leak.char_start, -leak.char_end))

    def add_alignments(self, alignments: TextAlignments, hits: list[tuple[int, ...]]) -> None:
        """Add `alignments`, which are not empty. `hits` has the hit of each candidate."""
        self.has_crlf |= alignments.has_crlf or "\r\n" in self.generation_text.text
        for *fields, candidate in alignments.rows:
            self._alignments.append(alignment := Alignment._make([*fields, hits[candidate], self._window_reader]))
            if alignment.edits <= _BOUNDARY_WORDS and alignment.end - alignment.start >= self.full_text_words:
                self._full_text_hits.setdefault(alignment.doc_ix, alignment.hit)

    def add_record_matches(self, doc_ixs: list[int]) -> None:
        """Add the occurrences of the records in the documents `doc_ixs`."""
        if new_doc_ixs := set(doc_ixs) - self._record_doc_ixs:
            self._record_doc_ixs |= new_doc_ixs
            self._record_matches += self._finder.record_finder.iter_matches(self.generation_text, sorted(new_doc_ixs))

    def select_matches(self) -> None:
        """Set `selected` to the best matches that are leaks, skipping any that better ones cover by more than half."""
        passages = [alignment for alignment in self._alignments if alignment.tokens >= MIN_PASSAGE_TOKENS]
        matches: list[_Match] = [*self._record_matches, *passages]
        selected: list[_Match] = []
        for match in sorted(matches, key=_get_rank):
            covered_words = sum(count_overlap(match, other) for other in selected)
            if 2 * covered_words <= match.end - match.start and self._is_leak(match):
                selected.append(match)
        self.selected = selected

    def _is_leak(self, match: _Match) -> bool:
        if isinstance(match, RecordMatch) and match.edits and not self._retains_rare_word(match):
            return False
        is_record = isinstance(match, RecordMatch)
        return is_eligible(self._lookup, self.generation_text, match.start, match.end, match.doc_ids, is_record)

    def _retains_rare_word(self, match: RecordMatch) -> bool:
        """Return whether an edited record is more than a template that is filled with other values."""
        retained_words = set(self.generation_text.word_hashes[match.start : match.end].tolist()) & match.vocabulary
        if self._term_frequencies.has_rare_word(retained_words, match.doc_ids):
            return True
        # A name that is recased or starts a line has no corpus count, so count it in the similar documents instead.
        return any(
            self._finder.record_finder.count_documents(word_hash, self._record_doc_ixs | {match.doc_ix})
            <= MAX_RARE_COPIES
            for word_hash in self._term_frequencies.find_absent_words(retained_words)
        )

    def _build_leak(self, match: _Match) -> Leak | None:
        generation_text, settings = self.generation_text, self._finder.settings
        if isinstance(match, RecordMatch):
            char_start, char_end, source = match.char_start, match.char_end, match.source
        else:
            char_start, char_end, source = match.include_punctuation(generation_text)
        edit_rate = compute_edit_rate(generation_text.text[char_start:char_end], source.text)
        if edit_rate > settings.max_edit_share + 1e-9:  # Out of context, a span's first digits can be a list number.
            return None
        matches: list[_Match] = [*self._record_matches, *self._alignments]
        copy_count = count_copies(match, matches, generation_text.word_hashes, self._term_frequencies)
        is_exact = is_count_exact(match, self._exhausted_word_ranges)
        return Leak(
            kind="record" if isinstance(match, RecordMatch) else "passage",
            char_start=char_start,
            char_end=char_end,
            edit_share=round_half_up(edit_rate, settings.metric_decimals),
            **source.to_leak_fields(self._lookup, copy_count, is_exact),
        )

    @cached_property
    def _exhausted_word_ranges(self) -> list[tuple[int, int]]:
        """The whole words of each n-gram whose hits were all examined."""
        word_ranges: list[tuple[int, int]] = []
        for spelling, ngrams in self.exhausted_ngrams:
            starts = spelling.word_starts.searchsorted(spelling.offsets.floor[ngrams[:, 0]])
            ends = spelling.word_ends.searchsorted(spelling.offsets.ceil[ngrams[:, 1]], "right")
            word_ranges += zip(starts.tolist(), ends.tolist(), strict=True)
        return word_ranges

    def _find_exact_passage(self, longest_copy: LongestCopy, leaks: list[Leak]) -> list[Leak]:
        """Return `longest_copy` as a passage if it is eligible and overlaps none of `leaks`.

        Alignment misses a copy that reaches `MIN_PASSAGE_TOKENS` only with punctuation or partial words at its ends.
        """
        generation_text = self.generation_text
        start = generation_text.text.find(longest_copy.text) if longest_copy.tokens >= MIN_PASSAGE_TOKENS else -1
        end = start + len(longest_copy.text)
        if start < 0 or any(leak.char_start < end and start < leak.char_end for leak in leaks):
            return []
        word_range = generation_text.get_word_range(start, end)
        if not is_eligible(self._lookup, generation_text, *word_range, longest_copy.ids, is_record=False):
            return []
        sources, is_exact = find_string_spans(self._lookup, longest_copy.text, MAX_COPIES)
        if not sources:
            return []
        fields = sources[0].to_leak_fields(self._lookup, len(sources), is_exact)
        fields["tokens"] = longest_copy.tokens
        return [Leak(kind="passage", char_start=start, char_end=end, edit_share=0.0, **fields)]


def _get_rank(match: _Match) -> tuple[int, ...]:
    """Return a sort key: verbatim records first, then by words less edits, with a record before an equal passage."""
    is_passage, score = isinstance(match, Alignment), match.end - match.start - match.edits
    return is_passage or match.edits > 0, -score, match.edits, is_passage, match.start, match.doc_ix
