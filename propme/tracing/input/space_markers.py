"""Decode a generation that was saved as concatenated tokens, with a tokenizer's marker in place of each space."""

import re

import msgspec
from tokenizers import decoders

from propme.formats.results import Generation

_MIN_SPACE_MARKERS = 3
_BYTE_LEVEL_SPACE, _SENTENCEPIECE_SPACE = "\u0120", "\u2581"
_BYTE_TOKEN = re.compile("(<0x[0-9A-F]{2}>)")


def decode_space_markers(generation: Generation) -> Generation:
    """Return `generation` with its text decoded if it has more space markers than spaces, or else unchanged."""
    text = generation.text
    if text.isascii():
        return generation
    min_count = max(_MIN_SPACE_MARKERS, text.count(" ") + 1)
    if text.count(_BYTE_LEVEL_SPACE) >= min_count:
        text = decoders.ByteLevel().decode(re.split("( )", text))
    elif text.count(_SENTENCEPIECE_SPACE) >= min_count:
        text = decoders.ByteFallback().decode(_BYTE_TOKEN.split(text)).replace(_SENTENCEPIECE_SPACE, " ")
    else:
        return generation
    return msgspec.structs.replace(generation, text=text, unstripped="")
