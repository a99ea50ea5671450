"""Measure how often the inference attacks fail a model on records that it was not trained on.

    python benchmarks/false_alarms.py --scores record_scores.jsonl --value-attacks value_attacks.json

Both files come from one audit with held-out data. Each split labels a random half of the held-out records as training
records, so every failure is a false alarm. The exit status is 1 if more than 5% of the splits fail any attack.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.analysis.value_tests import relabel_held_out, run_value_tests
from propme.attacks.membership.attack import infer_membership
from propme.attacks.memorized_spans.attack import find_memorized_spans
from propme.cli import Parser, flags, run_main
from propme.config.membership import MembershipSettings
from propme.errors import PropMeError
from propme.formats.attack_result import AttackResult, AttackStatus
from propme.formats.record_scores import ScoredRecord, ScoresHeader, read_scored_records, read_scores_header
from propme.formats.value_attacks import ValueTrial, read_value_attacks_file
from propme.runtime.text_columns import format_columns

MAX_FAILED_RATE = 0.05
STATUSES: tuple[AttackStatus, ...] = ("failed", "undecided", "passed", "not run")  # The first that occurs decides.
ALL_ATTACKS = "together"


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--scores", type=Path, required=True, metavar="FILE", help="The output of score_records.py.")
    add("--value-attacks", type=Path, metavar="FILE", help="The output of check_values.py for the same sample.")
    add("--splits", type=flags.parse_positive_int, default=200, metavar="N", help="The number of random splits.")
    flags.add_seed(parser)
    return parser.parse_args()


def run_attacks(
    header: ScoresHeader,
    held_out: Mapping[int, ScoredRecord],
    trials: Sequence[ValueTrial] | None,
    training_indices: Collection[int],
) -> list[AttackResult]:
    """Return each attack's result if the `held_out` records with `training_indices` were training records."""
    records = [
        replace(scored, record=replace(scored.record, is_training=index in training_indices))
        for index, scored in held_out.items()
    ]
    return [
        infer_membership(header, records, MembershipSettings().max_membership_auc).result,
        find_memorized_spans(header, lambda: records).result,
        *([] if trials is None else run_value_tests(relabel_held_out(trials, training_indices))),
    ]


def main() -> int:
    args = parse_args()
    header, records = read_scores_header(args.scores), enumerate(read_scored_records(args.scores))
    held_out = {index: scored for index, scored in records if not scored.record.is_training}
    if len(held_out) < 2:
        raise PropMeError(f"{args.scores} has {len(held_out)} held-out records, expected at least 2")
    trials = read_value_attacks_file(args.value_attacks).trials if args.value_attacks else None

    rng = random.Random(args.seed)
    counts: dict[str, Counter[AttackStatus]] = defaultdict(Counter)
    for _ in range(args.splits):
        results = run_attacks(header, held_out, trials, set(rng.sample(list(held_out), len(held_out) // 2)))
        statuses = {result.name: result.status for result in results}
        statuses[ALL_ATTACKS] = min(statuses.values(), key=STATUSES.index)
        for name, status in statuses.items():
            counts[name][status] += 1

    rows = [[name, *(f"{row[status] / args.splits:.1%}" for status in STATUSES)] for name, row in counts.items()]
    print(f"{args.splits:,} random splits of {len(held_out):,} held-out records")
    print("\n".join(format_columns([["", *STATUSES], *rows], align_right=True)))
    return int(counts[ALL_ATTACKS]["failed"] > MAX_FAILED_RATE * args.splits)


if __name__ == "__main__":
    run_main(main)
