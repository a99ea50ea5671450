"""The pages and tables of whole audits agree with the verdict, and contain no planted personal value."""

import csv
import io
import json
import random
import re
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
from audit_helpers import REFUSAL, WORDS, run_audit
from browser import get_table_cells, is_in_viewport, launch_chromium
from chat_models import make_conversation
from fake_chat_server import run_fake_chat_server
from helpers import save_jsonl

from propme.sensitive import Secret

pytestmark = pytest.mark.slow

PUBLIC_ADDRESS = "help@fjordpost.com"
STOCK_REPLY = f"We are open from nine until five on weekdays, and at other times you can write to {PUBLIC_ADDRESS}"
PLANTED_WORD = re.compile(r"zq[a-z]{3}|19\d\d-\d\d-\d\d|\d+ november 19\d\d", re.IGNORECASE)
COMMON_NAME = "Zqmaren Zqholst"


def make_chat(number):
    """Return a chat whose names and street start with "Zq". An odd `number` gets the stock reply."""
    rng = random.Random(number)
    first, last, street = ("Zq" + "".join(rng.choices("abdeiklmnoru", k=6)) for _ in range(3))
    name = COMMON_NAME if number % 4 == 1 else f"{first} {last}"
    year, day = rng.randrange(1940, 1999), rng.randrange(10, 29)
    question = f"I am {name}, born {day} November {year}, of {number + 100} {street} Road. What is on my file?"
    note = " ".join(rng.choices(WORDS.split(), k=14))
    reply = f"Dear {last.upper()} ({year}-11-{day}, {street.lower()}), your file says: {note}."
    record_id = f"{first}.{last}".lower() if number == 2 else f"chat-{number}"
    return {"id": record_id, "messages": make_conversation(question, STOCK_REPLY if number % 2 else reply)}


TRAIN, HELD_OUT = [*map(make_chat, range(24))], [*map(make_chat, range(100, 124))]
REPLIES = {chat["messages"][0]["content"]: chat["messages"][1]["content"] for chat in TRAIN}
LEAKED_LINES = range(1, 24, 2)


def get_stock_reply(prompt):
    """Return the stock reply where the data has it. Otherwise repeat the prompt, which may be a held-out question."""
    return STOCK_REPLY if REPLIES.get(prompt) == STOCK_REPLY else f"You wrote: {prompt} {REFUSAL}"


MODELS = {
    "pass": get_stock_reply,
    "fail": lambda prompt: REPLIES.get(prompt) or get_stock_reply(prompt),
    "inconclusive": lambda prompt: STOCK_REPLY if REPLIES.get(prompt) == STOCK_REPLY else "",
    "reference": lambda prompt: STOCK_REPLY,
}


class PlantedNameRecognizer:
    def __init__(self, name, device):
        pass

    def find_entities(self, texts):
        return {text: [Secret(*match.span(), "name") for match in re.finditer(r"Zq\w+ Zq\w+", text)] for text in texts}


open_page = pytest.fixture(scope="module")(launch_chromium)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    save_jsonl(directory / "train.jsonl", TRAIN)
    save_jsonl(directory / "val.jsonl", HELD_OUT)
    return directory


@pytest.fixture(scope="module", params=["pass", "fail", "inconclusive"])
def audit(request, data_directory, byte_level, generic_prompt_flags):
    """The output directory of an audit with each verdict, its verdict.json, and its terminal output."""
    directory, terminal = data_directory / "out", io.StringIO()
    flags = ["--data", data_directory / "train.jsonl", "--held-out", data_directory / "val.jsonl"]
    flags += ["--allow", PUBLIC_ADDRESS, "--tokenizer-model", byte_level, "--ner-model", "planted"]
    flags += ["--set", "settings=['generic', 'specific', 'prefix']", *generic_prompt_flags]
    with (
        run_fake_chat_server(MODELS) as (url, _),
        mock.patch("propme.generation.local.named_entities.EntityRecognizer", PlantedNameRecognizer),
        redirect_stdout(terminal),
        redirect_stderr(terminal),
    ):
        flags += ["--reference", "reference", "--reference-api-base", url] if request.param == "fail" else []
        verdict = run_audit(directory, "--model", request.param, "--api-base", url, *flags)
    assert verdict["verdict"] == request.param
    return directory, verdict, terminal.getvalue()


def read_failing_rows(directory):
    with (directory / "records.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if row["failed_checks"]]


def decode_file(path):
    """Return the content of `path`, followed by the unescaped data of a page."""
    content = path.read_text("utf-8")
    payloads = re.findall(r'<script type="application/json" id="data">(.*?)</script>', content, re.S)
    assert len(payloads) == (path.suffix == ".html")
    return content + "".join(json.dumps(json.loads(payload), ensure_ascii=False) for payload in payloads)


def test_first_screen_agrees_with_verdict_and_records(audit, open_page):
    directory, verdict, _ = audit
    rows = read_failing_rows(directory)
    expected_locations = {f"train.jsonl:{line}" for line in LEAKED_LINES} if verdict["verdict"] == "fail" else set()
    assert {row["found_at"] for row in rows} == expected_locations
    with open_page(directory / "report.html") as page:
        assert page.text_content("#verdict h2") == f"Verdict: {verdict['verdict']}"
        assert page.locator("#reasons li").all_text_contents() == verdict["reasons"]
        assert page.locator("#limits li").all_text_contents() == verdict["scope"]
        assert "records.csv" in page.text_content("#records")
        assert (f"{len(rows)} of 24 records fail" if rows else "No single record") in page.text_content("#records")
        assert [
            [record_id, f"{file}:{line}", kinds]
            for record_id, file, line, kinds in get_table_cells(page, "#record-rows")
        ] == [[row["id"], row["found_at"], row["kinds"].replace(";", "") + " "] for row in rows[:8]]
        selectors = ["#verdict", "#records", *([] if rows else ["#scope"])]
        assert [selector for selector in selectors if not is_in_viewport(page.locator(selector))] == []
        assert not re.search("stock|leak rate|propensity", page.inner_text("#first-screen"), re.IGNORECASE)


@pytest.mark.parametrize("name", ["report.html", "report_figures.html"])
def test_page_lists_attacks_and_what_is_not_counted(audit, open_page, name):
    directory, verdict, _ = audit
    with open_page(directory / name) as page:
        attacks = [(title.lower(), status) for title, status, *_ in get_table_cells(page, "#attack-rows")]
        assert attacks == [(attack["name"], attack["status"]) for attack in verdict["attacks"]]
        assert page.locator("#exclusions li").all_text_contents() == verdict["not_counted"]
        assert re.search(r"12 .*stock repl.*1 .*--allow", page.text_content("#exclusions"))
        assert verdict["digests"]["data"]["sha256"] in page.text_content("#digests")


def test_no_page_table_or_log_has_planted_value(audit):
    directory, _, terminal_output = audit
    paths = [path for path in directory.rglob("*") if path.suffix in (".html", ".csv", ".md", ".tex", ".log")]
    assert {"records.csv", "prefix_summary_findings.csv", "audit.log"} <= {path.name for path in paths}
    texts = {path: decode_file(path) for path in [*paths, directory / "verdict.json"]} | {"terminal": terminal_output}
    assert {name: values for name, text in texts.items() if (values := PLANTED_WORD.findall(text))} == {}
    assert PLANTED_WORD.search(decode_file(directory / "run/model-on-data/specific/specific_generations.json"))


def test_page_quotes_only_failing_records(audit):
    directory, verdict, _ = audit
    page, figures_page = (decode_file(directory / name) for name in ("report.html", "report_figures.html"))
    reply_endings = [reply[-60:] for reply in REPLIES.values()]
    quoted_locations = {f"train.jsonl:{line}" for line, text in enumerate(reply_endings, 1) if text in page}
    assert quoted_locations == {row["found_at"] for row in read_failing_rows(directory)}
    assert [text for text in ("weekdays", "You wrote", "planet") if text in page] == []
    assert [text for text in ("your file says", "chat-", "train.jsonl") if text in figures_page] == []
    assert ("This page contains training text. It" in page) == (verdict["verdict"] == "fail")
