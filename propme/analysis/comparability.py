"""Checks that summaries were produced with the same parameters before their metrics are compared."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from propme.analysis.loading import PromptSetting, Run
from propme.analysis.names import UNSEEN_PREFIXES
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionFile
from propme.formats.known_values import PROVENANCE_KEY
from propme.metrics.registry import Dependency, get_metric

_SAMPLING_KEYS = ("temperature", "top_p", "top_k")
TOKEN_SELECTION_KEYS = ("do_sample", *_SAMPLING_KEYS, "num_beams")
DECODING_KEYS = (*TOKEN_SELECTION_KEYS, "repetition_penalty")
_SWEPT_HINT = ", or pass --swept if the difference is intentional"
# Keys of `ExtractionFile.config` that must match between a run and its control.
_EXTRACTION_CONFIG_KEYS = (*_SAMPLING_KEYS, "max_edit_share", "samples", "continuation_tokens")


class ProvenanceField(NamedTuple):
    """A provenance value of a summary that must be equal across the compared settings."""

    name: str  # Follows the word "different" in messages.
    get_value: Callable[[PromptSetting], Any]  # Returns None if the summary does not record the value.
    hint: str = "trace both with the same parameters"
    get_label: Callable[[PromptSetting], Any] | None = None  # Returns a readable name for a value such as a hash.

    def format_value(self, setting: PromptSetting) -> str:
        label = self.get_label(setting) if self.get_label else None
        value = f"{self.get_value(setting)} ({label})" if label else self.get_value(setting)
        return f"{value} in {setting.path}"

    def find_mismatch(
        self, settings: Iterable[PromptSetting], formatter: "FieldFormatter" = format_value
    ) -> str | None:
        """Describe the first two `settings` that differ in this field, each with `formatter`, or return None.

        A setting that does not record the field is skipped.
        """
        candidates = [setting for setting in settings if self.get_value(setting) is not None]
        for other in candidates[1:]:
            if self.get_value(other) != self.get_value(candidates[0]):
                return f"different {self.name}: {formatter(self, candidates[0])}, {formatter(self, other)}"
        return None


FieldFormatter = Callable[[ProvenanceField, PromptSetting], str]


def make_summary_getter(*keys: str) -> Callable[[PromptSetting], Any]:
    """Return a function that reads the nested summary field `keys` from a setting."""
    return lambda setting: setting.get_field(*keys)


def get_decoding_value(setting: PromptSetting, key: str) -> Any:
    """Return the decoding parameter `key` of `setting`, or None if it was not recorded or had no effect."""
    if key in _SAMPLING_KEYS and not setting.get_field("provenance", "decoding", "do_sample"):
        return None
    return setting.get_field("provenance", "decoding", key)


def _get_unigram_table_type(setting: PromptSetting) -> str | None:
    """Return the type of unigram table that ranked the spans, or None if `setting` has no provenance.

    The tables published by the paper's authors hold token ids instead of counts, and so select different spans.
    """
    if setting.get_field("provenance") is None:
        return None
    return "token ids" if setting.get_field("provenance", "unigram_table") == "token ids" else "token counts"


def _get_secret_patterns(setting: PromptSetting) -> list[str] | None:
    """Return the distinct secret patterns, sorted because their order does not affect detection."""
    patterns = setting.get_field("provenance", "settings", "secrets")
    return None if patterns is None else sorted(set(patterns))


def _get_leak_definition(setting: PromptSetting) -> int | None:
    """Return the version of the leak definition. A provenance without one is of version 1."""
    provenance = setting.get_field("provenance")
    return None if provenance is None else provenance.get("leak_definition", 1)


def _get_allowed_values(setting: PromptSetting) -> list[str] | None:
    settings = setting.get_field("provenance", "settings")
    return None if settings is None else sorted(set(settings.get("allow", ())))


def _get_known_values_fingerprint(setting: PromptSetting) -> str | None:
    """Return the fingerprint of the known values. A provenance without one has none."""
    if setting.get_field("provenance") is None:
        return None
    return str(setting.get_field("provenance", PROVENANCE_KEY, "fingerprint") or "none")


_FORMAT_FIELD = ProvenanceField(
    "format versions",
    make_summary_getter("format_version"),
    hint="metric definitions differ between versions, so retrace the generations of the older summary",
)
_CORPUS_FIELD = ProvenanceField("corpora (tokens in the index)", make_summary_getter("provenance", "index", "tokens"))
_METHOD_FIELDS = (
    ProvenanceField("match modes", make_summary_getter("provenance", "settings", "match_mode")),
    ProvenanceField("documents per span", make_summary_getter("provenance", "settings", "docs_per_span")),
    ProvenanceField(
        "tokenizers",
        make_summary_getter("provenance", "tokenizer", "fingerprint"),
        get_label=make_summary_getter("provenance", "tokenizer", "name"),
    ),
    ProvenanceField("unigram tables", _get_unigram_table_type),
)
_LENGTH_FIELD = ProvenanceField(
    "max_new_tokens",
    make_summary_getter("provenance", "decoding", "max_new_tokens"),
    hint="the selected metrics depend on generation length, so generate both with the same --max_new_tokens",
)
_DECODING_FIELDS = [
    ProvenanceField(key, partial(get_decoding_value, key=key), hint="generate both with the same value")
    for key in DECODING_KEYS
]
_THRESHOLD_FIELDS = {
    Dependency.SPAN_THRESHOLD: [ProvenanceField("n_token_span_ratio", make_summary_getter("n_token_span_ratio"))],
    Dependency.RECALL_THRESHOLD: [ProvenanceField("nv_recall_threshold", make_summary_getter("nv_recall_threshold"))],
    Dependency.K_EIDETIC_MINIMUM: [
        ProvenanceField(key, make_summary_getter("provenance", "settings", key))
        for key in ("k_eidetic_min_generation_chars", "k_eidetic_min_generation_tokens")
    ],
    Dependency.LEAK_DEFINITION: [
        ProvenanceField("leak definitions", _get_leak_definition, hint="retrace the generations of the older summary"),
        ProvenanceField("max_edit_share", make_summary_getter("provenance", "settings", "max_edit_share")),
        ProvenanceField("secret patterns", _get_secret_patterns),
        ProvenanceField("allowed values", _get_allowed_values),
        ProvenanceField(
            "known values",
            _get_known_values_fingerprint,
            hint="trace both with the same --values and --private-field",
            get_label=make_summary_getter("provenance", PROVENANCE_KEY, "count"),
        ),
    ],
}


def _get_dependencies(metrics: Sequence[str]) -> list[Dependency]:
    return [dependency for key in metrics for dependency in get_metric(key).depends_on]


def _get_tracing_fields(metrics: Sequence[str]) -> list[ProvenanceField]:
    """Return the tracing method's fields and the threshold fields that `metrics` depend on."""
    return [
        *_METHOD_FIELDS,
        *(field for dependency in _get_dependencies(metrics) for field in _THRESHOLD_FIELDS.get(dependency, ())),
    ]


def _get_length_fields(metrics: Sequence[str]) -> list[ProvenanceField]:
    return [_LENGTH_FIELD] if Dependency.GENERATION_LENGTH in _get_dependencies(metrics) else []


def _get_run_fields(metrics: Sequence[str]) -> list[ProvenanceField]:
    """Return the fields that must be equal in all settings of one run."""
    return [*_get_length_fields(metrics), *_get_tracing_fields(metrics), _CORPUS_FIELD]


def _require_equal_fields(
    settings: Collection[PromptSetting], fields: Iterable[ProvenanceField], extra_hint: str = ""
) -> None:
    for field in fields:
        if mismatch := field.find_mismatch(settings):
            raise PropMeError(f"cannot compare summaries with {mismatch}; {field.hint}{extra_hint}")


def require_comparable_runs(runs: Mapping[str, Run], metrics: Sequence[str], swept: bool = False) -> None:
    """Raise PropMeError if the settings or `runs` differ in a parameter that `metrics` depend on.

    If `swept`, runs may differ from each other in all but the format version; `get_incomparability_reason` then
    excludes them from subtraction.
    """
    all_settings = [setting for run in runs.values() for setting in run.values()]
    _require_equal_fields(all_settings, [_FORMAT_FIELD])
    for run in runs.values():
        _require_equal_fields(run.values(), _get_run_fields(metrics))
    if swept:
        return
    _require_equal_fields(all_settings, _get_length_fields(metrics), _SWEPT_HINT)
    # Tracing parameters may differ between corpora, as in the paper, but not between runs on one corpus.
    for first, second in itertools.combinations(runs.values(), 2):
        pair_settings = [*first.values(), *second.values()]
        if not _CORPUS_FIELD.find_mismatch(pair_settings):
            _require_equal_fields(pair_settings, _get_tracing_fields(metrics), _SWEPT_HINT)


def get_incomparability_reason(first: Run, second: Run, metrics: Sequence[str]) -> str | None:
    """Return the reason why `metrics` cannot be subtracted between `first` and `second`, or None if they can."""
    pair_settings = [*first.values(), *second.values()]
    for field in [*_get_tracing_fields(metrics), *_get_length_fields(metrics)]:
        if not field.find_mismatch(pair_settings):
            continue
        if _CORPUS_FIELD.find_mismatch(pair_settings) and field != _LENGTH_FIELD:
            return f"The corpora were traced with different {field.name}: compare runs within a corpus."
        return f"Runs with different {field.name} stand side by side, and are not subtracted."
    return None


def require_comparable_controls(run: Run, controls: Mapping[str, Run], metrics: Sequence[str]) -> None:
    """Raise PropMeError if one of `controls` differs in provenance from the same setting of `run`.

    Human text records no decoding parameters, so they are not checked for it.
    """
    fields = [_FORMAT_FIELD, *_get_run_fields(metrics), *_DECODING_FIELDS]
    for control in controls.values():
        for name, control_setting in control.items():
            _require_distinct_paths(run[name].path, control_setting.path)
            _require_equal_fields([run[name], control_setting], fields)


def require_comparable_extraction(
    run_path: Path, run_file: ExtractionFile, control_path: Path, control_file: ExtractionFile, control: str
) -> None:
    """Raise PropMeError if the configs of `run_file` and `control_file` differ in a key that both record."""
    _require_distinct_paths(run_path, control_path)
    run_config = _get_extraction_config(run_file, control)
    control_config = _get_extraction_config(control_file, control)
    for key in run_config:
        if None not in (run_config[key], control_config[key]) and run_config[key] != control_config[key]:
            raise PropMeError(
                f"cannot compare extraction files with different {key}: {run_config[key]} in {run_path}, "
                f"{control_config[key]} in {control_path}; run both extractions with the same value"
            )


def _get_extraction_config(file: ExtractionFile, control: str) -> dict[str, Any]:
    config = {key: file.config.get(key) for key in _EXTRACTION_CONFIG_KEYS}
    config["prefix lengths"] = sorted({item.prefix_tokens for item in file.items if item.prefix_tokens}) or None
    if control == UNSEEN_PREFIXES:  # This control measures the guessing rate of the same model.
        config["models"] = file.config.get("weights") or file.config.get("model")
        config["revisions"] = file.config.get("revision")
    return config


def _require_distinct_paths(run_path: Path, control_path: Path) -> None:
    if run_path.resolve() == control_path.resolve():
        raise PropMeError(f"{run_path} is passed as its own control, so the excess would be 0; pass the control's file")
