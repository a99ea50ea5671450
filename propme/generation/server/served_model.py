"""Identify the model on a server. Several servers accept any model name, so a successful request proves nothing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from propme.generation.server.connection import Connection
from propme.hub.weights import identify_weights


class ModelCard(Struct):
    """An entry in the response of /models."""

    id: str
    aliases: list[str] | None = None
    owned_by: str | None = None
    root: str | None = None  # What vLLM loaded. It lists one card for each --served-model-name.
    parent: str | None = None
    max_model_len: int | None = None

    @property
    def request_name(self) -> str:
        """The `model` value that selects this model. SGLang answers an adapter's bare id with the base model."""
        return f"{self.parent}:{self.id}" if self.parent and self.owned_by == "sglang" else self.id

    @property
    def names(self) -> set[str]:
        return {self.id, self.request_name, *(self.aliases or [])}


class _ModelCardList(Struct):
    data: list[ModelCard] | None = None


_MODELS_RESPONSE: Any = _ModelCardList | list[ModelCard]  # Together returns a bare array.


class ServedModel(Struct):
    """What a server reports about one model."""

    name: str
    source: str | None = None  # The Hub id, directory or file that the server loaded.
    adapters: list[str] = []
    context: int | None = None
    weights: str | None = None  # A digest of the files of `source` and `adapters` that are on this machine.

    def has_same_source(self, other: "ServedModel") -> bool:
        return self.source == other.source and self.adapters == other.adapters

    def was_loaded_from(self, path: str) -> bool:
        """Return whether `weights` identifies the files at `path`."""
        return bool(self.weights and self.source and Path(self.source).resolve() == Path(path).resolve())

    def to_record(self) -> dict[str, Any]:
        """Return the fields to record. `context` is excluded, so that a job can resume with a longer context."""
        return {"name": self.name, "source": self.source, "adapters": self.adapters, "weights": self.weights}

    def __str__(self) -> str:
        source = [self.source] if self.source and self.source != self.name else []
        parts = [*source, *self.adapters, *([self.weights] if self.weights else [])]
        return f"{self.name} ({', '.join(parts)})" if parts else self.name


def list_models(connection: Connection) -> list[ModelCard]:
    """Return the cards that the server lists at /models."""
    response: _ModelCardList | list[ModelCard] = connection.send_request("/models", _MODELS_RESPONSE)
    return response if isinstance(response, list) else response.data or []


def find_card(name: str, cards: list[ModelCard]) -> ModelCard | None:
    """Return the first of `cards` that has `name` among its names, or None."""
    return next((card for card in cards if name in card.names), None)


def get_model_names(card: ModelCard, cards: list[ModelCard]) -> set[str]:
    """Return every name of the model of `card`. A server responds with its first name, whichever was requested."""
    alias_ids = [other.id for other in cards if card.root and other.root == card.root]
    return {*card.names, *alias_ids}


def format_model_names(cards: list[ModelCard]) -> str:
    """Return the ids of the first 5 `cards` and the count of the others, for an error message."""
    joined_ids = ", ".join(card.id for card in cards[:5])
    return f"{joined_ids} and {len(cards) - 5:,} more" if len(cards) > 5 else joined_ids


def identify_local_weights(source: str | None, model: str) -> str | None:
    """Return the weights id of the local path `source`, or None. It reveals a checkpoint that was overwritten.

    A relative `source` is relative to the server's working directory, so it is used only if it equals `model`.
    """
    if source and (Path(source).is_absolute() or source == model):
        with suppress(OSError):  # The server may run as another user.
            if Path(source).exists():
                return identify_weights(source)
    return None
