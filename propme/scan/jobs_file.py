"""The --jobs file, which lets one scan process many inputs. See docs/scanning.md."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from propme.errors import PropMeError
from propme.formats.marker import write_marked_jsonl
from propme.formats.results import UNLESS_SEEN, Generation
from propme.metrics.thresholds import is_generic_continuation
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines, read_records
from propme.readers.texts import read_texts


class TracingJob(Struct, forbid_unknown_fields=True):
    """A dataset to trace. Each field replaces the flag of the same name."""

    dataset: str
    results_output: str
    summary_output: str
    unseen_prompts: bool = False
    prompts: str | None = None  # The source prompt file. A generation is excluded if its line occurs in the corpus.


class CountingJob(Struct, forbid_unknown_fields=True):
    """A prefix file whose copies are to be counted in the corpus."""

    prefixes: str
    counted_output: str


def read_jobs(path: Path) -> tuple[list[TracingJob], list[CountingJob]]:
    """Return the tracing jobs and the counting jobs in the file at `path`."""
    tracing_jobs, counting_jobs = [], []
    for record in read_records(path, ReadDiagnostics()):
        try:
            if "prefixes" in record.fields:
                counting_jobs.append(msgspec.convert(record.fields, CountingJob))
            else:
                tracing_jobs.append(msgspec.convert(record.fields, TracingJob))
        except msgspec.ValidationError as error:
            raise PropMeError(f"{record.location}: {error}; docs/scanning.md shows the fields of a job") from None
    if not tracing_jobs:
        raise PropMeError(f"{path} has no tracing job; add a line with `dataset` for each input")
    return tracing_jobs, counting_jobs


def add_unless_seen_column(generations: Iterable[Generation], prompts_path: Path) -> Iterator[Generation]:
    """Yield `generations` with their line of `prompts_path` in the `unless_seen` column.

    A generation's own `prompt` is not used, since it may include a system prompt.
    """
    texts = dict(enumerate(text for text, _ in read_texts(prompts_path, "text", ReadDiagnostics())))
    for generation in generations:
        if generation.prompt_id not in texts:
            raise PropMeError(
                f"{prompts_path} has no prompt_id {generation.prompt_id!r}; set `prompts` to the source prompt file"
            )
        yield replace(generation, columns=generation.columns | {UNLESS_SEEN: texts[generation.prompt_id]})


class PrefixCopyCounter:
    """Adds `copies` to the lines of a prefix file, and excludes held-out lines that occur in the corpus."""

    def __init__(self, job: CountingJob) -> None:
        self._output_path = Path(job.counted_output)
        self._lines: list[dict[str, Any]] = []
        self.strings: list[str] = []  # Three per line: the passage, the continuation and `unless_seen`.
        for record in read_json_lines(Path(job.prefixes), ReadDiagnostics()):
            line = dict(record.fields)
            if not (isinstance(line.get("text"), str) and isinstance(line.get("continuation"), str)):
                raise PropMeError(
                    f"{record.location}: expected `text` and `continuation`; create the file with extract_prefixes.py"
                )
            self._lines.append(line)
            self.strings += [line["text"] + line["continuation"], line["continuation"], str(line.get(UNLESS_SEEN, ""))]

    def write(self, counts: Iterator[int]) -> None:
        """Write the output file. `counts` yields the occurrence count of each of `strings`."""
        output_lines = []
        for line in self._lines:
            copies, continuation_copies, is_seen = next(counts), next(counts), next(counts) > 0
            is_stock = bool(line["continuation"].strip()) and is_generic_continuation(copies, continuation_copies)
            if not is_seen or (is_stock and not copies):
                counted_line = line | {"copies": copies, "copies_is_lower_bound": False}
                output_lines.append(counted_line | {"stock": True} if is_stock else counted_line)
        for line in output_lines:
            if line.pop(UNLESS_SEEN, None) is not None:
                line["left_out"] = len(self._lines) - len(output_lines)
        write_marked_jsonl(self._output_path, output_lines)
