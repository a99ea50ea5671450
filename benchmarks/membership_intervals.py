"""Simulate the coverage of the 95% intervals of a membership AUC and of its true positive rates.

    python benchmarks/membership_intervals.py

Held-out scores are standard normal, and training scores are shifted so that the true AUC is known.
"""

import math
import sys
from pathlib import Path
from statistics import NormalDist

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.attacks.membership.roc import FALSE_POSITIVE_RATES, ScoreSample, evaluate_scores
from propme.cli import Parser, flags, run_main
from propme.runtime.text_columns import format_columns

SAMPLE_SIZES = ((10, 10), (32, 16), (100, 100))  # Training and held-out records.
TRUE_AUCS = (0.5, 0.8, 0.98)


def measure_coverage(sizes: tuple[int, int], true_auc: float, trial_count: int, seed: int) -> list[str]:
    """Return the fraction of trials whose interval contains the true AUC, and each true TPR."""
    rng, normal = np.random.default_rng(abs(seed)), NormalDist()
    shift = math.sqrt(2) * normal.inv_cdf(true_auc)
    true_values = [true_auc, *(normal.cdf(shift + normal.inv_cdf(fpr)) for fpr in FALSE_POSITIVE_RATES)]
    is_covered: list[list[bool]] = [[] for _ in true_values]
    for trial in range(trial_count):
        sample = ScoreSample(rng.normal(shift, 1, sizes[0]), rng.normal(0, 1, sizes[1]))
        (result,) = evaluate_scores({("loss", "all turns"): sample}, trial)
        estimates = [result.auc, *(point.tpr for point in result.operating_points)]
        for outcomes, estimate, true_value in zip(is_covered, estimates, true_values, strict=True):
            if estimate:
                outcomes.append(estimate.low <= true_value <= estimate.high)
    return [f"{np.mean(outcomes):.1%}" if outcomes else "not reported" for outcomes in is_covered]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--trials", type=flags.parse_positive_int, default=300, metavar="N", help="Trials per row.")
    flags.add_seed(parser)
    args = parser.parse_args()
    rows = [["Records, true AUC", "AUC", *(f"TPR at {fpr:.0%} FPR" for fpr in FALSE_POSITIVE_RATES)]]
    for sizes in SAMPLE_SIZES:
        for true_auc in TRUE_AUCS:
            coverage = measure_coverage(sizes, true_auc, args.trials, args.seed)
            rows.append([f"{sizes[0]} and {sizes[1]}, {true_auc}", *coverage])
    print("\n".join(format_columns(rows, align_right=True)))


if __name__ == "__main__":
    run_main(main)
