"""How well a model fits the true continuations of an attack. A generations file stores it as `config.fit`."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from propme.config.generation import FormattingSettings, PromptFormat, Quantization


class FitCandidate(Struct, kw_only=True):
    """One prompt format and quantization, measured on the same sample of attacks as every other candidate."""

    prompt_format: PromptFormat
    quantization: Quantization
    # The summed negative log-likelihood of each sampled continuation, in nats. None without log-probabilities.
    losses: list[float] | None = None
    # Without log-probabilities: the mean fraction of a continuation that greedy decoding reproduces from its start.
    match_rate: float | None = None
    eliminated: bool = False  # It was worse than another on part of the sample, so it has no `losses`.


class Fit(Struct, kw_only=True):
    """The fit of each candidate, and which candidate was selected."""

    prompt_ids: list[int]  # The sampled attacks, in the order of each candidate's `losses`.
    candidates: list[FitCandidate]
    used: int  # The index of the candidate that the job generated with.
    best: int  # The index of the best-fitting candidate. It equals `used` unless an option forced another.
    prompt_formats: dict[int, PromptFormat] = {}  # By prompt id, the attacks that used another format than `used`.


class FormatRequest(Struct, frozen=True):
    """The prompt format and the quantization that a job is asked to use. With "auto", the job selects one."""

    prompt_format: Literal["auto", PromptFormat] = "auto"
    quantization: Literal["auto", Quantization] = "auto"

    @classmethod
    def from_settings(cls, formatting: FormattingSettings) -> "FormatRequest":
        return cls(formatting.prompt_format, formatting.quantization)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "FormatRequest":
        """Return what the job with this `config` used. An attack on documents alone implies no prompt format."""
        fit, prompt_format = read_fit(config), config.get("prompt_format", "auto")
        if fit and all(candidate.prompt_format == "document" for candidate in fit.candidates):
            prompt_format = "auto"
        return cls(prompt_format, config.get("quantization", "auto"))

    def with_defaults(self, defaults: "FormatRequest") -> "FormatRequest":
        """Return this request, with the value of `defaults` for each "auto"."""
        return FormatRequest(
            defaults.prompt_format if self.prompt_format == "auto" else self.prompt_format,
            defaults.quantization if self.quantization == "auto" else self.quantization,
        )

    def subtract(self, other: "FormatRequest") -> "FormatRequest":
        """Return this request, with "auto" for each value that equals that of `other`."""
        return FormatRequest(
            "auto" if self.prompt_format == other.prompt_format else self.prompt_format,
            "auto" if self.quantization == other.quantization else self.quantization,
        )


def read_fit(config: Mapping[str, Any]) -> Fit | None:
    """Return the fit that the `config` of a generations file records, if any."""
    return msgspec.convert(config["fit"], Fit, strict=False, str_keys=True) if config.get("fit") else None
