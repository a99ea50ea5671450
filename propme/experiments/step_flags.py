"""The command-line flags of steps, derived from the declarations in `propme.config`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from propme.config import Settings, get_flag_name, get_setting_fields
from propme.config.generation import FormattingSettings
from propme.config.indexing import CORPUS_FIELD_FLAGS, DEFAULT_TOKENIZER, BuildOptions, to_name_tuple
from propme.config.prompts import PromptSettings
from propme.config.tracing import TraceSettings
from propme.experiments.config import CorpusConfig, ModelConfig
from propme.experiments.specs import RunSpec

_SERVER_KEYS = ("api_base", "tokenizer", "served_as", "server", "skip_server_check", "request_timeout_s", "max_retries")
DEVICE_KEYS = ("device", "dtype")


def to_flags(settings: Any, *names: str) -> dict[str, Any]:
    """Return the fields in `names`, or all fields, by flag name and in the form that `Step.arguments` expects.

    `settings` is a `Settings` or a table of an experiment file. A name that it does not declare raises KeyError.
    """
    fields = {field.name: field for field in get_setting_fields(settings.__class__)}
    flags = {}
    for name in names or fields:
        field, value = fields[name], getattr(settings, name)
        if isinstance(value, dict):
            value = json.dumps(value)
        # Integers are joined with commas in one flag. Strings may contain commas, so their flag is repeated.
        elif isinstance(value, tuple) and any(isinstance(item, int) for item in (*value, *(field.default or ()))):
            value = ",".join(map(str, value))
        flags[get_flag_name(field)] = value
    return flags


def to_non_default_flags(settings: Settings) -> dict[str, Any]:
    """Return the entries of `to_flags(settings)` whose values are not the defaults."""
    defaults = to_flags(type(settings)())
    return {name: value for name, value in to_flags(settings).items() if value != defaults[name]}


def get_build_options(corpus: CorpusConfig, excluded_paths: list[str]) -> BuildOptions:
    """Return the build options of `corpus`. They also exclude those of `excluded_paths` that are in its data."""
    exclude = [*to_name_tuple(corpus.exclude), *select_paths_inside(excluded_paths, corpus.data)]
    return BuildOptions.from_attributes(corpus, exclude=exclude)


def select_paths_inside(paths: Iterable[str], directories: Iterable[str]) -> list[str]:
    """Return those of `paths` that exist inside one of `directories`."""
    resolved_directories = [Path(directory).resolve() for directory in directories]
    return [
        path
        for path in paths
        if Path(path).exists() and any(map(Path(path).parent.resolve().is_relative_to, resolved_directories))
    ]


def get_corpus_flags(corpus: CorpusConfig, excluded_paths: list[str]) -> dict[str, Any]:
    """Return the flags with which a script reads the files of `corpus` as the index builder does."""
    options = get_build_options(corpus, excluded_paths)
    flags = {"corpus": corpus.data} | to_flags(corpus, "tokenizer")
    flags |= {flag: [*to_name_tuple(getattr(options, name))] for flag, name in CORPUS_FIELD_FLAGS.items()}
    return flags | to_flags(options, "exclude", "separator_id", "token_dtype", "skip_bad_records")


def get_index_flags(corpus: CorpusConfig) -> dict[str, Any]:
    """Return the flags that select the index of `corpus`, or only its tokenizer if it is scanned."""
    if corpus.is_scanned:
        return {"tokenizer_model": corpus.tokenizer or DEFAULT_TOKENIZER}
    return {"index_dir": corpus.index_directories, "tokenizer_model": None if corpus.data else corpus.tokenizer}


def get_backend_flags(model: ModelConfig) -> dict[str, Any]:
    """Return the flags that select the server of `model`, or else its device."""
    return to_flags(model, *_SERVER_KEYS if model.api_base else DEVICE_KEYS)


def get_formatting(run: RunSpec) -> FormattingSettings:
    """Return the model's formatting. A reference inherits unset template arguments from the audited model."""
    assert run.model
    audited_model = run.audited_run.model if run.audited_run else None
    arguments = run.model.chat_template_arguments or (audited_model and audited_model.chat_template_arguments)
    return FormattingSettings.from_attributes(run.model, chat_template_arguments=arguments)


def get_prefix_flags(run: RunSpec) -> dict[str, Any]:
    """Return the sampling flags of extract_prefixes.py for `run`."""
    flags = to_flags(PromptSettings.from_attributes(run.config.prompts))
    del flags["count"]
    return {"num_docs": run.get_prompt_count("prefix")} | flags | to_flags(run.config, "seed")


def get_tracing_flags(run: RunSpec) -> dict[str, Any]:
    """Return the trace settings of `run` as flags of simple_trace.py.

    --values is omitted, since a step fingerprints the content of those files and not their paths.
    """
    allowed_values = run.verdict.allow if run.verdict else ()
    flags = to_flags(TraceSettings.from_attributes(run.config.tracing, seed=run.config.seed, allow=allowed_values))
    del flags["values"]
    if not flags["private_field"]:  # An unset flag must not change the fingerprint of a stored step.
        del flags["private_field"]
    return flags


def get_value_paths(run: RunSpec) -> list[Path]:
    """Return the files that list the known values of `run`."""
    return [*map(Path, run.config.tracing.values or ())]
