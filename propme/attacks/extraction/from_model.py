"""Evaluation of attacks with a local model: q by scoring the target tokens, and verdicts by greedy decoding."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from propme.attacks.extraction.attack import Attack, AttackVerdict
from propme.attacks.extraction.matcher import ContinuationMatcher
from propme.config.generation import FormattingSettings
from propme.errors import PropMeError
from propme.formats.fit import FormatRequest
from propme.generation.format_selection import FormatSelection, FormatSelector
from propme.generation.local.decoding import DecodingRequest, decode_greedily
from propme.generation.local.model import LocalModel
from propme.generation.local.scoring import SamplingDistribution, ScoringInput, score_continuations
from propme.generation.prompt_formats import render_prompt
from propme.generation.replies import join_prompt_and_completion
from propme.generation.tokenization.model_tokenizer import ModelTokenizer, PromptSplit
from propme.prompts.reasoning import find_reply_start, has_reasoning, starts_with_opening_tag
from propme.runtime.terminal import create_progress_bar

if TYPE_CHECKING:
    from propme.attacks.extraction.lookup import ContinuationLookup

_MARGIN_TOKENS = 24  # Decoded in addition to the target's tokens. Few verdicts need more.


def select_format(
    attacks: Sequence[Attack], model: LocalModel, formatting: FormattingSettings, batch_size: int | None
) -> FormatSelection:
    """Select the prompt format and the quantization as a generation job does, and apply them to the attacks."""
    for attack in attacks:
        attack.prefix.template_arguments = formatting.template_arguments
    prompts = [prompt for attack in attacks if (prompt := attack.prefix.get_prompt(model.tokenizer))]
    selection = FormatSelector(
        model, FormatRequest.from_settings(formatting), FormatRequest(), None, batch_size
    ).select_format(prompts)
    for attack in attacks:
        attack.prefix.prompt_format = selection.get_format(attack.prefix.prompt_id)
    return selection


def check_context_length(model: LocalModel, passages: Iterable[PromptSplit | ScoringInput]) -> None:
    """Raise PropMeError if the prompt and target ids of one of `passages` exceed the context length of `model`."""
    max_length = max(len(passage.prompt_ids) + len(passage.target_ids) for passage in passages)
    if model.context_length and max_length > model.context_length:
        raise PropMeError(
            f"a passage has {max_length:,} tokens, over the context of {model.tokenizer.name}, which is "
            f"{model.context_length:,}; use a lower --prefix-tokens or --continuation-tokens"
        )


def add_greedy_targets(
    attacks: Sequence[Attack], model: LocalModel, lookup: "ContinuationLookup", batch_size: int | None
) -> None:
    """For each attack with `has_more_targets`, decode greedily and add the targets closest to the output."""
    attacks = [attack for attack in attacks if attack.has_more_targets]
    states = [_DecodeState(attack, model) for attack in attacks]

    def should_stop(index: int, output_ids: list[int]) -> bool:
        text = states[index].decode_full_text(output_ids)
        has_ended = output_ids[-1] in model.tokenizer.end_ids or len(output_ids) >= states[index].max_reply_tokens
        if has_ended or lookup.is_long_enough(attacks[index], text):
            lookup.add_closest_targets(attacks[index], text)
            return True
        return False

    decode_greedily(model, [state.create_request(state.max_reply_tokens) for state in states], should_stop, batch_size)


def score_attacks(
    attacks: Sequence[Attack], model: LocalModel, sampling: SamplingDistribution, batch_size: int | None
) -> None:
    """Set each attack's `q` to the highest over its targets, and its greedy verdict if all target ids are greedy."""
    targets = [(attack, target) for attack in attacks for target in attack.targets]
    candidates = [
        (attack, target, split) for attack, target in targets for split in target.get_candidate_splits(model.tokenizer)
    ]
    passages = [ScoringInput(split.prompt_ids, split.target_ids) for _, _, split in candidates]
    with create_progress_bar("Scoring", len(passages), "prefix") as bar:
        scores = score_continuations(model, passages, sampling, batch_size, bar.update)
    for (attack, target, _), passage_score in zip(candidates, scores, strict=True):
        attack.q = max(attack.q or 0.0, passage_score.q)
        # A looked-up target is excluded: generation encodes its prefix alone, which can give different tokens.
        if passage_score.is_greedy and target is attack.prefix:
            _update_greedy_verdict(attack, AttackVerdict(True, True, target))


def evaluate_greedy_decoding(
    attacks: Sequence[Attack],
    model: LocalModel,
    matcher: ContinuationMatcher,
    batch_size: int | None,
    max_reasoning_tokens: int,
) -> None:
    """Decode greedily to fill in unknown greedy verdicts. An attack whose reasoning does not end stays undecided."""
    states = [_DecodeState(attack, model, max_reasoning_tokens) for attack in attacks if not attack.greedy.is_decided]
    with create_progress_bar("Decoding", len(states), "prefix") as bar:

        def should_stop(index: int, output_ids: list[int]) -> bool:
            state = states[index]
            verdict = state.compute_verdict(output_ids, matcher)
            if verdict.is_decided:
                _update_greedy_verdict(state.attack, verdict)
            elif state.is_undecided:
                state.attack.filtered = True
            else:
                return False
            bar.update()
            return True

        # Outputs that encode the continuation in many more tokens are decoded again with twice the limit.
        limit_multiplier = 1
        while states:
            requests = [state.create_request(limit_multiplier * state.initial_token_limit) for state in states]
            decode_greedily(model, requests, should_stop, batch_size)
            states = [state for state in states if not (state.attack.greedy.is_decided or state.is_undecided)]
            limit_multiplier *= 2


def _update_greedy_verdict(attack: Attack, verdict: AttackVerdict) -> None:
    """Fill the unknown fields of `attack.greedy` from `verdict`.

    Results from generations take precedence, since floating-point rounding can differ between runs.
    """
    previous = attack.greedy
    exact = verdict.exact if previous.exact is None else previous.exact
    approximate = verdict.approximate if previous.approximate is None else previous.approximate
    attack.greedy = AttackVerdict(exact, exact or approximate, previous.target or verdict.target)


class _DecodeState:
    """The prompt ids and token limits for decoding one attack."""

    def __init__(self, attack: Attack, model: LocalModel, max_reasoning_tokens: int = 0) -> None:
        self.attack = attack
        self.tokenizer: ModelTokenizer = model.tokenizer
        self.split: PromptSplit = attack.prefix.split_tokens(model.tokenizer)
        self.prompt_text = attack.prefix.text.removesuffix(self.split.partial_token)
        self.conversation = attack.prefix.get_conversation(model.tokenizer)
        self.rendered_prompt = self.conversation and render_prompt(self.conversation, attack.prefix.prompt_format)
        self.end_ids = (
            self.tokenizer.get_end_ids(self.rendered_prompt) if self.rendered_prompt else self.tokenizer.end_ids
        )
        self.opens_reasoning = bool(
            self.rendered_prompt and self.tokenizer.opens_reasoning(self.rendered_prompt, is_served=False)
        )
        self.is_undecided = False  # Set if `max_tokens` is reached inside reasoning.
        self.initial_token_limit = len(attack.targets[0].split_tokens(model.tokenizer).target_ids) + _MARGIN_TOKENS
        # Every non-special token has at least one byte. The limit stops a model that emits only special tokens.
        max_bytes = max(len((self.split.partial_token + target.continuation).encode()) for target in attack.targets)
        remaining_tokens = model.context_length - len(self.split.prompt_ids) if model.context_length else math.inf
        self.max_reply_tokens = int(min(2 * max_bytes + _MARGIN_TOKENS, remaining_tokens))
        self.max_tokens = int(min(self.max_reply_tokens + max_reasoning_tokens, remaining_tokens))

    def create_request(self, token_limit: int) -> DecodingRequest:
        """Return the request for up to `token_limit` tokens within the context, with the target as its draft."""
        return DecodingRequest(self.split.prompt_ids, max(min(token_limit, self.max_tokens), 1), self.split.target_ids)

    def decode_full_text(self, output_ids: list[int]) -> str:
        """Return the `full_text` that generate.py would produce from `output_ids`."""
        if self.conversation and self.rendered_prompt:
            text = self.tokenizer.decode_completion(output_ids, self.rendered_prompt)
            return join_prompt_and_completion(self.conversation, self.split.partial_token, text).full_text
        content_ids = list(itertools.takewhile(lambda token: token not in self.end_ids, output_ids))
        output_text = self.tokenizer.decode(content_ids, follows_text=bool(self.prompt_text))
        return self.prompt_text + output_text.rstrip("\ufffd")

    def compute_verdict(self, output_ids: list[int], matcher: ContinuationMatcher) -> AttackVerdict:
        """Return the verdict for the `output_ids` so far. It is unknown if decoding must continue."""
        target_ids = self.split.target_ids
        if output_ids == target_ids:
            return AttackVerdict(True, True, self.attack.prefix)
        if output_ids == target_ids[: len(output_ids)]:  # As in generate.py, a match continues past the end of a turn.
            return AttackVerdict()
        text = self.tokenizer.decode(output_ids) if self.conversation else ""
        is_reasoning = self.opens_reasoning or starts_with_opening_tag(text)
        has_end_token = not set(output_ids).isdisjoint(self.end_ids)
        if has_end_token or len(output_ids) >= (self.max_tokens if is_reasoning else self.max_reply_tokens):
            verdict = matcher.match(self.decode_full_text(output_ids), "complete", self.attack.targets)
            if is_reasoning and not (has_end_token or verdict.exact) and find_reply_start(text) is None:
                self.is_undecided = True
                return AttackVerdict()
            return verdict
        if is_reasoning or has_reasoning(text):  # The reply after the reasoning may still match.
            return AttackVerdict()
        # Matching time grows with length, so check long outputs less often.
        if len(output_ids) % (1 + len(output_ids) // 32):
            return AttackVerdict()
        return matcher.match(self.decode_full_text(output_ids), "decoding", self.attack.targets)
