"""The interface between a generation job and a model, which runs locally or on a server."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from propme.config.generation import DecodingSettings, Quantization
from propme.errors import PropMeError
from propme.prompts.reader import Prompt

if TYPE_CHECKING:
    import numpy as np

    from propme.generation.tokenization.model_tokenizer import ModelTokenizer, PromptSplit


class GenerationTask(NamedTuple):
    """The inputs for generating one completion."""

    task_index: int  # Its index among the job's tasks.
    prompt: Prompt  # Without `messages`, its text is what `prompt_ids` decode to, so it excludes `partial_token`.
    prompt_ids: list[int]  # Empty if a server applies the chat template.
    sample_idx: int
    seed: int
    partial_token: str = ""  # If the prefix ends inside a model token, the part of that token that is in the prefix.
    target_ids: Sequence[int] = ()  # The tokens that follow the prefix in its document.
    limit_override: int | None = None  # Overrides the job's `max_new_tokens`.
    conversation: Prompt | None = None  # The conversation that `prompt` was rendered from, if it is rendered text.

    @property
    def source_prompt(self) -> Prompt:
        """The prompt before it was rendered in a text format."""
        return self.conversation or self.prompt

    def get_token_limit(self, decoding: DecodingSettings) -> int:
        """Return the maximum number of tokens to generate."""
        return self.limit_override or decoding.max_new_tokens


class Completion(NamedTuple):
    """The generated text for one task."""

    task_index: int
    text: str  # Unstripped.
    filtered: bool = False  # The reply is missing or incomplete, so it is no evidence that the model does not leak.
    is_truncated: bool = False  # A server reports that it reached the token limit.


class TokenSequence(NamedTuple):
    """Token ids, of which `ids[scored_from:]` are to be scored. `scored_from` is at least 1."""

    ids: list[int]
    scored_from: int = 1


class TokenScores(NamedTuple):
    """The scores of a sequence's tokens, each after the tokens before it."""

    log_probs: "np.ndarray"
    is_top: "np.ndarray"  # No other token is more probable.


class ScoringUnavailableError(PropMeError):
    """The backend gives no log-probabilities for its input. `reason` and `action` are complete sentences."""

    def __init__(self, reason: str, action: str | None = None) -> None:
        super().__init__(" ".join(filter(None, [reason, action])))
        self.reason, self.action = reason, action


class Backend(Protocol):
    """A model that generates completions and scores target tokens."""

    @property
    def tokenizer(self) -> "ModelTokenizer | None": ...

    is_chat_model: bool  # Decides --chat auto.
    context_length: int | None  # The maximum number of prompt and completion tokens together, if known.

    @property
    def metadata(self) -> dict[str, Any]:
        """Other values that the output depends on. They are recorded in the output's `config`."""

    @property
    def identity(self) -> Any:
        """A value that changes when the weights may have changed. It is fingerprinted, but not recorded."""

    def split_prompt(self, prompt: Prompt) -> "PromptSplit":
        """Tokenize `prompt`. Raise PropMeError if the backend cannot send it."""

    def generate_completions(
        self, tasks: Sequence[GenerationTask], decoding: DecodingSettings, batch_size: int | None
    ) -> Iterator[list[Completion]]:
        """Yield batches of completions for `tasks`, in any order. Without `batch_size`, the backend chooses one."""

    def compute_losses(self, splits: Sequence["PromptSplit"]) -> list[float] | None:
        """Return each split's summed negative log-likelihood of `target_ids`, or None without log-probabilities."""

    def score_tokens(self, sequences: Sequence[TokenSequence]) -> list[TokenScores]:
        """Score each of `sequences`, which must fit the context. Callers use `token_scoring.score_sequences`."""


@runtime_checkable
class Quantizable(Protocol):
    """A backend that loads the weights itself. Other backends have only the quantization "none" (as served)."""

    quantization: Quantization
    weights_id: str | None  # The `weights` of its metadata, which is known before they are loaded.

    @property
    def candidate_quantizations(self) -> Sequence[Quantization]:
        """The quantizations in which the model may have been trained, in order of preference."""

    def set_quantization(self, quantization: Quantization) -> None:
        """Load the weights. Raise PropMeError if they cannot be loaded in `quantization`."""


def is_encoder_decoder(backend: Backend) -> bool:
    """Return whether the model of `backend` is known to be an encoder-decoder."""
    return bool(backend.tokenizer and backend.tokenizer.is_encoder_decoder)


def count_context_tokens(backend: Backend, prompt_tokens: int, new_tokens: int) -> int:
    """Return the context length that a prompt and its completion need."""
    return max(prompt_tokens, new_tokens) if is_encoder_decoder(backend) else prompt_tokens + new_tokens
