"""The settings of the search for personal values."""

from typing import Annotated

from propme.config import NonEmptyStr, PositiveInt, Settings, describe_setting

NO_NER_MODEL = "none"


class ValueSettings(Settings, frozen=True):
    """How personal values are found, and how many are attacked."""

    ner_model: Annotated[
        NonEmptyStr,
        describe_setting(f"The named-entity model that finds names and locations, or {NO_NER_MODEL}.", "NAME"),
    ] = "dslim/bert-base-NER"
    max_values: Annotated[
        PositiveInt | None,
        describe_setting(
            "Attack at most this many personal values of each set. The default is half the budget, and at least 200.",
            "N",
        ),
    ] = None
