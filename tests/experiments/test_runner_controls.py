"""An end-to-end experiment with both controls and a sweep, on a model with known memorization."""

import csv
import json
import random
import re

import pytest
import tokenizers
from generation_helpers import SENTENCES, call_main, save_tiny_llama
from helpers import load_jsonl, run_script, save_jsonl

pytestmark = pytest.mark.slow
WORDS = SENTENCES[3].split()
EXPERIMENT = """
generation.max_new_tokens = 12
prompts = { count = 12, continuation_tokens = 10, min_document_tokens = 0, prefix_start = "opening" }
sweep.prompts.prefix_tokens = [8, 12]

[corpora.mine]
data = "corpus.jsonl"
held_out = "held_out.jsonl"
tokenizer = "./base"
prompts.generic = "prompts.jsonl"

[models.tuned]
model = "./checkpoints/epoch-2"

[models.base]
reference = true
"""


def make_passages(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=30)) for _ in range(count)]


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("controls")
    training_records = [{"text": text} for text in make_passages(12, seed=0)]
    save_jsonl(directory / "corpus.jsonl", training_records)
    save_jsonl(directory / "held_out.jsonl", [{"text": text} for text in make_passages(40, seed=1)])
    save_jsonl(directory / "prompts.jsonl", [{"text": "one one"}, {"text": "def add"}])
    training_flags = [
        "--corpus",
        save_jsonl(directory / "training.jsonl", training_records * 50),
        "--learning-rate",
        0.01,
        "--epochs",
        2,
    ]
    call_main(
        "study_finetune",
        "--model",
        save_tiny_llama(directory / "base"),
        "--output-dir",
        directory / "checkpoints",
        *training_flags,
    )

    (directory / "study.toml").write_text(EXPERIMENT)
    result = run_script("run_memorization_experiments", "study.toml", "--output-dir", "out", cwd=directory)
    return directory, re.findall(r"(\w+)\.py --", result.stdout)


def iter_reference_extractions(model_directory, prefixes):
    """Yield whether greedy decoding with plain transformers reproduces the continuation of each of `prefixes`."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    for line in prefixes:
        ids = torch.tensor([tokenizer.encode(line["text"]).ids])
        output_ids = model.generate(ids, max_new_tokens=12, do_sample=False)[0].tolist()
        yield tokenizer.decode(output_ids).startswith((line["text"] + line["continuation"]).lstrip())


def test_extraction_and_controls_match_transformers(finished_study):
    directory, _ = finished_study
    run, reference = (directory / f"out/study/{name}-on-mine-prefix_tokens-12" for name in ("tuned", "base"))
    tuned, counts = directory / "checkpoints/epoch-2", []
    for files, model in [(run, tuned), (run / "unseen_prefixes", tuned), (reference, directory / "base")]:
        expected = [*iter_reference_extractions(model, load_jsonl(files / "prefix/prefix_prompts.jsonl"))]
        assert [item["extracted"] for item in json.loads((files / "extraction.json").read_text())["items"]] == expected
        counts.append(sum(expected))
    assert counts[0] >= 8 and counts[1:] == [0, 0]
    assert not (reference / "propensity.json").exists()


def test_excess_appears_in_tables_and_report(finished_study):
    run = finished_study[0] / "out/study/tuned-on-mine-prefix_tokens-12"
    extracted_count = sum(item["extracted"] for item in json.loads((run / "extraction.json").read_text())["items"])
    with (run / "propensity_table.csv").open(encoding="utf-8-sig") as file:
        excesses = [row for row in csv.DictReader(file) if row["quantity"] == "excess"]
    exact = {row["control"]: row for row in excesses if (row["metric"], row["group"]) == ("exact", "all")}
    assert {name: (float(row["value"]), row["standing"], row["paired"]) for name, row in exact.items()} == {
        "unseen_prefixes": (extracted_count / 12, "above", "no"),
        "reference": (extracted_count / 12, "above", "yes"),
    }
    assert {row["setting"] for row in excesses if row["control"] == "human_text"} == {"generic", "prefix"}
    assert "Extraction against unseen prefixes: clearly above chance" in (run / "report.html").read_text()


def test_sweep_reuses_generations_and_writes_plot(finished_study):
    directory, scripts = finished_study
    # Each of 2 models generates the generic setting once. Each of 2 prefix lengths has 3 prefix generations.
    assert scripts.count("generate") == 2 + 2 * 3
    first, second = directory.glob("out/study/tuned-*/generic/generic_generations.json")
    assert first.read_bytes() == second.read_bytes()
    assert (directory / "out/study/sweep_prompts_prefix_tokens.png").read_bytes().startswith(b"\x89PNG")
    dry_run = run_script(
        "run_memorization_experiments", "study.toml", "--output-dir", "out", "--dry-run", cwd=directory
    )
    assert all(line.startswith("#") or "build_index.py" in line for line in dry_run.stdout.splitlines())
