"""Shard planning, and early rejection of builds that exceed memory or disk space."""

import math
import random
import re
import resource
import shutil
import tracemalloc

import corpora
import numpy as np
import pytest
from helpers import save_jsonl

import propme
from propme import PropMeError
from propme.corpus import chunks
from propme.index.build import planning
from propme.index.sort import blockwise, suffix_sort

GIB = 2**30
FILE_COUNT = 200


@pytest.fixture
def build(tmp_path, byte_level, monkeypatch):
    """A function that indexes one single-chunk file per text. The default texts have 1,001 tokens each."""
    monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (1, 1))

    def build(texts=("\x01" * 1000,) * FILE_COUNT, **options):
        if not (tmp_path / "data").exists():
            for index, text in enumerate(texts):
                save_jsonl(tmp_path / f"data/{index:03}.jsonl", [{"text": text}])
        return propme.build_index(tmp_path / "data", tmp_path / "index", byte_level, cpus=1, **options)

    return build


def count_tokenized_chunks(directory):
    return len(list(directory.glob("index/.unfinished/part-*")))


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(("dtype", "bytes_per_token"), [("u16", 3), ("u32", 5)])
def test_plan_shards_minimizes_shard_count(tmp_path, mixed_documents, byte_level, monkeypatch, dtype, bytes_per_token):
    monkeypatch.setattr(planning, "_BASE_MEMORY_BYTES", 0)
    options = {"memory_gib": 40_000 * bytes_per_token / GIB, "token_dtype": dtype}
    index = corpora.build_test_index(mixed_documents, tmp_path, byte_level, **options)
    assert len(index.shards) == math.ceil(index.tokens / 40_000) > 1
    assert max(shard.token_count for shard in index.shards) <= 40_000
    with pytest.raises(PropMeError, match="raise --mem"):
        corpora.build_test_index(mixed_documents, tmp_path / "b", byte_level, shards=1, **options)


def test_sort_suffixes_respects_memory_per_token(tmp_path, monkeypatch):
    """Fixed-size buffers are scaled down. Half of the text is a duplicate, and 10% is a run of one token."""
    for name, value in {"_MIN_BLOCK_BYTES": 1, "_CONVERSION_BATCH_SIZE": 4096}.items():
        monkeypatch.setattr(suffix_sort, name, value)
    monkeypatch.setattr(blockwise, "get_bucket_size", lambda tokens: 4096)
    text = np.random.default_rng(0).zipf(1.3, 2_000_000).astype(np.uint16)
    text[:400_000] = 7
    for tokens in (1000, 4_000_000):  # The first iteration loads the kernels.
        np.tile(text, 2)[:tokens].tofile(tmp_path / "tokens")
        tracemalloc.start()
        count = sum(len(bucket.pointers) for bucket in suffix_sort.sort_suffixes(tmp_path / "tokens", 2, 1))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert count == tokens
    assert 2 * tokens < peak < 3 * tokens


def test_build_rejects_insufficient_shards_early(tmp_path, build, monkeypatch):
    monkeypatch.setattr(planning, "_BASE_MEMORY_BYTES", 0)
    with pytest.raises(PropMeError, match=r"about 200,200 tokens, .* in 2 shard.* omit --shards to get about 5"):
        build(shards=2, memory_gib=3 * 45_000 / GIB)
    assert count_tokenized_chunks(tmp_path) < FILE_COUNT // 8
    assert len(build(memory_gib=3 * 45_000 / GIB).shards) == 5


def test_memory_error_reports_sufficient_memory(build):
    with pytest.raises(PropMeError) as error:
        build(shards=1, memory_gib=0.001)
    assert len(build(shards=1, memory_gib=float(re.search(r"([\d.]+) GiB", str(error.value))[1])).shards) == 1


def test_build_accepts_skewed_corpus_at_memory_limit(build, monkeypatch):
    monkeypatch.setattr(planning, "_BASE_MEMORY_BYTES", 0)
    tokens = 40 * 1001 + 160 * 2
    assert build(["\x01" * 1000] * 40 + ["\x01"] * 160, shards=1, memory_gib=3 * tokens / GIB).tokens == tokens


def test_build_rejects_only_insufficient_disk_space(tmp_path, build, monkeypatch):
    usage, required_bytes = shutil.disk_usage(tmp_path), FILE_COUNT * 1001 * (2 + 2 + 3 + 0.25)

    def mock_disk_size(size):
        def get_free_bytes():
            return size - get_directory_size(tmp_path / "index")

        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=get_free_bytes()))

    mock_disk_size(required_bytes // 4)
    with pytest.raises(PropMeError, match=r"of disk, .* choose another --save-dir"):
        build()
    assert count_tokenized_chunks(tmp_path) < FILE_COUNT // 8
    mock_disk_size(required_bytes * 0.95)
    with pytest.raises(PropMeError, match="of disk"):
        build()
    # 500 bytes per chunk for metadata and part.json. Existing chunks are reused.
    mock_disk_size(required_bytes + FILE_COUNT * 500)
    assert build().tokens == FILE_COUNT * 1001


@pytest.mark.parametrize(
    "distribution", [lambda rng: 100, lambda rng: rng.paretovariate(0.7), lambda rng: rng.random() < 0.1]
)
def test_estimate_sum_lower_bound_never_exceeds_sum(distribution):
    for seed in range(100):
        rng = random.Random(seed)
        values = [int(distribution(rng)) for _ in range(300)]
        for count in (1, 2, 5, 10, 30, 100, 299):
            assert planning.estimate_sum(values[:count], 300).lower_bound <= sum(values), seed
        assert planning.estimate_sum(values, 300) == (sum(values), sum(values))


def test_budget_fits_common_pile_in_four_shards():
    """The Common Pile has 463.6B tokens in about 2,000 chunks."""
    capacity = planning.BuildBudget(350 * GIB, 2, None).max_shard_tokens
    assert math.ceil(463.6e9 / capacity) == 4
    assert planning.estimate_sum([463_600_000_000 // 2000] * 30, 2000).lower_bound > 2 * capacity


def test_default_memory_respects_address_space_limit(monkeypatch):
    monkeypatch.setattr(planning, "get_usable_memory", lambda: 99 * GIB)
    monkeypatch.setattr(resource, "getrlimit", lambda limit_type: (100 * GIB, 100 * GIB))
    assert 50 * GIB < planning.BuildBudget(planning.get_default_memory(2), 2, None).max_shard_tokens * 7.25 < 99 * GIB


def test_build_deletes_stale_temp_before_disk_check(tmp_path, build, monkeypatch):
    temp_directory = tmp_path / "index/.unfinished/.draft-0123456789ab"
    temp_directory.mkdir(parents=True)
    (temp_directory / "table.0").write_bytes(bytes(100))
    existed_at_disk_check, usage = [], shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: existed_at_disk_check.append(temp_directory.exists()) or usage
    )
    build(["one document"])
    assert existed_at_disk_check == [False]
