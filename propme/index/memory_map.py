"""Read-only memory maps that keep no file descriptor open.

Python's `mmap` keeps one descriptor per map, and an index of 65 shards has 390 files.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_RESERVED_ADDRESS_SPACE_BYTES = 256 << 20  # Address space that must remain free after mapping a file.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(path: Path, random_access: bool = True) -> np.ndarray:
    """Map `path` as a uint8 array, until its last view is collected. `random_access` disables read-ahead."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    if random_access:
        _libc.madvise(address, size, mmap.MADV_RANDOM)
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    # Under `ulimit -v`, raise OSError here, because an allocation failure inside LLVM aborts the process.
    mmap.mmap(-1, _RESERVED_ADDRESS_SPACE_BYTES, mmap.MAP_PRIVATE, prot=0).close()
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def read_proc_status_bytes(field: str, process: int | str = "self") -> int:
    """Return the size `field` (such as VmPTE) from /proc/`process`/status in bytes, or 0 if it is unavailable."""
    status_path = Path(f"/proc/{process}/status")
    _, label, rest = (status_path.read_text() if status_path.exists() else "").partition(f"{field}:")
    return int(rest.split()[0]) << 10 if label else 0
