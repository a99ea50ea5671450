"""Time the corpus reader on plain JSON Lines and on conversations, beside another checkout of PropMe."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# It runs in either checkout, and so uses only the functions that both have.
_TIMER = """
import sys, time
from pathlib import Path
from propme.corpus.documents import read_documents
if Path(sys.modules["propme"].__file__).with_name("scan").is_dir():
    from propme.config.indexing import BuildOptions
    from propme.readers.diagnostics import ReadDiagnostics
    from propme.scan.corpus import Corpus
    get_chunks = lambda corpus: corpus.chunks
else:  # The layout of release 0.2.0.
    from propme.reading.problems import Problems as ReadDiagnostics
    from propme.settings.indexing import BuildOptions
    from propme.tracing.scan.corpus import Corpus
    get_chunks = lambda corpus: corpus.units
for path in sys.argv[2:]:
    chunks, seconds = get_chunks(Corpus([Path(path)], sys.argv[1], BuildOptions())), []
    for _ in range(3):
        start = time.process_time()
        count = sum(1 for chunk in chunks for _ in read_documents(chunk, ReadDiagnostics()))
        seconds.append(time.process_time() - start)
    print(min(seconds) / count)
"""
_Record = dict[str, Any]
_MakeText = Callable[[int], str]  # From a number of words.


def make_chat(make_text: _MakeText) -> _Record:
    turns = [("user", 30), ("assistant", 120)] * 3
    return {"id": "c1", "messages": [{"role": role, "content": make_text(words)} for role, words in turns]}


def make_tool_chat(make_text: _MakeText) -> _Record:
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": json.dumps({"q": make_text(8)})}}
    messages = [
        {"role": "user", "content": make_text(30)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": make_text(80)},
        {"role": "assistant", "reasoning_content": make_text(80), "content": make_text(120)},
    ]
    return {"messages": messages}


def make_block_chat(make_text: _MakeText) -> _Record:
    messages = make_chat(make_text)["messages"]
    return {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]}


WORKLOADS: dict[str, Callable[[_MakeText], _Record]] = {
    "plain": lambda make_text: {"text": make_text(400)},
    "plain with metadata": lambda make_text: {"id": "d1", "text": make_text(400), "meta": {"source": "web"}},
    "short plain with metadata": lambda make_text: {"id": "d1", "text": make_text(15), "source": "web"},
    "chat": make_chat,
    "chat with content blocks": make_block_chat,
    "chat with tools": make_tool_chat,
    "Alpaca": lambda make_text: {"instruction": make_text(20), "input": make_text(30), "output": make_text(120)},
}


def write_workloads(directory: Path, record_count: int) -> list[Path]:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]

    def make_text(word_count: int) -> str:
        start = rng.randrange(len(words) - word_count)
        return " ".join(words[start : start + word_count])

    paths = [directory / f"{index}.jsonl" for index in range(len(WORKLOADS))]
    for path, make_record in zip(paths, WORKLOADS.values(), strict=True):
        path.write_text("".join(json.dumps(make_record(make_text)) + "\n" for _ in range(record_count)))
    return paths


def time_checkout(checkout: Path, tokenizer: str, paths: list[Path]) -> list[float]:
    """Return the CPU seconds for each record of each file."""
    command = [sys.executable, "-c", _TIMER, tokenizer, *map(str, paths)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    output = subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [float(line) for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="The checkout to compare with.")
    parser.add_argument("--records", type=int, default=20_000, help="The number of records in each file.")
    parser.add_argument("--rounds", type=int, default=3, help="Alternate between the checkouts this many times.")
    parser.add_argument("--tokenizer", default="gpt2", help="Opening a corpus needs one. Encoding is not timed.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = write_workloads(Path(directory), args.records)
        checkouts = args.baseline, Path(__file__).parents[1]
        rounds = [[time_checkout(root, args.tokenizer, paths) for root in checkouts] for _ in range(args.rounds)]
    timings = np.min(rounds, axis=0)
    print("| Records | Baseline, µs a record | This checkout | Ratio |\n|---|---|---|---|")
    for name, baseline, current in zip(WORKLOADS, *timings, strict=True):
        print(f"| {name} | {baseline * 1e6:.1f} | {current * 1e6:.1f} | {current / baseline:.2f} |")


if __name__ == "__main__":
    main()
