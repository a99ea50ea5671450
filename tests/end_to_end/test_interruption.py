"""Tests that a command resumed after a kill or a full disk gives the output of an uninterrupted run."""

import corpora
import pytest
from corpora import read_directory
from helpers import build_trace_flags, read_trace_outputs, run_script, save_jsonl
from process_helpers import get_full_disk_error, interrupt_script

import propme

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture(scope="module")
def build_flags(large_corpus, byte_level):
    return ["--data-dir", large_corpus, "--tokenizer", byte_level, "--shards", 4, "--cpus", 2, "--save-dir"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interrupt_mode", "pattern", "count"),
    [
        ("worker", "part-*", 1),
        ("worker", "part-*", 3),
        ("parent", "part-*", 1),
        ("ctrl-c", "part-*", 2),
        ("parent", ".draft-*/new/tokenized.0", 1),
        ("parent", "shard-*", 2),
        ("ctrl-c", "shard-*", 1),
    ],
)
def test_build_index_resumes_after_interruption(tmp_path, build_flags, large_index, interrupt_mode, pattern, count):
    work_directory = tmp_path / ".unfinished"
    interrupt_script(
        interrupt_mode, lambda: len([*work_directory.glob(pattern)]) >= count, "build_index", *build_flags, tmp_path
    )
    assert [path.name for path in tmp_path.iterdir()] == [".unfinished"]
    with pytest.raises(propme.PropMeError, match="unfinished"):
        propme.Index(tmp_path)
    shard_mtimes = {path.name: path.stat().st_mtime_ns for path in work_directory.glob("shard-*/table.*")}
    run_script("build_index", *build_flags, tmp_path)
    assert read_directory(tmp_path) == read_directory(large_index)
    assert shard_mtimes == {name: (tmp_path / name).stat().st_mtime_ns for name in shard_mtimes}


def test_build_index_keeps_old_index_on_full_disk(tmp_path, build_flags, large_index, byte_level, monkeypatch):
    old_index = corpora.build_test_index(["an older corpus"], tmp_path, byte_level).directories[0]
    flags, table_size = [*build_flags, old_index, "--overwrite"], (large_index / "table.0").stat().st_size
    for chunk_bytes, failing_stage in ((1 << 20, "part"), (64 << 10, "shard")):
        monkeypatch.setattr("propme.corpus.chunks._CHUNK_BYTES_RANGE", (chunk_bytes, chunk_bytes))
        error = get_full_disk_error(table_size - 1, "build_index", *flags)
        assert f"File too large: {old_index}/.unfinished/{failing_stage}-" in error
        assert propme.Index(old_index).documents == 1
    run_script("build_index", *flags)
    assert read_directory(old_index) == read_directory(large_index)


def prepare_trace(directory, index, documents, batch_count):
    """Trace `batch_count` batches without interruption. Return the flags of a second run, and the expected files."""
    texts = corpora.sample_queries(documents, 64 * batch_count, seed=5)
    dataset = save_jsonl(directory / "texts.jsonl", [{"text": text} for text in texts])
    run_script("simple_trace", *build_trace_flags(index, dataset, directory / "expected"), "--num-workers", 1)
    (directory / "actual").mkdir()
    flags = [*build_trace_flags(index, dataset, directory / "actual"), "--num-workers", 2]
    return flags, read_trace_outputs(directory / "expected")


def count_completed_batches(directory):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("*.unfinished-*/journal.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("interrupt_mode", ["parent", "worker", "ctrl-c"])
def test_trace_resumes_after_interruption(tmp_path, mixed_index, mixed_documents, interrupt_mode):
    flags, expected_files = prepare_trace(tmp_path, mixed_index, mixed_documents, batch_count=30)
    directory = tmp_path / "actual"
    (directory / "results.jsonl").write_text("earlier results")
    for _ in range(2):
        target_count = count_completed_batches(directory) + 2
        interrupt_script(
            interrupt_mode,
            lambda count=target_count: count_completed_batches(directory) >= count,
            "simple_trace",
            *flags,
        )
        assert (directory / "results.jsonl").read_text() == "earlier results"
        assert not (directory / "summary.json").exists()
    (partial_path,) = directory.glob("*.unfinished-*/results.jsonl")
    with partial_path.open("r+b") as file:
        file.write(b"!")  # This byte survives only if completed batches are reused.
    with partial_path.with_name("journal.jsonl").open("ab") as file:
        file.write(b"[123,[[")  # A truncated journal entry.
    run_script("simple_trace", *flags)
    assert read_trace_outputs(directory) == expected_files | {
        "results.jsonl": b"!" + expected_files["results.jsonl"][1:]
    }


def test_trace_journal_survives_full_disk_and_changed_flags(tmp_path, mixed_index, mixed_documents):
    flags, expected_files = prepare_trace(tmp_path, mixed_index, mixed_documents, batch_count=6)
    directory = tmp_path / "actual"
    error = get_full_disk_error(len(expected_files["results.jsonl"]) // 2, "simple_trace", *flags)
    assert f"File too large: {directory}" in error
    completed_count = count_completed_batches(directory)
    run_script("simple_trace", *flags, "--match-mode", "text")
    assert b'"match_mode":"mixed"' not in (directory / "results.jsonl").read_bytes()
    assert count_completed_batches(directory) == completed_count > 0
    run_script("simple_trace", *flags)
    assert read_trace_outputs(directory) == expected_files
