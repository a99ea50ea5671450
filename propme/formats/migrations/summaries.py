"""Upgrade the summaries and per-generation tables of format version 1.

Version 1 did not search for leaks. An upgraded summary therefore gets no leak rate and no leak count, which is how
every reader recognizes a run that was not checked. It keeps its `format_version`, because its metrics have other
definitions and must not be compared with current ones.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

_ADDED_FLAG_COLUMNS = ("document_frequency_is_lower_bound", "echoed_prompt", "filtered")
_ADDED_COUNT_COLUMNS = ("passages", "records", "secrets", "rare_leaks", "words", "leaked_words")


def upgrade_table(content: dict[str, Any]) -> dict[str, Any]:
    """Return the per-generation file `content` with all current columns, whose values reproduce its summary."""
    if content.get("format_version") != 1:
        return content
    token_counts = content["tokens"]
    return {
        "longest_copy": content["longest_match"],
        "empty": [token_count == 0 for token_count in token_counts],
        **dict.fromkeys(_ADDED_FLAG_COLUMNS, [False] * len(token_counts)),
        **dict.fromkeys(_ADDED_COUNT_COLUMNS, [0] * len(token_counts)),
        **content,
    }


def upgrade_summary(summary: dict[str, Any], table: Mapping[str, np.ndarray] | None) -> dict[str, Any]:
    """Return `summary` with the current generation counts and n-gram novelty, derived from its upgraded `table`."""
    if summary.get("format_version") != 1 or table is None:
        return summary
    upgraded = {"empty_generations": int(table["empty"].sum()), "filtered_generations": 0, **summary}
    if isinstance(novelty := summary.get("n_gram_novelty"), dict):
        # Version 1 stores 0 where no generation has n tokens, which would read as entirely copied text.
        max_tokens = table["tokens"][~table["degenerate"]].max(initial=0)
        measured_lengths = set(map(str, range(1, max_tokens + 1)))
        upgraded["n_gram_novelty"] = {n: value if n in measured_lengths else None for n, value in novelty.items()}
    return upgraded
