"""The provenance that a summary records: the method, and the corpus that was searched."""

from pathlib import Path
from typing import Any

from propme import __version__
from propme.config.tracing import TraceSettings
from propme.formats.known_values import PROVENANCE_KEY
from propme.formats.results import LEAK_DEFINITION
from propme.index import Index
from propme.index.unigrams import get_unigram_source
from propme.sensitive.known_values import ValueTable
from propme.text.tokenizer import Tokenizer


def build_provenance(
    index: Index, settings: TraceSettings, unigram_path: Path | None, value_table: ValueTable | None
) -> dict[str, Any]:
    """Return the summary's provenance: the method and a description of `index`."""
    corpus = {
        "directories": list(map(str, index.directories)),
        "fingerprint": index.fingerprint,
        "documents": index.documents,
        "tokens": index.tokens,
        "shards": len(index.shards),
        "left_out": index.left_out,
    }
    return build_method_provenance(index.tokenizer, settings, unigram_path, value_table) | {"index": corpus}


def build_method_provenance(
    tokenizer: Tokenizer, settings: TraceSettings, unigram_path: Path | None, value_table: ValueTable | None
) -> dict[str, Any]:
    """Return the provenance fields that do not depend on the corpus."""
    provenance: dict[str, Any] = {
        "propme_version": __version__,
        "leak_definition": LEAK_DEFINITION,
        "settings": settings.to_dict(),
        "unigram_table": get_unigram_source(tokenizer, unigram_path),
        "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
    }
    if value_table:
        matcher = value_table.matcher
        provenance[PROVENANCE_KEY] = {"count": matcher.value_count, "fingerprint": matcher.compute_fingerprint()}
    return provenance
