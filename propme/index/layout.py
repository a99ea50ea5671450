"""The layout of an index directory: required files, shard numbering and the manifest."""

import itertools
from pathlib import Path

import msgspec

from propme.errors import PropMeError
from propme.formats.index_paths import MANIFEST, TOKENIZER, WORK_DIRECTORY, is_shard_file
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION, check_format_version

INFINI_GRAM_SORT_DEPTH_BYTES = 100_000  # infini-gram's builder sorts suffixes by this many leading bytes only.


class Manifest(msgspec.Struct, kw_only=True):
    """The content of manifest.json, which is written last and marks a PropMe index as complete."""

    format_version: int = FORMAT_VERSION
    tokenizer: str
    tokenizer_fingerprint: str
    token_width: int
    documents: int
    tokens: int  # Includes one separator per document.
    skipped_records: int
    conversations: int = 0  # The number of documents with turns.
    passed_over_files: int = 0
    passed_over_examples: list[str] = []  # The names of the largest skipped files.
    input_fingerprint: str
    sizes: dict[str, int]
    checksums: dict[str, int]  # CRC-32 of the token and metadata files. All other files are derived from them.

    @property
    def shard_count(self) -> int:
        return sum(name.startswith("tokenized") for name in self.sizes)


def is_index_file(path: Path) -> bool:
    """Return whether `path` has the name of a shard file, the manifest or the stored tokenizer."""
    return is_shard_file(path) or path.name in (MANIFEST, TOKENIZER)


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has no PropMe manifest."""
    path = directory / MANIFEST
    if not path.exists():
        return None
    content = read_json(path)
    if not isinstance(content, dict) or "tokenizer_fingerprint" not in content:
        return None  # A manifest.json written by another tool.
    check_format_version(content, path)
    try:
        return msgspec.convert(content, Manifest)
    except msgspec.ValidationError as error:
        raise PropMeError(f"{path} is corrupt ({error}); restore it, or delete the index and rebuild it") from None


def build_corruption_error(path: Path, description: str) -> PropMeError:
    """Return a PropMeError with `path`, the `description` of its defect, and the fix.

    The fix includes deleting the file, because a rebuild checks only a sample and may not detect the defect.
    """
    if path.stem == "keys" or path.name.startswith("keys-"):
        return PropMeError(f"{path} {description}; delete it and run build_keys.py")
    if path.exists():
        return PropMeError(f"{path} {description}; restore it, or delete it and rerun the index's build command")
    return PropMeError(f"{path} {description}; restore it, or rerun the index's build command")


def find_shard_directories(directory: Path) -> list[Path]:
    """Return `[directory]`, or its sorted subdirectories if infini-gram wrote one per worker."""
    entries = list(directory.iterdir()) if directory.is_dir() else []
    if any(is_shard_file(path) or path.name in (MANIFEST, WORK_DIRECTORY) for path in entries):
        return [directory]
    subdirectories = [path for path in entries if path.is_dir() and any(path.glob("tokenized*"))]
    if not subdirectories or any(map(read_manifest, subdirectories)):  # A manifest marks a separate index.
        return [directory]
    numbered_directories = [path for path in entries if path.is_dir() and path.name.isdecimal()]
    indices = sorted(int(path.name) for path in numbered_directories)
    if indices != list(range(len(indices))):
        raise PropMeError(f"{directory} has subdirectories {indices}, so some shards are missing; restore them")
    return sorted({*subdirectories, *numbered_directories}, key=lambda path: (len(path.name), path.name))


def list_shard_suffixes(directory: Path, manifest: Manifest | None) -> list[str]:
    """Check the files in `directory` against `manifest`, and return its shard suffixes in string order."""
    if not directory.is_dir():
        raise PropMeError(
            f"index directory {directory} does not exist; check the path, or build one with build_index.py"
        )
    if manifest is None and (directory / WORK_DIRECTORY).exists():
        raise PropMeError(f"the index {directory} is unfinished; rerun its build command or its missing workers")
    for name, size in manifest.sizes.items() if manifest else ():
        path = directory / name
        if path.stem == "keys":
            continue  # The sparse index is optional, and `Shard` validates it.
        if not path.exists() or path.stat().st_size != size:
            description = f"has {path.stat().st_size:,} bytes, expected {size:,}" if path.exists() else "is missing"
            raise build_corruption_error(path, description)
    paths = sorted(filter(is_shard_file, directory.iterdir()))
    if manifest and (unexpected_paths := [path for path in paths if path.name not in manifest.sizes]):
        raise PropMeError(f"{unexpected_paths[0]} is not listed in {MANIFEST}; move it out of the index directory")
    suffixes = sorted({path.suffix for path in paths})
    if not suffixes:
        raise PropMeError(f"{directory} contains no index files such as tokenized.0; check the path")
    return suffixes


def check_shard_numbering(suffixes: dict[Path, list[str]]) -> None:
    """Raise PropMeError unless shard indices are contiguous from 0, per directory or across directories."""
    indices = {directory: sorted(int(suffix[1:] or 0) for suffix in shards) for directory, shards in suffixes.items()}
    noncontiguous = {directory: shards for directory, shards in indices.items() if shards != list(range(len(shards)))}
    merged_indices = [
        sorted(itertools.chain(*indices_by_directory.values())) for indices_by_directory in (noncontiguous, indices)
    ]
    if not any(shards == list(range(len(shards))) for shards in merged_indices):
        directory, shards = next(iter(noncontiguous.items()))
        raise PropMeError(f"{directory} has shards {shards}, so some are missing; restore them, or add their directory")


def get_pointer_width(text_bytes: int) -> int:
    """Return the bytes per suffix array entry for a token file of `text_bytes` bytes."""
    return max(1, ((text_bytes - 1).bit_length() + 7) // 8)


def get_token_width(vocabulary_size: int) -> int:
    """Return the bytes per token (2 or 4) for `vocabulary_size` ids. The maximum value is the separator."""
    return 2 if vocabulary_size <= 0xFFFF else 4
