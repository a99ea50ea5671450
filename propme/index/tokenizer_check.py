"""Resolve the tokenizer of an index or of token files, and reject a wrong one, with which nothing would match."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from propme.corpus.delimiter_tokens import get_special_token_ids
from propme.corpus.discovery import CorpusFile
from propme.corpus.token_files import TokenFile, TokenFormat
from propme.errors import PropMeError
from propme.formats.index_paths import TOKENIZER
from propme.index.layout import Manifest, build_corruption_error
from propme.index.shard import Shard
from propme.text.tokenizer import Tokenizer, load_tokenizer

_PAPER_TOKENIZER = "meta-llama/Llama-2-7b-hf"  # The default for an index that stores no tokenizer.
_WINDOW_TOKENS = 300
_DOCUMENTS_PER_WINDOW = 3  # An index is sampled by document, and documents may be shorter than a window.
# (windows, minimum tokens per sample). Tokens at the ends of a sample may re-encode differently and dominate a short
# one, so the second attempt is a fallback for padded files and very short documents.
_SAMPLING_ATTEMPTS = ((8, 16), (512, 4))
# The fraction of n-grams that a round trip must preserve. The correct tokenizer preserves nearly all. GPT-2's preserves
# up to 0.87 on Llama ids of Danish text.
_NGRAM_LENGTH, _MIN_AGREEMENT = 5, 0.95
_MIN_REVERSAL_GAIN = 0.02  # The gain in agreement from reversing the samples that identifies a reversed index.


def resolve_tokenizer(
    shards_by_directory: Mapping[Path, Sequence[Shard]],
    manifests: Sequence[Manifest | None],
    requested_source: str | Path | None,
) -> Tokenizer:
    """Return the tokenizer of all directories: the stored one, or else `requested_source`.

    Raise PropMeError if the two differ, or if the tokenizer or token width does not match a directory.
    """
    first_directory = next(iter(shards_by_directory))
    with_manifests = [
        (directory, manifest) for directory, manifest in zip(shards_by_directory, manifests, strict=True) if manifest
    ]
    if with_manifests:
        tokenizer = load_stored_tokenizer(*with_manifests[0])
        for candidate in [tokenizer, load_tokenizer(requested_source)] if requested_source else [tokenizer]:
            for directory, build_manifest in with_manifests:
                if candidate.fingerprint != build_manifest.tokenizer_fingerprint:
                    raise PropMeError(
                        f"{directory} was built with the tokenizer {build_manifest.tokenizer}, "
                        f"which differs from {candidate.name}; "
                        "use one tokenizer for all indexes, and omit --tokenizer-model"
                    )
    else:
        stored_path = first_directory / TOKENIZER
        tokenizer = load_tokenizer(requested_source or (stored_path if stored_path.exists() else _PAPER_TOKENIZER))
    checker = _RoundTripChecker(tokenizer, "--tokenizer-model")
    for shards, manifest in zip(shards_by_directory.values(), manifests, strict=True):
        for shard in shards:
            if shard.token_width != shards_by_directory[first_directory][0].token_width:
                raise PropMeError(
                    f"{shard.get_path('tokenized')} has {shard.token_width}-byte tokens, unlike the preceding shards"
                )
        if manifest is None:
            _check_shards(shards, checker)
    return tokenizer


def load_stored_tokenizer(directory: Path, manifest: Manifest) -> Tokenizer:
    """Load the tokenizer stored in `directory`, and verify it against the fingerprint in `manifest`."""
    path = directory / TOKENIZER
    if not path.is_file():
        raise build_corruption_error(path, "is missing")
    with suppress(PropMeError):
        tokenizer = load_tokenizer(path, manifest.tokenizer)
        if tokenizer.fingerprint == manifest.tokenizer_fingerprint:
            return tokenizer
    raise build_corruption_error(
        path, f"does not match the tokenizer {manifest.tokenizer}, which the index was built with"
    )


def check_token_files(files: Iterable[CorpusFile], tokenizer: Tokenizer) -> None:
    """Raise PropMeError if a pre-tokenized file in `files` does not match `tokenizer` or has no documents."""
    token_files = [(file.path, file.file_format) for file in files if isinstance(file.file_format, TokenFormat)]
    checker = _RoundTripChecker(tokenizer, "--tokenizer")
    for path, token_format in token_files:
        token_file = TokenFile(path, token_format)
        hint = "check --tokenizer and --separator-id, or pass the file to --exclude"
        samples = checker.select_samples(partial(_iter_file_windows, token_file), path, hint)
        checker.check_agreement(checker.compute_agreement(samples), path)
        token_file.check_has_documents()


def _iter_file_windows(token_file: TokenFile, window_count: int) -> Iterator[np.ndarray]:
    """Yield the tokens of `window_count` strided windows of `token_file`, split at document boundaries."""
    for start in range(0, len(token_file.ids), max(len(token_file.ids) // window_count, _WINDOW_TOKENS)):
        for _, ids in token_file.iter_documents(start, min(start + _WINDOW_TOKENS, len(token_file.ids))):
            yield ids


def _check_shards(shards: Sequence[Shard], checker: "_RoundTripChecker") -> None:
    """Raise PropMeError if the `shards` of one directory fail the round trip, or store reversed documents."""
    directory, iter_windows = shards[0].directory, partial(_iter_shard_windows, shards, checker.tokenizer)
    samples = checker.select_samples(iter_windows, directory, "rebuild the index with build_index.py")
    agreement = checker.compute_agreement(samples)
    reversed_agreement = checker.compute_agreement([ids[::-1] for ids in samples])
    if reversed_agreement >= max(_MIN_AGREEMENT, agreement + _MIN_REVERSAL_GAIN):
        raise PropMeError(f"{directory} stores reversed documents (infini-gram's version 5); rebuild it as version 4")
    checker.check_agreement(agreement, directory)


def _iter_shard_windows(shards: Sequence[Shard], tokenizer: Tokenizer, window_count: int) -> Iterator[np.ndarray]:
    """Yield the first tokens of strided documents of `shards`. Raise PropMeError if `tokenizer` lacks their ids."""
    vocabulary_size, sample_size = len(tokenizer.token_bytes), -(-window_count * _DOCUMENTS_PER_WINDOW // len(shards))
    for shard in shards:
        for document_index in {shard.document_count * (2 * n + 1) // (2 * sample_size) for n in range(sample_size)}:
            ids = shard.get_document_tokens(document_index)[:_WINDOW_TOKENS]
            if not ids.max(initial=0) < vocabulary_size < 256**shard.token_width:
                raise PropMeError(
                    f"{tokenizer.name} is not the tokenizer of {shard.directory}: it has {vocabulary_size:,} ids, and "
                    f"the index has {shard.token_width}-byte ids up to {ids.max(initial=0):,} or more; "
                    "pass the index's tokenizer as --tokenizer-model"
                )
            yield ids


class _RoundTripChecker:
    """Checks that decoding and re-encoding with `tokenizer` preserves token ids. `flag` sets the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, flag: str) -> None:
        self.tokenizer, self._flag = tokenizer, flag

    @cached_property
    def _special_token_ids(self) -> list[int]:
        return list(get_special_token_ids(self.tokenizer).values())

    def select_samples(
        self, iter_windows: Callable[[int], Iterable[np.ndarray]], path: Path, hint: str
    ) -> list[np.ndarray]:
        """Return the text spans of `iter_windows(window_count)`. If `path` has none, raise PropMeError with `hint`."""
        for window_count, min_tokens in _SAMPLING_ATTEMPTS:
            spans = (span for ids in iter_windows(window_count) for span in self._iter_text_spans(ids))
            if samples := [span for span in spans if len(span) >= min_tokens]:
                return samples
        raise PropMeError(
            f"cannot check that {self.tokenizer.name} is the tokenizer of {path}: "
            f"a sample has no {min_tokens} consecutive text tokens; {hint}"
        )

    def _iter_text_spans(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the spans of `ids` between special tokens, each from its first word boundary."""
        token_bytes = self.tokenizer.token_bytes
        for span in np.split(ids, np.flatnonzero(np.isin(ids, self._special_token_ids))):
            word_starts = (offset for offset, token in enumerate(span.tolist()) if token_bytes[token].startswith(b" "))
            yield span[next(word_starts, 1) :]

    def check_agreement(self, agreement: float, path: Path) -> None:
        """Raise PropMeError if the `agreement` on a sample of `path` is below `_MIN_AGREEMENT`."""
        if agreement < _MIN_AGREEMENT:
            raise PropMeError(
                f"{self.tokenizer.name} is not the tokenizer of {path}: a round trip preserves {agreement:.0%} of a "
                f"sample; pass the tokenizer that encoded it as {self._flag}"
            )

    def compute_agreement(self, samples: list[np.ndarray]) -> float:
        """Return the fraction of the token n-grams in `samples` that a round trip preserves."""
        is_preserved = []
        for ids in samples:
            ngram_length = min(_NGRAM_LENGTH, len(ids))
            preserved_ngrams = set(_iter_ngrams(self.tokenizer.encode(self.tokenizer.decode(ids)), ngram_length))
            is_preserved += [ngram in preserved_ngrams for ngram in _iter_ngrams(ids, ngram_length)]
        return sum(is_preserved) / len(is_preserved)


def _iter_ngrams(ids: np.ndarray, length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(ids[offset:].tolist() for offset in range(length)), strict=False)
