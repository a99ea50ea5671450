"""A worker process that runs scripts sequentially, so that libraries are imported only once.

An audit has about 50 steps. In separate processes, each would spend most of its time importing numba or torch.
"""

import gc
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from propme.cli.command import run_script

_BOOTSTRAP_CODE = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from propme.cli.script_worker import serve_commands; serve_commands(int(sys.argv[2]))"
)
_PACKAGE_PARENT = str(Path(__file__).parents[2])


class ScriptWorker:
    """A handle to the worker process. It restarts when `resource` changes, which frees the GPU or the index."""

    def __init__(self, python: str, environment: dict[str, str]) -> None:
        self._python, self._environment = python, environment
        self._resource: str | None = None
        self._exit_stack = ExitStack()

    def run(self, script: Path, arguments: list[str], resource: str) -> int:
        """Run `script` in the worker, like `python script arguments`, and return its exit status."""
        if resource != self._resource:
            self.close()
            self._start_process()
            self._resource = resource
        with suppress(ConnectionError):
            self._socket.sendall(json.dumps([str(script), *arguments]).encode() + b"\n")
            if status := self._socket.recv(1):
                return status[0]
        self._resource = None
        return self._process.wait() or 1  # The worker crashed or was killed.

    def _start_process(self) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            command = [self._python, "-P", "-c", _BOOTSTRAP_CODE, _PACKAGE_PARENT, str(child_socket.fileno())]
            process = subprocess.Popen(
                command, env=os.environ | self._environment, stdout=sys.stdout, pass_fds=[child_socket.fileno()]
            )
        self._process = self._exit_stack.enter_context(process)
        self._exit_stack.enter_context(self._socket)
        # If only the parent receives a signal, SIGTERM lets the running stage stop and save its progress.
        self._exit_stack.callback(process.terminate)

    def close(self) -> None:
        self._resource = None
        self._exit_stack.close()


def serve_commands(descriptor: int) -> None:
    """Run each JSON-encoded command read from the socket `descriptor`, and reply with a one-byte exit status."""
    os.set_inheritable(descriptor, False)
    with suppress(KeyboardInterrupt, ConnectionError), socket.socket(fileno=descriptor) as connection:
        for line in connection.makefile("rb"):
            script, *arguments = json.loads(line)
            status = _run_to_exit(Path(script), arguments)
            sys.stdout.flush()
            # Models contain reference cycles, and must be freed before the next one is loaded.
            gc.unfreeze()
            gc.collect()
            connection.sendall(bytes([status]))
    os._exit(0)  # Skips torch's teardown, which takes a second. Every script has closed its files.


def _run_to_exit(script: Path, arguments: list[str]) -> int:
    """Run `script`, and return its exit status. An exit code that is not a byte is printed, and gives status 1."""
    try:
        run_script(script, arguments)
    except SystemExit as system_exit:
        code = 0 if system_exit.code is None else system_exit.code
        if isinstance(code, int) and code in range(256):
            return code
        print(code, file=sys.stderr)
        return 1
    return 0
