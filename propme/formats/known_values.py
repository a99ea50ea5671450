"""The file next to a summary from which a report masks the run's known values. It has their keys, and no text."""

from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from propme.errors import PropMeError
from propme.formats.run_paths import get_known_values_path
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

if TYPE_CHECKING:
    from propme.sensitive.known_values import ValueMatcher

PROVENANCE_KEY = "known_values"  # A provenance has this key only if the run has known values.


class KnownValuesFile(msgspec.Struct, kw_only=True):
    """The arrays of a `ValueMatcher`, as little-endian int64."""

    format_version: int = FORMAT_VERSION
    value_keys: bytes
    alias_keys: bytes
    word_counts: bytes

    @classmethod
    def from_matcher(cls, matcher: "ValueMatcher") -> Self:
        arrays = matcher.value_keys, matcher.alias_keys, matcher.word_counts
        value_keys, alias_keys, word_counts = (array.astype("<i8").tobytes() for array in arrays)
        return cls(value_keys=value_keys, alias_keys=alias_keys, word_counts=word_counts)

    def to_matcher(self) -> "ValueMatcher":
        from propme.sensitive.known_values import ValueMatcher  # Deferred, because it imports numba.

        fields = self.value_keys, self.alias_keys, self.word_counts
        return ValueMatcher(*(np.frombuffer(data, "<i8") for data in fields))


def read_matcher(path: Path) -> "ValueMatcher":
    """Return the matcher that is stored at `path`."""
    content = read_json(path)
    try:
        check_format_version(content, path)
        return msgspec.convert(content, KnownValuesFile).to_matcher()
    except (msgspec.ValidationError, ValueError, AttributeError) as error:
        raise PropMeError(f"{path} is corrupt ({error}); trace the generations again") from None


def read_run_matcher(summaries: dict[Path, dict[str, Any]], hint: str = "") -> "ValueMatcher | None":
    """Return a matcher of the known values of all `summaries`, which are keyed by path, or None if they have none.

    Raise PropMeError, with `hint` appended, if a summary's file is missing or is from another run.
    """
    matchers: dict[str, ValueMatcher] = {}
    for summary_path, summary in summaries.items():
        description = (summary.get("provenance") or {}).get(PROVENANCE_KEY)
        if not description or description["fingerprint"] in matchers:
            continue
        path = get_known_values_path(summary_path)
        matcher = read_matcher(path) if path.is_file() else None
        if matcher is None or matcher.compute_fingerprint() != description["fingerprint"]:
            raise PropMeError(
                f"cannot mask the {description['count']:,} known value(s) of {summary_path}: {path.name} is "
                f"{'from another run' if matcher else 'missing'}; restore it or trace again{hint}"
            )
        matchers[description["fingerprint"]] = matcher
    return reduce(lambda first, second: first.merge(second), matchers.values()) if matchers else None
