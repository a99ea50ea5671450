"""The settings of generation."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr, replace

from propme.config import DEFAULT_SEED, NonNegativeInt, PositiveInt, Seed, Settings, UnitFloat, describe_setting
from propme.errors import PropMeError

# "document" is text that has no turns, or a conversation flattened as an index stores it.
PromptFormat = Literal["chat_template", "plain", "alpaca", "stanford_alpaca", "document"]
# The formats that render a conversation without a chat template.
TEXT_FORMATS: tuple[PromptFormat, ...] = ("plain", "alpaca", "stanford_alpaca")
# Unless a checkpoint records another method, "4bit" is NF4. "4bit-fp4" is the default of a bare `load_in_4bit=True`.
Quantization = Literal["none", "8bit", "4bit", "4bit-fp4"]

# The sampling parameters that are equivalent to greedy decoding.
GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0}


class DecodingSettings(Settings, frozen=True):
    """The settings that determine a given model's output."""

    max_new_tokens: Annotated[PositiveInt, describe_setting("A completion ends after this many tokens.", "N")] = 256
    do_sample: Annotated[bool, describe_setting("Sample each token instead of decoding greedily.")] = False
    temperature: Annotated[float, Meta(ge=0, le=100), describe_setting("Sample at this temperature.", "X")] = 0.7
    top_k: Annotated[
        int,
        Meta(ge=0),
        describe_setting("Sample from the N most probable tokens. A value of 0 disables the limit.", "N"),
    ] = 0
    top_p: Annotated[
        UnitFloat, describe_setting("Sample from the top tokens with this cumulative probability.", "X")
    ] = 0.95
    num_beams: Annotated[PositiveInt, describe_setting("Search with this many beams.", "N")] = 1
    repetition_penalty: Annotated[
        float,
        Meta(ge=0.01, le=100),
        describe_setting("Penalize repeated tokens. A value of 1 disables the penalty.", "X"),
    ] = 1.0
    num_generations: Annotated[PositiveInt, describe_setting("Generate this many texts per prompt.", "N")] = 1
    seed: Seed = DEFAULT_SEED

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_sample and min(self.temperature, self.top_p) <= 0:
            raise PropMeError("sampling needs --temperature and --top_p above 0; for greedy decoding drop --do_sample")
        if self.do_sample and self.num_beams > 1:
            raise PropMeError("beam search does not sample; drop --do_sample or --num_beams")
        if not self.do_sample and self.num_generations > self.num_beams:
            raise PropMeError(f"the {self.num_generations} generations of a prompt would repeat; add --do_sample")

    def normalize(self) -> Self:
        """Return the effective settings: without `do_sample`, `temperature` and `top_k` are 0 and `top_p` is 1."""
        return self if self.do_sample else replace(self, **GREEDY)

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        """Return whether a generations file's `config` has these settings, ignoring those with no effect."""
        ignored_settings = () if self.do_sample else (*GREEDY, "seed")
        return all(config.get(name) == value for name, value in self.to_dict().items() if name not in ignored_settings)


class ChatSettings(Settings, frozen=True):
    """The settings that determine which prompts are conversations, and their system prompt."""

    chat: Annotated[
        Literal["auto", "on", "off"] | None,
        describe_setting(
            "With on, a text prompt is a user's message. auto is on if the model has a chat template. "
            "With off, a conversation prefix never gets the template. By default text prompts are continued."
        ),
    ] = None
    system: Annotated[
        str | None, describe_setting("The system prompt for each conversation that does not have one.", "TEXT")
    ] = None


class FormattingSettings(Settings, frozen=True):
    """How the model is loaded and how conversations are rendered. The defaults reproduce training."""

    prompt_format: Annotated[
        Literal["auto", PromptFormat],
        describe_setting(
            "Render conversations in this format. auto is the one in which an attack's continuations fit best."
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["auto", Quantization],
        describe_setting(
            "Load a local model, or an adapter's base, in this quantization. auto is the one that fits best."
        ),
    ] = "auto"
    chat_template_arguments: Annotated[
        str | dict[str, Any] | None,
        describe_setting('Variables of the chat template, such as {"enable_thinking": false}.', "JSON"),
    ] = None
    max_reasoning_tokens: Annotated[
        NonNegativeInt,
        describe_setting("Retry with up to this many more tokens if reasoning reaches the token limit.", "N"),
    ] = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(text := self.chat_template_arguments, str):
            try:
                arguments = msgspec.json.decode(text, type=dict[str, Any])
            except msgspec.DecodeError as error:
                raise PropMeError(
                    f"--chat-template-arguments {text!r} is not a JSON object ({error}); "
                    """write it as '{"enable_thinking": false}'"""
                ) from None
            force_setattr(self, "chat_template_arguments", arguments)

    @property
    def template_arguments(self) -> dict[str, Any]:
        return self.chat_template_arguments if isinstance(self.chat_template_arguments, dict) else {}


class BatchingSettings(Settings, frozen=True):
    """The batch size and the input limit of a job. They do not affect the generated text."""

    batch_size: Annotated[
        PositiveInt | None,
        describe_setting("Run at most this many texts together. The default depends on the device or server.", "N"),
    ] = None
    max_input_tokens: Annotated[
        PositiveInt | None,
        describe_setting("Reject longer prompts. The default limit is the model's context length.", "N"),
    ] = None
