"""Repeated and concurrent builds: locking, repair of corrupt files, and reuse of completed work."""

import errno
import fcntl
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import corpora
import pytest
from corpora import read_directory
from helpers import ROOT, save_jsonl

import propme
from propme import PropMeError
from propme.config.indexing import BuildOptions
from propme.corpus import chunks
from propme.index.build import builder, locking, tokenize
from propme.index.build.builder import build_index


@pytest.fixture
def project(tmp_path, byte_level, monkeypatch):
    """A project directory whose corpus is split into several chunks."""
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (2000, 2000))
    save_jsonl(tmp_path / "project/data/a.jsonl", [{"text": text[:700]} for text in corpora.get_texts("prose")[:24]])
    shutil.copy(byte_level, tmp_path / "project/tokenizer.json")
    return tmp_path / "project"


def build_project(project, on_wait=lambda: None, **options):
    options = BuildOptions(str(project / "tokenizer.json"), **{"cpus": 1, "shards": 2, **options})
    return build_index([project / "data"], project / "index", options, on_wait)


def build_until_shard_stage(project, monkeypatch):
    def raise_interrupt(task):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "write_shard", raise_interrupt)
        build_project(project)


def record_calls(module, name, monkeypatch):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def build_expected_files(project):
    """Return the files of an uninterrupted build, and delete the index."""
    build_project(project)
    files = read_directory(project / "index")
    shutil.rmtree(project / "index")
    return files


@pytest.mark.parametrize(
    ("first_options", "second_options", "is_up_to_date"),
    [
        ({}, {}, True),
        ({}, {"workers": 2}, True),
        ({"workers": 2}, {}, False),
        ({}, {"shards": 3, "overwrite": True}, False),
    ],
)
def test_concurrent_build_waits_for_lock(project, monkeypatch, first_options, second_options, is_up_to_date):
    monkeypatch.setattr(locking, "_LOCK_TIMEOUT_SECONDS", 0.05)
    first_is_sorting, second_waits, write_shard = threading.Event(), threading.Event(), builder.write_shard

    def write_shard_when_released(task):
        first_is_sorting.set()
        assert second_waits.wait(20)
        write_shard(task)

    monkeypatch.setattr(builder, "write_shard", write_shard_when_released)
    with ThreadPoolExecutor() as executor:
        first_future = executor.submit(build_project, project, **first_options)
        assert first_is_sorting.wait(20)
        second_report = build_project(project, second_waits.set, **second_options)
        assert not first_future.result().is_up_to_date
    assert second_report.is_up_to_date == is_up_to_date
    index = propme.Index(project / "index")
    assert (index.documents, len(index.shards)) == (24, second_options.get("shards", 2))
    assert not list((project / "index").glob(".*"))


def test_array_jobs_run_concurrently(project, monkeypatch):
    expected, both_are_sorting, write_shard = build_expected_files(project), threading.Barrier(2), builder.write_shard
    monkeypatch.setattr(builder, "write_shard", lambda task: (both_are_sorting.wait(20), write_shard(task)))
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda worker_id: build_project(project, workers=2, worker_id=worker_id), range(2)))
    assert read_directory(project / "index") == expected


def test_build_succeeds_without_file_locks(project, monkeypatch):
    def raise_no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    expected = build_expected_files(project)
    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    build_project(project)
    assert read_directory(project / "index") == expected


def test_build_never_overwrites_external_index(project):
    original_files = read_directory(corpora.write_foreign_index(project / "index", [[[1, 2, 3]]]))
    for _ in range(2):
        with pytest.raises(PropMeError, match="already contains"):
            build_project(project, overwrite=True)
    assert read_directory(project / "index") == original_files


@pytest.mark.parametrize(
    ("name", "corruption"),
    [
        ("tokenizer.json", "missing"),
        ("tokenizer.json", "zeroed"),
        ("tokenizer.json", "replaced"),
        ("keys.1", "zeroed"),
        ("keys.1", "replaced"),
        ("table.1", "zeroed"),
        ("unigram.1", "zeroed"),
    ],
)
def test_rebuild_repairs_corrupt_files(project, trained_tokenizers, name, corruption):
    build_project(project)
    directory, path = project / "index", project / "index" / name
    expected_files, original_mtime = read_directory(directory), (directory / "table.0").stat().st_mtime_ns
    path.unlink()
    if corruption != "missing":
        path.write_bytes(
            bytes(len(expected_files[name]))
            if corruption == "zeroed"
            else trained_tokenizers["sentencepiece"].read_bytes()
        )
    with pytest.raises(PropMeError, match=str(path)):
        propme.trace(propme.Index(directory), "any text")
    report = build_project(project)
    assert read_directory(directory) == expected_files
    if name in ("tokenizer.json", "keys.1"):
        assert report.repaired_paths == [path]
        assert (directory / "table.0").stat().st_mtime_ns == original_mtime


def test_build_reuses_work_after_directory_rename(project, monkeypatch):
    build_until_shard_stage(project, monkeypatch)
    read_calls = record_calls(tokenize, "read_documents", monkeypatch)
    moved = project.rename(project.with_name("moved"))
    assert build_project(moved).manifest.documents == 24
    assert build_project(moved.rename(project.with_name("moved again"))).is_up_to_date
    assert not read_calls


def test_build_indexes_files_with_identical_signatures(tmp_path, byte_level, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (10, 10))
    paths = [save_jsonl(tmp_path / word / "a.jsonl", [{"text": word}]) for word in ("one", "two")]
    for path in paths:
        os.utime(path, (1, 1))
    index = propme.build_index(paths, tmp_path / "index", byte_level, cpus=1)
    assert [index.tokenizer.decode(index.document(n).ids) for n in range(2)] == ["one", "two"]


def test_line_counts_are_reused_across_jobs(project, monkeypatch):
    count_calls = record_calls(chunks, "count_lines", monkeypatch)
    build_until_shard_stage(project, monkeypatch)
    for worker_id in range(2):
        build_project(project, workers=2, worker_id=worker_id)
    assert len(count_calls) > 2
    assert sum(chunk.size for (chunk,) in count_calls) == (project / "data/a.jsonl").stat().st_size
    shards = propme.Index(project / "index").shards
    assert [shard.read_metadata(n)["linenum"] for shard in shards for n in range(shard.document_count)] == list(
        range(24)
    )


@pytest.mark.parametrize("pattern", ["lines-*", "part-*/part.json", "part-*/tokenized", "part-*/metaoff", "encoder-*"])
def test_build_regenerates_truncated_scratch_files(project, monkeypatch, pattern):
    expected = build_expected_files(project)
    build_until_shard_stage(project, monkeypatch)
    next((project / "index/.unfinished").glob(pattern)).write_bytes(b"")
    build_project(project)
    assert read_directory(project / "index") == expected


def test_format_1_index_is_up_to_date(tmp_path):
    """Release 0.1.0 computed this fingerprint for this corpus and mtime, with the stored index's tokenizer."""
    directory = shutil.copytree(ROOT / "tests/stored/1/index", tmp_path / "index")
    data = save_jsonl(tmp_path / "data/a.jsonl", [{"text": "one two"}])
    os.utime(data, (1, 1))
    manifest = json.loads((directory / "manifest.json").read_text()) | {"input_fingerprint": "7b456e3ebb563b14"}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    original_files = read_directory(directory)
    assert build_index([data.parent], directory, BuildOptions(str(directory / "tokenizer.json"))).is_up_to_date
    assert read_directory(directory) == original_files


@pytest.mark.parametrize(
    ("name", "content", "v1_fingerprint"),
    [
        ("a.txt", b"one\r\n<|endoftext|>\r\ntwo", "c590d53853c067fe"),
        ("a.csv", b'text\r\n"one\r\ntwo"\r\n', "4437edf463e4007b"),
    ],
)
def test_format_1_index_is_stale_after_reader_change(tmp_path, name, content, v1_fingerprint):
    """Release 0.1.0 computed these fingerprints for these files."""
    directory = shutil.copytree(ROOT / "tests/stored/1/index", tmp_path / "index")
    (tmp_path / name).write_bytes(content)
    os.utime(tmp_path / name, (1, 1))
    manifest = json.loads((directory / "manifest.json").read_text()) | {"input_fingerprint": v1_fingerprint}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(PropMeError, match="--overwrite"):
        build_index([tmp_path / name], directory, BuildOptions(str(directory / "tokenizer.json")))
