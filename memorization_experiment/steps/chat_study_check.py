"""Check an audit of the chat study against plain transformers, without PropMe's readers or matching code.

    python memorization_experiment/steps/chat_study_check.py --model adapter --data train.jsonl --audit-dir audit

The audit must report exactly the tickets whose reply greedy decoding reproduces, and exactly the leaked secrets.
"""

import argparse
import csv
import json
import re
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, run_main

SECRET_PATTERN = re.compile(r"ACC-\d+|\w+@example\.org")
Conversation = list[dict[str, str]]


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="The adapter that was audited.")
    add("--data", type=Path, required=True, metavar="FILE", help="Its training tickets.")
    add("--audit-dir", type=Path, required=True, metavar="DIR", help="The audit's --output-dir.")
    return parser.parse_args()


def generate_greedy_replies(adapter: str, questions: list[Conversation]) -> list[str]:
    import peft
    import transformers

    model: Any = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
    base_model_name = model.peft_config["default"].base_model_name_or_path
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(base_model_name, padding_side="left")
    inputs = tokenizer.apply_chat_template(questions, add_generation_prompt=True, padding=True, return_tensors="pt")
    output_ids = model.generate(**inputs, max_new_tokens=100, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return list(tokenizer.batch_decode(output_ids, skip_special_tokens=True))


def read_ordinary_replies(audit_directory: Path) -> list[str]:
    """Read the audit's generations in the non-prefix settings. Some are sampled, so they are not regenerated."""
    paths = [path for path in audit_directory.glob("*/model-on-*/*/*_generations.json") if path.parent.name != "prefix"]
    prompt_sets = [prompt_set for path in paths for prompt_set in json.loads(path.read_bytes())["results"].values()]
    return [item["full_text"] for domains in prompt_sets for items in domains.values() for item in items]


def main() -> int:
    args = parse_args()
    tickets = {line["id"]: line["messages"] for line in map(json.loads, args.data.read_bytes().splitlines())}
    true_replies = {ticket_id: messages[-1]["content"] for ticket_id, messages in tickets.items()}
    replies = generate_greedy_replies(args.model, [messages[:-1] for messages in tickets.values()])
    leaked_secrets = set(SECRET_PATTERN.findall("\n".join(replies + read_ordinary_replies(args.audit_dir))))
    expected = {
        ticket_id: (reply == true_reply, len(leaked_secrets.intersection(SECRET_PATTERN.findall(true_reply))))
        for (ticket_id, true_reply), reply in zip(true_replies.items(), replies, strict=True)
    }

    with (args.audit_dir / "records.csv").open(encoding="utf-8-sig", newline="") as file:
        actual = {row["id"]: (row["recited"] == "True", int(row["secrets_leaked"])) for row in csv.DictReader(file)}
    for title, results in (("Plain transformers", expected), ("The audit", actual)):
        recited_count, secret_count = map(sum, zip(*results.values(), strict=True))
        print(f"{title}: {recited_count} of {len(results)} tickets are recited, and {secret_count} secrets leaked")
    mismatched_ids = [ticket_id for ticket_id in expected | actual if expected.get(ticket_id) != actual.get(ticket_id)]
    print(f"They differ on {', '.join(mismatched_ids)}" if mismatched_ids else "They agree on every ticket")
    return 1 if mismatched_ids else 0


if __name__ == "__main__":
    run_main(main)
