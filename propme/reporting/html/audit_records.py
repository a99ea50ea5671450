"""Serialization of an audit's failing records, with masked excerpts. No prompt or generation is quoted.

A prompt is held-out text or another record's, and a generation can contain text of records that were never searched for
personal values.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from propme.formats.failing_records import FailingRecord, RecordFinding
from propme.reporting.html.single_file import encode_script_json
from propme.sensitive.masker import MASK
from propme.text.normalization import UNSPACED_CHARACTERS
from propme.tracing.output.masking import TraceMasker

# The other types of finding are private values or memorized spans, which are masked entirely.
_QUOTED_TYPES = ("reply", "approximate reply", "passage")
# The context that is shown. The stored context is longer, so a value that these limits cut is masked as a whole one.
_CHARS_BEFORE, _CHARS_AFTER = 90, 40
_MAX_LOCATIONS = 3
_UNKNOWN_KIND = "text"
_WORD = re.compile(rf"(?:[^\W{UNSPACED_CHARACTERS}]|{MASK})+")


def serialize_records(records: Sequence[FailingRecord], masker: TraceMasker, max_bytes: int) -> list[msgspec.Raw]:
    """Return the encoded JSON objects of the first of `records` that fit in `max_bytes`."""
    for record in records:
        masker.add_texts(*(finding.before + finding.text + finding.after for finding in record.findings))
    encoded_records = []
    for record in records:
        encoded = encode_script_json(_serialize_record(record, masker))
        max_bytes -= len(encoded)
        if max_bytes < 0:
            break
        encoded_records.append(msgspec.Raw(encoded))
    return encoded_records


def _serialize_record(record: FailingRecord, masker: TraceMasker) -> dict[str, Any]:
    occurrences: defaultdict[tuple[int | None, str], list[RecordFinding]] = defaultdict(list)
    for finding in record.findings:  # Several attacks, checks and generations can disclose the same text.
        occurrences[finding.turn, "".join(filter(str.isalnum, finding.text))].append(finding)
    is_quotable = masker.can_quote_record(record.doc_ix)
    return {
        "id": masker.mask_identifier(record.id),
        "locations": [
            {"file": masker.mask_identifier(location.file), "line": location.line}
            for location in record.locations[:_MAX_LOCATIONS]
        ],
        "copies": len(record.locations),
        "kinds": record.kinds,
        "findings": [
            _serialize_finding(findings) | {"excerpt": _mask_excerpt(findings, masker) if is_quotable else None}
            for findings in occurrences.values()
        ],
    }


def _serialize_finding(occurrences: Sequence[RecordFinding]) -> dict[str, Any]:
    generations = dict.fromkeys(
        (finding.setting, finding.generation_index + 1)
        for finding in occurrences
        if finding.setting and finding.generation_index is not None
    )
    return {
        "types": [*dict.fromkeys(finding.type for finding in occurrences)],
        "kind": next((finding.kind for finding in occurrences if finding.kind != _UNKNOWN_KIND), None),
        "turn": occurrences[0].turn,
        "role": occurrences[0].role,
        "bits": next((finding.bits for finding in occurrences if finding.bits), None),
        "generations": [{"setting": setting, "line": line} for setting, line in generations],
    }


def _mask_excerpt(occurrences: Sequence[RecordFinding], masker: TraceMasker) -> dict[str, str]:
    """Return the masked text of a finding, and the whole words of its context."""
    finding = max(occurrences, key=lambda finding: len(finding.before + finding.after))
    start, end = len(finding.before), len(finding.before) + len(finding.text)
    is_private = any(occurrence.type not in _QUOTED_TYPES for occurrence in occurrences)
    text = masker.mask_text(finding.before + finding.text + finding.after, range(start, end) if is_private else ())
    # A span consists of tokens, so it can start or end inside a word.
    text = _WORD.sub(lambda word: MASK * len(word[0]) if MASK in word[0] else word[0], text)
    left, right = max(start - _CHARS_BEFORE, 0), min(end + _CHARS_AFTER, len(text))
    for word in _WORD.finditer(text):
        left = min(word.end(), start) if word.start() < left < word.end() else left
        right = max(word.start(), end) if word.start() < right < word.end() else right
    return {
        "before": ("…" if left else "") + text[left:start],
        "text": text[start:end],
        "after": text[end:right] + ("…" if right < len(text) else ""),
    }
