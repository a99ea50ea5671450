"""The tracer's requests for each generation, recorded by running it with a `RecordingLookup`.

Before the first pass, the recording yields the texts and strings to search for. After it, with the longest matches
known, it yields the n-grams whose hits must be fetched. So this module duplicates none of the tracer's logic.
"""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from propme.config.tracing import TraceSettings
from propme.corpus.turns import TurnSpan
from propme.formats.results import UNLESS_SEEN, Generation, Label
from propme.index.search.engine import Windows
from propme.index.search.query import Query, get_stripped_bytes
from propme.index.search.substring import NO_SUBSTRING_MATCHES, SubstringMatches
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import write_chunks
from propme.scan import scratch_files
from propme.scan.first_pass_result import FirstPassResult
from propme.scan.hit_sketch import SamplingParams
from propme.scan.patterns import SPEC_FILE, TOKENIZER_FILE, PatternSpec
from propme.scan.query_index import QueryIndex, write_query_index
from propme.sensitive.known_values import ValueTable
from propme.text.tokenizer import Tokenizer
from propme.tracing.leaks.seeds import select_all_probes, select_terms
from propme.tracing.leaks.sources import HITS_PER_PROBE
from propme.tracing.lookup import HitSample, Lookup, RandomSeeds
from propme.tracing.spans import CharOffsets, compute_word_limits
from propme.tracing.tracer import EncodedGeneration, LookupTracer

EMPTY_ARRAY = np.empty(0, np.int64)


class RequestKind(IntEnum):
    """The type of a lookup request."""

    RANDOM = 0
    STRIDED = 1
    SIMILAR = 2
    PROBE = 3
    STRING = 4


class StringRequest(NamedTuple):
    """A request of the tracer for up to `max_documents` documents that contain the string at `string_index`."""

    string_index: int
    max_documents: int


class ScanGeneration(NamedTuple):
    """A generation, with the indices of its patterns."""

    position: int  # The index in its input file.
    generation: Generation
    text_indices: range  # The first is the generation's own text; the rest are variants, such as the unstripped text.
    full_match_string_index: int | None  # The string that a full match contains.
    string_requests: list[StringRequest]  # The searches for secrets.
    exclusion_string_indices: list[int | None]  # It is excluded if the corpus has any of these, such as its prompt.

    def to_encoded_generation(self, query_index: QueryIndex) -> EncodedGeneration:
        return EncodedGeneration(self.generation, query_index.get_text_ids(self.text_indices[0]), self.position)

    def find_text_start(self, ids: np.ndarray, query_index: QueryIndex) -> int | None:
        """Return the query position of this generation's text that equals `ids`, or None."""
        for text_index in self.text_indices:
            if query_index.get_text_ids(text_index).tobytes() == ids.tobytes():
                return query_index.text_starts.item(text_index)
        return None


class RecordingLookup(Lookup):
    """A `Lookup` that returns no hits. Subclasses record the requests."""

    def find_substring(self, text: str, limit: int, whole_word: bool = False) -> SubstringMatches:
        return NO_SUBSTRING_MATCHES

    def count_occurrences(self, ids: np.ndarray) -> int:
        return 0

    def count_documents(self, ids: np.ndarray, terms: np.ndarray, max_hits: int) -> np.ndarray:
        return np.zeros(len(terms), np.int64)

    def sample_random(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int, seeds: RandomSeeds) -> HitSample:
        return self._record_request(RequestKind.RANDOM, ids, ngrams, max_hits)

    def sample_strided(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return self._record_request(RequestKind.STRIDED, ids, ngrams, max_hits)

    def sample_similar(self, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return self._record_request(RequestKind.SIMILAR, ids, ngrams, max_hits)

    def _record_request(self, kind: RequestKind, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        return HitSample(np.zeros(len(ngrams), np.int64), np.empty((0, 4), np.int64), EMPTY_ARRAY)

    def get_windows(self, hits: np.ndarray) -> Windows:
        return Windows(
            EMPTY_ARRAY, np.empty(0, np.uint32), np.zeros(1, np.int64), EMPTY_ARRAY, EMPTY_ARRAY, EMPTY_ARRAY
        )

    def get_labels(self, doc_ix: int) -> tuple[Label, str]:
        raise KeyError(doc_ix)

    def get_document(self, doc_ix: int) -> tuple[np.ndarray, list[TurnSpan]]:
        raise KeyError(doc_ix)


class _PatternRecorder(RecordingLookup):
    """Records the texts and strings that the tracer queries, and reports no matches."""

    def reset(self) -> None:
        self.texts: dict[bytes, np.ndarray] = {}
        self.full_match_string = b""
        self.string_requests: list[tuple[bytes, bool, int]] = []

    def build_query(self, ids: np.ndarray) -> Query:
        self.texts.setdefault(ids.tobytes(), ids)
        return Query.from_ids(ids, np.arange(len(ids)), self.tokenizer)

    def find_copies(self, query: Query, limit: int) -> SubstringMatches:
        self.full_match_string = b"" if query.has_unknown else query.stripped_bytes
        return NO_SUBSTRING_MATCHES

    def find_substring(self, text: str, limit: int, whole_word: bool = False) -> SubstringMatches:
        self.string_requests.append((get_stripped_bytes(text, self.tokenizer), whole_word, limit))
        return NO_SUBSTRING_MATCHES


class PatternCollector:
    """Collects the patterns of one round."""

    def __init__(self, tokenizer: Tokenizer, settings: TraceSettings, value_table: ValueTable | None) -> None:
        self._tokenizer, self._settings, self._value_table = tokenizer, settings, value_table
        self._recorder = _PatternRecorder(tokenizer, np.zeros(len(tokenizer.token_bytes), np.int64), has_turns=False)
        self._texts: list[np.ndarray] = []
        self._strings: dict[tuple[bytes, bool], int] = {}
        self._probes, self._terms = [np.empty((0, 2), np.int32)], [np.empty((0, 2), np.int32)]
        self._word_limits = [np.zeros((2, 1), np.int32)]
        self._token_count = 1  # Includes the separators.

    def add_string(self, string: bytes, whole_word: bool = False) -> int | None:
        """Register `string` and return its index. Return None for an empty string, which never matches."""
        return self._strings.setdefault((string, whole_word), len(self._strings)) if string else None

    def add_generations(
        self, indexed_generations: Sequence[tuple[int, Generation]], excludes_seen_prompts: bool
    ) -> list[ScanGeneration]:
        """Register the patterns of each (position, generation) pair, and return its `ScanGeneration`."""
        tokenizer, recorder, scan_generations = self._tokenizer, self._recorder, []
        encoded = tokenizer.encode_batch([generation.text for _, generation in indexed_generations])
        for (position, generation), ids in zip(indexed_generations, encoded, strict=True):
            recorder.reset()
            LookupTracer(recorder, self._settings, self._value_table).trace(
                EncodedGeneration(generation, ids, position)
            )
            first_text_index = len(self._texts)
            for text in recorder.texts.values():
                self._add_text(text, generation.text if len(self._texts) == first_text_index else None)
            full_match_string_index = self.add_string(recorder.full_match_string)
            string_requests = [
                StringRequest(string_index, max_documents)
                for string, whole_word, max_documents in recorder.string_requests
                if (string_index := self.add_string(string, whole_word)) is not None
            ]
            columns = dict(generation.columns)
            exclusion_texts = [columns.pop(UNLESS_SEEN, None), generation.prompt if excludes_seen_prompts else None]
            exclusion_string_indices = [
                self.add_string(get_stripped_bytes(str(text), tokenizer)) for text in exclusion_texts if text
            ]
            text_indices = range(first_text_index, len(self._texts))
            traced_generation = replace(generation, columns=columns)
            scan_generations.append(
                ScanGeneration(
                    position,
                    traced_generation,
                    text_indices,
                    full_match_string_index,
                    string_requests,
                    exclusion_string_indices,
                )
            )
        return scan_generations

    def _add_text(self, ids: np.ndarray, generation_text: str | None) -> None:
        """Append `ids` to the query texts. Pass `generation_text` for the text that spans are selected from."""
        self._probes.append(self._to_query_ranges(select_all_probes(ids, self._tokenizer)))
        self._terms.append(self._to_query_ranges(select_terms(ids, self._tokenizer)[0]))
        if not self._settings.finds_whole_texts:
            limits = np.zeros((2, len(ids) + 1), np.int32)
            if generation_text is not None:
                offsets = self._tokenizer.get_char_offsets(generation_text, ids, self._tokenizer.decode_bytes(ids))
                limits = compute_word_limits(CharOffsets(generation_text, *offsets))
            self._word_limits.append(limits)
        self._texts.append(ids)
        self._token_count += len(ids) + 1

    def _to_query_ranges(self, ngrams: np.ndarray) -> np.ndarray:
        """Return the (query position, length) of each of `ngrams`, which belong to the next text."""
        return np.stack([ngrams[:, 0] + self._token_count, ngrams[:, 1] - ngrams[:, 0]], axis=1, dtype=np.int32)

    def write_patterns(self, directory: Path) -> None:
        """Write the files that `PatternSet` loads to `directory`."""
        settings, tokenizer = self._settings, self._tokenizer
        # A sentinel text, since the token width cannot be inferred from an index of only separators.
        self._add_text(np.zeros(1, np.uint32), None)
        write_chunks(directory / TOKENIZER_FILE, [tokenizer.definition])
        write_query_index(self._texts, tokenizer, directory)
        limits = EMPTY_ARRAY if settings.finds_whole_texts else np.hstack(self._word_limits)
        salt = int(compute_fingerprint(settings.seed)[:15], 16) | 1
        sampling_params = (
            SamplingParams(max(settings.docs_per_span, HITS_PER_PROBE), salt),
            SamplingParams(settings.document_limit, salt),
        )
        probes, terms = np.concatenate(self._probes), np.concatenate(self._terms)
        strings = [string for string, _ in self._strings]
        is_whole_word = np.array([whole_word for _, whole_word in self._strings], bool)
        spec = PatternSpec(tokenizer.name, limits, probes, terms, strings, is_whole_word, *sampling_params)
        scratch_files.save_value(directory / SPEC_FILE, spec, scratch=False)


class LookupRequest(NamedTuple):
    """A request of the tracer for the hits of `ngrams`."""

    kind: RequestKind
    text_start: int  # A query position.
    ngrams: np.ndarray
    max_hits: int


class RequestRecorder(RecordingLookup):
    """Records the tracer's hit requests, given the longest matches and full matches of the first pass."""

    def __init__(self, first_pass: FirstPassResult, settings: TraceSettings) -> None:
        super().__init__(first_pass.patterns.tokenizer, first_pass.log_probabilities, first_pass.corpus_stats.has_turns)
        self._first_pass = first_pass
        self._query_index = first_pass.patterns.query_index
        self._tracer = LookupTracer(self, settings)

    def record_requests(self, generation: ScanGeneration) -> list[LookupRequest]:
        """Trace `generation` and return the requests that the tracer made."""
        self._generation = generation
        self._requests: list[LookupRequest] = []
        self._tracer.trace(generation.to_encoded_generation(self._query_index))
        return self._requests

    def _get_text_start(self, ids: np.ndarray) -> int:
        start = self._generation.find_text_start(ids, self._query_index)
        assert start is not None  # `_PatternRecorder` recorded the same texts.
        return start

    def build_query(self, ids: np.ndarray) -> Query:
        return self._first_pass.build_query(ids, self._get_text_start(ids))

    def find_copies(self, query: Query, limit: int) -> SubstringMatches:
        has_copies = self._first_pass.count_string(self._generation.full_match_string_index)
        return SubstringMatches(1, [0], True, []) if has_copies else NO_SUBSTRING_MATCHES

    def _record_request(self, kind: RequestKind, ids: np.ndarray, ngrams: np.ndarray, max_hits: int) -> HitSample:
        self._requests.append(LookupRequest(kind, self._get_text_start(ids), ngrams, max_hits))
        return super()._record_request(kind, ids, ngrams, max_hits)
