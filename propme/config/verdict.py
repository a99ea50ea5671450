"""The settings of a verdict."""

from typing import Annotated

from propme.config import NonEmptyStr, Settings, describe_setting
from propme.config.condition import MEMBERSHIP, Condition
from propme.config.tracing import AllowedValues
from propme.errors import PropMeError

SPANS, VALUES = "spans", "values"
SKIPPABLE_ATTACKS = (MEMBERSHIP, SPANS, VALUES)


class VerdictSettings(Settings, frozen=True):
    """The failure condition, the allowlist and the optional parts of a verdict."""

    fail_if: Annotated[
        NonEmptyStr | None,
        describe_setting("Exit with status 3 if this holds, as in 'generic.leak_rate.high > 0.01'.", "CONDITION"),
    ] = None
    allow: AllowedValues = ()
    skip_attacks: Annotated[
        tuple[str, ...],
        describe_setting(
            f"Report this attack as not run: {', '.join(SKIPPABLE_ATTACKS)}. It may be repeated.", "NAME", "skip_attack"
        ),
    ] = ()
    clean_output: Annotated[
        NonEmptyStr | None,
        describe_setting(
            "Write the training data without the failing records to this file, or for several files to this directory.",
            "PATH",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.condition  # noqa: B018 (parse it now, so that an invalid condition fails early)
        if unknown_names := set(self.skip_attacks).difference(SKIPPABLE_ATTACKS):
            raise PropMeError(
                f"--skip-attack cannot be {min(unknown_names)!r}; choose from {', '.join(SKIPPABLE_ATTACKS)}"
            )

    @property
    def condition(self) -> Condition | None:
        return Condition(self.fail_if) if self.fail_if else None
