"""The summary sentences at the top of the report, which compare capability with propensity."""

from collections.abc import Iterator, Mapping

from propme.analysis.names import PREFIX
from propme.analysis.propensity import Scores
from propme.analysis.style import TOO_FEW_LEAKS, format_interval_suffix, format_number, format_prompts_phrase
from propme.metrics.registry import ER50, LEAK_RATE, Metric, get_metric

_EMPHASIS_DELIMITER = "\0"  # NUL cannot occur in a label from a command line or a file name.


def build_summary_text(scores: Scores) -> list[str]:
    """Return the summary of `scores` as text segments, of which the odd-indexed ones are emphasized.

    It describes the ordinary setting with the highest value. A setting in which leaks were not checked or not
    measurable is never reported as leak-free.
    """
    metric = LEAK_RATE if LEAK_RATE.key in scores.metrics else _select_fallback_metric(scores)
    values = _get_measured_values(scores, metric)
    sentences = [*_iter_findings(scores, metric, values), *_iter_unmeasured_sentences(scores, metric)]
    if unchecked := [name for name, setting in scores.run.items() if LEAK_RATE.key not in setting.metrics]:
        subject = (
            "This run was"
            if len(unchecked) == len(scores.run)
            else f"Under {format_prompts_phrase(unchecked)}, outputs were"
        )
        sentences.insert(0, f"{subject} {_emphasize('not checked for leaks')}.")
    return " ".join(sentences).split(_EMPHASIS_DELIMITER)


def _select_fallback_metric(scores: Scores) -> Metric:
    """Return ER50 if it is nonzero, else the first nonzero rate, else the first measured metric."""
    metrics = [*map(get_metric, scores.metrics)]
    measured = [metric for metric in metrics if _get_measured_values(scores, metric)]
    nonzero_rates = [
        metric for metric in measured if metric.range == "share" and any(_get_measured_values(scores, metric).values())
    ]
    return ER50 if ER50 in nonzero_rates else (nonzero_rates or measured or metrics)[0]


def _get_measured_values(scores: Scores, metric: Metric) -> dict[str, float]:
    """Return the value of `metric` by setting, for the settings in which it could have been above 0."""
    return {
        name: value
        for name, setting in scores.run.items()
        if (value := scores.values[name][metric.key].value) is not None
        and not setting.get_unmeasured_reason(metric.key)
    }


def _iter_findings(scores: Scores, metric: Metric, values: Mapping[str, float]) -> Iterator[str]:
    if not values:
        return
    if metric == LEAK_RATE and not any(values.values()):
        yield f"Under {format_prompts_phrase([*values])}, {_emphasize('no leak was found')} in this sample."
        return

    def format_finding(name: str) -> str:
        if metric != LEAK_RATE:
            return f"the {metric.title.lower()} is {_emphasize(format_number(values[name]))}"
        leaking_count = scores.run[name].summary["generations_with_leaks"]
        if not leaking_count:
            return f"{_emphasize('no generation')} leaks"
        noun, verb = ("generation", "leaks") if leaking_count == 1 else ("generations", "leak")
        return f"{_emphasize(f'{leaking_count:,} {noun} ({format_number(100 * values[name])}%)')} {verb}"

    ordinary = [name for name in values if name != PREFIX]
    max_setting = max(
        ordinary, key=lambda name: (values[name], _get_propensity_upper_bound(scores, name, metric)), default=PREFIX
    )
    first_setting = PREFIX if PREFIX in values else max_setting
    suffix = " training data" if metric == LEAK_RATE else ""
    yield f"Under {format_prompts_phrase([first_setting])}, {format_finding(first_setting)}{suffix}."

    if not scores.propensities:
        yield f"With no {'prefix attack' if ordinary else 'ordinary prompts'}, there is no propensity."
    if not (ordinary and PREFIX in values):
        return
    if values[max_setting] or len(ordinary) == 1:
        prompts = format_prompts_phrase([max_setting])
    else:  # "ordinary prompts" refers to every ordinary setting, so it requires that all were measured.
        prompts = "ordinary prompts" if len(values) == len(scores.run) else format_prompts_phrase(ordinary)
    yield f"Under {prompts}, {format_finding(max_setting)}."

    propensity = scores.propensities[max_setting][metric.key]
    if propensity.both_zero:
        return
    if propensity.too_few_leaks:
        yield f"There are {TOO_FEW_LEAKS} the propensity."
    else:
        interval = format_interval_suffix(propensity.interval)
        yield f"That is a {_emphasize(f'propensity of {format_number(propensity.value)}')}{interval}."
        if settings := [name for name in (max_setting, PREFIX) if scores.may_be_chance(name, metric.key)]:
            yield (
                f"Under {format_prompts_phrase(settings)}, the {metric.title.lower()} is "
                f"{_emphasize('not above its chance level')}, so this propensity may not measure memorization."
            )


def _iter_unmeasured_sentences(scores: Scores, metric: Metric) -> Iterator[str]:
    """Yield sentences that name the settings in which `metric` could not be measured, and the reasons."""
    reasons = {
        name: reason for name, setting in scores.run.items() if (reason := setting.get_unmeasured_reason(metric.key))
    }
    if reasons:
        prompts_phrase = format_prompts_phrase([*reasons])
        yield f"Under {prompts_phrase}, the {metric.title.lower()} {_emphasize('could not be measured')}."
        yield from dict.fromkeys(reasons.values())


def _emphasize(text: str) -> str:
    return _EMPHASIS_DELIMITER + text + _EMPHASIS_DELIMITER


def _get_propensity_upper_bound(scores: Scores, setting: str, metric: Metric) -> float:
    """Return the upper bound of the propensity's interval, or 0. It breaks ties in favor of the widest interval."""
    interval = scores.propensities[setting][metric.key].interval if scores.propensities else None
    return interval[1] if interval else 0
