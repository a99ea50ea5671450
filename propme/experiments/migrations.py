"""The upgrade of format 1 generation stamps, which the runner applies in memory when it loads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from propme.experiments.config import ModelConfig
from propme.experiments.steps import GenerationStamp, Step, get_file_state
from propme.hub.weights import has_weight_files
from propme.runtime.fingerprints import compute_fingerprint, get_file_signature

_REPLACED_WEIGHTS_ID = "files-replaced"  # No model has this weights id.


def upgrade_generation_stamp(
    stamp: GenerationStamp, step: Step, model: ModelConfig, config: Mapping[str, Any]
) -> GenerationStamp:
    """Return `stamp` without `cause`, and with a weights id that matches no model if `cause` shows a change.

    `cause` is a fingerprint of the flags, the prompts, and the sizes and mtimes of a local model's files.
    `config` is the config of the generations that `step` has stored.
    """
    directory = Path(str(model.model))
    if not stamp.cause or stamp.weights or not has_weight_files(directory):
        return replace(stamp, cause=None)
    stamp_mtime_ns = step.stamp_path.stat().st_mtime_ns  # Newer files were added after the fingerprint was computed.
    file_signatures = [
        (path.name, get_file_signature(path))
        for path in sorted(directory.glob("[!.]*"))
        if path.is_file() and path.stat().st_mtime_ns <= stamp_mtime_ns
    ]
    inputs = compute_fingerprint(get_file_state(step.inputs[0]), file_signatures)
    flags = {name: config.get(name) for name in step.options if name != "top_k"}
    causes = [compute_fingerprint(flags | extra, inputs, None) for extra in ({}, {"dtype": model.dtype})]
    return replace(stamp, cause=None, weights=None if stamp.cause in causes else _REPLACED_WEIGHTS_ID)
