"""An index opened by a relative path is unaffected by a change of working directory."""

import shutil

import corpora
import pytest

import propme

DOCUMENT = "The keeper of the northern lighthouse wound the clockwork every four hours."
TEXTS = [DOCUMENT] * 70  # Two batches, so that two workers start.


@pytest.fixture
def project(tmp_path, monkeypatch, byte_level):
    """A working directory with a PropMe index, and external indexes with and without a stored tokenizer."""
    built_index = corpora.build_test_index([DOCUMENT], tmp_path, byte_level)
    for name in ("without_tokenizer", "with_tokenizer"):
        corpora.write_foreign_index(tmp_path / name, [[built_index.document(0).ids.tolist()]])
    shutil.copy(byte_level, tmp_path / "tokenizer.json")
    shutil.copy(byte_level, tmp_path / "with_tokenizer/tokenizer.json")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("directory", "tokenizer", "tokenizer_name"),
    [
        ("index", None, "byte-level.json"),
        ("without_tokenizer", "tokenizer.json", "tokenizer.json"),
        ("with_tokenizer", None, "with_tokenizer/tokenizer.json"),
    ],
)
def test_relative_index_path_survives_chdir(project, monkeypatch, directory, tokenizer, tokenizer_name):
    index = propme.Index(directory, tokenizer)
    monkeypatch.chdir("elsewhere")
    traces = propme.trace(index, TEXTS, num_workers=2)
    assert [trace.full_match for trace in traces] == [True] * 70
    provenance = traces.summary()["provenance"]
    assert provenance["index"]["directories"] == [directory]
    assert provenance["tokenizer"]["name"].endswith(tokenizer_name)
    assert str(project) not in provenance["tokenizer"]["name"]


def test_index_ignores_same_named_directory_after_chdir(project, monkeypatch, byte_level):
    corpora.build_test_index(["Spring tides follow the moon."], project / "elsewhere", byte_level)
    index = propme.Index("index")
    monkeypatch.chdir("elsewhere")
    assert propme.trace(index, DOCUMENT)[0].full_match
    index.remap()
    assert index.count(DOCUMENT) == 1
    assert {path.parent for path in index.list_files()} == {project / "index"}
