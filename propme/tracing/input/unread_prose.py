"""Find prose in a log record that the reader did not extract, and that would therefore not be traced."""

from collections.abc import Iterable
from typing import Any

from propme.readers.schemas import MIN_CANDIDATE_WORDS, quote_key
from propme.readers.strings import decode_container, is_prose, normalize_key, serialize_json
from propme.tracing.input.schemas import TEXT_NAMES, is_input_key


class UnreadProseFinder:
    """Checks the extracted texts against the record that they came from, independently of how they were extracted."""

    def __init__(self, extracted_texts: Iterable[str | None], by_name_only: bool = False) -> None:
        self._texts, self._by_name_only = set(filter(None, extracted_texts)), by_name_only

    def find_path(self, value: Any, path: str = "", is_text_field: bool = False) -> str | None:
        """Return the path of the first unread prose in `value`, which is at `path` of its record."""
        if isinstance(value, str):
            is_candidate = not self._by_name_only and is_prose(value, MIN_CANDIDATE_WORDS)
            if not (is_candidate or is_text_field or "\\" in value) or self._is_read(value):
                return None
            if (decoded := decode_container(value)) is not value:
                return self.find_path(decoded, path)
            return path if is_candidate or (is_text_field and value.strip()) else None
        if isinstance(value, list):
            return next(filter(None, (self.find_path(item, f"{path}[]", is_text_field) for item in value)), None)
        for key, item in value.items() if isinstance(value, dict) else ():
            if path and isinstance(key, str) and self.find_path(key, path):
                return path
            child_path = f"{path}.{quote_key(key)}" if path else key
            is_text_name = not path and normalize_key(key) in TEXT_NAMES
            if not is_input_key(key) and (unread_path := self.find_path(item, child_path, is_text_name)):
                return unread_path
        return None

    def _is_read(self, text: str) -> bool:
        if text in self._texts:
            return True
        encodings = (text, serialize_json(text)[1:-1])  # The arguments of a tool call are read as JSON.
        return any(encoded_text in extracted for encoded_text in encodings for extracted in self._texts)


def has_prose_after_reply(full_text: Any, reply_text: str | None) -> bool:
    """Return whether `full_text` has prose after `reply_text`, which is then only a preview of it."""
    text = (reply_text or "").strip().rstrip(".…")
    return isinstance(full_text, str) and bool(text) and text in full_text and is_prose(full_text.rpartition(text)[2])
