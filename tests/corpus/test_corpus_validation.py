"""An index build reads the whole corpus, or raises an error that describes the invalid input."""

import gzip
import json

import corpora
import pyarrow
import pyarrow.parquet
import pytest
from helpers import get_script_error, load_jsonl, run_script, save_jsonl

import propme
from propme import PropMeError
from propme.corpus import chunks
from propme.prompts import document_sampling

RECORD_LINE = b'{"text": "The heron stood in the reeds."}\n'
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
SIDECAR_FILES = {"README.md": b"About this data set. " * 99, "load.py": b"print('loading')\n" * 99}


@pytest.fixture
def build_index(tmp_path, byte_level):
    def build_from_files(files, **options):
        (tmp_path / "data").mkdir(exist_ok=True)
        for name, content in files.items():
            path = tmp_path / "data" / name
            path.write_bytes(content) if isinstance(content, bytes) else save_jsonl(path, content)
        return propme.build_index(tmp_path / "data", tmp_path / "index", byte_level, cpus=1, **options)

    return build_from_files


def decode_documents(index):
    return [index.tokenizer.decode(index.document(doc_index).ids) for doc_index in range(index.documents)]


def test_index_stores_turn_spans(build_index):
    turns = [{"from": "human", "value": "Blåbær 🦉?"}, {"from": "gpt", "value": "Yes.\n\nTwo."}]
    index = build_index(
        {
            "a.jsonl": [{"system": "Be brief.", "conversations": turns, "id": "c"}],
            "b.jsonl": [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"instruction": "Hi", "output": "Ho"}],
            "c.jsonl": [{"text": "Plain.", "prompt": "Only", "completion": "metadata"}],
            "d.jsonl": [{"system": "Sing.", "messages": [{"role": "user", "content": "La"}]}],
        }
    )
    texts = decode_documents(index)
    assert texts == ["Be brief.\n\nBlåbær 🦉?\n\nYes.\n\nTwo.", "Add.\n\n1 2\n\n3", "Hi\n\nHo", "Plain.", "Sing.\n\nLa"]
    assert [[(turn.role, texts[n][turn.start : turn.end]) for turn in index.turns(n)] for n in range(5)] == [
        [("system", "Be brief."), ("user", "Blåbær 🦉?"), ("assistant", "Yes.\n\nTwo.")],
        [("user", "Add.\n\n1 2"), ("assistant", "3")],
        [("user", "Hi"), ("assistant", "Ho")],
        [],
        [("system", "Sing."), ("user", "La")],
    ]
    assert index.document(0).metadata == {"id": "c"}


def test_command_reports_schema(tmp_path, byte_level):
    save_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "Hello"}]}])
    flags = ["--data-dir", tmp_path / "a.jsonl", "--save-dir", tmp_path / "index", "--tokenizer", byte_level]
    assert "as chat messages" in run_script("build_index", *flags).stderr
    assert "up to date" in run_script("build_index", *flags, "--skip-bad-records").stderr
    assert "--overwrite" in get_script_error("build_index", *flags, "--text-field", "messages[0].role")


def test_spreadsheet_headers_are_case_insensitive(build_index):
    index = build_index({"a.csv": b'ID;Text;Source\r\nh1;"The\r\nheron";Birds\r\n'})
    assert (decode_documents(index), index.describe_document(0)[1:]) == (["The\r\nheron"], ("h1", "Birds"))


def test_named_id_and_source_fields_have_no_fallback(build_index):
    records = [{"text": "a", "id": "no", "source": "no", "m": {"key": 7, "set": "web"}, "lang": "da"}]
    records.append({"text": "b", "id": "no", "source": "no"})
    index = build_index({"a.jsonl": records}, id_field="m.key", source_field=["m.set", "lang"])
    assert [index.describe_document(n)[1:] for n in range(2)] == [(7, "web/da"), (1, "a.jsonl")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no known schema; pass --text-field doc.body ('The heron'), or --text-field title ('Birds')"),
        ({"text_field": "doc.text"}, "no record has the field 'doc.text'; pass --text-field doc.body"),
        ({"text_field": ["title", "bdy"]}, "no record has the field 'bdy'"),
        ({"text_field": "doc"}, "no record has text in 'doc'"),
        ({"text_field": "title", "source_field": "src"}, "--source-field title"),
    ],
)
def test_build_rejects_unknown_field_before_writing(build_index, tmp_path, options, message):
    with pytest.raises(PropMeError) as error:
        build_index({"a.jsonl": [{"title": "Birds", "doc": {"body": "The heron"}}]}, skip_bad_records=True, **options)
    assert message in str(error.value)
    assert "--skip-bad-records" not in str(error.value)
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SIDECAR_FILES | {"a.warc.wet.gz": gzip.compress(b"WARC/1.0")}, "a web archive"),
        (SIDECAR_FILES | {"a.tar": b"x" * 99, "small.jsonl": RECORD_LINE}, "unpack it"),
        (SIDECAR_FILES | {"train.bin": bytes(99)}, "with no .idx"),
        ({"README.md": b"About " * 99, "train.dat": b"x" * 99}, "no known format"),
        ({"README.md": b"About", "page.png": b"x"}, "found no"),
        *(
            (SIDECAR_FILES | {name: LFS_POINTER}, "Git LFS pointer")
            for name in ("a.txt", "a.parquet", "a.jsonl.gz", "a.npy")
        ),
        ({"a.jsonl": RECORD_LINE * 9, "letter": RECORD_LINE}, "letter has no known format"),
        ({"a.jsonl": RECORD_LINE * 9, "letter.pdf": RECORD_LINE}, "a formatted document"),
        ({"a.txt": b"Long " * 99, "b.jsonl": b'{"body": "The heron"}'}, "--text-field body"),
        *(
            ({"a.npy": bytes(size), "b.jsonl": RECORD_LINE}, r"a\.npy may contain the tokens of .*b\.jsonl")
            for size in (8, 998)
        ),
        ({"a.npy": bytes(998), "b.txt": b"The heron"}, "may contain the tokens of"),
        ({"a.txt": b"\x89PNG\0\0\0\xff"}, "is a binary file"),
        ({"a.jsonl": b"\x89PNG\0\0\0\xff"}, "is a binary file"),
        ({"a.txt": "Blåbær".encode("latin1")}, "not UTF-8"),
        ({"a.csv": b"text,body\n,The heron\n"}, "every document of the corpus is empty"),
        (
            {"a.jsonl": RECORD_LINE, "a.jsonl.gz": gzip.compress(RECORD_LINE)},
            r"a\.jsonl and .*a\.jsonl\.gz differ only in compression",
        ),
    ],
)
def test_build_rejects_unreadable_or_duplicate_files(build_index, files, message):
    with pytest.raises(PropMeError, match=message) as error:
        build_index(files)
    assert "--skip-bad-records" not in str(error.value)


def test_index_reports_skipped_records_and_files(build_index, tmp_path):
    files = {"licenses.jsonl": RECORD_LINE * 3 + b"{cut\n", "more.csv": b"text\nAnother\n", "state.json": b'{"n": 1}'}
    files |= {"a.png": b"x" * 14, "twin.jsonl": RECORD_LINE}
    index = build_index(files, skip_bad_records=True, exclude=tmp_path / "data/twin.jsonl")
    assert decode_documents(index) == [*[json.loads(RECORD_LINE)["text"]] * 3, "Another"]
    examples = ["twin.jsonl", "a.png", "state.json"]
    assert index.left_out == {"skipped_records": 1, "passed_over_files": 3, "examples": examples}
    with pytest.raises(PropMeError, match="no such file or directory"):
        build_index({}, exclude="misspelled.jsonl")


@pytest.mark.parametrize("file_text", ["Tiny", "A story that outweighs the records. " * 9])
@pytest.mark.parametrize("options", [{}, {"text_field": "body"}, {"id_field": "body"}])
def test_build_reads_mixed_record_and_text_files(build_index, file_text, options):
    index = build_index({"a.jsonl": [{"text": "Short", "body": "Short"}], "story.txt": file_text.encode()}, **options)
    assert decode_documents(index) == ["Short", file_text]


def test_build_reads_large_source_file_with_records(build_index):
    dump = "INSERT INTO birds VALUES ('heron');\n" * 9999
    assert decode_documents(build_index({"a.jsonl": RECORD_LINE, "dump.sql": dump.encode()})) == [
        json.loads(RECORD_LINE)["text"],
        dump,
    ]


def test_build_reads_all_source_tree_text_files(build_index):
    tree = {f"{name}.py": b"print('loading')\n" * 99 for name in "abcd"}
    other_files = {".env": b"KEY=1", "Makefile": b"all:", "e.json": b'{"indent": 4}', "g.csv": b"n,m\n1,2\n"}
    index = build_index(tree | other_files | {"f.json": b"[" + RECORD_LINE + b"]", "h.png": bytes(8)})
    expected = [*map(bytes.decode, (tree | other_files).values()), json.loads(RECORD_LINE)["text"]]
    assert sorted(decode_documents(index)) == sorted(expected)
    assert index.left_out["examples"] == ["h.png"]


@pytest.mark.parametrize("source_flag", ["--index-dir", "--corpus"])
def test_trace_finds_leak_in_minority_file_type(build_index, tmp_path, byte_level, source_flag):
    texts = corpora.get_texts("prose")
    build_index({"a.jsonl": [{"text": text} for text in texts[1:9]], "letter.txt": texts[0].encode()})
    source_arguments = (
        [tmp_path / "index"] if source_flag == "--index-dir" else [tmp_path / "data", "--tokenizer-model", byte_level]
    )
    dataset = save_jsonl(tmp_path / "written.jsonl", [{"text": texts[0][100:900]}])
    outputs = ["--results-output", tmp_path / "r.jsonl", "--summary-output", tmp_path / "s.json"]
    run_script("simple_trace", source_flag, *source_arguments, "--dataset", dataset, *outputs)
    (result,) = load_jsonl(tmp_path / "r.jsonl")
    assert [leak["id"] for leak in result["leaks"]] == ["letter.txt"]


@pytest.mark.parametrize("chunk_bytes", [5, 1 << 20])
def test_end_token_splits_only_txt_files(build_index, monkeypatch, chunk_bytes):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (chunk_bytes, chunk_bytes))
    index = build_index(
        {"a.py": b"end = '<|endoftext|>'", "b.txt": b"one\r\ntwo\n<|endoftext|>\nthree\n<|endoftext|>\n"}
    )
    assert decode_documents(index) == ["end = '<|endoftext|>'", "one\r\ntwo", "three"]
    assert [index.document(n).id for n in range(3)] == ["a.py", "b.txt#0", "b.txt#23"]
    assert index.shards[0].read_metadata(2)["linenum"] == 3


def test_build_preserves_all_parquet_metadata_types(tmp_path, byte_level):
    timestamp_type = pyarrow.timestamp("ms")
    columns = {
        "text": ["The heron"],
        "exact": pyarrow.array([10**18 + 1], pyarrow.timestamp("ns")),
        "far": pyarrow.array([10**15], timestamp_type),
        "deep": pyarrow.array([{"at": [10**15, 0]}], pyarrow.struct({"at": pyarrow.list_(timestamp_type)})),
        "mapped": pyarrow.array([[(1, 10**15)]], pyarrow.map_(pyarrow.int8(), timestamp_type)),
        "meta": pyarrow.array([[("pile_set_name", "Birds")]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
        "broken": pyarrow.array([b"\xff"]).view(pyarrow.string()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    document = propme.build_index(tmp_path / "a.parquet", tmp_path / "index", byte_level, cpus=1).document(0)
    assert (document.source, set(document.metadata)) == ("Birds", set(columns) - {"text"})
    assert (document.metadata["far"], document.metadata["mapped"]) == (10**15, [[1, 10**15]])
    assert document.metadata["deep"] == {"at": [10**15, "1970-01-01 00:00:00"]}


def test_exclude_sources_filters_and_validates_names(build_index, tmp_path, monkeypatch):
    monkeypatch.setattr(document_sampling, "_SOURCE_SAMPLE_SIZE", 10)  # The rare source is then found by a search.
    names = ["Code", "Birds"] * 2
    records = [
        {"text": text, "meta": {"pile_set_name": name}}
        for text, name in zip(corpora.get_texts("prose"), names, strict=False)
    ]
    short_records = [{"text": "x", "source": "Short", "note": "Cod"}] * 200
    build_index({"00.jsonl": [*records, *short_records, {"text": "x", "source": "Sjælden"}]})
    flags = ["--index-dir", tmp_path / "index", "--output-path", tmp_path / "p.jsonl", "--exclude-sources"]
    run_script("extract_prefixes", *flags, "Code", "Sjælden")
    assert {line["source"] for line in load_jsonl(tmp_path / "p.jsonl")} == {"Birds"}
    assert "no document has the source 'Cod'" in get_script_error("extract_prefixes", *flags, "Cod")
