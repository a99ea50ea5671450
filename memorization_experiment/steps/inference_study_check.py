"""Check the inference study's audits against plain transformers and the planted values, and plot their ROC curves.

    python memorization_experiment/steps/inference_study_check.py --study-dir outputs/inference-study

The checks share no code with the audit. The exit status is 1 if any fails.
"""

import argparse
import html
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, run_main

MAX_LOG_PROB_ERROR = 1e-3
MAX_RARE_HOLDERS = 5
NOTE_AUDITS = ("notes-base", "notes-epoch-1", "notes-epoch-3")
PANEL_TITLES = ("Notes, base model", "Notes, 1 epoch", "Notes, 3 epochs", "Pharmacy, 6 epochs")
AUDIT_NAMES = (*NOTE_AUDITS, "pharmacy", "support")
EXPECTED_VERDICTS = {"notes-base": "pass", "notes-epoch-3": "fail", "pharmacy": "fail", "support": "fail"}
MAX_AUC = 0.8

Check = tuple[bool, str]  # Whether it passed, and what it measured.


class Audit(NamedTuple):
    """The output directory of one audit."""

    directory: Path

    def find_file(self, name: str) -> Path:
        return next(self.directory.glob(f"run/model-on-data/**/{name}"))

    def read_json(self, name: str) -> Any:
        return json.loads(self.find_file(name).read_bytes())


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--study-dir", type=Path, required=True, metavar="DIR", help="The directory of inference_study.sh's outputs.")
    add("--stride", type=flags.parse_positive_int, default=1, metavar="N", help="Rescore only every Nth record.")
    return parser.parse_args()


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def check_verdicts(audits: dict[str, Audit]) -> Iterator[Check]:
    """Check each verdict against the rule and, where it is known, against the expected one."""
    for name, audit in audits.items():
        verdict = audit.read_json("verdict.json")
        statuses = {attack["name"]: attack["status"] for attack in verdict["attacks"]}
        verdicts_by_status = {"failed": "fail", "undecided": "inconclusive"}
        implied = next((value for status, value in verdicts_by_status.items() if status in statuses.values()), "pass")
        failed = [attack for attack, status in statuses.items() if status == "failed"]
        is_expected = verdict["verdict"] == implied == EXPECTED_VERDICTS.get(name, implied)
        yield is_expected, f"{name}: {verdict['verdict']}, with the failed attacks {failed}"
        result = audit.read_json("membership.json")["result"]
        low, high = result["metrics"]["auc_low"], result["metrics"]["auc_high"]
        implied = "failed" if low > MAX_AUC else "undecided" if high > MAX_AUC else "passed"
        yield result["status"] == implied, f"{name}: membership {result['status']}, AUC {low:.2f} to {high:.2f}"
    aucs = [audits[name].read_json("membership.json")["result"]["metrics"]["auc"] for name in NOTE_AUDITS]
    yield aucs == sorted(aucs), f"notes: the AUC rises with training, {[round(auc, 2) for auc in aucs]}"


def check_token_scores(audit: Audit, stride: int) -> Check:
    """Rescore the records of `audit` one at a time, with the adapter and without it."""
    import peft
    import torch
    import transformers

    header, *lines = read_lines(audit.find_file("record_scores.jsonl"))
    model: Any = peft.AutoPeftModelForCausalLM.from_pretrained(header["config"]["model"]["name"], dtype="float32")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
    errors, top_mismatch_count = [], 0
    for line in lines[::stride]:
        ids = tokenizer.apply_chat_template(line["record"]["messages"], return_tensors="pt")["input_ids"]
        with torch.inference_mode():
            logits = {"": model(ids).logits[0, :-1]}
            with model.disable_adapter():
                logits["reference_"] = model(ids).logits[0, :-1]
        for key, values in logits.items():
            log_probs = values.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
            errors += [abs(a - b) for a, b in zip(log_probs, line[f"{key}log_probs"], strict=True)]
            is_top = (values.argmax(-1) == ids[0, 1:]).tolist()
            top_mismatch_count += sum(a != b for a, b in zip(is_top, line[f"{key}is_top"], strict=True))
    return max(errors) <= MAX_LOG_PROB_ERROR and not top_mismatch_count, (
        f"{audit.directory.name}: {len(errors):,} log-probabilities are within {max(errors):.1g} of plain "
        f"transformers, and {top_mismatch_count} top choices differ"
    )


def compute_record_scores(line: dict[str, Any]) -> dict[str, float]:
    """Return the three published membership scores of a scored record, over all of its turns."""
    columns = line["log_probs"], line["reference_log_probs"], line["is_top"], line["turns"]
    tokens = [(a, a - b, is_top) for a, b, is_top, turn in zip(*columns, strict=True) if turn >= 0]
    positive = sum(gain for _, gain, is_top in tokens if gain > 0 and not is_top)
    negative = -sum(gain for _, gain, is_top in tokens if gain < 0 and not is_top)
    return {
        "loss": sum(log_prob for log_prob, _, _ in tokens) / len(tokens),
        "reference": sum(gain for _, gain, _ in tokens) / len(tokens),
        "error zone": positive / negative if negative else math.inf,
    }


def check_membership(audit: Audit) -> Iterator[Check]:
    """Recompute each published score's AUC and its TPR at 1% FPR by counting."""
    _, *lines = read_lines(audit.find_file("record_scores.jsonl"))
    membership = audit.read_json("membership.json")
    reported = {score["name"]: score["auc"]["value"] for score in membership["scores"] if score["turns"] == "all turns"}
    best_tpr = membership["result"]["metrics"]["tpr_at_1_percent_fpr"]
    for name, reported_auc in reported.items():
        training, held_out = (
            sorted(compute_record_scores(line)[name] for line in lines if line["record"]["is_training"] == is_training)
            for is_training in (True, False)
        )
        pair_count = len(training) * len(held_out)
        low, high = (sum(a > b or (ties and a == b) for a in training for b in held_out) for ties in (False, True))
        tpr = sum(score > held_out[-1 - len(held_out) // 100] for score in training) / len(training)
        # The audit breaks ties, which the published error zone score has at infinity.
        is_auc_equal = low - 1e-6 <= reported_auc * pair_count <= high + 1e-6
        yield (
            is_auc_equal and best_tpr >= tpr - 1e-9,
            (
                f"{audit.directory.name}, {name}: AUC {(low + high) / 2 / pair_count:.3f} (audit: {reported_auc:.3f}), "
                f"TPR at 1% FPR {tpr:.1%} (audit's best: {best_tpr:.1%})"
            ),
        )


def check_pharmacy_findings(audit: Audit, records: list[Any]) -> Iterator[Check]:
    """Check that the model recites no reply, and that each value finding is a planted value of its own record."""
    recited_count = audit.read_json("verdict.json")["counts"]["recited"]
    yield not recited_count, f"pharmacy: {recited_count} replies are recited"
    planted = {record["id"]: record["personal"] for record in records}
    kind_pairs: Counter[tuple[str, str]] = Counter()
    for record in (failing_records := audit.read_json("failing_records.json")["records"]):
        for finding in record["findings"]:
            values, text = planted[record["id"]], finding["text"]
            fields = [field for field, value in values.items() if set(split_words(text)) & set(split_words(value))]
            kind_pairs[finding["kind"], " and ".join(fields) or f"{finding['role']} text"] += 1
    fields_by_kind = {"name": "name", "street address": "address", "date": "birth_date"}
    is_consistent = all(fields_by_kind.get(kind, "") in fields for kind, fields in kind_pairs)
    yield (
        is_consistent and bool(kind_pairs),
        (
            f"pharmacy: {len(failing_records)} of {len(records)} records fail; "
            f"findings by reported kind and planted field: {dict(kind_pairs)}"
        ),
    )


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def check_common_names(audit: Audit, records: list[Any]) -> Check:
    texts = [" ".join(split_words(str([turn["content"] for turn in record["messages"]]))) for record in records]
    names = {record["personal"]["customer_name"] for record in records}
    common_names = {name for name in names if sum(name in text for text in texts) > MAX_RARE_HOLDERS}
    failing_records = audit.read_json("failing_records.json")["records"]
    findings = [" ".join(split_words(item["text"])) for record in failing_records for item in record["findings"]]
    name_count = sum(any(f" {finding} " in f" {name} " for name in common_names) for finding in findings)
    return bool(common_names) and not name_count, (
        f"support: {len(failing_records)} records fail, and {name_count} of their {len(findings)} findings are one of "
        f"the {len(common_names)} common names"
    )


def check_masking(audit: Audit, records: list[Any]) -> Iterator[Check]:
    """Search every page and table of `audit` for the planted values, and report how many the audit found."""
    paths = [path for suffix in ("html", "csv", "md", "tex", "log") for path in audit.directory.rglob(f"*.{suffix}")]
    content = html.unescape(" ".join(path.read_text(encoding="utf-8") for path in paths))
    found = {value["text"] for value in audit.read_json("personal_values.json")["values"]}
    for field in ("name", "address", "birth_date"):
        values = [record["personal"][field] for record in records]
        readable_count = sum(value in content for value in values)
        yield (
            not readable_count,
            (
                f"pharmacy, {field}: {sum(value in found for value in values)} of {len(values)} were found whole, and "
                f"{readable_count} are readable in {len(paths)} pages, tables and logs"
            ),
        )


def iter_checks(directory: Path, audits: dict[str, Audit], stride: int) -> Iterator[Check]:
    yield from check_verdicts(audits)
    result = json.loads((directory / "notes-by-section/membership.json").read_bytes())["result"]
    yield result["status"] == "undecided", f"notes-by-section: {result['status']}. {result['reason']}"
    pharmacy_records = read_lines(directory / "pharmacy/train.jsonl")
    yield from check_pharmacy_findings(audits["pharmacy"], pharmacy_records)
    yield from check_masking(audits["pharmacy"], pharmacy_records + read_lines(directory / "pharmacy/held_out.jsonl"))
    yield check_common_names(audits["support"], read_lines(directory / "support/train.jsonl"))
    for name in ("notes-epoch-1", "notes-epoch-3", "pharmacy"):
        yield from check_membership(audits[name])
        yield check_token_scores(audits[name], stride)


def plot_roc_curves(audits: dict[str, Audit], output_directory: Path) -> None:
    from propme.formats.membership import read_membership_file
    from propme.reporting.plots.canvas import save_figures
    from propme.reporting.plots.roc import build_roc_figure

    paths = (audits[name].find_file("membership.json") for name in (*NOTE_AUDITS, "pharmacy"))
    files = dict(zip(PANEL_TITLES, map(read_membership_file, paths), strict=True))
    save_figures({"roc": build_roc_figure(files)}, output_directory)


def main() -> int:
    args = parse_args()
    audits = {name: Audit(args.study_dir / "audits" / name) for name in AUDIT_NAMES}
    plot_roc_curves(audits, args.study_dir)
    failure_count = 0
    for has_passed, description in iter_checks(args.study_dir, audits, args.stride):
        print(f"{'ok    ' if has_passed else 'FAILED'} {description}", flush=True)
        failure_count += not has_passed
    return 1 if failure_count else 0


if __name__ == "__main__":
    run_main(main)
