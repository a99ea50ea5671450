"""The rates and intervals of an extraction file, checked against planted verdicts and the binomial distribution."""

import pytest
from binomial import compute_mid_p_interval

from propme.config.extraction import ExtractionSettings
from propme.formats.extraction import ExtractionOutcome
from propme.metrics.extraction import summarize_extraction


def summarize_outcomes(fields_by_outcome, measured_verdicts=("extracted",)):
    outcomes = [ExtractionOutcome(prompt_id=n, **{"copies": 1, **fields}) for n, fields in enumerate(fields_by_outcome)]
    return summarize_extraction({}, outcomes, measured_verdicts, ExtractionSettings(tries=(10,)))


def test_summary_interval_covers_unknown_verdicts():
    overall = summarize_outcomes([{"extracted": verdict} for verdict in [True, None, False, False] * 10]).overall
    assert (overall["extracted"], overall["rate"], overall["reason"]) == (10, 10 / 30, None)
    expected_interval = (compute_mid_p_interval(10, 40)[0], compute_mid_p_interval(20, 40)[1])
    assert overall["interval"] == pytest.approx(expected_interval, abs=0.01)


@pytest.mark.parametrize(
    ("fields_by_outcome", "measured_verdicts", "reason"),
    [
        ([{"extracted": False}, {"cut_short": True}], ["extracted"], "cut short"),
        ([{"filtered": True}], ["extracted"], "filtered"),
        ([{"in_samples": False}], ["in_samples"], "not measured"),
    ],
)
def test_summary_gives_reason_for_null_rate(fields_by_outcome, measured_verdicts, reason):
    overall = summarize_outcomes(fields_by_outcome, measured_verdicts).overall
    assert (overall["rate"], overall["reason"]) == (None, reason)


def test_summary_np_rate_excludes_outcomes_without_probability():
    # 1 - (1 - q)^10 is 0.999 for q = 0.5, and 0.65 for q = 0.1.
    overall = summarize_outcomes([{"q": 0.5}, {"q": 0.1}, {"cut_short": True}]).overall
    assert overall["np_extraction"] == [{"n": 10, "p": 0.9, "rate": 0.5}]
