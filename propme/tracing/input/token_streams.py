"""Join generations that are the tokens of one reply. This needs no knowledge of the API that streamed them."""

import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import UNSET

from propme.formats.results import Generation
from propme.readers.diagnostics import ReadDiagnostics
from propme.tracing.input.replies import get_finish_reason

_MIN_UNMARKED_TOKENS = 8
_MAX_TOKEN_CHARS = 64
_MAX_MEDIAN_CHARS = 12
_MIN_SPACED_FRACTION = 1 / 3
_END_FLAGS = ("stop", "is_finished")
_TYPE_KEYS = ("type", "event", "event_type")
_CHUNK_TYPE = re.compile(r"(chunk|delta|_stream|text-generation)$", re.IGNORECASE)


def join_token_streams(generations: Iterable[Generation], diagnostics: ReadDiagnostics) -> Iterator[Generation]:
    """Yield `generations`, with each consecutive sequence of streamed tokens joined into one generation."""
    candidates: list[Generation] = []
    for generation in generations:
        is_candidate = len(generation.text) <= _MAX_TOKEN_CHARS or _has_chunk_marker(generation.columns)
        if candidates and not (is_candidate and _is_stream_continuation(candidates[-1], generation)):
            yield from _join_if_stream(candidates, diagnostics)
            candidates = []
        if is_candidate:
            candidates.append(generation)
        else:
            yield generation
    yield from _join_if_stream(candidates, diagnostics)


def _has_chunk_marker(fields: dict[str, Any]) -> bool:
    """Return whether the metadata `fields` mark a text as a non-final chunk of a stream."""
    if fields.keys().isdisjoint((*_END_FLAGS, *_TYPE_KEYS)) or get_finish_reason(fields):
        return False
    return any(fields.get(key) is False for key in _END_FLAGS) or any(
        isinstance(name := fields.get(key), str) and _CHUNK_TYPE.search(name) for key in _TYPE_KEYS
    )


def _is_stream_continuation(previous: Generation, generation: Generation) -> bool:
    fields = previous.columns
    if get_finish_reason(fields) or any(fields.get(key) is True for key in _END_FLAGS):
        return False
    if previous.row != generation.row and generation.sample_idx is not UNSET:
        return False
    return previous.prompt_id == generation.prompt_id and generation.prompt in (previous.prompt, UNSET)


def _is_token_sequence(texts: list[str]) -> bool:
    """Return whether `texts` look like the tokens of one reply.

    Tokens are short, and some have a leading or trailing space. Short completions of one prompt either all start with a
    space, or none does.
    """
    if len(texts) < _MIN_UNMARKED_TOKENS or statistics.median(map(len, texts)) > _MAX_MEDIAN_CHARS:
        return False
    spaced_count = sum(text.startswith(" ") or text.endswith(" ") for text in texts)
    return spaced_count >= _MIN_SPACED_FRACTION * len(texts) and not all(text.startswith(" ") for text in texts)


def _join_if_stream(candidates: list[Generation], diagnostics: ReadDiagnostics) -> list[Generation]:
    texts = [generation.text for generation in candidates]
    has_markers = len(candidates) > 1 and all(_has_chunk_marker(generation.columns) for generation in candidates[:-1])
    is_marked_stream = has_markers and statistics.median(map(len, texts)) <= _MAX_TOKEN_CHARS
    if not (is_marked_stream or _is_token_sequence(texts)):
        return candidates
    diagnostics.log_info("Joined consecutive texts that are the tokens of one streamed reply")
    is_filtered = any(generation.filtered for generation in candidates)
    return [msgspec.structs.replace(candidates[0], text="".join(texts), unstripped="", filtered=is_filtered)]
