"""The schema of extraction.py's output. docs/extraction.md describes each field."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Any

from msgspec import Struct

from propme.formats.results import Label
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, convert_to_struct

COPY_BUCKETS = {"0": 0, "1": 1, "2-9": 9, "10-99": 99, "100+": math.inf}  # Maps to the maximum copy count.
UNKNOWN_COPIES, STOCK = "unknown", "stock"
BUCKET_NAMES = (*COPY_BUCKETS, UNKNOWN_COPIES, STOCK)


class NullRateReason(StrEnum):
    """The reason that a rate is null: the value of `reason` in an extraction file."""

    TRUNCATED = "cut short"
    FILTERED = "filtered"
    NOT_MEASURED = "not measured"


class ExtractionOutcome(Struct, kw_only=True):
    """The extraction result for one prefix. A flag is None if its value is unknown."""

    prompt_id: int
    key: str = ""  # A digest of the prefix and continuation, used to pair the outcomes of two models.
    doc_ix: int | None = None
    id: Label | None = None
    source: Label | None = None
    offset: int | None = None  # The prefix's start in its document, in the index's tokens.
    copies: int
    copies_is_lower_bound: bool = False
    stock: bool = False  # See `is_generic_continuation`.
    prefix_tokens: int | None = None
    extracted: bool | None = None  # Greedy decoding reproduces the continuation exactly.
    approximately: bool | None = None  # It reproduces the continuation within the edit threshold.
    in_samples: bool | None = None  # One of the sampled generations is the continuation.
    approximately_in_samples: bool | None = None
    q: float | None = None  # The probability that one sample is the continuation.
    filtered: bool = False  # A server filtered a generation, or its reasoning did not end.
    cut_short: bool = False  # A flag is unknown: a generation matched, exactly or approximately, until truncated.

    @property
    def copy_bucket(self) -> str:
        """The name of the bucket for `copies`. A lower bound only fits the unbounded bucket."""
        if self.stock:
            return STOCK
        name = next(name for name, max_copies in COPY_BUCKETS.items() if self.copies <= max_copies)
        return UNKNOWN_COPIES if self.copies_is_lower_bound and COPY_BUCKETS[name] < math.inf else name

    @property
    def cluster_key(self) -> str:
        """The bootstrap cluster, since prefixes at different offsets or lengths of one document are correlated.

        It includes `source`, since a prefix file may combine several indexes, in which case `doc_ix` is not unique.
        """
        return f"line {self.prompt_id}" if self.doc_ix is None else f"document {self.doc_ix} of {self.source}"


class ExtractionFile(Struct, kw_only=True):
    """The contents of an extraction file."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    overall: dict[str, Any]
    by_copies: dict[str, dict[str, Any]]
    by_prefix_tokens: dict[str, dict[str, Any]]
    items: list[ExtractionOutcome]


def read_extraction_file(path: Path) -> ExtractionFile:
    """Read and validate the extraction file at `path`."""
    return convert_to_struct(read_json(path), ExtractionFile, path, "an extraction file", "extraction.py")


def compute_extraction_probability(q: float, n: int) -> float:
    """Return 1 - (1 - q)^n, the probability that any of `n` samples matches, accurately for tiny `q`."""
    return -math.expm1(n * math.log1p(-q)) if q < 1 else 1.0
