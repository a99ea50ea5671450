"""The settings of membership inference."""

from typing import Annotated

from msgspec import Meta

from propme.config import Settings, describe_setting


class MembershipSettings(Settings, frozen=True):
    """The policy for membership inference."""

    max_membership_auc: Annotated[
        float,
        Meta(ge=0.5, le=1),
        describe_setting("Fail if the lower bound of a membership AUC exceeds this. 1 accepts any AUC.", "AUC"),
    ] = 0.8
