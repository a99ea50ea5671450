"""Encode and decode text with a `tokenizer.json`.

The `tokenizers` library is the reference implementation. Batches use gigatoken, the fast encoder (10 to 40 times
faster), if it supports the tokenizer and matches the reference on probe texts. The two libraries bundle different
Unicode tables, so text with recently assigned characters is cross-checked or encoded by the reference.
"""

import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
import tokenizers

from propme.errors import PropMeError
from propme.runtime.fingerprints import compute_fingerprint

ALIASES = {
    "llama": "meta-llama/Llama-2-7b-hf",
    "gpt2": "openai-community/gpt2",
    "olmo": "allenai/OLMo-7B",
    "olmo2": "allenai/OLMo-2-1124-7B-Instruct",
    "gptneox": "EleutherAI/pythia-6.9b",
}
TOKEN_BYTES_PADDING = 16
_FAST_ENCODER_MIN_CHARS = 50_000  # The reference encodes a smaller batch in less time than gigatoken takes to load.
_SPOT_CHECK_CHARS = 400  # Characters per batch that are cross-checked, at about 1/30 of the batch's encoding time.
_MAX_CACHE_BYTES = 100 << 20
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_PROBE_TEXTS = (
    "",
    " It's 12345.6°C\tin  Århus,   I'LL say\u00a0so…\r\n\n\n        return x_1 ;\n",
    "3 blåbær 🦉 你好，世界 e\u0301 ﬁn \x00\x04 ▁ नमस्ते Was <s>9.99</s>now <|endoftext|> <0x41> ",
)
_UNCLASSIFIED, _STABLE, _RECENT = range(3)
_CODE_POINT_CLASSES = np.zeros(sys.maxunicode + 1, np.uint8)  # Indexed by code point; populated lazily.


def has_recent_character(text: str) -> bool:
    """Return whether `text` has a character that may be missing from a library's Unicode tables."""
    if text.isascii():
        return False
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    code_points = code_points[code_points >= 0x80]
    for code_point in set(code_points[_CODE_POINT_CLASSES[code_points] == _UNCLASSIFIED].tolist()):
        _CODE_POINT_CLASSES[code_point] = _STABLE if _is_stable_character(chr(code_point)) else _RECENT
    return bool((_CODE_POINT_CLASSES[code_points] == _RECENT).any())


def _is_stable_character(character: str) -> bool:
    """Return whether `character` is in Unicode 3.2, or is a symbol or punctuation without a decomposition.

    Both libraries treat an unassigned code point as such a symbol, so its Unicode version does not matter.
    """
    if unicodedata.ucd_3_2_0.category(character) != "Cn":
        return True
    return unicodedata.category(character)[0] in "SP" and not unicodedata.decomposition(character)


class _ModelDefinition(msgspec.Struct):
    unk_token: str | None = None
    unk_id: int | None = None  # Unigram models specify the unknown token by id.


class _TokenizerDefinition(msgspec.Struct):
    model: _ModelDefinition


class Tokenizer:
    """A tokenizer that adds no BOS or EOS, and encodes special-token strings in the input as ordinary text."""

    def __init__(self, definition: bytes, name: str) -> None:
        self.definition, self.name, self._cache_bytes = definition, name, 0
        try:
            self._reference_tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except ValueError as error:
            raise PropMeError(f"{name} is not a tokenizer.json file ({error})") from None
        self._reference_tokenizer.no_truncation()
        self._reference_tokenizer.no_padding()
        self._reference_tokenizer.encode_special_tokens = True
        self._reference_tokenizer.post_processor = None  # It would trim leading spaces from token offsets.
        if isinstance(self._reference_tokenizer.model, tokenizers.models.BPE):
            self._reference_tokenizer.model.dropout = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_definition, (self.definition, self.name)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token, indexed by token id."""
        vocabulary = self._reference_tokenizer.get_vocab()
        added_tokens = {token.content for token in self._reference_tokenizer.get_added_tokens_decoder().values()}
        decoder = self._reference_tokenizer.decoder
        is_byte_level = b'"ByteLevel"' in (decoder.__getstate__() if decoder else b"")
        token_bytes = [b""] * (max(vocabulary.values()) + 1)
        for token, token_id in vocabulary.items():
            if is_byte_level and token in added_tokens:
                token_bytes[token_id] = token.encode()
            elif is_byte_level:
                token_bytes[token_id] = token.translate(_BYTE_LEVEL_TABLE).encode("latin1", "ignore")
            elif _BYTE_TOKEN.fullmatch(token):
                token_bytes[token_id] = bytes.fromhex(token[3:5])
            else:  # Decoders special-case the first and last token, so decode this token between two others.
                token_bytes[token_id] = (decoder.decode(["a", token, "a"])[1:-1] if decoder else f" {token}").encode()
        if decoder and not is_byte_level and decoder.decode(["a", "a"]) == "a a":  # WordPiece: drop the trailing space.
            token_bytes = [data.removesuffix(b" ") for data in token_bytes]
        return token_bytes

    @cached_property
    def _token_bytes_array(self) -> np.ndarray:
        return np.array(self.token_bytes, object)

    @cached_property
    def token_byte_lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.token_bytes), np.int64, len(self.token_bytes))

    @cached_property
    def packed_token_bytes(self) -> np.ndarray:
        """The concatenated `token_bytes` as uint8, padded so that kernels can load 16 bytes at any token."""
        return np.frombuffer(b"".join(self.token_bytes) + bytes(TOKEN_BYTES_PADDING), np.uint8)

    @cached_property
    def packed_token_offsets(self) -> np.ndarray:
        """The uint32 offsets of each token in `packed_token_bytes`, followed by the end of the last."""
        return np.concatenate([[0], self.token_byte_lengths.cumsum()]).astype(np.uint32)

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of the token for out-of-vocabulary text, or None."""
        model = msgspec.json.decode(self.definition, type=_TokenizerDefinition).model
        return model.unk_id if model.unk_token is None else self._reference_tokenizer.token_to_id(model.unk_token)

    def has_unknown(self, ids: np.ndarray) -> bool:
        return self.unknown_id is not None and self.unknown_id in ids

    @cached_property
    def adds_prefix_space(self) -> bool:
        """Whether encoding prepends a space, as SentencePiece does. `decode` removes it."""
        return self.decode_bytes(self.encode("a")).startswith(b" ")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary and of probe encodings, independent of the file's formatting."""
        probe_ids = [self.encode(probe).tolist() for probe in _PROBE_TEXTS]
        return compute_fingerprint(b"\xff".join(self.token_bytes), probe_ids)

    def encode(self, text: str) -> np.ndarray:
        """Return the uint32 token ids of `text`, from the reference tokenizer."""
        return np.array(self._reference_tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    def encode_fast(self, text: str) -> np.ndarray:
        """Return the same ids as `encode`, using the fast encoder if it is already loaded."""
        encoder = vars(self).get("fast_encoder")
        return encoder.encode(text) if encoder and self._can_encode(encoder, text) else self.encode(text)

    def _can_encode(self, encoder: Any, text: str) -> bool:
        """Return whether `encoder` is safe for `text`, cross-checking only lines with recent characters."""
        if not has_recent_character(text):
            return True
        recent_lines = "".join(f"\n{line}\n" for line in text.split("\n") if has_recent_character(line))
        return 2 * len(recent_lines) < len(text) and self._matches_reference(encoder, recent_lines)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the ids of each of `texts`, loading the fast encoder if the batch is large enough."""
        should_use_fast_encoder = "fast_encoder" in vars(self) or sum(map(len, texts)) > _FAST_ENCODER_MIN_CHARS
        if not (texts and should_use_fast_encoder and (encoder := self.fast_encoder)):
            return [self.encode(text) for text in texts]
        sample = texts[len(texts) // 2][:_SPOT_CHECK_CHARS]
        if not (has_recent_character(sample) or self._matches_reference(encoder, sample)):
            raise PropMeError(
                f"the fast encoder disagrees with {self.name} on the text {sample[:40]!r}...; "
                "set PROPME_PLAIN_ENCODER=1 and rerun"
            )
        resident_bytes_before = _get_resident_bytes()
        encoded = [encoder.encode(text) if text.isascii() else self.encode_fast(text) for text in texts]
        self._cache_bytes += _get_resident_bytes() - resident_bytes_before
        if self._cache_bytes > _MAX_CACHE_BYTES:  # gigatoken's word cache is unbounded, so discard the encoder.
            self._cache_bytes = 0
            vars(self).pop("fast_encoder", None)
        return encoded

    @cached_property
    def fast_encoder(self) -> Any:
        """The gigatoken encoder, or None if it is disabled, unsupported or fails a probe."""
        import gigatoken

        if is_fast_encoder_disabled():
            return None
        sections = msgspec.json.decode(self.definition, type=dict[str, msgspec.Raw])
        added_tokens = [
            token for token in msgspec.json.decode(sections.get("added_tokens", b"[]")) if not token["special"]
        ]
        try:
            encoder = gigatoken.Tokenizer.from_json(msgspec.json.encode({**sections, "added_tokens": added_tokens}))
        except (RuntimeError, ValueError):
            return None
        return encoder if all(self._matches_reference(encoder, probe) for probe in _PROBE_TEXTS) else None

    def _matches_reference(self, encoder: Any, text: str) -> bool:
        return np.array_equal(encoder.encode(text), self.encode(text))

    def decode_bytes(self, ids: Sequence[int] | np.ndarray) -> bytes:
        """Return the concatenated bytes of `ids`, which may start or end inside a UTF-8 character."""
        return b"".join(self._token_bytes_array.take(ids).tolist()) if len(ids) else b""

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text of `ids`, dropping incomplete UTF-8 characters."""
        return self.decode_bytes(ids).removeprefix(b" " * self.adds_prefix_space).decode(errors="ignore")

    def get_byte_offsets(self, ids: np.ndarray) -> np.ndarray:
        """Return the offsets of the `len(ids) + 1` token boundaries in `decode_bytes(ids)`."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        self.token_byte_lengths.take(ids).cumsum(out=offsets[1:])
        return offsets

    def get_char_offsets(self, text: str, ids: np.ndarray, decoded_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the character offsets in `text` of the token boundaries, rounded down and rounded up.

        `ids` is `encode(text)`, and `decoded_bytes` is `decode_bytes(ids)`.
        """
        data = text.encode()
        if decoded_bytes != b" " * self.adds_prefix_space + data:
            # The text was normalized, so use the library's alignment.
            offsets = self._reference_tokenizer.encode(text, add_special_tokens=False).offsets
            boundaries = np.array([[*(start for start, _ in offsets), len(text)], [0, *(end for _, end in offsets)]])
            floor_offsets = np.maximum.accumulate(boundaries.min(axis=0))
            ceil_offsets = np.maximum.accumulate(boundaries.max(axis=0))
            return floor_offsets, np.where(boundaries[0] < boundaries[1], ceil_offsets, floor_offsets)
        boundaries = self.get_byte_offsets(ids)
        boundaries[1:] -= self.adds_prefix_space
        if len(data) == len(text):
            return boundaries, boundaries
        is_char_start = np.frombuffer(b"\0" + data + b"\0", np.uint8) & 0xC0 != 0x80
        ceil_offsets = is_char_start.cumsum()[boundaries] - 1
        return ceil_offsets - ~is_char_start[boundaries + 1], ceil_offsets


def _get_resident_bytes() -> int:
    return _get_process(os.getpid()).memory_info().rss


def is_fast_encoder_disabled() -> bool:
    """Return whether $PROPME_PLAIN_ENCODER disables the fast encoder."""
    return bool(os.environ.get("PROPME_PLAIN_ENCODER"))


def _build_byte_level_table() -> dict[int, int]:
    """Return the `str.translate` table from byte-level BPE characters to bytes.

    A printable byte represents itself, and the n-th unprintable byte is represented by code point 256 + n.
    """
    unprintable_bytes = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {256 + n: byte for n, byte in enumerate(unprintable_bytes)}


_get_process = lru_cache(maxsize=1)(psutil.Process)
_BYTE_LEVEL_TABLE = _build_byte_level_table()


@lru_cache(maxsize=4)
def _from_definition(definition: bytes, name: str) -> Tokenizer:
    return Tokenizer(definition, name)


def is_local_tokenizer(source: str | Path) -> bool:
    """Return whether `source` is an existing local path rather than an alias or a Hub id."""
    return source not in ALIASES and Path(source).exists()


def load_tokenizer(source: str | Path, name: str | None = None) -> Tokenizer:
    """Load `source`: a `tokenizer.json`, a directory that contains one, a Hub id, or a key of `ALIASES`."""
    path = Path(source)
    if not is_local_tokenizer(source):
        source = ALIASES.get(str(source), str(source))
        path = _download_tokenizer(source)
    elif path.is_dir():
        path = path / "tokenizer.json"
        if not path.exists():
            raise PropMeError(f"{source} contains no tokenizer.json; create one with transformers' save_pretrained")
    return _from_definition(path.read_bytes(), name or str(source))


def _download_tokenizer(repository: str) -> Path:
    import huggingface_hub

    try:  # Try the local cache first, because compute nodes often have no network access.
        cached_path = huggingface_hub.try_to_load_from_cache(repository, "tokenizer.json")
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(huggingface_hub.hf_hub_download(repository, "tokenizer.json"))
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        raise PropMeError(
            f"cannot load the tokenizer {repository} ({type(error).__name__}): no such local path, and on the Hub it "
            "is missing, gated or unreachable; check the name, run `hf auth login`, or specify a tokenizer.json"
        ) from None
