"""Read a dataset, which is a file of generations or the name of a loader, into a workload."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from propme.config.tracing import InputFields
from propme.errors import PropMeError
from propme.formats.results import Generation
from propme.readers.diagnostics import ReadDiagnostics
from propme.text.tokenizer import Tokenizer
from propme.tracing.input.generations import GenerationReader
from propme.tracing.input.sources import convert_to_generations
from propme.tracing.workload import Workload, build_workload

Loaders = Mapping[str, Callable[[], Iterable[str | Generation]]]


class Dataset(NamedTuple):
    """The workload of a dataset, its provenance fields, and the diagnostics from reading it."""

    workload: Workload
    provenance: dict[str, Any]
    diagnostics: ReadDiagnostics


@dataclass(frozen=True)
class DatasetReader:
    """The options with which every dataset of a command is read."""

    loaders: Loaders
    fields: InputFields
    by_name_only: bool  # See `GenerationReader`.
    skip_bad_records: bool
    limit: int | None

    def read_dataset(
        self,
        name: str,
        tokenizer: Tokenizer,
        task: tuple[int, int] = (1, 1),
        transform: Callable[[Iterable[Generation]], Iterable[Generation]] | None = None,
    ) -> Dataset:
        """Return the partition `task` (K, N) of the dataset `name`. `transform` is applied to the generations first."""
        diagnostics = ReadDiagnostics(self.skip_bad_records)
        source: Iterable[Generation]
        if name in self.loaders:
            source = convert_to_generations(self.loaders[name](), diagnostics)
        elif Path(name).exists():
            source = GenerationReader(Path(name), self.fields, diagnostics, self.by_name_only)
        else:
            loader_names = ", ".join(self.loaders) or "disabled by --is-jsonl or --is-generation-json"
            raise PropMeError(f"{name} is neither a file nor a loader ({loader_names}); check --dataset")
        generations = itertools.islice(source, self.limit)
        workload = build_workload(transform(generations) if transform else generations, tokenizer, *task)
        file_provenance = source.get_provenance() if isinstance(source, GenerationReader) else {}
        provenance = {"dataset": name, **file_provenance, "skipped_records": diagnostics.skipped}
        return Dataset(workload, provenance, diagnostics)
