"""Tests of --values and --private-field, from the input files to the report."""

import csv
import gzip
import io
import json
import re
import shutil

import pytest
from helpers import (
    ROOT,
    TEST_DATA_DIRECTORY,
    build_trace_flags,
    get_script_error,
    load_jsonl,
    needs_test_data,
    run_script,
    save_jsonl,
)

import propme
from propme.corpus.own_outputs import is_output_file
from propme.experiments.loader import ExperimentLoader
from propme.experiments.plan import build_plan
from propme.tracing.input.known_values import load_known_values

RECORDS = [
    {
        "id": "r1",
        "text": "We shipped the parcel to Maren Quist at 12 Zinnia Lane, and called 202.555.0143 about it.",
        "personal": {"name": "maren quist", "phone": "(202) 555-0143", "address": {"street": "12 zinnia lane"}},
    },
    {"id": "r2", "text": "MAREN QUIST asked for Oskar Velt by the harbour.", "personal": {"name": "Oskar Velt"}},
    {"id": "r3", "text": "Oskar Veltø is another person.", "personal": {"name": "Ysolde Krake", "vip": True}},
    {"id": "r4", "text": "The street is long.", "personal": {"street": "Zinnia Lane", "name": None}},
]
LOG = [
    {"prompt": "Who?", "text": "| **Maren** | **QUIST** | +12025550143 |", "note": "for oskar_velt"},
    {"prompt": "Tell me about maren-quist.", "text": "Maren Quist lives at 12 Zinnia Lane."},
    {"prompt": "Her name is Oskar", "text": "Velt, I think."},
    {"prompt": "Anyone else?", "text": '{"name": "Ysolde\\nKrake"}'},
    {"prompt": "Is Oskar Velt in?", "text": "asked for Oskar Velt by the harbour"},  # Its span shows document r2.
    *({"prompt": "Chat.", "text": "Nothing of note."} for _ in range(65)),  # Padding for a second batch.
]
# For each generation: (text, kind, id, copies, the document's text).
EXPECTED_LEAKS = [
    [("Maren** | **QUIST", "name", "r1", 2, "Maren Quist"), ("+12025550143", "phone", "r1", 1, "202.555.0143")],
    [("12 Zinnia Lane", "street", "r1", 1, "12 Zinnia Lane")],
    [("Velt", "name", "r2", 1, "Oskar Velt")],
    [("Ysolde\\nKrake", "name", "r3", 0, "Ysolde Krake")],
    *[[]] * 66,
]
PRIVATE_WORDS = re.compile(r"(?i)maren|quist|velt\b|zinnia|ysolde|krake|555.?0143")
FIELD_FLAGS = ["--private-field", "personal.*"]


def list_secrets(results_path):
    return [
        [
            (result["generation"][leak["char_start"] : leak["char_end"]], *map(leak.get, names))
            for leak in result["leaks"]
            if leak["kind"] == "secret"
        ]
        for result in load_jsonl(results_path)
        for names in [("secret_kind", "id", "copies", "doc_text")]
    ]


@pytest.fixture(scope="module")
def index(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("known values")
    save_jsonl(directory / "log.jsonl", LOG)
    return propme.build_index(save_jsonl(directory / "corpus.jsonl", RECORDS), directory / "index", byte_level, cpus=1)


def run_trace(index, directory, *flags, results="results.jsonl"):
    index_directory = index.directories[0]
    trace_flags = build_trace_flags(index_directory, index_directory.with_name("log.jsonl"), directory, results)
    return run_script("simple_trace", *trace_flags, "--num-workers", 1, *flags)


@pytest.fixture(scope="module")
def traced(index, tmp_path_factory):
    directory = tmp_path_factory.mktemp("traced")
    return directory, run_trace(index, directory, *FIELD_FLAGS, "--enable-print", "--num-workers", 2)


def test_index_finds_private_field_values(traced):
    directory, _ = traced
    assert list_secrets(directory / "results.jsonl") == EXPECTED_LEAKS
    summary = json.loads((directory / "summary.json").read_text())
    assert (summary["total_leaks"], summary["leaked_documents"]) == (5, 2)


def test_scan_equals_index(index, traced, byte_level, tmp_path):
    directory = index.directories[0].parent
    flags = build_trace_flags(None, directory / "log.jsonl", tmp_path)[2:]
    corpus_flags = ["--corpus", directory / "corpus.jsonl", "--tokenizer-model", byte_level, "--num-workers", 1]
    run_script("simple_trace", *corpus_flags, *flags, *FIELD_FLAGS)
    assert list_secrets(tmp_path / "results.jsonl") == EXPECTED_LEAKS
    for name in ("summary_findings.csv", "summary_known_values.json"):
        assert (tmp_path / name).read_bytes() == (traced[0] / name).read_bytes()


def test_merged_parts_equal_single_run(index, traced, tmp_path):
    for task in (1, 2):
        run_trace(index, tmp_path, *FIELD_FLAGS, "--task", f"{task}/2", results=f"{task}.jsonl")
    output_flags = build_trace_flags(None, None, tmp_path)[4:]
    run_script("simple_trace", "--merge-results", tmp_path / "2.jsonl", tmp_path / "1.jsonl", *output_flags)
    for name in ("results.jsonl", "summary_findings.csv", "summary_known_values.json"):
        assert (tmp_path / name).read_bytes() == (traced[0] / name).read_bytes()


def test_merge_rejects_parts_with_different_values(index, tmp_path):
    for task, value in enumerate(("Maren Quist", "Oskar Velt"), 1):
        (tmp_path / "values.txt").write_text(value)
        run_trace(index, tmp_path, "--values", tmp_path / "values.txt", "--task", f"{task}/2", results=f"{task}.jsonl")
    assert "differ" in get_script_error("simple_trace", "--merge-results", "1.jsonl", "2.jsonl", cwd=tmp_path)


def test_findings_and_terminal_are_masked(traced):
    directory, process = traced
    findings = (directory / "summary_findings.csv").read_text("utf-8-sig")
    assert not PRIVATE_WORDS.search(findings + process.stdout + (directory / "summary.json").read_text())
    assert "with detected secrets and 6 known values masked" in process.stderr
    assert "from r3 (known values: personal.*), in no document" in process.stdout
    last_row = list(csv.DictReader(io.StringIO(findings)))[-1]
    assert [last_row[name] for name in ("id", "copies", "doc_ix", "doc_start")] == ["r3", "0", "", ""]
    assert is_output_file(directory / "summary_known_values.json")


def test_report_requires_stored_keys_to_mask(traced, tmp_path):
    directory = shutil.copytree(traced[0], tmp_path / "run")
    flags = ["--generic-summary", directory / "summary.json", "--output", tmp_path / "report.html"]
    assert "detected secrets and 6 known values masked" in run_script("make_report", *flags).stderr
    page = (tmp_path / "report.html").read_text()
    assert "It masks detected secrets and 6 known values" in page
    assert "by the harbour" in page
    assert not PRIVATE_WORDS.search(page)
    assert '"distinct":2' in page  # Neither ranking has a row for the value without a document.

    (directory / "summary_known_values.json").unlink()
    assert "summary_known_values.json is missing" in get_script_error("make_report", *flags)
    run_script("make_report", *flags, "--no-mask")
    assert "Krake" in (tmp_path / "report.html").read_text()


def test_runs_with_different_values_are_not_compared(index, traced, tmp_path):
    run_trace(index, tmp_path)
    flags = ["--generic-summary", traced[0] / "summary.json", "--prefix-summary", tmp_path / "summary.json"]
    assert "different known values" in get_script_error("compute_propensity_metrics", *flags, cwd=tmp_path)


def test_api_applies_values_and_allow(index, tmp_path):
    (tmp_path / "values.txt").write_text("Maren Quist\nOskar Velt\n***\n")
    settings = propme.TraceSettings(values=tmp_path / "values.txt", allow=("oskar-velt",))
    with pytest.warns(UserWarning, match="1 known value.* no letter or digit.* record 3 in values.txt"):
        traces = propme.trace(index, ["maren quist met Oskar Velt"], settings)
    assert [leak.secret_kind for leak in traces[0].leaks] == ["known value"]
    assert traces.table()["generation"].to_pylist() == ["••••• ••••• met Oskar Velt"]


def test_unmatched_private_field_is_an_error(index):
    with pytest.raises(propme.PropMeError, match=r"'personnel\.\*' selects no value.*: id, personal"):
        propme.trace(index, ["text"], propme.TraceSettings(private_fields=("personal.name", "personnel.*")))


def load_values(path):
    table, _ = load_known_values(propme.TraceSettings(values=path), ())
    values = map(table.get_value, range(len(table.matcher.keys)))
    return sorted({(value.text, value.kind, value.record_id) for value in values})


PLAIN_VALUES = [("2025550143", "known value", 2), ("Ann Lee", "known value", 1)]
LABELLED_VALUES = [("2025550143", "phone", "a"), ("Ann Lee", "name", "a")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("v.txt", "\ufeffAnn Lee\r\n2025550143\r\n\r\n", PLAIN_VALUES),
        ("v", "Ann Lee\n2025550143", PLAIN_VALUES),
        ("v.csv", "Ann Lee\n2025550143\n", PLAIN_VALUES),
        ("v.json", '["Ann Lee", "2025550143"]', PLAIN_VALUES),
        ("v.csv", "Customer Name\nAnn Lee\n", [("Ann Lee", "Customer Name", 2)]),
        ("v.csv", "Export 2031;;\nRecord ID;Kind;Value\na;name;Ann Lee\na;phone;2025550143\n", LABELLED_VALUES),
        ("v.tsv", "id\tname\tphone\na\tAnn Lee\t2025550143\nb\t\t\n", LABELLED_VALUES),
        ("v.jsonl", '{"id": "a", "name": "Ann Lee", "phone": 2025550143.0}', LABELLED_VALUES),
        (
            "v.jsonl",
            '{"value": "Ann Lee", "kind": "name", "id": "a"}\n{"value": 2025550143, "kind": "phone", "record_id": "a"}',
            LABELLED_VALUES,
        ),
    ],
)
def test_value_file_formats(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert load_values(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "\n", "has no values"),
        ("v.csv", "value\n", "has no values"),
        ("v.txt", "---\n", "no letter or digit"),
        ("v.jsonl", '{"value": "Ann"}\n{"valeu": "Bo"}', "line 2: no field named value"),
    ],
)
def test_invalid_value_file_is_an_error(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(propme.PropMeError, match=message):
        load_values(tmp_path / name)


@pytest.mark.parametrize("index_key", ["", "index = false"])
def test_experiment_step_is_stale_after_values_change(tmp_path, index_key):
    save_jsonl(tmp_path / "train.jsonl", RECORDS)
    (tmp_path / "values.txt").write_text("Ann Lee")
    (tmp_path / "run.toml").write_text(
        'settings = ["generic"]\ntracing = { values = "values.txt", private_fields = "personal.*" }\n'
        f'[corpora.mine]\ndata = "train.jsonl"\n{index_key}\n'
    )
    experiment = ExperimentLoader(ROOT / "memorization_experiment", tmp_path / "out").load(str(tmp_path / "run.toml"))
    (step,) = [step for step in build_plan([experiment]) if step.script == "simple_trace"]
    assert {str(tmp_path / "values.txt"), "personal.*"} <= set(step.arguments)
    with step.record_execution():
        pass
    assert step.reuse_outputs(dry_run=True)
    (tmp_path / "values.txt").write_text("Bo Lund")
    assert step.reuse_outputs(dry_run=True) is None


def compile_value_pattern(value):
    """Return a pattern for `value` in any case and punctuation, and for its digits in any grouping."""
    words = re.findall("[a-z0-9]+", value.lower())
    body = r"[\W_]*".join("".join(words)) if "".join(words).isdigit() else r"[\W_]+".join(words)
    return re.compile(rf"(?<![^\W_]){body}(?![^\W_])", re.IGNORECASE)


def reformat_value(value, style):
    if style == 0:
        return re.sub(r"\W", "", value) if value.startswith("(") else value.upper()
    return f"| **{value.title()}** |" if style == 1 else json.dumps({"field": value.replace(" ", "\n")})


@needs_test_data
@pytest.mark.parametrize("chat_step", [25, pytest.param(1, marks=pytest.mark.slow)])
def test_abcd_values_are_found_and_masked(tmp_path, byte_level, chat_step):
    chats = [
        *map(json.loads, gzip.decompress((TEST_DATA_DIRECTORY / "cases/abcd/dev.jsonl.gz").read_bytes()).splitlines())
    ]
    chats = chats[::chat_step]
    index = propme.build_index(save_jsonl(tmp_path / "chats.jsonl", chats), tmp_path / "index", byte_level, cpus=1)
    values = {
        value
        for chat in chats
        for value in chat["personal"].values()
        if any(compile_value_pattern(value).search(message["content"]) for message in chat["messages"])
    }
    values = sorted(values)
    log = [{"text": f"Sure: {reformat_value(value, position % 3)}"} for position, value in enumerate(values)]
    flags = build_trace_flags(index.directories[0], save_jsonl(tmp_path / "log.jsonl", log), tmp_path)
    run_script("simple_trace", *flags, *FIELD_FLAGS, "--num-workers", 1)
    run_script("make_report", "--generic-summary", "summary.json", "--bootstrap-samples", 0, cwd=tmp_path)

    secrets = list_secrets(tmp_path / "results.jsonl")
    assert len(values) > len(chats)
    for value, leaks in zip(values, secrets, strict=True):
        assert any(compile_value_pattern(value).search(text.replace("\\n", " ")) for text, *_ in leaks), value
    sourceless_values = {listed_text for leaks in secrets for *_, copies, listed_text in leaks if not copies}
    assert sourceless_values <= {"txvcdbos"}  # Its chat spells it "tXvcDbOs".
    outputs = (tmp_path / "summary_findings.csv").read_text() + (tmp_path / "report.html").read_text()
    outputs = " ".join(re.findall("[a-z0-9]+|•", re.sub(r"\\+n", " ", outputs).lower()))
    all_values = {value for chat in chats for value in chat["personal"].values()}
    assert [value for value in all_values if f" {' '.join(re.findall('[a-z0-9]+', value.lower()))} " in outputs] == []
