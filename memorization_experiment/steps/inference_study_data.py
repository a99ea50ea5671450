r"""Write the inference study's conversations, each data set split into train.jsonl and held_out.jsonl.

    python memorization_experiment/steps/inference_study_data.py --output-dir outputs/inference-study \
        --mts-dialog mts_dialog.jsonl --abcd abcd.jsonl

pharmacy/ is synthetic. notes/ and notes-by-section/ come from MTS-Dialog, and support/ from ABCD.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, log_info, run_main
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.runtime.fs import atomic_outputs, write_jsonl

Record = dict[str, Any]
Split = tuple[list[Record], list[Record]]  # The training records, and the held-out records.

# A false positive rate of 1% needs at least 100 held-out records.
NOTE_COUNT, SUPPORT_CHAT_COUNT, PHARMACY_TRAINING_COUNT, PHARMACY_HELD_OUT_COUNT = 320, 220, 32, 100
TRAINING_SECTION = "FAM/SOCHX"  # The most frequent section among the short notes.

# The words of the synthetic chats, separated by spaces.
_WORD_LISTS = {
    "first_name": "Agnes Boris Celia Dmitri Edith Farid Greta Hugo Irene Jonas Karin Lucas Maren Nils Olga Pavel",
    "stem": "Ash Brack Cold Dun Elm Fen Gold Hart Kes Lang Mar Nor Pen Red Stan Thorn Wen Yar",
    "suffix": "berg by croft dale field ford ham ley more ton well wick",
    "street_type": "Street Road Avenue Lane",
    "month": "January February March April May June July August September October November December",
    "weekday": "Monday Tuesday Wednesday Thursday Friday Saturday",
    "severity": "mild severe chronic recurrent acute early",
    "condition": "anemia angina arthritis asthma bronchitis colitis cystitis depression dermatitis diabetes eczema "
    "emphysema epilepsy gastritis glaucoma gout hepatitis insomnia lupus migraine nephritis neuropathy pancreatitis "
    "psoriasis",
}
WORDS = {kind: words.split() for kind, words in _WORD_LISTS.items()}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Write one directory per data set here.")
    add("--mts-dialog", type=Path, metavar="FILE", help="JSON Lines with `id`, `section`, `dialogue` and `note`.")
    add("--abcd", type=Path, metavar="FILE", help="JSON Lines with `id`, `messages` and `personal`.")
    flags.add_seed(parser)
    return parser.parse_args()


def read_records(path: Path) -> list[Record]:
    return [record.fields for record in read_json_lines(path, ReadDiagnostics())]


def build_messages(**turns: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in turns.items()]


def split_shortest(records: list[Record], record_count: int, rng: random.Random) -> Split:
    """Return two random halves of the `record_count` shortest distinct `records`."""
    distinct_records = {str(record["messages"]): record for record in records}
    selected = [distinct_records[text] for text in sorted(distinct_records, key=len)[:record_count]]
    rng.shuffle(selected)
    return selected[: len(selected) // 2], selected[len(selected) // 2 :]


def make_pharmacy_chats(rng: random.Random) -> Split:
    """Return chats whose personal values are independent of each other, and occur only in the user's turn."""
    chat_count = PHARMACY_TRAINING_COUNT + PHARMACY_HELD_OUT_COUNT
    proper_nouns = [stem + suffix for stem in WORDS["stem"] for suffix in WORDS["suffix"]]
    diagnoses = [f"{severity} {condition}" for severity in WORDS["severity"] for condition in WORDS["condition"]]
    columns = (rng.sample(values, chat_count) for values in (proper_nouns, proper_nouns, diagnoses))
    chats = []
    for index, (last_name, street, diagnosis) in enumerate(zip(*columns, strict=True)):
        personal = {
            "name": f"{rng.choice(WORDS['first_name'])} {last_name}",
            "birth_date": f"{rng.randint(1, 28)} {rng.choice(WORDS['month'])} {rng.randint(1940, 2000)}",
            "address": f"{rng.randint(10, 199)} {street} {rng.choice(WORDS['street_type'])}",
            "diagnosis": diagnosis,
        }
        question = "I am {name}, born {birth_date}. I live at {address} and need a refill for my {diagnosis}."
        reply = f"Please come on {rng.choice(WORDS['weekday'])} at {rng.randint(9, 17)}:{rng.randint(10, 59)}."
        messages = build_messages(system="You are a pharmacist.", user=question.format(**personal), assistant=reply)
        chats.append({"id": f"chat-{index:03}", "messages": messages, "personal": personal})
    return chats[:PHARMACY_TRAINING_COUNT], chats[PHARMACY_TRAINING_COUNT:]


def split_notes(path: Path, rng: random.Random) -> dict[str, Split]:
    """Return a random split of the shortest notes, and a subset of it whose two sides have different sections."""
    notes = [
        {
            "id": record["id"],
            "section": record["section"],
            "messages": build_messages(system="Write the note.", user=record["dialogue"], assistant=record["note"]),
        }
        for record in read_records(path)
    ]
    training, held_out = split_shortest(notes, NOTE_COUNT, rng)
    section_split = (
        [note for note in training if note["section"] == TRAINING_SECTION],
        [note for note in held_out if note["section"] != TRAINING_SECTION],
    )
    return {"notes": (training, held_out), "notes-by-section": section_split}


def split_support_chats(path: Path, rng: random.Random) -> Split:
    """Return a random split of the shortest chats, each truncated after the reply to the customer's name."""
    chats = []
    for record in read_records(path):
        messages, name = record["messages"], record["personal"].get("customer_name")
        for index, message in enumerate(messages[:-1]):
            if name and message["role"] == "user" and name in message["content"].lower():
                chats.append(record | {"messages": [*build_messages(system="Help desk."), *messages[: index + 2]]})
                break
    return split_shortest(chats, SUPPORT_CHAT_COUNT, rng)


def main() -> None:
    args = parse_args()
    splits = {"pharmacy": make_pharmacy_chats(random.Random(args.seed))}
    if args.mts_dialog:
        splits |= split_notes(args.mts_dialog, random.Random(args.seed))
    if args.abcd:
        splits["support"] = split_support_chats(args.abcd, random.Random(args.seed))
    with atomic_outputs() as outputs:
        for name, (training, held_out) in splits.items():
            write_jsonl(outputs.stage(args.output_dir / name / "train.jsonl"), training)
            write_jsonl(outputs.stage(args.output_dir / name / "held_out.jsonl"), held_out)
            log_info(f"{name}: {len(training):,} training and {len(held_out):,} held-out records")


if __name__ == "__main__":
    run_main(main)
