r"""Generate on a server: vLLM, SGLang, llama.cpp, Ollama, `transformers serve` or a hosted OpenAI-compatible API.

    vllm serve EleutherAI/pythia-70m --host 127.0.0.1 &
    python memorization_experiment/generate_vllm.py --model EleutherAI/pythia-70m \
        --input_jsonl memorization_experiment/prompts/generic_en.jsonl --output_file generic_generations.json

The flags and the output are those of generate.py. After an interruption, the same command resumes.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.cli import Parser, generation_flags, log_info, log_messages, run_main, server_flags
from propme.readers.diagnostics import ReadDiagnostics


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    generation_flags.add_job(parser)
    server_flags.add_server(parser, "http://127.0.0.1:8000/v1")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    job, api_key = generation_flags.read_job(args), server_flags.read_api_key(args)

    # Loading the tokenizer takes seconds, so validate the inputs and outputs first.
    job.check_output(args.tokenizer)
    diagnostics = ReadDiagnostics(args.skip_bad_records)
    prompts = job.read_prompts(diagnostics)
    log_messages(diagnostics.iter_messages())

    from propme.generation.server.tokenizer import load_tokenizer

    # A server can apply the chat template itself, so conversations need no client-side tokenizer.
    may_use_chat = job.may_use_chat(prompts)
    tokenizer = load_tokenizer(args.tokenizer or args.model, args.revision, bool(args.tokenizer) or not may_use_chat)
    if not tokenizer:
        log_info(f"No tokenizer could be loaded from {args.model!r}, so the server applies its own chat template")
    with server_flags.connect_server(args, api_key, job, tokenizer, may_use_chat) as server:
        # Each check detects a fault that would produce plausible texts but wrong metrics.
        server.check_decoding()
        server.check_tokenizer()
        plan = job.plan_tasks(prompts, server)
        log_messages(job.iter_chat_notes(plan, server))
        server.check_sampling(plan.tasks)
        with server.validator.require_same_model_on_resume():
            log_info(f"Generating with {server.validator.served_model}")
            summary = job.write_generations(plan, server)
    log_messages(summary.iter_notes())


if __name__ == "__main__":
    run_main(main)
