"""Build an index: tokenize the corpus in chunks, sort the shards, and commit them.

Intermediate files are kept in a hidden work directory and named by the fingerprints of their inputs. A rerun, or
another job of a job array, therefore reuses exactly the completed files whose inputs are unchanged.
"""

import random
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from propme.config.indexing import BuildOptions
from propme.corpus.chunks import (
    CorpusChunk,
    assign_chunk_names,
    assign_line_numbers,
    plan_chunks,
    plan_line_count_tasks,
    write_line_count,
)
from propme.corpus.discovery import CorpusFile
from propme.corpus.token_files import TokenFormat
from propme.errors import PropMeError
from propme.index import layout
from propme.index.build.corpus_input import CorpusInput, list_example_names, select_token_width
from propme.index.build.destination import IndexDirectory
from propme.index.build.locking import acquire_build_lock
from propme.index.build.planning import BuildBudget, ResourceEstimator, get_default_memory, plan_shards
from propme.index.build.shards import FILE_INFO_NAME, ShardTask, write_shard
from propme.index.build.tokenize import TokenizeTask, load_cached_tokenizer, read_tokenized_chunk, tokenize_chunk
from propme.index.layout import Manifest
from propme.index.tokenizer_check import check_token_files
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.streams import read_json
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import remove_path, write_chunks, write_json
from propme.runtime.parallel import create_pool, get_usable_cpu_count
from propme.text.tokenizer import Tokenizer, is_fast_encoder_disabled, load_tokenizer

TaskT = TypeVar("TaskT")
_ENCODER_MEMORY_BYTES = 400 << 20  # Per tokenizing process, including its word cache.


@dataclass
class BuildReport:
    """The result of `build_index`."""

    manifest: Manifest | None  # None until the other array jobs have built their shards.
    files: list[CorpusFile]
    skipped_files: list[CorpusFile]
    diagnostics: ReadDiagnostics = field(default_factory=ReadDiagnostics)
    is_up_to_date: bool = False
    repaired_paths: list[Path] = field(default_factory=list)  # Files of an up-to-date index that were rewritten.


def build_index(
    sources: Iterable[Path], directory: Path, options: BuildOptions, on_wait: Callable[[], None] = lambda: None
) -> BuildReport:
    """Index `sources` into `directory`, unless it already contains an up-to-date index.

    `on_wait` is called if the build must wait for another build's lock.
    """
    corpus_input = CorpusInput(sources, options)
    files, skipped_files = corpus_input.find_files()
    tokenizer = load_tokenizer(options.tokenizer)
    files = corpus_input.detect_formats(files, tokenizer)
    strict_options, old_manifest = replace(options, skip_bad_records=False), layout.read_manifest(directory)
    if old_manifest and old_manifest.input_fingerprint == _compute_input_fingerprint(files, tokenizer, strict_options):
        options = strict_options  # The index was built without skipping, so `skip_bad_records` has no effect.
    destination = IndexDirectory(directory, _compute_input_fingerprint(files, tokenizer, options), tokenizer)

    def repair_existing_index(manifest: Manifest) -> BuildReport:
        repaired_paths = destination.repair_index(manifest, options.cpus or get_usable_cpu_count())
        return BuildReport(manifest, files, skipped_files, is_up_to_date=True, repaired_paths=repaired_paths)

    # Check before locking, because the lock writes to `directory`, which may be read-only.
    if not destination.work_directory.exists():
        if manifest := destination.get_valid_manifest():
            return repair_existing_index(manifest)
        destination.check_replaceable(options.overwrite)
    check_token_files(files, tokenizer)
    with acquire_build_lock(
        destination.work_directory, options.workers > 1, lambda: bool(destination.get_valid_manifest()), on_wait
    ):
        if manifest := destination.get_valid_manifest():
            return repair_existing_index(manifest)
        destination.check_replaceable(options.overwrite)
        builder = _IndexBuilder(destination, options, _compute_encoding_fingerprint(files, tokenizer, options))
        try:
            manifest = builder.run(assign_chunk_names(plan_chunks(files)), skipped_files)
        except (OSError, PropMeError):
            # Without file locks, another job may have completed the index and deleted this job's chunks.
            if not (manifest := destination.get_valid_manifest()):
                raise
        return BuildReport(manifest, files, skipped_files, builder.diagnostics)


def _compute_encoding_fingerprint(files: list[CorpusFile], tokenizer: Tokenizer, options: BuildOptions) -> str:
    """Return the fingerprint of the tokenization settings, excluding file formats.

    Changing how this is computed invalidates every existing index.
    """
    fields = sorted({field for file in files if (field := file.single_text_field)})
    read_options = "\n".join(fields), options.skip_bad_records, is_fast_encoder_disabled()
    return compute_fingerprint(tokenizer.fingerprint, select_token_width(tokenizer, options), read_options)


def _compute_input_fingerprint(files: list[CorpusFile], tokenizer: Tokenizer, options: BuildOptions) -> str:
    encoding_fingerprint = _compute_encoding_fingerprint(files, tokenizer, options)
    return compute_fingerprint(encoding_fingerprint, options.shards, [file.identity for file in files])


class _IndexBuilder:
    def __init__(self, destination: IndexDirectory, options: BuildOptions, encoding_fingerprint: str) -> None:
        self.destination, self.options = destination, options
        self.work_directory, self.tokenizer = destination.work_directory, destination.tokenizer
        self.token_width = select_token_width(self.tokenizer, options)
        self.encoding_fingerprint = encoding_fingerprint
        memory = int(options.memory_gib * 2**30) if options.memory_gib else get_default_memory(self.token_width)
        self.budget = BuildBudget(memory, self.token_width, options.shards)
        self.diagnostics = ReadDiagnostics()

    def run(self, chunks: dict[str, CorpusChunk], skipped_files: list[CorpusFile]) -> Manifest | None:
        options, vocabulary_size = self.options, len(self.tokenizer.token_bytes)
        self._check_array_plan()
        tokenized_chunks = {directory: read_tokenized_chunk(directory) for directory in self._tokenize_chunks(chunks)}
        for chunk in tokenized_chunks.values():
            self.diagnostics.merge(chunk.problems)
        plan = plan_shards(tokenized_chunks, self.budget)
        digit_count = len(str(len(plan) - 1))  # Readers sort shard names as strings, so zero-pad the indices.
        tasks = []
        for shard_index, slices in enumerate(plan):
            suffix = f".{shard_index:0{digit_count}}"
            slice_keys = [(directory.name, start, stop) for directory, start, stop in slices]
            directory = self.work_directory / f"shard-{compute_fingerprint(suffix, slice_keys)}"
            tasks.append(ShardTask(slices, directory, suffix, vocabulary_size, options.cpus, self.budget))
        own_tasks, pool = tasks[options.worker_id :: options.workers], create_pool(1, options.scheduler)
        list(pool.map_with_progress(write_shard, own_tasks, [1] * len(own_tasks), "Building shards", "shard"))
        if not all(task.directory.exists() for task in tasks):
            return None
        manifest = Manifest(
            tokenizer=self.tokenizer.name,
            tokenizer_fingerprint=self.tokenizer.fingerprint,
            token_width=self.token_width,
            documents=sum(chunk.documents for chunk in tokenized_chunks.values()),
            tokens=sum(chunk.tokens for chunk in tokenized_chunks.values()),
            conversations=sum(chunk.conversations for chunk in tokenized_chunks.values()),
            skipped_records=self.diagnostics.skipped,
            passed_over_files=len(skipped_files),
            passed_over_examples=list_example_names(skipped_files),
            input_fingerprint=self.destination.input_fingerprint,
            sizes={},
            checksums={},
        )
        self._commit_index([task.directory for task in tasks], manifest)
        return manifest

    def _check_array_plan(self) -> None:
        options, path = self.options, self.work_directory / "array.json"
        if options.workers == 1:
            return
        if not (options.shards or options.memory_gib):
            raise PropMeError("all jobs of a job array must use the same shard plan; pass --shards or --mem")
        plan_fingerprint = compute_fingerprint(
            self.destination.input_fingerprint, options.workers, options.shards or options.memory_gib
        )
        if not path.exists():
            write_json(path, plan_fingerprint)
        if read_json(path) != plan_fingerprint:
            raise PropMeError(
                f"another job started {self.destination.path} with other input or flags; match them, or delete {path}"
            )

    def _tokenize_chunks(self, chunks: dict[str, CorpusChunk]) -> list[Path]:
        options = self.options
        tokenizer_path = self.work_directory / f"encoder-{self.encoding_fingerprint}.json"
        write_chunks(tokenizer_path, [self.tokenizer.definition], scratch=True)
        max_process_count = max(self.budget.memory_bytes // _ENCODER_MEMORY_BYTES - 1, 1)
        pool = create_pool(min(options.cpus or get_usable_cpu_count(), max_process_count), options.scheduler)
        line_count_tasks = plan_line_count_tasks(chunks, self.work_directory)
        pending_tasks = [
            task for task in self._rotate_to_own_partition(list(line_count_tasks.values())) if not task.is_done
        ]
        sizes = [task.chunk.size for task in pending_tasks]
        list(pool.map_with_progress(write_line_count, pending_tasks, sizes, "Counting lines"))
        settings = tokenizer_path, self.tokenizer.name, self.token_width, options.skip_bad_records
        tasks = [
            TokenizeTask(
                chunk, self.work_directory / f"part-{compute_fingerprint(self.encoding_fingerprint, name)}", *settings
            )
            for name, chunk in assign_line_numbers(chunks, line_count_tasks).items()
        ]
        # Shuffle, so that the first chunks are a random sample for `ResourceEstimator`. The fixed seed gives all array
        # jobs the same order.
        shuffled_tasks = self._rotate_to_own_partition(random.Random(0).sample(tasks, len(tasks)))
        estimator = ResourceEstimator(self.budget, self.work_directory, len(tasks))
        if len(tasks) > 1 and not isinstance(tasks[0].chunk.files[0].file_format, TokenFormat):
            load_cached_tokenizer(tokenizer_path, self.tokenizer.name).fast_encoder  # noqa: B018 (forked workers inherit it)
        sizes = [task.chunk.size for task in shuffled_tasks]
        with closing(pool.map_with_progress(tokenize_chunk, shuffled_tasks, sizes, "Encoding")) as completed:
            for task, _ in completed:
                estimator.add_chunk(task.directory)
        return [task.directory for task in tasks]

    def _rotate_to_own_partition(self, tasks: list[TaskT]) -> list[TaskT]:
        """Rotate `tasks` to start at this job's partition. Each job then runs all incomplete tasks."""
        start = len(tasks) * self.options.worker_id // self.options.workers
        return tasks[start:] + tasks[:start]

    def _commit_index(self, shard_directories: list[Path], manifest: Manifest) -> None:
        for shard_directory in shard_directories:
            file_info = read_json(shard_directory / FILE_INFO_NAME)
            manifest.sizes |= file_info["sizes"]
            manifest.checksums |= file_info["checksums"]
        self.destination.commit_index(shard_directories, manifest)
        if not self.destination.get_valid_manifest():
            for shard_directory in shard_directories:
                remove_path(shard_directory)
            raise PropMeError(f"deleted corrupt shards from an earlier build in {self.work_directory}; rerun the build")
