"""The leaked values of --private-field that are not private, because many records hold them.

That flag selects whole fields, which include such values as a frequent name or a membership level. A value that the
user listed in --values, a credential, and anything that a detector or --secret matches are private at any frequency.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from propme.audit.inputs import TextsBySetting
from propme.config.tracing import TraceSettings
from propme.formats.results import Leak
from propme.index.distinct_records import DistinctRecords, is_rare
from propme.sensitive import Detector
from propme.tracing.input.known_values import collect_private_values, load_known_values

# Searched in a field's key, such as `pin_number` or `apiKey`.
_CREDENTIAL_KIND = re.compile(r"(?i:passw|pass_?(code|phrase)|pwd|secret|token|credential|key$|(?<![a-z])pin)|Pin")


def find_common_values(generations: TextsBySetting, settings: TraceSettings, records: DistinctRecords) -> set[str]:
    """Return the `doc_text` of each leak in `generations` that is a common value of `settings.private_fields`."""
    leaks = [leak for texts in generations.values() for text in texts for leak in text.leaks if leak.kind == "secret"]
    if not (leaks and settings.private_fields):
        return set()
    detector = settings.create_detector()
    values = {leak.doc_text for leak in leaks} - {leak.doc_text for leak in leaks if _is_secret(leak, detector)}
    if listed_values := load_known_values(replace(settings, private_fields=()), ())[0]:
        values = {value for value in values if not listed_values.matcher.find_matches(value)}
    holders = _collect_holders(settings.private_fields, records) if values else {}
    return {
        value
        for value in values
        if (record_ids := holders.get(_normalize_value(value)))
        and not is_rare(records.find_with_secret(value) | record_ids)
    }


def _is_secret(leak: Leak, detector: Detector) -> bool:
    """Return whether `leak` is a credential, or includes a whole detected secret."""
    value = _normalize_value(leak.doc_text)
    return bool(_CREDENTIAL_KIND.search(leak.secret_kind or "")) or any(
        _normalize_value(leak.excerpt[start:end]) in value for start, end, _ in detector.find_secrets(leak.excerpt)
    )


def _collect_holders(private_fields: Sequence[str], records: DistinctRecords) -> dict[str, set[int]]:
    """Return the distinct records that have each normalized value in one of `private_fields`."""
    lines = (
        records.index.get_metadata_line(doc_ix) | {"named_id": records.get_record_id(doc_ix)}
        for doc_ix in range(records.index.documents)
    )
    holders = defaultdict(set)
    for value in collect_private_values(private_fields, lines):
        holders[_normalize_value(value.text)].add(int(value.record_id))
    return holders


def _normalize_value(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
