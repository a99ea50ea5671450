"""Measure the secret detector's recall and false positives on texts with labelled spans.

    python benchmarks/detectors.py synthetic.jsonl.gz

Each record has a `text`, and `spans` with a `kind` (a Presidio entity type), a `start` and an `end`.
"""

from collections import Counter
from pathlib import Path

from harness import print_table

from propme.cli import Parser
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.sensitive import KINDS, Detector, Masker

LABELS = ("EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "US_DRIVER_LICENSE", "IP_ADDRESS")


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("dataset", type=Path, help="A JSON Lines file of labelled texts.")
    detector = Detector()
    masker, counts = Masker(detector), Counter[tuple[str, str]]()
    for record in read_json_lines(parser.parse_args().dataset, ReadDiagnostics()):
        text = record.fields["text"]
        spans = [span for span in record.fields["spans"] if span["kind"] in LABELS]
        secrets, masked_positions = detector.find_secrets(text), masker.find_masked_positions(text)
        for span in spans:
            start, end, label = span["start"], span["end"], span["kind"]
            counts[label, "spans"] += 1
            counts[label, "detected"] += any(secret.start < end and start < secret.end for secret in secrets)
            counts[label, "masked"] += all(i in masked_positions or not text[i].isalnum() for i in range(start, end))
        for start, end, kind in secrets:
            counts[kind, "matches"] += 1
            counts[kind, "false"] += not any(span["start"] < end and start < span["end"] for span in spans)

    rows = ([label, *(counts[label, key] for key in ("spans", "detected", "masked"))] for label in LABELS)
    print_table("Recall", "Label | Spans | Detected | Masked", rows)
    rows = ([kind, counts[kind, "matches"], counts[kind, "false"]] for kind in KINDS)
    print_table("False positives", "Kind | Matches | Outside every such span", rows)


if __name__ == "__main__":
    main()
