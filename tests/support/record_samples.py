"""Sample files of given records, and their scores from plain transformers."""

import torch
from generation_helpers import call_main
from helpers import save_jsonl

import propme
from propme.formats.record_scores import read_scored_records, read_scores_header


def save_sample(directory, tokenizer, training, held_out=(), *flags):
    """Index the `training` and `held_out` records, and return the path of their sample file."""
    index_flags = []
    for flag, name, records in [("--index-dir", "train", training), ("--held-out-index-dir", "held_out", held_out)]:
        if records:
            propme.build_index(save_jsonl(directory / f"{name}.jsonl", records), directory / name, tokenizer, cpus=1)
            index_flags += [flag, directory / name]
    call_main("sample_records", *index_flags, "--output", directory / "sample.jsonl", *flags)
    return directory / "sample.jsonl"


def run_scoring(sample_path, output_directory, *flags):
    """Run score_records.py, and return the header and the records in the order of their files."""
    path = output_directory / "scores.jsonl"
    call_main("score_records", "--sample", sample_path, "--output", path, *flags)
    records = sorted(read_scored_records(path), key=lambda scored: (not scored.record.is_training, scored.record.line))
    return read_scores_header(path), records


@torch.inference_mode()
def compute_expected_scores(model, ids):
    """Return the log-probability of each of `ids[1:]` and whether it is the top choice, from one unbatched pass."""
    log_probs = model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)
    positions = list(zip(log_probs, ids[1:], strict=False))
    return [float(row[token]) for row, token in positions], [int(row.argmax()) == token for row, token in positions]
