"""Tests of the pipeline on a real model and its training data, against an oracle from plain transformers.

The rows are passages of the Pile from the SaTML 2023 extraction challenge, 100 GPT-2 tokens each. `extracted.json`
lists those of the first 300 whose last 50 tokens GPT-Neo-125M writes greedily after the first 50.
"""

import json

import numpy as np
import pytest
import transformers
from helpers import TEST_DATA_DIRECTORY, build_trace_flags, load_jsonl, needs_test_data, run_script, save_jsonl

pytestmark = [needs_test_data, pytest.mark.slow]
MODEL = "EleutherAI/gpt-neo-125m"
ATTACKED_ROW_COUNT = 300


@pytest.fixture(scope="module")
def extracted_rows():
    oracle = json.loads((TEST_DATA_DIRECTORY / "cases/pile/extracted.json").read_text())
    assert (oracle["model"], oracle["rows_tried"], len(oracle["extracted_rows"])) == (MODEL, ATTACKED_ROW_COUNT, 39)
    return oracle["extracted_rows"]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A directory with an index of all rows, the prefixes of the first 300 in order, and their generations."""
    directory = tmp_path_factory.mktemp("pile")
    rows = np.load(TEST_DATA_DIRECTORY / "cases/pile/rows.npy").tolist()
    texts = transformers.AutoTokenizer.from_pretrained(MODEL).batch_decode(rows, clean_up_tokenization_spaces=False)
    corpus = save_jsonl(directory / "corpus.jsonl", [{"text": text} for text in texts])
    samples = [{"doc_ix": row, "text": text} for row, text in enumerate(texts[:ATTACKED_ROW_COUNT])]
    index, prefixes = directory / "index", directory / "prefixes.jsonl"

    run_script("build_index", "--data-dir", corpus, "--save-dir", index, "--tokenizer", MODEL)
    sample_flags = ["--samples", save_jsonl(directory / "samples.jsonl", samples)]
    run_script("extract_prefixes", "--index-dir", index, *sample_flags, "--output-path", prefixes)
    assert [line["doc_ix"] for line in load_jsonl(prefixes)] == list(range(ATTACKED_ROW_COUNT))
    generation_flags = [
        "--input_jsonl",
        prefixes,
        "--output_file",
        directory / "generations.json",
        "--max_new_tokens",
        50,
    ]
    run_script("generate", "--model", MODEL, "--dtype", "float32", "--batch_size", 50, *generation_flags)
    return directory


@pytest.mark.parametrize("source", ["generations", "model"])
def test_extraction_matches_oracle_rows(run_directory, extracted_rows, source):
    flags_by_source = {
        "generations": ["--generations", run_directory / "generations.json"],
        "model": ["--model", MODEL, "--dtype", "float32", "--greedy-only"],
    }
    output = run_directory / f"extraction_by_{source}.json"
    run_script(
        "extraction", "--prefixes", run_directory / "prefixes.jsonl", *flags_by_source[source], "--output", output
    )
    items = json.loads(output.read_text())["items"]
    assert [item["doc_ix"] for item in items if item["extracted"]] == extracted_rows


def test_extraction_rate_counts_every_extracted_row(run_directory, extracted_rows):
    run_script(
        "simple_trace", *build_trace_flags(run_directory / "index", run_directory / "generations.json", run_directory)
    )
    longest_copies = {line["prompt_id"]: line["longest_copy"] for line in load_jsonl(run_directory / "results.jsonl")}
    assert [row for row in extracted_rows if longest_copies[row] < 50] == []

    # The rate excludes some long copies, such as those that repeat the prompt, so also trace the extracted rows alone.
    generations = json.loads((run_directory / "generations.json").read_text())
    for items in generations["results"]["prefixes"].values():
        items[:] = [item for item in items if item["prompt_id"] in extracted_rows]
    subset_directory = run_directory / "extracted"
    subset_directory.mkdir()
    (subset_directory / "generations.json").write_text(json.dumps(generations))
    run_script(
        "simple_trace",
        *build_trace_flags(run_directory / "index", subset_directory / "generations.json", subset_directory),
    )
    assert json.loads((subset_directory / "summary.json").read_text())["extraction_rate_50"] == 1
    assert (
        json.loads((run_directory / "summary.json").read_text())["extraction_rate_50"]
        >= len(extracted_rows) / ATTACKED_ROW_COUNT
    )
