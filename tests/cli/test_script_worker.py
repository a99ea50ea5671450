"""The worker process that runs the steps of an experiment."""

import sys
from contextlib import closing

import pytest

from propme.cli.script_worker import ScriptWorker


@pytest.fixture
def run_code(tmp_path):
    """A function that runs Python source as a script in one real worker, and returns its exit status."""

    def run_code(code, *arguments, resource="an index"):
        (tmp_path / "script.py").write_text(f"import os, sys\n{code}\n")
        return worker.run(tmp_path / "script.py", list(arguments), resource)

    with closing(ScriptWorker(sys.executable, {"GREETING": "hello"})) as worker:
        yield run_code


def test_worker_returns_each_exit_status(run_code, capfd):
    codes = ["pass", "sys.exit(3)", "pass", "sys.exit()", "sys.exit(256)", "sys.exit('no such model')"]
    assert [run_code(code) for code in codes] == [0, 3, 0, 0, 1, 1]
    assert capfd.readouterr().err == "256\nno such model\n"


def test_worker_restarts_after_crash_or_new_resource(run_code, capfd):
    print_pid = "print(os.getpid(), os.environ['GREETING'], *sys.argv[1:]); sys.exit()"
    assert [run_code(print_pid, "a b"), run_code(print_pid, "a b"), run_code("os._exit(0)")] == [0, 0, 1]
    assert [run_code(print_pid, "a b"), run_code(print_pid, "a b", resource="a model")] == [0, 0]
    pids, texts = zip(*(line.split(" ", 1) for line in capfd.readouterr().out.splitlines()), strict=True)
    assert (pids[0] == pids[1], len(set(pids)), set(texts)) == (True, 3, {"hello a b"})
