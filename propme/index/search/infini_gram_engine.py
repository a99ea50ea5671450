"""A slow reference engine on the infini-gram library, which shares no search code with `CompiledEngine`."""

import importlib.util
import itertools
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from propme.errors import PropMeError
from propme.formats.index_paths import REQUIRED_FILES, SHARD_FILES
from propme.index.search.engine import Windows
from propme.index.shard import Shard


def is_infini_gram_installed() -> bool:
    """Return whether infini-gram is installed. It has no release for Linux on Arm or for Python 3.14."""
    return importlib.util.find_spec("infini_gram") is not None


def open_infini_gram(shards: Sequence[Shard]) -> Any:
    """Return the infini-gram library's engine over `shards`."""
    if not is_infini_gram_installed():
        raise PropMeError("the infini-gram package is not installed; use the compiled engine")
    from infini_gram.engine import InfiniGramEngine

    # The library identifies files by substrings such as "table" anywhere in the path, so link to neutral paths.
    with tempfile.TemporaryDirectory(prefix="propme-") as directory:
        if any(file_stem in directory for file_stem in SHARD_FILES):
            raise PropMeError(f"the path {directory} contains a name that infini-gram reserves; change TMPDIR")
        for shard_index, shard in enumerate(shards):
            for name in REQUIRED_FILES:
                Path(directory, f"{name}.{shard_index:06}").symlink_to(shard.get_path(name).resolve())
        no_prefetch = {f"{name}_prefetch_depth": 0 for name in ("ds", "sa", "od")}  # 10 times faster when cached.
        options: dict[str, Any] = {"token_dtype": f"u{8 * shards[0].token_width}", **no_prefetch}
        return InfiniGramEngine(directory, eos_token_id=0, **options)


class InfiniGramEngine:
    """An `Engine` that delegates to the infini-gram library."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._library, self._shards = open_infini_gram(shards), shards

    def _call_library(self, method: str, *arguments: Any) -> Any:
        response = getattr(self._library, method)(*arguments)
        if "error" in response:
            raise PropMeError(f"infini-gram rejected a query: {response['error']}")
        return response

    def find_match_ends(self, ids: np.ndarray, text_offsets: np.ndarray) -> np.ndarray:
        ends = [0]
        for text_start, text_end in itertools.pairwise(text_offsets.tolist()):
            query = ids[:text_end].tolist()
            for start in range(text_start, text_end):
                ends.append(self._find_match_end(query, start, max(start, ends[-1])))
        return np.array(ends[1:], np.int64)

    def _find_match_end(self, query: list[int], start: int, end: int) -> int:
        """Extend the known match `query[start:end]` by exponential search, and return its end."""

        def is_absent(stop: int) -> bool:
            return stop > len(query) or not self._call_library("count", query[start:stop])["count"]

        step = 1
        while not is_absent(end + step):
            end, step = end + step, 2 * step
        return end + bisect_left(range(end + 1, end + step), True, key=is_absent)

    def find_ranges(self, ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
        result = [self._call_library("find", ids[start:end].tolist())["segment_by_shard"] for start, end in spans]
        return np.array(result, np.int64).reshape(len(spans), len(self._shards), 2)

    def read_windows(self, hits: np.ndarray) -> Windows:
        doc_ixs, ids, window_offsets, left_context_lengths, hit_positions, lengths = [], [], [0], [], [], []
        for shard, rank, left_tokens, right_tokens in hits.tolist():
            result = self._call_library("get_doc_by_rank_2", shard, rank, 0, max(left_tokens, right_tokens))
            hit_offset = result["needle_offset"]
            doc_ixs.append(result["doc_ix"])
            left_context_lengths.append(min(left_tokens, hit_offset))
            ids += result["token_ids"][hit_offset - left_context_lengths[-1] : hit_offset + right_tokens]
            window_offsets.append(len(ids))
            _, hit_position = self._shards[shard].locate_pointer(self._shards[shard].get_pointer(rank))
            hit_positions.append(hit_position)  # The library does not report it.
            lengths.append(result["doc_len"])
        columns = (
            np.array(column, np.int64) for column in (window_offsets, left_context_lengths, hit_positions, lengths)
        )
        return Windows(np.array(doc_ixs, np.int64), np.array(ids, np.uint32), *columns)
