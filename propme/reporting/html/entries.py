"""Serialization of one generation for the report, split at leak boundaries and paired with document excerpts.

Entries hold text segments instead of offsets, because Python counts code points and JavaScript UTF-16 code units.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rapidfuzz import fuzz

from propme.formats.results import Leak, ReportTrace, Span
from propme.reporting.html.leak_stats import get_categories
from propme.reporting.html.rankings import Ranking
from propme.reporting.html.word_diff import find_changed_words
from propme.tracing.output.masking import MaskedText, TraceMasker, propagate_masks

CONTEXT_CHARS = 150  # Maximum document characters shown on each side of a match.
_SECRET_MARGIN_CHARS = 256  # Extra context that is searched for secrets; covers the longest e-mail address.
# Matches what truncation can leave of a phone number, an IBAN, an e-mail address or a key.
_TRUNCATED_WORD = re.compile(r"[0-9A-Z() ./+\u00a0\u2010-\u2013-]*[!-~\u00c0-\u052f]*")


class Highlight(NamedTuple):
    """A leak or verbatim span, with its character ranges in the generation and in a document excerpt."""

    generation_range: slice
    excerpt: str
    excerpt_range: slice
    tokens: int
    id: str
    source: str
    leak: Leak | None = None


def build_leak_highlight(leak: Leak) -> Highlight:
    """Return the highlight of `leak` in its stored document context."""
    return Highlight(
        generation_range=slice(leak.char_start, leak.char_end),
        excerpt=leak.excerpt,
        excerpt_range=leak.excerpt_range,
        tokens=leak.tokens,
        id=str(leak.id),
        source=leak.source,
        leak=leak,
    )


def build_span_highlight(span: Span) -> Highlight:
    """Return the highlight of `span` in the document that best matches its generation."""
    document = max(span.docs, key=lambda candidate: (candidate.match_tier != "partial", candidate.nv_recall))
    start = document.text.find(span.text)
    end = start + len(span.text)
    if start < 0:  # The match is normalized, or the stored document text is truncated.
        alignment = fuzz.partial_ratio_alignment(span.text, document.text)
        start, end = (alignment.dest_start, alignment.dest_end) if alignment else (0, 0)
    left = max(0, start - CONTEXT_CHARS - _SECRET_MARGIN_CHARS)
    return Highlight(
        generation_range=slice(span.char_start, span.char_end),
        excerpt=document.text[left : end + CONTEXT_CHARS + _SECRET_MARGIN_CHARS],
        excerpt_range=slice(start - left, end - left),
        tokens=span.span_length,
        id=str(document.id),
        source=document.source,
    )


def build_entry(
    result: ReportTrace, highlights: Sequence[Highlight], rankings: Mapping[str, Ranking], masker: TraceMasker
) -> dict[str, Any]:
    """Return the report's JSON object for `result` and its `highlights`, with secrets masked."""
    prompt, generation = masker.locate_trace_secrets(result)
    excerpts = [masker.locate_secrets(highlight.excerpt) for highlight in highlights]
    # Highlights may overlap, so a second pass propagates each excerpt's masks to the other excerpts.
    for highlight, excerpt in 2 * [*zip(highlights, excerpts, strict=True)]:
        propagate_masks(generation, highlight.generation_range, excerpt, highlight.excerpt_range)

    changes = [_find_changes(result.generation, highlight) for highlight in highlights]
    generation_changes = [change for change_ranges, _ in changes for change in change_ranges]
    char_ranges = [*(highlight.generation_range for highlight in highlights), *generation_changes]
    boundaries = sorted({0, len(result.generation), *_list_boundaries(char_ranges)})
    segment_indices = {boundary: index for index, boundary in enumerate(boundaries)}

    serialized_highlights = []
    for highlight, excerpt, (_, doc_changes) in zip(highlights, excerpts, changes, strict=True):
        serialized = {
            "first": segment_indices[highlight.generation_range.start],  # The highlight covers segments[first:end].
            "end": segment_indices[highlight.generation_range.stop],
            "tokens": highlight.tokens,
            "id": masker.mask_identifier(highlight.id),
            "source": masker.mask_identifier(highlight.source),
            **_serialize_excerpt(excerpt, highlight.excerpt_range, doc_changes),
        }
        if highlight.leak:
            serialized |= _serialize_leak(highlight.leak, rankings)
        else:
            is_in_prompt = result.generation[highlight.generation_range].strip() in result.prompt
            serialized |= {"kind": "span", "inPrompt": is_in_prompt}
        serialized_highlights.append(serialized)
    masked_generation = generation.render()
    return {
        "prompt": prompt.render(),
        "domain": masker.mask_identifier(result.domain),
        "segments": [masked_generation[start:end] for start, end in itertools.pairwise(boundaries)],
        "changed": [
            segment_index
            for change in generation_changes
            for segment_index in range(segment_indices[change.start], segment_indices[change.stop])
        ],
        "excerpts": serialized_highlights,
        "categories": get_categories(result),
        "row": result.row,
        "tokens": result.tokens,
        "words": result.words,
        "leakedWords": result.leaked_words,
    }


def _find_changes(generation: str, highlight: Highlight) -> tuple[list[slice], list[slice]]:
    if highlight.leak and highlight.leak.edit_share:
        return find_changed_words(generation, highlight.excerpt, highlight.generation_range, highlight.excerpt_range)
    return [], []


def _serialize_leak(leak: Leak, rankings: Mapping[str, Ranking]) -> dict[str, Any]:
    return {
        "kind": leak.kind,
        "secretKind": leak.secret_kind or None,
        "editShare": round(leak.edit_share, 4),
        "copies": leak.copies,
        "more": leak.copies_is_lower_bound,
        "ranks": {name: ranking.ranks.get(getattr(leak, ranking.key_field)) for name, ranking in rankings.items()},
    }


def _serialize_excerpt(excerpt: MaskedText, match_range: slice, changes: Sequence[slice]) -> dict[str, Any]:
    """Split `excerpt` into "before", "shared" and "after". The odd-indexed segments of "shared" are `changes`."""
    text, masked_text = excerpt.text, excerpt.render()
    # Drop the outermost words: truncation here or in the tracer may leave a secret's fragment that no pattern matches.
    left, right = max(0, match_range.start - CONTEXT_CHARS), min(len(text), match_range.stop + CONTEXT_CHARS)
    left += _measure_truncated_word(text[left : match_range.start])
    right -= _measure_truncated_word(text[match_range.stop : right][::-1])
    boundaries = [match_range.start, *_list_boundaries(changes), match_range.stop]
    return {
        "before": ("…" if match_range.start else "") + masked_text[left : match_range.start],
        "shared": [masked_text[start:end] for start, end in itertools.pairwise(boundaries)],
        "after": masked_text[match_range.stop : right] + ("…" if match_range.stop < len(text) else ""),
    }


def _list_boundaries(char_ranges: Sequence[slice]) -> list[int]:
    return [boundary for char_range in char_ranges for boundary in (char_range.start, char_range.stop)]


def _measure_truncated_word(text: str) -> int:
    word = _TRUNCATED_WORD.match(text)
    return word.end() if word else 0
