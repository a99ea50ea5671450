"""Exclusive file locks, which the operating system releases when their owner dies.

Some cluster file systems do not support locks. Callers learn that from the result, and continue without one.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_POLL_INTERVAL_SECONDS = 0.05


class LockHeldError(Exception):
    """Another process or thread holds the lock."""


def lock_file(file: BinaryIO) -> bool:
    """Lock `file` until it is closed, or raise LockHeldError. Return False if its file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise LockHeldError from None
        return False
    return True


@contextmanager
def acquire_lock(path: Path, timeout_seconds: float = 0) -> Iterator[bool]:
    """Create and lock the file at `path`, or raise LockHeldError after `timeout_seconds`.

    Yield False if the file system has no locks. The holder of a lock may delete its file.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        with path.open("ab") as file:
            try:
                is_locked = lock_file(file)
            except LockHeldError:
                if time.monotonic() >= deadline:
                    raise
            else:
                if os.fstat(file.fileno()).st_nlink:  # A lock on a deleted file excludes nobody.
                    yield is_locked
                    return
        time.sleep(_POLL_INTERVAL_SECONDS)
