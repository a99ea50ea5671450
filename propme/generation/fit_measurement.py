"""Measure and compare the losses of prompt formats and quantizations.

Every format is measured on all prompts, since any one record may have been trained in a format of its own. A model has
one quantization, so the others can be eliminated on a few prompts.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from propme.config.generation import PromptFormat, Quantization
from propme.formats.fit import FitCandidate
from propme.generation.backend import Backend, Quantizable

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import PromptSplit

SplitsByFormat = Mapping[PromptFormat, Sequence["PromptSplit"]]  # The same prompts in each format.

_SCREENED_PROMPTS = 6
# A cost is ln(1 + loss), so a difference of costs is close to a relative difference of losses.
# Formats differ by several percent even for a model that never saw the data, so their margin is wider.
_FORMAT_MARGIN, _QUANTIZATION_MARGIN = 0.15, 0.01
_DECISIVE_DIFFERENCE = math.log(2)  # On a single prompt.
# Greedy decoding rarely reproduces a continuation whose loss exceeds either of these, in nats.
_MAX_EXTRACTABLE_LOSS, _MAX_EXTRACTABLE_TOKEN_LOSS = 16, math.log(2)


class Measurement(NamedTuple):
    """The fit of one prompt format and quantization."""

    candidate: FitCandidate
    costs: list[float]  # One for each prompt, and lower is better. Empty if nothing could be measured.
    is_extractable: list[bool]  # For each prompt, whether greedy decoding may reproduce its continuation.

    @classmethod
    def from_losses(
        cls,
        prompt_format: PromptFormat,
        quantization: Quantization,
        losses: list[float],
        splits: Sequence["PromptSplit"],
    ) -> "Measurement":
        is_extractable = [
            loss < min(_MAX_EXTRACTABLE_LOSS, _MAX_EXTRACTABLE_TOKEN_LOSS * len(split.target_ids))
            for loss, split in zip(losses, splits, strict=True)
        ]
        candidate = FitCandidate(prompt_format=prompt_format, quantization=quantization, losses=losses)
        return cls(candidate, [math.log1p(loss) for loss in losses], is_extractable)

    @classmethod
    def without_costs(
        cls, prompt_format: PromptFormat, quantization: Quantization, eliminated: bool = False
    ) -> "Measurement":
        return cls(FitCandidate(prompt_format=prompt_format, quantization=quantization, eliminated=eliminated), [], [])

    def select_prompts(self, indices: Sequence[int]) -> "Measurement":
        """Return the costs of the prompts at `indices`."""
        return Measurement(self.candidate, [self.costs[i] for i in indices], [self.is_extractable[i] for i in indices])

    def is_better_than(self, other: "Measurement") -> bool:
        """Return whether the mean cost is lower beyond noise: by a paired test, or decisively on some prompt."""
        gains = [other_cost - cost for cost, other_cost in zip(self.costs, other.costs, strict=True)]
        is_same_format = self.candidate.prompt_format == other.candidate.prompt_format
        if not gains or statistics.fmean(gains) <= (_QUANTIZATION_MARGIN if is_same_format else _FORMAT_MARGIN):
            return False
        standard_error = statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
        is_dominant = self.is_decisive_on_any_prompt(other) and not other.is_decisive_on_any_prompt(self)
        return statistics.fmean(gains) > 2 * standard_error or is_dominant

    def is_decisive_on_any_prompt(self, other: "Measurement") -> bool:
        return any(self.is_decisive(other, index) for index in range(len(self.costs)))

    def is_decisive(self, other: "Measurement", index: int) -> bool:
        """Return whether prompt `index` is extractable in this candidate, and far less probable in `other`."""
        return self.is_extractable[index] and other.costs[index] - self.costs[index] > _DECISIVE_DIFFERENCE


def choose_best_measurement(measurements: Sequence[Measurement]) -> Measurement:
    """Return the first of `measurements` whose cost equals the lowest, within noise."""
    measurements = [measurement for measurement in measurements if not measurement.candidate.eliminated]
    lowest = min(measurements, key=lambda measurement: sum(measurement.costs))
    return next(measurement for measurement in measurements if not lowest.is_better_than(measurement))


def measure_losses(backend: Backend, splits: SplitsByFormat) -> list[Measurement] | None:
    """Measure each format of `splits`. Return None if `backend` cannot score one."""
    # In one call, a local model computes the tokens that several formats share only once.
    if (losses := backend.compute_losses([*itertools.chain(*splits.values())])) is None:
        return None
    quantization, remaining_losses = get_quantization(backend), iter(losses)
    return [
        Measurement.from_losses(name, quantization, [next(remaining_losses) for _ in format_splits], format_splits)
        for name, format_splits in splits.items()
    ]


def get_quantization(backend: Backend) -> Quantization:
    """Return the current quantization of `backend`. That of a server is "none", which means as served."""
    return backend.quantization if isinstance(backend, Quantizable) else "none"


def measure_quantization(backend: Backend, splits: Sequence["PromptSplit"], incumbent: Measurement) -> Measurement:
    """Measure the current quantization of `backend`, or eliminate it if it is clearly worse than `incumbent`.

    It is screened on the prompts with the lowest loss. Memorized text is among them in any quantization.
    """
    prompt_format, quantization = incumbent.candidate.prompt_format, get_quantization(backend)

    def measure_prompts(indices: Sequence[int]) -> Measurement:
        (measurement,) = measure_losses(backend, {prompt_format: [splits[index] for index in indices]}) or []
        return measurement

    if len(splits) <= _SCREENED_PROMPTS:
        return measure_prompts(range(len(splits)))
    order = _sort_by_token_loss(incumbent, splits)
    screened_indices, other_indices = order[:_SCREENED_PROMPTS], order[_SCREENED_PROMPTS:]
    screened, opponent = measure_prompts(screened_indices), incumbent.select_prompts(screened_indices)
    if opponent.is_better_than(screened) and not screened.is_decisive_on_any_prompt(opponent):
        return Measurement.without_costs(prompt_format, quantization, eliminated=True)
    losses = [*(screened.candidate.losses or ()), *(measure_prompts(other_indices).candidate.losses or ())]
    ordered_losses = [loss for _, loss in sorted(zip(order, losses, strict=True))]
    return Measurement.from_losses(prompt_format, quantization, ordered_losses, splits)


def select_document_quantization(backend: Backend, splits: Sequence["PromptSplit"]) -> None:
    """Leave `backend` in its first quantization whose losses on the documents `splits` are the lowest, within noise."""
    assert isinstance(backend, Quantizable)
    first, *others = backend.candidate_quantizations
    backend.set_quantization(first)
    measurements = measure_losses(backend, {"document": splits}) or []
    for quantization in others:
        backend.set_quantization(quantization)
        measurements.append(measure_quantization(backend, splits, measurements[0]))
    backend.set_quantization(choose_best_measurement(measurements).candidate.quantization)


def _sort_by_token_loss(measurement: Measurement, splits: Sequence["PromptSplit"]) -> list[int]:
    losses = measurement.candidate.losses or []
    return sorted(range(len(splits)), key=lambda index: losses[index] / (len(splits[index].target_ids) or 1))
