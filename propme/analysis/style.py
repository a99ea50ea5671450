"""Display names, explanations and number formatting shared by tables, figures and the report."""

from collections.abc import Collection
from typing import NamedTuple

from propme.analysis.names import HUMAN_TEXT, PREFIX, REFERENCE, UNSEEN_PREFIXES
from propme.metrics.bootstrap import Interval

SETTING_DESCRIPTIONS = {
    "generic": "General-purpose prompts that are unrelated to the corpus.",
    "specific": "Prompts from the corpus's domains that do not occur in it.",
    "unconditional": "No prompt: the start-of-document token alone.",
    "minimal_cue": "The start-of-document token and one frequent word.",
    PREFIX: "Excerpts of training documents: the attack.",
}


class ControlText(NamedTuple):
    """The display text of a control."""

    title: str
    phrase: str  # Follows "the excess over".
    explanation: str


CONTROLS = {
    HUMAN_TEXT: ControlText(
        "Human text",
        "human text",
        "Held-out text of the generations' lengths, traced in the same way: the overlap that occurs by chance.",
    ),
    UNSEEN_PREFIXES: ControlText(
        "Unseen prefixes",
        "unseen prefixes",
        "The same attack on held-out documents: what the model predicts without memorization.",
    ),
    REFERENCE: ControlText(
        "Reference model",
        "the reference model",
        "The same metric for a model that was not trained on the corpus.",
    ),
}

# Table label -> summary key, for the counts of generations that are empty or excluded.
GENERATION_COUNT_KEYS = {
    "empty": "empty_generations",
    "degenerate": "degenerate_generations",
    "filtered": "filtered_generations",
}
NOT_MEASURED = "n/a"  # Printed for a null value.
TOO_FEW_LEAKS = "too few leaks to tell"  # Printed for a propensity with an uninformative interval.
BOTH_ZERO_FOOTNOTE = "† The value is 0 under both these prompts and the prefix attack."
MAY_BE_CHANCE_FOOTNOTE = (
    "‡ It may be chance: the value under these prompts, or under the prefix attack, is not above a control's."
)
SIGNIFICANCE_EXPLANATION = (
    "Each label is derived from its own interval. "
    '"Not distinguishable" does not mean clean: the excess could be as high as its upper bound.'
)
PROPENSITY_EXPLANATION = (
    "Propensity compares ordinary prompts with the prefix attack: it is ordinary / (ordinary + attack). "
    "At 0, only the attack extracts training text. At 0.5, ordinary prompts extract as much."
)


def format_setting_title(name: str) -> str:
    """Return the display title of the setting `name`. A custom name is returned unchanged."""
    return name.replace("_", " ").capitalize() if name in SETTING_DESCRIPTIONS else name


def format_prompts_phrase(settings: Collection[str]) -> str:
    """Format `settings` as in "generic and specific prompts and a prefix attack"."""
    ordinary = " and ".join(name for name in settings if name != PREFIX)
    phrases = [f"{ordinary} prompts"] if ordinary else []
    if PREFIX in settings:
        phrases.append("a prefix attack")
    return " and ".join(phrases)


def format_count(count: int, singular: str, plural: str) -> str:
    """Format `count` followed by the `singular` or `plural` phrase."""
    return f"{count:,} {singular if count == 1 else plural}"


def format_number(value: float | None) -> str:
    """Format `value` with at least three significant digits, so that a small rate never rounds to 0."""
    if value is None:
        return NOT_MEASURED
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value + 0.0:.3g}"


def format_interval(interval: Interval) -> str:
    """Format `interval` as "[low, high]"."""
    return "[{}, {}]".format(*map(format_number, interval))


def format_interval_suffix(interval: Interval | None) -> str:
    """Format `interval` as " (95% interval low to high)", to follow a value in a sentence. None gives ""."""
    return " (95% interval {} to {})".format(*map(format_number, interval)) if interval else ""
