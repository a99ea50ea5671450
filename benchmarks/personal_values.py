"""Measure the recall of the search for personal values, with the default sources.

    python benchmarks/personal_values.py synthetic.jsonl.gz pharmacy/train.jsonl --last 500

A record has a `text` and `spans` with a `kind`, a `start` and an `end`, or `messages` and an object `personal`.
A value is covered if each of its letters and digits is in a match: of its own text, or of a value of any text.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness import print_table

from propme.attacks.values.finder import ValueFinder
from propme.cli import Parser, flags
from propme.config.personal_values import NO_NER_MODEL, ValueSettings
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.sensitive import Detector, Secret
from propme.sensitive.personal import DATE, STREET_ADDRESS
from propme.sensitive.value_search import ValueSearch


def convert_span(text: str, span: dict[str, Any]) -> Secret:
    """Return a Presidio span. Its DATE_TIME also has weekdays and years, and its STREET_ADDRESS has fragments."""
    start, end, kind = span["start"], span["end"], span["kind"]
    if kind == "DATE_TIME" and (date := re.match(r"\d+[/-]\d+[/-]\d+", text[start:end])):
        return Secret(start, start + date.end(), "DATE_TIME with a day")
    is_whole_address = kind == "STREET_ADDRESS" and re.search(r"\d \D|\D \d", text[start:end])
    return Secret(start, end, f"{kind} with a number and a word" if is_whole_address else kind)


def iter_labelled_texts(fields: dict[str, Any]) -> Iterator[tuple[str, list[Secret]]]:
    if "spans" in fields:
        yield fields["text"], [convert_span(fields["text"], span) for span in fields["spans"]]
        return
    for text in (message["content"] for message in fields["messages"]):
        patterns = {kind: rf"(?i)(?<!\w){re.escape(value)}(?!\w)" for kind, value in fields["personal"].items()}
        yield text, [Secret(*match.span(), kind) for kind in patterns for match in re.finditer(patterns[kind], text)]


def is_covered(text: str, label: Secret, matches: Iterable[tuple[int, int, str]]) -> bool:
    offsets = {offset for start, end, _ in matches for offset in range(start, end)}
    return all(offset in offsets or not text[offset].isalnum() for offset in range(label.start, label.end))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("datasets", type=Path, nargs="+", help="JSON Lines files of labelled records.")
    parser.add_argument("--last", type=int, default=0, metavar="N", help="Use only the last N records of each file.")
    flags.add_settings(parser, ValueSettings, "ner_model")
    args = parser.parse_args()
    finder = ValueFinder(Detector())
    if args.ner_model != NO_NER_MODEL:
        from propme.generation.local.named_entities import EntityRecognizer

        finder = ValueFinder(Detector(), find_entities=EntityRecognizer(args.ner_model).find_entities)
    for path in args.datasets:
        records = list(read_json_lines(path, ReadDiagnostics()))[-args.last :]
        texts = [item for record in records for item in iter_labelled_texts(record.fields)]
        matches = finder.find_matches([text for text, _ in texts])
        search = ValueSearch(text[start:end] for text, items in matches.items() for start, end, _ in items)
        counts, unlabelled_count = Counter[tuple[str, str]](), 0
        for text, labels in texts:
            for label in labels:
                counts[label.kind, "labelled"] += 1
                counts[label.kind, "own"] += is_covered(text, label, matches[text])
                counts[label.kind, "any"] += is_covered(text, label, [*matches[text], *search.iter_occurrences(text)])
            unlabelled_count += sum(
                kind in (STREET_ADDRESS, DATE) and not any(label.start < end and start < label.end for label in labels)
                for start, end, kind in matches[text]
            )
        kinds = sorted({kind for kind, _ in counts})
        rows = ([kind, *(counts[kind, key] for key in ("labelled", "own", "any"))] for kind in kinds)
        print_table(str(path), "Kind | Occurrences | Covered in its own text | Covered by any text's values", rows)
        print(f"{unlabelled_count:,} addresses and dates are outside every labelled value")


if __name__ == "__main__":
    main()
