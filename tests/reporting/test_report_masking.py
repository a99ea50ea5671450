"""Masking of secrets that are split by the boundary of a span, window, excerpt or prompt."""

import pytest
from fake_secrets import SECRETS

from propme.formats.results import Document, ReportTrace, Span
from propme.reporting.html.entries import CONTEXT_CHARS, build_entry, build_span_highlight
from propme.sensitive import Detector
from propme.tracing.output.masking import TraceMasker


def build_span_entry(generation, start, end, window, prompt="", mask=True):
    """Return the report entry for a span `generation[start:end]` that matches the document text `window`."""
    document = Document(window, "a", "partial", 0.0, 0, 0, 0, 0, 0, 0, "b")
    highlight = build_span_highlight(Span(0, 9, 9, generation[start:end], start, end, 1, [document]))
    counts = dict.fromkeys(("tokens", "longest_match", "longest_copy", "words", "leaked_words"), 0)
    flags = {"full_match": False, "degenerate": False}
    result = ReportTrace(generation=generation, prompt=prompt, leaks=[], spans=b"", **counts, **flags)
    return build_entry(result, [highlight], {}, TraceMasker(Detector(), "secrets" if mask else "none"))


def find_visible_fragments(entry, secret):
    """Return the 4-character substrings of `secret` that are visible in `entry`, within or across segments."""
    (highlight,) = entry["excerpts"]
    (match_text,) = highlight["shared"]
    assert match_text == "".join(entry["segments"][highlight["first"] : highlight["end"]])
    visible_text = "\0".join(
        [entry["prompt"], "".join(entry["segments"]), highlight["before"] + match_text + highlight["after"]]
    )
    return [
        secret[offset : offset + 4] for offset in range(len(secret) - 3) if secret[offset : offset + 4] in visible_text
    ]


@pytest.mark.parametrize(("before", "secret", "after", "kind"), SECRETS)
def test_entry_masks_secrets_split_at_boundaries(before, secret, after, kind):
    leading_text, trailing_text = "It opens in this way: ", " and so it closes"
    text = leading_text + before + secret + after + trailing_text
    start = len(leading_text + before)
    for split_offset in range(start + 1, start + len(secret), 1 + len(secret) // 100):
        ending, padding = text[split_offset:].strip(), " la" * CONTEXT_CHARS
        distance = CONTEXT_CHARS - (len(text) - split_offset)
        entries = {
            "span's end": build_span_entry(text, 0, split_offset, text),
            "span's start": build_span_entry(text, split_offset, len(text), text),
            "generation's end": build_span_entry(text[:split_offset], 0, split_offset, text),
            "generation's start": build_span_entry(text[split_offset:], 0, len(text) - split_offset, text),
            "prompt's end": build_span_entry(
                ending, len(ending) - 6, len(ending), "It closes", prompt=text[:split_offset]
            ),
            "window's end": build_span_entry(leading_text, 0, len(leading_text), text[:split_offset]),
            "window's start": build_span_entry(trailing_text, 0, len(trailing_text), text[split_offset:]),
            "excerpt's end": build_span_entry(
                "Hello", 0, 5, "Hello" + padding[: max(0, CONTEXT_CHARS - split_offset)] + text
            ),
            "excerpt's start": build_span_entry("Hello", 0, 5, text + padding[: max(0, distance)] + "Hello"),
        }
        for boundary, entry in entries.items():
            assert find_visible_fragments(entry, secret) == [], (boundary, split_offset - start)


def test_fragment_check_detects_unmasked_secret():
    text = "Write to zqxj@qzx.example now"
    assert find_visible_fragments(build_span_entry(text, 0, len(text), text, mask=False), "zqxj@") == ["zqxj", "qxj@"]


def test_highlight_uses_document_text_for_normalized_match():
    window = "One two: the  first\n menu of all, three four"
    (highlight,) = build_span_entry("the first menu of all", 0, 21, window)["excerpts"]
    assert "first\n menu of" in highlight["shared"][0]
    assert "two" not in highlight["shared"][0] and "three" not in highlight["shared"][0]


@pytest.mark.parametrize(
    ("prompt", "expected_in_prompt"), [("Mail zqxj@qzx.example", True), ("Mail vwkq@wvk.example", False)]
)
def test_prompt_overlap_is_checked_before_masking(prompt, expected_in_prompt):
    text = "Mail zqxj@qzx.example"
    entry = build_span_entry(text, 0, len(text), text, prompt=prompt + " \n")
    assert entry["prompt"].strip() == entry["segments"][0]
    assert entry["excerpts"][0]["inPrompt"] == expected_in_prompt
