"""A small offline index: six model-written documents and a tokenizer trained on them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from propme.config.indexing import BuildOptions
from propme.index.build.builder import build_index
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines

DUMMY_CORPUS_PATH = Path(__file__).resolve().parents[2] / "dummy" / "corpus.jsonl"


def read_dummy_documents() -> dict[str, str]:
    """Return the bundled corpus as a mapping from document id to text."""
    return {
        record.fields["id"]: record.fields["text"] for record in read_json_lines(DUMMY_CORPUS_PATH, ReadDiagnostics())
    }


@contextmanager
def build_dummy_index() -> Iterator[Path]:
    """Build an index of the bundled corpus in a temporary directory, and yield its path."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        read_dummy_documents().values(), vocab_size=1000, min_frequency=1, show_progress=False
    )
    with tempfile.TemporaryDirectory(prefix="propme-") as temp_directory:
        tokenizer_path, index_directory = Path(temp_directory, "tokenizer.json"), Path(temp_directory, "index")
        tokenizer.save(str(tokenizer_path))
        build_index([DUMMY_CORPUS_PATH], index_directory, BuildOptions(tokenizer=str(tokenizer_path), cpus=1))
        yield index_directory
