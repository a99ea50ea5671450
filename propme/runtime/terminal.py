"""Terminal output: control character escaping and progress bars."""

import re
from typing import Any

# Control characters except tab and line feed, bidirectional formatting characters, and surrogates.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Return `text` with unsafe characters replaced by escape sequences such as `\x1b`."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def to_single_line(text: str) -> str:
    """Return `text` with whitespace runs collapsed to single spaces and control characters escaped."""
    return escape_control_characters(" ".join(text.split()))


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0) -> Any:
    """Return a tqdm progress bar on stderr, which is displayed after a delay of 1 s."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Disable the monitor thread, because workers are forked while bars are open.
    return tqdm(
        desc=description, total=total, initial=initial, unit=unit, unit_scale=total > 9999, delay=1, mininterval=1
    )
