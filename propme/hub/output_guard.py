"""Prevent an output from overwriting a model's files."""

from collections.abc import Iterable
from pathlib import Path

from propme.errors import PropMeError
from propme.formats.marker import is_output_file
from propme.hub.model_sources import find_adapter_base


def check_output_is_not_model_file(output_path: Path, models: Iterable[str | None]) -> None:
    """Raise PropMeError if `output_path` is a file of one of `models`, of their bases, or in the Hub cache.

    Model files can have any name, so every file in a model's directory is protected, except PropMe's previous outputs.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    if not output_path.is_file():
        return
    names = [name for name in models if name]
    bases = [base.name for name in names if Path(name).is_dir() and (base := find_adapter_base(name))]
    for model_path in [*names, *bases, HF_HUB_CACHE]:
        if _contains_file(Path(model_path), output_path) and not is_output_file(output_path):
            raise PropMeError(
                f"the output {output_path} would replace a model's file in {model_path}; choose another name"
            )


def _contains_file(model_path: Path, file: Path) -> bool:
    """Return whether `file` is at or under `model_path`, or is the target of a symbolic link in that directory."""
    return any(file.resolve().is_relative_to(path.resolve()) for path in [model_path, *model_path.glob("*")])
