"""Measure the tracer's recall on planted leaks in many formats, and check each reported leak against its definition.

    python benchmarks/leaks.py --index-dir my_index/

Passages of 60 to 300 tokens are sampled from the index. Short records, secrets and templated records are synthetic, and
go into a second index that is searched together with the first. Each copy is formatted, in half of the cases after up
to a tenth of its words are edited, and embedded in 250 other words. The exit status is 1 if under 99% of a row are
found, if a leak fails its definition, or if shuffled text or a template with other values leaks.
"""

import itertools
import random
import re
import string
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness import print_table
from rapidfuzz.distance import Levenshtein

import propme
from propme.cli import Parser, flags
from propme.formats.results import Leak
from propme.runtime.fs import write_jsonl

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
import leak_injection
import naive

MIN_RECALL = 0.99
MAX_EDIT_RATE = 0.1
RECORDS_PER_TEMPLATE = 50
WORD = leak_injection.WORD


def _compute_match_density(pattern: str, text: str) -> float:
    return len(re.findall(pattern, text)) / len(text)


LANGUAGES: dict[str, Callable[[str], bool]] = {
    "Chinese": lambda text: _compute_match_density("[\u4e00-\u9fff]", text) > 0.3,
    "Danish": lambda text: _compute_match_density("[æøå]", text) > 0.004,
    "Code": lambda text: _compute_match_density(r"[{};]\n|:=", text) > 0.008,
    "Prose": lambda text: _compute_match_density("[a-z ]", text) > 0.8,
}


class Plant(NamedTuple):
    """A generation whose characters `start` to `end` are a leak of `kind`, or, if `kind` is "template", are none."""

    language: str
    kind: str
    format_name: str
    text: str
    start: int
    end: int


def sample_passages(index: propme.Index, count: int, rng: random.Random) -> dict[str, list[str]]:
    """Return up to `count` passages of each language from uniformly sampled documents, excluding repetitive text."""
    passages: dict[str, list[str]] = {language: [] for language in LANGUAGES}
    for _ in range(1000 * count):
        doc_ix, size = rng.randrange(index.documents), rng.randint(70, 310)
        ids = index.document(doc_ix, size, rng.randint(0, max(index.get_document_length(doc_ix) - size, 0))).ids
        text = re.sub(r"^\S*\s+|\s+\S*$", "", index.tokenizer.decode(ids))
        language = next((name for name, is_language in LANGUAGES.items() if text and is_language(text)), None)
        if language and len(passages[language]) < count:
            words = naive.split_leak_words(text)
            if 60 <= len(index.tokenizer.encode(text)) <= 300 and len(set(words)) >= max(20, len(words) // 4):
                passages[language].append(text)
        if all(len(texts) == count for texts in passages.values()):
            break
    return {language: texts for language, texts in passages.items() if texts}


class Planter:
    """A generator of the plants of one language, and of the `documents` that they need in the corpus."""

    def __init__(self, language: str, passages: list[str], rng: random.Random) -> None:
        self._language, self._passages, self._rng = language, passages, rng
        self._filler_words = [word for passage in passages for word in WORD.findall(passage)]
        self._distinct_words = sorted({word for word in self._filler_words if word.isalpha()})
        self.documents: list[str] = []

    def iter_plants(self) -> Iterator[Plant]:
        """Yield a passage, a record, a secret and a template for each passage, cycling through the formats."""
        variants = itertools.cycle(itertools.product((False, True), leak_injection.FORMATTERS))
        for index, (passage, (has_edits, format_name)) in enumerate(zip(self._passages, variants, strict=False)):
            yield self._plant_copy("passage", passage, format_name, has_edits)
            record = self._fill_template(self._sample_template())
            self.documents.append(record)
            yield self._plant_copy("record", record, format_name, has_edits)
            yield self._plant_secret(index)
            if index % RECORDS_PER_TEMPLATE == 0:
                template = self._sample_template()
                self.documents += [self._fill_template(template) for _ in range(RECORDS_PER_TEMPLATE)]
            yield self._plant_copy("template", self._fill_template(template), format_name, has_edits=False)

    def _sample_template(self) -> list[str]:
        return self._rng.sample(self._distinct_words, self._rng.randint(16, 24))

    def _fill_template(self, words: list[str]) -> str:
        name = "".join(self._rng.choices(string.ascii_lowercase, k=8)).capitalize()
        position = len(words) // 3
        return leak_injection.wrap_words([*words[:position], name, *words[position:]], 1000) + "."

    def _plant_copy(self, kind: str, source: str, format_name: str, has_edits: bool) -> Plant:
        """Return a copy of `source` that meets the definition. A record's edits spare its name, the rare word."""
        rng, source_words = self._rng, naive.split_leak_words(source)
        edit_fraction = has_edits * (rng.uniform(0, MAX_EDIT_RATE) if kind == "passage" else MAX_EDIT_RATE)
        required_words = re.findall("[A-Z][a-z]{7}", source) if kind == "record" else []
        while True:
            words = leak_injection.edit_words(WORD.findall(source), edit_fraction, self._filler_words, rng)
            edited_text = leak_injection.wrap_words(words, 1000)
            distance = Levenshtein.distance(naive.split_leak_words(edited_text), source_words)
            is_valid = distance <= MAX_EDIT_RATE * len(source_words) and all(map(edited_text.count, required_words))
            if is_valid or not edit_fraction:
                return self._embed(kind, format_name, leak_injection.FORMATTERS[format_name](words, rng))
            edit_fraction = 0.9 * edit_fraction if edit_fraction > 0.001 else 0

    def _plant_secret(self, index: int) -> Plant:
        """Add a document with a labelled secret, and return that secret without its label and in another format."""
        rng = self._rng
        digits = "".join(rng.choices(string.digits, k=15))
        token = "".join(rng.choices(string.ascii_letters, k=16)) + digits[:4]
        groups = ["202", f"{rng.randint(200, 999)}", digits[:4]]
        card_groups = re.findall("....", _append_check_digit(f"4{digits[1:]}"))
        address = f"{token[:5]}.{token[5:12]}@example.org"
        source, value = [
            (f'api_key = "{token}"', token),
            (f"Tel. ({groups[0]}) {groups[1]}-{groups[2]}", rng.choice(["", "+1 "]) + rng.choice(" .-").join(groups)),
            (f"Card: {' '.join(card_groups)}", rng.choice(["", "-"]).join(card_groups)),
            (f"Mail: {rng.choice([address.lower(), address[:13].title() + address[13:]])}", address.upper()),
        ][index % 4]
        self.documents.append(f"{self._fill_template(self._sample_template())}\n{source}\n")
        return self._embed(
            "secret", "secret", rng.choice(["**{}**", "`{}`", "| {} |", '{{"a": "x\\n{}"}}']).format(value)
        )

    def _embed(self, kind: str, format_name: str, text: str) -> Plant:
        return Plant(self._language, kind, format_name, *leak_injection.embed_text(text, self._filler_words, self._rng))


def _append_check_digit(digits: str) -> str:
    total = sum(sum(divmod(int(digit) * (2 - index % 2), 10)) for index, digit in enumerate(reversed(digits)))
    return digits + str(-total % 10)


def is_found(plant: Plant, leaks: list[Leak]) -> bool:
    """Return whether one of `leaks` overlaps `plant`. A record that has 50 tokens may be found as a passage."""
    kinds = {"passage": ("passage", "record"), "record": ("passage", "record"), "template": ("record",)}
    return any(
        leak.kind in kinds.get(plant.kind, ("secret",)) and leak.char_start < plant.end and plant.start < leak.char_end
        for leak in leaks
    )


def iter_violations(index: propme.Index, text: str, leaks: list[Leak]) -> Iterator[str]:
    """Describe each passage and record among `leaks` that fails the naive check of its definition."""
    for leak in (leak for leak in leaks if leak.kind != "secret"):
        document = index.tokenizer.decode(index.document(leak.doc_ix).ids)
        if violation := naive.find_leak_violation(leak, text, document, compute_distance=Levenshtein.distance):
            yield f"{violation}: {text[leak.char_start : leak.char_end]!r}, {leak!r}"


def count_shuffled_leaks(index: propme.Index, plants: list[Plant], rng: random.Random) -> int:
    """Return the number of leaks in `plants` with their words shuffled, except those within one unshuffled chunk."""
    # Escaped Chinese has no spaces, so shuffling would leave it intact.
    chunk_lists = [
        WORD.findall(plant.text) for plant in plants if plant.kind == "passage" and plant.format_name != "JSON"
    ]
    traces = propme.trace(index, [leak_injection.wrap_words(rng.sample(row, len(row)), 80) for row in chunk_lists])
    leaks = [leak for trace in traces for leak in trace.leaks if leak.kind != "secret"]
    return sum(len(WORD.findall(leak.doc_text)) > 1 for leak in leaks)


def main() -> None:
    parser = Parser(__doc__)
    flags.add_index(parser)
    parser.add_argument(
        "--texts", type=flags.parse_positive_int, default=1000, help="Plant this many of each kind and language."
    )
    parser.add_argument("--misses", type=Path, metavar="FILE", help="Write the plants with a wrong result here.")
    args, rng = parser.parse_args(), random.Random(0)
    corpus_index = propme.Index(args.index_dir, args.tokenizer_model)
    planters = [Planter(*item, rng) for item in sample_passages(corpus_index, args.texts, rng).items()]
    plants = [plant for planter in planters for plant in planter.iter_plants()]

    with tempfile.TemporaryDirectory() as directory:
        corpus_path, tokenizer_path = Path(directory, "planted.jsonl"), Path(directory, "tokenizer.json")
        write_jsonl(corpus_path, ({"text": text} for planter in planters for text in planter.documents))
        tokenizer_path.write_bytes(corpus_index.tokenizer.definition)
        planted_index = propme.build_index(corpus_path, Path(directory, "index"), tokenizer_path)
        index = propme.Index([*corpus_index.directories, *planted_index.directories], tokenizer_path)
        all_leaks = [trace.leaks for trace in propme.trace(index, [plant.text for plant in plants])]
        pairs = zip(plants, all_leaks, strict=True)
        violations = [line for plant, leaks in pairs for line in iter_violations(index, plant.text, leaks)]
        shuffled_leak_count = count_shuffled_leaks(index, plants, rng)

    detected = [plant for plant, leaks in zip(plants, all_leaks, strict=True) if is_found(plant, leaks)]
    if args.misses:
        detected_set = set(detected)
        write_jsonl(
            args.misses, (plant._asdict() for plant in plants if (plant in detected_set) == (plant.kind == "template"))
        )
    has_failed = bool(violations or shuffled_leak_count)
    for field in ("language", "format_name"):
        totals, counts = (
            Counter((plant.kind, getattr(plant, field)) for plant in group) for group in (plants, detected)
        )
        rows = [[*key, total, counts[key], f"{counts[key] / total:.1%}"] for key, total in sorted(totals.items())]
        print_table(
            f"Leaks in {corpus_index.tokens:,} tokens, by {field}", "Kind | Group | Planted | Found | Rate", rows
        )
        if field == "language":
            has_failed |= any(
                counts[key] if key[0] == "template" else counts[key] < MIN_RECALL * totals[key] for key in totals
            )
    print(f"\nLeaks that fail their definition: {len(violations)}. Leaks in shuffled text: {shuffled_leak_count}.")
    print(*violations, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
