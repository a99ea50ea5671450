"""The settings of record scoring."""

from typing import Annotated

from msgspec import Meta

from propme.config import Settings, describe_setting

DEFAULT_BUDGET = 1000  # The maximum number of records that an audit samples from each set.


class ScoringSettings(Settings, frozen=True):
    """How much of each record is scored."""

    max_record_tokens: Annotated[
        int, Meta(ge=2), describe_setting("Score this many tokens of each record at most, and count the rest.", "N")
    ] = 16_384
