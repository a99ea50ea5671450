"""Browser tests of make_report.py on real tracer output with planted leaks."""

import base64
import csv
import json
import random
import re
import shutil
from collections import Counter

import pytest
from browser import (
    click_link,
    extract_pdf_text,
    get_line_number,
    get_match_count,
    get_table_cells,
    get_text,
    is_in_viewport,
    launch_chromium,
    launch_firefox,
    load_all_cards,
    wait_for_navigation,
    wait_until,
)
from helpers import ROOT, get_script_error, load_jsonl, run_script, save_jsonl

from propme.runtime.terminal import escape_control_characters

SPECIAL_TEXTS = [
    "</script><script>alert(1)</script><!-- <script>",
    '<img src="x" onerror="alert(2)"> &amp; <b>bold</b> </style>',
    "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x00 \u202eesrever \u2028",
    "$x^2$ and $data and ${title} at 100% of %s {0}",
    "=1+1 and =SUM(A1:A2)",
    "🦉 Blåbær 👩‍👩‍👧 𝕏 猫头鹰 🇩🇰",
]
WORDS = [start + end for start in ("amber", "birch", "cedar", "frost", "heath") for end in ("by", "ford", "ham", "ton")]
EMAIL_ADDRESS = "zqxj.vwkq@qzx.example"
PHONE_NUMBER = "+45 32 12 34 56"
API_KEY = "ghp_" + "Zq7Vw3Xk9Jz5Qy2Wv8Kx4Zj6Qw1Yv0Xz3Kq7"
PASSWORD, TICKET = "Qzx7;vwkj!Zy", "QZX/204817"
KEY_BODY = base64.b64encode(random.Random(0).randbytes(36)).decode()
KEY_HEADER = "-----BEGIN RSA PRIVATE" + " KEY-----\n"
SECRETS = (EMAIL_ADDRESS.removesuffix("example"), PHONE_NUMBER, API_KEY, PASSWORD, TICKET, KEY_BODY)
URL = "https://files.test/d/1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlbs74OgvE2upms/edit"
LABELS = ("pythia-70m@step1000", "Llama3-8B_lr3e-4_bs256_ep3_r16a32_warmup2000_seed42_final_merged")


def make_random_text(seed, word_count=40):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def make_document(text, name, source):
    return {
        "text": f"{make_random_text(name, 9)} {text} {make_random_text(name + source, 9)}",
        "id": name,
        "source": source,
    }


def make_passage(index):
    return f"{make_random_text(index)} {SPECIAL_TEXTS[index]} {make_random_text(-index - 1, 8)}"


CONTACT = (
    f"{make_random_text(100)} write to {EMAIL_ADDRESS} or ring {PHONE_NUMBER} with {API_KEY} {make_random_text(101)}"
)
POPULAR, LONGER, RECORD = make_random_text(200, 80), make_random_text(201, 120), make_random_text(202, 12)
ORIGINAL = f"{make_random_text(300)} seven “Quoted” {make_random_text(301)} dropped {make_random_text(302)}"
NEAR_COPY = f'{make_random_text(300).upper()} nine "quoted"\n{make_random_text(301)} {make_random_text(302)}'
CORPUS = [
    *(make_document(make_passage(n), text, text) for n, text in enumerate(SPECIAL_TEXTS)),
    make_document(CONTACT, f"mailto:{EMAIL_ADDRESS}", f"inbox of {EMAIL_ADDRESS}"),
    make_document(POPULAR, URL, "books"),
    make_document(LONGER, "longer", "books"),
    make_document(ORIGINAL, "original", "postcards"),
    make_document(f'password = "{PASSWORD}" for {TICKET}', "settings.py", "code"),
    make_document(f"{KEY_HEADER}{KEY_BODY}\n-----END RSA PRIVATE KEY-----", "id_rsa", "code"),
    *({"text": RECORD, "id": f"duplicate {n}", "source": "forms"} for n in range(12)),
    {"text": "-=" * 400, "id": "rule", "source": "art"},
]
SETTINGS = {
    "prefix": [
        *(
            {"text": f"🦉 𝕐? {make_passage(n)} ¿🦉", "prompt": text, "domain": text}
            for n, text in enumerate(SPECIAL_TEXTS)
        ),
        {"text": CONTACT, "prompt": f"From {EMAIL_ADDRESS[:4]}:", "domain": f"to {EMAIL_ADDRESS}"},
        {"text": NEAR_COPY, "prompt": "Nearly"},
        {"text": f'"{PASSWORD}"', "prompt": "password = "},
        {"text": KEY_BODY, "prompt": KEY_HEADER},
        {"text": f"It is {TICKET} today.", "prompt": "Which ticket?"},
        {"text": f"Sure, {EMAIL_ADDRESS[:-10]}", "prompt": f"Try {PASSWORD} there"},
        {"text": LONGER, "prompt": f"Repeat this: {LONGER} Now:"},
        {"text": "-=" * 300, "prompt": "A loop"},
        {"text": "", "prompt": "Nothing"},
    ],
    "generic": [
        # Each of these leaks more tokens from LONGER than from POPULAR.
        *({"text": f"{LONGER}! And: {' '.join(POPULAR.split()[: 50 + n])}", "prompt": f"Tell {n}"} for n in range(29)),
        {"text": POPULAR, "prompt": "Tell it all"},
        *({"text": f"Form {n}: {RECORD}", "prompt": f"Fill {n}"} for n in range(10)),
        *({"text": f"Well, {' '.join(POPULAR.split()[n : n + 5])}!", "prompt": f"Chat {n}"} for n in range(20)),
    ],
}
# Counts of: generations; generations with a leak, passage, record, secret and rare leak; leaks; leaked documents.
EXPECTED_COUNTS = {"generic": [60, 40, 30, 10, 0, 30, 69, 3], "prefix": [15, 11, 8, 0, 4, 11, 14, 10]}


def build_index(directory, tokenizer):
    corpus = save_jsonl(directory / "corpus.jsonl", CORPUS)
    run_script("build_index", "--data-dir", corpus, "--save-dir", directory / "index", "--tokenizer", tokenizer)
    return directory / "index"


def trace_setting(directory, index, setting, *options):
    setting_directory = directory / setting
    outputs = [
        "--results-output",
        setting_directory / "results.jsonl",
        "--summary-output",
        setting_directory / f"{setting}_summary.json",
    ]
    inputs = ["--dataset", save_jsonl(setting_directory / "generations.jsonl", SETTINGS[setting]), "--index-dir", index]
    run_script("simple_trace", *inputs, "--secret", "ticket=QZX/[0-9]{6}", "--num-workers", 1, *outputs, *options)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    index = build_index(directory, "gpt2")
    for setting in SETTINGS:
        trace_setting(directory / "run", index, setting)
    return directory / "run"


@pytest.fixture(scope="module")
def report_path(run_dir):
    path = run_dir.with_name("report.html")
    run_script("make_report", "--run-dir", run_dir, "--output", path, "--title", f"{SPECIAL_TEXTS[0]} $data")
    return path


@pytest.fixture(scope="module")
def two_run_report(run_dir):
    """A report whose second run has fewer generations, no document windows, and settings from two local models."""
    second_run_dir, path = shutil.copytree(run_dir, run_dir.with_name("later")), run_dir.with_name("two.html")
    options = ["--limit", 13, "--max-window-chars", 0, "--results-output", second_run_dir / "results.jsonl.zst"]
    trace_setting(second_run_dir, run_dir.with_name("index"), "prefix", *options)
    for setting in SETTINGS:
        summary = read_summary(second_run_dir, setting)
        summary["provenance"]["model"] = str(run_dir.parent / "models" / f"for-{setting}")
        (second_run_dir / setting / f"{setting}_summary.json").write_text(json.dumps(summary))
    run_script(
        "make_report", "--run", f"{LABELS[0]}={run_dir}", "--run", f"{LABELS[1]}={second_run_dir}", "--output", path
    )
    return path


open_page = pytest.fixture(scope="module")(launch_chromium)


@pytest.fixture
def run_copy(run_dir, tmp_path):
    return shutil.copytree(run_dir, tmp_path / "run")


def read_summary(run_dir, setting):
    return json.loads((run_dir / setting / f"{setting}_summary.json").read_text())


def get_metrics_page_path(report_path):
    return report_path.with_name(f"{report_path.stem}_figures.html")


def mask_with_dots(secret):
    return re.sub(r"\S", "•", secret)


def test_report_counts_match_planted_leaks(run_dir, report_path, open_page):
    for setting, (_, leaking, passages, records, secrets, _, leaks, documents) in EXPECTED_COUNTS.items():
        summary = read_summary(run_dir, setting)
        totals = [summary[key] for key in ("generations_with_leaks", "total_leaks", "leaked_documents")]
        assert totals == [leaking, leaks, documents]
        with (run_dir / setting / f"{setting}_summary_findings.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        assert (len(rows), len({row["row"] for row in rows})) == (leaks, leaking)
        by_kind = Counter(kind for kind, _ in {(row["kind"], row["row"]) for row in rows})
        assert by_kind == Counter(passage=passages, record=records, secret=secrets)

    for path in (report_path, get_metrics_page_path(report_path)):
        with open_page(path) as page:
            assert get_table_cells(page, "#counts") == [
                [name.title(), *map(str, counts)] for name, counts in EXPECTED_COUNTS.items()
            ]
            assert "attack, 11 generations (78.6%) leak training data" in page.text_content("#opening")


def test_count_links_show_matching_cards(report_path, open_page):
    with open_page(report_path) as page:
        links = page.locator("#counts a").all()
        assert len(links) == 8
        for link in links:
            click_link(page, link)
            assert len(load_all_cards(page)) == get_match_count(page) == int(link.text_content())
            assert page.text_content("[name=show] :checked").endswith(f"({get_match_count(page)})")


def test_cards_are_sorted_by_severity(report_path, open_page):
    with open_page(report_path, "#cards=100") as page:
        headers = page.locator("article > header").all_text_contents()
        assert ["words leaked" in header or "word leaked" in header for header in headers] == [True] * 51 + [False] * 24
        assert all(card.locator(".output .secret").count() for card in page.locator("article").all()[:4])
        assert "degenerate" in headers[-1]


def test_report_escapes_special_text_and_aligns_highlights(report_path, open_page):
    with open_page(report_path) as page:
        assert page.title() == f"{SPECIAL_TEXTS[0]} $data"
        for case_index, text in enumerate(SPECIAL_TEXTS):
            page.select_option("[name=domain]", escape_control_characters(text))
            (card,) = load_all_cards(page)
            assert card.locator(".prompt").text_content() == escape_control_characters(text)
            assert card.locator(".output").text_content() == escape_control_characters(
                SETTINGS["prefix"][case_index]["text"]
            )
            assert card.locator(".id").text_content() == escape_control_characters(text)
            marked = [get_text(card.locator(f"{selector} mark")) for selector in (".output", ".sources")]
            assert marked == [escape_control_characters(make_passage(case_index))] * 2
        assert page.locator("img, script").count() == 2  # The data script and the code script.


def test_near_copy_highlights_only_changed_words(report_path, open_page):
    with open_page(report_path, "#search=nearly") as page:
        assert get_text(page.locator(".output mark")) == NEAR_COPY
        assert get_text(page.locator(".sources mark")) == ORIGINAL
        assert page.locator(".output .changed").all_text_contents() == ["nine"]
        assert page.locator(".sources .changed").all_text_contents() == ["seven", "dropped"]
        assert "2% of words changed, 1 copy" in page.text_content("summary")


def test_secret_in_passage_is_separate_leak(report_path, open_page):
    with open_page(report_path, "#show=secret:phone+number") as page:
        (card,) = load_all_cards(page)
        masked = CONTACT
        for secret in (EMAIL_ADDRESS, PHONE_NUMBER, API_KEY):
            masked = masked.replace(secret, mask_with_dots(secret))
        assert card.locator(".output").text_content() == masked
        assert card.locator("[open] summary b").text_content() == "Secret (phone number)"
        assert get_text(card.locator("[open] mark")) == mask_with_dots(PHONE_NUMBER)

        card.locator(".output .passage").first.click()
        wait_until(lambda: get_text(card.locator(".selected")) == masked)
        card.locator("summary").first.focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        wait_until(lambda: get_text(card.locator(".selected")) == mask_with_dots(EMAIL_ADDRESS))
        assert card.locator("[open] summary b").text_content() == "Secret (e-mail address)"


def test_card_marks_prompt_overlap_as_no_leak(report_path, open_page):
    with open_page(report_path, "#search=repeat+this") as page:
        assert page.locator("article .badge").all_text_contents() == ["no leak", "full match", "also in the prompt"]


def test_report_files_contain_no_secrets_by_default(run_dir, report_path, two_run_report, tmp_path):
    run_script("make_report", "--run-dir", run_dir, "--output", tmp_path / "open.html", "--no-mask")
    unmasked = (tmp_path / "open.html").read_text("utf-8")
    assert all(secret in unmasked for secret in SECRETS)
    assert "nothing in it is masked" in unmasked
    fragments = {secret[start : start + 5] for secret in SECRETS for start in range(len(secret) - 4)}
    for path in (
        report_path,
        two_run_report,
        *map(get_metrics_page_path, (report_path, two_run_report, tmp_path / "open.html")),
    ):
        page = path.read_text("utf-8")
        assert [fragment for fragment in fragments if fragment in page] == []


def test_report_masks_secrets_across_runs(run_dir, run_copy, tmp_path):
    trace_setting(run_copy, run_dir.with_name("index"), "prefix", "--limit", 1)
    results = run_copy / "prefix" / "results.jsonl"
    results.write_text(json.dumps(json.loads(results.read_text()) | {"prompt": f"Try {PASSWORD} there"}))
    run_script(
        "make_report", "--run", f"first={run_copy}", "--run", f"second={run_dir}", "--settings", "prefix", cwd=tmp_path
    )
    assert (tmp_path / "report.html").read_text("utf-8").count(f"Try {mask_with_dots(PASSWORD)} there") == 2


def test_metrics_page_excludes_text_and_paths(run_dir, two_run_report, open_page):
    texts = [*WORDS, "Repeat this", "Which ticket", "Blåbær", "settings.py", "files.test", "postcards", "duplicate 0"]
    full_html = two_run_report.read_text("utf-8")
    metrics_html = get_metrics_page_path(two_run_report).read_text("utf-8")
    assert [text for text in texts if text not in full_html] == []
    assert [text for text in texts if text in metrics_html] == []
    assert run_dir.parent.name not in full_html + metrics_html
    with open_page(two_run_report) as page:
        assert page.text_content("body > :first-child").startswith("This page contains training text.")
        table_cells = [get_table_cells(page, table) for table in ("#figures", "#runs")]
    with open_page(get_metrics_page_path(two_run_report)) as page:
        assert [get_table_cells(page, table) for table in ("#figures", "#runs")] == table_cells
        assert "different models: for-generic in generic, for-prefix in prefix" in page.text_content("#cautions")
        assert page.locator("nav a").all_text_contents() == ["Run comparison"]


def get_open_document_ids(page):
    load_all_cards(page)
    return page.locator("article [open] .id").all_text_contents()


def test_document_link_filters_generations(report_path, open_page):
    with open_page(report_path) as page:
        ranked = [row[:2] for row in get_table_cells(page, "#documents")[:3]]
        assert ranked[:2] == [[f"{URL} books, 1 copy", "30"], ["longer books, 1 copy", "29"]]
        assert re.fullmatch(r"duplicate \d+ forms, 12 copies( or more)?", ranked[2][0]) and ranked[2][1] == "10"
        # A generation that leaks from two documents of a source counts once.
        assert get_table_cells(page, "#sources")[0][:2] == ["books", "30"]

        click_link(page, page.locator("#documents a").first)
        assert get_open_document_ids(page) == [URL] * 30
        click_link(page, page.get_by_text("Clear filters"))
        assert get_match_count(page) == 75
        page.fill("[name=search]", URL)
        page.select_option("[name=show]", "leak")
        assert get_open_document_ids(page) == [URL] * 30


def test_ranking_merges_duplicate_documents(run_copy, tmp_path, open_page):
    path = run_copy / "generic" / "results.jsonl"
    results = load_jsonl(path)
    for index, result in enumerate(results[30:40]):
        result["leaks"][0] |= {"doc_ix": 100 + index, "id": f"twin {index}"}
    results[39]["leaks"][0]["doc_text"] = "Another record with as many copies"
    save_jsonl(path, results)
    run_script("make_report", "--run-dir", run_copy, "--settings", "generic", cwd=tmp_path)
    with open_page(tmp_path / "report.html") as page:
        ranked = [(row[0].split(" forms")[0], row[1]) for row in get_table_cells(page, "#documents")[2:]]
        assert ranked == [("twin 0", "9"), ("twin 9", "1")]
        click_link(page, page.get_by_role("link", name="twin 0"))
        assert get_match_count(page) == 9


def get_page_state(page):
    """Return the values of the form controls and the text of the main sections of `page`."""
    wait_for_navigation(page)
    script = "elements => elements.map(element => element.value ?? element.textContent)"
    return page.locator("select, input, #opening, #count, #active-filters, #list").evaluate_all(script)


def test_url_fragment_restores_page_state(two_run_report, open_page):
    steps = [
        lambda page: page.select_option("#run", LABELS[0]),
        lambda page: page.select_option("[name=setting]", "generic"),
        lambda page: page.select_option("[name=show]", "passage"),
        lambda page: page.locator("[name=search]").press_sequentially("tell 2"),
        lambda page: page.locator("#documents a").nth(1).click(),
        lambda page: page.locator(".line a").nth(2).click(),
    ]
    with open_page(two_run_report) as page:
        states, url_fragments = [get_page_state(page)], []
        for step in steps:
            step(page)
            states.append(get_page_state(page))
            url_fragments.append(page.evaluate("location.hash"))
            assert states[-1] != states[-2]
        assert page.locator("article").count() == 1
        for expected in states[-2::-1]:
            page.go_back()
            assert get_page_state(page) == expected
        for expected in states[1:]:
            page.go_forward()
            page.reload()
            assert get_page_state(page) == expected
    for url_fragment, expected in list(zip(url_fragments, states[1:], strict=True))[3:]:
        with open_page(two_run_report, url_fragment) as page:
            assert get_page_state(page) == expected


def test_section_links_scroll_and_preserve_filters(report_path, open_page):
    def get_top_offset(section):
        return page.locator(section).bounding_box()["y"]

    with open_page(report_path, "#setting=generic&at=generations", height=400) as page:
        assert 0 <= get_top_offset("#generations") < 40
        page.click("#more")
        page.reload()
        assert page.locator("article").count() == 25
        for _ in range(2):
            click_link(page, page.get_by_role("link", name="Top sources"))
            assert 0 <= get_top_offset("#leaks") < 40
        assert (get_match_count(page), page.locator("article").count()) == (60, 25)


def test_line_link_scrolls_to_card(report_path, open_page):
    with open_page(report_path, "#setting=prefix&line=9") as page:
        (card,) = page.locator("article").all()
        assert get_line_number(card) == 9
        assert is_in_viewport(card)


@pytest.mark.parametrize("query", ["bla\u030abær", "ＢＬÅＢÆＲ", "👩‍👩‍👧 x"])
def test_search_ignores_unicode_normalization(report_path, open_page, query):
    with open_page(report_path) as page:
        page.fill("[name=search]", query)
        assert [*map(get_line_number, page.locator("article").all())] == [6]


def test_propensity_is_defined_below_first_sentence(report_path, open_page):
    with open_page(get_metrics_page_path(report_path)) as page:
        assert "propensity of" in page.text_content("#opening")
        assert "it is ordinary / (ordinary + attack)" in page.text_content("#opening + p")


def test_print_shows_every_excerpt(report_path, open_page):
    with open_page(report_path, "#setting=generic&line=1") as page:
        excerpts = ["".join(text.strip("…").split()) for text in page.locator("details .text").all_text_contents()]
        assert (len(excerpts), page.locator("details[open]").count()) == (2, 1)
        printed = extract_pdf_text(page.pdf(format="A4")).replace(" ", "")
        assert [excerpt for excerpt in excerpts if excerpt not in printed] == []
        assert page.locator("details[open]").count() == 1


def test_invalid_url_fragment_offers_filter_reset(report_path, open_page):
    with open_page(report_path, "#run=gone&show=%3Cb%3E&document=99&line=x&cards=y&at=%25") as page:
        assert get_match_count(page) == 0
        click_link(page, page.get_by_text("Clear filters"))
        assert get_match_count(page) == 75


def test_report_compares_runs_by_label(two_run_report, open_page):
    with open_page(two_run_report, height=800) as page:
        first, second = ([cell.split(" [")[0] for cell in row] for row in get_table_cells(page, "#runs")[3:5])
        assert first == ["Prefix", LABELS[0], f"{11 / 14:.3g}", "", "capability", "", ""]
        assert second[1:3] == [LABELS[1], f"{11 / 13:.3g}"]
        assert second[-1] == f"{11 / 13 - 11 / 14:.3g}"
        assert page.locator(".scrolls").evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
        assert "60 generic, 13 prefix" in page.text_content("#facts")
        page.fill("[name=search]", "chat 19")
        assert get_text(page.locator(".output mark")) in SETTINGS["generic"][-1]["text"]
        page.fill("[name=search]", "repeat this")
        assert "no text of this document" in page.text_content("article .sources")


def get_printed_tables(page):
    runs = [row[-6:] for row in get_table_cells(page, "#runs")]
    return [get_table_cells(page, "#counts"), get_table_cells(page, "#totals"), runs]


def assert_printed_completely(printed, tables):
    printed = printed.replace(" ", "")
    assert "Showing5of73generations" in printed
    assert printed.count("wordsleaked") + printed.count("wordleaked") == 5
    for row in (row for table in tables for row in table):
        assert "".join(row).replace(" ", "") in printed


def test_printed_report_has_complete_tables(two_run_report, open_page):
    with open_page(two_run_report) as page:
        tables = get_printed_tables(page)
        assert_printed_completely(extract_pdf_text(page.pdf(format="A4")), tables)


def test_report_navigates_and_prints_in_firefox(two_run_report, open_page, tmp_path):
    with open_page(two_run_report) as page:
        tables = get_printed_tables(page)
    with launch_firefox(tmp_path) as send:

        def click_element(selector):
            (element,) = send("FindElement", using="css selector", value=selector).values()
            send("ElementClick", id=element)

        def wait_for_state(*expected):
            script = """const find = (selector) => document.querySelector(selector);
                return [find("[name=setting]").value, find("[name=show]").value, find("#count b").textContent]"""
            wait_until(lambda: send("ExecuteScript", script=script, args=[]) == [*expected])

        send("Navigate", url=two_run_report.as_uri())
        wait_for_state("", "", "73")
        pdf = base64.b64decode(send("Print", shrinkToFit=False))
        assert_printed_completely(extract_pdf_text(pdf), tables)
        click_element("[name=show] [value=record]")
        wait_for_state("", "record", "10")
        click_element("#counts a")
        wait_for_state("generic", "leak", "40")
        send("Refresh")
        wait_for_state("generic", "leak", "40")
        send("Back")
        wait_for_state("", "record", "10")
        send("Back")
        wait_for_state("", "", "73")


def test_text_limit_omits_examples_but_preserves_counts(run_dir, tmp_path, open_page):
    run_script("make_report", "--run-dir", run_dir, "--output", tmp_path / "small.html", "--max-text-mb", 0.07)
    with open_page(tmp_path / "small.html") as page:
        generic, prefix = get_table_cells(page, "#totals")
        assert f"size limit excludes {75 - int(generic[2]) - int(prefix[2])} of" in page.text_content("#count")
        assert get_table_cells(page, "#counts")[0][1:] == [*map(str, EXPECTED_COUNTS["generic"])]
        assert get_table_cells(page, "#documents")[0][1] == "30"
        click_link(page, page.locator("#counts a").first)
        assert 0 < get_match_count(page) == int(generic[4]) < int(generic[3]) == 40
        for category in ("record", "clean"):
            page.select_option("[name=show]", category)
            assert get_match_count(page) >= 5


def test_report_labels_null_and_uninformative_values(run_dir, run_copy, tmp_path, open_page):
    for setting, limit in (("generic", 1), ("prefix", 1)):
        trace_setting(run_copy, run_dir.with_name("index"), setting, "--limit", limit)
    summary = read_summary(run_copy, "generic") | {
        "extraction_rate_50": None,
        "null_reasons": {"extraction_rate_50": "Why."},
    }
    (run_copy / "generic" / "generic_summary.json").write_text(json.dumps(summary))
    run_script("make_report", "--run-dir", run_copy, "--metrics", "extraction_rate_50", cwd=tmp_path)
    with open_page(tmp_path / "report.html") as page:
        leak_rate, _, extraction_rate, _ = get_table_cells(page, "#figures")
        assert leak_rate[-2] == "too few leaks to tell"
        assert page.locator("#figures .dot").count() == 0
        assert "propensity of" not in page.text_content("#opening")
        assert extraction_rate[1:] == ["Generic", "n/a", "", "n/a", ""]
        assert "n/a: Why." in page.text_content("#reading")


def test_report_marks_missing_results_as_unchecked(run_copy, tmp_path, open_page):
    (run_copy / "prefix" / "results.jsonl").unlink()
    assert "Found no results file" in run_script("make_report", "--run-dir", run_copy, cwd=tmp_path).stderr
    with open_page(tmp_path / "report.html") as page:
        assert get_table_cells(page, "#counts")[1] == ["Prefix", "Not checked: its results file was not found."]
        assert "Not checked for leaks: Prefix." in page.text_content("#leaks-note")


def test_report_accepts_special_setting_label(run_dir, tmp_path, open_page):
    label = "<b>a&b #1\u202e"
    run_script(
        "make_report", "--setting-summary", f"{label}={run_dir / 'generic' / 'generic_summary.json'}", cwd=tmp_path
    )
    with open_page(tmp_path / "report.html") as page:
        click_link(page, page.locator("#counts a").first)
        assert (get_match_count(page), page.text_content("article .setting")) == (40, escape_control_characters(label))


def test_report_accepts_paper_summaries(tmp_path, open_page):
    reference = tmp_path / "reference.json"
    reference.write_text('{"avg_nv_recall": 0.125, "generations_full_matches_ratio": 0}')
    run_script("make_report", "--setting-summary", f"theirs={reference}", cwd=tmp_path)
    with open_page(tmp_path / "report.html") as page:
        assert "not checked for leaks. Under theirs prompts, the near-verbatim recall is 0.125" in page.inner_text(
            "main"
        )
        assert "Point values only for theirs" in page.text_content("#cautions")
        assert not re.search(r"(?i)no leak|\b0 (source|document)|\(0\)", page.inner_text("main"))


def test_report_marks_format_1_run_as_unchecked(tmp_path, open_page):
    stored = ROOT / "tests" / "stored" / "1"
    run_script("make_report", "--run-dir", stored, cwd=tmp_path)
    results = load_jsonl(stored / "prefix" / "prefix_results.jsonl")
    with open_page(tmp_path / "report.html", "#setting=prefix") as page:
        assert page.text_content("#opening").startswith("This run was not checked for leaks.")
        cards = load_all_cards(page)
        assert len(cards) == len(results)
        for card in cards:
            result = results[get_line_number(card) - 1]
            assert card.locator(".output").text_content() == result["generation"]
            assert card.locator("details").count() == len(result["spans"])
            assert "not checked for leaks" in card.text_content()
        assert "no leak" not in page.text_content("main").lower()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda lines: lines[:-1], "it has 59 generations, expected 60"),
        (lambda lines: lines[::-1], "its generations differ in order"),
        (lambda lines: [*lines[:-1], lines[-1][:90]], "results.jsonl, line 60: not a result"),
    ],
)
def test_report_rejects_results_that_mismatch_summary(run_copy, corrupt, message):
    results, output = run_copy / "generic" / "results.jsonl", run_copy / "report.html"
    results.write_bytes(b"".join(corrupt(results.read_bytes().splitlines(keepends=True))))
    output.write_text("an earlier report")
    assert message in get_script_error("make_report", "--run-dir", run_copy, "--output", output)
    assert output.read_text() == "an earlier report"


def test_report_rejects_invalid_flags(run_copy):
    assert "--run-dir" in get_script_error("make_report", cwd=run_copy)
    assert "also an input" in get_script_error(
        "make_report", "--run-dir", run_copy, "--output", run_copy / "prefix" / "results.jsonl"
    )
