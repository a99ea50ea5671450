"""The token counts of a shard: its `unigram.N` file, or the sizes of suffix array ranges."""

import numpy as np

from propme.index.search.engine import Engine, count_hits
from propme.index.search.numba_engine import CompiledEngine
from propme.index.shard import Shard


def count_tokens(engine: Engine, ids: np.ndarray) -> np.ndarray:
    """Return the count of each of the token `ids` in the shards of `engine`."""
    return count_hits(engine.find_ranges(ids, np.arange(len(ids))[:, None] + [0, 1]))


def count_tokens_by_search(shard: Shard, vocabulary_size: int) -> np.ndarray:
    """Return the count of each token id in `shard`, from the size of its suffix array range."""
    return count_tokens(CompiledEngine([shard]), np.arange(vocabulary_size))


def format_counts(shard: Shard, counts: np.ndarray) -> str:
    """Return the content of `unigram.N` in infini-gram's format, which includes the separator."""
    lines = [f"{token} {count}\n" for token, count in enumerate(counts.tolist()) if count]
    return "".join(lines) + f"{256**shard.token_width - 1} {shard.document_count}\n"


def load_shard_counts(shard: Shard, vocabulary_size: int) -> np.ndarray:
    """Return the token counts of `shard`: from `unigram.N` if it exists, or else by search."""
    path = shard.get_path("unigram")
    if not path.exists():
        return count_tokens_by_search(shard, vocabulary_size)
    shard.check_file(path.stat().st_size, "unigram", "is empty")
    counts = np.zeros(vocabulary_size, np.int64)
    try:
        columns = np.loadtxt(path, np.int64, ndmin=2).T
        ids = columns[0] if len(columns) == 2 else np.arange(len(columns[0]))
        in_vocabulary = ids < vocabulary_size
        counts[ids[in_vocabulary]] = columns[-1][in_vocabulary]
    except (ValueError, IndexError):
        shard.check_file(False, "unigram", "is corrupt")
    shard.check_file(
        counts.sum() == shard.token_count - shard.document_count, "unigram", "does not sum to the shard's token count"
    )
    return counts
