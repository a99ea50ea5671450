"""Validation before the first step runs, so that an error such as a missing file does not surface hours later."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from propme.config.condition import EXTRACTION, VERDICT_SCOPES
from propme.config.indexing import to_name_tuple
from propme.errors import PropMeError
from propme.experiments.generation_step import GenerationStep
from propme.experiments.specs import Experiment, RunSpec
from propme.experiments.step_flags import get_build_options
from propme.experiments.steps import Step


def check_runs(runs: Sequence[RunSpec]) -> None:
    """Raise PropMeError if any of `runs` is invalid, or conflicts with another."""
    _check_directories(runs)
    _check_servers(runs)
    for run in runs:
        _check_corpus(run)
        _check_reference(run)
        _check_verdict(run)


def _check_directories(runs: Iterable[RunSpec]) -> None:
    """Raise if different runs have the same directory. Runs that differ only in `settings` may share one."""
    runs_by_directory: dict[Path, RunSpec] = {}
    for run in runs:
        base_run = run.with_settings([])
        if runs_by_directory.setdefault(run.directory, base_run) != base_run:
            raise PropMeError(f"two experiments have the output directory {run.directory}; rename one of their files")


def _check_servers(runs: Iterable[RunSpec]) -> None:
    """Raise if one server is to serve two revisions of a model. API requests carry no revision."""
    revisions: dict[tuple[str | None, str | None], str | None] = {}
    for model in (run.model for run in runs if run.model and run.model.api_base):
        if revisions.setdefault((model.api_base, model.model), model.revision) != model.revision:
            raise PropMeError(
                f"{model.api_base} cannot serve two revisions of {model.model}; "
                "run one checkpoint at a time, then the comparison without a server"
            )


def _check_reference(run: RunSpec) -> None:
    """Raise if the reference equals the model, which would hide any leak. --model sets both to one value."""
    model, reference_model = run.model, run.reference and run.reference.model
    keys = ("model", "revision", "api_base", "served_as")
    if model and reference_model and all(getattr(model, key) == getattr(reference_model, key) for key in keys):
        raise PropMeError(
            f"{run.title}: the reference is the same model, {model.model}; change one with --set models.NAME.model=..."
        )


def _check_verdict(run: RunSpec) -> None:
    if not run.verdict:
        return
    if not run.has_extraction:
        raise PropMeError(f"{run.title}: a verdict requires generating the prefix setting; add it to `settings`")
    if run.corpus.is_scanned:
        raise PropMeError(f"{run.title}: a verdict needs an index for record lookups; remove `index = false`")
    condition = run.verdict.condition
    valid_scopes = [*run.settings, EXTRACTION, *VERDICT_SCOPES]
    for name in (comparison.name for comparison in condition.comparisons) if condition else ():
        if name[0] not in valid_scopes:
            raise PropMeError(
                f"--fail-if names {'.'.join(name)}; a metric name must start with one of {', '.join(valid_scopes)}"
            )


def check_clean_outputs(runs: Sequence[RunSpec], excluded_paths: list[str]) -> None:
    """Raise if the --clean-output of one of `runs` cannot be written. `excluded_paths` are inputs besides the data."""
    runs_by_output: dict[str, RunSpec] = {}
    for run in runs:
        if run.audited_run or not (run.verdict and (output := run.verdict.clean_output)):
            continue
        from propme.audit.clean_data import plan_clean_paths
        from propme.index.build.corpus_input import CorpusInput

        if runs_by_output.setdefault(output, run).directory != run.directory:
            raise PropMeError(f"several runs would write {output}; run `propme make-verdict --clean-output` for each")
        if not run.corpus.data:
            raise PropMeError(f"{run.title}: `clean_output` copies the training files; list them in `data`")
        options = get_build_options(run.corpus, excluded_paths)
        files = CorpusInput(map(Path, run.corpus.data), options).find_files().files
        input_names = [name for other in runs for name in (*other.corpus.data, *other.corpus.index_directories)]
        input_names += filter(os.path.exists, (str(other.model.model) for other in runs if other.model))
        input_paths = [*map(Path, [*input_names, *excluded_paths]), *(other.directory for other in runs)]
        plan_clean_paths(files, Path(output), input_paths)


def _check_corpus(run: RunSpec) -> None:
    corpus = run.corpus
    data_paths = [*corpus.data, *corpus.held_out, *to_name_tuple(corpus.exclude)]
    for name in filter(None, [*data_paths, corpus.unigram_probs, *map(corpus.prompts.get, run.settings)]):
        if not Path(name).exists():
            raise PropMeError(
                f"{run.title}: {name} does not exist; paths are relative to the experiment file's directory"
            )
    if overlap := set(corpus.data) & set(corpus.held_out):
        raise PropMeError(f"{run.title}: {min(overlap)} is both `data` and `held_out`; remove it from one of them")
    if corpus.is_scanned and not corpus.data:
        raise PropMeError(f"{run.title}: `index = false` requires `data`; list the corpus files to scan there")
    if corpus.data and len(corpus.index_directories) > 1:
        raise PropMeError(f"{run.title}: `data` builds a single index; set `index` to one path, or remove `data`")


def check_models(steps: Iterable[Step]) -> None:
    """Raise if the model directory of a stale generation step in `steps` does not exist."""
    for step in steps:
        if isinstance(step, GenerationStep) and not step.model.api_base:
            directory = Path(step.model_name)
            is_missing = directory.is_absolute() and not directory.exists()
            if is_missing and not (step.has_empty_input or step.reuse_outputs(dry_run=True)):
                raise PropMeError(
                    f"there is no model at {directory} to generate {step.outputs[0]}; "
                    "paths are relative to the experiment file's directory"
                )


def find_missing_indexes(experiments: Iterable[Experiment]) -> list[Path]:
    """Return the index directories of `experiments` that do not exist and that no step builds."""
    corpora = [run.corpus for experiment in experiments for run in experiment.runs.values()]
    directories = [Path(name) for corpus in corpora if not corpus.data for name in corpus.index_directories]
    return [directory for directory in dict.fromkeys(directories) if not directory.is_dir()]
