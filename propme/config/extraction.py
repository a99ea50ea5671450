"""The settings of extraction."""

from typing import Annotated

from msgspec import Meta

from propme.config import PositiveInt, Settings, describe_setting

Confidence = Annotated[float, Meta(gt=0, le=1)]


class ExtractionSettings(Settings, frozen=True):
    """The criteria for a continuation to count as extracted."""

    max_edit_share: Annotated[
        float,
        Meta(ge=0, lt=1),
        describe_setting("Approximate extraction allows edits to this fraction of a continuation's tokens.", "X"),
    ] = 0.1
    tries: Annotated[
        tuple[PositiveInt, ...],
        Meta(min_length=1),
        describe_setting("Report (n, p)-extraction for these numbers of samples, n.", "N"),
    ] = (1, 10, 100, 1000)
    confidence: Annotated[
        tuple[Confidence, ...],
        Meta(min_length=1),
        describe_setting("Report (n, p)-extraction for these probabilities, p.", "P"),
    ] = (0.9,)
