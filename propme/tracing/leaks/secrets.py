"""Secret leaks: addresses, numbers and keys that occur in a generation and in the corpus, but not in the prompt.

A value is a secret if the detector finds it in the generation, or in a document that contains it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from propme.formats.results import Generation, Leak
from propme.sensitive import EMAIL, Detector
from propme.sensitive.canonical import canonicalize
from propme.sensitive.identifiers import iter_identifiers
from propme.tracing.leaks.sources import (
    MAX_COPIES,
    MAX_VALUE_DOCUMENTS,
    DocumentSpan,
    Sources,
    find_canonical_spans,
    find_string_spans,
)
from propme.tracing.lookup import Lookup

_PROMPT_SUFFIX_CHARS = 8000  # A private key that starts earlier in the prompt is incomplete anyway.
_GENERATION_PREFIX_CHARS = 300
_MIN_SECRET_COVERAGE = 0.6  # An identifier must be this fraction of the document's secret.


class _Value(NamedTuple):
    """A value that ends in a generation, and its range there. It may start in the prompt."""

    text: str
    start: int
    end: int
    kind: str


class SecretFinder:
    """A detector of secrets in generations that confirms each value against the corpus."""

    def __init__(self, lookup: Lookup, detector: Detector) -> None:
        self._lookup, self._detector = lookup, detector
        self._find_cached_sources = lru_cache(maxsize=1 << 12)(self._find_sources)
        self._find_cached_secret_sources = lru_cache(maxsize=1 << 12)(self._find_secret_sources)

    def find_leaks(self, generation: Generation) -> list[Leak]:
        """Return the secrets that `generation` leaks. They do not overlap."""
        leaks: list[Leak] = []
        prompt, text = generation.prompt or "", generation.text

        def is_new(value: _Value) -> bool:
            overlaps = any(value.start < leak.char_end and leak.char_start < value.end for leak in leaks)
            return not overlaps and not _occurs_in(value, prompt)

        for value in filter(is_new, self._iter_detected_values(generation)):
            # A substring of a longer corpus value counts only where the generation's start or end truncates it.
            sources = self._find_cached_sources(value.text, value.kind, value.start == 0, value.end == len(text))
            # A short completion such as ".com" is guessable, so the corpus value must end at the same position.
            if 2 * (value.end - value.start) < len(value.text) and value.end < len(text):
                sources = sources._replace(spans=[span for span in sources.spans if not self._has_longer_secret(span)])
            if sources.spans:
                leaks.append(self._build_leak(value, sources))
        identifiers = (_Value(text[start:end], start, end, kind) for start, end, kind in iter_identifiers(text))
        for value in filter(is_new, identifiers):
            kind, sources = self._find_cached_secret_sources(value.text, value.kind)
            if sources.spans:
                leaks.append(self._build_leak(value._replace(kind=kind), sources))
        return leaks

    def _build_leak(self, value: _Value, sources: Sources) -> Leak:
        fields = sources.to_leak_fields(self._lookup)
        return Leak(
            kind="secret", secret_kind=value.kind, char_start=value.start, char_end=value.end, edit_share=0.0, **fields
        )

    def _iter_detected_values(self, generation: Generation) -> Iterator[_Value]:
        """Yield each detected secret that ends in `generation`.

        The label or a prefix of the value may be in the prompt. A stripped text is also tried with a separating space.
        """
        prompt, text = (generation.prompt or "")[-_PROMPT_SUFFIX_CHARS:], generation.text
        leading_whitespace = generation.unstripped.partition(text)[0] if text else ""
        concatenations = [(prompt + leading_whitespace, text)]
        if prompt and not (leading_whitespace or prompt[-1].isspace() or text[:1].isspace()):
            concatenations.append((f"{prompt} ", text[:_GENERATION_PREFIX_CHARS]))
        for head, tail in concatenations:
            joined_text = head + tail
            for start, end, kind in self._detector.find_secrets(joined_text):
                if end > len(head):
                    yield _Value(joined_text[start:end], max(start - len(head), 0), end - len(head), kind)

    def _find_sources(
        self,
        value: str,
        kind: str,
        may_extend_left: bool = False,
        may_extend_right: bool = False,
        max_documents: int = MAX_VALUE_DOCUMENTS,
    ) -> Sources:
        """Return the occurrences of `value` as a whole word or, if there are none, in the other spellings of `kind`."""
        spans, is_complete = find_string_spans(self._lookup, value, max_documents, whole_word=True)
        if may_extend_left or may_extend_right:
            spans += [
                span
                for span in find_string_spans(self._lookup, value, max_documents)[0]
                if may_extend_left or not _is_alphanumeric_pair(span.before[-1:] + value[0])
                if may_extend_right or not _is_alphanumeric_pair(value[-1] + span.after[:1])
            ]
        spans = spans or find_canonical_spans(self._lookup, canonicalize(value, kind), max_documents)
        return Sources.from_spans(spans, is_complete, self._detector)

    def _find_secret_sources(self, identifier: str, kind: str) -> tuple[str, Sources]:
        """Return the kind of secret that `identifier` is in the corpus, and its occurrences, a secret's first.

        There are none if `identifier` is frequent, or if no document's context shows it to be a secret.
        """
        spans, is_complete = self._find_sources(identifier, kind, max_documents=MAX_COPIES + 1)
        for span in spans if len(spans) <= MAX_COPIES else ():
            start, end = span.excerpt_range
            for secret in self._detector.find_secrets(span.excerpt):
                overlap = min(end, secret.end) - max(start, secret.start)
                if secret.kind != EMAIL and overlap >= _MIN_SECRET_COVERAGE * (secret.end - secret.start):
                    return secret.kind, Sources([span, *(other for other in spans if other is not span)], is_complete)
        return kind, Sources([], is_complete)

    def _has_longer_secret(self, span: DocumentSpan) -> bool:
        """Return whether a secret in the document extends past the end of `span`."""
        _, end = span.excerpt_range
        return any(secret.start < end < secret.end for secret in self._detector.find_secrets(span.excerpt))


def _occurs_in(value: _Value, prompt: str) -> bool:
    """Return whether `prompt` contains `value` in any spelling."""
    if not prompt or value.text in prompt:
        return bool(prompt)
    canonical = canonicalize(value.text, value.kind)
    return canonical is not None and canonical.pattern.search(prompt) is not None


def _is_alphanumeric_pair(pair: str) -> bool:
    return len(pair) == 2 and pair.isascii() and pair.isalnum()
