"""The generation step. Its output can cost GPU hours, so its fingerprint is compared part by part.

A generations file records most parts itself, so it needs no stamp to be reused. A part is unchanged if it has the same
effect: a moved model, a new Hub commit with the same weights, and the temperature of greedy decoding change nothing.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from propme.config.generation import TEXT_FORMATS, ChatSettings, DecodingSettings, FormattingSettings
from propme.experiments.locations import Location, ProjectRoots, resolve_path
from propme.experiments.migrations import upgrade_generation_stamp
from propme.experiments.steps import (
    GenerationStamp,
    ModelStep,
    PartComparisons,
    Step,
    hash_files,
    read_state_file,
    write_state_file,
)
from propme.formats.fit import FormatRequest, read_fit
from propme.formats.generations import GenerationsFile, digest_prompts, read_generations_file
from propme.formats.migrations.generations import upgrade_generations_file
from propme.formats.run_paths import get_replaced_generations_path
from propme.hub.model_sources import read_chat_template
from propme.hub.weights import has_same_weights, has_weight_files, identify_files, identify_weights, list_model_files
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import atomic_path

PromptRecords = Sequence[Mapping[str, Any]]
# Every setting of a run makes the same query, and an unreachable Hub is slow to time out.
_cached_has_same_weights = cache(has_same_weights)


class StoredGenerations(NamedTuple):
    """A generations file and its stamp, both upgraded to the current format."""

    path: Path
    file: GenerationsFile
    stamp: GenerationStamp  # Empty if it is missing, or if it describes other content.

    @property
    def weights(self) -> str | None:
        return self.file.config["weights"] or self.stamp.weights


@dataclass(frozen=True, kw_only=True)
class GenerationStep(ModelStep):
    """A step that runs generate.py or generate_vllm.py, and backs up the generations that it replaces."""

    decoding: DecodingSettings
    chat: ChatSettings
    formatting: FormattingSettings
    format_source: Path | None  # The attack's generations, if this step uses their format and quantization.
    project: ProjectRoots
    equivalent_steps: Sequence["GenerationStep"] = field(default=(), compare=False, repr=False)

    @property
    def _tokenizer_name(self) -> str:
        return self.model.tokenizer or self.model_name

    @contextmanager
    def record_execution(self) -> Iterator[list[str]]:
        output_path, messages = self.outputs[0], []
        if output_path.is_file():
            changed_part = self._find_changed_part(self._read_stored_generations())
            backup_path = get_replaced_generations_path(output_path, hash_files(self.outputs)[:8])
            _copy_file(output_path, backup_path)
            messages = [f"The stored generations are stale ({changed_part} changed); the backup is {backup_path}"]
        yield messages
        self._write_stamp(self._read_stored_generations()._replace(stamp=GenerationStamp()))

    def _iter_stored_outputs(self) -> Iterator[StoredGenerations]:
        """Yield this step's output, or else those of equivalent steps, as in a sweep over a tracing key."""
        if not self.inputs[0].is_file():
            return
        if self.outputs[0].is_file():
            yield self._read_stored_generations()
            return
        prompts_digest = hash_files(self.inputs[:1])
        for step in self.equivalent_steps:
            if step.outputs[0].is_file() and hash_files(step.inputs[:1]) == prompts_digest:
                yield step._read_stored_generations()

    def _accept_outputs(self, stored: StoredGenerations, dry_run: bool) -> str:
        is_copied = stored.path != self.outputs[0]
        if not dry_run:
            if is_copied:
                _copy_file(stored.path, self.outputs[0])
            self._write_stamp(stored)
        if is_copied:
            return f"Copying {stored.path}, which has the same model, prompts and decoding"
        if not stored.stamp.outputs:
            return f"Reusing {stored.path}, which the runner did not write; delete it to regenerate"
        if self._has_same_weights(stored) is None:
            return f"Up to date, though its weights could not be checked: {stored.path}"
        return f"Up to date: {stored.path}"

    def _read_stored_generations(self) -> StoredGenerations:
        file = upgrade_generations_file(read_generations_file(self.outputs[0]))
        stamp = read_state_file(self.stamp_path, GenerationStamp)
        if not stamp or stamp.outputs != hash_files(self.outputs):
            stamp = GenerationStamp()
        stamp = upgrade_generation_stamp(stamp, self, self.model, file.config)
        return StoredGenerations(self.outputs[0], file, stamp)

    def _read_prompts(self) -> PromptRecords:
        return [prompt.fields for prompt in read_json_lines(self.inputs[0], ReadDiagnostics())]

    def _write_stamp(self, stored: StoredGenerations) -> None:
        """Write the stamp of this step's output, which has the content of `stored` and is up to date."""
        weights = stored.weights
        # A name that exists only on a server must not be sent to the Hub.
        if not weights and (Path(self.model_name).exists() or not self.model.tokenizer):
            weights = identify_weights(self.model_name, self.model.revision)
        stamp = GenerationStamp(
            outputs=hash_files(self.outputs),
            weights=weights,
            model=self.project.get_location(self.model_name),
            tokenizer=self.project.get_location(self._tokenizer_name),
            tokenizer_files=self._hash_tokenizer_files() or stored.stamp.tokenizer_files,
            domains=stored.stamp.domains or _hash_domains(self._read_prompts()),
        )
        write_state_file(self.stamp_path, stamp)

    def _compare_fingerprint(self, stored: StoredGenerations) -> PartComparisons:
        config, prompts = stored.file.config, self._read_prompts()
        yield "the chat mode", bool(config.get("chat")) == (self.chat.chat == "on")
        yield "the system prompt", config.get("system") == self.chat.system
        yield "the prompts", self._has_same_prompts(stored.file, prompts)
        yield "the domains", stored.stamp.domains in (None, _hash_domains(prompts))
        # Tokenizing a prefix separately from its document can hide memorization.
        has_prefixes = any(prompt.get("continuation") for prompt in prompts)
        yield "the prefix tokenization", not (has_prefixes and config["tokenized_prefixes_separately"])
        yield "the decoding", self.decoding.matches_config(config)
        yield "the dtype", self.model.dtype in (None, "auto") or config.get("dtype") in (None, self.model.dtype)
        yield "the model or its weights", self._is_same_model(stored)
        yield "the tokenizer", self._is_same_tokenizer(stored)
        yield from self._compare_formatting(stored.file, prompts)

    def _has_same_prompts(self, file: GenerationsFile, prompts: PromptRecords) -> bool:
        """Return whether `file` was generated from `prompts`.

        A generation does not store its whole conversation, so conversations are compared by `prompts_digest`.
        """
        if self.chat.chat == "on" or file.config.get("prompt_format", "document") != "document":
            return bool(file.config.get("prompts_digest") == digest_prompts(prompts))
        expected_counts = Counter([prompt.get("text") for prompt in prompts] * self.decoding.num_generations)
        return Counter(item.prompt for item in file.items()) == expected_counts

    def _has_same_weights(self, stored: StoredGenerations) -> bool | None:
        weights = stored.weights
        return _cached_has_same_weights(weights, self.model_name, self.model.revision) if weights else None

    def _is_same_model(self, stored: StoredGenerations) -> bool:
        """Compare the models by weights, or else by revision and name, and by mtime if no weights are recorded."""
        config, directory = stored.file.config, Path(self.model_name)
        if not config["weights"] and _has_changed_served_weights(config):
            return False
        if (is_same := self._has_same_weights(stored)) is not None:
            return is_same
        if (config.get("revision") or "main") != (self.model.revision or "main"):
            return False
        if not self._is_same_name(self.model_name, config.get("model"), stored.stamp.model):
            return False
        if stored.weights or not has_weight_files(directory):
            return True
        return all(path.stat().st_mtime_ns <= stored.path.stat().st_mtime_ns for path in list_model_files(directory))

    def _is_same_tokenizer(self, stored: StoredGenerations) -> bool:
        """Return whether the tokenizer is unchanged. Only runs on a server record one separately from the model."""
        config = stored.file.config
        if "tokenizer" not in config or (config["tokenizer"] == config.get("model") and not self.model.tokenizer):
            return True
        files_digest = self._hash_tokenizer_files()
        if files_digest and stored.stamp.tokenizer_files:
            return files_digest == stored.stamp.tokenizer_files
        return self._is_same_name(self._tokenizer_name, config["tokenizer"], stored.stamp.tokenizer)

    def _hash_tokenizer_files(self) -> str | None:
        return identify_files(Path(self.model.tokenizer)) if self.model.tokenizer else None

    def _is_same_name(self, name: str, recorded_name: Any, previous_location: Location | None) -> bool:
        """Return whether `name` equals `recorded_name`, or resolves to the moved `previous_location`."""
        if name in (recorded_name, resolve_path(str(recorded_name), Path())):
            return True
        return previous_location is not None and self.project.get_location(name).matches(previous_location)

    def _compare_formatting(self, file: GenerationsFile, prompts: PromptRecords) -> PartComparisons:
        """Compare the prompt format, quantization and reasoning limit of `file` with those that would be used now."""
        config, fit, source = file.config, read_fit(file.config), self.format_source
        source_config = read_generations_file(source).config if source and source.is_file() else {}
        attacks = [prompt for prompt in prompts if str(prompt.get("continuation") or "").strip()]
        has_replays = any(attack.get("messages") for attack in attacks)
        has_only_documents = bool(attacks) and not has_replays
        needs_fit = bool(attacks) and (has_replays or _is_adapter(config) or source_config.get("fit"))
        yield "the selection of the prompt format and quantization", bool(fit) or not needs_fit

        request = FormatRequest.from_settings(self.formatting).with_defaults(FormatRequest.from_config(source_config))
        recorded_request = msgspec.convert(config.get("requested_format", {}), FormatRequest)
        formats = {request.prompt_format, config.get("prompt_format")}
        if has_replays:
            is_same_format = len(formats) == 1 and not (fit and fit.prompt_formats)
        else:  # --chat decides between the formats that are not in TEXT_FORMATS.
            is_same_format = len(formats) == 1 or formats.isdisjoint(TEXT_FORMATS) or has_only_documents
        yield "the prompt format", is_same_format or request.prompt_format == recorded_request.prompt_format

        quantization = config.get("quantization", "none")
        is_default = not attacks and (request.quantization, quantization) == ("auto", "none")
        yield "the quantization", is_default or request.quantization in (recorded_request.quantization, quantization)

        arguments = config.get("chat_template_arguments") or {}
        yield "the chat template arguments", has_only_documents or arguments == self.formatting.template_arguments
        if "max_reasoning_tokens" in config:
            is_too_low = file.filtered_items and config["max_reasoning_tokens"] < self.formatting.max_reasoning_tokens
        else:  # The file's completions were never retried.
            is_too_low = file.filtered_items or (config.get("chat") and not attacks and self._can_reason())
        yield "the reasoning limit", not is_too_low

    def _can_reason(self) -> bool:
        return "think" in (read_chat_template(self._tokenizer_name, self.model.revision) or "").lower()


def link_equivalent_steps(steps: Iterable[Step]) -> list[Step]:
    """Return `steps`, with each generation step linked to those that have the same model and decoding."""
    groups: dict[bytes, list[GenerationStep]] = defaultdict(list)
    linked_steps = []
    for step in steps:
        if isinstance(step, GenerationStep):
            group = groups[msgspec.json.encode([step.model, step.decoding], order="deterministic")]
            step = replace(step, equivalent_steps=group)
            group.append(step)
        linked_steps.append(step)
    return linked_steps


def _copy_file(source: Path, target: Path) -> None:
    with atomic_path(target) as temp_path:
        shutil.copyfile(source, temp_path)


def _hash_domains(prompts: PromptRecords) -> str:
    return compute_fingerprint([prompt.get("domain") for prompt in prompts])


def _is_adapter(config: Mapping[str, Any]) -> bool:
    """Return whether `config` records an adapter, whose `weights` have the form "ADAPTER_DIGEST+BASE_DIGEST"."""
    return "+" in str(config["weights"]) or bool((config.get("served_model") or {}).get("adapters"))


def _has_changed_served_weights(config: Mapping[str, Any]) -> bool:
    """Return whether the local weights that the server reported loading have changed since generation."""
    served_model = config.get("served_model") or {}
    weights, source = served_model.get("weights"), served_model.get("source")
    return bool(weights and source and Path(source).exists()) and _cached_has_same_weights(weights, source) is False
