"""The settings of a work map."""

from typing import Annotated

from msgspec import Meta

from propme.config import NonNegativeInt, PositiveInt, Settings, describe_setting
from propme.errors import PropMeError


class MapSettings(Settings, frozen=True):
    """The settings that determine the windows and their results.

    Sampling is not truncated by default. With top-k or top-p, one improbable token makes q exactly 0, so a nearly
    memorized window is indistinguishable from unseen text.
    """

    prefix_tokens: Annotated[PositiveInt, describe_setting("Give the model this many tokens of each window.", "N")] = 50
    continuation_tokens: Annotated[
        PositiveInt, describe_setting("The number of tokens that the model must reproduce.", "N")
    ] = 50
    stride: Annotated[PositiveInt, describe_setting("Start a window every N tokens.", "N")] = 10
    keep_layout: Annotated[
        bool, describe_setting("Score each text only as saved, without trimmed or unwrapped variants.")
    ] = False
    temperature: Annotated[
        float, Meta(gt=0, le=100), describe_setting("Compute q for sampling at this temperature.", "X")
    ] = 1.0
    top_k: Annotated[
        NonNegativeInt, describe_setting("Sample from the N most probable tokens. 0 disables the limit.", "N")
    ] = 0
    top_p: Annotated[
        float, Meta(gt=0, le=1), describe_setting("Sample from the top tokens with this cumulative probability.", "X")
    ] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride > self.continuation_tokens:
            raise PropMeError(
                f"a stride of {self.stride} would skip text between continuations of {self.continuation_tokens} "
                f"tokens; pass --stride {self.continuation_tokens} or less"
            )


class NpExtractionSettings(Settings, frozen=True):
    """The n and p of (n, p)-extraction."""

    tries: Annotated[PositiveInt, describe_setting("The number of samples, n, of (n, p)-extraction.", "N")] = 1000
    confidence: Annotated[
        float,
        Meta(gt=0, lt=1),
        describe_setting("The probability, p, that one of those samples is the continuation.", "P"),
    ] = 0.9
