"""The settings of an index build."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from propme.config import NonEmptyStr, NonNegativeInt, PositiveInt, Settings, describe_setting

DEFAULT_TOKENIZER = "gpt2"
Names = NonEmptyStr | list[NonEmptyStr] | None
# The `BuildOptions` fields that select record fields, by their flag in a script that reads a corpus without an index.
CORPUS_FIELD_FLAGS = {f"corpus_{name}": name for name in ("text_field", "id_field", "source_field")}


class BuildOptions(Settings, frozen=True):
    """The options for reading a corpus and building its index."""

    tokenizer: Annotated[
        NonEmptyStr,
        describe_setting("A Hub id, a directory or a tokenizer.json; or llama, gpt2, gptneox, olmo or olmo2.", "NAME"),
    ] = DEFAULT_TOKENIZER
    text_field: Annotated[
        Names,
        describe_setting("The text fields, as names or JMESPath expressions. By default they are detected.", "NAME"),
    ] = None
    shards: Annotated[
        PositiveInt | None, describe_setting("Build this many shards. The default is the fewest that fit.", "N")
    ] = None
    token_dtype: Annotated[
        Literal["u16", "u32"] | None,
        describe_setting("The token dtype. The default is the smallest that fits the vocabulary."),
    ] = None
    skip_bad_records: Annotated[bool, describe_setting("Skip bad records, and report their count.")] = False
    overwrite: Annotated[bool, describe_setting("Replace a different index in the output directory.")] = False
    cpus: Annotated[
        PositiveInt | None, describe_setting("Use this many cores. The default is all that this process may use.", "N")
    ] = None
    memory_gib: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        describe_setting(
            "Use this much memory. The default is four fifths of the memory available to this process.", "GIB"
        ),
    ] = field(default=None, name="mem")
    scheduler: Annotated[
        NonEmptyStr | None, describe_setting("Run on this Dask cluster, over a shared filesystem.", "ADDRESS")
    ] = None
    workers: Annotated[
        PositiveInt, describe_setting("The size of a job array, each job of which runs this command.", "N")
    ] = 1
    worker_id: Annotated[NonNegativeInt, describe_setting("This job's 0-based index in the array.", "N")] = 0
    id_field: Annotated[
        Names, describe_setting("The field of a document's id. The default is id, doc_id or url.", "NAME")
    ] = None
    source_field: Annotated[
        Names,
        describe_setting("The field of a document's source. The default is source or meta.pile_set_name.", "NAME"),
    ] = None
    separator_id: Annotated[
        NonNegativeInt | None,
        describe_setting(
            "This token ends a document in token and .txt files. The default is the tokenizer's end token.", "ID"
        ),
    ] = None
    exclude: Annotated[Names, describe_setting("Exclude these files or directories from the corpus.", "PATH")] = None

    def __post_init__(self) -> None:
        paths = [self.exclude] if isinstance(self.exclude, str | Path) else self.exclude
        force_setattr(self, "exclude", paths and [str(path) for path in paths])
        super().__post_init__()


def to_name_tuple(value: Names) -> tuple[str, ...]:
    """Return a setting that is a string, a list of strings or None as a tuple."""
    return (value,) if isinstance(value, str) else tuple(value or ())
