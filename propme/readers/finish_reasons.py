"""Classify the reason that a server or a log gives for the end of a generation."""

from enum import Enum


class FinishStatus(Enum):
    """How a generation ended."""

    FINISHED = "finished"  # The model ended its turn, wrote a stop sequence or called a tool.
    TOKEN_LIMIT = "token_limit"  # The generation reached the maximum number of new tokens.
    UNDECIDED = "undecided"  # The model may have had more to write, so the text is no evidence against a leak.


_FINISHED_REASONS = {
    "stop",  # OpenAI, Gemini, vLLM, SGLang, Together, Ollama
    "tool_calls",  # OpenAI
    "function_call",  # OpenAI
    "completed",  # The status in OpenAI's Responses API
    "end_turn",  # Anthropic, Bedrock
    "tool_use",  # Anthropic, Bedrock
    "stop_sequence",  # Anthropic, Bedrock, TGI
    "eos_token",  # TGI
    "eos",  # Together, llama.cpp
    "word",  # llama.cpp's name for a stop sequence
}
_TOKEN_LIMIT_REASONS = {
    "length",  # OpenAI, vLLM, SGLang, TGI, Together, Ollama
    "max_output_tokens",  # OpenAI's Responses API
    "max_tokens",  # Anthropic, Bedrock, Gemini
    "limit",  # llama.cpp
}


def classify_finish_reason(reason: object) -> FinishStatus:
    """Return the status for a finish reason, ignoring case. An unknown or missing `reason` is UNDECIDED."""
    name = reason.strip().lower() if isinstance(reason, str) else None
    if name in _FINISHED_REASONS:
        return FinishStatus.FINISHED
    return FinishStatus.TOKEN_LIMIT if name in _TOKEN_LIMIT_REASONS else FinishStatus.UNDECIDED
