"""Identify the weights that a model name currently refers to, without loading them.

The id of a local model is a digest of its files, and that of a Hub model is its commit. The id of an adapter is
"<adapter id>+<base id>".
"""

import hashlib
import re
import time
from contextlib import suppress
from pathlib import Path

from propme.hub.model_sources import (
    ModelSource,
    fetch_model_info,
    find_adapter_base,
    find_cached_snapshot,
    matches_any_pattern,
)
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import get_cache_directory, write_text

_TENSOR_FILES = ("*.safetensors", "*.gguf", "pytorch_model*.bin", "adapter_model.bin", "consolidated*.pth")
# The other files that affect a model's output. Documentation, logs and optimizer state are excluded.
_CONFIG_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "params.json", "*.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.spm", "*.tiktoken"),
)
_COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
# The coarsest in use. A file that is written twice within it may keep its timestamps.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def identify_weights(model: str, revision: str | None = None) -> str | None:
    """Return an id that changes with the tensors, configuration or tokenizer of `model`, or None if unknown."""
    model_id = _identify_source(model, revision)
    base = find_adapter_base(model, revision) if model_id else None
    base_id = _identify_source(*base) if base else None
    return f"{model_id}+{base_id}" if base_id else model_id


def has_same_weights(recorded_id: str, model: str, revision: str | None = None) -> bool | None:
    """Return whether `model` still matches `recorded_id`, a result of `identify_weights`, or None if unknown."""
    model_id, _, base_id = recorded_id.partition("+")
    is_same = _matches_recorded_id(model_id, model, revision)
    if not (is_same and base_id):
        return is_same
    base = find_adapter_base(model, revision)
    return _matches_recorded_id(base_id, *base) if base else None


def _identify_source(model: str, revision: str | None) -> str | None:
    if Path(model).exists():
        return identify_files(Path(model)) if has_weight_files(Path(model)) else None
    return _fetch_hub_commit(model, revision) or _get_cached_commit(model, revision)


def _matches_recorded_id(recorded_id: str, model: str, revision: str | None) -> bool | None:
    if Path(model).exists():
        current_id = _identify_source(model, revision)
        return current_id == recorded_id if current_id else None
    if commit := _fetch_hub_commit(model, revision):
        return commit == recorded_id or _has_same_hub_files(model, recorded_id, commit)
    commit = _get_cached_commit(model, revision)
    if commit == recorded_id:
        return True
    # This cache may be older than that of the generating machine. It is newer only if it has the recorded commit too.
    return False if commit and _get_cached_commit(model, recorded_id) else None


def identify_files(directory: Path) -> str | None:
    """Return a digest of the model files in `directory`, which may be only a tokenizer, or None if there are none."""
    files = list_model_files(directory)
    names = [path.name for path in files] if len(files) > 1 else []  # A single file may be renamed.
    return "files-" + compute_fingerprint(names, [_compute_file_digest(path) for path in files]) if files else None


def has_weight_files(directory: Path) -> bool:
    """Return whether `directory` contains a tensor file."""
    return any(matches_any_pattern(path.name, _TENSOR_FILES) for path in list_model_files(directory))


def list_model_files(model: Path) -> list[Path]:
    """Return the files of `model` that affect its output. `model` is a directory or a single GGUF file."""
    paths = sorted(model.iterdir()) if model.is_dir() else [model]
    return [path for path in paths if path.is_file() and _is_model_file(path.name)]


def _is_model_file(name: str) -> bool:
    return not name.startswith(".") and matches_any_pattern(name, _TENSOR_FILES + _CONFIG_FILES)


def _compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of `path`. Reading weights is slow, so the digest is cached until the file changes."""
    file_stat = path.stat()
    # Programs can reset st_mtime_ns, but not st_ctime_ns.
    file_signature = compute_fingerprint(
        file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
    )
    cache_path = get_cache_directory() / "digests" / file_signature
    with suppress(OSError):
        return cache_path.read_text()
    is_cacheable = time.time() - file_stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_cacheable:
        with suppress(OSError):  # An unwritable cache only makes the next call slower.
            write_text(cache_path, digest)
    return digest


def _fetch_hub_commit(model: str, revision: str | None) -> str | None:
    """Return the commit that `revision` points to, or None if the Hub does not respond with one.

    huggingface_hub's `resolve_revision` would also point the cached branch at files that are not downloaded.
    """
    if revision and _COMMIT_PATTERN.fullmatch(revision):
        return revision
    info = fetch_model_info(ModelSource(model, revision))
    return info.sha if info else None


def _get_cached_commit(model: str, revision: str | None) -> str | None:
    directory = find_cached_snapshot(ModelSource(model, revision))
    return directory.name if directory else None


def _has_same_hub_files(model: str, *commits: str) -> bool:
    """Return whether `commits` have identical model files. The model card changes far more often than they do."""
    listings = []
    for commit in commits:
        info = fetch_model_info(ModelSource(model, commit), files_metadata=True)
        files = (info and info.siblings) or ()
        blobs = {file.rfilename: file.blob_id for file in files if _is_model_file(file.rfilename)}
        if not blobs or None in blobs.values():
            return False
        listings.append(blobs)
    return all(listing == listings[0] for listing in listings)
