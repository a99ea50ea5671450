"""One-line errors for an exhausted address space limit (`ulimit -v`).

Libraries, thread stacks and mapped index files all count against the limit. It is therefore reached with little memory
in use, and often without a MemoryError: an import fails, a thread does not start, or a native library aborts.
"""

import ctypes
import errno
import os
import platform
import re
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from propme.errors import PropMeError

# Loading numpy, numba and tokenizers takes about half of this. They abort or hang if an allocation fails.
_MIN_LIMIT_BYTES = 1 << 30
_M_ARENA_MAX = -8  # From malloc.h.
_ALLOCATION_ERROR_PATTERN = re.compile(
    "failed to map segment|cannot map zero-fill|can't start new thread|Could not find/load shared object|"
    "[Cc]an(not|'t) allocate memory|bad_alloc|(?<!CUDA )[Oo]ut of memory|Resource temporarily unavailable|WouldBlock|"
    "without (exception set|setting an exception)"
)


@contextmanager
def translate_allocation_errors() -> Iterator[None]:
    """Convert allocation failures to PropMeError if RLIMIT_AS is finite. Otherwise do nothing."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        yield
        return
    message = (
        f"out of address space: `ulimit -v` allows {limit / 2**30:.2f} GiB, and libraries, threads and mapped files "
        "all count against it; raise the limit, or limit memory in another way"
    )
    if limit < _MIN_LIMIT_BYTES:
        raise PropMeError(message)
    _limit_reserved_memory()
    threading.excepthook = _wrap_exception_hook(threading.excepthook, message)
    sys.unraisablehook = _wrap_exception_hook(sys.unraisablehook, message)
    try:
        yield
    except BaseException as error:  # A Rust panic does not derive from Exception.
        if _is_allocation_error(error):
            raise PropMeError(message) from None
        raise


def _limit_reserved_memory() -> None:
    """Stop OpenBLAS from reserving a buffer per core, and glibc from reserving a 64 MiB arena per thread."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _is_allocation_error(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its chain, indicates an exhausted address space."""
    while error is not None:
        is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
        # A held lock raises BlockingIOError, with the text of EAGAIN. A PropMeError may quote input or a server.
        message = "" if isinstance(error, BlockingIOError | PropMeError) else str(error)
        if is_enomem or isinstance(error, MemoryError) or _ALLOCATION_ERROR_PATTERN.search(message):
            return True
        error = error.__cause__ or error.__context__
    return False


def _wrap_exception_hook(original_hook: Callable[[Any], object], message: str) -> Callable[[Any], None]:
    """Return a hook that prints `message` and exits on an allocation error, or else calls `original_hook`.

    Without the exit, the process would wait forever for the failed background thread.
    """
    line = f"error: {message}\n".encode()

    def handle_exception(hook_args: Any) -> None:
        if _is_allocation_error(hook_args.exc_value):
            os.write(2, line)
            os._exit(1)
        original_hook(hook_args)

    return handle_exception
