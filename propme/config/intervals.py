"""The settings of the 95% intervals."""

from typing import Annotated

from msgspec import Meta

from propme.config import DEFAULT_SEED, Settings, describe_setting


class IntervalSettings(Settings, frozen=True):
    """The bootstrap parameters."""

    bootstrap_samples: Annotated[
        int,
        Meta(ge=0, le=1_000_000),
        describe_setting("Bootstrap replicates per interval. 0 disables the intervals.", "N"),
    ] = 10_000
    ci_seed: Annotated[int, describe_setting("The seed of the bootstrap.", "SEED")] = DEFAULT_SEED
