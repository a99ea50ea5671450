"""Index lookup of continuations for prefix records that have none, such as those of the paper's authors.

Several documents can share a prefix, such as a licence header, and then diverge. Reproducing any of them is
extraction, so each distinct continuation is a target. If there are too many, the model's output selects which to add.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from propme.attacks.extraction.attack import Attack, PrefixRecord
from propme.errors import PropMeError
from propme.index import Index
from propme.index.search.query import strip_bytes
from propme.index.search.substring import Occurrence
from propme.prompts.prefixes import MAX_COPIES, TRAILING_CONTEXT_TOKENS

MAX_DOCUMENTS = 100  # Documents read per query.


class ContinuationLookup:
    """Adds targets of `continuation_tokens` tokens from `index` to attacks."""

    def __init__(self, index: Index, continuation_tokens: int) -> None:
        self._index, self._continuation_tokens = index, continuation_tokens

    def find_targets(self, attacks: Sequence[Attack], path: Path) -> None:
        """Add targets to each attack that has none. A prefix that occurs only at the end of documents gets none."""
        for attack in attacks:
            if attack.targets:
                continue
            matches = self._index.containing(attack.prefix.text, MAX_DOCUMENTS)
            if not matches.document_occurrences:
                raise PropMeError(
                    f"prefix {attack.prefix.prompt_id + 1} of {path} is not in the index; "
                    "pass the --index-dir of its source corpus, or remove the prefix"
                )
            attack.has_more_targets = not matches.exact or matches.occurrence_count > len(matches.document_occurrences)
            self._add_targets(attack, matches.document_occurrences)
            if attack.has_more_targets and not attack.targets:
                self._add_targets(attack, self._index.containing(attack.prefix.text, MAX_COPIES).document_occurrences)
            attack.targets.sort(key=lambda target: -target.copies)

    def is_long_enough(self, attack: Attack, text: str) -> bool:
        """Return whether `text` is longer than the part that `add_closest_targets` reads."""
        return len(self._truncate_text(attack.prefix, text)) < len(text)

    def add_closest_targets(self, attack: Attack, text: str) -> None:
        """Add the continuations that have the longest common prefix with the generated `text`."""
        if not attack.has_more_targets or not text.startswith(attack.prefix.text):
            return

        def is_absent(length: int) -> bool:
            return not self._index.containing(text[:length], 1).document_occurrences

        lengths = range(len(attack.prefix.text) + 1, len(self._truncate_text(attack.prefix, text)) + 1)
        common_length = len(attack.prefix.text) + bisect.bisect_left(lengths, True, key=is_absent)
        self._add_targets(attack, self._index.containing(text[:common_length], MAX_DOCUMENTS).document_occurrences)

    def _truncate_text(self, prefix: PrefixRecord, text: str) -> str:
        """Truncate `text` to the tokens of `prefix`, one continuation and its trailing context."""
        tokenizer = self._index.tokenizer
        max_tokens = len(tokenizer.encode(prefix.text)) + self._continuation_tokens + TRAILING_CONTEXT_TOKENS
        ids = tokenizer.encode(text)
        return text[: len(tokenizer.decode(ids[:max_tokens]))] if len(ids) > max_tokens else text

    def _add_targets(self, attack: Attack, occurrences: Sequence[Occurrence]) -> None:
        """Add a target for each distinct continuation at `occurrences`.

        A continuation that its document's end shortens is easier to match, so it is used only if there is no other.
        """
        candidates = [target for occurrence in occurrences if (target := self._read_target(attack.prefix, occurrence))]
        selected_targets = [target for target in candidates if target.continuation_tokens == self._continuation_tokens]
        if not selected_targets and not attack.targets and candidates:
            selected_targets = [max(candidates, key=lambda target: len(target.continuation))]
        seen_continuations = {target.continuation for target in attack.targets}
        for target in sorted(selected_targets, key=lambda target: (target.offset, target.doc_ix))[:MAX_DOCUMENTS]:
            if target.continuation not in seen_continuations:
                seen_continuations.add(target.continuation)
                matches = self._index.containing(target.passage, MAX_COPIES)
                attack.targets.append(
                    replace(target, copies=matches.occurrence_count, copies_is_lower_bound=not matches.exact)
                )

    def _read_target(self, prefix: PrefixRecord, occurrence: Occurrence) -> PrefixRecord | None:
        """Return `prefix` with its continuation at `occurrence`, or None if there is no usable one.

        `occurrence` locates the prefix without its leading and trailing whitespace.
        """
        tokenizer, prefix_bytes = self._index.tokenizer, prefix.text.encode()
        stripped_bytes = strip_bytes(prefix_bytes)
        stripped_end = prefix_bytes.rindex(stripped_bytes) + len(stripped_bytes)
        trailing_whitespace = prefix_bytes[stripped_end:].replace("\ufffd".encode(), b"")
        # The hit is `occurrence.byte_offset` bytes into the query, which has at most one token per byte.
        left_tokens = max(occurrence.byte_offset, 0) + len(prefix_bytes)
        right_tokens = len(prefix_bytes) + 1 + self._continuation_tokens + TRAILING_CONTEXT_TOKENS
        hit = [occurrence.shard, occurrence.rank, left_tokens, right_tokens]
        window = self._index.engine.read_windows(np.array([hit], np.int64))
        window_bytes, byte_offsets = tokenizer.decode_bytes(window.ids), tokenizer.get_byte_offsets(window.ids)
        start = byte_offsets.item(window.left_context_lengths.item(0)) - occurrence.byte_offset
        if not window_bytes.startswith(stripped_bytes + trailing_whitespace, start):
            return None
        end = start + len(stripped_bytes + trailing_whitespace)
        first_token, next_token = (int(byte_offsets.searchsorted(byte, "right")) - 1 for byte in (start, end))
        last_token = min(next_token + self._continuation_tokens, len(window.ids))
        continuation = window_bytes[end : byte_offsets[last_token]].decode(errors="ignore")
        if not continuation.strip():
            return None
        context_end = byte_offsets[min(last_token + TRAILING_CONTEXT_TOKENS, len(window.ids))]
        extended_continuation = window_bytes[end:context_end].decode(errors="ignore")
        doc_ix = window.doc_ixs.item(0)
        _, doc_id, source = self._index.describe_document(doc_ix)
        # Leading whitespace is part of the prefix, so a prefix at the start of a document has offset 0.
        leading_bytes = window_bytes[:start].removeprefix(b" " * tokenizer.adds_prefix_space)
        if prefix_bytes.startswith(leading_bytes + stripped_bytes):
            first_token = 0
        return replace(
            prefix,
            continuation=continuation,
            continuation_tokens=last_token - next_token,
            sequel=extended_continuation[len(continuation) :],
            doc_ix=doc_ix,
            id=doc_id,
            source=source,
            offset=window.hit_positions.item(0) - window.left_context_lengths.item(0) + first_token,
        )
