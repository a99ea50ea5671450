"""Run scripts in forked processes, to limit their resources or to interrupt them at a chosen point.

A forked process receives real signals and limits. It inherits the loaded modules and kernels, and any monkeypatches.
"""

import multiprocessing
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, build_command

from propme.corpus import chunks

_TIMEOUT_SECONDS = 300
_EXIT_STATUSES = {"worker": 1, "parent": -signal.SIGKILL, "ctrl-c": 130}


def run_forked(function, argv):
    """Call `function` in a forked process with `argv`, wait until it and its workers exit, and return the result."""
    reader, writer = socket.socketpair()

    def run_child():
        sys.argv, sys.stderr = list(map(str, argv)), writer.makefile("w")
        sys.stderr.reconfigure(line_buffering=True)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_child)
    with writer:
        process.start()
    reader.settimeout(_TIMEOUT_SECONDS)
    try:
        with reader, reader.makefile() as stream:
            stderr = stream.read()  # Returns only when every worker has closed the socket.
        process.join()
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(argv, process.exitcode, None, stderr)


def _run_forked_script(prepare_process, script, *arguments):
    argv = build_command(script, *arguments)[1:]

    def run_main():
        prepare_process()
        sys.path.insert(0, str(Path(argv[0]).parent))
        runpy.run_path(argv[0], run_name="__main__")

    return run_forked(run_main, argv)


def run_with_limit(resource_id, limit, script, *arguments):
    """Run `script` with the resource limit `limit`, and return the completed process."""
    return _run_forked_script(lambda: resource.setrlimit(resource_id, (limit, limit)), script, *arguments)


def get_full_disk_error(max_file_size, script, *arguments):
    """Run `script` with files limited to `max_file_size` bytes, assert that it fails, and return its error line."""
    result = run_with_limit(resource.RLIMIT_FSIZE, max_file_size, script, *arguments)
    assert result.returncode == 1, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return line


def interrupt_script(mode, should_interrupt, script, *arguments):
    """Run `script`, and interrupt it when its main process opens a file and `should_interrupt()` is true.

    `mode` is "worker" or "parent" to kill that process, or "ctrl-c" to send SIGINT.
    """

    def install_hook():
        main_pid, is_armed = os.getpid(), True

        def interrupt_if_due(event, _):
            nonlocal is_armed
            if not (event == "open" and is_armed and os.getpid() == main_pid):
                return
            is_armed = False  # `should_interrupt` may open files too.
            if not should_interrupt():
                is_armed = True
            elif mode == "worker":
                multiprocessing.active_children()[0].kill()
            else:
                os.kill(main_pid, signal.SIGKILL if mode == "parent" else signal.SIGINT)

        sys.addaudithook(interrupt_if_due)

    result = _run_forked_script(install_hook, script, *arguments)
    assert result.returncode == _EXIT_STATUSES[mode], result.stderr


def run_job_array(directory, script, arguments, task_ids, first_task_id, task_count):
    """Run the sbatch `script` concurrently for each of `task_ids`, with this process's chunk size."""
    program = (
        "import runpy, propme.corpus.chunks\n"
        f"propme.corpus.chunks._CHUNK_BYTES_RANGE = {chunks._CHUNK_BYTES_RANGE}\n"
        "runpy.run_module('propme', run_name='__main__')"
    )
    launcher = directory / "propme"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -c "{program}" "$@"\n')
    launcher.chmod(0o755)
    environment = os.environ | {
        "SLURM_ARRAY_TASK_MIN": str(first_task_id),
        "SLURM_ARRAY_TASK_COUNT": str(task_count),
        "PATH": f"{directory}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    argv = ["bash", ROOT / script, *map(str, arguments)]
    jobs = [subprocess.Popen(argv, env=environment | {"SLURM_ARRAY_TASK_ID": str(task_id)}) for task_id in task_ids]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
