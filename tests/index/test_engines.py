"""Search engines against a brute-force reference, for each token width, pointer width and shard count."""

import itertools
import random

import naive
import numpy as np
import pytest
from corpora import write_foreign_index
from helpers import needs_infini_gram

from propme.index.build.sparse_index import ensure_sparse_index
from propme.index.search.engine import LEFT_TOKENS, RIGHT_TOKENS, count_hits, locate_hits
from propme.index.search.infini_gram_engine import InfiniGramEngine
from propme.index.search.numba_engine import CompiledEngine
from propme.index.shard import Shard
from propme.index.token_counts import count_tokens_by_search

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("engine_variant", ["compiled", "with keys", pytest.param("library", marks=needs_infini_gram)])
@pytest.mark.parametrize("seed", range(24))
def test_engine_matches_brute_force(tmp_path, engine_variant, seed):
    rng = random.Random(seed)
    width = rng.choice([2, 4])
    symbols = rng.sample([0, 1, 255, 256, 65534] + [65535, 65536] * (width == 4), rng.randint(2, 4))
    shards = [
        [rng.choices(symbols, k=rng.randint(0, rng.choice([3, 400]))) for _ in range(rng.randint(1, 5))]
        for _ in range(rng.choice([1, 1, 3]))
    ]
    documents = [ids for shard in shards for ids in shard]
    directory = write_foreign_index(tmp_path / "stable", shards, width, rng.choice([None, None, 2, 3, 5, 8]))
    for index in range(len(shards) * (engine_variant == "with keys")):
        ensure_sparse_index(Shard(directory, f".{index}"), thread_count=2)
    open_shards = [Shard(directory, f".{index}") for index in range(len(shards))]
    assert [(shard.token_width, bool(len(shard.sparse_index))) for shard in open_shards] == [
        (width, engine_variant == "with keys")
    ] * len(shards)
    engine = (InfiniGramEngine if engine_variant == "library" else CompiledEngine)(open_shards)

    for _ in range(3):
        query = [*rng.choices([*symbols, 9], k=rng.randint(0, 30)), *rng.choice(documents)[rng.randint(0, 9) :]]
        query += rng.choices(symbols, k=rng.randint(0, 9))
        ids = np.array(query, np.uint32)
        assert engine.find_match_ends(ids, np.array([0, len(ids)])).tolist() == naive.compute_match_ends(
            documents, query
        )
        text_offsets = [0, *sorted(rng.choices(range(len(query) + 1), k=3)), len(query)]
        assert engine.find_match_ends(ids, np.array(text_offsets)).tolist() == [
            start + match_end
            for start, end in itertools.pairwise(text_offsets)
            for match_end in naive.compute_match_ends(documents, query[start:end])
        ]
        for start in rng.sample(range(len(query)), min(4, len(query))):
            end = min(start + rng.randint(4, 12), len(query))
            left_tokens = rng.randint(0, 9)
            right_tokens = rng.randint(0, 40)
            expected = naive.find_sorted_hits(shards, query[start:end], width)
            ranges = engine.find_ranges(ids, np.array([(start, end)]))
            assert count_hits(ranges).tolist() == [len(expected)]
            hits = locate_hits(ranges, np.zeros(len(expected), np.int64), np.arange(len(expected)))
            hits[:, LEFT_TOKENS], hits[:, RIGHT_TOKENS] = left_tokens, right_tokens
            windows = engine.read_windows(hits)
            for index, (doc_ix, position) in enumerate(expected):
                assert (windows.doc_ixs[index], windows.left_context_lengths[index]) == (
                    doc_ix,
                    min(position, left_tokens),
                )
                tokens = windows.ids[windows.window_offsets[index] : windows.window_offsets[index + 1]]
                assert tokens.tolist() == documents[doc_ix][max(position - left_tokens, 0) : position + right_tokens]
    tokens = np.array([token for ids in shards[0] for token in ids], np.int64)
    assert np.array_equal(count_tokens_by_search(open_shards[0], 300), np.bincount(tokens, minlength=300)[:300])


def test_engine_reads_files_ending_at_page_boundary(tmp_path):
    document = random.Random(0).choices([1, 2], k=2047)
    shard = Shard(write_foreign_index(tmp_path / "index", [[document]]), ".0")
    assert len(shard.text) % 4096 == len(shard.suffix_array) % 4096 == 0
    query = [*document[-40:], 1, 2]
    assert CompiledEngine([shard]).find_match_ends(
        np.array(query), np.array([0, len(query)])
    ).tolist() == naive.compute_match_ends([document], query)
