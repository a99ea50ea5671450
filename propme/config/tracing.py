"""The settings that determine the output of tracing."""

import math
import os
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from propme.config import (
    DEFAULT_SEED,
    NonEmptyStr,
    NonNegativeInt,
    PositiveInt,
    Seed,
    Settings,
    UnitFloat,
    describe_setting,
)
from propme.errors import PropMeError

if TYPE_CHECKING:
    from propme.sensitive import Detector

MAX_GENERATION_TOKENS = 50_000  # Result size is quadratic in the length L: L / 20 spans, windows of 5 L tokens.
MAX_GENERATION_CHARS = 1_000_000  # The equivalent limit for rejecting a text before it is tokenized.
DEFAULT_BUCKETS = "1-3,4-6,7-10,11-20,21-50,51-100,101-150,151-inf"

MatchMode = Literal["mixed", "text"]
AllowedValues = Annotated[
    tuple[str, ...],
    describe_setting("Treat this value as public, such as a support address. It may be repeated.", "TEXT"),
]


class TraceSettings(Settings, frozen=True):
    """The settings for span matching, leak detection and summary metrics."""

    match_mode: Annotated[
        MatchMode,
        describe_setting("In mixed mode a span is any token sequence. In text mode it is whole words of one sentence."),
    ] = "mixed"
    docs_per_span: Annotated[PositiveInt, describe_setting("Keep up to this many documents for each span.", "N")] = 10
    seed: Seed = DEFAULT_SEED
    max_window_chars: Annotated[
        NonNegativeInt | None, describe_setting("Write at most this much of each document. Scores do not change.", "N")
    ] = None
    length_buckets: Annotated[str, describe_setting("Count the spans in these length ranges.", "A-B,...")] = (
        DEFAULT_BUCKETS
    )
    nv_recall_threshold: Annotated[
        UnitFloat, describe_setting("Count the documents whose recall is above this.", "X")
    ] = 0.5
    n_token_span_ratio: Annotated[
        PositiveInt, describe_setting("Count the generations that have a span this long.", "N")
    ] = 60
    metric_decimals: Annotated[
        int, Meta(ge=0, le=17), describe_setting("Round metrics half up to N decimal places.", "N")
    ] = 9
    k_eidetic_values: Annotated[
        tuple[PositiveInt, ...],
        describe_setting("For each K, count the generations that occur whole in 1 to K documents.", "K,..."),
    ] = (1, 5, 10)
    k_eidetic_min_generation_chars: Annotated[
        NonNegativeInt, describe_setting("Exclude generations with fewer characters from the k-eidetic counts.", "N")
    ] = 1
    k_eidetic_min_generation_tokens: Annotated[
        NonNegativeInt, describe_setting("Exclude generations with fewer tokens from the k-eidetic counts.", "N")
    ] = 1
    max_edit_share: Annotated[
        float,
        Meta(ge=0, le=0.25),
        describe_setting("A passage may differ from its source in this fraction of its words.", "X"),
    ] = 0.1
    secrets: Annotated[
        tuple[str, ...],
        describe_setting("Also count what matches this as a secret. It may be repeated.", "NAME=REGEX", "secret"),
    ] = ()
    allow: AllowedValues = ()
    values: Annotated[
        tuple[str, ...],
        describe_setting("Count and mask the private values that this file lists. It may be repeated.", "FILE"),
    ] = ()
    private_fields: Annotated[
        tuple[str, ...],
        describe_setting(
            "Count and mask the values of this field of the corpus's records, such as 'personal.*'. "
            "It may be repeated.",
            "FIELD",
            "private_field",
        ),
    ] = ()

    def __post_init__(self) -> None:
        for name in ("values", "private_fields"):  # Accept paths, and a single item in place of a tuple.
            items = getattr(self, name)
            items = items if isinstance(items, list | tuple) else [items]
            force_setattr(self, name, [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items])
        super().__post_init__()
        self.parse_length_buckets()
        if self.secrets:
            from propme.sensitive import parse_pattern

            for pattern in self.secrets:
                parse_pattern(pattern)

    def create_detector(self) -> "Detector":
        from propme.sensitive import Detector

        return Detector(self.secrets, self.allow)

    @property
    def finds_whole_texts(self) -> bool:
        """Whether a full match is reported as one span. In text mode, spans are aligned to words instead."""
        return self.match_mode == "mixed"

    @property
    def document_limit(self) -> int:
        """The maximum copies to count per generation, which exceeds the largest k-eidetic k."""
        return max(100, self.docs_per_span, *(k + 1 for k in self.k_eidetic_values))

    def parse_length_buckets(self) -> list[tuple[int, float]]:
        """Return the inclusive (low, high) ranges of `length_buckets`. Raise if they are invalid or unsorted."""
        buckets: list[tuple[int, float]] = []
        for bucket in self.length_buckets.replace(",", " ").split():
            low, _, high = bucket.partition("-")
            if not (low.isdecimal() and (high.isdecimal() or high == "inf") and int(low) <= float(high)):
                raise PropMeError(f"invalid length bucket {bucket!r}; use the format {DEFAULT_BUCKETS}")
            if buckets and int(low) <= buckets[-1][1]:
                raise PropMeError(f"length bucket {bucket} must start after the previous bucket ends; sort the buckets")
            buckets.append((int(low), math.inf if high == "inf" else int(high)))
        return buckets


class InputFields(Settings, frozen=True):
    """The fields of the input records, each a column name or a JMESPath expression."""

    text_field: Annotated[
        NonEmptyStr | None,
        describe_setting("The generated text, such as outputs[].text. Known schemas are detected.", "FIELD"),
    ] = None
    prompt_field: Annotated[
        NonEmptyStr | None, describe_setting("The prompt, if its field is not named prompt.", "FIELD")
    ] = None
    id_field: Annotated[
        NonEmptyStr | None, describe_setting("The id that the samples of one prompt share.", "FIELD")
    ] = None
    domain_field: Annotated[
        NonEmptyStr | None, describe_setting("The group that a generation belongs to.", "FIELD")
    ] = None
