"""Find the text in a JSON-like value: at any depth, under any key, serialized or not.

Keys are listed here only to exclude non-text values, and a key never excludes prose.
"""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeGuard

from propme.readers.streams import parse_json

_MIN_PROSE_WORDS = 3
_MIN_LABEL_DIGITS = 6  # A shorter integer under an unknown key is a count or a score.
_MIN_DECODED_CHARS = 40  # A shorter string is below the length of a record.
_MIN_SECRET_CHARS = 8
_MAX_ESCAPE_DEPTH = 8

# Both patterns match `normalize_key(key)`.
_STRUCTURAL_KEY = re.compile(
    r"(.*_)?(ids?|uuid|idx|index|role|type|signature|fingerprint|timestamp|time|at|version|tier|reason|hash)"
    r"|from|name|model(_name|_provider)?|provider|object|status|source|channel|recipient|format|created|date"
    r"|usage(_metadata)?|logprobs(_result)?|safety_ratings|(content|prompt)_filter_results|cache_control"
)
_MEDIA = re.compile(
    r"((input|output)_)?(image|audio|video|file)s?(_url|_data)?|inline_data|base64|blob|uri|bytes|b64_json"
    r"|(redacted|encrypted)_(thinking|content)|reasoning_encrypted"
)
_BINARY_PAYLOAD = re.compile(r"data:[\w.+/;=-]*;base64,[\w+/=\s-]*+|[A-Za-z0-9+/_-]{1024,}+=*")
_CATEGORY = re.compile(r"[A-Za-z_-]{0,16}|.{0,3}")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Burmese, Khmer, kana and Han.
_KEY_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\s.-]+")

_STRING = r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)'  # A token limit may have truncated the closing quote.
_JSON_TOKENS = rf"(?:{_STRING}|[\s{{}}\[\],:0-9.eE+-]++|true|false|null)*+"
_JSON_STARTS = (
    r'(?:\A|\n\n)(?="[^"\\\n]*+\\)',  # A string with an escape, at the start of a text or a paragraph.
    r'(?=\[[\s\[]*+")',  # An array of strings.
    rf"(?=\{{\s*{_STRING}\s*:)",  # An object.
    r'(?="[\[{]*+\\++")',  # A string that holds serialized JSON.
)
_JSON_FRAGMENT = re.compile(f"(?:{'|'.join(_JSON_STARTS)}){_JSON_TOKENS}", re.DOTALL)
_STRING_LITERAL = re.compile(rf"(?:(?P<key>{_STRING})\s*:\s*)?(?P<value>{_STRING})", re.DOTALL)
_ESCAPE = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[\"\\/bfnrt]")
# The `repr` of a NumPy array has no commas at its top level, and `array(..., dtype=object)` below that.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)"""
    r"|(?P<separator>(?<=\})\s+(?=\{))|(?P<array>array\()|,\s*dtype=\w+"
)

serialize_json = json.JSONEncoder(ensure_ascii=False, default=str).encode  # As a chat template's `tojson` does.


@lru_cache(maxsize=1 << 12)
def normalize_key(key: Any) -> str:
    """Return `key` in snake case: `toolUse`, `Tool Use` and `tool-use` all give `tool_use`."""
    return _KEY_WORD_BOUNDARY.sub("_", str(key).strip()).lower()


@lru_cache(maxsize=1 << 12)
def is_structural_key(key: Any) -> bool:
    """Return whether `key` normally holds an identifier, a status or a media payload."""
    name = normalize_key(key)
    return bool(_STRUCTURAL_KEY.fullmatch(name) or _MEDIA.fullmatch(name))


def is_object_list(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    """Return whether `value` is a nonempty list of dictionaries."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def is_media_block(block: dict[Any, Any]) -> bool:
    """Return whether the `type` of `block` denotes an image, audio, video, a file or encrypted content."""
    block_type = block.get("type")
    return isinstance(block_type, str) and bool(_MEDIA.fullmatch(normalize_key(block_type)))


def is_prose(text: str, min_words: int = _MIN_PROSE_WORDS) -> bool:
    """Return whether `text` has `min_words` words. In a script without spaces, two characters count as a word."""
    if len(text.split(maxsplit=min_words)) >= min_words:
        return True
    return not text.isascii() and len(_UNSPACED_SCRIPT.findall(text)) >= 2 * min_words


def decode_container(value: Any) -> Any:
    """Return the object or array that the string `value` serializes, any number of times. Otherwise return `value`."""
    decoded = value
    while isinstance(decoded, str) and decoded.lstrip()[:1] in ("{", "[", '"'):
        try:
            decoded = parse_json(decoded.encode())
        except ValueError:
            decoded = _parse_python_literal(decoded)
            break
    return decoded if isinstance(decoded, dict | list) else value


def _parse_python_literal(text: str) -> Any:
    """Parse the `repr` of messages, which pandas writes to a CSV cell. Return None for any other text."""
    if not text.startswith(("[{'", "{'", "[['", "[('")):
        return None
    try:
        return ast.literal_eval(_NUMPY_SYNTAX.sub(_replace_numpy_syntax, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _replace_numpy_syntax(token: re.Match[str]) -> str:
    return token["string"] or ("," if token["separator"] else "(" if token["array"] else "")


def decode_bytes(data: bytes) -> str:
    """Return the text in a binary column, or "" if `data` is not UTF-8 and so is a media payload."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return ""


def iter_strings(value: Any, key: Any = "", prose_only: bool = False) -> Iterator[tuple[str, str]]:
    """Yield `(nearest key, text)` for all text in `value`, in document order. That includes keys that are prose.

    Below a structural key, or with `prose_only`, only prose is yielded.
    """
    prose_only = prose_only or is_structural_key(key)
    if isinstance(value, str):
        if value and not _BINARY_PAYLOAD.fullmatch(value) and (not prose_only or _contains_prose(value)):
            yield str(key), value
    elif isinstance(value, dict):
        prose_only = prose_only or is_media_block(value)
        for child_key, child in value.items():
            if isinstance(child_key, str) and is_prose(child_key):
                yield "", child_key
            yield from iter_strings(child, child_key, prose_only)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_strings(item, key, prose_only)
    elif isinstance(value, bytes):
        yield from iter_strings(decode_bytes(value), key, prose_only)
    elif type(value) is int and not prose_only and abs(value) >= 10 ** (_MIN_LABEL_DIGITS - 1):
        yield str(key), str(value)


def _contains_prose(text: str) -> bool:
    """Return whether `text` is prose, either directly or after decoding its JSON escapes."""
    return is_prose(text) or any(map(is_prose, decode_json_strings(text)))


def format_field(key: str, text: str) -> str:
    """Return the text to index for a field outside a turn, or "" for a category name such as "train".

    A value that is not prose keeps its key, which is the label by which a secret is recognized.
    """
    if is_prose(text) or not key:
        return text
    return "" if _CATEGORY.fullmatch(text) else f"{key}: {text}"


def iter_json_literals(text: str) -> Iterator[re.Match[str]]:
    """Yield the string literals of the JSON in `text`, which may be embedded or truncated.

    Each match has the groups `value` and, for a member of an object, `key`. Both include their quotes.
    """
    for fragment in _JSON_FRAGMENT.finditer(text):
        yield from _STRING_LITERAL.finditer(text, *fragment.span())


def decode_json_strings(text: str, depth: int = _MAX_ESCAPE_DEPTH) -> list[str]:
    """Return the decoded form of each JSON string in `text` whose escapes could hide a copy or a secret."""
    if "\\" not in text or not depth:
        return []
    decoded_strings = []
    for literal in iter_json_literals(text):
        for quoted in filter(None, literal.group("key", "value")):
            escaped = quoted[1:].removesuffix('"')
            decoded = _ESCAPE.sub(_decode_escape, escaped)
            if decoded == escaped or len(decoded) < _MIN_SECRET_CHARS:
                continue
            if len(decoded) >= _MIN_DECODED_CHARS or '"' in decoded or _UNSPACED_SCRIPT.search(decoded):
                decoded_strings += [decoded, *decode_json_strings(decoded, depth - 1)]
            elif literal["key"] not in (None, quoted):
                decoded_strings.append(f'{literal["key"]}: "{decoded}"')
    return decoded_strings


def _decode_escape(escape: re.Match[str]) -> str:
    character: str = parse_json(f'"{escape[0]}"'.encode())
    return character
