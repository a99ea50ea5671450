"""The arguments with which run_on_server.sh starts vLLM."""

import json
from pathlib import Path

from propme.errors import PropMeError
from propme.hub.model_sources import ADAPTER_CONFIG, ModelSource, find_adapter_base, get_hub_error_types

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank accepts.


def build_vllm_arguments(model: str, revision: str | None) -> list[str]:
    """Return the arguments of `vllm serve`. An adapter is served on its base model, under the name `model`."""
    base = find_adapter_base(model, revision)
    source = base or ModelSource(model, revision)
    # `--generation-config vllm` disables the model's own sampling defaults.
    arguments = [source.name, "--generation-config", "vllm"]
    if source.revision:
        arguments += ["--revision", source.revision]
    if base:
        directory = _fetch_adapter(model, revision)
        module = json.dumps({"name": model, "path": str(directory)})
        arguments += ["--enable-lora", "--max-lora-rank", str(_select_max_rank(directory)), "--lora-modules", module]
    return arguments


def _fetch_adapter(model: str, revision: str | None) -> Path:
    """Return the adapter's directory. vLLM would download an adapter on the Hub at the revision main."""
    import huggingface_hub

    if Path(model).is_dir():
        return Path(model).resolve()
    try:
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns="adapter_*"))
    except get_hub_error_types() as error:
        cause = str(error).partition("\n")[0]
        raise PropMeError(f"cannot download the adapter {model} ({cause}); pass its directory instead") from None


def _select_max_rank(directory: Path) -> int:
    config = json.loads((directory / ADAPTER_CONFIG).read_bytes())
    rank = max([config.get("r") or 0, *(config.get("rank_pattern") or {}).values()])
    if not 0 < rank <= _VLLM_LORA_RANKS[-1]:
        raise PropMeError(
            f"the adapter {directory} has LoRA rank {rank}, and vLLM supports 1 to {_VLLM_LORA_RANKS[-1]}; "
            "run the experiment without a server"
        )
    return next(supported_rank for supported_rank in _VLLM_LORA_RANKS if supported_rank >= rank)
