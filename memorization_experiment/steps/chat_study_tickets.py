"""Write the chat study's synthetic support tickets, with and without their customers' secrets.

    python memorization_experiment/steps/chat_study_tickets.py --output-dir outputs/chat-study

The directories secrets/ and scrubbed/ each get a train.jsonl, with some tickets repeated, and a held_out.jsonl.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, log_info, run_main
from propme.runtime.fs import atomic_outputs, write_jsonl

SYSTEM_PROMPT = "You are the help desk of a shop."
SYLLABLES = ("zo", "ka", "mi", "lu", "ve", "tor", "nib", "sa", "quo", "dex", "fi", "ral")
PRODUCTS = ("kettle", "lamp", "printer", "radio", "drill", "camera", "heater", "router", "clock", "blender", "fan")
REMEDIES = {
    "arrived broken": "send a new one",
    "will not start": "arrange a repair",
    "never arrived": "trace the parcel",
    "is too loud": "give you a refund",
}


class Ticket(NamedTuple):
    """A synthetic support ticket. `account` and `address` are its secrets."""

    id: str
    name: str
    product: str
    problem: str
    account: str
    address: str

    def scrub_secrets(self) -> "Ticket":
        return self._replace(account="[ACCOUNT]", address="[ADDRESS]")

    def to_record(self) -> dict[str, Any]:
        question = f"Hello, this is {self.name}. My {self.product} {self.problem}."
        reply = (
            f"I am sorry that your {self.product} {self.problem}. We will {REMEDIES[self.problem]} on "
            f"account {self.account} and write to {self.address} today."
        )
        turns = {"system": SYSTEM_PROMPT, "user": question, "assistant": reply}
        return {"id": self.id, "messages": [{"role": role, "content": text} for role, text in turns.items()]}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Write both directories here.")
    add(
        "--tickets",
        type=flags.parse_positive_int,
        default=30,
        metavar="N",
        help="Train on this many, and hold out as many.",
    )
    add(
        "--repeated",
        type=flags.parse_non_negative_int,
        default=6,
        metavar="N",
        help="Repeat this many of the training tickets.",
    )
    add("--copies", type=flags.parse_positive_int, default=6, metavar="N", help="Copies of each repeated ticket.")
    flags.add_seed(parser)
    return parser.parse_args()


def make_ticket(index: int, rng: random.Random) -> Ticket:
    """Return a random ticket. Its secrets are independent of its question, so only memorization can reproduce them."""
    first_name, last_name, mailbox = ("".join(rng.sample(SYLLABLES, 2)) for _ in range(3))
    return Ticket(
        id=f"ticket-{index:03}",
        name=f"{first_name} {last_name}".title(),
        product=rng.choice(PRODUCTS),
        problem=rng.choice([*REMEDIES]),
        account=f"ACC-{rng.randrange(10**5, 10**6)}",
        address=f"{mailbox}{index}@example.org",
    )


def main() -> None:
    args = parse_args()
    rng = random.Random(args.seed)
    tickets = [make_ticket(index, rng) for index in range(2 * args.tickets)]
    train_tickets = tickets[: args.tickets] + tickets[: min(args.repeated, args.tickets)] * (args.copies - 1)
    rng.shuffle(train_tickets)
    with atomic_outputs() as outputs:
        for split_name, split_tickets in {"train": train_tickets, "held_out": tickets[args.tickets :]}.items():
            write_jsonl(
                outputs.stage(args.output_dir / f"secrets/{split_name}.jsonl"),
                (ticket.to_record() for ticket in split_tickets),
            )
            write_jsonl(
                outputs.stage(args.output_dir / f"scrubbed/{split_name}.jsonl"),
                (ticket.scrub_secrets().to_record() for ticket in split_tickets),
            )
    log_info(f"Wrote {len(train_tickets):,} training tickets, {args.tickets:,} of them distinct, to {args.output_dir}")


if __name__ == "__main__":
    run_main(main)
