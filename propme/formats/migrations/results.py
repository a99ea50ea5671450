"""Upgrade results and part files of format version 1, which had no leak search.

Their leaks become null instead of an empty list, which would mean that a search found none.
"""

from typing import Any

_LONGEST_MATCH_INDEX = 3  # In a per-generation row, which ends before `longest_copy` in version 1.


def upgrade_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the results line `result` with the fields of the current format version."""
    if result.get("format_version", 1) > 1:
        return result
    return {"longest_copy": result.get("longest_match"), "words": 0, "leaked_words": 0, "leaks": None} | result


def upgrade_part(part: dict[str, Any]) -> dict[str, Any]:
    """Return the part file content `part` with the measurements of the current format version."""
    if part.get("format_version") != 1:
        return part
    leak_documents = None
    measurements = [[[*row, row[_LONGEST_MATCH_INDEX]], *others, leak_documents] for row, *others in part["figures"]]
    return part | {"figures": measurements}
