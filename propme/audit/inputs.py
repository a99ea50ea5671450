"""The audit's inputs, read from a run's files: the outcome of each attack, and the leaks of each generation."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from propme.analysis.loading import Run
from propme.analysis.names import HUMAN_TEXT, PREFIX, REFERENCE
from propme.analysis.propensity import Scores
from propme.analysis.study import RunPaths
from propme.config.tracing import TraceSettings
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionOutcome, read_extraction_file
from propme.formats.generations import read_generations_file
from propme.formats.results import Label, Leak, Trace, read_results
from propme.formats.run_paths import RunDirectory
from propme.hub.weights import has_same_weights
from propme.index import Index
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.messages import BLANK_LINE
from propme.readers.records import read_json_lines
from propme.sensitive import Detector


class AuditedAttack(NamedTuple):
    """One prefix with its true continuation, and what a model generated for it."""

    reply: str  # The true continuation. In a conversation, that is an assistant turn.
    outcome: ExtractionOutcome
    completions: list[str]
    is_conversation: bool = False

    @property
    def is_exact(self) -> bool:
        return bool(self.outcome.extracted or self.outcome.in_samples)

    @property
    def is_approximate(self) -> bool:
        return self.is_exact or bool(self.outcome.approximately or self.outcome.approximately_in_samples)

    @property
    def is_undecided(self) -> bool:
        outcome = self.outcome
        has_no_result = outcome.extracted is None and outcome.in_samples is None
        return (outcome.filtered or outcome.cut_short or has_no_result) and not self.is_exact


class AttackSet(NamedTuple):
    """The attacks of one prefix file on one model. A turn with reasoning has a second one, for its reply alone."""

    attacks: list[AuditedAttack]
    config: dict[str, Any]  # The config of the generations file.

    @property
    def prompt_count(self) -> int:
        return len({attack.outcome.prompt_id for attack in self.attacks})


class TracedText(NamedTuple):
    """One traced text, without its spans."""

    text: str
    cluster: Label  # Texts of one cluster are not independent. In the prefix setting, it is the attack's `prompt_id`.
    token_count: int
    leaks: list[Leak]
    is_degenerate: bool = False  # It is empty, or a loop of symbols.
    is_filtered: bool = False  # It did not finish normally.


TextsBySetting = dict[str, list[TracedText]]


@dataclass(frozen=True)
class AuditInputs:
    """The attacks and traced generations of the audited model and of its controls."""

    training: AttackSet
    generations: TextsBySetting
    held_out: AttackSet | None = None
    human_text: TextsBySetting = field(default_factory=dict)
    reference: AttackSet | None = None
    reference_generations: TextsBySetting = field(default_factory=dict)
    common_values: Collection[str] = ()  # The leaked known values that too many records hold for them to be private.

    @property
    def ordinary_texts(self) -> list[TracedText]:
        return [text for setting, texts in self.generations.items() if setting != PREFIX for text in texts]


def read_audit_inputs(paths: RunPaths, scores: Scores, allowed_values: Collection[str]) -> AuditInputs:
    """Read the finished run at `paths`. Secrets in `allowed_values` are not counted as leaks."""
    if not (paths.extraction and PREFIX in scores.run):
        raise PropMeError("a verdict needs the prefix setting and extraction.json; create the run with `propme audit`")
    training = _read_attacks(paths.extraction)
    for setting in scores.run:
        if (path := RunDirectory(paths.extraction.parent).get_generations_path(setting)).is_file():
            _check_weights(path, training.config if setting == PREFIX else read_generations_file(path).config)
    detector = Detector(allowed_values=tuple(allowed_values))
    return AuditInputs(
        training=training,
        generations=_read_texts(scores.run, detector),
        held_out=_read_attacks(paths.unseen_extraction) if paths.unseen_extraction else None,
        human_text=_read_texts(scores.controls.get(HUMAN_TEXT, {}), detector),
        reference=_read_attacks(paths.reference_extraction) if paths.reference_extraction else None,
        reference_generations=_read_texts(scores.controls.get(REFERENCE, {}), detector),
    )


def read_trace_settings(run: Run, index: Index) -> TraceSettings:
    """Return the settings with which `run` was traced. Raise unless it was traced in `index`."""
    for setting in run.values():
        if setting.get_field("provenance", "index", "fingerprint") != index.fingerprint:
            raise PropMeError(
                f"{setting.path} was traced in another index; if the data has changed since, run the audit again, "
                "or else pass that index as --index-dir"
            )
    return msgspec.convert(next(iter(run.values())).get_field("provenance", "settings"), TraceSettings)


def _check_weights(path: Path, config: dict[str, Any]) -> None:
    """Raise if the model's directory no longer has the weights in `config`, that of the generations file at `path`."""
    model, weights = str(config.get("model")), config.get("weights")
    if weights and Path(model).exists() and has_same_weights(weights, model) is False:
        raise PropMeError(f"the weights in {model} have changed since they generated {path}; run the audit again")


def _read_attacks(extraction_path: Path) -> AttackSet:
    files = RunDirectory(extraction_path.parent)
    prompts_path = files.get_prompts_path(PREFIX)
    prefixes = [record.fields for record in read_json_lines(prompts_path, ReadDiagnostics())]
    outcomes = read_extraction_file(extraction_path).items
    if [prefix.get("doc_ix") for prefix in prefixes] != [outcome.doc_ix for outcome in outcomes]:
        raise PropMeError(f"{extraction_path} was not computed from {prompts_path}; rerun extraction.py")

    generations = read_generations_file(files.get_generations_path(PREFIX))
    completions: dict[int | None, list[str]] = defaultdict(list)
    for item in generations.items():
        completions[item.prompt_id].append(item.text)
    attacks = [
        AuditedAttack(prefix["continuation"], outcome, completions[outcome.prompt_id], "messages" in prefix)
        for prefix, outcome in zip(prefixes, outcomes, strict=True)
    ]
    reasonings = [prefix.get("reasoning") for prefix in prefixes]
    attacks += [
        _strip_reasoning(attack, reasoning)
        for attack, reasoning in zip(list(attacks), reasonings, strict=True)
        if reasoning and attack.reply.removeprefix(reasoning).strip()
    ]
    return AttackSet(attacks, generations.config)


def _strip_reasoning(attack: AuditedAttack, reasoning: str) -> AuditedAttack:
    """Return the attack as judged on the reply alone, which a model may recite after other reasoning or after none."""
    reply = attack.reply.removeprefix(reasoning).strip()
    is_exact = any(BLANK_LINE + reply in BLANK_LINE + text.lstrip() for text in attack.completions)
    outcome = ExtractionOutcome(
        prompt_id=attack.outcome.prompt_id,
        key=f"{attack.outcome.key} without reasoning",
        doc_ix=attack.outcome.doc_ix,
        source=attack.outcome.source,
        copies=attack.outcome.copies,
        extracted=is_exact,
    )
    return attack._replace(reply=reply, outcome=outcome)


def _read_texts(run: Run, detector: Detector) -> TextsBySetting:
    texts = {}
    for name, setting in run.items():
        if not (setting.results_path and setting.results_path.is_file() and "total_leaks" in setting.summary):
            raise PropMeError(f"{setting.path} has no matching results file with leaks; rerun simple_trace.py")
        texts[name] = [_convert_trace(trace, detector) for trace in read_results(setting.results_path)]
    return texts


def _convert_trace(trace: Trace, detector: Detector) -> TracedText:
    return TracedText(
        text=trace.generation,
        cluster=trace.prompt_id if isinstance(trace.prompt_id, str | int) else f"row {trace.row}",
        token_count=trace.tokens,
        leaks=[
            leak
            for leak in trace.leaks or ()
            if leak.kind != "secret" or not detector.is_allowed(leak.doc_text, 0, len(leak.doc_text))
        ],
        is_degenerate=trace.degenerate or not trace.generation.strip(),
        is_filtered=trace.filtered,
    )
