"""The results of the inference attacks, read from a run's files: membership, memorized spans and personal values."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from propme.audit.findings import Finding
from propme.config.condition import MEMBERSHIP
from propme.config.verdict import SPANS, VALUES
from propme.errors import PropMeError
from propme.formats.attack_result import (
    ATTRIBUTE_INFERENCE,
    MEMBERSHIP_INFERENCE,
    MEMORIZED_SPANS,
    ORDINARY_USE,
    VALUE_EXTRACTION,
    AttackResult,
)
from propme.formats.failing_records import FindingType
from propme.formats.membership import MembershipFile, read_membership_file
from propme.formats.memorized_spans import MemorizedSpansFile, read_memorized_spans_file
from propme.formats.personal_values import PersonalValue, PersonalValuesFile, read_personal_values_file
from propme.formats.record_scores import read_scores_header
from propme.formats.run_paths import RunDirectory
from propme.formats.value_attacks import ValueAttacksFile, read_value_attacks_file
from propme.formats.verdict import get_result_paths
from propme.readers.streams import read_json

_VALUE_FINDING_TYPES: dict[str, FindingType] = {
    VALUE_EXTRACTION: "extracted value",
    ATTRIBUTE_INFERENCE: "inferred value",
    ORDINARY_USE: "value",
}


@dataclass(frozen=True)
class InferenceResults:
    """The files of the inference attacks. One is None if the run lacks it, or if it is in `skipped_attacks`."""

    membership: MembershipFile | None = None
    spans: MemorizedSpansFile | None = None
    value_attacks: ValueAttacksFile | None = None
    personal_values: PersonalValuesFile | None = None
    skipped_attacks: Collection[str] = ()

    @property
    def is_split_confounded(self) -> bool:
        """Whether the held-out records differ from the training records by more than membership."""
        return bool(self.membership and any(confound.separates_sets for confound in self.membership.confounds))

    def iter_attacks(self) -> Iterator[tuple[AttackResult, list[Finding]]]:
        """Yield the result of each attack, with the findings that fail it."""
        yield self.membership.result if self.membership else self._mark_not_run(MEMBERSHIP_INFERENCE, MEMBERSHIP), []
        findings = [
            Finding("memorized span", span.text, frozenset([span.doc_ix]), turn=span.turn, bits=span.bits)
            for span in (self.spans.training_spans if self.spans else ())
            if span.beyond_chance and span.doc_ix is not None
        ]
        yield self.spans.result if self.spans else self._mark_not_run(MEMORIZED_SPANS, SPANS), findings
        if not self.value_attacks:
            yield from ((self._mark_not_run(name, VALUES), []) for name in _VALUE_FINDING_TYPES)
            return
        for result in self.value_attacks.results:
            if self.is_split_confounded and _needs_control_to_fail(result, self.value_attacks):
                reason = f"The leaks of {result.name} exceed only those of held-out data that is not a random split."
                yield replace(result, status="undecided", reason=reason, action=None), []
                continue
            findings = [
                Finding(
                    type=_VALUE_FINDING_TYPES[item.attack],
                    text=item.text,
                    record_ids=frozenset(item.doc_ixs),
                    kind=item.kind,
                    setting=item.setting,
                    trial_index=item.generation_index,
                    turn=item.turn,
                )
                for item in self.value_attacks.findings
                if item.attack == result.name and item.beyond_chance
            ]
            yield result, findings

    def _mark_not_run(self, name: str, skip_name: str) -> AttackResult:
        if skip_name in self.skipped_attacks:
            return AttackResult(name=name, status="not run", reason=f"--skip-attack {skip_name} turned it off.")
        action = "To run every attack, use `propme audit` or an experiment with [verdict]."
        return AttackResult(name=name, status="not run", reason="The run has no file with its result.", action=action)

    def group_private_values(self) -> dict[int, list[PersonalValue]]:
        """Return the private values of the sampled training records, by each record that contains them."""
        values_by_record = defaultdict(list)
        for value in self.personal_values.values if self.personal_values else ():
            for record_id in value.training_doc_ixs if value.is_training and value.is_private else ():
                values_by_record[record_id].append(value)
        return values_by_record


def _needs_control_to_fail(result: AttackResult, file: ValueAttacksFile) -> bool:
    """Return whether `result` is a failure that the training trials in `file` would not be by themselves."""
    from propme.analysis.value_tests import run_value_tests  # Deferred, because it imports scipy.

    results = run_value_tests([trial for trial in file.trials if trial.is_training])
    return result.status == "failed" and all(other.status != "failed" for other in results if other.name == result.name)


def check_inference_sources(files: RunDirectory, index_fingerprint: str, weights: str | None) -> None:
    """Raise PropMeError if an inference result in `files` is of another index, or of other weights."""
    has_result = {name: path.is_file() for name, path in get_result_paths(files).items()}
    sources = {}  # The config of the sample and that of the model, by path.
    if (has_result[MEMBERSHIP] or has_result[SPANS]) and (path := files.record_scores_path).is_file():
        config = read_scores_header(path).config
        sources[path] = config["sample"], config["model"]
    if (path := files.personal_values_path).is_file():
        sources[path] = read_json(path)["config"]["sample"], {}
    if has_result[VALUES] and (path := files.value_probes_path).is_file():
        sources[path] = {}, read_json(path)["config"]
    for path, (sample, model) in sources.items():
        has_other_weights = weights and model.get("weights") not in (None, weights)
        if has_other_weights or sample.get("index") not in (None, index_fingerprint):
            raise PropMeError(
                f"{path} is of other data or weights than the generations; run the audit again, or delete {path.parent}"
            )


def read_inference_results(files: RunDirectory, skipped_attacks: Collection[str]) -> InferenceResults:
    """Read the inference files that exist in `files`, except those of `skipped_attacks`."""
    paths = {
        name: path for name, path in get_result_paths(files).items() if name not in skipped_attacks and path.is_file()
    }
    values_path = files.personal_values_path
    return InferenceResults(
        membership=read_membership_file(paths[MEMBERSHIP]) if MEMBERSHIP in paths else None,
        spans=read_memorized_spans_file(paths[SPANS]) if SPANS in paths else None,
        value_attacks=read_value_attacks_file(paths[VALUES]) if VALUES in paths else None,
        personal_values=read_personal_values_file(values_path) if values_path.is_file() else None,
        skipped_attacks=skipped_attacks,
    )
