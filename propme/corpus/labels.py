"""Read a document's id, source and turns from its metadata line."""

import math
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from propme.corpus.turns import TurnSpan
from propme.formats.results import Label

# The default fields for a document's id and source, without --id-field or --source-field.
_ID_FIELDS = ("id", "doc_id", "url")
_SOURCE_FIELD = "source"
LABEL_FIELDS = (*_ID_FIELDS, _SOURCE_FIELD)
_SUBSET_NAME_FIELDS = ("pile_set_name", "redpajama_set_name")  # Inside `meta`.


def describe_document(metadata_line: dict[str, Any], doc_ix: int) -> tuple[dict[str, Any], Label, str]:
    """Return a document's metadata fields, id and source. The id defaults to `doc_ix`, and the source to the path."""
    # A line without `linenum` is from a third-party index that stores only the fields.
    fields = metadata_line.get("metadata") if "linenum" in metadata_line else metadata_line
    fields = fields if isinstance(fields, dict) else {}
    ids = [metadata_line["named_id"]] if "named_id" in metadata_line else map(fields.get, _ID_FIELDS)
    sources = [metadata_line["named_source"]] if "named_source" in metadata_line else _iter_default_sources(fields)
    return fields, _select_label(ids, doc_ix), str(_select_label(sources, metadata_line.get("path", "")))


def get_source_aliases(source: str) -> set[str]:
    """Return the names that match `source`. For `web/news.jsonl.gz`: itself, `web`, `news.jsonl.gz` and `news`."""
    path = PurePath(source)
    return {source, *path.parts, path.name.partition(".")[0]}


def get_turn_spans(metadata_line: dict[str, Any]) -> list[TurnSpan]:
    """Return the span of each turn in order, or an empty list for a plain document."""
    return [TurnSpan(*turn) for turn in metadata_line.get("turns", ())] if "linenum" in metadata_line else []


def get_record_spans(metadata_line: dict[str, Any]) -> list[TurnSpan]:
    """Return the spans that are records by themselves: each turn, and each part of one, such as its reasoning."""
    turns = get_turn_spans(metadata_line)
    return turns + [TurnSpan(*part) for part in metadata_line.get("parts", ())] if turns else []


def _iter_default_sources(fields: dict[str, Any]) -> Iterator[Any]:
    yield fields.get(_SOURCE_FIELD)
    if isinstance(meta := fields.get("meta"), dict):
        yield from map(meta.get, _SUBSET_NAME_FIELDS)


def _select_label(values: Iterable[Any], default: Label) -> Label:
    """Return the first of `values` that is not None, empty or NaN, or else `default`."""
    for value in values:
        if value is not None and value != "" and not (isinstance(value, float) and math.isnan(value)):
            return value if type(value) is int else str(value)
    return default
