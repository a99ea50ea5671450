"""Token files are read at their true width, and only after their tokenizer has been checked."""

import corpora
import numpy as np
import pytest
import tokenizers

import propme
from propme import PropMeError
from propme.config.indexing import BuildOptions
from propme.scan.corpus import Corpus

END_ID, START_ID = 0, 1


@pytest.fixture(scope="module")
def tokenizer_path(tmp_path_factory):
    """A tokenizer whose end token has id 0, as SmolLM2's does."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpora.get_texts("prose")[:9], 600, special_tokens=["<|endoftext|>", "<s>"])
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module")
def documents(tokenizer_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))
    return [tokenizer.encode(text[:400]).ids for text in corpora.get_texts("prose")[:9]]


def index_documents(path, tokenizer_path):
    index = propme.build_index(path, path.parent / "index", tokenizer_path, cpus=1)
    return [index.document(doc_index).ids.tolist() for doc_index in range(index.documents)]


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
def test_width_of_headerless_file_is_detected(tmp_path, tokenizer_path, documents, dtype):
    np.concatenate([[*ids, END_ID] for ids in documents]).astype(dtype).tofile(tmp_path / "a.npy")
    assert index_documents(tmp_path / "a.npy", tokenizer_path) == documents
    scanned = Corpus([tmp_path / "a.npy"], tokenizer_path, BuildOptions()).sample_documents(99)
    assert len(list(scanned)) == len(documents)


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "delimiter"), [(20240520, 1, "<u2", END_ID), (20240801, 7, "<u4", START_ID)]
)
def test_llmc_file_is_read(tmp_path, tokenizer_path, documents, magic, version, dtype, delimiter):
    ids = np.concatenate([[delimiter, *ids] for ids in documents]).astype(dtype)
    content = np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.tobytes()
    (tmp_path / "train.bin").write_bytes(content[:-4])
    with pytest.raises(PropMeError, match=f"its header specifies {len(content):,}"):
        index_documents(tmp_path / "train.bin", tokenizer_path)
    (tmp_path / "train.bin").write_bytes(content)
    assert index_documents(tmp_path / "train.bin", tokenizer_path) == documents


def test_tokenizer_check_without_sample_raises(tmp_path, tokenizer_path, documents):
    np.save(tmp_path / "a.npy", np.concatenate([[token, END_ID] for token in documents[0]]))
    with pytest.raises(PropMeError, match="cannot check that"):
        index_documents(tmp_path / "a.npy", tokenizer_path)


def test_short_documents_are_checked(tmp_path, tokenizer_path, documents):
    short_documents = [ids[:12] for ids in documents]
    np.save(tmp_path / "a.npy", np.concatenate([[*ids, END_ID] for ids in short_documents]))
    assert index_documents(tmp_path / "a.npy", tokenizer_path) == short_documents
    foreign_ids = np.random.default_rng(0).integers(2, 600, (200, 12))
    (tmp_path / "other").mkdir()
    np.save(tmp_path / "other/a.npy", foreign_ids)
    with pytest.raises(PropMeError, match="is not the tokenizer of"):
        index_documents(tmp_path / "other/a.npy", tokenizer_path)
