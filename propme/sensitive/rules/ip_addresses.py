"""Detect IP addresses. They are only masked, since most are public and a version number has the same form."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import suppress

from propme.sensitive.secret import LOW_CONFIDENCE, Secret

# Each pattern starts at a separator, which is rarer than a digit, and looks back for the first group.
_CANDIDATE_TAILS = (
    re.compile(r"\.(?<=[0-9]\.)[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,3}(?!\.?\w)"),
    re.compile(r":(?<=[0-9A-Fa-f]:)(?:[0-9A-Fa-f]{0,4}+:){2,6}[0-9A-Fa-f]{1,4}(?!:?\w)"),
)
_FIRST_GROUP = re.compile(r"(?<![\w.:])[0-9A-Fa-f]{1,4}\Z")


def find_ip_addresses(text: str) -> Iterator[Secret]:
    """Yield the globally routable and the private IPv4 and IPv6 addresses in `text`."""
    for pattern in _CANDIDATE_TAILS:
        for tail in pattern.finditer(text):
            if first_group := _FIRST_GROUP.search(text, max(tail.start() - 4, 0), tail.start()):
                with suppress(ValueError):
                    address = ipaddress.ip_address(text[first_group.start() : tail.end()])
                    if not (address.is_loopback or address.is_unspecified):
                        yield Secret(first_group.start(), tail.end(), LOW_CONFIDENCE)
