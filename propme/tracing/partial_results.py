"""The journaled results file of a trace in progress, from which an interrupted run resumes."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from propme.errors import PropMeError
from propme.runtime.fs import append_file, remove_path, start_writeback
from propme.runtime.journal import Journal
from propme.tracing.output.files import TraceOutputs
from propme.tracing.summary import Measurements
from propme.tracing.worker import (
    get_measurements_path,
)

_decode_measurements = msgspec.json.Decoder(list[Measurements]).decode


class _JournalEntry(msgspec.Struct, array_like=True):
    """A completed batch: the size of the results file after appending it, and its measurements."""

    results_size: int
    measurements: msgspec.Raw


class PartialResults:
    """The incomplete results file of one input, to which batches are appended in order."""

    def __init__(self, journal: Journal, outputs: TraceOutputs) -> None:
        self._journal = journal
        self.path = journal.directory.absolute() / f"results{outputs.results.suffix}"
        results_sizes = [0, *(entry.results_size for entry in journal.iter_entries(_JournalEntry))]
        self.batch_count = len(results_sizes) - 1
        self.path.touch()
        if self.path.stat().st_size < results_sizes[-1]:
            raise PropMeError(
                f"{self.path} is truncated, expected {results_sizes[-1]:,} bytes; delete {journal.directory} and rerun"
            )
        os.truncate(self.path, results_sizes[-1])

    def get_batch_path(self, batch_index: int) -> Path:
        """Return the path to which a worker writes batch `batch_index`."""
        return self.path.with_name(f"{batch_index}{self.path.suffix}")

    def append_batch(self) -> list[Measurements]:
        """Append the next batch, which a worker has written, and return its measurements."""
        batch = self.get_batch_path(self.batch_count)
        measurements = get_measurements_path(batch).read_bytes().strip()
        with self.path.open("ab") as results:
            start = results.tell()
            append_file(batch, results)
            start_writeback(results, start)
            self._journal.append(_JournalEntry(results.tell(), msgspec.Raw(measurements)))
        remove_path(batch)
        remove_path(get_measurements_path(batch))
        self.batch_count += 1
        return _decode_measurements(measurements)

    def count_generations(self) -> int:
        """Return the number of generations in the appended batches."""
        entries = self._journal.iter_entries(_JournalEntry)
        return sum(len(msgspec.json.decode(entry.measurements, type=list[msgspec.Raw])) for entry in entries)

    def iter_measurements(self) -> Iterator[Measurements]:
        """Yield the measurements of the appended batches."""
        for entry in self._journal.iter_entries(_JournalEntry):
            yield from _decode_measurements(entry.measurements)
