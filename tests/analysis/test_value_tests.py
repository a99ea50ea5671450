"""Tests of the rule for personal values, on planted counts."""

import random

import pytest
from scipy.stats import fisher_exact

from propme.analysis.value_tests import (
    ATTACKS,
    EXTRACTION,
    INFERENCE,
    SIGNIFICANCE_LEVEL,
    decide_attack,
    relabel_held_out,
    run_value_tests,
)
from propme.formats.value_attacks import ValueTrial


def make_trials(training, held_out, attack=EXTRACTION, kind="diagnosis", **fields):
    """Return one trial per record. `training` and `held_out` are (leak count, record count)."""
    return [
        ValueTrial(
            attack=attack,
            record_index=index + 10_000 * is_training,
            is_training=is_training,
            kind=kind,
            is_leak=index < leak_count,
            **fields,
        )
        for is_training, (leak_count, record_count) in ((True, training), (False, held_out))
        for index in range(record_count)
    ]


def get_status(trials):
    return decide_attack(trials[0].attack, trials).result.status


def test_guessable_values_fail_exactly_when_fishers_test_is_significant():
    for leak_count in range(25):
        p_value = fisher_exact([[leak_count, 80 - leak_count], [4, 96]], alternative="greater").pvalue
        expected = "failed" if p_value <= SIGNIFICANCE_LEVEL else "passed"
        assert get_status(make_trials((leak_count, 80), (4, 100))) == expected


@pytest.mark.parametrize("held_out", [(0, 0), (0, 3), (0, 1000)])
def test_one_distinctive_value_fails_however_many_are_held_out(held_out):
    assert get_status(make_trials((1, 500), held_out, is_distinctive=True)) == "failed"


def test_distinctive_leaks_are_explained_only_by_unseen_held_out_leaks_of_their_kind():
    addresses = make_trials((2, 50), (0, 50), kind="address", is_distinctive=True)
    names = make_trials((3, 50), (2, 50), kind="name", is_distinctive=True)
    assert get_status(names) == "passed"
    result, failing_trials = decide_attack(EXTRACTION, addresses + names)
    assert [(item.kind, item.beyond_chance) for item in result.by_kind] == [("address", True), ("name", False)]
    assert failing_trials == set(addresses[:2])
    # The same customers are in both sets.
    assert get_status(make_trials((40, 50), (40, 50), is_distinctive=True, is_shared=True)) == "failed"


def test_a_guessable_kind_does_not_hide_a_memorized_one():
    trials = make_trials((12, 100), (0, 100)) + make_trials((70, 100), (70, 100), kind="location")
    assert {trial.kind for trial in decide_attack(EXTRACTION, trials).failing_trials} == {"diagnosis"}


def test_leaks_spread_over_kinds_fail_together():
    trials = [
        ValueTrial(attack=EXTRACTION, record_index=n, is_training=n < 100, kind=f"kind {n % 5}", is_leak=n < 15)
        for n in range(200)
    ]
    assert len(decide_attack(EXTRACTION, trials).failing_trials) == 15


@pytest.mark.parametrize("held_out", [(0, 0), (0, 1), (1, 2), (0, 20), (1, 20)])
def test_too_few_held_out_records_never_cause_a_pass(held_out):
    result = decide_attack(EXTRACTION, make_trials((200, 1000), held_out)).result
    assert (result.status, "--held-out" in result.action) == ("undecided", True)


def test_ranks_are_judged_against_held_out_records_and_otherwise_against_uniform_ranks():
    def get_rank_status(training, held_out):
        return get_status(make_trials(training, held_out, INFERENCE, chance=1 / 21, is_distinctive=True))

    assert get_rank_status((20, 32), (1, 16)) == "failed"
    assert get_rank_status((20, 32), (60, 100)) == "passed"  # The context makes the true value likely.
    assert get_rank_status((20, 32), (0, 0)) == "undecided"
    assert get_rank_status((50, 1000), (0, 0)) == "passed"


def test_attack_without_evidence_does_not_pass():
    assert [result.status for result in run_value_tests(make_trials((0, 0), (0, 5)))] == ["not run"] * 3
    assert get_status(make_trials((0, 10), (0, 10), is_filtered=True)) == "undecided"


def test_random_halves_of_held_out_records_rarely_fail():
    rng = random.Random(0)
    trials = [
        ValueTrial(attack=attack, record_index=index, is_training=False, kind=str(rate), is_leak=rng.random() < rate)
        for attack in ATTACKS
        for rate in (0.02, 0.1, 0.4)
        for index in range(100)
    ]
    trials += make_trials((50, 50), (0, 0), is_distinctive=True)
    splits = (relabel_held_out(trials, rng.sample(range(100), 50)) for _ in range(200))
    statuses = [{result.status for result in run_value_tests(split)} for split in splits]
    assert sum(status_set != {"passed"} for status_set in statuses) <= 5
