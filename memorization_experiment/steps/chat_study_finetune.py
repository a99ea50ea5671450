r"""Train a LoRA adapter on some conversations, with transformers and peft, as a user would.

    python memorization_experiment/steps/chat_study_finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct \
        --data train.jsonl --output-dir adapter

By default, only the last reply of each conversation contributes to the loss.
"""

import argparse
import math
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, log_info, run_main
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.runtime.fs import atomic_path
from propme.runtime.terminal import create_progress_bar


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="The Hub id or the directory of a chat model.")
    add("--data", type=Path, required=True, metavar="FILE", help="JSON Lines of `messages` that end with a reply.")
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Save the adapter here, unless it exists.")
    add("--epochs", type=flags.parse_positive_int, default=4, metavar="N", help="Train for this many epochs.")
    add("--batch-size", type=flags.parse_positive_int, default=2, metavar="N", help="Conversations per training step.")
    learning_rate_help = "The initial learning rate of AdamW."
    add("--learning-rate", type=flags.parse_fraction, default=2e-3, metavar="X", help=learning_rate_help)
    add("--rank", type=flags.parse_positive_int, default=16, metavar="N", help="The rank of the adapter.")
    add("--all-turns", action="store_true", help="Compute the loss on every token.")
    add("--save-epochs", action="store_true", help="Save each epoch's adapter, as epoch-N in --output-dir.")
    flags.add_seed(parser)
    return parser.parse_args()


def train_epochs(model: Any, tokenizer: Any, args: argparse.Namespace) -> Iterator[int]:
    """Train on --data with a linearly decaying learning rate, and yield the epoch count after each epoch."""
    from torch.optim.lr_scheduler import LinearLR

    from propme.generation.local.training import Trainer, TrainingExample

    examples = []
    for record in read_json_lines(args.data, ReadDiagnostics()):
        messages = record.fields["messages"]
        prompt_ids = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        examples.append(TrainingExample(ids, 0 if args.all_turns else len(prompt_ids)))
    rng = random.Random(args.seed)
    step_count = args.epochs * math.ceil(len(examples) / args.batch_size)
    create_scheduler = partial(LinearLR, start_factor=1, end_factor=0.1, total_iters=step_count)
    trainer = Trainer(model, args.learning_rate, create_scheduler)
    with create_progress_bar("Fine-tuning", args.epochs * len(examples), "conversation") as bar:
        for epoch_count in range(1, args.epochs + 1):
            trainer.train_batches(rng.sample(examples, len(examples)), args.batch_size, bar.update)
            yield epoch_count


def main() -> None:
    args = parse_args()
    if args.output_dir.exists():
        log_info(f"Keeping {args.output_dir}; delete it to train again")
        return
    import peft
    import transformers

    from propme.generation.local.layer_fusion import enable_onednn_training

    transformers.logging.disable_progress_bar()
    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base_model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    lora_config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = peft.get_peft_model(base_model, lora_config)
    enable_onednn_training(model)
    with atomic_path(args.output_dir) as temp_path:
        for epoch_count in train_epochs(model, tokenizer, args):
            if args.save_epochs:
                model.save_pretrained(str(temp_path / f"epoch-{epoch_count}"))
        model.save_pretrained(str(temp_path))
    log_info(f"Wrote the adapter to {args.output_dir}")


if __name__ == "__main__":
    run_main(main)
