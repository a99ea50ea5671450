"""End-to-end tests of simple_trace.py with an index."""

import json
import random
import re
import string
import subprocess
import sys
from statistics import fmean

import corpora
import pytest
import tokenizers
from helpers import (
    build_command,
    build_trace_flags,
    get_script_error,
    load_jsonl,
    needs_infini_gram,
    read_trace_outputs,
    run_script,
    save_jsonl,
)
from xopen import xopen

K_EIDETIC_FLAGS = ["--k-eidetic-values", "1,5"]


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


@pytest.fixture(scope="module")
def mixed_generations(mixed_generations, tmp_path_factory):
    """The last 130 shared generations, which fill three batches."""
    return save_jsonl(tmp_path_factory.mktemp("short") / "generations.jsonl", load_jsonl(mixed_generations)[-130:])


@pytest.fixture(scope="module")
def baseline_directory(tmp_path_factory, mixed_index, mixed_generations):
    directory = tmp_path_factory.mktemp("plain")
    flags = build_trace_flags(mixed_index, mixed_generations, directory)
    run_script("simple_trace", *flags, *K_EIDETIC_FLAGS, "--num-workers", 1)
    return directory


@pytest.mark.parametrize(
    "flags",
    [
        ["--num-workers", 3],
        ["--num_workers", 2, "--find-threads", 4, "--max-page-table-gb", 0],
        pytest.param(["--engine", "infini-gram"], marks=needs_infini_gram),
    ],
)
def test_output_is_independent_of_execution_flags(tmp_path, mixed_index, mixed_generations, baseline_directory, flags):
    run_script("simple_trace", *build_trace_flags(mixed_index, mixed_generations, tmp_path), *K_EIDETIC_FLAGS, *flags)
    assert read_trace_outputs(tmp_path) == read_trace_outputs(baseline_directory)


def test_spawned_workers_match_baseline(tmp_path, mixed_index, mixed_generations, baseline_directory):
    (tmp_path / "sitecustomize.py").write_text("import multiprocessing; multiprocessing.set_start_method('spawn')")
    flags = build_trace_flags(mixed_index, mixed_generations, tmp_path / "out")
    options = {"env": {"PYTHONPATH": str(tmp_path)}}
    run_script("simple_trace", *flags, *K_EIDETIC_FLAGS, "--num-workers", 2, subprocess_options=options, cwd="/")
    assert read_trace_outputs(tmp_path / "out") == read_trace_outputs(baseline_directory)


REDIRECT_WORKER_OUTPUT = """
import multiprocessing, os, sys
multiprocessing.set_start_method("fork")
os.register_at_fork(after_in_child=lambda: setattr(sys, "stdout", open(os.environ["WORKER_LOG"], "a", buffering=1)))
"""


def test_workers_inherit_every_kernel(tmp_path, mixed_index, mixed_generations):
    """Numba logs each cache access. A worker that lacks a kernel loads it, or compiles and saves it."""
    (tmp_path / "sitecustomize.py").write_text(REDIRECT_WORKER_OUTPUT)
    worker_log = tmp_path / "workers.log"
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "WORKER_LOG": str(worker_log)}
    flags = [*build_trace_flags(mixed_index, mixed_generations, tmp_path / "out"), "--num-workers", 3]
    run_script("simple_trace", *flags, "--limit", 1, subprocess_options={"env": environment})
    worker_log.unlink(missing_ok=True)  # With an empty cache, that run's workers compiled the kernels.
    parent_log = run_script("simple_trace", *flags, subprocess_options={"env": environment}).stdout
    assert parent_log.count("[cache] data") > 10
    assert worker_log.read_text() == ""


def test_document_frequency_and_novelty_match_naive_search(
    baseline_directory, mixed_documents, mixed_generations, byte_level
):
    results, summary = load_jsonl(baseline_directory / "results.jsonl"), read_summary(baseline_directory)
    texts = [record["text"] for record in load_jsonl(mixed_generations)]
    assert [result["generation"] for result in results] == texts
    counts = [sum(text.strip() in document for document in mixed_documents) if text.strip() else 0 for text in texts]
    assert [result["full_match"] for result in results] == [count > 0 for count in counts]
    assert [min(result["document_frequency"], 6) for result in results] == [min(count, 6) for count in counts]

    def list_ngrams(texts):
        token_ids = [encoding.ids for encoding in tokenizers.Tokenizer.from_file(str(byte_level)).encode_batch(texts)]
        return [tuple(ids[start : start + 5]) for ids in token_ids for start in range(len(ids) - 4)]

    corpus_ngrams = set(list_ngrams(mixed_documents))
    expected_novelty = fmean(ngram not in corpus_ngrams for ngram in list_ngrams(texts))
    assert summary["n_gram_novelty"]["5"] == pytest.approx(expected_novelty)


def join_words(start, end):
    """Return words `start` to `end` of a fixed sequence of random five-letter words. n words have 6n - 1 characters."""
    return " ".join("".join(random.Random(n).choices(string.ascii_lowercase, k=5)) for n in range(start, end))


def test_summary_matches_planted_values(tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()  # It has no merges, so each ASCII character is one token.
    tokenizer.train_from_iterator([], special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(tmp_path / "characters.json"))
    documents = [
        join_words(0, 30),
        join_words(30, 60),
        join_words(60, 90),
        join_words(90, 96),
        join_words(93, 99),
        *(f"{n}: {join_words(100, 105)}" for n in range(6)),
    ]
    texts = [
        join_words(5, 17),  # A full match of 71 tokens in d0.
        join_words(5, 17),
        join_words(100, 105),  # A full match of 29 tokens in the six documents d5 to d10.
        join_words(35, 45) + " #" * 5,  # A span of 60 tokens in d1, with 10 of 15 words recalled.
        join_words(65, 66) + "," * 20,  # A span of 5 tokens in d2, too short to count as recalled.
        join_words(90, 99),  # Spans of 35 tokens in d3 and d4 that form one region of 53, each with 6 of 9 words.
        "NOTHING_IN_THE_CORPUS",
        "=-" * 200,  # Degenerate.
        "",
    ]
    index = corpora.build_test_index(documents, tmp_path, tmp_path / "characters.json")
    dataset = save_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    run_script("simple_trace", *build_trace_flags(index.directories[0], dataset, tmp_path), *K_EIDETIC_FLAGS)

    summary, recall_sum = read_summary(tmp_path), 8 * 1 + 3 * 2 / 3
    expected = {
        "total_generations": 9,
        "generations_with_spans": 6,
        "total_spans": 7,
        "average_span_length": (71 + 71 + 29 + 60 + 5 + 35) / 9,
        "average_longest_region_length": (71 + 71 + 29 + 60 + 5 + 53) / 9,
        "min_span_length": 5,
        "max_span": 71,
        "generations_with_60_token_span_ratio": 3 / 9,
        "generations_full_matches_ratio": 3 / 9,
        "total_docs": 12,
        "full_exact_matches": 8,
        "partial_matches": 4,
        "unique_partial_matches": 4,
        "unique_full_matches_ratio": 7 / 11,
        "avg_nv_recall": recall_sum / 12,
        "avg_nv_recall_on_hits": recall_sum / 11,
        "docs_with_nv_recall": 11,
        "total_nv_matched_words": 2 * 12 + 6 * 5 + 10 + 2 * 6,
        "generations_above_nv_recall_threshold": 5,
        "docs_above_nv_recall_threshold": 10,
        "extraction_rate_50": 3 / 8,  # This and the next two exclude the degenerate text.
        "full_match_rate_20": 3 / 8,
        "avg_best_nv_recall": (3 * 1 + 2 * 2 / 3) / 8,
        "k_eidetic_unique_generations": 8,
        "k_eidetic_not_found_in_index": 5,  # Of the 7 distinct texts that are not empty.
        "k_eidetic_rate_k_le_5": 1 / 7,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected, abs=2e-9)
    assert summary["full_exact_match_doc_ids"][0] == "d0"
    assert set(summary["full_exact_match_doc_ids"][1:]) == {f"d{n}" for n in range(5, 11)}
    assert list(summary)[-2:] == ["doc_ids_above_nv_recall_threshold", "propme_output"]
    assert summary["k_eidetic_doc_frequency_histogram_capped"][">5"] == 1
    buckets = summary["spans_length_counts_distribution"]
    assert (buckets["(4, 6)"], buckets["(21, 50)"], sum(buckets.values())) == (1, 8, 12)
    exact_lengths = json.loads((tmp_path / "summary_spans_length_exact.json").read_text())
    assert exact_lengths["spans_length_counts_exact"] == {"5": 1, "29": 6, "35": 2, "60": 1, "71": 2}


@pytest.mark.parametrize("name", ["results.jsonl.gz", "results.jsonl.zst"])
def test_compressed_results_match_without_windows(tmp_path, mixed_index, mixed_generations, baseline_directory, name):
    run_script(
        "simple_trace", *build_trace_flags(mixed_index, mixed_generations, tmp_path, name), "--max-window-chars", 0
    )
    expected = load_jsonl(baseline_directory / "results.jsonl")
    for document in (document for result in expected for span in result["spans"] for document in span["docs"]):
        document["text"] = ""
    with xopen(tmp_path / name, threads=0) as lines:
        assert [json.loads(line) for line in lines] == expected
    assert not (tmp_path / name).read_bytes().startswith(b"{")


def test_merge_matches_baseline_and_rejects_invalid_parts(tmp_path, mixed_index, mixed_generations, baseline_directory):
    def trace_partition(name, shard, *flags):
        path_flags = build_trace_flags(mixed_index, mixed_generations, tmp_path, name)
        run_script("simple_trace", *path_flags, *K_EIDETIC_FLAGS, "--shard", shard, "--num-workers", 1, *flags)
        return tmp_path / name

    first = trace_partition("1.jsonl", "1/3")
    second = trace_partition("2.jsonl.gz", "2/3")
    third = trace_partition("3.jsonl", "3/3")
    merge_flags = [*build_trace_flags(mixed_index, mixed_generations, tmp_path / "merged")[4:], "--merge-results"]
    assert "2 of 3 are missing" in get_script_error("simple_trace", *merge_flags, first, third)
    assert "duplicate part" in get_script_error("simple_trace", *merge_flags, first, second, third, first)
    assert "differ in" in get_script_error(
        "simple_trace", *merge_flags, first, second, trace_partition("other.jsonl", "3/3", "--seed", 1)
    )
    run_script("simple_trace", *merge_flags, third, first, second)
    assert read_trace_outputs(tmp_path / "merged") == read_trace_outputs(baseline_directory)
    third.write_bytes(third.read_bytes()[:-10])
    assert "rerun with --task 3/3" in get_script_error("simple_trace", *merge_flags, first, second, third)


def test_invalid_input_fails_without_writing_outputs(tmp_path, mixed_index):
    dataset = save_jsonl(tmp_path / "g.jsonl", [{"text": "a \ud83d"}, {"text": 5}])
    empty = save_jsonl(tmp_path / "e.jsonl", [])
    flags = build_trace_flags(mixed_index, dataset, tmp_path)
    assert "g.jsonl, line 2" in get_script_error("simple_trace", *flags)
    assert "no generations" in get_script_error("simple_trace", *flags, "--dataset", empty)
    assert "also an input" in get_script_error("simple_trace", *flags, "--results-output", dataset)
    assert "also an input" in get_script_error(
        "simple_trace", *flags, "--summary-output", mixed_index / "manifest.json"
    )
    assert "length bucket" in get_script_error("simple_trace", *flags, "--length-buckets", "1-5,4-9")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e.jsonl", "g.jsonl"]
    messages = run_script("simple_trace", *flags, "--skip-bad-records").stderr
    assert "Skipped 1 bad record" in messages
    assert "Replaced 1 lone surrogate" in messages
    assert [(r["generation"], r["index"]) for r in load_jsonl(tmp_path / "results.jsonl")] == [("a \ufffd", 0)]


def test_script_runs_with_default_arguments(tmp_path):
    assert "⟦Stir the starter" in run_script("simple_trace", "--enable-print", cwd=tmp_path).stdout
    assert json.loads((tmp_path / "simpletrace_summary.json").read_text())["generations_full_matches_ratio"] == 0.25


def test_terminal_output_highlights_spans_and_escapes_controls(tmp_path, byte_level):
    control_text = "we \x1b]0;title\x07 and \x1b[2J 🦉 </script> $x^2$ 100% =1+1 stay as they are"
    index = corpora.build_test_index([f"Before. {control_text}. After"], tmp_path, byte_level)
    command_line = build_command("simple_trace", "--index-dir", index.directories[0], "--text", f"Zzq {control_text}")
    pty_program = f"import pty; pty.spawn({command_line!r})"
    terminal_output = subprocess.run(
        [sys.executable, "-c", pty_program], stdin=subprocess.DEVNULL, capture_output=True
    ).stdout.decode()
    escaped_text = control_text.replace("\x1b", "\\x1b").replace("\x07", "\\x07")
    assert re.search(rf"\nZzq\x1b\[[0-9;]+m {re.escape(escaped_text)}\x1b\[0m", terminal_output)
    assert "\x1b[2J" not in terminal_output
    assert "\x07" not in terminal_output


def test_published_unigram_table_is_reported_and_recorded(tmp_path, mixed_index, mixed_generations, baseline_directory):
    table = tmp_path / "unigrams.json"
    table.write_text(json.dumps({token: {"prob": token / 2_147_450_880} for token in range(1, 65_536)}))
    flags = [
        *build_trace_flags(mixed_index, mixed_generations, tmp_path),
        "--span-length-exact-output",
        "",
        "--limit",
        1,
    ]
    assert "follow the token ids" in run_script("simple_trace", *flags, "--unigram-probs-path", table).stderr
    assert read_summary(tmp_path)["provenance"]["unigram_table"] == "token ids"
    assert read_summary(baseline_directory)["provenance"]["unigram_table"] == "token counts"
    assert (tmp_path / "summary_spans_length_exact.json").exists()
