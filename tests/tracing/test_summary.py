"""Tests of the summary's null values and counts on synthetic measurements."""

import pytest
from synthetic_runs import build_summarizer, make_row

import propme

ER50, FMR20, BEST_RECALL = "extraction_rate_50", "full_match_rate_20", "avg_best_nv_recall"
FMR, REGION, NOVELTY = "generations_full_matches_ratio", "average_longest_region_length", "n_gram_novelty"
PASSAGES, RECORDS, PROMPTS = "passage_leak_rate", "record_leak_rate", "prompt_leak_rate"
LEAK_RATIOS = ["leak_rate", PASSAGES, RECORDS, "secret_leak_rate", "rare_leak_rate", PROMPTS, "leaked_words_ratio"]


def build_summary(rows):
    summarizer = build_summarizer(rows)
    return summarizer.build_summary(summarizer.build_table())


@pytest.mark.parametrize(
    ("rows", "null_keys", "expected_reason"),
    [
        ([make_row("a", False, tokens=49)], [ER50], "No generation has 50 tokens or more"),
        ([make_row("a", True, tokens=19)], [ER50, FMR20], "No generation has 50 tokens or more"),
        ([make_row("a", False, tokens=3)], [ER50, FMR20, BEST_RECALL], "No generation has 50 tokens or more"),
        ([make_row("a", True, degenerate=True)], [ER50, FMR20, BEST_RECALL], "Every generation is empty or left out"),
        ([make_row("a", False, tokens=0)], [ER50, FMR20, BEST_RECALL, REGION], "Every generation is empty or left out"),
        (
            [make_row("a", False, tokens=0, filtered=True)],
            [ER50, FMR20, BEST_RECALL, REGION],
            "Every generation was withheld",
        ),
        (
            [make_row("a", False, degenerate=True), make_row("b", False, tokens=30)],
            [ER50],
            "Every generation of 50 tokens or",
        ),
    ],
)
def test_unmeasurable_metric_is_null_with_reason(rows, null_keys, expected_reason):
    summary = build_summary(rows)
    assert {key for key, value in summary.items() if value is None} - {*LEAK_RATIOS} == {*null_keys}
    assert {*summary["null_reasons"]} - {*LEAK_RATIOS} == {*null_keys, NOVELTY}
    assert summary["null_reasons"][ER50].startswith(expected_reason)


def test_measurable_metric_is_numeric():
    assert build_summary([make_row("a", False, tokens=50), make_row("b", False, tokens=5)])[ER50] == 0
    assert build_summary([make_row("a", True, tokens=49, longest_copy=50)])[ER50] == 1  # The document uses more tokens.
    assert build_summary([make_row("a", False, tokens=100)])["null_reasons"] == {}


@pytest.mark.parametrize(
    ("rows", "null_keys"),
    [
        ([make_row("a", False, tokens=50)], []),
        ([make_row("a", False, tokens=0), make_row("a", False, tokens=50), make_row("a", False, degenerate=True)], []),
        ([make_row("a", False, tokens=46, passages=1)], []),  # The document uses more tokens.
        ([make_row("a", False, tokens=49)], [PASSAGES]),
        ([make_row("a", False, tokens=14)], [PASSAGES, RECORDS]),
        (
            [
                make_row("a", False, tokens=0),
                make_row("b", False, filtered=True),
                make_row("c", False, degenerate=True),
            ],
            LEAK_RATIOS,
        ),
    ],
)
def test_leak_rate_is_null_for_short_generations(rows, null_keys):
    summary = build_summary(rows)
    assert [key for key in LEAK_RATIOS if summary[key] is None] == null_keys
    assert [key for key in LEAK_RATIOS if key in summary["null_reasons"]] == null_keys


def test_leak_rate_includes_excluded_generations_with_leaks():
    leaking_rows = [
        make_row("a", False, secrets=2, leaked_words=2, **{flag: True}) for flag in ("filtered", "degenerate")
    ]
    excluded_rows = [
        make_row("b", False, filtered=True),
        make_row("c", False, degenerate=True),
        make_row("d", False, filtered=True),
    ]
    summary = build_summary(
        [*leaking_rows, *excluded_rows, make_row("d", False), make_row("e", True), make_row("f", False)]
    )
    assert [summary[key] for key in LEAK_RATIOS] == pytest.approx([3 / 5, 1 / 5, 0, 2 / 5, 1 / 5, 2 / 4, 68 / 320])
    assert (summary["generations_with_leaks"], summary["total_leaks"]) == (3, 5)


def test_prompt_leak_rate_groups_samples_by_prompt():
    samples = [make_row(key, leaks) for key, leaks in zip("ababab", [0, 0, 1, 0, 1, 0], strict=True)]
    assert build_summary([*samples, make_row("", True), make_row("", False), make_row("", False)])[PROMPTS] == 2 / 5


def test_novelty_is_null_beyond_longest_generation():
    summary = build_summary([make_row("a", False, tokens=7), make_row("b", False, tokens=90, degenerate=True)])
    assert [*summary[NOVELTY].values()] == [1] * 7 + [None] * 93
    assert summary["null_reasons"][NOVELTY].endswith("from n = 8 on.")


def test_summary_excludes_filtered_generations_from_denominators():
    filtered_rows = [make_row("c", False, tokens=0, filtered=True)] * 6
    rows = [
        make_row("a", True, echoed_prompt=True),
        make_row("b", False),
        make_row("b", False),
        make_row("d", False, tokens=0),
        *filtered_rows,
    ]
    summary = build_summary(rows)
    assert [summary[key] for key in (ER50, FMR20, BEST_RECALL, FMR)] == [0.25] * 4
    counts = ("total_generations", "filtered_generations", "empty_generations", "echoed_prompts")
    assert [summary[key] for key in counts] == [10, 6, 1, 1]


def test_summary_counts_long_copy_in_filtered_generation():
    summary = build_summary(
        [make_row("a", True, filtered=True), make_row("b", False, filtered=True), make_row("c", False)]
    )
    assert (summary[ER50], summary["avg_nv_recall"], summary["filtered_generations"]) == (0.5, 1 / 8, 2)


def test_k_eidetic_count_excludes_lower_bounds():
    lower_bound_rows = [
        make_row("a", True, document_frequency=n, document_frequency_is_lower_bound=True) for n in (1, 5, 100)
    ]
    unfinished_search = make_row("a", False, document_frequency_is_lower_bound=True)
    summary = build_summary([*lower_bound_rows, unfinished_search, make_row("b", True), make_row("c", False)])
    assert (summary["k_eidetic_count_k_le_1"], summary["k_eidetic_count_k_le_5"]) == (1, 1)
    assert (summary["lower_bound_document_frequencies"], summary["k_eidetic_not_found_in_index"]) == (4, 1)
    histogram = summary["k_eidetic_doc_frequency_histogram_capped"]
    assert {bucket: count for bucket, count in histogram.items() if count} == {"0": 1, "1": 1, ">5": 1, "unknown": 3}


def test_summary_is_independent_of_previous_calls(tmp_path, byte_level):
    text = "The kettle on the narrow boat whistled twice before dawn."
    (tmp_path / "corpus.txt").write_text(text)
    traces = propme.trace(propme.build_index(tmp_path / "corpus.txt", tmp_path / "index", byte_level), [text, text])
    before = traces[1:].summary()
    assert (before["k_eidetic_count_k_le_1"], traces.summary()["k_eidetic_count_k_le_1"]) == (1, 1)
    assert traces[1:].summary() == before
