"""Under `ulimit -v`, only allocation failures are reported as an exhausted address space."""

import errno
import fcntl
import os
import resource
import sys
import threading

import pytest

from propme import PropMeError
from propme.cli import address_space
from propme.runtime.journal import Journal


@pytest.fixture(autouse=True)
def address_space_limit(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (6 << 30, 6 << 30))
    monkeypatch.setattr(address_space, "_limit_reserved_memory", lambda: None)
    # Restores the hooks that the context manager replaces.
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)


def test_held_lock_is_reported_as_a_lock(tmp_path, monkeypatch):
    def fail_lock(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(fcntl, "flock", fail_lock)
    with (
        pytest.raises(PropMeError, match="another process"),
        address_space.translate_allocation_errors(),
        Journal(tmp_path / "a", "0"),
    ):
        pass


@pytest.mark.parametrize("error", [PropMeError("the server says: out of memory"), RuntimeError("CUDA out of memory")])
def test_unrelated_memory_error_keeps_message(error):
    with pytest.raises(type(error), match=str(error)), address_space.translate_allocation_errors():
        raise error


@pytest.mark.parametrize("cause", [MemoryError(), RuntimeError("Resource temporarily unavailable")])
def test_wrapped_allocation_error_is_translated(cause):
    with pytest.raises(PropMeError, match="out of address space"), address_space.translate_allocation_errors():
        raise PropMeError("cannot load the model") from cause
