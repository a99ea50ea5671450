"""The steps of one run, from its index to its traces."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from propme.config.extraction import ExtractionSettings
from propme.config.generation import GREEDY, BatchingSettings, ChatSettings, DecodingSettings
from propme.config.indexing import BuildOptions, to_name_tuple
from propme.errors import PropMeError
from propme.experiments.generation_step import GenerationStep
from propme.experiments.shared_index import IndexStep, SharedIndex
from propme.experiments.specs import RunSpec
from propme.experiments.step_flags import (
    DEVICE_KEYS,
    get_backend_flags,
    get_build_options,
    get_corpus_flags,
    get_formatting,
    get_index_flags,
    get_prefix_flags,
    get_tracing_flags,
    get_value_paths,
    select_paths_inside,
    to_flags,
    to_non_default_flags,
)
from propme.experiments.steps import MODEL_RESOURCE, Step
from propme.formats import index_paths, run_paths
from propme.formats.generations import read_generations_file
from propme.formats.results import PROMPTLESS
from propme.formats.run_paths import RunDirectory
from propme.hub.model_sources import has_chat_template
from propme.runtime.fingerprints import compute_fingerprint

# Changed prompts force regeneration, so prompt steps use these pinned versions instead of the package version.
_PROMPTS_VERSION = "0.1.0"
_PREFIXES_VERSION = "0.3.0"


class RunStepBuilder:
    """Builds the steps of `run`. The files in `excluded_paths` are not part of any corpus."""

    def __init__(self, run: RunSpec, excluded_paths: list[str]) -> None:
        self.run, self.excluded_paths = run, excluded_paths
        self._index_directories = [*map(Path, run.corpus.index_directories)]

    def iter_prompt_steps(self) -> Iterator[Step]:
        """Yield the steps that build the indexes and write the prompts. A scanned run has no corpus index."""
        run = self.run
        if run.corpus.data and not run.corpus.is_scanned:
            yield self.build_index_step()
        if run.held_out_index:
            yield self._build_held_out_index_step()

        for setting in run.settings if run.should_generate or not run.model else ():
            yield self._build_prefixes_step() if setting == "prefix" else self._build_prompts_step(setting)
        if run.has_unseen_prefixes:
            yield self._build_unseen_prefixes_step()

    def iter_generation_steps(self) -> Iterator[Step]:
        """Yield the steps that need a GPU or a server. The attack is first, and selects the format for the others."""
        run = self.run
        for setting in sorted(run.settings, key=lambda name: name != "prefix") if run.should_generate else ():
            yield self._build_generation_step(setting, run.files, self.get_prompts_path(setting))
        if run.has_unseen_prefixes:
            yield self._build_generation_step("prefix", run.files.unseen_prefixes, self.unseen_prefixes_path)
            yield self._build_extraction_step(run.files.unseen_prefixes)
        if run.has_extraction:
            yield self._build_extraction_step(run.files)

    def iter_tracing_steps(self) -> Iterator[Step]:
        """Yield the steps that trace the generations and their controls. A scan traces a scanned run instead."""
        run, is_indexed = self.run, not self.run.corpus.is_scanned
        for setting in run.settings:
            if is_indexed:
                yield self._build_trace_step(setting)
            if run.held_out_index:
                yield self._build_human_text_step(setting)
            if is_indexed and run.held_out_index:
                yield self._build_trace_step(setting, is_human_text=True)

    def get_prompts_path(self, setting: str) -> Path:
        """Return the prompt file of `setting`. Scanned runs with equal flags share one file of prefixes."""
        if setting != "prefix" or not self.run.corpus.is_scanned:
            return self.run.files.get_prompts_path(setting)
        suffix = compute_fingerprint(self._sampling_flags, self.corpus_flags)[:8]
        return RunDirectory(self.run.project.indexes_directory / f"prefixes-{suffix}").uncounted_prefixes_path

    def get_traced_path(self, setting: str) -> Path:
        """Return the file to trace for `setting`: its generations, the authors' generations or its prompts."""
        run = self.run
        if not run.model:
            return self.get_prompts_path(setting)
        if not run.config.authors_data:
            return run.files.get_generations_path(setting)
        if setting not in run.model.authors_files:
            raise PropMeError(f"{run.title}: the authors have no generations for {setting!r}; omit --authors-data")
        return Path(run.config.authors_data, run.model.authors_files[setting])

    @property
    def unseen_prefixes_path(self) -> Path:
        files = self.run.files.unseen_prefixes
        return files.uncounted_prefixes_path if self.run.corpus.is_scanned else files.get_prompts_path("prefix")

    @cached_property
    def corpus_flags(self) -> dict[str, Any]:
        return get_corpus_flags(self.run.corpus, self.excluded_paths)

    @property
    def _sampling_flags(self) -> dict[str, Any]:
        return get_prefix_flags(self.run) | {"exclude_sources": self.run.corpus.exclude_sources}

    @cached_property
    def _is_audited_chat(self) -> bool:
        return _is_chat(self.run.audited_run or self.run)

    @cached_property
    def _chat(self) -> ChatSettings:
        """The chat settings of generation. A reference uses chat mode only if the audited model does."""
        assert self.run.model
        is_chat = self._is_audited_chat and (not self.run.audited_run or _is_chat(self.run))
        return ChatSettings("on", self.run.model.system or None) if is_chat else ChatSettings("off")

    def build_index_step(self) -> IndexStep:
        """Return the step that builds the corpus index."""
        corpus, shared_index, directory = self.run.corpus, self.run.shared_index, self._index_directories[0]
        options = get_build_options(corpus, self.excluded_paths)
        if shared_index:  # The runner manages this directory, so it may overwrite it.
            options = replace(options, overwrite=True)
        if shared_index and shared_index.is_tokenizer_missing:  # The index contains a copy of the tokenizer.
            options = replace(options, tokenizer=str(directory))
        return _build_index_step(options, corpus.data, directory, shared_index, inputs=[])

    def _build_held_out_index_step(self) -> IndexStep:
        """Return the step that indexes the held-out data with the reader options and tokenizer of the corpus."""
        run, corpus, corpus_index = self.run, self.run.corpus, self._index_directories[:1]
        other_paths = [*to_name_tuple(corpus.exclude), *self.excluded_paths, *corpus.data]
        exclude = select_paths_inside(other_paths, corpus.held_out)
        options = BuildOptions.from_attributes(corpus, exclude=exclude, overwrite=True, shards=None, scheduler=None)
        if corpus_index:
            has_tokenizer = corpus.data or (corpus_index[0] / index_paths.TOKENIZER).is_file()
            options = replace(options, tokenizer=str(corpus_index[0]) if has_tokenizer else corpus.tokenizer or "llama")
        return _build_index_step(options, corpus.held_out, run.held_out_directory, run.held_out_index, corpus_index)

    def _build_prefixes_step(self) -> Step:
        """Return the step that samples the attack's prefixes from the corpus index, or from the corpus files."""
        corpus, output = self.run.corpus, self.get_prompts_path("prefix")
        return Step(
            script="extract_prefixes",
            options=self._sampling_flags | (self.corpus_flags if corpus.is_scanned else {}),
            runtime_options=({} if corpus.is_scanned else get_index_flags(corpus)) | {"output_path": output},
            inputs=self._index_directories,
            outputs=[output],
            version=_PREFIXES_VERSION,
        )

    def _build_unseen_prefixes_step(self) -> Step:
        """Return the step that samples control prefixes from held-out documents that are not in the corpus."""
        run, options = self.run, get_prefix_flags(self.run)
        source_flags: dict[str, Any] = {"index_dir": run.held_out_directory}
        if run.corpus.is_scanned:
            options["unseen_later"] = True
        else:
            source_flags = get_index_flags(run.corpus) | source_flags | {"unseen_in": run.corpus.index_directories}
        return Step(
            script="extract_prefixes",
            options=options,
            runtime_options=source_flags | {"output_path": self.unseen_prefixes_path},
            inputs=[run.held_out_directory, *self._index_directories],
            outputs=[self.unseen_prefixes_path],
            version=_PREFIXES_VERSION,
        )

    def _build_prompts_step(self, setting: str) -> Step:
        """Return the step that writes the prompts of `setting`. A reference gets the audited model's prompts."""
        run, corpus, audited_run = self.run, self.run.corpus, self.run.audited_run or self.run
        source, output = corpus.prompts.get(setting), self.get_prompts_path(setting)
        options = {
            "setting": setting if setting in ("generic", *PROMPTLESS) else "specific",
            "num_prompts": run.get_prompt_count(setting),
            **to_flags(corpus, "language"),
            **to_flags(run.config, "seed"),
        }
        runtime_options: dict[str, Any] = {"prompts": source, "output_path": output}
        inputs = []
        if source:
            runtime_options |= to_flags(corpus, "skip_bad_records")
            inputs = [Path(source)]
        elif setting == "specific":
            runtime_options["held_out_index_dir"] = audited_run.held_out_directory
            inputs = [audited_run.held_out_directory]
        if self._is_audited_chat:
            assert audited_run.model
            options |= {"chat": True} | to_flags(audited_run.model, "system")
        # The script finds the most frequent system prompt. With an index, it also drops prompts that occur in it.
        if corpus.is_scanned and self._is_audited_chat:
            runtime_options = self.corpus_flags | runtime_options
        elif not corpus.is_scanned and run.model and (setting not in PROMPTLESS or self._is_audited_chat):
            runtime_options = get_index_flags(corpus) | runtime_options
            inputs = [*self._index_directories, *inputs]
        return Step(
            script="make_prompts",
            options=options,
            runtime_options=runtime_options,
            inputs=inputs,
            outputs=[output],
            version=_PROMPTS_VERSION,
        )

    def _build_generation_step(self, setting: str, files: RunDirectory, prompts_path: Path) -> Step:
        """Return the step that completes the prompts in `prompts_path` as `setting` of `files`."""
        run, model, output = self.run, self.run.model, files.get_generations_path(setting)
        assert model
        sampling = {"do_sample": True, "num_beams": 1} if setting in PROMPTLESS else {}
        decoding = DecodingSettings.from_attributes(run.config.generation, seed=run.config.seed, **sampling)
        options = to_flags(model, "model", "revision") | to_flags(decoding)
        if not decoding.do_sample:
            options = {name: value for name, value in options.items() if name not in GREEDY}

        formatting, format_source = get_formatting(run), _find_format_source(run, output)
        runtime_options = to_flags(self._chat) | to_non_default_flags(formatting) | {"format_from": format_source}
        runtime_options |= to_flags(BatchingSettings.from_attributes(run.config.generation))
        runtime_options |= {"input_jsonl": prompts_path, "output_file": output}
        runtime_options |= get_backend_flags(model)
        return GenerationStep(
            script="generate_vllm" if model.api_base else "generate",
            options=options,
            runtime_options=runtime_options,
            inputs=[prompts_path, *filter(None, [format_source])],
            required_input=prompts_path,
            outputs=[output],
            model=model,
            decoding=decoding,
            chat=self._chat,
            formatting=formatting,
            format_source=format_source,
            project=run.project,
        )

    def _build_extraction_step(self, files: RunDirectory) -> Step:
        """Return the step that scores the prefix generations in `files`. It loads the model only for probabilities."""
        run, model = self.run, self.run.model
        assert model
        settings = ExtractionSettings.from_attributes(run.config.extraction).to_dict()
        # extraction.py takes each list as several values of one flag.
        options = {name: [*value] if isinstance(value, tuple) else value for name, value in settings.items()}
        inputs = {"prefixes": files.get_prompts_path("prefix"), "generations": files.get_generations_path("prefix")}
        runtime_options = inputs | get_index_flags(run.corpus) | {"keep_short": True, "output": files.extraction_path}
        if run.config.extraction.probabilities:
            # The generations record their weights, so the model's path, which may move, is not fingerprinted.
            options |= to_flags(DecodingSettings.from_attributes(run.config.generation), *GREEDY)
            runtime_options |= to_flags(model, "model", "revision", *DEVICE_KEYS)
        return Step(
            script="extraction",
            options=options,
            runtime_options=runtime_options,
            inputs=[*inputs.values(), *self._index_directories],
            required_input=inputs["prefixes"],
            outputs=[files.extraction_path],
            resource=MODEL_RESOURCE,
        )

    def _build_human_text_step(self, setting: str) -> Step:
        """Return the step that samples held-out text with the lengths of the generations of `setting`."""
        run, output = self.run, self.run.files.human_text.get_human_text_path(setting)
        flags: dict[str, Any] = {"held_out_index_dir": run.held_out_directory}
        if run.corpus.is_scanned:  # The generations are not traced yet.
            flags["like_generations"] = lengths_path = self.get_traced_path(setting)
        else:
            flags = get_index_flags(run.corpus) | flags | {"like": run.files.get_summary_path(setting)}
            lengths_path = run_paths.get_per_generation_path(flags["like"])
        return Step(
            script="cut_human_text",
            options=to_flags(run.config, "seed"),
            runtime_options=flags | {"output_path": output},
            inputs=[lengths_path, run.held_out_directory, *self._index_directories],
            outputs=[output],
        )

    def _build_trace_step(self, setting: str, is_human_text: bool = False) -> Step:
        """Return the step that traces the file of `get_traced_path`, or all the held-out text of `setting`."""
        run, corpus, table = self.run, self.run.corpus, self.run.config.tracing
        if is_human_text:
            files, table = run.files.human_text, replace(table, limit=None, enable_print=False)
            dataset_flags = {"dataset": files.get_human_text_path(setting), "is_jsonl": True}
        else:
            files, format_flag = run.files, "is_generation_json" if run.model else "is_jsonl"
            dataset_flags = {"dataset": self.get_traced_path(setting), format_flag: True}
        runtime_options = {
            **to_flags(table, "num_workers", "enable_print", "values"),
            **dataset_flags,
            **get_index_flags(corpus),
            "unigram_probs_path": corpus.unigram_probs,
            "summary_output": files.get_summary_path(setting),
            "results_output": files.get_results_path(setting),
        }
        # A leak or a prompt can be from any record, and an audit searches only a sample of them for personal values.
        mask_flags = {"mask_all": True} if (run.audited_run or run).verdict else {}
        return Step(
            script="simple_trace",
            options=get_tracing_flags(run) | to_flags(table, "limit") | mask_flags,
            runtime_options=runtime_options,
            inputs=[runtime_options["dataset"], *self._index_directories, *corpus.unigram_paths, *get_value_paths(run)],
            outputs=get_trace_outputs(run, files, setting),
            always_runs=table.enable_print,
        )


def get_trace_outputs(run: RunSpec, files: RunDirectory, setting: str) -> list[Path]:
    """Return the paths that tracing `setting` of `run` writes under `files`."""
    summary_path, table = files.get_summary_path(setting), run.config.tracing
    known_values_paths = [run_paths.get_known_values_path(summary_path)] if table.values or table.private_fields else []
    return [*files.get_trace_paths(setting), run_paths.get_findings_path(summary_path), *known_values_paths]


def _build_index_step(
    options: BuildOptions, data: list[str], directory: Path, shared_index: SharedIndex | None, inputs: list[Path]
) -> IndexStep:
    return IndexStep(
        script="build_index",
        options=to_flags(options) | {"workers": None, "worker_id": None},  # The runner is not a job array.
        runtime_options={"data_dir": data, "save_dir": directory},
        inputs=inputs,
        outputs=[directory],
        shared_index=shared_index,
    )


def _is_chat(run: RunSpec) -> bool:
    """Return whether the model of `run` is a chat model.

    The first available source decides: the `chat` key, the presence of a chat template, the config of stored
    generations, and finally `api_base`, since a model whose files are unavailable is assumed to be a hosted chat model.
    """
    model = run.model
    if model is None:
        return False
    if model.chat is not None:
        return model.chat
    if (has_template := has_chat_template(str(model.tokenizer or model.model), model.revision)) is not None:
        return has_template
    for path in map(run.files.get_generations_path, run.settings):
        if path.is_file():
            return bool(read_generations_file(path).config.get("chat"))
    return bool(model.api_base)


def _find_format_source(run: RunSpec, output: Path) -> Path | None:
    """Return the generations of the attack whose prompt format and quantization `output` is to use, if any."""
    attack_path = (run.audited_run or run).files.get_generations_path("prefix")
    # A target of one setting uses the attack that a run of the whole experiment has left.
    was_generated = "prefix" in (run.config.settings or ["prefix"]) and attack_path.is_file()
    return attack_path if output != attack_path and ("prefix" in run.settings or was_generated) else None
