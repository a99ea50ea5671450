"""The human-text control: excerpts of held-out text that are traced instead of a setting's generations."""

import random
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from propme.errors import PropMeError
from propme.formats.per_generation import read_table
from propme.formats.results import UNLESS_SEEN
from propme.index import Index
from propme.metrics.terms import get_leak_eligible_mask
from propme.prompts.stored_conversations import encode_replies
from propme.readers.streams import read_json
from propme.runtime.format_version import FORMAT_VERSION

_MAX_ATTEMPTS = 50  # Documents sampled per excerpt to find one that is long enough.
_FALLBACK_LENGTH_FRACTION = 0.8
_MAX_CONSECUTIVE_SEEN = 2_000  # Limit on consecutive sampled documents that occur in the corpus.
_DUPLICATE_CHECK_TOKENS = 2_000  # A document is a duplicate if this many leading tokens occur in the corpus.


def read_generation_lengths(summary_path: Path) -> list[int]:
    """Return the token count of each generation that the leak rate in `summary_path` includes.

    Short texts are more often full matches, and long texts more often contain a passage. A control with other lengths
    would therefore give the wrong chance level. This includes empty generations.
    """
    summary = read_json(summary_path)
    table = read_table(summary_path, summary) if isinstance(summary, dict) else None
    if table is None:
        raise PropMeError(f"{summary_path} is not a summary with a per-generation table; rerun tracing")
    is_counted = get_leak_eligible_mask(table)
    return (table["tokens"][is_counted] if is_counted.any() else table["tokens"]).tolist()


class _SourceText(NamedTuple):
    """A plain document, or one reply of a conversation."""

    doc_ix: int
    token_count: int
    reply_ids: list[int]  # Empty for a plain document, which may be too long to cache.


class HumanTextSampler:
    """Samples excerpts from the documents of `held_out`, weighted by token count.

    Documents that also occur in `corpus` are excluded. If `corpus` is None, each line gets an `unless_seen` field for a
    scan to check.
    """

    def __init__(self, held_out: Index, corpus: Index | None, seed: int) -> None:
        if corpus and held_out.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
            raise PropMeError(
                f"{held_out.directories[0]} and {corpus.directories[0]} use different tokenizers, "
                "so token counts differ; rebuild the held-out index with the corpus's tokenizer"
            )
        self._held_out, self._corpus = held_out, corpus
        self._random = random.Random(seed)
        self._is_in_corpus: dict[int, bool] = {}  # By doc_ix, for each sampled document.
        self._get_source_texts = cache(self._read_source_texts)
        self.too_short_count = 0  # Excerpts for which no document was long enough.

    @property
    def excluded_count(self) -> int:
        """The number of sampled documents that were excluded because they occur in the corpus."""
        return sum(self._is_in_corpus.values())

    def sample_lines(self, lengths: list[int], count: int) -> list[dict[str, Any]]:
        """Return `count` excerpts, with token counts distributed as evenly as possible over `lengths`."""
        shuffled = self._random.sample(lengths, len(lengths))
        return [self._sample_line(shuffled[index % len(shuffled)]) for index in range(count)]

    def _sample_line(self, token_count: int) -> dict[str, Any]:
        source_text = self._sample_source_text(token_count)
        self.too_short_count += source_text.token_count < token_count
        # A reply is excerpted from its start, like a generation. A plain document is excerpted at any offset.
        offset = 0 if source_text.reply_ids else self._random.randint(0, max(source_text.token_count - token_count, 0))
        document = self._held_out.document(source_text.doc_ix, token_count, start=offset)
        return {
            "format_version": FORMAT_VERSION,
            "text": self._held_out.tokenizer.decode(source_text.reply_ids[:token_count] or document.ids),
            "prompt_id": source_text.doc_ix,  # The bootstrap then treats the excerpts of a document as one cluster.
            "domain": document.source,
            "doc_ix": source_text.doc_ix,
            "offset": offset,
            **({} if self._corpus else {UNLESS_SEEN: self._get_leading_text(source_text.doc_ix)}),
        }

    def _get_leading_text(self, doc_ix: int) -> str:
        return self._held_out.tokenizer.decode(self._held_out.document(doc_ix, _DUPLICATE_CHECK_TOKENS).ids)

    def _sample_source_text(self, token_count: int) -> _SourceText:
        """Return a random text with at least `token_count` tokens, or else one of the longest candidates.

        Only a complete reply can match a whole record, so a reply of exactly `token_count` tokens is preferred.
        """
        candidates = []
        for _ in range(_MAX_ATTEMPTS):
            source_text = self._random.choice(self._get_source_texts(self._sample_unseen_document()))
            if source_text.token_count == token_count or (
                source_text.token_count > token_count and not source_text.reply_ids
            ):
                return source_text
            candidates.append(source_text)
        if long_enough := [source_text for source_text in candidates if source_text.token_count > token_count]:
            return min(long_enough, key=lambda source_text: source_text.token_count)
        # Always selecting the longest would make the chance level depend on a few documents.
        min_length = _FALLBACK_LENGTH_FRACTION * max(source_text.token_count for source_text in candidates)
        return next(source_text for source_text in candidates if source_text.token_count >= min_length)

    def _read_source_texts(self, doc_ix: int) -> list[_SourceText]:
        replies = [_SourceText(doc_ix, len(ids), ids) for ids in encode_replies(self._held_out, doc_ix)]
        return replies or [_SourceText(doc_ix, self._held_out.get_document_length(doc_ix), [])]

    def _sample_unseen_document(self) -> int:
        """Return a held-out doc_ix that is not in the corpus, so that memorization is not counted as chance."""
        for _ in range(_MAX_CONSECUTIVE_SEEN):
            doc_ix = self._held_out.locate_token(self._random.randrange(self._held_out.tokens)).doc_ix
            if doc_ix not in self._is_in_corpus:
                matches = self._corpus.containing(self._get_leading_text(doc_ix), limit=1) if self._corpus else None
                self._is_in_corpus[doc_ix] = matches is not None and bool(matches.documents)
            if not self._is_in_corpus[doc_ix]:
                return doc_ix
        raise PropMeError("the held-out documents occur in the corpus; use data that the model was not trained on")
