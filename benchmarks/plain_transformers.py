"""Continue prompts with transformers alone, as the baseline of the generation benchmarks. It imports no PropMe code.

    python benchmarks/plain_transformers.py --model NAME --input-jsonl FILE --output-file FILE --batch-sizes 16 64

Each line has a `text`, or its `ids`. The output has the texts, and for each batch size its seconds and whether it fit
in memory. Prompts are sorted by length, which minimizes padding.
"""

import argparse
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="A causal model.")
    add("--input-jsonl", type=Path, required=True, help="The prompts.")
    add("--output-file", type=Path, required=True, help="Write the texts and times here.")
    add("--max-new-tokens", type=int, default=256, help="The token limit.")
    add("--do-sample", action="store_true", help="Sample with the defaults of generate.py.")
    add("--batch-sizes", type=int, nargs="+", help="Run `model.generate` with each. Otherwise run `generate_batch`.")
    return parser.parse_args()


def generate_in_batches(
    model: Any, tokenizer: Any, prompts: list[list[int]], config: GenerationConfig, batch_size: int
) -> list[list[int]]:
    """Return the prompt and output ids of each of `prompts`."""
    order, rows = sorted(range(len(prompts)), key=lambda index: -len(prompts[index])), {}
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
        sequences = model.generate(**inputs.to(model.device), generation_config=config)
        for index, output_ids in zip(indices, sequences[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
            rows[index] = prompts[index] + output_ids
    return [rows[index] for index in range(len(prompts))]


def generate_continuously(model: Any, prompts: list[list[int]], config: GenerationConfig) -> list[list[int]]:
    """Return the prompt and output ids of each of `prompts`, in any order."""
    outputs = model.generate_batch(prompts, config).values()
    if len(outputs) < len(prompts) or any(output.error for output in outputs):
        raise SystemExit("generate_batch did not complete every prompt")
    return [output.prompt_ids + output.generated_tokens for output in outputs]


def main() -> None:
    args = parse_args()
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, device_map=device)
    lines = map(json.loads, args.input_jsonl.read_bytes().splitlines())
    prompts = [line.get("ids") or tokenizer(line["text"]).input_ids for line in lines]
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 0} if args.do_sample else {}
    end_ids = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    config = GenerationConfig(max_new_tokens=args.max_new_tokens, **end_ids, **sampling)

    runs, rows = {}, []
    for batch_size in args.batch_sizes or [None]:
        start_time, is_complete = time.perf_counter(), False
        with suppress(torch.OutOfMemoryError):
            if batch_size:
                rows = generate_in_batches(model, tokenizer, prompts, config, batch_size)
            else:
                rows = generate_continuously(model, prompts, config)
            is_complete = True
        runs[batch_size or "automatic"] = [time.perf_counter() - start_time, is_complete]
    texts = [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False) for row in rows]
    args.output_file.write_text(json.dumps({"runs": runs, "texts": texts}))


if __name__ == "__main__":
    main()
