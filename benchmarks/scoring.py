"""Measure the throughput of record scoring against a plain forward pass, its memory, and the time to sample records.

    python benchmarks/scoring.py

The records are conversations of random words. Times exclude loading the model. Memory needs Linux.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
import wordfreq
from harness import print_table

import propme
from propme.attacks.scoring.encoding import encode_record
from propme.attacks.scoring.formatting import RecordFormatRequest
from propme.attacks.scoring.job import ModelOpener, ScoringJob
from propme.cli import Parser, flags, generation_flags, run_main
from propme.cli.loading import load_model
from propme.config.generation import PromptFormat
from propme.config.scoring import DEFAULT_BUDGET, ScoringSettings
from propme.formats.marker import write_marked_jsonl
from propme.formats.record_sample import read_sampled_records
from propme.formats.record_scores import read_scored_records
from propme.generation.local.model import LocalModel
from propme.generation.token_scoring import check_can_score
from propme.hub.model_sources import ModelSource
from propme.index import Index
from propme.index.memory_map import read_proc_status_bytes
from propme.prompts.record_sample import sample_records
from propme.runtime.fs import write_jsonl

WORDS = wordfreq.top_n_list("en", 5000)
PLAIN_BATCH_SIZE = 16


def build_chat_index(
    directory: Path, tokenizer: str, record_count: int, median_words: int, spread: float = 0.5
) -> Index:
    """Index `record_count` conversations, whose turns have log-normal lengths with the sigma `spread`."""
    rng = random.Random(directory.name)

    def make_turn(role: str) -> dict[str, str]:
        word_count = 1 + int(median_words * rng.lognormvariate(0, spread))
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=word_count))}

    records = ({"messages": [make_turn("user"), make_turn("assistant")]} for _ in range(record_count))
    write_jsonl(directory / "data.jsonl", records)
    return propme.build_index(directory / "data.jsonl", directory / "index", tokenizer, cpus=1)


def save_sample(index: Index) -> Path:
    header, records = sample_records(index, None, index.documents, seed=0)
    write_marked_jsonl(path := index.directories[0].with_name("sample.jsonl"), [header, *records])
    return path


def get_format(model: LocalModel) -> PromptFormat:
    return "chat_template" if model.is_chat_model else "document"


def score_sample(model: LocalModel, sample_path: Path) -> Path:
    """Do all that score_records.py does for one model that is loaded, and return the path of the scores."""
    job = ScoringJob(
        sample_path=sample_path,
        output_path=sample_path.with_name("scores.jsonl"),
        model=ModelOpener(ModelSource(model.tokenizer.name), lambda _: nullcontext(model)),
        reference=None,
        format_request=RecordFormatRequest(get_format(model), "none", {}, [], is_measured=True),
        settings=ScoringSettings(),
        batch_size=None,
        log=print,
    )
    job.write_scores()
    return job.output_path


def measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time of `function`."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def iter_throughput_rows(args: argparse.Namespace, directory: Path) -> Iterator[list[object]]:
    model = load_model(args, args.model, None)
    plain_model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=model.model.dtype).to(
        model.device
    )
    sample_path = save_sample(build_chat_index(directory / "throughput", args.model, args.records, median_words=25))
    records = read_sampled_records(sample_path)
    rows = sorted((encode_record(model.tokenizer, record, get_format(model))[0].ids for record in records), key=len)

    @torch.inference_mode()
    def run_plain_forward(rows: list[list[int]]) -> None:
        for start in range(0, len(rows), PLAIN_BATCH_SIZE):
            batch = [torch.tensor(row) for row in rows[start : start + PLAIN_BATCH_SIZE]]
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(model.device)
            plain_model(ids, use_cache=False).logits[0, 0, 0].item()  # `item` waits for an accelerator.

    run_plain_forward(rows[:1])  # Warms up both models.
    check_can_score(model)
    token_count = sum(map(len, rows))
    for name, function in {
        "Plain forward pass, sorted by length": lambda: run_plain_forward(rows),
        "Scoring, from file to file": lambda: score_sample(model, sample_path),
    }.items():
        seconds, cpu_seconds = measure_seconds(function)
        yield [name, f"{token_count:,}", f"{token_count / seconds:,.0f}", f"{token_count / cpu_seconds:,.0f}"]


def iter_memory_rows(args: argparse.Namespace, directory: Path) -> Iterator[list[object]]:
    """Score with the real vocabulary and one narrow layer, so that a large sample takes seconds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 15, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(directory / "narrow")
    tokenizer.save_pretrained(directory / "narrow")
    model = LocalModel(str(directory / "narrow"), device="cpu")
    for record_count, median_words in [(300, 10), (1500, 10), (1, 3500)]:
        index = build_chat_index(directory / f"memory-{record_count}", args.model, record_count, median_words, spread=0)
        sample_path = save_sample(index)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        scores_path = score_sample(model, sample_path)
        peak_bytes = read_proc_status_bytes("VmHWM")
        token_count = sum(len(scored.token_ids) for scored in read_scored_records(scores_path))
        yield [f"{record_count:,}", f"{token_count:,}", f"{peak_bytes / 1e6:,.0f}"]


def iter_sampling_rows(args: argparse.Namespace, directory: Path) -> Iterator[list[object]]:
    index = build_chat_index(directory / "training", args.model, args.training_records, median_words=25)
    held_out_index = build_chat_index(directory / "held_out", args.model, 5 * DEFAULT_BUDGET, median_words=25)
    _, cpu_seconds = measure_seconds(lambda: sample_records(index, held_out_index, DEFAULT_BUDGET, seed=0))
    yield [f"{index.documents:,}", f"{index.tokens:,}", cpu_seconds]


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", default="EleutherAI/pythia-70m", metavar="NAME", help="A Hub id or a path.")
    generation_flags.add_device(parser)
    add("--records", type=flags.parse_positive_int, default=40, metavar="N", help="Time the scoring of this many.")
    add(
        "--training-records", type=flags.parse_positive_int, default=100_000, metavar="N", help="Sample from this many."
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        print_table("Memory", "Records | Tokens | Peak MB", iter_memory_rows(args, directory))
        header = "Method | Tokens | Tokens a second | Tokens a CPU second"
        print_table(f"Throughput of {args.model}", header, iter_throughput_rows(args, directory))
        print_table("Sampling", "Training records | Tokens | CPU seconds", iter_sampling_rows(args, directory))


if __name__ == "__main__":
    run_main(main)
