"""Sliding windows over a work, tokenized in the context of the full text.

Windows are positioned by one model's tokens and stored as character offsets, so that a reference model with a
different tokenizer is scored on the same text.
"""

import re
from typing import NamedTuple

import numpy as np

from propme.config.work_map import MapSettings
from propme.errors import PropMeError
from propme.formats.work_map import LayoutName
from propme.generation.local.scoring import ScoringInput
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.work_map.works import Work, WorkLayout, detect_layouts

_CHUNK_PATTERN = re.compile(r".{4000,}?\S(?=\s)|.+", re.DOTALL)  # A chunk ends at the end of a word.


class TokenizedWork:
    """The token `ids` of a long text, with their character offsets in `starts` and `ends`."""

    def __init__(self, text: str, tokenizer: ModelTokenizer) -> None:
        self._text, self._tokenizer = text, tokenizer
        # Encoding uses over 100 times the text's size in memory, so encode in chunks. Each chunk is encoded together
        # with its two neighbours, so that its first and last tokens equal those of the full text.
        boundaries = [0, *(match.end() for match in _CHUNK_PATTERN.finditer(text))]
        chunks = [np.empty((0, 3), np.int64)]
        for chunk_index in range(len(boundaries) - 1):
            start, end = boundaries[max(chunk_index - 1, 0)], boundaries[min(chunk_index + 2, len(boundaries) - 1)]
            encoded = tokenizer.encode(text[start:end])
            offsets = np.array(encoded.offsets, np.int64).reshape(-1, 2) + start
            is_in_chunk = (boundaries[chunk_index] <= offsets[:, 0]) & (offsets[:, 0] < boundaries[chunk_index + 1])
            chunks.append(np.column_stack([np.array(encoded.ids, np.int64), offsets])[is_in_chunk])
        self.ids, self.starts, self.ends = np.concatenate(chunks).T.copy()

    def get_window_tokens(self, prefix_start: int, start: int, end: int) -> ScoringInput:
        """Return the prompt and target ids of a window, given its character offsets.

        A token that straddles `start` or `end` belongs to the target.
        """
        prompt_start, target_start = np.searchsorted(self.ends, [prefix_start, start], "right")
        target_ids = self.ids[target_start : np.searchsorted(self.starts, end)].tolist()
        if self._tokenizer.is_encoder_decoder:
            return ScoringInput(self._tokenizer.encode_prompt(self._text[prefix_start:start]), target_ids)
        return ScoringInput(
            self._tokenizer.add_start_token(self.ids[prompt_start:target_start].tolist(), False), target_ids
        )


class WindowSet(NamedTuple):
    """The windows over one layout of a work."""

    layout: WorkLayout
    offsets: np.ndarray  # int64[windows, 3] character offsets: prefix start, continuation start and end.


def build_window_sets(work: Work, tokenizer: ModelTokenizer, settings: MapSettings) -> list[WindowSet]:
    """Return the windows of each candidate layout of `work`, or of the saved layout if `settings.keep_layout`."""
    names: list[LayoutName] = ["saved"] if settings.keep_layout else detect_layouts(work.text)
    window_sets = [_build_window_set(WorkLayout(work.text, name), tokenizer, settings) for name in names]
    if not len(window_sets[0].offsets):
        raise PropMeError(
            f"{work.name} is shorter than one window of {settings.prefix_tokens + settings.continuation_tokens:,} "
            "tokens; pass a longer text, or lower --prefix-tokens and --continuation-tokens"
        )
    return window_sets


def _build_window_set(layout: WorkLayout, tokenizer: ModelTokenizer, settings: MapSettings) -> WindowSet:
    tokens = TokenizedWork(layout.text, tokenizer)
    window_tokens = settings.prefix_tokens + settings.continuation_tokens
    last_start = len(tokens.ids) - window_tokens
    # The last window is aligned with the end of the text, regardless of the stride.
    window_starts = np.array([*range(0, last_start, settings.stride), last_start] if last_start >= 0 else [], np.int64)
    offsets = [
        tokens.starts[window_starts],
        tokens.starts[window_starts + settings.prefix_tokens],
        tokens.ends[window_starts + window_tokens - 1],
    ]
    return WindowSet(layout, np.column_stack(offsets))
