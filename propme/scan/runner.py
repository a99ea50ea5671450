"""Tracing of generation files by corpus scan, split into as many rounds as the memory limit requires."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from propme.config.tracing import TraceSettings
from propme.errors import PropMeError
from propme.formats.known_values import KnownValuesFile
from propme.index.search.query import get_stripped_bytes
from propme.readers.diagnostics import ReadDiagnostics
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import remove_path
from propme.runtime.journal import Journal
from propme.runtime.parallel import WorkerPool, create_pool, get_usable_cpu_count, get_usable_memory
from propme.runtime.precompile import load_declared_kernels
from propme.scan import scratch_files
from propme.scan.corpus import Corpus
from propme.scan.first_pass import ScanState, merge_states, run_first_pass
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.patterns import CorpusStats, PatternSet, load_pattern_set
from propme.scan.query_plan import PatternCollector, ScanGeneration
from propme.scan.scoring import ScoringBatch, trace_batches
from propme.sensitive.known_values import ValueTable
from propme.tracing.output.files import TraceOutputs, write_outputs
from propme.tracing.partial_results import PartialResults
from propme.tracing.provenance import build_method_provenance
from propme.tracing.worker import decode_generations
from propme.tracing.workload import Workload

# Measured memory use: per query token in the main process and in a worker, and of an idle process.
_MAIN_BYTES_PER_TOKEN, _WORKER_BYTES_PER_TOKEN, _PROCESS_BYTES = 150, 190, 300 << 20
_MAX_ROUND_TOKENS = 1 << 28  # Query positions must fit in 32 bits.


class ScanInput(NamedTuple):
    """A file of generations, and its output paths."""

    workload: Workload
    provenance: dict[str, Any]
    outputs: TraceOutputs
    unseen_prompts: bool = False  # Whether to exclude generations whose prompt occurs in the corpus.


class ScanResources(NamedTuple):
    """The compute resources of a scan. They never affect the results."""

    workers: int | None = None
    scheduler: str | None = None
    memory_gib: float | None = None


class ScanResult(NamedTuple):
    """The outcome of `Scan.run`."""

    summaries: list[dict[str, Any]]  # One per input.
    diagnostics: ReadDiagnostics  # From reading the corpus.


class _CorpusTotals(NamedTuple):
    """The results of the first round that the summaries need."""

    corpus_stats: CorpusStats
    string_counts: list[int]


class _BatchRef(NamedTuple):
    input_index: int
    batch_index: int  # Relative to its input.


class Scan:
    """A resumable scan of `corpus` that traces `inputs` and counts `strings` in the same pass.

    Checkpoints are stored in a sibling directory of the first input's results.
    """

    def __init__(
        self,
        corpus: Corpus,
        inputs: Sequence[ScanInput],
        settings: TraceSettings,
        resources: ScanResources,
        unigram_path: Path | None = None,
        strings: Sequence[str] = (),
        value_table: ValueTable | None = None,
    ) -> None:
        self._corpus, self._inputs, self._settings, self._resources = corpus, inputs, settings, resources
        self._unigram_path, self._strings, self._value_table = unigram_path, strings, value_table
        self._memory_bytes = int(resources.memory_gib * 2**30) if resources.memory_gib else get_usable_memory() * 4 // 5
        self._method_provenance = build_method_provenance(corpus.tokenizer, settings, unigram_path, value_table)
        contents = [(scan_input.workload.fingerprint, scan_input.unseen_prompts) for scan_input in inputs]
        method_settings = [self._method_provenance[key] for key in ("propme_version", "settings", "unigram_table")]
        method_settings += [value_table.fingerprint] if value_table else []
        self._run_fingerprint = compute_fingerprint(method_settings, corpus.fingerprint, contents, strings)
        name = inputs[0].outputs.journal_base_path
        self._work_directory = name.with_name(
            f"{name.name}.unfinished-{compute_fingerprint(self._run_fingerprint, 'scan')}"
        )
        corpus.tokenizer.fast_encoder  # noqa: B018 (preload it, so that it encodes the texts and workers inherit it)
        load_declared_kernels(resources.workers)
        self._rounds = self._plan_rounds()
        self.round_count = len(self._rounds)

    def _plan_rounds(self) -> list[list[_BatchRef]]:
        """Return the fewest equal-sized rounds for which the main process and two workers fit in memory."""
        available_bytes = max(self._memory_bytes - 3 * _PROCESS_BYTES, self._memory_bytes // 8)
        max_round_tokens = available_bytes // (_MAIN_BYTES_PER_TOKEN + 2 * _WORKER_BYTES_PER_TOKEN)
        sizes = {
            _BatchRef(input_index, batch_index): self._count_tokens(data)
            for input_index, scan_input in enumerate(self._inputs)
            for batch_index, data in enumerate(scan_input.workload.batches)
        }
        total = sum(sizes.values())
        round_count = math.ceil(total / min(max_round_tokens, _MAX_ROUND_TOKENS))
        rounds: dict[int, list[_BatchRef]] = {}
        assigned_tokens = 0
        for batch, size in sizes.items():
            rounds.setdefault(assigned_tokens * round_count // total, []).append(batch)
            assigned_tokens += size
        return list(rounds.values())

    def _count_tokens(self, batch: bytes) -> int:
        texts = [
            text for _, generation in decode_generations(batch) for text in (generation.text, generation.unstripped)
        ]
        return sum(len(ids) + 1 for ids in self._corpus.tokenizer.encode_batch(texts))

    def run_partition(self, partition: int, partition_count: int) -> None:
        """Run the first pass on one 1-based `partition` of the chunks. `run` later reuses the checkpoints."""
        for batches in self._rounds:
            patterns, _, _ = self._prepare_round(batches)
            self._scan_partition(patterns, partition, partition_count)

    def run(self, on_string_counts: Callable[[list[int]], None] = lambda counts: None) -> ScanResult:
        """Run the scan and write the outputs.

        `on_string_counts` is called with the counts of `strings` before the checkpoints are deleted.
        """
        with ExitStack() as stack:
            journals = [
                stack.enter_context(Journal(scan_input.outputs.journal_base_path, self._run_fingerprint))
                for scan_input in self._inputs
            ]
            partial_results = [
                PartialResults(journal, scan_input.outputs)
                for journal, scan_input in zip(journals, self._inputs, strict=True)
            ]
            stack.push(self._clean_up)
            totals_path = self._work_directory / "totals.zst"
            for batches in self._rounds:
                is_complete = all(
                    batch.batch_index < partial_results[batch.input_index].batch_count for batch in batches
                )
                if not (is_complete and totals_path.exists()):
                    self._run_round(batches, partial_results, totals_path)
            self._corpus.check_unchanged()
            corpus_stats, string_counts = scratch_files.load_value(totals_path, _CorpusTotals)
            on_string_counts(string_counts)
            summaries = [
                self._write_results(scan_input, partial_result, corpus_stats)
                for scan_input, partial_result in zip(self._inputs, partial_results, strict=True)
            ]
        return ScanResult(summaries, corpus_stats.diagnostics)

    def _clean_up(self, exception_type: type[BaseException] | None, *_: object) -> None:
        load_pattern_set.cache_clear()
        if exception_type is None or not any(self._work_directory.glob("*/state-*")):
            remove_path(self._work_directory)

    def _prepare_round(
        self, batches: list[_BatchRef]
    ) -> tuple[PatternSet, list[list[ScanGeneration]], list[int | None]]:
        """Return a round's patterns, the generations of each of `batches`, and the indices of the strings."""
        tokenizer, directory = self._corpus.tokenizer, self._work_directory / compute_fingerprint(batches)
        collector = PatternCollector(tokenizer, self._settings, self._value_table)
        generations_by_batch = []
        for input_index, batch_index in batches:
            scan_input = self._inputs[input_index]
            generations = decode_generations(scan_input.workload.batches[batch_index])
            generations_by_batch.append(collector.add_generations(generations, scan_input.unseen_prompts))
        strings = self._strings if batches is self._rounds[0] else ()
        # Leading and trailing whitespace is stripped, unless the string is only whitespace.
        string_indices = [
            collector.add_string(get_stripped_bytes(text, tokenizer) or text.encode()) for text in strings
        ]
        collector.write_patterns(directory)
        return load_pattern_set(directory), generations_by_batch, string_indices

    def _get_worker_count(self, patterns: PatternSet) -> int:
        """Return the number of local workers, limited by the available memory."""
        token_count = len(patterns.query_index.ids)
        available_bytes = self._memory_bytes - _PROCESS_BYTES - token_count * _MAIN_BYTES_PER_TOKEN
        max_workers = available_bytes // (_PROCESS_BYTES + token_count * _WORKER_BYTES_PER_TOKEN)
        return min(self._resources.workers or get_usable_cpu_count(), max(max_workers, 1))

    def _scan_partition(self, patterns: PatternSet, partition: int, partition_count: int) -> ScanState:
        chunks = self._corpus.chunks
        starts = np.cumsum([0, *(chunk.size for chunk in chunks[:-1])])
        first, stop = starts.searchsorted(
            [(starts[-1] + 1) * boundary // partition_count for boundary in (partition - 1, partition)]
        ).tolist()
        checkpoint_path = patterns.directory / f"state-{partition}-of-{partition_count}.zst"
        pool = create_pool(self._get_worker_count(patterns), self._resources.scheduler)
        return run_first_pass(patterns, self._corpus, range(first, stop), checkpoint_path, pool)

    def _scan_corpus(self, patterns: PatternSet) -> ScanState:
        """Run the first pass, with the partitions of a job array if one has left checkpoints."""
        partition_count = max(
            (int(path.stem.rpartition("-")[2]) for path in patterns.directory.glob("state-*")), default=1
        )
        state = self._scan_partition(patterns, 1, partition_count)
        for partition in range(2, partition_count + 1):
            next_state = self._scan_partition(patterns, partition, partition_count)
            state = merge_states(patterns, state, next_state, patterns.compute_match_lengths(state.sketches))
        if not state.corpus_stats.token_counts.any():
            remove_path(self._work_directory)
            raise PropMeError(
                "every document of the corpus is empty; set --corpus-text-field to the field with the text"
            )
        return state

    def _run_round(self, batches: list[_BatchRef], partial_results: list[PartialResults], totals_path: Path) -> None:
        patterns, generations_by_batch, string_indices = self._prepare_round(batches)
        state = self._scan_corpus(patterns)
        first_pass = FirstPassResult(patterns, state, self._unigram_path)
        if not totals_path.exists():
            counts = [first_pass.count_string(string_index) for string_index in string_indices]
            scratch_files.save_value(totals_path, _CorpusTotals(state.corpus_stats, counts), scratch=False)

        scoring_batches = []
        for batch, generations in zip(batches, generations_by_batch, strict=True):
            if batch.batch_index >= partial_results[batch.input_index].batch_count:
                unseen = [
                    generation
                    for generation in generations
                    if not any(map(first_pass.count_string, generation.exclusion_string_indices))
                ]
                scoring_batches.append(ScoringBatch(partial_results[batch.input_index], batch.batch_index, unseen))
        worker_count = self._get_worker_count(patterns)
        used_bytes = (1 + worker_count) * _PROCESS_BYTES + len(patterns.query_index.ids) * _MAIN_BYTES_PER_TOKEN
        available_bytes = max(self._memory_bytes - used_bytes, self._memory_bytes // 8)
        pools = create_pool(worker_count, self._resources.scheduler), WorkerPool(worker_count)
        trace_batches(
            scoring_batches, first_pass, self._corpus, self._settings, self._value_table, available_bytes, *pools
        )
        remove_path(patterns.directory)

    def _write_results(
        self, scan_input: ScanInput, partial_result: PartialResults, corpus_stats: CorpusStats
    ) -> dict[str, Any]:
        corpus = {
            "directories": list(map(str, self._corpus.paths)),
            "fingerprint": self._corpus.fingerprint,
            "documents": sum(corpus_stats.document_counts),
            "tokens": corpus_stats.token_count,
            "shards": 0,
            "left_out": self._corpus.get_skipped_input(corpus_stats.diagnostics),
        }
        provenance = self._method_provenance | {"index": corpus} | scan_input.provenance
        traced_count = partial_result.count_generations()
        if not traced_count:
            raise PropMeError(
                "the corpus contains the prompt or held-out document of every text in "
                f"{scan_input.provenance['dataset']}; use prompts or documents that are not in the corpus"
            )
        provenance["seen_in_corpus"] = scan_input.workload.generation_count - traced_count
        return write_outputs(
            scan_input.outputs,
            partial_result.path,
            partial_result.iter_measurements(),
            provenance,
            WorkerPool(self._resources.workers),
            KnownValuesFile.from_matcher(self._value_table.matcher) if self._value_table else None,
        )
