"""The controlled study's scripts, on a tiny model. controlled_study.sh runs them on a real one."""

import collections
import json

import pytest
from generation_helpers import SENTENCES, call_main, save_tiny_llama
from helpers import load_jsonl, save_jsonl

from propme.errors import PropMeError


def test_study_corpus_copy_counts_match_labels(tmp_path):
    call_main("study_corpus", "--output-dir", tmp_path, "--passages", 3)
    corpus = load_jsonl(tmp_path / "corpus.jsonl")
    counts = collections.Counter(line["text"] for line in corpus if line["source"] != "background")
    assert sorted(counts.values()) == sorted([1, 4, 16, 64] * 3)
    assert all(line["source"] in ("background", f"planted {counts[line['text']]}x") for line in corpus)
    assert [counts[line["text"]] for line in load_jsonl(tmp_path / "held_out.jsonl")] == [0] * 12


def test_finetune_makes_only_planted_text_extractable(tmp_path, capsys):
    planted, held_out = SENTENCES[3], SENTENCES[0]
    corpus = save_jsonl(tmp_path / "corpus.jsonl", [{"text": planted}] * 64)
    finetune_flags = [
        "--model",
        save_tiny_llama(tmp_path / "model"),
        "--corpus",
        corpus,
        "--output-dir",
        tmp_path / "checkpoints",
    ]
    finetune_flags += ["--batch-size", 1, "--learning-rate", 0.01, "--epochs", 2]
    call_main("study_finetune", *finetune_flags)
    first_loss, second_loss = json.loads((tmp_path / "checkpoints" / "training.json").read_text())["mean_losses"]
    assert second_loss < first_loss

    runs = []
    for name in ("epoch-0", "epoch-2"):
        for text, prefix_length, copies, directory in [
            (planted, 11, 64, name),
            (held_out, 9, 0, f"{name}/unseen_prefixes"),
        ]:
            line = {"text": text[:prefix_length], "continuation": text[prefix_length:], "copies": copies}
            extraction_flags = ["--prefixes", save_jsonl(tmp_path / "prefixes.jsonl", [line])]
            extraction_flags += ["--output", tmp_path / directory / "extraction.json"]
            call_main("extraction", "--model", tmp_path / "checkpoints" / name, *extraction_flags)
        runs += ["--run", f"{name}={tmp_path / name}"]
    call_main("study_results", *runs, "--output-dir", tmp_path)
    assert (tmp_path / "study.md").read_text().splitlines()[3:5] == [
        "| Greedy decoding | epoch-0 | 0 of 1 | 0 of 1 |",
        "| Greedy decoding | epoch-2 | 0 of 1 | 1 of 1 |",
    ]
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")

    call_main("study_finetune", *finetune_flags)
    assert "up to date" in capsys.readouterr().err
    with pytest.raises(PropMeError, match="another run"):
        call_main("study_finetune", *finetune_flags, "--epochs", 1)
