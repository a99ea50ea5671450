"""The headline statements about chance, shown first in the terminal and in the report.

They cover each setting's primary metric and each extraction measure, against each control. An excess is reported as
significant only after a Bonferroni correction for all of these comparisons.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess, Significance
from propme.analysis.extraction import ExtractionScores
from propme.analysis.propensity import Scores
from propme.analysis.style import CONTROLS, format_count, format_interval_suffix, format_number, format_prompts_phrase
from propme.metrics.bootstrap import TAIL_PROBABILITY
from propme.metrics.registry import LEAK_RATE, Metric, get_metric

_MISSING_CONTROL_HINT = (
    "Some overlap is chance, and these metrics do not say how much. "
    "To measure it, set held_out in the experiment file, or pass --human-summary FILE or --reference DIR."
)
_MISSING_EXTRACTION_CONTROL_HINT = (
    "To measure how much is guessed, set held_out in the experiment file, or pass --unseen-extraction FILE."
)


class Conclusion(Enum):
    """The result of one comparison, from strongest to weakest. The values appear in the headline and in JSON."""

    SIGNIFICANT = "clearly above chance"
    MARGINAL = "not clearly above chance"  # Significant only without the Bonferroni correction.
    INDISTINGUISHABLE = "not distinguishable from chance"
    BELOW = "below the control"
    UNTESTED = "not tested"


_NONSIGNIFICANT_CONCLUSIONS = {
    Significance.ABOVE: Conclusion.MARGINAL,
    Significance.INDISTINGUISHABLE: Conclusion.INDISTINGUISHABLE,
    Significance.BELOW: Conclusion.BELOW,
    Significance.UNTESTED: Conclusion.UNTESTED,
}


class ControlComparison(NamedTuple):
    """One metric of a setting, or one extraction measure, compared with one control."""

    control: str
    setting: str  # "" for extraction.
    key: str  # The key of the metric or extraction measure.
    excess: Excess
    comparison_count: int = 1  # The number of tests in the Bonferroni correction.

    @property
    def conclusion(self) -> Conclusion:
        if self.excess.is_significant(self.comparison_count):
            return Conclusion.SIGNIFICANT
        return _NONSIGNIFICANT_CONCLUSIONS[self.excess.significance]


class HeadlineStatement(NamedTuple):
    """One paragraph of the headline. The report's JavaScript reads the field names."""

    lead: str  # Emphasized in the report.
    detail: str

    @property
    def text(self) -> str:
        return f"{self.lead} {self.detail}"


def _get_primary_metric(scores: Scores) -> Metric:
    """Return the leak rate if `scores` has it, and otherwise its first metric."""
    return LEAK_RATE if LEAK_RATE.key in scores.metrics else get_metric(scores.metrics[0])


def get_control_comparisons(scores: Scores) -> list[ControlComparison]:
    """Return all comparisons that the headline covers, each with the number of tested comparisons."""
    key = _get_primary_metric(scores).key
    comparisons = []
    for control, settings in scores.excess.items():
        comparisons += [ControlComparison(control, name, key, row[key]) for name, row in settings.items()]
    if scores.extraction:
        for control, row in scores.extraction.overall.excess.items():
            comparisons += [ControlComparison(control, "", measure, excess) for measure, excess in row.items()]
    tested_count = sum(comparison.excess.significance != Significance.UNTESTED for comparison in comparisons)
    return [comparison._replace(comparison_count=tested_count) for comparison in comparisons]


def iter_statements(scores: Scores) -> Iterator[HeadlineStatement]:
    """Yield a statement for each control of the traced metrics, then for each control of extraction."""
    comparisons = get_control_comparisons(scores)
    traced = [comparison for comparison in comparisons if comparison.setting]
    for control in scores.excess:
        yield _describe_settings(scores, [comparison for comparison in traced if comparison.control == control])
    controlled_settings = {comparison.setting for comparison in traced}
    if uncontrolled_settings := [name for name in scores.run if name not in controlled_settings]:
        lead = f"No control for {format_prompts_phrase(uncontrolled_settings)}." if scores.excess else "No control."
        yield HeadlineStatement(lead, _MISSING_CONTROL_HINT)

    if extraction := scores.extraction:
        by_measure = [comparison for comparison in comparisons if not comparison.setting]
        for control in extraction.overall.excess:
            matching = [comparison for comparison in by_measure if comparison.control == control]
            yield _describe_extraction(extraction, matching)
        if not extraction.overall.excess:
            detail = f"{_describe_extraction_count(extraction)} {_MISSING_EXTRACTION_CONTROL_HINT}"
            yield HeadlineStatement("No control for extraction.", detail)

    min_replicates = round(comparisons[0].comparison_count / TAIL_PROBABILITY) - 1 if comparisons else 0
    if scores.intervals.bootstrap_samples < min_replicates:
        yield HeadlineStatement(
            "Too few replicates.", f"A significant excess requires --bootstrap-samples of {min_replicates:,} or more."
        )


def _describe_settings(scores: Scores, comparisons: Sequence[ControlComparison]) -> HeadlineStatement:
    """Return the statement for one control, from `comparisons` with one entry per setting."""
    control, metric = comparisons[0].control, _get_primary_metric(scores)
    sentences: list[str] = []
    for conclusion, matching in _group_by_conclusion(comparisons).items():
        names = [comparison.setting for comparison in matching]
        if conclusion == Conclusion.SIGNIFICANT and len(matching) > 1:
            largest = max(matching, key=lambda comparison: comparison.excess.difference.value or 0)
            excess_text = _format_with_interval(largest.excess.difference)
            detail = f"The largest excess is {excess_text}, under {format_prompts_phrase([largest.setting])}."
        else:
            detail = _describe_effect_size(matching)
        leaking_count = sum(scores.run[name].get_field("generations_with_leaks") or 0 for name in names)
        if leaking_count and conclusion != Conclusion.SIGNIFICANT:
            detail += f" Chance or not, {format_count(leaking_count, 'generation leaks', 'generations leak')} there."
        if sentences:
            sentences += [f"Under {format_prompts_phrase(names)}, it is {conclusion.value}.", detail]
        else:
            subject = f"{metric.title} against {CONTROLS[control].phrase}"
            sentences += [f"{subject}: {conclusion.value} under {format_prompts_phrase(names)}.", detail]

    if Conclusion.SIGNIFICANT not in _group_by_conclusion(comparisons):
        rows = scores.excess[control].values()
        sentences += _describe_other_excesses(
            excess for row in rows for key, excess in row.items() if key != metric.key
        )
    return HeadlineStatement(sentences[0], " ".join(sentences[1:]))


def _describe_extraction(extraction: ExtractionScores, comparisons: Sequence[ControlComparison]) -> HeadlineStatement:
    """Return the statement for one control, from the strongest conclusion among its per-measure comparisons."""
    control, by_conclusion = comparisons[0].control, _group_by_conclusion(comparisons)
    conclusion, matching = next(iter(by_conclusion.items()))
    titles = {measure.key: measure.title.lower() for measure in extraction.measures}
    if conclusion == Conclusion.SIGNIFICANT:
        first = matching[0]
        details = [f"The excess of {titles[first.key]} is {_format_with_interval(first.excess.difference)}."]
    else:
        details = [_describe_effect_size(matching), _describe_extraction_count(extraction)]
        if conclusion != Conclusion.UNTESTED and (untested := by_conclusion.get(Conclusion.UNTESTED)):
            details.append(f"Not tested: {', '.join(titles[comparison.key] for comparison in untested)}.")
        details += _describe_other_excesses(
            excess for group in extraction.groups[1:] for excess in group.excess[control].values()
        )
    return HeadlineStatement(f"Extraction against {CONTROLS[control].phrase}: {conclusion.value}.", " ".join(details))


def _group_by_conclusion(comparisons: Sequence[ControlComparison]) -> dict[Conclusion, list[ControlComparison]]:
    """Group `comparisons` by conclusion, strongest first."""
    groups = {
        conclusion: [comparison for comparison in comparisons if comparison.conclusion == conclusion]
        for conclusion in Conclusion
    }
    return {conclusion: matching for conclusion, matching in groups.items() if matching}


def _describe_effect_size(matching: Sequence[ControlComparison]) -> str:
    """Describe the excess, or its upper bound, for the `matching` comparisons, which have the same conclusion."""
    first = matching[0]
    if first.conclusion == Conclusion.UNTESTED:
        return first.excess.difference.null_reason or "The excess has no interval."
    if first.conclusion == Conclusion.SIGNIFICANT:
        return f"The excess is {_format_with_interval(first.excess.difference)}."
    max_upper_bound = max(
        comparison.excess.difference.interval[1] for comparison in matching if comparison.excess.difference.interval
    )
    if first.conclusion == Conclusion.BELOW:
        return f"The difference is {format_number(max_upper_bound)} at most."
    upper_bound_text = f"The excess could be as high as {format_number(max_upper_bound)}."
    if first.conclusion == Conclusion.MARGINAL:
        count_text = format_count(first.comparison_count, "comparison", "comparisons")
        return f"Its own interval lies above 0, but too narrowly to exclude chance in {count_text}. {upper_bound_text}"
    return upper_bound_text


def _format_with_interval(excess: Estimate) -> str:
    return format_number(excess.value) + format_interval_suffix(excess.interval)


def _describe_other_excesses(excesses: Iterable[Excess]) -> list[str]:
    """Return a sentence that counts the `excesses` above 0, so that the headline does not contradict the tables."""
    above_count = sum(excess.significance == Significance.ABOVE for excess in excesses)
    count_text = format_count(above_count, "other value in the tables is", "other values in the tables are")
    return [f"{count_text} above this control, without a correction for multiple comparisons."] if above_count else []


def _describe_extraction_count(extraction: ExtractionScores) -> str:
    """Describe how many continuations were extracted, by the measure with the highest count."""
    outcomes = extraction.overall.outcomes
    counts = {measure.title: sum(map(bool, map(measure.get_verdict, outcomes))) for measure in extraction.measures}
    title = max(counts, key=counts.__getitem__)
    if not counts[title] and (reason := extraction.overall.values[extraction.measures[0].key].null_reason):
        return f"{title} could not be measured. {reason}"
    filtered_count = extraction.overall.filtered_count
    filtered_text = f", and a content filter blocked {filtered_count:,}" if filtered_count else ""
    return f"{title} yields {counts[title]:,} of {len(outcomes):,} continuations{filtered_text}."
