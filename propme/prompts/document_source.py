"""The interface of the document collections that prompts are extracted from."""

from collections.abc import Iterator
from typing import Any, Protocol

from propme.corpus.turns import TurnSpan
from propme.formats.results import Label
from propme.index.index import Position, StoredDocument
from propme.text.tokenizer import Tokenizer


class DocumentSource(Protocol):
    """An `Index`, which documents each method, or a `CorpusSampler`, which serves only its latest sample."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def has_turns(self) -> bool: ...

    def iter_shuffled_documents(self, seed: int) -> Iterator[int]: ...

    def iter_shuffled_positions(self, seed: int) -> Iterator[Position]: ...

    def get_document_length(self, doc_ix: int) -> int: ...

    def document(self, doc_ix: int, max_tokens: int | None = None, start: int = 0) -> StoredDocument: ...

    def describe_document(self, doc_ix: int) -> tuple[dict[str, Any], Label, str]: ...

    def turns(self, doc_ix: int) -> list[TurnSpan]: ...

    def get_metadata_line(self, doc_ix: int) -> dict[str, Any]: ...

    def compute_document_digest(self, doc_ix: int) -> bytes: ...
