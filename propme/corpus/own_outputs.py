"""Detect PropMe's own outputs in a corpus directory.

Prompts, generations and results contain the text that is traced, so indexing them would cause false leaks. Users choose
their paths, so they are detected by content.
"""

import re
from pathlib import Path

from propme.formats import index_paths, marker
from propme.formats.migrations.unmarked_outputs import Signature

# The files that cannot have the marker.
_SIGNATURES = {
    "unigram probabilities": Signature(rb'\{\s*"\d+":\s*\{\s*"token":\s*".*",\s*"log_prob":'),
    "scores table": Signature(rb'(\xef\xbb\xbf)?"quantity","run","baseline",', "_table.csv"),
    # A spreadsheet application that re-saves a table drops the quotes, and may use semicolons as delimiters.
    "findings table": Signature(rb'(\xef\xbb\xbf)?"?row\W+prompt_id\W+sample_idx\W+domain\W+kind\W+secret_kind\W'),
    "records table": Signature(rb'(\xef\xbb\xbf)?"?id\W+copies\W+tried\W+recited\W+secrets_leaked\W'),
    "figure": Signature(rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n", ".pdf"),  # The header that matplotlib writes.
    # The user edits this file, and each edit would otherwise invalidate the index.
    "experiment": Signature(rb"(?ms).*^\[corpora\.[^]\n]+\][^[]*^(data|index) *=", ".toml"),
}
_UNFINISHED_DIRECTORY = re.compile(r".+\.unfinished-[0-9a-f]{16}")
_TRAINING_RECORD = "training.json"


def is_output_directory(directory: Path) -> bool:
    """Return whether PropMe wrote all of `directory`: a command's unfinished output, or training checkpoints."""
    return bool(_UNFINISHED_DIRECTORY.fullmatch(directory.name)) or is_output_file(directory / _TRAINING_RECORD)


def find_index_files(directory: Path, paths: list[Path]) -> set[Path]:
    """Return the `paths` that belong to an index in `directory`: complete, unfinished, corrupt or third-party."""
    shard_files = set(filter(index_paths.is_shard_file, paths))
    has_shards = {"tokenized", "table"} <= {path.stem for path in shard_files}
    manifest_path = directory / index_paths.MANIFEST
    if is_output_file(manifest_path):
        return {*shard_files, manifest_path, directory / index_paths.TOKENIZER}
    if has_shards or (directory / index_paths.WORK_DIRECTORY).is_dir():
        return {*shard_files, directory / index_paths.TOKENIZER}
    return set()


def is_output_file(path: Path) -> bool:
    """Return whether `path` is the output of a PropMe command or an experiment configuration."""
    return marker.is_output_file(path, _SIGNATURES.values())
