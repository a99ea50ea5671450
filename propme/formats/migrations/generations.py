"""Upgrade the `config` of a format 1 generations file."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from propme.config.generation import GREEDY

if TYPE_CHECKING:
    from propme.formats.generations import GenerationsFile


def upgrade_generations_file(file: "GenerationsFile") -> "GenerationsFile":
    """Return `file` with the config entries that format 1 implies but does not record."""
    config = {"top_k": 0} | file.config
    config["weights"] = config.get("weights") or config.get("model_commit")
    config["tokenized_prefixes_separately"] = file.format_version == 1
    return replace(file, config=config)


def upgrade_decoding(decoding: dict[str, Any]) -> dict[str, Any]:
    """Return the effective `decoding`. For greedy decoding, format 1 records sampling parameters that had no effect."""
    return decoding | GREEDY if decoding.get("do_sample") is False else decoding
