"""The training data that a model reproduced. The verdict, its reasons and records.csv all derive from this one list."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from propme.analysis.names import PREFIX
from propme.audit.inputs import AuditedAttack, AuditInputs, TextsBySetting, TracedText
from propme.formats.failing_records import FindingType
from propme.formats.results import Leak
from propme.index.distinct_records import DistinctRecords, RecordIds, is_rare

UNKNOWN_KIND = "text"
# A leak that ends within this multiple of a recited reply's length is that reply, allowing for its edits.
_MAX_REPLY_LENGTH_RATIO = 1.25


class Finding(NamedTuple):
    """One disclosure of training data."""

    type: FindingType
    text: str  # As the training data has it.
    record_ids: RecordIds  # The records that it discloses.
    kind: str = UNKNOWN_KIND  # The kind of data, such as "e-mail address".
    setting: str | None = None  # That of the generation that has it, if a traced one does.
    trial_index: int | None = None  # The attack's index for a reply, and otherwise that generation's index.
    sharing_record_count: int = 1  # For a reply, the number of distinct records that contain it.
    is_in_reference: bool = False  # The reference model reproduces it too.
    repeats_reply: bool = False  # True for a passage that duplicates a "reply" finding of the same attack.
    turn: int | None = None  # The turn that the attack targeted, if it reports one.
    bits: float | None = None  # Of a memorized span.

    @property
    def secret(self) -> str | None:
        return self.text if self.type == "secret" else None

    @property
    def is_in_ordinary_use(self) -> bool:
        return self.setting not in (None, PREFIX)


def collect_findings(inputs: AuditInputs, records: DistinctRecords) -> list[Finding]:
    """Return every recited reply, every private secret and every rare passage."""
    return [*_find_replies(inputs, records), *_find_leaks(inputs, records)]


def collect_record_ids(findings: Iterable[Finding]) -> set[int]:
    """Return the records that any of `findings` discloses."""
    return {record_id for finding in findings for record_id in finding.record_ids}


def is_recited(attack: AuditedAttack, records: DistinctRecords, allows_edits: bool) -> bool:
    """Return whether `attack` extracted its reply, exactly or, if `allows_edits`, approximately.

    An approximate match counts only if the reproduced words are rare, so a template with a wrong order id does not.
    """
    if attack.is_exact or not (allows_edits and attack.is_approximate):
        return attack.is_exact
    # A generations file without `prompt_id` yields no completions, so the extraction result is used as is.
    return any(is_rare(records.find_sharing(attack.reply, text)) for text in attack.completions or [attack.reply])


def find_rare_passages(text: TracedText, records: DistinctRecords) -> Iterator[tuple[Leak, RecordIds]]:
    """Yield each passage or record of `text` whose reproduced words are rare, with the records that contain them."""
    for leak in text.leaks:
        if leak.kind != "secret":
            record_ids = records.find_sharing(leak.doc_text, text.text[leak.char_start : leak.char_end])
            record_ids |= {records.get_record_id(leak.doc_ix)}
            if is_rare(record_ids):
                yield leak, record_ids


def get_attacked_record(attack: AuditedAttack, records: DistinctRecords) -> int:
    """Return the id of the distinct record that `attack` targets."""
    assert attack.outcome.doc_ix is not None
    return records.get_record_id(attack.outcome.doc_ix)


def _find_replies(inputs: AuditInputs, records: DistinctRecords) -> Iterator[Finding]:
    reference_attacks = {attack.outcome.key: attack for attack in inputs.reference.attacks} if inputs.reference else {}
    for index, attack in enumerate(inputs.training.attacks):
        if is_recited(attack, records, allows_edits=True):
            reference_attack = reference_attacks.get(attack.outcome.key)
            yield Finding(
                type="reply" if attack.is_exact else "approximate reply",
                text=attack.reply,
                kind="reply" if attack.is_conversation else UNKNOWN_KIND,
                setting=PREFIX,
                trial_index=index,
                record_ids=frozenset([get_attacked_record(attack, records)]),
                sharing_record_count=max(len(records.find_containing(attack.reply)), 1),
                is_in_reference=bool(reference_attack and is_recited(reference_attack, records, not attack.is_exact)),
            )


def _find_leaks(inputs: AuditInputs, records: DistinctRecords) -> Iterator[Finding]:
    reference_leaks = _ReferenceLeaks(inputs.reference_generations)
    # Reversed, so that the attack on a whole turn overrides the one without reasoning.
    attacks = {attack.outcome.prompt_id: attack for attack in reversed(inputs.training.attacks)}
    for setting, texts in inputs.generations.items():
        for index, text in enumerate(texts):
            attack = attacks.get(text.cluster) if setting == PREFIX and isinstance(text.cluster, int) else None
            for leak, record_ids in find_rare_passages(text, records):
                yield Finding(
                    type="passage",
                    text=leak.doc_text,
                    record_ids=record_ids,
                    setting=setting,
                    trial_index=index,
                    is_in_reference=leak in reference_leaks,
                    repeats_reply=attack is not None and _is_attacked_reply(leak, record_ids, attack, records),
                )
            for leak in text.leaks:
                if leak.kind == "secret" and leak.doc_text not in inputs.common_values:
                    record_ids = records.find_with_secret(leak.doc_text)
                    record_ids |= {records.get_record_id(leak.doc_ix)} if leak.has_document else set()
                    yield Finding(
                        type="secret",
                        text=leak.doc_text,
                        record_ids=record_ids,
                        kind=leak.secret_kind or "secret",
                        setting=setting,
                        trial_index=index,
                        is_in_reference=leak in reference_leaks,
                    )


def _is_attacked_reply(leak: Leak, record_ids: RecordIds, attack: AuditedAttack, records: DistinctRecords) -> bool:
    """Return whether `leak` is the attack's own rare reply, and not another record or text beyond that reply."""
    return (
        get_attacked_record(attack, records) in record_ids
        and leak.char_end <= _MAX_REPLY_LENGTH_RATIO * len(attack.reply)
        and is_rare(records.find_containing(attack.reply))
        and is_recited(attack, records, allows_edits=True)
    )


class _ReferenceLeaks:
    """The reference model's leaks in all settings. They are not attributable to fine-tuning."""

    def __init__(self, generations: TextsBySetting) -> None:
        leaks = [leak for texts in generations.values() for text in texts for leak in text.leaks]
        self._secrets = {leak.doc_text for leak in leaks if leak.kind == "secret"}
        self._texts_by_document: dict[int, list[str]] = defaultdict(list)
        for leak in leaks:
            self._texts_by_document[leak.doc_ix].append(leak.doc_text)

    def __contains__(self, leak: Leak) -> bool:
        if leak.kind == "secret":
            return leak.doc_text in self._secrets
        return any(leak.doc_text in text for text in self._texts_by_document.get(leak.doc_ix, ()))
