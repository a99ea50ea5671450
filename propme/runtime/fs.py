"""Atomic writes of files and directories, and checks of output paths.

Each file is written to a temporary path, fsynced and renamed, so a power failure leaves either the old file or the
complete new one. `scratch=True` skips the fsync, which takes milliseconds, for small intermediate files.
"""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from xopen import xopen

from propme.errors import PropMeError
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.locks import LockHeldError, acquire_lock, lock_file

_TEMP_PREFIX = ".draft-"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a character device or FIFO, which must be written in place, not replaced."""
    return path.is_char_device() or path.is_fifo()


class StagedOutputs:
    """The outputs of one `atomic_outputs` block. Each is written in a hidden staging directory next to its path."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._temp_paths: dict[Path, Path] = {}  # By final path, in staging order.
        self._deleted_paths: set[Path] = set()

    def stage(self, path: Path) -> Path:
        """Return the temporary path, with the same suffix, at which to write `path`. A stream is returned as it is."""
        if is_stream(path):
            self._stack.enter_context(annotate_write_errors(path))
            return path
        path = path.resolve()
        self._stack.enter_context(annotate_write_errors(path))
        self._temp_paths[path] = self._stack.enter_context(_create_staging_directory(path)) / f"new{path.suffix}"
        return self._temp_paths[path]

    def stage_deletion(self, path: Path) -> None:
        """Delete `path` on commit: the previous set may include a file that the new set does not."""
        self.stage(path)
        self._deleted_paths.add(path.resolve())

    def _commit(self) -> None:
        renames = [(temp, path) for path, temp in self._temp_paths.items() if path not in self._deleted_paths]
        for temp_path, _ in renames:
            for written_path in [*temp_path.rglob("*"), temp_path]:
                fsync_path(written_path)
        if len(self._temp_paths) > 1 or self._deleted_paths:
            # Move all old files away before any new one appears, so that SIGKILL cannot leave a mixed set.
            old_files = [(path, temp.with_name("old")) for path, temp in self._temp_paths.items() if path.is_file()]
            renames = [*reversed(old_files), *renames]
        with ExitStack() as rollback:
            for source, target in renames:
                source.replace(target)
                rollback.callback(target.replace, source)
            rollback.pop_all()
        for directory in {path.parent for path in self._temp_paths}:
            fsync_path(directory)


@contextmanager
def atomic_outputs() -> Iterator[StagedOutputs]:
    """Commit several outputs together when the block succeeds. After an exception, the previous files are unchanged.

        with atomic_outputs() as outputs:
            write_text(outputs.stage(table_path), table)
            write_json(outputs.stage(summary_path), summary)

    A process that is killed during the commit leaves part of the old set or part of the new one. The output that is
    staged last exists only together with its whole set, so stage last the file that readers open first.
    """
    with ExitStack() as stack:
        outputs = StagedOutputs(stack)
        yield outputs
        outputs._commit()


@contextmanager
def atomic_path(path: Path, *, scratch: bool = False) -> Iterator[Path]:
    """Yield a temporary path for one file or directory. It has the suffix of `path`, and replaces `path` on success."""
    if not scratch:
        with atomic_outputs() as outputs:
            yield outputs.stage(path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f"{_get_temp_prefix(path)}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with annotate_write_errors(path):
            yield temp_path
            temp_path.replace(path)
    finally:
        remove_path(temp_path)


def _get_temp_prefix(path: Path) -> str:
    return f"{_TEMP_PREFIX}{compute_fingerprint(path.name)}-"


def remove_temp_paths(directory: Path) -> None:
    """Delete every temporary path in `directory`. The caller must exclude all other writers."""
    for temp_path in list(directory.glob(f"{_TEMP_PREFIX}*")):
        remove_path(temp_path)


@contextmanager
def _create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a new directory next to `path`, after deleting those that killed processes left for the same `path`.

    The owner of a staging directory holds a lock on its file `lock`, which the kernel releases when the owner dies.
    On a file system without locks, no directory is known to be stale, so none is deleted.
    """
    prefix = _get_temp_prefix(path)
    for lock_path in list(path.parent.glob(f"{prefix}*/lock")):
        with suppress(OSError, LockHeldError):
            with lock_path.open("r+b") as file:
                is_stale = lock_file(file)
            if is_stale:
                remove_path(lock_path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = path.with_name(prefix + uuid.uuid4().hex[:12])
    directory.mkdir()
    try:
        pending_lock_path = directory / "lock.pending"  # Other processes must not see `lock` before it is held.
        with acquire_lock(pending_lock_path) as is_locked:
            if is_locked:
                with suppress(OSError):  # Some file systems cannot rename an open file.
                    pending_lock_path.replace(directory / "lock")
            yield directory
    finally:
        remove_path(directory)


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Set an OSError's filename to `path` if it names a temporary path, or if a disk-full error has none."""
    try:
        yield
    except OSError as error:
        names_temp_path = _get_temp_prefix(path) in f"{error.filename} {error.filename2}"
        if names_temp_path or (error.errno in _DISK_FULL_ERRNOS and not error.filename):
            error.filename = str(path)
            del error.filename2
        raise


def fsync_path(path: Path) -> None:
    """Flush the file or directory at `path` to stable storage."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot fsync a directory, and a write-only directory cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def commit_file(source_path: Path, path: Path) -> None:
    """Atomically hard-link `source_path` to `path`, or copy it if linking fails (such as across file systems)."""
    with atomic_path(path) as temp_path:
        try:
            os.link(source_path, temp_path)  # Keep the source: the caller deletes it after committing all outputs.
        except OSError:
            with temp_path.open("wb") as target:
                append_file(source_path, target)


def append_file(path: Path, target: BinaryIO) -> None:
    """Append the content of `path` to the open file `target`, and flush it."""
    with path.open("rb") as source:
        shutil.copyfileobj(source, target, 1 << 18)
    target.flush()


def start_writeback(file: BinaryIO, start: int) -> None:
    """Start asynchronous writeback of `file` from byte `start` on Linux, to shorten a later fsync."""
    if sys.platform == "linux" and file.seekable():
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_chunks(path: Path, chunks: Iterable[bytes], *, scratch: bool = False) -> None:
    """Write `chunks` to `path` atomically, compressed according to its extension."""
    with atomic_path(path, scratch=scratch) as temp_path, xopen(temp_path, "wb", threads=0) as file:
        file.writelines(chunks)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_chunks(path, [text.encode()])


def to_json(value: Any, indent: int = -1) -> bytes:
    """Return `value` as newline-terminated JSON, on one line if `indent` is negative. Paths become strings."""
    encoded = msgspec.json.encode(value, enc_hook=os.fspath)
    return (msgspec.json.format(encoded, indent=indent) if indent >= 0 else encoded) + b"\n"


def write_json(path: Path, value: Any, indent: int = 2, *, scratch: bool = False) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_chunks(path, [to_json(value, indent)], scratch=scratch)


def write_jsonl(path: Path, values: Iterable[Any]) -> None:
    """Write `values` to `path` atomically, as JSON Lines."""
    write_chunks(path, map(to_json, values))


def get_sibling_path(path: Path, suffix: str) -> Path:
    """Return `path` with its extension replaced by `suffix`: `a/b.json` and `_plot.png` give `a/b_plot.png`."""
    return path.with_name(path.stem + suffix)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Raise PropMeError if one of `outputs` is a directory, one of `inputs`, or a duplicate."""
    role_by_path = {path.resolve(): "an input" for path in inputs if path}
    for path in outputs:
        if path is None or is_stream(path):
            continue
        if path.is_dir():
            raise PropMeError(f"the output {path} is a directory; specify a file path")
        if path.resolve() in role_by_path:
            raise PropMeError(f"the output {path} is also {role_by_path[path.resolve()]}; specify a different path")
        role_by_path[path.resolve()] = "another output"


def get_cache_directory() -> Path:
    """Return $PROPME_CACHE if it is set, or else `propme` under $XDG_CACHE_HOME (default ~/.cache)."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "propme")
    return Path(os.environ.get("PROPME_CACHE") or default).expanduser()
