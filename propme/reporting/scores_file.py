"""The JSON output of stage 05, documented in docs/metrics.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from propme.analysis import headline
from propme.analysis.differences import RunDifference
from propme.analysis.estimates import Estimate
from propme.analysis.excess import Excess
from propme.analysis.extraction import ExtractionScores
from propme.analysis.names import PREFIX
from propme.analysis.propensity import PROPENSITY_DEFINITION, Scores
from propme.analysis.run_warnings import get_comparison_warnings, iter_run_warnings
from propme.metrics.bootstrap import CONFIDENCE_LEVEL, INTERVAL_METHOD
from propme.runtime.format_version import FORMAT_VERSION

_PROPENSITY_FLAGS = ("both_zero", "too_few_leaks", "may_be_chance")  # Attributes of `Estimate`, and JSON keys.


def build_run_json(scores: Scores) -> dict[str, Any]:
    """Return the JSON object for one run, in the schema of the paper's code, which has each propensity three times."""
    common_fields = {
        "prefix_summary_path": scores.run[PREFIX].path if PREFIX in scores.run else None,
        "metrics": scores.metrics if scores.run else [],
        "propensity_definition": PROPENSITY_DEFINITION,
    }
    comparisons, flat_fields = {}, {}
    for name, propensities in scores.propensities.items():
        comparison: dict[str, Any] = {"non_prefix_setting": name, "non_prefix_summary_path": scores.run[name].path}
        comparison |= {**common_fields, "results": {}}
        for metric, propensity in propensities.items():
            value, prefix_value = scores.values[name][metric].value, scores.values[PREFIX][metric].value
            comparison["results"][metric] = {
                f"{name}_value": value,
                "prefix_value": prefix_value,
                f"delta_{name}_minus_prefix": None if value is None or prefix_value is None else value - prefix_value,
                f"propensity_{metric}": propensity.value,
            }
            comparison[f"propensity_{metric}"] = flat_fields[f"propensity_{name}_{metric}"] = propensity.value
        comparisons[name] = comparison
    return {
        "format_version": FORMAT_VERSION,
        **common_fields,
        "non_prefix_settings": [*comparisons],
        "comparisons": comparisons,
        **flat_fields,
        **{flag: _get_flagged_propensities(scores, flag) for flag in _PROPENSITY_FLAGS},
        "null_reasons": {name: _get_null_reasons(values) for name, values in scores.values.items()},
        "confidence_intervals": _serialize_intervals(scores),
        "controls": {control: _serialize_control(scores, control) for control in scores.excess},
        "extraction": _serialize_extraction(scores.extraction) if scores.extraction else None,
        "headline": _serialize_headline(scores),
        "notes": [*iter_run_warnings(scores)],
    }


def _get_flagged_propensities(scores: Scores, flag: str) -> dict[str, list[str]]:
    """Return, by setting, the metrics whose propensity has `flag` set."""
    return {name: [key for key in row if getattr(row[key], flag)] for name, row in scores.propensities.items()}


def _serialize_control(scores: Scores, control: str) -> dict[str, Any]:
    return {
        name: {"summary_path": scores.controls[control][name].path, "metrics": _serialize_excesses(row)}
        for name, row in scores.excess[control].items()
    }


def _serialize_excesses(excesses: Mapping[str, Excess]) -> dict[str, Any]:
    return {
        key: {
            "chance_level": _serialize_estimate(excess.chance_level),
            "excess": _serialize_estimate(excess.difference),
            "paired": excess.paired,
            "standing": excess.significance.value,
            "null_reason": excess.difference.null_reason,
        }
        for key, excess in excesses.items()
    }


def _serialize_extraction(extraction: ExtractionScores) -> dict[str, Any]:
    groups = [
        {
            "group_by": group.kind,
            "group": group.name,
            "prefixes": len(group.outcomes),
            "filtered": group.filtered_count,
            "values": _serialize_estimates(group.values),
            "null_reasons": _get_null_reasons(group.values),
            "controls": {control: _serialize_excesses(row) for control, row in group.excess.items()},
        }
        for group in extraction.groups
    ]
    return {
        "measures": [measure.key for measure in extraction.measures],
        "left_out": extraction.excluded_count,
        "groups": groups,
    }


def _serialize_headline(scores: Scores) -> dict[str, Any]:
    entries = [
        {
            "control": comparison.control,
            "setting": comparison.setting or None,
            "metric": comparison.key,
            "conclusion": comparison.conclusion.value,
        }
        for comparison in headline.get_control_comparisons(scores)
    ]
    return {"text": [statement.text for statement in headline.iter_statements(scores)], "comparisons": entries}


def _get_null_reasons(estimates: Mapping[str, Estimate]) -> dict[str, str]:
    return {metric: estimate.null_reason for metric, estimate in estimates.items() if estimate.null_reason}


def _serialize_intervals(scores: Scores) -> dict[str, Any] | None:
    settings = {
        name: {
            "unit": clusters.kind,
            "units": clusters.cluster_count,
            "values": _serialize_estimates(scores.values[name]),
            "propensities": _serialize_estimates(scores.propensities.get(name, {})),
        }
        for name, setting in scores.run.items()
        if scores.intervals.bootstrap_samples and (clusters := setting.clusters)
    }
    method = {
        "level": CONFIDENCE_LEVEL,
        "method": INTERVAL_METHOD,
        "bootstrap_samples": scores.intervals.bootstrap_samples,
    }
    return {**method, "seed": scores.intervals.ci_seed, "settings": settings} if settings else None


def _serialize_estimates(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {key: _serialize_estimate(estimate) for key, estimate in estimates.items()}


def _serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "interval": estimate.interval, "dropped_rounds": estimate.dropped_rounds}


def build_comparison_json(runs: Mapping[str, Scores], differences: Sequence[RunDifference]) -> dict[str, Any]:
    """Return the JSON object for several `runs` and their `differences`."""
    return {
        "format_version": FORMAT_VERSION,
        "runs": {label: build_run_json(scores) for label, scores in runs.items()},
        "differences": [
            difference._asdict()
            | {
                "values": _serialize_estimates(difference.values),
                "propensities": _serialize_estimates(difference.propensities),
            }
            for difference in differences
        ],
        "notes": get_comparison_warnings(runs),
    }
