"""Open the index and load the model that a script's flags select. Each imports numba or torch only when called."""

import argparse
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from propme.config.generation import Quantization

if TYPE_CHECKING:
    from propme.generation.local.model import LocalModel
    from propme.generation.local.weight_cache import WeightCache
    from propme.index import Index


def open_index(args: argparse.Namespace, directories: list[Path] | None) -> "Index | None":
    """Open the index in `directories` with --tokenizer-model. Return None if the flag for `directories` is unset."""
    if not directories:
        return None
    from propme.index import Index

    return Index(directories, args.tokenizer_model)


def load_model(
    args: argparse.Namespace, name: str, revision: str | None, quantization: Quantization | Literal["auto"] = "auto"
) -> "LocalModel":
    """Open the model `name` on --device in --dtype. All models of a process share one cache of weights."""
    from propme.generation.local.model import LocalModel

    return LocalModel(name, revision, args.device, args.dtype, quantization, weight_cache=get_weight_cache())


@cache
def get_weight_cache() -> "WeightCache":
    """Return the process's WeightCache. It outlives a script, so the runner's next step reuses the weights."""
    from propme.generation.local.weight_cache import WeightCache

    return WeightCache()
