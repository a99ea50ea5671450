"""The special tokens that delimit documents in token files and text files."""

import json
from typing import NamedTuple

from propme.errors import PropMeError
from propme.text.tokenizer import Tokenizer

# tokenizer.json does not state the purpose of its special tokens, so the first of these that it has is used.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "</s>", "[SEP]")
_START_TOKENS = ("<|begin_of_text|>", "<｜begin▁of▁sentence｜>", "<bos>", "<s>", "[CLS]")


class DelimiterTokens(NamedTuple):
    """The tokens that end and start a document."""

    separator_id: int | None
    separator_text: bytes  # Empty if there is no separator.
    is_separator_explicit: bool  # True if --separator-id was passed.
    start_id: int | None


def get_special_token_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the ids of the special tokens of `tokenizer`, keyed by token text."""
    added_tokens = json.loads(tokenizer.definition).get("added_tokens", [])
    return {token["content"]: token["id"] for token in added_tokens if token["special"]}


def find_delimiter_tokens(tokenizer: Tokenizer, separator_id: int | None) -> DelimiterTokens:
    """Return the document delimiters of `tokenizer`. `separator_id`, if not None, overrides its end token."""
    special_token_ids = get_special_token_ids(tokenizer)
    start_id = next((special_token_ids[token] for token in _START_TOKENS if token in special_token_ids), None)
    is_explicit = separator_id is not None
    if separator_id is None:
        separator_id = next((special_token_ids[token] for token in _END_TOKENS if token in special_token_ids), None)
    elif separator_id >= len(tokenizer.token_bytes):
        raise PropMeError(
            f"--separator-id is {separator_id}, but {tokenizer.name} has {len(tokenizer.token_bytes):,} ids"
        )
    return DelimiterTokens(
        separator_id, b"" if separator_id is None else tokenizer.token_bytes[separator_id], is_explicit, start_id
    )
