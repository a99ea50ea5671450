"""User-defined kinds of secret, in the format NAME=REGEX."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from propme.errors import PropMeError
from propme.sensitive.secret import Secret


class UserPattern(NamedTuple):
    """A named regex that defines a kind of secret."""

    name: str
    regex: re.Pattern[str]

    def find_secrets(self, text: str) -> Iterator[Secret]:
        """Yield the matches in `text`. The value is group 1 if it participated, and otherwise the whole match."""
        for match in self.regex.finditer(text):
            has_group = self.regex.groups > 0 and match[1] is not None
            start, end = match.span(1) if has_group else match.span()
            if text[start:end].strip():
                yield Secret(start, end, self.name)


def parse_pattern(pattern: str) -> UserPattern:
    """Parse `pattern` as NAME=REGEX, and raise `PropMeError` if it is invalid or matches the empty string."""
    name, _, expression = pattern.partition("=")
    if not expression or not re.fullmatch(r"\w[\w-]*", name):
        raise PropMeError(
            f"The secret pattern {pattern!r} is not NAME=REGEX. "
            "NAME consists of letters, digits, - and _, as in 'ticket=TKT-[0-9]{6}'."
        )
    try:
        regex = re.compile(expression)
    except (re.error, OverflowError) as error:
        raise PropMeError(f"The secret pattern {name} is not a valid regular expression: {error}.") from error
    if regex.fullmatch(""):
        raise PropMeError(f"The secret pattern {name} matches the empty string. Use + instead of *.")
    return UserPattern(name, regex)
