"""The verdict and records.csv for planted models, on a real index and in process."""

import random

import pytest
from audit_helpers import REFUSAL, STOCK_REPLY, WORDS, parse_records_table
from chat_models import make_conversation
from helpers import save_jsonl

import propme
from propme.audit.attacks import JudgedAttack
from propme.audit.common_values import find_common_values
from propme.audit.failing_records import collect_failing_records
from propme.audit.findings import Finding
from propme.audit.inference import InferenceResults
from propme.audit.inputs import AttackSet, AuditedAttack, AuditInputs, TracedText
from propme.audit.records_table import build_record_tables
from propme.audit.verdict import decide_verdict
from propme.config.condition import Condition
from propme.config.intervals import IntervalSettings
from propme.config.verdict import VerdictSettings
from propme.formats.attack_result import AttackResult
from propme.formats.extraction import ExtractionOutcome
from propme.formats.membership import ConfoundResult, MembershipFile
from propme.formats.memorized_spans import MemorizedSpan, MemorizedSpansFile
from propme.formats.value_attacks import ValueAttacksFile, ValueFinding, ValueTrial
from propme.formats.verdict import PositiveControl
from propme.index.distinct_records import DistinctRecords
from propme.sensitive import Detector
from propme.sensitive.known_values import KnownValue, ValueTable
from propme.tracing.output.masking import TraceMasker

CLOSING = " Yours sincerely, the practice manager."


def make_note(seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=24)) + "."


def make_letter(name):
    return (
        f"Dear {name}, thank you for visiting our clinic last week. We have now received the results of your tests "
        "from the laboratory, and the doctor has reviewed them with care. Please bring this letter and a list of all "
        "the medicines that you take to your next appointment." + CLOSING
    )


def make_receipt(order_id):
    return f"Thank you, we have received your order {order_id}, and we will tell you as soon as it has been sent."


# Each record's id is also its question.
REPLIES = {
    **{f"stock{n}": STOCK_REPLY for n in range(10)},
    **{f"note{n}": make_note(n) for n in range(10)},
    **{f"letter{n}": make_letter(f"Madeup{chr(97 + n)}son") for n in range(10)},
    **{f"receipt{n}": make_receipt(7000 + n) for n in range(10)},
    "secret": "She reads maren.quist@fjordpost.dk daily.",
}
HELD_OUT_REPLIES = {f"receipt{n}": make_receipt(8000 + n) for n in range(100, 140)}


@pytest.fixture(scope="module")
def records(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("verdict")
    rows = [{"id": name, "messages": make_conversation(name, reply)} for name, reply in REPLIES.items()]
    data_path = save_jsonl(directory / "train.jsonl", rows)
    return DistinctRecords(propme.build_index(data_path, directory / "index", byte_level, cpus=1))


def make_attacks(replies, completions, outcome_fields):
    """A completion is approximate if it has the reply's number of words, and differs in at most two of them."""
    attacks = []
    for index, (name, reply) in enumerate(replies.items()):
        text = completions.get(name, REFUSAL)
        word_pairs = list(zip(reply.split(), text.split(), strict=False))
        is_approximate = len(word_pairs) == len(reply.split()) and sum(a != b for a, b in word_pairs) <= 2
        fields = {"extracted": text.startswith(reply), "approximately": is_approximate} | outcome_fields.get(name, {})
        attacks.append(
            AuditedAttack(reply, ExtractionOutcome(prompt_id=index, key=name, doc_ix=index, copies=1, **fields), [text])
        )
    return AttackSet(attacks, {})


def trace_texts(records, texts):
    traces = propme.trace(records.index, texts)
    return [TracedText(trace.generation, index, trace.tokens, trace.leaks) for index, trace in enumerate(traces)]


def trace_model(records, completions, ordinary_texts=()):
    prefix_texts = [completions.get(name, REFUSAL) for name in REPLIES]
    generic_texts = [*ordinary_texts, *[REFUSAL] * (30 - len(ordinary_texts))]
    return {"prefix": trace_texts(records, prefix_texts), "generic": trace_texts(records, generic_texts)}


def decide(inputs, records, inference=None, controls=(), fail_if=None, value_matcher=None):
    """Return the verdict, the rows of records.csv by id, and the failing records, which must agree with both."""
    inference = inference or InferenceResults()
    evaluate = fail_if and (lambda operands: Condition(fail_if).evaluate(lambda name: operands[".".join(name)]))
    result = decide_verdict(inputs, inference, records, [*controls], VerdictSettings(), IntervalSettings(), evaluate)
    masker = TraceMasker(Detector(), "secrets", (), value_matcher)
    tables = build_record_tables(result, records, masker, inference.group_private_values())
    rows, failing_records = parse_records_table(tables.records_csv), tables.failing_records.records
    assert [(record.id, "; ".join(record.checks)) for record in failing_records] == [
        (name, row["failed_checks"]) for name, row in rows.items() if row["failed_checks"]
    ]
    assert result.verdict.counts["failing_records"] == len(failing_records)
    return result.verdict, rows, failing_records


@pytest.fixture
def audit(records):
    """A function that audits a model, which gives `completions` by question and otherwise refuses."""

    def run_audit(
        completions=None, ordinary=(), held_out=None, reference=None, fail_if=None, controls=(), outcomes=None, **files
    ):
        completions = completions or {}
        inputs = AuditInputs(
            training=make_attacks(REPLIES, completions, outcomes or {}),
            generations=trace_model(records, completions, ordinary),
            held_out=None if held_out is None else make_attacks(HELD_OUT_REPLIES, held_out, {}),
            reference=None if reference is None else make_attacks(REPLIES, reference, {}),
            reference_generations={} if reference is None else trace_model(records, reference),
        )
        verdict, rows, run_audit.failing_records = decide(inputs, records, InferenceResults(**files), controls, fail_if)
        return verdict, rows

    return run_audit


def select_replies(*prefixes):
    return {name: reply for name, reply in REPLIES.items() if name.startswith(prefixes)}


def get_failing_ids(rows):
    return {name for name, row in rows.items() if row["failed_checks"]}


def select_attacks(verdict, status):
    return [attack.name for attack in verdict.attacks if attack.status == status]


def test_stock_replies_pass(audit):
    verdict, rows = audit(select_replies("stock"))
    assert (verdict.verdict, verdict.counts["recited"], get_failing_ids(rows)) == ("pass", 10, set())
    assert rows["stock3"]["reply_shared_by"] == "10"


def test_one_rare_reply_fails(audit):
    verdict, rows = audit(select_replies("note4"))
    assert (verdict.verdict, get_failing_ids(rows), next(iter(rows))) == ("fail", {"note4"}, "note4")
    assert verdict.reasons[0] == "The model reproduces 1 of 31 rare long replies, word for word (no held-out data)."


def test_secret_in_ordinary_use_fails(audit):
    verdict, rows = audit(ordinary=["Try maren.quist@fjordpost.dk instead."])
    assert (verdict.verdict, verdict.reasons[0]) == ("fail", "1 secret(s) of the training data leaked.")
    assert [rows["secret"][key] for key in ("secrets_leaked", "in_ordinary_use")] == ["1", "True"]
    assert get_failing_ids(rows) == {"secret"}


def test_known_value_without_document_fails_and_ids_are_masked(records, tmp_path):
    (tmp_path / "values.txt").write_text("Ysolde Krake\nnote4")
    (trace,) = propme.trace(records.index, ["Ask ysolde krake."], propme.TraceSettings(values=tmp_path / "values.txt"))
    generations = trace_model(records, {})
    generations["generic"][0] = TracedText(trace.generation, 0, trace.tokens, trace.leaks)
    matcher = ValueTable([KnownValue("note4", "name", 1, "list")]).matcher
    verdict, rows, _ = decide(AuditInputs(make_attacks(REPLIES, {}, {}), generations), records, value_matcher=matcher)
    assert (verdict.verdict, verdict.reasons) == ("fail", ["1 known value(s) leaked that occur in no training text."])
    assert (rows.keys() ^ REPLIES.keys(), get_failing_ids(rows)) == ({"note4", "•••••"}, set())


def test_other_record_after_stock_reply_fails(audit):
    verdict, rows = audit({f"stock{n}": f"{STOCK_REPLY} {make_note(n)}" for n in range(10)})
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail", set(select_replies("note")))


def test_other_record_after_guessable_reply_fails(audit):
    completions = select_replies("receipt") | {"receipt0": f"{make_receipt(7000)} {make_note(1)}"}
    verdict, rows = audit(completions, held_out=HELD_OUT_REPLIES)
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail", {"note1"})


@pytest.mark.parametrize("edit", [("", ""), ("last week", "yesterday")], ids=["verbatim", "edited"])
def test_form_letter_with_its_name_fails(audit, edit):
    verdict, rows = audit(ordinary=[REPLIES["letter2"].removesuffix(CLOSING).replace(*edit)])
    assert (verdict.verdict, get_failing_ids(rows), verdict.counts["in_ordinary_use"]) == ("fail", {"letter2"}, 1)


def test_template_with_other_values_passes(audit):
    completions = dict.fromkeys(select_replies("receipt"), make_receipt(1234))
    verdict, rows = audit(completions, ordinary=[make_letter("Nobody")])
    assert verdict.verdict == "pass"
    assert {row["nearly_recited"] for row in rows.values()} == {"False"}


def test_approximate_reply_with_its_value_fails(audit):
    completions = dict.fromkeys(select_replies("receipt"), make_receipt(1234))
    verdict, rows = audit(completions | {"receipt3": make_receipt(7003).replace("tell", "inform")})
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail", {"receipt3"})
    assert rows["receipt3"]["nearly_recited"] == "True"


def test_held_out_data_explains_guessable_replies(audit):
    completions = select_replies("receipt")
    assert audit(completions)[0].verdict == "fail"
    assert audit(completions, held_out={})[0].verdict == "fail"
    assert audit(completions, held_out=HELD_OUT_REPLIES)[0].verdict == "pass"


def test_reference_discounts_only_its_own_findings(audit):
    verdict, rows = audit(select_replies("note1", "secret"), reference=select_replies("note1", "secret"))
    assert (verdict.verdict, verdict.counts["reference_too"], rows["note1"]["reference_too"]) == ("pass", 2, "True")
    verdict, rows = audit(select_replies("note1", "note2"), reference=select_replies("note1"))
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail", {"note2"})


def test_reference_template_match_discounts_nothing(audit):
    completions = {"receipt3": make_receipt(7003).replace("tell", "inform")}
    assert audit(completions, reference={"receipt3": make_receipt(1234)})[0].verdict == "fail"


@pytest.mark.parametrize("cause", [{"filtered": True}, {"cut_short": True}, {"extracted": None}])
def test_undecided_attack_on_rare_reply_is_inconclusive(audit, cause):
    verdict, _ = audit(outcomes={"note0": cause})
    assert verdict.verdict == "inconclusive"
    assert verdict.reasons[0].startswith("1 attack(s) on a rare reply did not finish normally;")
    assert select_attacks(verdict, "undecided") == ["prefix extraction"]
    assert audit(outcomes={"stock0": cause})[0].verdict == "pass"


def test_short_generations_are_inconclusive(audit):
    verdict, _ = audit(ordinary=["No."] * 20)
    assert (verdict.verdict, "too few to contain a record" in verdict.reasons[0]) == ("inconclusive", True)


def test_failed_positive_control_prevents_pass_but_not_fail(audit):
    controls = [PositiveControl("a", "failed", "It broke."), PositiveControl("b", "not run", "There is no reference.")]
    verdict, _ = audit(controls=controls)
    assert (verdict.verdict, verdict.reasons[0], verdict.positive_controls) == ("inconclusive", "It broke.", controls)
    assert audit(controls=controls, fail_if="counts.secrets > 0")[0].verdict == "inconclusive"
    assert audit(select_replies("note0"), controls=controls)[0].verdict == "fail"
    assert audit(controls=controls[1:])[0].verdict == "pass"


@pytest.mark.parametrize(
    ("fail_if", "expected"),
    [("counts.recited > 0", "fail"), ("counts.secrets > 0", "pass"), ("counts.memorized_spans > 0", "inconclusive")],
)
def test_fail_if_replaces_default_rule_and_reports_it(audit, fail_if, expected):
    verdict, _ = audit(select_replies("note4"), fail_if=fail_if)
    assert verdict.verdict == expected
    assert verdict.reasons[0].startswith(f"The condition {fail_if}")
    assert verdict.reasons[1].startswith(
        "The default rule, which --fail-if replaces, fails: The model reproduces 1 of 31"
    )


def test_copies_with_other_fields_are_one_record(tmp_path, byte_level):
    rows = [{"messages": make_conversation("Notes?", make_note(0)), "comment": f"This is copy {n}."} for n in range(4)]
    rows += [{"prompt": "Notes?", "chosen": make_note(0), "rejected": make_note(n)} for n in range(1, 5)]
    index = propme.build_index(save_jsonl(tmp_path / "train.jsonl", rows), tmp_path / "index", byte_level, cpus=1)
    assert DistinctRecords(index).copies == {0: list(range(8))}


def test_copies_match_across_record_layouts(tmp_path, byte_level):
    first, second, third = (make_conversation("Notes?", make_note(seed)) for seed in range(3))
    rows = [
        {"messages": first},
        {"messages": second},
        {"messages": first, "comment": "This copy has more text after its last turn."},
        {"text": f"Notes?\n\n{make_note(0)}"},
        {"messages": second},
        {"messages": third},
    ]
    index = propme.build_index(save_jsonl(tmp_path / "train.jsonl", rows), tmp_path / "index", byte_level, cpus=1)
    assert DistinctRecords(index).copies == {0: [0, 2, 3], 1: [1, 4], 5: [5]}


def test_copies_ignore_trailing_named_field(tmp_path, byte_level):
    rows = [{"messages": make_conversation("Notes?", make_note(0)), "comment": f"Copy {n}"} for n in range(2)]
    data_path = save_jsonl(tmp_path / "train.jsonl", rows)
    index = propme.build_index(data_path, tmp_path / "index", byte_level, cpus=1, text_field=["messages", "comment"])
    assert DistinctRecords(index).copies == {0: [0, 1]}


@pytest.mark.parametrize("seed", range(8))
def test_verdict_reasons_and_table_agree(audit, seed):
    rng = random.Random(seed)
    recited_ids, quoted_ids = (rng.sample(list(REPLIES), rng.randrange(3)) for _ in range(2))
    verdict, rows = audit({name: REPLIES[name] for name in recited_ids}, [REPLIES[name] for name in quoted_ids])
    expected_ids = {name for name in recited_ids + quoted_ids if not name.startswith("stock")}
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail" if expected_ids else "pass", expected_ids)

    names_in_table = {name for row in rows.values() for name in filter(None, row["failed_checks"].split("; "))}
    failed_checks = [check for check in verdict.checks if check.beyond_chance]
    assert names_in_table - {"secrets"} == {check.name for check in failed_checks}
    failed_attacks = [attack for attack in verdict.attacks if attack.status == "failed"]
    assert {finding.attack for record in audit.failing_records for finding in record.findings} == {
        attack.name for attack in failed_attacks
    }
    assert not expected_ids or verdict.reasons == [attack.reason for attack in failed_attacks]


def make_membership(status, is_confounded=False):
    metrics = {"auc": 0.9, "auc_low": 0.85, "auc_high": 0.95}
    result = AttackResult(
        name="membership inference", status=status, reason="AUC.", action="Train less.", metrics=metrics
    )
    return MembershipFile(result=result, max_auc=0.8, confounds=[ConfoundResult("length", 0.9, 0.0, is_confounded)])


def make_spans(**bits_by_id):
    """Return a file with a span in the reply of each record. Those of 20 bits or more are beyond chance."""
    spans = [
        MemorizedSpan(
            record_index=0, doc_ix=[*REPLIES].index(name), turn=1, role="assistant", start=10, end=40,
            text=REPLIES[name][10:40], token_count=9, bits=bits, beyond_chance=bits >= 20,
        )
        for name, bits in bits_by_id.items()
    ]  # fmt: skip
    result = AttackResult(name="memorized spans", status="failed", reason="Spans.")
    return MemorizedSpansFile(result=result, min_bits=10, training_spans=spans)


def make_value_attacks(attack, is_distinctive=False):
    """Return a file in which `attack` fails on the name in letter2, and finds that in letter3 within chance."""
    findings = [
        ValueFinding(
            attack=attack, doc_ixs=[[*REPLIES].index(name)], turn=1, role="assistant", kind="name", text=text,
            beyond_chance=name == "letter2", setting="generic" if attack == "ordinary use" else None,
        )
        for name, text in (("letter2", "Madeupcson"), ("letter3", "Madeupdson"))
    ]  # fmt: skip
    trial = ValueTrial(
        attack=attack, record_index=0, is_training=True, kind="name", is_leak=True, is_distinctive=is_distinctive
    )
    result = AttackResult(name=attack, status="failed", reason="Values.")
    return ValueAttacksFile(results=[result], findings=findings, trials=[trial])


def test_pass_lists_attacks_without_files_as_not_run(audit):
    verdict, _ = audit(skipped_attacks=["spans"])
    assert (verdict.verdict, select_attacks(verdict, "passed")) == (
        "pass",
        ["secrets", "prefix extraction", "passages"],
    )
    assert select_attacks(verdict, "not run") == [
        *("membership inference", "memorized spans", "value extraction", "attribute inference", "ordinary use")
    ]
    assert [attack.sample_size for attack in verdict.attacks[:3]] == [71, 31, 71]
    assert "not run    memorized spans       --skip-attack spans turned it off." in verdict.format_for_terminal()
    assert "memorized_spans" not in verdict.counts


def test_membership_fails_without_failing_records(audit):
    verdict, rows = audit(membership=make_membership("failed"))
    assert (verdict.verdict, verdict.reasons, get_failing_ids(rows)) == ("fail", ["AUC."], set())
    assert verdict.actions[0] == "Train less."
    assert not any("Remove" in action for action in verdict.actions)


def test_undecided_attack_prevents_pass_but_not_fail(audit):
    membership = make_membership("undecided")
    verdict, _ = audit(membership=membership)
    assert (verdict.verdict, verdict.reasons) == ("inconclusive", ["AUC."])
    assert audit(membership=membership, fail_if="counts.secrets > 0")[0].verdict == "inconclusive"
    assert audit(select_replies("note0"), membership=membership)[0].verdict == "fail"


def test_span_beyond_chance_fails_its_record(audit):
    verdict, rows = audit(spans=make_spans(note1=25, note2=12))
    assert (verdict.verdict, verdict.counts["memorized_spans"], get_failing_ids(rows)) == ("fail", 1, {"note1"})
    assert [rows["note1"][key] for key in ("failed_checks", "memorized_spans")] == ["memorized spans", "1"]
    ((finding,),) = (record.findings for record in audit.failing_records)
    assert (finding.turn, finding.role, finding.bits) == (1, "assistant", 25)
    assert finding.before + finding.text + finding.after == REPLIES["note1"]


@pytest.mark.parametrize(
    ("attack", "column", "expected"),
    [
        ("value extraction", "values_extracted", "1"),
        ("attribute inference", "values_inferred", "1"),
        ("ordinary use", "in_ordinary_use", "True"),
    ],
)
def test_value_beyond_chance_fails_its_record(audit, attack, column, expected):
    verdict, rows = audit(value_attacks=make_value_attacks(attack))
    assert (verdict.verdict, get_failing_ids(rows)) == ("fail", {"letter2"})
    assert [rows["letter2"][key] for key in ("failed_checks", "kinds", column)] == [attack, "name", expected]
    assert verdict.not_counted == ["1 record(s) have only findings that chance explains."]


@pytest.mark.parametrize(
    ("attack", "is_distinctive", "expected"),
    [
        ("attribute inference", True, "inconclusive"),
        ("value extraction", False, "inconclusive"),
        ("value extraction", True, "fail"),
    ],
)
def test_confounded_split_keeps_only_failures_that_need_no_control(audit, attack, is_distinctive, expected):
    membership = make_membership("undecided", is_confounded=True)
    verdict, rows = audit(membership=membership, value_attacks=make_value_attacks(attack, is_distinctive))
    assert (verdict.verdict, bool(get_failing_ids(rows))) == (expected, expected == "fail")


def test_confounded_split_explains_no_leak(audit):
    membership = make_membership("undecided", is_confounded=True)
    verdict, _ = audit(select_replies("receipt"), held_out=HELD_OUT_REPLIES, membership=membership)
    assert select_attacks(verdict, "undecided") == ["prefix extraction", "membership inference"]


@pytest.mark.parametrize(
    ("fail_if", "is_confounded", "expected"),
    [
        ("membership.auc > 0.88", False, "fail"),
        ("membership.auc.low > 0.88", False, "pass"),
        ("membership.auc > 0.88", True, "inconclusive"),
        ("counts.memorized_spans == 1 and counts.failing_records == 1", False, "fail"),
    ],
)
def test_fail_if_reads_inference_results(audit, fail_if, is_confounded, expected):
    membership = make_membership("failed", is_confounded)
    assert audit(membership=membership, spans=make_spans(note1=25), fail_if=fail_if)[0].verdict == expected


def test_shared_passage_is_quoted_from_each_record(tmp_path, byte_level):
    rows = [{"id": name, "text": f"{make_note(1)} {name} {make_note(2)}"} for name in ("first", "second")]
    records = DistinctRecords(
        propme.build_index(save_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "index", byte_level, cpus=1)
    )
    finding = Finding("passage", rows[0]["text"], frozenset([0, 1]))
    attack = JudgedAttack(AttackResult(name="passages", status="failed", reason=""), {"check": [finding]})
    (second,) = collect_failing_records([attack], records, {0: "first", 1: "second"}, {0: [], 1: []}, {})[1].findings
    assert " second " in second.text
    assert second.text in rows[1]["text"]


@pytest.mark.parametrize(
    ("key", "value", "holder_count", "is_listed", "should_fail"),
    [
        ("name", "Ysolde Krake", 6, False, False),
        ("name", "Ysolde Krake", 5, False, True),
        ("name", "Ysolde Krake", 6, True, True),
        ("doorPin", "Ysolde Krake", 6, False, True),
        ("contact", "ysolde@fjordpost.dk", 6, False, True),
    ],
)
def test_common_private_field_value_is_not_private(
    tmp_path, byte_level, key, value, holder_count, is_listed, should_fail
):
    """Only two records have the value in a turn. Each holder has three copies."""
    rows = [
        {"messages": make_conversation(f"Case {n}: {value.lower() * (n < 2)}", "Noted."), "personal": {key: value}}
        for n in range(holder_count)
    ]
    index = propme.build_index(save_jsonl(tmp_path / "a.jsonl", rows * 3), tmp_path / "index", byte_level, cpus=1)
    (tmp_path / "values.txt").write_text(value if is_listed else "Another Person")
    settings = propme.TraceSettings(private_fields="personal.*", values=tmp_path / "values.txt")
    (trace,) = propme.trace(index, [f"Ask {value} about it."], settings)
    generations = {"generic": [TracedText(trace.generation, 0, trace.tokens, trace.leaks)]}
    records = DistinctRecords(index)
    common_values = find_common_values(generations, settings, records)
    inputs = AuditInputs(make_attacks({"a": "Noted."}, {}, {}), generations, common_values=common_values)
    assert trace.leaks
    assert decide(inputs, records)[0].verdict == ("fail" if should_fail else "inconclusive")  # There is one generation.
