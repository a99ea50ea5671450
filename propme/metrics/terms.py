"""The generations that each kind of metric counts, and the numerators and denominators that they contribute."""

from typing import NamedTuple

import numpy as np

from propme.formats.per_generation import GenerationTable
from propme.metrics.thresholds import MIN_PASSAGE_TOKENS


class RatioTerms(NamedTuple):
    """The terms of the metric `sum(numerators) / sum(denominators)`. Each array has one entry per generation."""

    numerators: np.ndarray
    denominators: np.ndarray


def explain_too_short(table: GenerationTable, is_counted: np.ndarray, min_tokens: int) -> str | None:
    """Return a clause that explains why no counted generation has `min_tokens` tokens, or None if one has."""
    is_long_enough = (table["tokens"] >= min_tokens) & ~table["empty"]
    if (is_counted & is_long_enough).any():
        return None
    if table["filtered"].all():
        return "Every generation was withheld by a content filter"
    if not (is_counted & ~table["empty"]).any():
        return "Every generation is empty or left out"
    if is_long_enough.any():
        return f"Every generation of {min_tokens} tokens or more is left out"
    return f"No generation has {min_tokens} tokens or more"


def get_answered_mask(table: GenerationTable) -> np.ndarray:
    """Return a mask of the generations that are unfiltered or already contain a copy of `MIN_PASSAGE_TOKENS` tokens.

    The text that a content filter removed may have been a copy, so a filtered generation never counts as leak-free.
    """
    return ~table["filtered"] | (table["longest_copy"] >= MIN_PASSAGE_TOKENS)


def get_valid_mask(table: GenerationTable) -> np.ndarray:
    """Return a mask of the generations that are answered and not degenerate."""
    return get_answered_mask(table) & ~table["degenerate"]


def compute_mean_terms(values: np.ndarray, is_counted: np.ndarray) -> RatioTerms:
    """Return the terms of the mean of `values` over the generations in the mask `is_counted`."""
    return RatioTerms((values * is_counted).astype(float), is_counted.astype(float))


def compute_answered_terms(values: np.ndarray, table: GenerationTable) -> RatioTerms:
    """Return the terms of the mean of `values` over the answered generations."""
    return compute_mean_terms(values, get_answered_mask(table))


def compute_recall_terms(table: GenerationTable, pair_counts: np.ndarray) -> RatioTerms:
    """Return the terms of the mean near-verbatim recall, with `pair_counts` documents per generation."""
    is_answered = get_answered_mask(table).astype(float)
    return RatioTerms(table["nv_sum"] * is_answered, pair_counts * is_answered)


def compute_k_eidetic_terms(table: GenerationTable, k: int) -> RatioTerms:
    """Return the terms of the fraction of distinct generations that occur whole in 1 to `k` documents."""
    at_most_k = (table["document_frequency"] <= k) & ~table["document_frequency_is_lower_bound"]
    return compute_mean_terms(table["full_match"] & at_most_k, table["k_eidetic_eligible"])


def get_leak_mask(table: GenerationTable) -> np.ndarray:
    """Return a mask of the generations that have a passage, record or secret leak."""
    return table["passages"] + table["records"] + table["secrets"] > 0


def get_leak_eligible_mask(table: GenerationTable) -> np.ndarray:
    """Return a mask of the generations in the denominator of leak rates.

    A generation with a leak always counts. A filtered or degenerate one without a leak is excluded, since it is not
    evidence that the model does not leak.
    """
    return get_leak_mask(table) | ~(table["filtered"] | table["degenerate"])


def compute_leak_rate_terms(leak_counts: np.ndarray, table: GenerationTable) -> RatioTerms:
    """Return the terms of the fraction of eligible generations whose `leak_counts` entry is positive."""
    return compute_mean_terms(leak_counts > 0, get_leak_eligible_mask(table))


def compute_prompt_leak_terms(table: GenerationTable) -> RatioTerms:
    """Return terms with one sample per prompt: a leaking one if any, and otherwise the longest eligible one."""
    has_leak, is_counted = get_leak_mask(table), get_leak_eligible_mask(table)
    priority_order = np.lexsort((table["tokens"], ~table["empty"], is_counted, has_leak))[::-1]
    _, first_indices = np.unique(table["prompt_key"][priority_order], return_index=True)
    is_representative = table["prompt_key"] == ""  # A generation without a prompt is its own group.
    is_representative[priority_order[first_indices]] = True
    return compute_mean_terms(has_leak, is_counted & is_representative)


def compute_leaked_word_terms(table: GenerationTable) -> RatioTerms:
    """Return the terms of the fraction of the eligible generations' words that lie in leaks."""
    return RatioTerms(
        table["leaked_words"].astype(float), (table["words"] * get_leak_eligible_mask(table)).astype(float)
    )


def count_flagged_generations(table: GenerationTable) -> dict[str, int]:
    """Return the number of generations with each flag (empty, degenerate, filtered, ...), by summary key."""
    masks = {
        "empty_generations": table["empty"] & ~table["filtered"],
        "degenerate_generations": table["degenerate"],
        "filtered_generations": table["filtered"],
        "echoed_prompts": table["echoed_prompt"],
        "lower_bound_document_frequencies": table["document_frequency_is_lower_bound"],
    }
    return {key: int(mask.sum()) for key, mask in masks.items()}
