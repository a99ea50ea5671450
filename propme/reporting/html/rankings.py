"""Rankings of documents and sources by the number of generations that leak from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from propme.reporting.html.leak_stats import LeakOrigin
from propme.tracing.output.masking import TraceMasker

MAX_RANKED_ROWS = 10
_MAX_DUPLICATE_CANDIDATES = 50  # Only this many top documents can have duplicates merged into them.
_MAX_EXCERPTS_PER_DOCUMENT = 5  # Duplicates are matched against this many of a document's longest excerpts.

LeakGroup = list[LeakOrigin]  # The leaks of one ranking row.


class Ranking:
    """The top groups of leaks, grouped by `key_field`: "doc_ix" or "source"."""

    def __init__(self, origins: Iterable[LeakOrigin], key_field: str) -> None:
        by_key: defaultdict[int | str, LeakGroup] = defaultdict(list)
        for origin in origins:
            by_key[getattr(origin, key_field)].append(origin)
        groups = sorted(by_key.values(), key=_get_sort_key, reverse=True)
        if key_field == "doc_ix":
            groups = sorted(_merge_duplicates(groups), key=_get_sort_key, reverse=True)
        self.key_field, self.distinct_count, self.top_groups = key_field, len(by_key), groups[:MAX_RANKED_ROWS]
        self.ranks = {
            getattr(member, key_field): rank for rank, group in enumerate(self.top_groups, 1) for member in group
        }

    def get_example_lines(self, setting: str) -> list[int]:
        """Return, for each top group, the line index of the generation of `setting` with the longest leak."""
        groups = [[origin for origin in group if origin.setting == setting] for group in self.top_groups]
        return [max(group, key=lambda origin: origin.tokens).line_index for group in groups if group]

    def to_dict(self, masker: TraceMasker) -> dict[str, Any]:
        rows = []
        for group in self.top_groups:
            row = {
                "source": masker.mask_identifier(group[0].source),
                "generations": dict(_count_generations(group)),
                "longest": max(origin.tokens for origin in group),
            }
            if self.key_field == "doc_ix":
                rarest = min(group, key=lambda origin: origin.copies)
                row |= {
                    "id": masker.mask_identifier(group[0].id),
                    "copies": rarest.copies,
                    "more": rarest.copies_is_lower_bound,
                }
            rows.append(row)
        return {"distinct": self.distinct_count, "ranked": len(self.ranks), "rows": rows}


def _merge_duplicates(documents: list[LeakGroup]) -> list[LeakGroup]:
    """Merge each of `documents` into an earlier one whose excerpts contain all of its leaks.

    Leaks of the same text may be attributed to different copies of it.
    """
    rows: list[LeakGroup] = []
    row_texts: list[str] = []  # The concatenated excerpts of each candidate row.
    for group in documents:
        containing_rows = (
            row
            for row, row_text in zip(rows, row_texts, strict=False)
            if all(member.text in row_text for member in group)
        )
        if all(origin.text for origin in group) and (row := next(containing_rows, None)):
            row.extend(group)
            continue
        rows.append(group)
        if len(row_texts) < _MAX_DUPLICATE_CANDIDATES:
            longest = sorted(group, key=lambda origin: len(origin.excerpt))[-_MAX_EXCERPTS_PER_DOCUMENT:]
            row_texts.append("\n".join(origin.excerpt for origin in longest))
    return rows


def _count_generations(group: LeakGroup) -> Counter[str]:
    """Count the distinct generations of `group` by setting, in order of first occurrence."""
    return Counter(setting for setting, _ in dict.fromkeys((origin.setting, origin.line_index) for origin in group))


def _get_sort_key(group: LeakGroup) -> tuple[int, int]:
    """Return the number of distinct generations in `group` and its total leaked tokens."""
    return _count_generations(group).total(), sum(origin.tokens for origin in group)
