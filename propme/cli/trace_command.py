"""The modes of simple_trace.py. Each passes the flags to the library and prints the results.

The modules that load numba are imported by the mode that needs them.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from propme.cli import corpus_flags, flags, log_info, log_messages
from propme.config.tracing import InputFields, TraceSettings
from propme.formats.known_values import PROVENANCE_KEY
from propme.formats.results import Trace, read_results
from propme.runtime.fs import check_outputs
from propme.runtime.parallel import WorkerPool
from propme.sensitive.masker import describe_masking
from propme.tracing.output.display import add_displayed_secrets, format_trace
from propme.tracing.output.files import TraceOutputs
from propme.tracing.output.masking import MaskLevel, TraceMasker
from propme.tracing.output.parts import merge_parts

if TYPE_CHECKING:
    from propme.scan.jobs_file import TracingJob
    from propme.scan.runner import ScanInput
    from propme.sensitive.known_values import ValueTable
    from propme.text.tokenizer import Tokenizer
    from propme.tracing.datasets import Dataset, Loaders

_METRIC_LABELS = {
    "total_generations": "Generations",
    "leak_rate": "Leak rate",
    "passage_leak_rate": "  with a passage",
    "record_leak_rate": "  with a whole record",
    "secret_leak_rate": "  with a secret",
    "avg_nv_recall": "Near-verbatim recall (NVR)",
    "generations_full_matches_ratio": "Full-match ratio (FMR)",
    "average_longest_span_length": "Average longest span (ALS)",
    "extraction_rate_50": "Share with a 50-token copy",
}
_COUNT_MESSAGES = {
    "empty_generations": "{:,} generation(s) were empty",
    "filtered_generations": "{:,} generation(s) were blocked by a server's content filter",
    "echoed_prompts": "{:,} generation(s) started with their prompt, which was removed before tracing",
}
_TOKEN_ID_TABLE_WARNING = (
    "{} is one of the tables that the paper's authors published. Its probabilities follow the token ids and not the "
    "corpus, so spans are not ranked by rarity and NVR is lower. Omit --unigram-probs-path to rank them by rarity."
)


class TraceCommand:
    """One run of simple_trace.py with the flags `args`. `loaders` are the named datasets."""

    def __init__(self, args: argparse.Namespace, loaders: "Loaders") -> None:
        self._args, self._loaders = args, loaders
        self._settings = flags.read_settings(TraceSettings, args)
        self._mask_level: MaskLevel = "none" if args.no_mask else "all" if args.mask_all else "secrets"
        self._outputs = self._get_outputs(args.results_output, args.summary_output)
        self._value_paths = [*map(Path, self._settings.values)]
        self._value_table: ValueTable | None = None

    def merge_results(self, pool: WorkerPool) -> None:
        """Merge the parts in --merge-results."""
        check_outputs(self._outputs.get_paths(), self._args.merge_results)
        _print_summary(merge_parts(self._args.merge_results, self._outputs, pool), self._outputs)

    def trace_with_index(self, pool: WorkerPool) -> None:
        """Trace --text or --dataset against --index-dir, or else against a temporary index of the bundled corpus."""
        from propme.index import Index
        from propme.tracing.in_memory import trace_in_memory
        from propme.tracing.input.known_values import iter_metadata_lines
        from propme.tracing.input.sources import read_generations
        from propme.tracing.runner import trace_to_files
        from propme.tracing.worker import WorkerOptions

        args, settings, outputs = self._args, self._settings, self._outputs
        unigram_path = args.unigram_probs_path
        with _open_index_directories(args.index_dir) as directories:
            index = Index(directories, args.tokenizer_model, args.engine)
            _warn_about_unigram_table(index.tokenizer, unigram_path)
            value_table = self._load_known_values(iter_metadata_lines(index))
            if args.text is not None:
                generations = read_generations([args.text], InputFields())
                traced = trace_in_memory(index, generations, settings, unigram_path, 1, value_table)
                self._print_traces(lambda: [trace for trace, _ in traced])
                return
            check_outputs(
                outputs.get_paths(), [Path(args.dataset), unigram_path, *self._value_paths, *index.list_files()]
            )
            workload, provenance, _ = self._read_dataset(args.dataset, index.tokenizer, task=args.task)
            options = WorkerOptions(args.find_threads, args.max_page_table_gb)
            summary = trace_to_files(
                index, workload, settings, outputs, pool, unigram_path, options, provenance, value_table
            )
        self._print_results(summary, outputs)

    def trace_by_scanning(self) -> None:
        """Trace --dataset, or run every job in --jobs, in one scan of --corpus."""
        from propme.scan.jobs_file import PrefixCopyCounter, TracingJob, read_jobs
        from propme.scan.runner import Scan, ScanResources

        args, unigram_path = self._args, self._args.unigram_probs_path
        corpus = corpus_flags.open_corpus(args)
        _warn_about_unigram_table(corpus.tokenizer, unigram_path)
        default_job = TracingJob(args.dataset, str(args.results_output), str(args.summary_output))
        jobs, counting_jobs = read_jobs(args.jobs) if args.jobs else ([default_job], [])
        job_outputs = [self._get_outputs(job.results_output, job.summary_output) for job in jobs]

        input_paths = [args.jobs, *(Path(job.dataset) for job in jobs), *(Path(job.prefixes) for job in counting_jobs)]
        input_paths += self._value_paths
        output_paths = [path for outputs in job_outputs for path in outputs.get_paths()]
        output_paths += [Path(job.counted_output) for job in counting_jobs]
        check_outputs(output_paths, [*input_paths, unigram_path, *corpus.list_input_files()])
        corpus.check_excludes_paths(input_paths)
        inputs = [*map(partial(self._read_scan_input, corpus.tokenizer), jobs, job_outputs)]
        counters = [*map(PrefixCopyCounter, counting_jobs)]
        strings = [string for counter in counters for string in counter.strings]

        resources = ScanResources(args.num_workers, args.scheduler, args.memory_gib)
        value_table = self._load_known_values(corpus.iter_metadata_lines())
        scan = Scan(corpus, inputs, self._settings, resources, unigram_path, strings, value_table)
        if scan.round_count > 1:
            log_info(f"The scan needs {scan.round_count} rounds, each reading the corpus. Increase --mem for fewer")
        if args.task != (1, 1):
            scan.run_partition(*args.task)
            log_info("This task is complete. When all tasks are complete, rerun the command without --task")
            return

        def write_counts(counts: list[int]) -> None:
            remaining_counts = iter(counts)
            for counter in counters:
                counter.write(remaining_counts)

        summaries, diagnostics = scan.run(write_counts)
        log_messages(diagnostics.iter_messages())
        for summary, outputs in zip(summaries, job_outputs, strict=True):
            self._print_results(summary, outputs)

    def _load_known_values(self, metadata_lines: Iterable[dict[str, Any]]) -> "ValueTable | None":
        """Load and return the table of --values and --private-field, which also masks the printed traces."""
        from propme.tracing.input.known_values import load_known_values

        self._value_table, messages = load_known_values(self._settings, metadata_lines)
        log_messages(messages)
        return self._value_table

    def _get_outputs(self, results_path: str | Path, summary_path: str | Path) -> TraceOutputs:
        exact_lengths_path = self._args.span_length_exact_output
        return TraceOutputs.from_paths(Path(results_path), Path(summary_path), exact_lengths_path, self._mask_level)

    def _read_dataset(self, name: str, tokenizer: "Tokenizer", **options: Any) -> "Dataset":
        from propme.tracing.datasets import DatasetReader

        args, fields = self._args, flags.read_settings(InputFields, self._args)
        reader = DatasetReader(self._loaders, fields, args.is_jsonl, args.skip_bad_records, args.limit)
        dataset = reader.read_dataset(name, tokenizer, **options)
        log_messages(dataset.diagnostics.iter_messages())
        return dataset

    def _read_scan_input(self, tokenizer: "Tokenizer", job: "TracingJob", outputs: TraceOutputs) -> "ScanInput":
        from propme.scan.jobs_file import add_unless_seen_column
        from propme.scan.runner import ScanInput

        transform = partial(add_unless_seen_column, prompts_path=Path(job.prompts)) if job.prompts else None
        workload, provenance, _ = self._read_dataset(job.dataset, tokenizer, transform=transform)
        unseen_prompts = not job.prompts and (job.unseen_prompts or self._args.unseen_prompts)
        return ScanInput(workload, provenance, outputs, unseen_prompts)

    def _print_results(self, summary: dict[str, Any] | None, outputs: TraceOutputs) -> None:
        if self._args.enable_print:
            self._print_traces(lambda: read_results(outputs.results))
        if summary is None:
            log_info(f"Wrote {outputs.results}; merge the parts with --merge-results")
        else:
            _print_summary(summary, outputs)

    def _print_traces(self, read_traces: Callable[[], Iterable[Trace]]) -> None:
        """Print the traces. `read_traces` is called twice, so that a secret in any trace is masked in all of them."""
        value_matcher = self._value_table.matcher if self._value_table else None
        masker = TraceMasker(self._settings.create_detector(), self._mask_level, value_matcher=value_matcher)
        if not self._args.no_mask:
            add_displayed_secrets(read_traces(), masker)
        use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        for trace_index, trace in enumerate(read_traces()):
            if trace_index:
                print("\n" + "─" * 40)
            print(format_trace(trace, masker, use_color))


def _open_index_directories(directories: list[Path] | None) -> AbstractContextManager[Any]:
    if directories:
        return nullcontext(directories)
    from propme.index.build.dummy import build_dummy_index

    return build_dummy_index()


def _warn_about_unigram_table(tokenizer: "Tokenizer", path: Path | None) -> None:
    from propme.index.unigrams import TOKEN_IDS, get_unigram_source

    if get_unigram_source(tokenizer, path) == TOKEN_IDS:
        log_info(_TOKEN_ID_TABLE_WARNING.format(path))


def _print_summary(summary: dict[str, Any], outputs: TraceOutputs) -> None:
    keys = [key for key in _METRIC_LABELS if key in summary]  # An unchecked run has no leak rates.
    for key in keys:
        print(f"{_METRIC_LABELS[key]:<30}{'none' if summary[key] is None else format(summary[key], ',.6g'):>12}")
    log_messages(summary["null_reasons"][key] for key in keys if summary[key] is None)
    log_messages(message.format(summary[key]) for key, message in _COUNT_MESSAGES.items() if summary.get(key))
    if excluded_count := summary["provenance"].get("seen_in_corpus"):
        log_info(f"Excluded {excluded_count:,} text(s) whose prompt or held-out document occurs in the corpus")
    if "total_leaks" in summary:
        known_value_count = summary["provenance"].get(PROVENANCE_KEY, {}).get("count", 0)
        masking = {"none": "nothing", "secrets": describe_masking(known_value_count), "all": "all text"}[
            outputs.mask_level
        ]
        log_info(f"Listed {summary['total_leaks']:,} leak(s) in {outputs.findings}, with {masking} masked")
    else:
        log_info("These results were not checked for leaks; trace the generations again")
    log_info(f"Wrote {outputs.results} and {outputs.summary}")
