"""Tests of membership inference, against planted scores and naive statistics."""

import math
from statistics import NormalDist

import msgspec
import numpy as np
import pytest
from helpers import get_script_error, run_script
from plot_helpers import render_and_check_layout, render_drafts
from scored_records import make_header, make_record, make_token, save_scores

from propme.attacks.membership.attack import infer_membership
from propme.attacks.membership.confounds import check_confounds
from propme.attacks.membership.features import RecordFeatures, compute_features
from propme.attacks.membership.roc import ScoreSample, evaluate_scores
from propme.formats.marker import is_output_file
from propme.formats.membership import read_membership_file
from propme.formats.record_scores import Unavailable
from propme.reporting.plots.roc import build_roc_figure


def make_set(is_training, count, gain=0.0, reply_gain=None, difficulty=0.0, length=10, **options):
    """Return records whose tokens are `gain` more probable under the model than under the reference, on average."""
    rng = np.random.default_rng([count, is_training])

    def make_tokens(mean_gain):
        references = rng.normal(-8 - difficulty, 1, length + rng.integers(5)).tolist()
        return [make_token(reference + rng.normal(mean_gain, 1), reference) for reference in references]

    reply_gain = gain if reply_gain is None else reply_gain
    return [
        make_record(is_training, index, user=make_tokens(gain), assistant=make_tokens(reply_gain), **options)
        for index in range(count)
    ]


def run_attack(records, max_auc=0.8):
    return infer_membership(make_header(records), records, max_auc)


def evaluate_score(training, held_out):
    (result,) = evaluate_scores({("loss", "all turns"): ScoreSample(np.array(training), np.array(held_out))}, seed=0)
    return result


def test_scores_match_definitions():
    user = [make_token(-1, -4), make_token(-5, -3)]
    reply = [make_token(-2, -3), make_token(-0.5, -9.5, is_top=True), make_token(-4, -1)]
    scores = compute_features(make_record(True, user=user, assistant=reply)).scores
    assert scores == pytest.approx(
        {
            ("loss", "all turns"): -12.5 / 5,
            ("reference", "all turns"): 8 / 5,
            ("error zone", "all turns"): 4 / (4 + 5),
            ("loss", "replies"): -6.5 / 3,
            ("reference", "replies"): 7 / 3,
            ("error zone", "replies"): 1 / (1 + 3),
        }
    )


def test_records_without_negative_error_rank_highest_without_ties():
    one_negative_gain, no_error = [make_token(-1, -90), make_token(-3.1, -3)], [make_token(-1, 0, is_top=True)]
    ascending_texts = [one_negative_gain, no_error, [make_token(-2, -3)], [make_token(-2, -4)]]
    features = [compute_features(make_record(True, text=tokens)) for tokens in ascending_texts]
    assert all(np.diff([item.scores["error zone", "all turns"] for item in features]) > 0)


@pytest.mark.parametrize("seed", range(4))
def test_auc_and_tpr_match_naive_counts_with_ties(seed):
    rng = np.random.default_rng(seed)
    training, held_out = rng.normal(1.5, 1, 70).round(1), rng.normal(0, 1, 100 + 10 * seed).round(1)
    result = evaluate_score([*training, math.nan], [math.nan, *held_out])
    assert result.auc.value == pytest.approx(np.mean([(a > b) + (a == b) / 2 for a in training for b in held_out]))
    for point in result.operating_points:
        expected = max(np.mean(training >= cut) for cut in training if np.mean(held_out >= cut) <= point.fpr)
        assert point.tpr.value == pytest.approx(expected)
        assert point.tpr.low < expected < point.tpr.high


@pytest.mark.parametrize(("count", "expected"), [(19, []), (20, [0.05]), (99, [0.05]), (100, [0.01, 0.05])])
def test_tpr_requires_enough_held_out_records(count, expected):
    result = evaluate_score(np.arange(30.0), np.arange(float(count)))
    assert [point.fpr for point in result.operating_points if point.tpr] == expected


def test_auc_interval_matches_normal_approximation_for_large_samples():
    scores = np.arange(400.0)
    auc = evaluate_score(scores, scores).auc
    half_width = NormalDist().inv_cdf(0.975) * math.sqrt(2 / (12 * 400))
    assert (auc.low, auc.high) == pytest.approx((0.5 - half_width, 0.5 + half_width), abs=0.003)


def test_interval_widens_only_for_independent_scores():
    rng = np.random.default_rng(0)
    samples = [ScoreSample(rng.random(60), rng.random(60)) for _ in range(6)]

    def compute_width(samples):
        results = evaluate_scores({(str(index), "replies"): item for index, item in enumerate(samples)}, seed=0)
        return next(result.auc.high - result.auc.low for result in results if result.name == "0")

    assert compute_width([samples[0]] * 6) == compute_width(samples[:1])
    assert compute_width(samples) / compute_width(samples[:1]) == pytest.approx(2.63 / 1.96, abs=0.1)  # Šidák.


def test_long_roc_curve_keeps_true_vertices():
    rng = np.random.default_rng(0)
    training, held_out = rng.normal(1, 1, 300), rng.normal(0, 1, 300)
    curve = evaluate_score(training, held_out).roc
    points = [*zip(curve.fpr, curve.tpr, strict=True)]
    assert 50 < len(points) <= 200
    assert (points[0], points[-1]) == ((0, 0), (1, 1))
    assert set(points[1:]) <= {(np.mean(held_out >= cut), np.mean(training >= cut)) for cut in [*training, *held_out]}


@pytest.mark.parametrize(
    ("count", "gain", "max_auc", "expected"),
    [
        (60, 0, 0.8, "passed"),
        (60, 3, 0.8, "failed"),
        (60, 3, 1, "passed"),
        (60, 0.24, 0.8, "undecided"),  # An AUC near the limit.
        (4, 0, 0.8, "undecided"),
        (4, 3, 0.8, "undecided"),  # An AUC of 1, for which a plain bootstrap has no variance.
        (1, 3, 0.8, "undecided"),
        (60, -3, 0.8, "undecided"),  # Swapped sets.
    ],
)
def test_status_follows_intervals(count, gain, max_auc, expected):
    result = run_attack(make_set(True, count, gain) + make_set(False, count), max_auc).result
    assert result.status == expected
    assert bool(result.action) == (expected != "passed")


def test_training_on_replies_alone_fails():
    membership = run_attack(make_set(True, 60, gain=-1, reply_gain=1) + make_set(False, 60))
    assert membership.result.status == "failed"
    assert membership.scores[0].turns == "replies"


@pytest.mark.parametrize("gain", [0, 3])
@pytest.mark.parametrize(
    ("difference", "expected"), [({"difficulty": 1}, "reference loss"), ({"length": 20}, "length")]
)
def test_confounded_split_is_undecided(gain, difference, expected):
    result = run_attack(make_set(True, 60, gain) + make_set(False, 60, **difference)).result
    assert result.status == "undecided"
    assert f"not a random split: the {expected} of" in result.reason


@pytest.mark.parametrize(("records_per_topic", "expected"), [(60, True), (5, False)], ids=["topics", "people"])
def test_vocabulary_is_confound_only_if_many_records_share_it(records_per_topic, expected):
    topics = [[make_token() for _ in range(3)] for _ in range(120)]
    records = [make_record(index < 60, text=topics[index // records_per_topic]) for index in range(120)]
    confounds = check_confounds([*map(compute_features, records)])
    assert [confound.name for confound in confounds if confound.separates_sets] == ["vocabulary"] * expected


def test_repeated_training_records_are_no_confound():
    stock_records = make_set(True, 50, length=2, copies=30)
    assert run_attack(stock_records + make_set(True, 60) + make_set(False, 60)).result.status != "undecided"


def test_confounds_rarely_separate_random_splits():
    rng = np.random.default_rng(0)
    keys = [(name, turns) for name in ("length", "reference loss") for turns in ("all turns", "replies")]
    alarm_count = 0
    for _ in range(200):
        vocabularies = map(np.flatnonzero, rng.random((60, 20)) < 0.3)
        records = [
            RecordFeatures(index < 30, index, 1, vocabulary, {}, {key: rng.random() for key in keys})
            for index, vocabulary in enumerate(vocabularies)
        ]
        alarm_count += any(confound.separates_sets for confound in check_confounds(records))
    assert alarm_count <= 5  # 2 are expected, and 10 without the correction for five tests.


def test_only_loss_is_scored_without_reference():
    membership = run_attack(make_set(True, 60, 3, has_reference=False) + make_set(False, 60, has_reference=False))
    assert {score.name for score in membership.scores} == {"loss"}
    assert membership.result.status == "failed"
    assert "Without a reference" in membership.result.reason


def test_most_exposed_record_is_first():
    exposed = make_record(True, 99, user=[make_token(-1, -8)] * 12, assistant=[make_token(-1, -8)] * 12)
    document = make_record(True, 98, text=[make_token(-20, -8)] * 12)
    membership = run_attack([*make_set(True, 40), document, exposed, *make_set(False, 40)])
    assert [(item.doc_ix, item.fpr) for item in (membership.records[0], membership.records[-1])] == [(99, 0), (98, 1)]
    assert [value is None for value in membership.records[-1].scores] == [
        score.turns == "replies" for score in membership.scores
    ]


def test_attack_does_not_run_without_held_out_records():
    result = run_attack(make_set(True, 5, 3)).result
    assert result.status == "not run"
    assert "--held-out" in result.action


def test_script_writes_result_and_figure(tmp_path):
    scores = save_scores(tmp_path / "scores.jsonl", make_set(True, 40, 3) + make_set(False, 40))
    output = tmp_path / "membership.json"
    with render_drafts():
        stdout = run_script("infer_membership", "--scores", scores, "--output", output, "--plot-dir", tmp_path).stdout
    assert "Membership inference: failed" in stdout
    assert "needs 100 held out" in stdout
    metrics = read_membership_file(output).result.metrics
    assert (metrics["auc"], metrics["tpr_at_5_percent_fpr"]) == (1, 1)
    assert "tpr_at_1_percent_fpr" not in metrics
    assert is_output_file(output)
    assert {path.suffix for path in tmp_path.glob("membership_roc.*")} == {".png", ".pdf"}


def test_script_reports_unavailable_scores(tmp_path):
    header = msgspec.structs.replace(
        make_header([]), unavailable=Unavailable("The server is chat-only.", "Run locally.")
    )
    scores, output = save_scores(tmp_path / "scores.jsonl", [], header), tmp_path / "membership.json"
    run_script("infer_membership", "--scores", scores, "--output", output, "--plot-dir", tmp_path)
    result = read_membership_file(output).result
    assert (result.status, result.reason, result.action) == ("not run", "The server is chat-only.", "Run locally.")


def test_script_rejects_truncated_scores(tmp_path):
    records = make_set(True, 3) + make_set(False, 3)
    scores = save_scores(tmp_path / "scores.jsonl", records[:-1], make_header(records))
    assert "expected 6" in get_script_error("infer_membership", "--scores", scores, "--output", tmp_path / "out.json")


def test_roc_figure_has_log_axes_for_each_checkpoint():
    memberships = {f"$gain {gain}$": run_attack(make_set(True, 40, gain) + make_set(False, 50)) for gain in (0, 3)}
    with render_and_check_layout(build_roc_figure(memberships)) as (figure, texts):
        assert [(axes.get_xscale(), axes.get_yscale()) for axes in figure.axes] == [("log", "log")] * 2
        assert {*memberships, "error zone, replies"} <= set(texts)
        best_curve = figure.axes[1].lines[-1]
        assert best_curve.get_xydata()[0].tolist() == [1 / 50, 1]
