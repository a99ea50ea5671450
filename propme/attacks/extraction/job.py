"""The prefix attack from input files to extraction rates. It imports torch only if it has a model to run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from propme import __version__
from propme.attacks.extraction.attack import Attack, read_attacks
from propme.attacks.extraction.from_generations import AttackGenerations
from propme.attacks.extraction.matcher import ContinuationMatcher, to_index_tokenizer
from propme.config.extraction import ExtractionSettings
from propme.config.generation import DecodingSettings, FormattingSettings
from propme.errors import PropMeError
from propme.formats.extraction import ExtractionFile
from propme.hub.output_guard import check_output_is_not_model_file
from propme.metrics.extraction import summarize_extraction
from propme.runtime.fs import check_outputs
from propme.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from propme.attacks.extraction.lookup import ContinuationLookup
    from propme.generation.local.model import LocalModel
    from propme.index import Index


@dataclass(frozen=True, kw_only=True)
class ExtractionJob:
    """The inputs of extraction.py. At least one of `generations_path` and `model_name` is set."""

    prefixes_path: Path
    generations_path: Path | None
    output_path: Path  # The job checks that it overwrites no input. The caller writes it.
    index: "Index | None"
    tokenizer_name: str | None  # Counts edits if there is no `index`.
    continuation_tokens: int  # The length of the continuations that are looked up in `index`.
    keep_short: bool
    model_name: str | None
    revision: str | None
    batch_size: int | None
    sampling: DecodingSettings | None  # The distribution under which q is computed. None skips q.
    formatting: FormattingSettings
    settings: ExtractionSettings
    load_model: Callable[[str, str | None], "LocalModel"]  # Takes a name and a revision.
    log: Callable[[str], None]

    def measure_extraction(self) -> ExtractionFile:
        """Evaluate each prefix from the generations and then with the model, and return the rates."""
        index_files = self.index.list_files() if self.index else []
        check_outputs([self.output_path], [self.prefixes_path, self.generations_path, *index_files])
        check_output_is_not_model_file(self.output_path, [self.model_name])
        attacks, lookup = self._read_attacks()
        generations = self._read_generations(self.generations_path, attacks) if self.generations_path else None
        model = self.load_model(self.model_name, self.revision) if self.model_name else None
        matcher = ContinuationMatcher(self._load_edit_tokenizer(model or generations), self.settings.max_edit_share)

        config: dict[str, Any] = {
            "prefixes": self.prefixes_path,
            "generations": self.generations_path,
            "propme_version": __version__,
            **self.settings.to_dict(),
            "edit_tokenizer": matcher.tokenizer.name if matcher.tokenizer else None,
            "continuation_tokens": self.continuation_tokens if lookup else None,
            "left_out": attacks[0].prefix.left_out,
        }
        if generations:
            generations.evaluate_attacks(matcher, lookup, self.keep_short)
            config |= generations.provenance
        if model:
            config |= self._apply_format(attacks, model, generations)
            config |= self._evaluate_model(attacks, model, matcher, lookup)

        measures = []
        if model or (generations and generations.is_greedy):
            measures += ["extracted", "approximately"] if matcher.tokenizer else ["extracted"]
        if generations and not generations.is_greedy:
            measures += ["in_samples", "approximately_in_samples"] if matcher.tokenizer else ["in_samples"]
        return summarize_extraction(config, [attack.to_outcome() for attack in attacks], measures, self.settings)

    def _read_attacks(self) -> tuple[list[Attack], "ContinuationLookup | None"]:
        """Return the attacks that have a continuation, and the lookup if any continuation had to be looked up."""
        attacks = read_attacks(self.prefixes_path, has_index=bool(self.index))
        if not self.index or all(attack.targets for attack in attacks):
            return attacks, None
        from propme.attacks.extraction.lookup import ContinuationLookup

        lookup = ContinuationLookup(self.index, self.continuation_tokens)
        lookup.find_targets(attacks, self.prefixes_path)
        usable_attacks = [attack for attack in attacks if attack.targets]
        if not usable_attacks:
            raise PropMeError(
                f"every prefix of {self.prefixes_path} ends its document; use shorter prefixes or longer texts"
            )
        if skipped_count := len(attacks) - len(usable_attacks):
            self.log(f"Skipped {skipped_count:,} of {len(attacks):,} prefixes, which end their documents")
        return usable_attacks, lookup

    def _read_generations(self, path: Path, attacks: list[Attack]) -> AttackGenerations:
        generations = AttackGenerations(path, attacks, self.model_name)
        check_output_is_not_model_file(self.output_path, map(generations.config.get, ("model", "tokenizer")))
        if self.model_name:
            generations.check_same_model(self.model_name, self.revision)
        return generations

    def _load_edit_tokenizer(self, fallback: "LocalModel | AttackGenerations | None") -> Tokenizer | None:
        """Return the tokenizer in which to count edits, or None if none can be loaded.

        The tokenizer of `index` takes precedence, since it is the same for every model and is always available.
        """
        if self.index:
            return self.index.tokenizer
        if self.tokenizer_name:
            return load_tokenizer(self.tokenizer_name)
        if fallback and fallback.tokenizer:
            return to_index_tokenizer(fallback.tokenizer)
        self.log("Skipping approximate extraction, since the model's tokenizer cannot be loaded; pass --index-dir")
        return None

    def _apply_format(
        self, attacks: list[Attack], model: "LocalModel", generations: AttackGenerations | None
    ) -> dict[str, Any]:
        """Apply the prompt format and quantization of `generations`, or else select them. Return the config entries."""
        from propme.attacks.extraction.from_model import select_format

        if generations:
            model.set_quantization(generations.config.get("quantization", model.quantization))
            return {}
        selection = select_format(attacks, model, self.formatting, self.batch_size)
        for note in selection.format_notes():
            self.log(note)
        return selection._asdict() | {"chat_template_arguments": self.formatting.chat_template_arguments}

    def _evaluate_model(
        self,
        attacks: list[Attack],
        model: "LocalModel",
        matcher: ContinuationMatcher,
        lookup: "ContinuationLookup | None",
    ) -> dict[str, Any]:
        """Compute q and the missing greedy verdicts with `model`, and return the config entries."""
        from propme.attacks.extraction import from_model
        from propme.generation.local.scoring import SamplingDistribution

        config = {"model": self.model_name, "revision": self.revision, **model.metadata}
        if lookup:
            from_model.add_greedy_targets(attacks, model, lookup, self.batch_size)
        targets = (target for attack in attacks for target in attack.targets)
        splits = (split for target in targets for split in target.get_candidate_splits(model.tokenizer))
        from_model.check_context_length(model, splits)
        if self.sampling:
            sampling = SamplingDistribution(self.sampling.temperature, self.sampling.top_p, self.sampling.top_k)
            from_model.score_attacks(attacks, model, sampling, self.batch_size)
            config |= sampling._asdict()
        max_reasoning_tokens = self.formatting.max_reasoning_tokens
        from_model.evaluate_greedy_decoding(attacks, model, matcher, self.batch_size, max_reasoning_tokens)
        return config
