"""The file that generate.py and generate_vllm.py write. docs/generation.md describes each field."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from propme.formats.marker import write_marked_json
from propme.formats.migrations.generations import upgrade_decoding
from propme.readers.streams import MAX_GENERATIONS_JSON_BYTES, read_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct

_DECODING_KEYS = ("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "num_beams", "repetition_penalty")
# The fields of a prompt record that determine the model's input and its token limit.
_PROMPT_FIELDS = ("text", "messages", "system", "start_of_document", "continuation", "sequel", "max_new_tokens")
# These enter a digest only if the record has them, so that the digests of files without them stay valid.
_OPTIONAL_PROMPT_FIELDS = ("tools", "reasoning", "alpaca_input", "chat_template_kwargs")


class GenerationItem(Struct, kw_only=True, gc=False):
    """One generated text. The files of the paper's own code have no `prompt_id` or `sample_idx`."""

    prompt_id: int | None = None
    prompt: str
    sample_idx: int = 0
    completion: str  # Without leading and trailing whitespace.
    full_text: str  # The model's input followed by its output.
    filtered: bool = False  # The reply is missing or incomplete: a server filtered it, or reasoning did not end.

    @property
    def text(self) -> str:
        """The completion with its original whitespace."""
        return restore_whitespace(self.prompt, self.completion, self.full_text)


class GenerationsFile(Struct, kw_only=True):
    """The contents of a generations file."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    model_is_encoder_decoder: bool = False
    results: dict[str, dict[str, list[GenerationItem]]]  # Keyed by prompt file name, then by domain.
    runtime_seconds: float = 0.0
    generated_items: int = 0
    filtered_items: int = 0

    def items(self) -> Iterator[GenerationItem]:
        for domains in self.results.values():
            for items in domains.values():
                yield from items

    def write(self, path: Path) -> None:
        write_marked_json(path, self)


def read_generations_file(path: Path) -> GenerationsFile:
    """Read and validate the generations file at `path`."""
    content = read_json(path, max_bytes=MAX_GENERATIONS_JSON_BYTES)
    return convert_to_struct(content, GenerationsFile, path, "a generations file", "generate.py")


def digest_prompts(records: Iterable[Mapping[str, Any]]) -> str:
    """Return the `prompts_digest` of `config` for the `records` of a prompt file, in file order."""
    return compute_fingerprint([_get_digested_values(record) for record in records])


def _get_digested_values(record: Mapping[str, Any]) -> list[Any]:
    optional_values = [[name, record[name]] for name in _OPTIONAL_PROMPT_FIELDS if record.get(name) is not None]
    return [*(record.get(name) or None for name in _PROMPT_FIELDS), *optional_values]


def restore_whitespace(prompt: str, completion: str, full_text: str) -> str:
    """Return `completion` with its leading and trailing whitespace, if `full_text` preserves it."""
    text = full_text.removeprefix(prompt)
    return text if text.strip() == completion else completion


def get_generation_provenance(config: dict[str, Any]) -> dict[str, Any]:
    """Return the model, revision and decoding settings in `config`, as a summary records them."""
    decoding = upgrade_decoding({key: config[key] for key in _DECODING_KEYS if key in config})
    return {"model": config.get("model"), "revision": config.get("revision"), "decoding": decoding}
