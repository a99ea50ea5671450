"""Write the part file of one `--task K/N` run, and merge the parts of all tasks."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from propme.errors import PropMeError
from propme.formats.known_values import KnownValuesFile
from propme.formats.marker import write_marked_json
from propme.formats.migrations.results import upgrade_part
from propme.readers.streams import open_bytes, read_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.format_version import FORMAT_VERSION, check_format_version
from propme.runtime.fs import atomic_outputs, commit_file, write_chunks
from propme.runtime.journal import Journal
from propme.runtime.parallel import WorkerPool
from propme.tracing.output.files import TraceOutputs, get_part_path, write_outputs
from propme.tracing.summary import Measurements


class PartHeader(msgspec.Struct, kw_only=True):
    """The metadata in a part file, from which `merge_parts` checks that parts belong to the same run."""

    format_version: int = FORMAT_VERSION
    run: str  # Fingerprint of the whole input, the index and the settings.
    part: int
    parts: int
    total: int
    origin: dict[str, Any]
    results_size: int = 0
    known_values: KnownValuesFile | None = None  # Only the first part stores them, since they can be large.


class _PartFile(PartHeader, kw_only=True):
    measurements: list[Measurements] = msgspec.field(name="figures")


def write_part(outputs: TraceOutputs, results_path: Path, header: PartHeader, measurements: list[Measurements]) -> None:
    """Move one task's `results_path` to `outputs.results`, and write its part file."""
    header.results_size = results_path.stat().st_size
    part = _PartFile(**msgspec.structs.asdict(header), measurements=measurements)
    with atomic_outputs() as staged:
        commit_file(results_path, staged.stage(outputs.results))
        write_marked_json(staged.stage(get_part_path(outputs.results)), part, indent=-1)


def merge_parts(paths: Sequence[Path], outputs: TraceOutputs, pool: WorkerPool) -> dict[str, Any]:
    """Merge the results of `--task K/N` runs in `paths` into the outputs of a single run, and return the summary."""
    parts = _validate_and_sort_parts({path: _read_part(path) for path in paths}, len(paths))
    first = next(iter(parts.values()))
    measurements = _interleave_items([iter(part.measurements) for part in parts.values()], first.total)
    with Journal(outputs.journal_base_path, compute_fingerprint(first.run, "merge")) as journal, ExitStack() as stack:
        files = [iter(stack.enter_context(open_bytes(path))) for path in parts]
        merged_path = journal.directory / f"results{outputs.results.suffix}"
        write_chunks(merged_path, _interleave_items(files, first.total))
        return write_outputs(
            outputs, merged_path, measurements, first.origin, pool, first.known_values, first.format_version
        )


def _interleave_items(sources: list[Iterator[Any]], total: int) -> Iterator[Any]:
    for source in itertools.islice(itertools.cycle(sources), total):
        yield next(source)


def _read_part(results_path: Path) -> _PartFile:
    path = get_part_path(results_path)
    if not (results_path.exists() and path.exists()):
        raise PropMeError(f"{results_path} or {path.name} does not exist; run its --task K/N to completion")
    content = read_json(path)
    try:
        check_format_version(content, path)
        part = msgspec.convert(upgrade_part(content), _PartFile)
    except (msgspec.ValidationError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise PropMeError(f"{path} is corrupt ({error}); rerun its --task K/N") from None
    if results_path.stat().st_size != part.results_size:
        raise PropMeError(
            f"{results_path} has {results_path.stat().st_size:,} bytes, expected {part.results_size:,}; "
            f"rerun with --task {part.part}/{part.parts}"
        )
    return part


def _validate_and_sort_parts(parts: dict[Path, _PartFile], path_count: int) -> dict[Path, _PartFile]:
    first_path, first = next(iter(parts.items()))
    for path, part in parts.items():
        if (part.run, part.parts) != (first.run, first.parts):
            raise PropMeError(
                f"{path} and {first_path} differ in input, index, settings or task count; rerun one of them"
            )
    task_indices = {part.part for part in parts.values()}
    if len(task_indices) < path_count:
        raise PropMeError("--merge-results has a duplicate part; pass each results file once")
    if missing := sorted(set(range(1, first.parts + 1)) - task_indices):
        raise PropMeError(
            f"part(s) {', '.join(map(str, missing))} of {first.parts} are missing; add them to --merge-results"
        )
    return dict(sorted(parts.items(), key=lambda item: item[1].part))
