"""The corpus files that `BuildOptions` select. A build and a scan both use this, so they read the same documents."""

from collections.abc import Iterable
from pathlib import Path

from propme.config.indexing import BuildOptions, to_name_tuple
from propme.corpus import discovery
from propme.corpus.delimiter_tokens import find_delimiter_tokens
from propme.corpus.discovery import CorpusFile, DiscoveredFiles
from propme.corpus.schemas import NamedFields
from propme.corpus.token_files import TokenFormat
from propme.index import layout
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.streams import repair_surrogates
from propme.text.tokenizer import Tokenizer

_MAX_SKIPPED_FILE_EXAMPLES = 5


class CorpusInput:
    """The files in `paths`. Error messages write the field flags with `flag_prefix`."""

    def __init__(self, paths: Iterable[Path], options: BuildOptions, flag_prefix: str = "--") -> None:
        self._paths, self._options = list(paths), options
        self.excluded_paths = list(map(Path, to_name_tuple(options.exclude)))
        field_names = map(to_name_tuple, (options.text_field, options.id_field, options.source_field))
        self._named_fields = NamedFields(*field_names, flag_prefix=flag_prefix)

    def find_files(self) -> DiscoveredFiles:
        return discovery.find_files(self._paths, self.excluded_paths, self._named_fields)

    def detect_formats(self, files: list[CorpusFile], tokenizer: Tokenizer) -> list[CorpusFile]:
        """Return `files` with their formats. Token files are read as ids of `tokenizer`."""
        delimiters = find_delimiter_tokens(tokenizer, self._options.separator_id)
        token_format = TokenFormat(delimiters, len(tokenizer.token_bytes), select_token_width(tokenizer, self._options))
        return discovery.detect_formats(files, self._named_fields, token_format)


def select_token_width(tokenizer: Tokenizer, options: BuildOptions) -> int:
    """Return the bytes per token: 4 if `options.token_dtype` requests it, or else the minimum for `tokenizer`."""
    return 4 if options.token_dtype == "u32" else layout.get_token_width(len(tokenizer.token_bytes))


def list_example_names(skipped_files: list[CorpusFile]) -> list[str]:
    """Return the names of the first `skipped_files`, as manifests and summaries list them."""
    return [repair_surrogates(file.name, ReadDiagnostics()) for file in skipped_files[:_MAX_SKIPPED_FILE_EXAMPLES]]
