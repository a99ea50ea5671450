"""Shared fixtures: tokenizers, corpora and indexes."""

import signal

import corpora
import pytest
from dask_cluster import cluster  # noqa: F401 (a fixture)
from helpers import run_script, save_jsonl

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROPME_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def trained_tokenizers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizers")
    styles = ("byte-level", "sentencepiece", "multiword")
    return {style: corpora.train_tokenizer(style, directory / f"{style}.json") for style in styles}


@pytest.fixture(params=["byte-level", "sentencepiece"])
def either_tokenizer(request, trained_tokenizers):
    return trained_tokenizers[request.param]


@pytest.fixture(scope="session")
def byte_level(trained_tokenizers):
    return trained_tokenizers["byte-level"]


@pytest.fixture(scope="session")
def mixed_documents():
    return [text for kind in ("prose", "code", "danish") for text in corpora.get_texts(kind)]


@pytest.fixture(scope="session")
def mixed_index(tmp_path_factory, mixed_documents, byte_level):
    """The directory of an index of prose, code and Danish, next to its `corpus.jsonl`."""
    return corpora.build_test_index(mixed_documents, tmp_path_factory.mktemp("mixed"), byte_level).directories[0]


@pytest.fixture(scope="session")
def mixed_generations(tmp_path_factory, mixed_documents):
    texts = [*corpora.sample_queries(mixed_documents, 297, seed=1), "", "twice", "twice"]
    records = [{"text": text, "prompt_id": n // 3, "sample_idx": n % 3} for n, text in enumerate(texts)]
    return save_jsonl(tmp_path_factory.mktemp("generations") / "generations.jsonl", records)


@pytest.fixture(scope="module")
def small_chunks():
    """Split corpora into chunks of 64 KiB in all tests of a module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("propme.corpus.chunks._CHUNK_BYTES_RANGE", (64 << 10, 64 << 10))
        yield


@pytest.fixture(scope="session")
def large_corpus(tmp_path_factory, mixed_documents):
    """A corpus of 2 MB, which has more than 20 chunks with `small_chunks`."""
    records = [{"text": f"{copy} {text}"} for copy in range(5) for text in mixed_documents]
    return save_jsonl(tmp_path_factory.mktemp("large") / "corpus.jsonl", records)


@pytest.fixture(scope="session")
def large_index(large_corpus, byte_level):
    directory = large_corpus.with_name("index")
    run_script(
        "build_index", "--data-dir", large_corpus, "--tokenizer", byte_level, "--shards", 4, "--save-dir", directory
    )
    return directory
