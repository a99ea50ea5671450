"""Mutual exclusion between builds of the same index.

A standalone build holds the build lock in the work directory until it ends. Array jobs run concurrently, so each
holds the build lock only while it acquires its own job lock. A standalone build waits for all job locks after it
acquires the build lock.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from propme.runtime.fs import remove_path, remove_temp_paths
from propme.runtime.locks import LockHeldError, acquire_lock

_BUILD_LOCK_NAME = "build.lock"
_JOB_LOCK_PATTERN = "job-*.lock"
_LOCK_TIMEOUT_SECONDS = 2  # Array jobs hold the build lock only while they acquire their own job lock.


@contextmanager
def acquire_build_lock(
    work_directory: Path, is_array_job: bool, is_finished: Callable[[], bool], on_wait: Callable[[], None]
) -> Iterator[None]:
    """Lock `work_directory` against other builds. `on_wait` is called after `_LOCK_TIMEOUT_SECONDS` of waiting.

    The last build or job to exit deletes the directory, if `is_finished()` or if it is empty.
    """
    work_directory.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        if is_array_job:
            with _wait_for_lock(work_directory / _BUILD_LOCK_NAME, on_wait):
                locks.enter_context(acquire_lock(work_directory / f"job-{uuid.uuid4().hex}.lock"))
        else:
            is_locked = locks.enter_context(_wait_for_lock(work_directory / _BUILD_LOCK_NAME, on_wait))
            for job_lock_path in list(work_directory.glob(_JOB_LOCK_PATTERN)):
                with _wait_for_lock(job_lock_path, on_wait):
                    pass
            if is_locked:  # No other build is running, so temporary files are stale. Each may be as large as a shard.
                remove_temp_paths(work_directory)
        try:
            yield
        finally:
            # On a timeout, the current lock holder cleans up instead.
            with suppress(LockHeldError, FileNotFoundError), locks:
                if is_array_job:
                    locks.close()
                    locks.enter_context(acquire_lock(work_directory / _BUILD_LOCK_NAME, _LOCK_TIMEOUT_SECONDS))
                _clean_up(work_directory, is_finished)
            with suppress(OSError):  # Not empty if incomplete work remains or another build has started.
                work_directory.rmdir()


def _clean_up(work_directory: Path, is_finished: Callable[[], bool]) -> None:
    """Delete the lock files, and all other files if `is_finished()`. Raise LockHeldError if a job is running."""
    for job_lock_path in list(work_directory.glob(_JOB_LOCK_PATTERN)):
        with acquire_lock(job_lock_path):
            remove_path(job_lock_path)
    if is_finished():
        for path in list(work_directory.iterdir()):
            if path.name != _BUILD_LOCK_NAME:
                remove_path(path)
    remove_path(work_directory / _BUILD_LOCK_NAME)  # Delete the build lock last, because that unblocks the next build.


@contextmanager
def _wait_for_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Acquire the lock at `path` without a timeout. Yield False if the file system does not support locks."""
    has_waited = False
    with ExitStack() as locks:
        while True:
            path.parent.mkdir(exist_ok=True)
            try:
                is_locked = locks.enter_context(acquire_lock(path, _LOCK_TIMEOUT_SECONDS))
                break
            except LockHeldError:
                if not has_waited:
                    on_wait()
                has_waited = True
            except FileNotFoundError:
                continue  # The previous build finished and deleted the directory.
        yield is_locked
