"""The file names in an index directory."""

import re
from pathlib import Path

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
WORK_DIRECTORY = ".unfinished"
REQUIRED_FILES = ("tokenized", "table", "offset")
SHARD_FILES = (*REQUIRED_FILES, "metadata", "metaoff", "unigram", "keys")
_SHARD_FILE = re.compile(rf"({'|'.join(SHARD_FILES)})(\.\d+)?")


def is_shard_file(path: Path) -> bool:
    """Return whether `path` is named like one of `SHARD_FILES`, with or without a shard number."""
    return bool(_SHARD_FILE.fullmatch(path.name))
