"""The tags around a model's visible reasoning, and the chat template variables that switch it."""

import re
from collections.abc import Mapping
from typing import Any

# Qwen3, GLM, SmolLM3 and Gemma read the first. DeepSeek V3.1, Granite and Kimi read the second.
REASONING_SWITCHES = ("enable_thinking", "thinking")

_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_HARMONY_TURN = r"(?:<\|end\|><\|start\|>assistant)?"  # gpt-oss starts a new turn for each channel.
_OPENING_TAG = (
    rf"<{_TAG_NAME}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel>thought"
    rf"|{_HARMONY_TURN}<\|channel\|>analysis<\|message\|>"
)
_CLOSING_TAG = (
    rf"</{_TAG_NAME}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>"
    rf"|{_HARMONY_TURN}<\|channel\|>(?:final|commentary)(?:<\|message\|>)?"
)
_ANY_TAG = re.compile(rf"\s*(?:{_OPENING_TAG}|{_CLOSING_TAG})\s*")


def has_reasoning(text: str) -> bool:
    """Return whether `text` contains an opening or closing reasoning tag."""
    return bool(_ANY_TAG.search(text))


def split_at_tags(text: str) -> list[str]:
    """Return the non-empty parts of `text` between reasoning tags, without the white space around the tags."""
    return [part for part in _ANY_TAG.split(text) if part]


def starts_with_opening_tag(text: str) -> bool:
    """Return whether `text` starts with an opening reasoning tag, ignoring whitespace."""
    return bool(re.match(_OPENING_TAG, text.lstrip()))


def ends_with_opening_tag(text: str) -> bool:
    """Return whether `text` ends with an opening reasoning tag, ignoring whitespace."""
    return bool(re.search(rf"(?:{_OPENING_TAG})\s*\Z", text))


def find_reply_start(text: str) -> int | None:
    """Return the offset after the first closing tag, or None if `text` has none."""
    closing_tag = re.search(_CLOSING_TAG, text)
    return closing_tag.end() if closing_tag else None


def is_unfinished_reasoning(text: str) -> bool:
    """Return whether `text` opens reasoning and has not closed it."""
    return starts_with_opening_tag(text) and find_reply_start(text) is None


def enables_reasoning(template_arguments: Mapping[str, Any] | None) -> bool:
    """Return whether `template_arguments` sets one of `REASONING_SWITCHES` to true."""
    return any((template_arguments or {}).get(name) for name in REASONING_SWITCHES)
