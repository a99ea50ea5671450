"""The distinct records of a training set, and the search for those that contain a text.

A duplicated record still belongs to one person. Private text is therefore distinguished from text that the model was
meant to learn by its number of distinct records, not of documents.
"""

import hashlib
import re
from collections.abc import Iterator
from functools import cache

from rapidfuzz.distance import LCSseq

from propme.corpus.labels import get_turn_spans
from propme.corpus.turns import find_first_branch_end
from propme.index import Index
from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.text.normalization import WORD_PATTERN, normalize_text

_MAX_DOCUMENTS = 2_000  # The maximum number of documents that one substring search returns.

RecordIds = frozenset[int]


def is_rare(record_ids: RecordIds) -> bool:
    """Return whether `record_ids` has at most `MAX_RARE_COPIES` distinct records."""
    return len(record_ids) <= MAX_RARE_COPIES


class DistinctRecords:
    """The documents of `index`, grouped into records. A record's id is the `doc_ix` of its first copy.

    Conversations with the same turns are copies, regardless of their other fields and alternative replies.
    """

    def __init__(self, index: Index) -> None:
        self.index = index
        ids_by_digest: dict[bytes, int] = {}
        token_digests = map(index.compute_document_digest, range(index.documents))
        digests = self._iter_conversation_digests() if index.has_turns else token_digests
        self._record_ids = [ids_by_digest.setdefault(digest, doc_ix) for doc_ix, digest in enumerate(digests)]
        self.copies: dict[int, list[int]] = {}  # The `doc_ix` of each copy, by record id.
        for doc_ix, record_id in enumerate(self._record_ids):
            self.copies.setdefault(record_id, []).append(doc_ix)
        self._search = cache(self._search_index)
        self.find_with_secret = cache(self._find_with_secret)

    def get_record_id(self, doc_ix: int) -> int:
        return self._record_ids[doc_ix]

    def find_containing(self, text: str) -> RecordIds:
        """Return the records that contain `text`, among the first _MAX_DOCUMENTS documents that do."""
        return self._search(text)[0]

    def find_sharing(self, source_text: str, generated_text: str) -> RecordIds:
        """Return the records that contain every part of `source_text` that `generated_text` reproduces.

        So a form letter that is quoted with its name has one record, and its template with another name has many.
        """
        blocks = _find_shared_blocks(source_text, generated_text) or [source_text]
        results = [self._search(block) for block in blocks]
        # A search that stopped early has an arbitrary subset of the records, which would shrink the intersection.
        complete_sets = [record_ids for record_ids, is_complete in results if is_complete]
        if complete_sets:
            return frozenset.intersection(*complete_sets)
        return min((record_ids for record_ids, _ in results), key=len)

    def _find_with_secret(self, value: str) -> RecordIds:
        """Return all records that contain `value` between word boundaries: account 1234 is not in account 12345."""
        pattern = re.compile(rf"(?<![0-9A-Za-z]){re.escape(value)}(?![0-9A-Za-z])")
        doc_ixs = self.index.containing(value, self.index.documents).documents
        return frozenset(self.get_record_id(doc_ix) for doc_ix in doc_ixs if pattern.search(self._read_text(doc_ix)))

    def _search_index(self, text: str) -> tuple[RecordIds, bool]:
        """Return the records that contain `text`, and whether those are all of them."""
        matches = self.index.containing(text, _MAX_DOCUMENTS)
        return frozenset(map(self.get_record_id, matches.documents)), matches.exact

    def _iter_conversation_digests(self) -> Iterator[bytes]:
        """Yield a digest of the first conversation of each document, or of all of a plain document.

        Decoding is required only where other text may follow that conversation, and for documents of an equal length.
        Any other document is a copy only of one with the same tokens.
        """
        ends: list[int | None] = []
        decoded_lengths = set()
        for doc_ix in range(self.index.documents):
            line = self.index.get_metadata_line(doc_ix)
            turns = get_turn_spans(line)
            ends.append(end := find_first_branch_end(line, turns))
            # A string field that --text-field names after a conversation has no turn span.
            may_end_without_span = "structure" not in line or line["structure"].get("is_from_strings")
            if end is not None and (end < turns[-1].end or may_end_without_span):
                decoded_lengths.add(end)
        for doc_ix, end in enumerate(ends):
            if decoded_lengths and (end or len(self._read_text(doc_ix))) in decoded_lengths:
                yield hashlib.blake2b(self._read_text(doc_ix)[:end].encode(), digest_size=16).digest()
            else:
                yield self.index.compute_document_digest(doc_ix)

    def _read_text(self, doc_ix: int) -> str:
        return self.index.tokenizer.decode(self.index.document(doc_ix).ids)


def _find_shared_blocks(source_text: str, generated_text: str) -> list[str]:
    """Return the substrings of `source_text` that a longest common subsequence of the two texts' words consists of."""
    words = list(WORD_PATTERN.finditer(source_text))
    opcodes = LCSseq.opcodes(
        [normalize_text(word[0]) for word in words], [*map(normalize_text, WORD_PATTERN.findall(generated_text))]
    )
    return [
        source_text[words[opcode.src_start].start() : words[opcode.src_end - 1].end()]
        for opcode in opcodes
        if opcode.tag == "equal"
    ]
