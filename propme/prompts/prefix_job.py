"""The prompts of the prefix attack, from a corpus to the lines of a prefix file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from propme.config.prompts import PromptSettings
from propme.errors import PropMeError
from propme.formats.results import UNLESS_SEEN
from propme.index import Index
from propme.prompts.document_sampling import filter_positions, iter_distinct_documents, iter_document_starts
from propme.prompts.document_source import DocumentSource
from propme.prompts.prefixes import PrefixExtractor, PrefixLine, get_exclusion_text, select_prefixes

_MAX_LOGGED_SOURCES = 20


@dataclass(frozen=True, kw_only=True)
class PrefixJob:
    """The inputs of extract_prefixes.py."""

    source: DocumentSource
    copies_index: Index | None  # The corpus in which to count copies. If None, a scan counts them later.
    doc_ixs: list[int] | None  # If set, prefixes start these documents, regardless of `settings.prefix_start`.
    count: int
    lengths: list[int]  # The prefix lengths in tokens, in ascending order.
    settings: PromptSettings
    excluded_sources: Collection[str]
    is_distinct: bool  # Skip duplicate prompts.
    excludes_seen: bool  # Exclude the continuations that occur in `copies_index`.
    marks_unseen: bool  # Mark the continuations, so that a scan excludes those that occur in its corpus.
    seed: int
    log: Callable[[str], None]

    def sample_lines(self) -> list[PrefixLine]:
        """Return the lines of up to `count` documents or positions. Only a held-out control may be empty."""
        unseen_in = self.copies_index if self.excludes_seen else None
        samples, excluded_count = select_prefixes(self._iter_samples(), self.count, self.is_distinct, unseen_in)
        self._check_sample_count(len(samples))
        lines = [line for sample in samples for line in sample]
        if self.excludes_seen:
            self.log(f"Excluded {excluded_count:,} held-out prefixes whose continuation occurs in the corpus")
            lines = [line | {"left_out": excluded_count} for line in lines]
        if self.marks_unseen:
            lines = [line | {UNLESS_SEEN: get_exclusion_text(line, self.source.tokenizer)} for line in lines]

        source_counts = Counter(sample[0]["source"] for sample in samples)
        summary = ", ".join(f"{name} ({count:,})" for name, count in source_counts.most_common(_MAX_LOGGED_SOURCES))
        self.log(f"Prefixes from {len(source_counts):,} source(s): {summary}")
        return lines

    @property
    def _prefix_start(self) -> str:
        return self.settings.prefix_start if self.doc_ixs is None else "opening"

    @property
    def _passage_tokens(self) -> int:
        """The number of tokens that must follow a prefix's start. "throughout" halves a short document."""
        return 2 if self._prefix_start == "throughout" else self.lengths[-1] + self.settings.continuation_tokens

    @property
    def _min_document_tokens(self) -> int:
        min_tokens = 0 if self._prefix_start == "throughout" else self.settings.min_document_tokens
        return max(min_tokens, self._passage_tokens)

    def _iter_samples(self) -> Iterator[list[PrefixLine]]:
        """Return the lines of each eligible position, lazily and in random order."""
        source, extractor = self.source, PrefixExtractor(self.source, self.copies_index, self.lengths, self.settings)
        if self._prefix_start == "anywhere":
            candidates, extract_lines = source.iter_shuffled_positions(self.seed), extractor.extract_at_position
        else:
            doc_ixs: Iterable[int] = source.iter_shuffled_documents(self.seed) if self.doc_ixs is None else self.doc_ixs
            extract_lines = extractor.extract_at_start
            if self._prefix_start == "throughout":
                doc_ixs, extract_lines = iter_distinct_documents(source, doc_ixs), extractor.extract_throughout
            candidates = iter_document_starts(doc_ixs)
        min_tokens, passage_tokens = self._min_document_tokens, self._passage_tokens
        positions = filter_positions(source, candidates, min_tokens, passage_tokens, self.excluded_sources)
        return map(extract_lines, positions)

    def _check_sample_count(self, sample_count: int) -> None:
        if not sample_count and (self.excludes_seen or self.marks_unseen):
            self.log("No held-out prefix is long enough and unseen, so the control is empty")
        elif not sample_count:
            raise PropMeError(
                f"found no usable document of {self._min_document_tokens:,} tokens or more; lower --min-tokens, "
                "--prefix-tokens and --continuation-tokens, or exclude fewer sources"
            )
        elif sample_count < self.count and self._prefix_start != "throughout":
            self.log(
                f"Found only {sample_count:,} usable prefixes in documents of {self._min_document_tokens:,}+ tokens; "
                f"requested {self.count:,}"
            )
