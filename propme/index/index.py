"""The `Index` class: search and document access across the shards of one or more directories."""

import hashlib
import itertools
import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from propme.corpus.labels import describe_document, get_turn_spans
from propme.corpus.turns import TurnSpan
from propme.errors import PropMeError
from propme.formats.results import Label
from propme.index.layout import (
    INFINI_GRAM_SORT_DEPTH_BYTES,
    Manifest,
    check_shard_numbering,
    find_shard_directories,
    is_index_file,
    list_shard_suffixes,
    read_manifest,
)
from propme.index.search.decoding import WindowDecoder
from propme.index.search.engine import Engine, count_hits
from propme.index.search.infini_gram_engine import InfiniGramEngine
from propme.index.search.numba_engine import CompiledEngine
from propme.index.search.query import Query
from propme.index.search.substring import SubstringMatches, TokenizationEnumerator, find_substring
from propme.index.shard import Shard
from propme.index.token_counts import load_shard_counts
from propme.index.tokenizer_check import resolve_tokenizer
from propme.runtime.fingerprints import compute_fingerprint
from propme.text.tokenizer import is_local_tokenizer

EngineName = Literal["compiled", "infini-gram"]
_ENGINES: dict[EngineName, Callable[[list[Shard]], Engine]] = {
    "compiled": CompiledEngine,
    "infini-gram": InfiniGramEngine,
}


class StoredDocument(NamedTuple):
    """A document of an index. `length` is its total token count, and `ids` is the requested range of tokens."""

    doc_ix: int
    length: int
    ids: np.ndarray
    metadata: dict[str, Any]
    id: Label
    source: str


class Position(NamedTuple):
    """The location of a token in a document."""

    doc_ix: int
    offset: int  # In tokens, relative to the document's start.


class DocumentReader(ABC):
    """Access to documents by `doc_ix`, derived from their tokens and metadata lines."""

    @abstractmethod
    def get_document_tokens(self, doc_ix: int) -> np.ndarray:
        """Return the token ids of document `doc_ix`, without its separator."""

    @abstractmethod
    def get_metadata_line(self, doc_ix: int) -> dict[str, Any]:
        """Return the whole metadata line of document `doc_ix`, as docs/formats.md describes it."""

    def document(self, doc_ix: int, max_tokens: int | None = None, start: int = 0) -> StoredDocument:
        """Return document `doc_ix`, with up to `max_tokens` tokens from offset `start`."""
        ids = self.get_document_tokens(doc_ix)
        selected_ids = ids[start:][:max_tokens].astype(np.uint32)
        return StoredDocument(doc_ix, len(ids), selected_ids, *self.describe_document(doc_ix))

    def get_document_length(self, doc_ix: int) -> int:
        """Return the number of tokens in document `doc_ix`."""
        return len(self.get_document_tokens(doc_ix))

    def compute_document_digest(self, doc_ix: int) -> bytes:
        """Return a 128-bit hash of the tokens of document `doc_ix`, for detecting exact duplicates."""
        return hashlib.blake2b(self.get_document_tokens(doc_ix).data, digest_size=16).digest()

    def describe_document(self, doc_ix: int) -> tuple[dict[str, Any], Label, str]:
        """Return the metadata fields, id and source of document `doc_ix`."""
        return describe_document(self.get_metadata_line(doc_ix), doc_ix)

    def turns(self, doc_ix: int) -> list[TurnSpan]:
        """Return the conversation turns of document `doc_ix` in order, or an empty list for a plain document."""
        return get_turn_spans(self.get_metadata_line(doc_ix))


class Index(DocumentReader):
    """The shards in one or more `directories`, read as one corpus. Opening validates only a sample of each file.

    `tokenizer` is a Hub id, a directory or a `tokenizer.json`. It is required only if the index does not contain one.
    """

    def __init__(
        self,
        directories: str | Path | Iterable[str | Path],
        tokenizer: str | Path | None = None,
        engine: EngineName = "compiled",
    ) -> None:
        paths = [directories] if isinstance(directories, str | Path) else directories
        self.directories = [
            shard_directory for directory in paths for shard_directory in find_shard_directories(Path(directory))
        ]
        if not self.directories:
            raise PropMeError("no index directory was specified; pass at least one")
        for first, second in itertools.combinations(self.directories, 2):
            if first.resolve() == second.resolve():
                raise PropMeError(f"the index {second} is given twice, which would double every count; pass it once")
        self.manifests = [read_manifest(directory) for directory in self.directories]
        suffixes = dict(zip(self.directories, map(list_shard_suffixes, self.directories, self.manifests), strict=True))
        check_shard_numbering(suffixes)
        # Summaries report `directories` as passed. Reads use absolute paths, in case the working directory changes.
        self.absolute_directories = tuple(directory.absolute() for directory in self.directories)
        shards_by_directory = {
            directory: [Shard(directory.absolute(), suffix) for suffix in shard_suffix_list]
            for directory, shard_suffix_list in suffixes.items()
        }
        self.shards = [shard for shards in shards_by_directory.values() for shard in shards]
        self.tokenizer = resolve_tokenizer(shards_by_directory, self.manifests, tokenizer)
        self.tokenizer_source = Path(tokenizer).absolute() if tokenizer and is_local_tokenizer(tokenizer) else tokenizer
        self.engine_name = engine
        self.engine = _ENGINES[engine](self.shards)
        self._shard_document_offsets = [0, *itertools.accumulate(shard.document_count for shard in self.shards)]
        self.documents = self._shard_document_offsets[-1]
        self._shard_token_offsets = [0, *itertools.accumulate(shard.token_count for shard in self.shards)]
        self.tokens = self._shard_token_offsets[-1]  # Includes one separator per document.
        self.fingerprint = _compute_index_fingerprint(self.shards, self.manifests)

    def __repr__(self) -> str:
        return f"<Index of {self.documents:,} documents and {self.tokens:,} tokens, by {self.tokenizer.name}>"

    def list_files(self) -> list[Path]:
        """Return the paths of the index's files, which outputs must not overwrite."""
        paths = (path for directory in self.absolute_directories for path in directory.iterdir())
        return [path for path in paths if is_index_file(path)]

    @property
    def left_out(self) -> dict[str, Any]:
        """The records and files that the build skipped. Directories without a manifest contribute none."""
        manifests = [manifest for manifest in self.manifests if manifest]
        return {
            "skipped_records": sum(manifest.skipped_records for manifest in manifests),
            "passed_over_files": sum(manifest.passed_over_files for manifest in manifests),
            "examples": [name for manifest in manifests for name in manifest.passed_over_examples],
        }

    def remap(self) -> None:
        """Remap the files to release their page tables. Raise PropMeError if the index has changed."""
        try:
            shards = [Shard(shard.directory, shard.suffix) for shard in self.shards]
            manifests = list(map(read_manifest, self.absolute_directories))
        except (PropMeError, OSError):  # A concurrent build is replacing the files.
            raise build_index_changed_error(self.directories) from None
        if _compute_index_fingerprint(shards, manifests) != self.fingerprint:
            raise build_index_changed_error(self.directories)
        self.shards = shards
        self.engine = _ENGINES[self.engine_name](self.shards)

    @cached_property
    def token_counts(self) -> np.ndarray:
        """The count of each token id across all shards."""
        counts = np.zeros(len(self.tokenizer.token_bytes), np.int64)
        for shard in self.shards:
            counts += load_shard_counts(shard, len(counts))
        return counts

    @cached_property
    def decoder(self) -> WindowDecoder:
        return WindowDecoder(self.tokenizer)

    @cached_property
    def _enumerator(self) -> TokenizationEnumerator:
        return TokenizationEnumerator(self.tokenizer)

    def count(self, query: str | Sequence[int] | np.ndarray) -> int:
        """Return the number of occurrences of `query`, as token ids or as a text to encode.

        This matches one tokenization only. Use `containing` to match a string under any tokenization.
        """
        ids = self.tokenizer.encode(query) if isinstance(query, str) else np.asarray(query)
        is_in_vocabulary = len(ids) and ids.min() >= 0 and ids.max() < len(self.tokenizer.token_bytes)
        if not is_in_vocabulary or self.tokenizer.has_unknown(ids):
            return 0
        self._check_sort_depth(ids, [0])
        return int(count_hits(self.engine.find_ranges(ids, np.array([(0, len(ids))]))).sum())

    def containing(self, text: str, limit: int = 100) -> SubstringMatches:
        """Return up to `limit` documents that contain `text`, stripped of whitespace, as a substring."""
        return self.find_substring(self.build_query(self.tokenizer.encode_fast(text)), limit)

    def build_query(self, ids: np.ndarray) -> Query:
        return Query.from_ids(ids, self.find_match_ends(ids), self.tokenizer)

    def find_substring(self, query: Query, limit: int, whole_word: bool = False) -> SubstringMatches:
        """Return up to `limit` documents that contain `query.stripped_bytes`, optionally as a whole word."""
        return find_substring(query, limit, whole_word, self.engine, self.decoder, self._enumerator)

    def find_match_ends(self, ids: np.ndarray, text_offsets: np.ndarray | None = None) -> np.ndarray:
        """Return, for each start i, the largest end such that `ids[i:end]` occurs in the corpus.

        If `ids` has several texts, `text_offsets` are their boundaries, and no match crosses one.
        """
        text_offsets = np.array([0, len(ids)]) if text_offsets is None else text_offsets
        for start, end in itertools.pairwise(text_offsets.tolist()):
            self._check_sort_depth(ids[start:end], range(end - start))
        ends = self.engine.find_match_ends(ids, text_offsets)
        if self.tokenizer.has_unknown(ids):  # The unknown token represents arbitrary text, so matches end before it.
            stops = np.where(ids == self.tokenizer.unknown_id, np.arange(len(ids)), len(ids))
            return np.minimum(ends, np.minimum.accumulate(stops[::-1])[::-1])
        return ends

    def _check_sort_depth(self, ids: np.ndarray, starts: Iterable[int]) -> None:
        """Raise PropMeError if a search depends on suffix order beyond infini-gram's sort depth."""
        depth = INFINI_GRAM_SORT_DEPTH_BYTES // self.shards[0].token_width
        if len(ids) <= depth or all(self.manifests):
            return
        spans = np.array([(start, start + depth) for start in starts if start + depth < len(ids)])
        if np.diff(self.engine.find_ranges(ids, spans)).max() > 1:
            raise PropMeError(
                f"over {depth:,} tokens of a text occur twice, which exceeds infini-gram's sort depth; "
                "split the text, or build the index with build_index.py"
            )

    def _locate_document(self, doc_ix: int) -> tuple[Shard, int]:
        """Return the shard that contains `doc_ix`, and the document's index within it."""
        if not 0 <= doc_ix < self.documents:
            raise PropMeError(f"doc_ix {doc_ix} is out of range: the index has {self.documents:,} documents")
        shard_index = bisect_right(self._shard_document_offsets, doc_ix) - 1
        return self.shards[shard_index], doc_ix - self._shard_document_offsets[shard_index]

    def get_document_tokens(self, doc_ix: int) -> np.ndarray:
        shard, local_index = self._locate_document(doc_ix)
        return shard.get_document_tokens(local_index)

    def get_metadata_line(self, doc_ix: int) -> dict[str, Any]:
        shard, local_index = self._locate_document(doc_ix)
        return shard.read_metadata(local_index)

    def get_document_location(self, doc_ix: int) -> tuple[str, int] | None:
        """Return the source file and 1-based line or record number of document `doc_ix`, or None if unknown."""
        line = self.get_metadata_line(doc_ix)
        return (line["path"], line["linenum"] + 1) if "linenum" in line else None

    def locate_token(self, token_offset: int) -> Position:
        """Convert the index-wide `token_offset` to a `Position`. A document's leading separator has offset -1."""
        shard_index = bisect_right(self._shard_token_offsets, token_offset) - 1
        shard, local_offset = self.shards[shard_index], token_offset - self._shard_token_offsets[shard_index]
        document_index, offset = shard.locate_pointer(local_offset * shard.token_width)
        return Position(self._shard_document_offsets[shard_index] + document_index, offset)

    @property
    def has_turns(self) -> bool:
        return any(manifest.conversations for manifest in self.manifests if manifest)

    def iter_shuffled_documents(self, seed: int) -> Iterator[int]:
        """Iterate over all document indices in a random order determined by `seed`."""
        return iter_random_permutation(self.documents, seed)

    def iter_shuffled_positions(self, seed: int) -> Iterator[Position]:
        """Iterate over all token positions, excluding separators, in a random order determined by `seed`."""
        positions = map(self.locate_token, iter_random_permutation(self.tokens, seed))
        return (position for position in positions if position.offset >= 0)


def iter_random_permutation(count: int, seed: int) -> Iterator[int]:
    """Yield a permutation of `range(count)` by a lazy Fisher-Yates shuffle that stores only swapped entries."""
    rng = random.Random(seed)
    swapped: dict[int, int] = {}
    for index in range(count):
        swap_index = rng.randrange(index, count)
        yield swapped.get(swap_index, swap_index)
        swapped[swap_index] = swapped.pop(index, index)


def _compute_index_fingerprint(shards: Sequence[Shard], manifests: Sequence[Manifest | None]) -> str:
    checksums = [manifest.checksums for manifest in manifests if manifest]
    return compute_fingerprint([shard.fingerprint for shard in shards], checksums)


def build_index_changed_error(directories: Sequence[Path]) -> PropMeError:
    """Return the error for an index in `directories` that was modified while open."""
    return PropMeError(f"the index {directories[0]} changed while it was being traced; rerun the command")
