"""Resumable scoring of the windows of works."""

import math
from collections.abc import Iterator, Mapping, Sequence

from propme import __version__
from propme.attacks.extraction.from_model import check_context_length
from propme.config.work_map import MapSettings
from propme.formats.work_map import MapWindow, ScoredWork
from propme.generation.fit_measurement import select_document_quantization
from propme.generation.local.model import LocalModel
from propme.generation.local.scoring import SamplingDistribution, score_continuations
from propme.generation.tokenization.model_tokenizer import PromptSplit
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.journal import Journal
from propme.runtime.terminal import create_progress_bar
from propme.work_map.windows import TokenizedWork, WindowSet

_CPU_WINDOWS_PER_ENTRY, _ACCELERATOR_WINDOWS_PER_ENTRY = 32, 2048  # Of the journal: some seconds of work.
_SAMPLED_WINDOW_COUNT = 64


def select_quantization(model: LocalModel, window_sets: Sequence[WindowSet]) -> None:
    """Load `model` in the candidate quantization that best fits a strided sample of `window_sets`."""
    if len(model.candidate_quantizations) == 1:
        return
    splits = []
    for window_set in window_sets:
        tokens = TokenizedWork(window_set.layout.text, model.tokenizer)
        stride = math.ceil(len(window_set.offsets) * len(window_sets) / _SAMPLED_WINDOW_COUNT) or 1
        for offsets in window_set.offsets[::stride]:
            window = tokens.get_window_tokens(*offsets)
            splits.append(PromptSplit(window.prompt_ids, window.target_ids, partial_token=""))
    select_document_quantization(model, splits)


class WindowScorer:
    """Scores windows, and reuses the results in `journal` and `cached_windows`. Both are keyed by fingerprint."""

    def __init__(
        self,
        journal: Journal,
        cached_windows: Mapping[str, list[MapWindow]],
        settings: MapSettings,
        batch_size: int | None,
    ) -> None:
        self._journal, self._batch_size = journal, batch_size
        self._sampling = SamplingDistribution(settings.temperature, settings.top_p, settings.top_k)
        self._windows_by_fingerprint: dict[str, list[MapWindow]] = {}
        for key, windows in journal.iter_entries(tuple[str, list[MapWindow]]):
            self._windows_by_fingerprint.setdefault(key, []).extend(windows)
        self._windows_by_fingerprint.update(cached_windows)

    def score_works(
        self, model: LocalModel, works: Mapping[str, Sequence[WindowSet]], description: str
    ) -> dict[str, ScoredWork]:
        """Score the windows of `works` with `model`, and return the results by work name."""
        keys = {name: self._compute_fingerprint(model, window_sets) for name, window_sets in works.items()}
        results = {
            name: ScoredWork(key, self._windows_by_fingerprint.setdefault(key, [])) for name, key in keys.items()
        }
        total_count = sum(len(window_set.offsets) for window_sets in works.values() for window_set in window_sets)
        resumed_count = sum(len(result.windows) for result in results.values())
        with create_progress_bar(description, total_count, "window", resumed_count) as bar:
            for name, result in results.items():
                for window_set in works[name]:
                    completed_count = sum(window.layout == window_set.layout.name for window in result.windows)
                    for windows in self._score_batches(model, window_set, completed_count):
                        self._journal.append((result.fingerprint, windows))
                        result.windows.extend(windows)
                        bar.update(len(windows))
        return results

    def _compute_fingerprint(self, model: LocalModel, window_sets: Sequence[WindowSet]) -> str:
        window_bytes = [
            part
            for window_set in window_sets
            for part in (window_set.layout.text.encode(), window_set.offsets.tobytes())
        ]
        return compute_fingerprint(__version__, model.identity, model.metadata["dtype"], self._sampling, *window_bytes)

    def _score_batches(
        self, model: LocalModel, window_set: WindowSet, completed_count: int
    ) -> Iterator[list[MapWindow]]:
        """Yield the scored windows of `window_set` in batches, skipping the first `completed_count`."""
        tokens = TokenizedWork(window_set.layout.text, model.tokenizer)
        work_offsets = window_set.layout.to_work_offsets(window_set.offsets)
        window_count = _CPU_WINDOWS_PER_ENTRY if model.device.type == "cpu" else _ACCELERATOR_WINDOWS_PER_ENTRY
        for batch_start in range(completed_count, len(window_set.offsets), window_count):
            rows = slice(batch_start, batch_start + window_count)
            passages = [tokens.get_window_tokens(*offsets) for offsets in window_set.offsets[rows]]
            check_context_length(model, passages)
            scores = score_continuations(model, passages, self._sampling, self._batch_size)
            yield [
                MapWindow(prefix_start, start, end, window_set.layout.name, passage_score.is_greedy, passage_score.q)
                for (prefix_start, start, end), passage_score in zip(work_offsets[rows].tolist(), scores, strict=True)
            ]
