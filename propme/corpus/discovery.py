"""Discover a corpus's files and detect their formats before tokenization starts."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from propme.corpus import own_outputs, sidecars
from propme.corpus.file_types import (
    EXCLUDE_HINT,
    RECORD_FILE_TYPES,
    TEXT_FILE_TYPES,
    FileType,
    get_file_type,
    is_hidden,
    make_unreadable_error,
    select_data_files,
)
from propme.corpus.megatron import get_idx_path
from propme.corpus.schemas import PLAIN_TEXT_FORMAT, NamedFields, RecordFormat, find_record_format
from propme.corpus.text_files import TextFormat, check_has_valid_segment
from propme.corpus.token_files import TokenFormat, detect_token_width
from propme.errors import PropMeError
from propme.readers.records import SPREADSHEET_EXTENSIONS
from propme.readers.streams import COMPRESSION_EXTENSIONS, check_not_lfs_pointer, get_extension
from propme.runtime.fingerprints import get_file_signature

_MAX_LFS_POINTER_BYTES = 1024  # Git LFS pointer files are smaller than this.
_SPREADSHEET_READER_VERSION = 2  # Incrementing this invalidates every index of CSV or TSV files.
FileFormat = RecordFormat | TextFormat | TokenFormat


class CorpusFile(NamedTuple):
    """A file of the corpus, with its signature (size and modification time) and its format."""

    path: Path
    name: str  # The path relative to the source directory, as stored in document metadata.
    size: int
    mtime_ns: int
    file_format: FileFormat = PLAIN_TEXT_FORMAT
    is_plain_text: bool = False  # If set, the file is read as text regardless of the named fields.

    @property
    def single_text_field(self) -> str | None:
        """The text field of a JSON, Parquet or Arrow file, if that alone determines the documents. Otherwise None."""
        file_format = self.file_format
        if not isinstance(file_format, RecordFormat):
            return None
        return None if get_file_type(self.path) is FileType.SPREADSHEETS else file_format.single_text_field

    @property
    def format_key(self) -> Any:
        """The representation of `file_format` in fingerprints."""
        return self.file_format.fingerprint_key if isinstance(self.file_format, RecordFormat) else self.file_format

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key that changes with the file or its format, but not when its directory is moved.

        It omits `single_text_field`, which stored indexes have in the build fingerprint instead.
        """
        identity = self.name, self.size, self.mtime_ns
        if self.single_text_field:
            return identity
        if (
            isinstance(self.file_format, TokenFormat)
            and get_extension(self.path) == ".bin"
            and get_idx_path(self.path).exists()
        ):
            return *identity, self.format_key, get_file_signature(get_idx_path(self.path))
        if get_extension(self.path) in SPREADSHEET_EXTENSIONS:
            return *identity, self.format_key, _SPREADSHEET_READER_VERSION
        return *identity, self.format_key


class DiscoveredFiles(NamedTuple):
    """The result of `find_files`."""

    files: list[CorpusFile]  # In document order.
    skipped_files: list[CorpusFile]  # Largest first. Excludes PropMe's own outputs.


def find_files(
    sources: Iterable[Path], excluded: Iterable[Path] = (), named_fields: NamedFields | None = None
) -> DiscoveredFiles:
    """Return the data files in `sources`, omitting `excluded`.

    Directories are searched recursively. A file that is listed in `sources` is read regardless of its type.
    """
    named_fields, sources, excluded = named_fields or NamedFields(), list(sources), list(excluded)
    for path in [*sources, *excluded]:
        if not (path.exists() or (path in excluded and path.is_symlink())):
            raise PropMeError(f"no such file or directory: {path}")
    real_excluded, real_sources = set(map(os.path.realpath, excluded)), set(map(os.path.realpath, sources))

    files: dict[str, CorpusFile] = {}  # Keyed by real path, so that links to one file count once.
    discovered_files: dict[str, CorpusFile] = {}
    for source in sources:
        root = source if source.is_dir() else source.parent
        paths = sorted(_walk_directory(source, set(), real_excluded), key=str) if source.is_dir() else [source]
        files_by_path = {
            path: CorpusFile(path.absolute(), str(path.relative_to(root)), *get_file_signature(path))
            for path in paths
            # An .idx file is read with its .bin file.
            if not (get_extension(path) == ".idx" and path.with_suffix(".bin").exists())
        }
        selected_paths = [path for path in files_by_path if not _is_excluded(path, real_excluded)]
        for path in selected_paths:
            if files_by_path[path].size < _MAX_LFS_POINTER_BYTES and get_file_type(path) is not FileType.NON_TEXT:
                check_not_lfs_pointer(path)
        if source.is_dir():
            # A hidden or unknown file that is also an explicit source is read as that source, and must not raise here.
            selected_paths = [path for path in selected_paths if not _is_explicit_source(path, root, real_sources)]
            selected_paths, plain_text_paths = select_data_files(
                root, selected_paths, lambda path: _has_text(path, named_fields), _has_custom_text_field(named_fields)
            )
            files_by_path |= {path: files_by_path[path]._replace(is_plain_text=True) for path in plain_text_paths}
        real_paths = {path: os.path.realpath(path) for path in files_by_path}
        for path in selected_paths:
            files.setdefault(real_paths[path], files_by_path[path])
        discovered_files |= {real_paths[path]: file for path, file in files_by_path.items()}

    skipped_files = sorted(
        (file for path, file in discovered_files.items() if path not in files), key=lambda file: -file.size
    )
    if not files:
        hint = f" (skipped {skipped_files[0].path}; pass its path to read it)" if skipped_files else ""
        raise PropMeError(f"found no records, token files, text or source files to index{hint}")
    _reject_compressed_duplicates(files.values())
    return DiscoveredFiles(list(files.values()), skipped_files)


def check_index_has_no_data(directory: Path, excluded: Iterable[Path]) -> None:
    """Raise PropMeError if the index `directory` also contains data files, since either could be the corpus."""
    real_excluded = set(map(os.path.realpath, excluded))
    data_types = (*RECORD_FILE_TYPES, FileType.TOKENS, FileType.PROSE)
    for path in sorted(_walk_directory(directory, set(), real_excluded)):
        if get_file_type(path) in data_types and not (
            sidecars.is_readme_or_license(path) or _is_excluded(path, real_excluded)
        ):
            raise PropMeError(
                f"{directory} contains both an index and {path}; pass the corpus files explicitly, or pass them to "
                "--exclude to read the index"
            )


def _walk_directory(directory: Path, ancestors: set[Path], excluded: Collection[str]) -> Iterator[Path]:
    """Yield the files below `directory`, following symlinks and skipping tool state, models and PropMe's outputs.

    `ancestors` contains the resolved parent directories, to detect symlink cycles.
    """
    real_path = directory.resolve()
    is_inaccessible = not os.access(directory, os.R_OK | os.X_OK)
    if real_path in ancestors or (is_inaccessible and _is_excluded(directory, excluded)):
        return
    if own_outputs.is_output_directory(directory):
        return
    entries = [Path(entry) for entry in os.scandir(directory) if not sidecars.is_tool_state(entry.name)]
    files = [path for path in entries if not path.is_dir()]
    tool_files = own_outputs.find_index_files(directory, files) | sidecars.find_model_files(directory, files)
    for path in set(files) - tool_files:
        if path.exists():
            if not own_outputs.is_output_file(path):
                yield path
        elif get_file_type(path) is not FileType.NON_TEXT and not _is_excluded(path, excluded):
            raise PropMeError(f"{path} is a broken link to {path.readlink()}; restore its target{EXCLUDE_HINT}")
    for path in set(entries).difference(files):
        yield from _walk_directory(path, ancestors | {real_path}, excluded)


def _is_excluded(path: Path, excluded: Collection[str]) -> bool:
    return bool(excluded) and any(
        os.path.realpath(candidate_path) in excluded for candidate_path in [path, *path.parents]
    )


def _is_explicit_source(path: Path, root: Path, real_sources: Collection[str]) -> bool:
    """Return whether `path` is hidden or of unknown type, and it or a parent below `root` is in `real_sources`."""
    if len(real_sources) == 1 or not (is_hidden(path, root) or get_file_type(path) is FileType.UNKNOWN):
        return False
    relative_path = path.relative_to(root)
    return any(
        os.path.realpath(root / candidate_path) in real_sources
        for candidate_path in [relative_path, *relative_path.parents[:-1]]
    )


def _has_custom_text_field(named_fields: NamedFields) -> bool:
    """Return whether --text-field names a field that only records can have. A text file has the field `text`."""
    return named_fields.text not in ((), ("text",))


def _has_text(path: Path, named_fields: NamedFields) -> bool:
    try:
        find_record_format(path, NamedFields(named_fields.text))
    except PropMeError:
        return False
    return True


def _reject_compressed_duplicates(files: Iterable[CorpusFile]) -> None:
    """Raise PropMeError if two of `files` differ only in their compression extension."""
    paths_by_uncompressed_path: dict[Path, Path] = {}
    for file in files:
        uncompressed_path = (
            file.path.with_suffix("") if file.path.suffix.lower() in COMPRESSION_EXTENSIONS else file.path
        )
        if (other_path := paths_by_uncompressed_path.setdefault(uncompressed_path, file.path)) != file.path:
            raise PropMeError(
                f"{other_path} and {file.path} differ only in compression and would be counted twice; "
                "pass one to --exclude"
            )


def detect_formats(files: list[CorpusFile], named_fields: NamedFields, token_format: TokenFormat) -> list[CorpusFile]:
    """Return `files` with `file_format` set. Raise PropMeError if a file has no readable format."""
    try:
        resolved_files = [file._replace(file_format=_detect_format(file, named_fields, token_format)) for file in files]
    except PropMeError as error:
        raise PropMeError(f"{error}{EXCLUDE_HINT if len(files) > 1 else ''}") from None
    if len(resolved_files) == 1 and isinstance(resolved_files[0].file_format, TextFormat):
        check_has_valid_segment(resolved_files[0].path, resolved_files[0].file_format)
    return resolved_files


def _detect_format(file: CorpusFile, named_fields: NamedFields, token_format: TokenFormat) -> FileFormat:
    path, file_type = file.path, get_file_type(file.path)
    if file_type is FileType.UNREADABLE:
        raise make_unreadable_error(path)
    if file_type is FileType.TOKENS:
        if path.suffix.lower() in COMPRESSION_EXTENSIONS:
            raise PropMeError(f"{path} is a compressed token file; decompress it")
        if named_fields != NamedFields():
            raise PropMeError(f"{path} contains token ids and has no fields; omit the text, id and source field flags")
        return token_format._replace(width=detect_token_width(path, token_format.width))
    needs_records = _has_custom_text_field(named_fields) or named_fields.id or named_fields.source
    if file.is_plain_text or (file_type in TEXT_FILE_TYPES and not needs_records):
        return TextFormat(
            token_format.special_tokens.separator_text if get_extension(path) in (".txt", ".text") else b""
        )
    return find_record_format(path, named_fields)
