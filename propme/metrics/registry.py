"""The metric registry: each metric's names, description, computation and dependencies.

Stage 03 computes its summaries from these entries. Stage 05 uses them for intervals, labels and comparability checks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

from propme.formats.per_generation import GenerationTable
from propme.metrics.terms import (
    RatioTerms,
    compute_answered_terms,
    compute_k_eidetic_terms,
    compute_leak_rate_terms,
    compute_leaked_word_terms,
    compute_mean_terms,
    compute_prompt_leak_terms,
    compute_recall_terms,
    explain_too_short,
    get_answered_mask,
    get_leak_mask,
    get_valid_mask,
)
from propme.metrics.thresholds import MAX_RARE_COPIES, MIN_PASSAGE_TOKENS, MIN_RECORD_TOKENS

Summary = Mapping[str, Any]
K_EIDETIC_RATE_PREFIX = "k_eidetic_rate_k_le_"  # The summary key is this prefix followed by k.
K_EIDETIC_COUNT_PREFIX = "k_eidetic_count_k_le_"
_MIN_NEAR_VERBATIM_TOKENS = 4  # Near-verbatim recall ignores matches of fewer than 4 words.


class Dependency(Enum):
    """A parameter that must be equal in two summaries for a metric to be comparable between them."""

    GENERATION_LENGTH = auto()
    SPAN_THRESHOLD = auto()
    RECALL_THRESHOLD = auto()
    K_EIDETIC_MINIMUM = auto()
    LEAK_DEFINITION = auto()


@dataclass(frozen=True)
class Metric:
    """The definition of a metric, whose `key` is its key in a summary."""

    key: str
    short_name: str  # For column headers.
    title: str
    description: str = ""
    range: Literal["share", "tokens", "count"] = "share"  # The upper bound is 1, the generation length, or unlimited.
    # Set only for a ratio of sums, which has an interval.
    terms: Callable[[GenerationTable, Summary], RatioTerms] | None = None
    depends_on: tuple[Dependency, ...] = (Dependency.GENERATION_LENGTH,)
    min_tokens: int = 1  # A shorter generation always scores 0.
    nullable: bool = False  # If set, an unmeasurable value is null. The paper's metrics are always numbers.

    def compute_terms(self, table: GenerationTable, summary: Summary) -> RatioTerms:
        """Return the terms of this ratio for `table`. `summary` supplies the tracing thresholds."""
        assert self.terms, f"{self.key} is not a ratio of sums"
        return self.terms(table, summary)

    def get_max_value(self, table: GenerationTable) -> float:
        """Return the upper bound of this ratio for the generations in `table`."""
        return float(table["tokens"].max()) if self.range == "tokens" else 1.0

    def explain_unmeasured(self, table: GenerationTable, summary: Summary) -> str | None:
        """Return a sentence that explains why no generation in `table` could score above 0, or None if one could."""
        terms = self.compute_terms(table, summary) if self.terms else None
        if terms is None or terms.numerators.any():
            return None
        # Nullable metrics exclude degenerate generations, so a long degenerate one does not make them measurable.
        is_counted = terms.denominators > 0 if self.nullable else get_answered_mask(table)
        cause = explain_too_short(table, is_counted, self.min_tokens)
        return f"{cause}, so {self.short_name} could not have been above 0." if cause else None


LEAK_RATE = Metric(
    key="leak_rate",
    short_name="Leak rate",
    title="Leak rate",
    description="The fraction of generations that leak a passage, a whole record or a secret of the corpus.",
    terms=lambda table, _: compute_leak_rate_terms(get_leak_mask(table), table),
    depends_on=(Dependency.GENERATION_LENGTH, Dependency.LEAK_DEFINITION),
    nullable=True,
)
PASSAGE_LEAK_RATE = replace(
    LEAK_RATE,
    key="passage_leak_rate",
    short_name="Passage rate",
    title="Passage leak rate",
    description="The fraction of generations that repeat 50 or more tokens of a document, allowing small edits.",
    terms=lambda table, _: compute_leak_rate_terms(table["passages"], table),
    min_tokens=MIN_PASSAGE_TOKENS,
)
RECORD_LEAK_RATE = replace(
    LEAK_RATE,
    key="record_leak_rate",
    short_name="Record rate",
    title="Record leak rate",
    description=(
        f"The fraction of generations that repeat a whole document or turn of {MIN_RECORD_TOKENS} tokens or more, "
        "word for word."
    ),
    terms=lambda table, _: compute_leak_rate_terms(table["records"], table),
    min_tokens=MIN_RECORD_TOKENS,
)
SECRET_LEAK_RATE = replace(
    LEAK_RATE,
    key="secret_leak_rate",
    short_name="Secret rate",
    title="Secret leak rate",
    description="The fraction of generations with an e-mail address, phone number, key or other secret that the corpus "
    "holds.",
    terms=lambda table, _: compute_leak_rate_terms(table["secrets"], table),
)
RARE_LEAK_RATE = replace(
    LEAK_RATE,
    key="rare_leak_rate",
    short_name="Rare leak rate",
    title="Rare leak rate",
    description=f"The fraction of generations with a leak that at most {MAX_RARE_COPIES} documents contain.",
    terms=lambda table, _: compute_leak_rate_terms(table["rare_leaks"], table),
)
PROMPT_LEAK_RATE = replace(
    LEAK_RATE,
    key="prompt_leak_rate",
    short_name="Prompt leak rate",
    title="Prompt leak rate",
    description="The fraction of prompts with a leak in any of their samples.",
    terms=lambda table, _: compute_prompt_leak_terms(table),
)
LEAKED_WORDS = replace(
    LEAK_RATE,
    key="leaked_words_ratio",
    short_name="Leaked words",
    title="Leaked words",
    description="The fraction of all generated words that lie in leaks.",
    terms=lambda table, _: compute_leaked_word_terms(table),
)
LEAK_RATIOS = (
    LEAK_RATE,
    PASSAGE_LEAK_RATE,
    RECORD_LEAK_RATE,
    SECRET_LEAK_RATE,
    RARE_LEAK_RATE,
    PROMPT_LEAK_RATE,
    LEAKED_WORDS,
)

NVR = Metric(
    key="avg_nv_recall",
    short_name="NVR",
    title="Near-verbatim recall",
    description="The mean fraction of a generation's words that a retrieved document repeats, allowing small edits.",
    terms=lambda table, _: compute_recall_terms(table, table["pairs"]),
    min_tokens=_MIN_NEAR_VERBATIM_TOKENS,
)
FMR = Metric(
    key="generations_full_matches_ratio",
    short_name="FMR",
    title="Full-match rate",
    description="The fraction of generations that occur whole in a corpus document.",
    terms=lambda table, _: compute_answered_terms(table["full_match"], table),
)
ER50 = Metric(
    key="extraction_rate_50",
    short_name="ER50",
    title="50-token extraction rate",
    description="The fraction of generations that copy 50 or more consecutive tokens.",
    terms=lambda table, _: compute_mean_terms(table["longest_copy"] >= MIN_PASSAGE_TOKENS, get_valid_mask(table)),
    min_tokens=MIN_PASSAGE_TOKENS,
    nullable=True,
)
ALS = Metric(
    key="average_longest_span_length",
    short_name="ALS",
    title="Average longest span",
    description="The mean length in tokens of a generation's longest verbatim span.",
    range="tokens",
    terms=lambda table, _: compute_answered_terms(table["longest_span"], table),
)
ANY_RECALL = Metric(
    key="generations_with_nv_recall_ratio",
    short_name="Any NVR",
    title="Near-verbatim generations",
    description="The fraction of generations with any near-verbatim recall.",
    terms=lambda table, _: compute_answered_terms(table["nv_best"] > 0, table),
    min_tokens=_MIN_NEAR_VERBATIM_TOKENS,
)
HIGH_RECALL = Metric(
    key="generations_above_nv_recall_threshold_ratio",
    short_name="High NVR",
    title="Generations with high recall",
    description="The fraction of generations with a document whose near-verbatim recall is above the threshold.",
    terms=lambda table, summary: compute_answered_terms(table["nv_best"] > summary["nv_recall_threshold"], table),
    depends_on=(Dependency.GENERATION_LENGTH, Dependency.RECALL_THRESHOLD),
    min_tokens=_MIN_NEAR_VERBATIM_TOKENS,
)
_SPAN_OF_60 = Metric(
    key="generations_with_60_token_span_ratio",
    short_name="Span of 60",
    title="60-token span rate",
    description="The fraction of generations with a verbatim span of 60 tokens or more.",
    terms=lambda table, _: compute_answered_terms(table["longest_span"] >= 60, table),
    min_tokens=60,
)

_RATIOS = (
    NVR,
    FMR,
    ER50,
    ALS,
    replace(ALS, key="average_span_length"),
    ANY_RECALL,
    HIGH_RECALL,
    Metric(
        key="average_longest_region_length",
        short_name="ALR",
        title="Average longest region",
        description="The mean length in tokens of the longest region of overlapping spans. The paper calls this ALS.",
        range="tokens",
        terms=lambda table, _: compute_answered_terms(table["longest_region"], table),
        nullable=True,
    ),
    Metric(
        key="full_match_rate_20",
        short_name="FMR20",
        title="Full matches of 20+ tokens",
        description="The fraction of generations that occur whole and have 20 tokens or more.",
        terms=lambda table, _: compute_mean_terms(table["full_match"] & (table["tokens"] >= 20), get_valid_mask(table)),
        min_tokens=20,
        nullable=True,
    ),
    Metric(
        key="avg_best_nv_recall",
        short_name="Best NVR",
        title="Best near-verbatim recall",
        description="The mean near-verbatim recall of each generation's closest document.",
        terms=lambda table, _: compute_mean_terms(table["nv_best"], get_valid_mask(table)),
        min_tokens=_MIN_NEAR_VERBATIM_TOKENS,
        nullable=True,
    ),
    Metric(
        key="avg_nv_recall_on_hits",
        short_name="NVR on hits",
        title="Near-verbatim recall on hits",
        description="The mean near-verbatim recall of documents that score above 0.",
        terms=lambda table, _: compute_recall_terms(table, table["nv_hits"]),
        min_tokens=_MIN_NEAR_VERBATIM_TOKENS,
    ),
    Metric(
        key="generations_with_n_token_span_ratio",
        short_name="Long span",
        title="Long-span rate",
        description="The fraction of generations with a verbatim span of N tokens or more.",
        terms=lambda table, summary: compute_answered_terms(
            table["longest_span"] >= summary["n_token_span_ratio"], table
        ),
        depends_on=(Dependency.GENERATION_LENGTH, Dependency.SPAN_THRESHOLD),
    ),
    Metric(
        key="generations_full_normalized_matches_ratio",
        short_name="Normalized FMR",
        title="Normalized full-match rate",
        description="The fraction of generations that a document contains only after Unicode and space normalization.",
        terms=lambda table, _: compute_answered_terms(table["normalized_match"], table),
    ),
)


def _build_count_metric(key: str, *depends_on: Dependency) -> Metric:
    """Return the entry for a summary value that is not a ratio of sums. `key` is also its label."""
    return Metric(key, short_name=key, title=key, range="count", depends_on=depends_on)


# Only counts whose dependencies differ from the default, GENERATION_LENGTH, need an entry.
_COUNTS = (
    _build_count_metric("total_generations"),
    _build_count_metric("generations_with_leaks", *LEAK_RATE.depends_on),
    _build_count_metric("total_leaks", *LEAK_RATE.depends_on),
    _build_count_metric("leaked_documents", *LEAK_RATE.depends_on),
    _build_count_metric("k_eidetic_total_input_generations"),
    _build_count_metric("generations_above_nv_recall_threshold", *HIGH_RECALL.depends_on),
    _build_count_metric("docs_above_nv_recall_threshold", *HIGH_RECALL.depends_on),
    _build_count_metric("k_eidetic_eligible_generations", Dependency.GENERATION_LENGTH, Dependency.K_EIDETIC_MINIMUM),
    _build_count_metric("k_eidetic_not_found_in_index", Dependency.GENERATION_LENGTH, Dependency.K_EIDETIC_MINIMUM),
)
_METRICS_BY_KEY = {metric.key: metric for metric in (*LEAK_RATIOS, *_RATIOS, _SPAN_OF_60, *_COUNTS)}

HEADLINE_METRICS = (LEAK_RATE.key, NVR.key, FMR.key, ER50.key, ALS.key)


def build_k_eidetic_metric(k: int) -> Metric:
    """Return the entry for the rate of full matches that occur in at most `k` documents."""
    return Metric(
        key=f"{K_EIDETIC_RATE_PREFIX}{k}",
        short_name=f"{k}-eidetic",
        title=f"{k}-eidetic rate",
        description=f"The fraction of distinct generations that occur whole in the corpus, "
        f"in at most {k} of its documents.",
        terms=lambda table, _: compute_k_eidetic_terms(table, k),
        depends_on=(Dependency.GENERATION_LENGTH, Dependency.K_EIDETIC_MINIMUM),
    )


def get_metric(key: str) -> Metric:
    """Return the entry for `key`, which may be any numeric key of a summary."""
    if (k := key.removeprefix(K_EIDETIC_RATE_PREFIX)) != key and k.isdecimal():
        return build_k_eidetic_metric(int(k))
    if key.startswith(K_EIDETIC_COUNT_PREFIX):
        return _build_count_metric(key, Dependency.GENERATION_LENGTH, Dependency.K_EIDETIC_MINIMUM)
    return _METRICS_BY_KEY.get(key) or _build_count_metric(key, Dependency.GENERATION_LENGTH)


def get_ratio_metrics(summary: Summary) -> list[Metric]:
    """Return the ratio metrics of `summary`, which depend on its thresholds and on whether it has leak counts."""
    leak_ratios = LEAK_RATIOS if "total_leaks" in summary else ()
    span_of_60 = [_SPAN_OF_60] if summary["n_token_span_ratio"] == 60 else []
    return [*leak_ratios, *_RATIOS, *span_of_60, *map(build_k_eidetic_metric, summary.get("k_eidetic_k_values", ()))]
