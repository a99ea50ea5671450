"""Write the findings table as CSV. Rows are masked only after the secrets of all generations are collected."""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from propme.config.tracing import TraceSettings
from propme.formats.known_values import KnownValuesFile, read_matcher
from propme.formats.results import Trace
from propme.runtime.csv_writer import UTF8_BOM, format_csv_rows
from propme.runtime.fs import remove_path, write_chunks, write_json
from propme.runtime.parallel import WorkerPool
from propme.tracing.output.findings import COLUMNS, build_input_headers, iter_finding_rows
from propme.tracing.output.masking import MaskLevel, TraceMasker
from propme.tracing.summary import Measurements

_TRACES_PER_TASK = 500


class _FindingsTask(NamedTuple):
    traces_path: Path
    headers: dict[str, str]
    secrets_path: Path
    known_values_path: Path | None
    settings: TraceSettings
    mask_level: MaskLevel

    @property
    def csv_path(self) -> Path:
        return self.traces_path.with_suffix(".csv")


class FindingsWriter:
    """A writer that receives measurements in input order, and spills the leaking traces to `scratch_directory`."""

    def __init__(
        self, scratch_directory: Path, settings: TraceSettings, mask_level: MaskLevel, pool: WorkerPool
    ) -> None:
        self._scratch_directory = scratch_directory.absolute()
        self._settings, self._mask_level, self._pool = settings, mask_level, pool
        self._secrets: set[str] = set()
        self._input_column_names: dict[str, None] = {}
        self._buffered_traces: list[Trace] = []
        self._spill_paths: list[Path] = []

    def add(self, measurements: Measurements) -> None:
        self._secrets.update(measurements.secrets)
        if trace := measurements.leaking_trace:
            self._input_column_names.update(dict.fromkeys(trace.columns or ()))
            self._buffered_traces.append(trace)
            if len(self._buffered_traces) == _TRACES_PER_TASK:
                self._spill_buffer()

    def write(self, path: Path, known_values: KnownValuesFile | None) -> None:
        if self._buffered_traces:
            self._spill_buffer()
        write_chunks(path, self._iter_chunks(known_values))

    def _spill_buffer(self) -> None:
        path = self._scratch_directory / f"findings-{len(self._spill_paths)}.json"
        write_json(path, self._buffered_traces, indent=-1, scratch=True)
        self._spill_paths.append(path)
        self._buffered_traces = []

    def _iter_chunks(self, known_values: KnownValuesFile | None) -> Iterator[bytes]:
        headers = build_input_headers(self._input_column_names)
        yield (UTF8_BOM + format_csv_rows([[*COLUMNS, *headers.values()]])).encode()
        secrets_path = self._scratch_directory / "secrets.json"
        write_json(secrets_path, sorted(self._secrets), indent=-1, scratch=True)
        known_values_path = self._scratch_directory / "known_values.json" if known_values else None
        if known_values_path:
            write_json(known_values_path, known_values, indent=-1, scratch=True)
        tasks = [
            _FindingsTask(path, headers, secrets_path, known_values_path, self._settings, self._mask_level)
            for path in self._spill_paths
        ]
        with closing(self._pool.map(_write_csv_rows, tasks)) as completions:
            for _, task in zip(completions, tasks, strict=True):
                yield task.csv_path.read_bytes()
                remove_path(task.csv_path)


def _write_csv_rows(task: _FindingsTask) -> None:
    masker = _load_masker(task.secrets_path, task.known_values_path, task.settings, task.mask_level)
    traces = msgspec.json.decode(task.traces_path.read_bytes(), type=list[Trace])
    column_order = [*COLUMNS, *task.headers.values()]
    rows = ([row[header] for header in column_order] for row in iter_finding_rows(traces, task.headers, masker))
    write_chunks(task.csv_path, [format_csv_rows(rows).encode()], scratch=True)


@lru_cache(maxsize=1)
def _load_masker(
    secrets_path: Path, known_values_path: Path | None, settings: TraceSettings, mask_level: MaskLevel
) -> TraceMasker:
    """Load the masker once per worker. `secrets_path` is unique to the run, so it is a valid cache key."""
    secrets = msgspec.json.decode(secrets_path.read_bytes())
    value_matcher = read_matcher(known_values_path) if known_values_path else None
    return TraceMasker(settings.create_detector(), mask_level, secrets, value_matcher)
