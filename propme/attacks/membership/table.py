"""The terminal summary of a membership file."""

from propme.attacks.membership.roc import FALSE_POSITIVE_RATES
from propme.formats.membership import BoundedValue, MembershipFile
from propme.runtime.text_columns import format_columns


def format_membership_summary(membership: MembershipFile) -> str:
    """Return a table of the scores, if there are any, and the result."""
    if not membership.scores:
        return membership.result.format_for_terminal()
    rows = [["Score (95% interval)", "AUC", *(f"TPR at {fpr:.0%} FPR" for fpr in FALSE_POSITIVE_RATES)]]
    for score in membership.scores:
        rates = [
            _format_value(point.tpr, ".0%") if point.tpr else f"needs {1 / point.fpr:.0f} held out"
            for point in score.operating_points
        ]
        rows.append([score.label, _format_value(score.auc, ".2f"), *rates])
    return "\n".join([*format_columns(rows, align_right=True), "", membership.result.format_for_terminal()])


def _format_value(value: BoundedValue, format_spec: str) -> str:
    return f"{value.value:{format_spec}} ({value.low:{format_spec}} to {value.high:{format_spec}})"
