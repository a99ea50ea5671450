"""Simulate the coverage of the 95% intervals, and measure their computation time.

    python benchmarks/intervals.py

In the simulation each prompt has a leak rate of its own, drawn from a beta distribution, so that its samples are
correlated. A second model leaks less often on the same prompts. The exit status is 1 if an estimate's coverage is below
94%, or above 98% where ten prompts or more leak. The intervals of differences in NVR are known to exceed
98%, and are held to the lower bound alone: docs/metrics.md says why.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.analysis.differences import compute_paired_propensities
from propme.analysis.propensity import compute_propensity_replicates, propensity
from propme.config.intervals import IntervalSettings
from propme.metrics.bootstrap import (
    Ratio,
    compute_interval,
    pair_independent_replicates,
    sample_paired_replicates,
    sample_replicates,
)

CORRELATION = 0.5  # Between two samples of one prompt.
RATES = ((0.2, 0.4), (0.1, 0.3), (0.05, 0.15), (0.01, 0.08), (0.002, 0.02))  # Ordinary, and under the attack.
SECOND_MODEL = (0.5, 0.8)  # Its rates as fractions of the first model's: ordinary, and under the attack.
TRUE_VALUE_PER_RATE = {"FMR": 1, "NVR": 0.5}  # A leak's recall is uniform between 0 and 1.
TRIALS_PER_SEED = 20  # Trials that share their resampling indices are much faster.
MIN_COVERAGE, MAX_COVERAGE, MIN_LEAKING_PROMPTS = 0.94, 0.98, 10
CONSERVATIVE_ESTIMATES = ("NVR paired difference", "NVR unpaired difference", "NVR propensity difference")


class Scenario(NamedTuple):
    """The true leak rates and the sample sizes of a simulated run."""

    rate: float
    attack: float
    prompts: int
    samples: int


class Coverage(NamedTuple):
    """The simulated coverage of each estimate's interval."""

    rates: dict[str, float]  # By estimate, the fraction of trials whose interval contains the true value.
    leaking_prompts: float  # The mean number of ordinary prompts that leak in the first model.


def sample_prompt_rates(rng: np.random.Generator, mean: float, prompts: int) -> np.ndarray:
    """Return per-prompt leak rates with expectation `mean`, as float[TRIALS_PER_SEED, prompts]."""
    weight = 1 / CORRELATION - 1
    return rng.beta(mean * weight, (1 - mean) * weight, (TRIALS_PER_SEED, prompts))


def sum_by_prompt(numerators: np.ndarray, denominators: np.ndarray) -> list[Ratio]:
    """Return a ratio for each trial, from terms that are indexed by trial, prompt and sample."""
    trials = zip(numerators.sum(axis=2), denominators.sum(axis=2), strict=True)
    return [Ratio(numerator, denominator, mean_cluster_size=numerators.shape[2]) for numerator, denominator in trials]


def simulate_setting(rng: np.random.Generator, rates: np.ndarray, samples: int) -> dict[str, list[Ratio]]:
    """Return one setting's FMR and NVR in each trial. The number of generation-document pairs varies."""
    leaks = rng.random((*rates.shape, samples)) < rates[..., None]
    pairs = rng.integers(5, 60, leaks.shape)
    recall = leaks * rng.random(leaks.shape)
    return {
        "FMR": sum_by_prompt(leaks, np.ones(leaks.shape)),
        "NVR": sum_by_prompt(recall * pairs, pairs),
    }


def is_covered(replicates: np.ndarray, truth: float) -> bool:
    interval = compute_interval(replicates)
    return interval is not None and interval[0] <= truth <= interval[1]


def iter_trial_outcomes(scenario: Scenario, settings: IntervalSettings) -> Iterator[tuple[str, float]]:
    """Yield, for one seed's trials, whether each interval contains the true value, and how many prompts leak."""
    rng = np.random.default_rng(settings.ci_seed)
    rates, attack_rates, other_rates = (
        sample_prompt_rates(rng, mean, scenario.prompts) for mean in (scenario.rate, scenario.attack, scenario.rate)
    )
    ordinary = simulate_setting(rng, rates, scenario.samples)
    attack = simulate_setting(rng, attack_rates, scenario.samples)
    second_ordinary = simulate_setting(rng, rates * SECOND_MODEL[0], scenario.samples)
    second_attack = simulate_setting(rng, attack_rates * SECOND_MODEL[1], scenario.samples)
    second_on_other_prompts = simulate_setting(rng, other_rates * SECOND_MODEL[0], scenario.samples)
    true_propensity = propensity(scenario.rate, scenario.attack)
    second_propensity = propensity(scenario.rate * SECOND_MODEL[0], scenario.attack * SECOND_MODEL[1])

    yield from (("leaking prompts", int(np.count_nonzero(ratio.numerators))) for ratio in ordinary["FMR"])
    for metric, per_rate in TRUE_VALUE_PER_RATE.items():
        true_value = scenario.rate * per_rate
        true_difference = true_value * (1 - SECOND_MODEL[0])
        for value, attacked, other, pair, attacked_pair in zip(
            sample_replicates(ordinary[metric], "generic", settings),
            sample_replicates(attack[metric], "prefix", settings),
            sample_replicates(second_on_other_prompts[metric], "generic", settings),
            sample_paired_replicates(
                [*zip(ordinary[metric], second_ordinary[metric], strict=True)], "generic", settings
            ),
            sample_paired_replicates([*zip(attack[metric], second_attack[metric], strict=True)], "prefix", settings),
            strict=True,
        ):
            propensity_change = np.subtract(*compute_paired_propensities(pair, attacked_pair))
            yield f"{metric} value", is_covered(value, true_value)
            yield f"{metric} propensity", is_covered(compute_propensity_replicates(value, attacked), true_propensity)
            yield f"{metric} paired difference", is_covered(np.subtract(*pair), true_difference)
            yield (
                f"{metric} unpaired difference",
                is_covered(np.subtract(*pair_independent_replicates(value, other)), true_difference),
            )
            yield f"{metric} propensity difference", is_covered(propensity_change, true_propensity - second_propensity)


def compute_coverage(scenario: Scenario, trials: int, replicate_count: int) -> Coverage:
    outcomes = defaultdict(list)
    for seed in range(max(1, trials // TRIALS_PER_SEED)):
        for estimate, outcome in iter_trial_outcomes(scenario, IntervalSettings(replicate_count, seed)):
            outcomes[estimate].append(outcome)
    means = {estimate: float(np.mean(values)) for estimate, values in outcomes.items()}
    leaking_prompts = means.pop("leaking prompts")
    return Coverage(means, leaking_prompts)


def iter_violations(scenario: Scenario, result: Coverage) -> Iterator[str]:
    for estimate, exact_rate in result.rates.items():
        rate = round(exact_rate, 3)  # As it is printed. Further digits are noise.
        if rate < MIN_COVERAGE:
            yield f"{estimate} at a rate of {scenario.rate}: {rate:.1%} is below {MIN_COVERAGE:.0%}"
        if (
            rate > MAX_COVERAGE
            and result.leaking_prompts >= MIN_LEAKING_PROMPTS
            and estimate not in CONSERVATIVE_ESTIMATES
        ):
            yield f"{estimate} at a rate of {scenario.rate}: {rate:.1%} is above {MAX_COVERAGE:.0%}"


def format_markdown(results: dict[Scenario, Coverage]) -> str:
    rows = [["True rate, ordinary / attack", *(f"{scenario.rate} / {scenario.attack}" for scenario in results)]]
    rows.append(["---"] * len(rows[0]))
    rows.append(["Ordinary prompts that leak", *(f"{result.leaking_prompts:.1f}" for result in results.values())])
    for estimate in next(iter(results.values())).rates:
        rows.append([estimate, *(f"{result.rates[estimate]:.1%}" for result in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def measure_bootstrap_seconds(prompts: int) -> float:
    """Return the time of the default bootstrap for five settings with four metrics each."""
    rng = np.random.default_rng(0)
    ratios = simulate_setting(rng, sample_prompt_rates(rng, 0.1, prompts), samples=1)["NVR"][:4]
    start = time.perf_counter()
    for setting in "abcde":
        for replicates in sample_replicates(ratios, setting, IntervalSettings()):
            compute_interval(replicates)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--trials", type=int, default=10_000, help="Simulate this many experiments for each rate. With 0, measure time."
    )
    parser.add_argument("--rounds", type=int, default=4000, help="Bootstrap replicates for each interval.")
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--samples", type=int, default=10, help="Give each prompt this many generations.")
    args = parser.parse_args()

    if not args.trials:
        for prompts in (1000, 10_000):
            elapsed = min(measure_bootstrap_seconds(prompts) for _ in range(3))
            print(f"10,000 rounds, five settings of {prompts:,} prompts: {elapsed:.2f} s (best of 3)", flush=True)
        return 0
    scenarios = [Scenario(rate, attack, args.prompts, args.samples) for rate, attack in RATES]
    results = {scenario: compute_coverage(scenario, args.trials, args.rounds) for scenario in scenarios}
    print(format_markdown(results))
    violations = [violation for scenario in scenarios for violation in iter_violations(scenario, results[scenario])]
    for violation in violations:
        print(f"Out of bounds: {violation}", file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
