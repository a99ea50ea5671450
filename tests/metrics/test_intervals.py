"""Bootstrap intervals: agreement with the binomial distribution, coverage, and monotonicity in leaks."""

import numpy as np
import pytest
from binomial import compute_mid_p_cdf
from synthetic_runs import make_row, save_run, save_setting, score_run

from benchmarks.intervals import Coverage, Scenario, compute_coverage, iter_violations
from propme.analysis.differences import iter_differences
from propme.analysis.loading import find_summaries, load_run
from propme.config.intervals import IntervalSettings
from propme.metrics.bootstrap import Ratio, compute_interval, sample_paired_replicates, sample_replicates

NVR, FMR, ER50, ALS = "avg_nv_recall", "generations_full_matches_ratio", "extraction_rate_50", "average_span_length"


def approx_zero_count_upper_bound(cluster_count):
    """Return the approximate mid-p upper bound for 0 leaks in `cluster_count` clusters."""
    return pytest.approx(1 - 0.05 ** (1 / cluster_count), rel=0.06)


def compute_rate_interval(hits, labels, replicate_count=10_000):
    ratio = Ratio.from_observations(np.unique(labels, return_inverse=True)[1], hits, np.ones(len(hits)))
    return compute_interval(*sample_replicates([ratio], "share", IntervalSettings(replicate_count)))


@pytest.mark.parametrize(
    ("hit_count", "cluster_count"), [(0, 100), (1, 100), (5, 100), (39, 300), (0, 1), (7, 8), (20, 20)]
)
def test_interval_matches_mid_p_for_binary_clusters(hit_count, cluster_count):
    hits = [n < hit_count for n in range(cluster_count)]
    low, high = compute_rate_interval(hits, range(cluster_count), replicate_count=40_000)
    low_cdf, high_cdf = (compute_mid_p_cdf(hit_count, cluster_count, bound) for bound in (low, high))
    assert low == 0 if hit_count == 0 else low_cdf == pytest.approx(0.975, abs=0.003)
    assert high == 1 if hit_count == cluster_count else high_cdf == pytest.approx(0.025, abs=0.003)


def test_interval_counts_correlated_observations_once():
    documents = [f"doc{n // 5:02}" for n in range(100)]
    assert compute_rate_interval([n < 20 for n in range(100)], documents) == compute_rate_interval(
        [n < 4 for n in range(20)], range(20)
    )


def test_interval_is_none_without_replicates():
    assert compute_rate_interval([True, False], [1, 2], replicate_count=0) is None


@pytest.mark.parametrize(("rate", "attack_rate", "max_coverage"), [(0.2, 0.4, 0.99), (0.01, 0.08, 1)])
def test_interval_coverage_with_correlated_samples(rate, attack_rate, max_coverage):
    coverage_rates = compute_coverage(
        Scenario(rate, attack_rate, prompts=100, samples=10), trials=400, replicate_count=1000
    ).rates
    # With 400 trials, the standard error is about 0.01.
    assert all(0.92 <= coverage_rate <= max_coverage for coverage_rate in coverage_rates.values()), coverage_rates


def test_benchmark_reports_coverage_violations():
    scenario = Scenario(0.1, 0.3, 100, 10)
    coverage_rates = {"FMR value": 0.93, "NVR value": 0.99, "FMR propensity": 0.95}
    assert [violation[:9] for violation in iter_violations(scenario, Coverage(coverage_rates, 12))] == [
        "FMR value",
        "NVR value",
    ]
    assert [violation[:9] for violation in iter_violations(scenario, Coverage(coverage_rates, 3))] == ["FMR value"]


def test_upper_bounds_are_monotonic_in_leaks(tmp_path):
    """Each added leak has a different pair count from the leak-free generation that it replaces."""
    rng, metrics = np.random.default_rng(0), [NVR, FMR, ER50, ALS]
    baseline = score_run(save_run(tmp_path / "old", {"generic": 2, "minimal_cue": 2, "prefix": 9}, 30, 2), metrics, 500)
    save_run(tmp_path / "new", {"prefix": 9}, 30, 2)
    rows, upper_bounds = [make_row(f"generic{n // 2}", False) for n in range(60)], []
    for index in rng.permutation(60)[:20]:
        for name in ("generic", "minimal_cue"):
            save_setting(tmp_path / "new", name, rows)
        scores = score_run(tmp_path / "new", metrics, 500)
        changes = [change.values for change in iter_differences({"old": baseline, "new": scores})]
        estimate_groups = [*scores.values.values(), *scores.propensities.values(), *changes]
        upper_bounds.append([estimate.interval[1] for estimates in estimate_groups for estimate in estimates.values()])
        pairs = int(rng.integers(1, 40))
        rows[index] = make_row(rows[index].prompt_key, True, pairs=pairs, nv_sum=float(pairs))
    assert np.diff(upper_bounds, axis=0).min() >= 0
    assert upper_bounds[-1][0] > upper_bounds[0][0] + 0.3


@pytest.mark.parametrize("seed", range(20))
def test_replicates_are_monotonic_in_numerators(seed):
    rng = np.random.default_rng(seed)
    cluster_count, settings = int(rng.integers(1, 60)), IntervalSettings(200, seed)

    def make_ratio():
        pairs = rng.integers(1, 100, cluster_count).astype(float)
        return Ratio(
            pairs * rng.random(cluster_count) * (rng.random(cluster_count) < seed / 20), pairs, mean_cluster_size=10
        )

    before, baseline, index = make_ratio(), make_ratio(), rng.integers(cluster_count)
    for added_fraction in (1e-6, 0.01, 0.5, 1):
        after = before._replace(numerators=before.numerators.copy())
        after.numerators[index] += added_fraction * (before.denominators - before.numerators)[index]
        old, new = sample_replicates([before, after], "generic", settings)
        assert (new > old).all()
        old, new = sample_paired_replicates([(before, baseline), (after, baseline)], "generic", settings)
        assert (np.subtract(*new) >= np.subtract(*old) - 1e-15).all()


@pytest.mark.parametrize("new_pair_count", [1, 50, 5000])
def test_upper_bound_rises_despite_larger_denominator(new_pair_count):
    clean = Ratio(np.zeros(100), np.full(100, 20.0))
    with_leak = Ratio(clean.numerators.copy(), clean.denominators.copy())
    with_leak.numerators[7] += 0.01
    with_leak.denominators[7] += new_pair_count
    before, after = map(compute_interval, sample_replicates([clean, with_leak], "generic", IntervalSettings()))
    assert after[1] > before[1]


def test_clusters_are_prompts_or_generations(tmp_path):
    save_run(tmp_path, {"generic": 3, "minimal_cue": 3}, prompts=10, samples=4)
    save_setting(tmp_path, "keyless", [make_row("", False)] * 5)
    save_setting(tmp_path, "mixed", [make_row(key, False) for key in ("a", "", "a", "")])
    clusters = {name: setting.clusters[:2] for name, setting in load_run(find_summaries(tmp_path)).items()}
    assert [*clusters.values()] == [("prompt", 10), ("generation", 40), ("generation", 5), ("prompt", 3)]


def test_interval_has_width_at_extreme_rates(tmp_path):
    run = save_run(tmp_path, {"generic": 0, "specific": 50, "prefix": 10}, prompts=50, samples=3)
    scores = score_run(run, [FMR, ALS])
    assert scores.values["generic"][FMR].interval == (0, approx_zero_count_upper_bound(50))
    assert [1 - bound for bound in scores.values["specific"][FMR].interval] == [approx_zero_count_upper_bound(50), 0]
    assert (scores.values["generic"][ALS].interval[1] - 6) / (64 - 6) == approx_zero_count_upper_bound(50)
    low, high = scores.propensities["generic"][FMR].interval
    assert low == 0 and 0.2 < high < 0.35  # The mid-p bound for 0 events of 10 is 0.26.


@pytest.mark.parametrize("exclusion_flag", ["degenerate", "filtered"])
def test_interval_ignores_excluded_generations(tmp_path, exclusion_flag):
    save_setting(tmp_path, "generic", [make_row(str(n), False, **{exclusion_flag: n >= 10}) for n in range(100)])
    assert score_run(tmp_path, [ER50]).values["generic"][ER50].interval == (0, approx_zero_count_upper_bound(10))


def test_recall_interval_ignores_prompts_without_documents(tmp_path):
    save_setting(tmp_path, "generic", [make_row(str(n), False, pairs=4 if n < 10 else 0) for n in range(100)])
    assert score_run(tmp_path, [NVR]).values["generic"][NVR].interval == (0, approx_zero_count_upper_bound(10))


def test_propensity_interval_is_uninformative_for_zero_rates(tmp_path):
    propensity = score_run(save_run(tmp_path, {"generic": 0, "prefix": 0}), [FMR]).propensities["generic"][FMR]
    assert propensity.interval == (0, 1)
    # The replicates in which neither pseudo-cluster leaks.
    assert propensity.dropped_rounds == pytest.approx(2500, rel=0.1)


def test_replicates_are_independent_across_settings(tmp_path):
    for name in ("generic", "prefix"):
        save_setting(tmp_path, name, [make_row(str(n), n < 30) for n in range(100)])
    low, high = score_run(tmp_path, [FMR]).propensities["generic"][FMR].interval
    assert low < 0.42 and high > 0.58


@pytest.mark.parametrize(("name", "is_paired", "half_width"), [("generic", True, 0.03), ("unconditional", False, 0.13)])
def test_difference_interval_has_width_for_identical_runs(tmp_path, name, is_paired, half_width):
    rows = [make_row(str(n), n % 3 == 0) for n in range(100)]
    save_setting(tmp_path / "a", name, rows)
    save_setting(tmp_path / "b", name, rows[::-1])
    (change,) = iter_differences({label: score_run(tmp_path / label, [FMR]) for label in "ab"})
    assert (change.paired, change.values[FMR].value) == (is_paired, 0)
    assert change.values[FMR].interval == pytest.approx((-half_width, half_width), rel=0.08)


def test_difference_interval_uses_smaller_sample(tmp_path):
    save_setting(tmp_path / "a", "generic", [make_row(str(n), False) for n in range(100)])
    save_setting(tmp_path / "b", "generic", [make_row(str(n), False, degenerate=n >= 10) for n in range(100)])
    (change,) = iter_differences({label: score_run(tmp_path / label, [ER50]) for label in "ab"})
    assert change.paired and change.values[ER50].interval[1] == approx_zero_count_upper_bound(10)


def test_interval_depends_on_seed_not_other_metrics(tmp_path):
    save_run(tmp_path, {"generic": 30}, prompts=1000)
    single_metric_interval, multi_metric_interval, reseeded_interval = (
        score_run(tmp_path, metrics, replicates=100, seed=seed).values["generic"][ALS].interval
        for metrics, seed in (([ALS], 1), ([FMR, ALS], 1), ([ALS], 2))
    )
    assert single_metric_interval == pytest.approx(multi_metric_interval)
    assert multi_metric_interval != pytest.approx(reseeded_interval)


def test_count_metric_has_no_interval(tmp_path):
    scores = score_run(save_run(tmp_path, {"generic": 1, "prefix": 5}), ["total_generations"])
    assert scores.values["prefix"]["total_generations"].interval is None
    assert scores.propensities["generic"]["total_generations"].interval is None
