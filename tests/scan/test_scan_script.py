"""Tests of simple_trace.py --corpus with multiple inputs, distributed execution and interruptions."""

import json

import pytest
from helpers import (
    TEST_DATA_DIRECTORY,
    get_script_error,
    load_jsonl,
    needs_test_data,
    read_trace_outputs,
    run_script,
    save_jsonl,
)
from process_helpers import interrupt_script, run_job_array
from scan_equality import assert_matches_index_results

import propme

pytestmark = pytest.mark.usefixtures("small_chunks")


def build_output_flags(directory):
    return ["--results-output", directory / "results.jsonl", "--summary-output", directory / "summary.json"]


@pytest.fixture(scope="module")
def flags(large_corpus, byte_level, mixed_generations):
    corpus = ["--corpus", large_corpus, "--tokenizer-model", byte_level]
    return [*corpus, "--dataset", mixed_generations, "--limit", 150, "--mem", 2]


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory, flags):
    directory = tmp_path_factory.mktemp("expected")
    run_script("simple_trace", *flags, *build_output_flags(directory), "--num-workers", 1)
    return read_trace_outputs(directory)


def test_scan_resumes_after_kill_at_each_step(tmp_path, flags, expected_files, monkeypatch):
    monkeypatch.setattr("propme.scan.first_pass._MAX_TASK_BYTES", 1)  # Tasks remain after the first checkpoint.
    command = ["simple_trace", *flags, *build_output_flags(tmp_path), "--num-workers", 2]

    def interrupt_after_file(mode, pattern):
        def has_file():
            return any(path.stat().st_size for path in tmp_path.glob(f"*.unfinished-*/{pattern}"))

        interrupt_script(mode, has_file, *command)

    interrupt_after_file("worker", "*/state-*")
    interrupt_after_file("parent", "totals.zst")
    (state,) = tmp_path.glob("*/*/state-*")
    checkpoint_mtime = state.stat().st_mtime_ns
    interrupt_after_file("parent", "journal.jsonl")
    assert state.stat().st_mtime_ns == checkpoint_mtime
    run_script(*command)
    assert read_trace_outputs(tmp_path) == expected_files


def test_scan_tolerates_dask_worker_failure(tmp_path, flags, expected_files, cluster):
    _, run_and_kill_worker = cluster
    run_and_kill_worker("simple_trace", *flags, *build_output_flags(tmp_path))
    assert read_trace_outputs(tmp_path) == expected_files


def test_scan_completes_missing_array_job(tmp_path, flags, expected_files):
    arguments = [*flags, *build_output_flags(tmp_path / "out"), "--num-workers", 1]
    run_job_array(tmp_path, "03_tracing/scan.sbatch", arguments, [1, 3], first_task_id=1, task_count=3)
    assert sorted(path.name for path in tmp_path.glob("out/*/*/state-*")) == ["state-1-of-3.zst", "state-3-of-3.zst"]
    run_script("simple_trace", *arguments)
    assert read_trace_outputs(tmp_path / "out") == expected_files


def test_scan_runs_all_jobs_in_jobs_file(tmp_path, byte_level):
    story = "The keeper of the lighthouse counted forty ships before the fog came in from the north."
    save_jsonl(tmp_path / "corpus.jsonl", [{"body": story}, {"body": f"Again: {story}"}, {"body": "Tell me a joke."}])
    save_jsonl(tmp_path / "generic.jsonl", [{"prompt": prompt, "text": story} for prompt in ("me a joke", "Sing.")])
    save_jsonl(tmp_path / "prefix.jsonl", [{"prompt": story[:21], "text": story[21:]}])
    save_jsonl(
        tmp_path / "prefixes.jsonl",
        [{"text": story[:21], "continuation": continuation} for continuation in (story[21:50], "?")],
    )
    jobs = [
        {"dataset": f"{name}.jsonl", "results_output": f"{name}/r.jsonl", "summary_output": f"{name}/s.json"}
        for name in ("generic", "prefix")
    ]
    counting_job = {"prefixes": "prefixes.jsonl", "counted_output": "counted.jsonl"}
    save_jsonl(tmp_path / "jobs.jsonl", [jobs[0] | {"unseen_prompts": True}, jobs[1], counting_job])
    corpus_flags = ["--corpus", "corpus.jsonl", "--corpus-text-field", "body", "--tokenizer-model", byte_level]
    stderr = run_script("simple_trace", *corpus_flags, "--jobs", "jobs.jsonl", cwd=tmp_path).stderr
    assert "Excluded 1 text(s)" in stderr
    assert [(line["prompt"], line["row"]) for line in load_jsonl(tmp_path / "generic/r.jsonl")] == [("Sing.", 2)]
    summary = json.loads((tmp_path / "generic/s.json").read_text())
    assert (summary["total_generations"], summary["provenance"]["seen_in_corpus"]) == (1, 1)
    assert [line["document_frequency"] for line in load_jsonl(tmp_path / "prefix/r.jsonl")] == [2]
    assert [line["copies"] for line in load_jsonl(tmp_path / "counted.jsonl")] == [2, 0]
    assert not list(tmp_path.glob("*/*.unfinished-*"))


def test_scan_rejects_invalid_flags(tmp_path, byte_level):
    texts = save_jsonl(tmp_path / "texts.jsonl", [{"text": "a text"}])
    assert "--index-dir cannot be used with --corpus" in get_script_error(
        "simple_trace", "--corpus", tmp_path, "--index-dir", tmp_path
    )
    assert "--jobs requires --corpus" in get_script_error("simple_trace", "--index-dir", tmp_path, "--jobs", texts)
    assert "requires --mem" in get_script_error("simple_trace", "--corpus", tmp_path, "--shard", "1/2")
    corpus_flags = ["--corpus", tmp_path, "--tokenizer-model", byte_level]
    assert "part of the corpus" in get_script_error("simple_trace", *corpus_flags, "--dataset", texts, cwd=tmp_path)


@needs_test_data
@pytest.mark.parametrize("mode", ["mixed", "text"])
def test_scan_matches_index_on_reference_cases(tmp_path, mode):
    cases, tokenizer = TEST_DATA_DIRECTORY / "cases/tracing", TEST_DATA_DIRECTORY / "tokenizers/llama-2"
    index = propme.build_index(cases / "corpus.jsonl.gz", tmp_path / "index", tokenizer, shards=1)
    common_flags = ["--dataset", cases / "generations.jsonl", "--is-jsonl", "--match-mode", mode]
    common_flags += ["--tokenizer-model", tokenizer]
    run_script(
        "simple_trace", *common_flags, "--index-dir", tmp_path / "index", *build_output_flags(tmp_path / "indexed")
    )
    run_script(
        "simple_trace", *common_flags, "--corpus", cases / "corpus.jsonl.gz", *build_output_flags(tmp_path / "scanned")
    )
    results, expected = (load_jsonl(tmp_path / name / "results.jsonl") for name in ("scanned", "indexed"))
    assert_matches_index_results(results, expected, index, 10)
    # A leak's context ends with its window, whose size depends on the sampled hits.
    leaks, expected_leaks = (
        [
            leak | {"doc_before": leak["doc_before"][-20:], "doc_after": leak["doc_after"][:20]}
            for result in group
            for leak in result["leaks"]
        ]
        for group in (results, expected)
    )
    assert leaks == expected_leaks
