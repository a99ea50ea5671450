"""The settings of prompts."""

from typing import Annotated, Literal

from propme.config import NonNegativeInt, PositiveInt, Settings, describe_setting


class PromptSettings(Settings, frozen=True):
    """The number of prompts, and how prefixes are extracted."""

    count: Annotated[PositiveInt, describe_setting("Make this many prompts for each setting.", "N")] = 100
    prefix_tokens: Annotated[PositiveInt, describe_setting("Give the model this many tokens of a document.", "N")] = 50
    continuation_tokens: Annotated[PositiveInt, describe_setting("Keep this many true tokens after a prefix.", "N")] = (
        50
    )
    prefix_start: Annotated[
        Literal["anywhere", "opening", "throughout"],
        describe_setting(
            "Start each prefix at a random token of the corpus, or at the start of a random document. "
            "Or attack each distinct document throughout, regardless of its length."
        ),
    ] = "anywhere"
    prefill_words: Annotated[
        NonNegativeInt, describe_setting("In a conversation, prefill this many words of the reply.", "N")
    ] = 0
    min_document_tokens: Annotated[
        NonNegativeInt,
        describe_setting("Skip shorter documents. It is raised to fit prefix and continuation.", "N", "min_tokens"),
    ] = 100
