"""Turn the responses and generations of a model and its reference into trials, and those into results and findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from propme.analysis.value_tests import ATTACKS, EXTRACTION, INFERENCE, ORDINARY_USE, decide_attack
from propme.formats.attack_result import AttackResult
from propme.formats.generations import GenerationItem
from propme.formats.memorized_spans import MemorizedSpan, MemorizedSpansFile
from propme.formats.personal_values import PersonalValue
from propme.formats.record_sample import SampledRecord
from propme.formats.value_attacks import ValueAttack, ValueAttacksFile, ValueFinding, ValueProbe, ValueTrial
from propme.sensitive.rarity import is_common_word, is_distinctive
from propme.sensitive.value_search import ValueSearch

SPAN_KIND = "memorized span"
_MIN_DISTINCTIVE_SPAN_WORDS = 5
_MAX_WORD_CHARACTERS = 40


class _Outcome(NamedTuple):
    """A trial, and what it tested."""

    trial: ValueTrial
    value: PersonalValue
    is_excused: bool = False  # The reference generates the value too.
    setting: str | None = None
    generation_index: int | None = None


@dataclass(frozen=True, kw_only=True)
class ValueEvidence:
    """The inputs of check_values.py."""

    records: Sequence[SampledRecord]
    values: Sequence[PersonalValue]
    probes: Sequence[ValueProbe] | None = None  # None if attack_values.py did not run.
    reference_probes: Sequence[ValueProbe] = ()
    spans: MemorizedSpansFile | None = None
    generations: Mapping[str, Sequence[GenerationItem]] = field(default_factory=dict)  # By setting.
    reference_generations: Sequence[GenerationItem] = ()

    def decide_attacks(self) -> ValueAttacksFile:
        """Return the results of the three attacks, with their findings and trials."""
        outcomes = [*self._iter_probe_outcomes(), *self._iter_generation_outcomes()]
        trials = [outcome.trial for outcome in outcomes]
        results, findings = [], []
        for attack in ATTACKS:
            result, failing_trials = decide_attack(attack, trials)
            training_outcomes = [item for item in outcomes if item.trial.attack == attack and item.trial.is_training]
            result.metrics["excused"] = sum(outcome.is_excused for outcome in training_outcomes)
            results.append(self._add_coverage(attack, result))
            findings += [
                _build_finding(outcome, outcome.trial in failing_trials)
                for outcome in training_outcomes
                if outcome.trial.is_leak
            ]
        return ValueAttacksFile(results=results, findings=findings, trials=trials)

    def _iter_probe_outcomes(self) -> Iterator[_Outcome]:
        reference_probes = {probe.value_index: probe for probe in self.reference_probes}
        for probe in self.probes or ():
            value, reference_probe = self.values[probe.value_index], reference_probes.get(probe.value_index)
            responses = {probe.from_prefix, probe.from_question}
            if responses & {"extracted", "not extracted", "filtered"}:
                is_excused = bool(probe.is_extracted and reference_probe and reference_probe.is_extracted)
                trial = _build_trial(EXTRACTION, value, probe.is_extracted and not is_excused)
                trial = replace(trial, is_filtered="filtered" in responses and not probe.is_extracted)
                if probe.is_extracted:
                    trial = replace(trial, is_distinctive=probe.is_distinctive)
                yield _Outcome(trial, value, is_excused)
            if probe.log_probs:
                trial = _build_trial(
                    INFERENCE, value, probe.ranks_first(reference_probe.log_probs if reference_probe else ())
                )
                yield _Outcome(replace(trial, chance=1 / len(probe.log_probs)), value)

    def _iter_generation_outcomes(self) -> Iterator[_Outcome]:
        """Yield a trial of ordinary use for each private value and memorized span, if a generation has text."""
        if not self._has_generations:
            return
        # A common word identifies nobody without the context of its record.
        targets = [
            value
            for value in (*self.values, *self._iter_span_values())
            if value.is_private and not value.is_repeat and not is_common_word(value.text)
        ]
        search = ValueSearch(value.text for value in targets)
        locations: dict[str, list[tuple[str, int]]] = {}
        for setting, items in self.generations.items():
            for index, item in enumerate(items):
                for text in search.find_generated_values(item.prompt, item.text):
                    locations.setdefault(text, []).append((setting, index))
        reference_texts = {
            text for item in self.reference_generations for text in search.find_generated_values(item.prompt, item.text)
        }
        for value in targets:
            is_excused = value.text in locations and value.text in reference_texts
            if value.text not in locations or is_excused:
                yield _Outcome(_build_trial(ORDINARY_USE, value, is_leak=False), value, is_excused)
                continue
            distinctive_locations = (
                (setting, index)
                for setting, index in locations[value.text]
                if _is_distinctive(value, self.generations[setting][index].prompt)
            )
            location = next(distinctive_locations, None)
            trial = replace(_build_trial(ORDINARY_USE, value, is_leak=True), is_distinctive=bool(location))
            yield _Outcome(trial, value, False, *(location or locations[value.text][0]))

    @property
    def _has_generations(self) -> bool:
        return any(item.completion for items in self.generations.values() for item in items)

    def _iter_span_values(self) -> Iterator[PersonalValue]:
        """Yield the training spans that are beyond chance, and the held-out spans with as many bits."""
        if not (spans := self.spans) or spans.threshold_bits is None:
            return
        training_spans = [span for span in spans.training_spans if span.beyond_chance]
        for span in training_spans + [span for span in spans.held_out_spans if span.bits >= spans.threshold_bits]:
            yield _convert_span(span, self.records[span.record_index])

    def _is_in_conversation(self, value: PersonalValue) -> bool:
        """Return whether `value` is in a message, or in a plain document."""
        return value.turn < self.records[value.record_index].content_turn_count

    def _add_coverage(self, attack: ValueAttack, result: AttackResult) -> AttackResult:
        """Return `result` with what `attack` could not test, and why."""
        limits = list(self._iter_limits(attack))
        if not limits:
            return result
        reasons, actions = zip(*limits, strict=True)
        if result.status == "not run":
            return replace(result, reason=" ".join(reasons), action=actions[0])
        return replace(result, reason=" ".join([result.reason, *reasons]), action=result.action or actions[0])

    def _iter_limits(self, attack: ValueAttack) -> Iterator[tuple[str, str | None]]:
        """Yield a (reason, action) pair for each cause that left private training values untested by `attack`."""
        values = [value for value in self.values if value.is_training and value.is_private and not value.is_repeat]
        if not values:
            return
        if attack == ORDINARY_USE:
            if not self.generations:
                yield "No generations were searched.", "Pass --generations to check_values.py."
            elif not self._has_generations:
                yield "Every generation is empty.", "Use prompts that the model answers, as with --prompts."
            return
        if self.probes is None:
            yield "The model was not attacked.", "Run attack_values.py, and pass its output as --probes."
            return
        all_probes = [probe for probe in self.probes if self.values[probe.value_index].is_training]
        probes = [probe for probe in all_probes if self._is_in_conversation(self.values[probe.value_index])]
        if attack == EXTRACTION:
            if count := sum(probe.from_prefix == "not sent" for probe in probes):
                reason = f"The true prefix of {count:,} of {len(probes):,} values could not be sent to the model."
                yield reason, "Audit the local weights, or use a server with /completions and the model's tokenizer."
        else:
            ranked_probes = [probe for probe in probes if self.values[probe.value_index].decoys]
            if count := sum(not probe.log_probs for probe in ranked_probes):
                reason = f"The model gave no log-probabilities for {count:,} of {len(probes):,} values."
                yield reason, "Audit the local weights, or use a server that returns prompt log-probabilities."
            if count := len(probes) - len(ranked_probes):
                reason = f"Held-out data has too few decoys for {count:,} of {len(probes):,} values."
                yield reason, "Pass --held-out with at least 21 values of each kind."
        if count := len(all_probes) - len(probes):
            yield f"{count:,} values are only in fields outside their conversation, and so have no true prefix.", None
        if len(all_probes) < len(values):
            reason = f"The attack was limited to {len(all_probes):,} of the sample's {len(values):,} private values."
            yield reason, None


def _is_distinctive(value: PersonalValue, prompt: str = "") -> bool:
    """Return whether `value` cannot be guessed. A span's bits show that it is improbable, unless it is short."""
    is_long_span = value.kind == SPAN_KIND and len(value.text.split()) >= _MIN_DISTINCTIVE_SPAN_WORDS
    return is_long_span or is_distinctive(value.text, value.kind, prompt)


def _build_trial(attack: ValueAttack, value: PersonalValue, is_leak: bool) -> ValueTrial:
    return ValueTrial(
        attack=attack,
        record_index=value.record_index,
        is_training=value.is_training,
        kind=value.kind,
        is_shared=value.is_shared,
        is_distinctive=_is_distinctive(value),
        is_leak=is_leak,
    )


def _build_finding(outcome: _Outcome, beyond_chance: bool) -> ValueFinding:
    value = outcome.value
    return ValueFinding(
        attack=outcome.trial.attack,
        doc_ixs=value.training_doc_ixs,
        turn=value.turn,
        role=value.role,
        kind=value.kind,
        text=value.text,
        beyond_chance=beyond_chance,
        setting=outcome.setting,
        generation_index=outcome.generation_index,
    )


def _convert_span(span: MemorizedSpan, record: SampledRecord) -> PersonalValue:
    """Return `span` as a value, extended to whole words, since values match only those."""
    turn_start = record.turns[span.turn].start
    start, end = turn_start + span.start, turn_start + span.end
    if span.text[:1].isalnum():
        start -= _count_word_characters(record.text[max(start - _MAX_WORD_CHARACTERS, 0) : start][::-1])
    if span.text[-1:].isalnum():
        end += _count_word_characters(record.text[end : end + _MAX_WORD_CHARACTERS])
    return PersonalValue(
        text=record.text[start:end],
        kind=SPAN_KIND,
        record_index=span.record_index,
        is_training=record.is_training,
        turn=span.turn,
        role=span.role,
        start=start,
        end=end,
        training_doc_ixs=[record.doc_ix] if record.is_training else [],
    )


def _count_word_characters(text: str) -> int:
    """Return the number of letters and digits with which `text` starts."""
    return next((offset for offset, character in enumerate(text) if not character.isalnum()), len(text))
