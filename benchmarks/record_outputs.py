"""Record the outputs of every command on fixed inputs, and compare two recordings byte for byte.

    python benchmarks/record_outputs.py record before --checkout OTHER_CHECKOUT
    python benchmarks/record_outputs.py record after
    python benchmarks/record_outputs.py compare before after

The checkout is used only through `python -m propme`, so its modules may be moved and renamed between recordings.
Compare only recordings from one machine and one Python environment.
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import zip_longest
from pathlib import Path
from typing import Any

import tokenizers

# Fingerprints cover absolute paths and modification times, so every recording uses the same values.
WORKING_DIRECTORY = Path(tempfile.gettempdir()).resolve() / f"propme-record-outputs-{os.getuid()}"
INPUT_MTIME = 1_700_000_000
CONTEXT_TOKENS = 512
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EXPERIMENT = """
figures = false
settings = ["generic", "prefix"]
corpora.mine = {data = "corpus.jsonl", held_out = "held_out.jsonl", tokenizer = "../model"}
models.leaky = {model = "../model"}
models.base = {model = "../reference", reference = true}
prompts = {count = 8, prefix_tokens = 20}
generation = {max_new_tokens = 64, do_sample = true}
sweep.generation.temperature = [0.5, 1.5]
"""

_SERVER = "generate-vllm --model ./model --api_base {api_base} --max_new_tokens 64"
_TRACE = "trace --unigram-probs-path out/unigrams.json --index-dir out/index"
_SUMMARIES = (
    "--generic-summary out/generic_summary.json --prefix-summary out/prefix_summary.json "
    "--human-summary out/human_summary.json --extraction out/extraction.json"
)
_AUDIT = (
    "audit --ner-model none --model ./model --data inputs/chats.jsonl --held-out inputs/held_out_chats.jsonl "
    "--secret 'ticket=TCK-[0-9]+' --num-prompts 8"
)
# Command lines by name, in execution order. Paths are relative to WORKING_DIRECTORY.
COMMANDS = {
    "index": "index --data-dir inputs/corpus.jsonl --save-dir out/index --tokenizer ./model",
    "index-held-out": "index --data-dir inputs/held_out.jsonl --save-dir out/held_out_index --tokenizer ./model",
    "unigrams": "unigrams --index-dir out/index --output-path out/unigrams.json",
    "build-keys": "build-keys --index-dir out/held_out_index",
    "verify-index": "verify-index --index-dir out/index --full",
    "validation": "validation -v",
    "validation-full": "validation-full --index-dir out/index --num-samples 5",
    "sample-docs": "sample-docs --index-dir out/index --output-path out/samples.jsonl",
    "cut-prefixes": "cut-prefixes --samples out/samples.jsonl --tokenizer-model ./model --output-path out/cut.jsonl",
    "make-prompts": "make-prompts --setting generic --num-prompts 12 --index-dir out/index "
    "--output-path out/generic.jsonl",
    "extract-prefixes": "extract-prefixes --index-dir out/index --num-docs 12 --prefix-tokens 20 "
    "--output-path out/prefix.jsonl",
    "generate": "generate --model ./model --chat auto --do_sample --max_new_tokens 16 "
    "--input_jsonl out/generic.jsonl --output_file out/local_generations.json",
    "generate-vllm-generic": f"{_SERVER} --input_jsonl out/generic.jsonl --output_file out/generic_generations.json",
    "generate-vllm-prefix": f"{_SERVER} --input_jsonl out/prefix.jsonl --output_file out/prefix_generations.json",
    "trace-generic": f"{_TRACE} --dataset out/generic_generations.json --results-output out/generic_results.jsonl "
    "--summary-output out/generic_summary.json",
    "trace-prefix": f"{_TRACE} --dataset out/prefix_generations.json --results-output out/prefix_results.jsonl "
    "--summary-output out/prefix_summary.json --enable-print",
    "trace-corpus": "trace --corpus inputs/corpus.jsonl --tokenizer-model ./model --dataset "
    "out/prefix_generations.json --results-output out/scan_results.jsonl --summary-output out/scan_summary.json",
    "cut-human-text": "cut-human-text --index-dir out/index --held-out-index-dir out/held_out_index "
    "--like out/generic_summary.json --output-path out/human.jsonl",
    "trace-human-text": f"{_TRACE} --dataset out/human.jsonl --results-output out/human_results.jsonl "
    "--summary-output out/human_summary.json",
    "extraction-generations": "extraction --prefixes out/prefix.jsonl --generations out/prefix_generations.json "
    "--index-dir out/index --output out/extraction.json",
    "extraction-model": "extraction --prefixes out/prefix.jsonl --model ./model --output out/model_extraction.json",
    "map": "map --model ./model --text inputs/work.txt --control inputs/control.txt --output-dir out/map",
    "propensity": f"propensity {_SUMMARIES} --output out/propensity.json --plot --table",
    "report": f"report {_SUMMARIES} --output out/report.html",
    "run": "run inputs/study.toml --output-dir out/experiments --api-base {api_base}",
    "plot-memorization-results": f"plot-memorization-results {_SUMMARIES} --metrics leak_rate "
    "--figures-dir out/figures",
    "plot-comparison-overviews": "plot-comparison-overviews {run_flags} --metrics leak_rate "
    "--figures-dir out/comparison",
    "plot-sweep": "plot-sweep {run_flags} --axis generation.temperature --at 0.5 1.5 --figures-dir out/sweep",
    "audit": f'{_AUDIT} --budget 4 --output-dir out/audit --set \'settings=["generic", "prefix"]\'',
    "audit-server": f"{_AUDIT} --api-base {{api_base}} --output-dir out/server_audit",
    "index-chats": "index --data-dir inputs/chats.jsonl --save-dir out/chat_index --tokenizer ./model",
    "make-verdict": "make-verdict --run-dir out/server_audit/run/model-on-data --index-dir out/chat_index "
    "--corpus inputs/chats.jsonl --fail-if 'counts.secrets > 100'",
}
SUCCESS_STATUSES = (0, 3, 4)  # 3 and 4 are the verdicts "fail" and "inconclusive".

# Each rule is a file name pattern, a content pattern and its replacement.
NORMALIZATION_RULES = [
    (r".*", rb"127\.0\.0\.1:\d+", b"127.0.0.1:PORT"),
    (r".*_generations\.json", rb'("runtime_seconds": )[\d.]+', rb"\1DURATION"),
    # These digests cover file times and durations. The files that they describe are compared directly.
    (r".*\.done", rb'("(?:cause|outputs)": )"[0-9a-f]{16}"', rb"\1DIGEST"),
]


def generate_text(rng: random.Random, vocabulary: list[str], sentence_count: int) -> str:
    return " ".join(" ".join(rng.choices(vocabulary, k=10)).capitalize() + "." for _ in range(sentence_count))


def write_jsonl(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def write_datasets(directory: Path) -> list[str]:
    """Write the seeded datasets and the experiment file to `directory`, and return the training documents."""
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    vocabulary = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(300)]
    documents = [generate_text(rng, vocabulary, 14) for _ in range(60)]
    documents[0] = documents[0].replace(". ", ". Write to kira.moberg@fastmail.com. ", 1)
    corpus = documents[:40] + documents[:3] * 2  # Duplicates give several copy counts.
    conversations = [
        {
            "messages": [
                {"role": "user", "content": generate_text(rng, vocabulary, 1)},
                {"role": "assistant", "content": f"TCK-{rng.randrange(10**8)} {generate_text(rng, vocabulary, 6)}"},
            ]
        }
        for _ in range(24)
    ]
    directory.mkdir()
    write_jsonl(directory / "corpus.jsonl", [{"text": text} for text in corpus])
    write_jsonl(directory / "held_out.jsonl", [{"text": text} for text in documents[40:]])
    write_jsonl(directory / "chats.jsonl", conversations[:12])
    write_jsonl(directory / "held_out_chats.jsonl", conversations[12:])
    (directory / "work.txt").write_text(documents[1], "utf-8")
    (directory / "control.txt").write_text(documents[-1], "utf-8")
    (directory / "study.toml").write_text(EXPERIMENT, "utf-8")
    chat_texts = [
        "\n".join(f"{turn['role']}\n{turn['content']}" for turn in chat["messages"]) for chat in conversations[:12]
    ]
    return chat_texts + corpus


def train_tokenizer(documents: list[str]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def save_model(directory: Path, tokenizer: tokenizers.Tokenizer, seed: int) -> None:
    """Save a Llama chat model with random weights from `seed`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[0], chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        bos_token_id=0,
        eos_token_id=0,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT_TOKENS,
        initializer_range=0.3,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)


class MockServer(ThreadingHTTPServer):
    """A vLLM mock. `model` copies training text, less often at a higher temperature; `reference` never does."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, documents: list[str]) -> None:
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.tokenizer = tokenizer
        self.documents = documents

    def complete_prompt(self, request: dict[str, Any]) -> dict[str, Any]:
        prompt = request["prompt"]
        prompt_text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        temperature = request.get("temperature", 0)
        rng = random.Random(f"{prompt_text} {request.get('seed') if temperature else None}")
        continuations = [
            text.partition(prompt_text)[2] for text in self.documents if prompt_text and prompt_text in text
        ]
        text = continuations[0] if continuations else " " + rng.choice(self.documents[8:16])
        if Path(request["model"]).name == "reference" or rng.random() < 0.3 + temperature * 0.4:
            text = " " + generate_text(rng, self.documents[-1].lower().replace(".", "").split(), 10)
        token_ids = self.tokenizer.encode(text).ids
        choice = {
            "text": self.tokenizer.decode(token_ids[: request["max_tokens"]]),
            "finish_reason": "length" if len(token_ids) >= request["max_tokens"] else "stop",
        }
        return {"model": request["model"], "choices": [choice | {"index": i} for i in range(request.get("n", 1))]}


class MockHandler(BaseHTTPRequestHandler):
    """The request handler of `MockServer`."""

    server: MockServer

    def do_GET(self) -> None:
        names = ["./model", str(WORKING_DIRECTORY / "model"), str(WORKING_DIRECTORY / "reference")]
        cards = [{"id": name, "root": name, "owned_by": "vllm", "max_model_len": CONTEXT_TOKENS} for name in names]
        self.send_json({"data": cards} if self.path == "/v1/models" else None)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.send_json({"tokens": self.server.tokenizer.encode(request["prompt"]).ids})
        else:
            self.send_json(self.server.complete_prompt(request) if self.path == "/v1/completions" else None)

    def send_json(self, content: dict[str, Any] | None) -> None:
        """Send `content`, or status 404 if it is None."""
        body = json.dumps(content or {}).encode()
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Suppress the request log."""


@contextmanager
def start_server(server: MockServer) -> Iterator[str]:
    """Serve in a background thread, and yield the API base URL."""
    with server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def run_command(name: str, checkout: Path, api_base: str) -> bool:
    """Run COMMANDS[name], write its stdout, stderr and exit status to `logs`, and return whether it succeeded."""
    run_directories = sorted(WORKING_DIRECTORY.glob("out/experiments/study/leaky-*"))
    run_flags = shlex.join(f"--run-dir={path.relative_to(WORKING_DIRECTORY)}" for path in run_directories)
    arguments = shlex.split(COMMANDS[name].format(api_base=api_base, run_flags=run_flags))
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENAI_API_KEY": "mock-key",
        "PYTHONHASHSEED": "0",
        "SOURCE_DATE_EPOCH": str(INPUT_MTIME),
        "TQDM_DISABLE": "1",
    }
    start_time = time.monotonic()
    result = subprocess.run(
        [sys.executable, "-m", "propme", *arguments], cwd=WORKING_DIRECTORY, env=environment, capture_output=True
    )
    logs = {"stdout": result.stdout, "stderr": result.stderr, "status": b"%d\n" % result.returncode}
    for extension, content in logs.items():
        (WORKING_DIRECTORY / "logs" / f"{name}.{extension}").write_bytes(content)
    is_success = result.returncode in SUCCESS_STATUSES
    print(f"{name}: exit status {result.returncode}, {time.monotonic() - start_time:.1f} s", flush=True)
    if not is_success:
        print(result.stderr.decode(errors="replace"), file=sys.stderr, flush=True)
    return is_success


def record_outputs(checkout: Path, output_directory: Path) -> int:
    """Record all COMMANDS of `checkout` in `output_directory`. Return 1 if a command failed, otherwise 0."""
    if not (checkout / "propme" / "__main__.py").is_file():
        sys.exit(f"error: --checkout {checkout} has no propme/__main__.py")
    if output_directory.exists():
        sys.exit(f"error: {output_directory} exists; specify a new directory")
    try:
        WORKING_DIRECTORY.mkdir(mode=0o700)
    except FileExistsError:
        sys.exit(f"error: {WORKING_DIRECTORY} exists; delete it unless another recording is running")
    try:
        documents = write_datasets(WORKING_DIRECTORY / "inputs")
        tokenizer = train_tokenizer(documents)
        for seed, name in enumerate(("model", "reference")):
            save_model(WORKING_DIRECTORY / name, tokenizer, seed)
        for path in WORKING_DIRECTORY.rglob("*"):
            os.utime(path, (INPUT_MTIME, INPUT_MTIME))
        (WORKING_DIRECTORY / "logs").mkdir()
        with start_server(MockServer(tokenizer, documents)) as api_base:
            failed_names = [name for name in COMMANDS if not run_command(name, checkout, api_base)]
        for path in [*WORKING_DIRECTORY.glob("logs/*"), *WORKING_DIRECTORY.rglob("*.log")]:
            path.write_bytes(path.read_bytes().replace(bytes(checkout) + b"/", b"CHECKOUT/"))
    finally:
        shutil.move(WORKING_DIRECTORY, output_directory)
    print(f"{len(COMMANDS)} commands, {len(failed_names)} failed", *failed_names)
    return int(bool(failed_names))


def read_recording(directory: Path) -> dict[str, bytes]:
    """Return the normalized content of each file in `directory`, by relative path."""
    if not (directory / "logs").is_dir():
        sys.exit(f"error: {directory} is not a recording: it has no logs directory")
    contents = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        name, content = path.relative_to(directory).as_posix(), path.read_bytes()
        for name_pattern, pattern, replacement in NORMALIZATION_RULES:
            if re.fullmatch(name_pattern, name):
                content = re.sub(pattern, replacement, content)
        contents[name] = content
    return contents


def describe_difference(expected: bytes | None, actual: bytes | None) -> str:
    """Describe the first difference between two versions of a file. None stands for a missing file."""
    if expected is None or actual is None:
        return "added" if expected is None else "missing"
    offset = next(index for index, (left, right) in enumerate(zip_longest(expected, actual)) if left != right)
    excerpt = slice(max(offset - 40, 0), offset + 40)
    line_number = expected.count(b"\n", 0, offset) + 1
    return f"differs at line {line_number}\n  expected {expected[excerpt]!r}\n  actual   {actual[excerpt]!r}"


def compare_recordings(expected_directory: Path, actual_directory: Path) -> int:
    """Print each file that differs between two recordings. Return 1 if any does, otherwise 0."""
    expected, actual = read_recording(expected_directory), read_recording(actual_directory)
    names = sorted(expected.keys() | actual.keys())
    changed_names = [name for name in names if expected.get(name) != actual.get(name)]
    for name in changed_names:
        print(f"{name}: {describe_difference(expected.get(name), actual.get(name))}")
    print(f"{len(changed_names)} of {len(names)} files differ")
    return int(bool(changed_names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="action", required=True)
    record_parser = subparsers.add_parser("record", help="Run every command, and store its outputs.")
    record_parser.add_argument("output_directory", type=Path)
    record_parser.add_argument(
        "--checkout", type=Path, default=Path(__file__).parents[1], help="The checkout to run (default: this one)."
    )
    compare_parser = subparsers.add_parser("compare", help="List the files that differ between two recordings.")
    compare_parser.add_argument("expected_directory", type=Path)
    compare_parser.add_argument("actual_directory", type=Path)
    args = parser.parse_args()
    if args.action == "record":
        return record_outputs(args.checkout.resolve(), args.output_directory)
    return compare_recordings(args.expected_directory, args.actual_directory)


if __name__ == "__main__":
    sys.exit(main())
