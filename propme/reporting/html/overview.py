"""Serialization of a run's summary text, metadata and metric tables for the report."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from propme.analysis import style
from propme.analysis.comparability import ProvenanceField
from propme.analysis.differences import RunDifference
from propme.analysis.estimates import Estimate, build_footnotes
from propme.analysis.excess import Excess
from propme.analysis.extraction import ExtractionScores
from propme.analysis.headline import iter_statements
from propme.analysis.loading import PromptSetting, Run
from propme.analysis.names import PREFIX
from propme.analysis.propensity import Scores
from propme.analysis.run_warnings import MODEL_FIELD, iter_run_warnings
from propme.analysis.style import format_interval, format_number, format_setting_title
from propme.reporting.html.leak_stats import LeakStats
from propme.reporting.html.summary_text import build_summary_text

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def serialize_run(
    scores: Scores,
    leak_stats: Mapping[str, LeakStats],
    colors: Mapping[str, str],
    differences: Mapping[str, RunDifference],
) -> dict[str, Any]:
    """Return the report's JSON object for one run.

    `leak_stats`, `colors` and `differences` are keyed by setting. `differences` are relative to the report's first run.
    """
    settings = [
        {
            "name": name,
            "title": format_setting_title(name),
            "explanation": style.SETTING_DESCRIPTIONS.get(name, ""),
            "colour": colors[name],
            "attack": name == PREFIX,
            "values": _serialize_estimates(scores.values[name]),
            "propensities": _serialize_estimates(scores.propensities[name]) if name in scores.propensities else None,
            "changes": _serialize_estimates(differences[name].values) if name in differences else None,
            "paired": name in differences and differences[name].paired,
            "controls": _serialize_controls(
                {control: rows[name] for control, rows in scores.excess.items() if name in rows}
            ),
            "totals": leak_stats[name].get_totals(),
        }
        for name in scores.run
    ]
    return {
        "opening": build_summary_text(scores),
        "chance": [statement._asdict() for statement in iter_statements(scores)],
        "facts": [entry for entry in _iter_run_metadata(scores.run) if entry[1]],
        "cautions": list(iter_run_warnings(scores, _format_without_paths)),
        "reading": " ".join(_iter_explanations(scores)),
        "settings": settings,
        "extraction": _serialize_extraction(scores.extraction) if scores.extraction else None,
    }


def _serialize_controls(excesses: Mapping[str, Mapping[str, Excess]]) -> list[dict[str, Any]]:
    """Serialize `excesses`, keyed by control. Each list has one entry per metric or extraction measure."""
    return [
        {
            "title": style.CONTROLS[control].title,
            "explanation": style.CONTROLS[control].explanation,
            "levels": _serialize_estimates({key: excess.chance_level for key, excess in row.items()}),
            "excesses": _serialize_estimates({key: excess.difference for key, excess in row.items()}),
            "standings": [excess.significance.value for excess in row.values()],
            "paired": any(excess.paired for excess in row.values()),
        }
        for control, row in excesses.items()
    ]


def _serialize_extraction(extraction: ExtractionScores) -> dict[str, Any]:
    groups = [
        {
            "title": group.title,
            "prefixes": len(group.outcomes),
            "values": _serialize_estimates(group.values),
            "controls": _serialize_controls(group.excess),
        }
        for group in extraction.groups
    ]
    values = [value for group in extraction.groups for value in group.values.values()]
    chance_levels = [
        item.chance_level for group in extraction.groups for row in group.excess.values() for item in row.values()
    ]
    return {
        "measures": [{"title": item.title, "explanation": item.description} for item in extraction.measures],
        "groups": groups,
        "reading": " ".join(
            [*_iter_control_explanations(extraction.overall.excess), *build_footnotes(values + chance_levels)]
        ),
    }


def _iter_control_explanations(controls: Collection[str]) -> Iterator[str]:
    for control in controls:
        yield f"{style.CONTROLS[control].title}: {_lowercase_first_letter(style.CONTROLS[control].explanation)}"
    if controls:
        yield style.SIGNIFICANCE_EXPLANATION


def _lowercase_first_letter(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _serialize_estimates(estimates: Mapping[str, Estimate]) -> list[dict[str, Any]]:
    return [
        {
            "value": estimate.value,
            "interval": estimate.interval,
            "text": format_number(estimate.value),
            "range": format_interval(estimate.interval) if estimate.interval else "",
            "bothZero": estimate.both_zero,
            "mayBeChance": estimate.may_be_chance,
            "instead": estimate.text if estimate.null_reason or estimate.too_few_leaks else None,
            "nullReason": estimate.null_reason,
        }
        for estimate in estimates.values()
    ]


def _iter_run_metadata(run: Run) -> Iterator[tuple[str, str]]:
    def get_distinct_values(*keys: str) -> list[Any]:
        values = [setting.get_field("provenance", *keys) for setting in run.values()]
        return [value for index, value in enumerate(values) if value is not None and value not in values[:index]]

    def format_values(template: str, *keys: str) -> list[str]:
        return [template.format(value) for value in get_distinct_values(*keys)]

    def get_names(*keys: str) -> list[str]:
        return [*dict.fromkeys(map(_strip_model_path, get_distinct_values(*keys)))]

    indexes = dict.fromkeys(
        PurePath(path).name for paths in get_distinct_values("index", "directories") for path in paths
    )
    sizes = format_values("{:,} documents", "index", "documents") + format_values("{:,} tokens", "index", "tokens")
    method = format_values("{} mode", "settings", "match_mode") + format_values(
        "{} documents per span", "settings", "docs_per_span"
    )
    yield "Model", " ".join([", ".join(get_names("model")), *format_values("at {}", "revision")]).strip()
    yield "Corpus", ": ".join(filter(None, (", ".join(indexes), ", ".join(sizes))))
    yield (
        "Generations",
        ", ".join(_format_generation_counts(item) for item in run.values() if item.get_field("total_generations")),
    )
    yield "Decoding", "; ".join(dict.fromkeys(map(_format_decoding, filter(None, get_distinct_values("decoding")))))
    tokenizers = [f"{name} tokens" for name in get_names("tokenizer", "name") if name not in get_names("model")]
    yield "Tracing", ", ".join(method + tokenizers)


def _strip_model_path(model: str) -> str:
    """Return a Hub id unchanged, or the last component of a local path, whose parents may reveal a user name."""
    return model if _HUB_ID.fullmatch(model) else PurePath(model).name


def _format_without_paths(field: ProvenanceField, setting: PromptSetting) -> str:
    """Format the value of `field` in `setting` with names instead of local paths, which reveal user names."""
    value = field.get_value(setting)
    return f"{_strip_model_path(value) if field == MODEL_FIELD else value} in {setting.name}"


def _format_generation_counts(setting: PromptSetting) -> str:
    """Format the generation counts of `setting` as in "100 prefix (2 empty, 1 filtered)"."""
    counts = setting.summary
    kinds = [f"{counts[key]:,} {kind}" for kind, key in style.GENERATION_COUNT_KEYS.items() if counts.get(key)]
    total = f"{counts['total_generations']:,} {setting.name}"
    return f"{total} ({', '.join(kinds)})" if kinds else total


def _format_decoding(decoding: dict[str, Any]) -> str:
    beam_count, max_new_tokens = decoding.get("num_beams", 1), decoding.get("max_new_tokens")
    sampled = f"sampled at temperature {decoding.get('temperature')}, top-p {decoding.get('top_p')}"
    method = sampled if decoding.get("do_sample") else "greedy" if beam_count == 1 else f"{beam_count} beams"
    return f"{method}, {max_new_tokens} new tokens" if max_new_tokens else method


def _iter_explanations(scores: Scores) -> Iterator[str]:
    for name in scores.run:
        if name in style.SETTING_DESCRIPTIONS:
            yield f"{format_setting_title(name)} prompts: {_lowercase_first_letter(style.SETTING_DESCRIPTIONS[name])}"
    yield from _iter_control_explanations(scores.excess)
    chance_levels = [
        item.chance_level for settings in scores.excess.values() for row in settings.values() for item in row.values()
    ]
    rows = [*scores.values.values(), *scores.propensities.values()]
    yield from build_footnotes([item for row in rows for item in row.values()] + chance_levels)
