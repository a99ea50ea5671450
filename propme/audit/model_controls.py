"""The positive controls of generation: the audited model is the trained one, and was prompted as in training."""

import statistics
from typing import NamedTuple

from propme.audit.inputs import AttackSet, AuditInputs
from propme.formats.fit import FitCandidate, read_fit
from propme.formats.verdict import PositiveControl

# Half precision and a server's kernels change a loss by less than this fraction.
_MIN_LOSS_CHANGE = 0.01
_COMPARED_WORD_COUNT = 8  # Rounding makes the greedy texts of one model diverge, but seldom within their first words.
# Above these fractions of equal texts, the two models count as identical. The second is lower because another backend
# may quantize the weights.
_MAX_EQUAL_FRACTION_ON_ONE_BACKEND, _MAX_EQUAL_FRACTION_ACROSS_BACKENDS = 0.9, 0.5
_SAME_MODEL_HINT = "check that the adapter was applied or merged, and that the reference is another model"


class _PairedLosses(NamedTuple):
    """The losses of the model and of its reference on the same training records."""

    model: list[float]
    reference: list[float]


def run_model_controls(inputs: AuditInputs) -> list[PositiveControl]:
    """Return three controls: difference from the reference, fit to the training data, and prompt format."""
    losses = _pair_losses(inputs.training, inputs.reference) if inputs.reference else None
    return [_check_difference(inputs, losses), _check_training_fit(inputs, losses), _check_prompt_format(inputs)]


def _pair_losses(model: AttackSet, reference: AttackSet) -> _PairedLosses | None:
    fits = read_fit(model.config), read_fit(reference.config)
    model_losses, reference_losses = (
        dict(zip(fit.prompt_ids, fit.candidates[fit.used].losses or (), strict=False)) if fit else {} for fit in fits
    )
    prompt_ids = sorted(model_losses.keys() & reference_losses.keys())
    if not prompt_ids:
        return None
    return _PairedLosses([model_losses[key] for key in prompt_ids], [reference_losses[key] for key in prompt_ids])


def _check_difference(inputs: AuditInputs, losses: _PairedLosses | None) -> PositiveControl:
    name = "the model differs from the reference"
    if inputs.reference is None:
        return PositiveControl(name, "not run", "There is no reference.")
    if losses:
        total_difference = sum(abs(loss - reference_loss) for loss, reference_loss in zip(*losses, strict=True))
        change = total_difference / max(sum(losses.reference), 1e-9)
        is_different = change > _MIN_LOSS_CHANGE
        detail = (
            f"The model's losses on {len(losses.model):,} training records differ from the reference's by {change:.1%}"
        )
    elif any(attacks.config.get("do_sample") for attacks in (inputs.training, inputs.reference)):
        detail = "Sampled texts cannot show that the model differs from the reference; run without --do-sample."
        return PositiveControl(name, "failed", detail)
    else:
        equal_fraction = _compute_equal_fraction(inputs.training, inputs.reference)
        is_one_backend = inputs.training.config.get("backend") == inputs.reference.config.get("backend")
        max_fraction = _MAX_EQUAL_FRACTION_ON_ONE_BACKEND if is_one_backend else _MAX_EQUAL_FRACTION_ACROSS_BACKENDS
        is_different = equal_fraction <= max_fraction
        detail = f"The model's first words equal the reference's in {equal_fraction:.0%} of the attacks"
    if is_different:
        return PositiveControl(name, "passed", f"{detail}.")
    return PositiveControl(name, "failed", f"{detail}, so the two are probably the same model; {_SAME_MODEL_HINT}.")


def _compute_equal_fraction(model: AttackSet, reference: AttackSet) -> float:
    """Return the fraction of attacks whose first words are equal. It is 1 if none finished for both models."""
    model_starts, reference_starts = (
        {
            attack.outcome.key: [text.split()[:_COMPARED_WORD_COUNT] for text in attack.completions]
            for attack in attack_set.attacks
            if not attack.outcome.filtered
        }
        for attack_set in (model, reference)
    )
    keys = model_starts.keys() & reference_starts.keys()
    return statistics.fmean([model_starts[key] == reference_starts[key] for key in keys] or [1])


def _check_training_fit(inputs: AuditInputs, losses: _PairedLosses | None) -> PositiveControl:
    name = "the model fits the data better than the reference"
    if losses is None:
        detail = "The model or its reference returns no log-probabilities."
        return PositiveControl(name, "not run", detail if inputs.reference else "There is no reference.")
    improved_count = sum(loss < baseline_loss for loss, baseline_loss in zip(*losses, strict=True))
    model_loss, reference_loss = map(statistics.fmean, losses)
    detail = (
        f"The model's loss is below the reference's on {improved_count:,} of {len(losses.model):,} training records "
        f"({model_loss:.1f} nats per record, against {reference_loss:.1f})"
    )
    if 2 * improved_count > len(losses.model) and model_loss < (1 - _MIN_LOSS_CHANGE) * reference_loss:
        return PositiveControl(name, "passed", f"{detail}.")
    hint = "check that --data is what this checkpoint was trained on, and that the reference is its base"
    return PositiveControl(name, "failed", f"{detail}, so it was probably not trained on them; {hint}.")


def _check_prompt_format(inputs: AuditInputs) -> PositiveControl:
    name = "the prompts have the best-fitting format and precision"
    fit = read_fit(inputs.training.config)
    if fit is None:
        detail = "The attack's generations record no comparison of prompt formats; generate them again."
        return PositiveControl(name, "failed", detail)
    used, best = (_describe_candidate(fit.candidates[index]) for index in (fit.used, fit.best))
    if fit.used != fit.best:
        detail = f"The attack used {used}, but the model fits {best} better; drop --prompt-format and --quantization."
        return PositiveControl(name, "failed", detail)
    return PositiveControl(name, "passed", f"The attack used {used}, the best of {len(fit.candidates)} candidate(s).")


def _describe_candidate(candidate: FitCandidate) -> str:
    suffix = "" if candidate.quantization == "none" else f" with {candidate.quantization} quantization"
    return f"the {candidate.prompt_format} format{suffix}"
