"""The per-generation metrics table, which stage 03 writes next to a summary and stage 05 resamples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from propme.errors import PropMeError
from propme.formats.marker import write_marked_json
from propme.formats.migrations.summaries import upgrade_table
from propme.formats.run_paths import get_per_generation_path
from propme.readers.streams import read_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

GenerationTable = dict[str, np.ndarray]  # One column per field of `GenerationRow`.


class GenerationRow(Struct, array_like=True, gc=False):
    """The metrics of one generation. A pair is one (span, document) combination."""

    prompt_key: str  # Shared by the samples of one prompt, in any run. Empty if the input has no prompt.
    domain: str
    tokens: int
    longest_match: int
    spans: int
    longest_span: int
    longest_region: int
    full_match: bool
    normalized_match: bool
    document_frequency: int
    degenerate: bool
    k_eidetic_eligible: bool  # It is the first generation with this text, and meets the minimum length.
    pairs: int
    nv_hits: int
    nv_sum: float
    nv_best: float
    longest_copy: int = 0
    document_frequency_is_lower_bound: bool = False
    empty: bool = False  # Only whitespace remains after removing an echoed prompt.
    echoed_prompt: bool = False
    filtered: bool = False
    passages: int = 0  # This and the next two count its leaks by kind.
    records: int = 0
    secrets: int = 0
    rare_leaks: int = 0  # Of any kind.
    words: int = 0
    leaked_words: int = 0


def to_table(rows: Sequence[GenerationRow]) -> GenerationTable:
    """Convert `rows` to columns."""
    return {name: np.array([getattr(row, name) for row in rows]) for name in GenerationRow.__struct_fields__}


def write_table(path: Path, table: GenerationTable) -> str:
    """Write `table` to `path`, and return the fingerprint that its summary must record."""
    columns = {name: column.tolist() for name, column in table.items()}
    digest = compute_fingerprint(columns)
    write_marked_json(path, {"format_version": FORMAT_VERSION, "fingerprint": digest, **columns}, -1)
    return digest


def read_table(summary_path: Path, summary: Mapping[str, Any]) -> GenerationTable | None:
    """Return the table of `summary`, or None if it has none, like the summaries of the paper's code."""
    path = get_per_generation_path(summary_path)
    if "per_generation_fingerprint" not in summary or not path.exists():
        return None
    content = read_json(path)
    if not isinstance(content, dict) or content.get("fingerprint") != summary["per_generation_fingerprint"]:
        raise PropMeError(f"{path} does not match the fingerprint in {summary_path}; rerun tracing, or delete it")
    check_format_version(content, path)
    columns = upgrade_table(content)
    return {name: np.array(columns[name]) for name in GenerationRow.__struct_fields__}
