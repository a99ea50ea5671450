"""Run tasks in this process, in a local process pool, or on a Dask cluster.

A task is a module-level function of one picklable argument. It writes its output to a file atomically and returns
at most a small value. Tasks are therefore idempotent, and a killed worker cannot leave a partial message in a pipe.
"""

import ctypes
import gc
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import psutil

from propme.errors import PropMeError
from propme.runtime.cgroups import iter_cpu_limits, iter_memory_limits
from propme.runtime.terminal import create_progress_bar

TaskT = TypeVar("TaskT")
ResultT = TypeVar("ResultT")
_PENDING_TASKS_PER_WORKER = 4  # Keeps workers busy behind one slow task, and bounds the unconsumed results.
_CLUSTER_WORKER_COUNT = 64  # The size that is assumed for a cluster, whose workers may not have started yet.


def get_usable_cpu_count() -> int:
    """Return the number of CPUs available under the affinity mask and cgroup quotas."""
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([cpu_count, *iter_cpu_limits()])


def get_usable_memory() -> int:
    """Return the bytes of memory available under physical RAM, cgroup limits and `ulimit -v`."""
    limits = [psutil.virtual_memory().total, *iter_memory_limits()]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space - psutil.Process().memory_info().vms)
    return min(limits)


def get_start_method() -> str:
    """Return the start method of local workers: the application's choice, or else "fork" on Linux.

    Forked workers inherit loaded kernels and tokenizers. Spawned workers take about 1 s to load them.
    """
    return multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")


class WorkerPool:
    """A local process pool. Workers start with each `map` call and exit when it ends or the parent dies."""

    def __init__(self, worker_count: int | None = None) -> None:
        self.worker_count = worker_count or get_usable_cpu_count()

    def map(self, function: Callable[[TaskT], ResultT], tasks: list[TaskT]) -> Generator[ResultT, None, None]:
        """Yield `function(task)` for each of `tasks`, in order. Close the generator to cancel the rest."""
        worker_count = min(self.worker_count, len(tasks))
        if worker_count <= 1:
            yield from map(function, tasks)
            return
        preexisting_children = set(multiprocessing.active_children())
        _trim_heap()
        gc.freeze()  # Garbage collection writes to every object header, which triggers copy-on-write after fork.
        context = multiprocessing.get_context(get_start_method())
        with ProcessPoolExecutor(worker_count, context, _initialize_worker) as executor:
            try:
                yield from _iter_ordered_results(lambda task: executor.submit(function, task), tasks, worker_count)
            except BaseException as error:
                for process in set(multiprocessing.active_children()) - preexisting_children:
                    process.kill()
                if isinstance(error, BrokenProcessPool):
                    raise PropMeError("a worker was killed, possibly out of memory; rerun to resume") from None
                raise
            finally:
                gc.unfreeze()

    def map_with_progress(
        self,
        function: Callable[[TaskT], ResultT],
        tasks: list[TaskT],
        sizes: list[int],
        description: str,
        unit: str = "B",
        completed_size: int = 0,
    ) -> Generator[tuple[TaskT, ResultT], None, None]:
        """Yield (task, result) pairs in order, with a progress bar. Close the generator to cancel the rest.

        `sizes` has the work of each task in `unit`, and `completed_size` is the work that an earlier run did.
        """
        bar = create_progress_bar(description, completed_size + sum(sizes), unit, completed_size)
        with bar, closing(self.map(function, tasks)) as results:
            for result, task, size in zip(results, tasks, sizes, strict=True):
                yield task, result
                bar.update(size)


class DaskPool(WorkerPool):
    """A pool on an existing Dask cluster with a shared file system. Dask retries the tasks of a lost worker."""

    def __init__(self, address: str) -> None:
        super().__init__(_CLUSTER_WORKER_COUNT)
        self.address = address

    def map(self, function: Callable[[TaskT], ResultT], tasks: list[TaskT]) -> Generator[ResultT, None, None]:
        try:
            import distributed
        except ImportError:
            raise PropMeError("--scheduler needs Dask; install it with: pip install 'dask[distributed]'") from None
        try:
            client = distributed.Client(self.address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise PropMeError(f"cannot reach a Dask scheduler at {self.address} ({error})") from None
        with closing(client):
            worker_count = max(sum(client.nthreads().values()), self.worker_count)
            try:
                yield from _iter_ordered_results(partial(client.submit, function, pure=False), tasks, worker_count)
            except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
                raise PropMeError(f"the cluster lost a task ({error}); rerun to resume") from None


def create_pool(worker_count: int | None, scheduler: str | None = None) -> WorkerPool:
    """Return a `DaskPool` if the `scheduler` address is set, or else a local pool of `worker_count` processes."""
    return DaskPool(scheduler) if scheduler else WorkerPool(worker_count)


def map_in_threads(
    function: Callable[[TaskT], ResultT], tasks: Iterable[TaskT], thread_count: int
) -> Iterator[ResultT]:
    """Yield `function(task)` for each of `tasks` in order, from `thread_count` threads with bounded read-ahead."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from _iter_ordered_results(lambda task: executor.submit(function, task), tasks, thread_count)


def _iter_ordered_results(submit: Callable[[TaskT], Any], tasks: Iterable[TaskT], worker_count: int) -> Iterator[Any]:
    """Yield the results of `tasks` in order, with at most `_PENDING_TASKS_PER_WORKER` futures per worker."""
    futures = map(submit, tasks)
    pending = deque(itertools.islice(futures, _PENDING_TASKS_PER_WORKER * worker_count))
    while pending:
        result = pending.popleft().result()
        pending.extend(itertools.islice(futures, 1))
        yield result


def _trim_heap() -> None:
    """Return glibc's free heap pages to the OS, so that forked workers do not copy them on reuse."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
