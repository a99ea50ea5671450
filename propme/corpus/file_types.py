"""Classify the files of a directory, and select those that contain its data.

Each file is read, is a known sidecar, or raises an error. If an index silently lacked part of the training data, leaks
of that part would go undetected.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from propme.corpus.llmc import is_llmc_file
from propme.corpus.megatron import get_idx_path
from propme.corpus.sidecars import is_readme_or_license, is_sidecar
from propme.errors import PropMeError
from propme.readers import columnar
from propme.readers.records import JSON_EXTENSIONS, SPREADSHEET_EXTENSIONS
from propme.readers.streams import COMPRESSION_EXTENSIONS, check_is_text, get_extension


class FileType(Enum):
    """The category of a file, which determines its reader."""

    RECORDS = auto()
    SPREADSHEETS = auto()
    TOKENS = auto()
    PROSE = auto()
    SOURCE = auto()
    UNREADABLE = auto()  # A known data format that must be converted first.
    UNKNOWN = auto()
    NON_TEXT = auto()


_JSON_LINES_HINT = 'save its texts as JSON Lines, such as {"text": "..."},'
# The extensions of each unsupported format, with its name and a conversion hint.
_UNREADABLE_FORMATS = {
    ".warc .wet .wat .arc": ("a web archive", f"{_JSON_LINES_HINT} with warcio or datatrove"),
    ".tar .tgz .zip .7z .rar .lz4 .br": ("an archive", "unpack it"),
    ".mds": ("a MosaicML shard", f"{_JSON_LINES_HINT} with mosaicml-streaming"),
    ".tfrecord .tfrecords": ("a TFRecord file", f"{_JSON_LINES_HINT} with TensorFlow"),
    ".xlsx .xls .ods": ("a workbook", "save it as CSV"),
    ".h5 .hdf5 .orc .avro .pkl .pickle .db .sqlite .sqlite3": ("a binary table", f"{_JSON_LINES_HINT} with pandas"),
    ".pdf .doc .docx .odt .rtf .epub": ("a formatted document", "convert it to .txt with pdftotext or pandoc"),
    ".npz": ("a NumPy archive", "save its array of token ids as .npy"),
    ".bin": ("a binary file with no .idx", "add Megatron's .idx file or, for raw token ids, rename it to *.npy"),
}
_EXTENSIONS_BY_TYPE = {
    FileType.RECORDS: " ".join([*JSON_EXTENSIONS, *columnar.EXTENSIONS]),
    FileType.SPREADSHEETS: " ".join(SPREADSHEET_EXTENSIONS),
    FileType.TOKENS: ".npy",
    FileType.PROSE: ".txt .text .md .markdown .rst .tex .org .adoc .pod .html .htm .xml",
    FileType.SOURCE: ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cs .go .rs .java .kt .scala .swift .m .js .jsx .mjs "
    ".ts .tsx .css .rb .php .pl .pm .lua .r .jl .hs .ml .clj .ex .erl .dart .zig .f90 .s .asm .sh .bash .ps1 .sql "
    ".toml .yaml .yml",
    FileType.UNREADABLE: " ".join(_UNREADABLE_FORMATS),
    # Images, audio, compiled programs, weights and lock files.
    FileType.NON_TEXT: ".png .jpg .jpeg .gif .svg .webp .ico .ttf .woff .woff2 .mp3 .wav .flac .mp4 .pyc .so .o .a "
    ".class .safetensors .gguf .lock",
}
_TYPES_BY_EXTENSION = {
    extension: file_type for file_type, extensions in _EXTENSIONS_BY_TYPE.items() for extension in extensions.split()
}
RECORD_FILE_TYPES = (FileType.RECORDS, FileType.SPREADSHEETS)
TEXT_FILE_TYPES = (FileType.PROSE, FileType.SOURCE)

EXCLUDE_HINT = ". If it is not part of the corpus, pass it to --exclude"
_CONFIG_EXTENSIONS = (".json", *SPREADSHEET_EXTENSIONS)  # In a source tree, these are often configuration files.
# Within these limits, the scripts in a dataset directory are treated as its loading scripts.
_SCRIPT_EXTENSIONS, _MAX_SCRIPT_COUNT, _MAX_SCRIPT_BYTES = (".py", ".sh", ".bash"), 3, 100_000
_MAX_LISTED_FILES = 3


class DataFiles(NamedTuple):
    """The result of `select_data_files`."""

    paths: list[Path]  # Sorted.
    plain_text_paths: set[Path]  # The paths that are read as text, regardless of their extension and the named fields.


def get_file_type(path: Path) -> FileType:
    """Return the type of `path`, from its extension and, for `.bin`, its header or `.idx` file."""
    extension = get_extension(path)
    if extension == ".bin" and (get_idx_path(path).exists() or is_llmc_file(path)):
        return FileType.TOKENS
    if not extension and path.suffix.lower() in COMPRESSION_EXTENSIONS:
        return FileType.RECORDS
    return _TYPES_BY_EXTENSION.get(extension, FileType.UNKNOWN)


def make_unreadable_error(path: Path, hint: str = "") -> PropMeError:
    """Return an error that names the format of `path` and how to convert it, followed by `hint`."""
    for extensions, (format_name, conversion_hint) in _UNREADABLE_FORMATS.items():
        if get_extension(path) in extensions.split():
            return PropMeError(
                f"{path} is {format_name} ({get_extension(path)}), which cannot be indexed; {conversion_hint}{hint}"
            )
    return PropMeError(f"{path} has no known format; if it is text or JSON Lines, add .txt or .jsonl{hint}")


def select_data_files(
    root: Path, paths: list[Path], has_text: Callable[[Path], bool], prefer_records: bool
) -> DataFiles:
    """Select the data files among the `paths` below `root`. Raise PropMeError if one cannot be read.

    `has_text` returns whether a file has records with text. With `prefer_records`, record files are the main data even
    if other files are larger.
    """
    paths_by_type: dict[FileType, list[Path]] = defaultdict(list)
    for path in paths:
        if not is_sidecar(path, has_text):
            paths_by_type[get_file_type(path)].append(path)

    record_paths = paths_by_type[FileType.RECORDS] + paths_by_type[FileType.SPREADSHEETS]
    token_paths, source_paths = paths_by_type[FileType.TOKENS], paths_by_type[FileType.SOURCE]
    unreadable_paths = paths_by_type[FileType.UNREADABLE] + paths_by_type[FileType.UNKNOWN]
    text_paths = paths_by_type[FileType.PROSE] + source_paths
    if (
        (record_paths or token_paths)
        and len(source_paths) <= _MAX_SCRIPT_COUNT
        and _sum_data_sizes(source_paths) <= _MAX_SCRIPT_BYTES
    ):
        text_paths = [path for path in text_paths if get_extension(path) not in _SCRIPT_EXTENSIONS]
    largest_group = (
        record_paths
        if prefer_records and record_paths
        else max(record_paths, token_paths, text_paths, key=_sum_data_sizes)
    )
    if largest_group is not text_paths:
        text_paths = [path for path in text_paths if not is_readme_or_license(path)]

    plain_text_paths = set(text_paths) if record_paths else set()  # Named fields apply only to the record files.
    is_source_tree = largest_group is text_paths and len(source_paths) > _MAX_SCRIPT_COUNT
    if is_source_tree:  # Every text file is a document.
        other_paths = {
            path for path in record_paths if get_extension(path) in _CONFIG_EXTENSIONS and not has_text(path)
        }
        other_paths |= set(filter(_is_text_file, paths_by_type[FileType.UNKNOWN]))
        record_paths, unreadable_paths = (
            [path for path in group if path not in other_paths] for group in (record_paths, unreadable_paths)
        )
        text_paths, plain_text_paths = [*text_paths, *other_paths], plain_text_paths | other_paths
    else:
        hidden_paths = {
            path for path in record_paths + token_paths + text_paths + unreadable_paths if is_hidden(path, root)
        }
        dotfiles = {path for path in hidden_paths if _is_dotfile_config(path, has_text)}
        if hidden_data := sorted(hidden_paths - dotfiles):
            raise PropMeError(f"{hidden_data[0]} is hidden but may be data; pass its path to read it{EXCLUDE_HINT}")
        record_paths, text_paths, unreadable_paths = (
            [path for path in group if path not in dotfiles] for group in (record_paths, text_paths, unreadable_paths)
        )

    _reject_unreadable([path for path in unreadable_paths if _sum_data_sizes([path])])
    if token_paths and (record_paths or text_paths):
        raise PropMeError(
            f"{token_paths[0]} may contain the tokens of {(record_paths or text_paths)[0]}, or other data; "
            "pass the corpus files explicitly, or pass the others to --exclude"
        )
    return DataFiles(sorted(record_paths + text_paths + token_paths, key=str), plain_text_paths)


def _reject_unreadable(paths: list[Path]) -> None:
    if not paths:
        return
    largest_path, *other_paths = sorted(paths, key=lambda path: -_sum_data_sizes([path]))
    examples = ", ".join(map(str, other_paths[:_MAX_LISTED_FILES]))
    other_files_note = f". {len(other_paths):,} more file(s) cannot be read, such as {examples}" if other_paths else ""
    raise make_unreadable_error(largest_path, EXCLUDE_HINT + other_files_note)


def _is_text_file(path: Path) -> bool:
    try:
        check_is_text(path)
    except PropMeError:
        return False
    return path.is_file()


def is_hidden(path: Path, root: Path) -> bool:
    """Return whether any component of `path` below `root` starts with a dot."""
    return any(part.startswith(".") for part in path.relative_to(root).parts)


def _is_dotfile_config(path: Path, has_text: Callable[[Path], bool]) -> bool:
    """Return whether a hidden file is tool configuration, such as `.env` or `.circleci/config.yml`."""
    extension = get_extension(path)
    if not path.name.startswith("."):
        return extension in (".yml", ".yaml", ".toml")
    return not path.suffix or get_file_type(path) is FileType.SOURCE or (extension == ".json" and not has_text(path))


def _sum_data_sizes(paths: Iterable[Path]) -> int:
    """Return the total size of `paths` in bytes, excluding READMEs and licences."""
    return sum(path.stat().st_size for path in paths if not is_readme_or_license(path))
