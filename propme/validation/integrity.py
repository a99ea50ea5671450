"""Check the consistency of an index's files, by sample or in full. The first defect raises PropMeError."""

import zlib
from collections.abc import Iterator

import numpy as np

from propme.config.tracing import MAX_GENERATION_TOKENS
from propme.index import Index
from propme.index.build.sparse_index import extract_keys
from propme.index.layout import INFINI_GRAM_SORT_DEPTH_BYTES, Manifest, build_corruption_error
from propme.index.memory_map import map_file
from propme.index.shard import KEY_STRIDE, Shard
from propme.index.token_counts import count_tokens_by_search, load_shard_counts
from propme.runtime.jit import HASH_MULTIPLIER, int64, kernel, load_int64
from propme.runtime.parallel import map_in_threads
from propme.runtime.terminal import create_progress_bar

_SAMPLED_RANKS, _SAMPLED_DOCUMENTS = 200_000, 2_000  # Totals across all shards.
_RANKS_PER_BLOCK = 1 << 20
_THREAD_COUNT = 16


def verify_index(index: Index, full: bool, seed: int) -> Iterator[str]:
    """Verify each shard of `index`, exhaustively if `full`, and yield a status line for it.

    Opening the index has already checked the file sizes and the tokenizer.
    """
    rng = np.random.default_rng(seed)
    manifests = dict(zip(index.absolute_directories, index.manifests, strict=True))
    for open_shard in index.shards:
        shard = Shard(open_shard.directory, open_shard.suffix, random_access=not full)
        manifest = manifests[open_shard.directory]
        vocabulary_size = len(index.tokenizer.token_bytes)
        # The longest query, in bytes.
        depth = MAX_GENERATION_TOKENS * shard.token_width if manifest else INFINI_GRAM_SORT_DEPTH_BYTES
        documents, ranks = (
            range(count) if full else np.unique(rng.integers(count, size=-(-size // len(index.shards)))).tolist()
            for count, size in ((shard.document_count, _SAMPLED_DOCUMENTS), (shard.token_count, _SAMPLED_RANKS))
        )
        if full and manifest:
            _verify_checksums(shard, manifest)
        _verify_documents(shard, documents, vocabulary_size)
        _verify_suffix_array(shard, ranks, depth)
        if shard.get_path("unigram").exists():
            counts = load_shard_counts(shard, vocabulary_size)
            counts_match = not full or np.array_equal(counts, count_tokens_by_search(shard, vocabulary_size))
            shard.check_file(counts_match, "unigram", "is inconsistent with the suffix array")
        yield f"{shard.get_path('table')}: {len(documents):,} documents and {len(ranks):,} ranks are valid"


def _verify_checksums(shard: Shard, manifest: Manifest) -> None:
    for file_stem in ("tokenized", "metadata"):
        path = shard.get_path(file_stem)
        checksum = zlib.crc32(map_file(path, random_access=False).data)
        shard.check_file(checksum == manifest.checksums[path.name], file_stem, "does not match its manifest checksum")


def _verify_documents(shard: Shard, documents: range | list[int], vocabulary_size: int) -> None:
    separator = b"\xff" * shard.token_width
    for document in documents:
        start = shard.offsets[document]
        is_at_separator = (
            start % shard.token_width == 0 and shard.text[start : start + shard.token_width].tobytes() == separator
        )
        is_ascending = document == 0 or shard.offsets[document - 1] < start
        shard.check_file(
            is_at_separator and is_ascending, "offset", f"does not point at the separator of document {document}"
        )
        in_vocabulary = shard.get_document_tokens(document).max(initial=0) < vocabulary_size
        shard.check_file(in_vocabulary, "tokenized", f"has an id outside the vocabulary in document {document}")
        shard.read_metadata(document)


def _verify_suffix_array(shard: Shard, ranks: range | list[int], depth: int) -> None:
    sparse_index_path = shard.sparse_index_path

    def verify_block(block: range | list[int]) -> np.ndarray:
        block_ranks = np.arange(block.start, block.stop) if isinstance(block, range) else np.array(block)
        pointers = shard.get_pointers(block_ranks)
        previous_pointers = shard.get_pointers(np.maximum(block_ranks - 1, 0))
        all_pointers = np.concatenate([pointers, previous_pointers])
        is_in_bounds = all_pointers.min() >= 0 and all_pointers.max() < len(shard.text)
        is_valid = is_in_bounds and not (all_pointers % shard.token_width).any()
        shard.check_file(is_valid, "table", f"has an invalid pointer between ranks {block[0]:,} and {block[-1]:,}")
        inversion_index = _find_first_inversion(
            shard.text, previous_pointers[block_ranks > 0], pointers[block_ranks > 0], depth
        )
        shard.check_file(inversion_index < 0, "table", f"is out of order near rank {block_ranks[inversion_index]:,}")
        if sparse_index_path:
            rows = block_ranks[block_ranks % KEY_STRIDE == 0] // KEY_STRIDE
            expected = extract_keys(shard.text, pointers[block_ranks % KEY_STRIDE == 0])
            if not np.array_equal(shard.sparse_index[rows], expected):
                raise build_corruption_error(sparse_index_path, f"is inconsistent with {shard.get_path('table')}")
        # Multiset hash: the sum over all ranks is 0 for a permutation of the positions, and almost never otherwise.
        return (_hash_integers(pointers) - _hash_integers(block_ranks * shard.token_width)).sum(keepdims=True)

    block_size = _RANKS_PER_BLOCK if isinstance(ranks, range) else _SAMPLED_RANKS // 256
    blocks = [ranks[start : start + block_size] for start in range(0, len(ranks), block_size)]
    checksum = np.zeros(1, np.uint64)
    with create_progress_bar("Checking", len(ranks), "rank") as bar:
        for block, block_checksum in zip(blocks, map_in_threads(verify_block, blocks, _THREAD_COUNT), strict=True):
            checksum += block_checksum
            bar.update(len(block))
    if len(ranks) == shard.token_count:
        shard.check_file(not checksum[0], "table", "is not a permutation of the positions")


def _hash_integers(values: np.ndarray) -> np.ndarray:
    mixed = values.astype(np.uint64) * HASH_MULTIPLIER
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


@kernel
def _find_first_inversion(text: np.ndarray, previous_pointers: np.ndarray, pointers: np.ndarray, depth: int) -> int:
    """Return the index of the first pair of suffixes that is out of order within `depth` bytes, or -1.

    text: uint8[size] content of the token file.
    previous_pointers, pointers: int64[n] byte offsets of each pair. Equal pointers count as out of order.
    """
    address = int64(text.ctypes.data)
    for pair in range(len(pointers)):
        first, second = previous_pointers[pair], pointers[pair]
        size, lcp = min(depth, len(text) - max(first, second)), 0
        while lcp + 8 <= size and load_int64(address + first + lcp) == load_int64(address + second + lcp):
            lcp += 8
        while lcp < size and text[first + lcp] == text[second + lcp]:
            lcp += 1
        is_inverted = text[first + lcp] > text[second + lcp] if lcp < size else size < depth and first < second
        if first == second or is_inverted:
            return pair
    return -1
