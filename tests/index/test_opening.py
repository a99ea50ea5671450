"""Opening external indexes, and rejecting corrupt or mismatched ones."""

import json
import shutil
from collections import Counter
from itertools import pairwise

import corpora
import numpy as np
import pytest
from corpora import write_foreign_index
from helpers import run_script

import propme
from propme import Index, PropMeError
from propme.index.search.numba_engine import CompiledEngine
from propme.index.shard import Shard
from propme.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def texts():
    return [text[:700] for text in corpora.get_texts("prose")[:24]]


def encode_texts(texts, tokenizer):
    return [ids.tolist() for ids in map(load_tokenizer(tokenizer).encode, texts)]


@pytest.mark.parametrize(("width", "pointer_width"), [(2, None), (2, 4), (2, 5), (4, 8), (4, None)])
def test_index_opens_external_shards_in_multiple_directories(tmp_path, either_tokenizer, texts, width, pointer_width):
    ids = encode_texts(texts, either_tokenizer)
    first = write_foreign_index(
        tmp_path / "stable offset [1]/a", [[document_ids] for document_ids in ids[:12]], width, pointer_width
    )
    second = write_foreign_index(tmp_path / "b", [ids[12:]], width, pointer_width, suffixes=[""])
    index = Index([first, second], either_tokenizer)
    order = [*sorted(range(12), key=str), *range(12, 24)]
    assert [index.document(n).ids.tolist() for n in range(24)] == [ids[n] for n in order]
    document = propme.trace(index, texts[10][100:400])[0].spans[0].docs[0]
    assert (document.id, document.doc_ix, document.source, document.match_tier) == (2, 2, "", "exact_full_raw")
    assert sorted(index.iter_shuffled_documents(1)) == list(range(24)) != list(index.iter_shuffled_documents(1))


def test_build_keys_uses_cache_for_read_only_index(tmp_path, byte_level, texts):
    directory = write_foreign_index(tmp_path / "index", [encode_texts(texts, byte_level)])
    directory.chmod(0o555)
    samples, original_files = corpora.sample_queries(texts, 30, seed=0), corpora.read_directory(directory)
    expected_traces = list(propme.trace(Index(directory, byte_level), samples))
    run_script("build_keys", "--index-dir", directory, "--tokenizer-model", byte_level)
    index = Index(directory, byte_level)
    assert len(index.shards[0].sparse_index)
    assert list(propme.trace(index, samples)) == expected_traces
    assert corpora.read_directory(directory) == original_files


def test_index_rejects_wrong_tokenizer_or_version(tmp_path, trained_tokenizers, texts, mixed_index):
    names = [*map(str, trained_tokenizers.values()), "openai-community/gpt2", "EleutherAI/pythia-70m"]
    for position, correct_tokenizer in enumerate(names):
        directory = write_foreign_index(tmp_path / str(position), [encode_texts(texts, correct_tokenizer)])
        assert Index(directory, correct_tokenizer).documents == 24
        for wrong_tokenizer in set(names) - {correct_tokenizer}:
            with pytest.raises(PropMeError, match=f"{wrong_tokenizer} is not the tokenizer"):
                Index(directory, wrong_tokenizer)
        reversed_directory = write_foreign_index(
            tmp_path / f"v5-{position}", [[ids[::-1] for ids in encode_texts(texts, correct_tokenizer)]]
        )
        with pytest.raises(PropMeError, match="version 5"):
            Index(reversed_directory, correct_tokenizer)
    with pytest.raises(PropMeError, match="which differs from openai-community/gpt2"):
        Index(mixed_index, "gpt2")
    other_index = corpora.build_test_index(texts, tmp_path, trained_tokenizers["sentencepiece"])
    with pytest.raises(PropMeError, match="use one tokenizer"):
        Index([mixed_index, *other_index.directories])
    with pytest.raises(PropMeError, match="given twice"):
        Index([mixed_index, mixed_index / "../index"])


def test_index_rejects_tokenizer_that_fails_on_few_documents(tmp_path, trained_tokenizers, byte_level, texts):
    """Three of 24 documents have another tokenizer's ids, so a round trip preserves about 90% of the n-grams."""
    documents = encode_texts(texts[:21], byte_level) + encode_texts(texts[21:], trained_tokenizers["sentencepiece"])
    with pytest.raises(PropMeError, match=r"a round trip preserves (8[6-9]|9[0-4])%"):
        Index(write_foreign_index(tmp_path / "index", [documents]), byte_level)


def test_index_rejects_tokenizer_that_cannot_be_checked(tmp_path, byte_level):
    with pytest.raises(PropMeError, match="cannot check"):
        Index(write_foreign_index(tmp_path / "index", [[[], [70], []]]), byte_level)


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-24]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file_stem", ["tokenized", "table", "offset", "metadata", "metaoff", "unigram", "keys"])
def test_index_rejects_corrupt_file(tmp_path, mixed_index, mixed_documents, file_stem, corruption, has_manifest):
    directory = shutil.copytree(mixed_index, tmp_path / "index")
    if not has_manifest:
        (directory / "manifest.json").unlink()
    CORRUPTIONS[corruption](directory / f"{file_stem}.0")
    if corruption == "missing" and (file_stem == "keys" or (file_stem == "unigram" and not has_manifest)):
        assert propme.trace(Index(directory), mixed_documents[0][:200])[0].full_match
    else:
        with pytest.raises(PropMeError, match=str(directory)):
            propme.trace(Index(directory), mixed_documents[0][:200])


@pytest.mark.parametrize("fill_byte", [0x00, 0x30, 0xFF])
def test_corrupt_key_never_changes_search_results(tmp_path, byte_level, texts, fill_byte):
    documents = encode_texts(texts, byte_level)
    directory = corpora.build_test_index(texts, tmp_path, byte_level).directories[0]
    pairs = Counter(pair for ids in documents for pair in pairwise(ids))
    query = np.array(list(pairs)).ravel()
    spans = np.arange(0, len(query), 2)[:, None] + [0, 2]
    valid_keys, expected_ends = (directory / "keys.0").read_bytes(), Index(directory).find_match_ends(query)
    error_hints = set()
    for start in range(16, len(valid_keys), 16):
        (directory / "keys.0").write_bytes(valid_keys[:start] + bytes([fill_byte]) * 16 + valid_keys[start + 16 :])
        try:
            engine = CompiledEngine([Shard(directory, ".0")])
            assert np.diff(engine.find_ranges(query, spans)).ravel().tolist() == list(pairs.values())
            assert np.array_equal(engine.find_match_ends(query, np.array([0, len(query)])), expected_ends)
        except PropMeError as error:
            error_hints.add(str(error).rpartition("; ")[2])
    assert error_hints == {"delete it and run build_keys.py", "run verify_index.py --full to identify it"}


def test_index_rejects_missing_shard_and_newer_format(tmp_path, byte_level, texts, mixed_index):
    ids = encode_texts(texts, byte_level)
    with pytest.raises(PropMeError, match=r"shards \[0, 2\]"):
        Index(write_foreign_index(tmp_path / "gap", [ids, ids], suffixes=[".0", ".2"]), byte_level)
    missing_shard_directory = write_foreign_index(tmp_path / "rest", [ids], suffixes=[".1"])
    assert Index([tmp_path / "gap", missing_shard_directory], byte_level).documents == 72
    manifest = shutil.copytree(mixed_index, tmp_path / "index") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(PropMeError, match="upgrade PropMe"):
        Index(manifest.parent)


def test_search_rejects_query_beyond_sort_depth(tmp_path, byte_level, texts, monkeypatch):
    monkeypatch.setattr("propme.index.index.INFINI_GRAM_SORT_DEPTH_BYTES", 100)
    index = Index(write_foreign_index(tmp_path / "index", [encode_texts([texts[0], *texts], byte_level)]), byte_level)
    assert propme.trace(index, texts[5])[0].full_match
    with pytest.raises(PropMeError, match="exceeds infini-gram's sort depth"):
        propme.trace(index, texts[0])


def test_index_requires_contiguous_shard_directories(tmp_path, byte_level, texts):
    ids = encode_texts(texts[:12], byte_level)
    for position, document_ids in enumerate(ids):
        write_foreign_index(tmp_path / str(position), [[document_ids]])
    index = Index(tmp_path, byte_level)
    assert [index.document(n).ids.tolist() for n in range(index.documents)] == ids
    shutil.rmtree(tmp_path / "4")
    with pytest.raises(PropMeError, match="some shards are missing"):
        Index(tmp_path, byte_level)


def test_index_reads_legacy_csv_metadata(tmp_path, byte_level, texts):
    directory = write_foreign_index(tmp_path / "index", [encode_texts(texts[:2], byte_level)])
    lines = [b"Owls, barn,wiki/00.jsonl,0\n", b",wiki/01.jsonl,7\n"]
    (directory / "metadata.0").write_bytes(b"".join(lines))
    (directory / "metaoff.0").write_bytes(np.array([0, len(lines[0])], "<u8").tobytes())
    index = Index(directory, byte_level)
    assert [index.describe_document(n)[1:] for n in range(2)] == [("Owls, barn", "wiki/00.jsonl"), (1, "wiki/01.jsonl")]


def test_index_rejects_one_byte_tokens(tmp_path, byte_level):
    directory = write_foreign_index(tmp_path / "index", [[list(b"some bytes"), list(b"and more")]], width=1)
    with pytest.raises(PropMeError, match="one-byte tokens"):
        Index(directory, byte_level)
