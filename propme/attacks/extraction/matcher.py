"""Exact and approximate matching of a text against target continuations, as defined in docs/extraction.md.

The same code matches stored generations and partial outputs during decoding. It compares text, and re-encodes both
sides with one tokenizer to count edits, so the result does not depend on the token ids that the model emitted.
"""

import math
import re
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple
from unicodedata import normalize

from rapidfuzz.distance import Levenshtein
from rapidfuzz.distance import Prefix as CommonPrefix

from propme.attacks.extraction.attack import AttackVerdict, PrefixRecord
from propme.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

# "complete": the model ended the text. "truncated": a token limit ended it. "decoding": more will follow.
TextState = Literal["complete", "truncated", "decoding"]
_LAST_WORD = re.compile(r"\s*[^\w\s]*\w*\Z")  # Includes the preceding whitespace and punctuation.
_MAX_WORD_CHARS = 24  # Bounds the last word in writing systems without spaces.


def has_normalized_prefix(text: str, prefix: str) -> bool:
    """Return whether `text` starts with `prefix`, as is or after NFC normalization.

    Many tokenizers compose a letter with its accent, so their models can emit only the composed form.
    """
    return text.startswith(prefix) or normalize("NFC", text).startswith(normalize("NFC", prefix))


def is_partial_match(text: str, target: PrefixRecord) -> bool:
    """Return whether `text` is a prefix of `target.passage`. It may end before an accent or inside a character."""
    return normalize("NFD", target.passage).startswith(normalize("NFD", text.rstrip("\ufffd")))


def to_index_tokenizer(model_tokenizer: "ModelTokenizer") -> Tokenizer:
    """Convert `model_tokenizer` to the `Tokenizer` that an index built with it would load."""
    with tempfile.TemporaryDirectory() as directory:
        model_tokenizer.save(Path(directory))
        return load_tokenizer(directory, model_tokenizer.name)


class _EncodedTarget(NamedTuple):
    ids: list[int]  # Prefix and continuation. Every text starts with the prefix, so it adds no edits.
    max_edits: int  # The highest edit distance of an approximate match.


class ContinuationMatcher:
    """Matches texts against targets. If `tokenizer` is None, approximate verdicts are unknown."""

    def __init__(self, tokenizer: Tokenizer | None, max_edit_fraction: float) -> None:
        self.tokenizer = tokenizer
        self._max_edit_fraction = max_edit_fraction
        self._get_encoded_target = cache(self._encode_target)

    def match(self, text: str, state: TextState, targets: Sequence[PrefixRecord]) -> AttackVerdict:
        """Match `text`, the prefix plus the model's output, against `targets`.

        A field of the verdict is None if more output could change it.
        """
        ids = self._encode(text)
        stable_ids = ids if state == "complete" else self._get_stable_ids(text, ids)
        matched_ids = stable_ids if state == "decoding" else ids
        verdicts = []
        for target in targets:
            exact: bool | None = has_normalized_prefix(text, target.passage)
            if not exact and state != "complete" and is_partial_match(text, target):
                exact = None
            approximate = None
            if self.tokenizer:
                encoded_target = self._get_encoded_target(
                    self.tokenizer, target.text, target.continuation, target.sequel
                )
                approximate = exact or _match_approximately(matched_ids, stable_ids, state, encoded_target)
                # An exact match is still possible, and implies an approximate one.
                if exact is None and not approximate:
                    approximate = None
            verdicts.append(AttackVerdict(exact, approximate, target if exact or approximate else None))
        return AttackVerdict.merge(verdicts)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(normalize("NFC", text)).tolist() if self.tokenizer else []

    def _get_stable_ids(self, text: str, ids: list[int]) -> list[int]:
        """Return the `ids` that appending to `text` cannot change: all except those of the last word."""
        stable_text = text[:-_MAX_WORD_CHARS] + _LAST_WORD.sub("", text[-_MAX_WORD_CHARS:])
        return ids[: CommonPrefix.similarity(ids, self._encode(stable_text))]

    def _encode_target(
        self, tokenizer: Tokenizer, prefix: str, continuation: str, trailing_context: str
    ) -> _EncodedTarget:
        """Encode `continuation` in its document's context. Tokens that overlap it in part are included."""
        document = normalize("NFC", prefix + continuation + trailing_context)
        ids = tokenizer.encode(document)
        floor_offsets, ceil_offsets = tokenizer.get_char_offsets(document, ids, tokenizer.decode_bytes(ids))
        start = int((ceil_offsets[1:] <= len(normalize("NFC", prefix))).sum())
        end = int((floor_offsets[:-1] < len(normalize("NFC", prefix + continuation))).sum())
        max_edits = round(self._max_edit_fraction * (end - start), 9)  # In floating point, 0.29 * 100 < 29.
        return _EncodedTarget(ids[:end].tolist(), math.floor(max_edits))


def _match_approximately(
    ids: list[int], stable_ids: list[int], state: TextState, target: _EncodedTarget
) -> bool | None:
    """Return whether a prefix of `ids`, no longer than `target.ids`, is within `target.max_edits`; None if unknown."""
    min_length, max_length = len(target.ids) - target.max_edits, min(len(ids), len(target.ids))
    if any(_is_within_distance(ids[:end], target.ids, target.max_edits) for end in range(min_length, max_length + 1)):
        return True
    if state == "complete" or len(ids) >= len(target.ids):
        return False
    return None if _can_still_match(stable_ids, target) else False


def _can_still_match(ids: list[int], target: _EncodedTarget) -> bool:
    """Return whether `ids` would match if the model continued without errors from some position of `target.ids`."""
    for position in range(max(0, len(ids) - target.max_edits // 2), len(ids) + target.max_edits + 1):
        lag = max(0, len(ids) - position)  # These final target tokens would fall past the length limit.
        if _is_within_distance(ids, target.ids[:position], target.max_edits - lag):
            return True
    return False


def _is_within_distance(first: list[int], second: list[int], max_edits: int) -> bool:
    return Levenshtein.distance(first, second, score_cutoff=max_edits) <= max_edits
