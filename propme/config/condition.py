"""The condition of --fail-if, such as `generic.leak_rate.high > 0.01 or extraction.exact > 0`."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from propme.errors import PropMeError

EXTRACTION, COUNTS, MEMBERSHIP = "extraction", "counts", "membership"  # An operand starts with one, or with a setting.
VERDICT_SCOPES = (COUNTS, MEMBERSHIP)  # Only a verdict has these.
_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_COMPARISON = re.compile(r"([\w-]+(?:\.\w+)+)\s*([<>=!]=|[<>])\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)(%?)")


class ThresholdComparison(NamedTuple):
    """A comparison of a metric with a constant."""

    name: tuple[str, ...]  # The metric's path, such as ("generic", "leak_rate", "high").
    operator: str
    threshold: float

    def evaluate(self, value: float | None) -> bool | None:
        return None if value is None else _OPERATORS[self.operator](value, self.threshold)


class ConditionResult(NamedTuple):
    """The truth value of a condition, with a message that lists its metric values."""

    is_true: bool | None  # None if it depends on a metric that could not be measured.
    message: str


class Condition:
    """Comparisons joined by `and` and `or`, where `and` has higher precedence."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self._conjunctions = [
            [*map(self._parse_comparison, conjunction.split(" and "))] for conjunction in self.text.split(" or ")
        ]
        self.comparisons = [comparison for conjunction in self._conjunctions for comparison in conjunction]

    def _parse_comparison(self, text: str) -> ThresholdComparison:
        match = _COMPARISON.fullmatch(text)
        if not match:
            raise PropMeError(
                f"--fail-if cannot parse {text!r}; write comparisons such as generic.leak_rate.high > 0.01, "
                "joined by `and` or `or`"
            )
        name, operator_symbol, threshold, percent = match.groups()
        return ThresholdComparison(tuple(name.split(".")), operator_symbol, float(threshold) / (100 if percent else 1))

    def evaluate(self, get_metric_value: Callable[[tuple[str, ...]], float | None]) -> ConditionResult:
        """Evaluate the condition without short-circuiting, so that every misspelled metric name is detected."""
        values = {comparison.name: get_metric_value(comparison.name) for comparison in self.comparisons}
        outcomes = [[term.evaluate(values[term.name]) for term in conjunction] for conjunction in self._conjunctions]
        if any(all(conjunction) for conjunction in outcomes):
            is_true, verb = True, "holds"
        elif all(False in conjunction for conjunction in outcomes):
            is_true, verb = False, "does not hold"
        else:
            is_true, verb = None, "cannot be decided"
        value_descriptions = (f"{'.'.join(name)} {_format_value(value)}" for name, value in values.items())
        return ConditionResult(is_true, f"The condition {self.text} {verb}: {', '.join(value_descriptions)}.")


def _format_value(value: float | None) -> str:
    return "could not be measured" if value is None else f"is {value:.4g}"
