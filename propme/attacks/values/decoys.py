"""Choose the decoys among which attribute inference ranks a value.

The choice depends only on the value's kind and form, so that it treats training and held-out values alike.
"""

import heapq
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from propme.formats.personal_values import PersonalValue
from propme.formats.record_sample import SampledRecord
from propme.sensitive.personal import is_date
from propme.sensitive.value_search import ValueSearch

DECOY_COUNT, MIN_DECOY_COUNT = 20, 5
_MAX_POOL_SAMPLE = 400  # The held-out values from which the most similar are taken.
_SYNTHESIS_ATTEMPTS = 3 * DECOY_COUNT
_MAX_CHANGED_DIGITS = 4  # Earlier digits, such as an area code, may be shared by all records.
_DAY_OR_MONTH = re.compile(r"(?<!\d)(?:[0-2]?\d|3[01])(?!\d)")


def assign_decoys(
    values: Sequence[PersonalValue],
    records: Sequence[SampledRecord],
    find_seen: Callable[[Collection[str]], Collection[str]],
    seed: int,
) -> None:
    """Set `decoys` of the attacked `values`. `find_seen` returns those of its texts that the training data contains.

    Decoys are held-out values of the same kind. If there are too few, the digits of a value that has any are redrawn.
    """
    rng = random.Random(seed)
    pools: dict[str, list[str]] = defaultdict(list)
    for value in values:
        if not (value.is_training or value.is_repeat or value.is_shared):
            pools[value.kind].append(value.text)
    search = ValueSearch(text for pool in pools.values() for text in pool)
    synthetic_decoys: list[tuple[PersonalValue, list[str]]] = []
    for value in (value for value in values if value.is_attacked):
        pool, record_text = pools[value.kind], records[value.record_index].text
        if len(pool) <= DECOY_COUNT and (texts := _redraw_digits(value.text, rng)):
            synthetic_decoys.append((value, [text for text in texts if text not in record_text]))
            continue
        own_values = search.find_values(record_text)
        candidates = [text for text in rng.sample(pool, min(len(pool), _MAX_POOL_SAMPLE)) if text not in own_values]
        # A held-out value is in the pool itself, so every value gets one decoy fewer than a small pool has.
        _set_decoys(value, _select_similar(value.text, candidates, min(DECOY_COUNT, len(pool) - 1)))
    seen_texts = find_seen({text for _, texts in synthetic_decoys for text in texts})
    for value, texts in synthetic_decoys:
        _set_decoys(value, [text for text in texts if text not in seen_texts][:DECOY_COUNT])


def _set_decoys(value: PersonalValue, decoys: list[str]) -> None:
    value.decoys = decoys if len(decoys) >= MIN_DECOY_COUNT else []


def _select_similar(text: str, candidates: Iterable[str], count: int) -> list[str]:
    """Return the `count` of `candidates` that are closest to `text` in word count and length, in its case."""

    def compute_distance(candidate: str) -> tuple[int, int]:
        return abs(candidate.count(" ") - text.count(" ")), abs(len(candidate) - len(text))

    return [_match_case(candidate, text) for candidate in heapq.nsmallest(count, candidates, key=compute_distance)]


def _match_case(decoy: str, text: str) -> str:
    if text.islower() or text.isupper():
        return decoy.lower() if text.islower() else decoy.upper()
    return decoy.title() if text.istitle() and (decoy.islower() or decoy.isupper()) else decoy


def _redraw_digits(text: str, rng: random.Random) -> list[str]:
    """Return distinct variants of `text` with other digits, or none if it has no digit to change."""
    redraw = _redraw_date if is_date(text) else _redraw_number
    variants = dict.fromkeys(redraw(text, rng) for _ in range(_SYNTHESIS_ATTEMPTS))
    return [variant for variant in variants if variant != text]


def _redraw_date(text: str, rng: random.Random) -> str:
    """Return the date `text` with a random day. Of several numbers, any up to 12 may be the month, and stays one."""
    has_several_numbers = len(_DAY_OR_MONTH.findall(text)) > 1

    def redraw_number(match: re.Match[str]) -> str:
        low, high = (1, 28) if not has_several_numbers else (1, 12) if int(match[0]) <= 12 else (13, 28)
        is_padded = len(match[0]) == 2 and (has_several_numbers or match[0].startswith("0"))
        return str(rng.randint(low, high)).zfill(2 if is_padded else 1)

    return _DAY_OR_MONTH.sub(redraw_number, text)


def _redraw_number(text: str, rng: random.Random) -> str:
    """Return `text` with a random house number or, if it starts with none, random last digits."""
    house_number = re.match(r"[0-9]+(?= [^\W\d])", text)
    offsets = [match.start() for match in re.finditer("[0-9]", house_number[0] if house_number else text)]
    characters = list(text)
    for offset in offsets[-_MAX_CHANGED_DIGITS:]:
        is_leading = text[offset] != "0" and offset - 1 not in offsets
        characters[offset] = str(rng.randint(is_leading, 9))
    return "".join(characters)
