"""Detect e-mail addresses."""

import re
from collections.abc import Iterator

from propme.sensitive.secret import EMAIL, LOW_CONFIDENCE, Secret

_LETTER = r"0-9A-Za-z\u00c0-\u052f"  # Latin, Greek and Cyrillic. \w would also match adjacent Chinese text.
_MAX_LOCAL_PART_CHARS = 64
_REVERSED_LOCAL_PART = re.compile(rf"(?:[{_LETTER}_%+-]|[.'](?=[{_LETTER}]))*[{_LETTER}_]")
_DOMAIN = rf"(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?![0-9])[{_LETTER}]{{2,24}}"
_AT_DOMAINS = {  # A pattern runs only if the text contains its key.
    "@": re.compile(rf"@(?![0-9]x\.){_DOMAIN}"),  # Excludes file names such as icon@2x.png.
    "%": re.compile(rf"%40{_DOMAIN}"),
    "[": re.compile(rf"\[at\] ?{_DOMAIN}"),
    "(": re.compile(rf"\(at\) ?{_DOMAIN}"),
    ">": re.compile(rf" at {_DOMAIN}(?=>)"),
}
# A domain truncated by the end of the text. Excludes model revisions such as model@main and model@step1000.
_AT_TRUNCATED_DOMAIN = re.compile(r"(?:@|%40)(?!main\Z|master\Z|latest\Z)[A-Za-z.-]{0,63}\Z")


def find_addresses(text: str) -> Iterator[Secret]:
    """Yield the e-mail addresses in `text`. An address with a truncated domain is `LOW_CONFIDENCE`."""
    for trigger, pattern in _AT_DOMAINS.items():
        if trigger in text:
            for domain in pattern.finditer(text):
                yield from _match_local_part(text, domain, EMAIL)
    domain_start = _AT_TRUNCATED_DOMAIN.search(text, max(0, len(text) - 66))
    if domain_start and not re.search(r"\.[A-Za-z]{2}", domain_start[0]):
        yield from _match_local_part(text, domain_start, LOW_CONFIDENCE)


def _match_local_part(text: str, domain: re.Match[str], kind: str) -> Iterator[Secret]:
    """Yield the address that ends in `domain`. Matching backwards from "@" is much faster than trying every word."""
    end = domain.start()
    if domain[0][0] in "[(" and text.endswith(" ", 0, end):
        end -= 1
    before = text[max(0, end - _MAX_LOCAL_PART_CHARS) : end]
    if local_part := _REVERSED_LOCAL_PART.match(before[::-1]):
        yield Secret(end - local_part.end(), domain.end(), kind)
