"""Locate an adapter's base model, the tokenizer and the chat template, without loading any model."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from propme.errors import PropMeError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_TIMEOUT_SECONDS = 10
ADAPTER_CONFIG = "adapter_config.json"
_FULL_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}


class ModelSource(NamedTuple):
    """A local directory, or a repository on the Hub."""

    name: str
    revision: str | None = None


def find_adapter_base(model: str, revision: str | None = None) -> ModelSource | None:
    """Return the base of the PEFT adapter `model`, or None if `model` is a full model or is inaccessible."""
    source = ModelSource(model, revision)
    names = list_file_names(source)
    if ADAPTER_CONFIG not in names or any(matches_any_pattern(name, _FULL_WEIGHT_PATTERNS) for name in names):
        return None
    if (config := read_model_json(source, ADAPTER_CONFIG)) is None:
        return None
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise PropMeError(f"the adapter {model} names no base model; set base_model_name_or_path in {ADAPTER_CONFIG}")
    return ModelSource(_resolve_base_path(model, base), config.get("revision"))


def find_tokenizer_source(model: str, revision: str | None = None) -> ModelSource:
    """Return the source of the tokenizer: `model`, or its base if it is an adapter that was saved without one."""
    source, base = ModelSource(model, revision), find_adapter_base(model, revision)
    return base if base and _VOCABULARY_FILES.isdisjoint(list_file_names(source)) else source


def read_chat_template(model: str, revision: str | None = None) -> str | None:
    """Return the chat template of `model`, or else of its base: "" if there is none, and None if inaccessible."""
    template = _read_source_template(ModelSource(model, revision))
    if template == "" and (base := find_adapter_base(model, revision)):
        return _read_source_template(base)
    return template


def has_chat_template(model: str, revision: str | None = None) -> bool | None:
    """Return whether `model` has a chat template, or None if it is inaccessible."""
    template = read_chat_template(model, revision)
    return None if template is None else bool(template)


def _read_source_template(source: ModelSource) -> str | None:
    names = list_file_names(source)
    if "chat_template.jinja" in names:
        return read_model_file(source, "chat_template.jinja")
    if "tokenizer_config.json" not in names:
        return "" if names else None
    if (config := read_model_json(source, "tokenizer_config.json")) is None:
        return None
    if not config.get("chat_template") and "chat_template.json" in names:  # Older multimodal processors save it here.
        config = read_model_json(source, "chat_template.json") or {}
    template = config.get("chat_template") or ""
    if isinstance(template, list):  # Some models have additional named templates for tools and retrieval.
        return next((str(entry["template"]) for entry in template if entry["name"] == "default"), "")
    return str(template)


def _resolve_base_path(adapter: str, base: str) -> str:
    """Resolve a relative `base` against `adapter` and its ancestors, where training most likely ran."""
    directory = Path(adapter).resolve()
    if directory.is_dir():
        for ancestor in [directory, *directory.parents]:
            if (ancestor / base / "config.json").is_file():
                return str((ancestor / base).resolve())
    return base


def matches_any_pattern(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether the file name `name` matches one of the glob `patterns`."""
    return any(Path(name).match(pattern) for pattern in patterns)


def list_file_names(source: ModelSource) -> list[str]:
    """Return the names of the top-level files of `source`, or [] if it is inaccessible."""
    path = Path(source.name)
    return [file.name for file in path.glob("*")] if path.exists() else _list_hub_file_names(source)


@cache
def _list_hub_file_names(source: ModelSource) -> list[str]:
    if info := fetch_model_info(source):
        return [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    directory = find_cached_snapshot(source)
    return [file.name for file in directory.iterdir()] if directory else []


def fetch_model_info(source: ModelSource, files_metadata: bool = False) -> "ModelInfo | None":
    """Return the Hub's description of `source`, or None if the Hub does not respond with one."""
    from huggingface_hub import model_info

    with suppress(*get_hub_error_types()):
        return model_info(
            source.name, revision=source.revision, files_metadata=files_metadata, timeout=_TIMEOUT_SECONDS
        )
    return None


def find_cached_snapshot(source: ModelSource) -> Path | None:
    """Return the snapshot directory that transformers would load offline, or None. Its name is the commit hash."""
    import huggingface_hub

    with suppress(huggingface_hub.errors.HFValidationError):
        for name in ("config.json", ADAPTER_CONFIG, "tokenizer_config.json"):
            file = huggingface_hub.try_to_load_from_cache(source.name, name, revision=source.revision)
            if isinstance(file, str):
                return Path(file).parent
    return None


def find_model_file(source: ModelSource, name: str) -> Path | None:
    """Return the path of the file `name` of `source`, downloading it if needed, or None if it is missing."""
    import huggingface_hub.errors

    if Path(source.name).is_dir():
        return path if (path := Path(source.name, name)).is_file() else None
    with suppress(huggingface_hub.errors.EntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(source.name, name, revision=source.revision))
    return None


def read_model_file(source: ModelSource, name: str) -> str | None:
    """Return the text of the file `name` in `source`, or None if it is missing or the Hub does not serve it."""
    try:
        path = find_model_file(source, name)
    except get_hub_error_types():
        return None
    return path.read_text("utf-8", "replace") if path else None


def read_model_json(source: ModelSource, name: str) -> dict[str, Any] | None:
    """Return the JSON object in the file `name` of `source`, or None if the Hub does not serve it."""
    if (text := read_model_file(source, name)) is None:
        return None
    with suppress(ValueError):
        if isinstance(settings := json.loads(text), dict):
            return settings
    raise PropMeError(f"{name} of {source.name} is damaged (not a JSON object); copy or download the model again")


def get_hub_error_types() -> tuple[type[Exception], ...]:
    """Return the exceptions that the Hub client raises for a bad name, an HTTP error, offline mode or no network."""
    from huggingface_hub.utils import httpx

    return OSError, ValueError, httpx.HTTPError
