"""The schema of an experiment file. docs/experiments.md documents its keys.

Stage settings are derived from their declarations in `propme.config`. This module declares only the other keys.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, get_origin

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import FieldInfo

from propme.config import (
    DEFAULT_SEED,
    NonEmptyStr,
    NonNegativeInt,
    PositiveInt,
    Seed,
    Settings,
    describe_setting,
    get_setting_fields,
    get_setting_meta,
)
from propme.config.extraction import ExtractionSettings
from propme.config.generation import BatchingSettings, DecodingSettings, FormattingSettings
from propme.config.indexing import BuildOptions
from propme.config.membership import MembershipSettings
from propme.config.personal_values import ValueSettings
from propme.config.prompts import PromptSettings
from propme.config.scoring import ScoringSettings
from propme.config.tracing import TraceSettings
from propme.config.verdict import VerdictSettings
from propme.errors import PropMeError

Name = Annotated[str, Meta(pattern=r"^\w[\w-]*\Z")]
VERDICT_SETTINGS_TYPES = (VerdictSettings, MembershipSettings, ValueSettings, ScoringSettings)


def _define_table(*settings_types: type[Settings], excluded_keys: Collection[str] = ()) -> Any:
    """Return a Struct type with an optional field, None by default, for each setting of `settings_types`."""
    keys = [
        (
            declaration.name,
            Annotated[declaration.type | None, get_setting_meta(declaration)],
            field(default=None, name=declaration.encode_name),
        )
        for settings_type in settings_types
        for declaration in get_setting_fields(settings_type)
        if declaration.name not in excluded_keys
    ]
    return msgspec.defstruct("Keys", keys, forbid_unknown_fields=True)


class ModelConfig(_define_table(FormattingSettings)):  # type: ignore[misc]
    """A `[models.NAME]` table."""

    model: Annotated[NonEmptyStr | None, describe_setting("The model's Hub id or directory.", "NAME")] = None
    revision: Annotated[
        NonEmptyStr | None, describe_setting("The model's branch, tag or commit on the Hub.", "NAME")
    ] = None
    device: Annotated[NonEmptyStr | None, describe_setting("Run a local model on this device.", "NAME")] = None
    dtype: Annotated[NonEmptyStr | None, describe_setting("Run a local model in this precision.", "NAME")] = None
    api_base: Annotated[NonEmptyStr | None, describe_setting("Generate on this OpenAI-compatible server.", "URL")] = (
        None
    )
    tokenizer: Annotated[
        NonEmptyStr | None,
        describe_setting("The model's tokenizer, if the server uses another name for the model.", "NAME"),
    ] = None
    served_as: Annotated[NonEmptyStr | None, describe_setting("The model's name on the server.", "NAME")] = None
    server: Annotated[NonEmptyStr | None, describe_setting("The server's API dialect.", "NAME")] = None
    skip_server_check: Annotated[bool, describe_setting("Do not request the server's model list.")] = False
    request_timeout_s: Annotated[float | None, describe_setting("The timeout of each request, in seconds.", "S")] = None
    max_retries: Annotated[
        NonNegativeInt | None, describe_setting("The maximum number of retries of a failed request.", "N")
    ] = None
    chat: bool | None = None  # None selects chat mode if the model has a chat template.
    system: Annotated[
        str | None,
        describe_setting(
            "The system prompt of a chat model. The default is the most frequent one in the corpus.", "TEXT"
        ),
    ] = None
    reference: bool = False  # True if this model is the control for the other models.
    authors_files: dict[Name, NonEmptyStr] = field(default_factory=dict)  # By setting, relative to `authors_data`.


# The runner is not a job array, so it omits `workers` and `worker_id`. `tokenizer` is redeclared because it also
# applies to an existing index.
class CorpusConfig(_define_table(BuildOptions, excluded_keys=("workers", "worker_id", "tokenizer"))):  # type: ignore[misc]
    """A `[corpora.NAME]` table."""

    data: list[NonEmptyStr] = field(default_factory=list)
    held_out: list[NonEmptyStr] = field(default_factory=list)
    index: list[NonEmptyStr] | bool = field(default_factory=list)  # False scans `data` without an index.
    tokenizer: Annotated[
        NonEmptyStr | None, describe_setting("The tokenizer of the index.", "NAME", "tokenizer_model")
    ] = None
    unigram_probs: NonEmptyStr | None = None
    language: Annotated[
        NonEmptyStr, describe_setting("The language of the shipped prompts and of the minimal cues.", "CODE")
    ] = "en"
    exclude_sources: list[NonEmptyStr] = field(default_factory=list)
    prompts: dict[Name, NonEmptyStr] = field(default_factory=dict)  # Prompt files by setting.

    @property
    def is_scanned(self) -> bool:
        return self.index is False

    @property
    def index_directories(self) -> list[str]:
        return [] if isinstance(self.index, bool) else self.index

    @property
    def unigram_paths(self) -> list[Path]:
        return [Path(self.unigram_probs)] if self.unigram_probs else []


class PromptsConfig(_define_table(PromptSettings)):  # type: ignore[misc]
    """The `[prompts]` table."""

    counts: dict[Name, PositiveInt] = field(default_factory=dict)  # Overrides `count` by setting.


class GenerationConfig(_define_table(DecodingSettings, BatchingSettings, excluded_keys=["seed"])):  # type: ignore[misc]
    """The `[generation]` table."""


class TracingConfig(_define_table(TraceSettings, excluded_keys=["seed", "allow"])):  # type: ignore[misc]
    """The `[tracing]` table."""

    limit: Annotated[
        PositiveInt | None, describe_setting("The maximum number of generations to trace per setting.", "N")
    ] = None
    num_workers: Annotated[PositiveInt | None, describe_setting("The number of tracing processes.", "N")] = None
    enable_print: Annotated[bool, describe_setting("Retrace, and print the spans and documents.")] = False


class ExtractionConfig(_define_table(ExtractionSettings)):  # type: ignore[misc]
    """The `[extraction]` table."""

    probabilities: Annotated[bool, describe_setting("Reload the model to compute (n, p)-extraction.")] = False


class VerdictConfig(_define_table(*VERDICT_SETTINGS_TYPES)):  # type: ignore[misc]
    """The `[verdict]` table."""


class ExperimentConfig(Struct, forbid_unknown_fields=True):
    """The top-level table of an experiment file."""

    format_version: int | None = None
    title: NonEmptyStr | None = None
    extends: NonEmptyStr | None = None
    compare: dict[str, str] = {}  # Targets by label.
    models: dict[str, ModelConfig] = {}
    corpora: dict[str, CorpusConfig] = {}
    settings: list[Name] = []
    seed: Seed = DEFAULT_SEED
    figures: bool = True  # Whether to write each run's figures/ directory.
    authors_data: Annotated[
        NonEmptyStr | None,
        describe_setting("Skip generation, and trace the authors' generations in this directory.", "DIR"),
    ] = None
    prompts: PromptsConfig = field(default_factory=PromptsConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    tracing: TracingConfig = field(default_factory=TracingConfig)
    extraction: ExtractionConfig = field(default_factory=ExtractionConfig)
    verdict: VerdictConfig | None = None  # If present, each run ends with a verdict.
    sweep: dict[str, Any] = {}  # Lists of values, nested like the keys above.


# The Struct type of each table, by key path. `*` matches every model or corpus name.
TABLES: dict[tuple[str, ...], Any] = {
    (): ExperimentConfig,
    ("models", "*"): ModelConfig,
    ("corpora", "*"): CorpusConfig,
    ("prompts",): PromptsConfig,
    ("generation",): GenerationConfig,
    ("tracing",): TracingConfig,
    ("extraction",): ExtractionConfig,
    ("verdict",): VerdictConfig,
}


def get_documented_keys(table: Any) -> list[FieldInfo]:
    """Return the fields of `table` that have a help text. The runner exposes these as flags."""
    annotated = [key for key in get_setting_fields(table) if get_origin(key.type) is Annotated]
    return [key for key in annotated if get_setting_meta(key).description]


def parse_config(content: dict[str, Any], location: str) -> ExperimentConfig:
    """Validate `content` against the schema. `location` is the prefix of any error message."""
    try:
        return msgspec.convert(content, ExperimentConfig)
    except msgspec.ValidationError as error:
        message = str(error).replace("Object contains unknown field", "Unknown key").replace(" | null", "")
        raise PropMeError(f"{location}: {message.replace('$.', '')}; docs/experiments.md lists the keys") from None
