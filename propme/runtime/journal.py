"""An append-only log of completed batches, from which an interrupted command resumes."""

import os
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import msgspec

from propme.errors import PropMeError
from propme.runtime.fs import annotate_write_errors, remove_path, to_json
from propme.runtime.locks import LockHeldError, lock_file


class Journal:
    """The partial results for one output, stored in the directory `<output_path>.unfinished-<fingerprint>`.

    `fingerprint` covers the inputs and settings, so a changed command neither reuses nor deletes an earlier journal.
    The directory is deleted when the `with` block exits normally, so write the output inside the block.
    """

    def __init__(self, output_path: Path, fingerprint: str) -> None:
        self.output_path = output_path
        self.directory = output_path.with_name(f"{output_path.name}.unfinished-{fingerprint}")
        self.path = self.directory / "journal.jsonl"

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b")
        try:
            lock_file(self._file)
        except LockHeldError:
            self._file.close()
            raise PropMeError(f"another process is writing {self.output_path}; wait for it or stop it") from None
        self._file.seek(0)
        self._file.truncate(sum(len(line) for line in self._file if line.endswith(b"\n")))
        return self

    def iter_entries(self, entry_type: Any = Any) -> Iterator[Any]:
        """Iterate over the appended entries in order, decoding each as `entry_type`."""
        self._file.seek(0)
        return map(msgspec.json.Decoder(entry_type).decode, self._file)

    def append(self, entry: Any) -> None:
        self._file.write(to_json(entry))
        self._file.flush()

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with annotate_write_errors(self.directory):
            with self._file:
                is_empty = os.fstat(self._file.fileno()).st_size == 0
            if error is None or is_empty:
                remove_path(self.directory)
            if isinstance(error, OSError):
                raise error  # Re-raise so that `annotate_write_errors` adds the directory to a disk-full error.
