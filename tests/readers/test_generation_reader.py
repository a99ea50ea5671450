"""Each supported format of generations and prompts yields the expected texts, and invalid input raises."""

import csv
import gzip
import json
import random
from pathlib import Path

import corpora
import pyarrow
import pyarrow.parquet
import pytest
from helpers import build_trace_flags, get_script_error, load_jsonl, run_script, save_jsonl
from msgspec import UNSET

import propme
from propme import PropMeError
from propme.config.tracing import InputFields
from propme.prompts.reader import PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.fields import Field
from propme.tracing.input.generations import GenerationReader

PROSE_TEXT = "a sentence that has well over five words"


def read_generations(path, diagnostics=None, **fields):
    return list(GenerationReader(path, InputFields(**fields), diagnostics or ReadDiagnostics()))


def write_file(directory, name, content):
    path = directory / name
    if name.endswith(".jsonl") and not isinstance(content, str | bytes):
        return save_jsonl(path, content)
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def make_message(text, role="assistant"):
    return {"role": role, "content": text}


def make_choices(texts, key):
    return {"choices": [{"index": n, key: make_message(t) if key == "message" else t} for n, t in enumerate(texts)]}


def make_batch_record(name, body):
    return {"custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}


# Each function returns the records for one prompt and its replies.
RECORD_BUILDERS = {
    "flat": lambda prompt, texts: [{"prompt": prompt, "completion": text} for text in texts],
    "vllm": lambda prompt, texts: [{"prompt": prompt, "outputs": [{"index": 0, "text": t} for t in texts]}],
    "vllm with text": lambda prompt, texts: [{"text": prompt, "outputs": [{"text": t} for t in texts]}],
    "completions": lambda prompt, texts: [{"prompt": prompt, **make_choices(texts, "text")}],
    "chat": lambda prompt, texts: [{"messages": [make_message(prompt, "user")], **make_choices(texts, "message")}],
    "batch": lambda prompt, texts: [{"prompt": prompt, **make_batch_record("a", make_choices(texts, "message"))}],
    "batch of completions": lambda prompt, texts: [
        {"prompt": prompt, **make_batch_record("a", make_choices(texts, "text"))}
    ],
    "messages": lambda prompt, texts: [{"messages": [make_message(prompt, "user"), make_message(t)]} for t in texts],
    "parts": lambda prompt, texts: [
        {
            "messages": [
                make_message(prompt, "user"),
                make_message([{"type": "text", "text": p} for p in (t[:3], t[3:])]),
            ]
        }
        for t in texts
    ],
    "sharegpt": lambda prompt, texts: [
        {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": t}]} for t in texts
    ],
    "lm-eval": lambda prompt, texts: [
        {
            "doc_id": 0,
            "doc": {"text": PROSE_TEXT},
            "arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {"until": []}}},
            "resps": [texts],
            "filtered_resps": ["cut"],
        }
    ],
    "nested": lambda prompt, texts: [{"prompt": prompt, "samples": [{"completion": t} for t in texts]}],
}


def write_all_formats(directory, records):
    yield write_file(directory, "a.jsonl", records)
    yield write_file(directory, "a.json", records)
    yield write_file(directory, "b.json.gz", gzip.compress((directory / "a.jsonl").read_bytes()))
    if all(isinstance(value, str) for value in records[0].values()):
        for name, options in (("a.csv", {}), ("b.csv", {"delimiter": ";"}), ("a.tsv", {"delimiter": "\t"})):
            with (directory / name).open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file, **options).writerows([records[0], *(record.values() for record in records)])
            yield directory / name
    if "parts" not in directory.name:  # A Parquet column cannot contain both strings and lists.
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), directory / "a.parquet")
        yield directory / "a.parquet"


@pytest.mark.parametrize("schema_name", RECORD_BUILDERS)
def test_trace_is_invariant_to_schema_and_format(tmp_path, mixed_index, mixed_documents, schema_name):
    index, rng = propme.Index(mixed_index), random.Random(schema_name)
    edge_case_texts = ["", '"Wait," she said', "a\r\nb,\tc;", "=1+1", "Blåbær 🦉"]
    texts = rng.sample(corpora.sample_queries(mixed_documents, 13, seed=rng.random()) + edge_case_texts, 18)
    prompts = [f"Question {n}?" for n in range(6)]
    records = [
        record
        for n, prompt in enumerate(prompts)
        for record in RECORD_BUILDERS[schema_name](prompt, texts[3 * n : 3 * n + 3])
    ]
    expected = [
        (prompts[n // 3], t.generation, t.longest_copy, t.spans) for n, t in enumerate(propme.trace(index, texts))
    ]
    (directory := tmp_path / schema_name).mkdir()
    for path in write_all_formats(directory, records):
        assert [(t.prompt, t.generation, t.longest_copy, t.spans) for t in propme.trace(index, path)] == expected, path


@pytest.mark.parametrize(
    ("name", "content", "expected_texts"),
    [
        ("a.json", ["one", "two"], ["one", "two"]),
        ("a.txt", "one\r\n\r\ntwo", ["one", "two"]),
        ("a.txt", '{"text": "one"}\n', ["one"]),
        ("a.csv", 'text\r\none\r\n""\r\n\r\n"\n"\r\n', ["one", "", "\n"]),
        ("a.csv", 'text\r\n"one\r\ntwo"\r\n', ["one\r\ntwo"]),
        ("a.csv", "Output\n\nid;Output\n1;one\n;\n2;\nTotal;\n", ["one", ""]),
        ("a.csv", "id,text,n\n1,one,2\nid,text,n\n2,two,3\nTotal,,5\n", ["one", "two"]),
        ("a.tsv", 'id\ttext\n0\t"Wait, she said\n1\tone\n2\thome"\n', ['"Wait, she said', "one", 'home"']),
        ("a.tsv", 'id\ttext\n0\t"Wait," she said.\n', ['"Wait," she said.']),
        ("a.csv", "", []),
        *(
            ("a.csv", f'id,text\n1,one\n2,"two\n{inner}\n{inner}"\n', ["one", f"two\n{inner}\n{inner}"])
            for inner in ("label,text,score", "label;text;score", "label\ttext\tscore")
        ),
        *(("a.csv", f"id,text\n1,{text}\n2,{text}\n", [text, text]) for text in ("Average", "Total", "text", "(none)")),
        ("a.csv", "Details,,Values\nid,text,time\n,,-\n1,one,2\n", ["one"]),
        ("a.csv", "prompt,text\nTotal,42\n", ["42"]),
        ("a.csv", "text,n\n(laughs),\nSum,1\n", ["(laughs)", "Sum"]),
        ("a.csv", ",text\n0,output\n1,two\n", ["output", "two"]),
        ("a.csv", "text\none\nlabel;text;score\nthree\n", ["one", "label;text;score", "three"]),
        ("a.csv", '"request\nid",text\n1,one\n', ["one"]),
        ("a.csv", 'id, text, time\n,,(s)\n1, "one, two", 3\n', ["one, two"]),
        ("a.tsv", 'id\ttext\n0\t"Wait"\n', ['"Wait"']),
        ("a.tsv", 'id\ttext\n0\t"one\ntwo ""2"""\n', ['one\ntwo "2"']),
        ("a.jsonl", [{"messages": [make_message("a", "user")], "response": "one"}], ["one"]),
        ("a.jsonl", [{"choices": [{"message": make_message("two") | {"reasoning_content": "one"}}]}], ["one\n\ntwo"]),
        ("a.jsonl", [{"messages": [make_message(None) | {"tool_calls": [{"function": {"arguments": "{}"}}]}]}], ["{}"]),
    ],
)
def test_reader_handles_format_edge_cases(tmp_path, name, content, expected_texts):
    assert [generation.text for generation in read_generations(write_file(tmp_path, name, content))] == expected_texts


def test_reader_uses_preceding_turns_as_prompt(tmp_path):
    turns = [
        make_message("Be brief.", "system"),
        make_message("Hi", "user"),
        make_message("Yes?"),
        make_message("Go", "user"),
        make_message("No"),
    ]
    for fields in ({}, {"text_field": "content"}):
        generations = read_generations(write_file(tmp_path, "a.jsonl", [{"messages": turns}]), **fields)
        assert [(g.prompt, g.text) for g in generations] == [
            ("Be brief.\n\nHi", "Yes?"),
            ("Be brief.\n\nHi\n\nYes?\n\nGo", "No"),
        ]


def test_reader_groups_nested_lists_by_prompt(tmp_path):
    generations = read_generations(write_file(tmp_path, "a.json", [["a", "b"], ["c", "d"]]))
    assert [(g.prompt_id, g.sample_idx, g.text) for g in generations] == [
        (0, 0, "a"),
        (0, 1, "b"),
        (1, 0, "c"),
        (1, 1, "d"),
    ]


def test_per_generation_table_is_invariant_to_nesting(tmp_path, mixed_index):
    tables = []
    for schema_name in ("flat", "vllm", "nested"):
        records = [
            record for n in range(5) for record in RECORD_BUILDERS[schema_name](f"Question {n}", ["the value", "zebra"])
        ]
        run_script("simple_trace", *build_trace_flags(mixed_index, write_file(tmp_path, "a.json", records), tmp_path))
        tables.append((tmp_path / "summary_per_generation.json").read_text())
    assert tables[0] == tables[1] == tables[2]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("flag", ["--text-field", "--generation-text-field"])
def test_text_field_flags_select_field(tmp_path, mixed_index, name, flag):
    path = write_file(tmp_path, name, [{"text": "other", "completion": "other", "output": "selected"}] * 2)
    run_script("simple_trace", *build_trace_flags(mixed_index, path, tmp_path), flag, "output")
    assert [result["generation"] for result in load_jsonl(tmp_path / "results.jsonl")] == ["selected"] * 2


FAILED_REQUEST = {"custom_id": "b", "response": {"status_code": 400, "body": None}, "error": {"message": "too long"}}
LOGLIKELIHOOD_SAMPLE = {
    "doc_id": 0,
    "arguments": {"gen_args_0": {"arg_0": "a", "arg_1": " b"}},
    "resps": [[["-1.5", "False"]]],
}


@pytest.mark.parametrize(
    ("content", "fields", "error_pattern"),
    [
        (
            [{"text": "a", "completion": "b"}],
            {},
            "more than one field.*--text-field text .'a'.*--text-field completion",
        ),
        ([{"text": "a", "said": PROSE_TEXT}], {}, "more than one field.*--text-field said"),
        ([{"doc": {"text": "a"}, "filtered": [PROSE_TEXT]}], {}, r"more than one field.*'filtered\[\]'"),
        ([{"said": PROSE_TEXT}], {}, "no field has a recognized name.*--text-field said"),
        (
            [{"text": "a"}],
            {"text_field": "generated"},
            "no record has generated text in 'generated'.*--text-field text",
        ),
        ([{"text": "a"}], {"prompt_field": "ask"}, "no record has 'ask'; pass --prompt-field text"),
        (
            [{"text": "a", "outputs": [{"text": "b"}]}],
            {"text_field": "text"},
            r"matches more than one field.*outputs\[\].text",
        ),
        ([LOGLIKELIHOOD_SAMPLE], {}, "log-likelihood scores"),
        ("id,text\n1,one\n", {}, "no line is a JSON object"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:1\n", {}, "Git LFS pointer"),
        (b"PK\x03\x04\x00\x00", {}, "a binary file"),
        ('{"text": "a"}'.encode("utf-16"), {}, "UTF-16"),
    ],
)
def test_reader_raises_on_unskippable_errors(tmp_path, content, fields, error_pattern):
    with pytest.raises(PropMeError, match=error_pattern) as error_info:
        read_generations(write_file(tmp_path, "a.jsonl", content), ReadDiagnostics(skip_bad_records=True), **fields)
    assert "--skip-bad-records" not in str(error_info.value)


@pytest.mark.parametrize("fields", [{}, {"text_field": "content"}])
@pytest.mark.parametrize(
    "bad_record",
    [FAILED_REQUEST, make_batch_record("b", make_choices([None], "message")), make_batch_record("b", {"choices": []})],
)
def test_request_without_reply_is_bad_record(tmp_path, bad_record, fields):
    path = write_file(tmp_path, "a.jsonl", [bad_record, make_batch_record("a", make_choices(["one"], "message"))])
    with pytest.raises(PropMeError, match=r"line 1: .*--skip-bad-records"):
        read_generations(path, **fields)
    diagnostics = ReadDiagnostics(skip_bad_records=True)
    assert ([g.text for g in read_generations(path, diagnostics, **fields)], diagnostics.skipped) == (["one"], 1)


def test_results_preserve_input_columns_and_positions(tmp_path, mixed_index):
    lines = [
        '{"request_id": "r0", "text": "a"}',
        "{broken",
        '{"request_id": "r2"}',
        '{"request_id": "r3", "text": "b"}',
    ]
    path = write_file(tmp_path, "a.jsonl", "\n".join(lines))
    assert (
        "Skipped 2"
        in run_script("simple_trace", *build_trace_flags(mixed_index, path, tmp_path), "--skip-bad-records").stderr
    )
    positions_and_columns = [
        (result["index"], result["row"], result["columns"]) for result in load_jsonl(tmp_path / "results.jsonl")
    ]
    assert positions_and_columns == [(0, 1, {"request_id": "r0"}), (3, 4, {"request_id": "r3"})]
    assert json.loads((tmp_path / "summary.json").read_text())["provenance"]["skipped_records"] == 2


def test_reader_accepts_prompt_id_and_domain_fields(tmp_path):
    path = write_file(tmp_path, "a.jsonl", [{"in": {"ask": "Why?", "n": 7}, "out": ["So."], "tags": ["x"]}])
    (generation,) = read_generations(
        path, text_field="out[0]", prompt_field="in.ask", id_field="in.n", domain_field="tags[0]"
    )
    assert (generation.text, generation.prompt, generation.prompt_id, generation.domain, generation.sample_idx) == (
        "So.",
        "Why?",
        7,
        "x",
        UNSET,
    )


def test_field_key_path_matches_jmespath():
    import jmespath

    rng = random.Random(0)

    def make_value(depth):
        kind = rng.choice(["text", "list", "object"]) if depth else "text"
        if kind == "list":
            return [make_value(depth - 1) for _ in range(rng.randrange(3))]
        return {key: make_value(depth - 1) for key in rng.sample("abc", 2)} if kind == "object" else rng.random()

    for _ in range(2000):
        record = {"a": make_value(3)}
        path = "a" + "".join(rng.choices([".a", ".b", "[0]", "[-1]", "[1]"], k=rng.randint(1, 3)))
        assert Field(path).get(record) == jmespath.search(path, record)


def test_trace_rejects_csv_results_path(tmp_path, mixed_index):
    flags = build_trace_flags(mixed_index, write_file(tmp_path, "a.json", ["one"]), tmp_path, results="out.csv")
    assert "findings table" in get_script_error("simple_trace", *flags)


def test_trace_accepts_tables_and_rejects_path_strings(tmp_path, mixed_index, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index, columns = propme.Index(mixed_index), {"request_id": [4, 5], "reply": ["one", "two"]}
    path, table = write_file(tmp_path, "log.csv", "request_id,reply\n4,one\n5,two\n"), pyarrow.table(columns)
    for source in (table, table.to_pandas(), columns, table.to_pylist(), Path("log.csv")):
        traces = propme.trace(index, source)
        assert [(t.generation, str(t.columns["request_id"])) for t in traces] == [("one", "4"), ("two", "5")]
    with pytest.raises(PropMeError, match=r"pass Path\('log.csv'\).*\['log.csv'\]"):
        propme.trace(index, path.name)
    assert propme.trace(index, [path.name])[0].generation == "log.csv"


@pytest.mark.parametrize(
    ("name", "content", "text_field"),
    [
        ("a.txt", "One?\nTwo?\n", None),
        ("a.json", ["One?", "Two?"], None),
        ("a.csv", "My prompts\n\nNo.;Prompt\n1;One?\n2;Two?\nTotal;\n", None),
        ("a.jsonl", [{"ask": {"q": "One?"}}, {"ask": {"q": "Two?"}}], "ask.q"),
    ],
)
def test_read_prompts_supports_generation_formats(tmp_path, name, content, text_field):
    prompts = read_prompts(PromptFile(write_file(tmp_path, name, content), text_field=text_field), ReadDiagnostics())
    assert [(prompt.prompt_id, prompt.text) for prompt in prompts] == [(0, "One?"), (1, "Two?")]


def test_reader_is_invariant_to_file_format(tmp_path):
    rows = [('A "first", text\nin two lines', 0), ("Blåbær; 🦉", 1), ("", 2)]
    records = [{"text": text, "prompt_id": prompt_id} for text, prompt_id in rows]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    completions = [{"completion": text, "prompt_id": prompt_id} for text, prompt_id in rows]
    nested = {"config": {"model": "m"}, "results": {"set": {"a": completions[:1], "b": completions[1:]}}}
    files = {
        "windows.jsonl": lines.encode("utf-8-sig"),
        "lines.json.gz": gzip.compress(lines.encode()),
        "list.json": json.dumps(records, indent=1).encode(),
        "nested.json": json.dumps(nested).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name, delimiter in (("comma.csv", ","), ("danish.csv", ";"), ("tabs.tsv", "\t")):
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows([["My run"], ["Text", "Prompt ID"], *rows])
    for path in tmp_path.iterdir():
        assert [(g.text, g.prompt_id) for g in read_generations(path)] == rows, path
    assert [g.domain for g in read_generations(tmp_path / "nested.json")] == list("abb")


@pytest.mark.parametrize(
    ("name", "content", "error_pattern"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe6"}', "line 2: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a", "id": 1}', "line 2: no field 'text' .it has 'body', 'id'"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "line 1: found a JSON array"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "'text' is null, not a string"),
        ("a.json", b'[{"completion": "a"}, {"error": "timeout"}]', "item 2: the request failed"),
        ("a.json", b'{"format_version": 99, "config": {}, "results": {}}', "upgrade PropMe"),
        ("a.csv", b"text\nOne\nHello, world\n", "line 3: more cells than columns"),
        ("a.csv", b'text\n"never closed\nmore\n', "line 2: invalid quoting"),
    ],
)
def test_reader_error_includes_location(tmp_path, name, content, error_pattern):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PropMeError, match=error_pattern):
        read_generations(tmp_path / name)
