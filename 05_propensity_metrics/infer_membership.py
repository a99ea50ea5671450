"""Test whether a model's log-probabilities tell its training records from held-out ones.

    python 05_propensity_metrics/infer_membership.py --scores record_scores.jsonl --output membership.json

The input comes from score_records.py. The exit status is 0 for any result; make_verdict.py decides on a release.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, flags, log_info, run_main
from propme.config.intervals import IntervalSettings
from propme.config.membership import MembershipSettings
from propme.runtime.fs import check_outputs

FIGURE_NAME = "membership_roc"


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--scores", type=Path, required=True, metavar="FILE", help="The output of score_records.py.")
    add("--output", type=Path, required=True, metavar="FILE", help="Write the result here, as JSON.")
    add("--plot-dir", type=Path, metavar="DIR", help=f"Write {FIGURE_NAME}.png and {FIGURE_NAME}.pdf here.")
    flags.add_settings(parser, MembershipSettings)
    flags.add_settings(parser, IntervalSettings, "ci_seed")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    check_outputs([args.output], [args.scores])
    from propme.attacks.membership.attack import infer_membership
    from propme.attacks.membership.table import format_membership_summary
    from propme.formats.marker import write_marked_json
    from propme.formats.record_scores import read_scored_records, read_scores_header

    header, records = read_scores_header(args.scores), read_scored_records(args.scores)
    membership = infer_membership(header, records, args.max_membership_auc, args.ci_seed)
    write_marked_json(args.output, membership)
    print(format_membership_summary(membership))
    log_info(f"Wrote {args.output}")
    if args.plot_dir and membership.scores:
        from propme.reporting.plots.canvas import save_figures
        from propme.reporting.plots.roc import build_roc_figure

        save_figures({FIGURE_NAME: build_roc_figure({"Membership inference": membership})}, args.plot_dir)
        log_info(f"Wrote {args.plot_dir / FIGURE_NAME}.png and .pdf")


if __name__ == "__main__":
    run_main(main)
