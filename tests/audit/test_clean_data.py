"""--clean-output writes each format without the given documents, and never over an input."""

import gzip
import json
from pathlib import Path

import pyarrow.parquet
import pytest
from helpers import save_jsonl
from xopen import xopen

import propme
from propme.audit.clean_data import plan_clean_paths, stage_clean_data
from propme.config.indexing import BuildOptions
from propme.errors import PropMeError
from propme.runtime.fs import atomic_outputs
from propme.scan.corpus import Corpus

# The parts of each file. A part that starts with "-" is removed, and its text has the word "drop".
FILES = {
    "a.jsonl": ['{"text":  "blå"}\r\n', "\n", '-{"text": "drop"}\n', "bad\n", '{ "text": "\\u00e5", "n": NaN}'],
    "a.ndjson": ['-{"text": "drop"}\n', '{"text": "keep"}\n', '-{"text": "drop"}'],
    "lines.json": ['{"text": "keep"}\n', '-{"text": "drop"}\n'],
    "middle.json": ['\ufeff[\n {"text": "a ] , ["}', '-,\n {"text": "drop"}', ' ,\n {"text": "b", "n": 1.50}\n]\n'],
    "ends.json": ["[", '-{"text": "drop"}, ', '{"text": "keep"}', '-, {"text": "drop"}', "]"],
    "all.json": ["[ ", '-{"text": "drop"}', " ]"],
    "a.csv": ["\ufeffid,text\r\n", '1,"a\r\n""b"""\r\n', '-2,"drop\n\n3,this"\r\n', "\r\n", "4,keep"],
    "title.csv": ["Tickets\n", "text;;n\n", '-"drop, all";"x\ny";1\n', "keep;;2\n", "-drop;;3\n", ";Total;6\n"],
    "a.tsv": ["id\ttext\n", '-1\t"drop it\n', '2\t"keep" it\n'],
}


@pytest.fixture
def clean(tmp_path, byte_level):
    """A function that writes `sources` to `output` without the documents that have the word "drop"."""

    def clean(sources, output, before_writing=lambda: None):
        index = propme.build_index(sources, tmp_path / "index", byte_level, cpus=1, skip_bad_records=True)
        texts = [index.tokenizer.decode(index.document(doc_ix).ids) for doc_ix in range(index.documents)]
        before_writing()
        files = Corpus(sources, byte_level, BuildOptions(skip_bad_records=True)).files
        with atomic_outputs() as outputs:
            doc_ixs = {doc_ix for doc_ix, text in enumerate(texts) if "drop" in text}
            stage_clean_data(files, plan_clean_paths(files, output, sources), index, doc_ixs, outputs)
        return output

    return clean


@pytest.mark.parametrize("name", FILES)
def test_kept_bytes_are_unchanged(clean, tmp_path, name):
    (tmp_path / name).write_bytes("".join(part.removeprefix("-") for part in FILES[name]).encode())
    (tmp_path / name).chmod(0o600)
    output = clean([tmp_path / name], tmp_path / f"clean-{name}")
    assert output.read_bytes().decode() == "".join(part for part in FILES[name] if not part.startswith("-"))
    assert output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("suffix", "magic"), [("", b"{"), (".gz", b"\x1f\x8b"), (".zstd", b"\x28\xb5"), (".xz", b"\xfd7z"), (".bz2", b"BZ")]
)
def test_output_name_selects_compression(clean, tmp_path, suffix, magic):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "drop"}\n{"text": "keep"}\n'))
    output = clean([tmp_path / "a.jsonl.gz"], tmp_path / f"clean.jsonl{suffix}")
    assert output.read_bytes().startswith(magic)
    with xopen(output, "rb") as file:
        assert file.read() == b'{"text": "keep"}\n'


def test_parquet_keeps_schema_and_codec(clean, tmp_path):
    texts = ["keep 0", "drop", "drop", "drop", "keep 4"]
    table = pyarrow.table({"text": texts, "n": pyarrow.array(range(5), pyarrow.int8())}, metadata={"origin": "test"})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2, compression="zstd")
    output = clean([tmp_path / "a.parquet"], tmp_path / "clean.parquet")
    assert pyarrow.parquet.read_table(output).equals(table.take([0, 4]), check_metadata=True)
    assert pyarrow.parquet.read_metadata(output).row_group(0).column(0).compression == "ZSTD"


def test_directory_keeps_its_layout(clean, tmp_path):
    save_jsonl(tmp_path / "data/a/train.jsonl", [{"text": "drop"}, {"text": "keep a"}])
    save_jsonl(tmp_path / "data/b/train.jsonl", [{"text": "keep b"}, {"text": "drop"}])
    output = clean([tmp_path / "data"], tmp_path / "clean")
    contents = {str(path.relative_to(output)): json.loads(path.read_text()) for path in output.rglob("*.*")}
    assert contents == {"a/train.jsonl": {"text": "keep a"}, "b/train.jsonl": {"text": "keep b"}}


def test_data_that_differs_from_index_is_rejected(clean, tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [{"text": "drop"}, {"text": "keep"}])
    with pytest.raises(PropMeError, match="not those of the index"):
        clean([path], tmp_path / "clean.jsonl", lambda: save_jsonl(path, [{"text": "keep"}, {"text": "drop"}]))
    assert not (tmp_path / "clean.jsonl").exists()


@pytest.mark.parametrize(
    ("sources", "output", "message"),
    [
        (["a/x.jsonl"], "a/x.jsonl", "is also an input"),
        (["a/x.jsonl"], "link.jsonl", "is also an input"),
        (["a/x.jsonl"], "a", "is also an input"),
        (["a"], "a/clean", "into the input"),
        (["a/x.jsonl"], "clean.csv", "the same extension"),
        (["a/x.jsonl", "b/y.jsonl"], "clean.jsonl", "name a directory"),
        (["a/x.jsonl", "b/x.jsonl"], "clean", "two data files of one name"),
        (["notes.txt"], "clean.txt", "is none of them"),
    ],
)
def test_unwritable_output_is_rejected(tmp_path, monkeypatch, byte_level, sources, output, message):
    monkeypatch.chdir(tmp_path)
    for name in ("a/x.jsonl", "b/x.jsonl", "b/y.jsonl", "notes.txt"):
        save_jsonl(tmp_path / name, [{"text": "keep"}])
    Path("link.jsonl").symlink_to("a/x.jsonl")
    paths = [*map(Path, sources)]
    with pytest.raises(PropMeError, match=message):
        plan_clean_paths(Corpus(paths, byte_level, BuildOptions()).files, Path(output), paths)
