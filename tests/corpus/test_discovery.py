"""Each file in a corpus directory is read, is a known sidecar, or raises an error."""

import gzip

import corpora
import pytest

from propme import PropMeError
from propme.config.indexing import BuildOptions
from propme.corpus.discovery import detect_formats, find_files
from propme.corpus.schemas import NamedFields
from propme.scan.corpus import Corpus

RECORD = b'{"text": "The heron stood in the reeds."}\n'
RECORDS = {"train.jsonl": RECORD * 999}
SOURCE_TREE = {f"{name}.py": b"print('loading')\n" * 999 for name in "abcd"}
MODEL = {
    "model/config.json": b'{"model_type": "gpt2"}',
    "model/model.safetensors": bytes(8),
    "model/merges.txt": b"a b",
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def list_data_files(*sources, excluded=()):
    return {file.name for file in detect_formats(find_files(sources, excluded).files, NamedFields(), None)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("letter.pdf", b"%PDF"),
        ("more.tar", b"x"),
        ("more.dat", b"x"),
        ("support_chat.log", b"user: hello"),
        ("notice.docx", b"x"),
        ("tickets.csv", b"id,body\n1,The heron\n"),
        ("latin1.csv", "text\nBlåbær\n".encode("latin1")),
        ("turns.csv", b"kind,body\nquestion,Who?\nanswer,Nobody\n"),
        (".more.jsonl", RECORD),
        (".old/more.txt", b"The heron"),
        (".old/more", b"The heron"),
        ("model/notes.pdf", b"%PDF"),
    ],
)
def test_unread_file_of_any_size_raises_until_excluded(tmp_path, name, content):
    write_files(tmp_path, RECORDS | MODEL | {name: content})
    with pytest.raises(PropMeError, match=f"{name}.*--exclude"):
        list_data_files(tmp_path)
    assert list_data_files(tmp_path, excluded=[tmp_path / name]) == {"train.jsonl"}


@pytest.mark.parametrize("name", ["spec.pdf", "fixture.dat", "tokens.npy"])
def test_binary_file_in_source_tree_raises(tmp_path, name):
    write_files(tmp_path, SOURCE_TREE | {name: bytes(8)})
    with pytest.raises(PropMeError, match=f"{name}.*--exclude"):
        list_data_files(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["packages.json", "state.json", "match_stats.json", "notice_2021.md", "license-terms.md", "a.sql", "model/a.json"],
)
def test_data_with_sidecar_like_name_is_read(tmp_path, name):
    write_files(tmp_path, RECORDS | MODEL | {name: RECORD})
    assert list_data_files(tmp_path) == {"train.jsonl", name}


def test_arrow_cache_is_a_sidecar_only_next_to_dataset_info(tmp_path):
    write_files(tmp_path, RECORDS | {"cache-1.arrow": b"x", "a/cache-2.arrow": b"x", "a/dataset_info.json": b"{}"})
    assert [file.name for file in find_files([tmp_path]).files] == ["cache-1.arrow", "train.jsonl"]


def test_known_sidecars_are_skipped(tmp_path):
    reported_files = dict.fromkeys(["LICENSE-MIT", "SHA256SUMS", "load.py", ".env", ".ci/a.yml", "slurm-1.out"], b"x")
    reported_files |= {"_SUCCESS": b"", "state.json": b'{"step": 1}'}
    ignored_files = dict.fromkeys([".git/HEAD", ".gitattributes", "._train.jsonl", ".draft-1/new.jsonl"], RECORD)
    write_files(tmp_path, RECORDS | reported_files | ignored_files)
    files, skipped = find_files([tmp_path])
    assert ([file.name for file in files], {file.name for file in skipped}) == (["train.jsonl"], set(reported_files))


def test_olmo_metadata_is_a_sidecar(tmp_path):
    write_files(tmp_path, {"part-0.npy": bytes(8), "part-0.csv.gz": gzip.compress(b"0,4,doc-1,s3://a,1\n4,9,b,c,2\n")})
    assert [file.name for file in find_files([tmp_path]).files] == ["part-0.npy"]


def test_named_hidden_directory_and_unknown_file_are_read(tmp_path):
    write_files(tmp_path, RECORDS | {".old/more.jsonl": RECORD, "more.dat": RECORD})
    assert list_data_files(tmp_path, tmp_path / ".old", tmp_path / "more.dat") == {
        "train.jsonl",
        "more.jsonl",
        "more.dat",
    }


@pytest.mark.parametrize("target", ["unmounted", "part2"])
def test_broken_link_raises_until_excluded(tmp_path, target):
    write_files(tmp_path, RECORDS)
    (tmp_path / "part2").symlink_to(target)
    with pytest.raises(PropMeError, match="part2 is a broken link"):
        list_data_files(tmp_path)
    assert list_data_files(tmp_path, excluded=[tmp_path / "part2"]) == {"train.jsonl"}


@pytest.mark.parametrize("name", ["more.jsonl", "more.txt", "raw/more.csv"])
def test_scan_rejects_index_directory_with_data(tmp_path, byte_level, name):
    (directory,) = corpora.build_test_index(["The indexed text"], tmp_path, byte_level).directories
    write_files(directory, {name: RECORD})
    with pytest.raises(PropMeError, match=f"both an index and .*{name}"):
        Corpus([directory], None, BuildOptions())
    corpus = Corpus([directory], None, BuildOptions(exclude=str(directory / name)))
    assert [file.path.name for file in corpus.files] == ["tokenized.0"]
