"""A real Dask cluster on the loopback address."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import ROOT, run_script

_LOOPBACK_ADDRESS = "127.0.0.1:0"


@pytest.fixture
def cluster(tmp_path_factory):
    """The scheduler's address, and a function that runs a script and kills one of the two workers meanwhile."""
    import distributed

    options = {"cwd": tmp_path_factory.mktemp("dask"), "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with ExitStack() as stack:
        scheduler = distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=_LOOPBACK_ADDRESS, scheduler_kwargs={"dashboard": False}
        )
        client = stack.enter_context(distributed.Client(stack.enter_context(scheduler)))

        def start_worker(name, thread_count):
            argv = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address, "--no-nanny", "--name", name]
            argv += ["--nthreads", str(thread_count), "--host", "127.0.0.1"]
            argv += ["--no-dashboard", "--dashboard-address", _LOOPBACK_ADDRESS]
            worker = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL, **options))
            stack.callback(worker.kill)
            return worker

        failing_worker = start_worker("failing", 1)
        start_worker("healthy", 2)
        client.wait_for_workers(2, timeout=90)
        (address,) = (key for key, info in client.scheduler_info()["workers"].items() if info["name"] == "failing")
        is_finished = threading.Event()

        def kill_worker_with_tasks():
            while not is_finished.wait(0.01):
                if client.processing()[address]:
                    failing_worker.kill()
                    return True
            return False

        def run_and_kill_worker(script, *arguments):
            """Run `script`. The worker gets SIGSTOP first, so that it has unfinished tasks when it is killed."""
            failing_worker.send_signal(signal.SIGSTOP)
            with ThreadPoolExecutor(1) as executor:
                was_killed = executor.submit(kill_worker_with_tasks)
                try:
                    run_script(script, *arguments, "--scheduler", scheduler.scheduler_address)
                finally:
                    is_finished.set()
            assert was_killed.result()

        yield scheduler.scheduler_address, run_and_kill_worker
