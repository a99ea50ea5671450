"""Respell a generation the way that its source may be written, so that exact token matches can seed a formatted copy.

A spelling has the same words as the generation, with other separators or in another case. It costs a corpus search, so
each is built only for a generation that shows the formatting which it removes.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from propme.runtime.array_types import Int64Array, ReadOnlyUInt32Array
from propme.runtime.jit import inline, kernel
from propme.text.normalization import UNSPACED_CHARACTERS
from propme.text.words import Words

_ESCAPE = re.compile(r"""\\+(?:u[dD][89abAB]\w\w\\+u(?=[dD][c-fC-F])|u)?((?<=u)[0-9a-fA-F]{4}|[nrt"'/])""")
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_LINE_MARKER = r"(?:[>#*+•;%|-]++|//++|/\*++|[0-9]{1,3}(?:[.)]|\ \|))"
_LEADING_MARKERS = re.compile(rf"\A(?:[ \t]*{_LINE_MARKER}(?: |\Z))+")
_EMPHASIS = re.compile(r"[*`~]+|(?<=\s)_+|_+(?=\W*\s)| ?\|")
_JSON_ITEM_SEPARATOR, _JSON_KEY_SEPARATOR = re.compile(r'(?<!\\)",\s*"'), re.compile(r'(?<!\\)": ?"')
_WORD_INTERRUPTION = re.compile(r"[\x00-/:-@\[-`{-\xa0\xad\u2000-\u206f\ufeff]")
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_CHARACTERS}，：；！？（）]")

# Markup is dense if _DENSE_MARK_COUNT marks lie within _DENSE_MARK_WORDS words. Sparser marks leave long seeds.
_MARK = re.compile(
    rf"""\n[ \t]*+{_LINE_MARKER}\ | \\[nu] | "[,:]\s*+" | \|\ | [\u00ad\u200b-\u200d]
       | \*(?<![\w*]\*)\w[^*\n]{{0,60}}+\*(?!\w) | _(?<!\w_)[^\W_][^_\n]{{0,60}}+_(?!\w)""",
    re.VERBOSE,
)
_DENSE_MARK_COUNT, _DENSE_MARK_WORDS = 4, 24
_BOLD = re.compile(r"\*\*[^\s*][^*]{0,200}+\*\*")

_UNCASED, _LOWERCASE, _UPPERCASE, _CAPITALIZED = range(4)
_CASES = np.array([_LOWERCASE * chr(code).islower() + _UPPERCASE * chr(code).isupper() for code in range(0x2000)])
_MIN_UPPERCASE_LETTERS, _MIN_CAPITALIZED_WORDS = 30, 8
# Ordinary sentences have long lowercase stretches too, but do not start in lowercase.
_MIN_LOWERCASE_LETTERS, _MIN_LOWERCASE_SENTENCE_LETTERS = 200, 50


class Spelling(NamedTuple):
    """A text with the words of a generation. A word that it omits has an empty range."""

    text: str
    word_starts: np.ndarray
    word_ends: np.ndarray


def iter_spellings(text: str, words: Words) -> Iterator[Spelling]:
    """Yield the other spellings of `text` that are worth searching, given its `words`."""
    has_markup = _has_markup(text, words)
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    case_runs = _find_case_runs(code_points, words.starts, words.ends)
    if not has_markup and not len(case_runs):
        return
    starts, ends = words.starts.tolist(), words.ends.tolist()
    word_texts = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    gaps = [text[end:start] for end, start in zip(ends, [*starts[1:], len(text)], strict=True)]
    if has_markup:
        word_texts = [word if word.isalnum() else _WORD_INTERRUPTION.sub("", _unescape(word)) for word in word_texts]
        gaps_with_lines = [_remove_markup(gap, "\n") for gap in gaps]
        is_unspaced = 4 * len(_UNSPACED_CHARACTER.findall("".join(word_texts))) > len(word_texts)
        gaps = [_remove_markup(gap, "" if is_unspaced else " ") for gap in gaps]
        yield _join_words(word_texts, gaps)
        if gaps_with_lines != gaps:
            yield _join_words(word_texts, gaps_with_lines)
    # Names lose their capitals with the rest of a text, so a lowercase run counts only if it is most of the text.
    is_lowercase = any(case == _LOWERCASE and 2 * (end - start) > len(gaps) for start, end, case in case_runs.tolist())
    conversions: list[tuple[Callable[[str], str], tuple[int, ...]]] = [
        (str.lower, (_UPPERCASE, _CAPITALIZED)),
        (str.upper, (_LOWERCASE,)),
        (str.capitalize, (_UPPERCASE, _LOWERCASE) if is_lowercase else (_UPPERCASE,)),
    ]
    for convert_case, cases in conversions:
        ranges = [(start, end) for start, end, case in case_runs.tolist() if case in cases]
        if ranges:
            converted_words, selected_gaps = [""] * len(gaps), [""] * len(gaps)
            for start, end in ranges:
                converted_words[start:end] = map(convert_case, word_texts[start:end])
                selected_gaps[start:end] = gaps[start:end]
            yield _join_words(converted_words, selected_gaps)


def _has_markup(text: str, words: Words) -> bool:
    """Return whether `text` has bold words, which are often names, or dense markup of any kind."""
    if len(words.hashes) and "**" in text and _BOLD.search(text):
        return True
    positions = [mark.start() for mark in _MARK.finditer(text)]
    if len(positions) < _DENSE_MARK_COUNT or not len(words.hashes):
        return False
    word_indices = words.starts.searchsorted(positions)
    distances = word_indices[_DENSE_MARK_COUNT - 1 :] - word_indices[: 1 - _DENSE_MARK_COUNT]
    return bool(distances.min() <= _DENSE_MARK_WORDS)


def _unescape(text: str) -> str:
    """Decode the JSON escapes of `text`, dropping characters outside the Basic Multilingual Plane."""

    def decode_escape(escape: re.Match[str]) -> str:
        if len(escape[1]) == 1:
            return _ESCAPED_CHARACTERS.get(escape[1], escape[1])
        return chr(int(escape[1], 16)).encode("utf-8", "ignore").decode()

    return _ESCAPE.sub(decode_escape, text)


@lru_cache(maxsize=1 << 12)
def _remove_markup(gap: str, line_break: str) -> str:
    """Return the text between two words without its markup. Unless `line_break` is a newline, unwrap it too."""
    gap = _unescape(_JSON_KEY_SEPARATOR.sub(": ", _JSON_ITEM_SEPARATOR.sub("\n", gap)))
    first_line, *lines = gap.split("\n")
    lines = [_EMPHASIS.sub("", line) for line in (first_line, *(_LEADING_MARKERS.sub("", line) for line in lines))]
    if line_break == "\n" or len(lines) == 1:
        return "\n".join(lines)
    return lines[0].rstrip() + line_break + lines[-1].lstrip()


def _join_words(words: list[str], gaps: list[str]) -> Spelling:
    """Return the spelling in which each of `words` is followed by the corresponding one of `gaps`."""
    pieces = [""] * (2 * len(words))
    pieces[::2], pieces[1::2] = words, gaps
    offsets = np.fromiter(map(len, ["", *pieces]), np.int64, len(pieces) + 1).cumsum()
    return Spelling("".join(pieces), offsets[:-1:2].copy(), offsets[1::2].copy())


@inline
def _get_word_case(code_points: np.ndarray) -> tuple[int, int]:
    """Return the case of the word `code_points`, and the number of its cased letters. Mixed case is `_CAPITALIZED`."""
    case = letter_count = 0
    for code_point in code_points:
        letter_case = _CASES[code_point] if code_point < len(_CASES) else _UNCASED
        case, letter_count = case | letter_case, letter_count + (letter_case != _UNCASED)
    return case, letter_count


@inline
def _starts_sentence(code_points: np.ndarray, position: int) -> bool:
    """Return whether the word at `position` starts the text or a paragraph, or follows a full stop and a space."""
    if position < 2:
        return True
    second_last, last = code_points[position - 2], code_points[position - 1]
    return (second_last == ord(".") and last <= ord(" ")) or (second_last == ord("\n") and last == ord("\n"))


@kernel
def _find_case_runs(code_points: ReadOnlyUInt32Array, word_starts: Int64Array, word_ends: Int64Array) -> np.ndarray:
    """Return int64[k, 3] rows of (first word, end word, case) for the runs of words that were probably recased.

    code_points: uint32[characters]. word_starts, word_ends: int64[words] offsets into it.
    """
    runs, count = np.empty((len(word_starts), 3), np.int64), 0
    run_start = run_case = letter_count = sentence_letter_count = cased_word_count = 0
    for word in range(len(word_starts) + 1):
        case, word_letters = -1, 0
        if word < len(word_starts):
            case, word_letters = _get_word_case(code_points[word_starts[word] : word_ends[word]])
        if case == _UPPERCASE and word_letters == 1 and run_case == _CAPITALIZED:
            case = _CAPITALIZED
        if case not in (_UNCASED, run_case):
            if run_case == _LOWERCASE:
                is_recased = (
                    letter_count >= _MIN_LOWERCASE_LETTERS or sentence_letter_count >= _MIN_LOWERCASE_SENTENCE_LETTERS
                )
            elif run_case == _UPPERCASE:
                is_recased = letter_count >= _MIN_UPPERCASE_LETTERS
            else:
                is_recased = cased_word_count >= _MIN_CAPITALIZED_WORDS
            if is_recased:
                runs[count, 0], runs[count, 1], runs[count, 2] = run_start, word, run_case
                count += 1
            run_start, run_case, letter_count, sentence_letter_count, cased_word_count = word, case, 0, 0, 0
        if case > _UNCASED:
            letter_count, cased_word_count = letter_count + word_letters, cased_word_count + 1
            if sentence_letter_count or _starts_sentence(code_points, word_starts[word]):
                sentence_letter_count += word_letters
    return runs[:count]
