"""Find the personal values in the turns of records, from all sources."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from propme.formats.personal_values import PersonalValue
from propme.formats.record_sample import SampledRecord
from propme.sensitive import Detector, Secret
from propme.sensitive.known_values import ValueTable
from propme.sensitive.personal import find_addresses_and_dates
from propme.sensitive.value_search import ValueSearch

FindEntities = Callable[[Sequence[str]], Mapping[str, list[Secret]]]


@dataclass(frozen=True)
class ValueFinder:
    """The sources of personal values. The allowed values of `detector` apply to all of them."""

    detector: Detector
    known_values: ValueTable | None = None
    find_entities: FindEntities | None = None

    def find_matches(self, texts: Sequence[str]) -> dict[str, list[Secret]]:
        """Return the values in each of `texts`. A match that matches of a higher priority cover is omitted."""
        distinct_texts = list(dict.fromkeys(texts))
        entities = self.find_entities([*filter(str.strip, distinct_texts)]) if self.find_entities else {}
        return {text: list(self._select_matches(text, entities.get(text, []))) for text in distinct_texts}

    def _select_matches(self, text: str, entities: list[Secret]) -> Iterator[Secret]:
        candidates = [
            *self._find_known_values(text),
            *self.detector.find_secrets(text),
            *find_addresses_and_dates(text),
            *entities,
        ]
        is_covered = bytearray(len(text))
        for start, end, kind in candidates:
            if is_covered.find(0, start, end) >= 0 and not self.detector.is_allowed(text, start, end):
                is_covered[start:end] = b"\1" * (end - start)
                yield Secret(start, end, kind)

    def _find_known_values(self, text: str) -> list[Secret]:
        """Return the known values in `text`, longest first."""
        if not (table := self.known_values):
            return []
        matches = sorted(table.matcher.find_matches(text), key=lambda match: match.start - match.end)
        return [Secret(start, end, table.get_value(key_index).kind) for start, end, key_index in matches]

    def find_record_values(self, records: Sequence[SampledRecord]) -> list[PersonalValue]:
        """Return each distinct value of each of `records`, at its first occurrence in any formatting.

        Attacked at a later occurrence, a value could be copied from its prefix.
        """
        matches = self.find_matches([record.text[turn.start : turn.end] for record in records for turn in record.turns])
        search = ValueSearch(text[start:end] for text, items in matches.items() for start, end, _ in items)
        values: list[PersonalValue] = []
        seen_identities: set[tuple[bool, int | None]] = set()
        for record_index, record in enumerate(records):
            for identity, (turn_index, start, end, kind) in _locate_values(record, matches, search).items():
                values.append(
                    PersonalValue(
                        text=record.text[start:end],
                        kind=kind,
                        record_index=record_index,
                        is_training=record.is_training,
                        turn=turn_index,
                        role=record.turns[turn_index].role,
                        start=start,
                        end=end,
                        is_repeat=(record.is_training, identity) in seen_identities,
                    )
                )
                seen_identities.add((record.is_training, identity))
        return values


def _locate_values(
    record: SampledRecord, matches: Mapping[str, list[Secret]], search: ValueSearch
) -> dict[int, tuple[int, int, int, str]]:
    """Return the (turn index, start, end, kind) of the first occurrence of each value of `record`, by its identity."""
    texts = [record.text[turn.start : turn.end] for turn in record.turns]
    kinds = {
        search.get_identity(text[start:end]): kind for text in reversed(texts) for start, end, kind in matches[text]
    }
    locations: dict[int, tuple[int, int, int, str]] = {}
    for turn_index, (turn, text) in enumerate(zip(record.turns, texts, strict=True)):
        # A match inside a word, as a --secret pattern may have, is not among the search's occurrences.
        occurrences = [(start, end, text[start:end]) for start, end, _ in matches[text]]
        occurrences += search.iter_occurrences(text) if kinds else ()
        for start, end, value in sorted(occurrences, key=lambda item: (item[0], -item[1])):
            identity = search.get_identity(value)
            if identity is not None and identity in kinds:
                locations.setdefault(identity, (turn_index, turn.start + start, turn.start + end, kinds[identity]))
    return locations
