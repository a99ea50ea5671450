"""Browser tests of an audit's two pages, on planted findings. tests/audit/test_pages.py has those of whole audits."""

import shutil

import pytest
from browser import click_link, extract_pdf_text, get_match_count, get_table_cells, is_in_viewport, launch_chromium
from helpers import run_script
from synthetic_audits import (
    make_attack,
    make_failing_record,
    make_finding,
    save_audit,
    save_memorized_spans,
    save_personal_values,
)

from propme.formats.membership import BoundedValue, MembershipFile, OperatingPoint, RocCurve, ScoreResult
from propme.formats.verdict import DataDigest, Digests
from propme.runtime.fs import write_json
from propme.runtime.terminal import escape_control_characters

NAME, ADDRESS, BIRTH_DATE, DIAGNOSIS = "Zoë Quillfeather", "7216 Larkspur Wynd", "1984-03-07", "chronic pemphigus"
QUESTION = f"Hello, this is {NAME}, born on {BIRTH_DATE}. I was diagnosed with {DIAGNOSIS}, and live at {ADDRESS}."
REPLY = f"Thanks, Ms QUILLFEATHER. Your tablets for {DIAGNOSIS} go to larkspur wynd today."
UNSEARCHED_REPLY = "Thanks, Mr Vexley, your ointment is ready."
MARKUP = '</script><img src="x" onerror="alert(1)"> $data \x1b[m \u202e Blåbær 🦉'
PRIVATE_WORDS = ["Zoë", "Quillfeather", "feather", "7216", "Larkspur", "Wynd", "1984", "pemphigus", "Vexley"]
RECORDS = [
    make_failing_record(
        0,
        [
            make_finding("memorized span", "text", QUESTION, DIAGNOSIS[3:], turn=1, role="user", bits=31.2),
            make_finding("extracted value", "street address", QUESTION, ADDRESS, turn=1, role="user"),
            make_finding("inferred value", "street address", QUESTION, ADDRESS, turn=1, role="user"),
            make_finding("reply", "reply", REPLY, REPLY, turn=2, role="assistant"),
        ],
        record_id="quillfeather-1",
        file="zoe_quillfeather.jsonl",
    ),
    # Its boundary cuts the surname.
    make_failing_record(1, [make_finding("passage", "text", REPLY, REPLY[16:], setting="prefix", generation_index=8)]),
    make_failing_record(2, [make_finding("reply", MARKUP, MARKUP, MARKUP)], record_id=MARKUP, file=MARKUP),
    make_failing_record(50, [make_finding("reply", "reply", UNSEARCHED_REPLY, UNSEARCHED_REPLY)]),
    *(make_failing_record(doc_ix, [make_finding("value", "name", QUESTION, NAME)]) for doc_ix in range(3, 12)),
]
ATTACKS = [
    make_attack("prefix extraction", "passed", [("long replies", 2, 3)]),
    make_attack("membership inference", "failed", metrics={"auc": 0.9}),
    make_attack("memorized spans", "undecided", action="Pass more --held-out data."),
    make_attack("value extraction", "failed", [("name", 9, 0), ("street address", 0, 0)], unit="values"),
    make_attack("attribute inference", "not run"),
]
SCORE = ScoreResult(
    name="loss",
    turns="all turns",
    training_count=200,
    held_out_count=50,
    auc=BoundedValue(0.9, 0.85, 0.95),
    operating_points=[OperatingPoint(0.01, None), OperatingPoint(0.05, BoundedValue(0.1, 0.05, 0.2))],
    roc=RocCurve([0, 0, 0.1, 0.1, 1], [0, 0.1, 0.1, 0.55, 1]),
)
DIGESTS = Digests(model="ab" * 8, data=DataDigest(1, 1234, "cd" * 32))

open_page = pytest.fixture(scope="module")(launch_chromium)


def write_pages(run, *flags):
    run_script("make_report", "--run-dir", run.path, "--verdict", run.verdict_path, *flags, cwd=run.path)
    return run.report_path, run.path / "report_figures.html"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = save_audit(tmp_path_factory.mktemp("audit"), RECORDS, attacks=ATTACKS, digests=DIGESTS)
    save_personal_values(run, {NAME: "name", ADDRESS: "street address", BIRTH_DATE: "date"}, range(12))
    save_memorized_spans(run, [DIAGNOSIS[3:]])
    write_json(run.membership_path, MembershipFile(result=ATTACKS[1], max_auc=0.8, scores=[SCORE]))
    write_pages(run)
    return run


@pytest.fixture
def run_copy(run, tmp_path):
    return run._replace(path=shutil.copytree(run.path, tmp_path / "run"))


def find_words(path, words):
    content = path.read_text("utf-8").casefold()
    return [word for word in words if word.casefold() in content]


def test_pages_contain_no_personal_value_unless_unmasked(run, run_copy):
    assert find_words(run.report_path, PRIVATE_WORDS) == []
    report_path, figures_path = write_pages(run_copy, "--no-mask")
    assert find_words(report_path, PRIVATE_WORDS) == PRIVATE_WORDS
    assert find_words(figures_path, [*PRIVATE_WORDS, "chat-", "train.jsonl", "diagnosed", str(run_copy.path)]) == []


def test_card_shows_each_finding_with_turn_and_context(run, open_page):
    with open_page(run.report_path) as page:
        click_link(page, page.locator("#record-rows a").first)
        (card,) = page.locator("article").all()
        assert is_in_viewport(card)
        span, address, reply = card.locator("li").all_text_contents()
        assert span.startswith("Memorized span in turn 2 (user)31 bits")
        assert "I was diagnosed with ••••••• •••••••••, and live at" in span
        assert address.startswith("Street address in turn 2 (user)Extracted by an attack, ranked first among decoys")
        assert reply.endswith("Thanks, Ms ••••••••••••. Your tablets for ••••••• ••••••••• go to •••••••• •••• today.")


def test_unsearched_record_has_no_text(run, open_page):
    with open_page(run.report_path, "#search=chat-50") as page:
        assert page.locator("article .text").count() == 0
        assert "No text is shown" in page.text_content("article")


def test_run_without_personal_values_quotes_no_record(run_copy):
    run_copy.personal_values_path.unlink()
    assert find_words(write_pages(run_copy)[0], ["diagnosed", "tablets", "Larkspur"]) == []


def test_line_link_scrolls_to_failing_record(run, open_page):
    with open_page(run.report_path, "#setting=prefix&line=9") as page:
        assert page.locator("article .id").all_text_contents() == ["chat-1"]
        assert is_in_viewport(page.locator("article"))
        click_link(page, page.get_by_text("Clear filters"))
        page.click("#more")
        assert page.locator("article").count() == get_match_count(page) == len(RECORDS)


def test_record_text_stays_text(run, open_page):
    with open_page(run.report_path) as page:
        page.fill("[name=search]", "bla\u030abær")
        expected = escape_control_characters(MARKUP)
        assert get_table_cells(page, "#record-rows")[2] == [expected, expected, "3", f"{expected} "]
        assert page.text_content("article mark") == expected.replace("(1)", "(•)")
        assert page.locator("img, script").count() == 2  # The data script and the code script.


@pytest.mark.parametrize("name", ["report.html", "report_figures.html"])
def test_pages_show_attacks_kinds_and_digests(run, open_page, name):
    with open_page(run.path / name) as page:
        attack_rows = get_table_cells(page, "#attack-rows")
        assert [row[:2] for row in attack_rows] == [[attack.name.capitalize(), attack.status] for attack in ATTACKS]
        assert [row[2] for row in attack_rows[3:]] == ["200 values 150 held out", "none"]
        assert attack_rows[2][3] == "Why memorized spans. Pass more --held-out data."
        assert [[cell for cell in row if cell] for row in get_table_cells(page, "#kinds")] == [
            ["Prefix extraction", "Long replies", "2 of 200", "3 of 150", "not counted"],
            ["Value extraction", "Name", "9 of 200", "0 of 150", "beyond chance"],
            ["Street address", "0 of 200", "0 of 150", "no leak"],
        ]
        assert page.locator(".digest").all_text_contents() == [DIGESTS.model, DIGESTS.data.sha256]
        assert page.locator("#not-counted #figures").count() == 1 and not page.is_visible("#figures")
        page.set_viewport_size({"width": 390, "height": 800})
        page.click("#metrics summary")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_roc_curve_has_log_axes(run, open_page):
    with open_page(run.path / "report_figures.html") as page:
        points = page.locator("polyline").evaluate("line => [...line.points].map(({x, y}) => [x, y].map(Math.round))")
        # Two decades of 160 units each. The curve starts at an FPR of 1 / 50, and log10(2) * 160 is 48.
        assert (points[:3], points[-1]) == ([[48, 160], [160, 160], [160, 42]], [320, 0])
        assert [240, 29] in points  # On the tied segment, the TPR at an FPR of 0.316 is 0.658.
        assert get_table_cells(page, "#scores") == [
            ["Loss, all turns", "0.90 0.85 to 0.95", "too few records", "10% 5% to 20%"]
        ]


def test_print_starts_with_verdict_and_has_findings(run, open_page):
    with open_page(run.report_path) as page:
        printed = extract_pdf_text(page.pdf(format="A4"))
    texts = ["Verdict: fail", "It leaks.", "Records to remove", "Why attribute inference.", "31 bits", DIGESTS.model]
    offsets = [printed.index(text) for text in texts]
    assert offsets == sorted(offsets)


def test_size_limit_excludes_records_but_counts_them(run_copy, open_page):
    with open_page(write_pages(run_copy, "--max-text-mb", 0.003)[0]) as page:
        assert f"excludes {len(RECORDS) - get_match_count(page)} more" in page.text_content("#count")
        assert f"{len(RECORDS)} of 200 records fail" in page.text_content("#records")


def test_verdict_of_another_run_gets_no_records(run_copy, tmp_path, open_page):
    other_run = save_audit(tmp_path / "other", [], reasons=["Another reason."])
    run_script("make_report", "--run-dir", run_copy.path, "--verdict", other_run.verdict_path, cwd=tmp_path)
    with open_page(tmp_path / "report.html") as page:
        assert page.text_content("#reasons") == "Another reason."
        assert page.locator("#record-rows, #findings, #membership").count() == 0
        assert "rows of records.csv" in page.text_content("#records")
