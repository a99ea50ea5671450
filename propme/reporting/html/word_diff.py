"""Word-level diff between a near copy and its document, on the words that the leak search compares."""

from rapidfuzz.distance import Levenshtein


def find_changed_words(
    generation: str, document: str, generation_range: slice, doc_range: slice
) -> tuple[list[slice], list[slice]]:
    """Return the character ranges that differ between `generation[generation_range]` and `document[doc_range]`."""
    generation_words, generation_offsets = _split_words_with_offsets(generation, generation_range)
    doc_words, doc_offsets = _split_words_with_offsets(document, doc_range)
    generation_changes: list[slice] = []
    doc_changes: list[slice] = []
    for edit in Levenshtein.opcodes(generation_words, doc_words):
        if edit.tag != "equal":
            _append_range(generation_changes, generation_offsets[edit.src_start : edit.src_end])
            _append_range(doc_changes, doc_offsets[edit.dest_start : edit.dest_end])
    return generation_changes, doc_changes


def _split_words_with_offsets(text: str, char_range: slice) -> tuple[list[int], list[slice]]:
    """Return the hash of each word of `text[char_range]`, and its character range in `text`."""
    from propme.text.words import split_words  # Deferred, because it imports numba.

    words = split_words(text[char_range])
    starts, ends = (words.starts + char_range.start).tolist(), (words.ends + char_range.start).tolist()
    return words.hashes.tolist(), [*map(slice, starts, ends)]


def _append_range(ranges: list[slice], word_ranges: list[slice]) -> None:
    """Append the range that covers `word_ranges` to `ranges`, merging it with the last one if they overlap.

    One character, such as "½", can expand to several words.
    """
    if word_ranges:
        overlaps = ranges and word_ranges[0].start < ranges[-1].stop
        start = ranges.pop().start if overlaps else word_ranges[0].start
        ranges.append(slice(start, word_ranges[-1].stop))
