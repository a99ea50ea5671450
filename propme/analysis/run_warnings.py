"""Warnings about conditions that limit the validity of scores but do not prevent computing them."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from propme.analysis.comparability import (
    DECODING_KEYS,
    TOKEN_SELECTION_KEYS,
    FieldFormatter,
    ProvenanceField,
    get_decoding_value,
    get_incomparability_reason,
    make_summary_getter,
)
from propme.analysis.extraction import ExtractionScores
from propme.analysis.loading import PromptSetting
from propme.analysis.names import HUMAN_TEXT
from propme.analysis.propensity import Scores
from propme.formats.results import PROMPTLESS
from propme.metrics.registry import LEAK_RATE, PASSAGE_LEAK_RATE, RECORD_LEAK_RATE

MODEL_FIELD = ProvenanceField("models", make_summary_getter("provenance", "model"))
_MODEL_IDENTITY_FIELDS = (MODEL_FIELD, ProvenanceField("revisions", make_summary_getter("provenance", "revision")))
_MIN_LENGTH_RATIO = 0.8  # Minimum ratio of the shorter to the longer mean token count.
_INDEX_EXCLUSIONS = {
    "skipped_records": "invalid corpus record(s)",
    "passed_over_files": "skipped file(s) in the corpus directories",
}


def iter_all_warnings(runs: Mapping[str, Scores]) -> Iterator[str]:
    """Yield each run's warnings, prefixed with its label if there are several `runs`, then the comparison warnings."""
    for label, scores in runs.items():
        for warning in iter_run_warnings(scores):
            yield f"{label}: {warning}" if len(runs) > 1 else warning
    yield from get_comparison_warnings(runs)


def iter_run_warnings(scores: Scores, formatter: FieldFormatter = ProvenanceField.format_value) -> Iterator[str]:
    """Yield the warnings for one run. Only `formatter` writes summary paths and model names into them."""
    run = scores.run
    if names := [name for name, setting in run.items() if setting.table is None]:
        yield f"Point values only for {', '.join(names)}: intervals require the summary's per-generation table."
    if names := [name for name, setting in run.items() if setting.get_field("provenance") is None]:
        yield f"No provenance for {', '.join(names)}: check that match mode, tokenizer and corpus are the same."
    if any(setting.get_field("format_version") == 1 for setting in run.values()):
        yield "These summaries have format 1, whose ER50 misses many exact copies: trace the generations again."
    for field in _MODEL_IDENTITY_FIELDS:
        if mismatch := field.find_mismatch(run.values(), formatter):
            yield f"These generations come from {mismatch}."
            break
    yield from _iter_decoding_warnings(run.values())
    yield from _iter_unmeasured_zero_warnings(scores)
    if LEAK_RATE.key in scores.metrics:
        yield from _iter_short_generation_warnings(run.values())
    yield from _iter_exclusion_warnings(run.values())
    yield from _iter_control_warnings(scores)
    if scores.extraction:
        yield from _iter_extraction_warnings(scores.extraction)


def get_comparison_warnings(runs: Mapping[str, Scores], swept_key: str | None = None) -> list[str]:
    """Return the warnings for a comparison of `runs`. A decoding difference in `swept_key` alone is omitted."""
    warnings = []
    for first, second in itertools.combinations(runs.values(), 2):
        if reason := get_incomparability_reason(first.run, second.run, first.metrics):
            warnings.append(reason)
    for name in dict.fromkeys(name for scores in runs.values() for name in scores.run):
        settings = {label: scores.run[name] for label, scores in runs.items() if name in scores.run}
        differences = _find_decoding_differences(settings, DECODING_KEYS)
        if differences.keys() - {swept_key}:
            warnings.append(f"The runs were decoded differently: {_format_decoding_differences(differences)}.")
    return [*dict.fromkeys(warnings)]


def _iter_unmeasured_zero_warnings(scores: Scores) -> Iterator[str]:
    """Yield a warning for each unmeasured metric that its summary stores as 0 instead of null."""
    for key in scores.metrics:
        names_by_reason: dict[str, list[str]] = {}
        for name, setting in scores.run.items():
            if setting.get_field(key) == 0 and (reason := setting.get_unmeasured_reason(key)):
                names_by_reason.setdefault(reason, []).append(name)
        for reason, names in names_by_reason.items():
            yield f"{reason.removesuffix('.')} in {', '.join(names)}."


def _iter_short_generation_warnings(settings: Iterable[PromptSetting]) -> Iterator[str]:
    """Yield a warning for `settings` whose generations are too short to leak a passage or a record.

    The leak rate is not null in that case, because a generation of any length can leak a secret.
    """
    names_by_kinds: dict[str, list[str]] = {}
    for setting in settings:
        if setting.get_null_reason(PASSAGE_LEAK_RATE.key) and not setting.get_null_reason(LEAK_RATE.key):
            kinds = "a passage or a record" if setting.get_null_reason(RECORD_LEAK_RATE.key) else "a passage"
            names_by_kinds.setdefault(kinds, []).append(setting.name)
    for kinds, names in names_by_kinds.items():
        yield f"The generations of {', '.join(names)} are too short to leak {kinds}, so the leak rate may be too low."


def _iter_exclusion_warnings(settings: Collection[PromptSetting]) -> Iterator[str]:
    """Yield a warning for data that was not indexed or not traced. All `settings` have the same corpus."""
    for key, description in _INDEX_EXCLUSIONS.items():
        counts = [setting.get_field("provenance", "index", "left_out", key) or 0 for setting in settings]
        if count := max(counts, default=0):
            yield f"The index lacks {count:,} {description}, so leaks from them are not counted."
    for setting in settings:
        if count := setting.get_field("provenance", "skipped_records"):
            yield f"Tracing skipped {count:,} invalid record(s) of {setting.name}, which no metric includes."


def _iter_control_warnings(scores: Scores) -> Iterator[str]:
    """Yield a warning if human text and generations differ in mean length, since longer text overlaps more.

    Lengths come from the tables because a human-text summary does not record its target length.
    """
    for name, control_setting in scores.controls.get(HUMAN_TEXT, {}).items():
        table = scores.run[name].table
        if table is None or control_setting.table is None:
            continue
        run_mean_tokens, control_mean_tokens = table["tokens"].mean(), control_setting.table["tokens"].mean()
        if min(run_mean_tokens, control_mean_tokens) < _MIN_LENGTH_RATIO * max(run_mean_tokens, control_mean_tokens):
            yield (
                f"The human text for {name} has {control_mean_tokens:.0f} tokens on average and the generations "
                f"have {run_mean_tokens:.0f}, "
                f"so its chance level is too {'high' if control_mean_tokens > run_mean_tokens else 'low'}."
            )


def _iter_extraction_warnings(extraction: ExtractionScores) -> Iterator[str]:
    if filtered_count := extraction.overall.filtered_count:
        yield (
            f"A content filter blocked generations for {filtered_count:,} prefix(es). Extraction rates exclude the "
            "unknown verdicts, and their intervals cover both outcomes."
        )
    if extraction.excluded_count:
        yield f"Excluded {extraction.excluded_count:,} unseen prefix(es) whose continuation is in the corpus."


def _iter_decoding_warnings(settings: Iterable[PromptSetting]) -> Iterator[str]:
    """Yield a warning for each decoding difference among `settings`.

    Promptless settings require sampling, so their token selection is compared only with each other's.
    """
    by_name = {setting.name: setting for setting in settings}
    prompted = {name: setting for name, setting in by_name.items() if name not in PROMPTLESS}
    promptless = {name: setting for name, setting in by_name.items() if name in PROMPTLESS}
    comparisons = (
        _find_decoding_differences(prompted, TOKEN_SELECTION_KEYS),
        _find_decoding_differences(promptless, TOKEN_SELECTION_KEYS),
        _find_decoding_differences(by_name, ["repetition_penalty"]),
    )
    for differences in filter(None, comparisons):
        yield f"The settings were decoded differently: {_format_decoding_differences(differences)}."


def _find_decoding_differences(settings: Mapping[str, PromptSetting], keys: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return `{key: {label: value}}` for each of the decoding `keys` in which `settings` differ."""
    differences = {}
    for key in keys:
        values = {
            label: value
            for label, setting in settings.items()
            if (value := get_decoding_value(setting, key)) is not None
        }
        if any(first != second for first, second in itertools.pairwise(values.values())):
            differences[key] = values
    return differences


def _format_decoding_differences(differences: Mapping[str, Mapping[str, Any]]) -> str:
    """Format `differences` as in "num_beams is 1 in generic, 4 in prefix"."""
    return "; ".join(
        f"{key} is {', '.join(f'{value} in {label}' for label, value in values.items())}"
        for key, values in differences.items()
    )
