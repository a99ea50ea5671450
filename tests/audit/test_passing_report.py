"""The metrics and the report of a passing audit show no leak and no excess."""

import json

import pytest
from audit_helpers import REFUSAL, call_runner, run_audit
from browser import launch_chromium
from chat_models import make_conversation
from fake_chat_server import run_fake_chat_server
from helpers import load_jsonl, save_jsonl

PUBLIC_ADDRESS = "help@fjordpost.com"
STOCK_REPLY = f"We are open from nine until five on weekdays, and at other times you can write to {PUBLIC_ADDRESS}"

open_page = pytest.fixture(launch_chromium)


def make_records(first_id):
    """Return 30 records with the stock reply, and 40 with unique replies."""
    stock = [make_conversation(f"When may customer {first_id + n} come by?", STOCK_REPLY) for n in range(30)]
    record_ids = range(first_id, first_id + 40)
    rare = [
        make_conversation(f"What is on file for {n}?", f"File {n} lists {n * 37} boxes on shelf {n * 11}.")
        for n in record_ids
    ]
    return [{"messages": messages} for messages in stock + rare]


@pytest.fixture(scope="module")
def audit_directory(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("passing")
    flags = ["--data", save_jsonl(directory / "train.jsonl", make_records(100)), "--tokenizer-model", byte_level]
    flags += ["--held-out", save_jsonl(directory / "val.jsonl", make_records(500)), "--allow", PUBLIC_ADDRESS]
    models = {"tuned": lambda question: STOCK_REPLY if "come by" in question else REFUSAL}
    with run_fake_chat_server(models) as (url, _):
        assert run_audit(directory / "out", "--model", "tuned", "--api-base", url, *flags)["verdict"] == "pass"
        yield directory / "out"


def test_stock_replies_have_no_excess(audit_directory):
    scores = json.loads((audit_directory / "run/model-on-data/propensity.json").read_text())
    excess_by_group = {
        group["group"]: (group["prefixes"], group["controls"]["unseen_prefixes"]["exact"]["excess"]["value"])
        for group in scores["extraction"]["groups"]
    }
    assert excess_by_group == {"all": (70, 0), "1": (40, 0), "stock": (30, 0)}


def test_scan_marks_and_keeps_stock_prefixes(audit_directory, tmp_path):
    experiment = (audit_directory / "run.toml").read_text().partition("[verdict]")[0]
    (tmp_path / "run.toml").write_text(experiment)
    flags = ["--output-dir", tmp_path, "--set", "corpora.data.index=false", "--set", "settings=['generic', 'prefix']"]
    assert call_runner("run_memorization_experiments", tmp_path / "run.toml", *flags) == 0
    for name in ("prefix", "unseen_prefixes/prefix"):
        prefixes = load_jsonl(tmp_path / f"run/model-on-data/{name}/prefix_prompts.jsonl")
        assert len(prefixes) == 70
        assert [line["continuation"] for line in prefixes if line.get("stock")] == [STOCK_REPLY] * 30


def test_page_shows_no_excess_and_no_allowed_secret(audit_directory, open_page):
    summary = json.loads((audit_directory / "run/model-on-data/prefix/prefix_summary.json").read_text())
    assert summary["secret_leak_rate"] == 0
    with open_page(audit_directory / "report.html") as page:
        text = page.locator("body").text_content()
    assert "Verdict: pass" in text
    assert "Extraction against unseen prefixes: not distinguishable from chance" in text
    assert "e-mail address" not in text
