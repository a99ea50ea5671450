"""Tests that a Dask cluster on the loopback address and job arrays give the output of a local run."""

import corpora
import pytest
from corpora import read_directory
from helpers import build_trace_flags, get_script_error, read_trace_outputs, run_script, save_jsonl
from process_helpers import run_job_array

import propme

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.slow
def test_build_index_survives_cluster_worker_failure(tmp_path, cluster, large_corpus, large_index, byte_level):
    address, run_with_worker_failure = cluster
    flags = ["--data-dir", large_corpus, "--tokenizer", byte_level, "--shards", 4, "--save-dir"]
    run_script("build_index", *flags, tmp_path / "healthy", "--scheduler", address)
    run_with_worker_failure("build_index", *flags, tmp_path / "degraded")
    assert read_directory(tmp_path / "healthy") == read_directory(tmp_path / "degraded") == read_directory(large_index)


@pytest.mark.slow
def test_trace_survives_cluster_worker_failure(tmp_path, cluster, mixed_index, mixed_documents):
    address, run_with_worker_failure = cluster
    texts = save_jsonl(
        tmp_path / "texts.jsonl", [{"text": text} for text in corpora.sample_queries(mixed_documents, 1000, 0)]
    )
    local, healthy, degraded = (
        build_trace_flags(mixed_index, texts, tmp_path / name) for name in ("local", "healthy", "degraded")
    )
    run_script("simple_trace", *local)
    run_script("simple_trace", *healthy, "--scheduler", address)
    run_with_worker_failure("simple_trace", *degraded)
    assert (
        read_trace_outputs(tmp_path / "healthy")
        == read_trace_outputs(tmp_path / "degraded")
        == read_trace_outputs(tmp_path / "local")
    )


def test_build_index_array_runs_sequentially(tmp_path, large_corpus, large_index, byte_level):
    flags = ["--data-dir", large_corpus, "--tokenizer", byte_level, "--shards", 4, "--save-dir", tmp_path]
    flags += ["--workers", 2]
    for _ in range(2):
        assert "Worker 1 is done" in run_script("build_index", *flags, "--worker_id", 1).stderr
    with pytest.raises(propme.PropMeError, match="missing workers"):
        propme.Index(tmp_path)
    assert "other input or flags" in get_script_error("build_index", *flags, "--worker_id", 0, "--shards", 6)
    run_script("build_index", *flags, "--worker_id", 0)
    assert read_directory(tmp_path) == read_directory(large_index)


@pytest.mark.slow
def test_sbatch_examples_run_concurrently(tmp_path, large_corpus, large_index, byte_level, mixed_generations):
    flags = ["--data-dir", large_corpus, "--tokenizer", byte_level, "--shards", 4, "--save-dir", tmp_path / "index"]
    run_job_array(tmp_path, "01_indexing/array.sbatch", flags, range(3), first_task_id=0, task_count=3)
    assert read_directory(tmp_path / "index") == read_directory(large_index)
    arguments = [tmp_path / "parts", "--index-dir", large_index, "--dataset", mixed_generations]
    run_job_array(tmp_path, "03_tracing/array.sbatch", arguments, range(1, 4), first_task_id=1, task_count=3)
    merged, local = (build_trace_flags(large_index, mixed_generations, tmp_path / name) for name in ("merged", "local"))
    run_script("simple_trace", *merged[4:], "--merge-results", *tmp_path.glob("parts/*.zst"))
    run_script("simple_trace", *local)
    assert read_trace_outputs(tmp_path / "merged") == read_trace_outputs(tmp_path / "local")
