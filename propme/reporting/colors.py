"""The colors of settings and controls in the figures and the report."""

import itertools
from collections.abc import Iterable

from propme.analysis.names import BUILTIN_SETTINGS, HUMAN_TEXT, REFERENCE, UNSEEN_PREFIXES

# Controls are black or gray because color encodes the setting. No figure shows both black controls.
CONTROL_COLORS = {HUMAN_TEXT: "#222222", UNSEEN_PREFIXES: "#222222", REFERENCE: "#999999"}
# The Okabe-Ito palette, then four colors by Paul Tol. Both are distinguishable with common color blindness.
_SETTING_COLORS = dict(zip(BUILTIN_SETTINGS, ("#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"), strict=True))
_FALLBACK_COLORS = ("#E69F00", "#777777", "#332288", "#999933", "#882255", "#DDCC77")


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Return a color for each of `names`. The five built-in settings have fixed colors."""
    fallback_colors = itertools.cycle(_FALLBACK_COLORS)
    return {name: _SETTING_COLORS.get(name) or next(fallback_colors) for name in dict.fromkeys(names)}
