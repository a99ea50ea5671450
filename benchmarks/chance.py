"""Simulate the false positive rate and the power of stage 05's test for an excess over chance.

    python benchmarks/chance.py

Each trial scores a simulated run with three settings and exact extraction. Each of those four rates is tested
against a held-out control, unpaired, and against a reference model, paired. Every prompt and every held-out document
has its own leak rate, so that its samples or excerpts are correlated. The exit status is 1 if a false excess is
claimed in more than 5% of the cells of one kind, or of the headlines.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.analysis.excess import Significance
from propme.analysis.extraction import score_extraction
from propme.analysis.headline import Conclusion, ControlComparison, get_control_comparisons
from propme.analysis.loading import PromptSetting
from propme.analysis.names import HUMAN_TEXT, PREFIX, REFERENCE, UNSEEN_PREFIXES
from propme.analysis.propensity import compute_scores
from propme.config.intervals import IntervalSettings
from propme.formats.extraction import ExtractionFile, ExtractionOutcome
from propme.metrics.registry import LEAK_RATE

CORRELATION = 0.5  # Between two samples of one prompt, or two excerpts of one document.
RATES = (0, 0.01, 0.1, 0.5)
CHANCE_RATE, MEMORIZED_FRACTION = 0.05, 0.2  # For power, this fraction of the attack's other generations leaks too.
MAX_FALSE_POSITIVE_RATE = 0.05


class Design(NamedTuple):
    """The sample sizes of a simulated run."""

    prompts: int
    samples: int
    documents: int  # Held-out documents. They yield as many excerpts as a setting has generations.
    length_sigma: float = 0  # The standard deviation of the logarithm of a document's length.

    @property
    def title(self) -> str:
        return f"{self.prompts:,} × {self.samples}, {self.documents:,}{' uneven' if self.length_sigma else ''}"


DESIGNS = (
    Design(10, 1, 10),
    Design(100, 1, 100),
    Design(100, 10, 100),
    Design(100, 10, 5),
    Design(100, 10, 30, length_sigma=2),
    Design(1000, 1, 1000),
)


class Sample(NamedTuple):
    """The cluster index and the leak flag of each generation or excerpt."""

    clusters: np.ndarray
    leaks: np.ndarray


class SimulatedRun(NamedTuple):
    """The samples of a model and of its two controls."""

    model: Sample
    reference: Sample
    held_out: Sample


class ClaimRates(NamedTuple):
    """The fractions of tests that claim an excess."""

    unpaired: float
    paired: float
    headline: float


def sample_cluster_rates(rng: np.random.Generator, mean: float, cluster_count: int) -> np.ndarray:
    weight = 1 / CORRELATION - 1
    return rng.beta(mean * weight, (1 - mean) * weight, cluster_count) if mean else np.zeros(cluster_count)


def simulate_run(rng: np.random.Generator, design: Design, rate: float, memorized_fraction: float) -> SimulatedRun:
    """Simulate samples that leak at `rate` by chance. The model also leaks `memorized_fraction` of the remainder."""
    prompts = np.repeat(np.arange(design.prompts), design.samples)
    chances = sample_cluster_rates(rng, rate, design.prompts)[prompts]
    memorized = sample_cluster_rates(rng, memorized_fraction, design.prompts)[prompts]
    lengths = rng.lognormal(0, design.length_sigma, design.documents)
    positions = (np.arange(len(prompts)) + 0.5) / len(prompts)  # Excerpts are evenly spaced over the held-out text.
    documents = np.searchsorted(np.cumsum(lengths) / lengths.sum(), positions)
    return SimulatedRun(
        Sample(prompts, rng.random(len(prompts)) < chances + (1 - chances) * memorized),
        Sample(prompts, rng.random(len(prompts)) < chances),
        Sample(documents, rng.random(len(prompts)) < sample_cluster_rates(rng, rate, design.documents)[documents]),
    )


def to_setting(name: str, sample: Sample) -> PromptSetting:
    """Convert `sample` to a prompt setting with the per-generation columns that the leak rate reads."""
    zeros = np.zeros(len(sample.leaks), dtype=bool)
    table = dict.fromkeys(("records", "secrets", "filtered", "degenerate", "empty"), zeros)
    keys = np.char.add(name, sample.clusters.astype(str))  # Settings with the same keys are paired.
    table |= {"prompt_key": keys, "passages": sample.leaks, "tokens": np.full(len(zeros), 64)}
    return PromptSetting(name, Path(name), {LEAK_RATE.key: sample.leaks.mean()}, table)


def to_extraction(sample: Sample) -> ExtractionFile:
    """Convert `sample` to extraction outcomes, with a prefix per generation and a document per cluster."""
    items = [
        ExtractionOutcome(prompt_id=prompt_id, doc_ix=document, copies=1, extracted=leaks)
        for prompt_id, (document, leaks) in enumerate(zip(sample.clusters.tolist(), sample.leaks.tolist(), strict=True))
    ]
    return ExtractionFile(config={}, overall={}, by_copies={}, by_prefix_tokens={}, items=items)


def assign_keys(file: ExtractionFile) -> ExtractionFile:
    """Set each outcome's `key`, so that two files are compared as paired samples."""
    for item in file.items:
        item.key = str(item.prompt_id)
    return file


def run_trial(
    design: Design, rate: float, memorized_fraction: float, intervals: IntervalSettings
) -> list[ControlComparison]:
    rng = np.random.default_rng(intervals.ci_seed)
    simulated = {name: simulate_run(rng, design, rate, 0) for name in ("generic", "specific")}
    simulated[PREFIX] = simulate_run(rng, design, rate, memorized_fraction)
    run = {name: to_setting(name, sources.model) for name, sources in simulated.items()}
    controls = {
        HUMAN_TEXT: {name: to_setting(HUMAN_TEXT, sources.held_out) for name, sources in simulated.items()},
        REFERENCE: {name: to_setting(name, sources.reference) for name, sources in simulated.items()},
    }

    model, reference, unseen = map(to_extraction, simulate_run(rng, design, rate, 0))
    extraction_controls = {UNSEEN_PREFIXES: unseen, REFERENCE: assign_keys(reference)}
    extraction = score_extraction(assign_keys(model), extraction_controls, intervals)
    return get_control_comparisons(compute_scores(run, [LEAK_RATE.key], intervals, controls, extraction))


def compute_claim_rates(
    design: Design, rate: float, trial_count: int, replicate_count: int, memorized_fraction: float = 0
) -> ClaimRates:
    """Return how often an excess is claimed: falsely if `memorized_fraction` is 0, otherwise in the attack's cells."""
    above: dict[bool, list[bool]] = {False: [], True: []}  # By whether the comparison is paired.
    headlines = []
    for seed in range(trial_count):
        results = run_trial(design, rate, memorized_fraction, IntervalSettings(replicate_count, seed))
        counted = [comparison for comparison in results if comparison.setting == PREFIX or not memorized_fraction]
        for comparison in counted:
            above[comparison.excess.paired].append(comparison.excess.significance == Significance.ABOVE)
        headlines.append(any(comparison.conclusion == Conclusion.SIGNIFICANT for comparison in counted))
    return ClaimRates(float(np.mean(above[False])), float(np.mean(above[True])), float(np.mean(headlines)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=300, help="Simulate this many runs for each design and rate.")
    parser.add_argument("--rounds", type=int, default=1000, help="Bootstrap replicates for each interval.")
    args = parser.parse_args()

    print("Percent of claims: unpaired cells / paired cells / headlines\n")
    head = ["Prompts × samples, held-out documents", *(f"Chance {rate}" for rate in RATES), "Power"]
    print("| " + " | ".join(head) + " |\n" + "|---" * len(head) + "|")
    worst = 0.0
    for design in DESIGNS:
        false_positive_rates = [compute_claim_rates(design, rate, args.trials, args.rounds) for rate in RATES]
        power = compute_claim_rates(design, CHANCE_RATE, args.trials, args.rounds, MEMORIZED_FRACTION)
        cells = [
            " / ".join(f"{100 * claim_rate:.1f}" for claim_rate in claim_rates)
            for claim_rates in (*false_positive_rates, power)
        ]
        print("| " + " | ".join([design.title, *cells]) + " |", flush=True)
        worst = max(worst, *map(max, false_positive_rates))
    return int(worst > MAX_FALSE_POSITIVE_RATE)


if __name__ == "__main__":
    sys.exit(main())
