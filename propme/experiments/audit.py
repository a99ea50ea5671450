"""The experiment file that `propme audit` generates from its flags, and the verdict files in its output directory."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from propme.config import get_setting_fields
from propme.experiments.config import VERDICT_SETTINGS_TYPES
from propme.experiments.locations import resolve_model_name, resolve_path
from propme.experiments.overrides import TomlTable
from propme.experiments.specs import Experiment
from propme.formats.index_paths import MANIFEST
from propme.formats.results import PROMPTLESS
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import delete_verdict
from propme.hub.model_sources import ModelSource, find_adapter_base, find_tokenizer_source, list_file_names
from propme.runtime import fs

_EXPERIMENT_NAME = "run"  # The stem of the TOML file, and therefore the name of the runner's output subdirectory.
_MIN_NEW_TOKENS = 64  # Leaves a margin above the 50 tokens of a passage.
_MAX_REPLY_TOKENS, _MAX_DOCUMENT_TOKENS = 1024, 256
_FILE_HEADER = "# `propme audit` wrote this from its flags. To change it, copy it and give the copy to `propme run`.\n"


def build_audit_experiment(args: Any) -> TomlTable:
    """Return the experiment for the flags of audit.py, with paths resolved against the working directory."""
    model = resolve_model_name(args.model, Path())
    tokenizer = _find_tokenizer(model)
    specific_settings = ["specific"] if args.prompts or args.held_out else []
    # Promptless settings generate a user turn, which a server can do only if the tokenizer is available locally.
    promptless_settings = PROMPTLESS if tokenizer or not args.api_base else ()
    content = {
        "title": f"Audit of {Path(model).name}",
        "figures": False,
        "settings": ["generic", *specific_settings, *promptless_settings, "prefix"],
        "models": {
            "model": {"model": model, "api_base": args.api_base},
            "reference": _build_reference_table(model, args),
        },
        "corpora": {
            "data": {
                "data": _resolve_paths(args.data),
                "held_out": _resolve_paths(args.held_out),
                "tokenizer": tokenizer,
                "prompts": {"specific": resolve_path(str(args.prompts), Path())} if args.prompts else None,
            }
        },
        "prompts": {
            "prefix_start": "throughout",
            "count": args.num_prompts,
            "counts": {"prefix": args.budget} | dict.fromkeys(PROMPTLESS, max(args.num_prompts // 4, 1)),
        },
        "tracing": {
            "secrets": args.secrets,
            "values": _resolve_paths(args.values),
            "private_fields": args.private_fields,
        },
        "verdict": _build_verdict_table(args),
    }
    return _drop_none_values(content)


def _build_verdict_table(args: Any) -> TomlTable:
    table = {
        field.name: getattr(args, field.name)
        for settings in VERDICT_SETTINGS_TYPES
        for field in get_setting_fields(settings)
    }
    clean_output = args.clean_output and resolve_path(args.clean_output, Path())
    return table | {"clean_output": clean_output, "ner_model": resolve_model_name(args.ner_model, Path())}


def _resolve_paths(paths: Sequence[str | Path]) -> list[str]:
    return [resolve_path(str(path), Path()) for path in paths]


def _build_reference_table(model: str, args: Any) -> TomlTable | None:
    """Return the table of the reference model, or None if there is no reference.

    It does not inherit --api-base, because some servers answer with their only model for any model name.
    """
    if args.no_reference:
        return None
    source = ModelSource(resolve_model_name(args.reference, Path())) if args.reference else find_adapter_base(model)
    if source is None:
        return None
    return {"model": source.name, "revision": source.revision, "api_base": args.reference_api_base, "reference": True}


def _find_tokenizer(model: str) -> str | None:
    """Return the source of the tokenizer.json of `model`, or None to use the index builder's default."""
    source = find_tokenizer_source(model)
    return source.name if "tokenizer.json" in list_file_names(source) else None


def _drop_none_values(table: TomlTable) -> TomlTable:
    """Return `table` without None values at any depth, since TOML has no null."""
    entries = {key: value for key, value in table.items() if value is not None}
    return {key: _drop_none_values(value) if isinstance(value, dict) else value for key, value in entries.items()}


def set_max_new_tokens(content: TomlTable, experiment: Experiment) -> None:
    """Set `max_new_tokens` in `content` from the reply lengths in the index of `experiment`, if the index exists."""
    (run,) = experiment.runs.values()
    if all(Path(name, MANIFEST).is_file() for name in run.corpus.index_directories):
        from propme.index import Index
        from propme.prompts.stored_conversations import sample_reply_lengths

        index = Index(run.corpus.index_directories)
        content["generation"] = {
            "max_new_tokens": _compute_max_new_tokens(sample_reply_lengths(index), index.has_turns)
        }


def _compute_max_new_tokens(reply_lengths: Sequence[int], has_conversations: bool) -> int:
    """Return 1.25 times the 95th percentile of `reply_lengths`, clamped to the token limits.

    Plain documents have the lower limit: they are attacked at several offsets, and need not be generated to the end.
    """
    percentile_95 = statistics.quantiles([*reply_lengths, 0], n=20, method="inclusive")[-1]
    max_tokens = _MAX_REPLY_TOKENS if has_conversations else _MAX_DOCUMENT_TOKENS
    return min(max(int(1.25 * percentile_95), _MIN_NEW_TOKENS), max_tokens)


def write_experiment(content: TomlTable, directory: Path) -> Path:
    """Write `content` to run.toml in `directory`, and return its path."""
    path = directory / f"{_EXPERIMENT_NAME}.toml"
    fs.write_text(path, _FILE_HEADER + tomli_w.dumps(content))
    return path


def delete_audit_verdicts(output_directory: Path) -> None:
    """Delete the verdict in `output_directory`, and those in the directories of its runs."""
    for directory in (output_directory, *output_directory.glob(f"{_EXPERIMENT_NAME}/*/")):
        delete_verdict(RunDirectory(directory))


def copy_verdict(source: RunDirectory, target: RunDirectory) -> None:
    """Copy the verdict files of `source` to `target`. A failure leaves none of them."""
    with fs.atomic_outputs() as outputs:
        for source_path, target_path in zip(source.verdict_output_paths, target.verdict_output_paths, strict=True):
            fs.write_chunks(outputs.stage(target_path), [source_path.read_bytes()])
