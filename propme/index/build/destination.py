"""Inspect, repair and replace the contents of a build's output directory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from propme.errors import PropMeError
from propme.formats.index_paths import MANIFEST, TOKENIZER, WORK_DIRECTORY, is_shard_file
from propme.formats.marker import write_marked_json
from propme.index import layout
from propme.index.build.sparse_index import write_sparse_index
from propme.index.layout import Manifest
from propme.index.shard import Shard
from propme.index.token_counts import load_shard_counts
from propme.index.tokenizer_check import load_stored_tokenizer
from propme.runtime.fs import fsync_path, remove_path, write_chunks
from propme.text.tokenizer import Tokenizer


class IndexDirectory:
    """A build's output directory. `input_fingerprint` identifies the corpus and settings of the requested index."""

    def __init__(self, path: Path, input_fingerprint: str, tokenizer: Tokenizer) -> None:
        self.path = path
        self.work_directory = path.absolute() / WORK_DIRECTORY
        self.input_fingerprint = input_fingerprint
        self.tokenizer = tokenizer

    def check_replaceable(self, overwrite: bool) -> None:
        """Raise PropMeError if the directory has unrelated files, or another index without `overwrite`."""
        manifest = layout.read_manifest(self.path)
        if manifest and manifest.input_fingerprint != self.input_fingerprint and not overwrite:
            raise PropMeError(
                f"{self.path} contains an index of other input or settings; change --save-dir or pass --overwrite"
            )
        is_propme_index = manifest is not None or self.work_directory.exists()
        for path in self.path.iterdir() if self.path.exists() else ():
            is_ignored = path.name.startswith(".") or path.name == "lost+found"
            if not (is_ignored or (is_propme_index and layout.is_index_file(path))):
                raise PropMeError(
                    f"{self.path} already contains {path.name}; specify an empty or new directory for the index"
                )

    def get_valid_manifest(self) -> Manifest | None:
        """Return the manifest if it matches `input_fingerprint` and every shard opens, or else None."""
        manifest = layout.read_manifest(self.path)
        if manifest is None or manifest.input_fingerprint != self.input_fingerprint:
            return None
        try:
            for shard in self._iter_shards(manifest):
                load_shard_counts(shard, len(self.tokenizer.token_bytes))
        except PropMeError:
            return None
        return manifest

    def repair_index(self, manifest: Manifest, thread_count: int) -> list[Path]:
        """Rewrite a missing or corrupt tokenizer file and corrupt sparse indexes, and return their paths."""
        repaired_paths = []
        try:
            load_stored_tokenizer(self.path, manifest)
        except PropMeError:
            write_chunks(self.path / TOKENIZER, [self.tokenizer.definition])
            repaired_paths.append(self.path / TOKENIZER)
        for shard in self._iter_shards(manifest):
            try:
                shard.load_sparse_index()
            except PropMeError:
                write_sparse_index(shard, shard.get_path("keys"), thread_count)
                repaired_paths.append(shard.get_path("keys"))
        return repaired_paths

    def _iter_shards(self, manifest: Manifest) -> Iterator[Shard]:
        """Open the shards lazily, because the address space may be too small to map all of them."""
        return (Shard(self.path, suffix) for suffix in layout.list_shard_suffixes(self.path, manifest))

    def commit_index(self, shard_directories: list[Path], manifest: Manifest) -> None:
        """Move the files of `shard_directories` into the directory, then write `manifest`.

        Every step is idempotent, so a crash or a concurrent commit is safe. The shard files are already fsynced, and
        their directory entries are persisted before the manifest that lists them.
        """
        if layout.read_manifest(self.path) != manifest:
            remove_path(self.path / MANIFEST)
            fsync_path(self.path)
        for path in filter(is_shard_file, list(self.path.iterdir())):
            if path.name not in manifest.sizes:
                remove_path(path)
        for shard_directory in shard_directories:
            for path in filter(is_shard_file, list(shard_directory.iterdir())):
                with suppress(FileNotFoundError):  # A concurrent job has moved the file.
                    path.replace(self.path / path.name)
        write_chunks(self.path / TOKENIZER, [self.tokenizer.definition])
        write_marked_json(self.path / MANIFEST, manifest)
        fsync_path(self.path.resolve().parent)
