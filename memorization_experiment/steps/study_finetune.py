"""Fine-tune a small causal model on a corpus, keeping a checkpoint after each epoch.

    python memorization_experiment/steps/study_finetune.py --model EleutherAI/pythia-70m \
        --corpus corpus.jsonl --output-dir checkpoints

The checkpoints are epoch-0, which is the unmodified model, epoch-1 and so on. A completed run is not repeated.
"""

import argparse
import random
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, generation_flags, log_info, run_main
from propme.errors import PropMeError
from propme.formats.marker import write_marked_json
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.streams import read_json
from propme.readers.texts import read_texts
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.format_version import FORMAT_VERSION
from propme.runtime.fs import atomic_path
from propme.runtime.terminal import create_progress_bar

if TYPE_CHECKING:
    from propme.generation.local.model import LocalModel

WARM_UP_STEPS = 20  # Adam's steps are too large until its moment estimates stabilize.


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    generation_flags.add_model(parser)
    add("--corpus", type=Path, required=True, metavar="FILE", help="The documents, in the field `text`.")
    add("--output-dir", type=Path, required=True, metavar="DIR", help="A new directory for the checkpoints.")
    add("--epochs", type=flags.parse_positive_int, default=3, metavar="N", help="Train for this many epochs.")
    add("--batch-size", type=flags.parse_positive_int, default=8, metavar="N", help="Documents per training step.")
    add("--learning-rate", type=flags.parse_fraction, default=1e-4, metavar="X", help="The learning rate of AdamW.")
    flags.add_seed(parser)
    return parser.parse_args()


def train_model(
    local_model: "LocalModel", documents: list[list[int]], args: argparse.Namespace, output_directory: Path
) -> list[float]:
    """Train on `documents`, and return each epoch's mean loss. Save a checkpoint first and after each epoch."""
    import torch
    from torch.optim.lr_scheduler import LambdaLR

    from propme.generation.local.training import Trainer, TrainingExample

    model, rng, losses = local_model.model, random.Random(args.seed), []
    torch.manual_seed(args.seed)
    # The embeddings are most of a small model's weights. Freezing them saves about a third of the time.
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    create_scheduler = partial(LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / WARM_UP_STEPS))
    trainer = Trainer(model, args.learning_rate, create_scheduler)
    examples = [TrainingExample(ids) for ids in documents]

    local_model.save(output_directory / "epoch-0")
    with create_progress_bar("Fine-tuning", args.epochs * len(documents), "doc") as bar:
        for epoch in range(1, args.epochs + 1):
            losses.append(trainer.train_batches(rng.sample(examples, len(examples)), args.batch_size, bar.update))
            local_model.save(output_directory / f"epoch-{epoch}")
    return losses


def main() -> None:
    args = parse_args()
    texts = [text for text, _ in read_texts(args.corpus, "text", ReadDiagnostics())]
    settings: dict[str, Any] = {name: value for name, value in vars(args).items() if not isinstance(value, Path)}
    settings["corpus_fingerprint"] = compute_fingerprint(texts)
    if any(args.output_dir.glob("*")):
        record_path = args.output_dir / "training.json"
        if not record_path.exists() or read_json(record_path).get("settings") != settings:
            raise PropMeError(f"{args.output_dir} has other files or another run; delete it or change --output-dir")
        log_info(f"{args.output_dir} is up to date")
        return

    from propme.generation.local.model import LocalModel

    local_model = LocalModel(args.model, args.revision, dtype="float32", for_training=True)
    eos_id = local_model.tokenizer.end_id
    if local_model.tokenizer.is_encoder_decoder or eos_id is None:
        raise PropMeError(f"{args.model} is not a causal model with an EOS token; pass another --model")
    documents = [[*local_model.tokenizer.encode_prompt(text), eos_id] for text in texts]
    if not documents or (local_model.context_length and max(map(len, documents)) > local_model.context_length):
        raise PropMeError(
            f"{args.corpus} is empty or has documents over {local_model.context_length} tokens; split long ones"
        )

    with atomic_path(args.output_dir) as temp_path:
        losses = train_model(local_model, documents, args, temp_path)
        metadata = {"settings": settings, "tokens_per_epoch": sum(map(len, documents)), "mean_losses": losses}
        write_marked_json(temp_path / "training.json", {"format_version": FORMAT_VERSION, **metadata})
    log_info(f"Wrote {args.epochs + 1} checkpoints to {args.output_dir}")


if __name__ == "__main__":
    run_main(main)
