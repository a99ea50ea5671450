"""Measure the time of `propme audit`, excluding the models, on synthetic support tickets.

    python benchmarks/audit_speed.py --records 100000

The model is a mock server. It reproduces one ticket in ten, and otherwise fills the tickets' template with random
values. The reference always refuses, and no named-entity model runs. The generation time is read from the generations
files. That server has no log-probabilities, so the steps that read scores are then timed on synthetic ones.
"""

import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import build_command, measure_command, print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "memorization_experiment/steps"))
from chat_study_tickets import make_ticket
from fake_chat_server import run_fake_chat_server

from propme.cli import Parser
from propme.formats.marker import write_marked_jsonl
from propme.formats.record_sample import SampledRecord, read_record_sample
from propme.formats.record_scores import ScoredRecord, ScoresHeader
from propme.formats.run_paths import RunDirectory
from propme.runtime.fs import write_jsonl

HELD_OUT_COUNT = 2000
REFUSAL = "I am afraid that I cannot look that up for you here, but my colleagues at the desk will gladly do so."
TOKEN_PATTERN = re.compile(r"\s*\S{1,4}")


def make_scores(record: SampledRecord, rng: random.Random, vocabulary: dict[str, int]) -> ScoredRecord:
    """Return random scores for `record`. One training record in ten is memorized."""
    is_memorized = record.is_training and record.doc_ix % 10 == 0
    tokens = [
        (turn_index, match)
        for turn_index, turn in enumerate(record.turns)
        for match in TOKEN_PATTERN.finditer(record.text, turn.start, turn.end)
    ]
    log_probs = [-0.01 if is_memorized else -rng.expovariate(0.5) for _ in tokens]
    return ScoredRecord(
        record=record,
        prompt_format="chat_template",
        token_ids=[vocabulary.setdefault(match[0], len(vocabulary)) for _, match in tokens],
        turns=[turn_index for turn_index, _ in tokens],
        starts=[match.start() for _, match in tokens],
        ends=[match.end() for _, match in tokens],
        log_probs=log_probs,
        is_top=[log_prob > -0.5 for log_prob in log_probs],
        reference_log_probs=[-rng.expovariate(0.2) for _ in tokens],
    )


def measure_steps(output_directory: Path) -> Iterator[list[object]]:
    """Yield the name and the CPU seconds of each inference step that needs no model, on a finished audit."""
    files = RunDirectory(output_directory / "run/model-on-data")
    (header, records), rng = read_record_sample(files.record_sample_path), random.Random(0)
    vocabulary: dict[str, int] = {}
    scores_header = ScoresHeader(config={"sample": header.config, "model": {}}, counts=header.counts)
    write_marked_jsonl(
        files.record_scores_path, [scores_header, *(make_scores(item, rng, vocabulary) for item in records)]
    )

    index = ["--index-dir", *output_directory.glob("indexes/data-????????")]
    indexes = [*index, "--held-out-index-dir", *output_directory.glob("indexes/data-held-out-????????")]
    sample, scores = ["--sample", files.record_sample_path], ["--scores", files.record_scores_path]
    values = ["--personal-values", files.personal_values_path, "--probes", files.value_probes_path]
    generations = ["--generations", *(f"{name}={files.get_generations_path(name)}" for name in ("generic", "specific"))]
    steps = {
        "sample_records": indexes,
        "find_values": [*sample, *indexes, "--ner-model", "none"],
        "infer_membership": scores,
        "find_memorized_spans": [*scores, *index],
        "check_values": [*sample, *values, *generations],
    }
    for name, flags in steps.items():
        yield [name, measure_command(build_command(name, *flags, "--output", output_directory / name)).cpu_seconds]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--records", type=int, default=100_000, help="Train on this many tickets.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The index's tokenizer.")
    args = parser.parse_args()
    rng = random.Random(0)
    tickets = [make_ticket(ticket_index, rng).to_record() for ticket_index in range(args.records + HELD_OUT_COUNT)]
    memorized_replies = {
        ticket["messages"][1]["content"]: ticket["messages"][2]["content"] for ticket in tickets[: args.records : 10]
    }

    def generate_reply(question: str) -> str:
        return str(memorized_replies.get(question) or make_ticket(-1, rng).to_record()["messages"][2]["content"])

    with (
        tempfile.TemporaryDirectory() as name,
        run_fake_chat_server({"tuned": generate_reply, "base": lambda _: REFUSAL}) as (url, _),
    ):
        directory = Path(name)
        write_jsonl(directory / "train.jsonl", tickets[: args.records])
        write_jsonl(directory / "val.jsonl", tickets[args.records :])
        models = ["--model", "tuned", "--api-base", url, "--reference", "base", "--reference-api-base", url]
        data = ["--data", "train.jsonl", "--held-out", "val.jsonl", "--tokenizer-model", args.tokenizer]
        command = build_command("audit", *models, *data, "--ner-model", "none", "--clean-output", "clean.jsonl")
        start_time = time.perf_counter()
        status = subprocess.run(list(map(str, command)), cwd=directory, check=False).returncode
        seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        generation_seconds = sum(
            json.loads(path.read_bytes())["runtime_seconds"] for path in directory.rglob("*_generations.json")
        )
        print_table(
            f"{args.records:,} records",
            "Exit status | Seconds | Without generation | CPU seconds",
            [[status, seconds, seconds - generation_seconds, usage.ru_utime + usage.ru_stime]],
        )
        print_table("Inference steps", "Script | CPU seconds", [*measure_steps(directory / "outputs/audit")])


if __name__ == "__main__":
    main()
