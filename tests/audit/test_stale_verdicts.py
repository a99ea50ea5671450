"""A verdict is deleted when its inputs change, and is written atomically."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from audit_helpers import STOCK_REPLY, call_runner, run_audit
from chat_models import make_conversation
from fake_chat_server import run_fake_chat_server
from generation_helpers import call_main
from helpers import save_jsonl

from propme.errors import PropMeError
from propme.runtime import fs

VERDICT_FILES = {"verdict.json", "records.csv", "report.html", "report_figures.html"}


def save_data(path, record_count):
    return save_jsonl(
        path, [{"messages": make_conversation(f"When, for {n}?", STOCK_REPLY)} for n in range(record_count)]
    )


@pytest.fixture(scope="module")
def server():
    """Yields the server's address, and a list of functions that it calls before its next reply."""
    callbacks = []

    def get_reply(_):
        for callback in [callbacks.pop() for _ in callbacks[:1]]:
            callback()
        return STOCK_REPLY

    with run_fake_chat_server({"tuned": get_reply}) as (url, _):
        yield url, callbacks


@pytest.fixture(scope="module")
def finished_audit(tmp_path_factory, server, byte_level):
    directory = tmp_path_factory.mktemp("finished")
    flags = ["--model", "tuned", "--api-base", server[0], "--tokenizer-model", byte_level]
    flags += ["--data", save_data(directory / "project/train.jsonl", 8)]
    assert run_audit(directory / "project/out", *flags)["verdict"] == "pass"
    shutil.copytree(directory / "project", directory / "backup")
    return directory, [*flags, "--num-prompts", 30]


@pytest.fixture
def flags(finished_audit, monkeypatch):
    """The flags of an audit that has passed. The working directory has its train.jsonl and its output, out/."""
    directory, flags = finished_audit
    shutil.rmtree(directory / "project")
    monkeypatch.chdir(shutil.copytree(directory / "backup", directory / "project"))
    return [*flags, "--output-dir", "out"]


def list_verdict_files(directory="out"):
    return {path.name for path in Path(directory).rglob("*")} & VERDICT_FILES


def read_tree(directory):
    return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*")}


def test_bad_flag_deletes_verdict(flags):
    assert list_verdict_files() == VERDICT_FILES
    with pytest.raises(SystemExit, match="2"):
        call_runner("audit", *flags, "--budget", 0)
    assert list_verdict_files() == set()


def test_dry_run_prints_no_verdict_and_writes_nothing(flags, finished_audit, capsys):
    before = read_tree(finished_audit[0])
    assert call_runner("audit", *flags, "--dry-run") == 0
    assert call_runner("audit", *flags, "--dry-run", "--output-dir", "new") == 0
    output = capsys.readouterr().out
    assert "Verdict" not in output
    assert "# Up to date: " in output
    assert "generate_vllm.py" in output
    assert read_tree(finished_audit[0]) == before


def test_scores_that_server_cannot_give_are_stale_on_another(flags, capsys):
    call_runner("audit", *flags, "--dry-run")
    assert "/score_records.py " not in capsys.readouterr().out
    call_runner("audit", *flags, "--dry-run", "--api-base", "http://127.0.0.1:1/v1")
    output = capsys.readouterr().out
    assert "/score_records.py " in output
    assert "/generate_vllm.py " not in output


def test_failed_run_on_new_data_deletes_verdict(flags, finished_audit):
    save_data(finished_audit[0] / "project/train.jsonl", 9)
    with pytest.raises(PropMeError, match="absent"):
        call_runner("run_memorization_experiments", "out/run.toml", "--output-dir", "out", "--model", "absent")
    assert list_verdict_files("out/run") == set()


def test_data_replaced_during_generation_gives_no_verdict(flags, finished_audit, server):
    server[1].append(lambda: save_data(finished_audit[0] / "project/train.jsonl", 9))
    with pytest.raises(PropMeError, match="if the data has changed since"):
        call_runner("audit", *flags, "--num-prompts", 31)
    assert list_verdict_files() == set()


def test_changed_weights_give_no_verdict(flags, finished_audit):
    project = finished_audit[0] / "project"
    (project / "model").mkdir()
    (project / "model/model.safetensors").write_bytes(b"retrained")
    generations_path = project / "out/run/model-on-data/generic/generic_generations.json"
    content = json.loads(generations_path.read_bytes())
    content["config"] |= {"model": str(project / "model"), "weights": "files-0123456789abcdef"}
    generations_path.write_text(json.dumps(content))
    with pytest.raises(PropMeError, match="have changed since"):
        call_main(
            "make_verdict", "--run-dir", "out/run/model-on-data", "--index-dir", *project.glob("out/indexes/data-*")
        )
    assert not (project / "out/run/model-on-data/verdict.json").exists()


def test_full_disk_leaves_no_partial_output(flags, finished_audit, monkeypatch):
    output_directory, write_chunks = finished_audit[0] / "project/out", fs.write_chunks

    def write_half_of_report(path, chunks, **options):
        if path.suffix == ".html" and path.parent.parent == output_directory:
            path.write_bytes(b"<html>")
            raise OSError(errno.ENOSPC, "No space left on device")
        write_chunks(path, chunks, **options)

    monkeypatch.setattr(fs, "write_chunks", write_half_of_report)
    with pytest.raises(OSError, match=r"out/report\.html"):
        call_runner("audit", *flags)
    assert {path.name for path in output_directory.iterdir()} == {"audit.log", "indexes", "run", "run.toml"}
