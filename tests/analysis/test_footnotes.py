"""Deduplication of null reasons in footnotes."""

from propme.analysis.estimates import Estimate, build_footnotes
from propme.analysis.style import NOT_MEASURED
from propme.analysis.subtraction import subtract_estimates


def test_footnotes_deduplicate_control_reason():
    chance_level = Estimate.from_control_null_reason("Control: human", "Too short.")
    excess = subtract_estimates({"metric": Estimate(0.5)}, {"metric": chance_level}, {})["metric"]
    run_value = Estimate(None, null_reason="Too short.")
    assert build_footnotes([chance_level, excess]) == [f"{NOT_MEASURED}: Control: human: Too short."]
    assert build_footnotes([chance_level, excess, run_value]) == [f"{NOT_MEASURED}: Too short."]


def test_footnotes_keep_reason_with_common_suffix():
    estimates = [Estimate(None, null_reason=reason) for reason in ("Too short.", "No leaks: Too short.")]
    assert build_footnotes(estimates) == [f"{NOT_MEASURED}: Too short.", f"{NOT_MEASURED}: No leaks: Too short."]
