"""Injection of a passage into a longer text, with word edits and another formatting."""

import json
import re

WORD = re.compile(r"[\u3001-\u312f\u3400-\u9fff]|[^\s\u3001-\u312f\u3400-\u9fff]+")


def is_unspaced(word):
    return "\u3001" <= word[0] <= "\u9fff"


def edit_words(words, edit_fraction, filler_words, rng):
    """Return `words` with up to `edit_fraction` substitutions, deletions and insertions, keeping the first and last."""
    result = [[word] for word in words]
    for index in rng.sample(range(1, len(words) - 1), min(int(edit_fraction * len(words)), max(len(words) - 2, 0))):
        result[index] = rng.choice([[rng.choice(filler_words)], [], [words[index], rng.choice(filler_words)]])
    return [word for word_group in result for word in word_group]


def wrap_words(words, width):
    text, line_length = "", 0
    for word in words:
        separator = "" if not text or is_unspaced(word) or is_unspaced(text[-1]) else " "
        if line_length + len(word) > width:
            separator, line_length = "\n", 0
        text, line_length = text + separator + word, line_length + len(separator + word)
    return text


def _format_lines(template, width=40):
    """Return a formatter that wraps at `width`, and fills `template` with each line and its number."""

    def format_words(words, rng):
        lines = wrap_words(words, width).split("\n")
        return "\n".join(template.format(number=number, line=line) for number, line in enumerate(lines, start=1))

    return format_words


def _rewrap(words, rng):
    return wrap_words(words, rng.randint(40, 120))


def _emphasize(words, rng):
    mark = rng.choice(["**", "*", "_", "`"])
    pieces = WORD.split(text := wrap_words(words, len("".join(words)) * 2))
    marked = [f"{mark}{word}{mark}" if index % 5 == 2 else word for index, word in enumerate(WORD.findall(text))]
    return "".join(gap + word for gap, word in zip(pieces, [*marked, ""], strict=True))


FORMATTERS = {
    "rewrapped": _rewrap,
    "emphasis": _emphasize,
    "quote": _format_lines("> {line}", 25),
    "list": _format_lines("{number}. {line}"),
    "table": _format_lines("| {number} | {line} |"),
    "JSON": lambda words, rng: json.dumps({"text": wrap_words(words, 40)}),
    "comment": _format_lines("    // {line}"),
    "uppercase": lambda words, rng: _rewrap(words, rng).upper(),
    "lowercase": lambda words, rng: _rewrap(words, rng).lower(),
}


def embed_text(text, filler_words, rng):
    """Return 250 random `filler_words` around `text`, and the start and end offsets of `text`."""
    before = " ".join(rng.choices(filler_words, k=rng.randint(0, 250)))
    after = " ".join(rng.choices(filler_words, k=250 - len(before.split())))
    return f"{before}\n{text}\n{after}", len(before) + 1, len(before) + 1 + len(text)


def inject_passage(passage, edit_fraction, filler_words, rng):
    """Return the result of `embed_text` for a rewrapped copy of `passage`, with `edit_fraction` of its words edited."""
    return embed_text(
        _rewrap(edit_words(WORD.findall(passage), edit_fraction, filler_words, rng), rng), filler_words, rng
    )
