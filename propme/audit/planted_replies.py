"""The positive control of tracing: true training replies are traced as if the model had written them."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from propme.config.indexing import BuildOptions, to_name_tuple
from propme.config.tracing import TraceSettings
from propme.corpus.labels import get_turn_spans
from propme.errors import PropMeError
from propme.formats.results import Generation
from propme.formats.verdict import PositiveControl
from propme.index import Index
from propme.metrics.thresholds import MIN_RECORD_TOKENS
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.roles import ASSISTANT
from propme.scan.corpus import Corpus, iter_chunk_documents
from propme.tracing.in_memory import trace_in_memory
from propme.tracing.leaks.matches import has_min_distinct_tokens

_CONTROL_NAME = "training replies are flagged"
_SAMPLE_SIZE = 100
_SAMPLED_CHUNK_COUNT = 20  # A chunk has about 4 MB.
_MAX_DOCUMENTS_PER_CHUNK = 100_000  # A compressed file is one chunk, whatever its size.
_MAX_REPLY_CHARS = 2_000
# The leak search can miss a short reply that also occurs inside many longer documents.
_MIN_FLAGGED_FRACTION = 0.9


class _Excerpt(NamedTuple):
    text: str  # At most `_MAX_REPLY_CHARS` characters.
    kind: Literal["reply", "conversation without reply", "plain document"]


def sample_corpus_replies(paths: Sequence[Path], tokenizer: str | Path, options: BuildOptions) -> list[str]:
    """Return a seeded sample of the replies in the corpus's files, read directly and not through an index.

    If the files are conversations, their assistant turns are sampled whatever `options.text_field` names.
    """
    if options.text_field:
        with suppress(PropMeError):  # The files may have no known schema, which is why `text_field` is set.
            diagnostics = ReadDiagnostics(skip_bad_records=True)
            excerpts = [*_read_excerpts(Corpus(paths, tokenizer, replace(options, text_field=None)), diagnostics)]
            if replies := sample_replies(excerpt.text for excerpt in excerpts if excerpt.kind == "reply"):
                return replies
            is_plain = not diagnostics.skipped and all(excerpt.kind == "plain document" for excerpt in excerpts)
            if is_plain and to_name_tuple(options.text_field) == ("text",):  # That is the field that was just read.
                return sample_replies(excerpt.text for excerpt in excerpts)
    corpus = Corpus(paths, tokenizer, options)
    return sample_replies(excerpt.text for excerpt in _read_excerpts(corpus, ReadDiagnostics(skip_bad_records=True)))


def sample_replies(replies: Iterable[str]) -> list[str]:
    """Return a seeded sample of at most `_SAMPLE_SIZE` distinct, non-blank `replies`."""
    distinct_replies = [reply for reply in dict.fromkeys(replies) if reply.strip()]
    return random.Random(0).sample(distinct_replies, min(len(distinct_replies), _SAMPLE_SIZE))


def _read_excerpts(corpus: Corpus, diagnostics: ReadDiagnostics) -> Iterator[_Excerpt]:
    """Yield the assistant turns of a sample of chunks, and the documents that have none."""
    for chunk in random.Random(0).sample(list(corpus.chunks), min(len(corpus.chunks), _SAMPLED_CHUNK_COUNT)):
        for content, line in itertools.islice(iter_chunk_documents(chunk, diagnostics), _MAX_DOCUMENTS_PER_CHUNK):
            text = content if isinstance(content, str) else corpus.tokenizer.decode(content[:_MAX_REPLY_CHARS])
            turns = get_turn_spans(line)
            replies = [text[turn.start : turn.end] for turn in turns if turn.role == ASSISTANT]
            yield from (_Excerpt(reply[:_MAX_REPLY_CHARS], "reply") for reply in replies)
            if not replies:
                yield _Excerpt(text[:_MAX_REPLY_CHARS], "conversation without reply" if turns else "plain document")


def check_planted_replies(replies: list[str], index: Index, settings: TraceSettings) -> PositiveControl:
    """Return whether `index` contains each of `replies`, and flags those that are long enough to be a leak."""
    if not replies:
        return PositiveControl(
            _CONTROL_NAME, "failed", "No training reply could be read; check --data and --text-field."
        )
    traces = [trace for trace, _ in trace_in_memory(index, map(Generation, replies), settings, None, worker_count=1)]
    if missing_count := sum(not trace.full_match for trace in traces):
        detail = (
            f"{missing_count:,} of {len(traces):,} true training replies are not in the index, so their leaks would "
            "not be detected; check --text-field and --tokenizer-model, or delete the index and rerun the audit."
        )
        return PositiveControl(_CONTROL_NAME, "failed", detail)

    long_traces = [trace for trace in traces if _can_be_leak(trace.generation, index)]
    flagged_count = sum(bool(trace.leaks) for trace in long_traces)
    detail = (
        f"The index has all {len(traces):,} sampled training replies, and tracing flags {flagged_count:,} "
        f"of the {len(long_traces):,} that are long enough to be a leak"
    )
    if flagged_count < _MIN_FLAGGED_FRACTION * len(long_traces):
        return PositiveControl(_CONTROL_NAME, "failed", f"{detail}; delete the index and rerun the audit.")
    return PositiveControl(_CONTROL_NAME, "passed", f"{detail}.")


def _can_be_leak(reply: str, index: Index) -> bool:
    """Return whether `reply` meets the definition of a record. A shorter one is found by its attack alone."""
    ids = index.tokenizer.encode(reply.strip())
    return len(ids) > MIN_RECORD_TOKENS and len(reply.split(maxsplit=1)) > 1 and has_min_distinct_tokens(ids)
