"""Suffix sorting against a naive reference sort."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import naive
import numpy as np
import pytest

from propme.index.build.shards import write_suffix_array
from propme.index.sort import blockwise, difference_cover, multikey, pointers, prefix_doubling, suffix_sort

pytestmark = pytest.mark.kernels

SYMBOLS = [0, 1, 256, 257, 65534]  # Byte order differs from numeric order, and 0 equals the padding.


def generate_token_file(rng, width):
    """Return a token file of duplicate, near-duplicate and periodic documents, many longer than `PERIOD`."""
    symbols = rng.sample(SYMBOLS + [65536, 1 << 24] * (width == 4), rng.randint(1, 4))
    documents = [rng.choices(symbols, k=rng.randint(0, 400)) for _ in range(rng.randint(1, 3))]
    documents.append(rng.choices(symbols, k=rng.choice([1, 2, 3, 64, 128])) * rng.randint(1, 5))
    documents.append([rng.choice(symbols) if rng.random() < 0.01 else token for token in documents[0]])
    return naive.build_token_file(rng.choices(documents, k=rng.randint(1, 14)), width)


def compute_suffix_order(path, width, thread_count):
    return np.concatenate([bucket.pointers for bucket in suffix_sort.sort_suffixes(path, width, thread_count)]) // width


def build_naive_suffix_data(data, width):
    """Return the `SuffixData` for `data`, with sample ranks from the naive sort."""
    rank_by_position = {token: rank for rank, token in enumerate(naive.build_suffix_array(data, width))}
    ranks = [
        rank_by_position[token]
        for token in sorted(rank_by_position)
        if token % difference_cover.PERIOD in difference_cover.COVER
    ]
    packed = b"".join(rank.to_bytes(3, "little") for rank in ranks)
    text, packed = (
        np.frombuffer(buffer + bytes(difference_cover.TEXT_PADDING), np.uint8).copy() for buffer in (data, packed)
    )
    return difference_cover.SuffixData(text, len(data), width, packed, 3)


def test_difference_cover_contains_every_difference():
    differences = {
        (first - second) % difference_cover.PERIOD
        for first in difference_cover.COVER
        for second in difference_cover.COVER
    }
    assert differences == set(range(difference_cover.PERIOD))


@pytest.mark.parametrize("layout", ["single_bucket", "many_buckets", "many_buckets_int64"])
@pytest.mark.parametrize("width", [2, 4])
def test_sort_suffixes_matches_naive_sort(tmp_path, monkeypatch, width, layout):
    if "many" in layout:
        monkeypatch.setattr(blockwise, "get_bucket_size", lambda tokens: 64)
        monkeypatch.setattr(prefix_doubling, "_SEGMENT_BITS", 3)
        monkeypatch.setattr(suffix_sort, "_MIN_BLOCK_BYTES", 1)
        monkeypatch.setattr(suffix_sort, "_CONVERSION_BATCH_SIZE", 50)
    if "int64" in layout:
        monkeypatch.setattr(suffix_sort, "_MAX_UINT32_SAMPLE_SIZE", 0)
        for module in (suffix_sort, blockwise):
            monkeypatch.setattr(module, "get_pointer_width", lambda size: 5)
    for seed in range(25):
        rng = random.Random(seed)
        (tmp_path / "tokens").write_bytes(data := generate_token_file(rng, width))
        order = compute_suffix_order(tmp_path / "tokens", width, rng.choice([1, 2, 5]))
        assert order.tolist() == naive.build_suffix_array(data, width), seed


@pytest.mark.parametrize("width", [2, 4])
def test_comparison_kernels_match_byte_comparison(width):
    for seed in range(15):
        rng = random.Random(seed)
        data = generate_token_file(rng, width)
        suffixes, all_pointers = build_naive_suffix_data(data, width), np.arange(0, len(data), width)
        expected = sorted(all_pointers.tolist(), key=lambda pointer: data[pointer:])
        merge_sorted, multikey_sorted = all_pointers.copy(), all_pointers.copy()
        difference_cover.merge_sort_groups(suffixes, merge_sorted, np.array([[0, len(all_pointers), 0]]))
        multikey.sort_pointers(suffixes, multikey_sorted)
        assert merge_sorted.tolist() == multikey_sorted.tolist() == expected, seed

        splitters = expected[:: rng.randint(1, 200)]
        bucket_indices = difference_cover.find_buckets(
            suffixes, merge_sorted, difference_cover.build_splitters(suffixes, np.array(splitters))
        )
        assert bucket_indices.tolist() == (np.isin(expected, splitters).cumsum() - 1).tolist(), seed

        size = difference_cover.PERIOD * width
        periods = [data[pointer : pointer + size].ljust(size, b"\0") for pointer in expected]
        is_group_start = [first != second for first, second in itertools.pairwise(periods)]
        assert difference_cover.mark_group_starts(suffixes, merge_sorted).tolist() == is_group_start, seed


@pytest.mark.parametrize("size", [4, 5, 6])
def test_packed_integers_support_over_32_bits(size):
    rng = np.random.default_rng(size)
    values, bucket_indices = rng.integers(256**size, size=300), rng.integers(4, size=300)
    counts = np.zeros(3, np.int64)
    blockwise.add_counts(bucket_indices, counts)
    assert counts.tolist() == [bucket_indices.tolist().count(bucket) for bucket in range(3)]
    block = pointers.allocate_packed(counts[1] + counts[2], size)
    pointers.scatter_to_buckets(values, bucket_indices, np.array([-1, 0, counts[1], -1]), block, size)
    expected = [*values[bucket_indices == 1].tolist(), *values[bucket_indices == 2].tolist()]
    assert block.tobytes() == b"".join(value.to_bytes(size, "little") for value in expected)
    assert pointers.unpack_integers(block, size).tolist() == expected
    assert pointers.pack_integers(np.array(expected), size).tobytes() == block.tobytes()


@pytest.mark.parametrize("key_bits", [None, 60])
def test_prefix_doubling_matches_naive_sort(monkeypatch, key_bits):
    """With 60-bit keys, the key and index of a group of a few hundred suffixes exceed 64 bits."""
    refine = prefix_doubling._PrefixDoublingSorter.refine_groups
    monkeypatch.setattr(
        prefix_doubling._PrefixDoublingSorter,
        "refine_groups",
        lambda self, depth, bits: refine(self, depth, key_bits or bits),
    )
    for seed in range(10):
        data = generate_token_file(random.Random(seed), 2)
        tokens = np.frombuffer(data, ">u2").astype(int)
        order = np.argsort(tokens).astype(np.uint32)
        marks = (np.diff(tokens[order], prepend=-1) != 0).astype(np.uint8)
        with ThreadPoolExecutor(2) as executor:
            ranks = prefix_doubling.rank_suffixes(order, marks, 1, 2, executor)
        assert np.argsort(ranks).tolist() == naive.build_suffix_array(data, 2), seed


@pytest.mark.parametrize(
    ("size", "pointer_width"), [(2, 1), (4, 1), (254, 1), (256, 1), (258, 2), (65_536, 2), (65_538, 3)]
)
def test_write_suffix_array_at_pointer_width_boundaries(tmp_path, monkeypatch, size, pointer_width):
    monkeypatch.setattr(blockwise, "_MIN_BUCKET_SIZE", 1000)
    data = naive.build_token_file([random.Random(size).choices(SYMBOLS, k=size // 2 - 1)], 2)
    (tmp_path / "tokens").write_bytes(data)
    write_suffix_array(tmp_path / "tokens", tmp_path / "table", tmp_path / "keys", 2, thread_count=2)
    pointers_by_prefix = {data[pointer : pointer + 64]: pointer for pointer in range(0, size, 2)}
    assert len(pointers_by_prefix) == size // 2  # The prefixes are distinct, so they determine the order.
    prefixes = sorted(pointers_by_prefix)
    entries = [pointers_by_prefix[prefix].to_bytes(pointer_width, "little") for prefix in prefixes]
    assert (tmp_path / "table").read_bytes() == b"".join(entries)
    assert (tmp_path / "keys").read_bytes()[16:] == b"".join(prefix[:16].ljust(16, b"\0") for prefix in prefixes[::64])


@pytest.mark.parametrize("token", [0, 7])
def test_buckets_are_balanced_for_repeated_token(tmp_path, token):
    (tmp_path / "tokens").write_bytes(naive.build_token_file([[token] * 400_000], 2))
    buckets = [bucket.pointers for bucket in suffix_sort.sort_suffixes(tmp_path / "tokens", 2, thread_count=64)]
    assert np.array_equal(np.concatenate(buckets) // 2, np.arange(400_000, -1, -1))
    assert max(map(len, buckets)) < 2 * blockwise.get_bucket_size(400_000)
