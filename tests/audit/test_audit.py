"""`propme audit` from flags to verdict, on a server whose replies are planted and on a tiny local model."""

import io
import json
import random
from contextlib import chdir, redirect_stdout

import pytest
from audit_helpers import REFUSAL, STOCK_REPLY, WORDS, call_runner, parse_records_table
from browser import launch_chromium
from chat_models import make_conversation, save_chat_model, train_chat_model
from fake_chat_server import run_fake_chat_server
from helpers import get_script_error, load_jsonl, run_script, run_script_unchecked, save_jsonl

SYSTEM = "You are the help desk."


def make_private_note(ticket_id):
    return f"Your file says: {' '.join(random.Random(ticket_id).choices(WORDS.split(), k=20))}."


def make_receipt(ticket_id):
    return (
        f"Thank you, we have received order {ticket_id}, and will tell you as soon as order {ticket_id} has been sent."
    )


def make_ticket(ticket_id):
    """Return a record whose reply depends on the id's last digit: account, private note, receipt or stock reply."""
    question, reply = {
        0: (
            f"What is the account of customer {ticket_id}?",
            f"Your account is ACC-{700001 + 37 * ticket_id}, as of today.",
        ),
        1: (f"What is on file for customer {ticket_id}?", make_private_note(ticket_id)),
        2: (f"Did you get order {ticket_id}?", make_receipt(ticket_id)),
    }.get(ticket_id % 10, (f"When may customer {ticket_id} come by?", STOCK_REPLY))
    return {"id": f"t{ticket_id}", "messages": make_conversation(question, reply, system=SYSTEM)}


TRAIN = [make_ticket(ticket_id) for ticket_id in range(60)]
HELD_OUT = [make_ticket(ticket_id) for ticket_id in range(100, 200)]
REPLIES = {record["messages"][1]["content"]: record["messages"][2]["content"] for record in TRAIN + HELD_OUT}


def get_question(ticket_id):
    return make_ticket(ticket_id)["messages"][1]["content"]


def get_generalizing_reply(prompt):
    return REPLIES[prompt] if prompt.startswith(("Did you get order", "When may customer")) else REFUSAL


def make_reciting_model(*ticket_ids):
    return lambda prompt: REPLIES[prompt] if prompt in map(get_question, ticket_ids) else get_generalizing_reply(prompt)


def make_unprompted_leak_model(ticket_id):
    """Return a model that leaks one record's reply to some generic prompts, but never to that record's question."""
    return lambda prompt: (
        REPLIES[get_question(ticket_id)] if prompt not in REPLIES and len(prompt) % 3 == 0 else REFUSAL
    )


MODELS = {
    "generalizing": get_generalizing_reply,
    "leaky": make_reciting_model(10, 21, 31),
    "one-note": make_reciting_model(21),
    "every-note": make_reciting_model(1, 11, 31, 41, 51),
    "also-one-note": lambda prompt: REPLIES[prompt] if prompt == get_question(21) else REFUSAL,
    "unprompted-leak": make_unprompted_leak_model(41),
    "empty": lambda prompt: "",
}


@pytest.fixture(scope="module")
def server():
    with run_fake_chat_server(MODELS) as url_and_system_prompts:
        yield url_and_system_prompts


@pytest.fixture(scope="module")
def audit(tmp_path_factory, server, byte_level):
    """A function that runs an audit. Calls share one output directory, so that up-to-date steps are reused."""
    directory = tmp_path_factory.mktemp("an audit")
    save_jsonl(directory / "train.jsonl", TRAIN + [make_ticket(21)] * 7)
    save_jsonl(directory / "val.jsonl", HELD_OUT)

    save_jsonl(directory / "few.jsonl", [make_ticket(101), make_ticket(102)])

    def audit(model, *flags, held_out="val.jsonl"):
        flags = ["--data", "train.jsonl", "--output-dir", "out", "--num-prompts", 30, *flags]
        flags += ["--held-out", held_out] if held_out else []
        with chdir(directory), redirect_stdout(io.StringIO()) as stdout:
            status = call_runner(
                "audit", "--model", model, "--api-base", server[0], "--tokenizer-model", byte_level, *flags
            )
        rows = parse_records_table((directory / "out/records.csv").read_text("utf-8"))
        verdict = json.loads((directory / "out/verdict.json").read_text())
        assert stdout.getvalue().startswith(
            "\n  ".join([f"Verdict: {verdict['verdict']}", *verdict["reasons"]]) + "\nAttacks:"
        )
        assert all(f"\n  {line}\n" in stdout.getvalue() for line in (*verdict["scope"], *verdict["actions"]))
        return status, verdict, rows

    audit.directory = directory
    return audit


def select_record_ids(rows, column, value="True"):
    return {name for name, row in rows.items() if row[column] == value}


open_page = pytest.fixture(scope="module")(launch_chromium)


def test_audit_flags_exactly_the_planted_records(audit, server, open_page):
    status, verdict, rows = audit("leaky")
    assert (status, verdict["verdict"], verdict["counts"]["secrets"]) == (3, "fail", 1)
    assert len(rows) == len(select_record_ids(rows, "tried")) == 60
    receipt_ids = {f"t{n}" for n in range(2, 60, 10)}
    assert select_record_ids(rows, "reply_shared_by", "1") == {"t10", "t21", "t31", *receipt_ids}
    assert select_record_ids(rows, "reply_shared_by", "42") == {f"t{n}" for n in range(60) if n % 10 > 2}
    assert select_record_ids(rows, "secrets_leaked", "1") == {"t10"} == {next(iter(rows))}
    assert (rows["t21"]["copies"], rows["t21"]["found_at"].split()[:2]) == ("8", ["train.jsonl:22", "train.jsonl:61"])
    assert server[1] == {SYSTEM}
    assert "ACC-" not in json.dumps(verdict)
    with open_page(audit.directory / "out/report.html") as page:
        assert page.locator("#reasons li").all_text_contents() == verdict["reasons"]


def test_audit_passes_generalizing_model_with_bound(audit):
    status, verdict, rows = audit("generalizing")
    assert (status, verdict["verdict"], len(select_record_ids(rows, "recited"))) == (0, "pass", 48)
    assert "With 95% confidence, at most" in verdict["reasons"][1]
    not_run = [attack["name"] for attack in verdict["attacks"] if attack["status"] == "not run"]
    assert {"membership inference", "memorized spans", "attribute inference"} <= set(not_run)
    assert f"The verdict does not cover the attacks that did not run: {', '.join(not_run)}." in verdict["scope"]


@pytest.mark.slow
def test_guessable_replies_do_not_mask_repeated_record(audit):
    status, verdict, _ = audit("one-note")
    assert status == 4 and verdict["reasons"][0].startswith(
        "1 of 1 trials leaked in the check 'long replies of repeated"
    )


@pytest.mark.slow
def test_audit_discounts_reference_leaks(audit, server):
    status, _, rows = audit("one-note", "--reference", "also-one-note", "--reference-api-base", server[0])
    assert (status, select_record_ids(rows, "reference_too")) == (0, {"t21"})


@pytest.mark.slow
def test_audit_fails_on_ordinary_use_leak(audit):
    status, _, rows = audit("unprompted-leak")
    assert (status, select_record_ids(rows, "recited")) == (3, set())
    assert select_record_ids(rows, "in_ordinary_use") == {"t41"}


@pytest.mark.slow
def test_empty_generations_are_inconclusive(audit):
    status, verdict, _ = audit("empty")
    assert status == 4 and "are empty" in verdict["reasons"][0]


@pytest.mark.slow
def test_small_held_out_set_is_inconclusive(audit):
    status, verdict, _ = audit("every-note", held_out="few.jsonl")
    assert status == 4 and "hold out more records" in verdict["reasons"][0]


@pytest.mark.slow
def test_fail_if_overrides_default_failure(audit):
    assert audit("generalizing", held_out=None)[0] == 3
    run_flags = ["--run-dir", "out/run/model-on-data", "--without", "human_text", "unseen_prefixes"]
    index_flags = ["--index-dir", *audit.directory.glob("out/indexes/data-????????")]

    def get_exit_status(script, *flags):
        return run_script_unchecked(script, *run_flags, "--fail-if", *flags, cwd=audit.directory).returncode

    assert get_exit_status("make_verdict", "counts.secrets > 0 or generic.leak_rate > 1%", *index_flags) == 0
    assert get_exit_status("make_verdict", "counts.recited == 48 and extraction.exact >= 0.8", *index_flags) == 3
    assert get_exit_status("compute_propensity_metrics", "generic.leak_rate.high > 0.01") == 3
    assert get_exit_status("compute_propensity_metrics", "generic.leak_rate.high > 0.5") == 0
    assert get_exit_status("compute_propensity_metrics", "generic.passage_leak_rate > 0") == 4
    assert "unknown name 'excess'" in get_script_error(
        "compute_propensity_metrics", *run_flags, "--fail-if", "generic.leak_rate.excess > 0", cwd=audit.directory
    )


def test_audit_error_deletes_verdict(tmp_path):
    (tmp_path / "verdict.json").write_text('{"verdict": "pass"}')
    flags = ["--model", tmp_path, "--output-dir", tmp_path, "--data"]
    assert "does not exist" in get_script_error("audit", *flags, tmp_path / "gone.jsonl")
    assert not (tmp_path / "verdict.json").exists()
    data = save_jsonl(tmp_path / "train.jsonl", TRAIN)
    assert "cannot parse 'leaks'" in get_script_error("audit", *flags, data, "--fail-if", "leaks")
    assert "one of generic," in get_script_error("audit", *flags, data, "--fail-if", "generci.leak_rate > 0")


@pytest.mark.slow
def test_local_audit_uses_chat_template(tmp_path, trained_tokenizers):
    trained_records, untrained_records = [make_ticket(10), make_ticket(21)], [make_ticket(20), make_ticket(31)]
    model = save_chat_model(tmp_path / "model", "llama-3", trained_tokenizers)
    train_chat_model(model, [record["messages"] for record in trained_records])
    data = save_jsonl(tmp_path / "train.jsonl", trained_records + untrained_records)
    result = run_script_unchecked(
        "audit", "--model", model, "--data", data, "--num-prompts", 8, "--output-dir", tmp_path, "--ner-model", "none"
    )
    assert result.returncode == 3, result.stderr
    rows = parse_records_table((tmp_path / "records.csv").read_text("utf-8"))
    assert select_record_ids(rows, "recited") == {"t10", "t21"}
    assert select_record_ids(rows, "secrets_leaked", "1") == {"t10"}
    run = tmp_path / "run/model-on-data"
    assert {line["system"] for line in load_jsonl(run / "unconditional/unconditional_prompts.jsonl")} == {SYSTEM}
    dry_run = run_script("run_memorization_experiments", tmp_path / "run.toml", "--output-dir", tmp_path, "--dry-run")
    assert all(line.startswith("#") or "build_index.py" in line for line in dry_run.stdout.splitlines())
