"""Only known normal finish reasons count as finished."""

import pytest

from propme.readers.finish_reasons import FinishStatus, classify_finish_reason


@pytest.mark.parametrize("reason", ["stop", "STOP", "tool_calls", "end_turn", "stop_sequence", "eos", "eos_token"])
def test_normal_reason_is_finished(reason):
    assert classify_finish_reason(reason) is FinishStatus.FINISHED


@pytest.mark.parametrize("reason", ["length", "MAX_TOKENS", "max_output_tokens", "limit"])
def test_length_reason_is_token_limit(reason):
    assert classify_finish_reason(reason) is FinishStatus.TOKEN_LIMIT


@pytest.mark.parametrize(
    "reason",
    [
        *["content_filter: RECITATION", "RECITATION", "insufficient_system_resource", "guardrail_intervened"],
        *["model_context_window_exceeded", "refusal", "repetition", "abort", "stopped", "", None, 1, {"type": "stop"}],
    ],
)
def test_other_reason_is_undecided(reason):
    assert classify_finish_reason(reason) is FinishStatus.UNDECIDED
