"""Count a leak's copies: the documents that are as close to it as its best source is."""

from collections.abc import Iterable

import numpy as np

from propme.text.words import split_words
from propme.tracing.leaks.alignment import find_approximate_matches
from propme.tracing.leaks.matches import Match, TermFrequencies, count_overlap
from propme.tracing.leaks.sources import MAX_COPIES

MIN_COPY_COVERAGE = 0.8


def count_copies(
    leak: Match, matches: Iterable[Match], word_hashes: np.ndarray, term_frequencies: TermFrequencies
) -> int:
    """Return the number of documents among `matches`, up to `MAX_COPIES`, that match `leak` with no more edits.

    Among many copies of a licence, one shares the next word of the generation by chance and becomes the best source. So
    a copy may lack words at the ends of `leak`, if they are common and it has `MIN_COPY_COVERAGE` of all.
    """
    doc_ixs = {leak.doc_ix}
    for match in matches:
        if match.doc_ix in doc_ixs or count_overlap(leak, match) < MIN_COPY_COVERAGE * (leak.end - leak.start):
            continue
        start, end = max(leak.start, match.start), min(leak.end, match.end)
        missing_words = [*word_hashes[leak.start : start].tolist(), *word_hashes[end : leak.end].tolist()]
        if _has_at_most_edits(match, word_hashes[start:end], leak.edits) and (
            not missing_words or term_frequencies.are_common(missing_words)
        ):
            doc_ixs.add(match.doc_ix)
            if len(doc_ixs) == MAX_COPIES:
                break
    return len(doc_ixs)


def _has_at_most_edits(match: Match, word_hashes: np.ndarray, max_edits: int) -> bool:
    """Return whether the source of `match` contains `word_hashes`, a part of the match, within `max_edits` edits."""
    if match.edits <= max_edits:
        return True
    if len(word_hashes) == match.end - match.start:
        return False
    return len(find_approximate_matches(split_words(match.source.text).hashes, word_hashes, max_edits)) > 0


def is_count_exact(leak: Match, exhausted_ranges: Iterable[tuple[int, int]]) -> bool:
    """Return whether every copy of `leak` contains one of `exhausted_ranges`, whose hits were all examined.

    By the pigeonhole principle it does if more disjoint word ranges lie in `leak` than it has edits. With many edits,
    it is enough that they cover half of its words.
    """
    range_count, word_count, position = 0, 0, leak.start
    for start, end in sorted(exhausted_ranges, key=lambda word_range: word_range[1]):
        if position <= start < end <= leak.end:
            range_count, word_count, position = range_count + 1, word_count + end - start, end
    return range_count > leak.edits or 2 * word_count >= leak.end - leak.start
