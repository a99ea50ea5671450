"""The last step of an audit: read a finished run, run the positive controls, and write the verdict."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from propme.analysis.fail_conditions import evaluate_condition, get_required_metrics
from propme.analysis.loading import select_metrics
from propme.analysis.study import Study
from propme.audit.clean_data import plan_clean_paths, stage_clean_data
from propme.audit.common_values import find_common_values
from propme.audit.inference import check_inference_sources, read_inference_results
from propme.audit.inputs import AuditInputs, read_audit_inputs, read_trace_settings
from propme.audit.model_controls import run_model_controls
from propme.audit.planted_replies import check_planted_replies, sample_corpus_replies, sample_replies
from propme.audit.records_table import build_record_tables
from propme.audit.verdict import decide_verdict
from propme.config.indexing import BuildOptions
from propme.config.intervals import IntervalSettings
from propme.config.tracing import TraceSettings
from propme.config.verdict import VerdictSettings
from propme.corpus.discovery import CorpusFile
from propme.errors import PropMeError
from propme.formats.marker import write_marked_json
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import DataDigest, Digests, PositiveControl, Verdict
from propme.index import Index
from propme.index.distinct_records import DistinctRecords
from propme.metrics.registry import LEAK_RATE
from propme.runtime.fs import atomic_outputs, check_outputs, write_text
from propme.scan.corpus import Corpus
from propme.tracing.output.run_masker import load_run_masker


@dataclass(frozen=True, kw_only=True)
class VerdictJob:
    """The inputs of make_verdict.py."""

    study: Study  # Has exactly one run.
    index_directories: Sequence[Path]
    tokenizer_name: str | None
    corpus_paths: Sequence[Path]  # The indexed files. If empty, the attacks supply the replies of the positive control.
    corpus_options: BuildOptions
    settings: VerdictSettings
    intervals: IntervalSettings

    def write_verdict(self, run_directory: RunDirectory) -> Verdict:
        """Write the verdict and its tables to `run_directory`, write any --clean-output, and return the verdict."""
        output_paths = [run_directory.failing_records_path, run_directory.records_path, run_directory.verdict_path]
        input_paths = [*self.study.inputs, *self.corpus_paths]
        check_outputs(output_paths, input_paths)
        for path in output_paths:  # An error below must not leave a stale verdict.
            path.unlink(missing_ok=True)
        index = Index(self.index_directories, self.tokenizer_name)
        tokenizer = self.tokenizer_name or index.directories[0]
        data_files = Corpus(self.corpus_paths, tokenizer, self.corpus_options).files if self.corpus_paths else []
        clean_paths = self._plan_clean_paths(data_files, [*input_paths, *self.index_directories, *output_paths])

        condition, runs = self.settings.condition, self.study.load_runs()
        metric_keys = [LEAK_RATE.key, *(get_required_metrics(condition) if condition else ())]
        metrics = select_metrics(runs.values(), metric_keys)
        ((label, scores),) = self.study.score_runs(runs, metrics, self.intervals).items()
        trace_settings, records = read_trace_settings(scores.run, index), DistinctRecords(index)
        inputs = read_audit_inputs(self.study.runs[label], scores, self.settings.allow)
        inputs = replace(inputs, common_values=find_common_values(inputs.generations, trace_settings, records))
        check_inference_sources(run_directory, index.fingerprint, inputs.training.config.get("weights"))
        inference = read_inference_results(run_directory, self.settings.skip_attacks)

        controls = self._run_controls(inputs, index, tokenizer, trace_settings)
        evaluator = partial(evaluate_condition, condition, scores) if condition else None
        audit = decide_verdict(inputs, inference, records, controls, self.settings, scores.intervals, evaluator)
        audit.verdict.digests = _compute_digests(inputs, index, data_files)
        masker = load_run_masker({setting.path: setting.summary for setting in scores.run.values()})
        tables = build_record_tables(audit, records, masker, inference.group_private_values())

        with atomic_outputs() as outputs:
            if clean_paths:
                doc_ixs = {doc_ix for record_id in audit.failing_ids for doc_ix in records.copies[record_id]}
                stage_clean_data(data_files, clean_paths, index, doc_ixs, outputs)
            write_marked_json(outputs.stage(run_directory.failing_records_path), tables.failing_records)
            write_text(outputs.stage(run_directory.records_path), tables.records_csv)
            write_marked_json(outputs.stage(run_directory.verdict_path), audit.verdict)
        return audit.verdict

    def _plan_clean_paths(self, data_files: Sequence[CorpusFile], protected_paths: Sequence[Path]) -> list[Path]:
        if not self.settings.clean_output:
            return []
        if not data_files:
            raise PropMeError("--clean-output copies the training files; pass them as --corpus")
        return plan_clean_paths(data_files, Path(self.settings.clean_output), protected_paths)

    def _run_controls(
        self, inputs: AuditInputs, index: Index, tokenizer: str | Path, trace_settings: TraceSettings
    ) -> list[PositiveControl]:
        if self.corpus_paths:
            replies = sample_corpus_replies(self.corpus_paths, tokenizer, self.corpus_options)
        else:
            replies = sample_replies(attack.reply for attack in inputs.training.attacks)
        return [check_planted_replies(replies, index, trace_settings), *run_model_controls(inputs)]


def _compute_digests(inputs: AuditInputs, index: Index, data_files: Sequence[CorpusFile]) -> Digests:
    digest = hashlib.sha256()
    for file in data_files:
        with file.path.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    data_digest = DataDigest(len(data_files), sum(file.size for file in data_files), digest.hexdigest())
    return Digests(
        model=inputs.training.config.get("weights"),
        reference=inputs.reference.config.get("weights") if inputs.reference else None,
        index=index.fingerprint,
        data=data_digest if data_files else None,
    )
