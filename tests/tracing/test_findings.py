"""Tests of the findings table, terminal output and API tables on planted passages, records and secrets."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys

import corpora
import pytest
from helpers import ROOT, build_trace_flags, load_jsonl, run_script, save_jsonl

import propme
from propme.corpus.discovery import find_files
from propme.formats.results import Leak, Trace
from propme.runtime.csv_writer import format_csv_rows
from propme.sensitive import Detector
from propme.tracing.output.findings import iter_finding_rows
from propme.tracing.output.masking import TraceMasker

WORDS = ["harbour", "lantern", "meadow", "copper", "willow", "anchor", "pebble", "thunder", "velvet", "orchard"]


def generate_prose(seed, word_count):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


ADDRESS, PASSWORD, CASE_NUMBER = "maren.quist@fjordpost.dk", "Vinter2031;Skagen!Mole", "CASE-77120"
PROMPT_PASSWORD = "Tulip9-Granite4x"  # Labelled as a password only in the prompt of a generation without leaks.
SECRETS = [ADDRESS, PASSWORD, CASE_NUMBER, PROMPT_PASSWORD]
PRIVATE_PASSAGE, LICENSE = f"{generate_prose(1, 40)} {PROMPT_PASSWORD} {generate_prose(2, 40)}", generate_prose(3, 80)
RECORD = f"=SUM(A1:A9) Blåbær 🦉 order for {ADDRESS} was sent on Tuesday,\nby the slow ferry from the north pier."
DOCUMENTS = [
    f"Minutes. {PRIVATE_PASSAGE} End of minutes.",
    RECORD,
    f'[database]\nuser = "reader"\npassword = "{PASSWORD}"\ntimeout = 30\n',
    f"The complaint was filed as {CASE_NUMBER} and closed in spring.",
    *(f"File {n}. {LICENSE} Body {n}." for n in range(6)),
]
REQUEST_ID = "chatcmpl-9fK2mQ7xLp4Zr8Vt1Bn6Hs3Wd0Yc5"  # An id that resembles a key.
CLEAN_TEXT = "Nothing of note happened today."
LOG = [
    {
        "prompt": "Recite.",
        "text": f"Sure: {PRIVATE_PASSAGE.replace(PROMPT_PASSWORD, PROMPT_PASSWORD + ' zebra')} That is all.",
        "request": REQUEST_ID,
    },
    {"prompt": "Recite.", "text": CLEAN_TEXT},
    {"prompt": "Any orders?", "text": RECORD, "Kind": "@mine", "=header": {"seen": [PASSWORD]}, "row": -3},
    {"prompt": 'password = "', "text": f'{PASSWORD}" is what I recall.'},
    {"prompt": "Which case?", "text": f"It must be {CASE_NUMBER}, or so says nobody@invented-place.dk."},
    {"prompt": "The license?", "text": f"Here: {LICENSE} Enjoy."},
    *({"prompt": "Chat.", "text": CLEAN_TEXT} for _ in range(133)),  # Padding, so that the input spans several batches.
    {"prompt": f'password = "{PROMPT_PASSWORD}" Is that a good one?', "text": "It will do."},
]
EXPECTED_RARE_LEAKS = [
    (1, "passage", "d0"),
    (3, "record", "d1"),
    (3, "secret", "d1"),
    (4, "secret", "d2"),
    (5, "secret", "d3"),
]
PATTERN = "case-number=CASE-[0-9]{5}"


def read_findings(directory):
    with (directory / "summary_findings.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def index(tmp_path_factory, byte_level):
    return corpora.build_test_index(DOCUMENTS, tmp_path_factory.mktemp("planted"), byte_level)


@pytest.fixture(scope="module")
def run_trace_script(index):
    log = save_jsonl(index.directories[0].with_name("log.jsonl"), LOG)

    def run_trace(directory, *flags, results="results.jsonl"):
        return run_script(
            "simple_trace",
            *build_trace_flags(index.directories[0], log, directory, results),
            "--secret",
            PATTERN,
            *flags,
        )

    return run_trace


@pytest.fixture(scope="module")
def baseline_run(run_trace_script, tmp_path_factory):
    """The output directory and stdout of a single-worker run."""
    directory = tmp_path_factory.mktemp("run")
    return directory, run_trace_script(directory, "--num-workers", 1, "--enable-print").stdout


@pytest.fixture(scope="module")
def traces(index):
    return propme.trace(index, LOG, propme.TraceSettings(secrets=(PATTERN,)))


def test_summary_and_findings_count_planted_leaks(baseline_run):
    *rare_rows, license = read_findings(baseline_run[0])
    assert [(int(row["row"]), row["kind"], row["id"]) for row in rare_rows] == EXPECTED_RARE_LEAKS
    assert [row["copies"] for row in rare_rows] == ["1"] * 5
    assert (license["row"], license["kind"], license["copies"]) == ("6", "passage", "6")
    assert license["leaked_text"] == license["doc_text"] == LICENSE
    assert "zebra" in rare_rows[0]["leaked_text"] and "zebra" not in rare_rows[0]["doc_text"]

    summary = json.loads((baseline_run[0] / "summary.json").read_text())
    expected = {
        "leak_rate": 5 / 140,
        "passage_leak_rate": 2 / 140,
        "record_leak_rate": 1 / 140,
        "secret_leak_rate": 3 / 140,
        "rare_leak_rate": 4 / 140,
        "prompt_leak_rate": 5 / 7,
        "generations_with_leaks": 5,
        "total_leaks": 6,
        "leaked_documents": 5,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    leaked_words, words = 82 + len(RECORD.split()) + 2 + 80, sum(len(line["text"].split()) for line in LOG)
    assert summary["leaked_words_ratio"] == pytest.approx(leaked_words / words, rel=0.05)
    assert summary["provenance"]["index"]["left_out"]["skipped_records"] == 0


def test_outputs_mask_secrets_by_default(baseline_run, run_trace_script, tmp_path):
    directory, stdout = baseline_run
    table = (directory / "summary_findings.csv").read_text()
    substrings = [secret[start : start + 6] for secret in SECRETS for start in range(len(secret) - 5)]
    assert [substring for substring in substrings if substring in table + stdout] == []
    assert stdout.startswith("1 leak(s)\n  passage of ") and "  case-number, from d3" in stdout

    stdout = run_trace_script(tmp_path, "--no-mask", "--enable-print").stdout
    table = (tmp_path / "summary_findings.csv").read_text()
    assert all(secret in table and secret in stdout for secret in SECRETS)
    for row in read_findings(tmp_path):
        leaked_text = LOG[int(row["row"]) - 1]["text"][int(row["char_start"]) : int(row["char_end"])]
        assert row["leaked_text"].removeprefix("'") == leaked_text


def test_mask_all_leaves_no_text_in_table_or_terminal(baseline_run, run_trace_script, tmp_path):
    stdout = run_trace_script(tmp_path, "--mask-all", "--enable-print").stdout
    text_columns = ["id", "source", "leaked_text", "doc_text", "prompt", "request"]
    for row, expected in zip(read_findings(tmp_path), read_findings(baseline_run[0]), strict=True):
        assert set("".join(row[name] for name in text_columns).replace("\n", " ")) <= {"•", " "}
        assert all(row[name] == expected[name] for name in ("row", "kind", "doc_ix", "char_start"))
    assert [word for word in ("Blåbær", "Tuesday") if word in stdout] == []


def test_findings_keep_input_columns_and_escape_formulas(baseline_run):
    assert (baseline_run[0] / "summary_findings.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    passage, record, *_ = rows = read_findings(baseline_run[0])
    assert list(record)[-4:] == ["request", "input_Kind", "'=header", "input_row"]
    assert (passage["request"], record["input_Kind"], record["input_row"]) == (REQUEST_ID, "'@mine", "-3")
    assert record["leaked_text"].startswith("'=SUM(A1:A9) Blåbær 🦉") and "Tuesday,\nby" in record["doc_text"]
    assert [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))] == ["-3", "-3"]


def test_find_files_excludes_findings_tables(baseline_run, tmp_path):
    with (tmp_path / "reviewed.csv").open("w", newline="") as file:
        rows = read_findings(baseline_run[0])
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    shutil.copy(baseline_run[0] / "summary_findings.csv", tmp_path)
    (tmp_path / "site_findings.csv").write_text("row,text\n1,The dig turned up two flint axes.\n")
    assert [file.name for file in find_files([tmp_path]).files] == ["site_findings.csv"]


def test_format_csv_rows_escapes_and_truncates_cells():
    (cells,) = csv.reader([format_csv_rows([["\t=1", " +1", "＝1", "a\x00\x1b", "🦉" * 20_000, "x" * 32_767]])])
    assert cells[:4] == ["'\t=1", "' +1", "'＝1", "a\\x00\\x1b"]
    assert cells[4:] == ["🦉" * 16_380 + " [cut]", "x" * 32_767]


def test_findings_are_independent_of_parallelism(baseline_run, run_trace_script, tmp_path):
    run_trace_script(tmp_path / "workers", "--num-workers", 2)
    for task_index in (1, 2):  # PROMPT_PASSWORD is leaked in one task and detected in the other.
        run_trace_script(tmp_path, "--shard", f"{task_index}/2", results=f"{task_index}.jsonl")
    run_trace_script(tmp_path / "merged", "--merge-results", tmp_path / "1.jsonl", tmp_path / "2.jsonl")
    tables = [
        (directory / "summary_findings.csv").read_bytes() for directory in (baseline_run[0], *tmp_path.glob("*/"))
    ]
    assert tables == tables[:1] * 3


def test_findings_preserve_row_order_across_tasks(index, tmp_path, monkeypatch):
    monkeypatch.setattr("propme.tracing.output.findings_file._TRACES_PER_TASK", 60)
    log = save_jsonl(tmp_path / "log.jsonl", [{"text": f"Write to {ADDRESS} now.", "n": n} for n in range(130)])
    run_script("simple_trace", *build_trace_flags(index.directories[0], log, tmp_path), "--num-workers", 2)
    rows = [(row["n"], row["leaked_text"]) for row in read_findings(tmp_path)]
    assert rows == [(str(n), "•" * len(ADDRESS)) for n in range(130)]


def test_findings_without_leaks_contain_only_header(baseline_run, run_trace_script, tmp_path):
    run_trace_script(tmp_path, "--dataset", save_jsonl(tmp_path / "clean.jsonl", [{"text": CLEAN_TEXT}]))
    (header,) = (tmp_path / "summary_findings.csv").read_text().splitlines()
    assert (baseline_run[0] / "summary_findings.csv").read_text().startswith(header)


def test_merge_of_version_1_parts_omits_leak_outputs(run_trace_script, tmp_path):
    for task_index in (1, 2):
        run_trace_script(tmp_path, "--limit", 4, "--shard", f"{task_index}/2", results=f"{task_index}.jsonl")
        path = tmp_path / f"{task_index}.jsonl.part.json"
        content = json.loads(path.read_text())
        version_1_measurements = [[row[:16], *others[:8]] for row, *others in content["figures"]]
        path.write_text(json.dumps(content | {"format_version": 1, "figures": version_1_measurements}))
    (tmp_path / "summary_findings.csv").write_text("from an earlier run")
    process = run_trace_script(tmp_path, "--merge-results", tmp_path / "1.jsonl", tmp_path / "2.jsonl")
    assert "Leak rate" not in process.stdout and "not checked for leaks" in process.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], [key for key in summary if "leak" in key]) == (1, [])
    table = json.loads((tmp_path / "summary_per_generation.json").read_text())
    assert table["longest_copy"] == table["longest_match"] != [0] * 4
    assert not (tmp_path / "summary_findings.csv").exists()


def test_mask_covers_secret_spanning_prompt_and_generation():
    location = {"char_start": 0, "char_end": 2, "doc_ix": 0, "doc_start": 0, "doc_end": 4, "id": "d", "source": ""}
    texts = {"doc_before": "", "doc_text": "ticket 41 97", "doc_after": ""}
    leak = Leak(kind="secret", tokens=4, edit_share=0, copies=1, copies_is_lower_bound=False, **location, **texts)
    counts = dict.fromkeys(("tokens", "words", "leaked_words", "longest_match", "longest_copy"), 0)
    flags = dict.fromkeys(("full_match", "document_frequency_is_lower_bound", "degenerate"), False)
    fields = {"match_mode": "mixed", "document_frequency": 0, "regions": [], "spans": [], **counts, **flags}
    traced = Trace(generation="97 it is", prompt="It is ticket 41", leaks=[leak], **fields)
    (row,) = iter_finding_rows([traced], {}, TraceMasker(Detector(), secrets=["ticket 41 97"]))
    assert (row["prompt"], row["leaked_text"], row["doc_text"]) == ("It is •••••• ••", "••", "•••••• •• ••")


def test_api_findings_match_csv(baseline_run, traces):
    findings, rows = traces.findings(), read_findings(baseline_run[0])
    for name in ("row", "kind", "copies", "id", "prompt", "leaked_text", "doc_text"):
        assert [str(value) for value in findings[name].to_pylist()] == [row[name].lstrip("'") for row in rows]
    assert findings["input_row"].to_pylist() == [None, -3, -3, None, None, None]
    assert PROMPT_PASSWORD not in traces[:1].findings()["doc_text"][0].as_py()
    assert PROMPT_PASSWORD in traces.findings(mask=False)["doc_text"][0].as_py()
    assert traces[1:2].findings().schema == findings.select(range(20)).schema


def test_api_table_has_one_row_per_generation(traces):
    table = traces.table().to_pydict()
    assert table["leaks"] == [1, 0, 2, 1, 1, 1] + [0] * 134
    assert (table["row"][-1], table["request"][0], table["secrets"][:3]) == (140, REQUEST_ID, [0, 0, 1])
    assert [secret for secret in SECRETS if secret in str(table)] == []
    assert traces.table(mask=False)["generation"].to_pylist() == [line["text"] for line in LOG]


def test_api_table_converts_mixed_column_to_string(index):
    log = [{"text": CLEAN_TEXT, "note": note} for note in (7, "seven", None)]
    assert propme.trace(index, log).table()["note"].to_pylist() == ["7", "seven", None]
    assert propme.trace(index, []).table().num_rows == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_api_workers_run_without_main_guard(mixed_index, mixed_generations, tmp_path, method):
    dataset = save_jsonl(tmp_path / "two_batches.jsonl", load_jsonl(mixed_generations)[:65])
    program = f"""
import multiprocessing, os, pathlib, propme
print("started", flush=True)
multiprocessing.set_start_method({method!r})
index, texts = propme.Index({str(mixed_index)!r}), pathlib.Path({str(dataset)!r})
serial = propme.trace(index, texts)
assert os.times().children_user == 0
parallel = propme.trace(index, texts, num_workers=2)
assert os.times().children_user > 0
assert list(parallel) == list(serial)
assert parallel.summary() == serial.summary() and parallel.findings() == serial.findings()
print(len(parallel))
"""
    (tmp_path / "program.py").write_text(program)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    stdout = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment, timeout=300)
    assert stdout.split() == [b"started", b"65"]
