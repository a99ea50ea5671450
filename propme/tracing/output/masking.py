"""Mask the texts of traces for tables, the terminal and the report.

A secret that is detected in one trace is masked in all of them, so there are two passes: the secrets of every trace are
collected before the first text is masked. Masking preserves the length of a text, so offsets remain valid.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from propme.formats.results import Label, Leak, ReportTrace, Trace
from propme.sensitive import Detector, Masker
from propme.sensitive.masker import get_concatenations, mask_positions

if TYPE_CHECKING:
    from propme.sensitive.known_values import ValueMatcher
    from propme.tracing.output.personal_values import PersonalValueMatcher

MaskLevel = Literal["none", "secrets", "all"]
_MAX_IDENTIFIER_CHARS = 200


def collect_secrets(trace: Trace | ReportTrace, detector: Detector, extra_texts: Iterable[str] = ()) -> list[str]:
    """Return the secrets in `extra_texts` and in the prompt, generation, columns and leak excerpts of `trace`."""
    leaks = trace.leaks or ()
    texts = [*get_concatenations(trace.prompt or "", trace.generation), *(leak.excerpt for leak in leaks), *extra_texts]
    if trace.columns:
        texts.append(_format_columns(trace.columns, to_scalar_cell))
    leaked_secrets = {leak.doc_text.strip() for leak in leaks if leak.kind == "secret"}
    return sorted(detector.find_values(*texts) | leaked_secrets)


def to_scalar_cell(value: Any) -> Any:
    """Return `value` as JSON if it is a list, tuple or dict, and otherwise unchanged."""
    return msgspec.json.encode(value).decode() if isinstance(value, list | tuple | dict) else value


def _format_columns(columns: dict[str, Any], format_value: Callable[[Any], Any]) -> str:
    """Return one line per column, with its name, since a name such as "password" identifies its value as a secret."""
    return "\n".join(f"{name}: {format_value(value)}" for name, value in columns.items())


class MaskedText(NamedTuple):
    """An unmasked text, and the positions of the characters to mask."""

    text: str
    positions: set[int]

    def render(self) -> str:
        """Return `text` with the characters at `positions` masked."""
        return mask_positions(self.text, self.positions)


class TraceMasker:
    """A masker of `secrets`, of the secrets that are added later, and of anything else that `detector` finds.

    It also masks the known values of `value_matcher`, and `personal_values` with their parts. At the `level` "none" it
    masks nothing, and at "all" every text.
    """

    def __init__(
        self,
        detector: Detector,
        level: MaskLevel = "secrets",
        secrets: Iterable[str] = (),
        value_matcher: "ValueMatcher | None" = None,
        personal_values: "PersonalValueMatcher | None" = None,
    ) -> None:
        self._detector, self._masker = detector, Masker(detector, value_matcher)
        self._is_enabled, self._masks_all = level != "none", level == "all"
        self._personal_values = personal_values
        self.known_value_count = value_matcher.value_count if value_matcher else 0
        for secret in sorted(secrets):
            self._masker.remember(secret)

    @property
    def has_personal_values(self) -> bool:
        return self._personal_values is not None

    def can_quote_record(self, doc_ix: int) -> bool:
        """Return whether the training record at `doc_ix` was searched for personal values, or masking is disabled."""
        matcher = self._personal_values
        return not self._is_enabled or (matcher is not None and doc_ix in matcher.searched_doc_ixs)

    def add_texts(self, *texts: str) -> None:
        """Add the secrets in `texts`."""
        if self._is_enabled:
            self._masker.learn(*texts)

    def add_trace(self, trace: Trace | ReportTrace, *extra_texts: str) -> None:
        """Add the secrets of `collect_secrets`, and those that concatenation or JSON escaping hides from it."""
        if self._is_enabled:
            texts = [trace.prompt or "", trace.generation, _format_columns(trace.columns or {}, str), *extra_texts]
            for secret in collect_secrets(trace, self._detector, texts):
                self._masker.remember(secret)

    def locate_secrets(self, text: str) -> MaskedText:
        """Return `text` with the positions of its secrets."""
        if not self._is_enabled:
            return MaskedText(text, set())
        return MaskedText(text, self._masker.find_masked_positions(text) | self._find_personal_positions(text))

    def locate_trace_secrets(self, trace: Trace | ReportTrace) -> tuple[MaskedText, MaskedText]:
        """Return the prompt and the generation of `trace` with the positions of their secrets. One may span both."""
        prompt, generation = MaskedText(trace.prompt or "", set()), MaskedText(trace.generation, set())
        if self._is_enabled:
            prompt_positions, generation_positions = self._masker.find_masked_positions_in_pair(
                prompt.text, generation.text
            )
            prompt.positions.update(prompt_positions, self._find_personal_positions(prompt.text))
            generation.positions.update(generation_positions, self._find_personal_positions(generation.text))
            for leak in trace.leaks or ():
                if leak.kind == "secret":  # The generation may contain too short a suffix of the value to detect.
                    generation.positions.update(range(leak.char_start, leak.char_end))
        return prompt, generation

    def mask_text(self, text: str, private_positions: Iterable[int] = ()) -> str:
        """Return `text` with its secrets and `private_positions` masked."""
        masked_text = self.locate_secrets(text)
        masked_text.positions.update(private_positions if self._is_enabled else ())
        return masked_text.render()

    def mask_generation(self, trace: Trace) -> str:
        return self.locate_trace_secrets(trace)[1].render()

    def mask_document(self, leak: Leak) -> str:
        """Return the masked `leak.doc_text`. It is masked in context, since its boundary may split a secret."""
        return self.mask_text(leak.excerpt)[leak.excerpt_range]

    def mask_identifier(self, identifier: str) -> str:
        """Mask an id, path, source or domain only if it contains a known value, since many resemble random keys."""
        return self.mask_text(identifier) if self._is_private_identifier(identifier) else identifier

    def mask_record_ids(self, ids: Mapping[int, Label]) -> dict[int, str]:
        """Return the masked `ids` of all training records, which are keyed by `doc_ix`. An id may be a file path.

        If an id of a searched record has a personal value, the other records' ids may too, and are masked entirely.
        """
        texts = {doc_ix: str(label) for doc_ix, label in ids.items()}
        personal_ids = self._find_personal_identifiers(*set(texts.values()))
        are_personal = any(text in personal_ids and self.can_quote_record(doc_ix) for doc_ix, text in texts.items())
        for doc_ix, text in texts.items():
            if are_personal and not self.can_quote_record(doc_ix):
                texts[doc_ix] = mask_positions(text, range(len(text)))
            elif text in personal_ids or self._masker.contains_secret(text):
                texts[doc_ix] = self.mask_text(text)
        return texts

    def mask_cell(self, value: Any) -> Any:
        """Mask the table cell `value`. A single word is treated as an identifier, and keeps its type if unmasked."""
        if not self._is_enabled or value is None or isinstance(value, bool):
            return value
        text = str(value)
        is_identifier = len(text) <= _MAX_IDENTIFIER_CHARS and len(text.split()) == 1
        is_masked = (self._masks_all and isinstance(value, str)) or self._is_private_identifier(text)
        return value if is_identifier and not is_masked else self.mask_text(text)

    def _is_private_identifier(self, identifier: str) -> bool:
        return bool(self._find_personal_identifiers(identifier)) or self._masker.contains_secret(identifier)

    def _find_personal_identifiers(self, *identifiers: str) -> set[str]:
        return self._personal_values.find_identifiers(identifiers) if self._personal_values else set()

    def _find_personal_positions(self, text: str) -> set[int]:
        """Return the positions of the personal values in `text`. At the level "all", any character may be in one."""
        if self._masks_all:
            return set(range(len(text)))
        ranges = self._personal_values.iter_ranges(text) if self._personal_values else ()
        return set().union(*(span for span in ranges if not self._detector.is_allowed(text, span.start, span.stop)))


def propagate_masks(first: MaskedText, first_range: slice, second: MaskedText, second_range: slice) -> None:
    """Mask each aligned character of `first_range` and `second_range` in both texts if it is masked in either.

    One of the texts may contain too little of a secret for detection.
    """
    if not (first.positions or second.positions):
        return
    from rapidfuzz.distance import Levenshtein

    for block in Levenshtein.opcodes(first.text[first_range], second.text[second_range]).as_matching_blocks():
        for block_offset in range(block.size):
            first_position = first_range.start + block.a + block_offset
            second_position = second_range.start + block.b + block_offset
            if first_position in first.positions or second_position in second.positions:
                first.positions.add(first_position)
                second.positions.add(second_position)
