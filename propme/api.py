"""The in-memory Python API, which runs the same code as the scripts without intermediate files."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from propme.config.indexing import DEFAULT_TOKENIZER, BuildOptions
from propme.config.tracing import InputFields, TraceSettings
from propme.errors import PropMeError
from propme.formats.results import Trace
from propme.index import Index
from propme.index.build import builder
from propme.sensitive.known_values import ValueMatcher
from propme.tracing.in_memory import trace_in_memory
from propme.tracing.input.known_values import iter_metadata_lines, load_known_values
from propme.tracing.input.sources import read_generations
from propme.tracing.output.masking import TraceMasker
from propme.tracing.provenance import build_provenance
from propme.tracing.summary import Measurements, Summarizer

if TYPE_CHECKING:
    import pyarrow


class Traces(Sequence[Trace]):
    """The traces of a sequence of texts, in input order."""

    def __init__(
        self,
        traced: list[tuple[Trace, Measurements]],
        settings: TraceSettings,
        provenance: dict[str, Any],
        value_matcher: ValueMatcher | None,
    ) -> None:
        self._value_matcher = value_matcher
        self._traced, self._settings, self._provenance = traced, settings, provenance
        self._secrets = {secret for _, measurements in traced for secret in measurements.secrets}

    def __len__(self) -> int:
        return len(self._traced)

    @overload
    def __getitem__(self, key: int) -> Trace: ...
    @overload
    def __getitem__(self, key: slice) -> "Traces": ...
    def __getitem__(self, key: int | slice) -> "Trace | Traces":
        if isinstance(key, slice):
            subset = copy.copy(self)  # The slice shares `_secrets`, so it also masks those of the other traces.
            subset._traced = self._traced[key]
            return subset
        return self._traced[key][0]

    def __repr__(self) -> str:
        return f"<{len(self):,} traces>"

    def summary(self) -> dict[str, Any]:
        """Return the summary that simple_trace.py would write, without the file paths."""
        if not self._traced:
            raise PropMeError("there are no traces to summarize; trace at least one text")
        summarizer = Summarizer(self._settings)
        for _, measurements in self._traced:
            summarizer.add(measurements)
        return summarizer.build_summary(summarizer.build_table(), provenance=copy.deepcopy(self._provenance))

    def findings(self, mask: bool = True) -> "pyarrow.Table":
        """Return simple_trace.py's findings table, with one row per leak. `mask` masks the secrets."""
        from propme.tracing.output.arrow_tables import build_findings_table

        return build_findings_table(self, self._create_masker(mask))

    def table(self, mask: bool = True) -> "pyarrow.Table":
        """Return one row per generation, with its text, metrics and input columns. `mask` masks the secrets."""
        from propme.tracing.output.arrow_tables import build_generations_table

        rows = [measurements.row for _, measurements in self._traced]
        return build_generations_table(self, rows, self._create_masker(mask))

    def _create_masker(self, is_enabled: bool) -> TraceMasker:
        detector = self._settings.create_detector()
        return TraceMasker(detector, "secrets" if is_enabled else "none", self._secrets, self._value_matcher)


def build_index(
    data: str | Path | Iterable[str | Path],
    folder: str | Path,
    tokenizer: str | Path = DEFAULT_TOKENIZER,
    **options: Any,
) -> Index:
    """Index the files or directories `data` into `folder`, unless it is up to date, and return the index.

    `options` are the fields of `BuildOptions`.
    """
    sources = [Path(source) for source in ([data] if isinstance(data, str | Path) else data)]
    builder.build_index(sources, Path(folder), BuildOptions(str(tokenizer), **options))
    return Index(folder)


def trace(
    index: Index,
    texts: Any,
    settings: TraceSettings | None = None,
    unigram_path: Path | None = None,
    num_workers: int | None = None,
    **fields: Any,
) -> Traces:
    """Trace `texts` against `index` and return the results in memory.

    `texts` is a string, an iterable of strings, a table or a `Path`. The last two are parsed like --dataset.
    `fields` are `text_field`, `prompt_field`, `id_field` and `domain_field`.
    If `num_workers` is None, small input is traced in this process and large input on all cores.
    """
    settings = settings or TraceSettings()
    generations = read_generations(texts, InputFields(**fields))
    value_table, messages = load_known_values(settings, iter_metadata_lines(index))
    for message in messages:
        warnings.warn(message, stacklevel=2)
    traced = trace_in_memory(index, generations, settings, unigram_path, num_workers, value_table)
    provenance = build_provenance(index, settings, unigram_path, value_table)
    return Traces(traced, settings, provenance, value_table.matcher if value_table else None)
