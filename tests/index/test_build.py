"""Index building: corpus formats, invalid input, and compatibility with infini-gram's builder."""

import bz2
import datetime
import gzip
import json
import lzma
import math
import resource
from collections import Counter

import corpora
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from corpora import read_directory
from helpers import get_script_error, needs_infini_gram, run_script, save_jsonl
from process_helpers import run_forked, run_with_limit
from xopen import xopen

import propme
from propme import PropMeError
from propme.corpus import chunks
from propme.index.build.builder import BuildOptions, build_index
from propme.readers import streams

TEXTS = ["Blåbær 🦉 østers\nline two", "", "x", 'a "quoted", \0 text']
RECORDS = [{"text": text, "id": position} for position, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def decode_documents(index):
    return [index.tokenizer.decode(index.document(position).ids) for position in range(index.documents)]


def write_zstd(path):
    with xopen(path, "wb", threads=0) as file:
        file.write(LINES)


CORPUS_FORMATS = {
    "a.jsonl": LINES,
    "windows.JSONL": b"\xef\xbb\xbf\r\n" + LINES.replace(b"}\n", b"}\r\n \r\n").rstrip(),
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "a.json.gz": gzip.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.zst": write_zstd,
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path, row_group_size=1),
}


@pytest.mark.parametrize("chunk_bytes", [10, 1 << 20])
@pytest.mark.parametrize("name", CORPUS_FORMATS)
def test_build_reads_every_corpus_format(tmp_path, byte_level, monkeypatch, name, chunk_bytes):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (chunk_bytes, chunk_bytes))
    data = tmp_path / "my data [v1]"
    (data / ".cache").mkdir(parents=True)
    content = CORPUS_FORMATS[name]
    if callable(content):
        content(data / name)
    else:
        (data / name).write_bytes(content)
    extras = {"README.md": "A long description. " * 999, "dataset_info.json": "{}", ".cache/a.jsonl": '{"text": "no"}'}
    for extra, content in extras.items():
        (data / extra).write_text(content)
    report = build_index([data], tmp_path / "index", BuildOptions(str(byte_level), cpus=1))
    index = propme.Index(tmp_path / "index")
    assert decode_documents(index) == TEXTS
    assert [index.describe_document(n)[1:] for n in range(4)] == [(n, name) for n in range(4)]
    assert [index.shards[0].read_metadata(n)["linenum"] for n in range(4)] == (
        [1, 3, 5, 7] if "windows" in name else [0, 1, 2, 3]
    )
    assert [path.name for path in report.skipped_files] == ["README.md", "dataset_info.json"]


def test_build_reads_text_and_source_files(tmp_path, byte_level):
    files = {
        "a.txt": b"\xef\xbb\xbfone\r\ntwo",
        "sub/b.py": b"x = 1\n",
        "c.md": b"# Title",
        "d.png": b"\x89",
        "package.json": b"{}",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    for _ in range(2):  # On the second iteration, the corpus directory contains the index.
        index = propme.build_index(tmp_path, tmp_path / "index", byte_level)
        assert decode_documents(index) == ["one\r\ntwo", "# Title", "x = 1\n"]
    assert index.document(2).id == "sub/b.py"


def test_build_preserves_metadata_without_key_collisions(tmp_path, byte_level):
    fields = {
        "id": 0,
        "ok": True,
        "none": None,
        "deep": {"æ": [1, 2**70]},
        "doc_ix": 99,
        "path": "p",
        "match_tier": "x",
    }
    save_jsonl(
        tmp_path / "data/a.jsonl",
        [{"text": "one two three four", "nan": math.nan, **fields}, {"text": "ok \ud83d cut"}],
    )
    dated_record = {"text": "dated", "id": None, "url": "u", "added": datetime.date(2024, 5, 6)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([dated_record]), tmp_path / "data/b.parquet")
    result = run_script(
        "build_index", "--data-dir", "data", "--save-dir", "index", "--tokenizer", byte_level, cwd=tmp_path
    )
    assert "Replaced 1 lone surrogate" in result.stderr
    index = propme.Index(tmp_path / "index")
    metadata = index.document(0).metadata
    assert math.isnan(metadata.pop("nan"))
    assert metadata == fields
    assert (index.document(1).id, decode_documents(index)[1]) == (1, "ok \ufffd cut")
    assert (index.document(2).id, index.document(2).metadata["added"]) == ("u", "2024-05-06")
    document = propme.trace(index, "one two three four")[0].spans[0].docs[0]
    assert (document.id, document.doc_ix, document.source, document.match_tier) == (0, 0, "a.jsonl", "exact_full_raw")


def test_build_uses_uint32_for_large_vocabulary(tmp_path):
    vocabulary = {f"w{position}": position for position in range(70_000)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    index = corpora.build_test_index(["w1 w65535 w69999 w65535 w3 w4", "w65535"], tmp_path, tmp_path / "tokenizer.json")
    assert (index.shards[0].token_width, index.documents, index.count("w65535")) == (4, 2, 3)
    assert propme.trace(index, "w65535 w69999 w65535 w3")[0].full_match


def test_build_and_trace_respect_file_descriptor_limit(tmp_path, byte_level, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for position in range(300):
        save_jsonl(tmp_path / f"data/{position:03}.jsonl", [{"text": f"this is document number {position} of many"}])
    save_jsonl(tmp_path / "texts.jsonl", [{"text": "is document number 299 of"}] * 130)
    limit = psutil.Process().num_fds() + 60  # A forked process inherits the open descriptors.
    for command in (
        ["build_index", "--data-dir", "data", "--save-dir", "index", "--tokenizer", byte_level, "--shards", 40],
        ["simple_trace", "--index-dir", "index", "--dataset", "texts.jsonl"],
    ):
        result = run_with_limit(resource.RLIMIT_NOFILE, limit, *command)
        assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "simpletrace_summary.json").read_text())["full_exact_match_doc_ids"] == [299]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 5: invalid JSON"),
        ("a.jsonl", LINES + b'{"text": "\xe6"}', "line 5: not UTF-8"),
        ("a.jsonl", LINES + b'{"body": "x"}', "line 5: no field 'text' (it has 'body')"),
        ("a.jsonl", LINES + b'{"text": ["x"]}', "line 5: 'text' is [\"x\"], not a string"),
        ("a.jsonl.gz", gzip.compress(LINES * 9)[:-20], "truncated or corrupt"),
        ("a.jsonl.xz", lzma.compress(LINES)[:-9], "truncated or corrupt"),
        ("a.jsonl.zst", b"(\xb5/\xfd\x00X\x11\x02\x00 not all there", "truncated or corrupt"),
        ("a.parquet", b"PAR1", "not readable as Parquet"),
        ("a.txt", b"ok\n\xff", "line 2: not UTF-8"),
        ("a.jsonl", b"\n", "has 0 document"),
        ("a.png", b"", "found no"),
    ],
)
def test_build_rejects_invalid_corpus_and_recovers(tmp_path, byte_level, monkeypatch, name, content, message):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (40, 40))
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_bytes(content)
    with pytest.raises(PropMeError) as error:
        propme.build_index(tmp_path / "data", tmp_path / "index", byte_level, cpus=1)
    assert message in str(error.value)
    with pytest.raises(PropMeError, match=r"unfinished|does not exist"):
        propme.Index(tmp_path / "index")
    (tmp_path / "data" / name).unlink()
    (tmp_path / "data/a.jsonl").write_bytes(LINES)
    assert decode_documents(propme.build_index(tmp_path / "data", tmp_path / "index", byte_level, cpus=1)) == TEXTS


def test_build_rejects_oversized_record(tmp_path, byte_level, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(PropMeError, match="line 2: exceeds 1 MiB"):
        corpora.build_test_index(["short", "long " * 300_000], tmp_path, byte_level)


def test_build_skip_bad_records_and_overwrite_flags(tmp_path, byte_level):
    (tmp_path / "a.jsonl").write_bytes(LINES + b"{broken\n[1]\n")
    flags = ["--data-dir", tmp_path / "a.jsonl", "--tokenizer", byte_level, "--save-dir", tmp_path / "index"]
    assert "--skip-bad-records" in get_script_error("build_index", *flags)
    assert "Skipped 2 bad record" in run_script("build_index", *flags, "--skip-bad-records").stderr
    assert "up to date" in run_script("build_index", *flags, "--skip-bad-records").stderr
    original_files = read_directory(tmp_path / "index")
    (tmp_path / "a.jsonl").write_bytes(LINES * 2)
    assert "--overwrite" in get_script_error("build_index", *flags)
    assert "already contains" in get_script_error("build_index", *flags, "--save-dir", tmp_path, "--overwrite")
    assert read_directory(tmp_path / "index") == original_files
    run_script("build_index", *flags, "--overwrite")
    assert decode_documents(propme.Index(tmp_path / "index")) == TEXTS * 2


def test_unigram_probabilities_match_token_counts(tmp_path, mixed_index, mixed_documents, byte_level):
    index, path = propme.Index(mixed_index), tmp_path / "unigrams.json"
    assert "Most frequent" in run_script("compute_unigrams", "--index-dir", mixed_index, "--output-path", path).stdout
    counts = Counter(token for text in mixed_documents for token in index.tokenizer.encode(text).tolist())
    total, written = counts.total() + len(mixed_documents), json.loads(path.read_text())
    assert {int(k): (v["prob"], v["log_prob"]) for k, v in written.items()} == {
        token: (count / total, math.log(count / total)) for token, count in counts.items()
    }
    texts = corpora.sample_queries(mixed_documents, 20, seed=0)
    assert list(propme.trace(index, texts, unigram_path=path)) == list(propme.trace(index, texts))
    with pytest.raises(PropMeError, match="another corpus"):
        propme.trace(corpora.build_test_index(mixed_documents[1:], tmp_path, byte_level), texts, unigram_path=path)


@needs_infini_gram
def test_build_output_matches_infini_gram(tmp_path, mixed_documents):
    from infini_gram import indexing
    from infini_gram.engine import InfiniGramEngine

    save_jsonl(tmp_path / "data/a.jsonl", [{"text": text, "id": n} for n, text in enumerate(mixed_documents)])
    flags = ["--data_dir", tmp_path / "data", "--tokenizer", "gpt2", "--cpus", "1", "--mem", "2", "--add_metadata"]
    flags += ["--add_unigram", "--ulimit", "256", "--version", "4", "--token_dtype", "u16", "--save_dir"]
    result = run_forked(indexing.main, ["indexing", *flags, tmp_path / "infini_gram"])
    assert result.returncode == 0, result.stderr
    run_script("build_index", *flags, tmp_path / "propme")
    infini_gram_files, propme_files = read_directory(tmp_path / "infini_gram"), read_directory(tmp_path / "propme")
    assert len(infini_gram_files) == 6
    assert infini_gram_files == {name: propme_files[name] for name in infini_gram_files}

    texts, index = corpora.sample_queries(mixed_documents, 30, seed=0), propme.Index(tmp_path / "infini_gram", "gpt2")
    assert list(propme.trace(index, texts)) == list(propme.trace(propme.Index(tmp_path / "propme"), texts))
    library = InfiniGramEngine(str(tmp_path / "propme"), eos_token_id=0)
    assert library.count(index.tokenizer.encode(" of the").tolist())["count"] == index.count(" of the") > 0
    assert json.loads(library.get_doc_by_ix(3)["metadata"])["metadata"] == {"id": 3}
