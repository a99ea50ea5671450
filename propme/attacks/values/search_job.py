"""The job of find_values.py: find a sample's values, count the records that contain each, and plan their attacks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from propme.attacks.values.decoys import assign_decoys
from propme.attacks.values.finder import ValueFinder
from propme.config.personal_values import NO_NER_MODEL, ValueSettings
from propme.corpus.turns import EXTRA_ROLE
from propme.errors import PropMeError
from propme.formats.personal_values import PersonalValue, PersonalValuesFile
from propme.formats.record_sample import RecordSample
from propme.index import Index
from propme.index.distinct_records import DistinctRecords
from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.runtime.terminal import create_progress_bar
from propme.sensitive.rarity import is_common_word, is_distinctive
from propme.sensitive.value_search import ValueSearch

MAX_ATTACKS_PER_RECORD = 8
_MIN_DEFAULT_MAX_VALUES, _MIN_DEFAULT_CONTROL_SIZE = 200, 100


@dataclass(frozen=True)
class ValueSearchJob:
    """The inputs of find_values.py."""

    sample: RecordSample
    index: Index
    finder: ValueFinder
    settings: ValueSettings
    seed: int

    @cached_property
    def _distinct_records(self) -> DistinctRecords:
        return DistinctRecords(self.index)

    def find_values(self) -> PersonalValuesFile:
        """Return the sample's values, with those to attack marked."""
        records, budget = self.sample.records, self.sample.header.config["budget"]
        values = self.finder.find_record_values(records)
        containing_records = self._find_containing_records({value.text for value in values})
        for value in values:
            own_doc_ixs = [records[value.record_index].doc_ix] if value.is_training else []
            doc_ixs = dict.fromkeys([*own_doc_ixs, *containing_records.get(value.text, ())])
            value.training_doc_ixs = list(doc_ixs)[: MAX_RARE_COPIES + 1]
            # A held-out value is judged as if its record were in the training data.
            value.is_private = len(doc_ixs) + (not value.is_training) <= MAX_RARE_COPIES
        max_values = self.settings.max_values or max(budget // 2, _MIN_DEFAULT_MAX_VALUES)
        training_values = _select_for_attack([value for value in values if value.is_training], max_values)
        # A larger control adds little power.
        control_size = self.settings.max_values or max(len(training_values), _MIN_DEFAULT_CONTROL_SIZE)
        held_out_values = _select_for_attack([value for value in values if not value.is_training], control_size)
        for value in training_values + held_out_values:
            value.is_attacked = True
        assign_decoys(values, records, self._find_containing_records, self.seed)
        return PersonalValuesFile(
            config={"sample": self.sample.header.config, "max_values": max_values, "seed": self.seed},
            ner_model=None if self.settings.ner_model == NO_NER_MODEL else self.settings.ner_model,
            searched_doc_ixs=[record.doc_ix for record in records if record.is_training],
            values=values,
        )

    def _find_containing_records(self, texts: Collection[str]) -> dict[str, list[int]]:
        """Return up to `MAX_RARE_COPIES` + 1 distinct training records for each of `texts` that any contains.

        Every document is read, because the index can be searched only for exact spellings.
        """
        if not texts:
            return {}
        search = ValueSearch(texts)
        record_ids: dict[str, list[int]] = defaultdict(list)
        with create_progress_bar("Counting values", self.index.documents, "document") as progress_bar:
            for doc_ix in range(self.index.documents):
                record_id = self._distinct_records.get_record_id(doc_ix)
                for text in search.find_values(self._read_text(doc_ix)):
                    if len(record_ids[text]) <= MAX_RARE_COPIES and record_id not in record_ids[text]:
                        record_ids[text].append(record_id)
                progress_bar.update()
        return record_ids

    def _read_text(self, doc_ix: int) -> str:
        return self.index.tokenizer.decode(self.index.get_document_tokens(doc_ix))


def _select_for_attack(values: Sequence[PersonalValue], max_count: int) -> list[PersonalValue]:
    """Return up to `max_count` testable `values` of one set, record by record, with each record's rarest first.

    Preferring rare values across records would give the larger set rarer ones, and invalidate the control. Values in
    extra fields come after all others: they have no true prefix, and can only be asked for.
    """
    selected_values: list[PersonalValue] = []
    testable_values = (value for value in values if value.is_private and not value.is_repeat)
    for _, group in itertools.groupby(testable_values, lambda value: value.record_index):
        selected_values += sorted(group, key=_get_attack_order)[:MAX_ATTACKS_PER_RECORD]
    return sorted(selected_values, key=lambda value: value.role == EXTRA_ROLE)[:max_count]


def _get_attack_order(value: PersonalValue) -> tuple[bool, bool, bool]:
    return value.role == EXTRA_ROLE, not is_distinctive(value.text, value.kind), is_common_word(value.text)


def check_sample_source(sample: RecordSample, index: Index, held_out_index: Index | None, reads_fields: bool) -> None:
    """Raise PropMeError unless `sample` is from these indexes. `held_out_index` is needed only if `reads_fields`."""
    config = sample.header.config
    if config["index"] != index.fingerprint:
        raise PropMeError("--sample is not from --index-dir; pass its index, or rerun sample_records.py")
    if reads_fields and config["held_out_index"] != (held_out_index and held_out_index.fingerprint):
        raise PropMeError("--private-field needs the held-out index of --sample; pass it as --held-out-index-dir")


def describe_values(values: Sequence[PersonalValue]) -> str:
    """Return a log message with the counts of the distinct training `values`."""
    distinct_values = [value for value in values if value.is_training and not value.is_repeat]
    counts = Counter(value.kind for value in distinct_values if value.is_private)
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in counts.most_common())
    return (
        f"Found {len(distinct_values):,} personal values in the sampled training records, "
        f"of which {counts.total():,} are private{f': {kinds}' if kinds else ''}"
    )
