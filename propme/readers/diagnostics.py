"""Records with their file locations, and the policy for bad records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from propme.errors import PropMeError

_MAX_EXAMPLES = 3


class Record(NamedTuple):
    """One record of an input file, with its location for error messages."""

    path: Path
    position: int  # The 1-based line, row or item number.
    fields: dict[str, Any]
    position_unit: str = "line"

    @property
    def location(self) -> str:
        return f"{self.path}, {self.position_unit} {self.position}"


@dataclass
class ReadDiagnostics:
    """The policy for bad records, and the counts and messages to report after reading.

    The field names are keys of the `part.json` files from which an index build resumes.
    """

    skip_bad_records: bool = False
    skipped: int = 0
    repaired: int = 0
    examples: list[str] = field(default_factory=list)
    # Decisions that a reader made, such as the schema that it detected.
    remarks: list[str] = field(default_factory=list)

    def report_bad_record(self, message: str) -> None:
        """Raise PropMeError with `message` or, if `skip_bad_records` is set, count the record as skipped."""
        if not self.skip_bad_records:
            raise PropMeError(f"{message}; fix it, or pass --skip-bad-records")
        self.skipped += 1
        self.examples = [*self.examples, message][:_MAX_EXAMPLES]

    def log_info(self, message: str) -> None:
        """Store `message` for the final report. Only the first `_MAX_EXAMPLES` distinct messages are stored."""
        self.remarks = [*dict.fromkeys([*self.remarks, message])][:_MAX_EXAMPLES]

    def merge(self, other: "ReadDiagnostics") -> None:
        """Add the counts and messages of `other`."""
        self.skipped += other.skipped
        self.repaired += other.repaired
        self.examples = (self.examples + other.examples)[:_MAX_EXAMPLES]
        for message in other.remarks:
            self.log_info(message)

    def iter_messages(self) -> Iterator[str]:
        """Yield the info messages, then the numbers of skipped records and replaced surrogates."""
        yield from self.remarks
        if self.skipped:
            yield f"Skipped {self.skipped:,} bad record(s), such as {'; '.join(self.examples)}"
        if self.repaired:
            yield f"Replaced {self.repaired:,} lone surrogate(s) with U+FFFD"
