"""Helpers that run the stage scripts and read their outputs."""

import gc
import importlib.util
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from propme.cli.script_worker import ScriptWorker

ROOT = Path(__file__).resolve().parents[2]
# Third-party texts and the gated Llama-2 tokenizer cannot be committed. CI sets this to a directory with them.
TEST_DATA_DIRECTORY = Path(os.environ.get("PROPME_TEST_MATERIAL", "none"))
needs_test_data = pytest.mark.skipif(not TEST_DATA_DIRECTORY.is_dir(), reason="PROPME_TEST_MATERIAL is not a directory")
needs_infini_gram = pytest.mark.skipif(not importlib.util.find_spec("infini_gram"), reason="needs infini-gram")


def build_command(script, *arguments):
    """Return the command line of `script`, given by its stem: `build_command("simple_trace", "--limit", 5)`."""
    (path,) = [*ROOT.glob(f"0*/{script}.py"), *ROOT.glob(f"memorization_experiment/**/{script}.py")]
    return [sys.executable, str(path), *map(str, arguments)]


def _run_as_main(path, arguments):
    """Run the script at `path` as `__main__` in this process, and return its exit status."""
    gc_thresholds, sigterm_handler = gc.get_threshold(), signal.getsignal(signal.SIGTERM)
    gc.freeze()  # Otherwise each collection in the script traverses the objects of every imported module.
    try:
        with mock.patch.multiple(sys, argv=[str(path), *arguments], path=[str(Path(path).parent), *sys.path]):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            sys.stderr.write(f"{system_exit.code}\n")
            return 1
        return system_exit.code or 0
    finally:  # Undo the process-wide settings of `run_main`.
        gc.unfreeze()
        gc.set_threshold(*gc_thresholds)
        signal.signal(signal.SIGTERM, sigterm_handler)
    return 0


def run_script_unchecked(script, *arguments, cwd=".", subprocess_options=None):
    """Run `script` in `cwd`, and return its exit status and output as a `CompletedProcess`.

    The script, and each step that it starts, runs in this process, which saves importing numba and torch again. Pass
    `subprocess_options`, even an empty dict, to test a real process. They go to `subprocess.run`.
    """
    command = build_command(script, *arguments)
    if subprocess_options is not None:
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, **subprocess_options)
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as stdout,
        tempfile.TemporaryFile("w+", encoding="utf-8") as stderr,
        chdir(cwd),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.object(ScriptWorker, "run", lambda _, path, step_arguments, __: _run_as_main(path, step_arguments)),
    ):
        status = _run_as_main(command[1], command[2:])
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def run_script(script, *arguments, **options):
    """Run `script`, assert that it exits with status 0, and return the completed process."""
    result = run_script_unchecked(script, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def get_script_error(script, *arguments, **options):
    """Run `script`, assert that it fails without a traceback, and return its single error line."""
    result = run_script_unchecked(script, *arguments, **options)
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return line


def save_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def build_trace_flags(index, dataset, directory, results="results.jsonl"):
    outputs = ["--results-output", directory / results, "--summary-output", directory / "summary.json"]
    return ["--index-dir", index, "--dataset", dataset, *outputs]


def read_trace_outputs(directory):
    """Return the content of each file in `directory` by name, with the directory's own path removed."""
    return {
        path.name: path.is_file() and path.read_bytes().replace(bytes(directory), b"") for path in directory.iterdir()
    }
