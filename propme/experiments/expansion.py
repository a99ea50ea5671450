"""Expansion of a validated experiment config into its runs."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from propme.errors import PropMeError
from propme.experiments.config import CorpusConfig, ExperimentConfig, ModelConfig
from propme.experiments.locations import ProjectRoots, resolve_model_name, resolve_path
from propme.experiments.shared_index import SharedIndex, find_shared_index
from propme.experiments.specs import RunSpec
from propme.formats.results import PROMPTLESS


class RunExpander:
    """Builds the runs of the experiment file at `path`. `shipped_prompts` names the bundled prompt sets."""

    def __init__(self, path: Path, output_dir: Path, shipped_prompts: Collection[str]) -> None:
        self._path, self._shipped_prompts = path, shipped_prompts
        self._project = ProjectRoots(Path(resolve_path(".", path.parent)), output_dir)
        self.directory = output_dir / path.stem

    def iter_runs(self, config: ExperimentConfig, point_label: str = "") -> Iterator[tuple[str, RunSpec]]:
        """Yield `(label, run)` for each audited model and corpus. `point_label` identifies the sweep point, if any."""
        models, reference_name = self._resolve_models(config)
        audited_names = [name for name in models if name != reference_name]
        for corpus_name in config.corpora:
            runs = {
                name: self._build_run(config, name, model, corpus_name, point_label) for name, model in models.items()
            }
            reference = None
            if reference_name:  # The reference is itself a control, so it gets no held-out control.
                reference = runs[reference_name]._replace(held_out_index=None, audited_run=runs[audited_names[0]])
            for name in audited_names:
                run = runs[name]._replace(reference=reference)
                if len(audited_names) == len(config.corpora) == 1 and config.title:
                    run = run._replace(title=f"{config.title}, {point_label}" if point_label else config.title)
                if len(config.corpora) == 1:
                    yield name, run
                else:
                    yield (corpus_name if len(audited_names) == 1 else f"{name} on {corpus_name}"), run

    def _resolve_models(self, config: ExperimentConfig) -> tuple[dict[str, ModelConfig | None], str | None]:
        """Return the models by name, and the name of the reference or None."""
        references = [name for name, model in config.models.items() if model.reference]
        if len(references) > 1:
            raise PropMeError(f"{self._path}: {' and '.join(references)} have `reference = true`; choose one")
        if references and len(config.models) == 1:
            raise PropMeError(f"{self._path}: the only model is the reference; add a model to audit")
        models: dict[str, ModelConfig | None] = {
            name: replace(model, model=model.model or resolve_model_name(name, self._path.parent))
            for name, model in config.models.items()
        }
        return models or {"prompts": None}, references[0] if references else None

    def _build_run(
        self, config: ExperimentConfig, model_name: str, model: ModelConfig | None, corpus_name: str, point_label: str
    ) -> RunSpec:
        corpus_config, title = config.corpora[corpus_name], f"{model_name} on {corpus_name}"
        corpus, shared_index = self._resolve_index(_slugify_name(corpus_name), corpus_config)
        held_out = replace(corpus_config, data=corpus_config.held_out)
        held_out_name = f"{_slugify_name(corpus_name)}-held-out"
        directory_name = "-".join(map(_slugify_name, filter(None, [title, point_label])))
        return RunSpec(
            title=f"{title}, {point_label}" if point_label else title,
            directory=self.directory / directory_name,
            model=model,
            corpus=corpus,
            shared_index=shared_index,
            held_out_index=find_shared_index(held_out_name, held_out, self._project) if held_out.data else None,
            settings=self._resolve_settings(config, corpus, f"{self._path}, [corpora.{corpus_name}]"),
            config=config,
            project=self._project,
        )

    def _resolve_index(self, name: str, corpus: CorpusConfig) -> tuple[CorpusConfig, SharedIndex | None]:
        """Return `corpus` with `index` set, and the shared index if the runner manages that directory."""
        if corpus.index_directories or corpus.is_scanned:
            return corpus, None
        if not corpus.data:  # The index is built separately, as for the presets.
            return replace(corpus, index=[str(self._project.indexes_directory / name)]), None
        shared_index = find_shared_index(name, corpus, self._project)
        return replace(corpus, index=[str(shared_index.directory)]), shared_index

    def _resolve_settings(self, config: ExperimentConfig, corpus: CorpusConfig, location: str) -> list[str]:
        settings = list(dict.fromkeys(config.settings or ["generic", *corpus.prompts, "prefix"]))
        for setting in settings:
            check_prompts(setting, corpus, self._shipped_prompts, location)
        return settings


def check_prompts(setting: str, corpus: CorpusConfig, shipped_prompts: Collection[str], location: str) -> None:
    """Raise if `setting` has no source of prompts, or has a prompt file that it would ignore."""
    if setting in (*PROMPTLESS, "prefix"):
        if setting in corpus.prompts:
            raise PropMeError(f"{location}: the {setting} setting generates its own prompts; remove prompts.{setting}")
    elif setting == "specific" and corpus.held_out:
        return  # The prompts default to the starts of the held-out documents.
    elif setting not in corpus.prompts and f"{setting}_{corpus.language}" not in shipped_prompts:
        raise PropMeError(
            f'{location}: the setting {setting!r} has no prompts; add prompts.{setting} = "FILE", '
            f"or pass --prompts {setting}=FILE"
        )


def _slugify_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:100] or "unnamed"
