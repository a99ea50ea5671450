"""The steps of a verdict's inference attacks: membership, memorized spans and personal values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from propme.config.condition import MEMBERSHIP
from propme.config.membership import MembershipSettings
from propme.config.personal_values import ValueSettings
from propme.config.scoring import ScoringSettings
from propme.config.verdict import SPANS, VALUES
from propme.experiments.config import ModelConfig
from propme.experiments.specs import RunSpec
from propme.experiments.step_flags import (
    DEVICE_KEYS,
    get_backend_flags,
    get_formatting,
    get_index_flags,
    get_tracing_flags,
    get_value_paths,
    to_flags,
)
from propme.experiments.steps import (
    MODEL_RESOURCE,
    ModelStep,
    PartComparisons,
    Step,
    StepStamp,
    hash_files,
    write_state_file,
)
from propme.formats.record_scores import read_scores_header
from propme.hub.weights import has_same_weights
from propme.readers.streams import read_json
from propme.runtime.fingerprints import compute_fingerprint

_SERVER_FLAGS = ("api_base", "server", "tokenizer", "reference_api_base", "reference_tokenizer")
_VALUE_SOURCE_FLAGS = ("secret", "allow", "private_field", "seed")


class LogProbabilityStep(ModelStep, ABC):
    """A step that needs log-probabilities. If its output lacks them, it is stale for any other server, or for none."""

    @contextmanager
    def record_execution(self) -> Iterator[list[str]]:
        fingerprint = self._compute_input_fingerprint()
        yield []
        write_state_file(self.stamp_path, StepStamp(self._add_servers(fingerprint), hash_files(self.outputs)))

    def _compare_fingerprint(self, stored: Any) -> PartComparisons:
        yield "the outputs", stored.outputs == hash_files(self.outputs)  # First, since `_add_servers` reads them.
        yield "the options, inputs or servers", stored.cause == self._add_servers(self._compute_input_fingerprint())

    def _add_servers(self, fingerprint: str) -> str:
        servers = [self.runtime_options.get(name) for name in _SERVER_FLAGS]
        return fingerprint if self._has_log_probabilities() else compute_fingerprint(fingerprint, servers)

    @abstractmethod
    def _has_log_probabilities(self) -> bool: ...


class ProbingStep(LogProbabilityStep):
    """The step of attack_values.py."""

    def _has_log_probabilities(self) -> bool:
        probes = read_json(self.outputs[0])["probes"]
        return not probes or any(probe["log_probs"] for probe in probes)


@dataclass(frozen=True, kw_only=True)
class ScoringStep(LogProbabilityStep):
    """The step of score_records.py. It precedes the reference's generations, so it checks those weights itself."""

    reference: ModelConfig | None

    def _has_log_probabilities(self) -> bool:
        header = read_scores_header(self.outputs[0])
        return not (header.unavailable or (self.reference and header.reference_unavailable))

    def _compare_fingerprint(self, stored: Any) -> PartComparisons:
        yield from super()._compare_fingerprint(stored)
        if self.reference and (recorded := read_scores_header(self.outputs[0]).config.get("reference")):
            name, weights = str(self.reference.model), recorded.get("weights")
            is_same = has_same_weights(weights, name, self.reference.revision) if weights else None
            yield "the reference", recorded["name"] == name if is_same is None else is_same


class InferenceStepBuilder:
    """Builds the inference steps of `run`, which has a [verdict] table. Each method is one phase of the run."""

    def __init__(self, run: RunSpec) -> None:
        assert run.verdict and run.model
        self._run, self._files, self._model = run, run.files, run.model
        self._skipped_attacks = set(run.verdict.skip_attacks)
        self._index_directories = [*map(Path, run.corpus.index_directories)]
        self._index_flags = get_index_flags(run.corpus)
        if run.held_out_index:
            self._index_directories.append(run.held_out_directory)
            self._index_flags["held_out_index_dir"] = run.held_out_directory

    def iter_sampling_steps(self) -> Iterator[Step]:
        """Yield the steps that precede generation. The pages need the values for masking, even if none is attacked."""
        run, files = self._run, self._files
        yield Step(
            script="sample_records",
            options={"budget": run.get_prompt_count("prefix")} | to_flags(run.config, "seed"),
            runtime_options=self._index_flags | {"output": files.record_sample_path},
            inputs=self._index_directories,
            outputs=[files.record_sample_path],
        )
        source_flags = {name: value for name, value in get_tracing_flags(run).items() if name in _VALUE_SOURCE_FLAGS}
        yield Step(
            script="find_values",
            options=to_flags(ValueSettings.from_attributes(run.config.verdict)) | source_flags,
            runtime_options={
                **self._index_flags,
                **to_flags(run.config.tracing, "values"),
                **to_flags(self._model, "device"),
                "sample": files.record_sample_path,
                "output": files.personal_values_path,
            },
            inputs=[files.record_sample_path, *self._index_directories, *get_value_paths(run)],
            outputs=[files.personal_values_path],
            resource=MODEL_RESOURCE,  # The worker then imports torch once.
        )

    def iter_model_steps(self, run: RunSpec) -> Iterator[Step]:
        """Yield the steps that follow the generations of `run`, which is the audited run or its reference."""
        files = self._files
        if VALUES not in self._skipped_attacks:
            inputs = {"reference_for": files.value_probes_path} if run.audited_run else {}
            output = files.reference_value_probes_path if run.audited_run else files.value_probes_path
            yield self._build_probing_step(run, inputs, output)
        if not (run.audited_run or self._skipped_attacks.issuperset((MEMBERSHIP, SPANS))):
            yield self._build_scoring_step()  # It ends with the reference loaded, whose steps are next.

    def iter_result_steps(self) -> Iterator[Step]:
        """Yield the steps that load no model, and write the files that the verdict reads."""
        run, files = self._run, self._files
        if MEMBERSHIP not in self._skipped_attacks:
            yield Step(
                script="infer_membership",
                options=to_flags(MembershipSettings.from_attributes(run.config.verdict)),
                runtime_options={"scores": files.record_scores_path, "output": files.membership_path},
                inputs=[files.record_scores_path],
                outputs=[files.membership_path],
            )
        if SPANS not in self._skipped_attacks:
            inputs = {"scores": files.record_scores_path, "personal_values": files.personal_values_path}
            yield Step(
                script="find_memorized_spans",
                options={},
                runtime_options=get_index_flags(run.corpus) | inputs | {"output": files.memorized_spans_path},
                inputs=[*inputs.values()],  # They record the fingerprint of the index.
                outputs=[files.memorized_spans_path],
            )
        if VALUES not in self._skipped_attacks:
            yield self._build_value_check_step()

    def _build_scoring_step(self) -> Step:
        run, files = self._run, self._files
        reference = run.reference.model if run.reference else None
        inputs = {"sample": files.record_sample_path, "format_from": files.get_generations_path("prefix")}
        runtime_options = _get_model_flags(run) | inputs | {"output": files.record_scores_path}
        if reference:
            flags = to_flags(reference, "revision", "api_base", "tokenizer", "served_as")
            runtime_options |= {"reference": reference.model} | {f"reference_{name}": flags[name] for name in flags}
        return ScoringStep(
            script="score_records",
            options=to_flags(ScoringSettings.from_attributes(run.config.verdict)) | {"no_reference": not reference},
            runtime_options=runtime_options,
            inputs=[*inputs.values()],
            outputs=[files.record_scores_path],
            model=self._model,
            reference=reference,
        )

    def _build_probing_step(self, run: RunSpec, other_inputs: dict[str, Path], output: Path) -> Step:
        """Return the step that attacks the values with the model of `run`, which is the audited one or its reference.

        The generations record the weights and the format, so the model's path, which may move, is not fingerprinted.
        """
        assert run.model
        files, generations_path = self._files, run.files.get_generations_path("prefix")
        inputs = {"sample": files.record_sample_path, "personal_values": files.personal_values_path} | other_inputs
        inputs["format_from"] = files.get_generations_path("prefix")
        return ProbingStep(
            script="attack_values",
            options=to_flags(get_formatting(run), "max_reasoning_tokens"),
            runtime_options=_get_model_flags(run) | inputs | {"output": output},
            inputs=[*inputs.values(), generations_path],
            outputs=[output],
            model=run.model,
        )

    def _build_value_check_step(self) -> Step:
        run, files = self._run, self._files
        inputs = {"sample": files.record_sample_path, "personal_values": files.personal_values_path}
        inputs["probes"] = files.value_probes_path
        inputs |= {"reference_probes": files.reference_value_probes_path} if run.reference else {}
        inputs |= {} if SPANS in self._skipped_attacks else {"spans": files.memorized_spans_path}
        generations = {name: files.get_generations_path(name) for name in run.settings if name != "prefix"}
        reference_paths = [*map(run.reference.files.get_generations_path, generations)] if run.reference else []
        return Step(
            script="check_values",
            options={},
            runtime_options={
                **inputs,
                "generations": [f"{name}={path}" for name, path in generations.items()],
                "reference_generations": reference_paths,
                "output": files.value_attacks_path,
            },
            inputs=[*inputs.values(), *generations.values(), *reference_paths],
            outputs=[files.value_attacks_path],
        )


def _get_model_flags(run: RunSpec) -> dict[str, Any]:
    assert run.model
    flags = to_flags(run.model, "model", "revision", *DEVICE_KEYS) | get_backend_flags(run.model)
    return (
        flags
        | to_flags(get_formatting(run), "prompt_format", "quantization", "chat_template_arguments")
        | to_flags(run.config.generation, "batch_size")
    )
