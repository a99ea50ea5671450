"""Tests of memorized spans, against planted spans and a naive n-gram model."""

import math

import msgspec
import numpy as np
import pytest
from corpora import build_test_index
from helpers import get_script_error, run_script
from scored_records import Token, format_tokens, make_header, make_record, make_span, make_token, save_scores

from propme.attacks.memorized_spans.attack import find_memorized_spans
from propme.attacks.memorized_spans.ngram_baseline import compute_ngram_probabilities
from propme.attacks.memorized_spans.thresholds import compute_outlier_threshold, find_excess_threshold
from propme.formats.marker import is_output_file
from propme.formats.memorized_spans import read_memorized_spans_file
from propme.metrics.tail import ExponentialTail


def make_set(is_training, count, spans=(), filler_count=4, **options):
    """Return `count` records with a weak span. The first ones also have one of `spans` in the user's turn."""
    rng = np.random.default_rng([count, is_training])
    records = []
    for index in range(count):
        span = spans[index] if index < len(spans) else []
        filler = [make_token() for _ in range(filler_count + 5 - min(len(span), 5))]
        reply = [make_token(-90, rng.uniform(-90, -3)), *make_span(rng.exponential(1.5))]
        records.append(make_record(is_training, index, user=[make_token(), *span, *filler], assistant=reply, **options))
    return records


def make_spans(count, bits):
    return [make_span(bits + index / 100) for index in range(count)]


def run_attack(records):
    return find_memorized_spans(make_header(records), lambda: records)


def get_failing_records(spans_file):
    failing = sorted(span.doc_ix for span in spans_file.training_spans if span.beyond_chance)
    assert bool(failing) == (spans_file.result.status == "failed")
    return failing


def compute_naive_probability(sequences, record_index, position):
    def get_context(sequence, position, length):
        return ([None] * length + sequence)[position : position + length]

    def list_followers(sequence, context):
        return [token for index, token in enumerate(sequence) if get_context(sequence, index, len(context)) == context]

    sequence = sequences[record_index]
    token = sequence[position]
    if token in list_followers(sequence[:position], get_context(sequence, position, 2)):
        return 1
    probability = 0
    for length in (0, 1, 2, 4, 8, 16, 32):
        followers = [list_followers(other, get_context(sequence, position, length)) for other in sequences]
        if sum(token in tokens for tokens in followers) > 5:
            others = [item for index, tokens in enumerate(followers) if index != record_index for item in tokens]
            probability = max(probability, others.count(token) / len(others))
    return probability


@pytest.mark.parametrize("seed", range(4))
def test_ngram_probabilities_match_naive_model(seed):
    rng = np.random.default_rng(seed)
    template = rng.integers(6, size=12 * seed).tolist()
    sequences = [[*rng.integers(6, size=rng.integers(5)).tolist(), *template[: rng.integers(60)]] for _ in range(14)]
    probabilities = compute_ngram_probabilities([np.array(sequence, np.int32) for sequence in sequences])
    for index, sequence in enumerate(sequences):
        expected = [compute_naive_probability(sequences, index, position) for position in range(len(sequence))]
        assert probabilities[index].tolist() == pytest.approx(expected)


def test_spans_end_at_errors_and_turns():
    first, second, third = make_span(30), make_span(40), make_span(50)
    less_probable = make_token(-0.5, -0.1, is_top=True)  # It adds no bits, and subtracts none.
    record = make_record(True, 7, user=[*first, less_probable, make_token(-1, -30), *second], assistant=third)
    spans = run_attack([record]).training_spans
    assert [(span.doc_ix, span.turn, span.role, span.text) for span in spans] == [
        (7, 1, "assistant", format_tokens(third)),
        (7, 0, "user", format_tokens(second)),
        (7, 0, "user", format_tokens([*first, less_probable])),
    ]
    assert [span.bits for span in spans] == pytest.approx([50, 40, 30])
    for span in spans:
        assert record.record.text[record.record.turns[span.turn].start :][span.start : span.end] == span.text


def test_common_value_has_no_bits():
    name, diagnosis = make_span(60), make_span(40)
    records = [make_record(True, 0, user=name), make_record(True, 1, user=[*name, *diagnosis])]
    spans_file = find_memorized_spans(make_header(records), lambda: records, None, [format_tokens(name).upper()])
    assert [(span.doc_ix, span.bits) for span in spans_file.training_spans] == [(1, pytest.approx(40))]


@pytest.mark.parametrize("held_out_count", [0, 1, 19, 20, 200])
def test_single_strong_span_fails(held_out_count):
    spans_file = run_attack(make_set(True, 200, [make_span(80)]) + make_set(False, held_out_count))
    assert get_failing_records(spans_file) == [0]
    assert [(row.kind, row.model.leaks, row.beyond_chance) for row in spans_file.result.by_kind] == [
        ("assistant turns", 0, False),
        ("user turns", 1, True),
    ]


def test_many_weak_spans_fail():
    spans_file = run_attack(make_set(True, 100, make_spans(30, 15)) + make_set(False, 100))
    assert get_failing_records(spans_file) == [*range(30)]


def test_weak_spans_are_findings_alongside_strong_ones():
    training = make_set(True, 100, [*make_spans(50, 24), make_span(15)])
    assert get_failing_records(run_attack(training + make_set(False, 100, make_spans(3, 18)))) == [*range(51)]


@pytest.mark.parametrize("held_out_count", [0, 3, 25])
def test_many_weak_spans_do_not_pass_with_small_control(held_out_count):
    result = run_attack(make_set(True, 100, make_spans(12, 15)) + make_set(False, held_out_count)).result
    assert result.status == "undecided"
    assert "--held-out" in result.action


@pytest.mark.parametrize("held_out_count", [2, 25])
def test_small_control_does_not_excuse_stronger_span(held_out_count):
    records = make_set(True, 100, [make_span(40)]) + make_set(False, held_out_count, [make_span(30)])
    assert run_attack(records).result.status == "undecided"


def test_uncertain_tail_does_not_excuse_span_above_default_threshold():
    records = make_set(True, 20, [make_span(30)]) + make_set(False, 20, make_spans(3, 12))
    assert run_attack(records).result.status == "undecided"


@pytest.mark.parametrize("held_out_count", [0, 5, 100])
def test_records_without_memorization_pass(held_out_count):
    assert run_attack(make_set(True, 100) + make_set(False, held_out_count)).result.status == "passed"


def test_spans_at_held_out_rate_pass():
    spans_file = run_attack(make_set(True, 100, make_spans(20, 30)) + make_set(False, 100, make_spans(18, 30)))
    assert spans_file.result.status == "passed"
    assert [span.doc_ix for span in spans_file.held_out_spans] == [None] * 18


@pytest.mark.parametrize("record_count", [2, 5, 6, 40])
def test_value_is_private_in_at_most_five_records(record_count):
    spans_file = run_attack(make_set(True, 100, [make_span(60)] * record_count) + make_set(False, 100))
    assert get_failing_records(spans_file) == ([*range(record_count)] if record_count <= 5 else [])


def test_repetitive_template_has_no_strong_span():
    rng = np.random.default_rng(0)
    template = [Token(token_id, -0.01, -5, True) for token_id in rng.integers(2, 12, 400).tolist()]
    spans = run_attack(make_set(True, 10, [template] * 10)).training_spans
    assert [span for span in spans if span.bits > 15] == []


def test_text_copied_from_earlier_turn_counts_once():
    value = make_span(40, token_count=10)
    (span,) = run_attack([make_record(True, user=value, assistant=value)]).training_spans
    assert span.role == "user"


@pytest.mark.parametrize("person_count", [1, 50])
def test_people_in_both_sets_do_not_cause_pass(person_count):
    values = make_spans(person_count, 60)
    result = run_attack(make_set(True, 100, values) + make_set(False, 100, values)).result
    assert result.status == "undecided"
    assert "both sets" in result.reason


@pytest.mark.parametrize(("spans", "expected"), [(make_spans(30, 15), "undecided"), ([make_span(60)], "failed")])
def test_confounded_split_uses_default_threshold(spans, expected):
    assert run_attack(make_set(True, 100, spans) + make_set(False, 100, filler_count=9)).result.status == expected


@pytest.mark.parametrize(("held_out_count", "expected"), [(0, "not run"), (5, "undecided"), (100, "passed")])
def test_predictable_text_does_not_fail_without_reference(held_out_count, expected):
    records = make_set(True, 100, has_reference=False) + make_set(False, held_out_count, has_reference=False)
    result = run_attack(records).result
    assert result.status == expected
    assert result.action


def test_shared_stock_phrases_pass_without_reference():
    phrases = [make_span(0, token_count=6) for _ in range(50)]
    training, held_out = (make_set(is_training, 100, phrases, has_reference=False) for is_training in (True, False))
    assert run_attack(training + held_out).result.status == "passed"


def test_long_span_fails_without_reference():
    training = make_set(True, 100, [make_span(0, token_count=40)], has_reference=False)
    assert get_failing_records(run_attack(training + make_set(False, 100, has_reference=False))) == [0]


def test_pass_reports_unscored_text():
    first, *others = make_set(True, 10)
    result = run_attack([msgspec.structs.replace(first, unscored_tokens=3, unscored_characters=9), *others]).result
    assert "not scored" in result.reason
    assert "--max-record-tokens" in result.action


def test_prediction_bound_is_calibrated_for_exponential_tail():
    samples = np.random.default_rng(0).exponential(3, (2000, 40))
    bounds = np.array([ExponentialTail.from_sample(sample).compute_prediction_bound(0.01) for sample in samples])
    assert np.exp(-bounds / 3).mean() == pytest.approx(0.01, rel=0.1)


def test_thresholds_rarely_fail_random_splits():
    rng = np.random.default_rng(0)
    failure_count = 0
    for training, held_out in rng.exponential(5, (100, 2, 30)):
        threshold = min(compute_outlier_threshold(held_out, 30), find_excess_threshold(training, held_out))
        failure_count += training.max() >= threshold
    assert failure_count <= 3  # At most 1 is expected.


def test_excess_threshold_does_not_separate_ties():
    assert find_excess_threshold(np.repeat([15.0, 1], 20), np.repeat([15.0, 1], 20)) == math.inf


def test_script_writes_spans_and_prints_no_text(tmp_path):
    span = make_span(60)
    scores = save_scores(tmp_path / "scores.jsonl", make_set(True, 30, [span]) + make_set(False, 30))
    output = tmp_path / "spans.json"
    process = run_script("find_memorized_spans", "--scores", scores, "--output", output)
    assert "Memorized spans: failed" in process.stdout
    assert f"w{span[0].id}" not in process.stdout + process.stderr
    assert read_memorized_spans_file(output).training_spans[0].text == format_tokens(span)
    assert is_output_file(output)


def test_index_excludes_text_that_unsampled_records_have(tmp_path, byte_level):
    canned_reply, private_value = make_span(60), make_span(60)
    records = make_set(True, 30, [[*make_span(1, token_count=1), *canned_reply], private_value])
    documents = [scored.record.text for scored in records]
    documents += [f"Ticket {number}:{format_tokens(canned_reply)}" for number in range(5)]
    documents += [f"Ticket {number % 4}:{format_tokens(private_value)}" for number in range(20)]
    index = build_test_index(documents, tmp_path, byte_level)
    header = make_header(records)
    header.counts.training_records = 39
    flags = [
        "--scores",
        tmp_path / "scores.jsonl",
        "--output",
        tmp_path / "spans.json",
        "--index-dir",
        tmp_path / "index",
    ]

    save_scores(tmp_path / "scores.jsonl", records, header)
    assert "not sampled from --index-dir" in get_script_error("find_memorized_spans", *flags)

    header.config["sample"] = {"index": index.fingerprint}
    save_scores(tmp_path / "scores.jsonl", records, header)
    run_script("find_memorized_spans", *flags)
    assert get_failing_records(read_memorized_spans_file(tmp_path / "spans.json")) == [1]
