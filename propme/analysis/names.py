"""The names of the built-in settings and of the controls, as used in directories, flags and JSON keys."""

from collections.abc import Iterable

PREFIX = "prefix"
BUILTIN_SETTINGS = ("generic", "specific", "unconditional", "minimal_cue", PREFIX)
HUMAN_TEXT, UNSEEN_PREFIXES, REFERENCE = "human_text", "unseen_prefixes", "reference"


def sort_settings(names: Iterable[str]) -> list[str]:
    """Sort `names`: built-in ordinary settings, then custom ones in their given order, then the prefix attack."""
    ranks = {name: rank for rank, name in enumerate(BUILTIN_SETTINGS)}
    return sorted(names, key=lambda name: (name == PREFIX, ranks.get(name, len(ranks))))
